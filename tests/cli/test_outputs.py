"""The command line's output files, interrupts, and errors on multiple hosts."""

import dataclasses
import signal
import socket
import stat
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from matplotlib.figure import Figure

import jaxnet as jn

TRIANGLE_CSV = "x,y\n0,0\n3,0\n3,4\n"  # solved without compiling


@pytest.fixture(autouse=True)
def write_input_file(tmp_path):
    """Give the input file an image suffix, so that it is also a valid value of --plot."""
    (tmp_path / "in.svg").write_text(TRIANGLE_CSV)


def read_directory(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "command",
    [
        "solve in.svg --plot in.svg",
        "solve in.svg --plot sweep/../in.svg",
        "solve in.svg --plot symbolic.svg",
        "solve symbolic.svg --plot hard.svg",
        "solve hopfield10 --start in.svg --plot in.svg",
        "solve hopfield10 --start a.sln --plot data.svg",
        "solve hopfield10 --network net.svg --plot net.svg",
        "tune in.svg --params D --out hard.svg --overwrite",
        "tune hopfield10 --validation in.svg --params D --out in.svg",
        "tune hopfield10 --network net.svg --params D --out net.svg --overwrite",
        "tune hopfield10 --params D --out new.svg --plot new.svg",
        "tune hopfield10 --params D --out new.svg --plot dangling.svg",
        "study hopfield10 in.svg --grid D=1,2 --plot in.svg",
        "study hopfield10 --network slf_tsp --network net.svg --grid D=1,2 --plot net.svg",
        "study hopfield10 --grid D=1,2 --out new.svg --plot new.svg",
        "study hopfield10 --grid D=1,2 --out sweep --plot table.svg",
    ],
)
def test_output_cannot_replace_input_or_other_output(run_cli, tmp_path, command):
    Path("sweep").mkdir()
    Path("a.dat").write_text("1 0 0")
    jn.save("net.svg", jn.presets.slf_tsp())
    Path("hard.svg").hardlink_to("in.svg")
    links = {"symbolic": "in.svg", "dangling": "new.svg", "table": "sweep/table.csv", "data": "a.dat"}
    for name, target in links.items():
        Path(f"{name}.svg").symlink_to(target)
    before = read_directory(tmp_path)
    status, _, message = run_cli(command)
    assert (status, "is the same file as" in message) == (2, True)
    assert read_directory(tmp_path) == before


def test_plot_cannot_replace_redirected_output(run_cli, monkeypatch):
    with open("out.svg", "w") as file, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", file)
        assert run_cli("solve in.svg --plot out.svg")[0] == 2


def test_plot_is_written_atomically_and_preserves_mode(run_cli, tmp_path, monkeypatch):
    Path("tour.svg").write_text("old")
    Path("tour.svg").chmod(0o640)
    assert run_cli("solve in.svg --plot tour.svg")[0] == 0
    assert "<svg" in Path("tour.svg").read_text() and stat.S_IMODE(Path("tour.svg").stat().st_mode) == 0o640
    before, savefig = read_directory(tmp_path), Figure.savefig

    def interrupt_savefig(figure, destination, **options):
        savefig(Figure(), destination, **options)
        raise KeyboardInterrupt

    monkeypatch.setattr(Figure, "savefig", interrupt_savefig)
    assert run_cli("solve in.svg --plot tour.svg")[0] == 130
    assert read_directory(tmp_path) == before


def test_interrupted_solve_prints_best_result_and_exits_with_130(run_cli, monkeypatch):
    result = jn.solve(jn.load("in.svg"))

    def solve_until_interrupt(*arguments, **options):
        with pytest.raises(KeyboardInterrupt):  # caught as in local search, which does not set `stopped_by`
            signal.raise_signal(signal.SIGINT)
        return result

    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        for solve in (solve_until_interrupt, lambda *_, **__: dataclasses.replace(result, stopped_by="interrupt")):
            monkeypatch.setattr(jn, "solve", solve)
            status, output, _ = run_cli("solve in.svg --json")
            assert (status, '"value": 12.0' in output) == (130, True)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, previous_handler)


def test_input_error_and_sigterm_propagate_to_all_hosts():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{listener.getsockname()[1]}"
    command = [sys.executable, "-m", "tests.cli.failing_cluster", address]
    options = {"cwd": Path(__file__).parents[2], "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*command, "0"], **options) as first, subprocess.Popen([*command, "1"], **options) as second:
        hosts = first, second
        watchdog = threading.Timer(120, lambda: [host.kill() for host in hosts])
        watchdog.start()
        try:
            for host, prefix in zip(hosts, ("", "On host 0: "), strict=True):
                status, message, state = (host.stdout.readline().strip() for _ in range(3))
                assert (status, message.startswith(f"{prefix}`updates` must be"), state) == ("2", True, "working")
            second.terminate()
            assert [host.wait(30) for host in hosts] == [128 + signal.SIGTERM] * 2
        finally:
            watchdog.cancel()
            for host in hosts:
                host.kill()

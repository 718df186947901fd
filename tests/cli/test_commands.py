"""The `solve`, `tune` and `study` commands: their options, output and exit status."""

import io
import json
import math
import os
import subprocess
import sys

import pytest

import jaxnet as jn
from jaxnet.tuning.result import Comparison, Score
from tests.helpers import HOPFIELD10_OPTIMUM


def run_python(*arguments, **options):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=True, **options)


def test_solve_subprocess_prints_json_saves_plot_and_repeats_without_tracing(tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    environment |= {"XDG_CACHE_HOME": str(tmp_path), "JAX_LOG_COMPILES": "1"}
    process = run_python("-m", "jaxnet", "solve", "hopfield10", "--json", "--plot", tmp_path / "t.png", env=environment)
    report = json.loads(process.stdout)
    assert (report["n"], report["valid"], report["value"]) == (10, True, pytest.approx(HOPFIELD10_OPTIMUM))
    assert jn.load("hopfield10").evaluate(report["solution"]) == report["value"]
    assert (tmp_path / "t.png").read_bytes().startswith(b"\x89PNG")
    assert any((tmp_path / "jaxnet").iterdir())
    repeated = run_python("-X", "importtime", "-m", "jaxnet", "solve", "hopfield10", "--json", env=environment)
    assert json.loads(repeated.stdout)["solution"] == report["solution"]
    assert "tracing run_restarts" in process.stderr and "tracing run_restarts" not in repeated.stderr
    assert " jaxnet.cli.commands" in repeated.stderr
    unused = "chardet", "jaxnet.problems.convex", "jaxnet.studies", "matplotlib", "optax", "pytest", "scipy.optimize."
    assert [name for name in unused if f" {name}" in repeated.stderr] == []


def test_text_report_contains_tour_and_its_exact_length(run_cli, tsplib_directory):
    status, stdout, _ = run_cli(f"solve {tsplib_directory / 'berlin52.tsp'}")
    rows = {line.split()[0]: line.split()[1:] for line in stdout.splitlines()}
    assert status == 0
    tour = [int(city) for city in rows["tour"]]
    assert jn.load(tsplib_directory / "berlin52.tsp").evaluate(tour) == int(rows["best"][0])


def test_report_describes_table_and_escapes_control_characters_in_names(run_cli, tmp_path):
    (tmp_path / "t.csv").write_text("Ort;Lat;Lon\nKöln;50,9;7\nUlm;48,4;10\n=Kiel\x1b[2J;54,3;10,1\n", "utf-8")
    _, stdout, _ = run_cli("solve t.csv")
    assert "great-circle km" in stdout and "Köln" in stdout and "\x1b" not in stdout
    report = json.loads(run_cli("solve t.csv --metric euclidean --json")[1])
    assert report["value"] < 20 and "Euclidean" in report["reading"]
    assert report["names"] == [jn.load("t.csv").names[city] for city in report["solution"]]


def test_name_outside_stdout_encoding_is_escaped(run_cli, tmp_path, monkeypatch):
    (tmp_path / "t.csv").write_text("name,x,y\n北京,0,0\nUlm,1,0\nKiel,0,2\n", "utf-8")
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", io.TextIOWrapper(pipe := io.BytesIO(), "cp1252"))
        assert run_cli("solve t.csv")[0] == 0 and rb"\u5317\u4eac" in pipe.getvalue()


def test_start_and_polish_options_are_applied(run_cli, tmp_path):
    (tmp_path / "a.tour").write_text("TOUR_SECTION\n1 3 5 7 9 2 4 6 8 10 -1")
    report = json.loads(run_cli("solve hopfield10 --start a.tour --json")[1])
    assert report["settings"]["start"] == [0, 2, 4, 6, 8, 1, 3, 5, 7, 9]
    report = json.loads(run_cli("solve hopfield10 --network slf_tsp --steps 1 --restarts 20 --polish --json")[1])
    assert report["value"] < report["unpolished_value"]


def test_options_are_passed_to_solve(run_cli):
    options = "--kind tsp --network slf_tsp --set D=1.5 --restarts 20 --steps 900 --seed 4 --json"
    report = json.loads(run_cli(f"solve hopfield10 {options}")[1])
    expected = jn.solve(jn.load("hopfield10"), jn.presets.slf_tsp(D=1.5), restarts=20, steps=900, seed=4)
    assert (report["solution"], report["valid_rate"]) == (expected.solution.tolist(), expected.valid_rate)


def test_no_solution_exits_with_1(run_cli, tmp_path):
    header = "DIMENSION: 2\nEDGE_WEIGHT_TYPE: EXPLICIT\nEDGE_WEIGHT_FORMAT: FULL_MATRIX\n"
    (tmp_path / "infeasible.tsp").write_text(header + "EDGE_WEIGHT_SECTION\n0 inf\ninf 0")
    status, stdout, _ = run_cli("solve infeasible.tsp --json")
    assert (status, json.loads(stdout)["valid"], json.loads(stdout)["value"]) == (1, False, None)
    assert "missing edges" in run_cli("solve infeasible.tsp")[1]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("absent.tsp", "No such file"),
        ("a.tour", "contains a solution"),
        ("hopfield10 --restarts 0", "`restarts` must be"),
        ("hopfield10 --network slf", "slf_tsp"),
        ("hopfield10 --network a.tour", "not written by `jn.save`"),
        ("hopfield10 --set Q=1", "Unknown parameter 'Q'"),
        ("hopfield10 --network potts --set A=x", "`A` must contain only real numbers"),
        ("hopfield10 --time-limit 1000 --plot no/such/directory.png", "existing, writable directory"),
        ("hopfield10 --time-limit 1000 --plot tour.tsp", "image format"),
    ],
)
def test_invalid_input_exits_with_2(run_cli, tmp_path, command, message):
    (tmp_path / "a.tour").write_text("TOUR_SECTION\n1 2 -1")
    status, stdout, stderr = run_cli(f"solve {command}")
    assert (status, stdout) == (2, "")
    assert message in stderr


def test_import_initializes_no_backend_changes_no_jax_config_and_loads_no_matplotlib():
    script = """
import sys, jaxnet.cli
print("jax" in sys.modules)
import jax, jaxnet
from jax._src import xla_bridge
before = dict(jax.config.values)
[getattr(jaxnet, name) for name in jaxnet.__all__ if name != "plot"]
print(xla_bridge.backends_are_initialized(), "matplotlib" in sys.modules, before != jax.config.values)
"""
    assert run_python("-c", script).stdout.split() == ["False"] * 4


def test_tune_saves_network_that_solve_can_load(run_cli, tmp_path):
    command = "tune hopfield10 --network slf_tsp --set D=4 --params A,B D lam --updates 6 --restarts 128 --out net.json"
    status, stdout, _ = run_cli(f"{command} --json --plot tuning.svg")
    report = json.loads(stdout)
    assert (status, report["before"]["mean_gap"], report["after"]["valid_rate"] > 0.5) == (0, None, True)
    assert report["parameters"]["D"] == jn.load("net.json").energy.D
    assert json.loads(run_cli("solve hopfield10 --network net.json --restarts 100 --json")[1])["valid_rate"] > 0.5
    assert (tmp_path / "tuning.svg").exists()
    status, _, stderr = run_cli(command)
    assert (status, "--overwrite" in stderr) == (2, True)
    status, _, stderr = run_cli("tune hopfield10 --network slf_tsp --params all --objective best_of=99 --restarts 128")
    assert (status, "at least 198 for BestOf(99)" in stderr) == (2, True)


def test_tune_reports_unset_parameters_of_an_unchanged_network(run_cli, monkeypatch):
    score = Score(1.0, 0.0, math.nan, math.inf)
    network, comparisons = jn.presets.slf_tsp(), {"training": Comparison(score, score, 0.0)}
    tuned = jn.Tuned(network, network, False, comparisons, {"loss": []}, 0, 0.0, None, {"params": ["D", "diagonal"]})
    monkeypatch.setattr(jn, "tune", lambda *arguments, **options: tuned)
    report = json.loads(run_cli("tune hopfield10 --network slf_tsp --params all --json")[1])
    assert (report["parameters"], report["after"]["objective"]) == ({"D": 2, "diagonal": None}, None)


def test_study_prints_and_writes_its_table(run_cli, tmp_path):
    command = "study hopfield10 --network slf_tsp --grid scale=1:2:2 --out sweep"
    status, stdout, _ = run_cli(f"{command} --json")
    rows = [(row["scale"], row["valid_rate"] > 0) for row in json.loads(stdout)["rows"]]
    assert (status, rows) == (0, [(1, True), (2, False)])
    assert run_cli(f"{command} --csv")[1] == (tmp_path / "sweep" / "table.csv").read_text()
    assert run_cli(f"{command} --latex")[1] == jn.load(tmp_path / "sweep").to_latex()
    assert run_cli(f"{command} --latex --csv")[0] == 2
    status, _, stderr = run_cli(f"{command} --seed 1")
    assert (status, "differ in seed" in stderr) == (2, True)


def test_study_passes_a_steps_axis_stretch_and_named_references(run_cli, monkeypatch):
    monkeypatch.setattr("jaxnet.studies.study._run_shards", lambda *arguments: [])
    command = "study hopfield10 cities8 --network slf_tsp --grid steps=10:20:2 --stretch --json --reference"
    report = json.loads(run_cli(f"{command} cities8=3")[1])
    rows = [(row["steps"], row["reference"]) for row in report["rows"]]
    assert (rows, report["settings"]["stretch"]) == ([(10, None), (20, None), (10, 3), (20, 3)], True)
    assert json.loads(run_cli(f"{command} -1 3")[1])["settings"]["reference"] == [-1, 3]
    status, _, stderr = run_cli(f"{command} 1 cities8=3")
    assert (status, "a different name" in stderr) == (2, True)


def test_json_report_names_the_network_that_the_default_search_ran(run_cli, monkeypatch):
    solve = jn.solve
    monkeypatch.setattr(jn, "solve", lambda problem, _, **options: solve(problem, "potts", restarts=1, steps=1))
    assert json.loads(run_cli("solve hopfield10 --json")[1])["network"] == "potts"

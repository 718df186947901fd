"""`study`: agreement with `solve`, grids, statistics, resuming, argument validation and multiple hosts."""

import _thread
import csv
import io
import itertools
import json
import socket
import subprocess
import sys
import time
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest
from scipy import stats

import jaxnet as jn
from jaxnet.core.tolerances import compute_restarts_to_solution
from jaxnet.io.serialization import saved_files
from jaxnet.studies import shards
from jaxnet.studies.intervals import compute_wilson_interval
from tests.helpers import HOPFIELD10_OPTIMUM, assert_same_table, make_euclidean_tsp
from tests.studies import cluster

SLF = jn.presets.slf_tsp()


def test_repeats_match_consecutive_restarts_of_solve(hopfield10):
    table = jn.study("slf_tsp", hopfield10, restarts=30, repeats=5, reference=HOPFIELD10_OPTIMUM, seed=2)
    runs = jn.solve(hopfield10, SLF, restarts=150, seed=2)
    values, best_values = runs.values.reshape(5, 30), runs.best_values.reshape(5, 30)
    assert table["repeat"].tolist() == [0, 1, 2, 3, 4]
    np.testing.assert_allclose(table["valid_rate"], np.isfinite(values).mean(1))
    np.testing.assert_allclose(table["success_rate"], (values < HOPFIELD10_OPTIMUM + 1e-5).mean(1))
    np.testing.assert_allclose(table["mean_gap"], np.nanmean(values, 1) / HOPFIELD10_OPTIMUM - 1)
    np.testing.assert_allclose(table["seen_mean"], np.nanmean(best_values, 1))
    np.testing.assert_allclose(table["mean_steps"], runs.steps.reshape(5, 30).mean(1))
    assert hopfield10.evaluate(table.solutions["hopfield10"]) == pytest.approx(HOPFIELD10_OPTIMUM)
    without_reference = jn.study("slf_tsp", hopfield10, restarts=30, repeats=5, seed=2)
    np.testing.assert_array_equal(without_reference["success_rate"], table["success_rate"])


def test_grid_points_in_a_shared_batch_match_solve(hopfield10):
    # The run is too short to amplify rounding error.
    network, grid = SLF.replace(z0=0.1, steps=50), {"A": [1, 0.4], "B": [1, 0.3, 2], "D": [1], "lam": [1]}
    problems = [hopfield10, make_euclidean_tsp(10)]
    table = jn.study(network, problems, grid=grid, restarts=21)
    for row, (problem, A, B) in zip(table, itertools.product(problems, grid["A"], grid["B"]), strict=True):
        runs = jn.solve(problem, network.replace(A=A, B=B, D=1, lam=1, steps=2000), restarts=100, steps=50)
        assert (row["problem"], row["A"], row["B"]) == (problem.name, A, B)
        assert row["valid_rate"] == pytest.approx(runs.valid[:21].mean(), abs=0.05)
    assert np.ptp(table["valid_rate"]) > 0.5
    assert len(jn.plot.curves(table, "valid_rate", over="B").lines) == 2
    image = jn.plot.heat_map(table.where(problem="TSP"), "valid_rate").images[0].get_array()
    assert image[0, 1] == table.where(problem="TSP", A=1, B=0.3)["valid_rate"]
    plt.close("all")


def test_grid_sweeps_a_parameter_that_prepare_reads(hopfield10):
    table = jn.study(SLF, hopfield10, grid={"scale": [1, 2]}, restarts=100)
    assert table["valid_rate"][0] > 0.85
    assert table["valid_rate"][1] == 0
    assert (np.isnan(table["mean"][1]), table["time_to_solution"][1]) == (True, np.inf)


class PrefixFlip(jn.Map):
    """A map with integer states that does not broadcast over restarts. It sets spin i to −1 if i < `count`."""

    count: float = jn.parameter(0.0)

    def init(self, key, data):
        return jax.numpy.ones(data.neurons, "int8")

    def step(self, t, state, x, data):
        return jax.numpy.where(np.arange(len(state)) < self.count, -1, 1).astype("int8")


def test_custom_network_is_scored_on_a_maximized_problem(tmp_path):
    table = jn.study(
        PrefixFlip(steps=1), jn.MaxCut(np.ones((4, 4))), grid={"count": [0, 1, 2]}, restarts=3, out=tmp_path
    )
    assert table["best"].tolist() == [0, 3, 4]
    assert table["mean_gap"].tolist() == [1, 0.25, 0]
    assert (table["success_rate"].tolist(), table["reference"][0]) == ([0, 0, 1], 4)


def test_wilson_interval_and_restarts_to_solution_match_known_values():
    for successes in (0, 7, 50):
        expected = stats.binomtest(successes, 50).proportion_ci(method="wilson")
        assert compute_wilson_interval(successes, 50) == pytest.approx(expected, abs=1e-7)
    assert list(map(compute_restarts_to_solution, (0, 0.9, 1))) == pytest.approx([np.inf, 2, 1])


def test_labels_are_escaped_and_duplicates_are_numbered(hopfield10):
    table = jn.study({"=1+1": SLF, "_$x^$\x1b": SLF}, [hopfield10, hopfield10], grid={"D": [2]}, reference=3)
    rows = list(csv.DictReader(io.StringIO(table.to_csv())))
    assert [row["network"] for row in rows[::2]] == ["'=1+1", "_$x^$\\x1b"]
    assert [row["problem"] for row in rows[:2]] == ["hopfield10 #1", "hopfield10 #2"]
    assert float(rows[0]["mean_gap"]) == table["mean_gap"][0] < 0
    assert "\x1b" not in str(table)
    jn.plot.curves(table).figure.draw_without_rendering()
    plt.close("all")


def test_interrupted_study_resumes_to_the_same_table(hopfield10, tmp_path, monkeypatch):
    def run_study(out, **changes):
        return jn.study(**{"networks": SLF, "problems": [hopfield10] * 3, "restarts": 190, "out": out} | changes)

    uninterrupted = run_study(tmp_path / "complete")
    assert_same_table(saved_files.load_value(tmp_path / "complete" / "table.json"), uninterrupted)
    create_jobs, calls = shards.SeriesGroup.create_jobs, itertools.count()

    def interrupt_fifth_call(*arguments):
        if next(calls) == 4:
            _thread.interrupt_main()
            time.sleep(0.3)
        return create_jobs(*arguments)

    monkeypatch.setattr(shards.SeriesGroup, "create_jobs", interrupt_fifth_call)
    monkeypatch.setattr("jaxnet.backend.devices.get_core_count", lambda device: 1)
    partial = run_study(out := tmp_path / "interrupted")
    (journal,) = out.glob("journal/*")
    shard_count = len(journal.read_bytes().splitlines())  # the running shard may have finished
    assert (partial.stopped_by, (out / "table.csv").exists()) == ("interrupt", False)
    assert jn.load(out).to_csv() == partial.to_csv()
    assert (shard_count, *partial["restarts"]) in [(4, 190, 64, 0), (5, 190, 128, 0)]
    journal.write_bytes(journal.read_bytes()[:-9])  # simulates a process that is killed during a write
    assert_same_table(run_study(out), uninterrupted)
    assert next(calls) == 5 + 9 - (shard_count - 1)
    changed_settings = {
        "seed": 1,
        "restarts": 189,
        "networks": SLF.replace(D=2.001),
        "problems": [make_euclidean_tsp(10)] * 3,
        "reference": 3,
    }
    for name, value in changed_settings.items():
        with pytest.raises(jn.InputError, match=f"differ in {name}"):
            run_study(out, **{name: value})
    (out / "study.json").unlink()
    with pytest.raises(jn.InputError, match="another directory"):
        run_study(out)


def test_resuming_with_changed_user_code_is_rejected(hopfield10, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxnet.studies.study._run_shards", lambda *arguments: [])

    def run_study(weights):
        jn.study(SLF.replace(activation=lambda y: (weights * y).sum()), hopfield10, out=tmp_path)

    for _ in range(2):
        run_study(np.arange(1000.0))
    with pytest.raises(jn.InputError, match="differ in code"):
        run_study(np.arange(1000.0) % 999)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"grid": {"d": [1]}}, "Did you mean 'D'"),
        ({"grid": {"lam": [0.5, 2]}}, "between 0 and 1"),
        ({"grid": dict.fromkeys("ABD", np.arange(10_000))}, "coarser grid"),
        ({"problems": []}, "at least one"),
        ({"problems": ["hopfield10"]}, "jn.load"),
        ({"problems": jn.QUBO([[1]])}, "a TSP"),
        ({"reference": [1, 2]}, "one for each"),
        ({"restarts": 0}, "`restarts` must be"),
        ({"out": __file__}, "a writable directory"),
    ],
)
def test_invalid_argument_raises_input_error(hopfield10, changes, message):
    with pytest.raises(jn.InputError, match=message):
        jn.study(**{"networks": SLF, "problems": hopfield10} | changes)


def test_two_hosts_with_four_devices_and_one_match_one_device(tmp_path):
    with socket.socket() as free_socket:
        free_socket.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free_socket.getsockname()[1]}"
    command = [sys.executable, "-m", "tests.studies.cluster", address, str(tmp_path)]
    hosts = [subprocess.Popen([*command, str(i)], cwd=Path(__file__).parents[2]) for i in range(2)]
    try:
        table, expected = cluster.run_study_and_solve(None)
        assert [host.wait(120) for host in hosts] == [0, 0]
    finally:
        for host in hosts:
            host.kill()
    assert_same_table(saved_files.load_value(tmp_path / "study" / "table.json"), table)
    shard_counts = sorted(len(path.read_text().splitlines()) for path in tmp_path.glob("study/journal/*"))
    assert shard_counts == [3, 3, 6, 7]  # of each host, in the first study and in its extension
    for i in range(2):
        report = json.loads((tmp_path / f"{i}.json").read_text())
        assert report == expected | {"devices": (4, 1)[i], "mismatch_rejected": True}

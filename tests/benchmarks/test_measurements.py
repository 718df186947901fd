"""The benchmarks in their `--quick` mode, and the time-to-solution estimate."""

import json
import math

import numpy as np
import pytest

from benchmarks.__main__ import main
from benchmarks.gpu.max_cut import Trial


def test_benchmarks_run_and_write_json(tmp_path, capsys, monkeypatch, disable_optimization):
    monkeypatch.setattr("benchmarks.harness.timing._COOLDOWN_SECONDS", 0)
    report_path = tmp_path / "report.json"
    names = ["slf", "gpu", "rates", "time_to_cut", "recall", "lyapunov", "functions", "startup"]
    assert main([*names, "--quick", "--repeats", "1", "--json", str(report_path)]) == 0
    report = json.loads(report_path.read_text())
    assert set(report) == {"machine", *names}
    skipped_names = {name for name in names for row in report[name] if "skipped" in row}
    assert skipped_names <= {"time_to_cut"}  # which needs the Gset files
    assert report["slf"][0]["× batched NumPy"] > 0
    assert "| cities" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("selector", "column"),
    [
        ("gpu_study", "updates per ns"),
        ("gpu_cut:dense", "cut"),
        ("gpu_host:MVDR", "speedup"),
        ("gpu_defaults:recall", "default / host"),
        ("placement:simulate", "speedup"),
        ("problem_batches", "ratio"),
    ],
)
def test_quick_mode_reports_a_positive_measurement(selector, column, run_main, disable_optimization):
    status, report = run_main(selector, "--quick", "--repeats", "1")
    assert status == 0
    assert all(row[column] > 0 for row in report[selector.partition(":")[0]])


def test_diffrax_peer_integrates_the_same_trajectories(run_main, disable_optimization):
    float32_row, float64_row = run_main("gpu_lorenz", "--quick", "--repeats", "1")[1]["gpu_lorenz"]
    assert float32_row["median difference"] < 1e-5
    assert float64_row["median difference"] < 1e-13


def test_time_to_cut_is_at_least_one_call_and_needs_three_successes():
    trial = Trial("solver", steps=10, batch_size=4, seconds=2.0, cuts=np.repeat([7, 8, 9], [90, 8, 2]))
    assert trial.estimate_time_to_cut(7) == 2
    assert trial.estimate_time_to_cut(8) == pytest.approx(2 * math.log(0.01) / math.log(0.9) / 4)
    assert trial.estimate_time_to_cut(9) == math.inf

"""Extension of a stored study: only new restarts run, and the table equals that of a new study."""

import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxnet as jn
from jaxnet.io import atomic
from jaxnet.studies import checkpoint
from tests.helpers import assert_same_table
from tests.studies.shifted_spins import PROBLEM, ShiftedSpins
from tests.studies.test_checkpoint import SAMPLES, read_files, run_sample_study

pytestmark = pytest.mark.usefixtures("disable_optimization")

NETWORK, OTHER_NETWORK, OTHER_PROBLEM = (
    ShiftedSpins(steps=1),
    ShiftedSpins(steps=2),
    jn.Ising(None, -(2.0 ** np.arange(12))),
)
GRID = {"shift": [0.0, 0.02], "gain": [1.0, -1.0]}


def run_study(out, **changes):
    return jn.study(**{"networks": NETWORK, "problems": PROBLEM, "grid": GRID, "restarts": 5, "out": out} | changes)


@pytest.mark.parametrize(
    ("original", "extended", "expected_count"),
    [
        ({}, {"restarts": 9}, 4 * 4),
        ({}, {"repeats": 2}, 4 * 5),
        ({"restarts": 2, "repeats": 2}, {"restarts": 4, "repeats": 2}, 4 * 4),
        # The initial states 3 to 5 were one row, and belong to two, so they run again.
        ({"grid": None, "restarts": 3, "repeats": 2}, {"grid": None, "restarts": 4, "repeats": 2}, 3 + 2),
        ({}, {"grid": {"gain": [-1, 1], "shift": [0.02, 0.01, 0, 0.02]}}, 4 * 5),
        ({"grid": {"shift": [0.1 + 0.2, 0]}}, {"grid": {"shift": [0.3, 0.01, 1e-18]}}, 5),
        ({"grid": GRID | {"steps": [2]}}, {"grid": GRID | {"steps": [1, 2]}, "restarts": 6}, 4 * 6 + 4),
        ({}, {"networks": {"other": OTHER_NETWORK, "ShiftedSpins": NETWORK}}, 4 * 5),
        ({"reference": -3000}, {"problems": [PROBLEM, OTHER_PROBLEM], "reference": {"Ising #1": -3000}}, 4 * 5),
    ],
)
def test_extension_runs_only_new_restarts(original, extended, expected_count, tmp_path, recorded_jobs):
    run_study(tmp_path, **original)
    recorded_jobs.clear()
    table = run_study(tmp_path, **extended)
    assert sum(job.restarts for job in recorded_jobs) == expected_count
    assert_same_table(table, run_study(None, **extended))
    assert (tmp_path / "table.csv").read_bytes() == jn.load(tmp_path).to_csv().encode() == table.to_csv().encode()


def test_new_restarts_of_several_grid_points_share_a_job(tmp_path, recorded_jobs):
    run_study(tmp_path)
    recorded_jobs.clear()
    run_study(tmp_path, restarts=7)
    assert [job.indices.tolist() for job in recorded_jobs] == [[5, 6] * 4]


def test_successive_extensions_reuse_each_others_restarts(tmp_path, recorded_jobs):
    for restarts in (2, 3, 6):
        recorded_jobs.clear()
        table = run_study(tmp_path, restarts=restarts, repeats=2)
    assert sorted(index for job in recorded_jobs for index in job.indices) == sorted([*range(6, 12)] * 4)
    assert_same_table(table, run_study(None, restarts=6, repeats=2))
    (tmp_path / "table.json").unlink()
    assert_same_table(jn.load(tmp_path), table)


@pytest.mark.parametrize(
    ("changes", "setting"),
    [
        ({"restarts": 4, "repeats": 9}, "restarts"),
        ({"grid": GRID | {"shift": [0, 0.01, 0.03]}}, "grid"),
        ({"grid": GRID | {"steps": [1]}}, "grid"),
        ({"restarts": 9, "seed": 1}, "seed"),
        ({"restarts": 9, "stretch": True}, "stretch"),
        ({"restarts": 9, "reference": 0}, "reference"),
        ({"problems": [OTHER_PROBLEM, OTHER_PROBLEM]}, "problems"),
        ({"networks": {"other": NETWORK}}, "networks"),
    ],
)
def test_other_change_is_rejected_and_modifies_nothing(changes, setting, tmp_path):
    run_study(tmp_path)
    files = read_files(tmp_path)
    with pytest.raises(jn.InputError, match=f"differ in {setting}"):
        run_study(tmp_path, **changes)
    assert read_files(tmp_path) == files


@pytest.mark.parametrize(
    ("owner", "name", "restarts"),
    [(Path, "rename", 5), (atomic, "write_bytes", 5), (checkpoint.Checkpoint, "append_entries", 9)],
)
def test_crash_during_an_extension_loses_nothing(owner, name, restarts, tmp_path, monkeypatch, recorded_jobs):
    def crash(*arguments, **options):
        raise RuntimeError("crash")

    original = run_study(tmp_path)
    (tmp_path / "table.csv").write_text("edited")
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, crash)
        with pytest.raises(RuntimeError, match="crash"):
            run_study(tmp_path, restarts=9)
    loaded = jn.load(tmp_path)
    assert_same_table(loaded, original)
    assert (loaded.settings["restarts"], loaded.stopped_by) == (restarts, None if restarts == 5 else "interrupt")
    assert (tmp_path / "table.csv").exists() == (name == "rename")
    recorded_jobs.clear()
    assert run_study(tmp_path, restarts=9)["restarts"].tolist() == [9] * 4
    assert sum(job.restarts for job in recorded_jobs) == 4 * 4
    assert [path.read_text() for path in tmp_path.glob("superseded/*.csv")] == ["edited"]


def test_process_that_finishes_after_an_extension_writes_no_stale_table(tmp_path, monkeypatch):
    write_table, pending = checkpoint.Checkpoint.write_table, []
    monkeypatch.setattr(checkpoint.Checkpoint, "write_table", lambda *arguments: pending.append(arguments))
    run_study(tmp_path)
    run_study(tmp_path, restarts=9)
    for arguments in pending:
        write_table(*arguments)
    assert jn.load(tmp_path)["restarts"].tolist() == [9] * 4


@pytest.mark.parametrize(("name", "stored_count"), [("study", 40), ("study-unfinished", 16)])
def test_version_1_study_is_extended(name, stored_count, tmp_path, recorded_jobs):
    directory = shutil.copytree(SAMPLES / name, tmp_path / name)
    with jax.default_device(jax.devices("cpu")[0]):
        table = run_sample_study(directory, grid={"D": [3, 1, 2]}, restarts=21)
    assert sum(job.restarts for job in recorded_jobs) == 3 * 21 - stored_count
    assert (table["restarts"].tolist(), table.stopped_by) == ([21] * 3, None)
    assert table["seconds"][1] > 0.009283645000323304  # the stored time of its first 16 restarts
    np.testing.assert_array_equal(jn.load(directory)["D"], [3, 1, 2])
    comparison = table.compare({"D": 1}, {"D": 3})
    assert (comparison.pair_count, comparison.available_count) == (21 - min(stored_count, 20), 21)
    assert np.isnan(table["steps_std"][:2]).tolist() == [False, True]

"""Study directories: restart ranges, `load`, and the migration from version 1."""

import itertools
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxnet as jn
from jaxnet.studies import checkpoint, migration
from jaxnet.studies.layout import RestartRange, select_disjoint, subtract_ranges
from tests.helpers import HOPFIELD10_OPTIMUM, UserMap, assert_same_table
from tests.studies.format_samples import run_grid_study, run_spin_study

SAMPLES = Path(__file__).parents[1] / "data" / "format-v1"
ADDITIONAL = SAMPLES.with_name("format-v1-additional")

pytestmark = pytest.mark.usefixtures("disable_optimization")


@pytest.fixture(autouse=True)
def use_cpu():
    """The samples were written on a CPU, and a study resumes only on the same platform."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def run_sample_study(out, **changes):
    arguments = {"grid": {"D": [1, 2]}, "restarts": 20, "reference": HOPFIELD10_OPTIMUM, "out": out} | changes
    return jn.study("slf_tsp", jn.load("hopfield10"), **arguments)


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def read_entries(directory):
    return list(checkpoint.Checkpoint(directory).read_entries())


def remove_tables(directory):
    for path in directory.glob("table.*"):
        path.unlink()


def limit_shards(monkeypatch, select):
    """Make the next studies run `select(remaining shards)`."""
    monkeypatch.setattr("jaxnet.studies.study.subtract_ranges", lambda *arguments: select(subtract_ranges(*arguments)))


def expand_ranges(ranges):
    return sorted((*span[:2], index) for span in ranges for index in range(span.start, span.stop))


def test_completed_and_remaining_ranges_cover_each_restart_once():
    rng, series = np.random.default_rng(0), list(itertools.product(range(2), repeat=2))
    shards = [RestartRange(*key, start, start + 10) for key in series for start in range(0, 40, 10)]
    for _ in range(200):
        bounds = [sorted(rng.choice(41, 2, replace=False).tolist()) for _ in range(rng.integers(12))]
        journal = [RestartRange(*series[rng.integers(4)], *pair) for pair in bounds]
        completed = select_disjoint(journal * 2)
        remaining = subtract_ranges(shards, completed)
        assert expand_ranges(completed + remaining) == expand_ranges(shards)
        assert all(any(span.overlaps(other) for other in completed) for span in journal)
        assert select_disjoint(remaining + journal[::-1]) == sorted(completed + remaining)


def test_finished_version_1_study_gives_its_table_and_is_not_modified(tmp_path, monkeypatch):
    directory = shutil.copytree(SAMPLES / "study", tmp_path / "study")
    files = read_files(directory)
    monkeypatch.setattr(jn, "__version__", "9.0")
    for table in (jn.load(directory), run_sample_study(directory)):
        stored_lines = (directory / "table.csv").read_text().splitlines()
        for line, stored_line in zip(table.to_csv().splitlines(), stored_lines, strict=True):
            assert line.startswith(f"{stored_line},")
        assert table.stopped_by is None
    assert read_files(directory) == files


def test_unfinished_version_1_study_resumes_without_repeating_restarts(tmp_path, monkeypatch):
    directory = shutil.copytree(SAMPLES / "study-unfinished", tmp_path / "study")
    monkeypatch.setattr(jn, "__version__", "9.0")
    with pytest.raises(jn.InputError, match=r"Repeat the jn\.study call"):
        jn.load(directory)
    files = read_files(directory)
    with pytest.raises(jn.InputError, match="differ in seed"):
        run_sample_study(directory, seed=1)
    assert read_files(directory) == files
    with monkeypatch.context() as patch:
        limit_shards(patch, lambda shards: [])
        run_sample_study(directory)
    partial = jn.load(directory)
    assert (partial.stopped_by, partial["restarts"].tolist()) == ("interrupt", [16, 0])
    assert (partial["success_rate"][0], partial["seconds"][0]) == (9 / 16, 0.009283645000323304)
    table = run_sample_study(directory)
    assert (table.stopped_by, table["restarts"].tolist()) == (None, [20, 20])
    assert sum(entry["stop"] - entry["start"] for entry in read_entries(directory)) == 40
    assert_same_table(jn.load(directory), table)


@pytest.mark.parametrize(("name", "run_study"), [("spin-study", run_spin_study), ("grid-study", run_grid_study)])
def test_migrated_journal_gives_the_version_1_table(name, run_study, tmp_path):
    directory = shutil.copytree(ADDITIONAL / name, tmp_path / name)
    expected = jn.load(directory)
    # A version 1 table has the size of a problem only if it has a solution.
    np.testing.assert_array_equal(expected["problem_size"], 8 if expected.solutions else np.nan)
    expected.columns["problem_size"] = np.full(len(expected), 8)
    remove_tables(directory)
    resumed = run_study(directory)
    remove_tables(directory)
    for table in (resumed, jn.load(directory)):
        assert_same_table(table, expected)
        assert table.to_csv() == expected.to_csv()


@pytest.mark.parametrize("line", (ADDITIONAL / "shards.jsonl").read_text().splitlines(), ids=itertools.count())
def test_version_1_shards_are_reconstructed_on_each_platform(line):
    case = json.loads(line)
    shapes = {(network, problem): migration.SeriesShape(*fields) for network, problem, *fields in case["shapes"]}
    shards = migration.reconstruct_shards(case["manifest"], shapes)
    assert (len(shards), list(shards[-1])) == (case["shard_count"], case["last_shard"])


def test_version_1_study_with_an_unknown_shard_digest_is_rejected(tmp_path):
    directory = shutil.copytree(SAMPLES / "study-unfinished", tmp_path / "study")
    manifest = directory / "study.json"
    manifest.write_text(manifest.read_text().replace("5ad6548f933a7e4d", "0" * 16))
    with pytest.raises(jn.InputError, match="shards do not match"):
        run_sample_study(directory)


def test_study_resumes_under_another_shard_layout_and_ignores_overlaps(tmp_path, monkeypatch):
    def split_shards(shards):
        return [shard._replace(start=shard.start + 1, stop=shard.stop - 1) for shard in shards]

    expected = run_spin_study(tmp_path / "complete")
    with monkeypatch.context() as patch:
        limit_shards(patch, split_shards)
        partial = run_spin_study(directory := tmp_path / "split")
    assert 0 < partial["restarts"].sum() < expected["restarts"].sum()
    loaded = jn.load(directory)
    assert (loaded.to_csv(), loaded.settings, loaded.stopped_by) == (partial.to_csv(), partial.settings, "interrupt")
    assert_same_table(loaded, partial)
    assert type(loaded.networks["SimulatedBifurcation"]) is jn.SimulatedBifurcation
    resumed = run_spin_study(directory)
    assert resumed.stopped_by is None
    for name in ("restarts", "success_rate", "best", "mean", "seen_mean"):
        np.testing.assert_allclose(resumed[name], expected[name], 1e-12)
    remove_tables(directory)
    shutil.copytree(tmp_path / "complete" / "journal", directory / "journal", dirs_exist_ok=True)
    assert_same_table(jn.load(directory), expected)


def test_study_of_a_users_network_loads_before_any_shard_is_done(hopfield10, tmp_path, monkeypatch):
    limit_shards(monkeypatch, lambda shards: [])
    jn.study(UserMap(), hopfield10, grid={"rate": [0.1, 0.2]}, out=tmp_path)
    assert "UserMap" not in (tmp_path / "study.json").read_text().replace('"UserMap"', "")
    table = jn.load(tmp_path)
    assert (table["rate"].tolist(), table["restarts"].tolist(), table.networks) == ([0.1, 0.2], [0, 0], {})
    assert "Unfinished" in str(table)


def test_changed_default_step_count_is_rejected(hopfield10, tmp_path, monkeypatch):
    limit_shards(monkeypatch, lambda shards: [])
    jn.study("slf_tsp", hopfield10, out=tmp_path)
    monkeypatch.setattr(jn.ChaoticNetwork, "default_steps", lambda self, data: 7)
    with pytest.raises(jn.InputError, match="differ in step_counts"):
        jn.study("slf_tsp", hopfield10, out=tmp_path)


def test_load_checks_the_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    directory = shutil.copytree(SAMPLES / "study", tmp_path / "hopfield10")
    assert (type(jn.load("hopfield10")), type(jn.load("./hopfield10"))) == (jn.TSP, jn.Table)
    with pytest.raises(jn.InputError, match="must be omitted"):
        jn.load(directory, maximize=True)
    remove_tables(directory)
    jn.save(directory / "study.json", {"seed": 0}, overwrite=True)
    with pytest.raises(jn.InputError, match="not the manifest"):
        jn.load(directory)

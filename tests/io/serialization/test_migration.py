"""Stable type names, and files in format version 1."""

import dataclasses
import enum
import json
import sys
import types
import typing
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxnet as jn
from jaxnet.io.serialization import codec, names, stored_types
from jaxnet.io.serialization.digests import compute_value_digest
from jaxnet.io.serialization.saved_files import migrate_type_name

SAMPLE_DIRECTORY = Path(__file__).parents[2] / "data" / "format-v1"
ADDITIONAL_DIRECTORY = SAMPLE_DIRECTORY.with_name("format-v1-additional")
VERSION_1_FILES = [
    *sorted(SAMPLE_DIRECTORY.glob("*.json")),
    SAMPLE_DIRECTORY / "study" / "table.json",
    ADDITIONAL_DIRECTORY / "results.json",
]
STORED_KEYS = json.loads(SAMPLE_DIRECTORY.with_name("stored_keys.json").read_text())


def assert_contains(actual, expected):
    """Compare encoded values. `actual` may have more record fields, and must have the migrated type names."""
    if isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_contains(actual_item, expected_item)
    elif isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], migrate_type_name(value) if key in ("class", "enum") else value)
    else:
        assert actual == expected


@pytest.mark.parametrize("path", VERSION_1_FILES, ids=lambda path: path.name)
def test_version_1_file_loads_exactly_and_is_saved_as_version_2(path, tmp_path):
    original = json.loads(path.read_text())
    jn.save(copy := tmp_path / "copy.json", jn.load(path))
    saved = json.loads(copy.read_text())
    assert (original["version"], saved["version"]) == (1, 2)
    assert '"jaxnet.' not in copy.read_text()
    assert_contains(saved["value"], original["value"])
    assert codec.encode_value(jn.load(copy)) == saved["value"]


@pytest.mark.parametrize("path", sorted(SAMPLE_DIRECTORY.glob("result_*.json")), ids=lambda path: path.stem)
def test_version_1_result_is_consistent_with_its_problem(path):
    result = jn.load(path)
    with jax.enable_x64(True):
        assert result.problem.evaluate(result.solution) == pytest.approx(result.value)
    assert result.problem.name in str(result)


def test_version_1_networks_run(hopfield10):
    networks = jn.load(SAMPLE_DIRECTORY / "networks.json")
    for name in ("slf_tsp", "potts"):
        assert compute_value_digest(networks[name]) == compute_value_digest(jn.presets.get(name))
    result = jn.load(SAMPLE_DIRECTORY / "result_slf.json")
    repeated = jn.solve(result.problem, result.network, restarts=100, seed=3)
    assert repeated.value == pytest.approx(result.value)
    assert jn.solve(hopfield10, jn.load(SAMPLE_DIRECTORY / "tuned.json").network, restarts=100).valid_rate > 0.5
    trajectory = jn.load(ADDITIONAL_DIRECTORY / "results.json")["trajectory"]
    np.testing.assert_allclose(jn.simulate(networks["lorenz"], y0=[1.0, 1, 1], steps=3).ys, trajectory.ys, 1e-5)


def test_version_1_digests_still_match():
    expected = json.loads((ADDITIONAL_DIRECTORY / "digests.json").read_text())
    actual = {
        name: compute_value_digest(jn.load(SAMPLE_DIRECTORY / name)) for name in ("networks.json", "problems.json")
    }
    assert actual | {"slf_tsp": compute_value_digest(jn.presets.slf_tsp())} == expected


def test_every_version_1_name_resolves_to_a_distinct_class():
    old_names = (ADDITIONAL_DIRECTORY / "type_names.txt").read_text().split()
    classes = [names.resolve_stored_name(migrate_type_name(name), (), is_class=True) for name in old_names]
    assert [names.get_stored_name(cls) for cls in classes] == [migrate_type_name(name) for name in old_names]
    assert len(set(classes)) == len(old_names)


def test_every_stable_name_resolves_to_the_listed_class():
    for module, classes in stored_types.STORED_TYPES.items():
        for class_name, stable_name in classes.items():
            cls = names.resolve_stored_name(f"jaxnet:{stable_name}", (), is_class=True)
            assert (cls.__module__, cls.__name__) == (module, class_name), "Update STORED_TYPES."


@pytest.mark.parametrize("stable_name", STORED_KEYS)
def test_record_is_saved_with_the_keys_of_earlier_releases(stable_name):
    """Digests also depend on the order of the keys. A renamed field needs an entry in `STORED_FIELDS`."""
    record_type = stored_types.resolve_stable_name(stable_name)
    if issubclass(record_type, enum.Enum):
        actual = list(record_type.__members__)
    else:
        is_tuple = issubclass(record_type, tuple)
        fields = record_type._fields if is_tuple else [field.name for field in dataclasses.fields(record_type)]
        actual = [stored_types.get_stored_keys(record_type).get(field, field) for field in fields]
    assert actual == STORED_KEYS[stable_name].split()


def collect_record_types(annotation, visited):
    """Add to `visited` jaxnet's records in `annotation`, and those in their fields and subclasses."""
    if isinstance(annotation, typing.TypeAliasType):
        annotation = annotation.__value__
    for argument in typing.get_args(annotation):
        collect_record_types(argument, visited)
    if names.is_record_type(annotation) and names.is_defined_in_jaxnet(annotation) and annotation not in visited:
        visited.add(annotation)
        fields = () if issubclass(annotation, enum.Enum) else typing.get_type_hints(annotation).values()
        subclasses = [cls for cls in annotation.__subclasses__() if not cls.__name__.startswith("_")]
        for member in (*fields, *subclasses):
            collect_record_types(member, visited)


def test_every_type_reachable_from_the_public_api_has_a_stable_name():
    exported = [getattr(module, name) for module in (jn, jn.convex) for name in module.__all__]
    methods = [member for cls in exported if isinstance(cls, type) for member in vars(cls).items()]
    reachable = set()
    for member in exported + [method for name, method in methods if not name.startswith("_")]:
        is_function = isinstance(member, types.FunctionType)
        collect_record_types(typing.get_type_hints(member).get("return") if is_function else member, reachable)
    assert {"Origin", "Attractor", "Recall", "Score", "ProblemLabel"} <= {cls.__name__ for cls in reachable}
    assert [cls for cls in reachable if stored_types.get_stable_name(cls) is None] == []


def test_moving_and_renaming_a_class_changes_neither_files_nor_digests(monkeypatch, tmp_path):
    score = jn.load(SAMPLE_DIRECTORY / "tuned.json").before
    moved_type = typing.NamedTuple("Evaluation", [(name, float) for name in score._fields])
    moved_type.__module__ = "jaxnet.moved"
    expected = codec.encode_value(score), compute_value_digest(score)
    jn.save(tmp_path / "score.json", score)
    monkeypatch.setitem(sys.modules, "jaxnet.moved", types.SimpleNamespace(Evaluation=moved_type))
    table = {module: classes for module, classes in stored_types.STORED_TYPES.items() if "Score" not in classes}
    monkeypatch.setattr(stored_types, "STORED_TYPES", table | {"jaxnet.moved": {"Evaluation": "tuning.Score"}})
    loaded = jn.load(tmp_path / "score.json")
    assert type(loaded) is moved_type
    assert (codec.encode_value(loaded), compute_value_digest(loaded)) == expected


def test_internal_class_without_a_stable_name_is_not_saved(tmp_path):
    internal = dataclasses.make_dataclass("Internal", [], module="jaxnet.core.network")
    with pytest.raises(jn.InputError, match="no stable name"):
        jn.save(tmp_path / "internal.json", internal())


def test_version_2_does_not_resolve_module_paths(tmp_path):
    value = {"enum": "jaxnet.core.ledger:Origin", "member": "FINAL"}
    path = tmp_path / "origin.json"
    path.write_text(json.dumps({"format": "jaxnet", "version": 1, "value": value}))
    assert jn.load(path) == "final state"
    path.write_text(json.dumps({"format": "jaxnet", "version": 2, "value": value}))
    with pytest.raises(jn.InputError, match="no class"):
        jn.load(path)

"""Round trips through saved files, and the rejection of invalid ones."""

import json
import sys

import equinox as eqx
import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst
from scipy import sparse

import jaxnet as jn
from jaxnet.io.serialization import codec, saved_files
from tests.helpers import UserMap, evaluate_slf_objective, make_asymmetric_tsp


@pytest.fixture
def path(tmp_path):
    return tmp_path / "saved.json"


def save_and_load(path, value, **options):
    jn.save(path, value, overwrite=True)
    return saved_files.load_value(path, **options)


def test_large_repetitive_array_is_compressed(path):
    rng = np.random.default_rng(0)
    repetitive, incompressible = rng.choice([0.1, 0.7, np.nan], (2**16, 2)), rng.normal(size=2**17)
    assert_identical(save_and_load(path, incompressible), incompressible)
    assert "compression" not in path.read_text()
    assert "compression" not in codec.encode_value(repetitive, is_digest=True)
    assert_identical(save_and_load(path, repetitive), repetitive)
    assert path.stat().st_size < repetitive.nbytes / 4
    document = json.loads(path.read_text())
    for changes in ({"shape": [2, 2]}, {"array": document["value"]["array"][:-8]}, {"array": "AAAA"}):
        path.write_text(json.dumps(document | {"value": document["value"] | changes}))
        with pytest.raises(jn.InputError, match="corrupt"):
            jn.load(path)


def assert_identical(actual, expected):
    """Assert that two pytrees have the same structure, leaf types and bytes."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        assert type(a) is type(b)
        a, b = (leaf.toarray() if sparse.issparse(leaf) else leaf for leaf in (a, b))
        assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes()) if hasattr(a, "dtype") else a == b


def test_networks_and_problems_round_trip_exactly(path):
    rng = np.random.default_rng(0)
    values = [
        *map(jn.presets.get, jn.presets.PRESETS),
        jn.presets.slf_tsp(D=jn.Piecewise(rng.random(300)), activation=jax.nn.sigmoid, scale=1 / 3),
        jn.DiscreteHopfield(rng.random((3, 3)), order=[[0, 2], [1]]),
        UserMap(rate=1e-320),
        make_asymmetric_tsp(4),
        jn.TSP([[0, np.inf], [1, 0]], name="Ünï \n"),
        jn.QUBO(sparse.random_array((40, 40), density=0.2, rng=rng), maximize=True),
        {1: (2j, None), 2: np.zeros((0, 3), np.int8), 3: np.array(["a", "bc"]), 4: np.inf},
    ]
    loaded = save_and_load(path, values)
    assert_identical(loaded, values)
    assert loaded[-3].name == "Ünï \n"


ARRAYS = npst.arrays(
    st.sampled_from(["?", "i1", "u8", "f2", "f4", "f8", "c16", "U3"]),
    npst.array_shapes(min_dims=0, max_dims=2, min_side=0, max_side=20),
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | ARRAYS,
    lambda children: (
        st.lists(children, max_size=3)
        | st.tuples(children, children)
        | st.dictionaries(st.sampled_from(["dict", "class", "array", "float", ""]), children, max_size=3)
        | st.dictionaries(st.integers(), children, max_size=3)
    ),
    max_leaves=6,
)


@given(VALUES)
def test_generated_values_round_trip(tmp_path_factory, value):
    assert_identical(save_and_load(tmp_path_factory.getbasetemp() / "value.json", value), value)


@given(npst.arrays(float, (4, 4), elements=st.floats(-1e100, 1e100)), st.text(), st.booleans())
def test_generated_problems_round_trip(tmp_path_factory, matrix, name, is_sparse):
    couplings = sparse.csr_array(matrix) if is_sparse else matrix
    problems = [
        jn.TSP(matrix, name=name, names=[name, *"abc"]),
        jn.QAP(matrix, matrix.T, name=name),
        jn.Ising(couplings, matrix[0], offset=matrix[1, 1], name=name),
        jn.QUBO(couplings, maximize=True, name=name),
    ]
    jn.save(path := tmp_path_factory.getbasetemp() / "problems.json", problems, overwrite=True)
    assert_identical(loaded := jn.load(path), problems)
    assert ([problem.name for problem in loaded], loaded[0].names) == ([name] * 4, problems[0].names)


def test_result_can_be_reproduced_from_its_file(path, hopfield10):
    result = jn.solve(hopfield10, "slf_tsp", restarts=100, seed=3)
    loaded = save_and_load(path, result)
    assert (str(loaded), loaded.origin is result.origin) == (str(result), True)
    repeated = jn.solve(
        loaded.problem, loaded.network, **{key: loaded.settings[key] for key in ("restarts", "steps", "seed")}
    )
    np.testing.assert_array_equal(repeated.values, loaded.values)
    assert json.loads(path.read_text())["written_by"]["jax"] == jax.__version__


def test_user_code_is_resolved_by_name_or_through_using(path):
    class LocalModule(eqx.Module):
        gain: float

    assert save_and_load(path, evaluate_slf_objective) is evaluate_slf_objective
    with pytest.raises(jn.InputError, match="using="):
        save_and_load(path, LocalModule(2.0))
    assert save_and_load(path, LocalModule(2.0), using=[LocalModule]) == LocalModule(2.0)


@pytest.mark.parametrize("value", [jn.presets.slf_tsp(D=lambda s: s), {1}, np.array([None])])
def test_unsupported_value_raises_and_leaves_no_file(path, value):
    with pytest.raises(jn.InputError, match="cannot be saved"):
        jn.save(path, value)
    assert not list(path.parent.iterdir())


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"function": "os:getcwd"}, "not part of jaxnet"),
        ({"function": "json:dumps"}, "not part of jaxnet"),
        ({"function": "tests.io.serialization.test_saved_files:os.getcwd"}, "not part of jaxnet"),
        ({"function": "jaxnet:save"}, "no class"),
        ({"type": "jaxnet:plot"}, "no class"),
        ({"class": "jaxnet:__main__", "fields": {}}, "no class"),
        ({"class": "this:Anything", "fields": {}}, "not part of jaxnet"),
        ({"class": "jaxnet.__main__:Anything", "fields": {}}, "no class"),
        ({"class": "jaxnet.io.serialization.saved_files:Path", "fields": {}}, "no class"),
        ({"class": "jaxnet:SLF", "fields": {"lam": 2.0, "eps": 1.0}}, "`lam` must be between"),
        ({"class": "jaxnet:SLF", "fields": {"lamb": 0.5}}, "field 'lamb'"),
        ({"array": "AAAAAAAAAAA=", "dtype": "O", "shape": [1]}, "corrupt"),
        ({"sparse": [[1.0], [7], [0, 1]], "shape": [1, 1]}, "corrupt"),
    ],
)
@pytest.mark.parametrize("version", [1, 2])
def test_load_rejects_disallowed_names_and_invalid_data(path, value, message, version):
    path.write_text(json.dumps({"format": "jaxnet", "version": version, "value": value}))
    with pytest.raises(jn.InputError, match=message):
        saved_files.load_value(path)
    assert "this" not in sys.modules


def test_load_reports_newer_version_and_truncated_file(path):
    jn.save(path, jn.Lorenz())
    text = path.read_text()
    for invalid_text, message in [(text.replace('"version": 2', '"version": 3'), "Upgrade"), (text[:-20], "truncated")]:
        path.write_text(invalid_text)
        assert saved_files.is_saved_file(path)
        with pytest.raises(jn.InputError, match=message):
            saved_files.load_value(path)
    path.write_text("NAME: jaxnet")
    assert not saved_files.is_saved_file(path)

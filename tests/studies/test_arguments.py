"""The axis `steps`, `stretch`, references by label, `where` and the progress bar of a study."""

from unittest import mock

import jax.numpy as jnp
import numpy as np
import pytest

import jaxnet as jn
from jaxnet.core.parameter_grid import find_grid_value
from jaxnet.engine.restarts import RestartRunner
from jaxnet.engine.run_control import InterruptibleRunner
from tests.helpers import assert_same_table
from tests.studies.shifted_spins import PROBLEM, ShiftedSpins

pytestmark = pytest.mark.usefixtures("disable_optimization")

NETWORK = ShiftedSpins(steps=1)


@pytest.fixture
def runners(monkeypatch):
    """The list of the runners that studies create during the test."""
    created = []

    def create_runner(progress):
        created.append(InterruptibleRunner(progress))
        return created[-1]

    monkeypatch.setattr("jaxnet.studies.study.InterruptibleRunner", create_runner)
    return created


@pytest.mark.parametrize("axis", [[3, 1], jnp.array([3, 1]), np.geomspace(3, 1, 2).round()])
def test_rows_of_a_steps_axis_equal_separate_studies(axis, runners):
    options = {"restarts": 3, "repeats": 2, "reference": -2000}
    build_functions = RestartRunner._build_functions
    with mock.patch.object(RestartRunner, "_build_functions", autospec=True, side_effect=build_functions) as build:
        table = jn.study(NETWORK, PROBLEM, grid={"shift": [0.0, 0.02], "steps": axis, "gain": [1, -1]}, **options)
    assert build.call_count == 1
    (control,) = runners[0]._controls
    assert control.work_planned == control.work_done == 4 * 6 * (3 + 1)
    assert (table["steps"].dtype.kind, table["steps"].tolist()) == ("i", ([3] * 4 + [1] * 4) * 2)
    for steps in (3, 1):
        expected = jn.study(NETWORK, PROBLEM, grid={"shift": [0.0, 0.02], "gain": [1, -1]}, steps=steps, **options)
        for name in (name for name in expected.columns if name != "seconds" and "time_to_solution" not in name):
            np.testing.assert_array_equal(table.where(steps=steps)[name], expected[name], name)


def test_stretch_sets_anneal_span_to_the_default_step_count_where_it_is_unset():
    def run_study(unset, **options):
        networks = {"unset": unset, "set": ShiftedSpins(steps=3, anneal_span=8)}
        return jn.study(networks, PROBLEM, grid={"steps": [2]}, restarts=20, **options)

    table = run_study(ShiftedSpins(steps=8), stretch=True)
    assert_same_table(table, run_study(ShiftedSpins(anneal_span=8)))
    assert table["mean"][0] == table["mean"][1] != jn.study(NETWORK, PROBLEM, steps=2, restarts=20)["mean"][0]


def test_stretch_rejects_an_annealed_flow():
    class AnnealedFlow(jn.Flow):
        anneals = True

        def vector_field(self, t, state, data):
            return -state / (1 + t)

    with pytest.raises(jn.InputError, match="AnnealedFlow, which is not a Map"):
        jn.study(AnnealedFlow(), PROBLEM, stretch=True)


def test_problem_without_a_reference_uses_its_best_value():
    table = jn.study(NETWORK, {"a": PROBLEM, 2: PROBLEM}, restarts=20, reference={2: -5000})
    assert table["reference"].tolist() == [table["seen_best"][0], -5000]


def test_progress_bar_shows_the_best_value_of_a_single_problem_only(runners):
    cut = jn.MaxCut(np.ones((4, 4)))
    jn.study(NETWORK, cut, restarts=20)
    jn.study(NETWORK, [cut, PROBLEM], restarts=20)
    bar = mock.Mock(n=0)
    for runner in runners:
        runner._update_bar(bar)
    bar.set_postfix_str.assert_called_once_with("best 4", refresh=False)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"grid": {"steps": [1]}, "steps": 1}, "`steps` must be omitted"),
        ({"grid": {"steps": [1, 2.5]}}, "`steps` must be a positive integer, but is 2.5"),
        ({"grid": {"steps": [0]}}, "`steps` must be a positive integer"),
        ({"reference": {"Isnig": 1}}, "Did you mean 'Ising'"),
        ({"reference": {"Ising": np.nan}}, "of 'Ising' must be a finite number"),
    ],
)
def test_invalid_argument_raises_input_error(changes, message):
    with pytest.raises(jn.InputError, match=message):
        jn.study(NETWORK, PROBLEM, **changes)


@pytest.mark.parametrize(
    ("values", "target", "expected_index"),
    [
        (np.float32([0.1, 0.3, 0.5]), 0.3, 1),
        (np.float32([-5, 1.2e-7, 0.1000004, 5]), 0, 1),
        (np.float32([-5, 1.2e-7, 0.1000004, 5]), 0.1, 2),
        ([-0.1, 1e-17, 0.1], 0, 1),
        ([1, 1 + 1e-8, 1 + 2e-8], 1 + 1.1e-8, 1),
        ([np.nan, 1, np.inf], np.inf, 2),
        ([1e-9, 1], 0, None),
        (np.float32([1e-9, 1e-8, 1]), 2e-9, None),
        ([0.3, np.inf], 0.30001, None),
    ],
)
def test_where_matches_the_nearest_value_up_to_rounding(values, target, expected_index):
    table = jn.Table({"network": np.arange(len(values)), "x": np.array(values, float)}, {}, {}, None, {})
    if expected_index is None:
        with pytest.raises(jn.InputError, match="`x` must be one of"):
            table.where(x=target)
    else:
        assert table.where(x=target)["network"].tolist() == [expected_index]


def test_steps_axis_accepts_rounding_error():
    axis = [1, np.nextafter(3, 0)]
    table = jn.study(NETWORK, PROBLEM, grid={"steps": axis}, restarts=20)
    assert (table["steps"].tolist(), table.where(steps=axis[1])["mean_steps"].tolist()) == ([1, 3], [3])


@pytest.mark.parametrize("values", [{"network": ["a", "b"]}, {"x": [1, 2]}, {"x": None}])
def test_where_rejects_a_value_that_is_not_one_name_or_number(values):
    table = jn.Table({"network": np.array(["a", "b"]), "x": np.array([2.0, 1.0])}, {}, {}, None, {})
    with pytest.raises(jn.InputError, match="must be one name or one number"):
        table.where(**values)


def test_integer_grid_values_must_be_equal():
    assert find_grid_value(np.array([10**8]), 10**8 + 1) is None

"""Parameters that follow the size of the problem."""

import numpy as np
import pytest

import jaxnet as jn
from jaxnet.tuning.parameter_names import get_tunable_names
from jaxnet.tuning.parameter_transform import ParameterTransform
from jaxnet.tuning.result import _format_parameter
from tests.helpers import assert_close, make_euclidean_tsp

NETWORK = jn.presets.slf_tsp(D=jn.PowerOfN(jn.Linear(1, 2), 2, 10), start_noise=jn.PowerOfN(0.5, -1))


@pytest.mark.usefixtures("disable_optimization", "x64")
def test_run_equals_one_with_the_values_for_its_size():
    problem, expected = make_euclidean_tsp(5), NETWORK.replace(D=jn.Linear(0.25, 0.5), start_noise=0.1)
    runs = [jn.simulate(network, problem, steps=5, restarts=2, seed=1).ys for network in (NETWORK, expected)]
    assert_close(*runs, 1e-9)
    data, state = NETWORK.prepare(problem), runs[0][0, 0]
    assert_close(NETWORK.vector_field(7, state, data), expected.vector_field(7, state, data), 1e-12)


def test_small_problem_gets_the_value_at_the_minimum_size():
    assert [jn.PowerOfN(3, -1, 50, min_size=25).evaluate(n) for n in (5, 25, 100)] == [6, 6, 1.5]


def test_exponent_is_tuned_across_zero():
    assert {"D", "start_noise"} <= set(names := get_tunable_names(NETWORK)) and "energy.D.power" not in names
    for name, size in (("D", 3), ("energy.D.power", 1)):
        moved = ParameterTransform(NETWORK, [name], {}).build_network(np.full(size, -3.0)).energy.D
        assert moved.power < 0 < moved.factor.start


def test_bounds_limit_the_factor_but_not_the_exponent():
    transform = ParameterTransform(NETWORK, ["start_noise"], {"start_noise": (0.25, 1)})
    moved = transform.build_network(np.full(2, 5.0)).start_noise
    assert 0.9 < moved.factor < 1 < moved.power


def test_tuning_result_prints_the_factor_and_the_exponent():
    assert _format_parameter(NETWORK.energy.D) == "(1, 2) * (n/10)^(2)"


def test_unknown_size_raises_input_error():
    class Scaling(jn.Map):
        gain: float = jn.parameter(jn.PowerOfN(1, 1))

        def step(self, t, state, x, data):
            return self.gain * state

    with pytest.raises(jn.InputError, match="no attribute `neurons`"):
        Scaling().vector_field(0, np.ones(2), None)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lam": jn.PowerOfN(0.5, 1)}, "a number or a schedule"),
        ({"eps": jn.PowerOfN(-1, 1)}, "must be positive"),
        ({"eps": jn.PowerOfN(1, jn.Linear(np.nan, 1))}, "`eps.power` must be finite"),
    ],
)
def test_value_that_could_leave_its_range_raises_input_error(changes, message):
    with pytest.raises(jn.InputError, match=message):
        NETWORK.replace(**changes)

import numpy as np
import pytest

import jaxnet as jn
from tests.helpers import assert_close, make_euclidean_tsp

pytestmark = pytest.mark.usefixtures("disable_optimization", "x64")


class Clock(jn.Map):
    """The state is the t of the last step."""

    anneals = True

    def step(self, t, state, x, data):
        return 0 * state + t


def test_run_of_any_length_covers_the_anneal():
    trajectory = jn.simulate(Clock(anneal_span=10), y0=[0.0], steps=4)
    assert_close(np.ravel(trajectory.ys), [0, 0, 2.5, 5, 7.5], 1e-12)
    assert trajectory.ts.tolist() == [0, 1, 2, 3, 4]


def test_stretched_chaotic_network_equals_one_with_faster_decay():
    problem, options = make_euclidean_tsp(5), {"steps": 5, "restarts": 2, "seed": 1}
    stretched = jn.presets.wang_tsp(beta=0.01, noise_decay=0.02, anneal_span=200)
    expected = jn.presets.wang_tsp(beta=1 - 0.99**40, noise_decay=1 - 0.98**40)
    assert_close(jn.simulate(stretched, problem, **options).ys, jn.simulate(expected, problem, **options).ys, 1e-9)


@pytest.mark.parametrize("name", ["anneal_span", "network.anneal_span"])
def test_augmented_lagrangian_stretches_its_network_once(name):
    network = jn.presets.chaotic_binary(**{name: 2000})
    assert network.time(250, 500) == 1000
    assert network._get_inner_time(1000.0) == 1000


def test_vector_field_evaluates_schedules_over_the_stretched_range():
    class Ramp(Clock):
        level: float = jn.parameter(jn.Linear(0, 1))

        def step(self, t, state, x, data):
            return state + self.level

    assert_close(Ramp(steps=10, anneal_span=40).vector_field(10.0, np.zeros(1), None), [0.25], 1e-12)


def test_invalid_anneal_span():
    with pytest.raises(jn.InputError, match="`anneal_span` must be"):
        jn.presets.slf_tsp(anneal_span=0)
    with pytest.raises(jn.InputError, match="Logistic, which does not set `anneals`, but is 5"):
        jn.Logistic(anneal_span=5)


def test_early_stopping_does_not_change_stretched_results(hopfield10):
    network = jn.presets.slf_tsp(noise=0.002, anneal_span=3000)
    stopped, full = (jn.solve(hopfield10, network, steps=600, restarts=2, early_stop=flag) for flag in (True, False))
    assert stopped.steps.min() < 600
    np.testing.assert_array_equal(stopped.values, full.values)

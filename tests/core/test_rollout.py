"""Step counts, schedules, memory use and recompilation of `rollout`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnet as jn
from tests.helpers import assert_close, make_asymmetric_tsp, make_euclidean_tsp, sample_initial_state


class Accumulator(jn.Map):
    rate: float = jn.parameter(1.0)

    def vector_field(self, t, state, data):
        return self.rate * jnp.ones_like(state)


class QuadraticInTime(jn.Flow):
    """dy/dt = 2t, whose solution is t²."""

    def vector_field(self, t, state, data):
        return 2 * t * jnp.ones_like(state)


@pytest.mark.parametrize(("steps", "interval"), [(0, 1), (5, 7), (19, 1), (103, 5), (300, 17)])
def test_every_step_is_taken_and_recorded_once(steps, interval):
    final, history = jn.rollout(Accumulator(), None, 0.0, steps, record="state", record_every=interval)
    assert final == steps
    np.testing.assert_array_equal(history["state"], np.arange(0, steps + 1, interval))


@pytest.mark.parametrize(
    ("schedule", "values"),
    [
        (jn.Linear(0, 4), [0, 1, 2, 3]),
        (jn.Geometric(1, 16), [1, 2, 4, 8]),
        (jn.Piecewise([0, 2, 0]), [0, 1, 2, 1]),
        (lambda s: 16 * s**2, [0, 1, 4, 9]),
    ],
)
def test_schedule_is_evaluated_at_fraction_of_run(schedule, values):
    _, history = jn.rollout(Accumulator(schedule), None, 0.0, 4, record="state")
    assert_close(np.diff(history["state"]), np.array(values), 1e-5)


def test_time_integrates_scheduled_dt():
    final, history = jn.rollout(
        QuadraticInTime(dt=jn.Linear(0.001, 0.003)), None, 0.0, 1000, record={"t": lambda t, *_: t}
    )
    assert history["t"][-1] == pytest.approx(2, rel=1e-5)
    assert final == pytest.approx(4, rel=2e-3)


def test_reverse_mode_memory_grows_as_square_root_of_steps():
    network, problem = jn.presets.slf_tsp(), make_euclidean_tsp(20)
    state = sample_initial_state(network, problem)

    def measure_memory(steps):
        gradient = jax.jit(jax.grad(lambda network: jn.rollout(network, problem, state, steps).sum()))
        return gradient.lower(network).compile().memory_analysis().temp_size_in_bytes

    assert measure_memory(40_000) < 11 * measure_memory(400)
    assert measure_memory(40_000) < 1000 * state.nbytes


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("name", ["slf_tsp", "potts"])
def test_traced_and_concrete_distances_give_same_state(name):
    matrix = make_asymmetric_tsp(6).distances + 3
    matrix[0, 1] = np.inf
    network, problem = jn.presets.get(name), jn.TSP(matrix)
    state = sample_initial_state(network, problem)
    traced = jax.jit(lambda problem: jn.rollout(network, problem, state, 3))(problem)
    assert_close(traced, jn.rollout(network, problem, state, 3), 1e-9)


def test_rollout_does_not_recompile_for_new_values(record_compilations):
    state = np.zeros((5, 5), np.float32)
    with record_compilations() as events:
        jn.rollout(jn.presets.slf_tsp(scale=1), make_euclidean_tsp(5), state, 21)
    assert events
    with record_compilations() as events:
        jn.rollout(jn.presets.slf_tsp(D=3, lam=1, scale=2), make_euclidean_tsp(5, seed=1), state + 1, 21)
    assert not events

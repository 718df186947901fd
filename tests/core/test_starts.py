"""Independent seeds for restarts that share one initial state."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnet as jn
from jaxnet.core.starts import broadcast_initial_state, seed_to_key_data

PROBLEM = jn.Ising(np.triu(np.random.default_rng(0).choice([-1.0, 1.0], (32, 32)), 1))
HIGH_TEMPERATURE_NETWORK = jn.DiscreteHopfield(temperature=20.0)
INITIAL_STATE = jn.NoisyState(np.ones(32, "int8"), np.uint32(7))


def test_solve_reseeds_copies_of_one_state():
    def solve_from_state(restarts, seed=0, state=INITIAL_STATE):
        return jn.solve(PROBLEM, HIGH_TEMPERATURE_NETWORK, init=state, restarts=restarts, steps=5, seed=seed).solutions

    solutions = solve_from_state(64)
    assert len(np.unique(solutions, axis=0)) == 64
    np.testing.assert_array_equal(solutions[0], jn.rollout(HIGH_TEMPERATURE_NETWORK, PROBLEM, INITIAL_STATE, 5).a)
    np.testing.assert_array_equal(solve_from_state(40), solutions[:40])
    for other in (solve_from_state(64, seed=1), solve_from_state(64, state=INITIAL_STATE._replace(seed=np.uint32(8)))):
        assert (other != solutions).any(1)[1:].all()


def test_simulate_reseeds_copies_of_one_state():
    states = jn.simulate(HIGH_TEMPERATURE_NETWORK, PROBLEM, y0=INITIAL_STATE, restarts=8, steps=5).ys
    assert (states.a[:, 0] == 1).all()
    assert len(np.unique(states.a[:, -1], axis=0)) == 8


class MapWithoutInit(jn.Map):
    def step(self, t, state, x, data):
        return state


class MapWithSeeds(MapWithoutInit):
    """A map whose state has three types of unnamed seed, a counter and a random index."""

    def init(self, key, data):
        seeds = key, jax.random.key_data(key), jax.random.randint(key, (), 0, 2**31 - 1)
        return *seeds, jnp.uint32(0), jax.random.randint(key, (2,), 0, 1000, jnp.uint32)


def count_distinct_copies(network, state):
    """Broadcast `state` to 50 restarts, and return the number of distinct values of each leaf."""
    batch = jax.tree.map(lambda leaf: leaf[None], state)
    copies = broadcast_initial_state(network, None, batch, 50, seed_to_key_data(0))
    assert jax.tree.all(jax.tree.map(lambda a, b: a.dtype == b.dtype and (a[:1] == b).all(), copies, batch))
    return [len({str(row) for row in leaf}) for leaf in jax.tree.leaves(copies)]


def test_seeds_vary_and_other_integers_stay_equal():
    network = MapWithSeeds()
    assert count_distinct_copies(network, network.init(jax.random.key(0), None)) == [50, 50, 50, 1, 1]


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("noise_seed", np.int32(3), 50),
        ("seeds", np.arange(9, dtype=np.uint32), 50),
        ("stream", np.array([0, 3], np.uint32), 50),
        ("monkey_count", np.int32(3), 1),
        ("seed_fraction", np.float32(3), 1),
    ],
)
def test_seeds_are_detected_by_name_or_layout_without_init(name, value, expected):
    assert count_distinct_copies(MapWithoutInit(), {name: value}) == [expected]

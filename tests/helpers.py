"""Problems, networks and assertions that several test modules share."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np

import jaxnet as jn

HOPFIELD10_OPTIMUM = 2.690671


def make_euclidean_tsp(n, seed=0):
    """Return a TSP on `n` uniformly random points in the unit square."""
    return jn.TSP.from_coordinates(np.random.default_rng(seed).random((n, 2)))


def make_asymmetric_tsp(n, seed=0):
    return jn.TSP(np.random.default_rng(seed).random((n, n)))


def compute_tour_length(matrix, tour):
    return sum(matrix[a][b] for a, b in itertools.pairwise([*tour, tour[0]]))


def compute_optimal_length(problem):
    """Return the length of the shortest tour, by exhaustive search."""
    return min(
        compute_tour_length(problem.distances, (0, *order)) for order in itertools.permutations(range(1, problem.n))
    )


def sample_initial_state(network, problem, seed=0):
    """Return the initial state of restart 0."""
    return jax.tree.map(lambda leaf: leaf[0], jn.starts(network, problem, 1, seed))


def enumerate_spins(spin_count):
    return np.array(list(itertools.product([-1, 1], repeat=spin_count)))


def flatten_tree(tree):
    """Concatenate all leaves into one vector."""
    return jnp.concatenate([jnp.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def assert_close(actual, expected, tolerance):
    """Compare two pytrees leaf by leaf, with `tolerance` as both the relative and the absolute tolerance."""
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance), actual, expected)


def assert_same_table(actual, expected):
    """Compare two studies' tables, except for the columns that hold times."""
    assert list(actual.columns) == list(expected.columns)
    for name in actual.columns:
        if name != "seconds" and "time_to_solution" not in name:
            np.testing.assert_array_equal(actual[name], expected[name], name)
    np.testing.assert_equal(actual.records, expected.records)
    np.testing.assert_equal(actual.solutions, expected.solutions)


def make_hopfield_circuit(weights, activation=None, **settings):
    return jn.ContinuousHopfield(jn.QuadraticEnergy(weights), activation or jn.Tanh(u0=0.5), **settings)


STABLE_CIRCUIT, OSCILLATING_CIRCUIT = make_hopfield_circuit([[0, 1], [1, 0]]), make_hopfield_circuit([[1, -1], [1, 1]])
CHAOTIC_CIRCUIT = make_hopfield_circuit([[3.4, -1.6, 0.7], [2.5, 0, 0.95], [-9, 0.5, 0]], jn.Tanh(u0=1), dt=0.02)


def evaluate_slf_objective(x):
    """Evaluate the two-variable test function of the SLF presentation. Its global minimum is 0, at (0.7, 0.5)."""
    return (x[0] - 0.7) ** 2 * ((x[1] + 0.6) ** 2 + 0.1) + (x[1] - 0.5) ** 2 * ((x[0] + 0.4) ** 2 + 0.15)


class ExponentialGrowth(jn.Flow):
    """dy/dt = a·y. The field `a` is a plain float, not declared with `jn.parameter`."""

    a: float = 1.0

    def vector_field(self, t, state, data):
        return self.a * state


class Henon(jn.Map):
    a: float = jn.parameter(1.4)
    b: float = jn.parameter(0.3)

    def step(self, t, state, x, data):
        return jnp.array([1 - self.a * state[0] ** 2 + state[1], self.b * state[0]])


class UserFlow(jn.Flow):
    """A TSP flow for one restart. Its negative axes would mix restarts if the engine did not use `vmap`."""

    gain: float = jn.parameter(8.0)

    def vector_field(self, t, state, data):
        x = jax.nn.sigmoid(self.gain * state)
        neighbor_cost = data.distances @ (jnp.roll(x, 1, -1) + jnp.roll(x, -1, -1))
        return 4 - 2 * x.sum(-1, keepdims=True) - 2 * x.sum(-2, keepdims=True) + 3 * x - neighbor_cost - state


class UserMap(jn.Map):
    """A TSP map for one restart that implements only `vector_field`."""

    rate: float = jn.parameter(0.1)

    def vector_field(self, t, state, data):
        return self.rate * (jax.nn.softmax(5 * state, axis=-1) - state - data.distances @ jnp.roll(state, 1, -1))


class UserEnergy(jn.Energy):
    """A TSP energy for one restart that implements only `value`."""

    weight: float = jn.parameter(1.0)

    def value(self, x, data):
        penalty = ((x.sum(-1) - 1) ** 2).sum() + ((x.sum(-2) - 1) ** 2).sum() + 2 * (x * (1 - x)).sum()
        return penalty / 2 + self.weight * (x * (data.distances @ jnp.roll(x, -1, -1))).sum()

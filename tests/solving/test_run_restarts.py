"""`run_restarts`: its agreement with `solve`, its behavior under transformations, and its values."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import sparse

import jaxnet as jn
from jaxnet.backend.jaxprs import iterate_equations
from jaxnet.core.arrays import cast_floats
from jaxnet.core.starts import as_key_data, seed_to_key_data
from jaxnet.solving import device_scoring
from tests.conformance.cases import make_function, make_ising, make_program, make_qap, make_tsp
from tests.helpers import make_euclidean_tsp

KEY = jax.random.key(3)


class RandomWalk(jn.Map):
    """A user's network with noise. Its state diverges if `gain` is huge."""

    gain: float = jn.parameter(1.0)

    def step(self, t, state, x, data):
        return self.gain * state

    def noise_amplitude(self, t, state, x, data):
        return 0.2


class Placement(jn.Problem):
    """A user's problem with matrix solutions: select at most one cell of each row."""

    profits: np.ndarray
    shape, maximize = (2, 3), True

    def decode(self, x):
        return (x > 0.5).astype(jnp.int32)

    def value(self, cells):
        return (self.profits * cells).sum() + 10

    def is_feasible(self, cells):
        return cells.sum(1) <= 1


@pytest.mark.usefixtures("disable_optimization")
def test_key_reproduces_solve_across_batches():
    network, problem = RandomWalk(gain=jn.Linear(1.2, 0.8), steps=12, check_every=5), Placement(np.eye(2, 3) + 0.5)
    expected = jn.solve(problem, network, restarts=20, seed=3, dtype="float32")
    with jax.numpy_rank_promotion("raise"):
        actual = jax.jit(lambda problem, key: jn.run_restarts(network, problem, key, 20))(problem, KEY)
    assert 0 < expected.valid.sum() < 20
    assert (expected.best_values > expected.values).any()
    for name, array in vars(actual).items():
        np.testing.assert_array_equal(array, getattr(expected, name), name)


def test_scan_of_vmap_matches_rollouts():
    """Map over distances, a parameter and legacy keys, inside a scan over the number of steps."""
    matrices, gains, seeds = np.random.default_rng(0).random((2, 3, 3)), np.array([0.9, 1.1]), np.arange(2)

    def run_instance(distances, gain, seed, steps):
        return jn.run_restarts(RandomWalk(gain), jn.TSP(distances), jax.random.PRNGKey(seed), 12, steps)

    def run_instances(_, steps):
        return None, jax.vmap(run_instance, (0, 0, 0, None))(matrices, gains, seeds, steps)

    _, result = jax.jit(lambda: jax.lax.scan(run_instances, None, jnp.array([60, 7])))()
    network, problem = RandomWalk(gains[1]), jn.TSP(matrices[1])
    run_rollouts = jax.vmap(lambda state, restart: jn.rollout(network, problem, state, 7, seed=1, restart=restart))
    tours = np.argmax(jax.jit(run_rollouts)(jn.starts(network, problem, 12, seed=1), np.arange(12)).tolist(), 1)
    solutions, values, valid = (np.asarray(array)[1, 1] for array in result)
    assert 0 < valid.sum() < 12
    np.testing.assert_array_equal(solutions, tours)
    np.testing.assert_allclose(values, problem.evaluate(tours), rtol=1e-6)


def test_traced_qubo_gives_its_own_values_and_rejects_divergence():
    Q = np.random.default_rng(0).normal(size=(4, 4))

    @eqx.filter_jit
    def run_qubo(network, Q):
        return jn.run_restarts(network, jn.QUBO(Q, maximize=True, offset=5), KEY, 2, 5)

    result = run_qubo(RandomWalk(), Q)
    np.testing.assert_allclose(result.values, jn.QUBO(Q, offset=5).evaluate(result.solutions), rtol=1e-6)
    diverged = run_qubo(RandomWalk(gain=1e30), Q)
    assert not np.any(diverged.valid.tolist())
    assert np.isnan(diverged.best_values.tolist()).all()


@pytest.mark.usefixtures("disable_optimization")
def test_function_may_close_over_a_tracer():
    def run_instance(center):
        return jn.run_restarts(RandomWalk(), jn.Function(lambda x: (x[0] - center) ** 2, [(0, 1)]), KEY, 2, 1)

    centers = np.array([0.25, 3])
    solutions, values, _ = map(np.asarray, jax.jit(jax.vmap(run_instance))(centers))
    np.testing.assert_allclose(values, (solutions[..., 0] - centers[:, None]) ** 2, rtol=1e-5)
    spreads = jax.vmap(lambda center: jn.Function(lambda x: x[0] - center, [(0, 1)]).spread)(centers)
    assert spreads.tolist() == [1, 1]


def test_derivative_raises_unless_stopped():
    def compute_mean(gain):
        return jn.run_restarts(RandomWalk(gain), make_ising(0), KEY, 1, 5).values.mean()

    with pytest.raises(jn.InputError, match="smoothed_value_and_grad"):
        jax.eval_shape(jax.grad(compute_mean), 1.0)
    assert jax.eval_shape(jax.grad(lambda gain: gain * compute_mean(jax.lax.stop_gradient(gain))), 1.0).shape == ()


def test_memory_does_not_grow_with_batches():
    def get_max_size(jaxpr):
        return max(variable.aval.size for equation in iterate_equations(jaxpr) for variable in equation.outvars)

    def run_instance(xy):
        return jn.run_restarts("slf_tsp", jn.TSP.from_coordinates(xy), KEY, 4096)

    with jax.default_device(jax.devices("cpu")[0]):
        assert get_max_size(jax.make_jaxpr(jax.vmap(run_instance))(np.ones((2, 30, 2)))) < 4096 * 30 * 30 / 4


BITS = [[1, 0, 1], [0, 0, 1], [1, 1, 1], [0, 2, 0], [-1, 1, 1]]
TOURS = [[0, 1, 2, 3, 4], [4, 1, 3, 2, 0], [0, 0, 1, 2, 3], [0, 1, 2, 3, 5]]
SCORING_CASES = {
    "penalized QUBO": (jn.QUBO(np.array([[0.01, 1e7, 0], [0, 0.02, 0], [0, 0, 0.04]])), BITS),
    "sparse Max-Cut": (jn.MaxCut(sparse.csr_array(np.triu(np.ones((3, 3)), 1)), offset=2), BITS),
    "program": (jn.BinaryProgram([1, 2.5, 3], A_ub=[[1, 1, 1]], b_ub=[2], maximize=True), BITS),
    "QAP": (make_qap(0), TOURS),
    "distant cities": (jn.TSP.from_coordinates(make_tsp(0).coordinates + 1e7), TOURS),
    "function": (make_function(0), [[0.1, 0.2, 0.3], [0.1, 0.2, 0.9]]),
}


@pytest.mark.parametrize(("problem", "solutions"), SCORING_CASES.values(), ids=SCORING_CASES)
def test_device_costs_match_host_costs(problem, solutions, monkeypatch):
    monkeypatch.setattr(device_scoring, "_MAX_TABULATED_CITIES", 0)
    scorer = cast_floats(device_scoring.create_scorer(problem, np.dtype(np.float32)), np.float32)
    costs = np.asarray(eqx.filter_jit(type(scorer).compute_costs)(scorer, np.transpose(solutions)))
    np.testing.assert_allclose(np.where(np.isinf(costs), np.nan, costs), problem.compute_costs(solutions), rtol=1e-6)


def test_key_types():
    np.testing.assert_array_equal(as_key_data("key", KEY), seed_to_key_data(3))
    assert jax.eval_shape(lambda: as_key_data("key", jax.random.key(0, impl="rbg"))).shape == (2,)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"key": 0}, "`key` must be one PRNG key"),
        ({"key": np.zeros((3, 2), np.uint32)}, "`key` must be one PRNG key"),
        ({"restarts": 0}, "`restarts` must be a positive integer"),
        ({"restarts": 2**31 - 1, "problem": make_euclidean_tsp(300)}, "Use fewer restarts"),
        ({"steps": 2.5}, "`steps` must be a positive integer"),
        ({"update": "random"}, "update"),
        ({"problem": [make_tsp(0)]}, "`problem` must be one problem"),
        ({"problem": make_program(0)}, "jn.convex.solution"),
        (
            {"network": "multipliers", "problem": jn.BinaryProgram([1, 1], A_eq=[[2**25, 3]], b_eq=[2**25 + 3])},
            "float64",
        ),
    ],
)
def test_invalid_argument_raises(changes, message):
    with pytest.raises(jn.InputError, match=message):
        jn.run_restarts(**{"network": "slf_tsp", "problem": make_tsp(0), "key": KEY, "restarts": 2} | changes)


@pytest.mark.parametrize(("restarts", "message"), [(None, "must be static"), (2, "`steps` must be an integer scalar")])
def test_invalid_tracer_raises(restarts, message):
    with pytest.raises(jn.InputError, match=message):
        jax.eval_shape(lambda value: jn.run_restarts("slf_tsp", make_tsp(0), KEY, restarts or value, value), 2.0)

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import Bounds

import jaxnet as jn
from benchmarks.problems import objectives
from tests.helpers import assert_close, evaluate_slf_objective

pytestmark = pytest.mark.usefixtures("disable_optimization")

INITIAL_POTENTIALS = [0.383, 0.283]


@pytest.fixture(scope="module")
def slf_problem():
    return jn.Function(evaluate_slf_objective, [(0, 1), (0, 1)])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_settling_steps_match_the_slf_presentation(slf_problem, dtype):
    grid = {"alpha": [0.05, 0.1], "lam": [1 / 3, 1 / 2, 1]}
    steps = jn.settling_step("slf_function", slf_problem, y0=INITIAL_POTENTIALS, steps=8000, grid=grid, dtype=dtype)
    np.testing.assert_allclose(steps, [[429, 803, 1884], [649, 1386, np.nan]], atol=5, rtol=0)
    final_outputs = jn.simulate(
        "slf_function", slf_problem, y0=INITIAL_POTENTIALS, grid=grid, record_every=5000, dtype=dtype
    ).xs[:, :, 1]
    assert abs(final_outputs[~np.isnan(steps)] - [0.7, 0.5]).max() < 1e-4
    assert slf_problem.evaluate(final_outputs[~np.isnan(steps)]).max() < 1e-8


def test_settling_step_precedes_convergence_to_the_minimum(slf_problem):
    xs = jn.simulate("slf_function", slf_problem, y0=INITIAL_POTENTIALS).xs
    np.testing.assert_allclose(xs[803], [0.618, 0.534], atol=1e-3)
    np.testing.assert_allclose(xs[2000], [0.68324, 0.50695], atol=1e-4)
    result = jn.solve(slf_problem, "slf_function", init=INITIAL_POTENTIALS)
    assert_close(result.solution, xs[-1], 1e-9)


class GradientFlow(jn.Flow):
    def vector_field(self, t, state, data):
        return -jax.grad(evaluate_slf_objective)(state)


def test_stationary_points_differ_from_those_in_the_slf_presentation():
    equilibria = jn.equilibria(GradientFlow(), bounds=[(-1, 1)] * 2, restarts=60)
    assert [equilibrium.stability for equilibrium in equilibria] == ["stable", "saddle", "stable"]
    assert_close(
        np.array([equilibrium.state for equilibrium in equilibria]),
        np.array([[-0.25515, -0.42638], [-0.01902, -0.20024], [0.7, 0.5]]),
        1e-5,
    )
    assert evaluate_slf_objective(equilibria[0].state) == pytest.approx(0.265465, abs=1e-6)
    gradients = jax.jit(jax.vmap(jax.grad(evaluate_slf_objective)))(np.array([[0.6, 0.4], [0.6, 0.5]]))
    assert_close(gradients, np.array([[-0.2, -0.21], [-0.262, 0.022]]), 1e-5)


@pytest.mark.parametrize(
    ("f", "n"),
    [
        (f, 2)
        for f in (
            objectives.evaluate_published_example,
            objectives.evaluate_rastrigin,
            objectives.evaluate_ackley,
            objectives.evaluate_camel,
        )
    ]
    + [(objectives.evaluate_rosenbrock, 10)],
)
def test_defaults_find_the_global_minimum_of_shifted_and_scaled_objectives(f, n):
    for seed in range(100, 103):
        objective = objectives.generate_transformed_objective(f, n, seed)
        result = jn.solve(jn.Function(objective, objective.bounds))
        assert objective.compute_optimality_gap(result.value) < 1e-8
        assert result.value == pytest.approx(objective(result.solution), rel=1e-13)


def test_objective_with_numpy_data_runs_in_float32_before_and_after_a_float64_solve():
    times = np.linspace(0, 10, 50)
    measured = 2.5 * np.exp(-0.3 * times)

    @jax.jit
    def compute_squared_error(p):
        return ((p[0] * jnp.exp(-p[1] * times) - measured) ** 2).sum()

    assert compute_squared_error(jnp.ones(2)) > 1
    result = jn.solve(jn.Function(compute_squared_error, [(0, 10), (0, 5)]))
    assert_close(result.solution, np.array([2.5, 0.3]), 1e-10)
    assert compute_squared_error.__wrapped__(jnp.asarray(result.solution)) < 1e-10


def test_huge_values_near_the_bounds_do_not_loosen_convergence_or_target():
    problem = jn.Function(lambda x: (jnp.cosh(x - 1) - 1).sum(), [(-700, 700)] * 10)
    assert jn.solve(problem).value < 1e-12 and jn.solve(problem, target=0).value <= 1e-9


def evaluate_nonsmooth_objective(x):
    """Return a value that is minimal at the bound of x[0], at a kink in x[1], and next to a NaN region in x[2]."""
    return x[0] + abs(x[1] - 0.25) + x[2] * jnp.log(x[2]) + x[3]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_solve_handles_active_bounds_kinks_nan_regions_and_fixed_variables(dtype):
    function = jn.Function(evaluate_nonsmooth_objective, [(0.7, 3), (-1, 1), (-2, 1), (2, 2)])
    result = jn.solve(function, dtype=dtype)
    assert_close(result.solution, np.array([0.7, 0.25, 1 / np.e, 2]), 1e-3)
    assert result.value == pytest.approx(2.7 - 1 / np.e, abs=1e-5) and result.solution[0] >= 0.7
    assert np.isnan(function.evaluate([[0.6, 0, 1, 2], [1, 0, -1, 2]])).all()


def test_solve_accepts_restarts_targets_and_problem_lists(slf_problem, hopfield10):
    runs = jn.solve(slf_problem, restarts=20, reference=0)
    assert runs.solutions.shape == (20, 2) and runs.success_rate == 1 and runs.settings["dtype"] == "float64"
    assert_close(runs.values, evaluate_slf_objective(runs.solutions.T), 1e-15)
    assert jn.solve(slf_problem, target=1e-3).stopped_by == "target"
    networks = [type(result.network) for result in jn.solve([slf_problem, hopfield10], restarts=20)]
    assert networks == [jn.ChaoticDescent, jn.MoveNetwork]


def test_function_that_is_nan_everywhere_has_no_solution():
    result = jn.solve(jn.Function(lambda x: jnp.log(x[0]), Bounds([-2], [-1])), restarts=1)
    assert result.solution is None and "not finite" in str(result)


@pytest.mark.parametrize(
    ("f", "bounds", "message"),
    [
        (lambda x: np.sin(x).sum(), [(0, 1)], r"jax\.numpy"),
        (lambda x: math.sin(x[0]), [(0, 1)], r"jax\.numpy"),
        (lambda x, y: x + y, [(0, 1)] * 2, "one vector of 2"),
        (lambda x: x[0] + x[2], [(0, 1)] * 2, "one vector of 2"),
        (lambda x: x, [(0, 1)] * 2, "one real number"),
        (jnp.sum, [(np.inf, np.inf), (0, 1)], "variable 0"),
        (jnp.sum, [(0, None), (0, np.nan)], "variable 1"),
        (jnp.sum, [(0, 1), (1, 0)], "variable 1"),
        (jnp.sum, ([0, 0], [1, 1]), "no variable is free"),
        (jnp.sum, [0, 1, 2], "pair for each"),
        ("f", [(0, 1)], "a function"),
    ],
)
def test_invalid_function_or_bounds_raises(f, bounds, message):
    with pytest.raises(jn.InputError, match=message):
        jn.Function(f, bounds)


def test_network_for_another_problem_type_raises(slf_problem, hopfield10):
    with pytest.raises(jn.InputError, match="a TSP"):
        jn.solve(slf_problem, "slf_tsp")
    with pytest.raises(jn.InputError, match="a Function"):
        jn.solve(hopfield10, "slf_function")

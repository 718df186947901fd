"""Tests that the tracking of each restart's best solution is invariant to the scale and offset of the costs."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest

import jaxnet as jn

pytestmark = pytest.mark.usefixtures("disable_optimization")

DISTANCES, FLOWS = np.random.default_rng(0).uniform(1, 2, (2, 6, 6))


class PseudorandomPermutationMap(jn.Map):
    """A map that decodes to uncorrelated permutations, so that the best solution is rarely the last."""

    def step(self, t, state, x, data):
        return jnp.sin(1000 * state + t)

    def decode(self, state, x, data):
        return jnp.argsort(state[0])


@pytest.mark.parametrize(("scale", "offset"), [(1e-60, 0), (1e60, 0), (1, 1e9)])
@pytest.mark.parametrize("create_problem", [jn.TSP, lambda matrix: jn.QAP(FLOWS, matrix)], ids=["TSP", "QAP"])
def test_best_permutation_has_minimum_recorded_cost(create_problem, scale, offset):
    problem = create_problem(scale * DISTANCES + offset)
    record = {"solution": lambda t, state, x, data: jnp.argsort(state[0])}
    result = jn.solve(problem, PseudorandomPermutationMap(check_every=1), restarts=2, steps=30, record=record)
    expected = problem.evaluate(result.history["solution"]).min(1)
    assert result.best_values == pytest.approx(expected, rel=1e-14, abs=0)


@pytest.mark.parametrize("scale", [1e-60, 1e60])
def test_best_spins_have_minimum_recorded_cost(scale):
    class PseudorandomSpinMap(PseudorandomPermutationMap):
        decode = jn.Map.decode

    problem = jn.Ising(scale * np.triu(DISTANCES, 1))
    result = jn.solve(problem, PseudorandomSpinMap(check_every=1), restarts=2, steps=30, record="state")
    expected = problem.evaluate(np.where(result.history["state"] > 0, 1, -1)).min(1)
    assert result.best_values == pytest.approx(expected, rel=1e-14, abs=0)


def test_well_scaled_problems_use_default_precision():
    with_missing_edges = np.where(np.eye(6, k=1), np.inf, DISTANCES)
    problems = [
        jn.TSP(with_missing_edges),
        jn.TSP(np.ones((6, 6))),
        jn.QAP(FLOWS, DISTANCES),
        jn.load("cities8"),
        jn.TSP([[0]]),
    ]
    assert [problem.dtype for problem in problems] == [None] * 5


@pytest.mark.parametrize("scale", [1e-300, 1e300])
def test_data_whose_squares_exceed_float64_range_is_solved_or_rejected(scale):
    with pytest.raises(jn.InputError, match="largest coordinate"):
        jn.TSP.from_coordinates(scale * DISTANCES[:, :2])
    problem = jn.QAP(FLOWS, scale * DISTANCES)
    optimum = problem.evaluate(list(itertools.permutations(range(6)))).min()
    assert jn.solve(problem, restarts=2).values.tolist() == [optimum] * 2

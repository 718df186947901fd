import itertools

import numpy as np
import pytest

import jaxnet as jn
from jaxnet.problems.permutation import to_permutation_matrix

SMALL_QAP = jn.QAP([[0, 5, 2], [5, 0, 3], [2, 3, 0]], [[0, 8, 15], [8, 0, 13], [15, 13, 0]])
PERMUTATIONS = np.array(list(itertools.permutations(range(6))))


def make_random_qap(seed, factor=1.0):
    """Return an asymmetric QAP of size 6 with nonzero diagonals and entries of both signs."""
    flow, distance = np.random.default_rng(seed).normal(size=(2, 6, 6))
    return jn.QAP(factor * flow, distance)


def test_costs_are_exact_and_to_qubo_preserves_them():
    permutations = np.array(list(itertools.permutations(range(3))))
    assert SMALL_QAP.evaluate(permutations[0]) == 218
    assert sorted(SMALL_QAP.evaluate(permutations)) == [218, 222, 238, 250, 252, 260]
    states = np.array(list(itertools.product([0, 1], repeat=9)))
    for problem in (SMALL_QAP, jn.QAP(*np.random.default_rng(0).normal(size=(2, 3, 3)))):
        qubo, costs = problem.to_qubo(), problem.evaluate(permutations)
        assert qubo.evaluate(to_permutation_matrix(permutations).swapaxes(1, 2).reshape(6, 9)) == pytest.approx(costs)
        assert qubo.evaluate(states).min() == pytest.approx(costs.min())
    assert jn.solve(SMALL_QAP).value == 218 and np.isnan(SMALL_QAP.evaluate([0, 0, 1]))


@pytest.mark.parametrize(("seed", "factor"), [(0, 1), (1, 1e-9), (2, 1e9), (3, 0)])
def test_small_problems_match_brute_force(seed, factor):
    problem = make_random_qap(seed, factor)
    result = jn.solve(problem, steps=50)
    assert result.value == pytest.approx(problem.evaluate(PERMUTATIONS).min(), rel=1e-12, abs=0)
    assert result.value == pytest.approx(
        (problem.flow * problem.distance[np.ix_(result.solution, result.solution)]).sum()
    )


def test_restarts_escape_deep_local_minima():
    for problem in map(make_random_qap, range(5)):
        runs = jn.solve(problem, restarts=16)
        assert np.isclose(runs.best_values, problem.evaluate(PERMUTATIONS).min()).mean() > 0.7


def test_restarts_end_in_local_minima_of_the_swap_neighborhood():
    problem = make_random_qap(4)
    swaps = np.array([[{i: j, j: i}.get(k, k) for k in range(6)] for i, j in itertools.combinations(range(6), 2)])
    runs = jn.solve(problem, restarts=16, steps=100)
    assert (problem.evaluate(runs.solutions[:, swaps]).min(1) > runs.values).all()
    start = PERMUTATIONS[problem.evaluate(PERMUTATIONS).argmax()]
    assert jn.solve(problem, start=start, steps=50).value == pytest.approx(problem.evaluate(PERMUTATIONS).min())


@pytest.mark.usefixtures("disable_optimization")
def test_potts_network_solves_qap():
    problem = make_random_qap(5)
    runs = jn.solve(problem, "potts", restarts=16)
    assert runs.valid_rate > 0.5 and runs.value <= np.quantile(problem.evaluate(PERMUTATIONS), 0.01)


def test_invalid_input_raises():
    with pytest.raises(jn.InputError, match="must have the same shape"):
        jn.QAP(np.eye(2), np.eye(3))
    with pytest.raises(jn.InputError, match=r"shape \(3, 2\)"):
        jn.QAP(np.ones((3, 2)), np.eye(3))
    with pytest.raises(jn.InputError, match="must be a QAP"):
        jn.solve(jn.load("cities8"), "swaps")

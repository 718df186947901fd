"""The default search, on degenerate and badly scaled tours."""

import numpy as np
import pytest

import jaxnet as jn
from tests.helpers import compute_optimal_length, compute_tour_length, make_asymmetric_tsp, make_euclidean_tsp


def solve_and_verify(problem, **options):
    result = jn.solve(problem, **options)
    assert sorted(result.solution) == list(range(problem.n))
    assert result.value == pytest.approx(compute_tour_length(problem.distances, result.solution), rel=1e-14)
    return result


@pytest.mark.parametrize(
    ("matrix", "optimum"),
    [([[0]], 0), ([[0, 1], [1, 0]], 2), ([[0, 1, 3], [1, 0, 2], [3, 2, 0]], 6), ([[0, 5, 1], [1, 0, 5], [5, 1, 0]], 3)],
)
def test_three_cities_or_fewer_need_no_network(matrix, optimum, record_compilations):
    with record_compilations() as events:
        assert solve_and_verify(jn.TSP(matrix), time_limit=1000).value == optimum
    assert not events
    assert solve_and_verify(jn.TSP(matrix), restarts=16).value == optimum


def test_asymmetric_costs_reach_the_optimum():
    matrix = [[0, 2609, 2564, 2622], [2750, 0, 461, 13], [2795, 45, 0, 58], [2737, 493, 448, 0]]
    assert solve_and_verify(jn.TSP(matrix)).value == 5359


@pytest.mark.parametrize("factor", [1, 1e-6, 1e6, 1e-30, 1e30])
def test_scale_changes_only_the_length(factor):
    grid = np.array(list(np.ndindex(3, 3))) * factor
    assert solve_and_verify(jn.TSP.from_coordinates(grid)).value / factor == pytest.approx(8 + 2**0.5)


@pytest.mark.parametrize("missing", [1e7, np.inf])
def test_missing_edges_are_avoided(missing):
    matrix = np.full((6, 6), missing)
    for a, b, cost in [(0, 1, 153), (0, 2, 151), (1, 3, 147), (2, 3, 152), (2, 4, 147), (3, 5, 152), (4, 5, 152)]:
        matrix[a, b] = matrix[b, a] = cost
    assert solve_and_verify(jn.TSP(matrix)).value == 902


def test_no_finite_tour_is_reported():
    matrix = np.ones((6, 6))
    matrix[0] = matrix[:, 0] = np.inf
    result = jn.solve(jn.TSP(matrix))
    assert result.solution is None
    assert "missing edges" in repr(result)


@pytest.mark.parametrize(
    ("points", "optimum"),
    [
        ([(0, 0), (1, 0), (1, 1), (0, 1), (0, 0)], 4),
        ([(2, 2)] * 5, 0),
        ([(3, 2), (3, 3), (0, 1), (1, 2), (2, 1)], 8.064495),
        ([(0, 0), (1, 0), (2, 0), (3, 0), (9, 0)], 18),
    ],
)
def test_duplicate_tied_and_collinear_cities_reach_the_optimum(points, optimum):
    assert solve_and_verify(jn.TSP.from_coordinates(points)).value == pytest.approx(optimum)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("offset", [0, 1000, -1000])
def test_small_instances_match_brute_force(seed, offset):
    for problem in (make_euclidean_tsp(8, seed), make_asymmetric_tsp(8, seed)):
        problem = jn.TSP(problem.distances + offset)
        assert solve_and_verify(problem).value == pytest.approx(compute_optimal_length(problem), abs=1e-9)


def test_seed_determines_the_result_and_reheats_are_reported(hopfield10):
    first, second = jn.solve(hopfield10, seed=3), jn.solve(hopfield10, seed=3)
    np.testing.assert_array_equal(first.solutions, second.solutions)
    assert first.reheated > 0
    assert jn.solve(hopfield10, restarts=64).reheated == 0


@pytest.mark.parametrize(("name", "optimum"), [("att48", 10628), ("gr48", 5046), ("gr96", 55209)])
def test_tsplib_instances_are_solved_near_the_optimum(tsplib_directory, name, optimum):
    result = solve_and_verify(jn.load(tsplib_directory / f"{name}.tsp"), target=optimum)
    assert optimum <= result.value <= 1.025 * optimum

"""Nearest-neighbor search and the construction heuristics."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

import jaxnet as jn
from jaxnet.problems.tsp import neighbors
from jaxnet.problems.tsp.candidate_graph import CandidateGraph
from jaxnet.problems.tsp.construction import build_hilbert_tour


@pytest.mark.parametrize("dimension_count", [2, 12, 120])
def test_nearest_points_are_exact_within_the_pair_limit(dimension_count):
    points = 1e6 + np.random.default_rng(0).random((1100, dimension_count))
    distances, nearest = cdist(points, points), neighbors.find_nearest_points(points, 9, "euclidean")
    np.testing.assert_allclose(np.take_along_axis(distances, nearest, 1), np.sort(distances)[:, :9], rtol=1e-5)


def test_search_by_cells_finds_most_neighbors_of_points_near_a_subspace():
    rng = np.random.default_rng(0)
    points = rng.random((5000, 3)) @ rng.normal(size=(3, 20))
    nearest = neighbors.find_nearest_points(points, 2, "euclidean", max_pair_count=1)[:200, 1]
    assert (nearest == cdist(points[:200], points).argsort(1)[:, 1]).mean() > 0.9


def test_nearest_columns_include_the_ungrouped_last_columns():
    table = np.random.default_rng(0).random((50, 1003))
    table[:, -2] /= 1000
    np.testing.assert_array_equal(neighbors.find_nearest_columns(table, 5), table.argsort(1)[:, :5])


@pytest.mark.parametrize("shape", [(16, 16), (8, 8, 8)])
def test_hilbert_curve_moves_between_adjacent_grid_points(shape):
    points = np.random.default_rng(0).permutation(np.array(list(np.ndindex(shape)), float))
    assert (abs(np.diff(points[build_hilbert_tour(points)], axis=0)).sum(1) == 1).all()


def test_greedy_tour_of_uniform_points_is_within_a_quarter_of_the_expected_optimum():
    tsp = jn.TSP.from_coordinates(np.random.default_rng(0).random((3000, 2)))
    assert tsp.evaluate(CandidateGraph(tsp).initial_tour) < 1.25 * 0.7124 * 3000**0.5


def test_greedy_tour_follows_the_direction_of_an_asymmetric_cycle():
    rng = np.random.default_rng(0)
    cycle, matrix = rng.permutation(300), 10 + rng.random((300, 300))
    matrix[cycle, np.roll(cycle, -1)] = 1
    tsp = jn.TSP(matrix)
    assert tsp.evaluate(CandidateGraph(tsp).initial_tour) == 300


@pytest.mark.parametrize(
    "tsp",
    [
        jn.TSP(np.ones((200, 200))),
        jn.TSP(np.tile(np.arange(200.0), (200, 1))),
        jn.TSP.from_coordinates(np.tile(np.eye(8), (200, 1))),
        jn.TSP.from_coordinates(np.zeros((1600, 2))),
        jn.TSP.from_coordinates([[0, 0]]),
    ],
    ids=["equal costs", "equal rows", "duplicates", "one point", "one city"],
)
def test_greedy_tour_is_a_permutation_despite_ties(tsp):
    assert sorted(CandidateGraph(tsp).initial_tour) == list(range(tsp.n))

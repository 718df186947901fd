import jax
import numpy as np
import pytest
import scipy.sparse

import jaxnet as jn
from tests.helpers import make_euclidean_tsp

HOPFIELD30_TOUR = "0 1 2 8 17 18 19 20 9 10 6 7 13 14 23 24 25 26 27 28 15 16 21 22 29 11 12 3 4 5"


@pytest.mark.parametrize(
    ("name", "tour", "optimum"),
    [
        ("cities8", "0 1 2 7 5 6 4 3", 14.714777),
        ("hopfield10", "0 2 1 9 8 7 6 5 4 3", 2.690671),
        ("cities20", "0 1 2 17 18 19 9 13 14 7 6 10 8 15 16 11 12 3 4 5", 3.157476),
        ("hopfield30", HOPFIELD30_TOUR, 4.237406),
    ],
)
def test_city_sets_have_the_known_optimal_lengths(name, tour, optimum):
    assert jn.load(name).evaluate([int(city) for city in tour.split()]) == pytest.approx(optimum, abs=1e-5)


@pytest.mark.parametrize("storage", [list, np.array, jax.numpy.array, scipy.sparse.csr_array, scipy.sparse.coo_matrix])
def test_matrix_stays_asymmetric_and_diagonal_is_zeroed_in_any_storage(storage):
    problem = jn.TSP(storage([[99, 1, 5], [5, 99, 1], [1, 5, 99]]))
    np.testing.assert_array_equal(
        problem.evaluate([[0, 1, 2], [0, 2, 1], [0, 1, 1], [0, 1, 3]]), [3, 15, np.nan, np.nan]
    )
    assert not problem.symmetric
    assert not problem.distances.diagonal().any()


def test_absent_sparse_entry_is_a_missing_edge():
    problem = jn.TSP(scipy.sparse.csr_array([[0, 1, 0], [0, 0, 1], [1, 0, 0]]))
    np.testing.assert_array_equal(problem.evaluate([[0, 1, 2], [0, 2, 1]]), [3, np.nan])


def test_problem_copies_its_coordinates():
    points = np.array([[0.0, 0], [3, 4]])
    problem = jn.TSP.from_coordinates(points)
    points[1] = 0
    assert problem.evaluate([0, 1]) == 10


def test_evaluate_on_coordinates_allocates_no_matrix():
    problem = jn.TSP.from_coordinates(np.arange(10**6)[:, None])
    assert problem.evaluate(np.arange(10**6)) == 2 * (10**6 - 1)
    with pytest.raises(jn.InputError, match="GB"):
        _ = problem.distances


def test_gradient_is_finite_at_duplicate_cities():
    gradient = jax.grad(lambda xy: jn.TSP.from_coordinates(xy).distances.sum())(np.array([[0.0, 0], [0, 0], [3, 4]]))
    np.testing.assert_allclose(gradient[2], [2.4, 3.2], rtol=1e-6)
    assert np.isfinite(gradient).all()


def test_repair_preserves_valid_tours_and_returns_permutations():
    problem, rng = make_euclidean_tsp(7), np.random.default_rng(0)
    tour = rng.permutation(7)
    np.testing.assert_array_equal(problem.repair(np.eye(7)[None, :, tour]), [tour])
    assert np.isfinite(problem.evaluate(problem.repair(rng.normal(size=(50, 7, 7)).round()))).all()


@pytest.mark.parametrize(
    ("create", "message"),
    [
        (lambda: jn.TSP([[0, np.nan], [1, 0]]), "NaN at row 0, column 1"),
        (lambda: jn.TSP([[0, 1], [-np.inf, 0]]), "-inf at row 1, column 0"),
        (lambda: jn.TSP(np.ones((3, 2))), r"square matrix, but has shape \(3, 2\).*from_coordinates"),
        (lambda: jn.TSP([]), "square matrix"),
        (lambda: jn.TSP([[0, 1], [1]]), "rows of equal length"),
        (lambda: jn.TSP([[0, 1j], [1, 0]]), "real numbers"),
        (lambda: jn.TSP("berlin52.tsp"), "real numbers"),
        (lambda: jn.TSP.from_coordinates([[0, 1], [np.inf, 0]]), "inf at row 1"),
        (lambda: jn.TSP.from_coordinates([1, 2, 3]), "one row for each city"),
        (lambda: jn.TSP.from_coordinates([[1, 2]], metric="euclid"), "Did you mean 'euclidean'"),
        (lambda: jn.TSP(np.ones((2, 2)), coordinates=np.ones((3, 2))), "each of the 2 cities"),
        (lambda: make_euclidean_tsp(3).evaluate([0, 1, 2, 0]), "without returning to the first"),
        (lambda: jn.weights_and_biases(jn.TourEnergy(), make_euclidean_tsp(2000)), "GB"),
    ],
)
def test_invalid_input_raises(create, message):
    with pytest.raises(jn.InputError, match=message):
        create()

"""Populations of tours, the patched assignment relaxation, and the start from tight clusters."""

import itertools
import types

import jax
import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment

import jaxnet as jn
from jaxnet.backend.devices import use_device
from jaxnet.engine.jobs import PreparedInstance
from jaxnet.engine.run_control import RunControl
from jaxnet.solving import dispatch
from jaxnet.solving.presolve.city_clusters import find_clusters
from jaxnet.solving.search import assignment_patching, tour_search
from jaxnet.solving.search.assignment_patching import build_patched_tour
from jaxnet.solving.search.tour_population import TourPopulation
from tests.helpers import compute_optimal_length, make_asymmetric_tsp, make_euclidean_tsp

CITY_COUNT = 160  # of all searched problems, so that they share compiled programs
SITES = np.arange(CITY_COUNT) % 8


def make_duplicate_tsp(sites_problem, noise=0.0):
    """Return the matrix of 8 cities with each row and column 20 times, plus uniform noise of up to `noise`."""
    errors = noise * np.random.default_rng(0).random((CITY_COUNT, CITY_COUNT))
    return jn.TSP(sites_problem.distances[SITES][:, SITES] + (errors + errors.T) / 2)


def find_problem_clusters(problem, time_limit=None):
    return find_clusters(problem, jn.MoveNetwork().prepare(problem), RunControl(time_limit))


@pytest.mark.usefixtures("disable_optimization")
@pytest.mark.parametrize(("symmetric", "dtype"), [(True, np.float32), (False, np.float64)])
def test_population_assembles_the_optimum_from_suboptimal_tours(symmetric, dtype):
    n, rng = 60, np.random.default_rng(0)
    gaps = (np.arange(n) - np.arange(n)[:, None]) % n
    problem = jn.TSP(np.sqrt(np.minimum(gaps, n - gaps) if symmetric else gaps))  # only the cycle 0, 1, … has length n
    tours = np.tile(np.arange(n), (32, 1))
    for tour in tours:
        for _ in range(8):
            a, b, c = np.sort(rng.choice(n, 3, replace=False))
            tour[a:c] = np.roll(tour[a:c], b - a)
    assert problem.evaluate(tours).min() > 1.3 * n
    population, device = TourPopulation(tours, problem.distance, symmetric), jax.devices("cpu")[0]
    np.testing.assert_allclose(population.lengths, problem.evaluate(tours))
    instance = PreparedInstance(problem, jn.MoveNetwork().prepare(problem))
    with use_device(np.dtype(dtype), device):
        best_tours = list(population.evolve(instance, np.dtype(dtype), device, RunControl(), rng))
    lengths = problem.evaluate(np.array(best_tours))
    assert (np.diff(lengths) < 0).all() and lengths[-1] == n
    assert population.lengths.min() == pytest.approx(n)


@pytest.mark.usefixtures("disable_optimization")
def test_search_evolves_a_population_and_stops_at_a_deadline_within_it(monkeypatch):
    monkeypatch.setattr(tour_search, "_INITIAL_WORK", 1)
    evolve, children = TourPopulation.evolve, []

    def evolve_until_deadline(population, instance, dtype, device, control, rng):
        for tour in evolve(population, instance, dtype, device, control, rng):
            children.append(tour)
            control.stop("time limit")
            yield tour

    monkeypatch.setattr(TourPopulation, "evolve", evolve_until_deadline)
    problem = jn.TSP(make_euclidean_tsp(CITY_COUNT).distances)
    result = jn.solve(problem, steps=10, time_limit=60)
    member_lengths = result.values[-32:]
    assert len(children) == 1 and len(set(member_lengths)) > 16 and result.stopped_by == "time limit"
    assert result.value <= problem.evaluate(children[0]) < member_lengths.min()
    assert result.value == pytest.approx(problem.evaluate(result.solution))


def test_patched_tour_reaches_the_assignment_bound_on_tied_costs():
    rng = np.random.default_rng(0)
    pickups, drops = rng.integers(12, size=(2, 300, 2))
    problem = jn.TSP(abs(drops[:, None] - pickups).max(-1))
    bound = problem.distances[linear_sum_assignment(problem.distances + 1e6 * np.eye(300))].sum()
    assert 0 < bound == problem.evaluate(build_patched_tour(problem.distances))


@pytest.mark.parametrize(
    ("seconds", "sample_seconds", "expected"),
    [(0.1, 1e9, True), (0.01, 1e-5, True), (0.01, 1e-3, False), (0, 0, False)],
)
def test_assignment_time_is_extrapolated_from_a_sample(monkeypatch, seconds, sample_seconds, expected):
    clock = itertools.count(step=sample_seconds)
    monkeypatch.setattr(assignment_patching, "time", types.SimpleNamespace(perf_counter=lambda: next(clock)))
    assert assignment_patching.can_solve_assignment(np.ones((400, 400)), seconds) == expected


def test_population_of_one_city_has_a_tour():
    assert TourPopulation(np.zeros((16, 1), int), jn.TSP([[0]]).distance, True).get_best_tour().tolist() == [0]


def test_patching_merges_cycles_at_the_lowest_cost():
    distances = np.full((6, 6), 9.0)
    distances[np.arange(6), [1, 2, 0, 4, 5, 3]] = 0
    distances[1, 5] = distances[4, 2] = 1
    assert build_patched_tour(distances).tolist() == [0, 1, 5, 3, 4, 2]


@pytest.mark.parametrize(
    "problem",
    [
        make_duplicate_tsp(make_euclidean_tsp(8)),
        make_duplicate_tsp(make_asymmetric_tsp(8), noise=1e-5),
        jn.TSP.from_coordinates(make_euclidean_tsp(8).coordinates[SITES] + 1e-4 * make_euclidean_tsp(160).coordinates),
        jn.TSP(make_duplicate_tsp(make_euclidean_tsp(8)).distances + 1),
        jn.TSP(make_duplicate_tsp(make_euclidean_tsp(8)).distances + np.random.default_rng(0).random(CITY_COUNT)),
    ],
    ids=["duplicate rows", "asymmetric near-duplicates", "coordinates", "common offset", "service times"],
)
def test_find_clusters_groups_the_cities_of_each_site(problem):
    clusters = find_problem_clusters(problem)
    assert sorted(np.concatenate(clusters)) == list(range(CITY_COUNT))
    assert sorted(np.unique(SITES[cluster]).tolist() for cluster in clusters) == [[site] for site in range(8)]
    assert find_problem_clusters(problem, time_limit=1e-9) is None


def test_find_clusters_ignores_ties_and_missing_edges():
    rng, shape = np.random.default_rng(0), (CITY_COUNT, CITY_COUNT)
    has_edge = (upper := np.triu(rng.random(shape) < 0.1)) | upper.T
    matrices = [rng.integers(3, size=shape), np.where(has_edge, 1, np.inf), np.where(has_edge, 1, 1e7)]
    grid = jn.TSP.from_coordinates(list(np.ndindex(13, 13)))
    for problem in (grid, make_euclidean_tsp(CITY_COUNT), *map(jn.TSP, matrices)):
        assert find_problem_clusters(problem) is None


@pytest.mark.usefixtures("disable_optimization")
def test_remote_city_does_not_spoil_the_start(monkeypatch):
    def record_start(task, control, run_search=dispatch._run_search):
        starts.append(task.start)
        return run_search(task, control)

    monkeypatch.setattr(dispatch, "_run_search", record_start)
    points, starts = np.vstack([[20, 0], np.random.default_rng(0).random((CITY_COUNT - 1, 2))]), []
    problem = jn.TSP(jn.TSP.from_coordinates(points).distances)
    jn.solve(problem, target=1e9)
    assert len(starts) == 1 and problem.evaluate(starts[0]) < 2 * 20 + 1.5 * 0.7124 * CITY_COUNT**0.5


@pytest.mark.usefixtures("disable_optimization")
def test_search_that_is_cut_short_is_no_worse_than_the_greedy_tour():
    problem = jn.TSP(make_euclidean_tsp(CITY_COUNT).distances)
    result = jn.solve(problem, time_limit=1e-9)
    assert result.value == pytest.approx(problem.evaluate(jn.MoveNetwork().prepare(problem).initial_tour))
    assert result.origin == "constructed" and result.restarts_run > 0


@pytest.mark.usefixtures("disable_optimization")
def test_greedy_tour_replaces_a_longer_start_under_a_deadline(monkeypatch):
    monkeypatch.setattr(tour_search, "_MAX_UNTIMED_CITIES", 0)
    problem = jn.TSP(make_euclidean_tsp(CITY_COUNT).distances)
    result = jn.solve(problem, start=np.arange(CITY_COUNT), time_limit=1e-9)
    assert result.value < problem.evaluate(jn.MoveNetwork().prepare(problem).initial_tour)


@pytest.mark.usefixtures("disable_optimization")
@pytest.mark.parametrize(("noise", "start"), [(0, None), (1e-6, np.arange(CITY_COUNT))])
def test_duplicate_rows_reach_the_optimum_of_their_sites(noise, start):
    problem, optimum = make_duplicate_tsp(make_euclidean_tsp(8), noise), compute_optimal_length(make_euclidean_tsp(8))
    result = jn.solve(problem, start=start, target=optimum + 1e-3)
    assert result.problem is problem and result.value == pytest.approx(optimum, abs=1e-3)
    assert result.value == pytest.approx(problem.evaluate(result.solution)) and result.origin != "the start"
    np.testing.assert_array_equal(result.settings["start"], start)
    assert result.reheated == result.restarts_run  # every restart began at the tour of the clusters

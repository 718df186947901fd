"""The move network, its search, and polish."""

import csv
import itertools

import jax
import numpy as np
import pytest
from scipy import sparse

import jaxnet as jn
from jaxnet.problems.tsp import candidate_graph
from jaxnet.solving.driver import RestartDriver
from jaxnet.solving.search.partition_crossover import recombine_tours
from tests.helpers import compute_optimal_length, make_asymmetric_tsp, make_euclidean_tsp, sample_initial_state

TOURS = np.array([(0, *tail) for tail in itertools.permutations(range(1, 8))])


def make_small_problems(seed):
    rng = np.random.default_rng(seed)
    shape, symmetrize = (8, 8), lambda matrix: np.triu(matrix) + np.triu(matrix).T
    incomplete = np.where(rng.random(shape) < 0.5, np.inf, rng.random(shape))
    incomplete[np.arange(8), np.arange(1, 9) % 8] = 5
    matrices = [rng.random(shape), rng.normal(size=shape), 10 ** rng.uniform(0, 9, shape), incomplete]
    matrices += [1e9 + rng.integers(9, size=shape)]
    return [
        make_euclidean_tsp(8, seed),
        *map(jn.TSP, matrices),
        *(jn.TSP(symmetrize(matrix)) for matrix in matrices[:3]),
    ]


@pytest.mark.parametrize("seed", range(2))
def test_small_problems_match_brute_force(seed):
    for problem in make_small_problems(seed):
        optimum = np.nanmin(problem.evaluate(TOURS))
        assert jn.solve(problem).value == pytest.approx(optimum, rel=1e-12)


@pytest.mark.parametrize("problem", [make_euclidean_tsp(8), make_asymmetric_tsp(8)], ids=["symmetric", "asymmetric"])
def test_tour_length_increases_only_at_positive_temperature(problem):
    greedy, chaotic = (
        jn.solve(problem, jn.MoveNetwork(temperature=T), restarts=8, steps=20, record=["energy", "state", "outputs"])
        for T in (0, 3)
    )
    assert np.diff(greedy.history["energy"]).max() < 1e-5 < np.ptp(greedy.history["energy"], axis=1).min()
    assert np.diff(chaotic.history["energy"]).max() > 0.01
    assert chaotic.history["outputs"].shape == (8, 21, 8) and chaotic.history["outputs"][:, 10].max() > 0.5
    state = chaotic.history["state"]
    assert (np.take_along_axis(state.tour, state.positions.astype(int), -1) == np.arange(8)).all()
    np.testing.assert_allclose(chaotic.history["energy"], problem.evaluate(state.tour), rtol=1e-5)


def test_rollout_agrees_with_solve_and_lowers_for_accelerators():
    problem, network = make_euclidean_tsp(8), jn.MoveNetwork()
    start = sample_initial_state(network, problem)
    run = jax.jit(lambda start: jn.rollout(network, problem, start, 5).tour)
    np.testing.assert_array_equal(run(start), jn.solve(problem, restarts=8, steps=5).solutions[0])
    assert jax.export.export(run, platforms=["cuda", "tpu"])(start).platforms == ("cuda", "tpu")


@pytest.mark.parametrize("symmetric", [True, False])
def test_crossover_gives_a_tour_no_longer_than_either_parent(symmetric):
    problem = make_euclidean_tsp(60) if symmetric else make_asymmetric_tsp(60)
    rng, improvement_count = np.random.default_rng(0), 0
    for _ in range(60):
        parents = [tour := rng.permutation(60), tour.copy()]
        for _ in range(rng.integers(12)):
            a, b, c = np.sort(
                rng.integers(0, 60, 3) if rng.random() < 0.3 else rng.integers(50) + rng.integers(0, 9, 3)
            )
            parents[1][a:c] = np.roll(parents[1][a:c], b - a)[:: rng.choice([1, -1])]
        parents[1] = np.roll(parents[1], 7)[:: rng.choice([1, -1]) if symmetric else 1]
        gain = problem.evaluate(np.array(parents)).min() - problem.evaluate(
            recombine_tours(*parents, problem.distance, symmetric)
        )
        assert gain > -1e-12
        improvement_count += gain > 1e-9
    assert improvement_count > 10


def test_candidates_connect_clusters_without_a_distance_matrix(monkeypatch):
    monkeypatch.setattr(candidate_graph, "_MAX_TABULATED_CITIES", 0)
    monkeypatch.setattr(jn.TSP, "distances", property(lambda self: pytest.fail("a matrix was built")))
    grid = np.array(list(np.ndindex(6, 6)))
    corners = 1000 * np.array([[0, 0], [2, 0], [0, 1], [1, 1], [1, 0], [2, 1]])
    problem = jn.TSP.from_coordinates(np.random.default_rng(0).permutation((corners[:, None] + grid).reshape(-1, 2)))
    target = 6000 + 6 * 36 - 10
    assert jn.solve(problem, target=target).value <= target


@pytest.mark.parametrize("start", [None, np.arange(2400)], ids=["random start", "explicit start"])
def test_duplicate_coordinates_do_not_change_the_optimal_length(start):
    unique_problem = make_euclidean_tsp(8)
    problem = jn.TSP.from_coordinates(np.tile(unique_problem.coordinates, (300, 1)))
    result = jn.solve(problem, start=start)
    assert result.problem is problem and result.value == pytest.approx(compute_optimal_length(unique_problem))
    assert result.value == pytest.approx(problem.evaluate(result.solution))
    np.testing.assert_allclose(result.values, problem.evaluate(result.solutions))


def test_solve_returns_the_best_tour_if_time_expires_before_a_round_of_random_starts(monkeypatch):
    run, rounds = RestartDriver.run, itertools.count()

    def run_after_deadline(driver, job):
        if next(rounds) and job.init is None:
            driver.control.stop("time limit")
        return run(driver, job)

    monkeypatch.setattr(RestartDriver, "run", run_after_deadline)
    result = jn.solve(make_euclidean_tsp(8))
    assert result.stopped_by == "time limit" and result.value == pytest.approx(
        compute_optimal_length(make_euclidean_tsp(8))
    )


def test_start_is_validated_and_the_result_is_no_worse():
    problem = make_euclidean_tsp(8)
    best = jn.solve(problem, start=np.arange(8))
    assert best.value == pytest.approx(compute_optimal_length(problem)) and best.reheated
    restarted = jn.solve(problem, jn.MoveNetwork(temperature=50, progress=0), start=best.solution, restarts=8, steps=1)
    assert (restarted.origin, restarted.value) == ("the start", best.value)
    for invalid_start in ([0, 1, 2], [0] * 8, np.arange(8) + 0.5):
        with pytest.raises(jn.InputError, match="0 to 7, each once"):
            jn.solve(problem, start=invalid_start)
    with pytest.raises(jn.InputError, match="Pass its `solution`"):
        jn.solve(problem, start=best)
    with pytest.raises(jn.InputError, match="Use `init`"):
        jn.solve(problem, "slf_tsp", start=np.arange(8))


@pytest.mark.usefixtures("disable_optimization")
def test_local_search_terminates_on_tied_moves():
    problem = jn.TSP.from_coordinates([(3, 2), (3, 3), (0, 1), (1, 2), (2, 1)])
    assert jn.solve(problem, start=[0, 1, 3, 4, 2], polish=True).value == pytest.approx(8.064495)


@pytest.mark.usefixtures("disable_optimization")
@pytest.mark.parametrize(
    ("problem", "network"),
    [
        (make_euclidean_tsp(10), "slf_tsp"),
        (jn.QUBO(sparse.random_array((30, 30), density=0.3, random_state=0).toarray() - 0.15, True), "slf_spins"),
        (jn.Function(lambda x: ((x - 0.3) ** 2).sum(), [(-1, 2)] * 2), "slf_function"),
    ],
    ids=["tour", "spins", "function"],
)
def test_polish_reports_the_polished_and_unpolished_values(problem, network):
    unpolished, polished = (jn.solve(problem, network, restarts=5, steps=3, polish=polish) for polish in (False, True))
    assert unpolished.unpolished_value is None and polished.unpolished_value == unpolished.value
    assert problem.sign * polished.value < problem.sign * unpolished.value and "polished from" in repr(polished)
    assert polished.value == problem.evaluate(polished.solution)
    np.testing.assert_array_equal(polished.values, unpolished.values)


@pytest.mark.parametrize("file", ["d198.tsp", "ftv70.atsp"])
def test_tsplib_instances_are_solved_within_half_a_percent(tsplib_directory, file):
    with (tsplib_directory / "optima.csv").open() as table:
        optimum = next(int(row["optimum"]) for row in csv.DictReader(table) if row["name"] == file.split(".")[0])
    assert optimum <= jn.solve(jn.load(tsplib_directory / file), target=1.005 * optimum).value <= 1.005 * optimum

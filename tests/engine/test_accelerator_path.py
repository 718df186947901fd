"""Tests that the accelerator code path, run on a CPU that reports as an accelerator, matches the CPU code path."""

import contextlib

import jax
import numpy as np
import pytest

import jaxnet as jn
from jaxnet.backend import devices
from jaxnet.engine import plan, restarts
from tests.conformance.cases import make_function, make_program, make_qap, make_real_program
from tests.engine.gpu.kernel_cases import make_graph
from tests.helpers import assert_close, make_asymmetric_tsp, make_euclidean_tsp

pytestmark = pytest.mark.usefixtures("disable_optimization")

NONCHAOTIC = jn.presets.slf_tsp(z0=0.1, lam=1, D=1, steps=300)  # rounding errors do not grow


@pytest.fixture
def on_accelerator(monkeypatch):
    """A context manager in which the engine treats the CPU as an accelerator."""

    @contextlib.contextmanager
    def emulate_accelerator():
        with monkeypatch.context() as patch, jax.default_device(jax.devices()[0]):
            patch.setattr(devices, "is_cpu", lambda device: False)
            yield

    return emulate_accelerator


@pytest.fixture
def slice_counts(monkeypatch):
    """A list that receives the number of job slices in each batch that runs."""
    counts, run_batch = [], restarts.RestartRunner.run_batch
    monkeypatch.setattr(
        restarts.RestartRunner,
        "run_batch",
        lambda self, slices, *arguments: counts.append(len(slices)) or run_batch(self, slices, *arguments),
    )
    return counts


def solve_on_host(*arguments, **options):
    with jax.default_device(devices.get_host_device()):
        return jn.solve(*arguments, **options)


def assert_same_restarts(actual, expected):
    for name in ("solutions", "best_solutions", "status", "steps"):
        np.testing.assert_array_equal(getattr(actual, name), getattr(expected, name), name)
    assert_close(
        (actual.values, actual.best_values, actual.value),
        (expected.values, expected.best_values, expected.value),
        1e-14,
    )


@pytest.mark.parametrize(
    ("problem", "network"),
    [
        (make_asymmetric_tsp(7), NONCHAOTIC),
        (make_qap(0), jn.presets.potts(steps=40)),
        (make_function(0), jn.ChaoticDescent(steps=20)),
        (make_graph(30, 0.2, True).to_qubo(), jn.presets.annealed_hopfield(steps=5)),
    ],
    ids=["tour", "assignment", "function", "spins"],
)
def test_accelerator_scoring_matches_problem_evaluate(on_accelerator, monkeypatch, problem, network):
    monkeypatch.setattr(
        "jaxnet.engine.results._compute_cost_pairs", lambda *arguments: pytest.fail("the host scored the batch")
    )
    with on_accelerator():
        result = jn.solve(problem, network, restarts=21, kernel="xla")
    assert result.valid.any()
    np.testing.assert_allclose(result.values, problem.evaluate(result.solutions), rtol=1e-14)
    np.testing.assert_allclose(result.best_values, problem.evaluate(result.best_solutions), rtol=1e-14)
    assert result.value == problem.evaluate(result.solution)
    assert result.outputs.shape == problem.encode().neurons


@pytest.mark.parametrize("kernel", ["xla", "pallas"])
def test_same_shape_problems_share_a_batch_on_an_accelerator(on_accelerator, slice_counts, kernel):
    problems = [make_euclidean_tsp(6, seed) for seed in range(3)]
    with on_accelerator():
        results = jn.solve(problems, NONCHAOTIC, restarts=9, kernel=kernel)
    assert (slice_counts, results[0].settings["kernel"]) == ([3], kernel)
    for problem, result in zip(problems, results, strict=True):
        assert_same_restarts(result, solve_on_host(problem, NONCHAOTIC, restarts=9))


def test_same_shape_problems_share_a_batch_on_a_cpu(slice_counts):
    problems = [make_asymmetric_tsp(6, seed) if seed % 2 else make_euclidean_tsp(6, seed) for seed in range(60)]
    problems.append(make_euclidean_tsp(7))
    results = solve_on_host(problems, NONCHAOTIC, restarts=5)
    assert max(slice_counts) > 1
    assert sum(slice_counts) == len(problems)
    for index in (0, 1, 58, 59, 60):
        assert results[index].problem is problems[index]
        assert_same_restarts(results[index], solve_on_host(problems[index], NONCHAOTIC, restarts=5))


@pytest.mark.parametrize("is_accelerated", [False, True])
def test_study_of_stacked_problems_matches_separate_studies(on_accelerator, slice_counts, is_accelerated):
    problems = [make_euclidean_tsp(6, seed) for seed in range(12)]
    options = {"grid": {"D": [0.5, 1]}, "restarts": 3, "kernel": "xla"}
    with on_accelerator() if is_accelerated else jax.default_device(devices.get_host_device()):
        table = jn.study(NONCHAOTIC, problems, **options)
    assert max(slice_counts) > 1
    for index in (0, 11):
        expected = jn.study(NONCHAOTIC, problems[index], **options)
        for column in ("valid_rate", "mean", "seen_best", "mean_steps"):
            assert_close(table[column][2 * index : 2 * index + 2], expected[column], 1e-14)
        assert problems[index].evaluate(table.solutions[f"TSP #{index + 1}"]) == pytest.approx(
            expected["seen_best"].min()
        )


def test_tune_runs_each_update_as_one_batch(on_accelerator, slice_counts):
    problems = [make_euclidean_tsp(6, seed) for seed in range(8)]
    with on_accelerator():
        tuned = jn.tune(NONCHAOTIC, problems, ["D"], updates=2, steps=100, kernel="xla")
    assert slice_counts[:2] == [8, 8]
    with jax.default_device(devices.get_host_device()):
        expected = jn.tune(NONCHAOTIC, problems, ["D"], updates=2, steps=100)
    assert_close(tuned.history, expected.history, 1e-2)


def test_compaction_on_an_accelerator_preserves_results(on_accelerator, monkeypatch, hopfield10):
    with on_accelerator():
        expected = jn.solve(hopfield10, "slf_tsp", restarts=128, kernel="xla")
        monkeypatch.setattr(restarts, "_MIN_ACCELERATOR_COMPACTION_WORK", 0)
        assert_same_restarts(jn.solve(hopfield10, "slf_tsp", restarts=128, kernel="xla"), expected)


@pytest.mark.parametrize(
    ("create_program", "network"),
    [(make_real_program, None), (make_program, jn.LearnedMetric()), (make_program, jn.ComplexNetwork(steps=60))],
    ids=["default", "learned metric", "complex network"],
)
def test_lockstep_convex_programs_match_sequential_results(on_accelerator, create_program, network):
    programs = [create_program(seed) for seed in range(5)]
    with on_accelerator():
        results = jn.solve(programs, network)
    for actual, expected in zip(results, solve_on_host(programs, network), strict=True):
        assert actual.verdict == expected.verdict
        assert actual.value == pytest.approx(expected.value, rel=1e-7)
        assert isinstance(network, jn.LearnedMetric) or actual.steps == expected.steps


def test_simulate_with_static_length_scans_matches_cpu_trajectory(on_accelerator):
    options = {"steps": 111, "record_every": 37, "discard": 5, "restarts": 3, "kernel": "xla"}
    with on_accelerator():
        actual = jn.simulate(jn.Lorenz(), **options)
    assert_close(actual.ys, jn.simulate(jn.Lorenz(), **options).ys, 1e-10)


def test_batch_size_shrinks_so_that_several_batches_fit_the_time_limit():
    device = type("Accelerator", (), {"platform": "gpu"})()
    initial_plan = plan.Plan((device,), 1_000_000)
    assert plan.fit_to_time_limit(initial_plan, 2e5, None) == initial_plan
    assert 1000 < plan.fit_to_time_limit(initial_plan, 2e5, 1.0).batch_size <= 1e11 / 2e5 / 4


class OffsetTSP(jn.TSP):
    def evaluate(self, solution):
        return super().evaluate(solution) + 100


@pytest.mark.parametrize("is_accelerated", [False, True])
def test_scoring_uses_evaluate_of_problem_subclass(on_accelerator, is_accelerated):
    problems = [OffsetTSP(distances * (1 - np.eye(5))) for distances in np.random.default_rng(0).random((40, 5, 5))]
    with on_accelerator() if is_accelerated else contextlib.nullcontext():
        results = jn.solve(problems, NONCHAOTIC, restarts=6)
    values = np.array([result.best_values for result in results])
    assert np.isfinite(values).any()
    assert np.nanmin(values) > 100


def test_combine_problems_bounds_stacked_data_size(on_accelerator):
    workload, data_bytes = plan.Workload(16, 2000, np.dtype(np.float32)), 8 * 1000**2
    with on_accelerator():
        combined = plan.combine_problems(plan.Plan(tuple(jax.devices()), 16), workload, 500, data_bytes, False)
    assert 1 < combined.problem_count <= 2**26 // data_bytes


def test_list_of_problems_is_prepared_in_bounded_partitions(monkeypatch, on_accelerator, slice_counts):
    problems = [make_euclidean_tsp(6, seed) for seed in range(8)]
    monkeypatch.setattr(plan, "_STACKED_DATA_BYTES", 3000)
    with on_accelerator():
        results = jn.solve(problems, NONCHAOTIC, restarts=3)
    assert slice_counts == [4, 4]
    for problem, result in zip(problems, results, strict=True):
        assert_same_restarts(result, solve_on_host(problem, NONCHAOTIC, restarts=3))

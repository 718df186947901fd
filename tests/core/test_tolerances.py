"""The success criterion, and the success rates and stopping rules that use it."""

import itertools
import json
import math

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest
from scipy import sparse

import jaxnet as jn
from jaxnet import cli
from jaxnet.core.tolerances import SuccessCriterion, get_last_digit_unit
from jaxnet.solving.driver import Candidate, ResultCollector
from jaxnet.solving.result import Origin
from jaxnet.tuning.losses import Scorer, TrialResult
from jaxnet.tuning.objectives import Objective
from tests.helpers import HOPFIELD10_OPTIMUM

INTEGERS = np.array([1, 2, 3, 4, 5, 7, 8, 6])
PARTITION = jn.Ising(np.outer(INTEGERS / 10, INTEGERS / 10))  # its ground states have energy 0
SPINS = np.array(list(itertools.product([-1, 1], repeat=8)))
PERMUTATIONS = np.array(list(itertools.permutations(range(6))))


@pytest.mark.parametrize(
    ("number", "expected"),
    [
        (2.690671, 1e-6),
        (-2.69067, 1e-5),
        (1.23456e-7, 1e-12),
        (100000000.25, 0.01),
        (2.6907, 0),
        (0.000125, 0),
        (1234567.0, 0),
        (1.234567e20, 0),
        (0.0, 0),
        (float(np.float32(2.690671)), 1e-6 + 2**-22),
    ],
)
def test_last_digit_unit_is_zero_unless_number_is_rounded(number, expected):
    assert get_last_digit_unit(number) == pytest.approx(expected, rel=1e-12, abs=0)


def test_last_digit_tolerance_is_capped_and_applies_only_to_user_costs(hopfield10):
    assert SuccessCriterion.from_user_cost(hopfield10, HOPFIELD10_OPTIMUM).tolerance == pytest.approx(1e-6)
    assert SuccessCriterion.from_user_cost(PARTITION, -12.3456).tolerance == pytest.approx(12.3456e-9, rel=1e-4)
    assert SuccessCriterion.from_user_cost(jn.MaxCut(np.ones((3, 3))), -1.99999).tolerance == 0
    assert 0 < SuccessCriterion.from_computed_cost(hopfield10, HOPFIELD10_OPTIMUM).tolerance < 1e-13
    assert 0 < SuccessCriterion.from_user_cost(hopfield10, 2.5).tolerance < 1e-13


def assert_only_optima_succeed(problem, solutions, exact_costs, cost):
    """Assert that exactly the optimal `solutions` meet the criterion for the minimum `cost`.

    `exact_costs` are integers in the same order as the solutions' costs.
    """
    costs, expected = problem.compute_costs(solutions), exact_costs == exact_costs.min()
    assert 0 < expected.sum() < len(expected)
    for criterion in (
        SuccessCriterion.from_user_cost(problem, cost),
        SuccessCriterion.from_computed_cost(problem, costs.min()),
    ):
        np.testing.assert_array_equal(criterion.is_met_by(costs), expected)


@pytest.mark.parametrize("offset", [0, 1e8, -1e11])
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("conversion", ["to_ising", "to_qubo", "to_maxcut"])
def test_spin_ground_states_are_separated_from_all_others(conversion, sign, offset):
    ising = jn.Ising(sign * PARTITION.J, maximize=sign < 0, offset=sign * offset)
    problem = getattr(ising, conversion)()
    assert_only_optima_succeed(problem, np.maximum(SPINS, problem.off_value), (SPINS @ INTEGERS) ** 2, offset)


@pytest.mark.parametrize("penalty", [1e8, 1e10])
def test_one_hot_penalties_do_not_widen_the_tolerance(penalty):
    costs = np.array([3, 1, 2, 1, 5, 4, 6, 7])
    Q = penalty * (np.kron(np.eye(2), np.ones((4, 4))) - 2 * np.eye(8)) + np.diag(costs / 3000)
    x = (SPINS + 1) // 2
    exact_costs = x @ costs + 100 * ((x.reshape(-1, 2, 4).sum(2) - 1) ** 2).sum(1)
    assert_only_optima_succeed(jn.QUBO(Q), x, exact_costs, 5 / 3000 - 2 * penalty)


def test_inactive_penalty_does_not_increase_tolerance():
    Q = np.diag([-0.1, -0.2, -0.3]) + 1e20 * np.eye(3, k=1)
    assert SuccessCriterion.from_user_cost(jn.QUBO(Q), -0.4).tolerance < 1e-14
    distances = np.where(np.eye(6, k=2), 1e30, 0.1)
    assert SuccessCriterion.from_user_cost(jn.TSP(distances), 0.6).tolerance < 1e-14


@pytest.mark.parametrize("storage", [np.array, sparse.csr_array])
def test_many_equal_coefficients_add_up_within_the_tolerance(storage):
    problem = jn.QUBO(storage(np.full((1000, 1000), 0.1)))
    assert problem.evaluate(np.ones(1000)) == pytest.approx(math.fsum([0.1] * 10**6), rel=3e-16)


@pytest.mark.parametrize("shift", [None, 1e8])
def test_optimal_tours_and_assignments_are_separated_from_all_others(shift):
    """`shift=None` selects the shift of the distances that makes the optimal cost 0."""
    integers = np.random.default_rng(1).integers(1, 30, (6, 6))
    integers = (integers + integers.T) * (1 - np.eye(6, dtype=int))
    exact_costs = integers[PERMUTATIONS, np.roll(PERMUTATIONS, -1, 1)].sum(1)
    shift, cost = (-exact_costs.min() / 600, 0) if shift is None else (shift, 6 * shift + exact_costs.min() / 100)
    distances = integers / 100 + shift
    for problem in (jn.TSP(distances), jn.QAP(np.roll(np.eye(6), 1, 1), distances)):
        costs = problem.compute_costs(PERMUTATIONS)
        criterion = SuccessCriterion.from_computed_cost(problem, costs.min())
        np.testing.assert_array_equal(criterion.is_met_by(costs), exact_costs == exact_costs.min())
        assert SuccessCriterion.from_user_cost(problem, cost).is_met_by(costs[exact_costs == exact_costs.min()]).all()


def test_tolerance_covers_rounding_of_large_coordinates():
    points = np.array(list(itertools.product(range(2), range(3))))
    exact_costs = (1e6 * jn.TSP.from_coordinates(points).compute_costs(PERMUTATIONS)).round()
    assert_only_optima_succeed(jn.TSP.from_coordinates(5e6 + 0.1 * points), PERMUTATIONS, exact_costs, 0.6)


def evaluate_ackley(x):
    return 20 + jnp.e - 20 * jnp.exp(-0.2 * jnp.sqrt((x**2).mean())) - jnp.exp(jnp.cos(2 * jnp.pi * x).mean())


@pytest.mark.parametrize(
    ("scale", "constant", "dtype", "distance"),
    [(1e12, 0, np.float64, 3e-15), (1, 1e8, np.float64, 1e-8), (1, 0, np.float32, 1e-6), (1, 1e8, np.float32, 1e-6)],
)
def test_function_tolerance_scales_with_rounding_error(scale, constant, dtype, distance):
    problem = jn.Function(lambda x: scale * evaluate_ackley(x) + constant, [(-5, 5)] * 2)
    points = np.outer([distance, 300 * distance], [1, 1])
    criterion = SuccessCriterion.from_user_cost(problem, constant, points[0], dtype)
    assert problem.compute_costs(points[0]) > constant
    assert criterion.is_met_by(problem.compute_costs(points)).tolist() == [True, False]


@pytest.mark.parametrize("offset", [0, 1e8])
def test_solve_study_and_plot_agree_with_exact_arithmetic(offset):
    problem = jn.Ising(-PARTITION.J, maximize=True, offset=offset)
    result = jn.solve(problem, restarts=64, steps=20, reference=offset)
    expected = (result.solutions @ INTEGERS == 0).mean()
    assert 0 < result.success_rate == expected < 1
    for reference in (None, offset):
        table = jn.study("annealed_hopfield", problem, restarts=64, steps=20, reference=reference)
        assert table["success_rate"][0] == expected
        assert np.isnan(table["mean_gap"][0]) == (offset == 0)
    heights = [bar.get_height() for bar in jn.plot.spread(result).patches]
    plt.close("all")
    assert heights[-1] == 64 * expected
    assert jn.solve(problem, restarts=64, steps=20, target=offset).stopped_by == "target"
    assert jn.solve(problem, restarts=64, steps=20, target=offset + 1 / 3000).stopped_by is None


def test_offset_does_not_change_seen_success_rate():
    network = jn.DiscreteHopfield(temperature=2.0, check_every=1)
    problems = [jn.Ising(PARTITION.J, offset=1e8), PARTITION]
    shifted, unshifted = jn.study(network, problems, restarts=64, steps=20)
    assert shifted["seen_success_rate"] == unshifted["seen_success_rate"] > 2 * unshifted["success_rate"]


def test_best_candidate_has_minimum_cost_up_to_rounding_error():
    solution = np.ones(8)
    minimum, tie, worse = (
        Candidate(value, solution, origin)
        for value, origin in [(1e12, Origin.REPAIRED), (1e12 + 2e-4, Origin.SEEN), (1e12 + 0.01, Origin.FINAL)]
    )
    for order in itertools.permutations([minimum, tie, worse]):
        collector = ResultCollector(PARTITION, (8,), ranks_repairs=True)
        for candidate in order:
            collector.offer([candidate])
        assert collector.best is tie


def test_default_tuning_loss_ignores_rounding_error():
    costs = PARTITION.compute_costs(SPINS[SPINS @ INTEGERS == 0])
    assert np.ptp(costs) > 0
    assert (
        np.ptp(Scorer(PARTITION, None, Objective()).compute_losses(TrialResult(costs, costs, 0 * costs, 0 * costs)))
        < 1e-12
    )


def test_planned_search_has_no_success_rate(tmp_path, capsys, monkeypatch):
    result = jn.solve(PARTITION, reference=0)
    assert result.value == pytest.approx(0) and np.isnan(result.success_rate)
    assert "success" not in str(result)
    monkeypatch.setattr("jaxnet.backend.persistent_cache.enable_cache", lambda: None)
    jn.save(path := tmp_path / "problem.json", PARTITION)
    assert cli.main(["solve", str(path), "--reference", "0", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["success_rate"] is None

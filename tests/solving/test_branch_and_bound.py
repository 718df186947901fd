"""The default search on linear binary programs with weighted equalities."""

import threading

import numpy as np
import pytest
from scipy import optimize

import jaxnet as jn
from benchmarks.problems import binary_programs as programs
from jaxnet.solving import branch_and_bound

pytestmark = pytest.mark.usefixtures("disable_optimization")

RNG = np.random.default_rng(0)
COSTS, WEIGHTS = RNG.integers(1, 100, 14), RNG.integers(1, 20, 14)
TOTAL, POINTS = WEIGHTS[:6].sum(), np.arange(2**14)[:, None] >> np.arange(14) & 1
PROGRAM = jn.BinaryProgram(COSTS, A_eq=WEIGHTS, b_eq=TOTAL)
FEASIBLE = POINTS[POINTS @ WEIGHTS == TOTAL]
BEST, WORST = FEASIBLE[np.argsort(FEASIBLE @ COSTS)[[0, -1]]]


def mock_highs(monkeypatch, solution, is_optimal):
    result = optimize.OptimizeResult(x=solution, success=is_optimal)
    monkeypatch.setattr(optimize, "milp", lambda *arguments, **options: result)


@pytest.mark.parametrize("maximize", [False, True])
@pytest.mark.parametrize(("cost_scale", "row_scale"), [(1, 1), (1e-12, 2.0**-40), (1e15, 1e12)])
def test_result_is_the_optimum_at_any_scale(cost_scale, row_scale, maximize, capfd):
    program = jn.BinaryProgram(cost_scale * COSTS, A_eq=row_scale * WEIGHTS, b_eq=row_scale * TOTAL, maximize=maximize)
    result = jn.solve(program)
    assert result.value == program.evaluate(WORST if maximize else BEST) == program.evaluate(result.solution)
    assert result.origin == "branch and bound" and not capfd.readouterr().out


def test_opposite_inequalities_count_as_an_equality():
    result = jn.solve(jn.BinaryProgram(COSTS, A_ub=[WEIGHTS, -WEIGHTS], b_ub=[TOTAL, -TOTAL]))
    assert (result.value, result.origin) == (COSTS @ BEST, "branch and bound")


def test_result_can_be_saved(tmp_path):
    jn.save(tmp_path / "result.npz", jn.solve(PROGRAM))
    loaded = jn.load(tmp_path / "result.npz")
    assert (loaded.value, loaded.origin) == (COSTS @ BEST, "branch and bound")


@pytest.mark.parametrize(
    "arguments",
    [
        programs.generate_knapsack(10, 2, 0),
        programs.generate_assignment(4, 0),
        {"c": COSTS, "A_eq": np.full(14, 0.1) * (-1) ** np.arange(14), "b_eq": 0},
        {"c": COSTS, "Q": np.ones((14, 14)), "A_eq": WEIGHTS, "b_eq": TOTAL},
    ],
    ids=["inequalities", "one-hot rows", "equal magnitudes", "quadratic"],
)
def test_other_programs_are_left_to_the_network(arguments):
    assert not branch_and_bound._has_weighted_equality(jn.BinaryProgram(**arguments).model)


def test_explicit_restarts_run_the_network_alone(monkeypatch):
    monkeypatch.delattr(optimize, "milp")
    assert jn.solve(PROGRAM, restarts=64, steps=50).restarts_run == 64


@pytest.mark.parametrize(("solution", "is_optimal"), [(None, False), (0 * BEST, True), (WORST, False)])
def test_network_continues_without_a_verified_optimum(solution, is_optimal, monkeypatch):
    mock_highs(monkeypatch, solution, is_optimal)
    result = jn.solve(PROGRAM)
    assert result.value == COSTS @ BEST and result.origin != "branch and bound" and result.settings["start"] is None


def test_unimproved_solution_keeps_its_origin(monkeypatch):
    mock_highs(monkeypatch, BEST, False)
    result = jn.solve(PROGRAM)
    assert result.origin == "branch and bound" and result.restarts_run > 0


def test_better_start_is_not_replaced(monkeypatch):
    mock_highs(monkeypatch, WORST, True)
    assert jn.solve(PROGRAM, start=BEST).value == COSTS @ BEST


def test_target_ends_the_search(monkeypatch):
    mock_highs(monkeypatch, WORST, False)
    result = jn.solve(PROGRAM, target=COSTS @ WORST)
    assert (result.stopped_by, result.restarts_run) == ("target", 0)


def test_time_limit_does_not_wait_for_highs(monkeypatch):
    release = threading.Event()
    monkeypatch.setattr(optimize, "milp", lambda *arguments, **options: release.wait())
    try:
        assert jn.solve(PROGRAM, time_limit=0.1, start=BEST).stopped_by == "time limit"
    finally:
        release.set()

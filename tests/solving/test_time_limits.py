"""Searches whose time limit is short for their problem."""

import dataclasses
import time
import types

import numpy as np
import pytest
from scipy import sparse

import jaxnet as jn
from jaxnet.solving import construction
from jaxnet.solving.local_search import polish_results


@pytest.fixture
def construct_always(monkeypatch):
    monkeypatch.setattr(construction, "_MIN_SETUP_SECONDS", 0)


def test_large_tour_is_constructed_without_a_network():
    tsp = jn.TSP.from_coordinates(np.random.default_rng(0).random((50_000, 2)))
    result = jn.solve(tsp, time_limit=0.01, polish=True)
    assert (result.origin, result.stopped_by, result.restarts_run) == ("constructed", "time limit", 0)
    assert result.value == tsp.evaluate(result.solution) < 1.45 * 0.7124 * 50_000**0.5
    assert "constructed" in str(result)


@pytest.mark.parametrize(
    "create_problem",
    [
        jn.TSP,
        lambda matrix: jn.QAP(matrix * matrix[0], matrix * matrix[1]),
        lambda matrix: jn.Ising(matrix - 0.5, maximize=True),
        lambda matrix: jn.QUBO(matrix + 10 - 400 * np.eye(100)),
        lambda matrix: jn.MaxCut(sparse.csr_array(np.triu(matrix > 0.9))),
    ],
    ids=["TSP", "QAP", "Ising", "QUBO", "MaxCut"],
)
def test_construction_beats_random_solutions(create_problem, construct_always):
    rng = np.random.default_rng(0)
    problem = create_problem(rng.random((100, 100)))
    solutions = rng.permuted(np.tile(np.arange(100), (200, 1)), axis=1)
    if hasattr(problem, "off_value"):
        solutions = np.where(solutions < 50, 1, problem.off_value)
    result = jn.solve(problem, time_limit=1e-9)
    assert result.origin == "constructed"
    assert result.value == problem.evaluate(result.solution)
    assert problem.sign * result.value < problem.compute_costs(solutions).min()


def test_construction_keeps_a_better_start(construct_always):
    result = jn.solve(
        jn.TSP([[0, 1, 2, 9], [9, 0, 1, 2], [9, 2, 0, 99], [2, 9, 9, 0]]), start=[0, 2, 1, 3], time_limit=1e-9
    )
    assert (result.origin, result.value) == ("the start", 8)


def test_seconds_include_the_inspection_of_the_problem(monkeypatch):
    monkeypatch.setattr(jn.TSP, "dtype", property(lambda self: time.sleep(0.05)))
    assert jn.solve(jn.TSP(np.ones((3, 3)))).seconds >= 0.05


def test_restart_that_is_cut_short_before_an_inspection_reports_no_placeholder(disable_optimization):
    problem = jn.QUBO(-np.eye(8))
    result = jn.solve(problem, "annealed_hopfield", restarts=1, steps=1000, check_every=500, time_limit=1e-9)
    assert result.status.tolist() == ["cut short"]
    assert not result.valid.any()
    assert result.value == problem.evaluate(result.solution) < 0


def test_spin_search_without_time_to_anneal_is_compared_with_a_construction(monkeypatch, disable_optimization):
    monkeypatch.setattr("jaxnet.engine.restart_settings._MAX_BLOCK_WORK", 1)
    monkeypatch.setattr("jaxnet.engine.restart_settings._choose_check_interval", lambda *_: 1)
    result = jn.solve(jn.Ising(None, np.linspace(-1, 1, 400) ** 3), time_limit=1e-9)
    assert result.origin == "constructed"
    assert result.solution.tolist() == [1] * 200 + [-1] * 200


def test_interrupt_ends_the_polishing_of_a_list(construct_always):
    def solve_and_interrupt(problem, *arguments, **options):
        calls.append(problem)
        return types.SimpleNamespace(
            solutions=np.ones((1, 4), int), values=np.array([-99.0]), stopped_by="interrupt", compile_seconds=0
        )

    result = dataclasses.replace(jn.solve(jn.Ising(None, np.ones(4)), time_limit=1e-9), restarts_run=1)
    calls = []
    first, second = polish_results([result, result], solve_and_interrupt, None)
    assert len(calls) == 1 and first.stopped_by == "interrupt" and second is result

"""The multiplier network and its planned search, against exact optima. Problems of one shape share their program."""

import itertools

import networkx as nx
import numpy as np
import pytest
from scipy import optimize

import jaxnet as jn
from benchmarks.peers.highs import run_highs
from benchmarks.problems import binary_programs as programs

COSTS = np.random.default_rng(0).integers(1, 101, (8, 8))


def make_assignment(costs):
    return jn.BinaryProgram(**programs.generate_assignment(len(costs), 0) | {"c": costs.ravel()})


def solve_exactly(program):
    return program.evaluate(run_highs(program)[0])


@pytest.mark.parametrize("seed", range(3))
def test_knapsack_is_feasible_and_optimal(seed):
    program = jn.BinaryProgram(**programs.generate_knapsack(30, 3, seed))
    result = jn.solve(program)
    assert result.value == solve_exactly(program) == program.c @ result.solution
    assert (result.solutions[result.valid] @ program.A_ub.T <= program.b_ub).all()
    np.testing.assert_array_equal(jn.solve(program).solutions, result.solutions)


@pytest.mark.parametrize(
    "costs",
    [COSTS / 7, COSTS + 1e7, np.where(COSTS % 3, COSTS, 1e9), COSTS * 1e-200, COSTS * -1e200],
    ids=["fractions", "offset", "forbidden pairs", "tiny", "huge"],
)
def test_assignment_is_optimal_at_any_scale(costs):
    expected = costs[optimize.linear_sum_assignment(costs)].sum()
    assert jn.solve(make_assignment(costs), target=expected).value == pytest.approx(expected, rel=1e-14, abs=0)


def test_big_m_constraints_are_solved():
    program = jn.BinaryProgram(**programs.generate_facility_location(6, 20, 0))
    assert jn.solve(program, target=(optimum := solve_exactly(program))).value == optimum


def test_incremental_quantities_of_a_quadratic_program_match_its_bits():
    rng = np.random.default_rng(0)
    A = rng.integers(0, 10, (3, 12)) / 10
    program = jn.BinaryProgram(rng.normal(size=12), rng.normal(size=(12, 12)), A[:2], [2, 3], A[2], A[2, :4].sum())
    result = jn.solve(program, restarts=16, steps=400, record="state", record_every=100)
    state, unit = result.history["state"], program.encode().unit
    bits, residuals, _, objective, violation_count = (leaf[:, 1] for leaf in state.assignment)
    np.testing.assert_allclose(residuals, bits @ A.T - program.model.b, atol=1e-12)
    np.testing.assert_allclose(unit * objective, (bits * (program.c + bits @ program.Q)).sum(1), atol=1e-12)
    np.testing.assert_array_equal(violation_count, program.model.find_violations(bits).sum(1))
    best_values = unit * state.best_cost[:, -1]
    np.testing.assert_allclose(np.where(best_values < 1e20, best_values, np.nan), result.values, atol=1e-12)
    assert result.value == np.nanmin(program.evaluate(list(itertools.product((0, 1), repeat=12))))


def test_infeasible_program_has_no_solution():
    program = programs.generate_knapsack(30, 3, 0)
    weights = program["A_ub"]
    conflicting = {"A_ub": np.vstack([weights[:2], -weights[0]]), "b_ub": [5000, 5000, -5001]}
    result = jn.solve(jn.BinaryProgram(**program | conflicting))
    assert (result.solution, result.valid_rate) == (None, 0)
    assert "no feasible solution" in repr(result)


def test_start_is_the_initial_state_and_is_never_lost():
    program = jn.BinaryProgram(**programs.generate_knapsack(30, 3, 0))
    best, too_hot = jn.solve(program), jn.presets.multipliers(temperature=jn.Geometric(100, 100))
    assert jn.solve(program, too_hot, restarts=128, steps=1).value < best.value
    for argument in ("start", "init"):
        assert (
            jn.solve(program, too_hot, restarts=128, steps=1, **{argument: best.solution}).values == best.value
        ).all()
    polished = jn.solve(program, too_hot, restarts=128, steps=20, polish=True)
    assert polished.unpolished_value < polished.value == program.evaluate(polished.solution)


def test_search_ends_at_a_satisfying_assignment_and_minimizes_otherwise():
    formula = jn.MaxSAT(programs.generate_clauses(14, 8, 0))
    assert jn.solve(formula).value == formula.evaluate(list(itertools.product((0, 1), repeat=14))).min() > 0
    planted = [[abs(clause[0]), *clause[1:]] for clause in formula.clauses]
    result = jn.solve(jn.MaxSAT(planted), time_limit=600)
    assert (result.value, result.stopped_by) == (0, None)


def test_coloring_is_proper_or_absent():
    graph = nx.relabel_nodes(nx.petersen_graph(), str)
    colors = jn.solve(jn.GraphColoring(graph, 3)).named_solution
    assert all(colors[u] != colors[v] for u, v in graph.edges)
    clique = nx.disjoint_union(nx.complete_graph(4), nx.complete_bipartite_graph(3, 3))  # of the same size
    assert "no proper coloring with 3 colors" in repr(jn.solve(jn.GraphColoring(clique, 3)))


@pytest.mark.parametrize("network", [None, "multipliers"])
def test_independent_set_is_maximum(network):
    graph = nx.gnm_random_graph(40, 120, seed=0)
    result = jn.solve(problem := jn.IndependentSet(graph), network)
    np.testing.assert_array_equal(result.best_values, problem.evaluate(result.best_solutions))
    assert result.value == nx.max_weight_clique(nx.complement(graph), None)[1]
    assert not graph.subgraph(np.flatnonzero(result.solution)).edges


def test_study_shows_that_a_sudoku_needs_its_multipliers():
    sudoku = jn.BinaryProgram(**programs.build_sudoku(np.pad(np.arange(1, 10), (0, 72))))
    table = jn.study(jn.presets.multipliers(steps=300), sudoku, grid={"eta": [0, 0.15]}, restarts=16)
    without, with_multipliers = table["valid_rate"]
    assert without < 0.3 < 0.7 < with_multipliers

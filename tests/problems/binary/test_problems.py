"""Values, feasibility and input checks of the binary problems, against brute force on the host."""

import itertools

import jax
import networkx as nx
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import jaxnet as jn

ALL_BITS = np.array(list(itertools.product((0, 1), repeat=6)))
CLAUSES = [[1, -2, 3], [-1, -1, 4], [2, -2], [], [5], [-5, 6, -3, -4]]


def make_program_arguments(seed, scale=1):
    rng = np.random.default_rng(seed)
    A_ub, A_eq = rng.integers(-5, 6, (2, 6)) * scale, rng.integers(-1, 2, (1, 6)) * scale
    bounds = {"b_ub": A_ub @ ALL_BITS[seed] + scale, "b_eq": A_eq @ ALL_BITS[seed]}
    return {"c": rng.normal(size=6), "Q": rng.normal(size=(6, 6)), "A_ub": A_ub, "A_eq": A_eq, **bounds}


@pytest.mark.parametrize("scale", [1, 0.1, 1e-30, 1e30])
@pytest.mark.parametrize("seed", range(20, 25))
def test_program_matches_its_definition_at_any_scale(seed, scale):
    c, Q, A_ub, A_eq, b_ub, b_eq = make_program_arguments(seed).values()
    expected = [x @ c + x @ Q @ x if (A_ub @ x <= b_ub).all() and A_eq @ x == b_eq else np.nan for x in ALL_BITS]
    arguments = make_program_arguments(seed, scale)
    np.testing.assert_allclose(jn.BinaryProgram(**arguments).evaluate(ALL_BITS), expected, atol=1e-14)
    arguments |= {name: sparse.coo_matrix(arguments[name]) for name in ("Q", "A_ub", "A_eq")}
    np.testing.assert_allclose(jn.BinaryProgram(**arguments).evaluate(ALL_BITS), expected, atol=1e-14)


@pytest.mark.parametrize(
    ("problem", "solutions"),
    [
        (jn.BinaryProgram(**make_program_arguments(21, 0.1), maximize=True), ALL_BITS),
        (jn.BinaryProgram(np.arange(6), A_ub=np.tri(6), b_ub=[np.inf, 1, 1.5, 2, 9, 3]), ALL_BITS),
        (jn.BinaryProgram(np.arange(6) - 2), ALL_BITS),
        (jn.MaxSAT(CLAUSES), ALL_BITS),
        (jn.IndependentSet(nx.cycle_graph(6)), ALL_BITS),
        (jn.GraphColoring(nx.cycle_graph(3), 3), np.array(list(itertools.product(range(3), repeat=3)))),
    ],
    ids=["quadratic", "bounds", "unconstrained", "MaxSAT", "IndependentSet", "GraphColoring"],
)
def test_encoding_agrees_with_evaluate(problem, solutions, x64):
    data, costs = problem.encode(), problem.compute_costs(solutions)
    actual, decoded = jax.jit(lambda data, s: (data.compute_cost(s), data.decode(data.to_bits(s))))(data, solutions.T)
    np.testing.assert_allclose(actual, np.where(np.isnan(costs), np.inf, costs), atol=1e-13)
    np.testing.assert_array_equal(decoded, solutions.T)
    assert problem.cost_bound <= np.nanmin(costs)


def test_integer_constraints_are_exact_and_decimal_ones_allow_rounding():
    large = jn.BinaryProgram([1, 1], A_ub=[10**15, 1], b_ub=10**15)
    np.testing.assert_equal(large.evaluate([[1, 0], [1, 1]]), [1, np.nan])
    assert large.dtype == np.float64
    assert jn.BinaryProgram([1, 1], A_ub=[0.1, 0.2], b_ub=0.3).evaluate([1, 1]) == 2
    assert np.isnan(jn.BinaryProgram([1, 1], A_ub=[0.1, 0.2], b_ub=0.3 - 1e-10).evaluate([1, 1]))
    assert jn.BinaryProgram([1, 1], A_ub=[3, 4], b_ub=5.5).dtype is None


def test_entries_out_of_range_are_invalid():
    assert np.isnan(jn.BinaryProgram([1, 1]).evaluate([[2, 0], [-1, 1], [0.5, 0], [np.nan, 0]])).all()
    np.testing.assert_equal(jn.GraphColoring([(0, 1)], 3).evaluate([[0, 2], [0, 3], [1, 1]]), [0, np.nan, np.nan])


def test_program_aligns_data_frames_by_label():
    c, b = pd.Series({"tent": 5, "stove": 3, "rope": 1}), pd.Series({"volume": 9, "mass": 2})
    A = pd.DataFrame({"rope": [1, 1], "tent": [2, 7], "stove": [1, 2]}, index=["mass", "volume"])
    Q = pd.DataFrame(0, index=["rope", "tent", "stove"], columns=["stove", "rope", "tent"])
    Q.loc["rope", "stove"] = 10
    program = jn.BinaryProgram(c, Q, A, b)
    assert program.names == ("tent", "stove", "rope")
    np.testing.assert_equal(program.evaluate([[1, 0, 0], [0, 1, 1], [1, 0, 1]]), [5, 14, np.nan])


def test_failure_names_a_row_that_cannot_be_satisfied():
    program = jn.BinaryProgram([1, 1], A_ub=[1, 1], b_ub=1, A_eq=[[1, 0], [1, 1]], b_eq=[1, 3])
    assert "row 1 of `A_eq`" in program.describe_failure()
    assert "there may be none" in jn.BinaryProgram([1, 1], A_eq=[2, 2], b_eq=3).describe_failure()


def test_maxsat_counts_unsatisfied_clauses():
    formula = jn.MaxSAT(CLAUSES)
    expected = [sum(not any(x[abs(v) - 1] == (v > 0) for v in clause) for clause in CLAUSES) for x in ALL_BITS]
    np.testing.assert_array_equal(formula.evaluate(ALL_BITS), expected)
    assert formula.count_true_literals([0, 0, 1, 1, 0, 0]).tolist() == [2, 2, 1, 0, 0, 1]
    assert formula.clauses == [[1, -2, 3], [-1, 4], *CLAUSES[2:]]
    assert jn.MaxSAT(np.array([[1, -2]]), 5).n == 5


@pytest.mark.parametrize("convert", [list, np.array], ids=["list", "array"])
def test_rows_of_pairs_are_edges_unless_they_are_square(convert):
    assert jn.IndependentSet(convert([[0, 1], [3, 1], [2, 3]])).edges.tolist() == [[0, 1], [1, 3], [2, 3]]
    assert jn.IndependentSet(convert([[0, 0], [0, 0]])).edges.size == 0


def test_graph_problems_ignore_directions_and_weights():
    graph = nx.MultiDiGraph([("a", "b", {"weight": 0}), ("b", "a"), ("c", "b", {"weight": -2})])
    graph.add_node("d")
    problem = jn.IndependentSet(graph)
    assert (problem.names, problem.edges.tolist()) == (("a", "b", "c", "d"), [[0, 1], [1, 2]])
    np.testing.assert_equal(problem.evaluate([[1, 0, 1, 1], [1, 1, 0, 0]]), [3, np.nan])
    assert (problem.maximize, problem.sign) == (True, -1)
    assert problem.repair(np.ones((1, 4))).tolist() == [[1, 0, 0, 1]]
    assert jn.GraphColoring(graph, 2).find_conflicts([0, 1, 1, 1]).tolist() == [[1, 2]]


@pytest.mark.parametrize(
    "problem",
    [
        jn.BinaryProgram(**make_program_arguments(20), maximize=True),
        jn.MaxSAT(CLAUSES),
        jn.IndependentSet(nx.path_graph("abcdef")),
        jn.GraphColoring(nx.path_graph("abcdef"), 2),
    ],
    ids=lambda problem: type(problem).__name__,
)
def test_problem_can_be_saved(problem, tmp_path):
    jn.save(tmp_path / "problem.json", problem)
    loaded = jn.load(tmp_path / "problem.json")
    assert (repr(loaded), loaded.names) == (repr(problem), problem.names)
    np.testing.assert_array_equal(loaded.evaluate(ALL_BITS), problem.evaluate(ALL_BITS))


@pytest.mark.parametrize(
    ("create", "message"),
    [
        (lambda: jn.BinaryProgram([]), "one coefficient for each variable"),
        (lambda: jn.BinaryProgram([1, np.nan]), "`c` must be finite"),
        (lambda: jn.BinaryProgram([1, 2], np.ones((3, 2))), r"`Q` must have shape \(2, 2\)"),
        (lambda: jn.BinaryProgram([1, 2], A_ub=[[1, 2, 3]], b_ub=1), "`A_ub` must have 2 columns"),
        (lambda: jn.BinaryProgram([1, 2], A_ub=[[1, 2]]), "`b_ub` is None"),
        (lambda: jn.BinaryProgram([1, 2], A_eq=[[1, 2]], b_eq=[1, 2]), "each of the 1 rows of `A_eq`"),
        (lambda: jn.BinaryProgram([1, 2], A_eq=[[1, 2]], b_eq=np.inf), "`b_eq` must be finite"),
        (lambda: jn.BinaryProgram([1, 2], A_ub=[[1, 2]], b_ub=-np.inf), "greater than -inf"),
        (lambda: jn.BinaryProgram([1, 2], A_ub=sparse.csr_array([[1, np.inf]]), b_ub=1), "`A_ub` must be finite"),
        (lambda: jn.MaxSAT([[1, 2, 0]]), "no terminating 0"),
        (lambda: jn.MaxSAT([1, 2]), "Clause 0 must be a list"),
        (lambda: jn.MaxSAT([[1.5]]), "nonzero integers"),
        (lambda: jn.MaxSAT([[10**12]]), "nonzero integers within"),
        (lambda: jn.MaxSAT([[1, 4]], 3), "at least 4"),
        (lambda: jn.MaxSAT([]), "at least one literal"),
        (lambda: jn.IndependentSet(nx.Graph([("a", "b"), ("b", "b")])), "one at vertex 'b'"),
        (lambda: jn.GraphColoring(nx.path_graph(3), 0), "`color_count` must be a positive integer"),
        (lambda: jn.GraphColoring(nx.path_graph(3000), 10**9), "Use fewer colors"),
        (lambda: jn.BinaryProgram([1, 2]).evaluate([1, 0, 1]), "must have 2 integers from 0 to 1"),
        (lambda: jn.solve(jn.BinaryProgram([1, 2]), start=[1, -1]), "`start` must be 2 integers from 0 to 1"),
        (lambda: jn.solve(jn.BinaryProgram([1, 2]), init=(1, -1)), "`init` must be 2 integers from 0 to 1"),
        (lambda: jn.solve(jn.Ising(np.ones((2, 2))), "multipliers"), "must be a BinaryProgram"),
    ],
)
def test_invalid_input_names_its_cause(create, message):
    with pytest.raises(jn.InputError, match=message):
        create()


def test_model_and_its_bounds_are_cached_unless_traced():
    def is_cached(b):
        program = jn.BinaryProgram(np.ones(2), A_ub=[1, 2], b_ub=b)
        return program.model.tight_bounds is program.model.tight_bounds

    assert is_cached(2.5)
    results = []
    jax.eval_shape(lambda b: results.append(is_cached(b)), 2.5)
    assert results == [False]

"""Property tests of the conversions between spin problems, and of spin elimination, against enumeration."""

from unittest import mock

import numpy as np
from hypothesis import example, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import sparse

import jaxnet as jn
from jaxnet.engine.run_control import RunControl
from jaxnet.solving.presolve import spin_elimination
from tests.helpers import enumerate_spins

COEFFICIENTS = [
    st.integers(-9, 9).map(float),
    st.integers(-99, 99).map(lambda number: number / 10),
    st.floats(-1e3, 1e3).map(lambda number: number * (abs(number) > 1e-6)),
    st.sampled_from([1e9, -1e9, 1e9 + 1, 1.0, -3.0, 1 / 3]),
    st.sampled_from([4e12, -4e12, 4e12 + 1]),
]


@st.composite
def draw_problem(draw, max_size):
    """Return a problem, its reference values at `enumerate_spins`, and the absolute sum of its coefficients."""
    size, numbers = draw(st.integers(1, max_size)), draw(st.sampled_from(COEFFICIENTS))
    indices, matrix = st.integers(0, size - 1), np.zeros((size, size))
    entry_count = draw(st.integers(0, 3 * size))
    for i, j, value in draw(st.lists(st.tuples(indices, indices, numbers), min_size=entry_count, max_size=entry_count)):
        matrix[i, j] = value
    h, offset, maximize = draw(arrays(float, size, elements=numbers)), draw(numbers), draw(st.booleans())
    storage, s = draw(st.sampled_from([np.array, sparse.coo_array, sparse.csr_matrix])), enumerate_spins(size)
    match draw(st.sampled_from([jn.Ising, jn.QUBO, jn.MaxCut])):
        case jn.Ising:
            problem = jn.Ising(storage(matrix), h, maximize=maximize, offset=offset)
            values = ((s @ matrix) * s).sum(1) + s @ h
        case jn.QUBO:
            problem = jn.QUBO(storage(matrix), maximize, offset=offset)
            values = (((s > 0) @ matrix) * (s > 0)).sum(1)
        case _:
            edges = np.triu(matrix) + np.tril(matrix, -1).T
            problem = jn.MaxCut(storage(draw(st.sampled_from([edges, edges.T, edges + edges.T]))), offset=offset)
            values = ((s[:, :, None] != s[:, None]) * edges).sum((1, 2))
    return problem, values + offset, abs(matrix).sum() + abs(h).sum() + abs(offset)


def evaluate_spins(problem, spins):
    """Return the values of `spins` in `problem`, with +1 for any vertex that a conversion has added."""
    padded = np.pad(spins, ((0, 0), (0, problem.n - spins.shape[1])), constant_values=1)
    return problem.evaluate(np.maximum(padded, problem.off_value))


@settings(max_examples=100)
@given(draw_problem(5), st.lists(st.sampled_from(["to_ising", "to_qubo", "to_maxcut"]), max_size=3))
def test_conversions_preserve_every_cost(case, conversions):
    problem, values, magnitude = case
    converted = problem
    for name in conversions:
        converted = getattr(converted, name)()
    actual = converted.sign * evaluate_spins(converted, enumerate_spins(problem.n))
    np.testing.assert_allclose(actual, problem.sign * values, rtol=0, atol=1e-14 * magnitude)


@settings(max_examples=100)
@given(draw_problem(9))
@example((jn.Ising(None, [4e12, 4e12 + 1]), enumerate_spins(2) @ [4e12, 4e12 + 1], 8e12))
def test_elimination_preserves_the_optimum_and_restores_the_best_completion(case):
    problem, values, magnitude = case
    with mock.patch.object(spin_elimination, "_MIN_VARIABLE_COUNT", 0):
        reduction = spin_elimination.eliminate_spins(problem, RunControl())
    if reduction is None:
        return
    reduced_solutions, spins = enumerate_spins(reduction.reduced.n), enumerate_spins(problem.n)
    remaining = reduction.core_indices
    expected = [
        (problem.sign * values)[(spins[:, remaining] == solution[: len(remaining)]).all(1)].min()
        for solution in reduced_solutions
    ]
    for actual in (
        problem.compute_costs(reduction.restore_solutions(reduced_solutions)),
        reduction.reduced.compute_costs(reduced_solutions),
    ):
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-14 * magnitude)

"""The reformulation of a QUBO with penalty terms as the constrained problem that it encodes."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import optimize, sparse
from scipy.sparse.linalg import lsqr

from jaxnet.core.problem import Problem
from jaxnet.problems.binary.program import BinaryProgram
from jaxnet.problems.matrices import sum_row_squares
from jaxnet.problems.spin.problem import SpinProblem
from jaxnet.solving.penalties import permutations
from jaxnet.solving.penalties.balance_rows import extract_balance_rows
from jaxnet.solving.penalties.clique_rows import extract_clique_rows
from jaxnet.solving.penalties.equality_rows import extract_equality_rows
from jaxnet.solving.penalties.low_rank_rows import extract_low_rank_rows
from jaxnet.solving.penalties.model import Bits, PenaltyModel, PenaltyRow, measure_rows, stack_constraints
from jaxnet.solving.penalties.slack_rows import SlackVariable, extract_one_hot_slacks, extract_slack_rows

_MAX_VIOLATION_BITS = 24  # of one constraint
_MAX_RESIDUAL_RATIO = 2
_CLIQUE_SECONDS_PER_COUPLING = 2e-7  # an estimate for the passes that cannot be interrupted


class Reformulation(NamedTuple):
    """A `problem` whose solutions `restore_bits` converts to the QUBO's. Its `optimum` is set if it needs no search.

    `may_be_infeasible` is set if no sample satisfies all constraints, as happens if an equality was recovered wrongly.
    """

    problem: Problem
    restore_bits: Callable[[np.ndarray], Bits]
    constraint_count: int
    optimum: np.ndarray | None = None
    may_be_infeasible: bool = False


def reformulate(
    problem: SpinProblem, samples: Bits, get_seconds_left: Callable[[], float], max_product_count: float = math.inf
) -> Reformulation | None:
    """Recover the constraints of `problem`. Return None if there are none, or if `get_seconds_left` reaches 0.

    `samples` are local minima of `problem`, as bits, with the best first. A binary program whose objective has more
    than `max_product_count` quadratic terms is linearized at the best sample.
    """

    def should_stop() -> bool:
        return get_seconds_left() <= 0

    def extract_cliques(model: PenaltyModel) -> PenaltyModel:
        if _CLIQUE_SECONDS_PER_COUPLING * model.degrees.sum() >= get_seconds_left():
            return model
        return extract_clique_rows(extract_balance_rows(model, samples, should_stop), samples, should_stop)

    model, slacks = extract_slack_rows(PenaltyModel.from_problem(problem), should_stop)
    model = extract_equality_rows(model, samples, should_stop)
    low_rank = extract_low_rank_rows(model, samples, should_stop)
    candidates = [model] if low_rank is None else [model] * low_rank.may_be_cliques + [low_rank.model]
    model = _choose_recovery([extract_cliques(candidate) for candidate in candidates])
    if should_stop() or not model.constraints:
        return None
    model, one_hot_slacks = extract_one_hot_slacks(model)
    model, slacks = _center_costs(model), slacks + one_hot_slacks
    if (grid := permutations.find_grid(model)) is not None and (permutation := _reformulate_permutation(model, grid)):
        return permutation
    if model.degrees.sum() / 2 > max_product_count:
        gradient = model.c + model.W @ samples[0].astype(float)
        model = _center_costs(dataclasses.replace(model, c=gradient, W=sparse.csr_array(model.W.shape)))
    return _reformulate_program(model, slacks)._replace(may_be_infeasible=not model.is_satisfied_by(samples).any())


def _choose_recovery(models: list[PenaltyModel]) -> PenaltyModel:
    """Return the first of `models` whose remaining couplings are not much larger than those of any other."""
    norms = np.sqrt([sum_row_squares(model.W).sum() for model in models])
    return models[np.argmax(norms <= _MAX_RESIDUAL_RATIO * norms.min())]


def _center_costs(model: PenaltyModel) -> PenaltyModel:
    """Subtract the part of the linear costs that the equalities make constant, and set roundoff errors to 0."""
    A = stack_constraints([row for row in model.constraints if row.lower == row.upper], len(model.c))
    c = model.c - lsqr(A.T, model.c, atol=1e-14, btol=1e-14, iter_lim=100)[0] @ A if A.shape[0] else model.c
    return dataclasses.replace(model, c=np.where(abs(c) > model.errors, c, 0))


def _reformulate_permutation(model: PenaltyModel, grid: permutations.Grid) -> Reformulation | None:
    size = len(grid)

    def build_bits(grid: permutations.Grid, columns: np.ndarray) -> Bits:
        bits = np.zeros((len(columns), size**2), np.int8)
        np.put_along_axis(bits, grid[np.arange(size), columns], 1, axis=1)
        return bits

    def drop_extra_city(tours: np.ndarray) -> np.ndarray:
        positions = (tours.argmax(1)[:, None] + 1 + np.arange(size)) % tours.shape[1]
        return np.take_along_axis(tours, positions, 1)

    if not model.degrees.any():
        optimum = build_bits(grid, optimize.linear_sum_assignment(model.c[grid])[1][None])
        return _reformulate_program(model, [])._replace(optimum=optimum)
    for oriented in (grid, grid.T):
        if match := permutations.build_tsp(model, oriented):
            tsp, ordered = match
            return Reformulation(tsp, lambda tours: build_bits(ordered, drop_extra_city(tours)), 2 * size)  # noqa: B023
    if (qap := permutations.build_qap(model, grid)) is None:
        return None
    return Reformulation(qap, lambda locations: build_bits(grid, locations), 2 * size)


def _reformulate_program(model: PenaltyModel, slacks: list[SlackVariable]) -> Reformulation:
    """Return the binary program on the bits that are not slack, followed by the bits that pay for violations."""
    n, is_retained = len(model.c), np.ones(len(model.c), bool)
    for slack in slacks:
        is_retained[slack.indices] = False
    is_retained[0] |= not is_retained.any()
    gains, costs = abs(model.c) + measure_rows(model.W)[0], [model.c]
    inequalities = [side for row in model.constraints if row.lower < row.upper for side in _split_sides(row)]
    for index, row in enumerate(inequalities):
        if np.isfinite([row.lower, row.weight]).all() and (limits := _get_violation_limits(row, gains)).size:
            added = sum(map(len, costs)) + np.arange(len(limits))
            sizes = np.diff(limits, prepend=0)
            inequalities[index] = row._replace(indices=np.append(row.indices, added), a=np.append(row.a, -sizes))
            costs.append(row.weight * np.diff(limits**2, prepend=0))
    c, equalities = np.concatenate(costs), [row for row in model.constraints if row.lower == row.upper]
    columns = np.append(np.flatnonzero(is_retained), np.arange(n, len(c)))
    Q = sparse.triu(model.to_sparse(), format="csr")
    Q.resize(len(c), len(c))
    A_ub, A_eq = (stack_constraints(rows, len(c))[:, columns] for rows in (inequalities, equalities))
    b_ub, b_eq = (np.array([row.upper for row in rows], float) for rows in (inequalities, equalities))

    def restore_bits(solutions: np.ndarray) -> Bits:
        bits = np.zeros((len(solutions), n), np.int8)
        bits[:, is_retained] = solutions[:, : is_retained.sum()]
        for slack in slacks:
            slack.assign_bits(bits)
        return bits

    program = BinaryProgram(c[columns], Q[columns][:, columns], A_ub, b_ub, A_eq, b_eq)
    return Reformulation(program, restore_bits, len(model.constraints))


def _split_sides(row: PenaltyRow) -> list[PenaltyRow]:
    """Return those of the two bounds of `row` that some bits violate, as upper bounds. A constant row has none."""
    sides = row, row._replace(a=-row.a, lower=-row.upper, upper=-row.lower)
    return [side for side in sides if side.a.size and side.a.clip(min=0).sum() > side.upper]


def _get_violation_limits(row: PenaltyRow, gains: np.ndarray) -> np.ndarray:
    """Return the ascending violations of the upper bound of `row` that the program may pay for, with one bit each.

    At an optimum, no bit can be flipped to lower the penalty by more than its entry of `gains`. That leaves no
    violation under a sufficient weight.
    """
    sizes = abs(row.a)
    ratios = gains[row.indices] / row.weight
    maximum = np.where(ratios < sizes**2, np.sqrt(ratios), (ratios / sizes + sizes) / 2).max()
    if maximum < 1:
        return np.zeros(0)
    return np.unique(np.geomspace(1, maximum, _MAX_VIOLATION_BITS).astype(int)).astype(float)

"""The recovery of inequalities from their slack variables.

A penalty ½·(vᵀx − β)² adds vvᵀ to the couplings. A variable that occurs in no other product, as a slack bit does, thus
has a multiple of v as its row. Two coupled variables with proportional rows are *twins*, and determine v.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from jaxnet.solving.penalties.model import ROUNDOFF, Bits, PenaltyModel, PenaltyRow, measure_rows, stack_constraints

type _Rows = int | slice | Int[np.ndarray, " k"]

_INTEGER_TOLERANCE = 1e-9  # relative


class SlackVariable(NamedTuple):
    """The bits `indices` with the ascending `sizes`, whose sum y completes `constraint` to aᵀx + y = upper."""

    constraint: PenaltyRow
    indices: Int[np.ndarray, " k"]
    sizes: Float[np.ndarray, " k"]
    is_one_hot: bool = False  # if so, `sizes` are 0, 1, 2, ...

    def assign_bits(self, bits: Bits) -> None:
        """Set the slack bits of each row of `bits`, in place, so that the penalty is at its minimum."""
        remainder = np.round(self.constraint.upper - bits[:, self.constraint.indices] @ self.constraint.a)
        if self.is_one_hot:
            bits[:, self.indices] = remainder.clip(0, self.sizes[-1])[:, None] == self.sizes
            return
        for index, size in zip(self.indices[::-1], self.sizes[::-1], strict=True):
            bits[:, index] = is_set = remainder >= size
            remainder -= size * is_set


class _Square(NamedTuple):
    """A candidate penalty ½·(vᵀx − β)² over the bits `indices`, the last of which is one of its `twins`."""

    indices: Int[np.ndarray, " k"]
    v: Float[np.ndarray, " k"]
    twins: Int[np.ndarray, " twins"]  # positions in `indices`
    betas: Float[np.ndarray, " twins"]  # the β that each twin implies, which is exact if it has no cost


class _TwinPairs(NamedTuple):
    """Twins with `first` < `second`."""

    first: Int[np.ndarray, " k"]
    second: Int[np.ndarray, " k"]
    squares: Float[np.ndarray, " k"]  # v² of `first`


def extract_slack_rows(
    model: PenaltyModel, should_stop: Callable[[], bool]
) -> tuple[PenaltyModel, list[SlackVariable]]:
    """Replace each penalty that has slack bits by an inequality. Those bits occur nowhere in the returned model."""
    matches = [match for square in _find_squares(model, should_stop) if (match := _match_slack(model, square))]
    row_counts = np.zeros(len(model.c), int)
    for penalty, _ in matches:
        row_counts[penalty.indices] += 1
    # The bits of an integer variable with a quadratic cost resemble slack, but their row is fractional and not alone.
    matches = [(row, slack) for row, slack in matches if row_counts[slack.indices].max() == 1 or not (row.a % 1).any()]
    matches += itertools.takewhile(lambda _: not should_stop(), _match_single_slacks(model, row_counts == 0))
    slacks = [slack for _, slack in matches]
    model = model.subtract_penalties([penalty for penalty, _ in matches])
    return model.add_constraints([slack.constraint for slack in slacks]), slacks


def extract_one_hot_slacks(model: PenaltyModel) -> tuple[PenaltyModel, list[SlackVariable]]:
    """Replace each equality by an inequality if a one-hot group without costs adds consecutive integers to it."""
    rows: list[PenaltyRow | None] = list(model.constraints)
    columns, slacks = stack_constraints(model.constraints, len(model.c)).tocsc(), list[SlackVariable]()
    is_free = (np.diff(columns.indptr) <= 2) & (model.degrees == 0)
    for index, group in enumerate(model.constraints):
        if not (group.lower == group.upper == 1 and (group.a == 1).all() and is_free[group.indices].all()):
            continue
        if np.ptp(model.c[group.indices]) > 2 * model.errors[group.indices].max():
            continue
        others = set(columns[:, group.indices].indices.tolist()) - {index}
        if len(others) != 1 or (row := rows[other := others.pop()]) is None or row.lower < row.upper:
            continue
        values, is_other = columns[[other]].toarray()[0, group.indices], ~np.isin(row.indices, group.indices)
        if (np.diff(np.sort(values)) == 1).all() and rows[index] is group:
            bounds = row.upper - values.max(), row.upper - values.min()
            constraint = PenaltyRow(row.indices[is_other], row.a[is_other], *bounds, row.weight)
            rows[index], rows[other], order = None, constraint, np.argsort(values)
            slacks.append(SlackVariable(constraint, group.indices[order], values[order] - values.min(), True))
    return dataclasses.replace(model, constraints=tuple(filter(None, rows))), slacks


def _find_squares(model: PenaltyModel, should_stop: Callable[[], bool]) -> Iterator[_Square]:
    for twins, square in [] if should_stop() else _find_twins(model, should_stop):
        if should_stop():
            return
        neighbors, couplings = model.get_neighbors(twins[0])
        indices, v = np.append(neighbors, twins[0]), np.append(couplings, square) / np.sqrt(square)
        positions = np.flatnonzero(np.isin(indices, twins))
        yield _Square(indices, v, positions, v[positions] / 2 - model.c[indices[positions]] / v[positions])


def _find_twin_pairs(model: PenaltyModel, should_stop: Callable[[], bool]) -> Iterator[_TwinPairs]:
    """Yield pairs of twins in batches. The pairs connect each class, and include its first member.

    Each row is projected at random onto the complex plane, in which proportional rows have a real ratio.
    """
    W, degrees, n = model.W, model.degrees, len(model.c)
    samples, errors = np.random.default_rng(0).normal(size=(n, 4)), 10 * ROUNDOFF * measure_rows(W)[0]
    vectors, projections = (array.view(complex).T.copy() for array in (samples, W @ samples))

    def compare_rows(test: int, first: _Rows, second: _Rows, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return which pairs are twins in the projection `test`, and the product of each pair's projections."""
        vector, projection = vectors[test], projections[test]
        p, q = projection[first] - weights * vector[second], projection[second] - weights * vector[first]
        products = p * q.conj()
        is_real = abs(products.imag) <= errors[first] * abs(q) + errors[second] * abs(p)
        return is_real & (products.real * weights > 0), products

    def select_twins(first: np.ndarray, second: np.ndarray, weights: np.ndarray) -> _TwinPairs:
        is_twin = (degrees[first] == degrees[second]) & (degrees[first] > 1)
        for test in (0, 1):  # the second test rejects what passes the first by chance
            first, second, weights = first[is_twin], second[is_twin], weights[is_twin]
            is_twin, products = compare_rows(test, first, second, weights)
        first, second, weights = first[is_twin], second[is_twin], weights[is_twin]
        q = projections[1, second] - weights * vectors[1, first]
        return _TwinPairs(first, second, weights * products.real[is_twin] / abs(q) ** 2)

    if isinstance(W, sparse.csr_array):
        edges = sparse.triu(W, format="coo")
        yield select_twins(edges.row, edges.col, edges.data)
        return
    is_matched = np.zeros(n, bool)  # skipping such rows keeps the number of pairs in a class linear
    for index in range(n):
        if is_matched[index] or should_stop():
            continue
        later = slice(index + 1, n)
        if (others := later.start + np.flatnonzero(compare_rows(0, index, later, W[index, later])[0])).size:
            yield (pairs := select_twins(np.full(len(others), index), others, W[index, others]))
            is_matched[pairs.second] = True


def _find_twins(model: PenaltyModel, should_stop: Callable[[], bool]) -> list[tuple[Int[np.ndarray, " k"], float]]:
    """Return each class of twins, with v² of its first member."""
    if not (batches := list(_find_twin_pairs(model, should_stop))):
        return []
    n, (first, second, first_squares) = len(model.c), map(np.concatenate, zip(*batches, strict=True))
    _, labels = connected_components(sparse.coo_array((first_squares, (first, second)), (n, n)), directed=False)
    order = np.argsort(labels, kind="stable")
    classes = np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)
    squares = np.zeros(n)
    squares[first] = first_squares
    return [(members, squares[members[0]]) for members in classes if len(members) > 1]


def _match_slack(model: PenaltyModel, square: _Square) -> tuple[PenaltyRow, SlackVariable] | None:
    """Return the equality in `square` and its slack variable: twins with one β whose sums leave out no integer."""
    indices, v, twins, betas = square
    order, tolerance = np.argsort(betas), 10 * ROUNDOFF * (abs(v).sum() + abs(np.median(betas)))
    clusters = np.split(order, np.flatnonzero(np.diff(betas[order]) > tolerance) + 1)
    unit = abs(v).min()

    def rank_cluster(cluster: np.ndarray) -> tuple[bool, int]:
        """Prefer an integer bound to a larger cluster, which many items with equal costs per unit can form."""
        beta: float = betas[cluster[0]]
        return abs(math.remainder(beta, unit)) <= tolerance, len(cluster)

    for cluster in sorted((cluster for cluster in clusters if len(cluster) > 1), key=rank_cluster, reverse=True):
        members = twins[cluster]
        magnitudes = abs(v[members])
        members = members[magnitudes.argsort()]
        a = _snap_to_integers(v / v[members[0]])
        sizes, bound = a[members], float(_snap_to_integers(np.median(betas[cluster]) / v[members[0]]))
        if sizes.min() < 1 or (sizes % 1).any() or (2 * sizes > sizes.cumsum() + 1).any():
            continue
        # Duplicate columns, and bits with equal costs in a row of ones, also share a β.
        is_integer_row = not (a % 1).any()
        is_chance = len(sizes) < 3 or abs(a).max() == 1
        if not is_chance or (is_integer_row and (bound % 1 == 0 or sizes[-1] > 1)):
            weight = model.W[indices[-1], indices[0]] / (2 * a[-1] * a[0])  # the last bit is a twin
            penalty, upper = PenaltyRow(indices, a, bound, bound, weight), round(bound) if is_integer_row else bound
            others = np.delete(indices, members), np.delete(a, members)
            constraint = PenaltyRow(*others, upper - sizes.sum(), upper, weight)
            return penalty, SlackVariable(constraint, indices[members], sizes)
    return None


def _match_single_slacks(
    model: PenaltyModel, is_available: Bool[np.ndarray, " n"]
) -> Iterator[tuple[PenaltyRow, SlackVariable]]:
    """Yield the penalties P·(±x ± y + s − b)², such as that of x ≤ y, whose only slack bit s has no twin.

    Three positive coefficients are left to the search for cliques.
    """
    for index in np.flatnonzero(is_available & (model.degrees == 2)).tolist():
        neighbors, couplings = model.get_neighbors(index)
        square = abs(couplings[0])
        ratios = np.append(couplings, [model.W[*neighbors], square / 2 - model.c[index]]) / square
        first, second, product, bound = _snap_to_integers(ratios)
        has_unit_coefficients = abs(second) == 1 and min(first, second) < 0 and abs(product - first * second) < 0.5
        if has_unit_coefficients and bound % 1 == 0 and is_available[index]:
            constraint = PenaltyRow(neighbors, np.array([first, second]), bound - 1, bound, square / 2)
            penalty = PenaltyRow(np.array([*neighbors, index]), np.array([first, second, 1]), bound, bound, square / 2)
            is_available[neighbors] = False  # a row has one slack bit
            yield penalty, SlackVariable(constraint, np.array([index]), np.ones(1))


def _snap_to_integers(values: np.ndarray) -> np.ndarray:
    rounded = np.round(values)
    return np.where(abs(values - rounded) <= _INTEGER_TOLERANCE * np.maximum(abs(values), 1), rounded, values)

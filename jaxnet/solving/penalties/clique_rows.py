"""The recovery of constraints on the number of set bits in a group, whose penalties are cliques of large couplings."""

import dataclasses
from collections.abc import Callable

import numpy as np
from scipy import sparse

from jaxnet.solving.penalties.cliques import find_cliques, select_large_couplings
from jaxnet.solving.penalties.model import (
    MIN_TIGHT_FRACTION,
    Bits,
    PenaltyModel,
    PenaltyRow,
    find_common_activity,
    stack_constraints,
)

_MAX_REJECTED_COUNT = 20  # of the cliques, after which the couplings count as an objective
_MIN_SATISFIED_FRACTION = 0.8  # of the samples, for an inequality
_MIN_REWARD, _MIN_ISOLATED_REWARD = 0.3, 0.6  # for an equality, relative to its weight P, and less the costs
_MEDIAN_ROW_COUNT = 8
_MAX_SPREAD = 0.55  # the interquartile range of the couplings of a penalty on a count, relative to their median


def extract_clique_rows(model: PenaltyModel, samples: Bits, should_stop: Callable[[], bool]) -> PenaltyModel:
    """Replace the cliques of large couplings by constraints Σx = b and Σx ≤ 1.

    The coefficients do not separate b from the objective, so it is read from `samples`: local minima of the QUBO, with
    the best first.
    """
    at_most_one, counts, rejected_count = list[PenaltyRow](), list[PenaltyRow](), 0
    large, threshold = select_large_couplings(model)
    degrees = np.diff(large.indptr)
    for indices, coupling in find_cliques(large, threshold, should_stop):
        row = PenaltyRow(indices, np.ones(len(indices)), -np.inf, 1, coupling / 2)
        if len(indices) == 2:
            at_most_one.append(row)
            continue
        activities, is_isolated = samples[:, indices].sum(1), (degrees[indices] < len(indices)).all()
        bound = _estimate_bound(model, indices) if is_isolated else None
        if bound == 1:
            at_most_one.append(row._replace(lower=1))
        elif bound and model.constraints:  # the samples may violate it in favor of the other constraints
            counts.append(row._replace(lower=bound, upper=bound))
        elif np.mean(activities <= 1) >= 0.5:
            at_most_one.append(row)
        elif (bound := find_common_activity(activities)) and _get_uniform_coupling(model, indices):
            counts.append(row._replace(lower=bound, upper=bound))
        elif (rejected_count := rejected_count + 1) > len(counts) + _MAX_REJECTED_COUNT:
            break
    if should_stop():
        return model
    for row in counts:
        model = _subtract_count_penalty(model, row)
    if not at_most_one:
        return model
    rows = _classify_rows(model, at_most_one, samples)
    A = stack_constraints(rows, len(model.c))
    W = model.to_sparse()
    W = sparse.csr_array(W - W * (A.T @ A > 0))  # no feasible point sets two bits of one group
    return dataclasses.replace(model, W=W).add_constraints(rows)


def _get_uniform_coupling(model: PenaltyModel, indices: np.ndarray) -> float:
    """Return the median coupling in the first rows of the clique `indices`, or 0 if they vary too much."""
    rows = map(model.get_neighbors, indices[:_MEDIAN_ROW_COUNT])
    entries = [values[np.isin(neighbors, indices)] for neighbors, values in rows]
    if not (couplings := np.sort(np.concatenate(entries))).size:  # an overlapping penalty has been subtracted
        return 0
    low, median, high = couplings[len(couplings) * np.array([1, 2, 3]) // 4]
    return median if high - low < _MAX_SPREAD * median else 0


def _estimate_bound(model: PenaltyModel, indices: np.ndarray) -> float | None:
    """Return the b of P·(Σx − b)², which rewards each member by P·(2b − 1), or None if the reward is too small."""
    reward = -2 * np.median(model.c[indices]) / (_get_uniform_coupling(model, indices) or np.inf)
    return min(round((reward + 1) / 2), len(indices)) if reward > _MIN_ISOLATED_REWARD else None


def _subtract_count_penalty(model: PenaltyModel, row: PenaltyRow) -> PenaltyModel:
    """Add the equality `row`, and subtract the median coupling among its bits, which it makes irrelevant."""
    reduced = model.subtract_penalties([row._replace(weight=_get_uniform_coupling(model, row.indices) / 2)])
    return reduced.add_constraints([row])


def _classify_rows(model: PenaltyModel, rows: list[PenaltyRow], samples: Bits) -> list[PenaltyRow]:
    """Make each of the constraints Σx ≤ 1 in `rows` an equality, keep it, or drop it.

    The penalty P·(Σx − 1)² of an equality differs from that of an inequality by a reward of P for each member. The
    rows that the samples satisfy with equality most often claim those rewards first.
    """
    A = stack_constraints(rows, len(model.c))
    activities, couplings = A @ samples.T, np.array([2 * row.weight for row in rows]) @ A
    tight_fractions = np.maximum((activities == 1).mean(1), [row.lower == 1 for row in rows])
    is_satisfied, rewards, classified = (activities <= 1).mean(1) >= _MIN_SATISFIED_FRACTION, -model.c, []
    for index in np.lexsort(([-len(row.a) * row.weight for row in rows], -tight_fractions)):
        row, tight_fraction = rows[index], tight_fractions[index]
        if (abs(model.c[row.indices]) > couplings[row.indices]).all():  # the couplings are too small for a penalty
            continue
        remaining = rewards[row.indices]
        reward = remaining.mean() if tight_fraction == 1 else remaining.min()
        if tight_fraction >= MIN_TIGHT_FRACTION and reward > _MIN_REWARD * row.weight:
            rewards[row.indices] -= row.weight
            classified.append(row._replace(lower=1))
        elif is_satisfied[index] and 2 * row.weight >= abs(remaining).mean():
            classified.append(row)
    return classified

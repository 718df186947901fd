"""The recovery of overlapping or fractional equalities, whose penalties together are a matrix of low rank.

Any sum of such penalties is ½·|Vᵀx − β|² for a V with orthogonal columns. These are combinations of the original rows,
and have the same solutions, so the original rows are not needed.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from jaxnet.problems.matrices import sum_row_squares
from jaxnet.solving.penalties.low_rank_factors import FACTOR_ROUNDOFF, fit_low_rank
from jaxnet.solving.penalties.model import Bits, PenaltyModel, PenaltyRow, measure_rows

_MAX_RESIDUAL = 0.05  # the norm of the couplings that remain, relative to that of the penalty
_MAX_CLIQUE_RATIO = 1.2  # of a coupling to a diagonal entry of VVᵀ, which is at most 1 for rows of zeros and ones
_MIN_BARRIER_RATIO = 10  # of the penalty for one flip to its cost in the objective
_NEGLIGIBLE_FRACTION = 0.4  # of that cost; a row's bounds allow a violation with a smaller penalty
_MIN_SINGULAR_VALUE = 0.05  # relative; along a smaller one, the costs do not determine β


class LowRankRecovery(NamedTuple):
    """The `model` with the new rows. If they `may_be_cliques`, a search for cliques can find sparser ones."""

    model: PenaltyModel
    may_be_cliques: bool


def extract_low_rank_rows(
    model: PenaltyModel, samples: Bits, should_stop: Callable[[], bool]
) -> LowRankRecovery | None:
    """Replace the couplings of `model` by narrow bounds on Vᵀx, or return None if they are not such a penalty.

    The objective makes V and β inexact, so the rows cannot be equalities. The first of `samples`, the best local
    minimum, must be within one flip's penalty of the bounds, since an objective can have a low rank too.
    """
    indices = np.flatnonzero(model.degrees)
    W = model.get_block(indices)
    if not indices.size or (fit := fit_low_rank(W, should_stop)) is None:
        return None
    V, subtract_group_means = fit.V, _create_centering(fit.outliers)
    barriers, norms, activities = (V**2).sum(1) / 2, np.linalg.norm(V, axis=0), samples[0, indices] @ V
    rewards = subtract_group_means(barriers - model.c[indices] - V @ activities)
    deviations = np.linalg.lstsq(subtract_group_means(V / norms), rewards, _MIN_SINGULAR_VALUE)[0] / norms
    if deviations @ deviations / 2 > np.median(barriers):
        return None
    betas = activities + deviations
    rows = [PenaltyRow(indices, v, beta, beta, 0.5) for v, beta in zip(V.T, betas, strict=True)]
    reduced = model.subtract_penalties(rows, FACTOR_ROUNDOFF)
    block = reduced.get_block(indices)
    squares = (sum_row_squares(block) - sum_row_squares(fit.outliers * block)).clip(min=0)
    flip_cost = np.sqrt(np.mean(subtract_group_means(reduced.c[indices]) ** 2 + squares / 4))
    if squares.sum() > _MAX_RESIDUAL**2 * (norms**4).sum() or _MIN_BARRIER_RATIO * flip_cost > barriers.mean():
        return None
    # In this unit of the activity, the bounds are β ± 1. They allow for the objective, so no bits pay for violations.
    unit = np.sqrt(2 * max(_NEGLIGIBLE_FRACTION * flip_cost, model.errors.max()))
    scaled = zip(V.T / unit, betas / unit, strict=True)
    reduced = reduced.add_constraints([PenaltyRow(indices, a, b - 1, b + 1, np.inf) for a, b in scaled])
    return LowRankRecovery(reduced, bool((measure_rows(W)[1] < _MAX_CLIQUE_RATIO * 2 * barriers).all()))


def _create_centering(outliers: sparse.csr_array) -> Callable[[np.ndarray], np.ndarray]:
    """Return the function that subtracts the mean of each group that `outliers` connect. Other bits keep their value.

    The penalty of a one-hot group rewards all its members equally, so this removes that reward from the costs.
    """
    labels = connected_components(outliers, directed=False)[1]
    sizes = np.bincount(labels)
    averages = sparse.csr_array(((sizes[labels] > 1) / sizes[labels], (labels, np.arange(len(labels)))))
    return lambda values: values - (averages @ values)[labels]

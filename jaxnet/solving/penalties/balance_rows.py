"""The recovery of overlapping equalities with coefficients ±1, such as the conservation of flow in a graph."""

import dataclasses
from collections.abc import Callable, Iterator

import numpy as np
from jaxtyping import Float

from jaxnet.solving.penalties.cliques import find_cliques, select_large_couplings
from jaxnet.solving.penalties.model import Bits, PenaltyModel, PenaltyRow, find_common_activity

_MIN_NEGATIVE_RATIO = 0.2  # of the most negative coupling to the most positive one
_MAX_REJECTED_COUNT = 20  # beyond the number of accepted cliques, after which the couplings count as an objective
_MIN_SIZE = 3  # of at least one row; a single negative coupling can be an implication, x ≤ y


def extract_balance_rows(model: PenaltyModel, samples: Bits, should_stop: Callable[[], bool]) -> PenaltyModel:
    """Replace the cliques of large couplings that have the signs of aaᵀ by equalities aᵀx = b.

    b is the activity of `samples`, which are local minima with the best first, unless the linear costs contradict it.
    If no clique has coefficients of both signs, `model` is unchanged.
    """
    if -model.W.min() <= _MIN_NEGATIVE_RATIO * model.W.max():
        return model
    W, rows, rejected_count = model.to_sparse(), list[PenaltyRow](), 0
    for indices, coupling in find_cliques(*select_large_couplings(dataclasses.replace(model, W=abs(W))), should_stop):
        signs = np.sign(W[indices][:, indices].toarray()) + np.eye(len(indices))
        bound = find_common_activity(samples[:, indices] @ (a := signs[0]))
        if bound is not None and np.array_equal(signs, np.outer(a, a)):
            rows.append(PenaltyRow(indices, a, bound, bound, coupling / 2))
        elif (rejected_count := rejected_count + 1) > len(rows) + _MAX_REJECTED_COUNT:
            return model
    if not any(len(row.a) >= _MIN_SIZE and row.a.min() < 0 for row in rows):
        return model
    rows = list(_correct_bounds(rows, model.subtract_penalties(rows).c))
    return model.subtract_penalties(rows).add_constraints(rows)


def _correct_bounds(rows: list[PenaltyRow], costs: Float[np.ndarray, " n"]) -> Iterator[PenaltyRow]:
    """Yield `rows` with the bounds that remove the large `costs` that remain if every sample violates a row."""
    for row in sorted(rows, key=lambda row: -len(row.a)):
        slopes = 2 * row.weight * row.a
        error = round(np.median(costs[row.indices] / slopes))
        costs[row.indices] -= error * slopes
        yield row._replace(lower=row.lower - error, upper=row.upper - error)

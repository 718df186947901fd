"""The recovery of equalities with integer coefficients, whose penalties are blocks of nearly rank one."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float, Int

from jaxnet.problems.matrices import DenseOrSparse, sum_row_squares
from jaxnet.solving.penalties.model import Bits, PenaltyModel, PenaltyRow, find_common_activity

_MAX_RESIDUAL = 0.05  # the norm of a block's deviation from rank one, relative to its own
_MAX_ROW_RESIDUAL = 0.2  # the same for each row
_MIN_SIZE = 5
_MAX_FAILURE_COUNT = 3
_ITERATION_COUNT = 20
_MAX_SMALLEST_COEFFICIENT = 10_000
_MAX_ROUNDING = 0.1  # of a coefficient to an integer
_TESTED_COUNT = 32


def extract_equality_rows(model: PenaltyModel, samples: Bits, should_stop: Callable[[], bool]) -> PenaltyModel:
    """Replace penalties P·(aᵀx − b)² on disjoint sets of bits by equalities.

    Any error in P remains in the objective, which is thus exact at the feasible points. b is estimated from the linear
    costs. If the estimates vary, it is the activity of `samples`, which are local minima with the best first.
    """
    equalities, failure_count, norms = list[PenaltyRow](), 0, sum_row_squares(model.W)
    while failure_count < _MAX_FAILURE_COUNT and norms.any() and not should_stop():
        seed = norms.argmax()
        indices = np.sort(np.append(model.get_neighbors(int(seed))[0], seed))
        equality = _match_equality(model, indices, samples) if len(indices) >= _MIN_SIZE else None
        if equality and norms[equality.indices].all():
            equalities.append(equality)
            norms[equality.indices] = 0
        else:
            norms[indices] = 0
            failure_count += 1
    return model.subtract_penalties(equalities).add_constraints(equalities)


def _match_equality(model: PenaltyModel, indices: Int[np.ndarray, " k"], samples: Bits) -> PenaltyRow | None:
    block = model.get_block(indices)
    norms = sum_row_squares(block)
    v = _fit_rank_one(block, int(norms.argmax()))
    residuals = norms - 2 * v * (block @ v) + v**2 * (v @ v - v**2)
    # A bit that is coupled by other terms alone, such as the 0 of a one-hot integer, is not part of the equality.
    kept = np.flatnonzero(residuals < _MAX_ROW_RESIDUAL**2 * norms)
    if residuals.sum() > _MAX_RESIDUAL**2 * norms.sum() or len(kept) < _MIN_SIZE:
        return None
    if (a := _find_integer_multiple(v[kept])) is None:
        return None
    indices, index = indices[kept], abs(a).argmax()
    bound = find_common_activity(samples[:, indices] @ a)
    # The search for cliques is slower, but classifies a count that may be at most 1 or that other penalties distort.
    if (is_count := np.ptp(a) == 0) and (model.constraints or bound is None or bound < 2):
        return None
    couplings = np.delete(_get_row(block, int(kept[index]))[kept], index)
    if len(slopes := _get_slopes(np.delete(a, index), couplings)) < 2:
        slopes = np.sort(couplings / np.delete(a, index))
    # The couplings without an objective term agree exactly, so this is their slope if they are a quarter of all.
    width = max(len(slopes) // 4, 1)
    spreads = slopes[width:] - slopes[:-width]
    weight = slopes[int(spreads.argmin()) + width // 2] / (2 * a[index])
    if bound is None or not is_count:
        estimates = _get_slopes(a, weight * a**2 - model.c[indices]) / (2 * weight)
        low, median, high = np.quantile(estimates, [0.25, 0.5, 0.75])
        bound = round(median) if bound is None or high - low <= 1 else bound
    return PenaltyRow(indices, a, bound, bound, weight)


def _get_row(block: DenseOrSparse, index: int) -> Float[np.ndarray, " k"]:
    return block[index].copy() if isinstance(block, np.ndarray) else block[[index]].toarray()[0]


def _get_slopes(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the sorted slopes of `y` between distant values of `x`. A penalty on Σx shifts y, and so changes none."""
    order = np.argsort(x)
    runs, rises = (values[order[len(x) // 2 :]] - values[order[: -(len(x) // 2)]] for values in (x, y))
    return np.sort(rises[runs != 0] / runs[runs != 0])


def _fit_rank_one(block: DenseOrSparse, seed: int) -> Float[np.ndarray, " k"]:
    """Return the v for which vvᵀ is closest to `block` off the diagonal. The iteration starts at the row `seed`."""
    v = _get_row(block, seed)
    v[seed] = abs(v).max()
    v /= np.sqrt(v[seed])
    for _ in range(_ITERATION_COUNT):
        v = (v + block @ v / (v @ v - v**2)) / 2
    return v


def _find_integer_multiple(v: Float[np.ndarray, " k"]) -> Float[np.ndarray, " k"] | None:
    """Return the smallest multiple of `v` that is close to integers, after rounding, or None."""
    magnitudes = np.sort(abs(v))
    units = magnitudes[0] / np.arange(1, _MAX_SMALLEST_COEFFICIENT + 1)
    tested = magnitudes[np.unique(np.geomspace(1, len(magnitudes), _TESTED_COUNT).astype(int)) - 1]
    for index in range(1, len(tested)):  # each larger coefficient refines the unit for the next
        integers = np.round(tested[: index + 1] / units[:, None])
        units = integers @ tested[: index + 1] / (integers**2).sum(1)
        deviations = abs(tested[: index + 1] / units[:, None] - integers).max(1)
        units = units[deviations < _MAX_ROUNDING]
    for unit in units[:8]:
        a = np.round(v / unit)
        if abs(v * (a @ a) / (a @ v) - a).max() < _MAX_ROUNDING:
            return a
    return None

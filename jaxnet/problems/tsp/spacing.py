"""The local distance between cities, which networks use as a unit of length."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float, ScalarLike

from jaxnet.backend.host_threads import map_row_blocks
from jaxnet.core.arrays import AnyArray, get_namespace, is_traced
from jaxnet.problems.matrices import SquareMatrix, clear_diagonal


def compute_spacings(distances: AnyArray, max_distance: ScalarLike, neighbor_count: int = 3) -> Float[AnyArray, " n"]:
    """Return the mean of the `neighbor_count` smallest entries in (0, `max_distance`) of each row of `distances`.

    That excludes duplicate cities and missing edges. A city without neighbors gets the largest spacing, or else 1.
    """
    xp = get_namespace(distances)
    nearest = _find_smallest_entries(distances, neighbor_count, lambda rows: distances[rows] > 0)
    nearest = xp.where(nearest < max_distance, nearest, np.inf)
    counts = xp.isfinite(nearest).sum(1)
    spacings = xp.where(xp.isfinite(nearest), nearest, 0).sum(1) / xp.maximum(counts, 1)
    return xp.where(counts > 0, spacings, xp.where(counts.any(), spacings.max(), 1))


def compute_city_spacings(distances: SquareMatrix, max_distance: ScalarLike = np.inf) -> Float[AnyArray, " n"]:
    """Return each city's spacing, over its outgoing and incoming edges, after `clip_spacings`."""
    return clip_spacings((compute_spacings(distances, max_distance) + compute_spacings(distances.T, max_distance)) / 2)


def clip_spacings(spacings: Float[AnyArray, " n"]) -> Float[AnyArray, " n"]:
    """Clip `spacings` to [median/4, 8·median], so that outliers and near-duplicates do not dominate their mean."""
    xp = get_namespace(spacings)
    return xp.clip(spacings, xp.median(spacings) / 4, xp.median(spacings) * 8)


def remove_common_offset(costs: SquareMatrix) -> SquareMatrix:
    """Shift all off-diagonal `costs` by one constant, which preserves the ranking of tours and exposes differences.

    The smallest cost is moved into [0, 2r], where r is the median range of a city's 8 smallest costs.
    """
    xp, cities = get_namespace(costs), np.arange(len(costs), dtype=np.int32)
    nearest = _find_smallest_entries(costs, 8, lambda rows: cities[rows, None] != cities)
    has_edge = xp.isfinite(nearest)
    nearest = xp.where(has_edge, nearest, xp.where(has_edge[:, :1], nearest[:, :1], 0))
    min_cost, max_offset = nearest.min(), 2 * xp.median(nearest.max(1) - nearest[:, 0])
    shifted = costs - min_cost
    shifted += xp.clip(min_cost, 0, max_offset)
    return clear_diagonal(shifted)


def _find_smallest_entries(matrix: AnyArray, count: int, get_mask: Callable[[slice], AnyArray]) -> AnyArray:
    """Return each row's `count` smallest entries among those that `get_mask(rows)` selects, padded with infinity."""
    xp = get_namespace(matrix)
    if is_traced(matrix):
        return xp.sort(xp.where(get_mask(slice(None)), matrix, np.inf), 1)[:, :count]

    def find_in_block(rows: slice) -> np.ndarray:
        block = np.where(get_mask(rows), matrix[rows], np.inf)
        block.partition(min(count, block.shape[1]) - 1, 1)
        return np.sort(block[:, :count], 1)

    return np.concatenate(map_row_blocks(find_in_block, *matrix.shape))

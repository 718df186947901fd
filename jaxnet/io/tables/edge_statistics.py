"""Distinguish the integer pairs of an edge list from integer coordinates by their statistics."""

import numpy as np
import scipy  # it imports its subpackages on first use
from jaxtyping import Float, Int

from jaxnet.problems.graphs import is_nonnegative_integer


def has_edge_structure(pairs: Float[np.ndarray, "rows 2"]) -> bool:
    """Return whether `pairs` has statistics that are typical of an edge list and rare for integer coordinates."""
    if len(pairs) < 3 or not is_nonnegative_integer(pairs):
        return False
    vertices, inverse, degrees = np.unique(pairs, return_inverse=True, return_counts=True)
    row_count, vertex_count = len(pairs), len(vertices)
    sources, targets = inverse.reshape(-1, 2).T
    # Vertex numbers recur. Coordinates may too, but on a grid with a spacing above 1, or within one column.
    if row_count < min(vertex_count - 1, 0.6 * vertex_count + 4) or np.gcd.reduce(vertices.astype(np.int64)) > 1:
        return False
    is_self_loop = sources == targets
    if 4 * is_self_loop.sum() < row_count and _is_oriented(pairs[~is_self_loop], min_count=8):
        return True
    range_size = vertices[-1] + (vertices[0] == 0)
    is_contiguous = vertex_count >= 0.95 * range_size
    adjacency = scipy.sparse.csr_array((~is_self_loop, (sources, targets)), (vertex_count, vertex_count))
    arc_count, reversed_count = adjacency.count_nonzero(), adjacency.multiply(adjacency.T).count_nonzero()
    # The number of random points with x = y is Poisson. Among many, several would occur as both (x, y) and (y, x).
    loop_count, density = is_self_loop.sum(), row_count / vertex_count
    has_duplicates = arc_count + loop_count < row_count
    lacks_self_loops = (
        density >= 5 and not loop_count if has_duplicates else scipy.special.pdtr(loop_count, density) < 0.02
    )
    if is_contiguous and (lacks_self_loops or (density >= 3 and not reversed_count)):
        return True
    if is_contiguous and 10 * loop_count <= row_count and _is_grouped_by_source(sources, targets):
        return True
    # A square grid and its outline are symmetric too, but they pair one value with all others.
    is_mirrored = reversed_count == arc_count >= max(8, 0.8 * row_count) and degrees.max() < 2 * vertex_count - 2
    if (is_mirrored and is_contiguous) or _has_graph_degrees(sources, targets, degrees, range_size):
        return True
    if is_self_loop.any():
        return False
    # Fewer than one in six sets of random points of this density would have neither x = y nor a repeated pair.
    min_density = 2 if reversed_count else 1.2
    if arc_count == row_count >= max(min_density * range_size, 10) and vertex_count >= 0.85 * range_size:
        return True
    expected_count = -range_size * np.expm1(-2 * row_count / range_size)  # of distinct values in random coordinates
    shared_count = np.count_nonzero(adjacency.sum(0) * adjacency.sum(1))  # the values that occur in both columns
    is_rounded = (pairs % 5 == 0).mean() > 0.5  # typical of coordinates on a circuit board or a map
    if row_count >= 8 and vertex_count < 0.7 * expected_count and 4 * shared_count >= vertex_count and not is_rounded:
        return True
    is_sorted = (np.diff(sources * vertex_count + targets) > 0).all()
    if is_sorted and row_count >= max(vertex_count, 8) and 2 * shared_count >= vertex_count and not is_rounded:
        return True
    is_simple = arc_count == row_count and not reversed_count
    has_no_leaf = row_count >= 5 and degrees.min() > 1 and not is_rounded
    return bool((is_simple and (is_contiguous or has_no_leaf)) or (row_count >= 6 and reversed_count == arc_count))


def is_successor_list(pairs: Float[np.ndarray, "rows 2"]) -> bool:
    """Return whether the edges in `pairs` form cycles, a path or a tree, whose first column resembles a row index."""
    sources, targets = pairs.T
    if len(pairs) < 3 or not is_nonnegative_integer(pairs) or (sources == targets).any():
        return False
    is_permutation = np.array_equal(np.sort(targets), np.sort(sources))
    is_tree = _is_oriented(pairs, min_count=3) and len(np.unique(pairs)) == len(pairs) + 1
    return is_permutation or is_tree


def _has_graph_degrees(
    sources: Int[np.ndarray, " rows"], targets: Int[np.ndarray, " rows"], degrees: np.ndarray, range_size: float
) -> bool:
    """Return whether the values cover their range far more evenly than random coordinates, whose counts are Poisson.

    This also detects a graph with some self-loops and reversed edges. A column of distinct values covers any range.
    """
    row_count, mean_degree = len(sources), 2 * len(sources) / range_size
    has_distinct_column = row_count in (len(np.unique(sources)), len(np.unique(targets)))
    if (
        has_distinct_column
        or 10 * (sources == targets).sum() > row_count
        or 4 * np.isin(sources, targets).sum() < row_count
    ):
        return False
    unused_count, expected_unused = range_size - len(degrees), range_size * np.exp(-mean_degree)
    rare_count, expected_rare = unused_count + (degrees == 1).sum(), expected_unused * (1 + mean_degree)
    return bool(20 * unused_count + 4 < expected_unused or 20 * rare_count + 4 < expected_rare)


def _is_grouped_by_source(sources: Int[np.ndarray, " rows"], targets: Int[np.ndarray, " rows"]) -> bool:
    """Return whether the `sources` ascend, and each has unordered `targets` among them, as in adjacency lists.

    The points of a grid are also grouped by one coordinate, but the other is monotonic within each group.
    """
    source_steps = np.diff(sources)
    if (source_steps < 0).any() or np.isin(targets, sources).mean() < 0.5:
        return False
    directions = np.sign(np.diff(targets)) * (source_steps == 0)
    return bool((directions[1:] * directions[:-1] < 0).sum() >= max(2, len(sources) / 20))


def _is_oriented(pairs: Float[np.ndarray, "rows 2"], min_count: int) -> bool:
    """Return whether `pairs` has `min_count` or more rows, all ascending or all descending, and its columns overlap."""
    sources, targets = pairs.T
    is_ordered = (sources < targets).all() or (sources > targets).all()
    return bool(len(pairs) >= min_count and is_ordered and np.isin(sources, targets).any())

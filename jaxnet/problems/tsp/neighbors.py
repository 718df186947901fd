"""Nearest-neighbor search among points, and in the rows of a distance table."""

import numpy as np
from jaxtyping import Float, Int
from scipy import spatial

from jaxnet.backend.host_threads import map_array_blocks, map_row_blocks
from jaxnet.problems.tsp.metrics import EXACT_METRICS

type Points = Float[np.ndarray, "n axes"]
type Neighbors = Int[np.ndarray, "n count"]

_MINKOWSKI_ORDERS = {"euclidean": 2, "manhattan": 1, "maximum": np.inf}
_MAX_TREE_DIMENSIONS = 4  # in more dimensions, a k-d tree is slower than matrix products
_CELL_SIZE = 512  # the maximum number of points
_MIN_SEARCHED_CELLS = 4
_GROUP_SIZE = 8  # columns whose minimum is taken before the selection
_TILE_SIZE = 48
_MAX_SERIAL_PRODUCT = 2**18  # multiplications, up to which OpenBLAS uses only the calling thread


def find_nearest_points(points: Points, count: int, metric: str, max_pair_count: float = 1e8) -> Neighbors:
    """Return the `count` nearest points to each point, nearest first. They usually include the point itself.

    In more than four dimensions, the result is approximate if n² exceeds `max_pair_count` or `metric` is not Euclidean.
    """
    n, dimension_count = points.shape
    if count == n:  # every point is a neighbor, so no search is needed
        return compute_neighbor_distances(points, np.tile(np.arange(n), (n, 1)), metric).argsort(1, kind="stable")
    if dimension_count > _MAX_TREE_DIMENSIONS and n > _CELL_SIZE:
        if metric == "euclidean":
            return _search_cells(points, count, max_pair_count)
        shortlist = _search_cells(points, 2 * count, max_pair_count)
        order = compute_neighbor_distances(points, shortlist, metric).argsort(1)
        return np.take_along_axis(shortlist, order[:, :count], 1)
    tree, nearest = spatial.KDTree(points, balanced_tree=False), np.empty((n, count), np.int32)

    def query_block(rows: slice) -> None:
        indices = tree.indices[rows]  # consecutive queries visit the same leaves
        nearest[indices] = tree.query(points[indices], np.arange(1, count + 1), p=_MINKOWSKI_ORDERS[metric])[1]

    map_row_blocks(query_block, n, 4 * count)
    return nearest


def compute_neighbor_distances(points: Points, neighbors: Neighbors, metric: str) -> Float[np.ndarray, "n count"]:
    """Return the distance from each point to each of its `neighbors`."""

    def compute_block(rows: slice) -> np.ndarray:
        differences = points.take(neighbors[rows], 0) - points[rows, None]
        if metric == "euclidean":
            return np.sqrt(np.einsum("ijk,ijk->ij", differences, differences))
        return np.asarray(EXACT_METRICS[metric](np, differences, np.zeros(())))

    return np.concatenate(map_row_blocks(compute_block, len(points), neighbors.shape[1] * points.shape[1]))


def find_nearest_columns(table: Float[np.ndarray, "n m"], count: int) -> Neighbors:
    """Return the columns of the `count` smallest entries in each row of `table`, smallest first."""
    return np.concatenate(map_array_blocks(lambda block: _select_smallest(block, count), table))


def _select_smallest(block: Float[np.ndarray, "rows m"], count: int) -> Int[np.ndarray, "rows count"]:
    """Implement `find_nearest_columns` for one block of rows.

    The `count` smallest entries lie in the `count` groups with the smallest minima, so only those are sorted.
    """
    row_count, column_count = block.shape
    group_count = column_count // _GROUP_SIZE
    if group_count < 4 * count:
        return block.argsort(1, kind="stable")[:, :count]
    grouped_count = _GROUP_SIZE * group_count
    minima = block[:, :grouped_count].reshape(row_count, _GROUP_SIZE, group_count).min(1)
    groups = minima.argpartition(count - 1, 1)[:, :count]
    ungrouped = np.tile(np.arange(grouped_count, column_count), (row_count, 1))
    columns = np.hstack([*(groups + offset for offset in range(0, grouped_count, group_count)), ungrouped])
    values = block.take(columns + column_count * np.arange(row_count)[:, None])
    return np.take_along_axis(columns, values.argsort(1)[:, :count], 1)


def _search_cells(points: Points, count: int, max_pair_count: float) -> Neighbors:
    """Return each point's `count` nearest points, by Euclidean distance, within the cells nearest to its own cell."""
    points = points - points.mean(0)
    points = (points / (abs(points).max() or 1)).astype(np.float32)
    cells, nearest = _split_into_cells(points), np.empty((len(points), count), np.int32)
    centers = np.array([points[cell].mean(0) for cell in cells])
    searched_count = max(int(max_pair_count / len(points) / len(cells[0])) + 1, _MIN_SEARCHED_CELLS)

    def search_cells(indices: slice) -> None:
        for index in range(indices.start, indices.stop):
            cell, center = cells[index], centers[index]
            center_distances = ((centers - center) ** 2).sum(1)
            center_distances[index] = -1
            targets = np.concatenate([cells[other] for other in center_distances.argsort()[:searched_count]])
            # |a − b|² − |a|² = (−2a, 1)·(b, |b|²). Centering on the cell limits the cancellation.
            offsets = points.take(targets, 0) - center
            left = np.column_stack([-2 * offsets[: len(cell)], np.ones(len(cell), np.float32)])
            right = np.column_stack([offsets, np.einsum("ij,ij->i", offsets, offsets)])
            nearest[cell] = targets[_select_smallest(_multiply_rows(left, right), count)]

    map_row_blocks(search_cells, len(cells), min(searched_count, len(cells)) * len(cells[0]) ** 2)
    return nearest


def _multiply_rows(left: Points, right: Points) -> Float[np.ndarray, "n columns"]:
    """Return `left @ right.T`, followed by up to `_TILE_SIZE` − 1 columns of infinity.

    Short rows are multiplied in tiles, so that BLAS starts no threads. On a busy machine, waiting for them takes
    several times as long as the product.
    """
    dimension_count = left.shape[1]
    if _TILE_SIZE**2 * dimension_count > _MAX_SERIAL_PRODUCT:
        return left @ right.T
    left_tiles, right_tiles = (
        np.pad(rows, ((0, -len(rows) % _TILE_SIZE), (0, 0))).reshape(-1, _TILE_SIZE, dimension_count)
        for rows in (left, right)
    )
    tiles = np.empty((len(left_tiles), _TILE_SIZE, len(right_tiles), _TILE_SIZE), left.dtype)
    np.matmul(left_tiles[:, None], right_tiles.mT, out=tiles.swapaxes(1, 2))
    products = tiles.reshape(len(left_tiles) * _TILE_SIZE, -1)[: len(left)]
    products[:, len(right) :] = np.inf
    return products


def _split_into_cells(points: Points) -> list[Int[np.ndarray, " size"]]:
    """Bisect the points along their principal axis until no cell has more than `_CELL_SIZE`."""
    cells = [np.arange(len(points))]

    def bisect_cell(cell: np.ndarray) -> list[np.ndarray]:
        members = points.take(cell, 0)
        sample = members[:: len(cell) // _CELL_SIZE + 1]
        sample = sample - sample.mean(0)
        axis = sample[np.einsum("ij,ij->i", sample, sample).argmax()]
        for _ in range(3):  # power iteration
            axis = (sample @ (axis / (abs(axis).max() or 1))) @ sample
        return np.array_split(cell[(members @ (axis / (abs(axis).max() or 1))).argsort()], 2)

    while len(cells[0]) > _CELL_SIZE:
        cells = [half for cell in cells for half in bisect_cell(cell)]
    return cells

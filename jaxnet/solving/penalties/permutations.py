"""The recognition of assignments, tours and quadratic assignments among recovered constraints."""

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse
from scipy.sparse.csgraph import depth_first_order

from jaxnet.problems.qap import QAP
from jaxnet.problems.tsp.problem import TSP
from jaxnet.solving.penalties.model import PenaltyModel, stack_constraints

type Grid = Int[np.ndarray, "m m"]  # the index of the bit in each row and column of a permutation matrix

_TOLERANCE = 1e-7  # relative to the largest cost
_MIN_SIZE = 4


def find_grid(model: PenaltyModel) -> Grid | None:
    """Return the layout of the bits if the constraints make them a permutation matrix, and otherwise None."""
    rows, n, size = model.constraints, len(model.c), len(model.constraints) // 2
    is_one_hot = all(row.lower == row.upper == 1 and len(row.a) == size and (row.a == 1).all() for row in rows)
    if not (is_one_hot and len(rows) == 2 * size and n == size**2 and size >= _MIN_SIZE):
        return None
    A = stack_constraints(rows, n)
    is_column = (A @ A[[0]].toarray()[0]) == 1
    if is_column.sum() != size:
        return None
    grid = (A[~is_column] * np.arange(1, n + 1) @ A[is_column].T).toarray().astype(int) - 1
    return grid if np.array_equal(np.sort(grid, axis=None), np.arange(n)) else None


def build_tsp(model: PenaltyModel, grid: Grid) -> tuple[TSP, Grid] | None:
    """Return the TSP whose positions are the rows of `grid`, and `grid` with its rows in the order of the tour.

    If the positions form a path, as they do when the first city is fixed, the TSP has one more city, which is its last.
    """
    size, blocks = len(grid), _unfold_couplings(model, grid)
    links = sparse.csr_array((np.diff(blocks.indptr) > 0).reshape(size, size))
    degrees = np.diff(links.indptr)
    if degrees.max() > 2 or len(order := depth_first_order(links, degrees.argmin())[0]) < size:
        return None
    is_path = degrees.min() == 1
    steps = blocks[(order * size + np.roll(order, -1))[: size - is_path]].toarray()
    distances, costs = steps[0].reshape(size, size), model.c[grid[order]]
    costs = costs - costs[1]
    costs -= costs.mean(1, keepdims=True)
    if max(np.ptp(steps, axis=0).max(), abs(costs[1:-1] if is_path else costs).max()) > _TOLERANCE * abs(steps).max():
        return None
    if is_path:
        distances = np.pad(distances, (0, 1))
        distances[size, :size], distances[:size, size] = costs[0], costs[-1]
        # A constant on the edges of the extra city does not change the best tour. With it, symmetry is restored.
        if np.allclose(costs[0], costs[-1], 0, _TOLERANCE * abs(steps).max()):
            distances[:size, size] = costs[0]
        distances[size] += steps.max()
        distances[:, size] += steps.max()
    return TSP(distances - min(distances.min(), 0)), grid[order]


def build_qap(model: PenaltyModel, grid: Grid) -> QAP | None:
    """Return the QAP whose facilities are the rows of `grid`, or None if the costs are not such a product."""
    size, blocks, costs = len(grid), _unfold_couplings(model, grid), model.c[grid]
    transposed = blocks[np.arange(size**2).reshape(size, size).T.ravel()]
    costs = costs - costs.mean(0) - costs.mean(1, keepdims=True) + costs.mean()
    tolerance = _TOLERANCE * abs(blocks.data).max()
    # The symmetric parts of the flows and the distances multiply only each other, and so do the antisymmetric parts.
    parts = (blocks + transposed) / 4, (blocks - transposed) / 4, sparse.csr_array(costs)
    symmetric, antisymmetric, diagonal = (_factor_rank_one(part, tolerance) for part in parts)
    if not (symmetric and antisymmetric and diagonal):
        return None
    flow, distance = ((symmetric[k] + antisymmetric[k]).reshape(size, size) + np.diag(diagonal[k]) for k in (0, 1))
    return QAP(flow, distance)


def _unfold_couplings(model: PenaltyModel, grid: Grid) -> sparse.csr_array:
    """Return the matrix that has the coupling of the bits grid[i, j] and grid[k, l] at [i·m + k, j·m + l]."""
    size, entries = len(grid), model.to_sparse().tocoo()
    rows, columns = np.divmod(np.argsort(grid, axis=None), size)
    coordinates = rows[entries.row] * size + rows[entries.col], columns[entries.row] * size + columns[entries.col]
    return sparse.csr_array((entries.data, coordinates), model.W.shape)


def _factor_rank_one(
    matrix: sparse.csr_array, tolerance: float
) -> tuple[Float[np.ndarray, " k"], Float[np.ndarray, " k"]] | None:
    """Return u and v with `matrix` = uvᵀ within `tolerance`, or None. Their largest magnitudes are equal."""
    entries, size = matrix.tocoo(), matrix.shape[0]
    if abs(entries.data).max(initial=0) <= tolerance:
        return np.zeros(size), np.zeros(size)
    pivot = abs(entries.data).argmax()
    scale = np.sqrt(abs(entries.data[pivot]))
    u = matrix[:, [entries.col[pivot]]].toarray().ravel() / scale
    v = matrix[[entries.row[pivot]]].toarray().ravel() * scale / entries.data[pivot]
    vector = np.random.default_rng(0).normal(size=size)
    return (u, v) if abs(matrix @ vector - u * (v @ vector)).max() <= tolerance else None

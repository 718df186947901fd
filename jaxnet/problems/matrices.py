"""Validation and manipulation of square matrices, dense or sparse."""

import itertools
import math
from collections.abc import Iterator
from typing import cast

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float
from scipy import sparse

from jaxnet.backend.host_threads import allocate_aligned, map_array_blocks, map_row_blocks, split_rows
from jaxnet.core.arrays import AnyArray, as_real_array, get_namespace, is_traced
from jaxnet.core.labels import fill_masked, split_square_frame
from jaxnet.validation import InputError

SquareMatrix = Float[AnyArray, "n n"]
type DenseOrSparse = np.ndarray | sparse.csr_array  # as in `as_real_array`, a dense matrix may also be traced

_TILE_SIZE = 200


def as_square_matrix(
    name: str, value: object, shape_hint: str, nan_hint: str = "Use 0 for no coupling."
) -> DenseOrSparse:
    """Return argument `name` as a finite, square float64 copy, in CSR format if `value` is sparse.

    Masked entries become 0, and a data frame's columns are aligned with its rows. `shape_hint` ends the error message
    for a wrong shape, and `nan_hint` the one for a non-finite entry.
    """
    if sparse.issparse(value):
        matrix = sparse.csr_array(value, copy=True)
        matrix.data = as_real_array(name, matrix.data)
        matrix.sum_duplicates()
    else:
        matrix = as_real_array(name, fill_masked(split_square_frame(name, value).values, 0))
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or not matrix.shape[0]:
        raise InputError(f"`{name}` must be a square matrix, but has shape {matrix.shape}. {shape_hint}")
    if not is_traced(matrix) and not np.isfinite(get_stored_entries(matrix)).all():
        coo = sparse.coo_array(matrix)
        k = np.argmin(np.isfinite(coo.data))
        raise InputError(f"`{name}` must be finite, but has {coo.data[k]} at [{coo.row[k]}, {coo.col[k]}]. {nan_hint}")
    return matrix


def get_stored_entries(matrix: DenseOrSparse) -> np.ndarray:
    """Return the data array of a sparse `matrix`, or a dense `matrix` itself, without copying."""
    return matrix.data if isinstance(matrix, sparse.sparray) else matrix


def build_diagonal_matrix(diagonal: Float[AnyArray, " n"], like: DenseOrSparse) -> DenseOrSparse:
    """Return the matrix with this `diagonal`, which is sparse if `like` is."""
    xp = get_namespace(diagonal)
    return sparse.diags_array(diagonal, format="csr") if sparse.issparse(like) else xp.diag(diagonal)


def remove_diagonal(matrix: DenseOrSparse) -> DenseOrSparse:
    """Return a copy of a finite `matrix` with zeros on its diagonal."""
    if sparse.issparse(matrix):
        return matrix - build_diagonal_matrix(matrix.diagonal(), matrix)
    return clear_diagonal(matrix.copy())


def clear_diagonal[Matrix: AnyArray](matrix: Matrix) -> Matrix:
    """Return a dense `matrix` with zeros on its diagonal. A NumPy array is modified in place."""
    if not isinstance(matrix, np.ndarray):
        return cast(Matrix, jnp.where(np.eye(len(matrix), dtype=bool), 0, matrix))
    np.fill_diagonal(matrix, 0)
    return matrix


def iterate_tile_pairs(n: int) -> Iterator[tuple[slice, slice]]:
    """Yield the rows and columns of the tiles on and above the diagonal. Transposing a tile stays in the cache."""
    tiles = [slice(start, start + _TILE_SIZE) for start in range(0, n, _TILE_SIZE)]
    return itertools.combinations_with_replacement(tiles, 2)


def add_transpose(matrix: DenseOrSparse, factor: float) -> DenseOrSparse:
    """Return `factor`·(`matrix` + `matrix`ᵀ) with zeros on its diagonal."""
    if isinstance(matrix, sparse.csr_array):
        total = matrix + matrix.T
        total.data *= factor
        return remove_diagonal(total) if matrix.diagonal().any() else total
    if not isinstance(matrix, np.ndarray):
        return factor * remove_diagonal(matrix + matrix.T)
    result, tiles = allocate_aligned(matrix.shape, np.dtype(float)), list(iterate_tile_pairs(len(matrix)))

    def add_tiles(indices: slice) -> None:
        for rows, columns in tiles[indices]:
            tile = matrix[columns, rows].T.copy()
            tile += matrix[rows, columns]
            tile *= factor
            result[rows, columns], result[columns, rows] = tile, tile.T

    map_row_blocks(add_tiles, len(tiles), _TILE_SIZE**2)
    return clear_diagonal(result)


def count_nonzeros(matrix: DenseOrSparse) -> int:
    return sum(map_array_blocks(lambda block: int(np.count_nonzero(block != 0)), get_stored_entries(matrix)))


def sum_magnitudes(matrix: DenseOrSparse | AnyArray) -> float:
    """Return the sum of the absolute values of the entries of `matrix`, which is traced if `matrix` is."""
    if not isinstance(matrix, np.ndarray):
        return cast(float, abs(matrix).sum())
    return float(sum(map_array_blocks(lambda block: abs(block).sum(), matrix)))


def sum_row_squares(matrix: DenseOrSparse) -> Float[np.ndarray, " n"]:
    return np.vecdot(matrix, matrix) if isinstance(matrix, np.ndarray) else (matrix**2).sum(1)


def to_csr(matrix: Float[np.ndarray, "n n"]) -> sparse.csr_array:
    """Return the nonzero entries of a dense `matrix`, several times faster than SciPy's conversion."""
    n = len(matrix)

    def find_nonzeros(rows: slice) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        flat_indices = np.flatnonzero(matrix[rows] != 0)
        row_starts = np.arange(0, (rows.stop - rows.start + 1) * n, n)
        degrees = np.diff(flat_indices.searchsorted(row_starts))
        columns = (flat_indices - row_starts[:-1].repeat(degrees)).astype(np.int32)
        return matrix[rows].take(flat_indices), columns, degrees

    data, columns, degrees = map(np.concatenate, zip(*map_row_blocks(find_nonzeros, n, n), strict=True))
    offsets = np.append(0, degrees.cumsum()).astype(np.int32 if len(data) < 2**31 else np.int64)
    return sparse.csr_array((data, columns, offsets), (n, n))


def is_symmetric(matrix: Float[np.ndarray, "n n"]) -> bool:
    return all(np.array_equal(matrix[i, j], matrix[j, i].T) for i, j in iterate_tile_pairs(len(matrix)))


def has_integer_entries(array: np.ndarray) -> bool:
    """Return whether every entry of the vector or matrix `array` is an integer or infinite."""
    blocks = (array[rows] for rows in split_rows(len(array), math.prod(array.shape[1:])))
    return all(np.array_equal(block, np.floor(block)) for block in blocks)

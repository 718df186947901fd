"""Linear algebra on the host: equilibration, rank-revealing factorizations, and batches of complex matrices."""

import functools
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Inexact, Int

from jaxnet.problems.convex.embedding import VariableSpace, embed_matrix

type Matrix = Float[np.ndarray, "rows columns"]
type Vector = Float[np.ndarray, " length"]
type Indices = Int[np.ndarray, " count"] | list[int]
type Columns = Float[np.ndarray, "batch size"]  # one value for each real variable
type Rows = Float[np.ndarray, "batch rows"]  # one value for each real row of K

EPSILON = float(np.finfo(np.float64).eps)
_REWEIGHTING_ROUNDS = 4


class Decomposition(NamedTuple):
    """The truncated SVD matrix = range·diag(singular_values)·row_space. Its solves apply the pseudoinverse."""

    range: Matrix
    singular_values: Vector
    row_space: Matrix
    null_space: Matrix  # orthonormal columns

    @property
    def whitener(self) -> Matrix:
        """The matrix T for which matrix·T = range, which has orthonormal columns."""
        return self.row_space.T / self.singular_values

    def solve(self, right_side: Vector) -> Vector:
        return self.whitener @ (right_side @ self.range)

    def solve_transposed(self, right_side: Vector) -> Vector:
        return self.range @ (right_side @ self.whitener)


def decompose_matrix(matrix: Matrix, rounding: float = EPSILON, min_scale: float = 0.0) -> Decomposition:
    """Return the SVD without singular values up to 8·`rounding` times the largest one or `min_scale`."""
    left, singular_values, right = np.linalg.svd(matrix, full_matrices=matrix.shape[0] < matrix.shape[1])
    rank = (singular_values > 8 * rounding * singular_values.max(initial=min_scale)).sum()
    return Decomposition(left[:, :rank], singular_values[:rank], right[:rank], right[rank:].T)


def decompose_scaled(matrix: Matrix, column_scales: Vector, rounding: float = EPSILON) -> tuple[Decomposition, Vector]:
    """Decompose `matrix` after scaling its columns and normalizing its rows. Also return the row scales."""
    row_scales = get_inverse_norms(matrix * column_scales)
    return decompose_matrix(matrix * np.outer(row_scales, column_scales), rounding), row_scales


def get_inverse_norms(matrix: Matrix) -> Vector:
    """Return 1/‖row‖ for each row, or 1 for a row of zeros."""
    norms = np.linalg.norm(matrix, axis=1)
    return 1 / np.where(norms > 0, norms, 1)


def equilibrate_columns(matrix: Matrix) -> Vector:
    """Return column scales that, with suitable row scales, bring the nonzero entries closest to 1 in magnitude.

    This is the least-squares fit of the logarithms by Curtis and Reid, so the scaled matrix does not depend on the
    scaling of the input. Reweighting limits the influence of outliers, such as a bound of 1e30.
    """
    is_nonzero = matrix != 0
    logarithms = np.log2(abs(np.where(is_nonzero, matrix, 1)))
    weights: Matrix = is_nonzero * 1.0
    for _ in range(_REWEIGHTING_ROUNDS):
        row_sums = weights.sum(1, keepdims=True).clip(min=EPSILON)
        row_weights = weights / row_sums
        centered = logarithms - (row_weights * logarithms).sum(1, keepdims=True)
        laplacian = np.diag(weights.sum(0) + 1e-9) - weights.T @ row_weights
        exponents = np.linalg.solve(laplacian, -(weights * centered).sum(0))
        residuals = centered + exponents - (row_weights @ exponents)[:, None]
        weights = is_nonzero / (1 + (residuals / 4) ** 2)
    return np.exp2(np.round(exponents))


class RowMap:
    """The linear map x ↦ φ(Kz)[indices], for x = φ(z) and ascending `indices`. K is `matrix`, or I if that is None.

    The real embedding of K is never formed, except by `to_dense`. The `*_magnitudes` methods use |K| and do not
    distinguish real from imaginary parts. They bound rounding errors.
    """

    def __init__(
        self, space: VariableSpace, matrix: Inexact[np.ndarray, "batch m n"] | None, indices: np.ndarray
    ) -> None:
        self.space, self.matrix, self.indices = space, matrix, indices
        self._input = _PartSelector(space.embedded_indices, space.n)
        self._output = _PartSelector(indices, space.n if matrix is None else matrix.shape[1])

    def select(self, batch_indices: Indices) -> RowMap:
        return self if self.matrix is None else RowMap(self.space, self.matrix[batch_indices], self.indices)

    def apply(self, x: Columns) -> Rows:
        parts = self._input.expand(x)
        if self.matrix is None:
            return self._output.compress(parts)
        if self.matrix.dtype.kind == "c":
            # Real products on the interleaved parts are faster, and BLAS runs them on one thread up to a larger size.
            real, imaginary = parts[:, 0], parts[:, 1]
            conjugate = (real + 1j * imaginary).conj()
            parts = np.stack([conjugate, 1j * conjugate], 1).view(np.float64)
        return self._output.compress(parts @ self._real_view.mT)

    def apply_adjoint(self, rows: Rows) -> Columns:
        parts = self._output.expand(rows)
        if self.matrix is None:
            return self._input.compress(parts)
        parts = parts @ self._real_view
        if self.matrix.dtype.kind == "c":
            real, imaginary = parts[:, 0], parts[:, 1]
            parts = np.stack([real[:, ::2] + imaginary[:, 1::2], imaginary[:, ::2] - real[:, 1::2]], 1)
        return self._input.compress(parts)

    def apply_magnitudes(self, x: Columns) -> Rows:
        moduli = self._input.sum_part_magnitudes(x)
        return self._output.broadcast_to_parts(moduli if self.matrix is None else np.matvec(self._magnitudes, moduli))

    def apply_adjoint_magnitudes(self, rows: Rows) -> Columns:
        moduli = self._output.sum_part_magnitudes(rows)
        return self._input.broadcast_to_parts(moduli if self.matrix is None else np.vecmat(moduli, self._magnitudes))

    def to_dense(self, batch_size: int) -> Float[np.ndarray, "batch rows size"]:
        matrix = np.eye(self.space.n)[None] if self.matrix is None else self.matrix
        dense = self.space.select_columns(embed_matrix(matrix)[:, self.indices])
        return np.broadcast_to(dense, (batch_size, *dense.shape[1:]))

    @functools.cached_property
    def _real_view(self) -> np.ndarray:
        return np.ascontiguousarray(self.matrix).view(np.float64)

    @functools.cached_property
    def _magnitudes(self) -> np.ndarray:
        return np.abs(np.asarray(self.matrix))


class _PartSelector:
    """Selects the entries `indices` from `count` real parts followed by `count` imaginary parts."""

    def __init__(self, indices: np.ndarray, count: int) -> None:
        self._indices, self._count, self._is_complete = indices, count, len(indices) == 2 * count

    def expand(self, values: Rows) -> Float[np.ndarray, "batch 2 count"]:
        """Scatter `values` into separate real and imaginary parts, with zeros at the unselected entries."""
        if self._is_complete:
            return values.reshape(len(values), 2, self._count)
        padded = np.zeros((len(values), 2 * self._count))
        padded[:, self._indices] = values
        return padded.reshape(len(values), 2, self._count)

    def compress(self, parts: Float[np.ndarray, "batch 2 count"]) -> Rows:
        """Gather the selected entries of `parts`. This inverts `expand`."""
        values = parts.reshape(len(parts), 2 * self._count)
        return values if self._is_complete else values[:, self._indices]

    def sum_part_magnitudes(self, values: Rows) -> Float[np.ndarray, "batch count"]:
        real, imaginary = self.expand(abs(values)).swapaxes(0, 1)
        return real + imaginary

    def broadcast_to_parts(self, moduli: Float[np.ndarray, "batch count"]) -> Rows:
        return self.compress(np.concatenate([moduli, moduli], 1))

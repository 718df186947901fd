"""The exact evaluation of a quadratic objective on the host."""

import functools
import math
from collections.abc import Iterable

import numpy as np
from jaxtyping import Float, Num
from scipy import sparse

from jaxnet.backend.host_threads import map_array_blocks, split_rows
from jaxnet.problems.matrices import DenseOrSparse, get_stored_entries, has_integer_entries, sum_magnitudes

type _Part = tuple[DenseOrSparse, np.ndarray]  # rows of a matrix, and the same entries of a vector

_MAX_BATCH_ELEMENTS = 2**21  # the number of solution entries that are processed at once
_MAX_CACHED_ENTRIES = 2**22  # of a dense matrix; copying a larger one takes longer than several evaluations


class QuadraticObjective:
    """The function factor·(zᵀMz + vᵀz) + constant, for z in {−1, 0, 1}ⁿ. The magnitude of `factor` is a power of 2."""

    def __init__(self, matrix: DenseOrSparse, vector: np.ndarray, constant: float, factor: float = 1.0) -> None:
        self._matrix, self._vector, self._factor, self.constant = matrix, vector, factor, constant

    @functools.cached_property
    def has_integer_terms(self) -> bool:
        """Whether M and v have integer entries whose sums are all exact in float64."""
        arrays = get_stored_entries(self._matrix), self._vector
        return all(map(has_integer_entries, arrays)) and self.magnitude < 2**52

    @functools.cached_property
    def magnitude(self) -> float:
        """The sum of the absolute values of the entries of M and v."""
        return float(sum_magnitudes(self._matrix) + abs(self._vector).sum())

    @functools.cached_property
    def term_sums(self) -> tuple[float, float]:
        """The sums of the magnitudes of the positive and of the negative coefficients, including `factor`."""
        entries = get_stored_entries(self._matrix)

        def sum_by_sign(block: np.ndarray) -> np.ndarray:
            return np.array([np.maximum(block, 0).sum(), np.minimum(block, 0).sum()])

        sums = map_array_blocks(sum_by_sign, entries)
        totals = self._factor * sum(sums, sum_by_sign(self._vector))
        return float(totals.max()), -float(totals.min())

    def evaluate(self, solutions: Num[np.ndarray, "count n"]) -> Float[np.ndarray, " count"]:
        sums, batch_size = np.zeros((2, len(solutions))), max(_MAX_BATCH_ELEMENTS // len(self._vector), 1)
        for start in range(0, len(solutions), batch_size):
            batch = slice(start, start + batch_size)
            columns = solutions[batch].T.astype(self._dtype, order="C")
            for rows, parts in self._iterate_parts():
                for part_sums, (matrix, vector) in zip(sums, parts, strict=False):
                    local_fields = matrix @ columns + vector[:, None]
                    part_sums[batch] += np.einsum("ij,ij->j", columns[rows], local_fields, dtype=np.float64)
        return self.constant + self._factor * sums[0] + self._factor * sums[1]

    @property
    def _is_cached(self) -> bool:
        return sparse.issparse(self._matrix) or self._matrix.size <= _MAX_CACHED_ENTRIES

    @functools.cached_property
    def _dtype(self) -> type[np.floating]:
        """float32, which is faster, if it represents every partial sum of a row exactly, and otherwise float64."""
        if not (self._is_cached and self.has_integer_terms):
            return np.float64
        return np.float32 if (abs(self._matrix).sum(1) + abs(self._vector)).max() < 2**22 else np.float64

    @functools.cached_property
    def _cached_parts(self) -> list[_Part]:
        return self._split_coefficients(self._matrix, self._vector)

    def _iterate_parts(self) -> Iterable[tuple[slice, list[_Part]]]:
        """Return blocks of rows, each with the result of `_split_coefficients`."""
        if self._is_cached:
            return [(slice(None), self._cached_parts)]
        blocks = [slice(None)] if self.has_integer_terms else split_rows(*self._matrix.shape)
        return ((rows, self._split_coefficients(self._matrix[rows], self._vector[rows])) for rows in blocks)

    def _split_coefficients(self, matrix: DenseOrSparse, vector: np.ndarray) -> list[_Part]:
        """Split non-integers into multiples of one power of 2, whose sums are all exact, and small remainders.

        A plain sum of n equal coefficients, such as 0.1, would have an error that grows like n.
        """
        if self.has_integer_terms:
            return [(matrix.astype(self._dtype, copy=False), vector.astype(self._dtype))]
        _, exponent = math.frexp(self.magnitude)
        shift = math.ldexp(3.0, min(exponent, 1000))  # adding it rounds to multiples of 2^(exponent − 51)
        entries, high_vector = get_stored_entries(matrix), (vector + shift) - shift
        high_entries = entries + shift
        high_entries -= shift
        high, low = high_entries, entries - high_entries
        if isinstance(matrix, sparse.csr_array):
            high, low = (sparse.csr_array((data, matrix.indices, matrix.indptr), matrix.shape) for data in (high, low))
        return [(high, high_vector), (low, vector - high_vector)]

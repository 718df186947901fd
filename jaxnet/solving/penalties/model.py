"""A QUBO that is partly rewritten as a binary program."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import sparse

from jaxnet.backend.host_threads import map_array_blocks, map_row_blocks
from jaxnet.problems import matrices
from jaxnet.problems.matrices import DenseOrSparse
from jaxnet.problems.spin.problem import SpinProblem

type Bits = Int[np.ndarray, "count n"]

MAX_SPARSE_DENSITY = 0.2  # above it, a pass over a dense matrix is faster
MIN_TIGHT_FRACTION = 0.25  # of the local minima that must satisfy an equality
ROUNDOFF = 1e-14  # the relative error of a coefficient that is a short sum of products


class PenaltyRow(NamedTuple):
    """lower ≤ aᵀx ≤ upper over the bits `indices`. In the QUBO, a violation by v costs about weight·v²."""

    indices: Int[np.ndarray, " k"]
    a: Float[np.ndarray, " k"]
    lower: float
    upper: float
    weight: float


@dataclasses.dataclass(frozen=True)
class PenaltyModel:
    """The cost cᵀx + ½·xᵀWx under `constraints`. At their feasible points, it is the QUBO's up to an affine map.

    W is symmetric and has a zero diagonal. `errors` bounds the roundoff in `c`. `scales` are the square roots of
    the largest magnitude in each row of the original couplings, so that their products bound those couplings.
    """

    c: Float[np.ndarray, " n"]
    W: DenseOrSparse
    errors: Float[np.ndarray, " n"]
    scales: Float[np.ndarray, " n"]
    constraints: tuple[PenaltyRow, ...] = ()

    @classmethod
    def from_problem(cls, problem: SpinProblem) -> PenaltyModel:
        matrix, vector, _ = problem.to_compact_storage().get_coefficients()
        has_bits = problem.off_value == 0
        W = _choose_storage(matrices.add_transpose(matrix, problem.sign * (1 if has_bits else 4)))
        c = problem.sign * matrix.diagonal() if has_bits else 2 * problem.sign * vector - W.sum(1) / 2
        sums, maxima = measure_rows(W)
        exponent = np.clip(128 * round(np.frexp(max(maxima.max(), abs(c).max()))[1] / 128), -1000, 1000)
        if (factor := 2.0**-exponent) != 1:  # so that squares neither overflow nor underflow
            c, W, sums, maxima = factor * c, factor * W, factor * sums, factor * maxima
        return cls(c, W, ROUNDOFF * (abs(c) + sums), np.sqrt(maxima))

    @functools.cached_property
    def degrees(self) -> Int[np.ndarray, " n"]:
        """The number of couplings of each bit."""
        if isinstance(self.W, sparse.csr_array):
            return np.diff(self.W.indptr)
        return np.concatenate(map_array_blocks(lambda block: np.count_nonzero(block, axis=1), self.W))

    def get_neighbors(self, index: int) -> tuple[Int[np.ndarray, " k"], Float[np.ndarray, " k"]]:
        """Return the bits that are coupled to the bit `index`, and those couplings."""
        if isinstance(self.W, sparse.csr_array):
            entries = slice(*self.W.indptr[index : index + 2])
            return self.W.indices[entries], self.W.data[entries]
        indices = np.flatnonzero(self.W[index])
        return indices, self.W[index, indices]

    def get_block(self, indices: Int[np.ndarray, " k"]) -> DenseOrSparse:
        """Return the couplings among the ascending `indices`, without a copy if those are all bits."""
        return self.W if len(indices) == len(self.c) else self.W[indices][:, indices]

    def to_sparse(self) -> sparse.csr_array:
        """Return W in CSR format."""
        return self.W if isinstance(self.W, sparse.csr_array) else matrices.to_csr(self.W)

    def add_constraints(self, constraints: Sequence[PenaltyRow]) -> PenaltyModel:
        return dataclasses.replace(self, constraints=(*self.constraints, *constraints))

    def is_satisfied_by(self, samples: Bits) -> Bool[np.ndarray, " count"]:
        """Return whether each of `samples` satisfies all constraints."""
        lower, upper = np.array([(row.lower, row.upper) for row in self.constraints]).T
        activities = samples @ stack_constraints(self.constraints, len(self.c)).T
        return ((lower <= activities) & (activities <= upper)).all(1)

    def subtract_penalties(self, penalties: Sequence[PenaltyRow], roundoff: float = ROUNDOFF) -> PenaltyModel:
        """Subtract weight·(aᵀx − upper)² for each of `penalties`, and drop couplings that cancel up to `roundoff`."""
        if not penalties:
            return self
        A, c = stack_constraints(penalties, len(self.c)), self.c.copy()
        for row in penalties:
            c[row.indices] -= row.weight * row.a * (row.a - 2 * row.upper)
        weighted = sparse.csr_array(A.T * np.array([2 * row.weight for row in penalties]))
        errors = np.sqrt(roundoff) * self.scales
        if isinstance(self.W, np.ndarray):
            return dataclasses.replace(self, c=c, W=_choose_storage(_subtract_dense(self.W, weighted, A, errors)))
        W = sparse.csr_array(self.W - weighted @ A)
        rows = np.repeat(np.arange(len(c)), np.diff(W.indptr))
        W.data[(rows == W.indices) | (abs(W.data) <= errors[rows] * errors[W.indices])] = 0
        W.eliminate_zeros()
        return dataclasses.replace(self, c=c, W=W)


def _subtract_dense(W: np.ndarray, left: sparse.csr_array, right: sparse.csr_array, errors: np.ndarray) -> np.ndarray:
    """Return W − `left`·`right`, with zeros on the diagonal and wherever it is at most errors[i]·errors[j]."""
    result, dense_right = np.empty(W.shape), right.toarray()

    def subtract_rows(rows: slice) -> None:
        original, block = W[rows], result[rows]
        np.subtract(original, left[rows] @ dense_right, out=block)
        limits = np.outer(errors[rows], errors)
        block *= abs(block) > limits

    map_row_blocks(subtract_rows, len(W), len(W))
    return matrices.clear_diagonal(result)


def _choose_storage(W: DenseOrSparse) -> DenseOrSparse:
    """Return W as a dense matrix if its density exceeds `MAX_SPARSE_DENSITY`, and otherwise in CSR format."""
    is_dense = matrices.count_nonzeros(W) > MAX_SPARSE_DENSITY * W.shape[0] ** 2
    if isinstance(W, np.ndarray):
        return W if is_dense else matrices.to_csr(W)
    W.sum_duplicates()
    return W.toarray() if is_dense else W


def measure_rows(W: DenseOrSparse) -> tuple[Float[np.ndarray, " n"], Float[np.ndarray, " n"]]:
    """Return the sum and the maximum of the magnitudes in each row of W."""
    if isinstance(W, sparse.csr_array):
        return abs(W).sum(1), abs(W).max(1).toarray()
    sums, maxima = np.hstack(map_array_blocks(lambda block: ((rows := abs(block)).sum(1), rows.max(1)), W))
    return sums, maxima


def find_common_activity(activities: np.ndarray) -> float | None:
    """Return the first of `activities`, which is that of the best sample, if enough of the others are equal to it."""
    return float(activities[0]) if np.mean(activities == activities[0]) >= MIN_TIGHT_FRACTION else None


def stack_constraints(constraints: Sequence[PenaltyRow], n: int) -> sparse.csr_array:
    """Return the matrix with n columns whose rows are the coefficients of `constraints`."""
    offsets = np.cumsum([0, *(len(row.a) for row in constraints)])
    values = np.concatenate([np.zeros(0), *(row.a for row in constraints)])
    columns = np.concatenate([np.zeros(0, int), *(row.indices for row in constraints)])
    return sparse.csr_array((values, columns, offsets), (len(constraints), n))

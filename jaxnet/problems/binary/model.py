"""The standard form to which every binary problem reduces."""

import dataclasses
import functools

import jax
import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import sparse

from jaxnet.core.arrays import get_namespace, is_traced

FEASIBILITY_TOLERANCE = 1e-12  # for a row with non-integer coefficients, relative to the sum of its terms' magnitudes
_MAX_BOUND_ROUNDING = 1e-6  # the largest distance from an integer that counts as rounding error in a bound


@jax.tree_util.register_dataclass  # so that `Problem.memoize` detects a traced model, and does not cache it
@dataclasses.dataclass(frozen=True, eq=False)
class BinaryModel:
    """Minimize cᵀx + ½·xᵀWx over bits x, subject to Ax = b in the rows `is_equality` and Ax ≤ b in the others.

    W is symmetric and has a zero diagonal. `c` and `b` may be traced.
    """

    c: Float[np.ndarray, " n"]
    W: sparse.csr_array
    A: sparse.csr_array
    b: Float[np.ndarray, " m"]
    is_equality: Bool[np.ndarray, " m"]

    @classmethod
    def from_constraints(cls, A: sparse.csr_array, b: np.ndarray, equality_count: int = 0) -> BinaryModel:
        """Return the model without an objective whose last `equality_count` rows are equalities."""
        m, n = A.shape
        return cls(np.zeros(n), sparse.csr_array((n, n)), A, b, np.arange(m) >= m - equality_count)

    def get_activity_range(self) -> tuple[Float[np.ndarray, " m"], Float[np.ndarray, " m"]]:
        """Return the minimum and the maximum of each entry of Ax over all x."""
        return self.A.minimum(0).sum(1), self.A.maximum(0).sum(1)

    @functools.cached_property
    def is_integer_row(self) -> Bool[np.ndarray, " m"]:
        """Whether each row of A has integer entries whose sums are exact in float64."""
        fractions = self.A.copy()
        fractions.data %= 1
        return (fractions.sum(1) == 0) & (abs(self.A).sum(1) < 2**53)

    def find_violations(self, bits: Int[np.ndarray, "count n"]) -> Bool[np.ndarray, "count m"]:
        """Return which constraints each row of `bits` violates. Integer rows are compared exactly."""
        columns = bits.T.astype(np.float64)
        residuals = (self.A @ columns).T - self.tight_bounds
        violations = np.where(self.is_equality, abs(residuals), residuals)
        if self.is_integer_row.all():
            return violations > 0
        magnitudes = (abs(self.A) @ columns).T
        return violations > FEASIBILITY_TOLERANCE * ~self.is_integer_row * magnitudes

    @functools.cached_property
    def tight_bounds(self) -> Float[np.ndarray, " m"]:
        """An equivalent finite b: at most the maximum activity, and rounded down for an integer inequality."""
        xp, maximum = get_namespace(self.b), self.get_activity_range()[1]
        bounds = xp.where(self.is_equality, self.b, xp.minimum(self.b, maximum))
        if is_traced(bounds):
            return bounds
        rounded = bounds.round()
        tolerance = np.minimum(FEASIBILITY_TOLERANCE * abs(rounded), _MAX_BOUND_ROUNDING)
        is_near_integer = abs(bounds - rounded) <= tolerance
        floors = np.where(self.is_equality, bounds, np.floor(bounds))
        return np.where(self.is_integer_row, np.where(is_near_integer, rounded, floors), bounds)

    def clip_coefficients(self) -> BinaryModel:
        """Return an equivalent model in which no coefficient far exceeds the size at which its bit decides its row.

        That size is at most |b| plus the magnitudes of the opposite sign. A larger one would hide the other terms.
        """
        if is_traced(self.b):
            return self
        A, b = self.A.copy(), self.tight_bounds
        for sign in (1, -1):
            limits = np.repeat(2 * (abs(b) - (sign * A).minimum(0).sum(1)), np.diff(A.indptr))
            magnitudes = np.where(limits > 0, limits, 1)  # with a limit of 0, any magnitude is equivalent
            A.data = np.where(sign * A.data > limits, sign * magnitudes, A.data)
        return dataclasses.replace(self, A=A, b=b)

    @property
    def has_objective(self) -> bool:
        return is_traced(self.c) or bool(self.c.any() or self.W.nnz)

    @property
    def is_exact_in_float32(self) -> bool:
        """Whether all costs and residuals are integers that float32 represents, so that running sums cannot drift."""
        coefficients = np.append(self.c, self.W.data)
        has_exact_costs = not (coefficients % 1).any() and abs(coefficients).sum() < 2**24
        magnitudes = abs(self.A).sum(1) + abs(self.tight_bounds)
        return bool(has_exact_costs and self.is_integer_row.all() and (magnitudes < 2**24).all())


def build_incidence_matrix(columns: Int[np.ndarray, "m width"], column_count: int) -> sparse.csr_array:
    """Return the 0/1 matrix whose row k has ones at the distinct indices `columns[k]`."""
    offsets = np.arange(len(columns) + 1) * columns.shape[1]
    return sparse.csr_array((np.ones(columns.size), columns.ravel(), offsets), (len(columns), column_count))

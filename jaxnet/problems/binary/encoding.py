"""The encoding of binary problems: one neuron for each bit, with the objective and the constraints in sparse form."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Num
from scipy import sparse

from jaxnet.core.arrays import AnyArray, append_axes, get_namespace, is_traced
from jaxnet.core.linalg import sum_leading_axes
from jaxnet.core.problem import Encoding
from jaxnet.problems.binary.model import FEASIBILITY_TOLERANCE, BinaryModel
from jaxnet.problems.binary.sparse_rows import SparseRows

type Bits = Num[Array, "n ..."]  # 0 or 1, or any value between them for continuous neurons
type Residuals = Float[Array, "m ..."]


class BinaryEncoding(Encoding):
    """The `data` of a binary problem. Its objective is minimized, and is in multiples of `unit`."""

    c: Float[AnyArray, " n"]
    couplings: SparseRows | None  # W, or None for a linear objective
    columns: SparseRows  # Aᵀ
    b: Float[AnyArray, " m"]
    lower_bounds: Float[AnyArray, " m"]  # of the multipliers: 0 for an inequality, and −∞ for an equality
    row_scales: Float[AnyArray, " m"]  # the factors that normalize the residuals
    inexact_magnitudes: Float[AnyArray, " m"]  # the sum of each row's magnitudes, or 0 if its sums are exact
    unit: Float[AnyArray, ""]  # a power of two, so that integer costs stay exact
    coarse_scale: Float[AnyArray, ""]  # the root mean square of the cost of a flip under random bits
    fine_scale: Float[AnyArray, ""]  # the same without outliers and without a common offset
    has_objective: bool = eqx.field(static=True)
    is_soft: bool = eqx.field(static=True)  # whether the cost is the number of violated constraints
    maximize: bool = eqx.field(static=True)

    def __init__(self, model: BinaryModel, maximize: bool = False, is_soft: bool = False) -> None:
        model = model.clip_coefficients()
        if not len(model.b):  # a trivial constraint, since a loop cannot index an empty array
            model = BinaryModel(model.c, model.W, sparse.csr_array((1, len(model.c))), np.zeros(1), np.zeros(1, bool))
        self.has_objective, self.is_soft, self.maximize = model.has_objective, is_soft, maximize
        self.unit, self.coarse_scale, self.fine_scale = _compute_scales(model)
        unit = 1.0 if is_traced(self.unit) else float(self.unit)
        self.c, self.couplings = model.c / unit, SparseRows(model.W / unit) if model.W.nnz else None
        self.columns, self.b = SparseRows(model.A.T.tocsr()), model.tight_bounds
        self.lower_bounds = np.where(model.is_equality, -np.inf, 0)
        self.row_scales = _compute_row_scales(model.A)
        self.inexact_magnitudes = abs(model.A).sum(1) * ~model.is_integer_row

    @property
    def neurons(self) -> tuple[int, ...]:
        return self.c.shape

    @property
    def sign(self) -> int:
        return -1 if self.maximize else 1

    def compute_residuals(self, x: Bits) -> Residuals:
        """Return Ax − b, with the inequalities first."""
        return self.columns.multiply_transposed(x, len(self.b)) - append_axes(self.b, x)

    def compute_gradient(self, x: Bits) -> Float[Array, "n ..."]:
        """Return c + Wx, the gradient of the objective."""
        c = append_axes(self.c, x)
        return jnp.broadcast_to(c, x.shape) if self.couplings is None else c + self.couplings.multiply(x)

    def compute_objective(self, x: Bits) -> Float[Array, "..."]:
        """Return cᵀx + ½·xᵀWx."""
        return sum_leading_axes(x * (append_axes(self.c, x) + self.compute_gradient(x)), 1) / 2

    def get_tolerances(self) -> Float[Array, " m"]:
        """Return the violation up to which each constraint counts as satisfied in the precision of the run."""
        return max(FEASIBILITY_TOLERANCE, float(jnp.finfo(self.b.dtype).eps)) * jnp.asarray(self.inexact_magnitudes)

    def count_violations(self, residuals: Residuals) -> Float[Array, "..."]:
        lower_bounds, tolerances = (append_axes(rows, residuals) for rows in (self.lower_bounds, self.get_tolerances()))
        return sum_leading_axes(is_violated(residuals, lower_bounds, tolerances).astype(residuals.dtype), 1)

    def rank(self, objective: Array, violation_count: Array, infeasible_cost: float = np.inf) -> Float[Array, "..."]:
        """Return the ranking cost of bits that have this `objective` and `violation_count`."""
        return violation_count if self.is_soft else jnp.where(violation_count == 0, objective, infeasible_cost)

    def decode(self, x: Bits) -> Int[Array, "n ..."]:
        return (x > 0.5).astype(np.int8)

    def to_bits(self, solution: Int[AnyArray, "n ..."]) -> Int[AnyArray, "bits ..."]:
        """Return the bits that decode to `solution`."""
        return solution

    def compute_cost(self, solution: Int[Array, "n ..."]) -> Float[Array, "..."]:
        return self.compute_ranking_cost(solution) * self.unit

    def compute_ranking_cost(self, solution: Int[Array, "n ..."]) -> Float[Array, "..."]:
        bits = jnp.asarray(self.to_bits(solution), self.c.dtype)
        return self.rank(self.compute_objective(bits), self.count_violations(self.compute_residuals(bits)))

    def get_ranking_scale(self) -> tuple[float, float]:
        return float(self.unit), 0.0

    def is_unambiguous(self, rounded: Bits) -> Bool[Array, "..."]:
        return jnp.ones(rounded.shape[1:], bool)


def clip_below(x: Array, lower_bound: Array) -> Array:
    """Return the maximum of `x` and `lower_bound` in one CPU instruction. `jnp.maximum` needs several."""
    return jnp.where(x < lower_bound, lower_bound, x)


def is_violated(residuals: Array, lower_bounds: Array, tolerances: Array) -> Bool[Array, "..."]:
    """Return whether each of `residuals` exceeds its tolerance: in magnitude for an equality, and otherwise above 0."""
    return abs(clip_below(residuals, lower_bounds)) > tolerances


def _compute_row_scales(A: sparse.csr_array) -> Float[np.ndarray, " m"]:
    """Return the reciprocal of each row's largest magnitude. In a row with both signs, use the smaller sign's largest.

    A row such as Σx − M·y ≤ 0 would otherwise hardly respond to any x.
    """
    maxima = np.stack([A.max(1).toarray(), -A.min(1).toarray()])
    smaller = np.where(maxima > 0, maxima, np.inf).min(0)
    return 1 / np.where(np.isfinite(smaller), smaller, 1)


def _compute_scales(model: BinaryModel) -> tuple[AnyArray, AnyArray, AnyArray]:
    """Return the `unit` of the objective, and its `coarse_scale` and `fine_scale` in that unit."""
    if not model.has_objective:
        return np.ones(()), np.ones(()), np.ones(())
    xp = get_namespace(model.c)
    peak = 1.0 if is_traced(model.c) else max(abs(model.c).max(), abs(model.W.data).max(initial=0))
    c, W = model.c / peak, model.W / peak  # so that the squares cannot overflow
    mean_gradient = c + W.sum(1) / 2
    coarse = peak * xp.sqrt((mean_gradient**2).mean() + (W.data**2).sum() / (4 * len(c)) + 1e-30)
    if is_traced(coarse):
        return jnp.ones(()), coarse, coarse
    # The median spacing of the coefficients ignores a few huge costs, and an offset that equalities make irrelevant.
    distinct = np.unique(np.append(c, W.data).round(12))
    spacings = np.sort(np.diff(distinct))
    fine = min(coarse, peak * len(distinct) * spacings[(len(spacings) - 1) // 2]) if len(spacings) else coarse
    unit = 2.0 ** np.frexp(coarse)[1]
    return np.array(unit), np.array(coarse / unit), np.array(fine / unit)

"""The quadratic penalty of a binary problem on continuous neurons."""

from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from scipy import sparse

from jaxnet.core.arrays import append_axes, get_namespace
from jaxnet.core.energy import Energy
from jaxnet.core.linalg import sum_leading_axes
from jaxnet.core.parameters import POSITIVE, Parameter, parameter
from jaxnet.core.problem import Problem
from jaxnet.problems.binary.encoding import BinaryEncoding, Bits, Residuals
from jaxnet.problems.binary.model import BinaryModel
from jaxnet.problems.binary.problem import require_binary_problem

_MIN_VARIANCE = 0.5  # of a row's activity, in units of its largest squared coefficient
_MAX_CURVATURE = 10  # of Σ r²/2 along a typical output; synchronous updates oscillate if it is much larger


class PenaltyEnergy(Energy):
    """The objective of a binary problem plus a plain quadratic penalty, for outputs x between 0 and 1.

        E = f(x)/s + (ρ/2)·Σ r² + (hardening/2)·Σ x(1 − x)

    f is the objective to minimize, and s is the typical cost of a flip. r holds the residuals Ax − b, clipped at 0 for
    an inequality. Each is divided by its standard deviation under random bits that meet the bound on average, so E
    depends on the scale of neither the objective nor a row.

    The minimum of a plain penalty is usually infeasible. `AugmentedLagrangian` adds the multipliers that correct this.

    Args:
        rho: The penalty weight ρ.
        hardening: The weight of the concave term that drives the outputs to 0 or 1.
    """

    broadcasts: ClassVar[bool] = True

    rho: Parameter = parameter(1.0, POSITIVE)
    hardening: Parameter = parameter(0.0)

    def prepare(self, problem: Problem | None) -> BinaryEncoding:
        problem = require_binary_problem(self, problem)
        row_scales = problem.memoize("penalty row scales", lambda: _compute_row_scales(problem.model))
        return eqx.tree_at(lambda data: data.row_scales, problem.encode(), row_scales)

    def value(self, x: Bits, data: BinaryEncoding) -> Float[Array, "..."]:
        penalty = self.rho * sum_leading_axes(_compute_violations(x, data) ** 2, 1)
        concave_term = self.hardening * sum_leading_axes(x * (1 - x), 1)
        return data.compute_objective(x) / data.coarse_scale + (penalty + concave_term) / 2

    def force(self, x: Bits, data: BinaryEncoding) -> Float[Array, "n ..."]:
        penalty_gradient = data.columns.multiply(append_axes(data.row_scales, x) * _compute_violations(x, data))
        gradient = data.compute_gradient(x) * (1 / data.coarse_scale) + self.rho * penalty_gradient
        return self.hardening * (x - 0.5) - gradient


def compute_scaled_residuals(x: Bits, data: BinaryEncoding) -> Residuals:
    """Return the residuals r of `PenaltyEnergy`, before they are clipped."""
    return append_axes(data.row_scales, x) * data.compute_residuals(x)


def _compute_violations(x: Bits, data: BinaryEncoding) -> Residuals:
    return jnp.maximum(compute_scaled_residuals(x, data), append_axes(data.lower_bounds, x))


def _compute_row_scales(model: BinaryModel) -> Float[np.ndarray, " m"]:
    """Return the reciprocal standard deviation of each row's activity under random bits that meet its bound on average.

    A sigmoid neuron's gain is proportional to the variance x(1 − x), so a row's loop gain is independent of its length.
    All scales shrink by a common factor if the variables are in so many rows that they exceed `_MAX_CURVATURE`.
    """
    if not len(model.b):
        return np.ones(1)  # for the encoding's trivial constraint
    xp, (minimum, maximum) = get_namespace(model.b), model.get_activity_range()
    is_empty = minimum == maximum
    peaks = abs(model.A).max(1).toarray() + is_empty
    squared_norms = (sparse.diags_array(1 / peaks) @ model.A).power(2).sum(1)
    fractions = xp.clip((model.b - minimum) / (maximum - minimum + is_empty), 0, 1)
    variances = squared_norms * fractions * (1 - fractions)
    weights = 1 / xp.maximum(variances, _MIN_VARIANCE)
    mean_curvature = weights @ squared_norms / len(model.c)
    return xp.sqrt(weights / xp.maximum(mean_curvature / _MAX_CURVATURE, 1)) / peaks

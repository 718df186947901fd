"""Estimates of the rounding error of costs, and the success criterion that is built on them."""

import decimal
import math
from typing import TYPE_CHECKING, NamedTuple, overload

import numpy as np
from jax.typing import DTypeLike

if TYPE_CHECKING:
    from jaxnet.core.problem import Problem

EPSILON = float(np.finfo(np.float64).eps)

_MAX_FLOAT32_TERM = 1e25  # its reciprocal is the minimum; both leave a margin for sums and for small differences
_MIN_FLOAT32_SPREAD = 1e-3  # the range of the terms, relative to the largest
_CONFIDENCE = 0.99  # of a time to solution
_MIN_ROUNDED_DIGITS = 6  # a number with fewer significant digits is taken to be exact
_MIN_PROMOTED_DIGITS = 15  # a float32 value with this many digits in float64 is taken to be promoted from float32


class SuccessCriterion(NamedTuple):
    """A target or reference cost, and the amount by which a successful solution may exceed it.

    The constructors pass `solution` and `dtype` to `Problem.estimate_rounding_error`.
    """

    cost: float
    tolerance: float

    @classmethod
    def from_user_cost(
        cls, problem: Problem, cost: float, solution: np.ndarray | None = None, dtype: DTypeLike = np.float64
    ) -> SuccessCriterion:
        """Return the criterion for a user's `target` or `reference`, which may have been rounded to a few digits."""
        tolerance = max(get_last_digit_unit(cost), problem.get_convergence_tolerance(cost))
        tolerance = min(tolerance, problem.get_max_tolerance(cost))
        return cls(cost, float(problem.estimate_rounding_error(cost, solution, dtype) + tolerance))

    @classmethod
    def from_computed_cost(
        cls, problem: Problem, cost: float, solution: np.ndarray | None = None, dtype: DTypeLike = np.float64
    ) -> SuccessCriterion:
        """Return the criterion for the full-precision cost of a solution that a run found."""
        error = problem.estimate_rounding_error(cost, solution, dtype)
        return cls(cost, float(error + problem.get_convergence_tolerance(cost)))

    @overload
    def is_met_by(self, costs: float) -> bool: ...
    @overload
    def is_met_by(self, costs: np.ndarray) -> np.ndarray: ...
    def is_met_by(self, costs: float | np.ndarray) -> bool | np.ndarray:
        """Test `costs` elementwise. NaN, the cost of an invalid solution, never meets the criterion."""
        return costs - self.cost <= self.tolerance

    def compute_gaps[Costs: (float, np.ndarray)](self, costs: Costs) -> Costs:
        """Return the relative excess of `costs` over `self.cost`, or NaN if that is infinite or 0 within tolerance."""
        return (costs - self.cost) / (abs(self.cost) if self.tolerance < abs(self.cost) < math.inf else math.nan)


UNKNOWN_REFERENCE = SuccessCriterion(math.inf, 0.0)  # while there is no valid solution


def compute_restarts_to_solution(success_rate: float) -> float:
    """Return the restart count that gives at least one success with 99% probability."""
    if success_rate >= _CONFIDENCE:
        return 1.0
    return math.log1p(-_CONFIDENCE) / math.log1p(-success_rate) if success_rate else math.inf


def get_last_digit_unit(number: float) -> float:
    """Return one unit in the last digit of a non-integer with six or more significant digits, and otherwise 0.

    For a promoted float32 value, return the unit of its shortest decimal form plus the float32 spacing.
    """
    if not math.isfinite(number) or float(number).is_integer():
        return 0.0
    _, digits, exponent = decimal.Decimal(repr(float(number))).as_tuple()
    if len(digits) >= _MIN_PROMOTED_DIGITS and abs(number) < 2**24 and float(np.float32(number)) == number:
        shortest = float(str(np.float32(number)))
        return float(np.spacing(np.float32(abs(number)))) + get_last_digit_unit(shortest)
    return 10.0 ** int(exponent) if len(digits) >= _MIN_ROUNDED_DIGITS else 0.0


def is_rankable_in_float32(max_magnitude: float, spread: float) -> bool:
    """Return whether float32 can order sums whose terms are at most `max_magnitude` and differ by up to `spread`."""
    is_in_range = 1 / _MAX_FLOAT32_TERM < max_magnitude < _MAX_FLOAT32_TERM
    return not spread or (is_in_range and spread > _MIN_FLOAT32_SPREAD * max_magnitude)


def estimate_sum_error(magnitude: float, term_count: int) -> float:
    """Return how far two float64 evaluations of a sum may differ, if its terms' absolute values add up to `magnitude`.

    The constant covers the rounding of the terms themselves. The errors of the additions grow as √`term_count`.
    """
    return EPSILON * (2 + math.sqrt(term_count) / 2) * magnitude


def bound_magnitude(total: float, max_positive: float, max_negative: float) -> float:
    """Return an upper bound on the sum of the absolute values of terms that add up to `total`.

    `max_positive` and `max_negative` bound the absolute sums of the terms of each sign. A large penalty term that no
    solution with this `total` can include therefore does not raise the bound.
    """
    return max(min(2 * max_negative + total, 2 * max_positive - total), abs(total))

"""Minimization of a function within box bounds."""

from typing import ClassVar, Self

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike, DTypeLike

from jaxnet.backend.scopes import isolate_trace, use_dtype
from jaxnet.core.arrays import as_bounds, as_real_array, is_traced
from jaxnet.core.problem import Problem, ProblemLabel
from jaxnet.core.tolerances import EPSILON, estimate_sum_error
from jaxnet.core.user_functions import HOST_BATCH_SIZE, evaluate_on_host, infer_result_shape
from jaxnet.problems.box_encoding import Bounds, BoxEncoding, ObjectiveFunction, encode_box, map_objective
from jaxnet.validation import InputError

_MAX_ERROR_ULPS = 4096  # the limit on the measured rounding error, in ulps of `spread` + |f|
_MAX_ARGUMENT_SCALE = 1e3  # relative to max(|x|, 1); wider bounds do not loosen the tolerances


class Function(Problem):
    """Minimize a function f(x) subject to low ≤ x ≤ high.

    Args:
        f: A JAX function or an Equinox module that maps a vector of shape (n,) to a real scalar. A point at which it
            is NaN or infinite is invalid.
        bounds: A (low, high) pair for each variable, or a `scipy.optimize.Bounds`. A bound may be infinite or None.
        name: The name in results and plots. The default is the name of `f`.

    Attributes:
        spread: The median absolute deviation of `f` over the box, which scales the tolerances. It is 1 under tracing.
    """

    dtype: ClassVar[type[np.floating]] = np.float64
    has_exact_encoding: ClassVar[bool] = True

    f: ObjectiveFunction
    bounds: Bounds
    spread: Float[np.ndarray, ""]
    _label: ProblemLabel = eqx.field(static=True)

    def __init__(self, f: ObjectiveFunction, bounds: ArrayLike, *, name: str | None = None) -> None:
        self.f, self.bounds, self.spread = f, as_bounds(bounds, allow_infinite=True), np.array(1.0)
        self._label = ProblemLabel(name or getattr(f, "__name__", type(f).__name__).replace("<lambda>", "function"))
        if is_traced(f, self.bounds):
            return
        expected_arguments = f"one vector of {self.n} numbers, one for each pair of bounds"
        value = infer_result_shape("f", f, np.zeros(self.n), expected_arguments)
        if value.size != 1 or value.dtype.kind == "c":
            raise InputError(f"`f` must return one real number, but returns {value.dtype} of shape {value.shape}.")
        if not _captures_tracer(f, self.n):
            self.spread = _measure_spread(f, self.bounds)

    def __repr__(self) -> str:
        return f"Function({self.name!r}, {self.n} variable{'s' * (self.n > 1)})"

    @property
    def n(self) -> int:
        return len(self.bounds)

    def refresh_cache(self) -> Self:
        spread = _measure_spread(self.f, self.bounds)
        return self if spread == self.spread else eqx.tree_at(lambda problem: problem.spread, self, spread)

    def encode(self) -> BoxEncoding:
        return encode_box(self.f, self.bounds)

    def evaluate(self, solutions: ArrayLike) -> Float[np.ndarray, "..."]:
        """Return `f` in float64 at `solutions` of shape `(..., n)`, with NaN if out of bounds or not finite."""
        points = as_real_array("solutions", solutions)
        if points.shape[-1:] != (self.n,):
            raise InputError(f"A point must have {self.n} coordinates, but `solutions` has shape {points.shape}.")
        values = evaluate_on_host(map_objective, self.f, points.reshape(-1, self.n)).reshape(points.shape[:-1])
        low, high = self.bounds.T
        is_in_bounds = ((low <= points) & (points <= high) & np.isfinite(points)).all(-1)
        return np.where(is_in_bounds & np.isfinite(values), values, np.nan)[()]

    def repair(self, outputs: Float[np.ndarray, "restarts n"]) -> Float[np.ndarray, "restarts n"]:
        """Return NaN, since a point at which `f` is not finite cannot be repaired."""
        return np.full(outputs.shape, np.nan)

    def estimate_rounding_error(self, cost: float, solution: np.ndarray | None, dtype: DTypeLike) -> float:
        """Measure the error near `solution`, since the terms of `f` are unknown, unless it is certainly negligible."""
        epsilon, spread = float(np.finfo(dtype).eps), float(self.spread)
        # A large constant in `f` keeps float32 from resolving the minimum. The limit lets the float64 values show that.
        max_error = min(_MAX_ERROR_ULPS * epsilon * (spread + abs(cost)), 1e-5 * spread)
        sum_error = estimate_sum_error(abs(cost), self.n)
        if solution is None or max_error <= self.get_convergence_tolerance(cost):
            return sum_error
        return sum_error + min(_measure_rounding_error(self.f, self.bounds, solution, epsilon), max_error)

    def get_convergence_tolerance(self, cost: float) -> float:
        return 1e-9 * min(float(self.spread), 1)

    def get_max_tolerance(self, cost: float) -> float:
        return 1e-5 * min(abs(cost), float(self.spread)) or self.get_convergence_tolerance(cost)

    def describe_failure(self) -> str:
        return "`f` was not finite at any evaluated point; check `f` and `bounds`"


def _captures_tracer(f: ObjectiveFunction, variable_count: int) -> bool:
    """Return whether `f` closes over a tracer of an enclosing transformation, and so cannot run on the host."""
    with use_dtype(np.float64), isolate_trace():
        return is_traced(jax.make_jaxpr(lambda point: f(point))(np.zeros(variable_count)).consts)


def _measure_rounding_error(f: ObjectiveFunction, bounds: Bounds, point: np.ndarray, epsilon: float) -> float:
    """Return the error of `f` near `point`, in a precision whose machine epsilon is `epsilon`.

    The arithmetic error is the fourth difference of `f` along short lines, which leaves only noise, scaled from
    float64 to `epsilon`. The argument error is the change in `f` over the resolution of a network's outputs.
    """
    (low, high), point = np.transpose(bounds), np.asarray(point, np.float64)
    offsets, directions = np.random.default_rng(0).uniform(-1, 1, (2, HOST_BATCH_SIZE // 6 - 1, len(point)))
    point_scale = np.maximum(abs(point), 1)
    radius = 2e-3 * np.minimum(high / 2 - low / 2, point_scale / 2)
    centers = np.clip(point + radius * offsets, low + radius / 100, high - radius / 100)
    lines = [centers + index * 1e-3 * radius * directions for index in range(-2, 3)]
    resolution = np.minimum(epsilon * np.maximum(abs(low), abs(high)), epsilon * _MAX_ARGUMENT_SCALE * point_scale)
    neighbors = np.clip(point + resolution * offsets, low, high)
    values = evaluate_on_host(map_objective, f, np.vstack([point, neighbors, *lines]))
    with np.errstate(all="ignore"):
        argument_errors, *line_values = values[1:].reshape(6, -1) - values[0]
        arithmetic_errors = np.diff(line_values, 4, axis=0)[0] * (epsilon / EPSILON)
    samples = [abs(errors[np.isfinite(errors)]) for errors in (argument_errors, arithmetic_errors)]
    return 4 * sum(float(np.quantile(errors, 0.75)) for errors in samples if len(errors))


def _measure_spread(f: ObjectiveFunction, bounds: Bounds) -> Float[np.ndarray, ""]:
    """Return the median absolute deviation of `f` at random points, which is robust to regions of huge values.

    If it is 0, return the largest deviation, or else 1.
    """
    outputs = np.random.default_rng(0).random((HOST_BATCH_SIZE, len(bounds)))
    values = evaluate_on_host(map_objective, f, encode_box(f, bounds).decode_on_host(outputs))
    values = np.clip(values[np.isfinite(values)], -1e307, 1e307)  # so that sums and differences stay finite
    deviations = abs(values - np.median(values)) if len(values) else np.zeros(1)
    return np.array(float(np.median(deviations) or deviations.max() or 1))

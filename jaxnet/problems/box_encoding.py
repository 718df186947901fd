"""The encodings of a `Function`, which map one output from 0 to 1 onto the bounds of each variable."""

from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxnet.core.arrays import append_axes, is_traced
from jaxnet.core.problem import Encoding
from jaxnet.core.user_functions import map_trailing_axes

ObjectiveFunction = Callable[[Float[Array, " n"]], jax.typing.ArrayLike]
Bounds = Float[np.ndarray, "n 2"]
Points = Float[np.ndarray, "... n"]

MAX_LINEAR_WIDTH = 1e30  # bounds that are further apart are compressed; it leaves a margin in float32
MAX_FLOAT = float(np.finfo(np.float64).max)

_MIN_CONTRACTED_WIDTH = 1e4  # within narrower bounds, one descent converges from a uniform initial state
# The largest magnitudes that compressed outputs reach. They leave a margin for the derivative of the map.
_MAX_MAGNITUDES = {np.dtype(np.float32): 1e34, np.dtype(np.float64): 1e300}


class BoxEncoding(Encoding):
    """The encoding of a `Function`: one neuron per variable, whose outputs 0 and 1 map to the variable's bounds."""

    f: ObjectiveFunction
    bounds: Bounds
    inner_bounds: Bounds  # `bounds` rounded inward to float32

    @property
    def neurons(self) -> tuple[int, ...]:
        return self.bounds.shape[:1]

    def decode(self, x: Float[Array, "n ..."]) -> Float[Array, "n ..."]:
        """Return the point of the outputs `x`, clipped to the bounds. The gradient passes through the clipping."""
        low, high = self._get_sides(x)
        point = self._interpolate(x, low, high)
        return point + jax.lax.stop_gradient(jnp.clip(point, low, high) - point)

    def decode_on_host(self, outputs: Points) -> Points:
        """Return the points of `outputs` in float64."""
        low, high = self.bounds.T
        return np.clip(low + outputs * (high - low), low, high)

    def to_outputs(self, points: Points) -> Points:
        """Return the outputs that decode to `points`."""
        return _normalize(points, self.bounds)

    def contract_outputs(self, x: Float[Array, " n"], exponent: Float[Array, ""]) -> Float[Array, " n"]:
        """Divide the offset of `x` from the output nearest to 0 by width^`exponent`, for variables with wide bounds."""
        low, high = self._get_sides(x)
        width = jnp.subtract(high, low)
        is_wide = (width > _MIN_CONTRACTED_WIDTH) & (width <= MAX_LINEAR_WIDTH)
        width = jnp.where(is_wide, width, 1)
        origin = jnp.clip(-jnp.where(is_wide, low, 0) / width, 0, 1)
        return jnp.where(is_wide & (exponent > 0), origin + (x - origin) * width**-exponent, x)

    def restrict(self, bounds: Bounds) -> Self:
        """Return the linear encoding of finite `bounds`, with the structure of this one, so that both share code."""
        return type(self)(self.f, bounds, _round_inward(bounds))

    def compute_cost(self, solution: Float[Array, "n ..."]) -> Float[Array, "..."]:
        value = map_objective(self.f, solution)
        return jnp.where(jnp.isfinite(value), value, jnp.inf)

    def is_unambiguous(self, rounded: Float[Array, "n ..."]) -> Bool[Array, "..."]:
        return jnp.zeros(rounded.shape[1:], bool)

    def _get_sides(self, x: Array) -> list[Array]:
        """Return the lower and the upper bounds, for the dtype and the rank of `x`."""
        return [append_axes(side, x) for side in (self.inner_bounds if x.dtype == np.float32 else self.bounds).T]

    def _interpolate(self, x: Array, low: Array, high: Array) -> Array:
        return low + x * (high - low)


class CompressedBoxEncoding(BoxEncoding):
    """The encoding in which the outputs of the variables `is_compressed` are linear in u = asinh(asinh(variable)).

    The whole float range is |u| < 7.3, and [−5, 5] is a fifth of that. The resolution is about 10⁻¹⁵ near 0, and
    elsewhere at least 11 digits.
    """

    is_compressed: Bool[np.ndarray, " n"]
    compressed_bounds: Bounds  # of u, or `bounds` for a variable that is not compressed

    def decode_on_host(self, outputs: Points) -> Points:
        low, high = self.compressed_bounds.T
        u = low + np.clip(outputs, 0, 1) * (high - low)
        points = np.where(self.is_compressed, np.sinh(np.sinh(self.is_compressed * u)), u)
        return np.clip(points, *self.bounds.T)

    def to_outputs(self, points: Points) -> Points:
        return _normalize(np.where(self.is_compressed, _compress(points), points), self.compressed_bounds)

    def restrict(self, bounds: Bounds) -> Self:
        return type(self)(self.f, bounds, _round_inward(bounds), np.zeros_like(self.is_compressed), bounds)

    def _interpolate(self, x: Array, low: Array, high: Array) -> Array:
        is_compressed, limit = append_axes(self.is_compressed, x), float(_compress(_MAX_MAGNITUDES[x.dtype]))
        u = super()._interpolate(x, *(append_axes(side, x).astype(x.dtype) for side in self.compressed_bounds.T))
        return jnp.where(is_compressed, jnp.sinh(jnp.sinh(jnp.clip(u, -limit, limit))), u)


def encode_box(f: ObjectiveFunction, bounds: Bounds) -> BoxEncoding:
    """Return the encoding of `f` within `bounds`. Traced bounds are never compressed, and so must be finite."""
    if is_traced(bounds):
        return BoxEncoding(f, bounds, bounds)
    if not (is_compressed := get_half_widths(bounds) > MAX_LINEAR_WIDTH / 2).any():
        return BoxEncoding(f, bounds, _round_inward(bounds))
    compressed_bounds = np.where(is_compressed[:, None], _compress(bounds), bounds)
    return CompressedBoxEncoding(f, bounds, _round_inward(bounds), is_compressed, compressed_bounds)


def get_half_widths(bounds: Bounds) -> Float[np.ndarray, " n"]:
    """Return (high − low)/2, which does not overflow for finite bounds."""
    return bounds[:, 1] / 2 - bounds[:, 0] / 2


def intersect_bounds(bounds: Bounds, center: Points, radii: Float[np.ndarray, "#n"] | float) -> Bounds:
    """Return the part of `bounds` within `radii` of the point `center`. Its bounds and their differences are finite."""
    radii = np.minimum(radii, MAX_FLOAT / 4)
    with np.errstate(over="ignore"):
        box = np.stack([center - radii, center + radii], 1)
    return np.clip(np.clip(box, -MAX_FLOAT, MAX_FLOAT), bounds[:, :1], bounds[:, 1:])


def map_objective(f: ObjectiveFunction, points: Float[Array, "n ..."]) -> Float[Array, "..."]:
    """Apply `f` to the first axis of `points`, with `vmap` over all trailing axes."""
    return map_trailing_axes(lambda point: jnp.reshape(f(point), ()).astype(point.dtype), points, 1)


def _compress(values: np.ndarray | float) -> np.ndarray:
    limit = _MAX_MAGNITUDES[np.dtype(np.float64)]
    return np.arcsinh(np.arcsinh(np.clip(np.asarray(values, np.float64), -limit, limit)))


def _normalize(points: Points, bounds: Bounds) -> Points:
    low, high = bounds.T
    return (points - low) / np.where(high > low, high - low, 1)


def _round_inward(bounds: Bounds) -> Bounds:
    """Return `bounds` in float32, with the lower bounds rounded up and the upper bounds rounded down."""
    with np.errstate(over="ignore"):
        rounded, inward = bounds.astype(np.float32), np.array([np.inf, -np.inf], np.float32)
        is_outside = np.stack([rounded[:, 0] < bounds[:, 0], rounded[:, 1] > bounds[:, 1]], 1)
        return np.where(is_outside, np.nextafter(rounded, inward), rounded)

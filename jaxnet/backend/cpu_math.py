"""Elementwise functions and reductions in a form that a CPU evaluates faster than XLA's own."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxnet.backend import devices

MAX_UNROLLED_TERMS = 20  # from about 25, LLVM keeps the loop of a reduction, and then emits scalar code

# The minimax fit of tanh(x)/x by P(x²)/Q(x²) for |x| ≤ 9, highest power first. Its relative error is 2e-8.
_NUMERATOR = (1.34198259e-08, 2.06612653e-05, 0.00349899624, 0.133839804, 1.0)
_DENOMINATOR = (7.80473098e-07, 0.000329103864, 0.025890207, 0.467173019, 1.0)
_MAX_SQUARE = 81.0


def compute_tanh(x: Float[Array, "..."]) -> Float[Array, "..."]:
    """Return tanh(x). In float32 on a CPU, it takes half the instructions of `jnp.tanh`, and has as small an error."""
    return _approximate_tanh(jnp.asarray(x)) if _is_cpu_float32(x) else jnp.tanh(x)


def clip_values(x: Float[Array, "..."], low: float, high: float) -> Float[Array, "..."]:
    """Return `jnp.clip(x, low, high)` in a form that a CPU evaluates in two instructions, and that preserves NaN."""
    if not _is_cpu_float32(x):
        return jnp.clip(x, low, high)
    x = jnp.where(x < low, low, x)
    return jnp.where(x > high, high, x)


def compute_maximum(x: Array) -> Array:
    """Return `x.max(0)`. A CPU reduces a long axis in two short passes, which it vectorizes."""
    if len(x) <= MAX_UNROLLED_TERMS or not devices.is_cpu(devices.get_default_device()):
        return x.max(0)
    length = math.isqrt(len(x))
    starts = *range(0, len(x) - length, length), len(x) - length  # the last chunk may overlap the previous one
    partial_maxima = functools.reduce(jnp.maximum, (x[start : start + length] for start in starts))
    return jax.lax.optimization_barrier(partial_maxima).max(0)


def _is_cpu_float32(x: Array) -> bool:
    return jnp.result_type(x) == np.float32 and devices.is_cpu(devices.get_default_device())


@jax.custom_jvp
def _approximate_tanh(x: Array) -> Array:
    square = x * x
    square = jnp.where(square > _MAX_SQUARE, _MAX_SQUARE, square)  # the result then exceeds ±1, and is clipped
    return clip_values(x * _evaluate_polynomial(_NUMERATOR, square) / _evaluate_polynomial(_DENOMINATOR, square), -1, 1)


_approximate_tanh.defjvps(lambda tangent, result, x: tangent * ((1 - result) * (1 + result)))


def _evaluate_polynomial(coefficients: tuple[float, ...], x: Array) -> Array:
    """Apply Horner's rule, unrolled. `jnp.polyval` is a loop."""
    result = coefficients[0] * x + coefficients[1]
    for coefficient in coefficients[2:]:
        result = result * x + coefficient
    return result

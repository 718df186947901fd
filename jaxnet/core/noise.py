"""Counter-based random numbers, each a pure function of a seed, a restart, a step and an element of the state.

The seed and the restart determine a 64-bit key. A number is a keyed hash of the step and the element, so nothing is
carried from step to step. This is several times faster than `jax.random`, and a GPU kernel supports every operation.
"""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, PyTree, ScalarLike, UInt32

from jaxnet.backend.cpu_fusion import outline_in_fused_loop
from jaxnet.core.arrays import AnyArray, get_namespace, prepend_axes
from jaxnet.validation import check_choice

type NoiseKey = UInt32[AnyArray, "2 *batch"]
type Words = UInt32[AnyArray, "..."]

# In units of T. A Metropolis flip that leaves the energy unchanged is rejected with about this probability, or sweeps
# in a fixed order could cycle.
TIE_COST = 0.05

_GOLDEN_RATIO_WORD = 0x9E3779B9  # an offset that avoids the fixed point of `hash_word` at 0
_KEY_ROUNDS = 6
# Polynomials that correct `_approximate_negative_log`, to 2e-4 and to 3e-7. All have the highest power first.
_COARSE_LOG_CORRECTION = (0.0803, -0.2367, 0.4381)
_FINE_LOG_CORRECTION = (-0.015209037, 0.063325681, -0.12970362, 0.19543632, -0.27788778, 0.44266644)
# A minimax fit of √2·erfinv(x)/x as a rational function of w = −ln(1 − x²) ≤ 21.6.
_QUANTILE_NUMERATOR = (1.46244834e-05, 0.00208811379, 0.0209555784, 0.140488916, 0.608853407, 1.25331573)
_QUANTILE_DENOMINATOR = (0.000195865719, 0.00604060025, 0.0402969454, 0.224026272, 1.0)


def hash_word(word: Words) -> Words:
    """Apply a bijective 32-bit hash with full avalanche. The multipliers are C. Wellons's (public domain)."""
    word = (word ^ (word >> 16)) * np.uint32(0x7FEB352D)
    word = (word ^ (word >> 15)) * np.uint32(0x846CA68B)
    return word ^ (word >> 16)


def advance_seed(seed: Words) -> UInt32[Array, "..."]:
    """Return the seed of the sweep after the one that used `seed`. The increment is odd, so the period is 2³²."""
    return jnp.asarray(seed) + np.uint32(_GOLDEN_RATIO_WORD)


def sample_exponential(hashed_seed: AnyArray, neuron: ScalarLike) -> Float[Array, "..."]:
    """Return −ln u, within 2e-4, for a uniform u that depends on a restart's `hashed_seed` and the index `neuron`."""
    word = hash_word(jnp.asarray(neuron, jnp.uint32))
    word = (prepend_axes(hashed_seed, word) ^ word) * np.uint32(0x7FEB352D)
    word = (word ^ (word >> 15)) * np.uint32(0x846CA68B)
    numerator = ((word >> 1) | 1).astype(jnp.int32).astype(jnp.float32)
    return _approximate_negative_log(numerator, 31, _COARSE_LOG_CORRECTION, np.float32)


def derive_noise_keys(key_data: UInt32[AnyArray, " 2"], restarts: Int[AnyArray, " *batch"]) -> NoiseKey:
    """Return the key of each of `restarts` for the seed whose high and low words are `key_data`.

    A Feistel network permutes the pairs (restart, low word), so no two restarts share a key, even across the seeds
    below 2³². It runs in NumPy unless an argument is traced.
    """
    xp = get_namespace(key_data, restarts)
    left = xp.asarray(restarts, np.uint32).reshape(-1)  # NumPy warns about the overflow of scalars
    right, round_key = xp.broadcast_to(key_data[1], left.shape), key_data[:1]
    for _ in range(_KEY_ROUNDS):
        round_key = round_key + np.uint32(_GOLDEN_RATIO_WORD)
        left, right = right, left ^ hash_word(right + round_key)
    return xp.stack([left, right]).reshape(2, *np.shape(restarts))


def generate_words(key: NoiseKey, step: ScalarLike, elements: Words) -> Words:
    """Return 32 random bits for each of `elements` and each key, with the shape `(*elements.shape, *batch)`."""
    # The step selects 95 bits of the hash function, so that no two steps of any restarts use the same function.
    inner = hash_word(jnp.asarray(step).astype(np.uint32) + np.uint32(_GOLDEN_RATIO_WORD))
    outer = hash_word(inner + np.uint32(_GOLDEN_RATIO_WORD))
    counters = (elements * (hash_word(outer) | np.uint32(1)) + inner).reshape(elements.shape + (1,) * (key.ndim - 1))
    words = hash_word(counters ^ prepend_axes(key[0], counters))
    return hash_word(words + prepend_axes(key[1] + outer, words))


def convert_to_uniform(words: Words, dtype: DTypeLike) -> Float[Array, "..."]:
    """Map random `words` to the midpoints of 2³² equal parts of [−1, 1]."""
    return (lax.bitcast_convert_type(words, np.int32).astype(dtype) + 0.5) * 2.0**-31


def convert_to_normal(words: Words, dtype: DTypeLike) -> Float[Array, "..."]:
    """Map random `words` to standard normal quantiles, which reach ±6.3, with an error below 1e-5.

    The tails come from the uniform numbers near 0, where float32 keeps all bits.
    """
    uniform = convert_to_uniform(words, np.float32)
    x, tail_probability = jnp.where(uniform > 0, 1 - uniform, -1 - uniform).astype(dtype), abs(uniform)
    w = _approximate_negative_log(tail_probability * (2 - tail_probability), 0, _FINE_LOG_CORRECTION, dtype)
    # The division comes last, because XLA would repeat cheaper operations in every consumer of the result.
    return x * _evaluate_polynomial(_QUANTILE_NUMERATOR, w) / _evaluate_polynomial(_QUANTILE_DENOMINATOR, w)


_DISTRIBUTIONS = {"normal": convert_to_normal, "uniform": convert_to_uniform}


def sample_like(variables: PyTree, key: NoiseKey, step: ScalarLike, distribution: str) -> PyTree:
    """Return an independent number for each element of `variables`, whose trailing axes are the batch axes of `key`.

    The elements are numbered consecutively over the leaves. A complex number counts as two elements.
    """
    check_choice("noise_distribution", distribution, _DISTRIBUTIONS)
    element_count = 0

    def sample_real(like: Array) -> Array:
        nonlocal element_count
        shape, first = like.shape[: like.ndim - (key.ndim - 1)], np.uint32(element_count)
        element_count += math.prod(shape)

        def sample_elements(key: NoiseKey, step: ScalarLike) -> Array:
            elements = first + lax.iota(np.uint32, math.prod(shape)).reshape(shape)
            return _DISTRIBUTIONS[distribution](generate_words(key, step, elements), jnp.finfo(like.dtype).dtype)

        return outline_in_fused_loop(sample_elements)(key, step)

    def sample_leaf(leaf: Array) -> Array:
        return lax.complex(sample_real(leaf), sample_real(leaf)) if jnp.iscomplexobj(leaf) else sample_real(leaf)

    return jax.tree.map(sample_leaf, variables)


def _approximate_negative_log(value: Array, exponent: int, coefficients: Sequence[float], dtype: DTypeLike) -> Array:
    """Return −ln(`value` / 2^`exponent`) for a float32 `value`. Unlike `jnp.log`, it vectorizes in any CPU loop."""
    # A float's bit pattern is a piecewise linear approximation of its log2. A polynomial in the mantissa m corrects it.
    bits = lax.bitcast_convert_type(value, jnp.int32)
    m = (bits & 0x7FFFFF).astype(dtype) * 2.0**-23
    correction = m * (1 - m) * _evaluate_polynomial(coefficients, m)
    return ((((127 + exponent) << 23) - bits).astype(dtype) * 2.0**-23 - correction) * math.log(2)


def _evaluate_polynomial(coefficients: Sequence[float], x: Array) -> Array:
    """Apply Horner's rule without the loop of `jnp.polyval`, which would prevent fusion."""
    return functools.reduce(lambda total, c: c + x * total, coefficients[2:], coefficients[1] + x * coefficients[0])

"""Float32 matrix products on tensor cores, with each operand as two float16 terms that keep about 22 bits.

A quad is four consecutive threads. Thread q of a quad holds the elements q, q + 4, q + 8, ... of a vector, in its
slots 0, 1, 2, ... Four slots form a tile of the summed axis, and two form a tile of the result.
"""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxnet.backend.gpu_threads import WARP_SIZE, Buffer, Threads
from jaxnet.engine.gpu.layout import Combine

QUAD_SIZE = 4

_MAX_EXPONENT = 13  # operands are scaled to just below 2^14, so that float16 neither overflows nor loses small terms


def reduce_quad(threads: Threads, combine: Combine, value: Array) -> Array:
    """Combine `value` over the four threads of each quad, by butterfly shuffles."""
    for bits in (1, 2):
        value = combine(value, threads.shuffle_xor(value, bits))
    return value


def get_scales(magnitude: Array) -> tuple[Array, Array]:
    """Return a power of two that brings `magnitude` into float16's range, and its inverse."""
    exponent = lax.shift_right_logical(lax.bitcast_convert_type(magnitude, np.int32), np.int32(23)) & np.int32(0xFF)
    inverse = lax.max(exponent - np.int32(_MAX_EXPONENT), np.int32(1))
    biased = np.int32(254) - inverse, inverse
    scale, inverse = (lax.bitcast_convert_type(lax.shift_left(field, np.int32(23)), np.float32) for field in biased)
    return scale, inverse


def pack_matrix(matrix: Array, result_tile_count: int, term_count: int) -> tuple[Array, Array]:
    """Return the fragments of `matrix`, as (summed tile, result tile, thread, term, word), and the inverse scale."""
    scale, inverse = get_scales(abs(matrix).max())
    padding = (0, 8 * result_tile_count - len(matrix)), (0, -len(matrix) % 16)
    scaled = jnp.pad(matrix * scale, padding)
    high = lax.reduce_precision(scaled, exponent_bits=5, mantissa_bits=10)
    terms = jnp.stack([high, scaled - high][:term_count]).astype(jnp.float16)
    # Rows are (tile n, slot c, thread a), and columns are (tile k, word w, element e, thread q).
    tiled = terms.reshape(term_count, result_tile_count, 2, QUAD_SIZE, -1, 2, 2, QUAD_SIZE)
    return lax.bitcast_convert_type(jnp.einsum("tncakweq->knacqtwe", tiled), np.int32), inverse


def load_fragments(
    threads: Threads, ref: Buffer, first_thread: Array, tiles: np.ndarray, term_count: int
) -> list[Array]:
    """Load each term's right operands for `tiles`. `first_thread` is the index of this thread's fragment 0."""
    word_count = 2 * term_count
    index = threads.add_offsets(first_thread * np.int32(word_count), tiles * WARP_SIZE * word_count)
    words = threads.load(ref, index, word_count)
    return [threads.rearrange(lambda array, i=i: array[..., i : i + 2], words) for i in range(0, word_count, 2)]


def split_slots(threads: Threads, x: Array) -> tuple[Array, Array]:
    """Split scaled registers into high and low float16 terms, with slots 2i and 2i + 1 packed in word i."""
    bits = lax.bitcast_convert_type(x, np.int32) & np.int32(-(2**13))
    high = lax.bitcast_convert_type(bits, np.float32)

    def pack_term(term: Array) -> Array:
        padded = pad_registers(threads, term, (len(term) + -len(term) % 4, *term.shape[1:-1]))
        return threads.pack_float16_pair(*(threads.rearrange(lambda array, i=i: array[i::2], padded) for i in (0, 1)))

    return pack_term(high), pack_term(x - high)


def pad_registers(threads: Threads, x: Array, shape: tuple[int, ...]) -> Array:
    """Pad the registers of each thread with trailing zeros to `shape`."""

    def pad_indices(array: np.ndarray, zero: np.ndarray) -> np.ndarray:
        return np.pad(array, [(0, count) for count in np.subtract(shape, array.shape)], constant_values=zero)

    return threads.rearrange(pad_indices, x, threads.fill((), 0, x.dtype))

"""Host callbacks from traced code that preserve float64 values, at any precision of the trace and of the device.

JAX would round a float64 argument to its current precision, so each array is passed as its bits, in 32-bit words.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, PyTree, UInt32


def pack_words(array: Array | np.ndarray) -> UInt32[Array | np.ndarray, "... parts words"]:
    """Return the bits of the real and imaginary parts of a float or complex `array`. They have no derivative."""
    if not isinstance(array, jax.Array):
        parts = np.stack([array.real, array.imag] if np.iscomplexobj(array) else [array], -1)
        return np.ascontiguousarray(parts)[..., None].view(np.uint32)
    constant = lax.stop_gradient(array)
    stacked = jnp.stack([constant.real, constant.imag] if jnp.iscomplexobj(constant) else [constant], -1)
    stacked = stacked.astype(jnp.promote_types(stacked.dtype, jnp.float32))
    return lax.bitcast_convert_type(stacked, jnp.uint32).reshape(*stacked.shape, stacked.dtype.itemsize // 4)


def call_on_host(
    function: Callable[..., tuple[np.ndarray, ...]], shapes: list[tuple[int, ...]], dtype: DTypeLike, *packed: PyTree
) -> list[Array]:
    """Call the pure NumPy `function` on pytrees of `pack_words` results, and return its real results in `dtype`.

    `function` receives float64 or complex128 arrays with one leading batch axis, which merges the axes of enclosing
    `vmap`s. `shapes` are the shapes of its results without that axis.
    """
    leaves, structure = jax.tree.flatten(packed)
    ranks, word_count = [leaf.ndim for leaf in leaves], np.dtype(dtype).itemsize // 4

    def callback(*word_arrays: Array) -> list[np.ndarray]:
        batch_shape = word_arrays[0].shape[: word_arrays[0].ndim - ranks[0]]
        arrays = [_unpack_words(np.asarray(words)) for words in word_arrays]
        arrays = [array.reshape(int(np.prod(batch_shape)), *array.shape[len(batch_shape) :]) for array in arrays]
        with np.errstate(all="ignore"):
            outputs = function(*jax.tree.unflatten(structure, arrays))
            results = [np.ascontiguousarray(output, dtype) for output in outputs]
        return [result.view(np.uint32).reshape(*batch_shape, *result.shape[1:], word_count) for result in results]

    result_types = [jax.ShapeDtypeStruct((*shape, word_count), np.uint32) for shape in shapes]
    packed_results = jax.pure_callback(callback, result_types, *leaves, vmap_method="broadcast_all")
    return [lax.bitcast_convert_type(words, dtype).reshape(words.shape[:-1]) for words in packed_results]


def _unpack_words(words: np.ndarray) -> np.ndarray:
    """Invert `pack_words`, and return a float64 or complex128 array."""
    parts: np.ndarray = np.ascontiguousarray(words).view(np.float32 if words.shape[-1] == 1 else np.float64)[..., 0]
    return parts.astype(np.float64).view(np.complex128 if parts.shape[-1] == 2 else np.float64)[..., 0]

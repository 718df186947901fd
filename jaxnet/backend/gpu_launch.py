"""The launch of a per-thread kernel on a GPU or in Pallas's interpreter."""

from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxnet.backend.gpu_threads import WARPGROUP_SIZE, Buffer, InterpretedThreads

_import_error: Exception | None = None
try:
    from jax.experimental.pallas import mosaic_gpu as plgpu

    from jaxnet.backend.device_threads import DeviceThreads
except (ImportError, AttributeError) as error:
    _import_error = error


def launch_kernel(
    body: Callable[..., None],
    inputs: Sequence[Array],
    outputs: Sequence[jax.ShapeDtypeStruct],
    scratch: jax.ShapeDtypeStruct,
    block_count: int,
    thread_count: int,
    interpret: bool,
) -> Sequence[Array]:
    """Run `body(threads, block_index, inputs, outputs, scratch)` in each block. All arrays are flat.

    `scratch` is shared memory. The interpreter runs a block's threads in lockstep, as one Pallas thread.
    Raises `NotImplementedError` if Mosaic GPU cannot be imported, so that the caller can fall back to XLA.
    """
    if _import_error:
        raise NotImplementedError(f"Mosaic GPU is unavailable in JAX {jax.__version__}: {_import_error}")

    def persistent_kernel(*refs: jax.Ref) -> None:
        sources: Sequence[Buffer] = refs[: len(inputs)]
        destinations: Sequence[object] = refs[len(inputs) : -1]
        threads = InterpretedThreads(thread_count) if interpret else DeviceThreads()
        if interpret:  # each access to a reference is a callback, so the inputs are read once
            sources = [_from_words(ref[...], array.dtype) for ref, array in zip(sources, inputs, strict=True)]
            destinations = list(map(_WordReference, refs[len(inputs) : -1], outputs, strict=True))
        body(threads, lax.axis_index("block"), sources, destinations, refs[-1])

    convert = _to_words if interpret else lambda array: array
    results = plgpu.kernel(
        persistent_kernel,
        out_type=tuple(jax.eval_shape(convert, output) for output in outputs),
        scratch_types=[plgpu.SMEM(scratch.shape, scratch.dtype)],
        grid=(block_count,),
        grid_names=("block",),
        num_threads=1 if interpret else thread_count // WARPGROUP_SIZE,
        thread_name="warpgroup",
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
        interpret=plgpu.InterpretGPUParams() if interpret else None,
    )(*map(convert, inputs))
    return [_from_words(result, output.dtype) for result, output in zip(results, outputs, strict=True)]


def _to_words(array: Array) -> Array:
    """View a 64-bit `array` as uint32, since the interpreter's callbacks may run in threads without 64-bit types."""
    return array.view(np.uint32) if array.dtype.itemsize == 8 else array


def _from_words(words: Array, dtype: DTypeLike) -> Array:
    return words if words.dtype == dtype else words.view(dtype)


class _WordReference:
    """A view with type `array_type` of a reference to `_to_words` data. Only the whole array is read or written."""

    def __init__(self, ref: jax.Ref, array_type: jax.ShapeDtypeStruct) -> None:
        self._ref, self.shape, self.dtype = ref, array_type.shape, array_type.dtype

    def __getitem__(self, _: object) -> Array:
        return _from_words(self._ref[...], self.dtype)

    def __setitem__(self, _: object, value: Array) -> None:
        self._ref[...] = _to_words(value)

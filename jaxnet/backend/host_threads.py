"""Passes over large host arrays, in blocks that fit in a core's cache and that run in parallel threads."""

import contextvars
import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

_BLOCK_ELEMENTS = 2**17
_MIN_THREADED_BLOCKS = 8
_XLA_ALIGNMENT = 64  # in bytes
_MAX_THREADS = 4  # more threads would contend for the GIL and for memory bandwidth


def split_rows(row_count: int, row_length: int) -> list[slice]:
    """Return consecutive slices of `row_count` rows, each with at least one row and about `_BLOCK_ELEMENTS` entries."""
    block_size = max(_BLOCK_ELEMENTS // max(row_length, 1), 1)
    return [slice(start, min(start + block_size, row_count)) for start in range(0, row_count, block_size)]


def map_row_blocks[Output](function: Callable[[slice], Output], row_count: int, row_length: int) -> list[Output]:
    """Return `function(rows)` for each slice of `split_rows`. The slices do not depend on the number of threads.

    A NumPy expression on a whole matrix allocates a matrix for each intermediate result, and the page faults take
    several times as long as the arithmetic.
    """
    blocks = split_rows(row_count, row_length)
    if len(blocks) < _MIN_THREADED_BLOCKS:
        return [function(rows) for rows in blocks]
    context = contextvars.copy_context()  # for `np.errstate`
    with ThreadPoolExecutor(min(os.process_cpu_count() or 1, _MAX_THREADS), "jaxnet") as pool:
        return list(pool.map(lambda rows: context.copy().run(function, rows), blocks))


def map_array_blocks[Output](function: Callable[[np.ndarray], Output], array: np.ndarray) -> list[Output]:
    """Return `function(block)` for each block of rows of `array`. A block is a view, so `function` may write to it."""
    return map_row_blocks(lambda rows: function(array[rows]), len(array), array[:1].size)


def allocate_aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Return an uninitialized array that XLA's CPU client can use without a copy."""
    byte_count = math.prod(shape) * dtype.itemsize
    buffer = np.empty(byte_count + _XLA_ALIGNMENT, np.uint8)
    return buffer[-buffer.ctypes.data % _XLA_ALIGNMENT :][:byte_count].view(dtype).reshape(shape)


def convert_large_array(leaf: object, dtype: np.dtype) -> object:
    """Return a large NumPy float array in `dtype`, aligned if that takes a copy, and any other `leaf` unchanged."""
    if type(leaf) is not np.ndarray or leaf.dtype.kind != "f" or leaf.size < _BLOCK_ELEMENTS * _MIN_THREADED_BLOCKS:
        return leaf
    if leaf.dtype == dtype:
        return leaf
    converted = allocate_aligned(leaf.shape, dtype)
    with np.errstate(over="ignore"):  # a huge cost that marks a missing edge may overflow to infinity
        map_row_blocks(lambda rows: np.copyto(converted[rows], leaf[rows]), len(leaf), leaf[0].size)
    return converted

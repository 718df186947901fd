"""Operations on registers: within each thread, and between the threads of a block through shared memory."""

import functools
import math

import numpy as np
from jax import lax
from jaxtyping import Array

from jaxnet.backend.gpu_threads import Threads
from jaxnet.engine.gpu.decompositions import UnsupportedError
from jaxnet.engine.gpu.layout import Axes, Combine, RegisterArray, ThreadBlock

_LOADS_IN_FLIGHT = 16  # each takes a register
_MAX_REGISTERS = 1024  # of one value in one thread


def divmod_unsigned(index: Array, divisor: int) -> tuple[Array, Array]:
    """Return `divmod` of non-negative integers, without the corrections for negative ones."""
    return lax.div(index, np.int32(divisor)), lax.rem(index, np.int32(divisor))


def broadcast_registers(threads: Threads, x: RegisterArray, axes: Axes, shape: tuple[int, ...]) -> Array:
    """Return the registers of `x`, broadcast to the register shape `shape` with the distribution `axes`."""
    is_compatible = all(
        actual == axis or (actual is None and length == 1)
        for actual, axis, length in zip(x.axes, axes, x.registers.shape, strict=False)
    )
    distributed = list(filter(None, axes))
    if not is_compatible or len(set(distributed)) < len(distributed):
        raise UnsupportedError("the equations couple neurons other than by a sum, a cyclic shift or a matrix product")
    if math.prod(shape) > _MAX_REGISTERS:
        raise UnsupportedError(f"one thread would hold an array of {math.prod(shape):,} elements")
    return threads.broadcast(x.registers, shape)


def reduce_registers(threads: Threads, combine: Combine, registers: Array, dimension: int) -> Array:
    """Reduce the register axis `dimension` within each thread, by pairwise applications of `combine`."""

    def take_slots(registers: Array, indices: int | list[int] | np.ndarray) -> Array:
        return threads.rearrange(functools.partial(np.take, indices=indices, axis=dimension), registers)

    while (length := registers.shape[dimension]) > 1:
        half = np.arange(length // 2)
        combined = combine(take_slots(registers, half), take_slots(registers, half + len(half)))
        if length % 2:
            last = take_slots(registers, [-1])
            combined = threads.rearrange(lambda *parts: np.concatenate(parts, dimension), combined, last)
        registers = combined
    return take_slots(registers, 0)


class RegisterExchange:
    """An exchange of float32 registers in double-buffered shared memory, which needs one barrier for each use.

    A thread passes at most `row_count` registers at once. An idle thread may read `overrun` threads past the last one.
    """

    def __init__(self, thread_count: int, row_count: int, overrun: int = 0) -> None:
        self._row_length = thread_count + 4  # the padding avoids bank conflicts within a column
        self._row_count, self._use_count = row_count, 0
        self.length = 2 * row_count * self._row_length + overrun

    def receive_registers(self, block: ThreadBlock, registers: Array, source_index: Array) -> Array:
        """Return the `registers` of the thread `source_index`."""
        rows = self._store_rows(block, registers)
        return block.threads.load(block.scratch, block.threads.add_offsets(source_index, rows))

    def all_reduce(
        self, block: ThreadBlock, combine: Combine, partial: Array, member: Array, count: int, stride: int
    ) -> Array:
        """Combine `partial` over each group of `count` threads, `stride` apart. `member` is the index in the group."""
        threads, first = block.threads, block.coordinates.thread - member * np.int32(stride)
        rows = self._store_rows(block, partial)
        # Member m reduces the registers m, m + count, ..., and then every member reads every result.
        pass_results = []
        for first_row in range(0, rows.size, count):
            row = lax.min(member + np.int32(first_row), np.int32(rows.size - 1))
            start, totals = first + row * np.int32(self._row_length), []
            for members in np.array_split(np.arange(count), -(-count // _LOADS_IN_FLIGHT)):
                loaded = threads.load(block.scratch, threads.add_offsets(start, rows.flat[0] + stride * members))
                totals.append(reduce_registers(threads, combine, loaded, 0))
            pass_results.append(functools.reduce(combine, totals))
        results = threads.rearrange(lambda *parts: np.stack(parts), *pass_results)
        result_rows = self._store_rows(block, results)
        pass_index, owner = np.divmod(np.arange(rows.size).reshape(rows.shape), count)
        return threads.load(block.scratch, threads.add_offsets(first, result_rows[pass_index] + stride * owner))

    def finish_step(self, block: ThreadBlock) -> None:
        """Add a barrier after an odd number of exchanges, so that the next step can begin with the first buffer."""
        if self._use_count % 2:
            block.threads.synchronize()
        self._use_count = 0

    def _store_rows(self, block: ThreadBlock, registers: Array) -> np.ndarray:
        """Store each register in a row of the next buffer, and return the rows' offsets."""
        shape = registers.shape[:-1]
        if registers.dtype != np.float32 or math.prod(shape) > self._row_count:
            raise UnsupportedError(
                f"the equations exchange {registers.dtype} registers of shape {shape} between threads, "
                f"which can exchange at most {self._row_count} of float32"
            )
        first_row = self._use_count % 2 * self._row_count
        rows = (first_row + np.arange(math.prod(shape)).reshape(shape)) * self._row_length
        self._use_count += 1
        block.threads.store(block.scratch, block.threads.add_offsets(block.coordinates.thread, rows), registers)
        block.threads.synchronize()
        return rows

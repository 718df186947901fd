"""The layout for dense couplings: a block holds eight restarts, and each of its warps a range of their spins.

The outputs pass through shared memory. A tensor-core tile has the eight restarts' high terms in its upper rows and
their low terms in its lower ones, and the weights stream from the L2 cache at each step.
"""

import numpy as np
from jax import lax
from jaxtyping import Array

from jaxnet.backend.gpu_threads import WARP_SIZE, Buffer
from jaxnet.engine.gpu import tensor_cores
from jaxnet.engine.gpu.decompositions import UnsupportedError
from jaxnet.engine.gpu.layout import Axes, Axis, Combine, Layout, RegisterArray, Span, ThreadBlock, ThreadCoordinates
from jaxnet.engine.gpu.registers import RegisterExchange, broadcast_registers, divmod_unsigned, reduce_registers
from jaxnet.engine.gpu.tensor_cores import QUAD_SIZE

SPIN_COUNTS = range(2, 2049)

# Every block reads all weights at each step. Beyond this many spins, one matrix product for the whole batch is faster.
_MAX_DEFAULT_SPINS = 512


class DenseSpinLayout(Layout):
    name = "dense spins"
    trajectory_count = WARP_SIZE // QUAD_SIZE

    def __init__(self, spin_count: int, has_exact_weights: bool) -> None:
        """With `has_exact_weights`, every weight is exact in float16, so that the matrix needs no low term."""
        self.size, self.is_default = spin_count, spin_count <= _MAX_DEFAULT_SPINS
        self.thread_count = 128 if spin_count <= 128 else 256 if spin_count <= 256 else 512
        self._warp_count, self._term_count = self.thread_count // WARP_SIZE, 1 if has_exact_weights else 2
        self._tiles_per_warp = -(-spin_count // (16 * self._warp_count))  # of the summed axis
        self._spins = Axis("spins", 4 * self._tiles_per_warp, 0, QUAD_SIZE)
        self._result_tile_count = 2 * self._tiles_per_warp * self._warp_count
        self._exchange = RegisterExchange(self.thread_count, 1)
        self.scratch_shape = self._exchange.length + self.thread_count * self._spins.slot_count, np.float32

    def get_coordinates(self, index: Array) -> ThreadCoordinates:
        warp, lane = divmod_unsigned(index, WARP_SIZE)
        restart, member = divmod_unsigned(lane, QUAD_SIZE)
        start = warp * np.int32(QUAD_SIZE * self._spins.slot_count) + member
        count = divmod_unsigned(np.int32(self.size + QUAD_SIZE - 1) - start, QUAD_SIZE)[0]
        return ThreadCoordinates(index, restart, {self._spins: Span(start, count)})

    def get_axes(self, shape: tuple[int, ...]) -> Axes:
        first = shape.index(self.size) if self.size in shape else None
        return tuple(self._spins if i == first else None for i in range(len(shape)))

    def pack_matrix(self, matrix: Array) -> tuple[Array, Array]:
        return tensor_cores.pack_matrix(matrix, self._result_tile_count, self._term_count)

    def multiply_matrix(self, block: ThreadBlock, fragments: Buffer, factor: Array, x: RegisterArray) -> RegisterArray:
        threads, slot_count = block.threads, self._spins.slot_count
        if x.shape[1:] not in ((), (1,)):
            raise UnsupportedError("the equations multiply a matrix by something other than the vector of spins")
        shape, axes = (slot_count, *x.shape[1:]), (self._spins, *(None for _ in x.axes[1:]))
        spins = RegisterArray(broadcast_registers(threads, x, axes, shape), axes)
        outputs = threads.rearrange(np.ravel, block.mask_padding(spins, 0, 0))
        magnitude = self.reduce_axis(block, self._spins, lax.max, reduce_registers(threads, lax.max, abs(outputs), 0))
        scale, inverse = tensor_cores.get_scales(magnitude)
        terms = tensor_cores.split_slots(threads, outputs * threads.broadcast(scale, (slot_count,)))
        words = threads.rearrange(lambda *terms: np.stack(terms, -1).reshape(-1, 4), *terms)

        # The barriers of the reduction above separate these stores from the loads of the previous product.
        warp, lane = divmod_unsigned(block.coordinates.thread, WARP_SIZE)
        tile_length, first_word = 4 * WARP_SIZE, np.int32(self._exchange.length) + lane * np.int32(4)
        warp_tiles = first_word + warp * np.int32(self._tiles_per_warp * tile_length)
        index = threads.add_offsets(warp_tiles, tile_length * np.arange(len(words))[:, None] + np.arange(4))
        threads.store(block.scratch, index, lax.bitcast_convert_type(words, np.float32))
        threads.synchronize()
        result_tiles = np.arange(slot_count // 2)[None]

        def add_tile(tile: Array, product: Array) -> Array:
            index = threads.add_offsets(first_word + tile * np.int32(tile_length), np.zeros((1, 1), int))
            left = lax.bitcast_convert_type(threads.load(block.scratch, index, 4), np.int32)
            first_tile = tile * np.int32(self._result_tile_count) + warp * np.int32(result_tiles.size)
            first_thread = first_tile * np.int32(WARP_SIZE) + lane
            for right in tensor_cores.load_fragments(threads, fragments, first_thread, result_tiles, self._term_count):
                product = threads.multiply_tiles(product, left, right)
            return product

        zeros = threads.fill((*result_tiles.shape, 4), 0, np.float32)
        product = lax.fori_loop(np.int32(0), np.int32(-(-self.size // 16)), add_tile, zeros)
        high, low = (threads.rearrange(lambda a, i=i: a[..., i : i + 2].reshape(shape), product) for i in (0, 2))
        return RegisterArray((high + low) * threads.broadcast(inverse * factor, shape), axes)

    def reduce_axis(self, block: ThreadBlock, axis: Axis, combine: Combine, partial: Array) -> Array:
        partial = tensor_cores.reduce_quad(block.threads, combine, partial)
        warp = divmod_unsigned(block.coordinates.thread, WARP_SIZE)[0]
        return self._exchange.all_reduce(block, combine, partial, warp, self._warp_count, WARP_SIZE)

    def finish_step(self, block: ThreadBlock) -> None:
        self._exchange.finish_step(block)

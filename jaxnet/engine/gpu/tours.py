"""The layout for tours: a quad of threads holds all cities at a few consecutive positions of one restart.

Sums over cities then stay within the quad, and most neighbors in the tour lie in the same thread. Outputs multiply
the distances on tensor cores, directly from the registers.
"""

import functools

import numpy as np
from jax import lax
from jaxtyping import Array

from jaxnet.backend.gpu_threads import WARP_SIZE, Buffer
from jaxnet.engine.gpu import tensor_cores
from jaxnet.engine.gpu.decompositions import UnsupportedError
from jaxnet.engine.gpu.layout import Axes, Axis, Combine, Layout, RegisterArray, Span, ThreadBlock, ThreadCoordinates
from jaxnet.engine.gpu.registers import RegisterExchange, broadcast_registers, divmod_unsigned, reduce_registers
from jaxnet.engine.gpu.tensor_cores import QUAD_SIZE
from jaxnet.problems.tsp.encoding import TourGrid

CITY_COUNTS = range(3, 129)

_MAX_NEURONS = 40  # in one thread, unless two positions alone have more


class TourLayout(Layout):
    name = "tours"

    def __init__(self, city_count: int) -> None:
        self.size = n = city_count
        city_slots = -(-n // QUAD_SIZE)
        # Of one restart's `_quad_count` quads, those after the first `_full_quad_count` hold one position fewer.
        self._quad_count = -(-n // max(_MAX_NEURONS // city_slots // 2 * 2, 2))
        position_slots = -(-n // self._quad_count)
        self._full_quad_count = n - self._quad_count * (position_slots - 1)
        self._cities = Axis("cities", city_slots, n // QUAD_SIZE, QUAD_SIZE)
        self._positions = Axis("positions", position_slots, n // self._quad_count, 1)
        self._result_tile_count = -(-city_slots // 2)
        self.is_register_bound = city_slots * position_slots > _MAX_NEURONS
        restart_threads = QUAD_SIZE * self._quad_count
        self.thread_count = max((128, 256), key=lambda count: count // restart_threads / count)
        self.trajectory_count = self.thread_count // restart_threads
        # Idle threads act as one more restart, whose missing quads they also read.
        self._exchange = RegisterExchange(self.thread_count, city_slots, overrun=restart_threads)
        self.scratch_shape = self._exchange.length if self._quad_count > 1 else 1, np.float32

    def get_coordinates(self, index: Array) -> ThreadCoordinates:
        quad, member = divmod_unsigned(index, QUAD_SIZE)
        restart, quad = divmod_unsigned(quad, self._quad_count)
        slot_count, short_count = np.int32(self._positions.slot_count), quad - np.int32(self._full_quad_count)
        cities = Span(member, divmod_unsigned(np.int32(self.size + QUAD_SIZE - 1) - member, QUAD_SIZE)[0])
        first_position = quad * slot_count - lax.max(short_count, np.int32(0))
        positions = Span(first_position, slot_count - (short_count >= np.int32(0)).astype(np.int32))
        return ThreadCoordinates(index, restart, {self._cities: cities, self._positions: positions})

    def get_axes(self, shape: tuple[int, ...]) -> Axes:
        leading = (self._cities, self._positions)
        return tuple(leading[i] if i < 2 and length == self.size else None for i, length in enumerate(shape))

    def adapt_data(self, data: TourGrid) -> TourGrid:
        return data.with_separate_sums()

    def pack_matrix(self, matrix: Array) -> tuple[Array, Array]:
        return tensor_cores.pack_matrix(matrix, self._result_tile_count, term_count=2)

    def multiply_matrix(self, block: ThreadBlock, fragments: Buffer, factor: Array, x: RegisterArray) -> RegisterArray:
        threads, slots = block.threads, (self._cities.slot_count, self._positions.slot_count)
        if len(x.axes) != 2 or x.axes[1] is None:
            raise UnsupportedError("the equations multiply a matrix by something other than the grid of neurons")
        x = RegisterArray(broadcast_registers(threads, x, (self._cities, self._positions), slots), x.axes)
        x = RegisterArray(block.mask_padding(x, 0, 0), x.axes)
        outputs = block.mask_padding(x, 1, 0)
        magnitude = reduce_registers(threads, lax.max, threads.rearrange(np.ravel, abs(outputs)), 0)
        scale, inverse = tensor_cores.get_scales(tensor_cores.reduce_quad(threads, lax.max, magnitude))
        pair_count = -(-slots[1] // 2)
        padded = tensor_cores.pad_registers(threads, outputs, (slots[0], 2 * pair_count))

        def as_left_operand(words: np.ndarray) -> np.ndarray:
            """Arrange packed words so that a tile's two rows in each quad are two positions."""
            return words.reshape(2, pair_count, 2).transpose(1, 0, 2).reshape(pair_count, 1, 4)

        lane, tile_count = divmod_unsigned(block.coordinates.thread, WARP_SIZE)[1], self._result_tile_count

        def add_tile(tile: int, product: Array) -> Array:
            tile_slots = threads.rearrange(lambda array: array[4 * tile : 4 * tile + 4], padded)
            terms = tensor_cores.split_slots(threads, tile_slots * threads.broadcast(scale, tile_slots.shape[:-1]))
            high, low = (threads.rearrange(as_left_operand, term) for term in terms)
            tile_indices = tile * tile_count + np.arange(tile_count)[None]
            matrix_high, matrix_low = tensor_cores.load_fragments(threads, fragments, lane, tile_indices, term_count=2)
            for left, right in ((low, matrix_high), (high, matrix_low), (high, matrix_high)):
                product = threads.multiply_tiles(product, left, right)
            return product

        # With the summed axis outermost, only one tile of split outputs is live at a time.
        product = threads.fill((pair_count, tile_count, 4), 0, np.float32)
        for tile in range(-(-slots[0] // 4)):
            if self.is_register_bound:
                # The branch is always taken, since −1 is a pair of NaNs. It keeps the assembler from starting later
                # tiles early, which would spill.
                is_finite = fragments[tile] != np.int32(-1)
                product = lax.cond(is_finite, functools.partial(add_tile, tile), lambda unchanged: unchanged, product)
            else:
                product = add_tile(tile, product)

        def as_grid(product: np.ndarray) -> np.ndarray:
            by_city = product.reshape(pair_count, tile_count, 2, 2).transpose(1, 3, 0, 2).reshape(2 * tile_count, -1)
            return by_city[: slots[0], : slots[1]]

        return RegisterArray(threads.rearrange(as_grid, product) * threads.broadcast(inverse * factor, slots), x.axes)

    def reduce_axis(self, block: ThreadBlock, axis: Axis, combine: Combine, partial: Array) -> Array:
        if axis == self._cities:
            return tensor_cores.reduce_quad(block.threads, combine, partial)
        if self._quad_count == 1:
            return partial
        return self._exchange.all_reduce(block, combine, partial, self._get_quad(block), self._quad_count, QUAD_SIZE)

    def shift_axis(self, block: ThreadBlock, x: RegisterArray, dimension: int, offset: int) -> RegisterArray:
        if x.axes[dimension] != self._positions:
            return super().shift_axis(block, x, dimension, offset)
        threads, slot_count = block.threads, self._positions.slot_count
        slots = [threads.rearrange(lambda a, i=i: a.take(i, dimension), x.registers) for i in range(slot_count)]
        is_full = block.coordinates.spans[self._positions].length == np.int32(slot_count)
        is_full, is_uneven = threads.broadcast(is_full, slots[0].shape[:-1]), self._full_quad_count < self._quad_count
        if offset > 0:
            slots = [*slots[1:], self._receive_from_neighbor(block, slots[0], offset)]
            if is_uneven:
                slots[-2] = lax.select(is_full, slots[-2], slots[-1])
        else:
            last = lax.select(is_full, slots[-1], slots[-2]) if is_uneven else slots[-1]
            slots = [self._receive_from_neighbor(block, last, offset), *slots[:-1]]
        return RegisterArray(threads.rearrange(lambda *parts: np.stack(parts, dimension), *slots), x.axes)

    def finish_step(self, block: ThreadBlock) -> None:
        self._exchange.finish_step(block)

    def _get_quad(self, block: ThreadBlock) -> Array:
        """Return the index of each thread's quad within its restart."""
        return divmod_unsigned(divmod_unsigned(block.coordinates.thread, QUAD_SIZE)[0], self._quad_count)[1]

    def _receive_from_neighbor(self, block: ThreadBlock, registers: Array, offset: int) -> Array:
        """Return the `registers` of the same thread in the quad `offset` (±1) further in this restart."""
        if self._quad_count == 1:
            return registers
        index, quad = block.coordinates.thread, self._get_quad(block)
        neighbor = divmod_unsigned(quad + np.int32(self._quad_count + offset), self._quad_count)[1]
        return self._exchange.receive_registers(block, registers, index + (neighbor - quad) * np.int32(QUAD_SIZE))

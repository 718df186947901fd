"""`Threads` on a GPU, as MLIR operations and inline PTX."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils as mgpu_utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, gpu, llvm, math, vector
from jaxtyping import Array

from jaxnet.backend.gpu_threads import MATH_PRIMITIVES, WARPGROUP_SIZE, Buffer, Threads
from jaxnet.backend.internals import Primitive

if TYPE_CHECKING:
    from jax._src.pallas.mosaic_gpu.core import SomeLayout


def _emit_remainder(dividend: ir.Value, divisor: ir.Value) -> ir.Value:
    """Emit `fmod`, which Mosaic GPU cannot lower. It is exact if the float type can represent the integer quotient."""
    x, y, less = math.absf(dividend), math.absf(divisor), arith.CmpFPredicate.OLT
    remainder = math.fma(arith.negf(math.floor(arith.divf(x, y))), y, x)
    is_rounded_up = arith.cmpf(less, remainder, mgpu.c(0, x.type))
    remainder = arith.select(is_rounded_up, arith.addf(remainder, y), remainder)
    return math.copysign(arith.select(arith.cmpf(less, x, y), x, remainder), dividend)


# The MLIR operation for each of `MATH_PRIMITIVES`.
_MATH_OPERATIONS = {name: getattr(math, name) for name in MATH_PRIMITIVES - {"pow", "rem"}}
_MATH_OPERATIONS |= {"pow": math.powf, "rem": _emit_remainder}


class DeviceThreads(Threads):
    thread_axis_size = WARPGROUP_SIZE

    def pin_layout(self, value: Array) -> Array:
        return plgpu.layout_cast(value, _get_layout(value.shape))

    def get_thread_index(self) -> Array:
        emit_move = functools.partial(_emit_ptx, "mov.u32 $0, %tid.x;", np.int32, has_side_effects=True)
        return self._emit_inline(emit_move, (), np.int32)

    def select_registers(self, arrays: Sequence[Array], indices: np.ndarray) -> Array:
        def select_scalars(*registers: np.ndarray) -> np.ndarray:
            return np.concatenate([part.ravel() for part in registers])[indices]

        return self._emit_inline(select_scalars, indices.shape, arrays[0].dtype, *arrays)

    def add_offsets(self, base: Array, offsets: np.ndarray) -> Array:
        def emit_sums(base: np.ndarray) -> list[ir.Value]:
            start, flags = base.item(), arith.IntegerOverflowFlags.nsw
            return [arith.addi(start, mgpu.c(int(i), start.type), overflow_flags=flags) for i in offsets.flat]

        return self._emit_inline(emit_sums, offsets.shape, np.int32, base)

    def load(self, ref: Buffer, index: Array, vector_length: int | None = None) -> Array:
        length, shape = vector_length or 1, index.shape[:-1] + ((vector_length,) if vector_length else ())

        def emit_loads(memory: ir.Value, index: np.ndarray) -> list[ir.Value]:
            ir_type, alignment = ir.VectorType.get((length,), _get_ir_type(ref.dtype)), length * ref.dtype.itemsize
            vectors = [llvm.load(ir_type, address, alignment=alignment) for address in _emit_addresses(memory, index)]
            return [vector.extract(loaded, [], [i]) for loaded in vectors for i in range(length)]

        return self._emit_inline(emit_loads, shape, ref.dtype, index, ref=ref)

    def store(self, ref: Buffer, index: Array, value: Array, mask: Array | None = None) -> None:
        def emit_stores(memory: ir.Value, index: np.ndarray, value: np.ndarray, mask: np.ndarray) -> None:
            for address, element, is_stored in zip(_emit_addresses(memory, index), value.flat, mask.flat, strict=True):
                with mgpu.when(is_stored):
                    llvm.store(element, address)

        mask = self.fill(index.shape[:-1], True, bool) if mask is None else mask
        self._emit_inline(emit_stores, None, None, index, value, mask, ref=ref)

    def synchronize(self) -> None:
        self._emit_inline(gpu.barrier, None, None)

    def shuffle_xor(self, value: Array, bits: int) -> Array:
        instruction = f"shfl.sync.bfly.b32 $0, $1, {bits}, 31, 0xffffffff;"
        return self._map_ptx(instruction, np.float32, value, convergent=True)

    def pack_float16_pair(self, low: Array, high: Array) -> Array:
        return self._map_ptx("cvt.rn.f16x2.f32 $0, $2, $1;", np.int32, low, high)

    def multiply_tiles(self, accumulator: Array, left: Array, right: Array) -> Array:
        instruction = "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        instruction += "{$0,$1,$2,$3}, {$4,$5,$6,$7}, {$8,$9}, {$10,$11,$12,$13};"

        def emit_products(sums: np.ndarray, left: np.ndarray, right: np.ndarray) -> np.ndarray:
            for k, m, n in np.ndindex(len(right), *sums.shape[:2]):
                operands, types = (*left[m, k], *right[k, n], *sums[m, n]), [_get_ir_type(np.float32)] * 4
                sums[m, n] = mgpu_utils.inline_ptx(instruction, *operands, result_types=types, convergent=True)
            return sums

        return self._emit_inline(emit_products, accumulator.shape[:-1], np.float32, accumulator, left, right)

    def apply_math(self, primitive: Primitive, *operands: Array) -> Array:
        return self._map_registers(_MATH_OPERATIONS[primitive.name], operands[0].dtype, *operands)

    def compute_logistic2(self, x: Array) -> Array:
        power = self._map_ptx("ex2.approx.ftz.f32 $0, $1;", np.float32, x)
        return self._map_ptx("rcp.approx.ftz.f32 $0, $1;", np.float32, 1 + power)

    def _map_ptx(self, instruction: str, dtype: DTypeLike, *operands: Array, **options: bool) -> Array:
        """Apply the PTX `instruction`, whose result has type `dtype`, to each register of `operands`."""
        return self._map_registers(functools.partial(_emit_ptx, instruction, dtype, **options), dtype, *operands)

    def _map_registers(self, operation: Callable[..., ir.Value], dtype: DTypeLike, *operands: Array) -> Array:
        """Apply the scalar MLIR `operation`, whose result has type `dtype`, to each register of `operands`."""

        def emit_operations(*registers: np.ndarray) -> list[ir.Value]:
            return [operation(*scalars) for scalars in zip(*(part.flat for part in registers), strict=True)]

        return self._emit_inline(emit_operations, operands[0].shape[:-1], dtype, *operands)

    def _emit_inline(
        self,
        emit: Callable[..., object],
        shape: tuple[int, ...] | None,
        dtype: DTypeLike | None,
        *operands: Array,
        ref: Buffer | None = None,
    ) -> Array:
        """Call `emit` during lowering, with `ref` if given, and with an object array of MLIR scalars for each operand.

        `emit` returns the scalars of a result with register shape `shape`. If that is None, it only has side effects.
        """
        refs = () if ref is None else (ref,)
        types = [plgpu.RefType(write=shape is None) for _ in refs] + [_get_layout(array.shape) for array in operands]
        full_shape, result = (*(shape or ()), self.thread_axis_size), None
        if shape is not None:
            result = plgpu.ShapeDtypeStruct(full_shape, np.dtype(dtype), layout=_get_layout(full_shape))

        @plgpu.inline_mgpu(arg_types=tuple(types), return_type=result)
        def emit_registers(_: object, *arguments: mgpu.FragmentedArray) -> mgpu.FragmentedArray | None:
            scalars = emit(*arguments[: len(refs)], *map(_extract_scalars, arguments[len(refs) :]))
            if result is None:
                return None
            ir_type = ir.VectorType.get((1,), _get_ir_type(result.dtype))
            registers = [vector.broadcast(ir_type, scalar) for scalar in np.asarray(scalars, object).flat]
            return mgpu.FragmentedArray(
                _registers=np.fromiter(registers, object),
                _layout=result.layout.to_mgpu(),
                _is_signed=mgpu_utils.is_signed(result.dtype),
            )

        return emit_registers(*refs, *map(self.pin_layout, operands))


def _get_layout(shape: tuple[int, ...]) -> SomeLayout:
    """Return the layout that distributes the last axis of `shape` over the threads of a warpgroup."""
    return plgpu.Layout.WG_STRIDED(shape, vec_size=1)


def _get_ir_type(dtype: DTypeLike) -> ir.Type:
    return mgpu_utils.dtype_to_ir_type(np.dtype(dtype))


def _extract_scalars(array: mgpu.FragmentedArray) -> np.ndarray:
    """Return one thread's registers of `array` as an object array of MLIR scalars."""
    scalars = (vector.extract(register, [], [0]) for register in array.registers.flat)
    return np.fromiter(scalars, object).reshape(array.shape[:-1])


def _emit_addresses(memory: ir.Value, index: np.ndarray) -> list[ir.Value]:
    """Emit a pointer into the flat memref `memory` for each MLIR scalar in `index`."""
    start, element_type = mgpu_utils.memref_ptr(memory), ir.MemRefType(memory.type).element_type
    return [mgpu_utils.getelementptr(start, [offset], element_type) for offset in index.flat]


def _emit_ptx(instruction: str, dtype: DTypeLike, *operands: ir.Value, **options: bool) -> ir.Value:
    return mgpu_utils.inline_ptx(instruction, *operands, result_types=_get_ir_type(dtype), predicate=None, **options)

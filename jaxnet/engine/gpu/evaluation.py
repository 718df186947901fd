"""The evaluation of a staged program on the registers of a thread block."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import cast

import numpy as np
from jax import lax
from jaxtyping import Array

from jaxnet.backend.gpu_threads import MATH_PRIMITIVES, Threads
from jaxnet.backend.internals import Primitive
from jaxnet.engine.gpu.decompositions import UnsupportedError
from jaxnet.engine.gpu.layout import Combine, Layout, RegisterArray, ThreadBlock
from jaxnet.engine.gpu.registers import broadcast_registers, reduce_registers
from jaxnet.engine.gpu.staging import ELEMENTWISE, REDUCTIONS, Instruction, Invariant, Operand, StagedProgram

_BYTE_TYPES = np.dtype(np.int8), np.dtype(np.uint8)

# Each reduction's operation, and the value that padding must hold for it.
_REDUCERS: dict[str, tuple[Combine, float]] = {
    "reduce_and": (lax.bitwise_and, 1),
    "reduce_max": (lambda a, b: lax.max(a, b) if a.dtype.kind == "f" else lax.select(a > b, a, b), -math.inf),
    "reduce_min": (lambda a, b: lax.min(a, b) if a.dtype.kind == "f" else lax.select(a < b, a, b), math.inf),
    "reduce_or": (lax.bitwise_or, 0),
    "reduce_prod": (lax.mul, 1),
    "reduce_sum": (lax.add, 0),
}


@dataclasses.dataclass
class ProgramEvaluator:
    """An interpreter that emits the register operations of staged instructions for one thread `block`."""

    layout: Layout
    block: ThreadBlock
    get_invariant: Callable[[Invariant], RegisterArray]
    # Evaluates an instruction that the layout implements, given a function that reads its operands.
    run_collective: Callable[[Instruction, Callable[[Operand], RegisterArray]], RegisterArray]

    def run_program(self, program: StagedProgram, inputs: Sequence[RegisterArray]) -> list[RegisterArray]:
        """Evaluate the instructions of `program` on `inputs`, and return its outputs."""
        values: dict[Operand, RegisterArray] = dict(zip(program.inputs, inputs, strict=True))

        def read(operand: Operand) -> RegisterArray:
            if not isinstance(operand, Invariant):
                return values[operand]
            if not operand.is_literal:
                return self.get_invariant(operand)
            rank, literal = len(operand.shape), np.asarray(operand.value).flat[0] if operand.value.size else 0
            return RegisterArray(self.block.threads.fill((1,) * rank, literal, operand.dtype), (None,) * rank)

        for instruction in program.instructions:
            if 0 in instruction.result.shape:
                raise UnsupportedError("the equations compute an empty array")
            if instruction.name == "collective":
                values[instruction.result] = self.run_collective(instruction, read)
            else:
                values[instruction.result] = self._apply_instruction(instruction, list(map(read, instruction.operands)))
        return list(map(read, program.outputs))

    def _apply_instruction(self, instruction: Instruction, operands: list[RegisterArray]) -> RegisterArray:
        name, x = instruction.name, operands[0]
        if name in ELEMENTWISE:
            return self._apply_elementwise(instruction, operands)
        if name in REDUCTIONS:
            return self._apply_reduction(instruction, x)
        if name == "broadcast_in_dim":
            return self._move_axes(x, instruction.parameters["broadcast_dimensions"], len(instruction.result.shape))
        if name == "transpose":
            order = instruction.parameters["permutation"]
            registers = self.block.threads.rearrange(lambda array: array.transpose(order), x.registers)
            return RegisterArray(registers, tuple(x.axes[i] for i in order))
        if name == "take":
            return self._apply_take(instruction, operands, instruction.parameters["indices"])
        if instruction.parameters.get("dimensions") and name == "reshape":
            raise UnsupportedError("the equations reshape in an order that is not row-major")
        shape = instruction.result.shape
        return self._apply_take(instruction, operands, np.arange(math.prod(shape)).reshape(shape))

    def _apply_elementwise(self, instruction: Instruction, operands: list[RegisterArray]) -> RegisterArray:
        threads, rank = self.block.threads, len(instruction.result.shape)
        operands = [item if item.axes else self._move_axes(item, (), rank) for item in operands]
        axes = tuple(next(filter(None, group), None) for group in zip(*(item.axes for item in operands), strict=True))
        lengths = zip(*(item.shape for item in operands), strict=True)
        shape = tuple(axis.slot_count if axis else max(group) for axis, group in zip(axes, lengths, strict=True))
        registers = [broadcast_registers(threads, item, axes, shape) for item in operands]
        primitive = cast("Primitive", instruction.primitive)
        if instruction.name in MATH_PRIMITIVES and registers[0].dtype.kind == "f":
            return RegisterArray(threads.apply_math(primitive, *registers), axes)
        if instruction.name == "tanh" and any(axes) and registers[0].dtype == np.float32:
            return RegisterArray(compute_tanh(threads, registers[0]), axes)
        if any(item.dtype in _BYTE_TYPES for item in registers):  # Pallas has no arithmetic on them
            if instruction.name in ("bitcast_convert_type", "shift_right_logical"):
                raise UnsupportedError(f"the equations apply `{instruction.name}` to 8-bit integers")
            registers = [item.astype(np.int32) if item.dtype in _BYTE_TYPES else item for item in registers]
        result = primitive.bind(*registers, **instruction.parameters).astype(instruction.result.dtype)
        if instruction.name == "sign" and result.dtype.kind == "f":  # Pallas gives NaN a sign, which hides divergence
            result = lax.select(registers[0] == registers[0], result, registers[0])
        return RegisterArray(result, axes)

    def _move_axes(self, x: RegisterArray, destinations: Sequence[int], rank: int) -> RegisterArray:
        """Return an array of `rank` axes in which axis i of `x` is axis `destinations[i]`. The others broadcast."""
        sources = {destination: source for source, destination in enumerate(destinations)}
        shape = [x.registers.shape[sources[i]] if i in sources else 1 for i in range(rank)]
        registers = self.block.threads.rearrange(lambda array: array.reshape(shape), x.registers)
        return RegisterArray(registers, tuple(x.axes[sources[i]] if i in sources else None for i in range(rank)))

    def _apply_take(self, take: Instruction, operands: list[RegisterArray], indices: np.ndarray) -> RegisterArray:
        """Evaluate a "take" as a reshape, as a cyclic shift by one, or as a selection among undistributed registers."""
        threads, shapes, x = self.block.threads, [operand.shape for operand in take.operands], operands[0]
        sources, destinations = ([i for i, n in enumerate(shape) if n != 1] for shape in (shapes[0], indices.shape))
        if len(operands) == 1 and [shapes[0][i] for i in sources] == [indices.shape[i] for i in destinations]:
            identity = np.arange(indices.size).reshape(indices.shape)
            squeezed = threads.rearrange(lambda array: array.reshape([x.shape[i] for i in sources]), x.registers)
            x = self._move_axes(RegisterArray(squeezed, tuple(x.axes[i] for i in sources)), destinations, indices.ndim)
            if np.array_equal(indices, identity):
                return x
            for dimension, offset in ((i, offset) for i in destinations if x.axes[i] for offset in (1, -1)):
                if np.array_equal(indices, np.roll(identity, -offset, dimension)):
                    return self.layout.shift_axis(self.block, x, dimension, offset)
        pairs = zip(operands, shapes, strict=True)
        registers = [broadcast_registers(threads, operand, (None,) * len(shape), shape) for operand, shape in pairs]
        return RegisterArray(threads.select_registers(registers, indices), (None,) * indices.ndim)

    def _apply_reduction(self, instruction: Instruction, x: RegisterArray) -> RegisterArray:
        (combine, identity), shape = _REDUCERS[instruction.name], instruction.operands[0].shape
        for dimension in sorted(instruction.parameters["axes"], reverse=True):
            axis = x.axes[dimension]
            if axis and x.registers.dtype != np.float32:
                raise UnsupportedError(f"the equations reduce values of type {x.registers.dtype} over the neurons")
            lengths = list(x.shape)
            lengths[dimension] = axis.slot_count if axis else shape[dimension]
            padded = RegisterArray(broadcast_registers(self.block.threads, x, x.axes, tuple(lengths)), x.axes)
            masked = self.block.mask_padding(padded, dimension, identity)
            registers = reduce_registers(self.block.threads, combine, masked, dimension)
            registers = self.layout.reduce_axis(self.block, axis, combine, registers) if axis else registers
            x = RegisterArray(registers, (*x.axes[:dimension], *x.axes[dimension + 1 :]))
        return x


def compute_tanh(threads: Threads, x: Array) -> Array:
    """Compute float32 tanh to 3e-7 absolute and 4e-6 relative error. CUDA's tanh would take a third of a step."""
    near_zero = x + x * (x * x * np.float32(-1 / 3))
    general = 1 - 2 * threads.compute_logistic2(x * np.float32(2 / math.log(2)))
    return lax.select(abs(x) < np.float32(1 / 16), near_zero, general)

"""The persistent kernel: load a batch's state once, run many steps on chip, and store it."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Bool, Int, PyTree

from jaxnet.backend import gpu_launch
from jaxnet.backend.gpu_threads import Buffer, Threads
from jaxnet.core.arrays import AnyArray
from jaxnet.engine.gpu import staging
from jaxnet.engine.gpu.evaluation import ProgramEvaluator
from jaxnet.engine.gpu.layout import Layout, RegisterArray, ThreadBlock
from jaxnet.engine.gpu.registers import broadcast_registers
from jaxnet.engine.gpu.staging import Instruction, Invariant, Operand, StagedProgram

# (batched, step index, carry) -> (carry, record). Arrays have a last axis over the trajectories.
type StepFn = Callable[[PyTree, Array, PyTree], tuple[PyTree, PyTree]]
type _Leaves = list[Array]  # the registers of each leaf of the carry


class PersistentKernel:
    """A kernel that runs `step` in blocks of steps, with `end_block` after each block, in one launch.

    `batched` holds the invariants that differ between trajectories, and `carry` the loop variables or their shapes.
    Construct it outside any loop, since the constructor evaluates and packs the invariants.
    """

    def __init__(
        self, layout: Layout, step: StepFn, end_block: StepFn | None, batched: PyTree, carry: PyTree, interpret: bool
    ) -> None:
        self._layout, self._interpret, self._has_block_end = layout, interpret, end_block is not None
        self._batch_size = jax.tree.leaves(carry)[0].shape[-1]
        variables = jax.ShapeDtypeStruct((), np.int32), staging.get_trajectory_shapes(carry)

        def stage_step(function: StepFn) -> tuple[StagedProgram, PyTree]:
            return staging.stage_function(lambda arrays, args: function(arrays, *args), batched, variables, layout.size)

        self._step, _ = stage_step(step)
        self._block_end, (_, self._record) = stage_step(end_block or (lambda _, __, carry: (carry, None)))
        programs, leaf_indices = [self._step, self._block_end], range(len(jax.tree.leaves(carry)))
        self._invariants = _PackedInvariants(layout, programs)
        # Leaves that neither program changes are not stored. Input 0 is the step index.
        self._changed = [i for i in leaf_indices if any(p.outputs[i] is not p.inputs[i + 1] for p in programs)]

    def __call__(
        self,
        step_index: Int[Array, ""],
        carry: PyTree,
        block_length: ArrayLike,
        block_count: ArrayLike = 1,
        slot_count: int = 1,
        active: Bool[Array, " batch"] | None = None,
    ) -> tuple[PyTree, PyTree]:
        """Return the carry after the steps, and a stack of `slot_count` records, of which `block_count` are written.

        A thread block without an `active` trajectory takes no step.
        """
        layout, (leaves, carry_tree) = self._layout, jax.tree.flatten(carry)
        grid_size = -(-self._batch_size // layout.trajectory_count)
        block_counts = jnp.full(grid_size, block_count, np.int32)
        if active is not None:
            padded = jnp.pad(active, (0, -len(active) % layout.trajectory_count))
            block_counts = jnp.where(padded.reshape(grid_size, -1).any(1), block_counts, 0)
        control = jnp.concatenate([jnp.stack([step_index, block_length]).astype(np.int32), block_counts])
        record_leaves, record_tree = jax.tree.flatten(self._record)
        records = [jax.ShapeDtypeStruct((slot_count, *x.shape[:-1], self._batch_size), x.dtype) for x in record_leaves]
        outputs = [*(leaves[i] for i in self._changed), *records]
        inputs = [control, *map(_flatten_for_memory, leaves), *self._invariants.arrays]
        flat_shapes = [jax.eval_shape(_flatten_for_memory, output) for output in outputs]
        scratch = jax.ShapeDtypeStruct(layout.scratch_shape[:1], layout.scratch_shape[1])
        stored = gpu_launch.launch_kernel(
            self._run_thread_block, inputs, flat_shapes, scratch, grid_size, layout.thread_count, self._interpret
        )
        results = [flat.reshape(like.shape).astype(like.dtype) for flat, like in zip(stored, outputs, strict=True)]
        for i, result in zip(self._changed, results, strict=False):
            leaves[i] = result
        return jax.tree.unflatten(carry_tree, leaves), jax.tree.unflatten(record_tree, results[len(self._changed) :])

    def _run_thread_block(
        self, threads: Threads, block_index: Array, inputs: Sequence[Buffer], outputs: Sequence[Buffer], scratch: Buffer
    ) -> None:
        """Load one thread block's trajectories, run all their steps, and store the leaves that changed."""
        layout, variables = self._layout, self._step.inputs[1:]
        control, carry_refs, invariant_refs = inputs[0], inputs[1 : len(variables) + 1], inputs[len(variables) + 1 :]
        memory = _GlobalMemory(layout, threads, block_index, self._batch_size)
        block = ThreadBlock(threads, memory.coordinates, scratch)
        evaluator = self._invariants.build_evaluator(block, memory, invariant_refs)
        axes = [layout.get_axes(variable.shape) for variable in variables]
        first_step, block_length = control[0], control[1]

        def run_program(program: StagedProgram, step: Array, carry: _Leaves) -> tuple[_Leaves, list[RegisterArray]]:
            step_index = RegisterArray(threads.pin_layout(lax.broadcast(step, (threads.thread_axis_size,))), ())
            values = list(map(RegisterArray, carry, axes, strict=True))
            results = evaluator.run_program(program, [step_index, *values])
            layout.finish_step(block)
            pairs = zip(results, values, strict=False)
            carry = [threads.pin_layout(broadcast_registers(threads, new, old.axes, old.shape)) for new, old in pairs]
            return carry, results[len(values) :]

        def run_steps(start: Array, stop: Array, carry: _Leaves) -> _Leaves:
            return lax.fori_loop(start, stop, lambda i, leaves: run_program(self._step, i, leaves)[0], carry)

        def run_block(block_number: Array, carry: _Leaves) -> _Leaves:
            start = first_step + block_number * block_length
            carry = run_steps(start, start + block_length, carry)
            carry, record = run_program(self._block_end, start + block_length, carry)
            refs, operands = outputs[len(self._changed) :], self._block_end.outputs[len(carry) :]
            for ref, value, operand in zip(refs, record, operands, strict=True):
                offset = block_number * np.int32(math.prod(operand.shape) * self._batch_size)
                memory.store(ref, value, operand.shape, offset)
            return carry

        carry = [memory.load(ref, x.shape, x.dtype).registers for ref, x in zip(carry_refs, variables, strict=True)]
        carry, block_count = list(map(threads.pin_layout, carry)), control[2 + block_index]
        if self._has_block_end:
            carry = lax.fori_loop(np.int32(0), block_count, run_block, carry)
        else:
            carry = run_steps(first_step, first_step + block_count * block_length, carry)
        # Addresses are computed again, or they would occupy registers throughout the loop.
        memory = _GlobalMemory(layout, threads, block_index, self._batch_size)
        for ref, i in zip(outputs, self._changed, strict=False):
            memory.store(ref, RegisterArray(carry[i], axes[i]), variables[i].shape)


class _GlobalMemory:
    """One block's loads and stores of arrays whose last axis runs over the batch."""

    def __init__(self, layout: Layout, threads: Threads, block_index: Array, batch_size: int) -> None:
        self.coordinates = layout.get_coordinates(threads.get_thread_index())
        self._layout, self._threads, self._batch_size = layout, threads, batch_size
        self._trajectory = block_index * np.int32(layout.trajectory_count) + self.coordinates.trajectory

    def load(
        self, ref: Buffer, shape: tuple[int, ...], dtype: DTypeLike, offset: int = 0, is_batched: bool = True
    ) -> RegisterArray:
        """Load an array. Padding slots and idle threads read an arbitrary element, which no result depends on."""
        index = self._get_indices(shape, np.int32(offset), is_batched)
        last = offset + math.prod(shape) * (self._batch_size if is_batched else 1) - 1
        registers = self._threads.load(ref, lax.min(index, np.int32(last)))
        return RegisterArray(registers != np.int32(0) if dtype == np.bool else registers, self._layout.get_axes(shape))

    def store(self, ref: Buffer, value: RegisterArray, shape: tuple[int, ...], offset: ArrayLike = 0) -> None:
        """Store `value` as an array of this `shape`, except from padding slots and idle threads."""
        threads, coordinates, axes = self._threads, self.coordinates, self._layout.get_axes(shape)
        index = self._get_indices(shape, jnp.int32(offset), True)
        slots = index.shape[:-1]
        is_used = coordinates.trajectory < np.int32(self._layout.trajectory_count)
        mask = threads.broadcast(is_used & (self._trajectory < np.int32(self._batch_size)), slots)
        for dimension, axis in enumerate(axes):
            mask &= coordinates.get_valid_slots(threads, axis, dimension, slots) if axis else True
        # Of the threads that hold the same element, the first stores it.
        for axis in (axis for axis in coordinates.spans if axis not in axes):
            mask &= threads.broadcast(coordinates.spans[axis].start == np.int32(0), slots)
        threads.store(ref, index, broadcast_registers(threads, value, axes, slots).astype(ref.dtype), mask)

    def _get_indices(self, shape: tuple[int, ...], offset: Array | np.int32, is_batched: bool) -> Array:
        """Return the flat index in global memory of each register of an array of this `shape`."""
        base = self._trajectory + offset if is_batched else self._threads.fill((), int(offset), np.int32)
        offsets = np.zeros((), int)
        for dimension, axis in enumerate(self._layout.get_axes(shape)):
            stride = math.prod(shape[dimension + 1 :]) * (self._batch_size if is_batched else 1)
            base += self.coordinates.spans[axis].start * np.int32(stride) if axis else np.int32(0)
            positions = axis.stride * np.arange(axis.slot_count) if axis else np.arange(shape[dimension])
            offsets = offsets[..., None] + stride * positions
        return self._threads.add_offsets(base, offsets)


class _PackedInvariants:
    """The invariants of `programs`, packed into one array for each dtype, since each array costs XLA a launch.

    Tables and matrices, which collective instructions read from memory at each step, stay separate arrays.
    """

    def __init__(self, layout: Layout, programs: list[StagedProgram]) -> None:
        self._layout = layout
        self.arrays: list[Array] = []
        self._tables: dict[Invariant, int] = {}
        self._factors: dict[Invariant, Invariant] = {}
        in_registers: dict[Invariant, None] = {}  # an ordered set
        for program in programs:
            for instruction in program.instructions:
                table_count = self._add_tables(instruction) if instruction.name == "collective" else 0
                in_registers |= dict.fromkeys(_select_loaded_invariants(instruction.operands[table_count:]))
            in_registers |= dict.fromkeys(_select_loaded_invariants(program.outputs))
        self._locations: dict[Invariant, tuple[int, int]] = {}  # an index into `arrays`, and an offset
        flat = {item: _flatten_for_memory(item.value) for item in [*in_registers, *self._factors.values()]}
        for dtype in dict.fromkeys(array.dtype for array in flat.values()):
            members = [item for item in flat if flat[item].dtype == dtype]
            for item, offset in zip(members, np.cumsum([0, *(flat[item].size for item in members)]), strict=False):
                self._locations[item] = len(self.arrays), int(offset)
            self.arrays.append(jnp.concatenate([flat[item] for item in members]))

    def build_evaluator(self, block: ThreadBlock, memory: _GlobalMemory, refs: Sequence[Buffer]) -> ProgramEvaluator:
        """Return an evaluator that keeps the invariants in registers, unless the layout is register-bound."""

        def load_invariant(invariant: Invariant) -> RegisterArray:
            array_index, offset = self._locations[invariant]
            return memory.load(refs[array_index], invariant.shape, invariant.dtype, offset, invariant.is_batched)

        loaded = {} if self._layout.is_register_bound else {item: load_invariant(item) for item in self._locations}
        get_invariant = load_invariant if self._layout.is_register_bound else loaded.__getitem__

        def run_collective(instruction: Instruction, read: Callable[[Operand], RegisterArray]) -> RegisterArray:
            count = instruction.parameters.get("table_count", 1)
            tables = [refs[self._tables[table]] for table in instruction.operands[:count]]  # type: ignore[index]
            operands = list(map(read, instruction.operands[count:]))
            if instruction.parameters["kind"] == "multiply":
                factor = get_invariant(self._factors[instruction.operands[0]])  # type: ignore[index]
                return self._layout.multiply_matrix(block, tables[0], factor.registers, operands[0])
            return instruction.parameters["implementation"](evaluator, tables, *operands)

        evaluator = ProgramEvaluator(self._layout, block, get_invariant, run_collective)
        return evaluator

    def _add_tables(self, instruction: Instruction) -> int:
        """Give each table operand of a collective a separate array, and return the number of those operands."""
        count = instruction.parameters.get("table_count", 1)
        for table in instruction.operands[:count]:
            assert isinstance(table, Invariant)
            if table not in self._tables:
                array = jnp.asarray(table.value)
                if instruction.parameters["kind"] == "multiply":
                    array, factor = self._layout.pack_matrix(array)
                    self._factors[table] = Invariant(factor)
                self._tables[table] = len(self.arrays)
                self.arrays.append(array.ravel())
        return count


def _select_loaded_invariants(operands: Sequence[Operand]) -> list[Invariant]:
    return [item for item in operands if isinstance(item, Invariant) and not item.is_literal]


def _flatten_for_memory(array: AnyArray) -> Array:
    return jnp.ravel(array).astype(np.int32 if array.dtype == bool else array.dtype)

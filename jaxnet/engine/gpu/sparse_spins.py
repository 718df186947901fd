"""The layout for sweeps over sparse graphs: a block keeps a few restarts' spins in shared memory, one byte each.

Its threads update the spins of one color class at once, with a barrier between classes.
"""

import functools
from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PyTree

from jaxnet.backend import internals
from jaxnet.backend.gpu_threads import Buffer
from jaxnet.engine.gpu.decompositions import UnsupportedError
from jaxnet.engine.gpu.evaluation import ProgramEvaluator
from jaxnet.engine.gpu.layout import Axes, Axis, Layout, RegisterArray, Span, ThreadCoordinates
from jaxnet.engine.gpu.registers import broadcast_registers, divmod_unsigned, reduce_registers
from jaxnet.engine.gpu.staging import StagedProgram, collective_p, stage_function
from jaxnet.networks.coloring import ColorClasses
from jaxnet.networks.discrete_hopfield import GroupedSpinEncoding
from jaxnet.problems.spin.couplings import UpdateRule

_MAX_SHARED_BYTES = 2**15 + 2**14
_MAX_THREADS = 1024
_MAX_SLOTS = 32  # spins that one thread holds between sweeps
_MIN_BLOCKS = 256  # blocks hold fewer restarts until there are this many, since a sweep's latency is then the cost
_NEIGHBOR_GROUP = 4  # neighbors that one vector load fetches
_MAX_UNROLLED_GROUPS = 4


class SparseSpinLayout(Layout):
    name = "sparse spins"

    def __init__(self, classes: ColorClasses, batch_size: int) -> None:
        self._class_count, degree, self._class_size = map(int, classes.neighbors.shape)
        self.size, padded_count = len(classes.sorted_indices), classes.members.size
        capacity = min(_MAX_SHARED_BYTES // padded_count, _MAX_SLOTS * _MAX_THREADS // self.size)
        if not capacity:
            raise UnsupportedError(f"{self.size:,} spins do not fit one block's shared memory")
        self.trajectory_count = 2 ** (min(max(batch_size // _MIN_BLOCKS, 1), capacity, 32).bit_length() - 1)
        required_threads = self.trajectory_count * max(self._class_size, -(-self.size // _MAX_SLOTS))
        self.thread_count = min(-(-required_threads // 128) * 128, _MAX_THREADS)
        self._worker_count = self.thread_count // self.trajectory_count  # threads of one restart
        slot_count = -(-self.size // self._worker_count)
        self._spins = Axis("spins", slot_count, self.size // self._worker_count, self._worker_count)
        self._group_count = -(-degree // _NEIGHBOR_GROUP)
        self._unrolled = max(count for count in range(1, _MAX_UNROLLED_GROUPS + 1) if self._group_count % count == 0)
        self.scratch_shape = padded_count * self.trajectory_count, np.int8

    def get_coordinates(self, index: Array) -> ThreadCoordinates:
        worker, restart = divmod_unsigned(index, self.trajectory_count)
        count = divmod_unsigned(np.int32(self.size + self._worker_count - 1) - worker, self._worker_count)[0]
        return ThreadCoordinates(index, restart, {self._spins: Span(worker, count)})

    def get_axes(self, shape: tuple[int, ...]) -> Axes:
        return tuple(self._spins if not i and length == self.size else None for i, length in enumerate(shape))

    def adapt_data(self, data: GroupedSpinEncoding) -> GroupedSpinEncoding:
        return eqx.tree_at(lambda data: data.color_classes, data, _OnChipClasses(data.color_classes, self))

    def stage_sweep(self, classes: ColorClasses, x: Array, update: UpdateRule) -> Array:
        """Bind the collective that replaces `classes.run_sweep(x, update)` in a traced step."""
        input_type = jnp.result_type(classes.weights)
        arguments = [jax.ShapeDtypeStruct((), dtype) for dtype in (np.uint32, np.int8, input_type)]
        # The rule's closure, such as this sweep's temperature, becomes operands of the sweep.
        closed = jax.make_jaxpr(update)(*arguments)
        closure = list(map(jnp.asarray, closed.consts))
        variables = [jax.ShapeDtypeStruct(value.shape, value.dtype) for value in closure] + arguments

        def apply_rule(_: None, values: list[Array]) -> list[Array]:
            return internals.eval_jaxpr(closed.jaxpr, values[: len(closure)], *values[len(closure) :])

        def as_groups(table: Array | np.ndarray) -> Array:
            """Reshape (classes, degree, size) to (classes, groups, size, neighbors of a group)."""
            padded = jnp.pad(table, ((0, 0), (0, -table.shape[1] % _NEIGHBOR_GROUP), (0, 0)))
            return padded.reshape(self._class_count, self._group_count, _NEIGHBOR_GROUP, -1).swapaxes(2, 3)

        sum_type = np.float32 if jnp.issubdtype(input_type, jnp.floating) else np.int32
        tables = (
            classes.sorted_indices.astype(np.int32) * np.int32(self.trajectory_count),
            classes.members,
            classes.thresholds.astype(sum_type),
            as_groups(classes.neighbors.astype(np.int32) * np.int32(self.trajectory_count)),
            as_groups(classes.weights.astype(sum_type)),
        )
        sweep = functools.partial(self._run_sweep, stage_function(apply_rule, None, variables)[0])
        parameters = {"kind": "sweep", "table_count": len(tables), "implementation": sweep}
        return collective_p.bind(*tables, x, *closure, out=jax.ShapeDtypeStruct(x.shape, x.dtype), **parameters)

    def _run_sweep(
        self, rule: StagedProgram, evaluator: ProgramEvaluator, tables: Sequence[Buffer], *operands: RegisterArray
    ) -> RegisterArray:
        """Update the spins in shared memory by `rule`, class by class. `operands` are the spins and its closure."""
        block, (x, *closure) = evaluator.block, operands
        threads, (addresses, members, thresholds, neighbors, weights) = block.threads, tables
        restart, worker = block.coordinates.trajectory, block.coordinates.spans[self._spins].start
        shape, axes = (self._spins.slot_count,), (self._spins,)

        def load_spin_addresses() -> Array:
            start = self.get_coordinates(threads.get_thread_index()).spans[self._spins].start
            spins = threads.add_offsets(start, self._worker_count * np.arange(shape[0]))
            return threads.load(addresses, lax.min(spins, np.int32(self.size - 1))) + threads.broadcast(restart, shape)

        def update_spins(color: Array, pass_index: Array) -> None:
            first_member = pass_index * np.int32(self._worker_count)
            member = lax.min(first_member + worker, np.int32(self._class_size - 1))
            spin = color * np.int32(self._class_size) + member

            def add_neighbors(iteration: Array, total: Array) -> Array:
                group = color * np.int32(self._group_count) + iteration * np.int32(self._unrolled)
                start = (group * np.int32(self._class_size) + member) * np.int32(_NEIGHBOR_GROUP)
                index = threads.add_offsets(start, np.arange(self._unrolled) * self._class_size * _NEIGHBOR_GROUP)
                sources = threads.load(neighbors, index, _NEIGHBOR_GROUP)
                activities = threads.load(block.scratch, sources + threads.broadcast(restart, sources.shape[:-1]))
                terms = threads.load(weights, index, _NEIGHBOR_GROUP) * activities.astype(np.int32).astype(total.dtype)
                return total + reduce_registers(threads, lax.add, threads.rearrange(np.ravel, terms), 0)

            iteration_count = np.int32(self._group_count // self._unrolled)
            total = lax.fori_loop(np.int32(0), iteration_count, add_neighbors, threads.fill((), 0, weights.dtype))
            address = spin * np.int32(self.trajectory_count) + restart
            local_field = (total - threads.load(thresholds, spin)).astype(rule.inputs[-1].dtype)
            arguments = threads.load(members, spin), threads.load(block.scratch, address), local_field
            (updated,) = evaluator.run_program(
                rule, [*closure, *(RegisterArray(argument, ()) for argument in arguments)]
            )
            is_member = first_member + worker < np.int32(self._class_size)
            threads.store(block.scratch, address, updated.registers, is_member)

        def update_class(color: Array, _: None) -> None:
            pass_count = np.int32(-(-self._class_size // self._worker_count))
            lax.fori_loop(np.int32(0), pass_count, lambda i, _: update_spins(color, i), None)
            threads.synchronize()

        is_valid = block.coordinates.get_valid_slots(threads, self._spins, 0, shape)
        threads.store(block.scratch, load_spin_addresses(), broadcast_registers(threads, x, axes, shape), is_valid)
        threads.synchronize()
        lax.fori_loop(np.int32(0), np.int32(self._class_count), update_class, None)
        return RegisterArray(threads.load(block.scratch, load_spin_addresses()), axes)


class _OnChipClasses(eqx.Module):
    """A substitute for a graph's `ColorClasses`, which stages a sweep as one collective of `layout`."""

    classes: PyTree
    layout: SparseSpinLayout = eqx.field(static=True)

    def run_sweep(self, x: Array, update: UpdateRule) -> Array:
        return self.layout.stage_sweep(self.classes, x, update)

"""The device loop. A block is a sequence of steps, and a segment is the blocks of one call."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Literal, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PyTree, ScalarLike

from jaxnet.backend.cpu_fusion import fuse_loop
from jaxnet.core.network import State
from jaxnet.engine.batch import Batch, SeededStarts, get_batch_size
from jaxnet.engine.observers import Carry, Observer, Stepper

_STATIC_STEPS = 16  # an accelerator synchronizes with the host at each iteration of a loop of unknown length


class LoopOptions(NamedTuple):
    """The compile-time options of the loop."""

    # "xla" is a plain loop, "fused" makes it one CPU kernel, and "accelerator" runs it in scans of static length.
    # "pallas" is a Pallas kernel, and "interpreter" runs that kernel on a CPU.
    backend: Literal["xla", "fused", "accelerator", "pallas", "interpreter"]
    slot_count: int = 1  # the length of a segment's record buffer
    tile_size: int | None = None  # a larger batch, which must be a multiple of it, runs each block tile by tile

    @property
    def is_interpreted(self) -> bool:
        return self.backend == "interpreter"

    @property
    def is_pallas(self) -> bool:
        return self.backend in ("pallas", "interpreter")


def start_batch[S](batch: Batch, observer: Observer[S], states: State | SeededStarts) -> Carry[S]:
    """Return the carry at step 0."""
    position = batch.init_position(states)
    return position, observer.init_state(batch, position)


def get_record[S](carry: Carry[S], batch: Batch, observer: Observer[S]) -> PyTree:
    """Return the record of a block that ends at `carry`."""
    return observer.end_block(batch, *carry)[1]


def run_segment(
    carry: Carry, batch: Batch, observer: Observer, block_count: ScalarLike, length: ScalarLike, options: LoopOptions
) -> tuple[Carry, PyTree]:
    """Run up to `block_count` blocks of `length` steps. Return the carry and a buffer of `slot_count` records."""
    if options.is_pallas and observer.can_run_in_kernel:
        return _import_launches().run_segment(carry, batch, observer, block_count, length, options)
    # The entire segment is one CPU kernel if `end_block` can be part of it. Otherwise each block is one.
    is_fused = options.backend == "fused" and observer.can_run_in_kernel
    run_steps = build_stepper(carry, batch, observer, options._replace(backend="xla") if is_fused else options)

    def cond_fn(loop_state: tuple[Array, Carry, PyTree]) -> Array:
        return (loop_state[0] < block_count) & observer.should_continue(carry, loop_state[1])

    def run_block(loop_state: tuple[Array, Carry, PyTree]) -> tuple[Array, Carry, PyTree]:
        block_index, current, records = loop_state
        position, observer_state = observer.run_block(batch, current, run_steps, length)
        observer_state, record = observer.end_block(batch, position, observer_state)
        index = observer.get_record_index(block_index, carry[0], position)
        write = functools.partial(lax.dynamic_update_index_in_dim, index=index, axis=0, allow_negative_indices=False)
        return block_index + 1, (position, observer_state), jax.tree.map(write, records, record)

    def run_blocks() -> tuple[Carry, PyTree]:
        shapes = jax.eval_shape(lambda: get_record(carry, batch, observer))
        records = jax.tree.map(lambda leaf: jnp.zeros((options.slot_count, *leaf.shape), leaf.dtype), shapes)
        return lax.while_loop(cond_fn, run_block, (jnp.int32(0), carry, records))[1:]

    return fuse_loop(run_blocks) if is_fused else run_blocks()


def build_stepper(example_carry: Carry, batch: Batch, observer: Observer, options: LoopOptions) -> Stepper:
    """Return a function of `(carry, count)` that takes `count` steps, without calling `end_block`."""
    if options.is_pallas:
        return _import_launches().build_stepper(example_carry, batch, observer, options)
    if options.tile_size and get_batch_size(example_carry[0][1]) > options.tile_size:
        return functools.partial(_run_tiles, batch, observer, options)

    def map_single_state(function: Callable[[Array, int], Array], carry: Carry) -> Carry:
        """Add or remove a batch axis of length 1, with which XLA would transpose the state in each step."""
        (step, current), observer_state = carry
        is_single = options.backend == "fused" and get_batch_size(example_carry[0][1]) == 1
        return ((step, jax.tree.map(lambda leaf: function(leaf, -1), current)), observer_state) if is_single else carry

    def take_step(carry: Carry) -> Carry:
        return map_single_state(jnp.squeeze, observer.take_step(batch, *map_single_state(jnp.expand_dims, carry)))

    def repeat_step(carry: Carry, count: ScalarLike) -> Carry:
        if isinstance(count, int):
            return lax.scan(lambda carry, _: (take_step(carry), None), carry, length=count)[0]
        if options.backend == "accelerator":
            count = cast(Array, count)
            carry = lax.fori_loop(0, count // _STATIC_STEPS, lambda _, carry: repeat_step(carry, _STATIC_STEPS), carry)
            count %= _STATIC_STEPS
        return lax.fori_loop(0, count, lambda _, carry: take_step(carry), carry)

    def run_fused_steps(carry: Carry, count: ScalarLike) -> Carry:
        squeezed = map_single_state(jnp.squeeze, carry)
        return map_single_state(jnp.expand_dims, fuse_loop(lambda: repeat_step(squeezed, count)))

    return run_fused_steps if options.backend == "fused" else repeat_step


def _run_tiles(batch: Batch, observer: Observer, options: LoopOptions, carry: Carry, count: ScalarLike) -> Carry:
    """Take `count` steps on each tile of consecutive trajectories in turn. A tile stays in a core's cache."""
    size, ((first_step, current), _) = cast(int, options.tile_size), carry

    def run_tile(index: Array, results: Carry) -> Carry:
        read = functools.partial(lax.dynamic_slice_in_dim, start_index=index * size, slice_size=size, axis=-1)
        write = functools.partial(lax.dynamic_update_slice_in_dim, start_index=index * size, axis=-1)
        (_, current), observer_state = results
        tile, tile_state, arrays = jax.tree.map(read, (current, observer_state, batch.get_batched_arrays()))
        tile_carry = (first_step, tile), tile_state
        run_steps = build_stepper(tile_carry, batch.with_batched_arrays(arrays), observer, options)
        (step, tile), tile_state = run_steps(tile_carry, count)
        return (step, jax.tree.map(write, current, tile)), jax.tree.map(write, observer_state, tile_state)

    return lax.fori_loop(0, get_batch_size(current) // size, run_tile, carry)


def _import_launches() -> ModuleType:
    from jaxnet.engine.gpu import launches  # imported lazily, because Pallas would slow every start-up

    return launches

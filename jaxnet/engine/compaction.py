"""Moving the active restarts of a batch into a smaller batch, so that the finished ones cost no more steps."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxnet.engine.batch import BatchedArrays, take_trajectories
from jaxnet.engine.restart_tracker import RestartCarry


def compact_batch(carry: RestartCarry, arrays: BatchedArrays, size: int) -> tuple[RestartCarry, BatchedArrays, Array]:
    """Gather the active restarts, padded to `size` with inactive ones. Return their carry, `arrays` and indices."""
    (step, current), tracker_state = carry
    active = tracker_state.active
    ranks = jnp.where(active, active.cumsum(), active.sum() + (~active).cumsum()) - 1
    indices = jnp.zeros(size, jnp.int32).at[ranks].set(jnp.arange(len(active), dtype=jnp.int32), mode="drop")
    current, tracker_state, arrays = take_trajectories((current, tracker_state, arrays), indices)
    return ((step, current), tracker_state), arrays, indices


def expand_batch(carry: RestartCarry, compacted: RestartCarry, indices: Int[Array, " size"]) -> RestartCarry:
    """Scatter the `compacted` restarts back into `carry` at `indices`."""
    trees = [(position[1], tracker_state) for position, tracker_state in (carry, compacted)]
    current, tracker_state = jax.tree.map(lambda old, new: old.at[..., indices].set(new, unique_indices=True), *trees)
    return (compacted[0][0], current), tracker_state

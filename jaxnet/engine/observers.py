"""The protocol by which a verb takes part in the device loop."""

from collections.abc import Callable
from typing import ClassVar, cast

import equinox as eqx
from jaxtyping import Array, Bool, Int, PyTree, ScalarLike

from jaxnet.core.rollout import StepCarry
from jaxnet.engine.batch import Batch

type Carry[S = PyTree] = tuple[StepCarry, S]  # the batch's position, and the observer's state
type Stepper = Callable[[Carry, ScalarLike], Carry]  # of a carry and a step count


class Observer[S = PyTree](eqx.Module):
    """The hooks that the loop calls, with a state of type `S`. The defaults step the batch and record nothing."""

    can_split_blocks: ClassVar[bool] = True  # whether an extra call of `end_block` leaves the results unchanged
    # Whether `take_step` and `end_block` treat each trajectory independently, so that a kernel can include them.
    # If not, `take_step` may only mask inactive trajectories, and each launch runs one block.
    can_run_in_kernel: ClassVar[bool] = True

    def init_state(self, batch: Batch, position: StepCarry) -> S:
        """Return the observer's state at the initial `position`."""
        return cast(S, None)

    def take_step(self, batch: Batch, position: StepCarry, observer_state: S) -> Carry[S]:
        return batch.take_step(position), observer_state

    def run_block(self, batch: Batch, carry: Carry[S], run_steps: Stepper, length: ScalarLike) -> Carry[S]:
        """Return the carry after a block of up to `length` steps, which `run_steps` takes."""
        return run_steps(carry, length)

    def end_block(self, batch: Batch, position: StepCarry, observer_state: S) -> tuple[S, PyTree]:
        """Return the updated observer state and the record of the block that ends at `position`."""
        return observer_state, None

    def drop_diagnostics(self, observer_state: S) -> PyTree:
        """Remove the statistics that no result depends on, so that they do not affect the choice of kernel."""
        return observer_state

    def get_active_mask(self, observer_state: S) -> Bool[Array, " batch"] | None:
        """Return the mask of the trajectories that still take steps, or None if all do."""
        return None

    def should_continue(self, initial: Carry[S], current: Carry[S]) -> Bool[Array, ""] | bool:
        """Return whether a segment that started at `initial` runs another block."""
        return True

    def get_record_index(self, block_index: Int[Array, ""], initial: StepCarry, current: StepCarry) -> Int[Array, ""]:
        """Return the index of this block's record in the record buffer of a segment that started at `initial`."""
        return block_index

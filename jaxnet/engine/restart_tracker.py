"""The device side of restarts: their observer, and the functions that start and run a batch."""

import functools
import math
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree, ScalarLike, Shaped

from jaxnet.core.arrays import AnyArray
from jaxnet.core.capabilities import SupportsNoisyEarlyStop
from jaxnet.core.linalg import sum_leading_axes
from jaxnet.core.network import State, StateWithOutputs
from jaxnet.core.recording import RecordedQuantities, has_user_functions, measure_quantities
from jaxnet.core.rollout import StepCarry
from jaxnet.core.steppers import RunContext
from jaxnet.engine.batch import Batch, SeededStarts, get_batch_size
from jaxnet.engine.loop import LoopOptions, run_segment, start_batch
from jaxnet.engine.observers import Carry, Observer, Stepper

type Records = dict[str, PyTree]  # by the name of the recorded quantity
type RestartCarry = Carry[TrackerState]

MAX_BLOCK_LENGTH = 50
_MIN_UNMASKED_STEPS = 8  # in a block
_MIN_CONVERGENCE_INTERVAL = 100  # in steps; a call of `network.done` costs about three


class TrackerConfig(NamedTuple):
    """The compile-time settings that determine when restarts are inspected and recorded."""

    check_every: int
    early_stop: bool
    quantities: RecordedQuantities = ()
    record_every: int = 1
    max_block_length: int = MAX_BLOCK_LENGTH
    is_on_cpu: bool = False

    @property
    def block_length(self) -> int:
        """The largest step count up to `max_block_length` that divides the inspection and recording intervals."""
        interval = math.gcd(self.check_every, self.record_every) if self.quantities else self.check_every
        return max(length for length in range(1, self.max_block_length + 1) if interval % length == 0)

    @property
    def convergence_interval(self) -> int:
        """The number of steps between tests of convergence, which is a multiple of `check_every`."""
        return -(-_MIN_CONVERGENCE_INTERVAL // self.check_every) * self.check_every

    @property
    def slot_count(self) -> int:
        """The length of a segment's record buffer."""
        return -(-MAX_BLOCK_LENGTH // self.record_every) + 1


class TrackerState(NamedTuple):
    """The result of the latest inspection of each restart."""

    solution: Shaped[Array, "n batch"]
    best_solution: Shaped[Array, "n batch"]
    best_cost: Float[Array, " batch"]  # a ranking cost; see `Encoding.get_ranking_scale`
    converged: Bool[Array, " batch"]  # also true for padding
    diverged: Bool[Array, " batch"]
    steps: Int[Array, " batch"]

    @property
    def active(self) -> Bool[Array, " batch"]:
        return ~(self.converged | self.diverged)


class SegmentReport(NamedTuple):
    """The scalars that the host needs to plan the next segment."""

    step: Int[Array, ""]
    active_count: Int[Array, ""]
    best_cost: Float[Array, ""]


class RestartTracker(Observer[TrackerState]):
    """The observer that keeps each restart's best solution, masks converged and diverged restarts, and records."""

    can_split_blocks = False
    can_run_in_kernel = False

    config: TrackerConfig = eqx.field(static=True)
    target: Float[AnyArray, ""] | float  # a segment ends early at a new best ranking cost of at most this value
    min_active: Int[Array, ""] | np.int32 | int  # a segment ends early if at most this many restarts are active

    def init_state(self, batch: Batch, position: StepCarry) -> TrackerState:
        size = get_batch_size(position[1])
        solution = jax.eval_shape(lambda: _decode_solutions(batch, position))
        zeros, mask = jnp.zeros(solution.shape, solution.dtype), jnp.zeros(size, bool)
        return TrackerState(zeros, zeros, jnp.full(size, jnp.inf, float), mask, mask, jnp.zeros(size, jnp.int32))

    def take_step(self, batch: Batch, position: StepCarry, observer_state: TrackerState) -> RestartCarry:
        is_active = observer_state.active & (position[0] < batch.steps)
        step, current = batch.take_step(position, is_active if self._masks_steps(position) else None)
        return (jnp.minimum(step, batch.steps), current), observer_state

    def run_block(self, batch: Batch, carry: RestartCarry, run_steps: Stepper, length: ScalarLike) -> RestartCarry:
        """Unless each step is masked, shorten the last block, and afterward restore the inactive restarts."""
        position, observer_state = carry
        if self._masks_steps(position):
            return run_steps(carry, length)
        (step, current), _ = run_steps(carry, jnp.minimum(length, batch.steps - position[0]))
        if get_batch_size(current) > 1:  # the loop ends as soon as a single restart is inactive
            current = jax.tree.map(lambda new, old: jnp.where(observer_state.active, new, old), current, position[1])
        return (step, current), observer_state

    def end_block(
        self, batch: Batch, position: StepCarry, observer_state: TrackerState
    ) -> tuple[TrackerState, Records]:
        """Inspect the restarts at every multiple of `check_every` and at the last step, and compute the record."""
        step, check_every = position[0], self.config.check_every
        inspect = functools.partial(self._inspect_restarts, batch, position)
        if self.config.block_length == check_every:
            return inspect(observer_state), self.compute_record(batch, position)
        is_due = (step % check_every == 0) | (step >= batch.steps)
        observer_state = lax.cond(is_due, inspect, lambda unchanged: unchanged, observer_state)
        return observer_state, self.compute_record(batch, position)

    def compute_record(self, batch: Batch, position: StepCarry) -> Records:
        """Return the value of each of `config.quantities` at `position`."""
        if not (quantities := self.config.quantities):
            return {}
        step, current = position[0], batch.restore_outputs(position[1])
        batch = batch._replace(is_vmapped=batch.is_vmapped or has_user_functions(quantities))
        return batch.map_trajectories(lambda run, current: measure_quantities(quantities, run, step, current), current)

    def get_active_mask(self, observer_state: TrackerState) -> Bool[Array, " batch"]:
        return observer_state.active

    def should_continue(self, initial: RestartCarry, current: RestartCarry) -> Bool[Array, ""]:
        best_cost = current[1].best_cost.min()
        meets_target = (best_cost <= self.target) & (best_cost < initial[1].best_cost.min())
        return (current[1].active.sum() > self.min_active) & ~meets_target

    def get_record_index(self, block_index: Int[Array, ""], initial: StepCarry, current: StepCarry) -> Int[Array, ""]:
        """Return the index of the next record that is due. Each block overwrites it until its step is reached."""
        return (current[0] - 1) // self.config.record_every - initial[0] // self.config.record_every

    def _masks_steps(self, position: StepCarry) -> bool:
        """Return whether a mask in each step is cheaper than a copy of the state in each block.

        A mask also makes XLA copy a state with several leaves in each step. An accelerator needs static block lengths.
        """
        has_short_blocks = self.config.block_length < _MIN_UNMASKED_STEPS and get_batch_size(position[1]) > 1
        return has_short_blocks or not self.config.is_on_cpu

    def _inspect_restarts(self, batch: Batch, position: StepCarry, previous: TrackerState) -> TrackerState:
        """Decode the solutions, update the best ones, and test for divergence and, less often, for convergence."""
        step, current = position
        diverged = ~_is_finite(current.state, len(previous.steps))
        solution = _decode_solutions(batch, position)
        cost = jnp.where(previous.active & ~diverged, _compute_ranking_costs(batch, solution), jnp.inf)
        is_better, converged = cost < previous.best_cost, previous.converged
        is_noise_aware = isinstance(batch.network, SupportsNoisyEarlyStop) and batch.network.is_done_noise_aware
        if self.config.early_stop and (is_noise_aware or not batch.has_noise(position)):
            interval = self.config.convergence_interval
            update = functools.partial(_update_converged, batch, position)
            converged = lax.cond(step % interval == 0, update, lambda unchanged: unchanged, converged)
        best_solution = jnp.where(is_better, solution, previous.best_solution)
        best_cost = jnp.where(is_better, cost, previous.best_cost)
        steps = jnp.where(previous.active, step, previous.steps)
        return TrackerState(solution, best_solution, best_cost, converged, diverged, steps)


def start_restarts(
    batch: Batch, tracker: RestartTracker, states: State | SeededStarts, is_padding: Bool[AnyArray, " batch"]
) -> tuple[RestartCarry, Records]:
    """Return the carry and the record at step 0."""
    position, state = start_batch(batch, tracker, states)
    return (position, state._replace(converged=jnp.asarray(is_padding))), tracker.compute_record(batch, position)


def run_restarts(
    carry: RestartCarry, batch: Batch, tracker: RestartTracker, block_count: ScalarLike, options: LoopOptions
) -> tuple[RestartCarry, Records, SegmentReport]:
    """Run one segment. Return the carry, the records that were due, and the report."""
    carry, records = run_segment(carry, batch, tracker, block_count, tracker.config.block_length, options)
    (step, _), tracker_state = carry
    return carry, records, SegmentReport(step, tracker_state.active.sum(), tracker_state.best_cost.min())


def _decode_solutions(batch: Batch, position: StepCarry) -> Shaped[Array, "n batch"]:
    def decode_solution(run: RunContext, current: StateWithOutputs) -> Array:
        return run.get_network_and_time(position[0], current.state)[0].decode(current.state, current.x, run.data)

    solutions = batch.map_trajectories(decode_solution, batch.restore_outputs(position[1]))
    return solutions.reshape(-1, solutions.shape[-1])  # a user's solution may have any shape


def _compute_ranking_costs(batch: Batch, solutions: Shaped[Array, "n batch"]) -> Float[Array, " batch"]:
    batch = batch._replace(is_vmapped=False)  # an encoding broadcasts, whether or not the network does
    return batch.map_trajectories(lambda run, solutions: run.data.compute_ranking_cost(solutions), solutions)


def _is_finite(state: State, batch_size: int) -> Bool[Array, " batch"]:
    """Return whether each trajectory's state is finite. Summing it propagates any NaN or infinity."""
    totals = [sum_leading_axes(leaf, leaf.ndim - 1) for leaf in jax.tree.leaves(state) if eqx.is_inexact_array(leaf)]
    return jnp.isfinite(sum(totals, jnp.zeros(batch_size)))


def _update_converged(batch: Batch, position: StepCarry, converged: Bool[Array, " batch"]) -> Bool[Array, " batch"]:
    """Return `converged` with the restarts added for which `network.done` is true at `position`."""

    def is_converged(run: RunContext, state: State, was_converged: Array) -> Array:
        network, t = run.get_network_and_time(position[0], state)
        return was_converged | network.done(t, state, run.data)

    return batch.map_trajectories(is_converged, position[1].state, converged)

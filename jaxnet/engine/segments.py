"""Running one batch of restarts in segments, which are device calls of a bounded duration."""

import dataclasses
import math
import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from jaxnet.backend.compilation import CompiledFunction
from jaxnet.engine.batch import Batch
from jaxnet.engine.executor import StepTimer
from jaxnet.engine.jobs import BatchInputs
from jaxnet.engine.loop import LoopOptions
from jaxnet.engine.observers import Carry
from jaxnet.engine.restart_tracker import Records, RestartTracker
from jaxnet.engine.run_control import RunControl

type TargetCallback = Callable[[np.ndarray], None]  # receives each new best solution that may meet the target


class Compaction(NamedTuple):
    """The functions that finish the last `size` active restarts in a smaller batch."""

    size: int
    compact: CompiledFunction
    segment: CompiledFunction
    expand: CompiledFunction


class BatchFunctions(NamedTuple):
    """The traced functions for one batch signature on one device."""

    options: LoopOptions
    start: CompiledFunction
    segment: CompiledFunction
    compaction: Compaction | None = None

    def to_list(self) -> list[CompiledFunction]:
        return [self.segment, self.start, *(self.compaction[1:] if self.compaction else ())]


@dataclasses.dataclass
class SegmentedRun:
    """The execution of one batch. Between segments, the host copies the records and checks whether to stop."""

    functions: BatchFunctions
    tracker: RestartTracker
    timer: StepTimer
    control: RunControl
    on_target: TargetCallback | None
    ranking_scale: tuple[float, float]  # the unit and offset of the tracker's costs, for the progress bar
    restart_count: int  # without padding
    step: int = 0
    active_count: int = 0  # after the latest segment
    history: Records = dataclasses.field(default_factory=dict)

    def run_batch(self, inputs: BatchInputs) -> Carry:
        """Return the final carry. With compaction, the last active restarts finish in a smaller batch."""
        batch, functions, tracker, compaction = inputs.batch, self.functions, self.tracker, self.functions.compaction
        carry, record = functions.start(batch, tracker, inputs.states, inputs.is_padding)
        record_count = int(batch.steps) // tracker.config.record_every + 1
        self.history = allocate_history(record, len(inputs.is_padding), record_count)
        self._write_history(0, 1, jax.tree.map(lambda leaf: np.asarray(leaf)[None], record))
        if compaction is None:
            carry = self._run_segments(functions.segment, carry, batch, tracker)
        else:
            full_batch_tracker = RestartTracker(tracker.config, tracker.target, np.int32(compaction.size))
            carry = self._run_segments(functions.segment, carry, batch, full_batch_tracker)
            if 0 < self.active_count <= compaction.size and not self.control.should_stop():
                compacted, arrays, indices = compaction.compact(carry, batch.get_batched_arrays(), compaction.size)
                compacted_batch = batch.with_batched_arrays(arrays)
                compacted = self._run_segments(compaction.segment, compacted, compacted_batch, tracker)
                carry = compaction.expand(carry, compacted, indices)
        self.control.work_done += (int(batch.steps) - self.step) * self.restart_count
        return carry

    def _run_segments(self, segment: CompiledFunction, carry: Carry, batch: Batch, tracker: RestartTracker) -> Carry:
        """Call `segment` until at most `tracker.min_active` restarts are active, or `control` stops the run."""
        control, step_count, (unit, offset) = self.control, int(batch.steps), self.ranking_scale
        record_every, block_length = tracker.config.record_every, tracker.config.block_length
        while True:
            start_time, first_step = time.perf_counter(), self.step
            block_count = self._choose_block_count(step_count - first_step, block_length)
            carry, records, report = segment(carry, batch, tracker, block_count, self.functions.options)
            self.step, active_count, best_cost = (np.asarray(scalar).item() for scalar in report)
            if segment is self.functions.segment:  # a compacted batch would understate the step time
                self.timer.update(start_time, max(self.step - first_step, block_length))
            self._write_history(first_step // record_every + 1, self.step // record_every + 1, records)
            control.work_done += (self.step - first_step) * self.restart_count
            control.best_cost = min(control.best_cost, unit * best_cost + offset)
            if self.on_target and best_cost <= float(tracker.target):
                solutions, costs = jax.device_get((carry[1].best_solution, carry[1].best_cost))
                self.on_target(solutions[:, costs.argmin()])
            self.active_count = active_count if self.step < step_count else 0
            margin = self.timer.step_seconds * block_length / 2
            if self.active_count <= tracker.min_active or control.should_stop(margin if margin < math.inf else 0):
                return carry

    def _choose_block_count(self, remaining_steps: int, block_length: int) -> np.int32:
        """Return the next segment's length. It is a number of blocks, so that results do not depend on timing."""
        config, max_steps = self.tracker.config, self.timer.get_segment_steps(self.control)
        if config.quantities:
            max_steps = min(max_steps, (config.slot_count - 1) * config.record_every)
        return np.int32(min(max(max_steps // block_length, 1), -(-remaining_steps // block_length)))

    def _write_history(self, start: int, stop: int, records: Records) -> None:
        """Copy the first `stop - start` entries of the buffers in `records` to `history[:, start:stop]`."""

        def write_leaf(history: np.ndarray, buffer: Array) -> None:
            history[:, start:stop] = np.moveaxis(np.asarray(buffer), -1, 0)[:, : stop - start]

        if start < stop:
            jax.tree.map(write_leaf, self.history, records)


def allocate_history(record: Records, restart_count: int, record_count: int) -> Records:
    """Return arrays of shape (restarts, records, ...), filled with NaN or 0, for the leaves of a batched `record`."""

    def allocate_leaf(leaf: Array) -> np.ndarray:
        shape = restart_count, record_count, *leaf.shape[:-1]
        return np.full(shape, np.nan if leaf.dtype.kind in "fc" else 0, leaf.dtype)

    return jax.tree.map(allocate_leaf, record)

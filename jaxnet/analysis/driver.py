"""The host driver of the analyses, which runs the trajectories of an ensemble in batches under one observer."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from typing import ClassVar

import jax
import numpy as np
from jaxtyping import PyTree

from jaxnet.analysis.ensemble import Ensemble, Indices
from jaxnet.analysis.observers import WrapperState
from jaxnet.backend import devices
from jaxnet.backend.compilation import CompiledFunction, choose_optimization_level
from jaxnet.core.arrays import AnyArray
from jaxnet.core.network import State
from jaxnet.engine import loop
from jaxnet.engine import plan as planning
from jaxnet.engine.batch import Batch
from jaxnet.engine.executor import Executor, StepTimer, lock_device
from jaxnet.engine.gpu.eligibility import KernelCandidate
from jaxnet.engine.observers import Carry, Observer
from jaxnet.engine.run_control import InterruptibleRunner, RunControl
from jaxnet.validation import as_count

type BatchFunction[Result] = Callable[[BatchRun], Result]  # returns a pytree of arrays whose last axis is the batch
type _DeviceFunctions = tuple[CompiledFunction[Carry], CompiledFunction[PyTree], loop.LoopOptions]

# Limits on the total size of the records that a segment returns. A single record may exceed them.
_MAX_CPU_RECORD_BYTES = 2**19
_MAX_ACCELERATOR_RECORD_BYTES = 2**26
_MAX_FUSED_ELEMENTS = 256  # per trajectory; up to this size, launching CPU kernels costs more than running them


class EnsembleDriver:
    """Plans, compiles and runs the trajectories of `ensemble` under `observer`.

    The schedules run over `total_steps`. The observer needs `state_copies` times the state's memory per trajectory.
    `max_records` is the largest `block_count` that will be passed to `BatchRun.iterate_records`.
    """

    max_segment_steps: ClassVar[int] = 2**31 - 1

    def __init__(
        self,
        ensemble: Ensemble,
        observer: Observer,
        total_steps: int,
        state_copies: int = 1,
        max_batch_size: int = 2**31,
        max_records: int = 1,
    ) -> None:
        self.ensemble, self.observer = ensemble, observer
        self.total_steps = as_count("The sum of `steps` and `discard`", total_steps)
        self._workload = ensemble.workload._replace(element_count=state_copies * ensemble.element_count)
        self._max_batch_size, self._max_records = 1 if ensemble.has_per_point_data else max_batch_size, max_records
        self._functions: dict[jax.Device, _DeviceFunctions] = {}
        self._build_plan(planning.choose_devices(ensemble.workload, self._is_pallas_eligible))
        hint = "Use a smaller network, or fewer exponents."
        planning.check_batch_memory(self.plan, self._workload._replace(sweeps=False), "This analysis", hint)
        element_seconds = 2e-8 if self.plan.is_on_cpu else 2e-10  # a conservative estimate, until a segment is timed
        self.timer = StepTimer(element_seconds * self._workload.element_count * self.plan.batch_size)

    @property
    def settings(self) -> dict[str, str]:
        kernel = "pallas" if any(options.is_pallas for *_, options in self._functions.values()) else "xla"
        return {"device": self.plan.device.device_kind, "kernel": kernel, "dtype": self.ensemble.dtype.name}

    def get_inputs(self, indices: Indices) -> tuple[Batch, Observer, State]:
        """Return the arguments of `loop.start_batch` for `indices`. The last index is repeated to fill the batch."""
        padded = indices.take(np.arange(self.plan.batch_size), mode="clip")
        batch = self.ensemble.get_batch(padded, self.total_steps, self._is_vmapped)
        return batch, self.observer, self.ensemble.get_initial_states(padded)

    def get_functions(self, device: jax.Device) -> _DeviceFunctions:
        """Return `loop.start_batch` and `loop.run_segment` for `device`, and the latter's options. They are cached."""
        if device not in self._functions:
            inputs, start_batch = self._example_inputs, self._start_batch
            if device != self.plan.device:
                start_batch = CompiledFunction(loop.start_batch, device, *inputs)
            arguments = start_batch.output_shapes, *inputs[:2]
            candidate = KernelCandidate(*arguments, self._xla_options, device)
            options = candidate.choose_options(self.ensemble.kernel, lambda: start_batch(*inputs))
            level = choose_optimization_level(int(self._workload.element_count))
            examples = *arguments, np.int32(1), np.int32(1), options
            run_segment = CompiledFunction(
                loop.run_segment, device, *examples, optimization_level=level, is_interpreted=options.is_interpreted
            )
            self._functions[device] = start_batch, run_segment, options
        return self._functions[device]

    def check_result_memory(self, trajectory_bytes: float) -> None:
        """Raise an `InputError` if a result of `trajectory_bytes` for each trajectory would not fit in memory."""
        count, hint = self.ensemble.size, "Use fewer starts, grid points or steps, or record less."
        devices.check_memory(f"The result for {count:,} trajectories", count * trajectory_bytes, hint)

    def map_batches[Result](self, function: BatchFunction[Result], indices: Indices | None = None) -> Result:
        """Call `function` on each batch of `indices` (default: all), and concatenate the results on a leading axis."""
        self.check_result_memory(64)
        selected, batch_size = np.arange(self.ensemble.size) if indices is None else indices, self.plan.batch_size
        runner, offsets = InterruptibleRunner(self.ensemble.progress), range(0, len(selected), batch_size)
        control, lock = runner.create_control(), threading.Lock()
        control.work_planned = len(selected) * self.total_steps
        output: list[Result] = []  # one element, which the first batch to finish allocates

        def run_batch(offset: int, device: jax.Device) -> None:
            try:
                run = BatchRun(self, selected[offset : offset + batch_size], device, control)
                result = jax.tree.map(run.move_batch_first, function(run))
            except CancelledError:
                return
            with lock:
                if not output:
                    output.append(jax.tree.map(lambda a: np.empty((len(selected), *a.shape[1:]), a.dtype), result))
            assign_trajectories(output[0], slice(offset, offset + batch_size), result)

        def run_all_batches() -> None:
            with Executor(self.plan.devices, self.ensemble.dtype, control) as executor:
                executor.compile(lambda device: self.get_functions(device)[1::-1], len(offsets))
                executor.map(run_batch, offsets)

        runner.run(run_all_batches, has_partial_result=False)
        return output[0]

    def _build_plan(self, local_devices: tuple[jax.Device, ...]) -> None:
        """Choose the batch size, the observer and the XLA loop options for `local_devices`, and trace the shapes."""
        ensemble, workload, is_on_cpu = self.ensemble, self._workload, devices.is_cpu(local_devices[0])
        ensemble.set_device(local_devices[0])
        is_fused = is_on_cpu and (workload.element_count <= _MAX_FUSED_ELEMENTS or workload.sweeps)
        batch_size = self._choose_batch_size(local_devices, is_fused)
        self.plan = planning.Plan(local_devices, min(batch_size, self._max_batch_size))
        self.observer = self._choose_observer()
        with ensemble.use_device():
            self._is_vmapped = not ensemble.can_broadcast()
            self._example_inputs = self.get_inputs(np.arange(min(self.plan.batch_size, ensemble.size)))
            self._start_batch = CompiledFunction(loop.start_batch, ensemble.device, *self._example_inputs)
            self._loop_inputs = self._start_batch.output_shapes, *self._example_inputs[:2]
            self.record_shapes = CompiledFunction(loop.get_record, ensemble.device, *self._loop_inputs).output_shapes
        slot_count = 2**31 - 1
        if record_bytes := devices.count_bytes(self.record_shapes):
            slot_count = max((_MAX_CPU_RECORD_BYTES if is_on_cpu else _MAX_ACCELERATOR_RECORD_BYTES) // record_bytes, 1)
            # Unwritten slots are copied too, so allocate only `max_records`, rounded up to a power of 4.
            if not is_on_cpu or ensemble.kernel == "pallas":
                slot_count = min(slot_count, 4 ** -(-(max(self._max_records, 1) - 1).bit_length() // 2))
        self._xla_options = loop.LoopOptions("fused" if is_fused else "xla" if is_on_cpu else "accelerator", slot_count)

    def _choose_batch_size(self, local_devices: tuple[jax.Device, ...], is_fused: bool) -> int:
        choose = planning.choose_fused_batch_size if is_fused else planning.choose_batch_size
        return choose(local_devices, self._workload)

    def _choose_observer(self) -> Observer:
        """Return the observer to run under the current `plan`."""
        return self.observer

    def _is_pallas_eligible(self) -> bool:
        """Build a plan for the local devices, and return whether it would use a Pallas kernel by default."""
        self._build_plan(devices.get_local_devices())
        with self.ensemble.use_device():
            return KernelCandidate(*self._loop_inputs, self._xla_options, self.plan.device).is_eligible(None)


class BatchRun:
    """The trajectories `indices` on one device, padded to `batch_size`, after `step_count` steps."""

    def __init__(self, driver: EnsembleDriver, indices: Indices, device: jax.Device, control: RunControl) -> None:
        self.indices, self.batch_size, self.step_count = indices, driver.plan.batch_size, 0
        self._driver, self._device, self._control = driver, device, control
        start_batch, self._segment, self._options = driver.get_functions(device)
        batch, observer, states = driver.get_inputs(indices)
        self._batch = batch if driver.plan.is_on_cpu else devices.copy_to_device(batch, device)
        self._carry = start_batch(self._batch, observer, states)

    @property
    def state(self) -> State:
        return self._carry[0][1].state

    @property
    def observer_state(self) -> PyTree:
        """The state of the analysis's observer, whether or not an `ObserverWrapper` encloses it."""
        return state.inner if isinstance(state := self._carry[1], WrapperState) else state

    @observer_state.setter
    def observer_state(self, state: PyTree) -> None:
        position, old = self._carry
        self._carry = position, old._replace(inner=state) if isinstance(old, WrapperState) else state

    @property
    def wrapper_state(self) -> PyTree:
        """The state that an `ObserverWrapper` adds, or None if there is no wrapper."""
        return state.outer if isinstance(state := self._carry[1], WrapperState) else None

    def move_batch_first(self, leaf: AnyArray) -> np.ndarray:
        """Return `leaf` on the host, with the batch axis moved from last to first and its padding removed."""
        return np.moveaxis(np.asarray(leaf), -1, 0)[: len(self.indices)]

    def iterate_records(self, block_count: int, block_length: int) -> Iterator[tuple[slice, PyTree]]:
        """Run `block_count` blocks of `block_length` steps. Yield slices of block indices and their stacked records."""
        block_index = 0
        while block_index < block_count:
            if block_length > self._get_segment_steps() and self._driver.observer.can_split_blocks:
                count, records = 1, self.advance_steps(block_length)
            else:
                count = max(self._get_segment_steps() // block_length, 1)
                count = min(count, block_count - block_index, self._options.slot_count)
                records = self._fetch_records(self._run_segment(count, block_length), count)
            yield slice(block_index, block_index := block_index + count), records

    def advance_in_blocks(self, steps: int, block_length: int) -> None:
        """Run `steps` steps in blocks of `block_length`, of which the last may be shorter, and discard the records."""
        for _ in self.iterate_records(steps // block_length, block_length):
            pass
        if steps % block_length:
            self._run_segment(1, steps % block_length)

    def advance_steps(self, steps: int) -> PyTree:
        """Run `steps` steps in blocks whose length the timer chooses. Return the last record, as a stack of one."""
        while True:
            records = self._run_segment(1, block_length := min(self._get_segment_steps(), steps))
            if not (steps := steps - block_length):
                return self._fetch_records(records, 1)

    def _get_segment_steps(self) -> int:
        return min(max(self._driver.timer.get_segment_steps(self._control), 1), self._driver.max_segment_steps)

    def _fetch_records(self, records: PyTree, count: int) -> PyTree:
        """Copy the first `count` records to the host. A single one is sliced on an accelerator, before the copy."""
        is_sliced = count == 1 < self._options.slot_count and not self._driver.plan.is_on_cpu
        return jax.tree.map(lambda leaf: np.asarray(leaf[:1] if is_sliced else leaf)[:count], records)

    def _run_segment(self, block_count: int, block_length: int) -> PyTree:
        """Run `block_count` blocks in one device call and return their records, or raise `CancelledError` to stop."""
        if self._control.should_stop():
            raise CancelledError
        steps, observer = block_count * block_length, self._driver.observer
        with lock_device(self._device):
            start_time, counts = time.perf_counter(), (np.int32(block_count), np.int32(block_length))
            self._carry, records = self._segment(self._carry, self._batch, observer, *counts, self._options)
            jax.block_until_ready(self._carry[0])
            self._driver.timer.update(start_time, steps)
        self.step_count += steps
        self._control.work_done += steps * len(self.indices)
        return records


def assign_trajectories[Result](results: Result, selection: np.ndarray | slice, updates: Result) -> None:
    """Set `results[selection] = updates` in each leaf of a result of `EnsembleDriver.map_batches`."""
    jax.tree.map(lambda result, update: result.__setitem__(selection, update), results, updates)

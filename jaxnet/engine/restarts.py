"""The host side of a batch of restarts: assemble it, trace its functions, run it and score it."""

import math
import threading
import time
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxnet.backend import devices
from jaxnet.backend.compilation import CompiledFunction, choose_optimization_level
from jaxnet.backend.tracing import get_signature
from jaxnet.core.arrays import cast_floats, is_prng_key
from jaxnet.core.network import Network, StateWithOutputs
from jaxnet.core.network_flags import declares_capability
from jaxnet.core.tolerances import EPSILON, SuccessCriterion
from jaxnet.engine import restart_tracker
from jaxnet.engine.batch import Batch, take_trajectories
from jaxnet.engine.compaction import compact_batch, expand_batch
from jaxnet.engine.executor import StepTimer, lock_device
from jaxnet.engine.gpu.eligibility import KernelCandidate, restrict_kernel
from jaxnet.engine.jobs import BatchInputs, Job, JobSlice, PreparedInstance, RunOptions, assemble_batch, split_job
from jaxnet.engine.observers import Carry
from jaxnet.engine.plan import KernelName, Plan
from jaxnet.engine.restart_settings import choose_loop_options, choose_tracker_config
from jaxnet.engine.restart_tracker import MAX_BLOCK_LENGTH, Records, RestartTracker
from jaxnet.engine.results import RestartResults, compile_scorer, score_batch
from jaxnet.engine.run_control import RunControl
from jaxnet.engine.segments import BatchFunctions, Compaction, SegmentedRun, TargetCallback

# The neuron updates of a call, above which compaction saves more time than its compilation takes.
_MIN_COMPACTION_WORK = 2e9
_MIN_ACCELERATOR_COMPACTION_WORK = 2e11


class BatchResult(NamedTuple):
    """The result of one batch, in which job slice i has the rows from `i * plan.group_size` on."""

    results: RestartResults  # on an accelerator, its solutions are still device arrays
    batch: Batch
    final_state: StateWithOutputs  # on the device
    history: Records
    is_cut_short: bool
    seconds: float  # for which the batch occupied its core or accelerator
    kernel: KernelName


class _FirstBatch(NamedTuple):
    """A job's first batch. It gives the shapes for the memory check and for tracing, and is then run."""

    slices: Sequence[JobSlice]
    device: jax.Device
    inputs: BatchInputs
    start: CompiledFunction

    def starts_job(self, job: Job, device: jax.Device) -> bool:
        return self.slices[0].job is job and self.device == device

    def has_slices(self, slices: Sequence[JobSlice], device: jax.Device) -> bool:
        return self.starts_job(slices[0].job, device) and len(slices) == 1 and not slices[0].rows.start


class RestartRunner:
    """A thread-safe runner for batches of jobs that have the shapes of `network` and `instance`.

    `total_restarts` counts the entire call, if it has several jobs. Set `needs_vmap` if swept values do not broadcast.
    """

    def __init__(
        self,
        network: Network,
        instance: PreparedInstance,
        options: RunOptions,
        plan: Plan,
        total_restarts: int = 0,
        needs_vmap: bool = False,
    ) -> None:
        self.options, self.plan, self.timer = options, plan, StepTimer()
        self._neuron_count, self._total_restarts = network.neuron_count(instance.problem), total_restarts
        self._requested_kernel = restrict_kernel(options.kernel, instance.data, options.dtype, plan.device)
        self.is_vmapped = needs_vmap or not declares_capability(network, "broadcasts")
        self.tracker_config = choose_tracker_config(network, instance.problem, options, plan)
        self.xla_options = choose_loop_options(network, instance, plan, self.tracker_config, options.update)
        threshold = np.asarray(_compute_target_threshold(instance, options), options.dtype)
        self.tracker = RestartTracker(self.tracker_config, threshold, np.int32(0))
        self._networks: dict[jax.Device, tuple[Network, Network]] = {}  # the latest network, and its device copy
        self._functions: dict[Hashable, BatchFunctions] = {}
        self._first_batch: _FirstBatch | None = None
        self._lock = threading.Lock()

    @property
    def kernel(self) -> KernelName:
        """The kernel's name: "pallas" if any function traced so far uses Pallas, and otherwise "xla"."""
        return "pallas" if any(functions.options.is_pallas for functions in self._functions.values()) else "xla"

    def get_result_shapes(self, job: Job) -> tuple[jax.ShapeDtypeStruct, Records]:
        """Return the shapes of a batch's solutions and of one record, without compiling."""
        (_, tracker_state), record = self._get_first_batch(job, self.plan.device).start.output_shapes
        return tracker_state.solution, record

    def trace_functions(self, job: Job, device: jax.Device) -> list[CompiledFunction]:
        """Choose the kernel for batches of `job`, and return the functions that they need."""
        return self._get_functions(job, device).to_list()

    def time_block(self, job: Job, device: jax.Device) -> None:
        """Update `timer` by running one block of `job`, whose results are discarded."""
        inputs, functions = self._get_first_batch(job, device).inputs, self._get_functions(job, device)
        carry, _ = jax.block_until_ready(functions.start(inputs.batch, self.tracker, *inputs[1:]))
        start_time = time.perf_counter()
        jax.block_until_ready(functions.segment(carry, inputs.batch, self.tracker, np.int32(1), functions.options))
        self.timer.update(start_time, self.tracker_config.block_length)

    def run_batch(
        self, slices: Sequence[JobSlice], device: jax.Device, control: RunControl, on_target: TargetCallback | None
    ) -> BatchResult:
        """Run one batch until it ends or `control` stops it. The `slices` share their network, steps and `init`."""
        job, first = slices[0].job, self._first_batch
        inputs = first.inputs if first and first.has_slices(slices, device) else self._assemble_batch(slices, device)
        functions = self._get_functions(job, device)
        for function in functions.to_list():
            function.compile()
        restart_count = sum(job_slice.restart_count for job_slice in slices)
        scale = job.instance.data.get_ranking_scale()
        run = SegmentedRun(functions, self.tracker, self.timer, control, on_target, scale, restart_count)
        with lock_device(device):
            start_time = time.perf_counter()
            (_, final_state), tracker_state = run.run_batch(inputs)
            seconds = time.perf_counter() - start_time
        batch, is_cut_short = inputs.batch, run.active_count > 0
        results = score_batch(tracker_state, is_cut_short, slices, batch, self.plan, device)
        kernel: KernelName = "pallas" if functions.options.is_pallas else "xla"
        final_state = batch.restore_outputs(final_state)
        return BatchResult(results, batch, final_state, run.history, is_cut_short, seconds, kernel)

    def _assemble_batch(self, slices: Sequence[JobSlice], device: jax.Device) -> BatchInputs:
        """Return the inputs for `slices`. The network is copied to `device` only if it has changed."""
        network, cached = slices[0].job.network, self._networks.get(device)
        if cached is None or cached[0] is not network:
            device_network = devices.copy_to_device(cast_floats(network, self.options.dtype), device)
            cached = self._networks[device] = network, device_network
        return assemble_batch(slices, cached[1], self.options, self.plan, self.is_vmapped, device)

    def _get_first_batch(self, job: Job, device: jax.Device) -> _FirstBatch:
        """Return the batch that has only the first slice of `job`. The latest one is cached."""
        if not ((first := self._first_batch) and first.starts_job(job, device)):
            slices = [next(split_job(job, self.plan))]
            inputs = self._assemble_batch(slices, device)
            start = CompiledFunction(restart_tracker.start_restarts, device, inputs.batch, self.tracker, *inputs[1:])
            first = self._first_batch = _FirstBatch(slices, device, inputs, start)
        return first

    def _get_functions(self, job: Job, device: jax.Device) -> BatchFunctions:
        """Return the cached functions for the signature of `job`. They include compaction if the call is long."""
        work = max(self._total_restarts, job.restarts) * job.steps * self._neuron_count
        can_compact = self.tracker_config.early_stop and self.plan.problem_count == 1 and self.plan.batch_size >= 64
        min_work = _MIN_COMPACTION_WORK if self.plan.is_on_cpu else _MIN_ACCELERATOR_COMPACTION_WORK
        should_compact = can_compact and work >= min_work
        key = get_signature((job.network, job.init, take_trajectories(job.swept, slice(0)))), device, should_compact
        with self._lock:
            if key not in self._functions:
                self._functions[key] = self._build_functions(job, device, should_compact)
            return self._functions[key]

    def _build_functions(self, job: Job, device: jax.Device, should_compact: bool) -> BatchFunctions:
        """Choose the kernel and trace the functions for `job`. Compaction shrinks a batch to a quarter of its size."""
        slices, _, inputs, start = self._get_first_batch(job, device)
        batch, tracker, (carry, _) = inputs.batch, self.tracker, start.output_shapes
        compile_scorer(carry[1], slices, batch, self.plan, device)
        # The kernel's verification must take its steps however short the job is, and in the padding too.
        test_batch = batch._replace(steps=np.int32(max(job.steps, MAX_BLOCK_LENGTH)))
        test_arguments = test_batch, tracker, inputs.states, np.zeros_like(inputs.is_padding)
        candidate = KernelCandidate(carry, test_batch, tracker, self.xla_options, device)
        options = candidate.choose_options(self._requested_kernel, lambda: start(*test_arguments)[0])

        def trace_segment(carry: Carry, batch: Batch) -> CompiledFunction:
            call = restart_tracker.run_restarts, device, carry, batch, tracker, np.int32(0), options
            level = choose_optimization_level(self._neuron_count)
            return CompiledFunction(*call, optimization_level=level, donate=True, is_interpreted=options.is_interpreted)

        functions = BatchFunctions(options, start, trace_segment(carry, batch))
        if not should_compact or any(map(is_prng_key, jax.tree.leaves(carry))):
            return functions
        size = self.plan.batch_size // 4
        compact = CompiledFunction(compact_batch, device, carry, batch.get_batched_arrays(), size)
        compacted, arrays, indices = compact.output_shapes
        expand = CompiledFunction(expand_batch, device, carry, compacted, indices, donate=True)
        segment = trace_segment(compacted, batch.with_batched_arrays(arrays))
        return functions._replace(compaction=Compaction(size, compact, segment, expand))


def _compute_target_threshold(instance: PreparedInstance, options: RunOptions) -> float:
    """Return `options.target` as a ranking cost, plus a margin for the device's rounding. The host confirms a hit."""
    if (target := options.target) is None:
        return -math.inf
    error = instance.problem.estimate_rounding_error(target, None, options.dtype) / EPSILON
    unit, offset = instance.data.get_ranking_scale()
    threshold = target - offset
    threshold += max(1e-4 * abs(threshold), error * float(np.finfo(options.dtype).eps))
    return (threshold + SuccessCriterion.from_user_cost(instance.problem, target).tolerance) / unit

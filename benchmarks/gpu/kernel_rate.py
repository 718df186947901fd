"""Measure the throughput of a network's steps alone, with no convergence checks, scoring or host work."""

import time

import jax
import numpy as np

import jaxnet as jn
from jaxnet.backend import devices
from jaxnet.backend.compilation import CompiledFunction
from jaxnet.engine import loop
from jaxnet.engine.batch import Batch
from jaxnet.engine.gpu.eligibility import KernelCandidate
from jaxnet.engine.jobs import Job, PreparedInstance, RunOptions, assemble_batch, split_job
from jaxnet.engine.observers import Carry
from jaxnet.engine.plan import Plan
from jaxnet.engine.restart_tracker import RestartTracker, TrackerConfig, start_restarts

_ACCELERATOR_BATCH_NEURONS = 2**25
_CPU_BATCH_NEURONS = 2**14
_STEP_COUNT = 1000


def measure_kernel_rate(network: jn.Network, problem: jn.TSP) -> float:
    """Return neuron updates per second, from one warm launch of the default kernel on a batch that fills the device."""
    device, options, neuron_count = devices.get_default_device(), RunOptions(np.dtype(np.float32)), problem.n**2
    batch_neurons = _CPU_BATCH_NEURONS if devices.is_cpu(device) else _ACCELERATOR_BATCH_NEURONS
    plan = Plan((device,), batch_neurons // neuron_count)
    job = Job(PreparedInstance(problem, network.prepare(problem)), network, plan.batch_size, _STEP_COUNT)
    network = jax.tree.map(lambda leaf: np.asarray(leaf, np.float32), network)
    batch, *start_arguments = assemble_batch([next(split_job(job, plan))], network, options, plan, False, device)
    tracker = RestartTracker(TrackerConfig(_STEP_COUNT, early_stop=False), np.float32(0), np.int32(0))
    initialize_carry = CompiledFunction(start_restarts, device, batch, tracker, *start_arguments)
    carry, _ = initialize_carry(batch, tracker, *start_arguments)
    candidate = KernelCandidate(carry, batch, tracker, loop.LoopOptions("xla"), device)
    arguments = carry, batch, tracker, candidate.choose_options(None, lambda: carry)
    run_steps = CompiledFunction(_run_steps, device, *arguments)
    jax.block_until_ready(run_steps(*arguments))
    start_time = time.perf_counter()
    jax.block_until_ready(run_steps(*arguments))
    return plan.batch_size * neuron_count * _STEP_COUNT / (time.perf_counter() - start_time)


def _run_steps(carry: Carry, batch: Batch, tracker: RestartTracker, options: loop.LoopOptions) -> Carry:
    """Advance `carry` by `_STEP_COUNT` steps, with the kernel that `options` selects."""
    return loop.build_stepper(carry, batch, tracker, options)(carry, _STEP_COUNT)

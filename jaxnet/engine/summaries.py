"""Jobs that are run for their costs, as in `study` and `tune`. Only each job's best solution leaves the device."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from jaxnet.core.arrays import AnyArray
from jaxnet.core.capabilities import HasOptionalConvergenceTest, SupportsNoisyEarlyStop
from jaxnet.core.network import Network
from jaxnet.core.network_flags import declares_noise
from jaxnet.engine.jobs import Job, group_into_batches, split_job
from jaxnet.engine.plan import KernelName
from jaxnet.engine.restart_tracker import TrackerConfig
from jaxnet.engine.restarts import BatchResult, RestartRunner
from jaxnet.engine.results import STATUS_CODES, Status, fetch_row, find_best_index
from jaxnet.engine.run_control import RunControl

type Measure = Callable[[BatchResult], AnyArray]  # returns a number or a vector for each row of a finished batch


class JobSummary(NamedTuple):
    """A job's `RestartResults` without the solutions, other than the best."""

    costs: Float[np.ndarray, " restarts"]
    best_costs: Float[np.ndarray, " restarts"]
    status_codes: Int[np.ndarray, " restarts"]
    steps: Int[np.ndarray, " restarts"]
    measured: Float[np.ndarray, " restarts"]  # the result of `measure`, or zeros
    best_solution: np.ndarray | None  # at the first minimum of `best_costs`
    seconds: float  # the job's part of its batches' time, in proportion to its steps
    kernel: KernelName
    is_convergence_tested: bool  # otherwise the absence of settled restarts says nothing about the dynamics


def summarize_jobs(
    runner: RestartRunner, jobs: Sequence[Job], device: jax.Device, control: RunControl, measure: Measure | None = None
) -> list[JobSummary]:
    """Run `jobs` in this thread and return a summary of each, or an empty list if `control` stopped them."""
    plan = runner.plan
    summaries: list[list[JobSummary]] = [[] for _ in jobs]
    indexed_slices = [(index, job_slice) for index, job in enumerate(jobs) for job_slice in split_job(job, plan)]
    for members in group_into_batches(indexed_slices, plan):
        slices = [job_slice for _, job_slice in members]
        if control.should_stop() or (batch := runner.run_batch(slices, device, control, None)).is_cut_short:
            return []
        measured = np.asarray(measure(batch)) if measure else np.zeros(plan.batch_size)
        step_seconds = batch.seconds / max(int(batch.results.steps.sum(dtype=np.int64)), 1)
        for i, (job_index, job_slice) in enumerate(members):
            rows = slice(i * plan.group_size, i * plan.group_size + job_slice.restart_count)
            summaries[job_index].append(_summarize_rows(batch, measured, rows, step_seconds))
    return [
        summary._replace(is_convergence_tested=_is_convergence_tested(runner.tracker_config, job, summary))
        for job, summary in zip(jobs, map(_merge_summaries, summaries), strict=True)
    ]


def _is_convergence_tested(config: TrackerConfig, job: Job, summary: JobSummary) -> bool:
    """Return whether the network defines `done`, and the tracker called it at least once for `job`."""
    if (summary.status_codes == STATUS_CODES[Status.SETTLED]).any():
        return True
    network = job.network
    if isinstance(network, HasOptionalConvergenceTest) and not network.has_convergence_test(job.instance.data):
        return False
    is_noise_aware = isinstance(network, SupportsNoisyEarlyStop) and network.is_done_noise_aware
    has_test = type(network).done is not Network.done and (is_noise_aware or not declares_noise(network))
    return config.early_stop and has_test and job.steps >= config.convergence_interval


def _summarize_rows(batch: BatchResult, measured: np.ndarray, rows: slice, step_seconds: float) -> JobSummary:
    """Summarize `rows` of `batch`. `step_seconds` is the time of one step of one restart."""
    results = batch.results
    arrays = results.costs, results.best_costs, results.status_codes, results.steps, measured
    best_index = find_best_index(results.best_costs[rows])
    solution = None if best_index is None else fetch_row(results.best_solutions, rows.start + best_index)
    seconds = step_seconds * int(results.steps[rows].sum(dtype=np.int64))
    return JobSummary._make([*(array[rows] for array in arrays), solution, seconds, batch.kernel, False])


def _merge_summaries(parts: list[JobSummary]) -> JobSummary:
    """Combine the summaries of the slices of one job."""
    if len(parts) == 1:
        return parts[0]
    arrays = map(np.concatenate, zip(*(part[:5] for part in parts), strict=True))
    best = find_best_index(np.array([np.fmin.reduce(part.best_costs) for part in parts])) or 0
    seconds = sum(part.seconds for part in parts)
    return JobSummary._make([*arrays, parts[best].best_solution, seconds, parts[0].kernel, False])

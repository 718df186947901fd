"""Running `solve`'s jobs on the engine, and collecting every restart's results and each problem's best solution."""

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree, Shaped

from jaxnet.backend.devices import check_memory, count_bytes
from jaxnet.core.arrays import is_complex
from jaxnet.core.network import Outputs
from jaxnet.core.problem import Problem
from jaxnet.core.tolerances import estimate_sum_error
from jaxnet.engine.executor import Executor
from jaxnet.engine.jobs import Job, JobSlice, PreparedInstance, group_into_batches, split_job
from jaxnet.engine.restarts import RestartRunner
from jaxnet.engine.results import STATUS_CODES, RestartResults, Status, fetch_row, find_best_index
from jaxnet.engine.run_control import RunControl
from jaxnet.engine.segments import allocate_history
from jaxnet.solving.result import Origin

_MIN_THREADED_SECONDS = 1e-3  # shorter batches would spend their time contending for the GIL
_MAX_FALLBACK_REPAIRS = 1024  # in one batch
_ORIGIN_RANKS = {origin: rank for rank, origin in enumerate(Origin)}

type _Sources = dict[Origin, tuple[np.ndarray, np.ndarray]]  # costs and solutions


class Candidate(NamedTuple):
    """A valid solution. `value` is its cost, and `outputs` are the final outputs of its restart."""

    value: float
    solution: Shaped[np.ndarray, " n"]
    origin: Origin
    restart: int | None = None
    outputs: Outputs = None


class ResultCollector:
    """Keeps the best candidate. Several threads may offer candidates at once.

    `neuron_shape` is the shape of one restart's outputs. With `ranks_repairs`, every invalid final state is repaired
    and ranked with the other candidates. Otherwise a repaired solution is only a fallback.
    """

    def __init__(self, problem: Problem, neuron_shape: tuple[int, ...], ranks_repairs: bool) -> None:
        self.problem, self._neuron_shape, self._ranks_repairs = problem, neuron_shape, ranks_repairs
        self.best: Candidate | None = None
        self._ties: list[Candidate] = []
        self._lock = threading.Lock()

    def add_restarts(
        self, results: RestartResults, outputs: Outputs, first_row: int, first_restart: int
    ) -> list[Candidate]:
        """Offer the best solution of each origin among `results`, and return those candidates.

        `outputs` are those of the entire batch, in which `results` begin at `first_row`.
        """
        # A network with a custom `decode` may have outputs of any shape, which the problem cannot repair.
        has_neuron_shape = getattr(outputs, "shape", ())[:-1] == self._neuron_shape
        sources: _Sources = {
            Origin.FINAL: (results.costs, results.solutions),
            Origin.SEEN: (results.best_costs, results.best_solutions),
        }
        is_repairable = has_neuron_shape and math.prod(self._neuron_shape) == self.problem.neuron_count
        is_repairable &= not is_complex(outputs)
        if is_repairable and not self.problem.is_custom and (self._ranks_repairs or np.isnan(results.best_costs).all()):
            sources |= self._repair_invalid(results, lambda rows: np.asarray(outputs)[..., first_row + rows])
        candidates = []
        for origin, (costs, solutions) in sources.items():
            i = find_best_index(costs)
            if i is not None and not (origin is Origin.SEEN and costs[i] == results.costs[i]):
                row = fetch_row(outputs, first_row + i, -1) if has_neuron_shape else None
                candidates.append(Candidate(float(costs[i]), solutions[i].copy(), origin, first_restart + i, row))
        self.offer(candidates)
        return candidates

    def offer(self, candidates: list[Candidate]) -> None:
        """Update `best`: of the candidates within rounding error of the minimum, the first by origin and restart.

        Rounding differs between rotations of one tour, and must not let a repaired solution displace a final state.
        The choice does not depend on the order of the calls.
        """
        with self._lock:
            ranked = sorted([*self._ties, *candidates], key=self._get_sort_key)
            if not ranked:
                return
            self._ties = [minimum := ranked[0]]
            error = estimate_sum_error(abs(minimum.value), len(minimum.solution))
            limit = minimum.value + min(error, 0.5)  # distinct integers never tie
            for candidate in ranked[1:]:
                is_tie = self._get_sort_key(candidate)[:2] <= (self.is_fallback(minimum), limit)
                if is_tie and self._get_sort_key(candidate)[2:] < self._get_sort_key(self._ties[-1])[2:]:
                    self._ties.append(candidate)
            self.best = self._ties[-1]

    def is_fallback(self, candidate: Candidate) -> bool:
        return candidate.origin is Origin.REPAIRED and not self._ranks_repairs

    def _repair_invalid(self, results: RestartResults, get_outputs: Callable[[np.ndarray], np.ndarray]) -> _Sources:
        """Return the costs and solutions from repairing the invalid final states that did not diverge."""
        rows = np.flatnonzero(np.isnan(results.costs) & (results.status_codes != STATUS_CODES[Status.DIVERGED]))
        rows = rows if self._ranks_repairs else rows[:_MAX_FALLBACK_REPAIRS]
        if not rows.size:
            return {}
        solutions, costs = results.solutions.copy(), np.full(len(results.costs), np.nan)
        solutions[rows] = self.problem.repair(np.moveaxis(get_outputs(rows), -1, 0))
        costs[rows] = self.problem.compute_costs(solutions[rows])
        return {Origin.REPAIRED: (costs, solutions)}

    def _get_sort_key(self, best: Candidate) -> tuple[bool, float, int, int]:
        return self.is_fallback(best), best.value, _ORIGIN_RANKS[best.origin], best.restart or 0


class JobResult(NamedTuple):
    """The restarts of one job. `candidates` holds the best solution of each origin in each of its batches."""

    results: RestartResults
    history: dict[str, PyTree]
    candidates: list[Candidate]


class Reduction(NamedTuple):
    """The original of a presolved problem, and the map from the reduced problem's solutions to the original's."""

    original: Problem
    restore_solutions: Callable[[np.ndarray], np.ndarray]


class RestartDriver(contextlib.ExitStack):
    """Runs jobs on instances of one shape, inside a `with` block. Restart indices continue from job to job."""

    def __init__(
        self,
        runner: RestartRunner,
        instances: Sequence[PreparedInstance],
        control: RunControl,
        ranks_repairs: bool,
        reduction: Reduction | None = None,
    ) -> None:
        super().__init__()
        self.runner, self.control, self._reduction = runner, control, reduction
        self._last_checked_cost: float | np.ndarray = math.nan
        self.collectors = {
            instance: ResultCollector(instance.problem, instance.data.neurons, ranks_repairs) for instance in instances
        }
        self._executor = self.enter_context(Executor(runner.plan.devices, runner.options.dtype, control))
        if runner.plan.problem_count == 1:  # tracing would copy the data too, but as part of the compilation time
            jax.block_until_ready(instances[0].get_device_data(runner.options.dtype, runner.plan.device))
        self._next_restart = 0
        self._result_shapes: tuple[PyTree, dict[str, PyTree]] | None = None

    @property
    def collector(self) -> ResultCollector:
        """The collector of a driver that has a single instance."""
        (collector,) = self.collectors.values()
        return collector

    @property
    def step_seconds(self) -> float:
        return self.runner.timer.step_seconds

    def run(self, job: Job) -> JobResult:
        """Run one job of a driver that has a single instance. The job may have other data for the same problem."""
        return self.run_all([job])[0]

    def run_all(self, jobs: Sequence[Job]) -> list[JobResult]:
        """Run jobs that differ only in their instances, until they finish or the run control stops them."""
        jobs, plan = [job._replace(indices=self._next_restart) for job in jobs], self.runner.plan
        outputs = dict(zip((job.instance for job in jobs), self._allocate(jobs), strict=True))
        batches = group_into_batches([part for job in jobs for part in split_job(job, plan)], plan)
        worker_count = len(batches) if self.step_seconds * jobs[0].steps > _MIN_THREADED_SECONDS else 1
        self._executor.compile(functools.partial(self.runner.trace_functions, jobs[0]), worker_count)
        required_count = 0 if self._next_restart else 1  # the first batch always runs, so that there is a result
        self._executor.map(functools.partial(self._run_batch, outputs), batches, required_count, worker_count)
        self._next_restart += jobs[0].restarts
        return list(outputs.values())

    def measure_step_seconds(self, job: Job) -> float:
        """Return the seconds for one step of a batch while every core is busy. No result is collected."""
        self._executor.compile(functools.partial(self.runner.trace_functions, job), self.runner.plan.parallelism)
        self._executor.run_on_all_cores(functools.partial(self.runner.time_block, job))
        return self.step_seconds

    def check_target(self, cost: float | np.ndarray, solution: np.ndarray) -> None:
        """Stop the run if `solution`, whose cost on the searched problem is `cost`, meets the target."""
        options = self.runner.options
        if options.target is None or cost == self._last_checked_cost:
            return
        problem, self._last_checked_cost = self.collector.problem, cost
        if self._reduction is not None:  # a reduction adds rounding errors of its own
            problem, solution = self._reduction.original, self._reduction.restore_solutions(solution)
            cost = problem.compute_costs(solution)
        if options.is_target_met(problem, float(cost), solution):
            self.control.stop("target")

    def _allocate(self, jobs: Sequence[Job]) -> list[JobResult]:
        """Allocate the host arrays for the results of `jobs`, after checking that they fit in memory."""
        job, batch_size = jobs[0], self.runner.plan.batch_size
        if self._result_shapes is None:
            with self.control.exclude_compilation():
                self._result_shapes = self.runner.get_result_shapes(job)
        (solution, record), record_count = self._result_shapes, job.steps // self.runner.tracker_config.record_every + 1
        restart_bytes = RestartResults.get_restart_bytes(count_bytes(solution) // batch_size)
        restart_bytes += record_count * count_bytes(record) // batch_size
        hint = "Use fewer restarts" + (", a larger `record_every`, or fewer recorded quantities." if record else ".")
        count = job.restarts * len(jobs)
        check_memory(f"The result of {count:,} restarts", count * restart_bytes, hint)
        outputs = []
        for _ in jobs:
            results = RestartResults.allocate(job.restarts, solution.shape[0], solution.dtype)
            history = allocate_history(record, job.restarts, record_count) if record else {}
            outputs.append(JobResult(results, history, []))
        return outputs

    def _run_batch(
        self, outputs: dict[PreparedInstance, JobResult], parts: Sequence[JobSlice], device: jax.Device
    ) -> None:
        """Run one batch, copy its rows into `outputs`, and pass its candidates to the collectors."""

        def check_solution(solution: np.ndarray) -> None:
            self.check_target(self.collector.problem.compute_costs(solution), solution)

        start_time = self.control.seconds
        batch = self.runner.run_batch(parts, device, self.control, check_solution)
        results, group_size = RestartResults(*map(np.asarray, batch.results)), self.runner.plan.group_size
        for i, part in enumerate(parts):
            (job, rows), source_rows = part, slice(i * group_size, i * group_size + part.restart_count)
            part_results = results.select(source_rows)
            destination, collector = outputs[job.instance], self.collectors.get(job.instance) or self.collector
            for array, values in zip(destination.results, part_results, strict=True):
                array[rows] = values
            for array, values in zip(*map(jax.tree.leaves, (destination.history, batch.history)), strict=True):
                array[rows] = values[source_rows]
            first_restart = self._next_restart + rows.start
            candidates = collector.add_restarts(part_results, batch.final_state.x, source_rows.start, first_restart)
            destination.candidates.extend(candidates)
            if (best := collector.best) and not collector.is_fallback(best):
                self.check_target(best.value, best.solution)
        if self.runner.plan.is_on_cpu:  # an accelerator's batch also waits for its turn
            self.control.reserved_seconds = max(self.control.seconds - start_time - batch.seconds, 0)

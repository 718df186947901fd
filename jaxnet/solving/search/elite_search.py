"""The general planned search: rounds of restarts, reheated from the best solutions if the network supports that."""

import itertools
import math
from collections.abc import Iterable

import numpy as np

from jaxnet.core.capabilities import HasStallLimit
from jaxnet.core.network import Data
from jaxnet.engine.jobs import Job
from jaxnet.solving.driver import JobResult
from jaxnet.solving.search.base import RoundAccumulator, SearchStrategy, reheat_job
from jaxnet.solving.tasks import SearchResult, Task

_MAX_RANDOM_ROUNDS = 4  # from random initial states, before reheating begins
_ELITE_SIZE = 4
_MAX_STALLED_ROUNDS = 40  # without improvement, after which the elite set is discarded
_REHEAT_FRACTION = 0.3  # of the steps of a full run

# Without a time limit, the search is limited by work and not by the clock, so that a seed gives one result.
_MAX_ROUNDS = 24
_DEFAULT_WORK = 3e9  # a few seconds of one core
_MAX_WORK = 5e10


class EliteSet:
    """The best solutions that have distinct costs."""

    def __init__(self) -> None:
        self.solutions: dict[float, np.ndarray] = {}
        self.round_count = self.stalled_count = 0

    @property
    def min_cost(self) -> float:
        return min(self.solutions, default=math.inf)

    def add(self, finished: JobResult) -> None:
        """Merge the best solutions of a round. A new solution replaces one of equal cost, to move along plateaus."""
        previous_minimum, results = self.min_cost, finished.results
        top = np.argsort(results.best_costs)[: 4 * _ELITE_SIZE]
        pairs = [*zip(results.best_costs[top], results.best_solutions[top], strict=True)]
        pairs += [(best.value, best.solution) for best in sorted(finished.candidates, key=lambda c: c.restart or 0)]
        self.merge_solutions(pairs)
        self.round_count += 1
        self.stalled_count = 0 if self.min_cost < previous_minimum else self.stalled_count + 1

    def merge_solutions(self, pairs: Iterable[tuple[float, np.ndarray]]) -> None:
        """Merge pairs of a cost and a solution, without counting a round."""
        self.solutions |= {float(f"{cost:.11e}"): solution for cost, solution in pairs if not np.isnan(cost)}
        self.solutions = {cost: self.solutions[cost] for cost in sorted(self.solutions)[:_ELITE_SIZE]}

    def sample(self, rng: np.random.Generator, count: int) -> np.ndarray:
        return rng.choice(np.stack(list(self.solutions.values())), count)


class EliteSearch(SearchStrategy):
    """Repeats a job in rounds. If the task allows it, later rounds are reheated from an elite set and shortened."""

    _round_factor = 1.0  # on every limit on the number of rounds; a subclass may raise it during the search

    @staticmethod
    def is_applicable(task: Task, data: Data) -> bool:
        return task.restarts is None

    def run(self, job: Job) -> SearchResult:
        task, driver, control, stall_limit = self.task, self.driver, self.control, math.inf
        if control.time_limit is None and isinstance(job.network, HasStallLimit):
            stall_limit = job.network.patience(job.instance.data)
        job, expected_rounds = self._plan_rounds(job, stall_limit)
        reheat_steps = math.ceil(_REHEAT_FRACTION * job.steps) if task.allows_shortening else job.steps
        random_rounds = min(max(int(expected_rounds / 5), 1), _MAX_RANDOM_ROUNDS if math.isinf(stall_limit) else 2)
        if control.time_limit is None:
            reheated_rounds = expected_rounds - random_rounds
            control.work_planned = job.restarts * (random_rounds * job.steps + reheated_rounds * reheat_steps)

        rng, elite, accumulator = np.random.default_rng(task.options.seed), EliteSet(), RoundAccumulator()
        if task.start is not None:
            elite.solutions, random_rounds = {float(task.problem.compute_costs(task.start)): task.start}, 0
        max_rounds = int(expected_rounds) if control.time_limit is None else math.inf
        for round_count in itertools.count(1):
            round_job = job
            if task.allows_reheating and elite.round_count >= random_rounds:
                round_job = self._create_reheated_job(job, rng, elite, reheat_steps)
            if task.allows_shortening and accumulator.restart_count:
                steps = self.clip_steps(round_job.steps, control.seconds_left, driver.step_seconds)
                round_job = round_job._replace(steps=steps)
            finished = driver.run(round_job)
            accumulator.add(finished, is_reheated=round_job.init is not job.init)
            elite.add(finished)
            stalled_count = elite.stalled_count / self._round_factor
            if control.should_stop() or stalled_count >= stall_limit or round_count >= self._round_factor * max_rounds:
                break
            if stalled_count >= _MAX_STALLED_ROUNDS:
                elite = EliteSet()
        return accumulator.build_result(job.steps)

    def _create_reheated_job(self, job: Job, rng: np.random.Generator, elite: EliteSet, steps: int) -> Job:
        """Return a round of `steps` steps that starts near the elite solutions, or `job` if there are none."""
        return reheat_job(job, rng, elite.sample(rng, job.restarts), steps) if elite.solutions else job

    def _plan_rounds(self, job: Job, stall_limit: float) -> tuple[Job, float]:
        """Return `job`, shortened to fit the time or work limit if that is allowed, and the expected round count."""
        task, driver, control = self.task, self.driver, self.control
        if control.time_limit is not None:
            if task.allows_shortening:
                steps = self.clip_steps(job.steps, 0.9 * control.seconds_left, driver.measure_step_seconds(job))
                job = job._replace(steps=steps)
            return job, control.time_limit / (driver.step_seconds * job.steps or 1)
        neuron_count = job.network.neuron_count(task.problem)
        step_work = driver.runner.plan.batch_size * neuron_count * (1 + math.sqrt(neuron_count) / 100)
        step_work *= 10 if job.network.serial else {"block": 2, "serial": neuron_count}.get(task.options.update, 1)
        if task.allows_shortening:
            job = job._replace(steps=self.clip_steps(job.steps, _MAX_WORK, step_work))
        round_count = max(int(_DEFAULT_WORK / (step_work * job.steps * _REHEAT_FRACTION)), 1)
        max_rounds = _MAX_ROUNDS if math.isinf(stall_limit) else 10 * int(stall_limit)
        return job, min(round_count, max_rounds) if task.allows_reheating else 1

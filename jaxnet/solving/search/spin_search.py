"""The planned search for spin networks, and the recombination of their solutions."""

import math
from collections.abc import Callable
from typing import cast

import numpy as np
from jaxtyping import Int
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from jaxnet.core.network import Data
from jaxnet.engine.jobs import Job
from jaxnet.engine.results import RestartResults
from jaxnet.networks.population_annealing import PopulationAnnealing
from jaxnet.problems.spin.problem import SpinProblem
from jaxnet.solving.driver import Candidate
from jaxnet.solving.result import Origin
from jaxnet.solving.search.annealing_length import AnnealingLengthSearch
from jaxnet.solving.tasks import Task

Solutions = Int[np.ndarray, "count n"]

_DEFAULT_STEPS = 2000
_FIRST_SINGLE_STEPS = 200  # with one restart for each core; a shorter round is mostly overhead
_MIN_SHORT_STEPS, _MIN_SHORT_RUN_COUNT = 400, 3  # of the short runs of a round of populations
_POPULATION_SPEEDUP = 2.5  # of a sweep, over that of a batch of independent restarts
_DEFAULT_WORK = 2e8  # neurons times steps of a restart: a few seconds
_MAX_MEAN_DEGREE = 6  # in denser graphs, two solutions differ on one connected region, so nothing is gained
_SECONDS_PER_SPIN = 2e-6  # an estimate for the first recombination, which cannot be interrupted
_MAX_STALLED_SOLUTIONS = 32  # consecutive solutions without improvement


class SpinSearch(AnnealingLengthSearch):
    """Anneals a spin problem, and recombines the solutions of the longest rounds."""

    @staticmethod
    def is_applicable(task: Task, data: Data) -> bool:
        return task.restarts is None and task.has_variable_length and isinstance(task.problem, SpinProblem)

    def get_default_steps(self) -> float:
        problem = self.task.problem
        affordable_steps = _DEFAULT_WORK / (problem.n * problem.work_per_neuron)
        steps = min(_DEFAULT_STEPS, affordable_steps)
        if isinstance(self.task.network, PopulationAnnealing):
            steps *= _POPULATION_SPEEDUP
        if self.may_end_early():  # the rounds of doubling length add up to at most four times this length
            steps = max(steps, affordable_steps / 4)
        return min(steps, 20 * problem.n)

    def get_first_steps(self) -> int:
        has_low_latency = self.driver.runner.plan.batch_size == 1
        return _FIRST_SINGLE_STEPS if has_low_latency else super().get_first_steps()

    def split_round(self, job: Job) -> list[Job]:
        """Spend half of a long round of populations on short runs.

        A population commits to one basin early, so on some problems many runs gain more than a longer one.
        """
        short_steps = self.clip_steps(max(self.task.problem.n // 2, _MIN_SHORT_STEPS), math.inf, 1)
        run_count = job.steps // (2 * short_steps)
        if not isinstance(job.network, PopulationAnnealing) or run_count < _MIN_SHORT_RUN_COUNT:
            return [job]
        short_runs = job._replace(restarts=run_count * job.restarts, steps=short_steps)
        return [short_runs, job._replace(steps=job.steps - run_count * short_steps)]

    def recombine(self, results: RestartResults) -> None:
        """Recombine the incumbent with the best solutions of a round, and offer the result to the collector."""
        if not (best := self.driver.collector.best) or self.control.should_stop():
            return
        problem = cast("SpinProblem", self.task.problem)
        if _SECONDS_PER_SPIN * problem.n > self.control.seconds_left:
            return
        ranked = np.argsort(results.best_costs)[: np.isfinite(results.best_costs).sum()]
        parents = np.vstack([best.solution, results.best_solutions[ranked]])
        solution = recombine_spins(problem, parents, self.control.should_stop)
        if np.array_equal(solution, best.solution):
            return
        cost = float(problem.compute_costs(solution))
        self.driver.collector.offer([Candidate(cost, solution, Origin.RECOMBINED)])
        self.driver.check_target(cost, solution)


def recombine_spins(problem: SpinProblem, solutions: Solutions, should_stop: Callable[[], bool]) -> np.ndarray:
    """Update the first solution in every connected region in which a later one, or its negative, is better."""
    if problem.density * problem.n > 2 * _MAX_MEAN_DEGREE:
        return solutions[0]
    edges = problem.memoize(
        "edges", lambda: sparse.triu(sparse.coo_array(problem.to_compact_storage().to_maxcut().weights))
    )
    i, j, size = edges.row, edges.col, edges.shape[0]

    def to_partition(solution: np.ndarray) -> np.ndarray:
        return np.append(solution > 0, True)[:size]

    best, stalled_count = to_partition(solutions[0]), 0
    for other in solutions[1:]:
        if stalled_count >= _MAX_STALLED_SOLUTIONS or should_stop():
            break
        differs = best != to_partition(other)
        is_internal = differs[i] == differs[j]
        graph = sparse.csr_array((np.ones(is_internal.sum(), bool), (i[is_internal], j[is_internal])), (size, size))
        count, region = connected_components(graph, directed=False)
        a, b = i[~is_internal], j[~is_internal]
        gain = np.where(best[a] == best[b], 1, -1) * edges.data[~is_internal]
        # Regions that differ do not touch each other, so their gains add; the same holds for those that agree.
        gains = {kind: np.bincount(region[np.where(differs[a] == kind, a, b)], gain, count) for kind in (True, False)}
        kind = max(gains, key=lambda kind: gains[kind].clip(0).sum())
        # Ties flip too, so that later solutions give different region boundaries.
        best = best ^ ((gains[kind][region] >= 0) & (differs == kind))
        stalled_count = 0 if gains[kind].max() > 0 else stalled_count + 1
    is_on = best[:-1] == best[-1] if size > problem.n else best
    return np.where(is_on, 1, problem.off_value).astype(solutions.dtype)

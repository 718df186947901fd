"""The planned search for the move network: reheating the current tour, and recombining populations of restarts."""

import math
from typing import cast

import numpy as np

from jaxnet.core.network import Data
from jaxnet.core.schedules import Linear
from jaxnet.engine.jobs import Job
from jaxnet.problems.tsp.candidate_graph import CandidateGraph, estimate_build_seconds
from jaxnet.problems.tsp.construction import Cities
from jaxnet.problems.tsp.problem import TSP
from jaxnet.solving.driver import Candidate
from jaxnet.solving.result import Origin
from jaxnet.solving.search.base import RoundAccumulator, SearchStrategy, reheat_job
from jaxnet.solving.search.partition_crossover import recombine_tours
from jaxnet.solving.search.tour_population import PAIRS_PER_BATCH, TourPopulation
from jaxnet.solving.tasks import SearchResult, Task

_REHEAT_FRACTION_RANGE = (0.15, 0.6)  # of the steps of a full run
_MAX_STALLED_RESTARTS = 30

_MAX_UNTIMED_CITIES = 1000
_MAX_BUILD_FRACTION = 0.2  # of the remaining time, up to which a step is spent on measuring its duration
_MIN_ANNEALING_STEPS = 6  # a shorter round would not undo the moves of its first steps, so it only descends

# Work is measured in neuron updates.
_DEFAULT_WORK = 5e6  # when there is no time limit: a few seconds
_INITIAL_WORK = 1e6  # before any population, so that an easy problem does not wait for the crossover to compile

_POPULATION_STEPS = 20  # of the restart that creates a member
_MIN_POPULATION_SIZE, _DEFAULT_POPULATION_SIZE, _MAX_POPULATION_SIZE = 32, 128, 512
_POPULATION_GROWTH = 4
_CITIES_PER_CROSSOVER_STEP = 100  # a member's crossovers take about as long as n/100 steps
_POPULATION_TIME_FRACTION = 0.8  # of the remaining time, since the duration of a population is an estimate
_MAX_RANDOM_MEMBER_CITIES = 5000  # with more cities, members begin at the network's own initial states

_MAX_DEFAULT_ASSIGNMENT_CITIES = 2000  # when there is no time limit, since the solver cannot be interrupted


class TourSearch(SearchStrategy):
    """Reheats the current tour, and then evolves as many populations of restarts as the time or work limit allows.

    The best tour of each stage is merged into the incumbent by partition crossover.
    """

    @staticmethod
    def is_applicable(task: Task, data: Data) -> bool:
        return isinstance(data, CandidateGraph) and task.allows_reheating

    def run(self, job: Job) -> SearchResult:
        control, n = self.control, self.task.problem.n
        self._graph: CandidateGraph = job.instance.data
        self._rng, self._accumulator = np.random.default_rng(self.task.options.seed), RoundAccumulator()
        self._step_seconds = self._estimate_step_seconds(job)
        self._incumbent = self._current = self._choose_first_tour()
        max_restarts = min(3 * n + 100, n**2 / 2)  # few restarts cover the local optima of a small problem
        work = min(max(_DEFAULT_WORK, 2 * job.restarts * job.steps * n), max_restarts * n * job.steps)
        if control.time_limit is None:
            control.work_planned = work / n
        else:
            work = math.inf
        if not self._graph.symmetric:
            self._patch_assignment()
        start_time = control.seconds
        work_done = self._reheat_tours(job, work if work < _DEFAULT_WORK else _INITIAL_WORK)
        if work_done < work and not control.should_stop():
            update_seconds = (control.seconds - start_time) / work_done
            self._evolve_populations(job, work - work_done, update_seconds)
        # A restart that is cut short can end at a longer tour than the greedy one.
        self._offer_tour(np.asarray(self._graph.initial_tour), Origin.CONSTRUCTED)
        return self._accumulator.build_result(job.steps)

    def _estimate_step_seconds(self, job: Job) -> float:
        """Return the duration of a step, or 0 if rounds need not be shortened to meet a deadline.

        If there is no time to measure it, return infinity: the first round is then one step from the greedy tour.
        """
        tsp, control = cast("TSP", self.task.problem), self.control
        if not (self.task.allows_shortening and control.time_limit and tsp.n > _MAX_UNTIMED_CITIES):
            return 0
        has_time = estimate_build_seconds(tsp) < _MAX_BUILD_FRACTION * control.seconds_left
        return self.driver.measure_step_seconds(job) if has_time else math.inf

    def _choose_first_tour(self) -> Cities | None:
        """Return the tour from which the first round is reheated, or None for the network's own initial states.

        Under a deadline, the greedy tour replaces a longer `start`, whose first steps would be many times slower.
        """
        start, greedy_tour = self.task.start, np.asarray(self._graph.initial_tour)
        if not self._step_seconds:
            return start
        if start is not None:
            return min(start, greedy_tour, key=self._compute_length)
        return greedy_tour if _MIN_ANNEALING_STEPS * self._step_seconds > self.control.seconds_left else None

    def _reheat_tours(self, job: Job, work: float) -> float:
        """Run rounds that keep every region of the current tour that a restart improves. Return the work done.

        The rounds end after `work`. They begin again from random states after `_MAX_STALLED_RESTARTS` restarts without
        improvement, if those are at least a third of the restarts since they last did.
        """
        control, n, work_done, restart_count, stalled_count = self.control, self._graph.n, 0, 0, 0
        while work_done < work and not (self._accumulator.restart_count and control.should_stop()):
            round_job, current, start_time = self._plan_round(job), self._current, control.seconds
            results = (finished := self.driver.run(round_job)).results
            self._step_seconds = self._step_seconds and (control.seconds - start_time) / round_job.steps
            self._accumulator.add(finished, is_reheated=current is not None)
            work_done += job.restarts * round_job.steps * n
            if not results.steps.any():  # the deadline passed between two rounds
                break
            merge_time = control.seconds
            previous_length = math.inf if current is None else self._compute_length(current)
            self._current = self._merge_tours([current, *results.solutions[results.steps > 0]])
            restart_count, stalled_count = restart_count + job.restarts, stalled_count + job.restarts
            if self._compute_length(self._current) < previous_length * (1 - 1e-12):
                self._update_incumbent(self._current)
                stalled_count = 0
            control.reserved_seconds += control.seconds - merge_time
            if stalled_count >= max(min(_MAX_STALLED_RESTARTS, n / 2), restart_count / 3):
                self._current, restart_count, stalled_count = None, 0, 0
        return work_done

    def _plan_round(self, job: Job) -> Job:
        """Return `job`, reheated from the current tour if there is one, and shortened to end before the deadline."""
        if self._current is not None:
            job = reheat_job(job, self._rng, np.tile(self._current, (job.restarts, 1)), job.steps)
            if self.task.allows_shortening:
                fraction = math.exp(self._rng.uniform(*np.log(_REHEAT_FRACTION_RANGE)))
                job = job._replace(steps=math.ceil(fraction * job.steps))
        if not self._step_seconds:
            return job
        steps = self.clip_steps(job.steps, 0.9 * self.control.seconds_left, self._step_seconds)
        if steps < min(_MIN_ANNEALING_STEPS, job.steps):  # the end of the schedule, at which the temperature is 0
            job = job._replace(network=job.network.replace(progress=Linear(1.0, 1.0)))
        return job._replace(steps=steps)

    def _patch_assignment(self) -> None:
        """Merge the patched assignment relaxation into the incumbent, if there is time for it."""
        control, table = self.control, np.asarray(self._graph.distance_table)
        with control.exclude_compilation():  # it imports `scipy.optimize`, which is slow
            from jaxnet.solving.search.assignment_patching import build_patched_tour, can_solve_assignment
        if control.time_limit is None:
            has_time = len(table) <= _MAX_DEFAULT_ASSIGNMENT_CITIES
        else:
            has_time = can_solve_assignment(table, control.seconds_left / 2)
        if has_time and not control.should_stop():
            origin = Origin.CONSTRUCTED if self.task.start is None else Origin.RECOMBINED
            self._update_incumbent(build_patched_tour(table), origin)
            self._current = self._incumbent

    def _evolve_populations(self, job: Job, work: float, update_seconds: float) -> None:
        """Evolve one population within a finite `work`, or growing ones until the deadline.

        If a population ends behind the incumbent, as much work goes into reheating. So does any work or time that is
        too little for a population.
        """
        control, n, has_deadline = self.control, self._graph.n, self.control.time_limit is not None
        steps = min(_POPULATION_STEPS, job.steps) if self.task.allows_shortening else job.steps
        member_work = n * (steps + n / _CITIES_PER_CROSSOVER_STEP)
        member_seconds = member_work * update_seconds
        max_size = _MIN_POPULATION_SIZE if has_deadline else min(work / member_work, _DEFAULT_POPULATION_SIZE)
        while not control.should_stop():
            affordable_size = min(_POPULATION_TIME_FRACTION * control.seconds_left / member_seconds, max_size)
            if affordable_size < _MIN_POPULATION_SIZE:
                self._reheat_tours(job, work)
                return
            size, start_time = PAIRS_PER_BATCH * int(affordable_size / PAIRS_PER_BATCH), control.seconds
            incumbent_length = self._compute_length(cast("Cities", self._incumbent))
            length = self._evolve_population(job._replace(restarts=size, steps=steps))
            member_seconds, work = (control.seconds - start_time) / size, work - size * member_work
            if length > incumbent_length * (1 + 1e-9):
                self._reheat_tours(job, min(size * member_work, work))
            if not has_deadline:
                return
            max_size = min(_POPULATION_GROWTH * size, _MAX_POPULATION_SIZE)

    def _evolve_population(self, job: Job) -> float:
        """Run the restarts of `job` from random tours, and recombine them until they converge. Return their length."""
        if (n := self._graph.n) <= _MAX_RANDOM_MEMBER_CITIES:
            random_tours = self._rng.permuted(np.tile(np.arange(n), (job.restarts, 1)), axis=1)
            job = reheat_job(job, self._rng, random_tours, job.steps)._replace(network=job.network)
        self._accumulator.add(finished := self.driver.run(job))
        if self.control.should_stop():
            return math.inf
        population = TourPopulation(finished.results.solutions, self._get_distances, self._graph.symmetric)
        dtype, device = self.task.options.dtype, self.driver.runner.plan.device
        for tour in population.evolve(job.instance, dtype, device, self.control, self._rng):
            self._offer_tour(tour)
        self._update_incumbent(best_tour := population.get_best_tour())
        self._current = self._incumbent
        return self._compute_length(best_tour)

    def _update_incumbent(self, tour: Cities, origin: Origin = Origin.RECOMBINED) -> None:
        self._incumbent = self._merge_tours([self._incumbent, tour])
        self._offer_tour(self._incumbent, origin)

    def _offer_tour(self, tour: Cities, origin: Origin = Origin.RECOMBINED) -> None:
        if np.isfinite(cost := float(self.task.problem.compute_costs(tour))):
            self.driver.collector.offer([Candidate(cost, tour.astype(np.int32), origin)])
            self.driver.check_target(cost, tour)
            self.control.best_cost = min(self.control.best_cost, cost)

    def _merge_tours(self, tours: list[Cities | None]) -> Cities:
        """Recombine the tours of distinct lengths. Of tours of equal length, the last is used."""
        merged, *others = {f"{self._compute_length(tour):.12e}": tour for tour in tours if tour is not None}.values()
        for other in others:
            merged = recombine_tours(merged, other, self._get_distances, self._graph.symmetric)
        return merged

    def _get_distances(self, origins: Cities, destinations: Cities) -> np.ndarray:
        """Return edge lengths, from the graph's table if it has one, since that is finite for missing edges."""
        table, tsp = self._graph.distance_table, cast("TSP", self.task.problem)
        return np.asarray(tsp.distance(origins, destinations) if table is None else table[origins, destinations])

    def _compute_length(self, tour: Cities) -> float:
        return float(self._get_distances(tour, np.roll(tour, -1)).sum())

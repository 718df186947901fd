"""The default search for a spin problem with penalty terms, which divides the time among three methods."""

import dataclasses
import math
from collections.abc import Callable
from typing import cast

import numpy as np

from jaxnet import presets
from jaxnet.backend import devices
from jaxnet.core.arrays import as_dtype
from jaxnet.core.network import Network
from jaxnet.core.problem import Problem
from jaxnet.engine import plan as planning
from jaxnet.engine.jobs import RunOptions
from jaxnet.engine.run_control import RunControl
from jaxnet.problems.spin.problem import SpinProblem
from jaxnet.solving.penalties.detection import has_penalties
from jaxnet.solving.penalties.model import MAX_SPARSE_DENSITY
from jaxnet.solving.penalties.reformulation import Reformulation, reformulate
from jaxnet.solving.result import Origin, Result, as_result_value, get_best_result
from jaxnet.solving.tasks import Task, TaskSolver, get_timing

type Method = Callable[[float], float]  # runs for some seconds, and returns the lowest cost that it found

# Fractions of the time limit, for the first run of each method and for the recovery of the constraints.
_TABU_FRACTION, _ANNEALING_FRACTION, _RECOVERY_FRACTION, _REFORMULATION_FRACTION = 0.1, 0.06, 0.6, 0.2
_SAMPLING_FRACTION = 0.1  # of the time for the recovery
_BEST_METHOD_FRACTION = 0.85  # of each later round; tabu search gets the rest
_FIRST_ROUND_SECONDS = 2.0  # with a target, in place of a longer time limit
# Estimates for the recovery, parts of which cannot be interrupted.
_SECONDS_PER_SPARSE_COUPLING, _SECONDS_PER_DENSE_COUPLING = 3e-7, 2.5e-8
_SECONDS_PER_PRODUCT = 5e-7  # in a binary program's objective: an estimate for the shortest round of its search
_MAX_ROUND_FRACTION = 0.3  # of the remaining time, for that round; a larger objective is linearized
_DEFAULT_SECONDS = 3.0  # in place of a time limit, in these estimates
_ANNEALING_WORK, _REFORMULATION_WORK = 2e7, 4e6  # neurons times steps of a restart, in a trial without a time limit
_TABU_WORK, _MAX_TABU_STEPS = 3e5, 25  # n² times the steps of a restart, and those steps, without a time limit
_MAX_TABU_RUN_COUNT = 10
_MAX_ANNEALING_DENSITY = 0.1  # above it, a flip costs annealing as much as it costs tabu search
_SAMPLE_COUNT = 16
_MIN_UNANIMOUS_COUNT, _MAX_OPTIONAL_SECONDS = 4, 0.2  # if that many samples tie, a longer recovery is skipped


def solve_with_penalties(task: Task, control: RunControl, solve_next: TaskSolver) -> Result:
    """Solve a spin problem with penalty terms by several searches, and any other task by one."""
    if PenaltySearch.is_applicable(task):
        return PenaltySearch(task, control, solve_next).run()
    return solve_next(task, control)


class PenaltySearch:
    """Runs tabu search, annealing, and the default search on the recovered constraints, and then the best of them.

    Only the QUBO's own values are compared, so a wrong recovery or a weak penalty costs time but not correctness.
    """

    def __init__(self, task: Task, control: RunControl, solve_task: TaskSolver) -> None:
        self._task, self._control, self._solve_task = task, control, solve_task
        self._problem = cast("SpinProblem", task.problem)
        self._results: list[Result] = []
        self._reformulation: Reformulation | None = None
        self._shortened_methods: set[Method] = set()  # those whose trial was shorter than their default search
        self._is_unanimous = False  # whether independent tabu searches all reached the best value

    @staticmethod
    def is_applicable(task: Task) -> bool:
        return task.is_default_spin_search and has_penalties(cast("SpinProblem", task.problem))

    def run(self) -> Result:
        control = self._control
        costs = self._try_methods()
        if control.time_limit is not None:
            self._fill_time_limit(costs)
        else:
            self._finish_without_time_limit(costs)
        best, count = self._get_best_result(), self._reformulation.constraint_count if self._reformulation else 0
        settings = best.settings | {"start": self._task.start, "seed": self._task.options.seed, "constraints": count}
        return dataclasses.replace(best, settings=settings, **get_timing(control))

    def _try_methods(self) -> dict[Method, float]:
        """Run each method that applies, briefly. Return their lowest costs, in the order of preference."""
        control, seconds = self._control, self._control.seconds_left
        if self._task.options.target is not None and control.time_limit is not None:
            seconds = min(seconds, _FIRST_ROUND_SECONDS + self._estimate_recovery_seconds() / _RECOVERY_FRACTION)
        costs: dict[Method, float] = {self._run_tabu: self._run_tabu(_TABU_FRACTION * seconds)}
        if self._problem.density <= _MAX_ANNEALING_DENSITY and not control.should_stop():
            costs[self._run_annealing] = self._run_annealing(_ANNEALING_FRACTION * seconds)
        if not control.should_stop():
            self._reformulation = self._recover_constraints(_RECOVERY_FRACTION * seconds)
        if not self._reformulation or control.should_stop():
            return costs
        return {self._run_reformulation: self._run_reformulation(_REFORMULATION_FRACTION * seconds)} | costs

    def _fill_time_limit(self, costs: dict[Method, float]) -> None:
        """Run the best method and then tabu search, since a weak penalty's optimum is often near a feasible point.

        With a target, these rounds grow geometrically. Otherwise one round takes all the time.
        """
        control = self._control
        while not control.should_stop():
            seconds = min(control.seconds_left, math.inf if self._task.options.target is None else 2 * control.seconds)
            is_last, deadline = seconds >= control.seconds_left, control.seconds + seconds
            method = min(costs, key=costs.__getitem__)
            if method != self._run_tabu:
                costs[method] = min(costs[method], method(_BEST_METHOD_FRACTION * seconds))
            if not control.should_stop():
                self._run_tabu(deadline - control.seconds)
            if is_last:
                control.stop("time limit")

    def _finish_without_time_limit(self, costs: dict[Method, float]) -> None:
        """Run the best method in full if its trial was shortened, and then tabu search until it stalls."""
        control, method = self._control, min(costs, key=costs.__getitem__)
        is_confirmed = self._is_unanimous and costs[method] == costs[self._run_tabu]
        if method in self._shortened_methods and not (is_confirmed or control.should_stop()):
            method(math.inf)
        for _ in range(_MAX_TABU_RUN_COUNT):
            best_cost = control.best_cost
            if control.should_stop() or self._run_tabu(math.inf) >= best_cost:
                return

    def _get_best_result(self) -> Result:
        return get_best_result(self._results)

    def _create_tabu_task(self) -> Task:
        """Return a task in float64, since penalties hide small costs in float32."""
        return self._create_task(self._problem, presets.tabu(), np.dtype(np.float64))

    def _run_tabu(self, seconds: float) -> float:
        """Run tabu search from the best solution so far."""
        task = self._create_tabu_task()
        if self._control.time_limit is None:
            task = task._replace(steps=min(math.ceil(_TABU_WORK / self._problem.n**2), _MAX_TABU_STEPS))
        start = self._get_best_result().solution if self._results else self._task.start
        return self._add_result(self._run_phase(task._replace(start=start), seconds))

    def _run_annealing(self, seconds: float) -> float:
        task = self._shorten_trial(
            self._run_annealing, self._task._replace(options=self._get_options()), _ANNEALING_WORK
        )
        return self._add_result(self._run_phase(task, seconds))

    def _shorten_trial(self, method: Method, task: Task, work: float) -> Task:
        """Return `task`, limited to `work` if it is the first run of `method` in a search without a time limit."""
        if self._control.time_limit is not None or method in self._shortened_methods:
            return task
        self._shortened_methods.add(method)
        return task._replace(sufficient_steps=work / (task.problem.n * task.problem.work_per_neuron))

    def _estimate_recovery_seconds(self) -> float:
        density, n = self._problem.density, self._problem.n
        return n**2 * (
            _SECONDS_PER_DENSE_COUPLING if density > MAX_SPARSE_DENSITY else _SECONDS_PER_SPARSE_COUPLING * density
        )

    def _recover_constraints(self, seconds: float) -> Reformulation | None:
        if self._estimate_recovery_seconds() > min(seconds, self._control.seconds_left):
            return None
        control, deadline = self._control, self._control.seconds + seconds
        task = self._create_tabu_task()._replace(restarts=_SAMPLE_COUNT, steps=1)
        if len(self._results) > 1:  # a step is too short for a descent from random bits if there are very many
            task = task._replace(start=self._results[-1].best_solutions[:_SAMPLE_COUNT].clip(self._problem.off_value))
        self._add_result(minima := self._run_phase(task, _SAMPLING_FRACTION * seconds))
        samples = np.vstack([np.asarray(self._get_best_result().solution), minima.best_solutions[minima.completed]])
        values = self._problem.evaluate(samples)
        self._is_unanimous = len(values) > _MIN_UNANIMOUS_COUNT and np.allclose(values, values[0], rtol=1e-9, atol=0)
        if self._is_unanimous and self._estimate_recovery_seconds() > _MAX_OPTIONAL_SECONDS:
            return None

        def get_seconds_left() -> float:
            return 0 if control.should_stop() else min(deadline - control.seconds, control.seconds_left)

        available = _DEFAULT_SECONDS if control.time_limit is None else control.seconds_left
        max_product_count = _MAX_ROUND_FRACTION * available / _SECONDS_PER_PRODUCT
        return reformulate(self._problem, samples > 0, get_seconds_left, max_product_count)

    def _run_reformulation(self, seconds: float) -> float:
        """Solve the reformulation. Return the lowest cost on the QUBO, or infinity if another run cannot lower it."""
        problem, reformulation = self._problem, cast("Reformulation", self._reformulation)
        if (solutions := reformulation.optimum) is None:
            network = presets.get(presets.get_default_name(reformulation.problem))
            task = self._create_task(reformulation.problem, network, as_dtype(reformulation.problem.dtype))
            if reformulation.may_be_infeasible or self._is_unanimous:
                task = self._shorten_trial(self._run_reformulation, task, _REFORMULATION_WORK)
            task = task._replace(options=task.options._replace(target=None))
            result = self._run_phase(task, seconds)
            # Feasible points exist, so a run that found none may have spent its time on the set-up.
            is_inconclusive = result.solution is None and not reformulation.may_be_infeasible
            if is_inconclusive and math.isfinite(seconds) and not self._control.should_stop():
                result = self._run_phase(task, 2 * seconds)
            solutions = result.best_solutions[np.argsort(result.best_values)[:_SAMPLE_COUNT]]
            if result.solution is None:
                solutions = result.solutions[:_SAMPLE_COUNT].clip(min=0)
            else:
                solutions = np.vstack([result.solution, solutions[solutions[:, 0] >= 0]])
        candidates = np.where(reformulation.restore_bits(solutions) > 0, 1, problem.off_value)
        solution = candidates[np.argmin(problem.compute_costs(candidates))]
        value = as_result_value(problem, problem.evaluate(solution))
        template = dataclasses.replace(self._results[0], origin=Origin.REFORMULATED, restart=None, outputs=None)
        cost = self._add_result(dataclasses.replace(template, solution=solution, value=value))
        return cost if reformulation.optimum is None else math.inf

    def _get_options(self) -> RunOptions:
        """Return the options of the next phase, whose seed differs from that of every earlier one."""
        options = self._task.options
        return options._replace(seed=options.seed ^ (len(self._results) << 20))

    def _create_task(self, problem: Problem, network: Network, dtype: np.dtype) -> Task:
        options = self._get_options()._replace(dtype=dtype, update="synchronous", kernel=None)
        task = self._task._replace(problem=problem, network=network, options=options, start=None)
        task = task._replace(has_default_network=problem is not self._problem)
        return task._replace(local_devices=planning.choose_devices(task.get_workload()))

    def _run_phase(self, task: Task, seconds: float) -> Result:
        with self._control.open_child(seconds) as child, devices.use_device(task.options.dtype, task.local_devices[0]):
            return self._solve_task(task, child)

    def _add_result(self, result: Result) -> float:
        """Store `result`, stop the search if it meets the target, and return its cost."""
        self._results.append(result)
        control, cost = self._control, self._problem.sign * result.value
        control.best_cost = min(control.best_cost, cost)
        if self._task.options.is_target_met(self._problem, cost, result.solution):
            control.stop("target")
        return cost

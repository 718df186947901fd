"""Running the tasks of a `solve` call, each through the stages and the search strategy that apply to it."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import cast

import numpy as np

from jaxnet.backend import devices
from jaxnet.core.capabilities import SupportsReheat
from jaxnet.engine import plan as planning
from jaxnet.engine.jobs import Job, PreparedInstance
from jaxnet.engine.restarts import RestartRunner
from jaxnet.engine.results import find_best_index
from jaxnet.engine.run_control import InterruptibleRunner, RunControl, as_time_limit
from jaxnet.solving import arguments
from jaxnet.solving.branch_and_bound import solve_with_branch_and_bound
from jaxnet.solving.construction import solve_if_trivial, solve_or_construct
from jaxnet.solving.driver import Candidate, RestartDriver
from jaxnet.solving.penalties.search import solve_with_penalties
from jaxnet.solving.presolve.city_clusters import solve_with_clusters
from jaxnet.solving.presolve.duplicate_cities import DuplicateCityMerging
from jaxnet.solving.presolve.edge_penalty import EdgePenalty
from jaxnet.solving.presolve.spin_elimination import SpinElimination
from jaxnet.solving.problem_batches import skip_task, solve_in_batches
from jaxnet.solving.result import Origin, Result
from jaxnet.solving.search.base import FixedRestarts, SearchStrategy, reheat_job
from jaxnet.solving.search.constrained_search import ConstrainedSearch
from jaxnet.solving.search.elite_search import EliteSearch
from jaxnet.solving.search.function_search import FunctionSearch
from jaxnet.solving.search.spin_phases import solve_in_phases
from jaxnet.solving.search.spin_search import SpinSearch
from jaxnet.solving.search.tour_search import TourSearch
from jaxnet.solving.tasks import Task, TaskSolver, build_result, describe_runner, get_timing
from jaxnet.solving.warm_starts import create_warm_start

# A stage changes, divides or answers a task. Its last argument solves a task by the later stages and then a search.
type Stage = Callable[[Task, RunControl, TaskSolver], Result]

STAGES: tuple[Stage, ...] = (
    solve_or_construct,
    solve_with_penalties,
    solve_with_branch_and_bound,
    DuplicateCityMerging.solve,
    EdgePenalty.solve,
    SpinElimination.solve,
    solve_with_clusters,
    solve_if_trivial,
    solve_in_phases,
)
# A search runs the first strategy that applies.
STRATEGIES: tuple[type[SearchStrategy], ...] = (
    FixedRestarts,
    TourSearch,
    SpinSearch,
    ConstrainedSearch,
    FunctionSearch,
    EliteSearch,
)

_START_SPREAD = 0.1  # so that the restarts of a deterministic network differ


def solve_tasks(tasks: list[Task], time_limit: float | None, progress: bool | None) -> list[Result]:
    """Solve all tasks: in shared batches if they only run a fixed number of random restarts, and otherwise in order."""
    has_random_restarts = all(
        task.restarts is not None and task.init is None and task.start is None and task.options.target is None
        for task in tasks
    )
    if len(tasks) > 1 and has_random_restarts and time_limit is None:
        return solve_in_batches(tasks, progress)
    runner = InterruptibleRunner(progress, len(tasks))
    return runner.run(lambda: _solve_sequentially(tasks, time_limit or math.inf, runner))


def _solve_sequentially(tasks: list[Task], seconds_left: float, runner: InterruptibleRunner) -> list[Result]:
    """Solve one task at a time, each within an equal fraction of the remaining time."""
    results: list[Result] = []
    for task in tasks:
        time_limit = as_time_limit(seconds_left / (len(tasks) - len(results)))
        control = runner.create_control(time_limit, task.problem.sign)
        control.add_elapsed_seconds(task.setup_seconds)
        with devices.use_device(task.options.dtype, task.local_devices[0]):
            result = (skip_task if results and runner.is_interrupted else _solve_task)(task, control)
        results.append(dataclasses.replace(result, seconds=control.seconds))
        results[-1].settings["time_limit"] = time_limit
        seconds_left -= results[-1].seconds
    return results


def _solve_task(task: Task, control: RunControl, stages: Sequence[Stage] = STAGES) -> Result:
    """Pass `task` through `stages` in order, and then search."""
    if not stages:
        return _run_search(task, control)
    return stages[0](task, control, functools.partial(_solve_task, stages=stages[1:]))


def _apply_start(task: Task, job: Job, driver: RestartDriver) -> tuple[Task, Job]:
    """Offer the best of `task.start` as a candidate. Return the task with only that start, and the job to run."""
    solutions = np.atleast_2d(cast("np.ndarray", task.start))
    costs = task.problem.compute_costs(solutions)
    if (index := find_best_index(costs)) is not None:
        driver.collector.offer([Candidate(float(costs[index]), solutions[index], Origin.START)])
    if isinstance(task.network, SupportsReheat) and not task.allows_reheating:  # otherwise the search reheats
        rows = solutions[np.arange(job.restarts) % len(solutions)]
        warm_job = reheat_job(job, np.random.default_rng(task.options.seed), rows, job.steps)
        job = warm_job._replace(network=job.network) if job.network.serial else warm_job
    return task._replace(start=solutions[index or 0]), job


def _run_search(task: Task, control: RunControl) -> Result:
    """Prepare the task's data and plan, and run the first of `STRATEGIES` that applies."""
    problem, network, options = task.problem, task.network, task.options
    data = planning.prepare_data(network, problem, task.local_devices[0], options.kernel)
    with control.exclude_compilation():
        init, restarts = arguments.resolve_init(task.init, problem, network, data, task.restarts, options.seed)
        if task.start is not None and not isinstance(network, SupportsReheat):
            warm_start = create_warm_start("start", task.start, problem, network, data, spread=_START_SPREAD)
            init = warm_start if restarts is None else warm_start.build_states(restarts, options.seed)
    task = task._replace(restarts=restarts)
    steps, plan, instance = (
        task.steps or network.default_steps(data),
        task.make_plan(control.time_limit),
        PreparedInstance(problem, data),
    )
    if restarts is not None:
        work = steps * network.neuron_count(problem) * problem.work_per_neuron
        plan = planning.fit_to_time_limit(plan, work, control.time_limit)
    runner = RestartRunner(network, instance, options, plan)
    job = Job(instance, network, restarts or plan.batch_size * plan.parallelism, steps, init)
    with RestartDriver(runner, [instance], control, ranks_repairs=restarts is None, reduction=task.reduction) as driver:
        strategy = next(strategy for strategy in STRATEGIES if strategy.is_applicable(task, data))
        search_task, job = (task, job) if task.start is None else _apply_start(task, job, driver)
        search = strategy(search_task, driver).run(job)
    settings = describe_runner(runner, network)
    return build_result(task, search, driver.collector.best, get_timing(control), settings, data)

"""Solving a list of problems in shared batches, when each only runs a fixed number of random restarts."""

import collections
import math
from collections.abc import Sequence

from jaxnet.backend import devices
from jaxnet.engine import plan as planning
from jaxnet.engine.jobs import Job
from jaxnet.engine.parameter_batch import ProblemGroup, can_broadcast_data, group_problems
from jaxnet.engine.restarts import RestartRunner
from jaxnet.engine.results import STATUS_CODES, RestartResults, Status
from jaxnet.engine.run_control import InterruptibleRunner, RunControl
from jaxnet.solving.driver import RestartDriver
from jaxnet.solving.result import Result
from jaxnet.solving.tasks import SearchResult, Task, Timing, build_result, describe_runner, get_timing


def solve_in_batches(tasks: list[Task], progress: bool | None) -> list[Result]:
    """Solve all tasks, with the problems whose data has one shape in shared batches."""
    partitions = _partition_tasks(tasks)
    runner = InterruptibleRunner(progress, len(partitions))
    return runner.run(lambda: _solve_partitions(tasks, partitions, runner))


def skip_task(task: Task, control: RunControl) -> Result:
    """Return the result of a task that an interrupt kept from starting."""
    control.stop("interrupt")
    search = SearchResult(RestartResults.allocate(task.restarts or 0, math.prod(task.problem.solution_shape)), {})
    return build_result(task, search, None, get_timing(control), {})


def _solve_partitions(tasks: list[Task], partitions: list[list[int]], runner: InterruptibleRunner) -> list[Result]:
    """Solve one partition at a time, and skip those that follow an interrupt."""
    results: dict[int, Result] = {}
    for indices in partitions:
        if results and runner.is_interrupted:
            results |= {i: skip_task(tasks[i], runner.create_control()) for i in indices}
        else:
            results |= zip(indices, _solve_partition([tasks[i] for i in indices], runner), strict=True)
    return [results[i] for i in range(len(tasks))]


def _partition_tasks(tasks: Sequence[Task]) -> list[list[int]]:
    """Group the indices of tasks that differ only in their problems, with a bound on each group's prepared data."""
    by_settings = collections.defaultdict(list)
    for index, task in enumerate(tasks):
        by_settings[id(task.network), task.options, task.problem.n].append(index)
    partitions: list[list[int]] = []
    for indices in by_settings.values():
        first, size = tasks[indices[0]], len(indices)
        if size > planning.get_max_problem_count(32 * first.problem.n**2):  # as for four float64 matrices
            size = planning.get_max_problem_count(_prepare_groups([first])[0].example.byte_count)
        partitions.extend(indices[start : start + size] for start in range(0, len(indices), size))
    return partitions


def _solve_partition(tasks: Sequence[Task], runner: InterruptibleRunner) -> list[Result]:
    results: dict[int, Result] = {}
    for group in _prepare_groups(tasks):
        members = [tasks[i]._replace(local_devices=group.local_devices) for i in group.instances]
        control = runner.create_control(sign=members[0].problem.sign if len(members) == 1 else None)
        results |= zip(group.instances, _solve_group(group, members, control), strict=True)
    return [results[i] for i in range(len(tasks))]


def _prepare_groups(tasks: Sequence[Task]) -> list[ProblemGroup]:
    first, problems = tasks[0], [task.problem for task in tasks]
    return group_problems(first.network, problems, [first.options] * len(tasks), first.steps, {}, first.restarts or 1)


def _solve_group(group: ProblemGroup, tasks: Sequence[Task], control: RunControl) -> list[Result]:
    """Solve a group. Each result reports an equal part of the run time, and the first all the compilation time."""
    task, instances = tasks[0], list(group.instances.values())
    restarts, network, options = task.restarts or 1, group.network, group.options
    broadcasts, data_bytes = can_broadcast_data(network, group.example, options), group.example.byte_count
    plan = planning.combine_problems(task.make_plan(), task.get_workload(), len(tasks), data_bytes, broadcasts)
    runner = RestartRunner(network, group.example, options, plan)
    control.work_planned = len(tasks) * restarts * group.steps
    with devices.use_device(options.dtype, plan.device), RestartDriver(runner, instances, control, False) as driver:
        job_results = driver.run_all([Job(instance, network, restarts, group.steps) for instance in instances])
    settings, seconds = describe_runner(runner, network), control.seconds / len(tasks)
    results: list[Result] = []
    for task, instance, (restart_results, history, _) in zip(tasks, instances, job_results, strict=True):
        is_stopped = control.stopped_by and restart_results.status_codes.max() >= STATUS_CODES[Status.CUT_SHORT]
        stopped_by = control.stopped_by if is_stopped else None
        compile_seconds = 0.0 if results else control.compile_seconds
        timing = Timing(stopped_by=stopped_by, seconds=seconds, compile_seconds=compile_seconds)
        search = SearchResult(restart_results, history, group.steps, restart_results.started_count)
        results.append(build_result(task, search, driver.collectors[instance].best, timing, settings, instance.data))
    return results

"""`study`: networks × a parameter grid × problems × restarts."""

import collections
import os
from collections.abc import Callable, Mapping, Sequence

import jax
import numpy as np
from jax.typing import DTypeLike
from numpy.typing import ArrayLike

from jaxnet.backend import distributed
from jaxnet.backend.scopes import use_call_scope
from jaxnet.core.network import Network
from jaxnet.core.parameter_grid import as_grid_axes, find_grid_value
from jaxnet.core.problem import Problem
from jaxnet.core.update_orders import check_update
from jaxnet.engine.executor import Executor
from jaxnet.engine.jobs import RunOptions
from jaxnet.engine.plan import KernelName
from jaxnet.engine.run_control import InterruptibleRunner, RunControl
from jaxnet.engine.summaries import summarize_jobs
from jaxnet.presets import as_network
from jaxnet.solving import arguments
from jaxnet.studies.checkpoint import Checkpoint
from jaxnet.studies.collector import StudyCollector
from jaxnet.studies.definition import StudyDefinition, StudyProblem
from jaxnet.studies.entries import JournalEntry, get_range, summarize_restarts
from jaxnet.studies.layout import STEPS_AXIS, RestartRange, Shard, select_disjoint, subtract_ranges
from jaxnet.studies.shards import StudyPlan, Tasks
from jaxnet.studies.table import Table
from jaxnet.validation import InputError, as_count


@distributed.propagate_errors()
@use_call_scope()
def study(
    networks: Network | str | Sequence[Network | str] | Mapping[str, Network | str],
    problems: Problem | Sequence[Problem] | Mapping[str, Problem],
    *,
    grid: Mapping[str, ArrayLike] | None = None,
    restarts: int = 100,
    repeats: int = 1,
    steps: int | None = None,
    stretch: bool = False,
    reference: float | Sequence[float | None] | Mapping[str, float | None] | None = None,
    out: str | os.PathLike[str] | None = None,
    seed: int = 0,
    update: str = "synchronous",
    dtype: DTypeLike | None = None,
    early_stop: bool = True,
    kernel: KernelName | None = None,
    progress: bool | None = None,
) -> Table:
    """Run independent restarts of each network, at each grid point, on each problem, and tabulate their statistics.

    `update`, `dtype`, `early_stop`, `kernel` and `progress` are as for `solve`.

    Args:
        networks: A network or the name of a preset, a list of them, or a dict whose keys label them in the table.
        problems: A problem, a list of them, or a dict whose keys label them in the table.
        grid: Lists of values by parameter name. Every combination runs, and every network must have these parameters.
            The name "steps" sweeps the number of steps of each restart.
        restarts: The number of restarts in each row. All rows use the initial states of `solve` with the same `seed`.
        repeats: The number of rows for each combination. Each uses the next `restarts` initial states.
        steps: The number of steps of each restart. The default is the network's.
        stretch: Whether to fit each network's anneal to the run, by setting `anneal_span` to its default step count
            where it is unset. Otherwise a short run truncates the anneal. Schedules span the run in either case.
        reference: The value that defines success and gaps, a list with one for each problem, or a dict by the
            problems' labels. The default for a problem is the best value found.
        out: A checkpoint directory. The same call resumes from it, and `load` reads its completed restarts. A call
            with more restarts, repeats, grid values, problems or networks extends it, and runs only what is new.
        seed: The seed of the initial states.

    Returns:
        A row for each network, problem, grid point and repeat. After Ctrl-C, it covers the completed restarts.
    """
    labeled = _label_items("networks", networks, lambda item: item if isinstance(item, str) else type(item).__name__)
    networks = {name: as_network(network) for name, network in labeled.items()}
    for network in networks.values():
        check_update(network, update)
    labeled = _label_items("problems", problems, lambda problem: arguments.as_problems([problem])[0].name)
    problems = arguments.as_problems(list(labeled.values()))
    references = arguments.as_references(reference, list(labeled))
    restarts, repeats = as_count("restarts", restarts), as_count("repeats", repeats)
    as_count("The product of `restarts` and `repeats`", restarts * repeats, maximum=2**32)
    steps = None if steps is None else as_count("steps", steps)
    dtypes = [problem.dtype if dtype is None else dtype for problem in problems]
    options = [RunOptions.from_arguments(dtype, seed, update, early_stop, kernel) for dtype in dtypes]
    by_label = dict(zip(labeled, map(StudyProblem, problems, options, references, strict=True), strict=True))
    definition = StudyDefinition(networks, by_label, _as_axes(grid, steps), restarts, repeats, steps, bool(stretch))
    plan, settings = definition.plan, definition.settings | definition.environment
    distributed.check_arguments_match(lambda: [definition.settings, settings["jaxnet"]])
    collector = StudyCollector(definition.layout)
    checkpoint = None if out is None else Checkpoint(out)

    def open_checkpoint() -> list[RestartRange]:
        if checkpoint is None:
            return []
        checkpoint.open(definition)
        return [get_range(entry) for entry in checkpoint.read_entries()]

    # Hosts need not share a file system, so they exchange the ranges that their journals cover.
    by_host = distributed.gather_results(open_checkpoint)
    completed = select_disjoint(RestartRange(*fields) for ranges in by_host for fields in ranges)
    if checkpoint is not None:
        collector.add_entries(checkpoint.read_entries(), completed)
    tasks = distributed.get_local_tasks(plan.create_tasks(subtract_ranges(plan.periods, completed)))
    runner = InterruptibleRunner(progress)
    control = runner.create_control(sign=problems[0].sign if len(problems) == 1 else None)
    control.best_cost = collector.get_best_cost(0)
    on_all_hosts = set.intersection(*({RestartRange(*fields) for fields in ranges} for ranges in by_host))
    on_all_hosts.intersection_update(completed)

    def run_shards() -> list[JournalEntry]:
        """Run this host's tasks, and return the entries that another host may lack."""
        entries = _run_shards(plan, tasks, collector, checkpoint, control)
        return [entry for entry in entries if get_range(entry) not in on_all_hosts]

    for entries in runner.run(lambda: distributed.gather_results(run_shards)):
        for entry in entries:
            collector.add_entry(entry)
    table = collector.build_table(networks, settings)
    if checkpoint is not None and not table.stopped_by and distributed.is_primary_host():
        checkpoint.write_table(table)
    return table


def _run_shards(
    plan: StudyPlan, tasks: Tasks, collector: StudyCollector, checkpoint: Checkpoint | None, control: RunControl
) -> list[JournalEntry]:
    """Run `tasks` until they are done or interrupted, and return all entries that this host has."""

    def run_task(shards: Sequence[Shard], device: jax.Device) -> None:
        group = plan.series[shards[0][0][:2]]
        jobs = group.create_jobs(shards)
        summaries, dtype = summarize_jobs(group.runner, jobs, device, control), group.runner.options.dtype
        for shard, job, summary in zip(shards, jobs, summaries, strict=False):
            entries = summarize_restarts(collector.layout, job.instance.problem, dtype, shard, summary)
            if checkpoint is not None:
                checkpoint.append_entries(entries)
            for entry in entries:
                collector.add_entry(entry)

    by_devices = collections.defaultdict(list)
    for shards in tasks:
        group = plan.series[shards[0][0][:2]]
        by_devices[group.runner.plan.devices, group.runner.options.dtype].append(shards)
        control.work_planned += sum(
            span.restart_count * group.get_step_count(span) for shard in shards for span in shard
        )
    for (local_devices, dtype), device_tasks in by_devices.items():
        with Executor(local_devices, dtype, control) as executor:
            executor.map(run_task, device_tasks)
    return list(collector.entries.values())


def _as_axes(grid: Mapping[str, ArrayLike] | None, steps: int | None) -> dict[str, list[float]]:
    """Convert `grid` to lists of floats, and of integers for the axis `steps`."""
    axes = {name: values.tolist() for name, values in as_grid_axes(grid).items()}
    if STEPS_AXIS in axes:
        if steps is not None:
            raise InputError(f"`steps` must be omitted if `grid` has the axis 'steps', but is {steps}.")
        axes[STEPS_AXIS] = list(map(_as_step_count, axes[STEPS_AXIS]))
    return axes


def _as_step_count(value: float) -> int:
    """Convert a value of the axis `steps`. It may have a rounding error, as the 8 in `np.geomspace(2, 32, 5)` does."""
    nearest = find_grid_value(np.round([value]), value)
    return as_count("Each value of the axis `steps`", value if nearest is None else nearest)


def _label_items(name: str, value: object, get_label: Callable[[object], object]) -> dict[str, object]:
    """Convert the argument `name`, which is one item, a list or a dict, to a dict. Duplicate labels are numbered."""
    if isinstance(value, Mapping):
        labels, items = list(map(str, value)), list(value.values())
    else:
        items = list(value) if isinstance(value, list | tuple) else [value]
        labels = [str(get_label(item)) for item in items]
    if not items:
        raise InputError(f"`{name}` must contain at least one item, but is empty.")
    while len(counts := collections.Counter(labels)) < len(labels):
        labels = [f"{label} #{i + 1}" if counts[label] > 1 else label for i, label in enumerate(labels)]
    return dict(zip(labels, items, strict=True))

"""The division of a study into shards, which are the sets of restarts that workers run.

The division depends only on the study's settings and on its completed ranges, so every host computes the same shards.
Checkpoints do not depend on it.
"""

import collections
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from jaxnet.backend.devices import check_memory
from jaxnet.core.network import Map, Network
from jaxnet.core.network_flags import stretch_anneal
from jaxnet.core.parameter_grid import ParameterGrid
from jaxnet.core.problem import Problem
from jaxnet.engine.jobs import Job, RunOptions, group_into_batches
from jaxnet.engine.parameter_batch import ProblemGroup, group_problems
from jaxnet.studies.layout import STEPS_AXIS, RestartRange, Shard
from jaxnet.validation import InputError

type Tasks = Sequence[Sequence[Shard]]  # the shards of a task run in shared batches

_MAX_SHARD_WORK = 1e9  # neuron updates: about a second on one core, which bounds the loss if a process is killed
_MAX_SHARD_ELEMENTS = 2**20  # over all solutions of a shard
_MIN_SHARD_COUNT = 256  # if there are as many batches, so that many workers finish together
_ROW_BYTES = 6000  # as Python objects, before they become columns
_MIN_UNMIXED_BATCHES = 4  # a grid point that fills this many batches shares none with other points


class SeriesGroup:
    """The series of one network on problems of one shape, which share a runner.

    A series has `point_restarts` restarts at each point of `grid`, for each of the `step_counts`. Its batches are
    those of a separate study for each step count. If `is_mixed`, a batch may contain several grid points. A period
    is a span of restarts with one network and one step count: the entire grid if `is_mixed`, and otherwise one point.
    """

    def __init__(
        self, problems: ProblemGroup, grid: ParameterGrid, point_restarts: int, step_counts: Sequence[int]
    ) -> None:
        self.problems, self._grid, self._point_restarts, self._step_counts = problems, grid, point_restarts, step_counts
        self._grid_restarts = grid.size * point_restarts
        full_size = problems.choose_batch_size(self._grid_restarts)
        self.is_mixed = problems.can_mix and point_restarts < _MIN_UNMIXED_BATCHES * full_size
        self._period = self._grid_restarts if self.is_mixed else point_restarts
        count = len(problems.instances)
        self.runner = problems.create_runner(self._period, count, self.is_mixed, count * self._grid_restarts)
        self.batch_count = count * (self._grid_restarts // self.runner.plan.batch_size)  # for one step count

    def split_series(self) -> Iterator[tuple[int, int]]:
        """Yield (start, stop) for each period of a series."""
        return itertools.pairwise(range(0, len(self._step_counts) * self._grid_restarts + 1, self._period))

    def get_period_index(self, restart_range: RestartRange) -> int:
        """Return the index of the period of `restart_range`. Ranges with the same index run the same network."""
        return restart_range.start // self._period

    def get_step_count(self, restart_range: RestartRange) -> int:
        return self._step_counts[restart_range.start // self._grid_restarts]

    def choose_shard_size(self, step_count: int, max_batch_count: int) -> int:
        """Return the number of restarts in a shard that runs for `step_count` steps."""
        problems, size = self.problems, self.runner.plan.group_size
        if self.runner.plan.problem_count > 1:
            return size
        max_by_work = _MAX_SHARD_WORK / (problems.neuron_count * step_count)
        max_restarts = min(max_by_work, _MAX_SHARD_ELEMENTS / problems.example.problem.n)
        return size * max(min(int(max_restarts // size), max_batch_count), 1)

    def create_jobs(self, shards: Sequence[Shard]) -> list[Job]:
        grid, first = self._grid, shards[0][0]
        network = grid.min_network if self.is_mixed else grid.get_network(self.get_period_index(first) % grid.size)
        jobs = []
        for shard in shards:
            restarts = np.concatenate([np.arange(start, stop) for _, _, start, stop in shard])
            points, indices = np.divmod(restarts % self._grid_restarts, self._point_restarts)
            instance = self.problems.get_instance(shard[0].problem, network)
            swept = grid.get_parameters(points) if self.is_mixed else None
            jobs.append(Job(instance, network, len(indices), self.get_step_count(first), None, indices, swept))
        return jobs


class StudyPlan:
    """The `periods` of a study, and its `series`, which maps (network index, problem index) to a `SeriesGroup`."""

    def __init__(
        self,
        networks: Mapping[str, Network],
        problems: Sequence[Problem],
        options: Sequence[RunOptions],
        grid: Mapping[str, Sequence[float]],
        restarts: int,
        repeats: int,
        steps: int | None,
        stretch: bool = False,
    ) -> None:
        axes = {name: values for name, values in grid.items() if name != STEPS_AXIS}
        step_counts = list(map(int, grid.get(STEPS_AXIS, [] if steps is None else [steps])))
        sweeps, point_restarts = [ParameterGrid(network, axes) for network in networks.values()], restarts * repeats
        row_count = len(networks) * len(problems) * math.prod(map(len, grid.values())) * repeats
        check_memory(f"A table of {row_count:,} rows", row_count * _ROW_BYTES, "Use a coarser grid, or fewer repeats.")
        series: dict[tuple[int, int], SeriesGroup] = {}
        for i, (network, sweep) in enumerate(zip(networks.values(), sweeps, strict=True)):
            samples, count = sweep.get_extreme_parameters() if sweep.size > 1 else {}, sweep.size * point_restarts
            should_stretch = stretch and network.anneals and network.get_anneal_span() is None
            if should_stretch and not isinstance(network, Map):
                requirement = f"`stretch` must be False for {type(network).__name__}, which is not a Map, but is True"
                raise InputError(f"{requirement}. Write its anneal as a schedule, which spans any run.")
            # With None, a group's `steps` is the network's default, which may depend on the problem.
            group_steps = None if should_stretch else max(step_counts, default=None)
            for group in group_problems(sweep.min_network, problems, options, group_steps, samples, count):
                group_grid = ParameterGrid(stretch_anneal(network, group.steps), axes) if should_stretch else sweep
                members = group._replace(network=group_grid.min_network)
                series_group = SeriesGroup(members, group_grid, point_restarts, step_counts or [group.steps])
                series |= dict.fromkeys(itertools.product([i], group.instances), series_group)
        self.series = dict(sorted(series.items()))
        self.groups = list(dict.fromkeys(self.series.values()))
        self.periods = [
            RestartRange(*key, *span) for key, group in self.series.items() for span in group.split_series()
        ]

    def create_tasks(self, ranges: Sequence[RestartRange]) -> Tasks:
        """Divide `ranges`, which are ascending parts of `periods`, into tasks.

        A task is one shard, or one shard of each problem in a shared batch.
        """
        max_batch_count = sum(group.batch_count for group in self.groups) // _MIN_SHARD_COUNT
        by_period = collections.defaultdict(list)
        for key, series_ranges in itertools.groupby(ranges, lambda item: item[:2]):
            group = self.series[key]
            for period, members in itertools.groupby(series_ranges, group.get_period_index):
                period_ranges = list(members)
                size = group.choose_shard_size(group.get_step_count(period_ranges[0]), max_batch_count)
                by_period[group, period].extend(_pack_ranges(period_ranges, size))
        return [task for (group, _), part in by_period.items() for task in group_into_batches(part, group.runner.plan)]


def _pack_ranges(ranges: Sequence[RestartRange], shard_size: int) -> list[Shard]:
    """Divide `ranges` into shards of `shard_size` restarts, so that the short ranges of an extension fill batches."""
    shards: list[list[RestartRange]] = []
    free_count = 0
    for network, problem, start, stop in ranges:
        while start < stop:
            if not free_count:
                shards.append([])
                free_count = shard_size
            count = min(stop - start, free_count)
            shards[-1].append(RestartRange(network, problem, start, start + count))
            start, free_count = start + count, free_count - count
    return list(shards)

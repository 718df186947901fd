"""The indexing of a study's rows and restarts, which depends on neither its shards, its problems nor user code."""

import bisect
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxnet.studies.records import get_record_limit

STEPS_AXIS = "steps"  # the grid axis that sets the length of the run, not a parameter of the network


class RestartRange(NamedTuple):
    """The restarts `start <= index < stop` of a series, which is one network on one problem.

    A series is indexed by grid point, then repeat, then restart. The axis `steps` of a grid varies slowest.
    """

    network: int
    problem: int
    start: int
    stop: int

    @property
    def restart_count(self) -> int:
        return self.stop - self.start

    def overlaps(self, other: RestartRange) -> bool:
        return self[:2] == other[:2] and self.start < other.stop and other.start < self.stop


type Shard = Sequence[RestartRange]  # ascending ranges of one series, which run as one job


def select_disjoint(ranges: Iterable[RestartRange]) -> list[RestartRange]:
    """Return a sorted, pairwise disjoint subset. Of two overlapping ranges the earlier is kept, then the longer.

    The selection does not depend on the input order, and adding ranges in its gaps never displaces a selected range.
    """
    selected: list[RestartRange] = []
    for candidate in sorted(ranges, key=lambda item: (*item[:3], -item.stop)):
        if not (selected and selected[-1].overlaps(candidate)):
            selected.append(candidate)
    return selected


def subtract_ranges(shards: Iterable[RestartRange], completed: Sequence[RestartRange]) -> list[RestartRange]:
    """Return the parts of `shards` that are not in `completed`, which must be sorted and disjoint."""
    remaining = []
    for shard in shards:
        start = shard.start
        index = bisect.bisect_right(completed, shard[:3], key=lambda item: (*item[:2], item.stop))
        while index < len(completed) and completed[index].overlaps(shard):
            if start < completed[index].start:
                remaining.append(shard._replace(start=start, stop=completed[index].start))
            start = completed[index].stop
            index += 1
        if start < shard.stop:
            remaining.append(shard._replace(start=start))
    return remaining


@dataclasses.dataclass(frozen=True)
class StudyLayout:
    """The labels of a study's rows, which are ordered by network, problem, grid point and repeat."""

    network_names: list[str]
    problem_names: list[str]
    signs: list[int]  # for each problem, −1 if its value is maximized and otherwise 1; cost = sign·value
    references: list[tuple[float, ...] | None]  # for each problem, the user's reference cost and its tolerance
    grid: dict[str, list[float]]
    restarts: int  # in one row
    repeats: int
    sizes: list[int] | None = None  # `n` of each problem; an older manifest lacks it

    @property
    def grid_size(self) -> int:
        return math.prod(map(len, self.grid.values()))

    @property
    def point_restarts(self) -> int:
        """The number of restarts at one grid point of a series. Each has its own initial state."""
        return self.repeats * self.restarts

    @property
    def total_restarts(self) -> int:
        return len(self.network_names) * len(self.problem_names) * self.grid_size * self.point_restarts

    def count_records(self, series_index: int) -> int:
        """Return the maximum number of records of the restarts of one grid point, from `series_index` on."""
        return max(self._record_limit - series_index % self.point_restarts, 0)

    @functools.cached_property
    def _record_limit(self) -> int:
        return get_record_limit(self.total_restarts // self.point_restarts)

    @property
    def series_axes(self) -> list[str]:
        """The axes of the grid in the order that indexes a series. A batch has one length, so `steps` is first."""
        return sorted(self.grid, key=lambda name: name != STEPS_AXIS)

    @functools.cached_property
    def _table_points(self) -> list[int]:
        """For each grid point of a series, its index in the order of the table."""
        points = np.arange(self.grid_size).reshape([len(values) for values in self.grid.values()])
        return points.transpose([list(self.grid).index(name) for name in self.series_axes]).ravel().tolist()

    def split_by_row(self, restart_range: RestartRange) -> Iterator[tuple[int, slice]]:
        """Yield the index of each row that the range contributes to, with that row's slice of the range."""
        network, problem, start, stop = restart_range
        first_row = (network * len(self.problem_names) + problem) * self.grid_size * self.repeats
        for row in range(start // self.restarts, (stop - 1) // self.restarts + 1):
            point, repeat = divmod(row, self.repeats)
            span = slice(max(row * self.restarts, start) - start, min((row + 1) * self.restarts, stop) - start)
            yield first_row + self._table_points[point] * self.repeats + repeat, span

    def iterate_rows(self) -> Iterator[tuple[int, int, tuple[float, ...], int]]:
        """Yield each row's network index, problem index, grid values and repeat."""
        networks, problems = range(len(self.network_names)), range(len(self.problem_names))
        return itertools.product(networks, problems, itertools.product(*self.grid.values()), range(self.repeats))

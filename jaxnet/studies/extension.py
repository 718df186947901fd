"""The extension of a stored study by more restarts, repeats, grid values, problems or networks.

Journals are never rewritten. Their entries refer to the layout under which they ran, and are converted when read.
"""

import dataclasses
import itertools
import re
from collections.abc import Mapping, Sequence

import numpy as np

from jaxnet.core.parameter_grid import find_grid_value
from jaxnet.studies.definition import StudyDefinition
from jaxnet.studies.entries import JournalEntry, get_range, get_statistics, split_entry
from jaxnet.studies.layout import RestartRange, StudyLayout

type Grid = Mapping[str, Sequence[float]]


def restrict_definition(
    definition: StudyDefinition,
    network_names: Sequence[str],
    problem_names: Sequence[str],
    grid: dict[str, list[float]],
    restarts: int,
    repeats: int,
) -> StudyDefinition:
    """Return the part of `definition` that has the stored study's labels, `grid`, `restarts` and `repeats`.

    An argument of `definition` that does not include the stored one is kept, so that a comparison of the settings
    reports it. If the part is the whole, `definition` itself is returned.
    """
    part = dataclasses.replace(
        definition,
        networks=_select_items(definition.networks, network_names),
        problems=_select_items(definition.problems, problem_names),
        grid=definition.grid if _match_grid(grid, definition.grid) is None else grid,
        restarts=min(restarts, definition.restarts),
        repeats=min(repeats, definition.repeats),
    )
    is_whole = part.layout == definition.layout and list(part.grid) == list(definition.grid)
    return definition if is_whole else part


def _select_items[Item](items: dict[str, Item], stored_names: Sequence[str]) -> dict[str, Item]:
    """Return the `items` that have `stored_names`, under those names, or all `items` if a name is missing."""
    indices, values = _match_labels(stored_names, list(items)), list(items.values())
    return items if indices is None else {name: values[i] for name, i in zip(stored_names, indices, strict=True)}


class LayoutConversion:
    """The conversion of journal entries from the layout `old` to the layout `new`, which extends it."""

    def __init__(self, old: StudyLayout, new: StudyLayout) -> None:
        self._old, self._new = old, new
        networks = _match_labels(old.network_names, new.network_names)
        problems = _match_labels(old.problem_names, new.problem_names)
        axes = _match_grid(old.grid, new.grid)
        if networks is None or problems is None or axes is None:
            raise ValueError("a layout does not include the one before it")
        self._networks, self._problems = networks, problems
        points = np.arange(new.grid_size).reshape([len(new.grid[name]) for name in new.series_axes])
        points = points.transpose([new.series_axes.index(name) for name in old.series_axes])
        self._points: list[int] = points[np.ix_(*(axes[name] for name in old.series_axes))].ravel().tolist()

    def convert_entry(self, entry: JournalEntry) -> list[JournalEntry]:
        """Return an entry for each row's part of `entry`, with the same initial states in the new layout.

        With several repeats, more restarts move the boundaries between rows. A part that spans a new boundary is
        omitted and runs again, because its statistics cannot be divided.
        """
        old, new, stored = self._old, self._new, get_range(entry)
        series, parts = (self._networks[stored.network], self._problems[stored.problem]), []
        for (_, span), statistics in zip(old.split_by_row(stored), get_statistics(entry), strict=True):
            point, first_state = divmod(stored.start + span.start, old.point_restarts)
            start = self._points[point] * new.point_restarts + first_state
            stop = start + span.stop - span.start
            if start // new.restarts == (stop - 1) // new.restarts:
                parts.append((RestartRange(*series, start, stop), [statistics]))
        return split_entry(entry, parts)


def create_conversions(layouts: Mapping[str, StudyLayout]) -> dict[str, list[LayoutConversion]]:
    """Return, for the ID of each of the successive `layouts`, the conversions that lead from it to the last."""
    conversions = list(itertools.starmap(LayoutConversion, itertools.pairwise(layouts.values())))
    return {layout_id: conversions[index:] for index, layout_id in enumerate(layouts)}


def _match_labels(old: Sequence[str], new: Sequence[str]) -> list[int] | None:
    """Return the index in `new` of each label in `old`, or None. A label gets a number if a duplicate is added."""
    by_label: dict[str, int] = {}
    for index, label in enumerate(new):
        by_label[label] = index
        by_label.setdefault(re.sub(r" #\d+$", "", label), index)
    indices = [by_label[label] for label in old if label in by_label]
    return indices if len(set(indices)) == len(old) else None


def _match_grid(old: Grid, new: Grid) -> dict[str, list[int]] | None:
    """Return, for each axis, the index in `new` of each value in `old`, or None if an axis or a value is missing."""
    if old.keys() != new.keys():
        return None
    axes = {}
    for name, values in old.items():
        unused: dict[float | None, list[int]] = {}  # an axis may repeat a value
        for index, value in enumerate(new[name]):
            unused.setdefault(value, []).append(index)
        axis, indices = np.array(new[name]), []
        for value in values:
            if not (candidates := unused.get(value if value in unused else find_grid_value(axis, value))):
                return None
            indices.append(candidates.pop(0))
        axes[name] = indices
    return axes

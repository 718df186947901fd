"""Journal entries, each of which holds the statistics of one range of restarts."""

import itertools
from collections.abc import Sequence
from typing import TypedDict, cast

import numpy as np
from jax.typing import DTypeLike

from jaxnet.core.problem import Problem
from jaxnet.core.tolerances import UNKNOWN_REFERENCE, SuccessCriterion
from jaxnet.engine.summaries import JobSummary
from jaxnet.studies.layout import RestartRange, Shard, StudyLayout
from jaxnet.studies.statistics import RowStatistics

type EntryPart = tuple[RestartRange, list[RowStatistics]]

_SOLUTION_KEYS = ("cost", "tolerance", "solution")


class JournalEntry(TypedDict, total=False):
    """The results of one completed `RestartRange`, whose fields are the first four keys. It is saved as JSON."""

    network: int
    problem: int
    start: int
    stop: int
    tallies: list[RowStatistics]  # for each row of the range; read it with `get_statistics`
    cost: float  # of the best solution; this key and the next two are absent if no solution is valid
    tolerance: float  # of the problem at that cost
    solution: np.ndarray  # stored as nested lists
    kernel: str  # "xla" if absent
    layout: str  # in a file, the ID of the layout to which the range refers; absent for a study's first layout
    piece: int  # the shard number, which replaces the range in format version 1


def get_range(entry: JournalEntry) -> RestartRange:
    return RestartRange(entry["network"], entry["problem"], entry["start"], entry["stop"])


def get_statistics(entry: JournalEntry) -> list[RowStatistics]:
    """Return the statistics of each row of `entry`, which are plain lists if it was read from JSON."""
    return list(map(RowStatistics.from_json, entry["tallies"]))


def create_entry(
    restart_range: RestartRange, statistics: list[RowStatistics], best: SuccessCriterion | None, solution: object
) -> JournalEntry:
    best_fields = {} if best is None else best._asdict() | {"solution": np.asarray(solution).tolist()}
    return cast(JournalEntry, restart_range._asdict() | {"tallies": statistics} | best_fields)


def split_entry(entry: JournalEntry, parts: Sequence[EntryPart]) -> list[JournalEntry]:
    """Return an entry like `entry` for each of `parts`, best first. Only the first keeps the solution."""

    def get_best_cost(part: EntryPart) -> float:
        return min(statistics.best.best for statistics in part[1])

    without_solution = {key: value for key, value in entry.items() if key not in _SOLUTION_KEYS}
    return [
        cast(JournalEntry, {**(without_solution if index else entry), **restart_range._asdict(), "tallies": rows})
        for index, (restart_range, rows) in enumerate(sorted(parts, key=get_best_cost))
    ]


def summarize_restarts(
    layout: StudyLayout, problem: Problem, dtype: DTypeLike, shard: Shard, summary: JobSummary
) -> list[JournalEntry]:
    """Reduce `summary`, which has one element for each restart of `shard`, to an entry for each of its ranges."""
    best, solution = None, summary.best_solution
    if solution is not None:
        solution = problem.unflatten_solutions(solution)
        best = SuccessCriterion.from_computed_cost(problem, float(np.fmin.reduce(summary.best_costs)), solution, dtype)
    criterion = best or UNKNOWN_REFERENCE
    if reference := layout.references[shard[0].problem]:
        criterion = SuccessCriterion.from_user_cost(problem, reference[0], solution, dtype)
    spans = [[span for _, span in layout.split_by_row(restart_range)] for restart_range in shard]
    record_counts = [
        layout.count_records(restart_range.start + span.start)
        for restart_range, row_spans in zip(shard, spans, strict=True)
        for span in row_spans
    ]
    offsets = np.cumsum([0, *(span.stop - span.start for row_spans in spans for span in row_spans)])[:-1]
    rows = iter(RowStatistics.from_rows(summary, offsets, record_counts, criterion, bool(reference)))
    parts = [
        (restart_range, list(itertools.islice(rows, len(row_spans))))
        for restart_range, row_spans in zip(shard, spans, strict=True)
    ]
    return split_entry(create_entry(*parts[0], best, solution) | {"kernel": summary.kernel}, parts)

"""The aggregation of a study's journal entries into its table."""

import collections
import math
import threading
from collections.abc import Iterable

import numpy as np

from jaxnet.core.network import Network
from jaxnet.core.tolerances import UNKNOWN_REFERENCE, SuccessCriterion
from jaxnet.engine.plan import get_kernel_setting
from jaxnet.studies.columns import STATISTICS_COLUMNS, Columns, complete_columns
from jaxnet.studies.entries import JournalEntry, get_range, get_statistics
from jaxnet.studies.layout import RestartRange, StudyLayout
from jaxnet.studies.records import RecordBlock, RestartRecords, concatenate_blocks, decode_costs
from jaxnet.studies.statistics import MEASURED_COLUMNS, RowStatistics
from jaxnet.studies.table import Table

type RowParts = dict[int, list[tuple[int, RowStatistics]]]  # by row: each part's first index in its series, ascending


class StudyCollector:
    """The entries of disjoint ranges. To bound memory, only each problem's best entry keeps its solution."""

    def __init__(self, layout: StudyLayout) -> None:
        self.layout = layout
        self.entries: dict[RestartRange, JournalEntry] = {}
        self._best_entries: dict[int, JournalEntry] = {}
        self._lock = threading.Lock()

    def add_entry(self, entry: JournalEntry) -> None:
        """Add an entry, unless one with the same range is present. The caller must exclude other overlaps."""
        with self._lock:
            stored = self.entries.setdefault(key := get_range(entry), entry)
            if "solution" not in entry:
                return
            incumbent = self._best_entries.get(entry["problem"])
            if incumbent is None or (entry["cost"], key) < (incumbent["cost"], get_range(incumbent)):
                if incumbent is not None:
                    del incumbent["solution"]
                self._best_entries[entry["problem"]] = self.entries[key] = entry
            elif stored is entry and entry is not incumbent:
                del entry["solution"]

    def add_entries(self, entries: Iterable[JournalEntry], ranges: Iterable[RestartRange]) -> None:
        """Add the entries whose range is one of `ranges`, which must be disjoint."""
        selected = set(ranges)
        for entry in entries:
            if get_range(entry) in selected:
                self.add_entry(entry)

    def get_best_cost(self, problem: int) -> float:
        """Return the lowest cost so far for the index `problem`, or infinity."""
        return self._best_entries[problem]["cost"] if problem in self._best_entries else math.inf

    def build_table(self, networks: dict[str, Network], settings: dict[str, object]) -> Table:
        names = self.layout.problem_names
        solutions = {names[index]: np.array(entry["solution"]) for index, entry in sorted(self._best_entries.items())}
        is_finished = sum(key.restart_count for key in self.entries) == self.layout.total_restarts
        kernels = {entry.get("kernel", "xla") for entry in self.entries.values()}
        settings = settings | {"kernel": get_kernel_setting(kernels)}
        parts: RowParts = collections.defaultdict(list)
        for restart_range, entry in sorted(self.entries.items()):
            rows = zip(self.layout.split_by_row(restart_range), get_statistics(entry), strict=True)
            for (row, span), statistics in rows:
                parts[row].append((restart_range.start + span.start, statistics))
        columns, records = self._build_columns(parts), self._build_records(parts)
        return Table(columns, solutions, networks, None if is_finished else "interrupt", settings, records)

    def _build_columns(self, parts: RowParts) -> Columns:
        """Merge the statistics of each row, and return the label columns followed by the statistics columns."""
        layout = self.layout
        networks, problems, points, repeats = zip(*layout.iterate_rows(), strict=True)
        labels = {
            "network": np.take(layout.network_names, networks),
            "problem": np.take(layout.problem_names, problems),
        }
        for name, values in zip(layout.grid, zip(*points, strict=True), strict=True):
            is_reserved = name in ("network", "problem", "repeat", *STATISTICS_COLUMNS)
            labels["grid." * is_reserved + name] = np.array(values)
        if layout.repeats > 1:
            labels["repeat"] = np.array(repeats)
        criteria = list(map(self._get_criterion, indices := range(len(layout.problem_names))))
        rows = [
            RowStatistics.merge([part for _, part in parts[row]]).compute_columns(layout.signs[index], criteria[index])
            for row, index in enumerate(problems)
        ]
        measured = dict(zip(MEASURED_COLUMNS, map(np.array, zip(*rows, strict=True)), strict=True))
        measured["problem_size"] = np.take(list(map(self._get_problem_size, indices)), problems)
        measured["reference_given"] = np.take([int(item is not None) for item in layout.references], problems)
        return labels | complete_columns(measured)

    def _build_records(self, parts: RowParts) -> RestartRecords | None:
        """Decode the records of each row. Their successes are those that the row's statistics count."""
        layout, rows, signs, tolerances = self.layout, [], [], []
        for row, (_, problem, _, _) in enumerate(layout.iterate_rows()):
            criterion, blocks = self._get_criterion(problem), []
            for series_index, part in parts[row]:
                if part.records and (count := layout.count_records(series_index)):
                    thresholds = [summary.get_success_threshold(criterion) for summary in (part.final, part.best)]
                    costs = decode_costs(part.records)[:count].copy()
                    blocks.append(RecordBlock(series_index % layout.point_restarts, costs, thresholds))
            rows.append(blocks)
            signs.append(layout.signs[problem])
            tolerances.append(self._best_entries[problem]["tolerance"] if problem in self._best_entries else 0.0)
        return concatenate_blocks(rows, signs, tolerances)

    def _get_problem_size(self, problem: int) -> float:
        """Return `n` for the index `problem`. If the layout lacks it, return the size of a solution, or else NaN."""
        if self.layout.sizes is not None:
            return self.layout.sizes[problem]
        return np.size(self._best_entries[problem]["solution"]) if problem in self._best_entries else math.nan

    def _get_criterion(self, problem: int) -> SuccessCriterion:
        """Return the user's reference for the index `problem`, or else its best cost so far."""
        if reference := self.layout.references[problem]:
            return SuccessCriterion(*reference)
        best = self._best_entries.get(problem)
        return UNKNOWN_REFERENCE if best is None else SuccessCriterion(best["cost"], best["tolerance"])

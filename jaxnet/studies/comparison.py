"""Paired tests between two selections of a table's rows, over the initial states that they share."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxnet.core.tolerances import estimate_sum_error
from jaxnet.formatting import escape_control_characters
from jaxnet.studies.columns import Columns
from jaxnet.studies.grouping import group_rows
from jaxnet.studies.paired_tests import Estimate, PairedTest, estimate_mean, run_problem_test, run_start_test
from jaxnet.studies.records import RestartRecords
from jaxnet.studies.text import align_columns
from jaxnet.validation import InputError

_MIN_SIGNIFICANT_PROBLEMS = 6  # with fewer, the two-sided p-value of a rank test is at least 1/16
_MAX_REPR_PROBLEMS = 20


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class PairedComparison:
    """The result of `Table.compare`.

    Attributes:
        a: The labels of the first selection, as text.
        b: Those of the second.
        unit: The independent unit of the tests: "start" for one problem, and "problem" for several.
        pair_count: The number of pairs of restarts that the tests use.
        available_count: The number of pairs that the study ran. It is larger if not every restart has a record.
        values: The test of which restart has the better value. An invalid restart is worse than any valid one.
        success: The test of success.
        validity: The test of validity.
        value_difference: The mean value of `a` minus that of `b`, over the pairs in which both are valid. It is NaN
            for several problems, whose values have different scales.
        gap_difference: The same for the gap, so it is negative if `a` is better. Problems have equal weights, and
            it is NaN if one has no such pair or no gap.
        by_problem: If there are several problems, the comparison on each, by name.
    """

    a: str
    b: str
    unit: str
    pair_count: int
    available_count: int
    values: PairedTest
    success: PairedTest
    validity: PairedTest
    value_difference: Estimate
    gap_difference: Estimate
    by_problem: dict[str, PairedComparison]

    @property
    def p_value(self) -> float:
        """The p-value of `values`, which also distinguishes networks that never succeed or are always valid."""
        return self.values.p_value

    def __repr__(self) -> str:
        scope = f"{len(self.by_problem):,} problems" if self.by_problem else "one problem"
        total = f" of {self.available_count:,}" * (self.pair_count < self.available_count)
        lines = [f"a: {self.a}", f"b: {self.b}"]
        lines.append(f"{self.pair_count:,}{total} pairs of restarts on {scope}. The tests count {self.unit}s.")
        lines += _format_tests("criterion", {"values": self.values, "success": self.success, "validity": self.validity})
        for name, estimate, spec in (("value", self.value_difference, "+.4g"), ("gap", self.gap_difference, "+.2%")):
            if not math.isnan(estimate.value):
                lines.append(f"Mean {name} of a - b where both are valid: {_format_estimate(estimate, spec)}")
        if self.by_problem:
            shown = list(self.by_problem.items())[:_MAX_REPR_PROBLEMS]
            lines += ["", *_format_tests("values by problem", {name: item.values for name, item in shown})]
            omitted_count = len(self.by_problem) - len(shown)
            lines += [f"... and {omitted_count:,} more problems"] * (omitted_count > 0)
            if len(self.by_problem) < _MIN_SIGNIFICANT_PROBLEMS:
                lines.append(f"An overall p-value below 0.05 needs at least {_MIN_SIGNIFICANT_PROBLEMS} problems.")
        return "\n".join(map(escape_control_characters, lines))


def _format_tests(header: str, tests: Mapping[str, PairedTest]) -> list[str]:
    rows = [[header, "a better", "b better", "ties", "a - b [95% interval]", "p-value"]]
    for name, test in tests.items():
        p_value = f"{test.p_value:.3g}" if test.p_value else "<1e-300"
        rows.append([name, *(f"{count:,}" for count in test[:3]), _format_estimate(test[3:6], "+.1%"), p_value])
    return align_columns(rows)


def _format_estimate(estimate: Sequence[float], spec: str) -> str:
    value, low, high = (format(number, spec) for number in estimate)
    return value if math.isnan(estimate[1]) else f"{value} [{low}, {high}]"


class _Restarts(NamedTuple):
    """The records of the repeats of one combination of labels."""

    starts: np.ndarray
    costs: np.ndarray
    successes: np.ndarray

    def take(self, indices: np.ndarray) -> _Restarts:
        return _Restarts._make(array[indices] for array in self)


class RowComparer:
    """The pairing and the tests for the rows of one table. With `seen`, it compares each restart's best state."""

    def __init__(self, columns: Columns, labels: Sequence[str], records: RestartRecords, seen: bool) -> None:
        self._columns, self._labels, self._records, self._state_index = columns, labels, records, int(seen)
        self._offsets: list[int] = [0, *records.counts.cumsum().tolist()]

    def compare_rows(
        self, names: tuple[str, str], masks: Sequence[np.ndarray], varied: Sequence[str]
    ) -> PairedComparison:
        """Compare the rows in the two `masks`, which have the `names`. All labels except `varied` are matched."""
        matched = [name for name in self._labels if name == "problem" or name not in (*varied, "repeat")]
        # If a grid lists a value twice, its rows hold the same restarts.
        distinct = {rows[0] for rows in group_rows(self._columns, self._labels).values()}
        row_pairs: dict[str, list[list[list[int]]]] = {}
        for key, rows in group_rows(self._columns, matched).items():
            sides = [[row for row in rows if mask[row] and row in distinct] for mask in masks]
            if all(sides):
                row_pairs.setdefault(str(key[matched.index("problem")]), []).append(sides)
        results = {problem: self._compare_on_problem(names, pairs) for problem, pairs in row_pairs.items()}
        if not (by_problem := {problem: result for problem, result in results.items() if result is not None}):
            raise InputError(
                f"`a` and `b` must share recorded initial states on a problem, but {names[0]!r} and {names[1]!r} share "
                "none. Restarts are paired only within a problem and a repeat, and only the first starts have records."
            )
        available_count = sum(self._count_pairs(pairs) for pairs in row_pairs.values())
        overall = _combine_problems(by_problem) if len(by_problem) > 1 else next(iter(by_problem.values()))
        return dataclasses.replace(overall, available_count=available_count)

    def _count_pairs(self, row_pairs: list[list[list[int]]]) -> int:
        return sum(min(int(self._columns["restarts"][rows].sum()) for rows in sides) for sides in row_pairs)

    def _read_restarts(self, rows: list[int]) -> _Restarts:
        indices = np.concatenate([np.arange(self._offsets[row], self._offsets[row + 1]) for row in rows])
        records, state = self._records, self._state_index
        return _Restarts(records.starts[indices], records.costs[indices, state], records.successes[indices, state])

    def _compare_on_problem(self, names: tuple[str, str], row_pairs: list[list[list[int]]]) -> PairedComparison | None:
        """Test one problem, or return None if it has no pair. `row_pairs` has both sides of each matched setting."""
        paired = []
        for sides in row_pairs:
            a, b = map(self._read_restarts, sides)
            _, a_indices, b_indices = np.intersect1d(a.starts, b.starts, return_indices=True)
            paired.append((a.take(a_indices), b.take(b_indices)))
        a, b = (_Restarts._make(map(np.concatenate, zip(*side, strict=True))) for side in zip(*paired, strict=True))
        if not len(a.starts):
            return None
        row, columns = row_pairs[0][0][0], self._columns
        differences: np.ndarray = a.costs - b.costs  # NaN unless both are valid
        is_valid: np.ndarray = ~np.isnan(differences)
        rounding_errors: np.ndarray = abs(a.costs) * estimate_sum_error(
            1.0, np.nan_to_num(columns["problem_size"][row])
        )
        differences[abs(differences) <= np.maximum(rounding_errors, self._records.tolerances[row])] = 0
        validity: np.ndarray = np.isnan(b.costs).astype(int) - np.isnan(a.costs)
        scores = np.where(is_valid, -np.sign(differences), validity), a.successes.astype(int) - b.successes, validity
        # The settings that share a start are not independent, so they form one observation.
        values, success, valid = (run_start_test(_average_by_start(a.starts, score)) for score in scores)
        mean_differences = _average_by_start(a.starts[is_valid], differences[is_valid])
        has_gap = not np.isnan(columns["seen_mean_gap"][[i for sides in row_pairs for i in sides[0]]]).all()
        gap_unit = abs(columns["reference"][row]) if has_gap else math.nan
        return PairedComparison(
            *names,
            unit="start",
            pair_count=len(a.starts),
            available_count=self._count_pairs(row_pairs),
            values=values,
            success=success,
            validity=valid,
            value_difference=estimate_mean(self._records.signs[row] * mean_differences),
            gap_difference=estimate_mean(mean_differences / gap_unit),
            by_problem={},
        )


def _average_by_start(starts: np.ndarray, values: np.ndarray) -> np.ndarray:
    _, indices, counts = np.unique(starts, return_inverse=True, return_counts=True)
    return np.bincount(indices, values) / counts


def _combine_problems(by_problem: dict[str, PairedComparison]) -> PairedComparison:
    """Return the comparison in which each problem is one observation."""
    results = list(by_problem.values())
    return dataclasses.replace(
        results[0],
        unit="problem",
        pair_count=sum(result.pair_count for result in results),
        values=run_problem_test([result.values for result in results]),
        success=run_problem_test([result.success for result in results]),
        validity=run_problem_test([result.validity for result in results]),
        value_difference=Estimate(math.nan, math.nan, math.nan),
        gap_difference=estimate_mean(np.array([result.gap_difference.value for result in results])),
        by_problem=by_problem,
    )

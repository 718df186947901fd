"""The median cost to solution against the size of the problem, at the best run length, with bootstrap intervals."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from jaxnet.studies.column_table import ColumnTable
from jaxnet.studies.columns import Columns, describe_column
from jaxnet.studies.grouping import group_rows, pool_repeats
from jaxnet.studies.layout import STEPS_AXIS
from jaxnet.validation import InputError

_RESAMPLE_COUNT = 2000
_MAX_RESAMPLED_VALUES = 2**22  # at a time


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class ScalingTable(ColumnTable):
    """The result of `Table.scaling`, with a row for each network, value of the other parameters, and problem size.

    Attributes:
        columns: The labels and `problem_size`; the number of `instances`; the `median` over them, and the bounds
            `median_low` and `median_high` of its 95% bootstrap interval; `best_steps`, the run length that minimizes
            the median, or NaN; and `at_edge`, which is 1 if the grid lacks a shorter or a longer run than that.
        value: The name of the column whose median is taken.
        study_notes: The `notes` of the study's table.
    """

    _FIRST_STATISTIC = "instances"
    _PRINTED_STATISTICS = ("instances", "median", "median_low", "median_high", "best_steps", "at_edge")
    _LATEX_STATISTICS = ("instances", "median", "best_steps", "at_edge")

    columns: dict[str, np.ndarray]
    value: str
    study_notes: list[str]

    @property
    def notes(self) -> list[str]:
        """The sentences that qualify the numbers. They follow the printed table and its LaTeX."""
        definition = f"The median of {describe_column(self.value)} is over instances, at the best run length."
        edge_note = "Where that length is at the edge of the grid, the median is only an upper bound."
        return [definition, *[edge_note] * bool(self["at_edge"].any()), *self.study_notes]


def compute_scaling(columns: Columns, labels: Sequence[str], value: str, seed: int) -> Columns:
    """Return the columns of a `ScalingTable` for the column `value` of a study's table."""
    columns = pool_repeats(columns, labels)
    if (is_unknown := np.isnan(columns["problem_size"])).any():
        raise InputError(
            f"`table` must have the size of every problem, but was stored without that of "
            f"{str(columns['problem'][is_unknown][0])!r}. Repeat the jn.study call with the same `out`, which adds it."
        )
    names = [name for name in labels if name not in ("problem", "repeat", STEPS_AXIS)]
    lengths = columns[STEPS_AXIS] if STEPS_AXIS in labels else np.full(len(columns[value]), math.nan)
    rows = []
    for key, line_rows in group_rows(columns, names).items():
        sizes = columns["problem_size"][line_rows]
        for size in np.unique(sizes).astype(int).tolist():
            indices = np.array(line_rows)[sizes == size]
            problems, problem_indices = np.unique(columns["problem"][indices], return_inverse=True)
            steps, step_indices = np.unique(lengths[indices], return_inverse=True)
            costs = np.full((len(problems), len(steps)), math.nan)
            costs[problem_indices, step_indices] = columns[value][indices]
            # An unfinished study may lack run lengths of an instance, which would bias their comparison.
            statistics = _summarize_instances(
                costs[~np.isnan(costs).any(1)], steps, np.random.default_rng([seed, size])
            )
            # A parameter may have the same name as a column.
            row_labels = {"grid." * (name in statistics) + name: item for name, item in zip(names, key, strict=True)}
            rows.append(row_labels | {"problem_size": size} | statistics)
    return {name: np.array([row[name] for row in rows]) for name in rows[0]}


def _summarize_instances(
    costs: Float[np.ndarray, "instances lengths"], steps: Float[np.ndarray, " lengths"], rng: np.random.Generator
) -> dict[str, float]:
    """Return the statistics of one row. `steps` is ascending, and is one NaN if the study has no such axis."""
    medians = np.median(costs, 0) if len(costs) else np.array([math.nan])
    index = int(medians.argmin())
    is_finite = math.isfinite(medians[index])
    low, high = _bootstrap_best_median(costs, rng) if len(costs) > 1 else (math.nan, math.nan)
    is_at_edge = index == len(steps) - 1 or (index == 0 and steps[0] > 1)
    return {
        "instances": len(costs),
        "median": float(medians[index]),
        "median_low": low,
        "median_high": high,
        "best_steps": float(steps[index]) if is_finite else math.nan,
        "at_edge": int(is_finite and is_at_edge),
    }


def _bootstrap_best_median(
    costs: Float[np.ndarray, "instances lengths"], rng: np.random.Generator
) -> tuple[float, float]:
    """Return the 95% percentile interval of the smallest median. Each resample chooses its own run length."""
    minima: list[float] = []
    while (remaining := _RESAMPLE_COUNT - len(minima)) > 0:
        count = min(remaining, max(_MAX_RESAMPLED_VALUES // costs.size, 1))
        resamples: np.ndarray = costs[rng.integers(len(costs), size=(count, len(costs)))]
        minima += np.median(resamples, 1).min(1).tolist()
    # Order statistics need no interpolation, which is undefined between infinite values.
    minima.sort()
    tail_count = _RESAMPLE_COUNT // 40
    return minima[tail_count - 1], minima[-tail_count]

"""Mergeable statistics of restarts, which a study journals and then aggregates into its table. Costs are minimized.

Journals store the fields of these tuples in order. A field with a default is absent from older journals.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int, PyTree

from jaxnet.core.tolerances import SuccessCriterion
from jaxnet.engine.results import STATUS_CODES, Status
from jaxnet.engine.summaries import JobSummary
from jaxnet.studies.records import encode_costs

type Offsets = Int[np.ndarray, " rows"]  # the ascending index of each row's first restart; no row is empty

_BIN_COUNT = 32
_COST_COLUMNS = (
    *("valid_rate", "success_rate", "best", "mean", "best_gap", "mean_gap"),
    *("value_std", "value_skewness", "gap_skewness"),
)
MEASURED_COLUMNS = (
    *_COST_COLUMNS,
    *(f"seen_{name}" for name in _COST_COLUMNS),
    *("restarts", "reference", "diverged", "mean_steps", "steps_std", "seconds", "converged_rate", "convergence_step"),
)


class Moments(NamedTuple):
    """The first three moments of values about their minimum. A constant offset of the values costs no precision."""

    value_count: int
    minimum: float
    total: float  # Σ (value − minimum)
    total_squares: float  # Σ (value − minimum)²
    total_cubes: float = math.nan  # Σ (value − minimum)³

    @classmethod
    def from_rows(cls, values: np.ndarray, offsets: Offsets) -> list[Moments]:
        """Return the moments of each row of `values`, without its NaN."""
        is_known: np.ndarray = ~np.isnan(values)
        counts = np.add.reduceat(is_known, offsets)
        minima: np.ndarray = np.where(counts, np.fmin.reduceat(values, offsets), 0.0)
        with np.errstate(over="ignore"):
            excess: np.ndarray = values - np.repeat(minima, np.diff(offsets, append=len(values)))
            excess[~is_known] = 0
            squares: np.ndarray = excess * excess
            totals = [np.add.reduceat(powers, offsets).tolist() for powers in (excess, squares, squares * excess)]
        return list(map(cls, counts.tolist(), minima.tolist(), *totals, strict=True))

    @classmethod
    def merge(cls, parts: Sequence[Moments | None]) -> Moments | None:
        """Combine `parts`, or return None if one is unknown."""
        known = [part for part in parts if part is not None]
        if len(known) < len(parts):
            return None
        minimum = min((part.minimum for part in known if part.value_count), default=0.0)
        totals = [(0.0, 0.0, 0.0), *(part.compute_totals(minimum) for part in known if part.value_count)]
        return cls(sum(part.value_count for part in known), minimum, *map(math.fsum, zip(*totals, strict=True)))

    def compute_totals(self, origin: float) -> tuple[float, float, float]:
        """Return the sums of the three powers of value − `origin`. No term is negative if `origin` ≤ `minimum`."""
        count, minimum, total, squares, cubes = self
        shift = minimum - origin
        return (
            total + count * shift,
            squares + shift * (2 * total + count * shift),
            cubes + shift * (3 * squares + shift * (3 * total + count * shift)),
        )


def compute_std_and_skewness(moments: Moments | None) -> tuple[float, float]:
    """Return the sample standard deviation and skewness, or NaN if `moments` is unknown or has too few values."""
    if moments is None or (count := moments.value_count) < 2:
        return math.nan, math.nan
    mean = moments.total / count
    std = math.sqrt(max(moments.total_squares - moments.total * mean, 0) / (count - 1))
    central_cubes = moments.total_cubes - mean * (3 * moments.total_squares - 2 * moments.total * mean)
    skewness = count * central_cubes / ((count - 1) * (count - 2) * std * std * std or math.nan)
    return std, skewness if math.isfinite(skewness) else math.nan


class CostSummary(NamedTuple):
    """Statistics of valid costs. `histogram` has (cost, count) pairs for those that may count as successes."""

    valid_count: int
    total: float
    best: float
    histogram: list[list[float]]
    moments: Moments | None = None
    max_candidate: float = -math.inf  # the largest cost that `histogram` counts

    @classmethod
    def from_rows(
        cls, costs: np.ndarray, offsets: Offsets, criterion: SuccessCriterion, has_reference: bool
    ) -> list[CostSummary]:
        """Summarize each row. `criterion` is the user's reference if `has_reference`, else the shard's best cost."""
        is_candidate = criterion.is_met_by(costs)
        rows = zip(
            itertools.pairwise([*offsets.tolist(), len(costs)]),
            Moments.from_rows(costs, offsets),
            np.add.reduceat(np.where(np.isnan(costs), 0.0, costs), offsets).tolist(),
            np.add.reduceat(is_candidate, offsets).tolist(),
            np.maximum.reduceat(np.where(is_candidate, costs, -math.inf), offsets).tolist(),
            strict=True,
        )
        summaries = []
        for (start, stop), moments, total, candidate_count, max_candidate in rows:
            best = moments.minimum if moments.value_count else math.inf
            if not candidate_count:
                histogram = []
            elif has_reference or not criterion.tolerance:
                histogram = [[criterion.cost, candidate_count]]
            elif max_candidate == best:
                histogram = [[best, candidate_count]]
            else:
                histogram = _build_histogram(costs[start:stop][is_candidate[start:stop]], criterion.tolerance)
            summaries.append(cls(moments.value_count, total, best, histogram, moments, max_candidate))
        return summaries

    @classmethod
    def merge(cls, parts: Sequence[CostSummary]) -> CostSummary:
        return cls(
            valid_count=sum(part.valid_count for part in parts),
            total=math.fsum(part.total for part in parts),
            best=min((part.best for part in parts), default=math.inf),
            histogram=[pair for part in parts for pair in part.histogram],
            moments=Moments.merge([part.moments for part in parts]),
            max_candidate=max((part.max_candidate for part in parts), default=-math.inf),
        )

    def count_successes(self, criterion: SuccessCriterion) -> int:
        return sum(int(count) for cost, count in self.histogram if criterion.is_met_by(cost))

    def get_success_threshold(self, criterion: SuccessCriterion) -> float:
        """Return the largest cost that `count_successes` counts. It applies to a summary that is not merged."""
        met = [cost for cost, _ in self.histogram if criterion.is_met_by(cost)]
        return self.max_candidate if len(met) == len(self.histogram) else max(met, default=-math.inf)

    def compute_columns(self, sign: int, criterion: SuccessCriterion, restart_count: float) -> tuple[float, ...]:
        """Return the values of `_COST_COLUMNS`. Gaps are relative to `criterion`."""
        best, mean = (self.best, self.total / self.valid_count) if self.valid_count else (math.nan, math.nan)
        rates = self.valid_count / restart_count, self.count_successes(criterion) / restart_count
        gaps = criterion.compute_gaps(best), criterion.compute_gaps(mean)
        std, skewness = compute_std_and_skewness(self.moments)
        return *rates, sign * best + 0.0, sign * mean + 0.0, *gaps, std, sign * skewness + 0.0, skewness


def _build_histogram(costs: np.ndarray, tolerance: float) -> list[list[float]]:
    """Return the maximum and the count of `costs` in each bin, for a study whose best cost is not known yet."""
    bins = ((costs - costs.min()) / tolerance * _BIN_COUNT).astype(int)
    return [[float(costs[bins == index].max()), int((bins == index).sum())] for index in np.unique(bins)]


class RowStatistics(NamedTuple):
    """The statistics of some or all restarts of one row."""

    restarts: int
    diverged: int
    steps: int
    seconds: float
    final: CostSummary  # of the final states
    best: CostSummary  # of each restart's best solution, for the columns `seen_*`
    step_moments: Moments | None = None
    converged: float = math.nan  # a count; NaN if convergence was not tested
    converged_steps: int = 0  # the total of the converged restarts
    records: str = ""  # `encode_costs` of the first restarts; undefined after `merge`

    @classmethod
    def from_rows(
        cls,
        results: JobSummary,
        offsets: Offsets,
        record_counts: Sequence[int],
        criterion: SuccessCriterion,
        has_reference: bool,
    ) -> list[RowStatistics]:
        """Summarize each row of `results`, and record its first `record_counts` restarts."""

        def sum_rows(values: np.ndarray) -> list[int]:
            return list(np.add.reduceat(values, offsets, dtype=np.int64).tolist())

        steps, is_converged = results.steps, results.status_codes == STATUS_CODES[Status.SETTLED]
        restart_counts, step_counts = np.diff(offsets, append=len(steps)), sum_rows(steps)
        step_seconds = results.seconds / max(sum(step_counts), 1)
        costs: np.ndarray = np.array([results.costs, results.best_costs], np.float64)
        record_stops: np.ndarray = offsets + np.minimum(restart_counts, record_counts)
        rows = zip(
            restart_counts.tolist(),
            sum_rows(results.status_codes == STATUS_CODES[Status.DIVERGED]),
            step_counts,
            [step_seconds * count for count in step_counts],
            CostSummary.from_rows(costs[0], offsets, criterion, has_reference),
            CostSummary.from_rows(costs[1], offsets, criterion, has_reference),
            Moments.from_rows(steps, offsets),
            sum_rows(is_converged) if results.is_convergence_tested else [math.nan] * len(offsets),
            sum_rows(steps * is_converged),
            [encode_costs(costs.T[start:stop]) for start, stop in zip(offsets, record_stops, strict=True)],
            strict=True,
        )
        return list(itertools.starmap(cls, rows))

    @classmethod
    def from_json(cls, fields: PyTree) -> RowStatistics:
        """Restore the named tuples of `fields`, which JSON has converted to lists. An instance is returned as it is."""
        if isinstance(fields, cls):
            return fields
        row = cls(*fields)
        final, best = (
            summary._replace(moments=summary.moments and Moments(*summary.moments))
            for summary in (CostSummary(*row.final), CostSummary(*row.best))
        )
        return row._replace(final=final, best=best, step_moments=row.step_moments and Moments(*row.step_moments))

    @classmethod
    def merge(cls, parts: Sequence[RowStatistics]) -> RowStatistics:
        """Combine `parts`, which may be empty. The result is bitwise independent of their order."""
        if len(parts) == 1:
            return parts[0]
        return cls(
            restarts=sum(part.restarts for part in parts),
            diverged=sum(part.diverged for part in parts),
            steps=sum(part.steps for part in parts),
            seconds=math.fsum(part.seconds for part in parts),
            final=CostSummary.merge([part.final for part in parts]),
            best=CostSummary.merge([part.best for part in parts]),
            step_moments=Moments.merge([part.step_moments for part in parts]),
            converged=sum(part.converged for part in parts),
            converged_steps=sum(part.converged_steps for part in parts),
        )

    def compute_columns(self, sign: int, criterion: SuccessCriterion) -> tuple[float, ...]:
        """Return the values of `MEASURED_COLUMNS`. `criterion.cost` is infinite if no cost is valid."""
        count = self.restarts or math.nan
        seen_valid_rate, *seen = self.best.compute_columns(sign, criterion, count)
        return (
            *self.final.compute_columns(sign, criterion, count),
            # The table that was stored with a journal without moments lacks this rate, and the two must be equal.
            math.nan if self.best.moments is None else seen_valid_rate,
            *seen,
            self.restarts,
            sign * criterion.cost + 0.0 if math.isfinite(criterion.cost) else math.nan,
            self.diverged,
            self.steps / count,
            compute_std_and_skewness(self.step_moments)[0],
            self.seconds,
            self.converged / count,
            self.converged_steps / (self.converged or math.nan),
        )

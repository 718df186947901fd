"""The significance tests and confidence intervals of paired observations."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from jaxnet.studies.intervals import NORMAL_QUANTILE, compute_t_radius


class Estimate(NamedTuple):
    """A mean with its 95% confidence interval."""

    value: float
    low: float
    high: float


class PairedTest(NamedTuple):
    """A two-sided test of the hypothesis that `a` and `b` are equally good by one criterion.

    Attributes:
        wins: The number of units, which are starts or problems, on which `a` is better.
        losses: The number on which `b` is better.
        ties: The number on which neither is.
        difference: The fraction of pairs in which `a` is better, minus the fraction in which `b` is. For success and
            validity, it is the rate of `a` minus that of `b`. Problems have equal weights.
        low: The lower bound of the 95% interval of `difference`.
        high: Its upper bound.
        p_value: The p-value.
    """

    wins: int
    losses: int
    ties: int
    difference: float
    low: float
    high: float
    p_value: float


def estimate_mean(values: np.ndarray) -> Estimate:
    """Return the mean of `values` with Student's interval."""
    mean = float(values.mean()) if len(values) else math.nan
    radius = float(compute_t_radius(values.std(ddof=1), len(values))) if len(values) > 1 else math.nan
    return Estimate(mean, mean - radius, mean + radius)


def run_start_test(scores: np.ndarray) -> PairedTest:
    """Test `scores`, which lie in [−1, 1]. The interval is Bonett and Price's: Wald's, with a win and a loss added."""
    padded: np.ndarray = np.append(scores, [1, -1])
    return _create_test(scores, float(padded.mean()), NORMAL_QUANTILE * float(padded.std()) / math.sqrt(len(padded)))


def run_problem_test(tests: Sequence[PairedTest]) -> PairedTest:
    """Test the differences of `tests`, one for each problem. The interval is Student's."""
    scores = np.array([test.difference for test in tests])
    mean, low, _ = estimate_mean(scores)
    # Problems that happen to agree do not remove the sampling error of their restarts.
    sampling_radius = math.hypot(*((test.high - test.low) / 2 for test in tests)) / len(tests)
    return _create_test(scores, mean, max(mean - low, sampling_radius))


def _create_test(scores: np.ndarray, center: float, radius: float) -> PairedTest:
    """Run Wilcoxon's signed-rank test. For equal magnitudes it is the sign test, and so McNemar's, which is exact."""
    wins, losses, nonzero = int((scores > 0).sum()), int((scores < 0).sum()), scores[scores != 0]
    if len(np.unique(abs(nonzero))) <= 1:
        p_value = 1.0 if wins == losses else 2 * special.betainc(max(wins, losses), min(wins, losses) + 1, 0.5)
    else:
        from scipy import stats  # slow to import

        p_value = stats.wilcoxon(nonzero).pvalue
    low, high = max(center - radius, -1.0), min(center + radius, 1.0)
    ties = len(scores) - len(nonzero)
    return PairedTest(wins, losses, ties, float(scores.mean()), low, high, min(float(p_value), 1.0))

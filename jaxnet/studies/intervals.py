"""Two-sided 95% confidence intervals. Every function is elementwise, and returns NaN where the data give none."""

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

NORMAL_QUANTILE = 1.959964  # of a two-sided 95% interval


def compute_wilson_interval(successes: ArrayLike, count: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Return the Wilson score interval for the rate `successes / count`. It is also accurate near 0 and 1."""
    z = NORMAL_QUANTILE
    k: np.ndarray = np.asarray(successes, float)
    n: np.ndarray = replace_zeros(count)
    variance: np.ndarray = k * (n - k) / n
    center, radius = k + z**2 / 2, z * np.sqrt(variance + z**2 / 4)
    low: np.ndarray = (center - radius) / (n + z**2)
    high: np.ndarray = (center + radius) / (n + z**2)
    return np.where(k == 0, k / n, low), np.where(k == n, 1.0, high)


def compute_t_radius(standard_deviation: ArrayLike, count: ArrayLike) -> np.ndarray:
    """Return half the width of Student's interval for the mean of `count` values. It needs two or more."""
    n: np.ndarray = replace_zeros(count)
    return _compute_t_quantile(n) * np.asarray(standard_deviation) / np.sqrt(n)


def compute_mean_margins(std: np.ndarray, skewness: np.ndarray, count: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distances from the mean of `count` values down and up to the bounds of its interval.

    The interval inverts Hall's cubic transformation, which removes the skewness of Student's statistic, at the
    quantiles of Student's distribution. It is Student's interval if `skewness` is 0 or NaN.
    """
    n: np.ndarray = replace_zeros(count)
    standard_error: np.ndarray = std / np.sqrt(n)
    bias: np.ndarray = np.nan_to_num(skewness) / (6 * np.sqrt(n))

    def invert_transformation(quantile: np.ndarray) -> np.ndarray:
        shifted: np.ndarray = quantile - bias
        root: np.ndarray = np.cbrt(1 + 6 * bias * shifted)
        divisor: np.ndarray = root * (root + 1) + 1
        return 3 * shifted / divisor  # (root − 1) / (2·bias), without the cancellation near bias = 0

    quantile = _compute_t_quantile(n)
    return standard_error * invert_transformation(quantile), -standard_error * invert_transformation(-quantile)


def _compute_t_quantile(count: np.ndarray) -> np.ndarray:
    """Return the 97.5% quantile of Student's statistic for `count` values."""
    distinct, indices = np.unique(count, return_inverse=True)  # the quantile function is slow
    quantiles: np.ndarray = special.stdtrit(replace_zeros(distinct - 1), 0.975)
    return quantiles[indices]


def replace_zeros(counts: ArrayLike) -> np.ndarray:
    """Return `counts` as floats with 0 replaced by NaN, for use as a divisor."""
    values: np.ndarray = np.asarray(counts, float)
    return np.where(values == 0, np.nan, values)

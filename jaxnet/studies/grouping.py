"""The grouping of a table's rows by their labels, and the pooling of repeats."""

import collections
from collections.abc import Mapping, Sequence

import numpy as np

from jaxnet.studies.columns import STATE_PREFIXES, Columns, complete_columns, count_restarts, list_mean_columns
from jaxnet.studies.intervals import replace_zeros


def group_rows(columns: Mapping[str, np.ndarray], names: Sequence[str]) -> dict[tuple[str | float, ...], list[int]]:
    """Return the indices of the rows for each combination of the columns `names`, in order of appearance."""
    groups, values = collections.defaultdict(list), [columns[name].tolist() for name in names]
    for index in range(len(columns["network"])):
        groups[tuple(column[index] for column in values)].append(index)
    return dict(groups)


def pool_repeats(columns: Columns, labels: Sequence[str]) -> Columns:
    """Return one row for the restarts of all repeats of each combination. Its `best` is the mean of their bests.

    If a grid lists a value twice, its rows hold the same restarts, which count once.
    """
    distinct = [rows[0] for rows in group_rows(columns, labels).values()]
    columns = {name: values[distinct] for name, values in columns.items()}
    if "repeat" not in labels:
        return columns
    names = [name for name in labels if name != "repeat"]
    groups, indices = list(group_rows(columns, names).values()), np.zeros(len(distinct), int)
    for index, rows in enumerate(groups):
        indices[rows] = index

    def compute_mean(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        weighted: np.ndarray = np.where(weights > 0, values, 0) * weights
        return np.bincount(indices, weighted) / replace_zeros(np.bincount(indices, weights))

    def compute_std(std: np.ndarray, means: np.ndarray, counts: np.ndarray) -> np.ndarray:
        within: np.ndarray = np.where(counts == 1, 0, std**2 * (counts - 1) / replace_zeros(counts))
        between: np.ndarray = (means - compute_mean(means, counts)[indices]) ** 2
        totals: np.ndarray = np.bincount(indices, counts)
        return np.sqrt(compute_mean(within + between, counts) * totals / replace_zeros(totals - 1))

    def compute_third_moment(
        skewness: np.ndarray, std: np.ndarray, means: np.ndarray, counts: np.ndarray
    ) -> np.ndarray:
        """Return the unbiased estimate of each group's third central moment, which is NaN for fewer than 3 values."""
        deviations: np.ndarray = means - compute_mean(means, counts)[indices]
        fractions: np.ndarray = (counts - 1) / replace_zeros(counts)
        second: np.ndarray = np.where(counts == 1, 0, std**2 * fractions)
        third: np.ndarray = np.nan_to_num(skewness) * std * second * (2 * fractions - 1)
        about_mean: np.ndarray = np.where(counts == 1, 0, third) + deviations * (3 * second + deviations**2)
        totals: np.ndarray = np.bincount(indices, counts)
        correction: np.ndarray = totals**2 / replace_zeros((totals - 1) * (totals - 2))
        return compute_mean(about_mean, counts) * correction

    constants = (*names, "reference", "problem_size", "reference_given")
    pooled = {name: columns[name][[rows[0] for rows in groups]] for name in constants}
    pooled |= {name: np.bincount(indices, columns[name]) for name in ("restarts", "diverged", "seconds")}
    weights = dict.fromkeys(("mean_steps", "converged_rate"), columns["restarts"])
    weights["convergence_step"] = count_restarts(columns, "converged_rate")
    pooled["steps_std"] = compute_std(columns["steps_std"], columns["mean_steps"], columns["restarts"])
    for prefix in STATE_PREFIXES:
        has_value, valid_counts = ~np.isnan(columns[f"{prefix}mean"]), count_restarts(columns, f"{prefix}valid_rate")
        valid_counts = np.where(np.isnan(valid_counts), has_value, valid_counts)  # a stored table may lack the rate
        weights |= dict.fromkeys((f"{prefix}valid_rate", f"{prefix}success_rate"), columns["restarts"])
        weights |= dict.fromkeys((f"{prefix}mean", f"{prefix}mean_gap"), valid_counts)
        weights |= dict.fromkeys((f"{prefix}best", f"{prefix}best_gap"), has_value)
        std = columns[f"{prefix}value_std"]
        pooled[f"{prefix}value_std"] = compute_std(std, columns[f"{prefix}mean"], valid_counts)
        for name, quantity, unit in list_mean_columns(columns):
            moments = std / unit, columns[prefix + name], valid_counts
            third_moments = compute_third_moment(columns[f"{prefix}{quantity}_skewness"], *moments)
            pooled[f"{prefix}{quantity}_skewness"] = third_moments / replace_zeros(compute_std(*moments) ** 3)
    pooled |= {name: compute_mean(columns[name], row_weights) for name, row_weights in weights.items()}
    return {name: pooled[name] for name in names} | complete_columns(pooled)

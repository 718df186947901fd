"""The columns of a study's table: their order, and those that follow from the others."""

import math
from collections.abc import Mapping

import numpy as np

from jaxnet.core.tolerances import compute_restarts_to_solution
from jaxnet.studies.intervals import compute_mean_margins, compute_t_radius, compute_wilson_interval, replace_zeros

type Columns = dict[str, np.ndarray]

# Programs read CSV files by index, so a new column is appended.
_VERSION_1_COLUMNS = (
    *("restarts", "valid_rate", "success_rate", "success_low", "success_high", "reference"),
    *("best", "mean", "best_gap", "mean_gap"),
    *("seen_success_rate", "seen_best", "seen_mean", "seen_best_gap", "seen_mean_gap"),
    *("diverged", "mean_steps", "steps_to_solution", "seconds", "time_to_solution"),
)
STATISTICS_COLUMNS = (
    *_VERSION_1_COLUMNS,
    *("valid_low", "valid_high", "value_std", "mean_low", "mean_high", "mean_gap_low", "mean_gap_high"),
    *("steps_std", "steps_to_solution_low", "steps_to_solution_high", "time_to_solution_low", "time_to_solution_high"),
    *("seen_valid_rate", "seen_valid_low", "seen_valid_high", "seen_success_low", "seen_success_high"),
    *("seen_value_std", "seen_mean_low", "seen_mean_high", "seen_mean_gap_low", "seen_mean_gap_high"),
    *("seen_steps_to_solution", "seen_steps_to_solution_low", "seen_steps_to_solution_high"),
    *("seen_time_to_solution", "seen_time_to_solution_low", "seen_time_to_solution_high"),
    *("converged_rate", "convergence_step", "problem_size", "reference_given"),
    *("value_skewness", "gap_skewness", "seen_value_skewness", "seen_gap_skewness"),
)
SOLUTION_COST_COLUMNS = ("time_to_solution", "steps_to_solution", "seen_time_to_solution", "seen_steps_to_solution")
STATE_PREFIXES = ("", "seen_")  # of the columns for the final states, and for the best states


def get_interval_names(column: str) -> tuple[str, str]:
    """Return the names that the bounds of the interval of `column` have, if it has one."""
    stem = column.removesuffix("_rate")
    return f"{stem}_low", f"{stem}_high"


def describe_column(column: str) -> str:
    """Return the name of a statistics column as words, with the unit of a time."""
    return column.replace("_", " ") + " (s)" * ("time_to_solution" in column)


def is_fraction(column: str) -> bool:
    """Return whether the statistics `column` holds a rate or a gap, or a bound of one."""
    return column.removesuffix("_low").removesuffix("_high").endswith(("_rate", "_gap", "valid", "success"))


def complete_columns(measured: Mapping[str, np.ndarray]) -> Columns:
    """Return all statistics columns in order. Those that are not in `measured` are derived from it, or are NaN."""
    unknown = np.full(len(measured["restarts"]), np.nan)
    columns = {name: measured[name] if name in measured else unknown.copy() for name in STATISTICS_COLUMNS}
    for prefix in STATE_PREFIXES:
        derived = _derive_columns(columns, prefix)
        columns |= {prefix + name: values for name, values in derived.items() if prefix + name not in measured}
    return columns


def _derive_columns(columns: Columns, prefix: str) -> Columns:
    """Return the intervals and the costs to solution of the final states, or with `prefix` of the best states."""
    counts, derived = replace_zeros(columns["restarts"]), {}
    for name in ("valid", "success"):
        bounds = compute_wilson_interval(count_restarts(columns, f"{prefix}{name}_rate"), counts)
        derived[f"{name}_low"], derived[f"{name}_high"] = bounds
    valid_counts = count_restarts(columns, f"{prefix}valid_rate")
    for name, quantity, unit in list_mean_columns(columns):
        std, skewness = columns[f"{prefix}value_std"] / unit, columns[f"{prefix}{quantity}_skewness"]
        below, above = compute_mean_margins(std, skewness, valid_counts)
        center = columns[prefix + name]
        derived[f"{name}_low"], derived[f"{name}_high"] = center - below, center + above
    # Successful restarts may stop earlier, so the errors of the rate and of the mean step count are correlated.
    # Multiplying their bounds covers any correlation. The latter is on a log scale, so that it is positive.
    steps_radius = compute_t_radius(columns["steps_std"], counts)
    steps_factor: np.ndarray = np.exp(steps_radius / replace_zeros(columns["mean_steps"]))
    rates = columns[f"{prefix}success_rate"], derived["success_high"], derived["success_low"]
    estimate, low, high = (np.array(list(map(compute_restarts_to_solution, rate.tolist()))) for rate in rates)
    for name, cost in {"steps": columns["mean_steps"], "time": columns["seconds"] / counts}.items():
        derived[f"{name}_to_solution"] = cost * estimate
        derived[f"{name}_to_solution_low"] = cost * low / steps_factor
        derived[f"{name}_to_solution_high"] = cost * high * steps_factor
    return derived


def list_mean_columns(columns: Columns) -> list[tuple[str, str, np.ndarray]]:
    """Return the name of each mean, the quantity that it averages, and the size of that quantity's unit as a value."""
    return [("mean", "value", np.ones(())), ("mean_gap", "gap", replace_zeros(abs(columns["reference"])))]


def count_restarts(columns: Mapping[str, np.ndarray], rate_name: str) -> np.ndarray:
    """Return the number of restarts in each row that the column `rate_name` counts."""
    return np.where(columns["restarts"] > 0, np.round(columns[rate_name] * columns["restarts"]), 0)


def migrate_columns(columns: Columns, solutions: Mapping[str, np.ndarray], references: object) -> Columns:
    """Append the columns that a stored table lacks. `references` is its setting, with an item for each problem."""
    if not columns.keys() >= set(_VERSION_1_COLUMNS) or columns.keys() >= set(STATISTICS_COLUMNS):
        return columns
    problems: list[str] = columns["problem"].tolist()
    names, given = list(dict.fromkeys(problems)), references if isinstance(references, list) else []
    if len(names) == len(given):
        by_name = dict(zip(names, given, strict=True))
        is_given = [by_name[name] is not None for name in problems]
    else:  # the table is a selection of problems, whose indices are unknown
        is_given = [reference in given for reference in columns["reference"].tolist()]
    sizes = [solutions[name].size if name in solutions else math.nan for name in problems]
    completed = complete_columns(
        {"problem_size": np.array(sizes), "reference_given": np.array(is_given, int)} | columns
    )
    return columns | {name: values for name, values in completed.items() if name not in columns}

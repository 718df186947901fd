"""Plots of a study's table and of a tuning run's history."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import Formatter, MaxNLocator, PercentFormatter, ScalarFormatter

from jaxnet.core.complex_states import embed_complex
from jaxnet.formatting import escape_control_characters
from jaxnet.plot.axes import (
    ACCENT_COLOR,
    check_result_type,
    cycle_colors,
    format_tick,
    label_axes,
    prepare_axes,
    set_log_scale,
)
from jaxnet.plot.estimates import Curve, draw_curves
from jaxnet.studies.columns import SOLUTION_COST_COLUMNS, describe_column, get_interval_names, is_fraction
from jaxnet.studies.grouping import group_rows, pool_repeats
from jaxnet.studies.intervals import replace_zeros
from jaxnet.studies.table import Table
from jaxnet.tuning.result import Tuned
from jaxnet.validation import InputError, check_choice

_MAX_TICKS = 12


def curves(table: Table, value: str = "success_rate", over: str | None = None, *, ax: Axes | None = None) -> Axes:
    """Plot the column `value` against the swept parameter `over`, which is by default the first.

    Each network and each value of the other parameters has a line. Repeats are pooled, and problems are averaged.
    On one problem, a column that has a 95% interval gets a band. A mean that omits problems, for example those with no
    valid restart, is a hollow marker off the line. An infinite value is a triangle at the top. A geometric grid and a
    cost to solution get logarithmic axes.
    """
    swept = _get_swept_parameters(table, value, 1)
    check_choice("swept parameter", over := over or swept[0], swept)
    group_names = [name for name in ("network", *swept) if name != over and len(set(table[name])) > 1]
    ax, columns = prepare_axes(ax, _format_title(table, value)), pool_repeats(table.columns, table.labels)
    bounds = [name for name in get_interval_names(value) if name in columns and len(set(table["problem"])) == 1]
    lines = []
    for key, rows in group_rows(columns, group_names).items():
        selected = {name: columns[name][rows] for name in (over, value, *bounds)}
        (xs,), means, is_partial = _compute_means(selected, value, [over])
        band = [_compute_means(selected, name, [over])[1] for name in bounds]
        lines.append(Curve(_format_label(group_names, key), xs, means, band, is_partial))
    hollow_label = "mean of only the problems that have a value"
    legend = draw_curves(ax, lines, hollow_label, is_hollow_connected=False, is_log=value in SOLUTION_COST_COLUMNS)
    if legend:
        _draw_legend(ax, legend)
    if _is_geometric(np.unique(table[over])):
        set_log_scale(ax, "x")
    if value not in SOLUTION_COST_COLUMNS:
        ax.yaxis.set_major_formatter(_create_formatter(value))
    label_axes(ax, over, value)
    return ax


def scaling(table: Table, value: str = "time_to_solution", *, seed: int = 0, ax: Axes | None = None) -> Axes:
    """Plot `table.scaling(value, seed=seed)`: the median over instances against n, at the best run length.

    Each network and each value of the parameters other than `steps` has a line, with a 95% bootstrap band. A hollow
    marker is an upper bound, because its best run length is at the edge of the grid. An infinite median is a triangle
    at the top.
    """
    check_result_type("table", table, Table, "jn.study")
    medians = table.scaling(value, seed=seed)
    ax = prepare_axes(ax, "median over instances, at the best run length")
    group_names = ["network", *(name for name in medians.labels[1:-1] if len(set(medians[name])) > 1)]
    lines = []
    for key, rows in group_rows(medians.columns, group_names).items():
        xs, ys, *band = (medians[name][rows] for name in ("problem_size", "median", "median_low", "median_high"))
        lines.append(Curve(_format_label(group_names, key), xs, ys, band, medians["at_edge"][rows] == 1))
    hollow_label = "upper bound (edge of the steps grid)"
    _draw_legend(ax, draw_curves(ax, lines, hollow_label, is_hollow_connected=True, is_log=True))
    if len(sizes := np.unique(medians["problem_size"])) <= _MAX_TICKS:
        ax.set_xticks(sizes)
    label_axes(ax, "n", describe_column(value))
    return ax


def heat_map(
    table: Table, value: str = "success_rate", over: tuple[str, str] | None = None, *, ax: Axes | None = None
) -> Axes:
    """Plot the column `value` of one network over two swept parameters, averaged over all others.

    Repeats are pooled. A gray cell is NaN or infinite, and a crossed cell averages only the rows that have a value.
    """
    swept = _get_swept_parameters(table, value, 2)
    if len(names := list(swept[:2] if over is None else over)) != 2 or not set(names) <= set(swept):
        raise InputError(f"`over` must name two of {', '.join(swept)}, but is {over!r}.")
    if len(networks := list(dict.fromkeys(table["network"].tolist()))) > 1:
        hint = f"Select one with table.where(network={networks[0]!r})."
        raise InputError(f"`table` must hold one network, but has {len(networks)}. {hint}")
    ax = prepare_axes(ax, _format_title(table, value))
    axes, means, is_partial = _compute_means(pool_repeats(table.columns, table.labels), value, names)
    image = ax.imshow(means.T, origin="lower", aspect="auto", cmap=colormaps["viridis"].with_extremes(bad="0.75"))
    if is_partial.any():
        (crosses,) = ax.plot(*is_partial.nonzero(), "x", color=ACCENT_COLOR)
        _draw_legend(ax, {"mean of only the rows that have a value": crosses})
    ax.figure.colorbar(image, ax=ax, label=value, format=_create_formatter(value))
    # All cells have the same size, so that a logarithmic grid is legible too.
    for axis, values in zip((ax.xaxis, ax.yaxis), axes, strict=True):
        ticks = np.arange(0, len(values), -(-len(values) // _MAX_TICKS))
        axis.set_ticks(ticks, list(map(format_tick, values[ticks])))
    label_axes(ax, *names)
    return ax


def tuning(tuned: Tuned, *, ax: Axes | None = None) -> Axes:
    """Plot the parameters, or each knot of a schedule, over the updates, with the loss in gray on the right axis."""
    check_result_type("tuned", tuned, Tuned, "jn.tune")
    suffix = " (not converged)" if tuned.converged is False else ""
    ax = prepare_axes(ax, f"{type(tuned.network).__name__}: tuning{suffix}")
    loss_ax = ax.twinx()
    loss_ax.plot(tuned.history["loss"], color="0.7", linewidth=1)
    loss_ax.set_ylabel("loss", color="0.45")
    ax.set_zorder(loss_ax.get_zorder() + 1)
    ax.patch.set_visible(False)
    histories = {name: embed_complex(tuned.history[name], -1) for name in tuned.parameters if tuned.history[name].size}
    lines = {
        name: ax.plot(values.reshape(len(values), -1), color=color, linewidth=1.5 if values.ndim == 1 else 0.5)[0]
        for (name, values), color in zip(histories.items(), cycle_colors(), strict=False)
    }
    if histories:
        if all(np.all(values > 0) for values in histories.values()):
            set_log_scale(ax, "y")
        _draw_legend(ax, lines)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    label_axes(ax, "update", "parameter")
    return ax


def _draw_legend(ax: Axes, lines: Mapping[str, Line2D]) -> None:
    """Draw a legend whose names stay literal, even with a dollar sign or a leading underscore."""
    for text, name in zip(ax.legend(list(lines.values()), [" "] * len(lines)).get_texts(), lines, strict=True):
        text.set(text=escape_control_characters(name), parse_math=False, usetex=False)


def _get_swept_parameters(table: Table, value: str, min_count: int) -> list[str]:
    """Validate `table` and its column `value`, and return the swept parameters, with the constant ones last."""
    check_result_type("table", table, Table, "jn.study")
    check_choice("column to draw", value, [name for name in table.columns if name not in table.labels])
    swept = [name for name in table.labels if name not in ("network", "problem", "repeat")]
    if len(swept) < min_count:
        raise InputError(f"This plot needs {min_count} or more parameters in the study's `grid`, not {len(swept)}.")
    return sorted(swept, key=lambda name: len(set(table[name])) == 1)


def _is_geometric(values: np.ndarray) -> bool:
    """Return whether the sorted `values` span a decade, and are spaced more evenly in log than in linear scale."""
    if len(values) < 3 or not 0 < 10 * values[0] <= values[-1] < np.inf:
        return False
    linear_gap, log_gap = (np.diff(spacing).max() / np.ptp(spacing) for spacing in (values, np.log(values)))
    return bool(log_gap < linear_gap)


def _create_formatter(column: str) -> Formatter:
    return PercentFormatter(1) if is_fraction(column) else ScalarFormatter()


def _format_title(table: Table, value: str) -> str:
    problems = list(dict.fromkeys(table["problem"].tolist()))
    return f"{problems[0]}: {value}" if len(problems) == 1 else f"{value}, mean of {len(problems)} problems"


def _format_label(names: Sequence[str], values: Sequence[str | float]) -> str:
    pairs = zip(names, values, strict=True)
    return ", ".join(str(value) if name == "network" else f"{name} = {value:g}" for name, value in pairs)


def _compute_means(
    columns: Mapping[str, np.ndarray], value: str, names: list[str]
) -> tuple[list[np.ndarray], np.ndarray, np.ndarray]:
    """Return the values of the columns `names`, the mean of `value` at each, and whether that mean skips a NaN."""
    axes, indices = zip(*(np.unique(columns[name], return_inverse=True) for name in names), strict=True)
    totals, counts, skipped_counts = np.zeros((3, *map(len, axes)))
    is_known = ~np.isnan(columns[value])
    np.add.at(totals, indices, np.where(is_known, columns[value], 0))
    np.add.at(counts, indices, is_known)
    np.add.at(skipped_counts, indices, ~is_known)
    return list(axes), totals / replace_zeros(counts), (counts > 0) & (skipped_counts > 0)

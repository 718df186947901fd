"""Lines of estimates with confidence bands, whose values may be infinite."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.transforms import offset_copy

from jaxnet.plot.axes import cycle_colors, set_log_scale

_TRIANGLE_SPACING = 7  # in points, between the infinite values of different curves


class Curve(NamedTuple):
    """The estimates `ys` at `xs`. An empty `label` has no legend entry."""

    label: str
    xs: np.ndarray
    ys: np.ndarray
    band: Sequence[np.ndarray]  # the lower and upper bounds, or nothing
    is_hollow: np.ndarray  # whether each estimate has a caveat


def draw_curves(
    ax: Axes, curves: Sequence[Curve], hollow_label: str, is_hollow_connected: bool, is_log: bool
) -> dict[str, Line2D]:
    """Draw `curves`, and return their legend entries. `is_log` makes the y axis logarithmic.

    An infinite estimate is a triangle at the top of the axes, and an infinite bound extends its band to the top.
    An interval whose neighbors have none is a vertical line, since its band would have no width.
    """
    colored, legend, symbols = list(zip(curves, cycle_colors(), strict=False)), {}, {}
    infinite_count = 0
    for (label, xs, ys, band, is_hollow), color in colored:
        is_infinite = np.isposinf(ys)
        is_omitted = is_infinite | (is_hollow & (not is_hollow_connected))
        (legend[label],) = ax.plot(xs, np.where(is_omitted, np.nan, ys), "o-", markersize=3, color=color)
        for values in (ys, *band):
            ax.update_datalim(np.column_stack([xs, values]))  # it ignores the points that are not finite
        if (is_marked := is_hollow & ~is_infinite).any():
            ax.plot(xs[is_marked], ys[is_marked], "o", markersize=6, color=color, markerfacecolor="white")
            symbols[hollow_label] = Line2D([], [], marker="o", linestyle="", color="0.3", markerfacecolor="white")
        if is_infinite.any():
            infinite_count += 1
            offset = -_TRIANGLE_SPACING * infinite_count
            transform = offset_copy(ax.get_xaxis_transform(), ax.get_figure(root=True), y=offset, units="points")
            ax.plot(xs[is_infinite], np.ones(is_infinite.sum()), "^", color=color, transform=transform, scaley=False)
            ax.update_datalim(np.column_stack([xs, np.ones(len(xs))]), updatey=False)
            symbols["infinite"] = Line2D([], [], marker="^", linestyle="", color="0.3")
    is_unbounded = any(np.isposinf(values).any() for curve in curves for values in (curve.ys, *curve.band))
    if is_unbounded:
        ax.set_ymargin(0.15)  # separates the finite values from the top
    if is_log:
        if not ax.dataLim.y1 > 0:  # no value is finite, so the axis has no scale
            ax.set_ylim(1, 10)
        set_log_scale(ax, "y")
    ax.autoscale_view()
    top = ax.get_ylim()[1]
    if is_unbounded:
        ax.set_ylim(top=top)
    for curve, color in colored:
        if curve.band:
            low, high = (np.where(np.isposinf(bound), top, bound) for bound in curve.band)
            ax.fill_between(curve.xs, low, high, color=color, alpha=0.2, linewidth=0)
            has_bounds = np.pad(np.isfinite(low) & np.isfinite(high), 1)
            if (is_isolated := has_bounds[1:-1] & ~has_bounds[:-2] & ~has_bounds[2:]).any():
                ax.vlines(curve.xs[is_isolated], low[is_isolated], high[is_isolated], color=color, alpha=0.5)
    return {label: line for label, line in legend.items() if label} | symbols

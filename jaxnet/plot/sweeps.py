"""Plots over parameters: bifurcation diagrams and Lyapunov exponents."""

from collections.abc import Mapping

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import TwoSlopeNorm
from numpy.typing import ArrayLike

from jaxnet.analysis.bifurcation import Bifurcation
from jaxnet.core.arrays import as_real_array
from jaxnet.core.parameter_grid import as_grid_axis
from jaxnet.plot.axes import LINE_COLOR, check_result_type, cycle_colors, label_axes, prepare_axes
from jaxnet.plot.trajectories import draw_dots
from jaxnet.validation import InputError

_DIVERGED_COLOR = "0.75"


def bifurcation(diagram: Bifurcation, *, ax: Axes | None = None) -> Axes:
    """Plot a result of `jn.bifurcation`. Gray marks along the bottom show the values that diverged."""
    check_result_type("diagram", diagram, Bifurcation, "jn.bifurcation")
    ax = prepare_axes(ax, f"{type(diagram.network).__name__}: bifurcation diagram")
    points = diagram.points.reshape(len(diagram.values), -1)
    draw_dots(ax, np.repeat(diagram.values, points.shape[1]), points.ravel(), LINE_COLOR)
    _mark_diverged(ax, diagram.values[diagram.diverged.reshape(len(points), -1).any(1)])
    label_axes(ax, diagram.parameter, diagram.label)
    return ax


def exponents(over: Mapping[str, ArrayLike] | ArrayLike, exponents: ArrayLike, *, ax: Axes | None = None) -> Axes:
    """Plot a result of `jn.lyapunov` over its one-parameter `grid` or its steps `at`, averaged over initial states.

    −inf is drawn below the lowest finite value, and gray marks along the bottom show divergence.
    """
    ((name, values),), spectra = _align_with_grid(over if isinstance(over, Mapping) else {"step": over}, exponents, 1)
    ax = prepare_axes(ax, "Lyapunov exponents" if spectra.shape[1] > 1 else "Largest Lyapunov exponent")
    ax.axhline(0, color="0.5", linewidth=0.6)
    order, has_legend = np.argsort(values, kind="stable"), 1 < spectra.shape[1] <= 6
    for i, (curve, color) in enumerate(zip(_clip_negative_infinity(spectra)[order].T, cycle_colors(), strict=False)):
        ax.plot(values[order], curve, color=color, linewidth=0.9, label=f"λ{i + 1}" if has_legend else None)
    if has_legend:
        ax.legend()
    _mark_diverged(ax, values[np.isnan(spectra).take(0, axis=1)])
    label_axes(ax, name, "exponent")
    return ax


def exponent_map(grid: Mapping[str, ArrayLike], exponents: ArrayLike, *, ax: Axes | None = None) -> Axes:
    """Plot the largest exponent over a two-parameter `grid`: red if positive, blue if negative, gray if diverged."""
    ((x_name, xs), (y_name, ys)), spectra = _align_with_grid(grid, exponents, 2)
    ax = prepare_axes(ax, "Largest Lyapunov exponent")
    columns, rows = np.argsort(xs), np.argsort(ys)
    largest = _clip_negative_infinity(spectra[..., 0])[columns][:, rows].T
    finite = largest[~np.isnan(largest)] if not np.isnan(largest).all() else np.zeros(1)
    # Superstable orbits would dominate the color range, and noise about zero must not look like chaos.
    low, high = min(np.quantile(finite, 0.02), 0), max(finite.max(), 0)
    min_range = 0.05 * max(-low, high) or 1
    norm = TwoSlopeNorm(0, min(low, -min_range), max(high, min_range))
    cmap = colormaps["RdBu_r"].with_extremes(bad=_DIVERGED_COLOR)
    image = ax.pcolormesh(xs[columns], ys[rows], largest, cmap=cmap, norm=norm, shading="nearest", rasterized=True)
    ax.figure.colorbar(image, ax=ax, label="exponent", extend="min").ax.set_yscale("linear")
    label_axes(ax, x_name, y_name)
    return ax


def _align_with_grid(grid: object, exponents: ArrayLike, count: int) -> tuple[list[tuple[str, np.ndarray]], np.ndarray]:
    """Return the `count` named axes of `grid`, and the mean spectrum at each of its points."""
    if not isinstance(grid, Mapping) or len(grid) != count:
        hint = "jn.plot.exponents draws one, and jn.plot.exponent_map two."
        raise InputError(f"The grid must be a dict whose parameter count is {count}, but is {repr(grid)[:60]}. {hint}")
    axes = [(str(name), as_grid_axis(name, values)) for name, values in grid.items()]
    spectra, shape = as_real_array("exponents", exponents), tuple(len(values) for _, values in axes)
    if spectra.shape[:count] != shape or not spectra.size:
        raise InputError(f"The shape of `exponents` must begin with the grid's shape {shape}, but is {spectra.shape}.")
    return axes, spectra.reshape(*shape, -1, spectra.shape[-1] if spectra.ndim > count else 1).mean(-2)


def _clip_negative_infinity(exponents: np.ndarray) -> np.ndarray:
    finite = exponents[np.isfinite(exponents)]
    return np.maximum(exponents, finite.min(initial=0) - (0.1 * np.ptp(finite) if finite.size > 1 else 1))


def _mark_diverged(ax: Axes, values: np.ndarray) -> None:
    if len(values):
        bottom = np.full(len(values), 0.015)
        ax.plot(values, bottom, "|", transform=ax.get_xaxis_transform(), color=_DIVERGED_COLOR, label="diverged")
        ax.legend()

"""Plots of the trajectories that `simulate` returns."""

from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Float, PyTree
from matplotlib.axes import Axes

from jaxnet.analysis.simulate import Trajectory
from jaxnet.analysis.variables import Variable, flatten_variables, resolve_variable, resolve_variables
from jaxnet.core.network import Flow, Network
from jaxnet.networks.convex.complex_network import ComplexState
from jaxnet.networks.convex.learned_metric import LearnedMetricState
from jaxnet.plot.axes import ACCENT_COLOR, LINE_COLOR, MUTED_COLOR, check_result_type, cycle_colors, prepare_axes
from jaxnet.problems.convex.program import ConvexProgram
from jaxnet.validation import InputError

_MAX_PATHS = 30
_MAX_PROGRAM_VARIABLES = 6
_MAX_MAP_SEGMENTS = 30  # more line segments would hide the points


def attractor(path: Trajectory, *, variables: Sequence[Variable] = (0, 1, 2), ax: Axes | None = None) -> Axes:
    """Plot three state variables of the first 30 trajectories in 3-D. An `ax` needs `projection="3d"`."""
    series, example = flatten_series(path, "ys")
    indices, labels = resolve_variables(variables, 3, example, "y")
    if ax is not None and ax.name != "3d":
        raise InputError("`ax` must be three-dimensional, but is 2-D. Use figure.add_subplot(projection='3d').")
    ax = prepare_axes(ax, type(path.network).__name__, projection="3d")
    for points, color in zip(series[:_MAX_PATHS], cycle_colors(), strict=False):
        ax.plot(*points[:, indices].T, color=color, linewidth=0.4)
    ax.set(xlabel=labels[0], ylabel=labels[1], zlabel=labels[2])
    ax.locator_params(nbins=4)
    ax.set_box_aspect(None, zoom=0.88)  # type: ignore[call-arg]  # or the last label is cut off
    return ax


def separation(
    path: Trajectory, other: Trajectory | None = None, *, variable: Variable = 0, ax: Axes | None = None
) -> Axes:
    """Plot one variable of two trajectories, and the distance between their states on a logarithmic axis.

    Pass one simulation of two initial states as `path`, or two simulations as `path` and `other`.
    """
    series, example = flatten_series(path, "ys")
    if other is not None:
        second, _ = flatten_series(other, "ys")
        if second.shape != series.shape or not np.array_equal(path.ts, other.ts):
            raise InputError(f"`other` must have the same shape and times as `path`, but is {other!r}.")
        series = np.concatenate([series, second])
    if len(series) != 2 or path.ts.ndim > 1:
        hint = "Simulate with y0=[start, nearby]."
        raise InputError(f"`path` must hold two trajectories over the same times, but has {len(series)}. {hint}")
    index, label = resolve_variable("variable", variable, example, "y")
    offsets = series[0] - series[1]
    ax = prepare_axes(ax, f"{type(path.network).__name__}: two starts {np.linalg.norm(offsets[0]):.3g} apart")
    for points, color in zip(series, (LINE_COLOR, ACCENT_COLOR), strict=True):
        ax.plot(path.ts, points[:, index], color=color, linewidth=0.9)
    ax.set(xlabel=get_time_label(path.network), ylabel=label)
    distance = np.hypot.reduce(offsets, axis=-1, initial=0)
    if (distance > 0).any():
        right_ax = ax.twinx()
        right_ax.semilogy(path.ts, distance, color="0.25", linewidth=0.8, linestyle=":")
        right_ax.set_ylabel("distance (dotted)")
    return ax


def reverse_bifurcation(path: Trajectory, *, variable: Variable = 0, ax: Axes | None = None) -> Axes:
    """Plot one output against time as dots. An annealed network shows chaos, period halving and a fixed point."""
    series, example = flatten_series(path, "xs")
    index, label = resolve_variable("variable", variable, example, "y" if path.xs is path.ys else "x")
    ax = prepare_axes(ax, f"{type(path.network).__name__}: reverse bifurcation")
    times = np.broadcast_to(path.ts, (*path.shape, series.shape[1])).reshape(len(series), -1)
    names = _get_grid_labels(path)
    for i, color in zip(range(min(len(series), _MAX_PATHS)), cycle_colors(), strict=False):
        draw_dots(ax, times[i], series[i, :, index], color, label=names[i] if names else None)
    if names:
        ax.legend(markerscale=4)
    ax.set(xlabel=get_time_label(path.network), ylabel=label)
    return ax


def phases(path: Trajectory, *, axes: Sequence[Axes] | None = None) -> Sequence[Axes]:
    """Plot the real and imaginary parts of z, the objective and the violation over time, on three `axes`.

    `path` is one simulated trajectory of `ComplexNetwork` or `LearnedMetric`. At most six variables are drawn.
    """
    program = getattr(path, "problem", None)
    state_types = ComplexState, LearnedMetricState
    if not isinstance(program, ConvexProgram) or not isinstance(path.ys, state_types) or path.shape:
        expected = "one trajectory of ComplexNetwork or LearnedMetric"
        raise InputError(f"`path` must be {expected}, but is {repr(path)[:80]}. Call jn.simulate with one `y0`.")
    if axes is None:
        import matplotlib.pyplot as plt

        axes = plt.figure(figsize=(7.5, 6), layout="constrained").subplots(3, sharex=True, height_ratios=[2, 1, 1])
    state_ax, objective_ax, violation_ax = axes
    finite = np.isfinite(path.xs).all(1)
    ts, z = path.ts[finite], program.space.unembed(path.xs[finite])
    prepare_axes(state_ax, f"{program.name}: {type(path.network).__name__}")
    for i, color in zip(range(min(program.n, _MAX_PROGRAM_VARIABLES)), cycle_colors(), strict=False):
        state_ax.plot(ts, z[:, i].real, color=color, linewidth=1.2, label=f"Re z[{i}]")
        if i not in program.space.real_indices:
            # The line is also paler, since the dashes merge where the state chatters.
            state_ax.plot(ts, z[:, i].imag, "--", color=color, alpha=0.55, linewidth=1.2, label=f"Im z[{i}]")
    objective_ax.plot(ts, program.evaluate(z), color=LINE_COLOR, linewidth=1.2)
    violations = program.violation(z)
    violation_ax.plot(ts, violations, color=ACCENT_COLOR, linewidth=1)
    linear_threshold = 10.0 ** np.ceil(np.log10(violations.max() or 1) - 6)
    violation_ax.set_yscale("symlog", linthresh=linear_threshold)
    if isinstance(path.ys, ComplexState) and 0 < (switch_time := float(path.ys.switch_time[0])) <= ts[-1]:
        for ax in axes:
            ax.axvline(switch_time, color="0.4", linestyle=":", linewidth=1, label="switch")
    state_ax.legend(fontsize="small", loc="upper left", bbox_to_anchor=(1, 1), frameon=False, labelspacing=0.3)
    state_ax.set_ylabel("z")
    objective_ax.set_ylabel("objective")
    violation_ax.set(xlabel=get_time_label(path.network), ylabel="violation", ylim=(-linear_threshold / 2, None))
    return axes


def get_time_label(network: Network) -> str:
    return "t" if isinstance(network, Flow) else "step"


def draw_dots(ax: Axes, x: np.ndarray, y: np.ndarray, color: str, label: str | None = None) -> None:
    """Draw a scatter plot whose markers are smaller and more transparent the more points there are."""
    count = max(int(np.isfinite(y).sum()), 1)
    style = {"markersize": np.clip(160 / count**0.5, 0.7, 4), "alpha": np.clip(6e4 / count, 0.3, 1)}
    ax.plot(x, y, ".", color=color, markeredgewidth=0, label=label, rasterized=count > 5000, **style)


def draw_paths(ax: Axes, series: Float[np.ndarray, "paths times 2"], is_map: bool) -> None:
    """Draw each path from a hollow to a filled marker. A map's is drawn as points, with only the first 30 joined."""
    for points in series[:_MAX_PATHS]:
        if is_map:
            ax.plot(*points[: _MAX_MAP_SEGMENTS + 1].T, color=MUTED_COLOR, linewidth=0.4, alpha=0.6)
            draw_dots(ax, points[:, 0], points[:, 1], ACCENT_COLOR)
        else:
            ax.plot(*points.T, color=ACCENT_COLOR, linewidth=1.2)
        ax.plot(*points[0], "o", color=ACCENT_COLOR, markerfacecolor="white", markersize=5)
        ax.plot(*points[-1], "o", color=ACCENT_COLOR, markeredgecolor="black", markersize=6)


def flatten_series(path: Trajectory, quantity: str) -> tuple[Float[np.ndarray, "paths times variables"], PyTree]:
    """Return the flattened "ys" or "xs" of `path`, with NaN for overflows, and one unflattened example value."""
    check_result_type("path", path, Trajectory, "jn.simulate")
    values, leading_ndim = getattr(path, quantity), len(path.shape) + 1
    series = flatten_variables(values, leading_ndim).astype(float, copy=False)
    series = series.reshape(-1, *series.shape[-2:])[: _MAX_PATHS + 1]
    return np.where(abs(series) < 1e150, series, np.nan), jax.tree.map(lambda leaf: leaf[(0,) * leading_ndim], values)


def _get_grid_labels(path: Trajectory) -> list[str]:
    if len(path.grid) != 1 or len(path.shape) != 1 or path.shape[0] > 8:
        return []
    return [f"{name} = {value:.3g}" for name, values in path.grid.items() for value in values]

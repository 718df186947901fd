"""Plots over two state variables: phase portraits, energy landscapes and basins."""

from collections.abc import Sequence
from typing import Unpack

import jax
import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter
from numpy.typing import ArrayLike

from jaxnet.analysis.basins import DIVERGED, UNDECIDED, Basins
from jaxnet.analysis.classify import Behaviour, format_behavior
from jaxnet.analysis.ensemble import AnalysisOptions, Ensemble
from jaxnet.analysis.equilibria import Equilibrium, Stability
from jaxnet.analysis.simulate import Trajectory, simulate
from jaxnet.analysis.variables import StackedStates, Variable, build_state_grid, flatten_variables, resolve_variables
from jaxnet.core.network import Flow, Network
from jaxnet.core.parameter_grid import as_grid_axis
from jaxnet.core.problem import Problem
from jaxnet.plot.axes import LINE_COLOR, MUTED_COLOR, check_result_type, format_tick, label_axes, prepare_axes
from jaxnet.plot.trajectories import draw_paths, flatten_series
from jaxnet.problems.box_encoding import MAX_LINEAR_WIDTH, CompressedBoxEncoding
from jaxnet.problems.function import Function
from jaxnet.validation import InputError

_RESOLUTION = 121
_MARKERS = {
    Stability.STABLE: ("o", "black"),
    Stability.UNSTABLE: ("o", "white"),
    Stability.SADDLE: ("X", "white"),
    Stability.MARGINAL: ("s", "0.6"),
}

# Grid points, their energies, the paths, the indices of the two variables and their labels.
type _Surface = tuple[np.ndarray, np.ndarray, np.ndarray, list[int], list[str]]


def phase_portrait(
    network: Network | str,
    across: ArrayLike,
    up: ArrayLike,
    *,
    path: Trajectory | None = None,
    equilibria: Sequence[Equilibrium] = (),
    problem: Problem | None = None,
    variables: Sequence[Variable] = (0, 1),
    ax: Axes | None = None,
    **options: Unpack[AnalysisOptions],
) -> Axes:
    """Plot the vector field as two `variables` of the state range over `across` and `up`, each a pair (low, high).

    The other variables are those of `y0`. A `path` and `equilibria` are projected onto the plane. Noise is ignored.
    """
    options["drift_only"] = True
    ensemble = Ensemble(network, problem, fallback_y0=np.zeros(2), **options)
    ensemble.check_single_trajectory("A phase portrait")
    indices, labels = resolve_variables(variables, 2, ensemble.state_shapes, "y")
    is_flow = isinstance(ensemble.network, Flow)
    across, up = (_sample_interval(*interval, 41 if is_flow else 21) for interval in (("across", across), ("up", up)))
    options["y0"] = StackedStates(build_state_grid(ensemble.compute_first_initial_state(), indices, across, up))
    if ensemble.is_ode and ensemble.at is None:  # a very short step follows the vector field, however stiff it is
        options["dt"], options["dtype"] = 1e-6 * ensemble.get_dts(np.zeros(1, int))[0], np.float64
    states = flatten_variables(simulate(network, problem, steps=1, **options).ys, 2)[..., indices].astype(float)
    dx, dy = displacements = np.ma.masked_invalid((states[:, 1] - states[:, 0]).T.reshape(2, len(up), -1))
    ax = prepare_axes(ax, f"{type(ensemble.network).__name__}: phase portrait")
    if is_flow:
        ax.streamplot(across, up, dx, dy, color=MUTED_COLOR, linewidth=0.7, density=1.1, arrowsize=0.9)
    elif displacements.any():
        ax.quiver(across, up, dx, dy, color=MUTED_COLOR, angles="xy")
    if path is not None:
        draw_paths(ax, flatten_series(path, "ys")[0][..., indices], is_map=not is_flow)
    for stability, (marker, face) in _MARKERS.items():
        if points := [flatten_variables(item.state, 0)[indices] for item in equilibria if item.stability == stability]:
            x, y = np.transpose(points)
            ax.plot(x, y, marker, color="black", markerfacecolor=face, markersize=8, label=str(stability))
            ax.legend(loc="upper left")
    ax.set(xlim=across[[0, -1]], ylim=up[[0, -1]], xlabel=labels[0], ylabel=labels[1])
    return ax


def landscape(path: Trajectory, *, variables: Sequence[Variable] = (0, 1), ax: Axes | None = None) -> Axes:
    """Plot the energy over two neurons, the others at their final state, and `path` from a hollow to a filled marker.

    For a `Function` the energy is f within the bounds. Otherwise the axes are the outputs, if those are monotonic.
    """
    outputs, example = flatten_series(path, "xs")
    if path.grid:
        raise InputError("`path` must come from one network, but has a `grid`, whose points have different energies.")
    if isinstance(path.problem, Function):
        box, (low, high) = path.problem.encode(), np.transpose(path.problem.bounds)
        if isinstance(box, CompressedBoxEncoding):
            raise InputError(
                f"`path` must come from a Function whose bounds are at most {MAX_LINEAR_WIDTH:g} apart, but variable "
                f"{box.is_compressed.argmax()} has wider ones. Simulate it within the bounds that the plot should show."
            )
        series = box.decode_on_host(outputs)
        if path.problem.n == 1:
            return _draw_function_curve(path.problem, series, ax)
        indices, labels = resolve_variables(variables, 2, example, "x")
        coordinates = [np.linspace(low[i], high[i], _RESOLUTION) for i in indices]
        points = build_state_grid(series[0, _find_last_finite(series[0])], indices, *coordinates)
        energies, points, title = path.problem.evaluate(points), points[:, indices], path.problem.name
    else:
        points, energies, series, indices, labels = _sample_energy(path, outputs, variables)
        title = f"{type(path.network).__name__}: energy"
    ax, shape = prepare_axes(ax, title), (_RESOLUTION, _RESOLUTION)
    # Contour levels at quantiles resolve both the low and the high energies.
    _, distinct = np.unique((points / (np.ptp(points, axis=0) + 1e-300)).round(2), axis=0, return_index=True)
    finite = energies[distinct][np.isfinite(energies[distinct])]
    if finite.size and len(levels := np.unique(np.quantile(finite, np.linspace(0, 1, 21) ** 1.6))) > 1:
        colors = colormaps["Blues_r"](np.linspace(0.15, 1, len(levels) - 1))
        image = ax.contourf(*points.T.reshape(2, *shape), energies.reshape(shape), levels, colors=colors)
        ax.figure.colorbar(image, ax=ax, label="energy", format=FuncFormatter(format_tick))
        ax.locator_params(nbins=5)
    draw_paths(ax, series[..., indices], is_map=not isinstance(path.network, Flow))
    label_axes(ax, *labels)
    return ax


def _sample_energy(path: Trajectory, outputs: np.ndarray, variables: Sequence[Variable]) -> _Surface:
    """Evaluate the energy on a grid over two variables, through the final state of `path`."""
    states, example = flatten_series(path, "ys")
    indices, labels = resolve_variables(variables, 2, example, "y")
    last = _find_last_finite(states[0])
    final_state = jax.tree.map(lambda leaf: leaf[(0,) * len(path.shape)][last], path.ys)
    potentials = np.linspace(-1, 1, _RESOLUTION) * (2 * np.nanmax(abs(states[..., indices])) or 1)
    # Outputs change fastest near zero potential, so the grid is finest there.
    potentials *= np.linspace(-1, 1, _RESOLUTION) ** 2
    starts = StackedStates(build_state_grid(final_state, indices, potentials, potentials))
    at = path.network.steps or 0
    sample = simulate(path.network, path.problem, y0=starts, steps=1, record="energy", record_every=2, at=at)
    energies, points = sample.history["energy"][:, 0], flatten_variables(sample.ys, 2)[:, 0, indices]
    if sample.xs is not sample.ys and outputs.shape == states.shape:
        mesh = flatten_variables(sample.xs, 2)[:, 0, indices].reshape(_RESOLUTION, _RESOLUTION, 2)
        if (np.diff(mesh[..., 0], axis=1) > -1e-12).all() and (np.diff(mesh[..., 1], axis=0) > -1e-12).all():
            return mesh.reshape(-1, 2), energies, outputs, indices, [label.replace("y", "x") for label in labels]
    return points, energies, states, indices, labels


def _find_last_finite(series: np.ndarray) -> int:
    return int(np.flatnonzero(~np.isnan(series).any(1))[-1])


def _draw_function_curve(function: Function, series: np.ndarray, ax: Axes | None) -> Axes:
    ax, points = prepare_axes(ax, function.name), np.linspace(function.bounds[0, 0], function.bounds[0, 1], 1001)
    ax.plot(points, function.evaluate(points[:, None]), color=LINE_COLOR)
    draw_paths(ax, np.stack([series[..., 0], function.evaluate(series)], -1), is_map=True)
    ax.set(xlabel="x", ylabel="energy")
    return ax


def basins(found: Basins, *, ax: Axes | None = None) -> Axes:
    """Plot a result of `jn.basins`, with a color for each attractor and a cross at each fixed point's projection."""
    check_result_type("found", found, Basins, "jn.basins")
    count = len(found.attractors)
    ax = prepare_axes(ax, f"{type(found.network).__name__}: basins of {count:,} attractor{'s' * (count != 1)}")
    order = [*range(0, 14, 2), 16, 18, *range(1, 14, 2), 17, 19]  # saturated colors first, and no grays
    palette = colormaps["tab20"](order)[np.arange(count) % len(order), :3]
    palette = np.vstack([palette, to_rgb("0.85"), to_rgb("0.15")])  # the labels −2 and −1 count from the end
    columns, rows = np.argsort(found.across), np.argsort(found.up)
    image = palette[found.labels][rows][:, columns]
    ax.pcolormesh(found.across[columns], found.up[rows], image, shading="nearest", rasterized=True)
    ax.set(xlim=ax.get_xlim(), ylim=ax.get_ylim())  # an attractor may lie outside
    names = {}
    for i, attractor in enumerate(found.attractors[:8]):
        names[i] = f"{i}: {format_behavior(attractor.kind, attractor.period, attractor.exponent)}"
        if attractor.kind is Behaviour.FIXED:
            point = flatten_variables(attractor.state, 0)[found.variables]
            ax.plot(*point, "X", color="white", markeredgecolor="black", markersize=8)
    names |= {i: name for i, name in ((DIVERGED, "diverged"), (UNDECIDED, "undecided")) if (found.labels == i).any()}
    ax.legend(handles=[Patch(color=palette[i], label=name) for i, name in names.items()], fontsize="small")
    label_axes(ax, *found.axis_labels)
    return ax


def _sample_interval(name: str, values: ArrayLike, count: int) -> np.ndarray:
    axis = as_grid_axis(name, values)
    if not 0 < np.ptp(axis) < np.inf:
        raise InputError(f"`{name}` must be a finite interval (low, high) of nonzero length, but is {axis}.")
    return np.linspace(axis.min(), axis.max(), count)

"""`basins`: the basins of attraction on a two-dimensional grid of initial states."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Unpack

import jax
import numpy as np
from jaxtyping import Bool, Float, Int
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike

from jaxnet.analysis.classify import (
    Behaviour,
    Classification,
    Results,
    classify_trajectories,
    find_fixed_points,
    format_behavior,
    resolve_max_steps,
)
from jaxnet.analysis.driver import assign_trajectories
from jaxnet.analysis.ensemble import AnalysisOptions, Ensemble
from jaxnet.analysis.variables import StackedStates, Variable, build_state_grid, resolve_variables
from jaxnet.backend.devices import check_memory
from jaxnet.core.network import Flow, Network, State
from jaxnet.core.network_flags import is_annealed
from jaxnet.core.parameter_grid import as_grid_axis
from jaxnet.core.problem import Problem

DIVERGED, UNDECIDED = -1, -2  # the labels of initial states that reach no known attractor
# Two trajectories share an attractor if the bounds of each output agree within this multiple of its extent.
_RANGE_TOLERANCES = {Behaviour.FIXED: 8.0, Behaviour.CYCLE: 0.03, Behaviour.CHAOS: 0.25}

# A large grid first runs with a coarse step, which is the first of these multiples of dt that suits a sample of it.
_COARSE_FACTORS = 8, 3
_MIN_COARSE_SIZE, _SAMPLE_SIZE = 4096, 128
_MAX_COARSE_STEPS = 3000
_LATTICE_SPACING = 4  # in grid points, of the interior states that verify the coarse step
_MAX_REFINEMENTS = 3  # after which the coarse step counts as inaccurate, and all remaining states run again


class Attractor(NamedTuple):
    """An attractor that `basins` found.

    Attributes:
        kind: "fixed point", "limit cycle" or "chaos".
        state: A state on the attractor.
        period: The period of a limit cycle, and otherwise NaN.
        exponent: A rough estimate of the largest Lyapunov exponent.
        share: The fraction of the initial states that converge to it.
    """

    kind: Behaviour
    state: State
    period: float
    exponent: float
    share: float

    def __repr__(self) -> str:
        return f"Attractor({format_behavior(self.kind, self.period, self.exponent)}, {self.share:.1%} of the starts)"


@dataclass(frozen=True, repr=False, eq=False)
class Basins:
    """The result of `basins`. Entry [i, j] of an array belongs to the initial state (`across[j]`, `up[i]`).

    Attributes:
        labels: Each initial state's index into `attractors`, or −1 for divergence, or −2 if it is undecided.
        attractors: The attractors, largest basin first.
        classes: The classification of every initial state.
        across: The values of the first variable.
        up: The values of the second variable.
        variables: The flat indices of the two variables.
        axis_labels: Their names in a plot.
        network: The network that was run.
        settings: The "device", "kernel" and "dtype" of the run.
    """

    labels: Int[np.ndarray, "up across"]
    attractors: list[Attractor]
    classes: Classification
    across: Float[np.ndarray, " across"]
    up: Float[np.ndarray, " up"]
    variables: list[int]
    axis_labels: list[str]
    network: Network
    settings: dict[str, str] = field(default_factory=dict)

    def __repr__(self) -> str:
        parts = [*map(repr, self.attractors[:8]), *[f"{len(self.attractors) - 8:,} more"] * (len(self.attractors) > 8)]
        fractions = {"diverged": (self.labels == DIVERGED).mean(), "undecided": (self.labels == UNDECIDED).mean()}
        return f"Basins({', '.join(parts + [f'{value:.1%} {name}' for name, value in fractions.items() if value])})"


def basins(
    network: Network | str,
    across: ArrayLike,
    up: ArrayLike,
    *,
    problem: Problem | None = None,
    variables: Sequence[Variable] = (0, 1),
    steps: int | None = None,
    **options: Unpack[AnalysisOptions],
) -> Basins:
    """Return the attractor of each initial state on a grid. Attractors differ in kind, period or output range.

    The `options` are those of `simulate`, for one parameter point and one `y0`. With noise, each initial state
    gets its own realization, and is undecided if the noise keeps it moving. `drift_only` gives the drift's basins.

    Args:
        network: A network, or the name of a preset.
        across: The values of the first variable.
        up: The values of the second variable.
        problem: The problem, if the network needs one.
        variables: The indices of the two state variables. The others come from `y0`, or from the network's `init`.
        steps: The maximum length of a trajectory, as in `classify`.
    """
    across, up = as_grid_axis("across", across), as_grid_axis("up", up)
    base = Ensemble(network, problem, fallback_y0=np.zeros(2), **options)
    base.check_single_trajectory("A basin map")
    indices, axis_labels = resolve_variables(variables, 2, base.state_shapes, "y")
    byte_count = len(across) * len(up) * base.element_count * 64
    check_memory(f"A grid of {len(across):,} × {len(up):,} initial states", byte_count, "Use fewer values.")
    options["y0"] = StackedStates(build_state_grid(base.compute_first_initial_state(), indices, across, up))
    ensemble, orders = Ensemble(network, problem, **options), (np.argsort(up), np.argsort(across))
    result, labels, attractors, settings = _classify_grid(ensemble, steps, orders)
    labels, arrays = jax.tree.map(lambda leaf: leaf.reshape(len(up), -1, *leaf.shape[1:]), (labels, vars(result)))
    classes = Classification(**arrays)
    return Basins(labels, attractors, classes, across, up, indices, axis_labels, base.network, settings)


def _classify_grid(
    ensemble: Ensemble, steps: int | None, orders: tuple[np.ndarray, np.ndarray]
) -> tuple[Classification, np.ndarray, list[Attractor], dict[str, str]]:
    """Return the flat classification, the labels, the attractors and the settings. `orders` sorts each grid axis.

    A result from the coarse step is kept only in the interior of a fixed point's basin. The edge of the grid also runs
    with `dt`, to detect a boundary that moved out of the grid. So does a lattice of the interior, to detect a basin
    that is missing because a feature of the vector field lies entirely between the stages of a coarse step.
    """
    results, is_coarse = _classify_coarsely(ensemble, steps)
    grid_indices = np.arange(ensemble.size).reshape(len(orders[0]), -1)[np.ix_(*orders)]
    pending, lattice = np.arange(ensemble.size), grid_indices[::_LATTICE_SPACING, ::_LATTICE_SPACING]
    if results:
        labels = _cluster_attractors(Classification(**results))[0]
        pending = np.union1d(np.flatnonzero(~is_coarse), _find_boundary(labels, grid_indices))
        pending, lattice = np.union1d(pending, lattice), np.setdiff1d(lattice, pending)
    for count in itertools.count(1):
        refined, settings = classify_trajectories(ensemble, steps, pending)
        if results:
            assign_trajectories(results, pending, refined)
        results, is_coarse[pending] = results or refined, False
        classes = Classification(**ensemble.unflatten_results(results))
        labels, attractors = _cluster_attractors(classes)
        boundary = _find_boundary(labels, grid_indices)
        if not (pending := np.intersect1d(np.flatnonzero(is_coarse), boundary)).size:
            break
        if count == _MAX_REFINEMENTS or np.isin(lattice, boundary).any():
            pending = np.flatnonzero(is_coarse)
    return classes, labels, attractors, settings


def _classify_coarsely(ensemble: Ensemble, steps: int | None) -> tuple[Results, Bool[np.ndarray, " trajectories"]]:
    """Return the results with a multiple of the default `dt`, or {} if none is suitable, and which are valid."""
    flow, dependencies = ensemble.network, ensemble.dependencies
    is_default_rk4 = isinstance(flow, Flow) and flow.method == "rk4" and not ensemble.is_dt_given
    is_smooth = not (dependencies.jumps_in_state or dependencies.has_pole or dependencies.reads_time)
    if ensemble.size >= _MIN_COARSE_SIZE and is_default_rk4 and ensemble.is_ode and is_smooth and not is_annealed(flow):
        sample = np.random.default_rng(0).choice(ensemble.size, _SAMPLE_SIZE, replace=False)
        for factor in _COARSE_FACTORS:
            coarse, max_steps = (
                ensemble.scale_dt(factor),
                min(resolve_max_steps(ensemble, steps) // factor, _MAX_COARSE_STEPS),
            )
            if max_steps >= 8 and find_fixed_points(coarse, max_steps, sample)[1].mean() > 0.5:
                results, is_valid = find_fixed_points(coarse, max_steps, np.arange(ensemble.size))
                results["steps"] *= factor
                results["kind"][~is_valid] = Behaviour.UNDECIDED
                return results, is_valid
    return {}, np.zeros(ensemble.size, bool)


def _find_boundary(labels: np.ndarray, grid_indices: Int[np.ndarray, "up across"]) -> np.ndarray:
    """Return the trajectories on the edge of the grid, and those with another label among their eight neighbors."""
    grid = labels[grid_indices]
    neighborhoods = sliding_window_view(np.pad(grid, 1, constant_values=UNDECIDED), (3, 3))
    return grid_indices[(neighborhoods != grid[..., None, None]).any((2, 3))]


def _cluster_attractors(result: Classification) -> tuple[Int[np.ndarray, " trajectories"], list[Attractor]]:
    """Greedily cluster the trajectories by kind, output range and period. Return their labels and the attractors."""
    from scipy.spatial import KDTree

    labels: np.ndarray = np.where(result.kind == Behaviour.DIVERGENCE, DIVERGED, UNDECIDED)
    representatives: list[int] = []
    for kind, tolerance in _RANGE_TOLERANCES.items():
        if not (members := np.flatnonzero(result.kind == kind)).size:
            continue
        low, high = result.low[members], result.high[members]
        bounds: np.ndarray = np.hstack([low, high])
        extents: np.ndarray = np.hstack([high - low] * 2)
        radii = tolerance * extents + 1e-3 * extents.max(1, keepdims=True)
        if kind is Behaviour.FIXED:  # the least converged trajectory limits the resolution
            roundoff = 64 * np.finfo(bounds.dtype).eps * abs(bounds).max()
            radii = np.broadcast_to(tolerance * (extents.max(0) + roundoff), extents.shape)
        tree = KDTree(bounds, balanced_tree=False, compact_nodes=False)
        for i, member in enumerate(members):
            if labels[member] == UNDECIDED:
                candidates = np.array(tree.query_ball_point(bounds[i], radii[i].max(), p=np.inf, return_sorted=False))
                is_close = (abs(bounds[candidates] - bounds[i]) <= radii[i]).all(1)
                neighbors = members[candidates[is_close]]
                has_other_period = abs(result.period[neighbors] / result.period[member] - 1) > 0.01
                labels[neighbors[~has_other_period & (labels[neighbors] == UNDECIDED)]] = len(representatives)
                representatives.append(int(member))
    clusters: np.ndarray = labels[labels >= 0]
    counts = np.bincount(clusters)
    order: np.ndarray = np.argsort(-counts, kind="stable")
    ranks: np.ndarray = np.argsort(order)
    labels[labels >= 0] = ranks[clusters]

    def create_attractor(index: int, basin_size: int) -> Attractor:
        state = jax.tree.map(lambda leaf: leaf[index], result.state)
        statistics = result.period[index], result.exponent[index], basin_size / len(labels)
        return Attractor(Behaviour(result.kind[index]), state, *map(float, statistics))

    return labels, [create_attractor(representatives[i], int(counts[i])) for i in order]

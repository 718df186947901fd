"""`classify`: whether each trajectory is a fixed point, a limit cycle, chaotic, divergent or undecided."""

import collections
import dataclasses
import enum
import itertools
from functools import partial
from typing import Unpack

import jax
import numpy as np
from jaxtyping import Bool, Float, Int, PyTree, Shaped

from jaxnet.analysis.adaptive import step_control
from jaxnet.analysis.adaptive.step_control import Regime
from jaxnet.analysis.driver import BatchRun, assign_trajectories
from jaxnet.analysis.ensemble import AnalysisOptions, Ensemble, Indices
from jaxnet.analysis.observers import AnalysisObserver
from jaxnet.analysis.tangents import CHAOTIC_GROWTH, BenettinObserver
from jaxnet.analysis.window_statistics import BoundingBox, WindowObserver, WindowStats, reset_window
from jaxnet.core.arrays import unwrap_prng_keys
from jaxnet.core.network import Flow, Network, State
from jaxnet.core.problem import Problem
from jaxnet.validation import as_count

type _Window = WindowStats[np.ndarray]
type _Range = BoundingBox[np.ndarray]
type Results = dict[str, PyTree]  # the fields of `Classification`

_FIRST_WINDOW_STEPS = 128
_RENORMALIZATION_STEPS = 8  # between normalizations of the tangent vector
_MAX_PENDING_FRACTION = 0.02  # of a batch, for which `find_fixed_points` runs no further window
_DIVERGENCE_FACTOR = 1e6  # the growth of the orbit's magnitude from which it may count as divergent
_MAX_ROUNDOFF_GROWTH = 1e-3  # the log growth over a window that roundoff explains
_MAX_TRANSIENT_GROWTH = 1.0  # the log growth on a neutral orbit that shear or a non-normal Jacobian explains


class Behaviour(enum.StrEnum):
    """The long-term behavior of a trajectory. Each member equals its string value.

    Attributes:
        FIXED: The state converges, or the outputs do while the state drifts further into saturation.
        CYCLE: The orbit returns to one point at regular intervals, and is not unstable.
        CHAOS: The orbit is bounded and aperiodic, and a perturbation grows by e¹⁰ or more late in the run.
        DIVERGENCE: The state overflows, or has grown by a factor of 10⁶ and still grows exponentially.
        UNDECIDED: Every other case, such as quasiperiodic motion, noise or slow convergence.
    """

    FIXED = "fixed point"
    CYCLE = "limit cycle"
    CHAOS = "chaos"
    DIVERGENCE = "divergence"
    UNDECIDED = "undecided"


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Classification:
    """The result of `classify`. Its arrays have the axes of `grid` and of the initial states.

    Attributes:
        kind: A `Behaviour` value: "fixed point", "limit cycle", "chaos", "divergence" or "undecided".
        period: The period of a limit cycle, in steps for a map and in time for a flow, and otherwise NaN.
        exponent: A rough estimate of the largest Lyapunov exponent, over the windows that determined `kind`. It is at
            most 0 for a fixed point or a limit cycle, 0 for a cycle of an autonomous flow, and positive for chaos. It
            is NaN for divergence, for a discrete state, and where a flow slides along a discontinuity.
        steps: The step at which the trajectory was classified.
        state: The state at that step.
        low: The minimum of each output over those windows, flattened in row-major order.
        high: The corresponding maximum.
    """

    kind: Shaped[np.ndarray, "..."]
    period: Float[np.ndarray, "..."]
    exponent: Float[np.ndarray, "..."]
    steps: Int[np.ndarray, "..."]
    state: State
    low: Float[np.ndarray, "... outputs"]
    high: Float[np.ndarray, "... outputs"]

    def __repr__(self) -> str:
        if np.ndim(self.kind):
            counts = collections.Counter(np.ravel(self.kind).tolist()).most_common()
            return f"Classification({', '.join(f'{kind}: {count:,}' for kind, count in counts)})"
        return f"Classification({format_behavior(str(self.kind), float(self.period), float(self.exponent))})"


def format_behavior(kind: str, period: float, exponent: float) -> str:
    details: dict[str, str] = {Behaviour.CYCLE: f", period {period:.5g}", Behaviour.CHAOS: f", exponent {exponent:.2g}"}
    return f"{kind}{details.get(kind, '')}"


def classify(
    network: Network | str,
    problem: Problem | None = None,
    *,
    steps: int | None = None,
    **options: Unpack[AnalysisOptions],
) -> Classification:
    """Run each trajectory until it converges, repeats or diverges, and test the remaining ones for chaos.

    A trajectory that stays exactly on an unstable equilibrium or cycle is "undecided", with a positive exponent.
    While noise moves a trajectory, it is "undecided", or "chaos" if perturbations grow under the same noise.
    The `options` are those of `simulate`.

    Args:
        network: A network, or the name of a preset.
        problem: The problem, if the network needs one.
        steps: The maximum length of a trajectory, which must cover 24 periods of a cycle. The default is 20,000 for a
            map and 100,000 for a flow. An annealed network first runs for `steps`, by default its `default_steps`, and
            is then frozen and classified for the default length.
    """
    ensemble = Ensemble(network, problem, **options)
    results = classify_trajectories(ensemble, steps, np.arange(ensemble.size))[0]
    return Classification(**ensemble.unflatten_results(results))


def classify_trajectories(ensemble: Ensemble, steps: int | None, indices: Indices) -> tuple[Results, dict[str, str]]:
    """Return the fields of `Classification` for the trajectories `indices`, and the settings of the run."""
    ensemble = ensemble.promote_for_tangents()
    annealing_steps = ensemble.resolve_steps(steps) if ensemble.is_annealing else 0
    max_steps = resolve_max_steps(ensemble, None if annealing_steps else steps)
    classify_batch = partial(_classify_batch, ensemble, annealing_steps)

    def classify_subset(tangent_observer: AnalysisObserver, indices: Indices) -> tuple[Results, dict[str, str]]:
        driver = _create_driver(ensemble, tangent_observer, annealing_steps or max_steps)
        results = driver.map_batches(partial(classify_batch, _plan_windows(max_steps)), indices, _label_regimes)
        # The period of a relaxation oscillation grows with its stiffness, and may exceed the default windows.
        needs_retry = np.isin(indices, driver.substepped_indices) & (results["kind"] == Behaviour.UNDECIDED)
        if max_steps >= 32 and not ensemble.is_forced and (retry := np.flatnonzero(needs_retry)).size:
            long_windows = [max_steps // 32, max_steps // 16, max_steps // 4, max_steps]
            retried = driver.map_with_substeps(partial(classify_batch, long_windows), indices[retry])
            is_cycle = retried["kind"] == Behaviour.CYCLE
            assign_trajectories(results, retry[is_cycle], jax.tree.map(lambda leaf: leaf[is_cycle], retried))
        return results, driver.settings

    has_tangents = ensemble.dynamical_variable_count and (ensemble.is_ode or not ensemble.is_switching_flow)
    results, settings = classify_subset(BenettinObserver(1) if has_tangents else AnalysisObserver(), indices)
    if (undefined := np.flatnonzero(results.pop("has_nan_tangent"))).size:
        retried = classify_subset(BenettinObserver(1, uses_limits=True), indices[undefined])[0]
        assign_trajectories(results, undefined, {name: retried[name] for name in results})
    return results, settings


def find_fixed_points(
    ensemble: Ensemble, max_steps: int, indices: Indices
) -> tuple[Results, Bool[np.ndarray, " count"]]:
    """Classify the trajectories `indices` of a smooth, autonomous ODE without substeps.

    Also return which results are valid: those of resolved trajectories that reach a fixed point before `max_steps`.
    Every step is checked, since a large one can cross a narrow well or barrier and leave no trace in later steps.
    """
    classify_batch = partial(_classify_batch, ensemble, 0, _plan_windows(max_steps), max_pending=_MAX_PENDING_FRACTION)
    driver = _create_driver(ensemble, BenettinObserver(1), max_steps, checks_every_step=True)
    results, (is_flagged, *_) = driver.map_with_fixed_steps(classify_batch, indices)
    is_fixed = (results["kind"] == Behaviour.FIXED) & (results["steps"] < max_steps)
    return results, is_fixed & ~is_flagged & ~results.pop("has_nan_tangent")


def resolve_max_steps(ensemble: Ensemble, steps: int | None) -> int:
    default = 100_000 if isinstance(ensemble.network, Flow) else 20_000
    return default if steps is None else as_count("steps", steps, minimum=8)


def _create_driver(
    ensemble: Ensemble, tangent_observer: AnalysisObserver, steps: int, checks_every_step: bool = False
) -> step_control.StepControlDriver:
    observer = WindowObserver(tangent_observer)
    driver = step_control.StepControlDriver(ensemble, observer, steps, checks_every_step, state_copies=4)
    driver.check_result_memory(8 * (3 * ensemble.element_count + 10))
    return driver


def _classify_batch(
    ensemble: Ensemble, annealing_steps: int, window_ends: list[int], run: BatchRun, max_pending: float = 0
) -> Results:
    """Run windows until at most the fraction `max_pending` is unclassified. The results include "has_nan_tangent"."""
    run.advance_in_blocks(annealing_steps, _RENORMALIZATION_STEPS)
    classifier = _WindowClassifier(run, isinstance(ensemble.network, Flow), ensemble.is_forced, ensemble.dtype)
    for start, end in itertools.pairwise([0, *window_ends]):
        run.observer_state = reset_window(run.observer_state, classifier.return_tolerance)
        run.advance_in_blocks(end - start, _RENORMALIZATION_STEPS)
        with np.errstate(all="ignore"):  # diverged trajectories contain inf and NaN
            classifier.update_results(run, end / window_ends[-1], annealing_steps + end)
        if classifier.is_pending[: len(run.indices)].mean() <= max_pending:
            break
    return classifier.results


def _label_regimes(results: Results) -> np.ndarray:
    """Convert each trajectory's kind to the `Regime` that the check of the step size compares."""
    conditions = [results["kind"] == Behaviour.CHAOS, results["kind"] == Behaviour.DIVERGENCE]
    return np.select(conditions, [Regime.CHAOTIC, Regime.DIVERGENT], Regime.REGULAR)


def _plan_windows(step_count: int) -> list[int]:
    """Return the last step of each window. Their lengths grow geometrically, up to an eighth of `step_count`."""
    ends = [0]
    while (start := ends[-1]) < step_count:
        length = min(max(start // 2, _FIRST_WINDOW_STEPS), step_count // 8)
        ends.append(start + length if start + 2 * length <= step_count else step_count)
    return ends[1:]


class _WindowClassifier:
    """Classifies a batch from consecutive windows. The first classification is final, unless the system `is_forced`."""

    def __init__(self, run: BatchRun, is_flow: bool, is_forced: bool, dtype: np.dtype) -> None:
        self._is_flow, self._is_forced, self._has_substeps = is_flow, is_forced, step_control.has_substeps(run)
        self._windows, self._early_window_count = [_fetch_window(run)], 1  # window 0 is the initial state
        self._eps = np.finfo(dtype).eps
        self._relative_tolerance = max(1e-6, 100 * self._eps)
        self._previous_exponent: np.ndarray = np.full(run.batch_size, np.inf)
        self.return_tolerance: np.ndarray = np.zeros_like(self._windows[0].elapsed_time)
        self.is_pending = np.ones(run.batch_size, bool)
        self.results: Results = {}

    def update_results(self, run: BatchRun, progress: float, step: int) -> None:
        """Classify the pending trajectories from the window that ends at `step`, the fraction `progress` of the run."""
        previous, window, is_last = self._windows[-1], _fetch_window(run), progress >= 1
        self._windows.append(window)
        self._early_window_count += progress <= 0.55
        # A sliding trajectory is known only to within its chatter amplitude, and has no tangent vector.
        chatter, returns, outputs = step_control.get_chatter_amplitude(run), window.recurrences, window.outputs
        has_overflowed, is_sliding = ~np.isfinite(window.states.extent).all(0), chatter > 0
        is_stationary = self._is_stationary() | (is_sliding & (window.states.extent <= 2 * chatter).all(0))
        is_periodic = self._is_periodic(chatter) & ~is_stationary
        duration, is_recurrent = window.elapsed_time - previous.elapsed_time, is_stationary | is_periodic
        growth: np.ndarray = np.where(is_sliding, np.nan, _get_log_growth(window))
        period = returns.last_time / returns.return_count * (duration / returns.step_count)
        # A perturbation along a cycle of an autonomous flow is neutral, and scales with the speed.
        has_zero_exponent = is_periodic & (self._is_flow and not self._is_forced)
        net_growth: np.ndarray = np.where(has_zero_exponent, self._subtract_speed_change(growth, previous), growth)
        is_unstable = net_growth > np.where(has_zero_exponent | is_last, _MAX_TRANSIENT_GROWTH, _MAX_ROUNDOFF_GROWTH)
        # In the first window, the tangent vector has not yet aligned with the least stable direction.
        is_unstable |= (len(self._windows) == 2) & ~np.isnan(growth)
        rate: np.ndarray = net_growth / duration
        clipped_rate: np.ndarray = np.minimum(rate, 0)
        exponent: np.ndarray = np.where(is_recurrent & ~is_unstable, clipped_rate, rate)
        exponent = np.where(has_zero_exponent & ~is_unstable & ~np.isnan(growth), 0, exponent)
        conditions = {  # in order of precedence
            Behaviour.DIVERGENCE: has_overflowed,
            Behaviour.FIXED: is_stationary & ~is_unstable,
            Behaviour.CYCLE: is_periodic & ~is_unstable,
        }
        if is_last:  # the undecided trajectories are evaluated over all the late windows
            is_decided, (baseline, *late) = has_overflowed | is_recurrent, self._windows[self._early_window_count - 1 :]
            growth = np.where(is_sliding, np.nan, np.sum(list(map(_get_log_growth, late)), 0))
            late_rate: np.ndarray = growth / (window.elapsed_time - baseline.elapsed_time)
            exponent = np.where(is_decided, exponent, late_rate)
            outputs = jax.tree.map(partial(np.where, is_decided), outputs, _merge_ranges([w.outputs for w in late]))
            conditions[Behaviour.DIVERGENCE] = has_overflowed | self._grows_exponentially()
            conditions[Behaviour.CHAOS] = self._is_chaotic(growth, baseline) & ~is_recurrent
        kind = np.select(list(conditions.values()), list(map(str, conditions)), Behaviour.UNDECIDED.value).astype("U11")
        has_tangent = ~(has_overflowed | is_sliding) & (window.tangents is not None)
        results = outputs._asdict() | {
            "kind": kind,
            "period": np.where(kind == Behaviour.CYCLE, period, np.nan),
            "exponent": np.where(kind == Behaviour.DIVERGENCE, np.nan, exponent),
            "steps": np.full(len(kind), step),
            "state": jax.device_get(unwrap_prng_keys(run.state)),
            "has_nan_tangent": has_tangent & np.isnan(_get_log_growth(window)),
        }
        self.results = jax.tree.map(partial(np.where, self.is_pending), results, self.results or results)
        # Transient growth slows from window to window, whereas growth at an unstable equilibrium is steady.
        grows_steadily = is_stationary & (net_growth > _MAX_TRANSIENT_GROWTH) & (rate > 0.8 * self._previous_exponent)
        stays_unstable = grows_steadily | (is_recurrent & (net_growth > CHAOTIC_GROWTH))
        self.is_pending &= ~has_overflowed if self._is_forced else (kind == Behaviour.UNDECIDED) & ~stays_unstable
        self._previous_exponent = np.where(growth > 0, growth / duration, np.inf)
        tolerance = (1e-4 if self._is_flow else self._relative_tolerance) * self._get_orbit_range(window).extent.max(0)
        self.return_tolerance = tolerance.astype(self.return_tolerance.dtype)

    def _subtract_speed_change(self, log_growth: np.ndarray, since: _Window) -> np.ndarray:
        """Subtract from `log_growth` the change of an autonomous flow's log speed since the end of window `since`."""
        if self._is_forced or not self._is_flow:
            return log_growth
        start, end = (np.linalg.norm(w.last_points[-1] - w.last_points[-2], axis=0) for w in (since, self._windows[-1]))
        change = np.log(end) - np.log(start)
        return log_growth - np.where(np.isfinite(change), change, 0)

    def _get_orbit_range(self, window: _Window) -> _Range:
        return window.states if self._is_flow else window.outputs

    def _compute_orbit_magnitude(self, window: _Window) -> Float[np.ndarray, " batch"]:
        return _compute_magnitude(self._get_orbit_range(window)).max(0)

    def _grows_exponentially(self) -> Bool[np.ndarray, " batch"]:
        """Return whether the orbit grew by half in each of the last three windows, and by `_DIVERGENCE_FACTOR`."""
        magnitudes = np.array([self._compute_orbit_magnitude(window) for window in self._windows])
        is_large = magnitudes[-1] > _DIVERGENCE_FACTOR * np.maximum(magnitudes[0], 1)
        return (magnitudes[-3:] > 1.5 * magnitudes[-4:-1]).all(0) & is_large

    def _is_chaotic(self, growth: np.ndarray, since: _Window) -> Bool[np.ndarray, " batch"]:
        """Return whether the orbit stayed bounded after window `since`, while the log `growth` indicates chaos."""
        is_bounded = self._compute_orbit_magnitude(self._windows[-1]) <= 10 * self._compute_orbit_magnitude(since)
        is_sensitive = (growth >= CHAOTIC_GROWTH) & (self._subtract_speed_change(growth, since) >= CHAOTIC_GROWTH / 2)
        return is_sensitive & (_get_log_growth(self._windows[-1]) > 0) & is_bounded

    def _is_stationary(self) -> Bool[np.ndarray, " batch"]:
        """Return whether the state has converged, or the outputs have while the state drifts into saturation."""
        states, outputs = [w.states for w in self._windows], [w.outputs for w in self._windows]
        scale = np.maximum(_merge_ranges(outputs).extent, _compute_magnitude(outputs[-1]))
        is_saturated = (self._windows[-1].drift <= 1e-3 * scale).all(0)
        return self._has_converged(states) | (self._has_converged(outputs) & is_saturated)

    def _has_converged(self, ranges: list[_Range]) -> Bool[np.ndarray, " batch"]:
        """Return whether every variable's last range is roundoff, or a small, shrinking fraction of its total range."""
        last, previous, total = ranges[-1].extent, ranges[-2].extent, _merge_ranges(ranges).extent
        is_shrinking = (last <= self._relative_tolerance * total) & (previous <= 1e-3 * total) & (last <= previous / 2)
        return (is_shrinking | (last <= 64 * self._eps * _compute_magnitude(ranges[-1]).max(0))).all(0)

    def _is_periodic(self, chatter: np.ndarray) -> Bool[np.ndarray, " batch"]:
        """Return whether the orbit returned at least three times, at regular intervals, throughout the last window."""
        window, returns = self._windows[-1], self._windows[-1].recurrences
        previous_extent, extent = (self._get_orbit_range(w).extent.max(0) for w in self._windows[-2:])
        is_regular = returns.intervals.extent <= 0.5 + 1e-3 * returns.intervals.high * self._is_flow
        is_regular &= (returns.return_count >= 3) & (self._has_substeps or returns.intervals.low > 1.5)
        is_regular &= returns.step_count - returns.last_time <= returns.intervals.high + self._is_flow
        # An orbit that is still converging can resemble a cycle of twice the period, and so can roundoff.
        is_steady = (returns.near_miss_count == 0) & (extent >= previous_extent / 2)
        is_resolved = (extent > 1000 * self._eps * self._compute_orbit_magnitude(window)) & (extent > 10 * chatter)
        return is_regular & is_steady & is_resolved


def _fetch_window(run: BatchRun) -> _Window:
    """Copy the current window's statistics to the host, without the tangent vectors."""
    stats = run.observer_state
    return jax.tree.map(np.asarray, stats._replace(tangents=stats.tangents and stats.tangents._replace(vectors=None)))


def _get_log_growth(window: _Window) -> Float[np.ndarray, " batch"]:
    return np.asarray(window.tangents.log_growth[0]) if window.tangents else np.nan * window.elapsed_time


def _merge_ranges(ranges: list[_Range]) -> _Range:
    return BoundingBox(np.min([bounds.low for bounds in ranges], 0), np.max([bounds.high for bounds in ranges], 0))


def _compute_magnitude(bounds: _Range) -> np.ndarray:
    return np.maximum(abs(bounds.low), abs(bounds.high))

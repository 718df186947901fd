"""The step-size policy of the analyses: which trajectories of a flow take substeps, and which `dt` is an error."""

import dataclasses
import enum
import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple, NoReturn, cast

import jax
import numpy as np

from jaxnet.analysis.adaptive.drift_monitor import DriftMonitor, DriftStatistics
from jaxnet.analysis.adaptive.stiffness import SAMPLING_INTERVAL, StabilityState, StepMonitor, as_host_rows
from jaxnet.analysis.adaptive.substeps import MAX_MEAN_SUBSTEPS, AdaptiveStepper, ControllerState
from jaxnet.analysis.driver import BatchFunction, BatchRun, EnsembleDriver, assign_trajectories
from jaxnet.analysis.ensemble import Ensemble, Indices
from jaxnet.analysis.observers import AnalysisObserver
from jaxnet.core.arrays import AnyArray
from jaxnet.core.network import Flow, State
from jaxnet.engine import plan as planning
from jaxnet.engine.executor import StepTimer
from jaxnet.engine.observers import Observer
from jaxnet.validation import InputError

type Labeler[T] = Callable[[T], np.ndarray]  # maps the result of `map_batches` to a `Regime` for each trajectory


class Regime(enum.IntEnum):
    UNKNOWN = -1
    REGULAR = 0
    CHAOTIC = 1
    DIVERGENT = 2


class _StepLimits(NamedTuple):
    """The largest |dt·λ| at which the fixed step is accepted: without tangents, with them, and for a user's `dt`."""

    trajectory: float
    tangents: float
    given_dt: float


class _DriftAssessment(NamedTuple):
    """The result of checking the step of a noisy flow, for each trajectory."""

    is_finite: np.ndarray
    is_unstable: AnyArray
    is_inaccurate: AnyArray  # only if the user gave no `dt`
    stability: StabilityState


# RK4's rate is then within 0.2% of λ. Euler's is within 5%, or 0.5% where it is averaged into an exponent.
_STEP_LIMITS = {"rk4": _StepLimits(0.63, 0.63, 1.4), "euler": _StepLimits(0.1, 0.01, 0.5)}
_MAX_LOG_GAIN = 0.25  # the log of the factor by which a stable dt may amplify a mode that does not grow
_MAX_EULER_GROWTH = 1e3  # larger growth may be an artifact of Euler's method, which amplifies every oscillation


class StepControlDriver(EnsembleDriver):
    """An `EnsembleDriver` that checks the step size of a flow for each trajectory.

    A `StepMonitor` flags the trajectories that the fixed step may not resolve, and these run again with adaptive
    substeps. If the user gave no `dt`, those results replace the first ones. Otherwise they serve as a reference to
    decide whether `dt` is unstable, which raises an `InputError`. A noisy flow takes no substeps, so a `DriftMonitor`
    checks it instead, and an inaccurate default `dt` is an error too.

    On a CPU the `StepMonitor` checks a sample of the steps, unless `checks_every_step` is set.
    """

    def __init__(
        self,
        ensemble: Ensemble,
        observer: AnalysisObserver,
        total_steps: int,
        checks_every_step: bool = False,
        **options: int,
    ) -> None:
        self._analysis_observer, self._checks_every_step, self._driver_options = observer, checks_every_step, options
        self._adaptive_settings: dict[str, str] = {}
        self.substepped_indices: Indices = np.zeros(0, int)
        super().__init__(ensemble, observer, total_steps, **options)

    @property
    def settings(self) -> dict[str, str]:
        if not self.substepped_indices.size:
            return super().settings
        if len(self.substepped_indices) == self.ensemble.size:
            return self._adaptive_settings
        return super().settings | {"kernel": planning.get_kernel_setting({super().settings["kernel"], "xla"})}

    def map_batches[T](
        self, function: BatchFunction[T], indices: Indices | None = None, label: Labeler[T] | None = None
    ) -> T:
        """Call `function` as `EnsembleDriver.map_batches` does, and again for the trajectories that need substeps.

        A step can create chaos although it amplifies no linear mode. An analysis that reports chaos passes `label`,
        and then `function` also runs on the reference trajectories, whose regimes must agree.
        """
        selected = np.arange(self.ensemble.size) if indices is None else indices
        if self.ensemble.is_sde:
            return self._map_noisy_batches(function, selected)
        if not self.ensemble.is_ode:
            return super().map_batches(function, indices)
        if self._always_needs_substeps():
            return self.map_with_substeps(function, selected)
        results, (is_flagged, is_finite, step_counts) = self.map_with_fixed_steps(function, selected)
        if not self.ensemble.is_dt_given:
            if is_flagged.any():
                assign_trajectories(results, is_flagged, self.map_with_substeps(function, selected[is_flagged]))
            return results
        regimes = label(results) if label else np.full(len(selected), Regime.UNKNOWN)
        if self.ensemble.has_solver_dt:
            is_flagged &= ~is_finite | (regimes > Regime.REGULAR)
        if not is_flagged.any():
            return results
        flagged, regimes = selected[is_flagged], regimes[is_flagged]
        if label:
            reference, control = self._run_adaptively(self._analysis_observer, function, flagged)
            differs = (regimes != label(reference)) & (np.minimum(regimes, label(reference)) != Regime.UNKNOWN)
        else:
            integrate = functools.partial(self._integrate_while_finite, int(step_counts[is_flagged].max()))
            control, differs = self._run_adaptively(AnalysisObserver(), integrate, flagged)[1], False
        # Near a fractal basin boundary or a bifurcation any step changes the outcome, so only |dt·λ| > 1 is an error.
        differs = (differs | (~is_finite[is_flagged] & _is_bounded(control))) & (control.stability.max_radius > 1)
        self._raise_if_unstable(flagged, control, differs)
        return results

    def map_with_fixed_steps[T](self, function: BatchFunction[T], indices: Indices) -> tuple[T, tuple[np.ndarray, ...]]:
        """Call `function` on the trajectories `indices` of an ODE. Return its results and those of `_assess_step`."""

        def run_and_assess(run: BatchRun) -> tuple[T, tuple[np.ndarray, ...]]:
            initial_state = run.state
            return function(run), self._assess_step(run, initial_state)

        return super().map_batches(run_and_assess, indices)

    def map_with_substeps[T](self, function: BatchFunction[T], indices: Indices) -> T:
        """Call `function` on the trajectories `indices` with substeps, and add them to `substepped_indices`."""
        results, control = self._run_adaptively(self._analysis_observer.adapt_to_substeps(), function, indices)
        self.substepped_indices = np.union1d(self.substepped_indices, indices)
        if self.ensemble.is_dt_given:
            self._raise_if_unstable(indices, control, False)
        if (is_too_stiff := control.sizes.is_too_stiff).any():
            indices = indices[is_too_stiff]
            rate = float((control.stability.max_radius[is_too_stiff] / self.ensemble.get_dts(indices)).max())
            raise InputError(
                f"{type(self.ensemble.network).__name__} is too stiff{self.ensemble.describe_trajectory(indices[0])}: "
                f"the Jacobian has eigenvalues of modulus up to {rate:.3g}, which needs more than "
                f"{MAX_MEAN_SUBSTEPS:,} substeps in each step. Pass dt={_round_down(0.5 / rate):g}, or rescale time."
            )
        return results

    def _map_noisy_batches[T](self, function: BatchFunction[T], indices: Indices) -> T:
        """Call `function` on a noisy flow, and raise an `InputError` if its step is too large for a trajectory."""

        def run_and_assess(run: BatchRun) -> tuple[T, _DriftAssessment]:
            return function(run), self._assess_drift(run)

        results, assessment = super().map_batches(run_and_assess, indices)
        is_flagged = assessment.is_unstable | assessment.is_inaccurate | ~assessment.is_finite
        if not is_flagged.any():
            return results
        # An instability can overflow between two samples, so the flagged trajectories run again with all steps sampled.
        monitor, indices = cast(DriftMonitor, self.observer), indices[is_flagged]
        self.observer = dataclasses.replace(monitor, interval=np.ones_like(monitor.interval))
        assessment = super().map_batches(run_and_assess, indices)[1]
        self.observer = monitor
        if (is_unstable := assessment.is_unstable).any():
            self._raise_unstable(indices, assessment.stability, is_unstable, "A noisy flow takes no substeps.")
        if (is_inaccurate := assessment.is_inaccurate).any():
            flow, indices = cast(Flow, self.ensemble.network), indices[is_inaccurate]
            rate = float((assessment.stability.max_radius[is_inaccurate] / self.ensemble.get_dts(indices)).max())
            raise InputError(
                f"The default `dt` is too large for {type(flow).__name__}"
                f"{self.ensemble.describe_trajectory(indices[0])}: the Jacobian has eigenvalues of modulus up to "
                f"{rate:.3g}, and a noisy flow takes no substeps. "
                f"Pass dt={_round_down(_STEP_LIMITS[flow.method].trajectory / 2 / rate):g}."
            )
        return results

    def _assess_drift(self, run: BatchRun) -> _DriftAssessment:
        stats: DriftStatistics = jax.device_get(run.wrapper_state)
        ensemble, stability = self.ensemble, stats.stability
        limits, mean_radius = (
            _STEP_LIMITS[cast(Flow, ensemble.network).method],
            stats.radius_sum / max(run.step_count, 1),
        )
        is_finite = np.isfinite(self._fetch_variables(run.state)).all(0)
        is_amplifying = stability.max_log_gain > _MAX_LOG_GAIN
        is_persistent = (mean_radius > limits.given_dt) | (stability.max_log_gain > math.log(_MAX_EULER_GROWTH))
        is_unstable = is_amplifying & (~is_finite | (is_persistent & (not ensemble.has_solver_dt)))
        is_inaccurate = (mean_radius > limits.trajectory) | (is_amplifying & (stability.max_radius > 1))
        return _DriftAssessment(is_finite, is_unstable, is_inaccurate & (not ensemble.is_dt_given), stability)

    def _choose_observer(self) -> Observer:
        if self.ensemble.is_sde:
            return DriftMonitor(self._analysis_observer, np.array(SAMPLING_INTERVAL, np.int32), self.plan.is_on_cpu)
        if not self.ensemble.is_ode:
            return self._analysis_observer
        dependencies, observer = self.ensemble.dependencies, self._analysis_observer
        # The Jacobian of an autonomous polynomial is large only over extended regions, which the samples detect.
        tracks_bursts = dependencies.is_nonpolynomial or dependencies.reads_time or self.ensemble.is_annealing
        # A polynomial's higher derivatives vanish, so its curvature causes less error, especially without tangents.
        weight = 8.0 if dependencies.is_nonpolynomial else 1.0 if observer.tangent_count else 0.25
        last_step = np.array(self.total_steps - 1, np.int32)
        is_sampled = self.plan.is_on_cpu and not self._checks_every_step
        return StepMonitor(observer, last_step, is_sampled, tracks_bursts, weight, self.ensemble.is_forced)

    def _always_needs_substeps(self) -> bool:
        """Return whether the equation has a discontinuity or a pole, which no check of the fixed step would detect.

        A fixed step crosses a discontinuity with first-order accuracy, and misses its effect on tangent vectors.
        """
        dependencies, is_frozen = self.ensemble.dependencies, self.ensemble.at is not None
        if self.ensemble.is_dt_given:
            return dependencies.jumps_in_state and self._analysis_observer.tangent_count > 0
        return dependencies.jumps_in_state or dependencies.has_pole or (dependencies.jumps_in_time and not is_frozen)

    def _assess_step(self, run: BatchRun, initial_state: State) -> tuple[np.ndarray, ...]:
        """Return whether each trajectory of a finished `run` is flagged, whether it is finite, and its step count."""
        method, monitor = cast(Flow, self.ensemble.network).method, cast(StepMonitor, self.observer)
        initial, final = (abs(self._fetch_variables(state)) for state in (initial_state, run.state))
        limits = _STEP_LIMITS[method]
        limit = limits.tangents if self._analysis_observer.tangent_count else limits.trajectory
        ratio = monitor.estimate_step_ratio(run.wrapper_state, np.fmin(initial, final), run.step_count)
        is_finite = np.isfinite(final).all(0)
        is_flagged = ~is_finite | (ratio > (limits.given_dt if self.ensemble.is_dt_given else limit))
        if method == "euler":
            is_flagged |= final.max(0) > _MAX_EULER_GROWTH * np.maximum(initial.max(0), 1)
        return is_flagged, is_finite, np.full(len(ratio), run.step_count)

    def _fetch_variables(self, state: State) -> np.ndarray:
        return as_host_rows(list(itertools.compress(jax.tree.leaves(state), self.ensemble.is_variable_leaf)))

    def _run_adaptively[T](
        self, observer: AnalysisObserver, function: BatchFunction[T], indices: Indices
    ) -> tuple[T, ControllerState]:
        """Return the results with substeps and the final controller state, with `peak` = inf for a non-finite state."""

        def run_and_fetch_control(run: BatchRun) -> tuple[T, ControllerState]:
            result, (sizes, escape, stability) = function(run), jax.device_get(run.wrapper_state)
            is_finite = np.isfinite(self._fetch_variables(run.state)).all(0)
            escape = escape._replace(peak=np.where(is_finite, escape.peak, np.inf))
            return result, ControllerState(sizes._replace(scale=None, direction=None), escape, stability)

        driver = _SubstepDriver(self.ensemble, observer, self.total_steps, len(indices), **self._driver_options)
        self._adaptive_settings = driver.settings
        return driver.map_batches(run_and_fetch_control, indices)

    def _integrate_while_finite(self, step_count: int, run: BatchRun) -> None:
        while run.step_count < step_count and np.isfinite(self._fetch_variables(run.state)).all(0).any():
            run.advance_steps(min(_SubstepDriver.max_segment_steps, step_count - run.step_count))

    def _raise_if_unstable(self, indices: Indices, control: ControllerState, differs: np.ndarray | bool) -> None:
        """Raise an `InputError` if a result `differs` from its reference, or if `dt` amplifies a non-growing mode."""
        # An unbounded trajectory exceeds the stability limit of every dt, so its divergence is not numerical.
        is_amplifying = (control.stability.max_log_gain > _MAX_LOG_GAIN) & _is_bounded(control)
        is_unstable = differs | (is_amplifying & (not self.ensemble.has_solver_dt))
        if is_unstable.any():
            hint = "If neither the call nor the network sets dt, the analyses take substeps where they are needed."
            self._raise_unstable(indices, control.stability, is_unstable, hint)

    def _raise_unstable(
        self, indices: Indices, stability: StabilityState, is_unstable: AnyArray, hint: str
    ) -> NoReturn:
        """Raise an `InputError` that suggests a stable `dt` for the trajectories `indices[is_unstable]`."""
        indices, stability = jax.tree.map(lambda leaf: leaf[is_unstable], (indices, stability))
        flow, dts = cast(Flow, self.ensemble.network), self.ensemble.get_dts(indices)
        rate = float((stability.max_radius / dts).max())
        stable_dt, method = 0.5 / rate, ""
        if flow.method == "euler":
            euler_dt = float((stability.max_stable_size * dts).min()) / 4
            if euler_dt > 1e-3 * stable_dt:
                stable_dt = min(stable_dt, euler_dt)
            else:  # an undamped oscillation
                stable_dt, method = min(stable_dt, float(dts.min())), " with method='rk4'"
        raise InputError(
            f"dt={dts[0]:g} is numerically unstable for {type(flow).__name__} with method={flow.method!r}"
            f"{self.ensemble.describe_trajectory(indices[0])}: the Jacobian has eigenvalues of modulus up to "
            f"{rate:.3g}. A stable step is dt={_round_down(min(stable_dt, dts.min())):g}{method}. {hint}"
        )


class _SubstepDriver(EnsembleDriver):
    """Runs `count` trajectories of `ensemble` with adaptive substeps, in XLA."""

    max_segment_steps = 1024  # since the cost of a step can rise a thousandfold within a segment

    def __init__(self, ensemble: Ensemble, observer: AnalysisObserver, steps: int, count: int, **options: int) -> None:
        self._cpu_batch_size = 1 if count < planning.CPU_MIN_BATCH_SIZE else planning.CPU_MIN_BATCH_SIZE
        stepper = AdaptiveStepper(observer, np.array(ensemble.dependencies.jumps_in_state))
        super().__init__(ensemble.restrict_to_xla(count), stepper, steps, **options)
        self.timer = StepTimer()

    def _choose_batch_size(self, local_devices: tuple[jax.Device, ...], is_fused: bool) -> int:
        # A batch waits for its slowest trajectory in every step, so a large one gains little on a CPU.
        return self._cpu_batch_size if is_fused else super()._choose_batch_size(local_devices, is_fused)


def has_substeps(run: BatchRun) -> bool:
    return isinstance(run.wrapper_state, ControllerState)


def get_chatter_amplitude(run: BatchRun) -> np.ndarray:
    """Return a positive error estimate for each trajectory that chatters around a discontinuity, and 0 for others."""
    if not has_substeps(run):
        return np.zeros(run.batch_size)
    chatter: np.ndarray = np.asarray(run.wrapper_state.sizes.chatter, float)
    amplitude: np.ndarray = np.fmax(chatter, 1e-300)
    return np.where(run.wrapper_state.sizes.uses_fallback, amplitude, 0)


def _is_bounded(control: ControllerState) -> np.ndarray:
    return np.isfinite(np.asarray(control.escape.peak)) | np.asarray(control.sizes.is_too_stiff)


def _round_down(value: float) -> float:
    """Round a positive `value` down to one significant digit."""
    unit = 10.0 ** math.floor(math.log10(value))
    return math.floor(value / unit * (1 + 1e-9)) * unit

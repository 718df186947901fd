"""Turns a network's output on a batch of convex programs into verified verdicts, values and violations."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Inexact

from jaxnet.backend import devices
from jaxnet.backend.compilation import CompiledFunction
from jaxnet.backend.precision import use_float64
from jaxnet.core.network import Network
from jaxnet.core.schedules import has_schedules
from jaxnet.core.starts import seed_to_key_data
from jaxnet.engine.run_control import RunControl
from jaxnet.networks.convex.base import Verdict
from jaxnet.networks.convex.learned_metric import LearnedMetric
from jaxnet.problems.convex.program import ConvexProgram
from jaxnet.solving.convex import certificates, oracle
from jaxnet.solving.convex.certificates import BatchMask
from jaxnet.solving.convex.cutting_planes import CuttingPlaneChecker
from jaxnet.solving.convex.host_program import HostProgram, add_batch_axis, build_equalities, build_host_program
from jaxnet.solving.convex.linalg import Columns, Matrix, Vector
from jaxnet.solving.convex.oracle import POINTS_PER_CALL, Oracle
from jaxnet.solving.convex.preconditioning import Substitution, apply_substitution, estimate_substitution
from jaxnet.solving.convex.runner import NetworkOutput, NetworkRunner, RunStart, map_over_batches
from jaxnet.solving.convex.structured import PROJECTION, RESCALED_RUN, Polisher, VerifiedPoints, verify_structured
from jaxnet.solving.result import VERDICTS_WITH_SOLUTION

_STATUS_NAMES = np.array([verdict.name.lower().replace("_", " ") for verdict in Verdict])
_HAS_SOLUTION = np.isin(_STATUS_NAMES, VERDICTS_WITH_SOLUTION)
_FLOAT64 = np.dtype(np.float64)
_IS_RERUN_CENTERED = (False, True, True)  # for each rerun, whether it is centered on the previous result


class VerifiedRuns(NamedTuple):
    """The per-restart arrays of a `ProgramResult`, and the network's solutions and values before any refinement."""

    solutions: np.ndarray
    values: np.ndarray
    violations: np.ndarray
    status: np.ndarray
    steps: np.ndarray
    refinements: np.ndarray
    network_solutions: np.ndarray
    network_values: np.ndarray


class Verifier:
    """Verifies runs of programs with the shapes of `example`. It computes in float64, on the host if necessary.

    A run that reaches the caller's `step_limit` is not refined. `dtype` is the precision of the network's run. With
    `ignore_structure`, a structured program is checked as if it were given as plain functions.
    """

    def __init__(
        self,
        example: ConvexProgram,
        network: Network,
        step_limit: int | None,
        dtype: np.dtype,
        control: RunControl,
        ignore_structure: bool,
    ) -> None:
        self._example, self._control = example, control
        self._is_plain = ignore_structure or not example.is_structured
        self._has_step_limit = bool(step_limit or network.steps)
        final_network = network.at(1.0) if has_schedules(network) else network
        self._tolerance = certificates.get_gap_tolerance(float(getattr(final_network, "tolerance", 1e-10)), dtype)
        self._measure_functions: dict[jax.Device, Callable[..., tuple[np.ndarray, np.ndarray]]] = {}
        self._compilation_lock = threading.Lock()

    def compile(self, programs: ConvexProgram, batch_size: int, device: jax.Device) -> None:
        """Compile the evaluation of the objective and the violation, which `verify` needs for each `device`."""
        solutions = self._example.space.unembed(np.zeros((batch_size, self._example.neuron_count)))
        with use_float64(device) as float64_device:
            measure = CompiledFunction(_measure_batch, float64_device, programs, solutions)
            measure.compile()
        self._measure_functions[device] = functools.partial(map_over_batches, measure, batch_size)

    def verify(
        self, programs: ConvexProgram, output: NetworkOutput, is_padding: np.ndarray, device: jax.Device
    ) -> VerifiedRuns:
        """Check and refine the `output` for the stacked `programs`, and recompute its values and violations."""
        with np.errstate(all="ignore"):
            verified = self._verify_points(programs, output, output.is_done & ~is_padding & output.has_started)
        is_refined, solutions = verified.refinements != "", output.solutions.copy()
        if is_refined.any():
            solutions[is_refined] = self._example.space.unembed(verified.x[is_refined])
        with use_float64(device):
            network_values, violations = self._measure_functions[device](programs, output.solutions)
            values = network_values
            if is_refined.any():
                values, violations = self._measure_functions[device](programs, solutions)
        is_finite = np.isfinite(values) & np.isfinite(violations)
        needs_finite = (verified.verdicts == Verdict.SOLVED) | (verified.verdicts == Verdict.FINISHED)
        verdicts = np.where(needs_finite & ~is_finite, Verdict.NOT_FINITE, verified.verdicts)
        names, has_solution = _STATUS_NAMES[verdicts], _HAS_SOLUTION[verdicts] & output.has_started
        status, values = np.where(output.has_started, names, "not run"), np.where(has_solution, values, np.nan)
        return VerifiedRuns(
            solutions, values, violations, status, output.steps, verified.refinements, output.solutions, network_values
        )

    def _verify_points(self, programs: ConvexProgram, output: NetworkOutput, is_done: np.ndarray) -> VerifiedPoints:
        """Verify the runs that are `is_done`. For a FINISHED run, check only that its equalities are consistent."""
        x = np.asarray(self._example.space.embed(output.solutions))
        verdicts, should_stop = output.verdicts, self._control.should_stop
        is_finished = is_done & (verdicts == Verdict.FINISHED)
        is_refinable = is_done & ~is_finished & ~(self._has_step_limit & (verdicts == Verdict.UNCONVERGED))
        if not is_refinable.any():
            verified = VerifiedPoints.create_unconverged(x)
        elif self._is_plain:
            with use_float64(devices.get_host_device()) as device:
                verified = self._verify_plain(programs, x, verdicts, is_refinable, device)
        else:
            host = build_host_program(programs, len(x))
            verified = verify_structured(host, x, output.multipliers, is_refinable, self._tolerance, should_stop)[0]
        for index in np.flatnonzero(is_finished & (verified.verdicts == Verdict.UNCONVERGED)).tolist():
            has_conflict = _is_inconsistent(build_equalities(programs, len(x)).select([index]), x[index], should_stop)
            verified.record(index, Verdict.INCONSISTENT if has_conflict else Verdict.FINISHED)
        return verified

    def _verify_plain(
        self, programs: ConvexProgram, x: Columns, verdicts: np.ndarray, is_refinable: BatchMask, device: jax.Device
    ) -> VerifiedPoints:
        """Verify `x` by cutting planes, and rerun if that fails. The network's `verdicts` only select the checks."""
        oracles, equalities = self._build_oracles(programs, len(x), device), build_equalities(programs, len(x))
        verified, points, pending = VerifiedPoints.create_unconverged(x), np.nan_to_num(x, posinf=0, neginf=0), []
        should_stop = self._control.should_stop

        def verify_point(index: int, network_verdict: Verdict, basis: Matrix, refinement: str) -> bool:
            """Check one program's current point. Record its verdict and return True, unless it is UNCONVERGED."""
            checker = CuttingPlaneChecker(oracles[index], equalities.select([index]), self._tolerance, should_stop)
            verdict, point = _check_point(checker, points[index], network_verdict, basis, is_rerun=bool(refinement))
            if verdict != Verdict.UNCONVERGED:
                verified.record(index, verdict, point, refinement or PROJECTION * bool((point != x[index]).any()))
            return verdict != Verdict.UNCONVERGED

        for i in np.flatnonzero(is_refinable).tolist():
            magnitudes = abs(points[i])
            if _is_inconsistent(equalities.select([i]), points[i], should_stop):
                verified.record(i, Verdict.INCONSISTENT)
            elif verdicts[i] == Verdict.NOT_FINITE and not np.isfinite(oracles[i].sample(points[[i]]).f[0]):
                verified.record(i, Verdict.NOT_FINITE)
            elif not verify_point(i, verdicts[i], np.diag(magnitudes + (1e-6 * magnitudes.max() or 1)), ""):
                pending.append(i)
        for is_centered in _IS_RERUN_CENTERED:
            if not pending or should_stop():
                break
            substitutions = [
                estimate_substitution(oracles[i], equalities.select([i]), points[i], is_centered) for i in pending
            ]
            reruns, unverified = self._rerun_rescaled(programs, device, pending, substitutions), []
            for i, substitution, verdict, w in zip(pending, substitutions, *reruns, strict=True):
                if verdict != Verdict.NOT_FINITE and np.isfinite(point := np.asarray(substitution.get_point(w))).all():
                    points[i] = point
                if not verify_point(i, verdict, substitution.basis, RESCALED_RUN):
                    unverified.append(i)
            pending = unverified
        verified.record([i for i in pending if verdicts[i] == Verdict.NOT_FINITE], Verdict.NOT_FINITE)
        return verified

    def _build_oracles(self, programs: ConvexProgram, count: int, device: jax.Device) -> list[Oracle]:
        example, points = _select_program(programs, 0), np.zeros((POINTS_PER_CALL, self._example.neuron_count))
        with self._compilation_lock, self._control.exclude_compilation():
            point = example.space.unembed(points[0])
            constraint_count = len(CompiledFunction(ConvexProgram.constraints, device, example, point).output_shapes)
            arguments = points, np.zeros(len(points), np.int32), np.zeros(constraint_count + 1)
            sample = CompiledFunction(oracle.sample_functions, device, example, *arguments)
            sample.compile()
        return [Oracle(functools.partial(sample, _select_program(programs, i)), constraint_count) for i in range(count)]

    def _rerun_rescaled(
        self, programs: ConvexProgram, device: jax.Device, indices: Sequence[int], substitutions: Sequence[Substitution]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Run `LearnedMetric` on the programs at `indices` after `substitutions`. Return its verdicts and points w."""
        start = RunStart(seed_to_key_data(0)[None], np.zeros(1, np.uint32), None)
        with self._compilation_lock, self._control.exclude_compilation():
            originals = (_select_program(programs, index) for index in indices)
            rescaled = list(map(apply_substitution, originals, substitutions, strict=True))
            batches = list(map(add_batch_axis, rescaled))
            runner = NetworkRunner(LearnedMetric(), rescaled[0], batches[0], start, None, _FLOAT64, device)
        runs = [runner.run(batch, start, np.zeros(1, bool), self._control) for batch in batches]
        return np.concatenate([run.verdicts for run in runs]), np.concatenate([run.solutions for run in runs])


def _select_program(programs: ConvexProgram, index: int) -> ConvexProgram:
    return jax.tree.map(lambda leaf: leaf[index, ...] if eqx.is_array(leaf) else leaf, programs)


def _measure_batch(programs: ConvexProgram, solutions: Inexact[Array, "batch n"]) -> tuple[Array, Array]:
    """Return the objective value and the constraint violation of each program at its solution."""
    return eqx.filter_vmap(ConvexProgram.measure)(programs, solutions)


def _is_inconsistent(equalities: HostProgram, x: Vector, should_stop: Callable[[], bool]) -> bool:
    """Return whether the `equalities` of one program have no solution. A feasible `x` skips the search."""
    if certificates.check_feasibility(equalities, x[None])[0]:
        return False
    return Polisher(equalities, 0.0, should_stop).find_feasible_point().verdict == Verdict.INCONSISTENT


def _check_point(
    checker: CuttingPlaneChecker, x: Vector, network_verdict: Verdict, basis: Matrix, is_rerun: bool
) -> tuple[Verdict, Vector]:
    """Return the verdict that `checker` can certify near `x`, with x projected to feasibility if it is SOLVED."""
    if network_verdict == Verdict.INFEASIBLE and checker.check_infeasibility(x, basis):
        return Verdict.INFEASIBLE, x
    if (feasible := checker.restore_feasibility(x)) is None:
        is_infeasible = network_verdict != Verdict.INFEASIBLE and checker.check_infeasibility(x, basis)
        return Verdict.INFEASIBLE if is_infeasible else Verdict.UNCONVERGED, x
    if network_verdict != Verdict.UNBOUNDED and checker.check_optimality(feasible, basis, allow_cancellation=is_rerun):
        return Verdict.SOLVED, feasible
    # Far along a ray, rounding errors exceed the decrease of f, so the search starts from a nearer feasible point.
    starts = (checker.restore_feasibility(feasible * fraction) for fraction in (1e-16, 1e-12, 1e-8, 1e-4, 1))
    start = next((start for start in starts if start is not None), feasible)
    return Verdict.UNBOUNDED if checker.check_unboundedness(start, basis) else Verdict.UNCONVERGED, x

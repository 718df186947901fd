"""Checks of a program given as plain functions, from subgradients sampled in float64.

Each subgradient gives a cut: a linear lower bound of f or of one constraint. A nonnegative combination of cuts whose
gradients cancel is a lower bound of the optimum, or a proof of infeasibility, for any convex functions. Nonnegative
least squares searches for one, and its residual is a direction in which to sample next.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.optimize import nnls

from jaxnet.problems.convex.embedding import VariableSpace
from jaxnet.solving.convex import certificates, linalg
from jaxnet.solving.convex.blocks import Equality, Interval, divide_or_zero
from jaxnet.solving.convex.certificates import RESIDUAL_ROUNDING, VALUE_ROUNDING, Dual
from jaxnet.solving.convex.corrections import add_step, correct_multipliers, correct_point, solve_least_norm
from jaxnet.solving.convex.host_program import HostProgram
from jaxnet.solving.convex.linalg import EPSILON, Matrix, RowMap, Vector, get_inverse_norms
from jaxnet.solving.convex.oracle import POINTS_PER_CALL, Cuts, Oracle, Samples

_MAX_ROUNDS = 60
_MAX_PROJECTION_STEPS = 60  # Newton's method only halves the error at a constraint whose gradient vanishes
_LINE_MULTIPLES = 4.0 ** np.arange(-4, 12)
_RAY_MULTIPLES = 1e4 ** np.arange(16)
_JITTER_COUNT = 8


class _Combination(NamedTuple):
    """A nonnegative combination of cuts. It `is_exact` if their gradients cancel."""

    weights: Vector
    step: Vector  # along which the cuts fail to bound the program
    is_exact: bool
    whitener: Matrix


class CuttingPlaneChecker:
    """Certifies verdicts of one program. Each check first samples at multiples of the columns of its `basis`."""

    def __init__(
        self, oracle: Oracle, equalities: HostProgram, tolerance: float, should_stop: Callable[[], bool]
    ) -> None:
        self._oracle, self._equalities, self._tolerance, self._should_stop = oracle, equalities, tolerance, should_stop
        self._rng = np.random.default_rng(0)

    def restore_feasibility(self, x: Vector) -> Vector | None:
        """Return x, moved by Newton's method if necessary until it is feasible to rounding error, or else None."""
        A, is_active = self._equalities.matrix[0], np.zeros(self._oracle.constraint_count, bool)
        for _ in range(_MAX_PROJECTION_STEPS):
            x = correct_point(self._equalities, x[None], None, use_svd=True)[0]
            if not (np.isfinite(x).all() and certificates.check_feasibility(self._equalities, x[None])[0]):
                return None
            if (self._oracle.sample(x[None]).g <= 0).all():
                return x
            linearization = self._oracle.linearize(x)
            is_violated = ~(linearization.selected_g <= VALUE_ROUNDING * abs(linearization.g_gradients) @ abs(x))
            if not is_violated.any():
                return x
            is_active |= is_violated
            gradients, values = linearization.g_gradients[is_active], linearization.selected_g[is_active]
            rows = np.concatenate([gradients, A]) * abs(x)
            scales, residuals = get_inverse_norms(rows), np.append(-values, np.zeros(len(A)))
            if not abs(residuals * scales).max() < 1e6:
                return None
            step = solve_least_norm((rows * scales[:, None])[None], (residuals * scales)[None], use_svd=True)[0]
            x = add_step(x, abs(x) * step)
        return None

    def check_optimality(self, x: Vector, basis: Matrix, allow_cancellation: bool) -> bool:
        """Return whether the cuts bound the optimum to within the tolerance of f at the feasible `x`."""
        linearization, cuts = self._sample_near_point(x, basis)
        value = linearization.f[0]
        jitter = np.ptp(self._oracle.sample(self._jitter_points(x[None])[0]).f)
        rounding = jitter + 4 * EPSILON * (abs(linearization.f_gradients[0]) @ abs(x))
        variation = abs(self._oracle.sample(x[None] / 2).f[0] - value)
        if rounding > max(0.03 * abs(value), 0.03 * variation, 1e-12):  # rounding error dominates f
            return False
        if not allow_cancellation:
            rounding = min(rounding, max(self._tolerance * abs(value), RESIDUAL_ROUNDING))
        gap = self._tolerance * abs(value) + rounding + 1e-100
        for _ in range(_MAX_ROUNDS):
            if self._should_stop() or not (np.isfinite(gap) and cuts.is_objective.any()):
                return False
            # A function need not be convex outside the feasible set, so a cut that exceeds it at x is discarded.
            cuts = cuts.select(cuts.evaluate(x) <= np.where(cuts.is_objective, value + gap, np.inf))
            errors = np.maximum(value * cuts.is_objective - cuts.evaluate(x), 0)
            # The mean error is at most half of the gap, and the weights of the objective's cuts add up to 1.
            combination = self._combine_cuts(cuts, np.stack([2 * errors / gap, cuts.is_objective]), gap, has_slack=True)
            if combination.is_exact:
                cuts, noise = self._subtract_noise(cuts, combination.weights, x, rounding)
                errors += noise
                model, y = self._correct_weights(cuts, errors, combination.weights)
                weights = y[0, : len(errors)]
                is_bound = weights @ errors < gap * (weights @ cuts.is_objective)
                stationarity = certificates.get_stationarity(model, Dual(y, model.linear))
                if is_bound and certificates.is_stationary(*stationarity)[0]:
                    return True
            samples, cuts = self._sample_along_step(x, cuts, combination)
            is_better = (samples.f < value - 2 * gap) & (samples.g <= 0).all(1)
            if any(certificates.check_feasibility(self._equalities, x[None])[0] for x in samples.points[is_better]):
                return False
        return False

    def check_infeasibility(self, x: Vector, basis: Matrix) -> bool:
        """Return whether the cuts of g form a Farkas certificate. `x` should nearly minimize the violation."""
        cuts = self._sample_near_point(x, basis)[1]
        residuals = self._equalities.get_residuals(x[None])
        for _ in range(_MAX_ROUNDS):
            cuts = cuts.select(~cuts.is_objective)
            errors = RESIDUAL_ROUNDING * abs(cuts.gradients * cuts.points).sum(1) - cuts.evaluate(x)
            if self._should_stop() or not (errors < 0).any():
                return False
            combination = self._combine_cuts(cuts, -errors[None], None, has_slack=False)
            if combination.is_exact:
                cuts, noise = self._subtract_noise(cuts, combination.weights, x, 0.0)
                model, y = self._correct_weights(cuts, errors + noise, combination.weights, -residuals)
                # The model's constants are residuals at x, so they carry the rounding error of evaluating them there.
                if certificates.check_infeasibility(model, y, 16 * x[None])[0]:
                    return True
            samples, cuts = self._sample_along_step(x, cuts, combination)
            if (samples.g <= 0).all(1).any():
                return False
        return False

    def check_unboundedness(self, x: Vector, basis: Matrix) -> bool:
        """Search for a feasible ray from the feasible x on which f decreases over 60 orders of magnitude."""
        if not self._are_constants_resolved(x):
            return False
        cuts = self._sample_near_point(x, basis, np.geomspace(1e-3, 1e6, POINTS_PER_CALL))[1]
        length = np.linalg.norm(np.linalg.lstsq(basis, x)[0]) + 1
        for _ in range(_MAX_ROUNDS):
            if self._should_stop() or not cuts.is_objective.any():
                return False
            combination = self._combine_cuts(cuts, 1.0 * cuts.is_objective[None], 1.0, has_slack=False)
            if combination.is_exact or not combination.step.any():
                return False
            coordinates = np.linalg.lstsq(basis, combination.step)[0]
            ray = combination.step * length / np.linalg.norm(coordinates)
            column_scales = np.linalg.norm(basis, axis=1)
            ray = ray * (abs(ray) > 1e-13 * column_scales * abs(ray / column_scales).max())
            ray = correct_point(self._equalities.homogenize(), ray[None], None, use_svd=True)[0]
            points = x + np.outer(_RAY_MULTIPLES, ray)
            if self._is_descent_ray(ray, points):
                return True
            cuts = cuts.extend(Cuts.from_samples(self._oracle.sample(points[:4])))
        return False

    def _are_constants_resolved(self, x: Vector) -> bool:
        """Return whether each active constraint's constant term exceeds its rounding error at x.

        At a larger norm, a point satisfies even contradictory constraints to rounding error.
        """
        linearization, at_zero = self._oracle.linearize(x), self._oracle.linearize(0 * x)
        A = self._equalities.matrix[0]
        errors = 4 * EPSILON * abs(np.concatenate([linearization.g_gradients, A])) @ abs(x)
        constants = np.append(at_zero.selected_g, self._equalities.offsets)
        is_active = np.append(linearization.selected_g, 0 * self._equalities.offsets) >= -8 * errors
        return not (is_active & (constants != 0) & (errors > 0.01 * abs(constants))).any()

    def _is_descent_ray(self, ray: Vector, points: Matrix) -> bool:
        """Return whether the `points` on `ray` are feasible, and the decrements of f between them do not shrink."""
        samples = self._oracle.sample(self._jitter_points(points).reshape(-1, len(ray)))
        f, g = (values.reshape(len(points), _JITTER_COUNT, -1) for values in (samples.f, samples.g))
        is_feasible = (g[:, 0] <= 8 * np.nan_to_num(np.ptp(g, axis=1))).all()
        decreases, noise = -np.diff(f[:, 0, 0]), (8 * np.ptp(f, axis=1) + 8 * EPSILON * abs(f[:, 0]))[1:, 0]
        is_decreasing = (decreases[:2] > 10 * noise[:2]).all()
        is_decreasing &= (decreases[1:] + noise[1:] >= decreases[:-1] / 2).all()
        recession = self._equalities.homogenize()
        return bool(is_feasible and is_decreasing and certificates.check_feasibility(recession, ray[None])[0])

    def _subtract_noise(self, cuts: Cuts, weights: Vector, x: Vector, allowance: float) -> tuple[Cuts, Vector]:
        """Lower each cut in use by its measured rounding error at x, and return the amounts.

        Cancellation inside a function can make this error far larger than its value and gradient suggest. A cut at x
        itself is exempt, and so is the error that `allowance` already covers.
        """
        indices, noise = np.flatnonzero((weights > 0) & (cuts.points != x).any(1)), np.zeros(len(weights))
        if len(indices):
            row_indices = np.repeat(cuts.row_indices[indices], _JITTER_COUNT)
            samples = self._oracle.sample(self._jitter_points(cuts.points[indices]).reshape(-1, len(x)), row_indices)
            is_objective = row_indices < 0
            gradients = np.where(is_objective.reshape(-1, 1), samples.f_gradients, samples.g_gradients)
            values = np.where(is_objective, samples.f, samples.selected_g)
            ranges = np.ptp((values + (gradients * (x - samples.points)).sum(1)).reshape(-1, _JITTER_COUNT), axis=1)
            noise[indices] = np.maximum(4 * np.nan_to_num(ranges, nan=1e150) - 16 * allowance, 0)
        return cuts._replace(values=cuts.values - noise), noise

    def _jitter_points(self, points: Matrix) -> np.ndarray:
        """Return each point, followed by copies that differ in the last bits. They show the rounding errors."""
        noise = self._rng.uniform(-4, 4, (len(points), _JITTER_COUNT, points.shape[1]))
        noise[:, 0] = 0
        return points[:, None] * (1 + EPSILON * noise)

    def _sample_near_point(self, x: Vector, basis: Matrix, radii: Vector | None = None) -> tuple[Samples, Cuts]:
        """Return the linearization at `x`, and its cuts with those of random points at the relative `radii`."""
        linearization = self._oracle.linearize(x)
        if self._oracle.constraint_count:
            self._oracle.row_scales = get_inverse_norms(np.nan_to_num(linearization.g_gradients) @ basis)
        radii = np.geomspace(1e-12, 1e-3, POINTS_PER_CALL) if radii is None else radii
        radii = np.tile(radii, 1 + len(x) // POINTS_PER_CALL) * (np.linalg.norm(np.linalg.lstsq(basis, x)[0]) or 1)
        steps = radii.reshape(-1, 1) * self._rng.normal(size=(len(radii), basis.shape[1])) @ basis.T
        cuts = Cuts.from_samples(linearization)
        cuts = cuts.select(~cuts.is_objective | (np.arange(len(cuts.values)) == 0))
        return linearization, cuts.extend(Cuts.from_samples(self._oracle.sample(x + np.concatenate([steps, -steps]))))

    def _sample_along_step(self, x: Vector, cuts: Cuts, combination: _Combination) -> tuple[Samples, Cuts]:
        """Sample on the line of the step and scattered about it. Retain the used and the newest cuts."""
        step, whitener = combination.step, combination.whitener
        count, rank = len(_LINE_MULTIPLES) + POINTS_PER_CALL * (len(x) // 64), whitener.shape[1]
        deviation = np.linalg.norm(np.linalg.lstsq(whitener, step)[0]) / max(rank, 1) ** 0.5
        scattered = step + deviation * self._rng.normal(size=(count, rank)) @ whitener.T
        multiples = 10 ** self._rng.uniform(-1.5, 1, (count, 1))
        samples = self._oracle.sample(x + np.concatenate([np.outer(_LINE_MULTIPLES, step), multiples * scattered]))
        ages = np.arange(len(cuts.values))[::-1]
        is_retained = (combination.weights > 0) | (ages < 200 + 6 * len(x)) | (cuts.points == x).all(1)
        return samples, cuts.select(is_retained).extend(Cuts.from_samples(samples))

    def _combine_cuts(self, cuts: Cuts, sums: Matrix, decrease: float | None, has_slack: bool) -> _Combination:
        """Find weights ≥ 0 that cancel the gradients along the equalities, and for which each row of `sums` gives 1.

        With `has_slack`, the first row may give less. The step lowers the objective's cuts by about `decrease`, or
        satisfies all the cuts if that is None.
        """
        whitener = _compute_whitener(cuts.gradients, self._equalities)
        gradients = cuts.gradients @ whitener
        norms = np.linalg.norm(gradients, axis=1)
        if decrease is None:
            decrease = float(divide_or_zero(sums[0], norms).max(initial=0) or sums.max())
            sums, scale = sums / decrease, 1.0
        else:
            is_relevant = cuts.is_objective & (norms > 0) & ((sums[0] < 1e3) | (not has_slack))
            scale = 1 / np.median(norms[is_relevant]) if is_relevant.any() else 1.0
        matrix = np.concatenate([scale * gradients.T, sums])
        target = np.append(np.zeros(whitener.shape[1]), np.ones(len(sums)))
        matrix = np.column_stack([matrix, has_slack * (np.arange(len(target)) == whitener.shape[1])])
        matrix = np.where(abs(matrix).max(0) < 1e150, matrix, 0)
        column_scales = get_inverse_norms(matrix.T)
        try:
            weights = nnls(matrix * column_scales, target, maxiter=10 * matrix.shape[1])[0] * column_scales
        except RuntimeError:
            weights = np.zeros(matrix.shape[1])
        residual = target - matrix @ weights
        step = whitener @ residual[: whitener.shape[1]] * scale * decrease / max(residual @ residual, EPSILON**2)
        return _Combination(weights[:-1], step, np.linalg.norm(residual) < 1e-9, whitener)

    def _correct_weights(
        self, cuts: Cuts, errors: Vector, weights: Vector, offsets: Matrix | float = 0.0
    ) -> tuple[HostProgram, Matrix]:
        """Return the linear constraints on a step that the cuts imply, and multipliers corrected to rounding error."""
        A, size = self._equalities.matrix, cuts.gradients.shape[1]
        space, bounds = VariableSpace(size, tuple(range(size))), errors[None, None]
        cut_map = RowMap(space, cuts.gradients[None], np.arange(len(errors)))
        inequalities = Interval(cut_map, 0 * bounds, bounds - np.inf, bounds)
        equalities = Equality(RowMap(space, A, np.arange(A.shape[1])), (np.zeros(A.shape[:2]) + offsets)[:, None])
        model = HostProgram(space, None, np.zeros((1, size)), (inequalities, equalities)[: 1 + bool(A.size)])
        scales = np.exp2(-np.frexp(weights @ abs(cuts.gradients))[1] * 1.0)
        contributions = weights * np.linalg.norm(cuts.gradients * scales, axis=1)
        weights = weights * ((contributions > 1e-13 * contributions.max()) | ~cuts.gradients.any(1))
        factors, row_scales = linalg.decompose_scaled(A[0], scales)
        multipliers = factors.solve_transposed(-weights @ cuts.gradients * scales)
        y = np.append(weights, multipliers * row_scales)[None]
        return model, correct_multipliers(model, Dual(y, model.linear), use_svd=True).y


def _compute_whitener(gradients: Matrix, equalities: HostProgram) -> Matrix:
    """Return a basis in the null space of the equalities in which the normalized gradients are isotropic.

    Directions that are orthogonal to all the gradients are left out.
    """
    A = equalities.matrix[0]
    scales = linalg.equilibrate_columns(np.concatenate([gradients, A]))
    basis = linalg.decompose_scaled(A, scales, equalities.equality_rounding)[0].null_space
    normalized = gradients * np.outer(get_inverse_norms(gradients * scales), scales)
    factors = linalg.decompose_matrix(normalized @ basis, min_scale=len(gradients) ** 0.5 / 2)
    return scales[:, None] * basis @ factors.whitener

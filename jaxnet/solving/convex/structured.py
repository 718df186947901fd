"""Verdicts for a batch of structured programs: the network's result if it passes its check, or else a polished one."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int, Shaped

from jaxnet.networks.convex.base import Verdict
from jaxnet.solving.convex import certificates
from jaxnet.solving.convex.blocks import Equality, Interval, Squares, divide_or_zero
from jaxnet.solving.convex.certificates import BatchMask, Dual
from jaxnet.solving.convex.convexity import QuadraticFactor, check_convexity, factor_quadratic
from jaxnet.solving.convex.corrections import correct_multipliers, correct_point
from jaxnet.solving.convex.host_program import HostProgram
from jaxnet.solving.convex.interior_point import ConicForm, Iterate, generate_iterates
from jaxnet.solving.convex.linalg import Columns, Indices, Rows, Vector

PROJECTION, INTERIOR_POINT, RESCALED_RUN = "projection", "interior point", "rescaled run"
_MIN_CANCELLATION_RATIO = 1e9  # of the terms of a row to its constants
_FIRST_CHECK_REDUCTION = 1e-12  # the reduction of complementarity at which an iterate is first checked
_CHECK_INTERVAL = 1e-4  # the further reduction between checks
_VANISHING_RATIO = 0.1  # an entry that shrinks by this factor over one interval converges to 0


@dataclasses.dataclass
class VerifiedPoints:
    """The verified verdict and point of each program, and its refinement method: "" if the point is unchanged."""

    verdicts: Int[np.ndarray, " batch"]
    x: Columns
    refinements: Shaped[np.ndarray, " batch"]

    @classmethod
    def create_unconverged(cls, x: Columns) -> VerifiedPoints:
        return cls(np.full(len(x), Verdict.UNCONVERGED), x.copy(), np.full(len(x), "", f"U{len(INTERIOR_POINT)}"))

    def record(
        self, indices: Indices | int, verdict: Verdict, x: np.ndarray | None = None, refinement: str = ""
    ) -> None:
        self.verdicts[indices], self.refinements[indices] = verdict, refinement
        if x is not None:
            self.x[indices] = x


def verify_structured(
    program: HostProgram,
    x: Columns,
    multipliers: Float[np.ndarray, "batch 2 rows"] | None,
    is_refinable: BatchMask,
    tolerance: float,
    should_stop: Callable[[], bool],
) -> tuple[VerifiedPoints, Rows]:
    """Verify or refine the points `x`. Also return the multipliers of the solved programs.

    `multipliers` come from `DouglasRachford.get_multipliers`, or are None for a network that has none. Programs that
    are not `is_refinable` are only checked for convexity.
    """
    verified, y = VerifiedPoints.create_unconverged(x), np.zeros_like(program.offsets)
    verified.record(~check_convexity(program), Verdict.NOT_CONVEX)

    def get_pending_indices(mask: BatchMask | bool = True) -> np.ndarray:
        return np.flatnonzero(mask & is_refinable & (verified.verdicts == Verdict.UNCONVERGED))

    if multipliers is not None:
        stationary, y = _prepend_square_multipliers(program, x, multipliers)
        is_solved = certificates.check_optimality(program, x, Dual(stationary, x), tolerance)
        verified.record(get_pending_indices(is_solved), Verdict.SOLVED)
        if len(indices := get_pending_indices(np.isfinite(y).all(1))):
            subset = program.select(indices)
            dual = correct_multipliers(subset, Dual(y[indices], x[indices]), use_svd=False)
            y[indices] = dual.y
            _accept_points(subset, dual, tolerance, verified, indices)
    for index in get_pending_indices():
        single = program.select([index])
        polished = Polisher(single, tolerance, should_stop).solve()
        if polished.x is not None and polished.y is not None:
            y[index], dual = polished.y, Dual(polished.y[None], polished.x[None])
            if multipliers is None and certificates.check_optimality(single, x[[index]], dual, tolerance)[0]:
                verified.record(index, Verdict.SOLVED)
                continue
        if polished.verdict != Verdict.UNCONVERGED:
            verified.record(index, polished.verdict, polished.x, INTERIOR_POINT)
    is_candidate = is_refinable & np.isin(verified.verdicts, (Verdict.SOLVED, Verdict.UNCONVERGED))
    verified.record(_find_contradictory_bounds(program, verified.x, is_candidate), Verdict.INFEASIBLE)
    return verified, y


def _find_contradictory_bounds(program: HostProgram, x: Columns, is_candidate: BatchMask) -> list[int]:
    """Return the programs whose bounds on differences of large variables contradict each other.

    Such a contradiction is as small as the rounding error at x, so only a certificate without any error shows it.
    """
    constraints = program.drop_objective(Interval)
    if not constraints.blocks:
        return []
    u = constraints.get_residuals(x)
    is_violated = constraints.map_blocks(lambda block, u: block.get_violation(u) > 0, u) > 0
    if not is_violated.any():
        return []
    scales, constants = certificates.get_row_scales(constraints, x, u)
    is_canceled = scales > _MIN_CANCELLATION_RATIO * constants
    tolerances = 1e3 * certificates.VALUE_ROUNDING * scales
    sides = constraints.map_blocks(
        lambda block, u, tolerance: 1.0 * (u > block.high - tolerance) - (u < block.low + tolerance), u, tolerances
    )
    indices = []
    for index in np.flatnonzero(is_candidate & (is_violated & is_canceled).any(1)).tolist():
        single, signs = constraints.select([index]), sides[index] * is_canceled[index]
        start = divide_or_zero(signs, scales[index])[None]
        y = correct_multipliers(single, Dual(start / abs(start).max(initial=1e-300), single.linear), use_svd=True).y
        for candidate in (y, np.round(y, 6), np.sign(y)):
            is_exact = not single.apply_adjoint(candidate).any()
            if certificates.check_infeasibility(single, candidate, None if is_exact else x[[index]])[0]:
                indices.append(index)
                break
    return indices


def _prepend_square_multipliers(program: HostProgram, x: Columns, multipliers: np.ndarray) -> np.ndarray:
    """Add the multipliers of the least-squares rows, which the network merges into Q. Return `(2, batch, rows)`."""
    squares = [block for block in program.blocks if isinstance(block, Squares)]
    gradients = [2 * block.weight * (block.map.apply(x)[:, None] - block.offset) for block in squares]
    return np.concatenate([*(np.repeat(gradient, 2, 1) for gradient in gradients), multipliers], 2).swapaxes(0, 1)


def _accept_points(
    program: HostProgram, dual: Dual, tolerance: float, verified: VerifiedPoints, indices: np.ndarray
) -> None:
    """Record SOLVED at `indices` for each point, or else its projection on the active set, that is optimal."""
    x = verified.x[indices]
    is_solved = certificates.check_optimality(program, x, dual, tolerance)
    verified.record(indices[is_solved], Verdict.SOLVED)
    pending = np.flatnonzero(~is_solved & certificates.is_stationary(*certificates.get_stationarity(program, dual)))
    if len(pending):
        program, dual = program.select(pending), Dual(dual.y[pending], dual.anchor[pending])
        x = correct_point(program, x[pending], dual.y, use_svd=False)
        is_solved = certificates.check_optimality(program, x, dual, tolerance)
        verified.record(indices[pending[is_solved]], Verdict.SOLVED, x[is_solved], PROJECTION)


class PolishResult(NamedTuple):
    """A verified verdict, or UNCONVERGED. A solved program has x and its multipliers y."""

    verdict: Verdict
    x: Vector | None = None
    y: Vector | None = None


class Polisher:
    """Solves a batch of one program by an interior-point method to the relative gap `tolerance`, unless stopped."""

    def __init__(self, program: HostProgram, tolerance: float, should_stop: Callable[[], bool]) -> None:
        self._program, self._tolerance, self._should_stop = program, tolerance, should_stop

    def solve(self) -> PolishResult:
        """Return the first verdict whose solution or certificate passes its check, or else UNCONVERGED."""
        program = self._program
        if (quadratic := factor_quadratic(program)) is None:
            return PolishResult(Verdict.NOT_CONVEX)
        feasibility = None
        for form, iterate, previous in self._generate_candidates(program, quadratic):
            if iterate is not None and previous is not None and not _is_diverging(iterate, previous):
                if result := self._verify_solution(form, iterate, previous):
                    return PolishResult(Verdict.UNBOUNDED) if self._is_bounded_by_rounding(result) else result
                continue
            has_ray = self._has_descent_ray(_get_ray_candidates(form, iterate, previous))
            if has_ray or iterate is not None or form.equality_conflict.any():
                feasibility = feasibility or self.find_feasible_point()
                if feasibility.verdict in (Verdict.INFEASIBLE, Verdict.INCONSISTENT):
                    return feasibility
                if has_ray and feasibility.verdict == Verdict.SOLVED:
                    return PolishResult(Verdict.UNBOUNDED)
        feasibility = feasibility or self.find_feasible_point()
        return PolishResult(Verdict.UNCONVERGED) if feasibility.verdict == Verdict.SOLVED else feasibility

    def find_feasible_point(self) -> PolishResult:
        """Return SOLVED with a feasible x, or else INCONSISTENT, INFEASIBLE or UNCONVERGED."""
        equalities, constraints = self._program.drop_objective(Equality), self._program.drop_objective()
        if len(equalities.blocks) and (result := self._solve_constraints(equalities)).verdict == Verdict.INFEASIBLE:
            return result._replace(verdict=Verdict.INCONSISTENT)
        return self._solve_constraints(constraints)

    def _solve_constraints(self, program: HostProgram) -> PolishResult:
        """Search for a feasible point or a Farkas certificate of a `program` that has no objective."""
        quadratic = QuadraticFactor(np.zeros((0, program.space.size)), np.zeros(program.space.size))
        for form, iterate, previous in self._generate_candidates(program, quadratic):
            if iterate is None or previous is None:
                conflict = form.equality_conflict
                scaled = abs(conflict) * np.linalg.norm(program.matrix[0], axis=1)
                candidates = [conflict, conflict * (scaled > 1e-9 * scaled.max(initial=0))] if conflict.any() else []
            elif _is_diverging(iterate, previous):
                y = form.get_farkas_multipliers(iterate)
                candidates = [_zero_vanishing_entries(y, form.get_farkas_multipliers(previous)), y]
            else:
                x = correct_point(program, form.get_point(iterate)[None], None, use_svd=True)
                if certificates.check_feasibility(program, x)[0]:
                    return PolishResult(Verdict.SOLVED, x[0])
                continue
            for y in candidates:
                dual = correct_multipliers(program, Dual(y[None], program.linear), use_svd=True)
                if certificates.check_infeasibility(program, dual.y, form.origin[None])[0]:
                    return PolishResult(Verdict.INFEASIBLE)
        return PolishResult(Verdict.UNCONVERGED)

    def _verify_solution(self, form: ConicForm, iterate: Iterate, previous: Iterate) -> PolishResult | None:
        """Correct `iterate` and return it if it is optimal, with or without the entries that converge to 0."""
        program, x, y = self._program, form.get_point(iterate), form.get_multipliers(iterate)
        sparse_x = _zero_vanishing_entries(x, form.get_point(previous))
        sparse_y = _zero_vanishing_entries(y, form.get_multipliers(previous))
        for start, multipliers, use_active_set in ((x, sparse_y, False), (sparse_x, sparse_y, True), (x, y, False)):
            dual = correct_multipliers(program, Dual(multipliers[None], start[None]), use_svd=True)
            point = correct_point(program, start[None], dual.y if use_active_set else None, use_svd=True)
            if certificates.check_optimality(program, point, dual, self._tolerance, allow_cancellation=True)[0]:
                return PolishResult(Verdict.SOLVED, point[0], dual.y[0])
        return None

    def _is_bounded_by_rounding(self, result: PolishResult) -> bool:
        """Return whether the solution has so large a norm that, to rounding error in the data, it is a descent ray."""
        program, x, y = self._program, np.array([result.x]), np.array([result.y])
        row_scales, constants = certificates.get_row_scales(program, x, program.get_residuals(x))
        data_scale = (abs(y) * constants).sum() + abs((program.linear * x).sum())
        term_scale = (abs(y) * row_scales).sum() + (abs(x) * program.apply_quadratic_magnitudes(x)).sum()
        return data_scale < 1e-10 * term_scale and self._has_descent_ray(list(x))

    def _has_descent_ray(self, candidates: list[Vector]) -> bool:
        if not self._program.linear.any():
            return False
        recession = self._program.homogenize()
        rays = (correct_point(recession, direction[None], None, use_svd=True) for direction in candidates)
        get_magnitudes = self._program.apply_quadratic_magnitudes
        return any(certificates.check_descent_ray(recession, ray, get_magnitudes(ray).any())[0] for ray in rays)

    def _generate_candidates(
        self, program: HostProgram, quadratic: QuadraticFactor
    ) -> Iterator[tuple[ConicForm, Iterate | None, Iterate | None]]:
        """Yield each conic form alone, and then with each iterate to check and an earlier one for comparison."""
        center = np.zeros(program.space.size)
        for scale_by_constants, is_refinement in ((True, False), (False, False), (False, True), (True, True)):
            if self._should_stop():
                return
            try:
                form = ConicForm(program, quadratic, center * is_refinement, scale_by_constants)
            except np.linalg.LinAlgError:  # the data are not finite, or overflow under this scaling
                continue
            yield form, None, None
            history: list[Iterate] = []
            threshold = _FIRST_CHECK_REDUCTION
            for iterate in generate_iterates(form.cone_program, *_estimate_scales(form)):
                if self._should_stop():
                    return
                history.append(iterate)
                reduction = iterate.complementarity / history[0].complementarity
                if reduction <= threshold:
                    yield form, iterate, _find_earlier_iterate(history)
                    threshold = reduction * _CHECK_INTERVAL
                if reduction < _FIRST_CHECK_REDUCTION**4:
                    break
            else:
                yield form, history[-1], _find_earlier_iterate(history)
            if not _is_diverging(history[-1], _find_earlier_iterate(history)):
                center = np.nan_to_num(form.get_point(history[-1]), posinf=0, neginf=0)


def _get_ray_candidates(form: ConicForm, iterate: Iterate | None, previous: Iterate | None) -> list[Vector]:
    if iterate is None or previous is None:
        return [form.free_descent] if form.free_descent.any() else []
    direction = form.get_direction(iterate)
    return [_zero_vanishing_entries(direction, form.get_direction(previous)), direction]


def _estimate_scales(form: ConicForm) -> tuple[float, float]:
    """Estimate the magnitudes of the optimal slacks and multipliers, without the influence of loose bounds."""
    F, d, c, _, h, cones = form.cone_program
    violations = cones.get_tail_norms(h) - cones.get_heads(h)
    curvatures = np.linalg.norm(F, axis=1)
    magnitudes = abs(np.concatenate([h, d[curvatures > 0] / curvatures[curvatures > 0]]))
    positive = magnitudes[magnitudes > 0]
    quartile = np.quantile(positive, 0.25, method="lower") if magnitudes.any() else 1
    primal = max(violations.max(initial=0), quartile)
    dual = np.linalg.norm(c) + np.linalg.norm(d @ F) + primal * (curvatures**2).max(initial=0)
    return primal, dual or 1.0


def _find_earlier_iterate(history: list[Iterate]) -> Iterate:
    """Return the latest iterate that precedes the last one by a full check interval."""
    threshold = history[-1].complementarity / _CHECK_INTERVAL
    return next((iterate for iterate in reversed(history) if iterate.complementarity >= threshold), history[0])


def _is_diverging(iterate: Iterate, previous: Iterate) -> bool:
    """Return whether tau decreases faster than kappa, which indicates an infeasible or unbounded program."""
    return iterate.tau / previous.tau < iterate.kappa / previous.kappa


def _zero_vanishing_entries(values: Vector, previous: Vector) -> Vector:
    return np.where(abs(values) < _VANISHING_RATIO * abs(previous), 0, values)

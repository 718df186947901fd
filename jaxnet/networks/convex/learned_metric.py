"""Shor's r-algorithm as a network, for convex programs that are defined by plain functions."""

from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PRNGKeyArray, Scalar, ScalarLike

from jaxnet.core.network import Map, sample_neuron_noise
from jaxnet.core.parameters import POSITIVE, Parameter, parameter
from jaxnet.networks.convex.base import ProgramNetwork, Verdict, select_verdict
from jaxnet.problems.convex.linalg import SquareMatrix, Vector, compute_norm, normalize_vector
from jaxnet.problems.convex.program import ConvexProgram, ProgramEncoding
from jaxnet.problems.convex.terms import Point

_MAX_ROUND_STEPS_PER_VARIABLE = 150  # a round usually takes about 50


class MetricEncoding(ProgramEncoding):
    projector: SquareMatrix  # Π, the initial value of B


class DilationIterate(NamedTuple):
    """The variables of the r-algorithm, named as in the equations of `LearnedMetric`."""

    x: Vector
    B: SquareMatrix
    d: Vector
    transformed_u0: Vector  # Bᵀu₀, where u₀ is the value of u at the start of the line search along d
    h: Scalar
    line_step_count: Scalar  # of that line search


class BestIterate(NamedTuple):
    """The point with the smallest violation so far, and among feasible points the one with the smallest f."""

    x: Vector
    violation: Scalar  # D, or 0 if the point is feasible
    value: Scalar  # of the merit function, which is D until a feasible point is reached, and f afterward


class ConvergenceStatistics(NamedTuple):
    """The inputs of the termination tests. The means and the rate are exponential moving averages over steps."""

    gradient: Vector  # the latest projected subgradient of the merit function
    mean_step_length: Scalar
    mean_value_change: Scalar
    nonfinite_rate: Scalar  # the fraction of steps at which a value or a subgradient was not finite
    first_feasible_value: Scalar
    initial_step_length: Scalar
    has_interior: Scalar  # 1 after a strictly feasible point was visited, and 0 before
    feasibility_tolerance: Scalar  # the distance from the feasible set, relative to ‖x‖, that counts as feasible
    previous_best: BestIterate  # at the start of the current round


class LearnedMetricState(NamedTuple):
    iterate: DilationIterate
    best: BestIterate
    statistics: ConvergenceStatistics
    verdict: Scalar


class LearnedMetric(ProgramNetwork, Map):
    """Shor's r-algorithm: subgradient descent with space dilation along the difference of successive subgradients.

        x ← x − h·d,    u = unit(Πξ) if x is infeasible, and unit(Πγ) otherwise
        if d·u > 0:  h ← 1.2·h from the third such step on
        otherwise:   e = unit(Bᵀ(u − u₀)),  B ← B − ½(Be)eᵀ,  d = B·unit(Bᵀu),  u₀ = u

    γ is a subgradient of f, ξ is one of D = Σ max(0, g), and Π projects onto the null space of A. Each round restarts
    from the best point with B = Π. The run stops after a round without improvement, and `solve` then verifies the
    result with cutting planes. A round ends when the step length, relative to ‖x‖, falls to `tolerance`.
    """

    auxiliary_leaves: ClassVar[tuple[str, ...]] = ("iterate.line_step_count", "best", "statistics", "verdict")

    tolerance: Parameter = parameter(1e-10, POSITIVE)

    @staticmethod
    def encode_program(program: ConvexProgram) -> MetricEncoding:
        subspace = program.encode().subspace
        identity = jnp.eye(program.space.size, dtype=subspace.U.dtype)
        return MetricEncoding(program, subspace, subspace.project_to_null_space(identity))

    def default_steps(self, data: MetricEncoding) -> int:
        return int(self.steps or 5000 + 500 * data.neurons[0])

    def init(self, key: PRNGKeyArray, data: MetricEncoding) -> LearnedMetricState:
        # A small positive offset avoids nondifferentiable points at 0, and lies in the domain of logarithms.
        x = data.subspace.min_norm_point
        offset = 1e-9 * _replace_zero_with_one(compute_norm(x)) * (2 + sample_neuron_noise(key, data))
        return self.init_from_point(x + offset, data)

    def init_from_point(self, x: Vector, data: MetricEncoding) -> LearnedMetricState:
        x, zero = data.subspace.project_point(x), jnp.zeros((), x.dtype)
        h = _replace_zero_with_one(compute_norm(data.subspace.min_norm_point))
        best = BestIterate(x, zero + jnp.inf, zero + jnp.inf)
        statistics = ConvergenceStatistics(0 * x, h, zero + jnp.nan, zero, zero + jnp.nan, h, zero, zero, best)
        return LearnedMetricState(_start_round(x, h, data), best, statistics, zero)

    def outputs(self, t: ScalarLike, state: LearnedMetricState, data: MetricEncoding) -> Vector:
        return state.iterate.x

    def decode(self, state: LearnedMetricState, x: Vector, data: MetricEncoding) -> Point:
        return data.decode(state.best.x)

    def step(self, t: ScalarLike, state: LearnedMetricState, x: Vector, data: MetricEncoding) -> LearnedMetricState:
        (iterate, best, stats, verdict), subspace = state, data.subspace
        next_x, eps = subspace.project_point(x - iterate.h * iterate.d), jnp.finfo(x.dtype).eps
        g, xi = data.linearize_violation(next_x)
        violation, step_length = jnp.maximum(g, 0).sum(), iterate.h * compute_norm(iterate.d)
        x_scale = _compute_x_scale(state)
        # If Πξ = 0, the equalities fix a constraint at its bound, and no step can remove its rounding error.
        min_tolerance = jnp.where(subspace.project_gradient(xi).any(), 0, 100 * eps)
        tolerance = jnp.maximum(stats.feasibility_tolerance, min_tolerance)
        is_feasible = violation <= jnp.where(tolerance > 0, tolerance * compute_norm(xi) * x_scale, 0)
        is_feasible &= jnp.isfinite(violation)
        value, gradient = lax.cond(is_feasible, lambda: data.linearize_objective(next_x), lambda: (violation, xi))
        is_finite, gradient = jnp.isfinite(value) & jnp.isfinite(gradient).all(), subspace.project_gradient(gradient)

        # If two values differ only by rounding error, the later point is closer to the optimum.
        violation = jnp.where(is_feasible, 0, violation)
        is_better = (violation < best.violation) | (is_feasible & (value <= best.value + 4 * eps * abs(best.value)))
        is_better = is_finite & is_better
        min_value = jnp.where(best.violation > 0, value, jnp.minimum(value, best.value))
        best = _select_tree(is_better, BestIterate(next_x, violation, min_value), best)

        def update_mean(mean: Scalar, sample: Scalar) -> Scalar:
            """Update an exponential moving average. A `mean` of NaN is replaced by the first positive `sample`."""
            window = len(x) + 10
            return jnp.where(jnp.isnan(mean), jnp.where(sample > 0, sample, mean), mean + (sample - mean) / window)

        merit_gradient = jnp.where(is_finite & (is_feasible | (best.violation > 0)), gradient, stats.gradient)
        first_value = stats.first_feasible_value
        stats = stats._replace(
            gradient=merit_gradient,
            mean_step_length=update_mean(stats.mean_step_length, step_length),
            mean_value_change=update_mean(stats.mean_value_change, iterate.h * abs(merit_gradient @ iterate.d)),
            nonfinite_rate=update_mean(stats.nonfinite_rate, ~is_finite),
            first_feasible_value=jnp.where(jnp.isnan(first_value) & is_finite & is_feasible, value, first_value),
            has_interior=jnp.maximum(stats.has_interior, (g < 0).all() & (step_length > eps**0.4 * x_scale)),
        )
        updated = _update_direction(iterate, jnp.where(is_finite, normalize_vector(gradient), 0), is_finite)
        # Rounding error outside the null space of A never contracts and would dominate B, so reproject one column.
        column, B = jnp.asarray(t, int) % len(x), updated.B
        B = B.at[:, column].set(subspace.project_to_null_space(B[:, column])) if len(subspace.U) else B
        next_x, h = jnp.where(is_finite, next_x, x), jnp.where(is_finite, updated.h, iterate.h / 4)
        iterate = updated._replace(B=B, x=next_x, h=h)
        return self._check_round(t, LearnedMetricState(iterate, best, stats, verdict), data)

    def _check_round(self, t: ScalarLike, state: LearnedMetricState, data: MetricEncoding) -> LearnedMetricState:
        """Update the verdict of `state`, and restart from the best point if the round has converged or stalled."""
        (iterate, best, stats, verdict), previous = state, state.statistics.previous_best
        eps, size, x_scale = jnp.finfo(best.x.dtype).eps, len(best.x), _compute_x_scale(state)
        tolerance = jnp.maximum(self.tolerance, 30 * eps)
        # This scale is not inflated by a constant added to f, and does not vanish at an optimum of 0.
        total_decrease = jnp.where(best.violation > 0, best.value, stats.first_feasible_value - best.value)
        value_scale = jnp.maximum(jnp.minimum(abs(best.value), total_decrease), 1e-12 * total_decrease)
        sensitivity = compute_norm(stats.gradient) * x_scale  # the change of the value per relative change of x
        is_value_constant = stats.mean_value_change <= 1e-4 * tolerance * value_scale / size + eps * sensitivity
        # B has grown along a direction that is never contracted. Longer steps then show whether f is unbounded on it.
        is_ill_conditioned = abs(iterate.B.diagonal()).max() > 1 / eps
        is_round_over = is_value_constant | is_ill_conditioned | (size * stats.mean_step_length <= tolerance * x_scale)
        improvement = jnp.where((previous.violation > 0) == (best.violation > 0), previous.value - best.value, jnp.inf)
        noise_floor = 10 * tolerance * (value_scale + sensitivity) + 10 * eps * abs(best.value)
        is_converged = is_round_over & (improvement <= noise_floor)
        is_diverging = compute_norm(best.x) > 2e-3 / eps * jnp.maximum(stats.initial_step_length, 1)
        cases = [
            (is_diverging & (best.violation == 0) & (total_decrease > 0), Verdict.UNBOUNDED),
            (is_round_over & ((stats.nonfinite_rate > 0.01) | jnp.isinf(best.value)), Verdict.NOT_FINITE),
            (is_converged & (best.violation > 0), Verdict.INFEASIBLE),
            (is_converged, Verdict.SOLVED),
        ]
        verdict = jnp.where(verdict > 0, verdict, select_verdict(cases, verdict.dtype))

        # The iterates can stay in a feasible set with an empty interior only if its constraints are relaxed.
        relaxation = jnp.where(stats.has_interior > 0, 0, 10 * tolerance)
        h = jnp.where(stats.has_interior > 0, jnp.minimum(1e4 * tolerance, 1e-2), 1e-2) * x_scale
        h = jnp.where(is_ill_conditioned, jnp.maximum(h, compute_norm(best.x - previous.x)), h)
        reset_stats = stats._replace(mean_step_length=h, mean_value_change=stats.mean_value_change + jnp.nan)
        reset_stats = reset_stats._replace(feasibility_tolerance=relaxation, previous_best=best)
        # Rounding error can corrupt B, so that a round takes small steps without ever converging.
        is_at_step_limit = (jnp.asarray(t, int) + 1) % (_MAX_ROUND_STEPS_PER_VARIABLE * size) == 0
        should_restart = is_round_over | (is_at_step_limit & (stats.mean_step_length < 1e-4 * x_scale))
        iterate, stats = _select_tree(should_restart, (_start_round(best.x, h, data), reset_stats), (iterate, stats))
        return LearnedMetricState(iterate, best, stats, verdict)


def _start_round(x: Vector, h: Scalar, data: MetricEncoding) -> DilationIterate:
    """Return the iterate at `x` with step size `h`, B = Π and no search direction."""
    return DilationIterate(x, data.projector, 0 * x, 0 * x, h, 0 * h)


def _update_direction(iterate: DilationIterate, u: Vector, is_finite: Array) -> DilationIterate:
    """Update B, d and h for the unit subgradient `u`. It uses masks, because a conditional would copy B."""
    x, B, d, transformed_u0, h, step_count = iterate
    should_dilate, transformed_u = is_finite & (d @ u <= 0), u @ B
    e = jnp.where(should_dilate, normalize_vector(transformed_u - transformed_u0), 0)
    half_Be, transformed_u = 0.5 * (B @ e), transformed_u - 0.5 * (e @ transformed_u) * e
    direction = normalize_vector(transformed_u)
    d = jnp.where(should_dilate, B @ direction - half_Be * (e @ direction), d)
    scale = _replace_zero_with_one(abs(d).max())  # moved from B and d into h, or B would underflow
    B = (B - jnp.outer(half_Be, e)) * (1 / scale)
    transformed_u0 = jnp.where(should_dilate, transformed_u, transformed_u0) / scale
    h = jnp.where(~should_dilate & (step_count >= 2), 1.2, 1) * h * scale
    return DilationIterate(x, B, d / scale, transformed_u0, h, jnp.where(should_dilate | ~is_finite, 0, step_count + 1))


def _compute_x_scale(state: LearnedMetricState) -> Scalar:
    """Return the length that relative tolerances refer to: the norm of the best point, bounded away from 0."""
    return jnp.maximum(compute_norm(state.best.x), 1e-8 * state.statistics.initial_step_length)


def _replace_zero_with_one(norm: Scalar) -> Scalar:
    return jnp.where(norm > 0, norm, 1)


def _select_tree[Tree](condition: Array, on_true: Tree, on_false: Tree) -> Tree:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), on_true, on_false)

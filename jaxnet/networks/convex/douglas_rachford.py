"""The Douglas–Rachford network, for convex programs that consist of terms from `jn.convex`."""

from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray, Scalar, ScalarLike

from jaxnet.core.arrays import prepend_axes
from jaxnet.core.network import Map
from jaxnet.core.parameters import POSITIVE, Parameter, ValueRange, parameter
from jaxnet.networks.convex.base import ProgramNetwork, Verdict, select_verdict
from jaxnet.networks.convex.splitting import SplittingEncoding, StackedProgram, StackedRows, split_by_block
from jaxnet.problems.convex.constraints import Constraint
from jaxnet.problems.convex.linalg import Vector, compute_norm
from jaxnet.problems.convex.program import ConvexProgram
from jaxnet.problems.convex.terms import Point

_CHECK_INTERVAL = 25  # steps between termination checks


class SplittingState(NamedTuple):
    s: StackedRows
    rho: Scalar
    margin: Scalar  # by which the constraints are tightened, so that a point within the tolerance is feasible
    residual: Scalar  # ‖r‖∞ at the last termination check
    adaptation_step: Scalar  # the step at which `rho` was last adapted
    verdict: Scalar


class DouglasRachford(ProgramNetwork, Map):
    """Douglas–Rachford splitting for ½xᵀQx + qᵀx + Σ h(Kx − c), where each h is a norm or a constraint.

        y = prox(s),    x = argmin over Az = b of ½xᵀQx + qᵀx + (ρ/2)·‖Kx − c − (2y − s)‖²
        r = Kx − c − y,    s ← s + relaxation·r

    Each row of K is a neuron, whose activation is the proximal operator of h. The penalty ρ adapts so that y and s − y
    change equally fast. After Lions and Mercier, "Splitting algorithms for the sum of two nonlinear operators" (1979).

    A run stops when the size of r, relative to those of y and s − y, falls to `tolerance`, which is tested every 25
    steps. The factor `relaxation` lies between 0 and 2.
    """

    auxiliary_leaves: ClassVar[tuple[str, ...]] = ("rho", "margin", "residual", "adaptation_step", "verdict")

    tolerance: Parameter = parameter(1e-10, POSITIVE)
    relaxation: Parameter = parameter(1.6, ValueRange(1e-3, 2 - 1e-3, "between 0 and 2"))

    @staticmethod
    def encode_program(program: ConvexProgram) -> SplittingEncoding:
        return SplittingEncoding(program)

    def default_steps(self, data: SplittingEncoding) -> int:
        return int(self.steps or 20_000)

    def init(self, key: PRNGKeyArray, data: SplittingEncoding) -> SplittingState:
        return _build_initial_state(data.c0, data)

    def init_from_point(self, x: Vector, data: SplittingEncoding) -> SplittingState:
        stacked = _restack_program(data)
        return _build_initial_state(stacked.K @ (x / data.column_scales) - stacked.c, data)

    def outputs(self, t: ScalarLike, state: SplittingState, data: SplittingEncoding) -> StackedRows:
        return _apply_prox(state.s, state, data)

    def decode(self, state: SplittingState, x: StackedRows, data: SplittingEncoding) -> Point:
        return data.decode(data.compute_point(_solve_x_update(state, x, data)))

    def step(self, t: ScalarLike, state: SplittingState, x: StackedRows, data: SplittingEncoding) -> SplittingState:
        w = _solve_x_update(state, x, data)  # the outputs `x` are y in the equations
        r = data.compute_rows(w) - x
        return lax.cond(
            jnp.asarray(t) % _CHECK_INTERVAL == _CHECK_INTERVAL - 1,
            lambda: self._check_and_step(t, state, x, w, r, data),
            lambda: state._replace(s=state.s + self.relaxation * r),
        )

    def get_multipliers(self, state: SplittingState, data: SplittingEncoding) -> Float[Array, "2 rows"]:
        """Return two estimates of the unscaled Lagrange multipliers of the norms, inequalities and equalities.

        The first makes the Lagrangian stationary. The second is exactly 0 for each inactive constraint.
        """
        y, stacked, A = _apply_prox(state.s, state, data), _restack_program(data), data.program.equalities()[0]
        w, count = _solve_x_update(state, y, data), stacked.identity_count
        subgradient = state.rho * (state.s - y)
        stationary = subgradient + state.rho * (data.compute_rows(w) - y)
        gradient = stacked.q + (sum(jnp.split(stationary, count)) if count else stationary @ stacked.K)
        gradient += 0 if stacked.Q is None else (data.compute_point(w) / data.column_scales) @ stacked.Q
        equality_multipliers = jnp.zeros(len(A), A.dtype)
        for _ in range(2 if len(A) else 0):  # the second pass is an iterative refinement
            residual = gradient + data.column_scales * (equality_multipliers @ A)
            assert data.subspace.transform is not None
            equality_multipliers -= (residual @ data.subspace.U_transposed) @ data.subspace.transform
        if count and stacked.Q is None:  # each block is the identity, so its multipliers can absorb the rounding error
            residual = gradient + data.column_scales * (equality_multipliers @ A)
            stationary -= jnp.tile(residual / count, count)

        def unscale_multipliers(rows: StackedRows) -> Array:
            """Undo the row scaling, append the equality multipliers, and drop the rows of an `Unconstrained` block."""
            unscaled = [(u * prepend_axes(block.scale, u)).ravel() for block, u in split_by_block(data.blocks, rows)]
            return jnp.concatenate([*unscaled, equality_multipliers])[len(rows) + len(A) - data.multiplier_count :]

        return jnp.stack([unscale_multipliers(stationary), unscale_multipliers(subgradient)])

    def _check_and_step(
        self, t: ScalarLike, state: SplittingState, y: StackedRows, w: Vector, r: StackedRows, data: SplittingEncoding
    ) -> SplittingState:
        """Run the termination tests on the residual `r`. Unless one of them holds, take a step and adapt ρ."""
        s, rho, eps = state.s, state.rho, jnp.finfo(y.dtype).eps
        residual, primal_scale = abs(r).max(), jnp.maximum(abs(y), abs(data.c0)).max()
        dual_scale = jnp.maximum(abs(s - y).max(), abs(data.gradient / data.compute_system_diagonal(rho)).max())
        max_scale = jnp.maximum(primal_scale, dual_scale)
        scale = jnp.maximum(jnp.minimum(primal_scale, dual_scale), 1e-3 * max_scale)
        tolerance = jnp.maximum(self.tolerance * scale, 30 * eps * max_scale)
        # If the margin makes the constraints infeasible, the residual stalls at about the size of the margin.
        is_stalled = abs(residual - state.residual) <= 1e-6 * residual + 3 * eps * max_scale
        is_converged = residual <= jnp.minimum(tolerance, state.margin)
        is_converged |= is_stalled & (residual <= 4 * len(s) ** 0.5 * tolerance)

        # s − y is normal to each constraint set, so every feasible w has ‖w‖ ≥ separation/‖Wᵀ·normal‖.
        normal_blocks = split_by_block(data.blocks, s - y)
        normal = jnp.concatenate([u.ravel() * isinstance(block.term, Constraint) for block, u in normal_blocks])
        separation, radius = normal @ (data.c0 - y), compute_norm(w) + primal_scale
        is_separated = separation > 0.01 * eps**-0.5 * radius * compute_norm(data.apply_adjoint(normal))
        is_separated &= residual > 1e3 * tolerance
        is_large = primal_scale > 0.1 * eps**-0.5 * data.data_scale
        is_diverging = is_large & (data.hessian_diagonal @ w**2 <= 1e3 * eps * (w @ w))  # where Q has no curvature
        cases = [(~data.is_convex, Verdict.NOT_CONVEX), (~jnp.isfinite(residual), Verdict.NOT_FINITE)]
        is_unbounded = is_converged & data.has_unbounded_direction
        cases += [
            (is_unbounded | (is_diverging & (data.gradient @ w < 0) & ~is_converged), Verdict.UNBOUNDED),
            (is_converged, Verdict.SOLVED),
            (is_separated & (separation > 0.1 * compute_norm(normal) * residual), Verdict.INFEASIBLE),
        ]
        verdict = jnp.where(state.verdict > 0, state.verdict, select_verdict(cases, y.dtype))

        # Balance the changes of s − y and y by scaling ρ, at most once each time the step count has grown by 25%.
        next_s = s + self.relaxation * r
        next_y = _apply_prox(next_s, state, data)
        ratio = jnp.sqrt(compute_norm(next_s - s - (next_y - y)) / compute_norm(next_y - y))
        should_adapt = (t >= 1.25 * state.adaptation_step) & (residual > 100 * eps * abs(s).max()) & (ratio >= 0)
        max_drift = eps**-0.5  # of ρ from rho0, as a factor
        factor = jnp.clip(jnp.clip(ratio, 0.2, 5), data.rho0 / max_drift / rho, data.rho0 * max_drift / rho)
        factor, adaptation_step = jnp.where(should_adapt, factor, 1), jnp.where(should_adapt, t, state.adaptation_step)
        next_s = next_y + (next_s - next_y) / factor
        next_state = SplittingState(next_s, rho * factor, tolerance, residual, adaptation_step, verdict)
        return lax.cond(verdict > 0, lambda: state._replace(verdict=verdict), lambda: next_state)


def _restack_program(data: SplittingEncoding) -> StackedProgram:
    """Recompute the Q, q, K and c that `data` was factored from, since it does not store them."""
    return StackedProgram.from_program(data.program, data.column_scales * jnp.ones_like(data.gradient))


def _build_initial_state(s: StackedRows, data: SplittingEncoding) -> SplittingState:
    zero = jnp.zeros((), s.dtype)
    return SplittingState(s, data.rho0, zero, zero, zero, zero)


def _apply_prox(s: StackedRows, state: SplittingState, data: SplittingEncoding) -> StackedRows:
    """Return y = prox(s) for all blocks, with the penalty and the margin of `state`."""
    pairs = split_by_block(data.blocks, s)
    return jnp.concatenate([block.apply_prox(u, state.rho, state.margin).ravel() for block, u in pairs])


def _solve_x_update(state: SplittingState, y: StackedRows, data: SplittingEncoding) -> Vector:
    """Return the minimizer of ½xᵀQx + qᵀx + (ρ/2)·‖Kx − c − (2y − s)‖² over Az = b, in the coordinates w."""
    return data.solve_system(state.rho, state.rho * data.apply_adjoint(2 * y - state.s - data.c0) - data.gradient)

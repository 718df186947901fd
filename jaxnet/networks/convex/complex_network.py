"""The one-layer network for constrained convex programs in complex variables."""

from typing import ClassVar, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, Scalar, ScalarLike

from jaxnet.core.network import Flow
from jaxnet.core.parameters import NON_NEGATIVE, Parameter, parameter
from jaxnet.networks.convex.base import ProgramNetwork, Verdict
from jaxnet.problems.convex.linalg import Vector, compute_norm, normalize_vector
from jaxnet.problems.convex.program import ProgramEncoding


class ComplexState(NamedTuple):
    x: Float[Array, "... size"]  # φ(z)
    switch_time: Float[Array, "..."]  # the constant t_S2, at which μ switches from 0 to 1


class ComplexNetwork(ProgramNetwork, Flow):
    """A subgradient flow that reaches Az = b, then the feasible set, then an optimum, with no penalty parameter.

        ż = −μ(t)·[G·Πγ/max(1, ‖Πγ‖) + Πξ/‖Πξ‖ + α·Πξ] − Aᴴ·H(Az − b)

    γ is a subgradient of f, ξ is one of D = Σ max(0, g), Π projects onto the null space of A, and H takes the signs of
    the real and imaginary parts. μ switches from 0 to 1 at t_S2 = ‖φ(Az₀ − b)‖₁/λmin. The rows of φ(A) are
    orthonormalized first, so λmin = 1. The bracket, μ, D and H are inferred from the proofs in Xu, Yu and Lu, "A new
    neural network for constrained complex-variable convex optimisation". The gate G is jaxnet's addition.

    `alpha` is the weight α of the unnormalized subgradient of D. If `gated` is True, G is 1 where D = 0 and 0
    elsewhere. Otherwise G is 1 as in the published network, and fixed steps can leave the feasible set permanently.
    """

    auxiliary_leaves: ClassVar[tuple[str, ...]] = ("switch_time",)

    alpha: Parameter = parameter(1.0, NON_NEGATIVE)
    gated: bool = eqx.field(default=True, static=True)
    method: str = eqx.field(default="euler", static=True, kw_only=True)

    def default_steps(self, data: ProgramEncoding) -> int:
        return int(self.steps or 2000)

    def init_from_point(self, x: Vector, data: ProgramEncoding) -> ComplexState:
        return ComplexState(x, abs(data.subspace.compute_residual(x)).sum())

    def outputs(self, t: ScalarLike, state: ComplexState, data: ProgramEncoding) -> Vector:
        return state.x

    def field(self, t: ScalarLike, state: ComplexState, x: Vector, data: ProgramEncoding) -> ComplexState:
        (g, xi), (_, gamma) = data.linearize_violation(x), data.linearize_objective(x)
        xi, gamma = data.subspace.project_gradient(xi), data.subspace.project_gradient(gamma)
        clipped_gamma = jnp.where(compute_norm(gamma) > 1, normalize_vector(gamma), gamma)
        bracket = jnp.where(self.gated & (g > 0).any(), 0, clipped_gamma) + normalize_vector(xi) + self.alpha * xi
        # H is discretized implicitly: a residual within `dt` of 0 becomes exactly 0, which prevents chattering.
        signs = jnp.clip(data.subspace.compute_residual(x) / self.dt, -1, 1)
        velocity = -jnp.where(t >= state.switch_time, bracket, 0) - signs @ data.subspace.U
        return ComplexState(velocity, 0 * state.switch_time)

    def get_verdict(self, state: ComplexState) -> Scalar:
        return jnp.where(jnp.isfinite(state.x).all(), float(Verdict.FINISHED), float(Verdict.NOT_FINITE))

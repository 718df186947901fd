"""A scale-invariant transiently chaotic network for function minimization, which ends with an L-BFGS descent."""

from typing import ClassVar, NamedTuple, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, PRNGKeyArray, ScalarLike

from jaxnet.core.arrays import AnyArray, prepend_axes
from jaxnet.core.network import Map, sample_neuron_noise, sample_uniform
from jaxnet.core.parameters import FRACTION, NON_NEGATIVE, POSITIVE, Parameter, parameter
from jaxnet.core.problem import Problem
from jaxnet.core.schedules import Linear
from jaxnet.energies.functions import compute_value_and_force, require_function
from jaxnet.problems.box_encoding import BoxEncoding

Vector = Float[Array, "n ..."]
Scalars = Float[Array, "..."]  # one for each restart

_TINY = 1e-30  # negligible relative to lengths in the unit box
_HISTORY_LENGTH = 4  # of L-BFGS


class Secant(NamedTuple):
    dx: Vector  # the displacement in one L-BFGS step
    dg: Vector  # the change of the gradient over `dx`
    rho: Scalars  # 1/(dx·dg), or 0 for an unused entry


class DescentState(NamedTuple):
    y: Vector
    amplitude: Vector  # each neuron's constant factor on z
    best_x: Vector  # c, the outputs with the lowest f so far
    best_value: Scalars
    has_best: Scalars  # 0 until `best_value` is set, then 1
    force: Vector  # F at `best_x`
    gamma: Scalars  # the initial inverse Hessian of L-BFGS is γ·I
    step_size: Scalars  # the factor on the L-BFGS direction, or 0 before the descent
    secants: tuple[Secant, ...]  # newest first


class ChaoticDescent(Map):
    """Chaotic neurons that search around the best point c found so far, and then converge to a local minimum of f.

        x = clip(y, 0, 1),    y ← y + z·(α·F/|F| − σ((y − c)/(ε·z)) + I0),    z = z0·fade^(s/chaos)

    x and y have shape (n,), x = 0 and x = 1 are the bounds, F = −∂f/∂x, and σ is the sigmoid. This is jaxnet's variant
    of Chen and Aihara's neuron, invariant to the scales of f and the bounds: its threshold is c, and its width is
    proportional to z, so it stays chaotic as z decays.

    Args:
        z0: The initial self-feedback, in units of the distance between the bounds.
        fade: The factor by which z decays over the chaotic phase.
        alpha: The weight α of the normalized force.
        eps: The width ε of the sigmoid, relative to z.
        I0: The bias of the self-feedback.
        chaos: The value of s at which the chaotic phase ends. Then y takes L-BFGS steps from c, with backtracking.
        progress: The elapsed fraction s of the run.
    """

    broadcasts: ClassVar[bool] = True
    auxiliary_leaves: ClassVar[tuple[str, ...]] = ("amplitude",)

    z0: Parameter = parameter(1.5, NON_NEGATIVE)
    fade: Parameter = parameter(0.3, POSITIVE)
    alpha: Parameter = parameter(0.1, NON_NEGATIVE)
    eps: Parameter = parameter(0.02, POSITIVE)
    I0: Parameter = parameter(0.56)
    chaos: Parameter = parameter(0.4, FRACTION)
    progress: Parameter = parameter(Linear(0.0, 1.0), FRACTION)

    def prepare(self, problem: Problem | None) -> BoxEncoding:
        return require_function(self, problem).encode()

    def default_steps(self, data: BoxEncoding) -> int:
        return int(self.steps or 150)

    def patience(self, data: BoxEncoding) -> int:
        """Return the number of rounds without improvement after which the planned search ends."""
        return 6 + min(data.neurons[0], 30)

    def init(self, key: PRNGKeyArray, data: BoxEncoding) -> DescentState:
        """Return a uniform state. Within wide bounds, half of the states are at log-uniform distances from 0."""
        y = 0.5 + sample_neuron_noise(key, data) / 2
        y = data.contract_outputs(y, exponent=sample_uniform(jax.random.fold_in(key, 1), ()))
        return _build_state(y, jnp.ones_like(y))

    def reheat(self, random: np.random.Generator, points: np.ndarray, data: BoxEncoding) -> tuple[Self, DescentState]:
        """Return this network and a state near each row of `points`, in which a random subset of neurons is chaotic."""
        count, n = points.shape
        samples = random.random((count, n))
        probability = float(n) ** -random.uniform(0, 2, (count, 1))  # often selects one neuron, sometimes a majority
        is_chaotic = (samples < probability) | (samples == samples.min(1, keepdims=True))
        amplitude = is_chaotic * 0.1 ** (random.random((count, 1)) ** 2)
        y = data.to_outputs(points)
        amplitude[:4] = 0  # these restarts only continue the descent
        return self, _build_state(y + amplitude * random.uniform(-0.5, 0.5, y.shape), amplitude)

    def outputs(self, t: ScalarLike, state: DescentState, data: BoxEncoding) -> Vector:
        return jnp.clip(state.y, 0, 1)

    def decode(self, state: DescentState, x: Vector, data: BoxEncoding) -> Vector:
        return data.decode(state.best_x)

    def total_energy(self, t: ScalarLike, state: DescentState, x: Vector, data: BoxEncoding) -> Scalars:
        return data.compute_cost(data.decode(x))

    def step(self, t: ScalarLike, state: DescentState, x: Vector, data: BoxEncoding) -> DescentState:
        value, force = compute_value_and_force(x, data)
        limit = jnp.finfo(x.dtype).max * 1e-6  # so that sums stay finite
        value, force = jnp.clip(value, -limit, limit), jnp.clip(force, -limit, limit)
        is_best = (state.has_best == 0) | (value <= state.best_value)
        new = state._replace(
            best_x=jnp.where(is_best, x, state.best_x),
            best_value=jnp.where(is_best, value, state.best_value),
            has_best=jnp.ones_like(value),
            force=jnp.where(is_best, force, state.force),
        )
        is_chaotic = self.progress < self.chaos
        return lax.cond(is_chaotic, lambda: self._step_chaotic(new, force), lambda: _step_lbfgs(state, new, is_best))

    def _step_chaotic(self, state: DescentState, force: Vector) -> DescentState:
        z = self.z0 * self.fade ** (self.progress / (self.chaos + _TINY)) * state.amplitude
        feedback = jax.nn.sigmoid((state.y - state.best_x) / (self.eps * z + _TINY)) - self.I0
        drive = self.alpha * force / prepend_axes(_compute_norm(force), force)
        return state._replace(y=state.y + z * (drive - feedback))


def _build_state(y: AnyArray, amplitude: AnyArray) -> DescentState:
    """Return the initial state at `y`, which is one JAX vector or a NumPy batch with the restarts on the first axis."""
    y, amplitude = cast(Array, y), cast(Array, amplitude)
    zero, force = 0 * y[..., 0], 0 * y
    secants = (Secant(0 * y, 0 * y, 0 * zero),) * _HISTORY_LENGTH
    return DescentState(y, amplitude, y, zero, zero, force, zero, zero, secants)


def _step_lbfgs(old: DescentState, state: DescentState, is_best: Bool[Array, "..."]) -> DescentState:
    """Take a projected L-BFGS step from `state.best_x`. Where `is_best` is false, retry the last step at ¼ the size.

    Unlike Optax's L-BFGS, this broadcasts over restarts, each of which accepts or rejects its steps independently.
    """
    is_at_bound = ((state.best_x <= 0) & (state.force <= 0)) | ((state.best_x >= 1) & (state.force >= 0))
    force, dg = (jnp.where(is_at_bound, 0, vector) for vector in (state.force, old.force - state.force))
    dx, has_started = state.best_x - old.best_x, old.step_size > 0
    curvature = _compute_dot(dx, dg)
    is_convex = has_started & (curvature > _get_min_magnitude(curvature))
    shifted = (Secant(dx, dg, 1 / jnp.where(is_convex, curvature, 1)), *state.secants[:-1])
    secants = jax.tree.map(lambda a, b: jnp.where(is_convex, a, b), shifted, state.secants)
    gamma = jnp.where(has_started, state.gamma, 1e-3 / _compute_norm(force))
    dg_norm = jnp.where(is_convex, _compute_norm(dg), 1)  # the mask prevents 0/0 in the gradient of this step
    gamma = jnp.where(is_convex, curvature / dg_norm / dg_norm, gamma)
    step_size = jnp.where(is_best, jnp.minimum(3 * state.step_size, 1e6), state.step_size / 4 + _TINY)
    step_size = jnp.where(is_convex | ~has_started, 1, step_size)
    direction = jnp.where(is_at_bound, 0, _apply_inverse_hessian(force, secants, gamma))
    y = state.best_x + prepend_axes(step_size / jnp.maximum(4 * _compute_norm(direction), 1), direction) * direction
    return state._replace(y=y, gamma=gamma, step_size=step_size, secants=secants)


def _apply_inverse_hessian(q: Vector, secants: tuple[Secant, ...], gamma: Scalars) -> Vector:
    """Multiply `q` by the L-BFGS estimate of the inverse Hessian, with the two-loop recursion."""
    alphas = []
    for dx, dg, rho in secants:
        alphas.append(rho * _compute_dot(dx, q))
        q -= prepend_axes(alphas[-1], q) * dg
    r = prepend_axes(gamma, q) * q
    for (dx, dg, rho), alpha in zip(secants[::-1], alphas[::-1], strict=True):
        r += prepend_axes(alpha - rho * _compute_dot(dg, r), r) * dx
    return r


def _compute_dot(a: Vector, b: Vector) -> Scalars:
    """Return the dot product along the first axis, which is one value for each restart."""
    return (a * b).sum(0)


def _compute_norm(vector: Vector) -> Scalars:
    """Return the Euclidean norm along the first axis, regularized to be positive and scaled to prevent overflow."""
    scale = lax.stop_gradient(abs(vector)).sum(0) + _get_min_magnitude(vector)
    scaled = vector / prepend_axes(scale, vector)
    return scale * jnp.sqrt(_compute_dot(scaled, scaled) + 1e-12)


def _get_min_magnitude(like: Array) -> float:
    """Return the smallest magnitude that is a safe divisor in the dtype of `like`."""
    return float(jnp.finfo(like.dtype).tiny) * 1e8

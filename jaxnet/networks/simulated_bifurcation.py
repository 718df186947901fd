"""The simulated bifurcation network."""

from typing import ClassVar, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, Scalar, ScalarLike

from jaxnet.core.arrays import AnyArray, append_axes, get_namespace, is_traced, prepend_axes
from jaxnet.core.linalg import estimate_spectral_radius, sum_leading_axes
from jaxnet.core.network import Map, sample_uniform
from jaxnet.core.parameters import FRACTION, POSITIVE, Parameter, parameter
from jaxnet.core.problem import Problem
from jaxnet.core.schedules import Linear
from jaxnet.energies.spins import require_spin_problem
from jaxnet.problems.matrices import sum_magnitudes
from jaxnet.problems.spin.couplings import DenseCouplings, SpinOutputs
from jaxnet.problems.spin.encoding import SpinEncoding
from jaxnet.validation import check_choice


class Oscillators(NamedTuple):
    x: Float[AnyArray, "n ..."]  # positions
    y: Float[AnyArray, "n ..."]  # momenta


class DampedSpinEncoding(SpinEncoding):
    """The `data` of `SimulatedBifurcation`: an encoding whose uniform mode is damped if nearly all of W is negative."""

    damping: Float[AnyArray, " n"]  # the fraction of the sum of all local fields that is subtracted from each one
    max_eigenvalue: Scalar  # of −W after damping, and at least 2σ

    def __init__(self, encoding: SpinEncoding, power_iterations: int = 20) -> None:
        encoding.copy_fields_to(self)
        W, sigma = encoding.weights.to_host_matrix(), encoding.field_scale
        xp, sums = get_namespace(W), -W.sum(1)
        is_stiff = sums.sum() > 0.8 * sum_magnitudes(W)  # if so, the uniform mode would limit the step size
        self.damping = xp.where(is_stiff, 0.8 * sums / xp.where(is_stiff, sums.sum(), 1), 0)

        def multiply(vector: Array) -> Array:  # the shift by 2σ gives the top eigenvalue the largest magnitude
            fields = -(W @ vector)
            return fields - self.damping * fields.sum() + 2 * sigma * vector

        initial = 1 + xp.cos(xp.arange(len(sums)) ** 2.0)
        radius = estimate_spectral_radius(multiply, initial, power_iterations, lambda v: v @ v, xp)
        self.max_eigenvalue = xp.asarray(xp.maximum(radius - 2 * sigma, 2 * sigma))


class SimulatedBifurcation(Map):
    """Oscillators between inelastic walls at ±1, whose restoring force decays until each one stays at a wall.

        y ← y + dt·[c·(W·f(x) − θ) − (1 − s)·x],    x ← x + dt·y,    at a wall: y ← 0

    The state is the positions `x` and the momenta `y`, each of shape (n,).

    Goto and others, "High-performance combinatorial optimization based on classical mechanics" (2021).

    Args:
        form: `"discrete"`, in which f is the sign, or `"ballistic"`, in which f(x) = x and θ is scaled by the mean |x|.
            The ballistic form finds a good solution sooner, but seldom the optimum.
        gain: The coupling strength c in units of 1/σ, where σ = √(Σ w²/n).
        pace: The relative step size: dt = min(1.25, 2·pace/√(1 + c·λ)), where λ is the largest eigenvalue of −W.
        progress: The elapsed fraction s of the run.
    """

    broadcasts: ClassVar[bool] = True

    form: str = eqx.field(default="discrete", static=True)
    gain: Parameter = parameter(0.5, POSITIVE)
    pace: Parameter = parameter(0.85, POSITIVE)
    progress: Parameter = parameter(Linear(0.0, 1.0), FRACTION)

    def __check_init__(self) -> None:
        check_choice("form", self.form, ("discrete", "ballistic"))

    def prepare(self, problem: Problem | None) -> DampedSpinEncoding:
        spins = require_spin_problem(self, problem)
        # The only outlying eigenvalue of a glass is that of its mean, whose eigenvector is close to the initial one.
        iterations = 4 if not is_traced(spins) and spins.is_large_and_dense and spins.is_dense_glass else 20
        return spins.memoize("damped_encoding", lambda: DampedSpinEncoding(spins.encode(), iterations))

    def init(self, key: PRNGKeyArray, data: SpinEncoding) -> Oscillators:
        return Oscillators(*(0.1 * sample_uniform(key, (2, *data.neurons))))

    def outputs(self, t: ScalarLike, state: Oscillators, data: SpinEncoding) -> Float[AnyArray, "n ..."]:
        return jnp.where(state.x > 0, 1, -jnp.ones_like(state.x)) if self.form == "discrete" else state.x

    def step(self, t: ScalarLike, state: Oscillators, x: SpinOutputs, data: DampedSpinEncoding) -> Oscillators:
        c = self.gain / data.field_scale
        dt = jnp.minimum(1.25, 2 * self.pace / jnp.sqrt(1 + c * data.max_eigenvalue))
        use_integers = self.form == "discrete" and isinstance(data.weights, DenseCouplings)
        fields = data.weights.compute_product(x.astype(jnp.int8) if use_integers else x)
        mean_magnitude = 1 if self.form == "discrete" else sum_leading_axes(abs(x), 1) / len(x)
        damping = append_axes(data.damping, x) * prepend_axes(sum_leading_axes(fields, 1), x)
        fields -= damping + append_axes(data.thresholds, x) * prepend_axes(mean_magnitude, x)
        y = state.y + dt * c * fields - dt * (1 - self.progress) * state.x
        next_x = state.x + dt * y
        return Oscillators(jnp.clip(next_x, -1, 1), jnp.where(abs(next_x) > 1, 0, y))

    def total_energy(self, t: ScalarLike, state: Oscillators, x: SpinOutputs, data: SpinEncoding) -> Array:
        return data.compute_energy(x)

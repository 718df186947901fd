"""The Potts network: mean-field annealing of a permutation."""

from typing import ClassVar, NamedTuple, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, ScalarLike

from jaxnet.core.arrays import AnyArray, append_axes, prepend_axes
from jaxnet.core.network import Map, sample_neuron_noise
from jaxnet.core.parameters import FRACTION, NON_NEGATIVE, POSITIVE, Parameter, parameter
from jaxnet.core.problem import Problem
from jaxnet.core.schedules import Linear
from jaxnet.energies.tours import TourEnergy, require_tsp
from jaxnet.networks.permutation.scaled_grids import ScaledAssignmentGrid, ScaledTourGrid
from jaxnet.problems.permutation import GridOutputs, to_permutation_matrix
from jaxnet.problems.qap import QAP

Grid = ScaledTourGrid | ScaledAssignmentGrid


class PottsState(NamedTuple):
    u: Float[Array, "cities positions ..."]
    multiplier: Float[Array, "cities ..."]
    bias: Float[Array, "cities positions ..."]  # b, this restart's constant random field
    jitter_noise: Float[Array, "..."]  # this restart's constant offset of ln T0, in units of `jitter`


class PottsNetwork(Map):
    """One softmax neuron for each position of a tour, annealed from the problem's critical temperature Tc.

        x = softmax over cities of u/T,    T = T1·(T0·Tc/T1)^(1 − s),    r_i = T·(Σ_j x[i, j] − 1)
        h = −Σ_m (d[i, m]·x[m, j+1] + d[m, i]·x[m, j−1]) − A·r − m + (gain·T + z·g)·x + disorder·T·(1 − s)·b
        u ← k·u + (1 − k)·h,    m ← m + σ·r
        z = z0 + (z1 − z0)·s + hardening·s¹²,    d[i, i] = (c0 + (c1 − c0)·s)·g_i,    g_i = spacing_i^locality

    u and x have shape (cities, positions). A city's spacing is its mean distance to its three nearest neighbors, and
    the mean spacing is the unit of d. On a `QAP`, positions are facilities, cities are locations, and the gradient of
    the cost replaces the sum over m.

    After Peterson and Söderberg, "A new method for mapping optimization problems onto neural networks" (1989).

    Args:
        T0: The initial temperature, in units of Tc.
        T1: The final temperature.
        z0: The initial self-feedback.
        z1: The final self-feedback, without `hardening`.
        hardening: The additional self-feedback that saturates the outputs at the end of the run.
        gain: The self-feedback that is proportional to T.
        c0: The initial cost of one city at two consecutive positions.
        c1: The final value of that cost.
        k: The damping factor of the potentials u.
        sigma: The step size σ of the Lagrange multipliers m of the row constraints.
        A: The penalty weight of the row constraints.
        locality: The exponent of the spacing in g.
        disorder: The weight of each restart's random field b, which keeps restarts from converging to the same tour.
        jitter: The standard deviation of ln T0 over the restarts, for the same purpose.
        progress: The elapsed fraction s of the run.
    """

    broadcasts: ClassVar[bool] = True
    auxiliary_leaves: ClassVar[tuple[str, ...]] = ("bias", "jitter_noise")

    # Fitted on generated problems by `python -m benchmarks.fit_potts`.
    T0: Parameter = parameter(0.91, POSITIVE)
    T1: Parameter = parameter(0.12, POSITIVE)
    z0: Parameter = parameter(0.29)
    z1: Parameter = parameter(-0.09)
    hardening: Parameter = parameter(2.28)
    gain: Parameter = parameter(0.92)
    c0: Parameter = parameter(-0.35)
    c1: Parameter = parameter(1.13)
    k: Parameter = parameter(0.48, FRACTION)
    sigma: Parameter = parameter(1.0, NON_NEGATIVE)
    A: Parameter = parameter(3.83, NON_NEGATIVE)
    locality: Parameter = parameter(1.74)
    disorder: Parameter = parameter(0.05, NON_NEGATIVE)
    jitter: Parameter = parameter(0.1, NON_NEGATIVE)
    progress: Parameter = parameter(Linear(0.0, 1.0), FRACTION)

    def prepare(self, problem: Problem | None) -> Grid:
        return ScaledAssignmentGrid(problem) if isinstance(problem, QAP) else ScaledTourGrid(require_tsp(self, problem))

    def default_steps(self, data: Grid) -> int:
        return int(self.steps or max(12 * data.n, 200))

    def init(self, key: PRNGKeyArray, data: Grid) -> PottsState:
        bias = sample_neuron_noise(key, data)
        return _build_state(bias, bias)

    def reheat(self, random: np.random.Generator, tours: np.ndarray, data: Grid) -> tuple[Self, PottsState]:
        """Return a network with a lower initial temperature and more `disorder`, and a state at each row of `tours`."""
        start = self.at(0.0, data)
        initial, final = float(start.T0 * data.critical_temperature), float(start.T1)
        temperature = final * (initial / final) ** random.uniform(0.3, 0.7)
        network = self.replace(T0=temperature / data.critical_temperature, disorder=1.0, jitter=0.2)
        bias = 2 * random.random((len(tours), *data.neurons), np.float32) - 1
        return network, _build_state(np.float32(7 * temperature) * to_permutation_matrix(tours), bias)

    def compute_temperature(self, state: PottsState, data: Grid) -> Float[Array, "..."]:
        log_ratio = jnp.log(self.T0 * data.critical_temperature / self.T1) + self.jitter * state.jitter_noise
        return self.T1 * jnp.exp(log_ratio * (1 - self.progress))

    def outputs(self, t: ScalarLike, state: PottsState, data: Grid) -> GridOutputs:
        shifted = state.u - jax.lax.stop_gradient(state.u).max(0, keepdims=True)
        weights = jnp.exp(shifted * prepend_axes(1 / self.compute_temperature(state, data), shifted))
        return weights * prepend_axes(1 / weights.sum(0), weights)

    def step(self, t: ScalarLike, state: PottsState, x: GridOutputs, data: Grid) -> PottsState:
        s, T = self.progress, self.compute_temperature(state, data)
        g = jnp.asarray(data.spacing) ** self.locality
        row_sums, gradient = data.compute_gradient(x, (self.c0 + (self.c1 - self.c0) * s) * g)
        z = self.z0 + (self.z1 - self.z0) * s + self.hardening * s**12
        r = prepend_axes(T, row_sums) * (row_sums - 1)
        gain, disorder = prepend_axes(self.gain * T, x), prepend_axes(self.disorder * T * (1 - s), x)
        self_input = (gain + append_axes(z * g, x)) * x + disorder * state.bias
        h = self_input - (self.A * r + state.multiplier)[:, None] - gradient
        u = self.k * state.u + (1 - self.k) * h
        return state._replace(u=u, multiplier=state.multiplier + self.sigma * r)

    def total_energy(self, t: ScalarLike, state: PottsState, x: GridOutputs, data: Grid) -> Float[Array, "..."]:
        """Return `TourEnergy`, or the relaxed cost of a QAP. It is a diagnostic: the network does not descend it."""
        return TourEnergy().value(x, data) if isinstance(data, ScaledTourGrid) else data.compute_relaxed_cost(x)


def _build_state(u: AnyArray, bias: AnyArray) -> PottsState:
    """Return the initial state. One entry of `bias` is reused as the jitter, to avoid compiling a second generator."""
    bias = cast(Array, bias)
    return PottsState(cast(Array, u), 0 * bias[..., 0], bias, 3**0.5 * bias[..., 0, 0])

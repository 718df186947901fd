"""The chaotic swap network, for quadratic assignment."""

from typing import ClassVar, NamedTuple, Self, cast

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray, UInt32

from jaxnet.backend.cpu_fusion import read_element, read_row, replace_row, run_index_loop
from jaxnet.core.arrays import AnyArray, get_namespace
from jaxnet.core.network import sample_uniform
from jaxnet.core.parameters import FRACTION, NON_NEGATIVE, Parameter, parameter
from jaxnet.core.problem import Problem
from jaxnet.networks.permutation.refractory import MIN_GAIN, RefractoryNetwork
from jaxnet.networks.permutation.scaled_grids import ScaledAssignmentGrid as Grid
from jaxnet.problems.qap import QAP
from jaxnet.validation import InputError

_RECOVERY = 0.25  # added to ζ after a sweep in which no neuron fired, because such a state would otherwise persist


class SwapState(NamedTuple):
    locations: UInt32[Array, "n ..."]  # the permutation p
    gradient: Float[Array, "facilities locations ..."]  # of the cost, at p
    refractory: Float[Array, "facilities locations ..."]  # ζ
    x: Float[Array, "n ..."]


class SwapNetwork(RefractoryNetwork):
    """One chaotic neuron for each facility and location, which swaps the facility into that location when it fires.

        y_i = max over j of (gain(i, j)/T + ζ[i, p_j] + ζ[j, p_i]) + 1
        if y_i > 0:  x_i = 1/(1 + exp(−y_i/ε)),  subtract α·x_i from ζ[i, p_i] and ζ[j, p_j],  and swap p_i and p_j

    The locations p and x have shape (n,), the refractoriness ζ has (n, n), and a step is a sweep over the facilities i.

    This is jaxnet's variant of Hasegawa, Ikeguchi, Aihara and Itoh, "A novel chaotic search for quadratic assignment
    problems" (2002).

    Args:
        temperature: T, in units of a third of the standard deviation of the cost's gradient at a random assignment.
        alpha: The refractory increment α.
        k: The factor by which ζ decays after each sweep. If no neuron fired, ζ increases by ¼ instead.
        eps: The width ε of the sigmoid.
        progress: The elapsed fraction of the run. From 0.9 on, T is 0.
    """

    broadcasts: ClassVar[bool] = True
    auxiliary_leaves: ClassVar[tuple[str, ...]] = ("gradient",)  # a function of the permutation

    # Fitted on generated problems. `python -m benchmarks.fit_moves` continues the search from these values.
    temperature: Parameter = parameter(1.0, NON_NEGATIVE)
    k: Parameter = parameter(0.8, FRACTION)

    def prepare(self, problem: Problem | None) -> Grid:
        if not isinstance(problem, QAP):
            hint = "Omit `network` to use the default for this problem."
            raise InputError(f"`problem` must be a QAP for SwapNetwork, but has type {type(problem).__name__}. {hint}")
        return Grid(problem)

    def init(self, key: PRNGKeyArray, data: Grid) -> SwapState:
        noise = (sample_uniform(key, data.neurons) + 1) / 2
        return self.build_state(jnp.argsort(noise[0]), noise, data)

    def build_state(self, permutation: AnyArray, noise: AnyArray, data: Grid) -> SwapState:
        xp, p, noise = get_namespace(permutation, noise, data), cast(Array, permutation), cast(Array, noise)
        A, B = xp.asarray(data.A), xp.asarray(data.B)
        gradient = xp.einsum("ik,...kl->...il", A, B.T[p], optimize=True) + data.C.T
        gradient += xp.einsum("ki,...kl->...il", A, B[p], optimize=True)
        return SwapState(p.astype(np.uint32), gradient, -noise, 0 * noise[..., 0])

    def reheat(self, random: np.random.Generator, orders: np.ndarray, data: Grid) -> tuple[Self, SwapState]:
        """Return this network at a random ⅓ to 3 times its temperature, and a state at each permutation in `orders`."""
        noise = random.random((len(orders), *data.neurons))
        return self._scale_temperature(3 ** random.uniform(-1, 1)), self.build_state(orders, noise, data)

    def run_sweep(self, state: SwapState, data: Grid) -> SwapState:
        A, B, T = jnp.asarray(data.A), jnp.asarray(data.B), self._get_temperature()
        facilities = jnp.arange(data.n, dtype=jnp.uint32)
        At, Bt, A_symmetric, B_symmetric = A.T, B.T, A + A.T, B + B.T

        def gather(array: Array, *indices: Array) -> Array:
            return array.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)

        def update_facility(i: Array, state: SwapState) -> SwapState:
            p, G, refractory, _ = state
            p_i = read_element(p, i)
            gains = read_element(G, i, p_i) + gather(G, facilities, p) - gather(G, i, p) - gather(G, facilities, p_i)
            gains -= read_row(A_symmetric, i) * gather(B_symmetric, p_i, p)
            scores = gains + T * (1 + gather(refractory, i, p) + gather(refractory, facilities, p_i))
            scores = jnp.where(facilities == i, -jnp.inf, scores)
            j = jnp.where(scores == (best_score := scores.max()), facilities, np.uint32(data.n - 1)).min()
            p_j = read_element(p, j)

            def fire_neuron(_: Array, state: SwapState) -> SwapState:
                p, G, refractory, x = state
                output = self._compute_output(best_score, T)
                G += jnp.outer(read_row(At, i) - read_row(At, j), read_row(Bt, p_j) - read_row(Bt, p_i))
                G += jnp.outer(read_row(A, i) - read_row(A, j), read_row(B, p_j) - read_row(B, p_i))
                for index in ((i, p_i), (j, p_j)):
                    value = read_element(refractory, *index) - self.alpha * output
                    refractory = lax.dynamic_update_slice(refractory, value.reshape(1, 1), index)
                return SwapState(replace_row(replace_row(p, i, p_j), j, p_i), G, refractory, replace_row(x, i, output))

            return lax.fori_loop(0, (best_score > MIN_GAIN).astype(int), fire_neuron, state)

        state = run_index_loop(data.n, update_facility, state._replace(x=jnp.zeros_like(state.x)))
        refractory = jnp.where(state.x.any(), self.k * state.refractory, state.refractory + _RECOVERY)
        return state._replace(refractory=refractory)

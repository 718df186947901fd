"""One step of any network, for one restart or for a batch on a trailing axis."""

import functools
from collections.abc import Callable
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jaxtyping import PyTree, Scalar, ScalarLike

from jaxnet.core.arrays import get_float_dtype
from jaxnet.core.integrators import compute_rk4_stages
from jaxnet.core.network import Data, Flow, Network, Outputs, State, StateWithOutputs, prepare_stages
from jaxnet.core.network_flags import declares_noise, map_restarts
from jaxnet.core.noise import NoiseKey
from jaxnet.core.noise_increments import Noise, add_noise, broadcast_amplitude, sample_scaled_noise
from jaxnet.core.update_orders import UPDATE_ORDERS


class RunContext(NamedTuple):
    """The constants of a run, with the methods that step and evaluate its network."""

    network: Network
    data: Data
    steps: ScalarLike
    update: str = "synchronous"
    is_vmapped: bool = False  # whether the restart axis needs `vmap`, because the network does not broadcast over it
    frozen_step: ScalarLike | None = None  # if set, t and the schedules keep their values at this step

    def map_over_restarts(self, function: Callable[..., PyTree]) -> Callable[..., PyTree]:
        """Vectorize `function` over a trailing restart axis if `is_vmapped` is set, and otherwise return it."""
        return functools.partial(map_restarts, self.network, function) if self.is_vmapped else function

    def get_network_and_time(self, step: ScalarLike, state: State) -> tuple[Network, Scalar]:
        """Return the network with its schedules evaluated at `step`, and the time t, in the precision of `state`."""
        step, steps = self._cast_steps(step if self.frozen_step is None else self.frozen_step, state)
        return self.network.at(jnp.minimum(step / steps, 1), self.data), self.network.time(step, steps)

    def get_elapsed_time(self, step: ScalarLike, state: State) -> Scalar:
        """Return the time from step 0 to `step`. Unlike t, it is neither stretched nor held by `frozen_step`."""
        network = self.network if self.frozen_step is None else self.get_network_and_time(step, state)[0]
        step, steps = self._cast_steps(step, state)
        return step if network.get_anneal_span() else network.time(step, steps)

    def attach_outputs(self, step: ScalarLike, state: State) -> StateWithOutputs:
        """Compute the outputs of `state` at `step`, and return both."""
        network, t = self.get_network_and_time(step, state)
        compute_outputs = self.map_over_restarts(lambda state: network.outputs(t, state, self.data))
        return StateWithOutputs(state, compute_outputs(state))

    def compute_next_state(self, step: ScalarLike, current: StateWithOutputs, noise: Noise = None) -> State:
        """Return the state at `step + 1`, using the update order `update`. Without `noise`, the step is the drift."""
        network, t = self.get_network_and_time(step, current.state)
        if not isinstance(network, Flow) or network.method == "euler":
            update = functools.partial(UPDATE_ORDERS[self.update], network, t, self.data)
            return self.map_over_restarts(update)(current, noise)
        # With half of the noise on each side of the step, a linear flow's stationary variance has an error of O(dt²).
        within, half = self._bind_stage_flow(step, current.state), jax.tree.map(lambda leaf: leaf / 2, noise)
        current = current if noise is None else self.attach_outputs(step, add_noise(current.state, half))
        integrate = self.map_over_restarts(lambda state, x: network.integrate(t, state, x, self.data, within))
        return add_noise(integrate(*current), half)

    def compute_noise_scales(self, step: ScalarLike, current: StateWithOutputs) -> Noise:
        """Return the factors of ξ at `step`, which are σ for a map and σ·√dt for a flow, or None without noise."""
        if not declares_noise(self.network):
            return None
        network, t = self.get_network_and_time(step, current.state)

        def compute_scales(state: State, x: Outputs) -> Noise:
            amplitudes = broadcast_amplitude(network, network.noise_amplitude(t, state, x, self.data), state)
            if isinstance(network, Flow):
                return jax.tree.map(lambda leaf: leaf * jnp.sqrt(network.dt).astype(leaf.dtype), amplitudes)
            return amplitudes

        return self.map_over_restarts(compute_scales)(*current)

    def sample_noise(self, key: NoiseKey | None, step: ScalarLike, current: StateWithOutputs) -> Noise:
        """Return the increments of `step` for the restart of `key`, or for a batch of restarts and keys."""
        if key is None:
            return None
        scales = self._replace(is_vmapped=key.ndim > 1).compute_noise_scales(step, current)
        return sample_scaled_noise(self.network, scales, key, step, current.state)

    def compute_rk4_stages(self, step: ScalarLike, current: StateWithOutputs) -> tuple[Scalar, tuple[State, ...]]:
        """Return a flow's dt, and the four RK4 stage derivatives of its dynamical variables at `step`."""
        network, t = self.get_network_and_time(step, current.state)
        flow, within = cast(Flow, network), self._bind_stage_flow(step, current.state)
        return flow.dt, compute_rk4_stages(*prepare_stages(flow, t, *current, self.data, within), flow.dt)

    def _cast_steps(self, step: ScalarLike, state: State) -> tuple[Scalar, Scalar]:
        """Return `step` and `max(steps, 1)` in the float type of `state`."""
        dtype = get_float_dtype(state)
        return jnp.asarray(step, dtype), jnp.maximum(jnp.asarray(self.steps, dtype), 1)

    def _bind_stage_flow(self, step: ScalarLike, state: State) -> Callable[[float], Flow]:
        """Return a function that maps a fraction of `step` to the flow with its schedules evaluated there."""
        return lambda fraction: cast(Flow, self.get_network_and_time(step + fraction, state)[0])


def compute_initial_noise_scales(network: Network, data: Data, state: State) -> Noise:
    """Return the noise scales of one restart at step 0. They are None if and only if the network has no noise."""
    run = RunContext(network, data, 1)
    return run.compute_noise_scales(0, run.attach_outputs(0, state))

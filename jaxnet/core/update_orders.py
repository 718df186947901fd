"""The update orders of a map or an Euler step: synchronous, block and serial."""

import contextlib
import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Scalar, ScalarLike

from jaxnet.core.arrays import append_axes
from jaxnet.core.capabilities import HasNeuronShape, HasUpdateOrder, SupportsBlockUpdate, SupportsSerialUpdate
from jaxnet.core.fast_paths.single_neuron import (
    CouplingError,
    NeuronIndex,
    NeuronValue,
    evaluate_at_neuron,
    set_entry,
)
from jaxnet.core.network import Data, Flow, Network, State, StateWithOutputs
from jaxnet.core.network_flags import can_infer_capability, declares_capability
from jaxnet.core.noise_increments import Noise, add_noise
from jaxnet.validation import InputError, check_choice


def check_update(network: Network, update: str) -> None:
    """Raise an `InputError` unless `update` is an update order that `network` supports."""
    check_choice("update", update, UPDATE_ORDERS)
    if update != "synchronous" and network.sweeps:
        hint = " Set the network's `order` instead." if isinstance(network, HasUpdateOrder) else ""
        name = type(network).__name__
        raise InputError(f"`update` must be omitted for {name}, which has its own order, but is {update!r}.{hint}")
    if update != "synchronous" and isinstance(network, Flow) and network.method != "euler":
        hint = "Use network.replace(method='euler')."
        raise InputError(f"`update` must be 'synchronous' with method={network.method!r}, but is {update!r}. {hint}")


def _update_synchronously(network: Network, t: Scalar, data: Data, current: StateWithOutputs, noise: Noise) -> State:
    return add_noise(network.next_state(t, *current, data), noise)


def _update_blocks(network: Network, t: Scalar, data: Data, current: StateWithOutputs, noise: Noise) -> State:
    """Update the encoding's blocks in sequence. The default blocks are the even and the odd neurons."""
    groups = data.groups() if isinstance(data, SupportsBlockUpdate) else _get_neuron_indices(current, data) % 2
    return _update_groups(network, t, data, current, noise, groups)


def _update_serially(network: Network, t: Scalar, data: Data, current: StateWithOutputs, noise: Noise) -> State:
    """Update one neuron at a time, in row-major order. Unless the network is neuronwise, each costs a full step."""
    flat_indices = _get_neuron_indices(current, data)
    indices = tuple(jnp.asarray(axis.ravel(), jnp.uint32) for axis in np.indices(flat_indices.shape))
    if isinstance(data, SupportsSerialUpdate):
        if declares_capability(network, "neuronwise") and eqx.is_array(current.state):
            return _sweep_declared_neurons(network, t, data, current, noise, indices)
        if can_infer_capability(network, "neuronwise"):
            with contextlib.suppress(CouplingError):
                return _sweep_traced_neurons(network, t, data, current, noise, indices)
    return _update_groups(network, t, data, current, noise, flat_indices)


def _sweep_declared_neurons(
    network: Network, t: Scalar, data: Data, current: StateWithOutputs, noise: Noise, indices: NeuronIndex
) -> State:
    """Do a serial sweep by calling the methods of a `neuronwise` network with the values of one neuron."""

    def update_neuron(current: StateWithOutputs, index: NeuronIndex) -> tuple[StateWithOutputs, None]:
        state, x = current
        value = network.next_state(t, state[index], x[index], data.around(x, index))
        value = value if noise is None else value + noise[index]
        return StateWithOutputs(state.at[index].set(value), x.at[index].set(network.outputs(t, value, data))), None

    return lax.scan(update_neuron, current, indices)[0].state


def _sweep_traced_neurons(
    network: Network, t: Scalar, data: Data, current: StateWithOutputs, noise: Noise, indices: NeuronIndex
) -> State:
    """Do a serial sweep by evaluating the jaxpr of a step at each neuron.

    It raises a `CouplingError` if a neuron reads the force on another one, or an output reads another neuron's state.
    """
    shape, structure = current.x.shape, jax.tree.structure(current.state)
    if any(leaf.shape != shape for leaf in jax.tree.leaves(current.state)):
        # The leaves without an entry for each neuron change only with the first neuron, which takes a full step.
        current = _update_group(network, t, data, current, noise, _get_neuron_indices(current, data), 0)
        indices = tuple(axis[1:] for axis in indices)

    def update_neuron(current: StateWithOutputs, index: NeuronIndex) -> tuple[StateWithOutputs, None]:
        take_step = functools.partial(_update_synchronously, network, t, data)
        values = list(map(NeuronValue, jax.tree.leaves((current, noise))))
        entries = evaluate_at_neuron(take_step, (current, noise), values, shape, index)
        pairs = list(zip(jax.tree.leaves(current.state), entries, strict=True))
        values = [NeuronValue(leaf) if entry is None else NeuronValue(None, entry) for leaf, entry in pairs]
        (x,) = evaluate_at_neuron(lambda state: network.outputs(t, state, data), (current.state,), values, shape, index)
        leaves = [leaf if entry is None else set_entry(leaf, index, entry) for leaf, entry in [*pairs, (current.x, x)]]
        return StateWithOutputs(jax.tree.unflatten(structure, leaves[:-1]), leaves[-1]), None

    return lax.scan(update_neuron, current, indices)[0].state


def _get_neuron_indices(current: StateWithOutputs, data: Data) -> np.ndarray:
    """Return the row-major index of each neuron, in the shape of one restart's outputs."""
    has_neuron_shape = isinstance(data, HasNeuronShape) and current.x.shape[: len(data.neurons)] == data.neurons
    shape = data.neurons if has_neuron_shape else current.x.shape[:1]
    return np.arange(np.prod(shape)).reshape(shape)


def _update_groups(
    network: Network, t: Scalar, data: Data, current: StateWithOutputs, noise: Noise, groups: np.ndarray
) -> State:
    """Do one block Gauss-Seidel sweep, as one masked step for each group. `groups` has each neuron's group index."""

    def update_group(current: StateWithOutputs, group: Scalar) -> tuple[StateWithOutputs, None]:
        return _update_group(network, t, data, current, noise, groups, group), None

    return lax.scan(update_group, current, jnp.arange(groups.max() + 1))[0].state


def _update_group(
    network: Network,
    t: Scalar,
    data: Data,
    current: StateWithOutputs,
    noise: Noise,
    groups: np.ndarray,
    group: ScalarLike,
) -> StateWithOutputs:
    """Take a full step, and keep its result for the neurons whose entry of `groups` is `group`."""

    def select_leaf(new: Array, old: Array) -> Array:
        # A leaf without one entry for each neuron, such as a Lagrange multiplier, is updated once in each sweep.
        is_updated = groups == group if new.shape == current.x.shape else group == 0
        return jnp.where(append_axes(is_updated, new), new, old)

    state = jax.tree.map(select_leaf, _update_synchronously(network, t, data, current, noise), current.state)
    return StateWithOutputs(state, network.outputs(t, state, data))


UPDATE_ORDERS = {"synchronous": _update_synchronously, "block": _update_blocks, "serial": _update_serially}

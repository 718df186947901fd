"""The component checks and the convergence test that the chaotic and the continuous Hopfield network share."""

import functools
from collections.abc import Hashable, Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, ScalarLike

from jaxnet.core.energy import Energy
from jaxnet.core.linalg import sum_leading_axes
from jaxnet.core.network import Data, Network, State
from jaxnet.core.state_partition import partition_state, select_variables
from jaxnet.energies.spins import SpinEnergy
from jaxnet.networks.activations import NeuronArray, Tanh
from jaxnet.validation import InputError

EXTRAPOLATION_STEPS = 10_000
_TOLERANCE = 0.05  # on the distance from an output to the nearest integer


def check_components(energy: object, activation: object) -> None:
    """Raise an `InputError` unless `energy` and `activation` have valid types and are compatible."""
    if not isinstance(energy, Energy):
        hint = "Try jn.TourEnergy(), or jn.QuadraticEnergy(weights)."
        raise InputError(f"`energy` must be an Energy, but is {energy!r:.60}. {hint}")
    check_elementwise_function("activation", activation, "potential", "Try jn.Sigmoid(eps=0.02).")
    if isinstance(energy, SpinEnergy) and isinstance(activation, Tanh):
        raise InputError("`activation` must have outputs from 0 to 1 for SpinEnergy, but is Tanh. Use jn.ShiftedTanh.")


def check_elementwise_function(name: str, function: object, argument: str, hint: str) -> None:
    """Raise an `InputError` unless the setting `name` is a hashable `function`. `argument` describes its argument."""
    if not callable(function) or isinstance(function, type):
        raise InputError(f"`{name}` must be a function of one {argument}, but is {function!r}. {hint}")
    if not isinstance(function, Hashable):
        raise InputError(f"`{name}` must be hashable, but {function!r} is not. Derive its class from eqx.Module.")


def has_converged(network: Network, t: ScalarLike, state: State, data: Data) -> Bool[Array, "..."]:
    """Return whether all outputs are saturated, both in `state` and in a linear extrapolation of its variables.

    Constant outputs are not sufficient: the potential of a saturated neuron can drift back toward the threshold.
    """
    x, (variables, constants) = network.outputs(t, state, data), partition_state(network, state)
    next_variables = select_variables(variables, network.next_state(t, state, x, data))
    future = jax.tree.map(lambda y, next_y: y + EXTRAPOLATION_STEPS * (next_y - y), variables, next_variables)
    return is_saturated(x, [network.outputs(t, eqx.combine(future, constants), data)], data)


def is_saturated(x: NeuronArray, future_outputs: Sequence[NeuronArray], data: Data) -> Bool[Array, "..."]:
    """Return whether `x` and all `future_outputs` are near the same integers, which decode unambiguously."""
    rounded = x.round()
    distance = functools.reduce(jnp.maximum, [abs(outputs - rounded) for outputs in (x, *future_outputs)])
    unsaturated = jnp.where(distance < _TOLERANCE, 0, 1).astype(x.dtype)
    return (sum_leading_axes(unsaturated, len(data.neurons)) == 0) & data.is_unambiguous(rounded)

"""The continuous Hopfield network."""

import math

import equinox as eqx
import jax
from jaxtyping import Array, Bool, Float, PRNGKeyArray, ScalarLike

from jaxnet.core import parameters
from jaxnet.core.energy import Energy
from jaxnet.core.network import Data, Flow, sample_neuron_noise
from jaxnet.core.parameters import NON_NEGATIVE, POSITIVE, POSITIVE_OR_INFINITE, Parameter, parameter
from jaxnet.networks import activations
from jaxnet.networks.activations import ActivationLike, NeuronArray, ShiftedTanh, apply_activation
from jaxnet.networks.graded_response import check_components, has_converged


class ContinuousHopfield(Flow):
    """Hopfield's circuit of amplifiers with outputs V = f(u), each with a capacitance C and a resistance R to ground.

        C·du/dt = −∂E/∂V − u/R,    total energy = E(V) + Σ (1/R)·∫ f⁻¹(v) dv

    The state is the potentials u, of shape (n, n) for a tour and otherwise (n,). The total energy never increases if
    f is increasing and the force is the exact gradient of E.

    Hopfield, "Neurons with graded response have collective computational properties like those of two-state
    neurons" (1984).

    Args:
        energy: The energy E of the outputs V.
        activation: The function f.
        capacitance: C, a scalar or an array with an entry for each neuron.
        resistance: R, a scalar or such an array. An infinite R removes the leak term.
        start_shift: The mean of the initial u, in units of u0·ln(n − 1). It is ignored if `activation` has no `u0`.
        start_noise: The half-width of the uniform distribution of the initial u.
    """

    energy: Energy
    activation: ActivationLike = eqx.field(default_factory=ShiftedTanh, converter=parameters.convert_float_fields)
    capacitance: Parameter = parameter(1.0, POSITIVE, array=True)
    resistance: Parameter = parameter(1.0, POSITIVE_OR_INFINITE, array=True)
    start_shift: Parameter = parameter(0.0)
    start_noise: Parameter = parameter(0.1, NON_NEGATIVE)

    @property
    def broadcasts(self) -> bool:  # type: ignore[override]
        """Whether R and C are scalars. An array of them would be broadcast along the restart axis."""
        return all(not getattr(leaf, "ndim", 0) for leaf in jax.tree.leaves((self.capacitance, self.resistance)))

    neuronwise = broadcasts

    def __check_init__(self) -> None:
        check_components(self.energy, self.activation)

    def init(self, key: PRNGKeyArray, data: Data) -> NeuronArray:
        noise = self.start_noise * sample_neuron_noise(key, data)
        return self.start_shift * getattr(self.activation, "u0", 0) * math.log(max(len(noise) - 1, 1)) + noise

    def outputs(self, t: ScalarLike, state: NeuronArray, data: Data) -> NeuronArray:
        return apply_activation(self.activation, state)

    def field(self, t: ScalarLike, state: NeuronArray, x: NeuronArray, data: Data) -> NeuronArray:
        return (self.energy.force(x, data) - state * (1 / self.resistance)) * (1 / self.capacitance)

    def total_energy(self, t: ScalarLike, state: NeuronArray, x: NeuronArray, data: Data) -> Float[Array, "..."]:
        value = self.energy.value(x, data)
        leak = activations.integrate_inverse(self.activation, state, x) / self.resistance
        return value + leak.sum(tuple(range(leak.ndim - value.ndim)))

    def done(self, t: ScalarLike, state: NeuronArray, data: Data) -> Bool[Array, "..."]:
        return has_converged(self, t, state, data)

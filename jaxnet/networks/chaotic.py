"""The transiently chaotic network."""

import inspect
from dataclasses import KW_ONLY
from types import CodeType
from typing import ClassVar, NamedTuple, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, PRNGKeyArray, PyTree, Scalar, ScalarLike

from jaxnet.core import parameters
from jaxnet.core.arrays import get_namespace
from jaxnet.core.custom_data import is_builtin_class
from jaxnet.core.energy import Energy
from jaxnet.core.network import Data, Map, State, sample_neuron_noise
from jaxnet.core.parameters import EITHER_SIGN, FRACTION, NON_NEGATIVE, Parameter, parameter
from jaxnet.core.starts import as_state
from jaxnet.energies.tours import TourEnergy
from jaxnet.networks.activations import SLF, ActivationLike, NeuronArray, apply_activation
from jaxnet.networks.graded_response import (
    EXTRAPOLATION_STEPS,
    check_components,
    check_elementwise_function,
    has_converged,
    is_saturated,
)
from jaxnet.networks.permutation.tour_biases import TourBiases
from jaxnet.validation import InputError


class ExtendedState(NamedTuple):
    """The state of a `ChaoticNetwork` that has biases or momentum. A field is None if its settings are."""

    y: NeuronArray
    biases: TourBiases | None = None
    velocity: NeuronArray | None = None


class ChaoticNetwork(Map):
    """Neurons that are chaotic under a negative self-feedback z, and converge as z decays.

        x = g(y),    y ← k·y − α·∂E/∂x − z·φ(x) + A·ξ,    z = z0·(1 − β)^t,    A = A0·(1 − γ)^t

    By default φ(x) = x − I0, and there is no noise. Each ξ is independent and uniform on [−1, 1]. The state is the
    potentials y, in the shape of the problem's neurons: (n, n) for a tour, and otherwise (n,). A subclass may use any
    pytree as its state, if it overrides `init`, `outputs` and `step`. With `anneal_span`, t runs from 0 to that
    value in a run of any length.

    With `bias_rate` η or `bias_noise`, a bias b is added to each neuron's force −∂E/∂x. `TourBiases` defines b, whose
    Lagrange multipliers integrate the force of the constraints. With `step_momentum` μ, each step also adds μ times
    the previous step's change of y, apart from its noise. Any of the three makes the state an `ExtendedState`.

    Chen and Aihara, "Chaotic simulated annealing by a neural network model with transient chaos" (1995).

    Args:
        energy: The energy E of the outputs x.
        activation: The function g. `SLF` gives the SLF network, and `Sigmoid` that of Chen and Aihara.
        k: The damping factor of the potentials.
        alpha: The weight α of the energy's gradient.
        z0: The initial self-feedback.
        beta: The decay rate β of the self-feedback.
        I0: The output at which the default self-feedback is zero.
        start_noise: The half-width of the uniform distribution of the initial y.
        start_shift: The mean of the initial y.
        noise: The initial noise amplitude A0, or None for no noise.
        noise_decay: The decay rate γ of the noise amplitude, or None for γ = β.
        feedback_function: The function φ of one output, which replaces x − I0: a JAX function, or an Equinox module
            whose float fields are parameters.
        bias_rate: The step size η of the multipliers. It requires a `TourEnergy`, as does `bias_noise`.
        bias_noise: The amplitude of each restart's random field, which keeps restarts from converging to the same tour.
        step_momentum: The weight μ of the previous step, as in Polyak's heavy-ball method.
    """

    broadcasts: ClassVar[bool] = True
    neuronwise: ClassVar[bool] = True
    anneals: ClassVar[bool] = True
    noise_distribution = "uniform"

    energy: Energy
    activation: ActivationLike = eqx.field(default_factory=SLF, converter=parameters.convert_float_fields)
    k: Parameter = parameter(1.0)
    alpha: Parameter = parameter(0.4, NON_NEGATIVE)
    z0: Parameter = parameter(0.8)
    beta: Parameter = parameter(0.002, FRACTION)
    I0: Parameter = parameter(0.5, EITHER_SIGN)
    start_noise: Parameter = parameter(0.1, NON_NEGATIVE)
    start_shift: Parameter = parameter(0.0)
    _: KW_ONLY
    noise: Parameter = parameter(None, NON_NEGATIVE)
    noise_decay: Parameter = parameter(None, FRACTION)
    feedback_function: ActivationLike | None = eqx.field(default=None, converter=parameters.convert_float_fields)
    bias_rate: Parameter = parameter(None, NON_NEGATIVE)
    bias_noise: Parameter = parameter(None, NON_NEGATIVE)
    step_momentum: Parameter = parameter(None, FRACTION)

    def __check_init__(self) -> None:
        check_components(self.energy, self.activation)
        if self.feedback_function is not None:
            check_elementwise_function("feedback_function", self.feedback_function, "output", "Try jnp.sin.")
        if self._has_extended_state and not self._supports_extended_state:
            raise InputError(
                "`bias_rate`, `bias_noise` and `step_momentum` require a class that overrides no method of the state, "
                f"such as `step`, but are set on {type(self).__name__}."
            )
        if self._has_biases and not isinstance(self.energy, TourEnergy):
            actual = type(self.energy).__name__
            raise InputError(f"`bias_rate` and `bias_noise` require a TourEnergy, but `energy` is a {actual}.")

    def init(self, key: PRNGKeyArray, data: Data) -> State:
        noise = sample_neuron_noise(key, data)
        y = self.start_shift + self.start_noise * noise
        return self._extend_state(y, TourBiases.from_noise(noise, data) if self._has_biases else None)

    def read_start(self, start: PyTree, data: Data) -> State:
        """Return `start`. If it has only potentials, any biases and velocity are 0."""
        if not self._has_extended_state or isinstance(start, ExtendedState) or not eqx.is_array(y := as_state(start)):
            return start
        zeros = np.zeros_like(y)
        return self._extend_state(y, TourBiases(zeros[..., :1], zeros[..., :1, :], zeros) if self._has_biases else None)

    def outputs(self, t: ScalarLike, state: State, data: Data) -> NeuronArray:
        return apply_activation(self.activation, state.y if self._has_extended_state else state)

    def self_feedback(self, t: ScalarLike) -> Scalar:
        """Return the self-feedback z at step `t`."""
        return self.z0 * _compute_decay(self.beta, t)

    def apply_feedback(self, x: NeuronArray) -> NeuronArray:
        """Return φ(x). A subclass's own `step` calls it to use `feedback_function`."""
        return x - self.I0 if self.feedback_function is None else apply_activation(self.feedback_function, x)

    def step(self, t: ScalarLike, state: State, x: NeuronArray, data: Data) -> State:
        y, biases, velocity = state if self._has_extended_state else ExtendedState(state)
        force = self.energy.force(x, data)
        if biases is not None:
            energy = cast(TourEnergy, self.energy)
            if self.bias_rate is not None:  # XLA shares these sums with the force
                biases = biases.update_multipliers(energy, self.bias_rate, data.compute_sums(x))
            force += biases.compute_force(energy, self.bias_noise)
        drive = self.alpha * force - self.self_feedback(t) * self.apply_feedback(x)
        if velocity is None:
            y = self.k * y + drive
        else:
            velocity = self.step_momentum * velocity + ((self.k - 1) * y + drive)
            y = y + velocity
        return ExtendedState(y, biases, velocity) if self._has_extended_state else y

    def noise_amplitude(self, t: ScalarLike, state: State, x: NeuronArray, data: Data) -> PyTree:
        """Return A for the potentials, which are a subclass's leaves with the shape of `x`, or None without noise."""
        if not self._uses_noise_setting:
            return None
        if x.shape not in map(jnp.shape, jax.tree.leaves(state)):
            requirement = f"`noise` needs a leaf of the state with the outputs' shape {x.shape}"
            shapes = jax.tree.map(jnp.shape, state)
            raise InputError(f"{requirement}, but the state has shape {shapes}. Override `noise_amplitude`.")
        amplitude = self.noise * _compute_decay(self.beta if self.noise_decay is None else self.noise_decay, t)
        if self._has_extended_state:
            return ExtendedState(amplitude)
        return jax.tree.map(lambda leaf: amplitude if jnp.shape(leaf) == x.shape else None, state)

    def done(self, t: ScalarLike, state: State, data: Data) -> Bool[Array, "..."]:
        if self.step_momentum is not None:  # momentum can carry a potential away from the threshold against its force
            at_rest = state._replace(velocity=jnp.zeros_like(state.velocity))
            return has_converged(self, t, state, data) & has_converged(self, t, at_rest, data)
        if self.noise is None or not self.is_done_noise_aware:
            return has_converged(self, t, state, data)
        # At constant outputs, a constant increment moves y by at most `horizon` times that increment.
        x, horizon = self.outputs(t, state, data), 1 / jnp.maximum(1 - abs(self.k), 1 / EXTRAPOLATION_STEPS)
        end_time = t + max(EXTRAPOLATION_STEPS, int(self.get_anneal_span() or 0))
        increments = [self.step(time, state, x, data) - state for time in (t, end_time)]
        amplitude = self.noise_amplitude(t, state, x, data)
        extremes = jnp.minimum(*increments) - amplitude, jnp.maximum(*increments) + amplitude
        return is_saturated(x, [self.outputs(t, state + horizon * extreme, data) for extreme in extremes], data)

    def default_steps(self, data: Data) -> int:
        return int(self.steps or 2000)

    def get_implied_settings(self) -> dict[str, Parameter]:
        """Return the values that are equivalent to the noise, bias and momentum settings that are None."""
        implied = {"noise": 0.0, "noise_decay": self.beta}
        if self._supports_extended_state:
            implied |= {"bias_rate": 0.0, "bias_noise": 0.0} if isinstance(self.energy, TourEnergy) else {}
            implied["step_momentum"] = 0.0
        return {name: value for name, value in implied.items() if getattr(self, name) is None}

    @property
    def auxiliary_leaves(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("biases.field",) if self._has_biases else ()

    @property
    def is_noise_disabled(self) -> bool:
        """Whether `noise_amplitude` returns None, so that the engine needs no random numbers."""
        return not self._uses_noise_setting and type(self).noise_amplitude is ChaoticNetwork.noise_amplitude

    @property
    def is_done_noise_aware(self) -> bool:
        """Whether `done` bounds the effect of all remaining noise. That holds only for the published equation."""
        return type(self) is ChaoticNetwork and not self._has_extended_state

    def _extend_state(self, y: NeuronArray, biases: TourBiases | None) -> State:
        """Return the state that has the potentials `y`, these `biases` and a velocity of 0."""
        velocity = None if self.step_momentum is None else get_namespace(y).zeros_like(y)
        return ExtendedState(y, biases, velocity) if self._has_extended_state else y

    @property
    def _has_biases(self) -> bool:
        return self.bias_rate is not None or self.bias_noise is not None

    @property
    def _has_extended_state(self) -> bool:
        return self._has_biases or self.step_momentum is not None

    @property
    def _supports_extended_state(self) -> bool:
        """Whether no subclass has replaced a method that reads the state."""
        names = ("init", "outputs", "step", "vector_field", "next_state", "done", "decode", "noise_amplitude")
        return all(getattr(type(self), name) is getattr(ChaoticNetwork, name) for name in names)

    @property
    def _uses_noise_setting(self) -> bool:
        """Whether `noise` is set. A subclass that both declares and reads that field applies the noise itself."""
        is_redeclared = self.__dataclass_fields__["noise"] is not ChaoticNetwork.__dataclass_fields__["noise"]
        return self.noise is not None and not (is_redeclared and _reads_noise_field(type(self)))


def _reads_noise_field(network_class: type) -> bool:
    """Return whether a user's method or property of `network_class`, other than `noise_amplitude`, reads `noise`."""

    def reads_noise(code: object) -> bool:
        return isinstance(code, CodeType) and ("noise" in code.co_names or any(map(reads_noise, code.co_consts)))

    return any(
        reads_noise(getattr(inspect.unwrap(getattr(member, "fget", member)), "__code__", None))
        for base in network_class.__mro__
        if not is_builtin_class(base)
        for name, member in vars(base).items()
        if name != "noise_amplitude" and not name.startswith("__")
    )


def _compute_decay(rate: Parameter, t: ScalarLike) -> Scalar:
    """Return (1 − rate)^t. log1p preserves the precision of a small `rate`, which 1 − rate would lose in float32."""
    return jnp.exp(jnp.where(t == 0, 0, t * jnp.log1p(-rate)))

"""The base class of `MoveNetwork` and `SwapNetwork`."""

import abc
from typing import ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Scalar, ScalarLike

from jaxnet.core.arrays import AnyArray, map_last_axis
from jaxnet.core.network import Data, Map, State
from jaxnet.core.parameters import FRACTION, NON_NEGATIVE, POSITIVE, Parameter, parameter
from jaxnet.core.problem import Encoding
from jaxnet.core.schedules import Linear, Schedule
from jaxnet.problems.permutation import is_permutation
from jaxnet.validation import InputError

MIN_GAIN = 1e-5  # so that roundoff cannot make a neuron fire


class RefractoryNetwork(Map):
    """Chaotic neurons that fire serially. Each applies its best move, and refractoriness prevents undoing it.

    The first field of a subclass's state is a permutation, and the field `x` holds the outputs of the last sweep.
    """

    sweeps: ClassVar[bool] = True
    serial: ClassVar[bool] = True

    temperature: Parameter = parameter(1.0, NON_NEGATIVE)
    alpha: Parameter = parameter(1.0, NON_NEGATIVE)
    k: Parameter = parameter(0.5, FRACTION)
    eps: Parameter = parameter(0.1, POSITIVE)
    progress: Parameter = parameter(Linear(0.0, 1.0), FRACTION)
    check_every: int | None = eqx.field(default=1, static=True, kw_only=True)

    @abc.abstractmethod
    def run_sweep(self, state: State, data: Data) -> State:
        """Return the state of a single restart after one step."""

    @abc.abstractmethod
    def build_state(self, permutation: AnyArray, noise: AnyArray, data: Data) -> State:
        """Return the state at `permutation` with ζ = −`noise`, a U(0, 1) sample. Both may have a leading batch axis."""

    def outputs(self, t: ScalarLike, state: State, data: Encoding) -> Float[Array, "n ..."]:
        return state.x

    def decode(self, state: State, x: Array, data: Encoding) -> Int[Array, "n ..."]:
        return state[0].astype(jnp.int32)

    def total_energy(self, t: ScalarLike, state: State, x: Array, data: Encoding) -> Float[Array, "..."]:
        return data.compute_cost(self.decode(state, x, data))

    def step(self, t: ScalarLike, state: State, x: Array, data: Encoding) -> State:
        if state.x.ndim == 1:
            return self.run_sweep(state, data)
        return map_last_axis(lambda restart: self.run_sweep(restart, data), state)

    def check_states(self, states: State) -> None:
        if not is_permutation(np.asarray(states[0]).T).all():
            raise InputError(
                "An initial state must be a permutation, but repeats or omits an index. Pass a solution as `start`."
            )

    def _scale_temperature(self, factor: float) -> Self:
        """Return a copy with `temperature` multiplied by `factor`, or this network if it has a nonlinear schedule."""
        if isinstance(self.temperature, Schedule) and not isinstance(self.temperature, Linear):
            return self
        return self.replace(temperature=jax.tree.map(lambda leaf: factor * leaf, self.temperature))

    def _get_temperature(self) -> Scalar:
        """Return `temperature`, or 0 in the last tenth of the run, so that a restart ends in a local optimum."""
        return jnp.where(self.progress < 0.9, self.temperature, 0)

    def _compute_output(self, potential: Scalar, T: Scalar) -> Scalar:
        """Return the output x of a firing neuron. `potential` is in units of cost, so it equals T·y."""
        return 0.5 + 0.5 * jnp.tanh(potential / (2 * self.eps * T + 1e-20))

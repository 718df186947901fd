"""Quadratic energies in the form of an explicit weight matrix and bias vector."""

from typing import ClassVar

import equinox as eqx
from jaxtyping import Array, Float

from jaxnet.core.arrays import append_axes
from jaxnet.core.capabilities import HasNeuronShape
from jaxnet.core.energy import Energy
from jaxnet.core.linalg import apply_matrix
from jaxnet.core.parameters import Parameter, parameter
from jaxnet.core.problem import Problem
from jaxnet.core.schedules import PowerOfN, has_schedules
from jaxnet.validation import InputError


class _NeuronShape(eqx.Module):
    """The `data` of a network without a problem."""

    neurons: tuple[int, ...] = eqx.field(static=True)


class QuadraticEnergy(Energy):
    """The Hopfield energy E = −½·xᵀTx − Iᵀx, with the force Tx + I. The force equals −∇E only if T is symmetric.

    `weights` is the n × n matrix T, whose entry [i, j] is the weight from neuron j to neuron i. `biases` is the vector
    I, or one value for all neurons.
    """

    broadcasts: ClassVar[bool] = True

    weights: Parameter = parameter()
    biases: Parameter = parameter(0.0, array=True)

    def __check_init__(self) -> None:
        if has_schedules(self):
            return
        if isinstance(self.weights, PowerOfN) or isinstance(self.biases, PowerOfN):
            raise InputError("`weights` and `biases` must be arrays or schedules, but one is a PowerOfN.")
        shape = self.weights.shape
        if len(shape) != 2 or shape[0] != shape[1]:
            hint = "Entry [i, j] is the weight from neuron j to neuron i."
            raise InputError(f"`weights` must be a square matrix, but has shape {shape}. {hint}")
        if self.biases.shape not in ((), shape[:1]):
            raise InputError(f"`biases` must be a scalar or have length {shape[0]}, but has shape {self.biases.shape}.")

    def prepare(self, problem: Problem | None) -> HasNeuronShape | None:
        if problem is not None or has_schedules(self.weights):
            return super().prepare(problem)
        return _NeuronShape(self.weights.shape[:1])

    def value(self, x: Float[Array, "..."], data: HasNeuronShape | None) -> Float[Array, "..."]:
        x = self._flatten_neurons(x, data)
        return -(x * (apply_matrix(self.weights, x) / 2 + append_axes(self.biases, x))).sum(0)

    def force(self, x: Float[Array, "..."], data: HasNeuronShape | None) -> Float[Array, "..."]:
        flat = self._flatten_neurons(x, data)
        return (apply_matrix(self.weights, flat) + append_axes(self.biases, flat)).reshape(x.shape)

    def _flatten_neurons(self, x: Float[Array, "..."], data: HasNeuronShape | None) -> Float[Array, "n ..."]:
        """Merge the neuron axes of `x` into one, and check its length against `weights`."""
        flat = x if data is None else x.reshape(-1, *x.shape[len(data.neurons) :])
        if flat.shape[:1] != self.weights.shape[:1]:
            count = len(self.weights)
            raise InputError(f"The state must have {count} neurons to match `weights`, but has shape {x.shape}.")
        return flat

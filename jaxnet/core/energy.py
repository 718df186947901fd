"""The base class of energies."""

import abc
import functools
from collections.abc import Callable
from dataclasses import fields
from typing import ClassVar

import jax
from jaxtyping import Array, Float, PyTree

from jaxnet.core.capabilities import SupportsSerialUpdate
from jaxnet.core.custom_data import unwrap_data_in_hooks
from jaxnet.core.fast_paths.marked_calls import call_marked
from jaxnet.core.parameters import Parameterized, declares_flag
from jaxnet.core.problem import Problem


class Energy(Parameterized):
    """A function E(x) of the neuron outputs whose minima encode good solutions.

    Subclasses implement `value`, and optionally `force`. `broadcasts` and `neuronwise` are defined as for `Network`.
    """

    broadcasts: ClassVar[bool] = False
    neuronwise: ClassVar[bool] = False

    def __init_subclass__(cls, **options: bool) -> None:
        super().__init_subclass__(**options)
        unwrap_data_in_hooks(cls)
        if "value" in vars(cls) and "force" not in vars(cls):
            cls.force = Energy.force  # type: ignore[method-assign]  # an inherited force would not match the new value
        if {"broadcasts", "neuronwise"} & vars(cls).keys():
            cls.force = _mark_force(cls.force)  # type: ignore[method-assign]

    def prepare(self, problem: Problem | None) -> PyTree:
        """Return the `data` that `value` and `force` receive. The default is the encoding of `problem`."""
        return None if problem is None else problem.encode()

    @abc.abstractmethod
    def value(self, x: Float[Array, "..."], data: PyTree) -> Float[Array, "..."]:
        """Return E(x), a scalar for each restart."""

    def force(self, x: Float[Array, "..."], data: PyTree) -> Float[Array, "..."]:
        """Return −∂E/∂x, in the shape of `x`. The default differentiates `value` with `jax.grad`."""
        return -jax.grad(lambda outputs: self.value(outputs, data).sum())(x)


def _mark_force(force: Callable[..., Array]) -> Callable[..., Array]:
    """Make each call of the method `force` a marked call, with the capabilities that the energy's class declares."""

    def compute_force(x: Array, shared: tuple[Energy, PyTree]) -> Array:
        return force(shared[0], x, shared[1])

    def compute_neuron_force(x: Array, shared: tuple[tuple[Energy, PyTree], tuple[Array, ...]]) -> Array:
        (energy, data), index = shared
        return force(energy, x[index], data.around(x, index))

    @functools.wraps(force)
    def call_force(self: Energy, x: Array, data: PyTree) -> Array:
        broadcasts = declares_flag(self, "broadcasts") and not _has_array_for_scalar(self)
        is_neuronwise = declares_flag(self, "neuronwise") and isinstance(data, SupportsSerialUpdate)
        return call_marked(compute_force, x, (self, data), broadcasts, compute_neuron_force if is_neuronwise else None)

    return call_force


def _has_array_for_scalar(energy: Energy) -> bool:
    """Return whether a scalar parameter holds a traced array, whose axes would align with the wrong ones of a batch."""
    names = [field.name for field in fields(energy) if field.metadata.get("array") is False]
    return any(getattr(getattr(energy, name), "ndim", 0) for name in names)


def get_energy(network: object) -> Energy | None:
    """Return the optional `energy` field of `network`, or None if that is absent or not an `Energy`."""
    return energy if isinstance(energy := getattr(network, "energy", None), Energy) else None

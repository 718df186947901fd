"""Protocols for the optional hooks of networks, problems, encodings and activations.

A class has a capability if it defines the hook. It need not inherit from the protocol.
"""

from typing import Protocol, get_protocol_members, runtime_checkable

import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, PyTree


class _DynamicLookupMeta(type(Protocol)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: object) -> bool:
        """Use `hasattr`. The default static lookup is slower, and misses hooks that `__getattr__` forwards."""
        return all(hasattr(instance, name) for name in get_protocol_members(cls))


@runtime_checkable
class SupportsReheat(Protocol, metaclass=_DynamicLookupMeta):
    """A network that the planned search can warm-start from known solutions."""

    def reheat(self, rng: np.random.Generator, solutions: np.ndarray, data: PyTree, /) -> PyTree:
        """Return a pair: the network for the warm start, and an initial state near each row of `solutions`."""


@runtime_checkable
class SupportsInitFromPotentials(Protocol, metaclass=_DynamicLookupMeta):
    """A network whose other state leaves depend on its neurons, so that a warm start cannot replace just one leaf."""

    def init_from_potentials(self, key: PRNGKeyArray, potentials: Float[Array, "..."], data: PyTree, /) -> PyTree:
        """Return the initial state whose neurons are on where `potentials` are positive."""


@runtime_checkable
class SupportsVariableLength(Protocol, metaclass=_DynamicLookupMeta):
    """A network that may let the planned search choose its number of steps, as it does on any spin problem."""

    @property
    def allows_variable_length(self) -> bool:
        """Whether its schedules suit a run of any length."""


@runtime_checkable
class HasFloatSweeps(Protocol, metaclass=_DynamicLookupMeta):
    """A network whose sweeps may need the batch sizes and the memory of a float state."""

    @property
    def has_float_sweeps(self) -> bool:
        """Whether a sweep updates floats for one neuron at a time, and not one byte for each neuron."""


@runtime_checkable
class HasStallLimit(Protocol, metaclass=_DynamicLookupMeta):
    """A network that sets the stopping rule of a planned search without a time limit."""

    def patience(self, data: PyTree, /) -> int:
        """Return the number of rounds without improvement after which the search ends."""


@runtime_checkable
class HasUpdateOrder(Protocol, metaclass=_DynamicLookupMeta):
    """A network whose `order` setting selects the order in which its neurons update."""

    order: object


@runtime_checkable
class HasOptionalConvergenceTest(Protocol, metaclass=_DynamicLookupMeta):
    """A network whose `done` is always false for some settings or problems."""

    def has_convergence_test(self, data: PyTree, /) -> bool:
        """Return whether `done` can be true for `data`."""


@runtime_checkable
class HasOptionalNoise(Protocol, metaclass=_DynamicLookupMeta):
    """A network whose settings determine whether it has noise."""

    @property
    def is_noise_disabled(self) -> bool:
        """Whether `noise_amplitude` returns None, so that the engine needs no random numbers."""


@runtime_checkable
class SupportsNoisyEarlyStop(Protocol, metaclass=_DynamicLookupMeta):
    """A network whose restarts may stop early in spite of its noise."""

    @property
    def is_done_noise_aware(self) -> bool:
        """Whether `done` bounds the effect of all remaining noise."""


@runtime_checkable
class HasImpliedSettings(Protocol, metaclass=_DynamicLookupMeta):
    """A network with parameters for which None is equivalent to a number, from which `tune` starts."""

    def get_implied_settings(self) -> dict[str, PyTree]:
        """Return the equivalent value of each such parameter that is None."""


@runtime_checkable
class HasNeuronShape(Protocol, metaclass=_DynamicLookupMeta):
    """A network's `data` whose `neurons` attribute is the shape of one restart's outputs."""

    @property
    def neurons(self) -> tuple[int, ...]: ...


@runtime_checkable
class SupportsBlockUpdate(Protocol, metaclass=_DynamicLookupMeta):
    """An encoding that partitions its neurons for `update="block"`."""

    def groups(self) -> Int[np.ndarray, "..."]:
        """Return the block index of each neuron."""


@runtime_checkable
class SupportsSerialUpdate(Protocol, metaclass=_DynamicLookupMeta):
    """An encoding that can compute the input of a single neuron for `update="serial"`."""

    def around(self, x: Float[Array, "..."], index: tuple[Array, ...], /) -> PyTree:
        """Return the `data` for updating only the neuron at `index`, given all outputs `x`."""


class CustomProblem(Protocol):
    """The members that a user's subclass of `Problem` defines. The docstring of `Problem` describes them."""

    @property
    def shape(self) -> int | tuple[int, ...]: ...
    @property
    def maximize(self) -> bool: ...
    def decode(self, x: Float[Array, "..."], /) -> Array: ...
    def value(self, solution: Array, /) -> ArrayLike: ...
    def is_feasible(self, solution: Array, /) -> PyTree: ...


@runtime_checkable
class HasViolation(Protocol, metaclass=_DynamicLookupMeta):
    """A user's problem that measures how far a solution is from being feasible."""

    def violation(self, solution: Array, /) -> ArrayLike:
        """Return a non-negative number that decreases as `solution` approaches feasibility."""


@runtime_checkable
class SupportsSolutionEncoding(Protocol, metaclass=_DynamicLookupMeta):
    """A user's problem that can invert its decoder, so that a network can start from a solution."""

    def encode_solution(self, solution: Array, /) -> Array:
        """Return outputs between 0 and 1 that decode to `solution`."""


@runtime_checkable
class SupportsStateExport(Protocol, metaclass=_DynamicLookupMeta):
    """A class that `save` stores as an exported state, from which it recomputes its other attributes."""

    def export_state(self) -> PyTree:
        """Return the values to save."""

    def import_state(self, state: PyTree, /) -> None:
        """Initialize this instance from a result of `export_state`. `load` calls this instead of `__init__`."""


@runtime_checkable
class SupportsInverseIntegral(Protocol, metaclass=_DynamicLookupMeta):
    """An activation f whose inverse has a closed-form integral."""

    def inverse_integral(self, x: Float[Array, "..."], /) -> Float[Array, "..."]:
        """Return the integral of f⁻¹ from 0 to `x`."""

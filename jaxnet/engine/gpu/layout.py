"""The thread layout protocol, which distributes a trajectory's arrays over the threads of a block."""

import abc
import dataclasses
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxnet.backend.gpu_threads import Buffer, Threads
from jaxnet.core.network import Data
from jaxnet.engine.gpu.decompositions import UnsupportedError

type Combine = Callable[[Array, Array], Array]  # the binary operation of a reduction
type Axes = tuple[Axis | None, ...]

_MAX_VARIABLES = 256  # in one trajectory of a small system
_MAX_DEFAULT_VARIABLES = 160  # more would mostly spill from the registers


@dataclasses.dataclass(frozen=True)
class Axis:
    """An array axis that is distributed: each thread holds `slot_count` of its elements, `stride` apart.

    The first `full_slot_count` slots hold an element in every thread. The others may be padding.
    """

    name: str
    slot_count: int
    full_slot_count: int
    stride: int


class RegisterArray(NamedTuple):
    """An array in registers. An axis that is not distributed has its full length, or length 1 if it is broadcast."""

    registers: Array  # the last axis indexes the threads
    axes: Axes  # the distribution of each other axis, or None

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one thread's registers."""
        return self.registers.shape[:-1]


class Span(NamedTuple):
    """Each thread's part of an axis: the index in its first slot, and how many slots hold elements."""

    start: Array
    length: Array


class ThreadCoordinates(NamedTuple):
    """Each thread's index and trajectory within its block, and its parts of that trajectory's arrays."""

    thread: Array
    trajectory: Array
    spans: dict[Axis, Span]

    def get_valid_slots(self, threads: Threads, axis: Axis, dimension: int, shape: tuple[int, ...]) -> Array:
        """Return whether each register holds an element of `axis`. For the full slots, this is a constant."""
        slots = np.arange(axis.slot_count)
        is_valid = threads.add_offsets(self.spans[axis].length, -slots) > np.int32(0)

        def select_slots(always: np.ndarray, is_valid: np.ndarray) -> np.ndarray:
            per_slot = np.where(slots < axis.full_slot_count, always, is_valid)
            return np.broadcast_to(per_slot.reshape(-1, *[1] * (len(shape) - dimension - 1)), shape)

        return threads.rearrange(select_slots, threads.fill((), True, bool), is_valid)


class ThreadBlock(NamedTuple):
    """The instructions, coordinates and shared memory of one thread block."""

    threads: Threads
    coordinates: ThreadCoordinates
    scratch: Buffer

    def mask_padding(self, x: RegisterArray, dimension: int, fill: float) -> Array:
        """Return the registers of `x`, with `fill` in the slots of `dimension` that hold no element."""
        axis = x.axes[dimension]
        if axis is None or axis.full_slot_count == axis.slot_count:
            return x.registers
        is_valid = self.coordinates.get_valid_slots(self.threads, axis, dimension, x.shape)
        return lax.select(is_valid, x.registers, self.threads.fill(x.shape, fill, x.registers.dtype))


class Layout(abc.ABC):
    """The part of a kernel that is specific to an encoding: the distribution of arrays, and operations across it."""

    name: ClassVar[str]
    size: int = 0  # the length of the distributed axes, or 0 if one thread holds an entire trajectory
    thread_count: int = 128  # in one block
    trajectory_count: int  # in one block
    scratch_shape: tuple[int, DTypeLike] = (1, np.int32)  # the length and dtype of the block's shared memory
    is_default: bool = True  # whether the kernel is expected to be faster than XLA at this size
    is_register_bound: bool = False  # whether invariants are reloaded at each use, to free registers for the state

    @abc.abstractmethod
    def get_coordinates(self, index: Array) -> ThreadCoordinates:
        """Return the coordinates of the threads that have this `index` in the thread block."""

    def get_axes(self, shape: tuple[int, ...]) -> Axes:
        """Return how an array of this `shape` is distributed when it is loaded or stored."""
        return (None,) * len(shape)

    def adapt_data(self, data: Data) -> Data:
        """Return the network's `data` with its couplings in the form that this layout implements."""
        return data

    def pack_matrix(self, matrix: Array) -> tuple[Array, Array]:
        """Return the fragments of `matrix` for `multiply_matrix`, and the factor that undoes their scaling."""
        raise NotImplementedError

    def multiply_matrix(self, block: ThreadBlock, fragments: Buffer, factor: Array, x: RegisterArray) -> RegisterArray:
        """Return `matrix @ x`, given the `fragments` and the `factor` from `pack_matrix`."""
        raise NotImplementedError

    def reduce_axis(self, block: ThreadBlock, axis: Axis, combine: Combine, partial: Array) -> Array:
        """Combine the registers `partial` of all threads that share `axis`. Each of them gets the result."""
        raise UnsupportedError(f"the equations reduce over all {axis.name}")

    def shift_axis(self, block: ThreadBlock, x: RegisterArray, dimension: int, offset: int) -> RegisterArray:
        """Return the array whose element i along `dimension` is x's element i + `offset`, cyclically."""
        raise UnsupportedError("the equations shift the neurons")

    def finish_step(self, block: ThreadBlock) -> None:  # noqa: B027
        """Make shared memory safe to reuse in the next step."""


class SmallSystemLayout(Layout):
    """The layout in which one thread holds an entire trajectory of `variable_count` scalars, with the observer's."""

    name = "small systems"
    trajectory_count = Layout.thread_count

    def __init__(self, variable_count: int) -> None:
        if variable_count > _MAX_VARIABLES:
            raise UnsupportedError(
                f"one trajectory has {variable_count:,} variables, which is more than the {_MAX_VARIABLES} of a small "
                "system, and is neither a float32 tour of up to 128 cities nor a spin problem that a kernel covers"
            )
        self.is_default = variable_count <= _MAX_DEFAULT_VARIABLES

    def get_coordinates(self, index: Array) -> ThreadCoordinates:
        return ThreadCoordinates(index, index, {})

"""Parameters that vary over a run, or with the size of the problem."""

import abc
from collections.abc import Callable
from typing import NoReturn

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree, ScalarLike

from jaxnet.core.arrays import AnyArray, as_real_array, is_traced
from jaxnet.core.capabilities import HasNeuronShape
from jaxnet.validation import InputError, as_count, as_finite_float

# Stored as an array. Type checkers apply a field's type to the constructor, which also accepts numbers and lists.
type _Values = PyTree


def _as_schedule_values(value: object) -> np.ndarray:
    return as_real_array("The argument of a schedule", value)


class Schedule(eqx.Module):
    """A parameter value as a function of s, the elapsed fraction of the run: 0 at the first step, 1 after the last.

    Subclasses implement `__call__`.
    """

    @abc.abstractmethod
    def __call__(self, s: ScalarLike) -> Array: ...

    def mean_until(self, s: ScalarLike) -> Array:
        """Return the mean value over the interval from 0 to `s`, by the midpoint rule with 64 points."""
        midpoints = (jnp.arange(64, dtype=jnp.result_type(float, s)) + 0.5) / 64
        return jax.vmap(self)(midpoints * s).mean(0)

    def extremes(self) -> list[float | AnyArray]:
        """Return values that bound the schedule, to validate a parameter's range. The default is an empty list."""
        return []


class Linear(Schedule):
    """The schedule start + (end − start)·s, where s is the elapsed fraction of the run."""

    start: _Values = eqx.field(converter=_as_schedule_values)
    end: _Values = eqx.field(converter=_as_schedule_values)

    def __call__(self, s: ScalarLike) -> Array:
        return jnp.asarray(self.start + (self.end - self.start) * s)

    def extremes(self) -> list[float | AnyArray]:
        return [self.start, self.end]


class Geometric(Linear):
    """The schedule start·(end/start)^s. `start` and `end` must be non-zero and have the same sign."""

    def __check_init__(self) -> None:
        if not is_traced(self) and not np.all(self.start * self.end > 0):
            requirement = "`start` and `end` of a geometric schedule must be non-zero and have the same sign"
            raise InputError(f"{requirement}, but are {self.start} and {self.end}. Use jn.Linear to reach zero.")

    def __call__(self, s: ScalarLike) -> Array:
        return jnp.asarray(self.start * jnp.exp(jnp.log(self.end / self.start) * s))


class Quenched(Linear):
    """A `Linear` schedule, multiplied by a ramp that falls from 1 to 0 between 96% and 98% of the run."""

    def __call__(self, s: ScalarLike) -> Array:
        return super().__call__(s) * jnp.clip((0.979 - s) * 50, 0, 1)


class Piecewise(Schedule):
    """A schedule that interpolates linearly between two or more `values`, which are evenly spaced over the run."""

    values: _Values = eqx.field(converter=_as_schedule_values)

    def __check_init__(self) -> None:
        if self.values.ndim != 1 or len(self.values) < 2:
            raise InputError(f"`values` must be a list of at least two numbers, but has shape {self.values.shape}.")

    def __call__(self, s: ScalarLike) -> Array:
        # `jnp.interp` has a search loop and an indexed read, which would double the time of a step on a CPU.
        last_index = len(self.values) - 1
        distances = abs(jnp.clip(jnp.asarray(s)[..., None], 0, 1) * last_index - np.arange(last_index + 1))
        return (self.values * jnp.maximum(1 - distances, 0)).sum(-1)

    def extremes(self) -> list[float | AnyArray]:
        return [self.values]


class FunctionSchedule(Schedule):
    """A schedule that wraps a user's JAX function of s."""

    function: Callable[[ScalarLike], ScalarLike]

    def __call__(self, s: ScalarLike) -> Array:
        value = self.function(s)
        return jnp.asarray(value, dtype=jnp.result_type(complex if jnp.iscomplexobj(value) else float, s))


def _as_power_argument(value: object) -> object:
    is_constant = not (isinstance(value, Schedule) or is_traced(value))
    return as_finite_float("An argument of PowerOfN", value) if is_constant else value


def _as_size(size: int | None) -> int | None:
    return None if size is None else as_count("The `reference_size` or `min_size` of PowerOfN", size)


class PowerOfN(eqx.Module):
    """A parameter value that follows the size n of the problem, as factor·(n/reference_size)^power.

    n is the length of the neurons' first axis, which is the number of cities, spins or variables.

    Attributes:
        factor: The value at the size `reference_size`, as a number or a `Schedule`.
        power: The exponent, as a number or a `Schedule`.
        reference_size: The size at which the value is `factor`, or None for 1. A typical size makes the effects of
            `factor` and `power` independent, which helps `tune`.
        min_size: If set, a smaller problem gets the value at this size, which limits the extrapolation of a fit.
    """

    factor: _Values = eqx.field(converter=_as_power_argument)
    power: _Values = eqx.field(converter=_as_power_argument)
    reference_size: int | None = eqx.field(default=None, static=True, converter=_as_size)
    min_size: int | None = eqx.field(default=None, static=True, converter=_as_size)

    def evaluate(self, n: int) -> Array:
        """Return the value at the size `n`. Schedules must have been evaluated."""
        return self.factor * (max(n, self.min_size or 0) / (self.reference_size or 1)) ** self.power

    def _raise_unknown_size(self, *operands: object) -> NoReturn:
        raise InputError(
            "A parameter must be a number or a schedule where n is unknown, but is a PowerOfN. n is unknown in "
            "`prepare`, and if `data` has no attribute `neurons`. Pass a problem, or call `evaluate(n)`."
        )

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _raise_unknown_size
    __truediv__ = __rtruediv__ = __pow__ = __rpow__ = __neg__ = __float__ = _raise_unknown_size


def _is_schedule(node: object) -> bool:
    return isinstance(node, Schedule)


def has_schedules(tree: object) -> bool:
    return any(map(_is_schedule, jax.tree.leaves(tree, is_leaf=_is_schedule)))


def evaluate_schedules[Tree](tree: Tree, s: ScalarLike, data: object = None) -> Tree:
    """Replace each schedule in `tree` with its value at the fraction `s` of the run, and each `PowerOfN` by `data`."""

    def evaluate_node(node: object) -> object:
        if not isinstance(node, PowerOfN):
            return node(s) if isinstance(node, Schedule) else node
        constant = jax.tree.map(evaluate_node, node, is_leaf=_is_schedule)
        return constant.evaluate(data.neurons[0]) if isinstance(data, HasNeuronShape) else constant

    return jax.tree.map(evaluate_node, tree, is_leaf=lambda node: isinstance(node, Schedule | PowerOfN))

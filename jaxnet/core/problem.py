"""The base classes of problems, which hold exact data on the host, and of their encodings on neurons."""

import abc
import copy
import dataclasses
import functools
import math
import weakref
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, ClassVar, Self, cast

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Scalar, Shaped
from numpy.typing import ArrayLike

from jaxnet.core import custom_problem
from jaxnet.core.arrays import append_axes, is_traced
from jaxnet.core.capabilities import CustomProblem, HasViolation
from jaxnet.core.module import Module
from jaxnet.core.tolerances import estimate_sum_error
from jaxnet.core.user_functions import map_trailing_axes
from jaxnet.validation import InputError

# The caches of `Problem.memoize`, by the problem's id. A field would be part of the pytree and of saved files.
_MEMO_CACHES: dict[int, dict[Hashable, object]] = {}


class Encoding(Module):
    """The representation of a problem on neurons. It is the `data` that a network's methods receive.

    The methods broadcast over trailing restart axes. The optional hooks are declared in `core.capabilities`.
    """

    @property
    def sign(self) -> int:
        """The `sign` of the problem."""
        return 1

    @property
    @abc.abstractmethod
    def neurons(self) -> tuple[int, ...]:
        """The shape of one restart's outputs."""

    @abc.abstractmethod
    def decode(self, x: Float[Array, "..."]) -> Shaped[Array, "n ..."]:
        """Return the solution that the outputs `x` represent. It may be invalid."""

    @abc.abstractmethod
    def compute_cost(self, solution: Shaped[Array, "n ..."]) -> Float[Array, "..."]:
        """Return the cost of `solution` in the precision of the run, or infinity if it is invalid."""

    def compute_ranking_cost(self, solution: Shaped[Array, "n ..."]) -> Float[Array, "..."]:
        """Return the cost without a unit and offset that float32 may not resolve. The device ranks solutions by it."""
        return self.compute_cost(solution)

    def get_ranking_scale(self) -> tuple[float, float]:
        """Return the unit and offset for which cost = unit · ranking cost + offset."""
        return 1.0, 0.0

    @abc.abstractmethod
    def is_unambiguous(self, rounded: Float[Array, "..."], /) -> Bool[Array, "..."]:
        """Return whether all outputs near the integer outputs `rounded` decode to the same solution."""


class CustomEncoding(Encoding):
    """The `data` of a user's problem. It maps the methods of `problem` over the restart axes."""

    problem: CustomProblem
    shape: tuple[int, ...] = eqx.field(static=True)
    solution_shape: tuple[int, ...] = eqx.field(static=True)

    @property
    def sign(self) -> int:
        return -1 if self.problem.maximize else 1

    @property
    def neurons(self) -> tuple[int, ...]:
        return self.shape

    def decode(self, x: Float[Array, "..."]) -> Shaped[Array, "..."]:
        return map_trailing_axes(lambda x: jnp.asarray(self.problem.decode(x)), jnp.asarray(x), len(self.shape))

    def compute_cost(self, solution: Shaped[Array, "..."]) -> Float[Array, "..."]:
        compute_value = functools.partial(custom_problem.compute_value, self.problem)
        value = map_trailing_axes(compute_value, jnp.asarray(solution), len(self.solution_shape))
        return jnp.where(jnp.isnan(value), jnp.inf, self.sign * value)

    def compute_ranking_cost(self, solution: Shaped[Array, "n ..."]) -> Float[Array, "..."]:
        if len(solution) != math.prod(self.solution_shape):
            actual = f"{len(solution)} numbers"
            raise InputError(f"The network's `decode` must return shape {self.solution_shape}, but returns {actual}.")
        return self.compute_cost(solution.reshape(self.solution_shape + solution.shape[1:]))

    def compute_violation(self, solution: Shaped[Array, "..."]) -> Scalar:
        """Return the `violation` of one solution, or else its number of violated constraints. It is 0 if feasible."""
        count = custom_problem.count_violated_constraints(self.problem, solution)
        violation = self.problem.violation(solution) if isinstance(self.problem, HasViolation) else count
        return jnp.where(count > 0, violation, 0).astype(float)

    def is_unambiguous(self, rounded: Float[Array, "..."]) -> Bool[Array, "..."]:
        """Test two opposite perturbations that differ between neurons, so that they expose thresholds and ties."""
        offsets = append_axes(np.linspace(0.01, 0.05, math.prod(self.shape)).reshape(self.shape), rounded)
        is_equal = self.decode(rounded + offsets) == self.decode(rounded - offsets)
        return is_equal.all(tuple(range(len(self.solution_shape))))


@dataclasses.dataclass(frozen=True)
class ProblemLabel:
    """A problem's name (`text`), the names of its items, and its `reading`.

    All labels compare equal, so that problems that differ only in name stack for `vmap` and share compiled code.
    """

    text: str = dataclasses.field(compare=False)
    names: tuple[Hashable, ...] | None = dataclasses.field(default=None, compare=False, repr=False)
    reading: str | None = dataclasses.field(default=None, compare=False, repr=False)


if TYPE_CHECKING:
    _replaceable_property = property
else:

    class _replaceable_property:
        """A property that a subclass may replace with a field. `dataclasses` would take a property for its default."""

        def __init__(self, getter: Callable[[object], object]) -> None:
            self._getter, self.__doc__ = getter, getter.__doc__

        def __get__(self, instance: object, owner: type | None = None) -> object:
            if instance is None:
                raise AttributeError(self._getter.__name__)
            return self._getter(instance)


class Problem(Module):
    """An optimization problem: exact data that is independent of any network. It is the base class of all problems.

    To define a problem, subclass it, declare the data as Equinox fields, and define the following members. The methods
    use `jax.numpy`, and receive one restart. The constructor traces them, and raises an `InputError` for a missing or
    invalid one.

    | member | meaning |
    |---|---|
    | `shape` | The shape of the neurons, as a property, a field or a class attribute. |
    | `decode(x)` | Returns the solution that the outputs `x` represent, as an array of any shape. |
    | `value(solution)` | Returns the objective value. |
    | `is_feasible(solution)` | Returns a Boolean, or arrays of Booleans with one for each constraint. |
    | `maximize` | Optional: whether the value is maximized. |
    | `violation(solution)` | Optional: returns the distance from feasibility, which guides the default network. |
    | `encode_solution(solution)` | Optional: returns outputs that decode to `solution`, for `start` and `polish`. |

    The *cost* of a solution is `sign * value`, and is minimized. The built-in problems override `n`, `encode`,
    `evaluate` and `repair` instead of defining these members.
    """

    is_convex_program: ClassVar[bool] = False  # lets `solve` dispatch without importing `ConvexProgram`

    def __check_init__(self) -> None:
        if self.is_custom:
            custom_problem.check_definition(self._as_custom(), Problem)

    @property
    def is_custom(self) -> bool:
        """Whether this problem is defined by `shape`, `decode`, `value` and `is_feasible`."""
        return type(self).encode is Problem.encode or type(self).evaluate is Problem.evaluate

    def _as_custom(self) -> CustomProblem:
        return cast("CustomProblem", self)

    @_replaceable_property
    def name(self) -> str:
        """The name that summaries and tables show. The default is that of the class."""
        return vars(self)["_label"].text if "_label" in vars(self) else type(self).__name__

    @property
    def reading(self) -> str | None:
        """A one-line description of how `load` interpreted the problem's file, or None if there was no file."""
        return vars(self)["_label"].reading if "_label" in vars(self) else None

    def with_names(self, names: tuple[Hashable, ...] | None) -> Self:
        """Return a shallow copy with these `names` of its items, which are not validated. It requires `_label`."""
        return self._with_label(dataclasses.replace(vars(self)["_label"], names=names))

    def with_reading(self, reading: str) -> Self:
        """Return a shallow copy with `reading` set. The subclass must have a `ProblemLabel` field named `_label`."""
        return self._with_label(dataclasses.replace(vars(self)["_label"], reading=reading))

    def _with_label(self, label: ProblemLabel) -> Self:
        result = copy.copy(self)
        vars(result)["_label"] = label
        return result

    @_replaceable_property
    def n(self) -> int:
        """The size of the problem. The default is the number of entries of a solution."""
        return math.prod(self.solution_shape)

    @property
    def solution_shape(self) -> tuple[int, ...]:
        """The shape of a solution. The engine stores each solution as a flat row."""
        return custom_problem.infer_types(self._as_custom()).solution.shape if self.is_custom else (self.n,)

    @_replaceable_property
    def maximize(self) -> bool:
        """Whether the value is maximized. The default is false."""
        return False

    @property
    def sign(self) -> int:
        """−1 if the value is maximized, and 1 if it is minimized."""
        return -1 if self.maximize else 1

    @property
    def dtype(self) -> type[np.floating] | None:
        """The default precision for solving this problem, or None for JAX's default."""
        return np.float64 if self.is_custom else None  # float32 could misjudge a constraint that holds with equality

    @property
    def neuron_count(self) -> int:
        """The number of neurons in the result of `encode`, computed without building it."""
        return math.prod(custom_problem.get_neuron_shape(self._as_custom())) if self.is_custom else self.n

    @property
    def work_per_neuron(self) -> int:
        """The approximate time to update one neuron, relative to that for a neuron with few neighbors."""
        return 1

    @property
    def is_integral(self) -> bool:
        """Whether the value of every solution is an integer."""
        return self.is_custom and custom_problem.infer_types(self._as_custom()).value.dtype.kind != "f"

    @property
    def has_exact_encoding(self) -> bool:
        """Whether `encode().compute_cost` in float64 can replace `compute_costs`, up to the order of summation."""
        return False

    def encode(self) -> Encoding:
        """Return the representation of this problem on neurons, which is the default `data` of a network."""
        problem = self._as_custom()
        return CustomEncoding(problem, custom_problem.get_neuron_shape(problem), self.solution_shape)

    def evaluate(self, solutions: ArrayLike) -> Float[np.ndarray, "..."]:
        """Return the float64 value of a solution, or of each in a stack, with NaN for an invalid one."""
        return custom_problem.evaluate_solutions(self._as_custom(), solutions)

    def unflatten_solutions(self, rows: Shaped[np.ndarray, "... n"]) -> Shaped[np.ndarray, "..."]:
        """Reshape the last axis of the engine's `rows` to `solution_shape`."""
        return np.reshape(rows, np.shape(rows)[:-1] + self.solution_shape) if self.is_custom else rows

    def compute_costs(self, solutions: ArrayLike) -> Float[np.ndarray, "..."]:
        """Return the cost of each of the flat `solutions`, or NaN for an invalid one."""
        return self.sign * self.evaluate(self.unflatten_solutions(cast("np.ndarray", solutions)))

    def repair(self, outputs: Float[np.ndarray, "restarts ..."]) -> Shaped[np.ndarray, "restarts n"]:
        """Return a well-formed solution near the `outputs` of each restart. A custom problem is never repaired."""
        raise NotImplementedError(f"{type(self).__name__} has no `repair`.")

    def memoize[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        """Return `compute()`, cached under `key` for the lifetime of this problem.

        The result must depend only on the problem and on `key`. Encoding a graph can take longer than solving it.
        """
        if id(self) not in _MEMO_CACHES:
            _MEMO_CACHES[id(self)] = {}
            weakref.finalize(self, _MEMO_CACHES.pop, id(self), None)
        cache = cast("dict[Hashable, T]", _MEMO_CACHES[id(self)])
        if key in cache:
            return cache[key]
        value = compute()
        return value if is_traced(value) else cache.setdefault(key, value)  # a tracer must not outlive its trace

    def refresh_cache(self) -> Self:
        """Return this problem with any values that it derived from the user's code recomputed."""
        if self.is_custom:  # compile `evaluate` now, so that it counts toward no time limit
            self.evaluate(np.zeros(self.solution_shape))
        return self

    def get_trivial_solution(self) -> Shaped[np.ndarray, " n"] | None:
        """Return the optimum if the problem is too small to need a network, and otherwise None."""
        return None

    def estimate_rounding_error(self, cost: float, solution: np.ndarray | None, dtype: DTypeLike) -> float:
        """Return how far the computed costs of solutions may differ if their exact costs all equal `cost`.

        A problem that cannot bound the error measures it at `solution`, the best so far, if there is one. `dtype`, the
        precision of the run, matters only for continuous solutions, since costs are float64.
        """
        return 0.0 if self.is_integral else estimate_sum_error(abs(cost), math.prod(self.solution_shape))

    def get_convergence_tolerance(self, cost: float) -> float:
        """Return how far a converged continuous solution may stay above a minimum of `cost`."""
        return 0.0

    def get_max_tolerance(self, cost: float) -> float:
        """Return how far a successful solution may exceed a user's target `cost`, in addition to rounding error."""
        return 0.0 if self.is_integral else 1e-5 * abs(cost)

    def describe_failure(self) -> str:
        """Return the reason that a result's summary gives when it has no valid solution."""
        if not self.is_custom:
            return "no valid solution was found"
        hint = (
            "increase `steps`" if isinstance(self, HasViolation) else "define `violation` to guide the default network"
        )
        return f"no feasible solution with a finite value was found; if one exists, {hint}"


def get_names(problem: Problem) -> tuple[Hashable, ...] | None:
    """Return the names in the `ProblemLabel` of `problem`, or None if it has none."""
    return vars(problem)["_label"].names if "_label" in vars(problem) else None


def check_optional_problem(problem: object, hint: str = "Use jn.load(file), or a class such as jn.TSP.") -> None:
    """Raise an `InputError` unless the argument `problem` is a problem or None."""
    if not isinstance(problem, Problem | None):
        raise InputError(f"`problem` must be a problem or None, but has type {type(problem).__name__}. {hint}")

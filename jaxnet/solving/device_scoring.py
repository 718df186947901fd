"""The costs of solutions inside a trace. They come from the problem's own data, which no network has rescaled."""

import abc
from typing import cast

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Shaped
from scipy import sparse

from jaxnet.core.arrays import AnyArray, append_axes
from jaxnet.core.problem import Encoding, Problem
from jaxnet.problems.binary.problem import BinaryProblem
from jaxnet.problems.function import Function
from jaxnet.problems.spin.problem import SpinProblem
from jaxnet.problems.tsp.metrics import SPHERICAL_METRICS
from jaxnet.problems.tsp.problem import TSP
from jaxnet.validation import InputError

type Solutions = Shaped[Array, "n batch"]
type Costs = Float[Array, " batch"]

_MAX_TABULATED_CITIES = 2048
_MAX_FLOAT32_INTEGER = 2**24


class DeviceScorer(eqx.Module):
    """The traceable counterpart of `Problem.compute_costs`."""

    @abc.abstractmethod
    def compute_costs(self, solutions: Solutions) -> Costs:
        """Return the cost of each flat solution, which is not finite for an invalid one."""


def create_scorer(problem: Problem, dtype: np.dtype) -> DeviceScorer:
    """Return the scorer of `problem`, whose arrays may be traced, for a run in the precision `dtype`."""
    if isinstance(problem, SpinProblem):
        return _SpinScorer(problem)
    if isinstance(problem, TSP) and problem.metric and problem.n > _MAX_TABULATED_CITIES:
        return _CoordinateScorer(problem)
    if isinstance(problem, BinaryProblem):
        _check_integer_constraints(problem, dtype)
        return _BoundedScorer(problem.encode(), np.zeros(1), np.full(1, problem.level_count - 1.0), is_integer=True)
    if isinstance(problem, Function):
        return _BoundedScorer(problem.encode(), problem.bounds[:, 0], problem.bounds[:, 1], is_integer=False)
    return _EncodingScorer(problem.encode(), problem.solution_shape)


class _EncodingScorer(DeviceScorer):
    """The scorer for an encoding that detects every invalid solution itself."""

    encoding: Encoding
    solution_shape: tuple[int, ...] = eqx.field(static=True)

    def compute_costs(self, solutions: Solutions) -> Costs:
        return self.encoding.compute_cost(solutions.reshape(*self.solution_shape, -1))


class _BoundedScorer(DeviceScorer):
    """The scorer for an encoding that assumes entries from `low` to `high`, which a user's `decode` may violate."""

    encoding: Encoding
    low: Float[AnyArray, "#n"]
    high: Float[AnyArray, "#n"]
    is_integer: bool = eqx.field(static=True)

    def compute_costs(self, solutions: Solutions) -> Costs:
        is_valid = (solutions >= append_axes(self.low, solutions)) & (solutions <= append_axes(self.high, solutions))
        is_valid &= solutions == jnp.floor(solutions) if self.is_integer else True
        return jnp.where(is_valid.all(0), self.encoding.compute_cost(solutions), jnp.nan)


class _SpinScorer(DeviceScorer):
    """zᵀMz + vᵀz + c in the problem's own variables. The encoding's form can lose precision by cancellation."""

    entries: Float[AnyArray, "..."]  # M, or its stored entries if it is sparse
    coordinates: tuple[Int[AnyArray, " entries"], ...] | None  # their rows and columns, or None if M is dense
    vector: Float[AnyArray, " n"]
    constant: Float[AnyArray, ""]
    sign: int = eqx.field(static=True)
    off_value: int = eqx.field(static=True)

    def __init__(self, problem: SpinProblem) -> None:
        matrix, self.vector, self.constant = problem.to_compact_storage().get_coefficients()
        stored = sparse.coo_array(matrix) if sparse.issparse(matrix) else None
        self.entries, self.coordinates = (matrix, None) if stored is None else (stored.data, stored.coords)
        self.sign, self.off_value = problem.sign, problem.off_value

    def compute_costs(self, solutions: Solutions) -> Costs:
        z = solutions.astype(float)
        if self.coordinates is None:
            quadratic = (z * jnp.matmul(self.entries, z)).sum(0)
        else:
            quadratic = jnp.matmul(self.entries, z[self.coordinates[0]] * z[self.coordinates[1]])
        values = quadratic + jnp.matmul(self.vector, z) + self.constant
        return jnp.where(((z == 1) | (z == self.off_value)).all(0), self.sign * values, jnp.nan)


class _CoordinateScorer(DeviceScorer):
    """The scorer of a large TSP, which builds no n × n array."""

    tsp: TSP

    def __init__(self, tsp: TSP) -> None:
        points = cast(np.ndarray, tsp.coordinates)
        origin = 0 if tsp.metric in SPHERICAL_METRICS else points[:1]  # float32 would round a large common offset
        self.tsp = eqx.tree_at(lambda tsp: tsp.coordinates, tsp, points - origin)

    def compute_costs(self, solutions: Solutions) -> Costs:
        is_valid = (jnp.sort(solutions, 0) == jnp.arange(len(solutions))[:, None]).all(0)
        return jnp.where(is_valid, self.tsp.distance(solutions, jnp.roll(solutions, -1, 0)).sum(0), jnp.nan)


def _check_integer_constraints(problem: BinaryProblem, dtype: np.dtype) -> None:
    """Raise an `InputError` if `dtype` would round an integer constraint, and so could accept a violation of it."""
    model = problem.model.clip_coefficients()
    magnitude = abs(model.A).sum(1).max(initial=0, where=model.is_integer_row)
    if dtype == np.float32 and magnitude >= _MAX_FLOAT32_INTEGER:
        raise InputError(
            f"In float32, the magnitudes of each integer constraint of `problem` must sum to less than "
            f"{_MAX_FLOAT32_INTEGER:,}, but one sum is {magnitude:,.0f}. Enable float64 with jax.enable_x64."
        )

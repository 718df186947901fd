"""Energies for the TSP, on outputs x[i, j] for city i at position j. No n² × n² weight matrix is built."""

import math
from dataclasses import KW_ONLY
from typing import ClassVar, cast

import equinox as eqx
from jaxtyping import Array, Float, Scalar, ScalarLike

from jaxnet.core.arrays import get_namespace
from jaxnet.core.energy import Energy
from jaxnet.core.linalg import sum_leading_axes
from jaxnet.core.parameters import POSITIVE, Parameter, parameter
from jaxnet.core.problem import Problem
from jaxnet.core.schedules import PowerOfN
from jaxnet.problems.binary.problem import reject_binary_problem
from jaxnet.problems.matrices import SquareMatrix
from jaxnet.problems.permutation import GridOutputs
from jaxnet.problems.tsp.encoding import TourGrid, compute_max_finite_distance
from jaxnet.problems.tsp.problem import TSP
from jaxnet.problems.tsp.spacing import compute_city_spacings
from jaxnet.problems.tsp.spacing_grid import SpacingTourGrid
from jaxnet.validation import InputError, as_finite_float, check_choice

_LOCAL_WEIGHTS = ("diagonal", "local_diagonal", "local_hardening")


def _evaluate_weight(weight: Parameter, n: int) -> Scalar:
    return weight.evaluate(n) if isinstance(weight, PowerOfN) else weight


def _sum_grid(x: GridOutputs) -> Float[Array, "..."]:
    return sum_leading_axes(x, 2)


def _as_scale(scale: float | str | None) -> float | str | None:
    if isinstance(scale, str):
        check_choice("scale", scale, ("spacing",))
    return scale if isinstance(scale, str | None) else as_finite_float("scale", scale, positive=True)


def require_tsp(caller: object, problem: Problem | None) -> TSP:
    """Return `problem` if it is a `TSP`. Otherwise raise an `InputError` that names the class of `caller`."""
    reject_binary_problem(caller, problem)
    if not isinstance(problem, TSP):
        raise InputError(
            f"`problem` must be a TSP for {type(caller).__name__}, but has type {type(problem).__name__}. "
            "Create one with jn.TSP(distances), jn.TSP.from_coordinates(xy) or jn.load(file)."
        )
    return problem


class _ScaledTourEnergy(Energy):
    """An energy that multiplies the distances by `scale`, since published weights assume cities in the unit square."""

    scale: float | str | None = eqx.field(default=None, kw_only=True, converter=_as_scale)

    def prepare(self, problem: Problem | None) -> TourGrid:
        tsp = require_tsp(self, problem)
        return TourGrid(distances := tsp.distances, tsp.symmetric, scale=self._compute_scale(distances))

    def _compute_scale(self, distances: SquareMatrix) -> ScalarLike:
        if self.scale is None:
            longest = compute_max_finite_distance(distances)
            return get_namespace(distances).where((longest >= 0.5) & (longest <= math.sqrt(2)), 1, 0.85 / longest)
        return 1 / compute_city_spacings(distances).mean() if isinstance(self.scale, str) else self.scale


class TourEnergy(_ScaledTourEnergy):
    """The TSP energy of the chaotic networks, on outputs x[i, j] for city i at position j.

        E = (A/2)·Σ(r_i − 1)² + (B/2)·Σ(c_j − 1)² + ((A + B)/2)·Σ x(1 − x) + (D/2)·L
        r_i = Σ_j x[i, j],    c_j = Σ_i x[i, j],    L = Σ_ijm d[i, m]·x[i, j]·x[m, j+1]

    On a permutation matrix, L is the tour length. Chen and Aihara (1995) write the energy with W1 = A = B and
    W2 = D/2. Separate A and B, and the x(1 − x) term in the SLF network, are inferred.

    Attributes:
        A: The weight of the row constraints: each city has one position.
        B: The weight of the column constraints: each position has one city.
        D: The weight of the tour length.
        scale: The factor that converts the problem's distances to d, since published weights assume the unit square.
            The default is 1 if the largest distance is between 0.5 and √2, and otherwise scales it to 0.85. With
            "spacing", the mean distance from a city to its three nearest neighbors becomes 1.
        diagonal: The cost of one city at two adjacent positions: d[i, i] = diagonal·s + local_diagonal·(s_i − s). The
            spacing s_i is the mean distance from city i to its three nearest neighbors, and s is its mean.
        local_diagonal: See `diagonal`.
        local_hardening: The weight h of the term (D/4)·h·Σ (s_i − s)·x(1 − x), under which isolated cities saturate
            first. None is 0 for these three parameters, and none of them changes the energy of a tour.
    """

    broadcasts: ClassVar[bool] = True
    neuronwise: ClassVar[bool] = True

    A: Parameter = parameter(1.0)
    B: Parameter = parameter(1.0)
    D: Parameter = parameter(2.0)
    _: KW_ONLY
    diagonal: Parameter = parameter(None)
    local_diagonal: Parameter = parameter(None)
    local_hardening: Parameter = parameter(None)

    def prepare(self, problem: Problem | None) -> TourGrid:
        grid = super().prepare(problem)
        return SpacingTourGrid(grid) if self._has_local_terms else grid

    def value(self, x: GridOutputs, data: TourGrid) -> Float[Array, "..."]:
        row, column, _, to_next, _ = data.compute_sums(x)
        A, B, D = self.A, self.B, self.D
        if self._has_local_terms:
            diagonal_input, hardening = self._compute_local_terms(x, data)
            to_next += (diagonal_input + hardening * (1 - x)) / 2
        penalty = A * _sum_grid((row - 1) ** 2) + B * _sum_grid((column - 1) ** 2)
        return (penalty + (A + B) * _sum_grid(x * (1 - x)) + D * _sum_grid(x * to_next)) / 2

    def force(self, x: GridOutputs, data: TourGrid) -> GridOutputs:
        row, column, _, to_next, from_previous = data.compute_sums(x)
        A, B, D = self.A, self.B, self.D
        if self._has_local_terms:
            diagonal_input, hardening = self._compute_local_terms(x, data)
            to_next += diagonal_input + hardening * (0.5 - x)
        return (A + B) * x - (A * row - (A + B) / 2) - B * column - D / 2 * (to_next + from_previous)

    def get_implied_settings(self) -> dict[str, Parameter]:
        """Return the value 0 for each weight of a local term that is None."""
        return {name: 0.0 for name in _LOCAL_WEIGHTS if getattr(self, name) is None}

    @property
    def _has_local_terms(self) -> bool:
        return any(getattr(self, name) is not None for name in _LOCAL_WEIGHTS)

    def _compute_local_terms(self, x: GridOutputs, data: TourGrid) -> tuple[GridOutputs, Array]:
        """Return d[i, i]·(x[i, j+1] + x[i, j−1]), and h·(s_i − s)."""
        mean, deviation, adjacent_outputs = cast(SpacingTourGrid, data).compute_local_inputs(x)
        weights = (getattr(self, name) for name in _LOCAL_WEIGHTS)
        diagonal, local_diagonal, hardening = (0 if weight is None else weight for weight in weights)
        return (diagonal * mean + local_diagonal * deviation) * adjacent_outputs, hardening * deviation


class FourTermEnergy(_ScaledTourEnergy):
    """The TSP energy of Hopfield and Tank (1985). `TourEnergy` defines r, c, L and `scale`.

        E = (A/2)·Σ x(r_i − x) + (B/2)·Σ x(c_j − x) + (C/2)·(Σx − bias·n)² + D·L

    Attributes:
        A: The weight of the row inhibition.
        B: The weight of the column inhibition.
        C: The weight of the constraint on the sum of all outputs.
        D: The weight of the tour length.
        bias: The target of that sum, relative to n. For ten cities, Hopfield and Tank raised the bias current from
            C·10 to C·15, which is `bias=1.5`.
    """

    broadcasts: ClassVar[bool] = True
    neuronwise: ClassVar[bool] = True

    A: Parameter = parameter(500.0)
    B: Parameter = parameter(500.0)
    C: Parameter = parameter(200.0)
    D: Parameter = parameter(500.0)
    bias: Parameter = parameter(1.0, POSITIVE)

    def value(self, x: GridOutputs, data: TourGrid) -> Float[Array, "..."]:
        row, column, total, to_next, _ = data.compute_sums(x)
        A, B, C, D = self.A, self.B, self.C, self.D
        inhibition = _sum_grid(x * (A * (row - x) + B * (column - x)))
        return (inhibition + C * _sum_grid((total - self.bias * data.n) ** 2)) / 2 + D * _sum_grid(x * to_next)

    def force(self, x: GridOutputs, data: TourGrid) -> GridOutputs:
        row, column, total, to_next, from_previous = data.compute_sums(x)
        A, B, C, D = self.A, self.B, self.C, self.D
        return (A + B) * x - (A * row + C * (total - self.bias * data.n)) - B * column - D * (to_next + from_previous)


class ImprovedEnergy(_ScaledTourEnergy):
    """The two-weight TSP energy of the Hopfield TSP tutorial. `TourEnergy` defines r, c, L and `scale`.

        E = (A/2)·[Σ(r_i − 1)² + Σ(c_j − 1)²] + (D/2)·L

    The constraint weight `A` defaults to n², and the tour length weight `D` to n/2. `gradient="published"` selects the
    published force, which finds tours. It includes only the next position, with weight D, so it is not −∇E.
    `gradient="exact"` selects −∇E, under which the energy decreases.
    """

    broadcasts: ClassVar[bool] = True
    neuronwise: ClassVar[bool] = True

    A: Parameter = parameter(PowerOfN(1.0, 2.0))
    D: Parameter = parameter(PowerOfN(0.5, 1.0))
    gradient: str = eqx.field(default="published", static=True)

    def __check_init__(self) -> None:
        check_choice("gradient", self.gradient, ("published", "exact"))

    def value(self, x: GridOutputs, data: TourGrid) -> Float[Array, "..."]:
        row, column, _, to_next, _ = data.compute_sums(x)
        A, D = _evaluate_weight(self.A, data.n), _evaluate_weight(self.D, data.n)
        return (A * (_sum_grid((row - 1) ** 2) + _sum_grid((column - 1) ** 2)) + D * _sum_grid(x * to_next)) / 2

    def force(self, x: GridOutputs, data: TourGrid) -> GridOutputs:
        row, column, _, to_next, from_previous = data.compute_sums(x)
        A, D = _evaluate_weight(self.A, data.n), _evaluate_weight(self.D, data.n)
        is_published = self.gradient == "published"
        return -A * ((row - 2) + column) - D * (to_next if is_published else (to_next + from_previous) / 2)

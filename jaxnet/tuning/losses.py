"""The default loss of one restart. It needs no optimum, and does not depend on the scale of a problem."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, ScalarLike

from jaxnet.core.linalg import sum_leading_axes
from jaxnet.core.network import Data, State
from jaxnet.core.problem import Problem
from jaxnet.core.tolerances import UNKNOWN_REFERENCE, SuccessCriterion
from jaxnet.problems.permutation import GridOutputs
from jaxnet.problems.tsp.encoding import TourGrid
from jaxnet.tuning.objectives import CustomObjective, Objective, RestartGroup, ScoredRestarts

_TOUR_PENALTY = 0.15  # with the violation term, a tour that omits one city counts as about 30% too long
_DEFAULT_PENALTY = 5.0  # in standard deviations of the valid costs
_VIOLATION_WEIGHT = 0.1  # gives the loss a gradient where no restart is valid


class TrialResult(NamedTuple):
    """One value for each restart of a trial. A cost is exact, or NaN if there was no valid solution."""

    final_costs: np.ndarray
    best_costs: np.ndarray
    steps: np.ndarray
    # The custom loss; the flat solution, for a custom objective; `compute_violation` of a square grid of outputs; or 0.
    measurements: np.ndarray

    def split(self, count: int) -> list[TrialResult]:
        """Return `count` results with equal numbers of consecutive restarts."""
        return list(map(TrialResult._make, zip(*(np.split(array, count) for array in self), strict=True)))


class Scorer:
    """Converts the trial results of one problem to the pseudo-values of `objective`.

    Success means reaching the value `reference`, or else the best cost in any result that has been scored.
    """

    def __init__(
        self,
        problem: Problem,
        data: Data,
        objective: Objective,
        has_custom_loss: bool = False,
        reference: float | None = None,
        max_steps: int = 1,
    ) -> None:
        self.objective, self._problem, self._has_custom_loss = objective, problem, has_custom_loss
        self._is_tour, self._max_steps, self._best_cost = isinstance(data, TourGrid), max_steps, math.inf
        self._random_length = _estimate_random_tour_length(data.costs) if self._is_tour else None
        self._penalty = _TOUR_PENALTY if self._random_length else _DEFAULT_PENALTY
        self._center_and_scale: tuple[float, float] | None = None
        self._criterion = None
        if reference is not None:
            self._criterion = SuccessCriterion.from_user_cost(problem, problem.sign * reference)

    def compute_losses(self, *results: TrialResult) -> Float[np.ndarray, "results restarts"]:
        """Return the objective's pseudo-value of each restart. The rows are comparable with each other."""
        return np.array([self.objective.compute_pseudo_values(restarts) for restarts in self.score_restarts(*results)])

    def score_restarts(self, *results: TrialResult) -> list[ScoredRestarts]:
        """Score `results`. A tour grid should converge to its tour, so it has its final cost, and others their best."""
        costs = np.array([result.final_costs if self._is_tour else result.best_costs for result in results])
        self._best_cost = np.fmin.reduce([result.best_costs for result in results], None, initial=self._best_cost)
        criterion = self._criterion or _create_criterion(self._problem, self._best_cost)
        if isinstance(objective := self.objective, CustomObjective):
            losses = np.array([objective.evaluate_groups(self._split_into_groups(result)) for result in results])
        else:
            losses = self._compute_restart_losses(costs, np.array([result.measurements for result in results]))
        return [
            ScoredRestarts(
                losses=losses[i],
                relative_losses=losses[i] / self._penalty,
                valid=~np.isnan(costs[i]),
                gaps=criterion.compute_gaps(costs[i]),
                successes=criterion.is_met_by(costs[i]),
                steps=result.steps,
                max_steps=self._max_steps,
            )
            for i, result in enumerate(results)
        ]

    def _compute_restart_losses(self, costs: np.ndarray, measurements: np.ndarray) -> np.ndarray:
        """Return each restart's loss. An invalid restart gets the largest mean loss of any row, plus a penalty."""
        if self._has_custom_loss:
            return np.where(np.isfinite(measurements), measurements, np.inf)
        losses = self._normalize_costs(costs)
        baseline = max((np.nanmean(row) for row in losses if not np.isnan(row).all()), default=0)
        violations = _VIOLATION_WEIGHT * np.log1p(np.nan_to_num(measurements, nan=1e6, posinf=1e6))
        return np.where(np.isnan(losses), baseline + self._penalty + violations, losses)

    def _split_into_groups(self, result: TrialResult) -> Iterator[RestartGroup]:
        problem = self._problem
        for part in result.split(len(result.steps) // self.objective.group_size):
            values, best_values = (problem.sign * costs + 0.0 for costs in (part.final_costs, part.best_costs))
            solutions = problem.unflatten_solutions(part.measurements)
            yield RestartGroup(solutions, values, ~np.isnan(values), best_values, part.steps, problem)

    def _normalize_costs(self, costs: np.ndarray) -> np.ndarray:
        """Return log(cost / random tour length), or else asinh of the cost standardized by the first valid costs."""
        if self._random_length:
            ratios: np.ndarray = costs / self._random_length
            return np.log(ratios.clip(min=1e-9))
        if self._center_and_scale is None and (valid := costs[~np.isnan(costs)]).size:
            best = SuccessCriterion.from_computed_cost(self._problem, float(valid.min()))
            # Costs that differ only by rounding error define no scale, nor does a cost within rounding error of 0.
            fallback = 1e-3 * abs(best.cost) if abs(best.cost) > best.tolerance else 1.0
            self._center_and_scale = np.median(valid), fallback if best.is_met_by(valid).all() else np.std(valid)
        center, scale = self._center_and_scale or (0.0, 1.0)
        return np.arcsinh((costs - center) / scale)


def _create_criterion(problem: Problem, best_cost: float) -> SuccessCriterion:
    """Return the criterion for reaching `best_cost`, which is infinite while there is no valid solution."""
    return SuccessCriterion.from_computed_cost(problem, best_cost) if best_cost < math.inf else UNKNOWN_REFERENCE


def _estimate_random_tour_length(costs: Float[np.ndarray, "n n"]) -> float | None:
    """Return the mean tour length, or None if `costs` has a negative edge or no positive one."""
    edges: np.ndarray = costs[np.isfinite(costs) & ~np.eye(len(costs), dtype=bool)]
    positive_edges: np.ndarray = edges[edges > 0]
    if not positive_edges.size or edges.min() < 0:
        return None
    max_cost: np.floating = 10 * np.median(positive_edges)  # a huge cost represents a missing edge
    return float(len(costs) * np.minimum(edges, max_cost).mean())


def compute_violation[Grid: (np.ndarray, Array)](x: Grid) -> Grid:
    """Return Σ(column sum − 1)² + Σ(row sum − 1)² + Σ|x(1 − x)| over the first two axes: 0 for a permutation matrix."""
    sum_errors = ((x.sum(0) - 1) ** 2).sum(0) + ((x.sum(1) - 1) ** 2).sum(0)
    return sum_errors + abs(x * (1 - x)).sum((0, 1))


def compute_soft_tour_loss(t: ScalarLike, state: State, x: GridOutputs, data: TourGrid) -> Float[Array, "..."]:
    """Return a differentiable surrogate loss: the relaxed tour length over half a random tour's, plus the violation."""
    scale = jax.lax.stop_gradient(jnp.abs(data.distances).sum() / (2 * max(data.n - 1, 1))) + 1e-30
    return sum_leading_axes(x * data.compute_sums(x).successor_distance, 2) / scale + compute_violation(x) / 4

"""The objectives of tuning, each of which is a statistic of a group of restarts on one problem.

An objective gives every restart a pseudo-value: the statistic plus that restart's influence on it. Their mean is the
statistic, and their variance approximates its standard error. Gradient estimates and the convergence test therefore
treat every objective like a mean. See Efron and Tibshirani, "An Introduction to the Bootstrap" (1993).
"""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import ClassVar, NamedTuple

import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Bool, Float, Int, Shaped

from jaxnet.core.problem import Problem
from jaxnet.core.tolerances import compute_restarts_to_solution
from jaxnet.validation import InputError, as_count, check_choice

type PseudoValues = Float[np.ndarray, " restarts"]

_MEAN_WEIGHT = 0.03  # of the mean loss, which keeps restarts valid where the best ones alone would not
_SUCCESS_RATE_LOSS_WEIGHT, _TIME_TO_SOLUTION_LOSS_WEIGHT = 0.03, 0.1  # of the mean relative loss
_MIN_SUCCESS_COUNT = 2  # the best restarts stand in for missing successes
_TIMEOUT_PENALTY = 10  # on the time to solution of a group with no success, as in the PAR10 score of solver contests


class RestartGroup(NamedTuple):
    """The decoded results of restarts with equal parameters on one problem, as a custom objective receives them.

    Attributes:
        solutions: The solution that each restart's final state represents.
        values: The exact value of each solution, in the problem's own sign. It is NaN for an invalid one.
        valid: Whether each solution is valid.
        best_values: The best value that each restart visited, or NaN if it visited no valid solution.
        steps: The number of steps that each restart ran.
        problem: The problem.
    """

    solutions: Shaped[np.ndarray, "restarts ..."]
    values: Float[np.ndarray, " restarts"]
    valid: Bool[np.ndarray, " restarts"]
    best_values: Float[np.ndarray, " restarts"]
    steps: Int[np.ndarray, " restarts"]
    problem: Problem


type GroupFunction = Callable[[RestartGroup], ArrayLike]


class ScoredRestarts(NamedTuple):
    """Restarts on one problem, with what the objectives read of them."""

    losses: Float[np.ndarray, " restarts"]  # infinite only for a custom loss or objective
    relative_losses: Float[np.ndarray, " restarts"]  # in units of the penalty for an invalid restart
    valid: Bool[np.ndarray, " restarts"]
    gaps: Float[np.ndarray, " restarts"]  # to the reference; NaN if invalid
    successes: Bool[np.ndarray, " restarts"]
    steps: Int[np.ndarray, " restarts"]
    max_steps: int  # the longest run that the tuner may choose
    elite_fraction: float = 0.0  # if positive, an objective of the best restarts is relaxed to this fraction of them

    def merge(self, other: ScoredRestarts, mask: Bool[np.ndarray, " restarts"]) -> ScoredRestarts:
        """Return the restarts of `other` where `mask` is true, and these restarts elsewhere."""
        arrays = {name: value for name, value in self._asdict().items() if isinstance(value, np.ndarray)}
        merged = {name: np.where(mask, getattr(other, name), value) for name, value in arrays.items()}
        return ScoredRestarts._make((self._asdict() | merged).values())


class Objective:
    """The mean loss of the restarts, and the base class of the other objectives."""

    accepts_custom_loss: ClassVar[bool] = True
    is_mean: ClassVar[bool] = True  # whether each pseudo-value depends on its own group of restarts only
    counts_steps: ClassVar[bool] = False  # whether a longer run costs more

    @property
    def name(self) -> str:
        return "mean"

    @property
    def group_size(self) -> int:
        """The number of consecutive restarts that must have equal parameters, and get one common pseudo-value."""
        return 1

    @property
    def min_restarts(self) -> int:
        """The number of restarts on one problem that an estimate needs."""
        return self.group_size

    def compute_pseudo_values(self, restarts: ScoredRestarts) -> PseudoValues:
        """Return a value for each restart, whose mean is the loss to minimize."""
        return restarts.losses

    def summarize(self, problems: Sequence[ScoredRestarts]) -> float | None:
        """Return the objective over several problems in its own unit, or None if that is the loss."""
        return None


@dataclasses.dataclass(frozen=True)
class BestOf(Objective):
    """The tuning objective that is the expected best result of `count` restarts.

    Attributes:
        count: The number of restarts of which only the best one counts.
    """

    is_mean: ClassVar[bool] = False

    count: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "count", as_count("count", self.count))

    @property
    def name(self) -> str:
        return f"BestOf({self.count})"

    @property
    def min_restarts(self) -> int:
        return 2 * self.count

    def compute_pseudo_values(self, restarts: ScoredRestarts) -> PseudoValues:
        if not np.isfinite(restarts.losses).any():
            return restarts.losses
        losses = replace_nonfinite(restarts.losses)
        count = min(self.count, round(1 / restarts.elite_fraction)) if restarts.elite_fraction else self.count
        minima = _compute_expected_minima(losses, count)
        best = minima.mean() + count * (minima - minima.mean())
        return (1 - _MEAN_WEIGHT) * best + _MEAN_WEIGHT * losses

    def summarize(self, problems: Sequence[ScoredRestarts]) -> float:
        """Return the mean gap of the best of `count` restarts. An invalid restart counts as the worst valid one."""
        gaps = [np.nan_to_num(item.gaps, nan=np.fmax.reduce(item.gaps)) for item in problems]
        return float(np.mean([_compute_expected_minima(row, self.count) for row in gaps]))


class SuccessRate(Objective):
    """The fraction of restarts that reach the reference."""

    accepts_custom_loss: ClassVar[bool] = False
    is_mean: ClassVar[bool] = False

    @property
    def name(self) -> str:
        return "success_rate"

    @property
    def min_restarts(self) -> int:
        return 64

    def compute_pseudo_values(self, restarts: ScoredRestarts) -> PseudoValues:
        elite = _select_elite(restarts)
        return elite.mean() - elite - restarts.successes.mean() + _SUCCESS_RATE_LOSS_WEIGHT * restarts.relative_losses

    def summarize(self, problems: Sequence[ScoredRestarts]) -> float:
        return float(np.mean([restarts.successes for restarts in problems]))


class TimeToSolution(SuccessRate):
    """The logarithm of the network steps that reach the reference with 99% probability."""

    counts_steps: ClassVar[bool] = True

    @property
    def name(self) -> str:
        return "time_to_solution"

    def compute_pseudo_values(self, restarts: ScoredRestarts) -> PseudoValues:
        steps, elite, count = restarts.steps, _select_elite(restarts), len(restarts.steps)
        rate = min(float(elite.mean()), 1 - 0.5 / count) or 1 / count
        # The derivative of the logarithm of the restart count with respect to the success rate.
        influences = (elite.mean() - elite) / max((1 - rate) * -math.log1p(-rate), rate / 2)
        influences += steps / steps.mean() - 1
        if restarts.successes.any():
            total_steps = _compute_steps_to_solution(restarts)
        else:  # a shorter run must not count as better
            total_steps = _TIMEOUT_PENALTY * restarts.max_steps * compute_restarts_to_solution(1 / count)
        return math.log(total_steps) + influences + _TIME_TO_SOLUTION_LOSS_WEIGHT * restarts.relative_losses

    def summarize(self, problems: Sequence[ScoredRestarts]) -> float:
        return float(np.median([_compute_steps_to_solution(restarts) for restarts in problems]))


@dataclasses.dataclass(frozen=True)
class CustomObjective(Objective):
    """The mean of a user's `function` over groups of `size` restarts."""

    accepts_custom_loss: ClassVar[bool] = False

    function: GroupFunction
    size: int

    @property
    def name(self) -> str:
        """The function's name as a call, which differs from the name of every built-in objective."""
        return f"{getattr(self.function, '__name__', type(self.function).__name__)}(group)"

    @property
    def group_size(self) -> int:
        return self.size

    def evaluate_groups(self, groups: Iterable[RestartGroup]) -> Float[np.ndarray, " restarts"]:
        """Return each restart's loss, which is the result of `function` for its group."""
        values = list(map(self._evaluate_group, groups))
        return np.repeat(np.where(np.isfinite(values), values, np.inf), self.size)

    def _evaluate_group(self, group: RestartGroup) -> float:
        value = np.asarray(self.function(group))
        if value.shape or value.dtype.kind not in "biuf":
            raise InputError(
                f"`objective` must return a real scalar, but returns {value.dtype} of shape {value.shape}."
            )
        return float(value)


_NAMED_OBJECTIVES = {objective.name: objective for objective in (Objective(), SuccessRate(), TimeToSolution())}


def as_objective(objective: str | BestOf | GroupFunction, group_size: int) -> Objective:
    """Validate and convert the arguments `objective` and `group_size` of `tune`."""
    if isinstance(objective, str):
        check_choice("objective", objective, _NAMED_OBJECTIVES)
        return _NAMED_OBJECTIVES[objective]
    if isinstance(objective, BestOf):
        return objective
    if not callable(objective) or objective is BestOf:
        expected = f"{', '.join(map(repr, _NAMED_OBJECTIVES))}, jn.BestOf(count) or a function of a group of results"
        raise InputError(f"`objective` must be {expected}, but is {objective!r:.60}.")
    return CustomObjective(objective, as_count("group_size", group_size))


def get_summary_format(name: str) -> dict[str, str]:
    """Return the label and the format specification of `summarize` for the objective `name`, if it has one."""
    formats = {"success_rate": {"success": ".1%"}, "time_to_solution": {"steps to solution": ",.0f"}}
    return {f"{name} gap": "z.2%"} if name.startswith("BestOf(") else formats.get(name, {})


def replace_nonfinite(losses: np.ndarray) -> np.ndarray:
    """Replace each NaN or infinity in `losses` with a value above all finite ones."""
    finite = losses[np.isfinite(losses)] if np.isfinite(losses).any() else np.zeros(1)
    return np.where(np.isfinite(losses), losses, finite.max() + (np.ptp(finite) or abs(finite[0]) or 1))


def _compute_expected_minima(values: np.ndarray, count: int) -> PseudoValues:
    """Return, for each of `values`, the mean of its minimum with `count` − 1 others, over all choices of those."""
    order, size = np.argsort(values), len(values)
    # The probability that all the others lie above the k lowest of the remaining values, for k = 1, 2, ...
    remaining = np.arange(size - 1, 0, -1)
    survival = np.cumprod(np.maximum(1 - (count - 1) / remaining, 0))
    increments = np.diff(values[order], prepend=0) * np.append(1, survival)
    return np.cumsum(increments)[np.argsort(order)]


def _select_elite(restarts: ScoredRestarts) -> Float[np.ndarray, " restarts"]:
    """Return 1 for each success and for the restarts with the lowest losses, and otherwise 0."""
    count = max(int(restarts.elite_fraction * len(restarts.losses)), _MIN_SUCCESS_COUNT)
    threshold = np.sort(restarts.losses)[count]
    return (restarts.successes | (restarts.losses < threshold)).astype(float)


def _compute_steps_to_solution(restarts: ScoredRestarts) -> float:
    return float(restarts.steps.mean()) * compute_restarts_to_solution(float(restarts.successes.mean()))

"""The convergence test: paired comparisons of the loss at a point with the loss at points around it.

An optimizer also stops where its learning rate has decayed or the loss is flat, so small steps prove no convergence.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxnet.engine.batch import SweptValues
from jaxnet.tuning.evaluation import Minibatch, TrialRunner, TuningCase
from jaxnet.tuning.objectives import replace_nonfinite
from jaxnet.tuning.parameter_transform import ParameterTransform, Point, Points

# Steps are in the coordinates of `ParameterTransform`, where 0.1 is about 10%.
_NEAR_STEPS = (0.05, 0.5)
_FAR_STEPS = (2.0, 5.0, 10.0, 20.0, 60.0)  # the last reaches the limit of a coordinate
_VALLEY_STEPS = (0.003, 0.01, 0.03, 0.1, 0.3, 1.0)  # only a short step stays inside a curved valley
_DIFFERENCE_STEP = 0.003
_MIN_VALLEY_LENGTH = 0.1
_MAX_AXIS_COUNT = 128  # with more coordinates, each parameter is tested along its recent displacement
_MAX_NEWTON_SIZE = 12  # coordinates, since the Hessian needs an evaluation for each pair
_NEGLIGIBLE_CHANGE = 0.01  # relative to a value's scale
_MIN_RESTARTS, _MAX_RESTARTS = 16, 128  # for each point, over all problems
_MIN_GROUP_COUNT = 8  # for each point; the restarts of one group of a custom objective are a single sample
_COORDINATE_RESTARTS = 1536  # divided among the coordinates, within those limits
_CONFIRMING_CASE_COUNT = 16
_UPDATE_FRACTION = 0.04  # of the updates' restarts; it limits `_COORDINATE_RESTARTS`
_FIRST_RESTART_INDEX = 3 * 2**30  # neither the updates nor the final comparison use these restarts

# The reasons in `Tuned.unconverged`.
_LOWER_LOSS = "the loss is lower at another value"
_LOWER_LOSS_ACROSS_ZERO = "it keeps its sign, but the loss is lower beyond 0, so pass bounds that include 0"
_UNBOUNDED = "its size grows without limit, so pass bounds"


class LossDecrease(NamedTuple):
    """The decrease of the loss from one point to a candidate point, over restarts with the same initial states."""

    mean: float
    threshold: float  # up to which `mean` may be sampling error or rounding error
    is_flat: bool  # whether no restart's loss changed by more than rounding error
    loss: float  # the mean at the candidate

    @property
    def is_significant(self) -> bool:
        return self.mean > self.threshold

    def add_error(self, error: float) -> LossDecrease:
        return self._replace(threshold=self.threshold + error)


class Improvement(NamedTuple):
    """A point with a significantly lower loss, and the estimated distance from the tested point to the optimum."""

    loss: float
    point: Point
    distance: float


class ConvergenceTest:
    """Line searches that test whether a point is near a local minimum of the loss on `cases`.

    The test takes fewer restarts if `update_restarts`, the number in all updates, is small.
    """

    def __init__(
        self, transform: ParameterTransform, runner: TrialRunner, cases: Sequence[TuningCase], update_restarts: float
    ) -> None:
        restart_count = int(min(_COORDINATE_RESTARTS, _UPDATE_FRACTION * update_restarts)) // transform.size
        restart_count, objective = min(max(restart_count, _MIN_RESTARTS), _MAX_RESTARTS), cases[0].scorer.objective
        restart_count = max(restart_count, _MIN_GROUP_COUNT * objective.group_size)
        case_count = min(-(-restart_count // objective.min_restarts), len(cases))
        confirming = cases[: max(2 * case_count, _CONFIRMING_CASE_COUNT)] if case_count < len(cases) else []
        case_restarts = max(-(-restart_count // case_count), objective.min_restarts)
        case_restarts += -case_restarts % math.lcm(*(case.group_size for case in cases))  # no restart is repeated
        indices = itertools.batched(itertools.count(_FIRST_RESTART_INDEX), case_restarts, strict=True)
        # If only some problems can be scanned, a step that helps on them must be confirmed on more.
        self._minibatch, self._confirmation = (
            [(case, np.array(next(indices))) for case in members] for members in (cases[:case_count], confirming)
        )
        self._transform, self._runner, self._objective = transform, runner, objective

    def evaluate_point(self, point: Point, displacement: Point) -> tuple[dict[str, str], Improvement | None]:
        """Return the reason for each parameter that has not converged at `point`, and the best improvement, if any.

        `displacement` is the sum of the optimizer's recent steps, which is one of the search directions.
        """
        transform, directions = self._transform, self._choose_directions(displacement)
        lines = self._scan_lines(point, directions, _NEAR_STEPS)
        error = self._estimate_baseline_error([decrease for decrease, _ in lines])
        lines = [[decrease.add_error(error) for decrease in line] for line in lines]
        varying = [decrease for decrease, _ in lines if not decrease.is_flat]
        is_smooth = bool(varying) and all(abs(decrease.mean) > decrease.threshold for decrease in varying)
        # Where the loss falls or is exactly flat, the optimum may be orders of magnitude away.
        extended = [i for i, (_, decrease) in enumerate(lines) if decrease.is_significant or decrease.is_flat]
        for i, far_line in zip(extended, self._scan_lines(point, directions[extended], _FAR_STEPS), strict=True):
            lines[i] += [decrease.add_error(error) for decrease in far_line]
        steps = _NEAR_STEPS + _FAR_STEPS
        searches = [self._select_step(point, directions[i], steps, line) for i, line in enumerate(lines)]
        if transform.size > 1 and is_smooth:
            searches.append(self._search_valley(point, displacement))
        searches = self._confirm_steps(point, searches)
        improvements = list(filter(None, searches))
        unconverged: dict[str, str] = {}
        for improvement in improvements:
            changes = abs(improvement.point - point)
            unconverged |= dict.fromkeys(transform.get_names(changes > 0.3 * changes.max()), _LOWER_LOSS)
        unconverged |= dict.fromkeys(transform.get_names(transform.find_unbounded(point)), _UNBOUNDED)
        for name, values in transform.compute_values_across_zero(point).items():
            if any(decrease.add_error(error).is_significant for decrease in self._measure_decreases(point, values)):
                unconverged[name] = _LOWER_LOSS_ACROSS_ZERO
        improvements += self._combine_steps(point, list(filter(None, searches[: len(directions) // 2 * 2])))
        return unconverged, min(improvements, key=lambda improvement: improvement.loss, default=None)

    def _estimate_baseline_error(self, nearest: Sequence[LossDecrease]) -> float:
        """Return how far sampling has raised the loss at the tested point, from the decreases to its `nearest` points.

        If its restarts miss a rare success, their variance does not show that, and every other point seems better.
        Opposite steps have opposite effects, so a positive median is that error. A mean's variance covers its error.
        """
        return 0.0 if self._objective.is_mean else max(float(np.median([decrease.mean for decrease in nearest])), 0.0)

    def _measure_decreases(
        self, point: Point, candidates: SweptValues, minibatch: Minibatch = ()
    ) -> list[LossDecrease]:
        """Compare the loss at `point` with that at each set of parameter values on the last axis of `candidates`."""
        values = self._transform.compute_values(point[None])
        values = jax.tree.map(lambda *leaves: np.concatenate(leaves, -1), values, candidates)
        pairs = []
        for case, (baseline, *others) in self._runner.compare_points(values, minibatch or self._minibatch):
            losses = [replace_nonfinite(case.scorer.compute_losses(baseline, other)) for other in others]
            pairs.append(np.array(losses)[..., :: case.scorer.objective.group_size])
        epsilon = float(np.finfo(self._runner.options.dtype).eps)
        return [_compute_decrease(before, after, epsilon) for before, after in np.concatenate(pairs, -1)]

    def _combine_steps(self, point: Point, improvements: Sequence[Improvement]) -> list[Improvement]:
        """Return the sum of the steps from `point` to two or more `improvements`, if it lowers the loss."""
        if len(improvements) < 2:
            return []
        total_step = sum(improvement.point - point for improvement in improvements)
        combined = self._transform.clip_point(point + total_step)
        (decrease,) = self._measure_decreases(point, self._transform.compute_values(combined[None]))
        distance = max(improvement.distance for improvement in improvements)
        return [Improvement(decrease.loss, combined, distance)] if decrease.is_significant else []

    def _choose_directions(self, displacement: Point) -> Points:
        """Return the axes, their negatives and `displacement`, each scaled to a maximum norm of 1."""
        size = self._transform.size
        axes = np.eye(size) if size <= _MAX_AXIS_COUNT else np.zeros((len(self._transform.slices), size))
        if size > _MAX_AXIS_COUNT:
            for axis, indices in zip(axes, self._transform.slices.values(), strict=True):
                axis[indices] = displacement[indices] if displacement[indices].any() else 1
        directions = np.vstack([axes, -axes, *([displacement] if len(axes) > 1 and displacement.any() else [])])
        return directions / abs(directions).max(1, keepdims=True)

    def _scan_lines(self, point: Point, directions: Points, steps: Sequence[float]) -> list[list[LossDecrease]]:
        """Return the loss decrease at `point + step * direction`, indexed by direction and then by step."""
        if not len(directions):
            return []
        offsets = [np.outer(steps, direction) for direction in directions]
        decreases = self._measure_decreases(point, self._transform.compute_values(point + np.concatenate(offsets)))
        return [decreases[start : start + len(steps)] for start in range(0, len(decreases), len(steps))]

    def _select_step(
        self, point: Point, direction: Point, steps: Sequence[float], line: list[LossDecrease]
    ) -> Improvement | None:
        """Return the best of `steps` by `line`, or None if none is significant or the optimum is a nearby bound."""
        significant = [(decrease, steps[i]) for i, decrease in enumerate(line) if decrease.is_significant]
        if not significant:
            return None
        best, step = min(significant, key=lambda pair: pair[0].loss)
        target = self._transform.clip_point(point + step * direction)
        # A bound maps to an infinite coordinate, so the loss always decreases toward an optimum on a bound.
        changes = self._transform.compute_relative_changes(point, target)
        is_lowest_at_limit = steps[len(line) - 1] == _FAR_STEPS[-1] and line[-1].mean >= best.mean - best.threshold
        is_near_bound = is_lowest_at_limit or (np.count_nonzero(direction) > 1 and step >= _NEAR_STEPS[0])
        if is_near_bound and changes.max() < _NEGLIGIBLE_CHANGE:
            return None
        return Improvement(best.loss, target, step)

    def _confirm_steps(self, point: Point, searches: list[Improvement | None]) -> list[Improvement | None]:
        """Return `searches` with None for each step that does not also help on the confirming problems."""
        indices = [i for i, search in enumerate(searches) if search]
        if not (indices and self._confirmation):
            return searches
        targets = self._transform.compute_values(np.array([search.point for search in searches if search]))
        decreases = dict(zip(indices, self._measure_decreases(point, targets, self._confirmation), strict=True))
        return [search if search and decreases[i].is_significant else None for i, search in enumerate(searches)]

    def _search_valley(self, point: Point, displacement: Point) -> Improvement | None:
        """Search along the Newton step or `displacement`, since in a narrow valley the loss rises along every axis."""
        estimate = self._compute_newton_step(point) if self._transform.size <= _MAX_NEWTON_SIZE else displacement
        if not _MIN_VALLEY_LENGTH < (length := abs(estimate).max()) < np.inf:
            return None
        (line,) = self._scan_lines(point, estimate[None] / length, _VALLEY_STEPS)
        if (improvement := self._select_step(point, estimate / length, _VALLEY_STEPS, line)) is None:
            return None
        remaining = self._transform.compute_relative_changes(point, point + estimate).max()
        return improvement._replace(distance=length) if remaining >= _NEGLIGIBLE_CHANGE else None

    def _compute_newton_step(self, point: Point) -> Point:
        """Return the saddle-free Newton step from central differences: the Hessian's eigenvalues are made positive."""
        size, axes = self._transform.size, np.eye(self._transform.size)
        pairs = list(itertools.combinations(range(size), 2))
        directions = np.vstack([axes, *(axes[i] + axes[j] for i, j in pairs)])
        lines = self._scan_lines(point, directions, (_DIFFERENCE_STEP, -_DIFFERENCE_STEP))
        forward, backward = -np.array([[decrease.mean for decrease in line] for line in lines]).T
        gradient, curvatures = (forward - backward)[:size] / 2, forward + backward
        hessian = np.diag(curvatures[:size])
        for (i, j), curvature in zip(pairs, curvatures[size:], strict=True):
            hessian[i, j] = hessian[j, i] = (curvature - curvatures[i] - curvatures[j]) / 2
        if not (np.isfinite(hessian).all() and hessian.any()):
            return np.zeros(size)
        eigenvalues, eigenvectors = np.linalg.eigh(hessian)
        eigenvalues = np.maximum(abs(eigenvalues), 1e-8 * abs(eigenvalues).max())
        return -_DIFFERENCE_STEP * eigenvectors @ (gradient @ eigenvectors / eigenvalues)


def _compute_decrease(before: np.ndarray, after: np.ndarray, epsilon: float) -> LossDecrease:
    """Apply a paired z-test to the restarts' losses `before` and `after`, whose machine epsilon is `epsilon`."""
    # Many points are compared, so a false positive must be rare. A small sample has heavier tails.
    z_score = 3.25 + 32 / len(before)
    with np.errstate(all="ignore"):  # distant points may have huge losses
        differences, rounding_error = before - after, 8 * epsilon * abs(before).mean()
        threshold = z_score * differences.std() / np.sqrt(len(differences)) + rounding_error
        return LossDecrease(differences.mean(), threshold, abs(differences).max() <= rounding_error, after.mean())

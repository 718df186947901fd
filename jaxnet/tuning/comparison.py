"""The paired comparison on held-out initial states that decides whether `tune` has improved a network."""

import math
from collections.abc import Iterable, Sequence

import jax
import numpy as np

from jaxnet.tuning.evaluation import FIRST_HELD_OUT_INDEX, TrialRunner, TuningCase
from jaxnet.tuning.objectives import Objective, ScoredRestarts
from jaxnet.tuning.parameter_transform import ParameterTransform, Point
from jaxnet.tuning.result import Comparison, Score

_MIN_COMPARISON_RESTARTS = 1024  # of each network, over one set of problems
_MIN_COMPARISON_GROUPS = 32  # of a custom objective, each of which is one sample
_PERMUTATION_COUNT = 128
_RESTART_MULTIPLE = 16  # on each problem, so that the two networks fill a batch
_Z_SCORE = 1.645  # a one-sided test at the 5% level


def compare_networks(
    runner: TrialRunner, transform: ParameterTransform, point: Point, cases: Sequence[TuningCase]
) -> Comparison:
    """Compare the initial network with the one at `point`, on `cases` from the same held-out initial states."""
    objective = cases[0].scorer.objective
    multiple = math.lcm(_RESTART_MULTIPLE, objective.group_size)
    total_count = max(_MIN_COMPARISON_RESTARTS, _MIN_COMPARISON_GROUPS * objective.group_size)
    count = multiple * math.ceil(max(total_count / len(cases), objective.min_restarts) / multiple)
    values = jax.tree.map(
        lambda initial, final: np.concatenate([np.array(initial, final.dtype)[..., None], final], -1),
        transform.initial_values,
        transform.compute_values(point[None]),
    )
    indices = FIRST_HELD_OUT_INDEX + np.arange(len(cases) * count).reshape(len(cases), count)
    results = runner.compare_points(values, list(zip(cases, indices, strict=True)))
    before, after = zip(*(case.scorer.score_restarts(*pair) for case, pair in results), strict=True)
    return compare_restarts(objective, before, after)


def compare_restarts(
    objective: Objective, before: Sequence[ScoredRestarts], after: Sequence[ScoredRestarts]
) -> Comparison:
    """Compare two networks by their restarts on each problem, which are paired by their initial states."""
    estimate_error = _compute_paired_error if objective.is_mean else _estimate_permutation_error
    error = estimate_error(objective, before, after)
    return Comparison(_score_network(objective, before), _score_network(objective, after), error)


def _compute_losses(objective: Objective, problems: Iterable[ScoredRestarts]) -> np.ndarray:
    return np.concatenate([objective.compute_pseudo_values(restarts) for restarts in problems])


def _score_network(objective: Objective, problems: Sequence[ScoredRestarts]) -> Score:
    valid, gaps = np.concatenate([[restarts.valid, restarts.gaps] for restarts in problems], -1)
    loss, summary = float(_compute_losses(objective, problems).mean()), objective.summarize(problems)
    mean_gap = np.nan if np.isnan(gaps).all() else float(np.nanmean(gaps))
    return Score(loss, float(valid.mean()), mean_gap, loss if summary is None else summary)


def _compute_paired_error(
    objective: Objective, before: Sequence[ScoredRestarts], after: Sequence[ScoredRestarts]
) -> float:
    """Return the standard error of the mean difference between the groups whose losses are both finite."""
    losses = np.array([_compute_losses(objective, problems)[:: objective.group_size] for problems in (before, after)])
    differences = _subtract_finite_pairs(losses)
    return float(differences.std() / np.sqrt(len(differences))) if len(differences) else 0.0


def _estimate_permutation_error(
    objective: Objective, before: Sequence[ScoredRestarts], after: Sequence[ScoredRestarts]
) -> float:
    """Return the standard deviation of the difference in loss when the restarts of each pair are swapped at random.

    The variance of the pseudo-values would understate it: it omits the jump of the time to solution at the first
    success, and the higher-order terms of `BestOf`.
    """
    rng, losses = np.random.default_rng(0), np.empty((2, _PERMUTATION_COUNT))
    for i in range(_PERMUTATION_COUNT):
        masks = [rng.random(len(restarts.losses)) < 0.5 for restarts in before]
        for row, (first, second) in enumerate(((before, after), (after, before))):
            permuted = map(ScoredRestarts.merge, first, second, masks, strict=True)
            losses[row, i] = _compute_losses(objective, permuted).mean()
    differences = _subtract_finite_pairs(losses)
    return float(np.sqrt(np.mean(differences**2))) if len(differences) else 0.0


def _subtract_finite_pairs(losses: np.ndarray) -> np.ndarray:
    """Return the first row of `losses` minus the second, in the columns where both are finite."""
    first, second = losses[:, np.isfinite(losses).all(0)]
    return first - second


def is_improvement(comparison: Comparison, is_default_loss: bool) -> bool:
    """Return whether the loss decreased significantly and, under the default loss, the solutions are not worse."""
    before, after, error = comparison
    # The default loss also falls as invalid states approach valid ones, which gives no better solution.
    is_worse = after.valid_rate < before.valid_rate and (not after.valid_rate or after.mean_gap >= before.mean_gap)
    return after.loss < before.loss - _Z_SCORE * error and not (is_default_loss and is_worse)

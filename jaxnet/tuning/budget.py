"""The numbers of updates, restarts and starts with which `tune` searches."""

from collections.abc import Sequence
from typing import NamedTuple

from jaxnet.tuning.backpropagation import CPU_BATCH_SIZE
from jaxnet.tuning.evaluation import MIN_TRIAL_RESTARTS
from jaxnet.tuning.objectives import Objective
from jaxnet.validation import InputError, as_count

_DEFAULT_RESTARTS = {"smoothed": 512, "exact": 128}  # in one update, by `gradient`
_TIMED_RESTARTS = 1024  # if the objective counts steps, since a short run rarely succeeds
_MAX_TRIAL_COUNT = 8  # in one update
_CYCLE_UPDATES = 80
_MIN_MULTI_START_UPDATES = 20


class Budget(NamedTuple):
    """The validated arguments `updates`, `restarts` and `starts` of `tune`, with their defaults filled in."""

    update_count: int  # in one cycle
    is_open_ended: bool  # whether `updates` is None, so that cycles run until the parameters converge
    restarts: int  # in one update
    trial_count: int  # in one update, each of which has `trial_restarts` restarts on one problem
    trial_restarts: int
    start_count: int


def choose_budget(
    objective: Objective,
    names: Sequence[str],
    gradient: str,
    updates: int | None,
    restarts: int | None,
    starts: int | None,
) -> Budget:
    """Return the budget for tuning the parameters `names`. The other arguments are those of `tune`."""
    update_count = _CYCLE_UPDATES if updates is None else as_count("updates", updates)
    if restarts is None:
        is_timed = objective.counts_steps and "steps" in names
        restarts = max(_TIMED_RESTARTS if is_timed else _DEFAULT_RESTARTS[gradient], 2 * objective.min_restarts)
    restarts = as_count("restarts", restarts, 2)
    trial_count = _count_trials(restarts, objective, gradient)
    if starts is None:
        starts = trial_count if gradient == "smoothed" and update_count >= _MIN_MULTI_START_UPDATES else 1
    trial_restarts = -(-restarts // trial_count)
    return Budget(update_count, updates is None, restarts, trial_count, trial_restarts, as_count("starts", starts))


def _count_trials(restarts: int, objective: Objective, gradient: str) -> int:
    """Return the number of trials in an update of `restarts` restarts."""
    # A group of restarts with equal parameters needs another with the opposite perturbation.
    if restarts < (min_restarts := max(objective.min_restarts, 2 * objective.group_size)):
        raise InputError(f"`restarts` must be at least {min_restarts} for {objective.name}, but is {restarts}.")
    trial_count = -(-restarts // (CPU_BATCH_SIZE if gradient == "exact" else MIN_TRIAL_RESTARTS))
    return min(trial_count, restarts // min_restarts, _MAX_TRIAL_COUNT)

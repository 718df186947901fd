"""The warm-up of a search for an objective that reads only the best restarts, and so has a noisy gradient."""

from collections.abc import Sequence
from typing import NamedTuple

from jaxnet.core.schedules import has_schedules
from jaxnet.tuning.evaluation import TuningCase
from jaxnet.tuning.evolution_strategies import Cycle

_MIN_SHORTENED_STEPS = 1000  # of a full run, so that a shortened one still has 50


class WarmUp(NamedTuple):
    """Cycles of short runs, which are cheap enough to search widely, and the `next_cycle` that refines their result."""

    cycles: Sequence[Cycle]
    next_cycle: Cycle


# A slowly adapted covariance has less sampling error, and a warm-up has enough updates for it.
_RELAXED_CYCLE = Cycle(adaptation_rate=0.2, elite_fraction=1 / 4, holds_steps=True)
_SHORTENED_WARM_UP = WarmUp(
    [_RELAXED_CYCLE._replace(run_fraction=fraction) for fraction in (0.05, 0.05, 0.15)],
    Cycle(scale=0.5, adaptation_rate=0.2),
)
# Untuned parameters favor long runs. A run length that is tuned from the first update grows, and they adapt to it.
_TIMED_WARM_UP = WarmUp(
    [_RELAXED_CYCLE] * 4
    + [_RELAXED_CYCLE._replace(scale=0.7, elite_fraction=1 / 8)] * 3
    + [_RELAXED_CYCLE._replace(scale=0.5, elite_fraction=1 / 16)] * 3,
    Cycle(scale=0.3, adaptation_rate=0.2),
)


def choose_warm_up(names: Sequence[str], cases: Sequence[TuningCase]) -> WarmUp | None:
    """Return a warm-up for tuning the parameters `names`, or None if short runs cannot stand in for full ones."""
    objective = cases[0].scorer.objective
    if "steps" in names:
        return _TIMED_WARM_UP if objective.counts_steps else None
    network, is_long = cases[0].problems.network, all(case.problems.steps >= _MIN_SHORTENED_STEPS for case in cases)
    can_shorten = is_long and (network.anneals or has_schedules(network))
    return _SHORTENED_WARM_UP if can_shorten and not objective.is_mean else None

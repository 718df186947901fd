"""Relaxation of a batch of initial states to fixed points or 2-cycles."""

from typing import NamedTuple

import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Bool, Num

from jaxnet.analysis.driver import BatchRun, EnsembleDriver
from jaxnet.analysis.ensemble import Ensemble
from jaxnet.analysis.variables import StackedStates
from jaxnet.core.capabilities import HasUpdateOrder
from jaxnet.core.network import Network
from jaxnet.engine.observers import Observer


class Relaxation(NamedTuple):
    states: Num[np.ndarray, "starts n"]
    is_converged: Bool[np.ndarray, " starts"]
    is_cycling: Bool[np.ndarray, " starts"]


def relax_states(
    network: Network, initial_states: np.ndarray, max_checks: int, check_every: int = 1, dtype: DTypeLike | None = None
) -> Relaxation:
    """Run each row of `initial_states` until it equals its state at the last check, or at the one before (a cycle)."""
    # With a new random order in each sweep, a state that recurs may still converge.
    can_cycle = not (isinstance(network, HasUpdateOrder) and network.order == "random")

    def is_close(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        is_equal: np.ndarray = abs(a - b) < 1e-4 if a.dtype.kind == "f" else a == b
        return is_equal.all(0)

    def relax_batch(run: BatchRun) -> Relaxation:
        previous = current = final = np.asarray(run.state)
        is_converged = is_cycling = np.zeros(run.batch_size, bool)
        for _ in range(max_checks):
            run.advance_steps(check_every)
            before_previous, previous, current = previous, current, np.asarray(run.state)
            is_done = is_converged | is_cycling
            final = np.where(is_done, final, current) if is_done.any() else current
            is_converged = is_converged | (~is_done & is_close(current, previous))
            is_cycling = is_cycling | (~is_done & ~is_converged & is_close(current, before_previous) & can_cycle)
            if (is_converged | is_cycling).all():
                break
        return Relaxation(final, is_converged, is_cycling)

    ensemble = Ensemble(network, None, y0=StackedStates(initial_states), dtype=dtype)
    return EnsembleDriver(ensemble, Observer(), max_checks * check_every).map_batches(relax_batch)

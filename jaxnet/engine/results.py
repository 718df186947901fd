"""The results of restarts. Costs are recomputed in float64, on the accelerator if that is exact, else on the host."""

import enum
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Shaped
from numpy.typing import DTypeLike

from jaxnet.backend import devices
from jaxnet.backend.compilation import CompiledFunction
from jaxnet.core.arrays import AnyArray, cast_floats, get_namespace
from jaxnet.core.network_flags import is_builtin
from jaxnet.core.problem import Problem
from jaxnet.engine.batch import Batch
from jaxnet.engine.jobs import JobSlice, stack_data
from jaxnet.engine.plan import Plan
from jaxnet.engine.restart_tracker import TrackerState

_FLOAT64 = np.dtype(np.float64)


class Status(enum.StrEnum):
    """How a restart ended. Each member equals its string, such as "cut short".

    Attributes:
        FINISHED: It ran all its steps.
        SETTLED: It converged, and stopped early because more steps could not change its solution.
        DIVERGED: Its state became infinite or NaN.
        CUT_SHORT: Its batch was stopped by the time limit, the target or Ctrl-C.
        NOT_RUN: It was never started.
    """

    FINISHED = "finished"
    SETTLED = "settled"
    DIVERGED = "diverged"
    CUT_SHORT = "cut short"
    NOT_RUN = "not run"


STATUS_CODES = {status: np.int8(code) for code, status in enumerate(Status)}
STATUS_NAMES = np.array([status.value for status in Status])


class RestartResults(NamedTuple):
    """The final and the best solution of each restart. The cost of an invalid solution is NaN."""

    solutions: Shaped[np.ndarray, "restarts n"]
    costs: Float[np.ndarray, " restarts"]
    best_solutions: Shaped[np.ndarray, "restarts n"]
    best_costs: Float[np.ndarray, " restarts"]
    status_codes: Int[np.ndarray, " restarts"]
    steps: Int[np.ndarray, " restarts"]

    @classmethod
    def allocate(cls, count: int, n: int, solution_dtype: DTypeLike = np.int32) -> RestartResults:
        """Return the results of `count` restarts that have not run, for solutions of length `n`."""
        solutions = np.full((count, n), _get_fill_value(solution_dtype), solution_dtype)
        costs, status_codes = np.full(count, np.nan), np.full(count, STATUS_CODES[Status.NOT_RUN])
        return cls(solutions, costs, solutions.copy(), costs.copy(), status_codes, np.zeros(count, np.int32))

    @staticmethod
    def get_restart_bytes(solution_bytes: int) -> int:
        """Return the size in bytes of one restart in a `Result`, whose statuses are strings."""
        return 2 * solution_bytes + 56

    @property
    def started_count(self) -> int:
        return int((self.status_codes != STATUS_CODES[Status.NOT_RUN]).sum())

    def select(self, rows: slice) -> RestartResults:
        return RestartResults(*(array[rows] for array in self))


def score_batch(
    state: TrackerState, is_cut_short: bool, slices: Sequence[JobSlice], batch: Batch, plan: Plan, device: jax.Device
) -> RestartResults:
    """Return the results of a batch, including its padding. If an accelerator scores, the solutions stay on it."""
    if (scorer := compile_scorer(state, slices, batch, plan, device)) is not None:
        with devices.use_device(_FLOAT64, device):
            results = scorer(state, np.asarray(is_cut_short))
        vectors = {name: value for name, value in results._asdict().items() if value.ndim == 1}
        return results._replace(**jax.device_get(vectors))

    def score_on_host(final: np.ndarray, best: np.ndarray) -> Sequence[np.ndarray]:
        if batch.data_axis == "trajectories":  # such data is built in, and contains the exact costs
            data = stack_data([job.instance for job, _ in slices], plan, _FLOAT64, None)
            return [np.nan_to_num(data.compute_cost(solutions.T), posinf=np.nan) for solutions in (final, best)]
        costs = np.full((2, len(final)), np.nan)
        for i, job_slice in enumerate(slices):
            rows = slice(i * plan.group_size, i * plan.group_size + job_slice.restart_count)
            costs[:, rows] = _compute_cost_pairs(job_slice.job.instance.problem, final[rows], best[rows])
        return costs[0], costs[1]

    return build_results(TrackerState._make(map(np.asarray, state)), is_cut_short, score_on_host)


def compile_scorer(
    state: TrackerState, slices: Sequence[JobSlice], batch: Batch, plan: Plan, device: jax.Device
) -> Callable[[TrackerState, np.ndarray], RestartResults] | None:
    """Compile a function of `(state, is_cut_short)` that scores on `device`. Return None if the host must score."""
    instances = [job.instance for job, _ in slices]
    # A user's `decode` may return values that only the problem's own checks reject.
    has_custom_decode = not type(batch.network).decode.__module__.startswith("jaxnet.")
    if plan.is_on_cpu or has_custom_decode or batch.network.serial or not devices.has_float64(device):
        return None
    if not all(is_builtin(instance.problem) and instance.problem.has_exact_encoding for instance in instances):
        return None
    if len({instance.exact.signature for instance in instances}) > 1:
        return None
    with devices.use_device(_FLOAT64, device):
        batch = batch._replace(data=stack_data([instance.exact for instance in instances], plan, _FLOAT64, device))
        is_integral = np.asarray(all(instance.problem.is_integral for instance in instances))
        function = CompiledFunction(_score_on_device, device, state, np.asarray(False), batch, is_integral)
        function.compile()
    return lambda state, is_cut_short: function(state, is_cut_short, batch, is_integral)


def find_best_index(costs: Float[np.ndarray, " restarts"]) -> int | None:
    """Return the index of the first minimum of `costs`, or None if all are NaN."""
    index = int((costs == np.fmin.reduce(costs)).argmax())
    return None if np.isnan(costs[index]) else index


def fetch_row(array: AnyArray, index: int, axis: int = 0) -> np.ndarray:
    """Copy the slice of `array` at `index` along `axis` to the host, without transferring the rest."""
    if isinstance(array, np.ndarray) or devices.is_cpu(array.device):
        return np.asarray(array).take(index, axis)
    return np.array(jax.lax.dynamic_index_in_dim(array, np.int32(index), axis, keepdims=False))


def build_results(
    state: TrackerState, is_cut_short: bool | Array, score: Callable[..., Sequence[AnyArray]]
) -> RestartResults:
    """Build the results, on the host or in a trace. `score(final, best)` returns exact costs, or NaN, for both."""
    xp, solutions, tracked_solutions = get_namespace(state), state.solution.T, state.best_solution.T
    costs, tracked_costs = score(solutions, tracked_solutions)
    costs = xp.where(state.diverged | (state.steps == 0), np.nan, costs)  # 0 if cut short before any inspection
    tracked_costs = xp.where(xp.isfinite(state.best_cost), tracked_costs, np.nan)
    # The loop ranks solutions in its own precision, so the tracked best may be slightly worse than the final one.
    is_final_best = (costs <= tracked_costs) | (xp.isnan(tracked_costs) & ~xp.isnan(costs))
    best_costs = xp.where(is_final_best, costs, tracked_costs)
    best_solutions = xp.where(is_final_best[:, None], solutions, tracked_solutions)
    best_solutions = xp.where(xp.isnan(best_costs)[:, None], _get_fill_value(solutions.dtype), best_solutions)
    codes = xp.where(state.converged, STATUS_CODES[Status.SETTLED], STATUS_CODES[Status.FINISHED])
    codes = xp.where(state.diverged, STATUS_CODES[Status.DIVERGED], codes)
    # Restarts that converge early are more often valid, so counting those of an unfinished batch would bias the rates.
    codes = xp.where(is_cut_short, STATUS_CODES[Status.CUT_SHORT], codes)
    return RestartResults._make((solutions, costs, best_solutions, best_costs, codes, state.steps))


def _score_on_device(state: TrackerState, is_cut_short: Array, batch: Batch, is_integral: Array) -> RestartResults:
    """Build the results in a trace, from the exact data in `batch`. Costs are rounded if `is_integral`."""
    batch = batch._replace(is_vmapped=False)  # an encoding broadcasts, whether or not the network does

    def compute_costs(solutions: Array) -> Array:
        costs = batch.map_trajectories(lambda run, x: run.data.compute_cost(x), cast_floats(solutions.T, _FLOAT64))
        return jnp.where(jnp.isfinite(costs), jnp.where(is_integral, costs.round(), costs), np.nan)

    return build_results(state, is_cut_short, lambda final, best: (compute_costs(final), compute_costs(best)))


def _compute_cost_pairs(problem: Problem, final: np.ndarray, best: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the costs of the `final` and the `best` solutions. Rows that are equal, as most are, are scored once."""
    differs = (final != best).any(1)
    costs = problem.compute_costs(np.concatenate([final, best[differs]]))
    best_costs = costs[: len(final)].copy()
    best_costs[differs] = costs[len(final) :]
    return costs[: len(final)], best_costs


def _get_fill_value(solution_dtype: DTypeLike) -> np.ndarray:
    """Return the value that marks a missing solution: NaN for floats, and otherwise -1."""
    return np.array(np.nan if np.dtype(solution_dtype).kind == "f" else -1).astype(solution_dtype)

"""Branch and bound, for the linear binary programs whose feasible points are too isolated for flips to connect."""

import dataclasses
import math
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
from jaxtyping import Int
from scipy import optimize

from jaxnet.engine.run_control import RunControl
from jaxnet.problems.binary.model import BinaryModel
from jaxnet.problems.binary.program import BinaryProgram
from jaxnet.solving.driver import Candidate
from jaxnet.solving.result import Origin, Result
from jaxnet.solving.tasks import Task, TaskSolver, build_direct_result

_TIME_FRACTION = 0.6  # of the time limit; the network gets the rest
_MAX_SECONDS = 10.0  # HiGHS cannot be interrupted, so its thread outlives a Ctrl-C by up to this time
_POLL_SECONDS = 0.05
_MAX_COEFFICIENTS_PER_SECOND = 1e5  # a larger program would spend its time at the root node
# Without a time limit, the work is limited, so that the result does not depend on the clock.
_DEFAULT_WORK, _NODE_WORK, _MIN_NODE_COUNT = 3e6, 1000, 200  # a node's work is `_NODE_WORK` plus the coefficient count
_MEDIAN_COST = 1024
_HIGHS_TOLERANCE = 1e-6


def solve_with_branch_and_bound(task: Task, control: RunControl, solve_next: TaskSolver) -> Result:
    """Run HiGHS first, if `task` is the default search on a linear program that has a weighted equality.

    The network then starts from its solution, unless that is optimal or meets the target.
    """
    problem = task.problem
    if not (task.is_default_search and isinstance(problem, BinaryProgram) and _has_weighted_equality(problem.model)):
        return solve_next(task, control)
    solution, is_optimal = _run_highs(problem.model, control)
    if solution is None or np.isnan(cost := float(problem.compute_costs(solution))):  # HiGHS tolerates small violations
        return solve_next(task, control)
    if task.options.is_target_met(problem, cost, solution):
        control.stop("target")
    starts = np.vstack([solution] if task.start is None else [task.start, solution])
    if (is_optimal or control.stopped_by == "target") and cost <= np.nanmin(problem.compute_costs(starts)):
        return build_direct_result(task, control, Candidate(cost, solution, Origin.BRANCH_AND_BOUND))
    result = solve_next(task._replace(start=starts), control)
    is_unimproved = result.origin == Origin.START and np.all(result.solution == solution)
    origin = Origin.BRANCH_AND_BOUND if is_unimproved else result.origin
    return dataclasses.replace(result, origin=origin, settings=result.settings | {"start": task.start})


def _has_weighted_equality(model: BinaryModel) -> bool:
    """Return whether `model` is linear, and bounds a row from both sides whose coefficients differ in magnitude."""
    if model.W.nnz or not model.A.nnz:
        return False
    magnitudes = abs(model.A)
    projections = model.A @ np.random.default_rng(0).random(len(model.c))  # those of opposite rows are exact negatives
    is_two_sided = model.is_equality | np.isin(-projections, projections)
    is_weighted = magnitudes.sum(1) < (1 - 1e-9) * magnitudes.max(1).toarray() * magnitudes.count_nonzero(1)
    return bool((is_two_sided & is_weighted).any())


def _run_highs(model: BinaryModel, control: RunControl) -> tuple[Int[np.ndarray, " n"] | None, bool]:
    """Return the best solution that HiGHS finds in its part of the time, or None, and whether it proved optimality."""
    seconds = min(_TIME_FRACTION * control.seconds_left, _MAX_SECONDS)
    options = {"time_limit": seconds, "mip_rel_gap": 0}
    if control.time_limit is None:
        options["node_limit"] = int(_DEFAULT_WORK / (model.A.nnz + _NODE_WORK))
    if model.A.nnz > _MAX_COEFFICIENTS_PER_SECOND * seconds or options.get("node_limit", math.inf) < _MIN_NODE_COUNT:
        return None, False
    # HiGHS's tolerances are absolute. With larger coefficients in a row, it also prints diagnostics.
    row_factors = _get_normalizing_factor(abs(model.A).max(1).toarray())
    A, b = model.A * row_factors[:, None], model.tight_bounds * row_factors
    magnitudes = abs(model.c[model.c != 0]) if model.c.any() else np.ones(1)
    c = model.c * _MEDIAN_COST * _get_normalizing_factor(np.median(magnitudes, keepdims=True))
    rows = optimize.LinearConstraint(A, np.where(model.is_equality, b, -np.inf), b)
    pool = ThreadPoolExecutor(1, "jaxnet")
    future = pool.submit(optimize.milp, c, integrality=1, bounds=(0, 1), constraints=rows, options=options)
    pool.shutdown(wait=False)
    while wait([future], timeout=_POLL_SECONDS).not_done:
        if control.should_stop():
            return None, False
    if (result := future.result()).x is None:
        return None, False
    return result.x.round().astype(np.int8), result.success and abs(A.data).min() > _HIGHS_TOLERANCE


def _get_normalizing_factor(magnitude: np.ndarray) -> np.ndarray:
    """Return the power of 2 that scales `magnitude` to between ½ and 1, which is exact."""
    return np.ldexp(1.0, -np.frexp(magnitude)[1])

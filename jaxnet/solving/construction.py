"""The results of default searches that run no network, since the problem is trivial or the time limit too short."""

import numpy as np
from jaxtyping import Int

from jaxnet.core.schedules import has_schedules
from jaxnet.engine.results import find_best_index
from jaxnet.engine.run_control import RunControl
from jaxnet.problems.qap import QAP
from jaxnet.problems.spin.problem import SpinProblem
from jaxnet.problems.tsp.candidate_graph import estimate_build_seconds
from jaxnet.problems.tsp.construction import build_hilbert_tour, build_nearest_neighbor_tour
from jaxnet.problems.tsp.problem import TSP
from jaxnet.solving.driver import Candidate
from jaxnet.solving.result import Origin, Result, get_best_result
from jaxnet.solving.tasks import Task, TaskSolver, build_direct_result

_MIN_SETUP_SECONDS = 0.1  # a shorter set-up always runs
_TOLERATED_FRACTION = 1.15  # of the time limit, since a network's first steps far improve on a construction
_MIN_ANNEALING_STEPS = 3

# Measured on two cores. The rule does not depend on timings, so that a call always takes the same path.
_SECONDS_PER_DENSE_COUPLING, _SECONDS_PER_SPARSE_COUPLING, _SECONDS_PER_SPIN = 3e-8, 1.2e-7, 6e-7
_SECONDS_PER_SWAP_UPDATE = 1.3e-9  # times n³


def solve_or_construct(task: Task, control: RunControl, solve_next: TaskSolver) -> Result:
    """Return `solve_next(task, control)`, unless `task` is a default search with too little time for its network."""
    is_default = task.has_default_network and (task.allows_shortening or task.is_default_search)
    if control.time_limit is None or not is_default or task.options.kernel == "pallas":
        return solve_next(task, control)
    if _estimate_setup_seconds(task) > max(_TOLERATED_FRACTION * control.time_limit, _MIN_SETUP_SECONDS):
        return _construct_result(task, control)
    result = solve_next(task, control)
    is_annealing = task.is_default_spin_search and has_schedules(result.network)
    if not (is_annealing and result.stopped_by == "time limit" and result.steps.max(initial=0) < _MIN_ANNEALING_STEPS):
        return result
    # The set-up took longer than estimated, and so few steps from a random state can be worse than a greedy pass.
    return get_best_result([result, _construct_result(task, control)])


def solve_if_trivial(task: Task, control: RunControl, solve_next: TaskSolver) -> Result:
    """Return the optimum if `task` is a default search on a problem that is too small to need a network."""
    is_default = task.has_default_network and task.allows_reheating
    if not is_default or (solution := task.problem.get_trivial_solution()) is None:
        return solve_next(task, control)
    value = float(task.problem.evaluate(solution))
    return build_direct_result(task, control, None if np.isnan(value) else Candidate(value, solution, Origin.TRIVIAL))


def _construct_result(task: Task, control: RunControl) -> Result:
    """Return the better of `task.start` and the solution of a construction heuristic."""
    problem, starts = task.problem, [] if task.start is None else list(np.atleast_2d(task.start))
    solutions = np.array([*starts, _construct_solution(task)])
    costs, best = problem.compute_costs(solutions), None
    if (index := find_best_index(costs)) is not None:
        best = Candidate(
            float(costs[index]), solutions[index], Origin.START if index < len(starts) else Origin.CONSTRUCTED
        )
    control.stop("time limit")
    return build_direct_result(task, control, best)


def _estimate_setup_seconds(task: Task) -> float:
    """Return the seconds up to the first solution of the default network, or 0 if the problem has no construction."""
    match problem := task.problem:
        case TSP():
            return estimate_build_seconds(problem)
        case QAP():
            return _SECONDS_PER_SWAP_UPDATE * problem.n**3
        case SpinProblem():
            seconds_per_entry = min(_SECONDS_PER_DENSE_COUPLING, _SECONDS_PER_SPARSE_COUPLING * problem.density)
            return seconds_per_entry * problem.n**2 + _SECONDS_PER_SPIN * problem.n
    return 0


def _construct_solution(task: Task) -> Int[np.ndarray, " n"]:
    match problem := task.problem:
        case TSP(matrix=None):
            return build_hilbert_tour(np.asarray(problem.coordinates))
        case TSP():
            matrix = np.asarray(problem.matrix)
            return build_nearest_neighbor_tour(problem.n, lambda city, others: matrix[city].take(others), problem.n)
        case QAP():
            return _match_totals(problem)
    assert isinstance(problem, SpinProblem)
    return problem.construct_solution(np.random.default_rng(task.options.seed))


def _match_totals(qap: QAP) -> Int[np.ndarray, " n"]:
    """Assign the facilities with the largest total flow to the locations with the smallest total distance."""
    flows, distances = (matrix.sum(0) + matrix.sum(1) for matrix in (qap.flow, qap.distance))
    return np.argsort(distances)[np.argsort(np.argsort(-flows))].astype(np.int32)

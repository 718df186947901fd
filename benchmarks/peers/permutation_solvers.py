"""Third-party TSP and QAP solvers. Each takes a problem and a time limit in seconds, and returns a permutation."""

import time
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

import jaxnet as jn


def solve_with_ortools(tsp: jn.TSP, time_limit: float) -> list[int]:
    """Run OR-Tools' guided local search. It receives the distance matrix, so that it needs no Python callback."""
    from ortools.constraint_solver import pywrapcp, routing_enums_pb2

    manager = pywrapcp.RoutingIndexManager(tsp.n, 1, 0)
    model = pywrapcp.RoutingModel(manager)
    model.SetArcCostEvaluatorOfAllVehicles(model.RegisterTransitMatrix(tsp.distances.astype(int).tolist()))
    options = pywrapcp.DefaultRoutingSearchParameters()
    options.first_solution_strategy = routing_enums_pb2.FirstSolutionStrategy.PATH_CHEAPEST_ARC
    options.local_search_metaheuristic = routing_enums_pb2.LocalSearchMetaheuristic.GUIDED_LOCAL_SEARCH
    options.time_limit.FromMilliseconds(int(1000 * time_limit))
    assignment, tour = model.SolveWithParameters(options), [model.Start(0)]
    while len(tour) < tsp.n:
        tour.append(assignment.Value(model.NextVar(tour[-1])))
    return list(map(manager.IndexToNode, tour))


def solve_with_python_tsp(tsp: jn.TSP, time_limit: float) -> np.ndarray:
    """Return the best tour from restarts of `python-tsp`'s simulated annealing."""
    from python_tsp.heuristics import solve_tsp_simulated_annealing

    distances = tsp.distances

    def run_restart(remaining_seconds: float) -> list[int]:
        return solve_tsp_simulated_annealing(distances, max_processing_time=remaining_seconds)[0]

    return _run_multistart(tsp, time_limit, run_restart)


def solve_with_elkai(tsp: jn.TSP, time_limit: float) -> list[int]:
    """Run the Lin–Kernighan–Helsgaun (LKH) heuristic once. `time_limit` is ignored."""
    import elkai

    return elkai.DistanceMatrix(tsp.distances.astype(int).tolist()).solve_tsp(runs=1)[:-1]


def solve_with_qqa(tsp: jn.TSP, time_limit: float) -> np.ndarray:
    """Return the best tour from restarts of `qqa`, with its TSP model, its repair and its local search.

    The distances are scaled to a maximum of 1, which is the scale of the cities that the model generates.
    """
    import qqa
    import torch

    model = qqa.TSP(N=tsp.n)
    model.distance = torch.tensor(tsp.distances / tsp.distances.max(), dtype=torch.float32)
    options = {"sol_size": 16, "record_history": False, "verbose": False}

    def run_restart(remaining_seconds: float) -> np.ndarray:
        result = qqa.anneal(model, num_epochs=300, time_limit=remaining_seconds, **options)
        return model.repair_solution(result.best_sol.reshape(1, tsp.n, tsp.n))[0].argmax(1).numpy()

    return _run_multistart(tsp, time_limit, run_restart)


def solve_with_scipy(qap: jn.QAP, time_limit: float) -> np.ndarray:
    """Return the best assignment from random restarts of SciPy's Fast Approximate QAP (FAQ) algorithm.

    SciPy's 2-opt refines each FAQ result that is better than all earlier ones.
    """
    from scipy.optimize import quadratic_assignment

    rng, best_faq_cost = np.random.default_rng(), np.inf

    def run_restart(remaining_seconds: float) -> np.ndarray:
        nonlocal best_faq_cost
        result = quadratic_assignment(qap.flow, qap.distance, options={"P0": "randomized", "rng": rng})
        if result.fun >= best_faq_cost:
            return result.col_ind
        best_faq_cost = result.fun
        options = {"partial_guess": np.column_stack([np.arange(qap.n), result.col_ind]), "rng": rng}
        return quadratic_assignment(qap.flow, qap.distance, "2opt", options).col_ind

    return _run_multistart(qap, time_limit, run_restart)


def _run_multistart(
    problem: jn.TSP | jn.QAP, time_limit: float, run_restart: Callable[[float], ArrayLike]
) -> np.ndarray:
    """Call `run_restart(remaining_seconds)` until `time_limit` expires, at least once. Return the best solution."""
    deadline = time.perf_counter() + time_limit
    solutions: list[np.ndarray] = []
    while not solutions or time.perf_counter() < deadline:
        solutions.append(np.asarray(run_restart(max(deadline - time.perf_counter(), 0.01))))
    costs = np.nan_to_num(problem.evaluate(np.array(solutions)), nan=np.inf)
    return solutions[costs.argmin()]

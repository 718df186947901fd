"""A multilevel start for a TSP with tight clusters, whose cities would fill each other's candidate lists."""

import dataclasses
from collections.abc import Callable
from typing import cast

import numpy as np

from jaxnet.backend.host_threads import map_row_blocks
from jaxnet.engine.run_control import RunControl
from jaxnet.networks.permutation.move import MoveNetwork
from jaxnet.problems.tsp.candidate_graph import CandidateGraph
from jaxnet.problems.tsp.construction import Cities
from jaxnet.problems.tsp.problem import TSP
from jaxnet.solving.driver import Reduction
from jaxnet.solving.result import Origin, Result
from jaxnet.solving.tasks import Task, TaskSolver

type DistanceRows = Callable[[int, Cities], np.ndarray]  # from one city to each of several, as a new array

_MIN_CITY_COUNT = 40  # with fewer cities, the candidate lists reach beyond nearly every cluster
_MIN_CLUSTER_SIZE = 4
_MIN_SEPARATION = 4  # the ratio of the distance to the nearest other city to a cluster's radius
_SAMPLE_SIZE = 16  # clusters and single cities, after which the search for clusters may be abandoned
_MIN_MEAN_SIZE = 1.25  # of those, to continue
_MAX_SMALL_CITY_COUNT, _MIN_SMALL_MEAN_SIZE = 500, 2  # a small problem with few clusters is solved sooner directly
_MAX_DISTANCE_COUNT = 1e8
_ROUNDING_TOLERANCE = 1e-9  # a reduced cost below this fraction of the cost counts as 0
_SAMPLE_TIME_FRACTION, _CLUSTERING_TIME_FRACTION = 0.05, 0.3
_COARSE_TIME_FRACTION_RANGE = (0.1, 0.5)


def solve_with_clusters(task: Task, control: RunControl, solve_next: TaskSolver) -> Result:
    """Solve `task`. A planned search on a TSP with tight clusters starts from a tour of those clusters."""
    if (tour := _find_cluster_tour(task, control, solve_next)) is None:
        return solve_next(task, control)
    result = solve_next(task._replace(start=tour if task.start is None else np.vstack([task.start, tour])), control)
    result.settings["start"] = task.start
    is_user_start = task.start is not None and (task.start == result.solution).all(-1).any()
    if result.origin == Origin.START and not is_user_start:
        return dataclasses.replace(result, origin=Origin.RECOMBINED)
    return result


def _find_cluster_tour(task: Task, control: RunControl, solve_next: TaskSolver) -> Cities | None:
    """Solve the problem with one city for each tight cluster, recursively, and expand its tour to all cities.

    Return None if `task` is not a planned search on a TSP with such clusters. Unlike a presolver's reduction, the
    coarse problem may have a different optimum.
    """
    tsp, network, reduction = task.problem, task.network, task.reduction
    is_tour_search = isinstance(network, MoveNetwork) and task.allows_reheating
    if not (is_tour_search and isinstance(tsp, TSP) and tsp.n >= _MIN_CITY_COUNT):
        return None
    graph = cast("MoveNetwork", network).prepare(tsp)
    if (clusters := find_clusters(tsp, graph, control)) is None:
        return None
    centers = np.array([cluster[0] for cluster in clusters])
    # A cluster may hold most of the problem, so its cities follow the greedy tour.
    greedy_positions = np.argsort(graph.initial_tour)
    paths = [cluster[greedy_positions[cluster].argsort()] for cluster in clusters]
    if tsp.matrix is None:
        coarse = TSP.from_coordinates(np.asarray(tsp.coordinates)[centers], tsp.metric)
    else:
        coarse = TSP(tsp.matrix[np.ix_(centers, centers)])

    def expand_tour(coarse_tour: Cities) -> Cities:
        return np.concatenate([paths[index] for index in coarse_tour], dtype=np.int32)

    # The target applies to the length of the tour on the outermost problem.
    original, restore_tour = reduction or (tsp, np.asarray)
    coarse_reduction = Reduction(original, lambda coarse_tour: restore_tour(expand_tour(coarse_tour)))
    coarse_task = task._replace(problem=coarse, start=None, reduction=coarse_reduction)
    time_fraction = float(np.clip(2 * coarse.n / tsp.n, *_COARSE_TIME_FRACTION_RANGE))
    with control.open_child(time_fraction * control.seconds_left) as coarse_control:
        coarse_tour = solve_with_clusters(coarse_task, coarse_control, solve_next).solution
    return None if coarse_tour is None else expand_tour(coarse_tour)


def find_clusters(tsp: TSP, graph: CandidateGraph, control: RunControl) -> list[Cities] | None:
    """Partition the cities into tight clusters and single cities. Each cluster begins with its center.

    Return None if few cities lie in clusters, or if the search takes too much of the time limit.
    """
    clusters: list[Cities] = []
    is_assigned, assigned_count = np.zeros(tsp.n, bool), 0
    start_time, available_seconds = control.seconds, control.seconds_left
    distance_functions = _create_distance_functions(tsp, graph)
    min_mean_size = _MIN_SMALL_MEAN_SIZE if tsp.n <= _MAX_SMALL_CITY_COUNT else _MIN_MEAN_SIZE
    for center in np.random.default_rng(0).permutation(tsp.n):
        if is_assigned[center]:
            continue
        members = max((_find_cluster(function, tsp.n, int(center)) for function in distance_functions), key=len)
        clusters.append(members[~is_assigned[members]])
        is_assigned[members], assigned_count = True, assigned_count + len(clusters[-1])
        has_clusters = assigned_count >= min_mean_size * len(clusters)
        if len(clusters) >= _SAMPLE_SIZE and not has_clusters:
            return None
        time_fraction = _CLUSTERING_TIME_FRACTION if has_clusters else _SAMPLE_TIME_FRACTION
        is_late = control.seconds - start_time > time_fraction * available_seconds or control.should_stop()
        if is_late or len(clusters) * tsp.n > _MAX_DISTANCE_COUNT:
            return None
    return clusters


def _find_cluster(compute_distances: DistanceRows, n: int, center: int) -> Cities:
    """Return the smallest well-separated ball around `center`, nearest first, or only `center` if there is none."""
    distances = compute_distances(center, np.arange(n))
    radii = np.sort(distances)[_MIN_CLUSTER_SIZE - 1 :]
    min_separations: np.ndarray = _MIN_SEPARATION * radii[:-1]
    gaps = np.flatnonzero(radii[1:] > min_separations)
    if len(gaps):
        radius, separation = radii[gaps[0] : gaps[0] + 2]
        distances[center] = -1
        members = np.flatnonzero(distances <= radius)
        members = members[np.argsort(distances[members], kind="stable")]
        # Without the triangle inequality, cities that are close to the center may be far from each other.
        if compute_distances(members.item(-1), members).max() <= 2 * separation / _MIN_SEPARATION:
            return members
    return np.array([center])


def _create_distance_functions(tsp: TSP, graph: CandidateGraph) -> list[DistanceRows]:
    """Return the finite, non-negative and symmetric distances in which cities may form clusters.

    An asymmetric matrix has two: the round trips, and the round trips in reduced costs. The latter omit any cost that
    every tour pays at a city, such as a service time.
    """
    if tsp.matrix is None:
        return [lambda city, others: np.array(tsp.distance(city, others), np.float64)]
    table = np.asarray(graph.distance_table)
    if graph.symmetric:
        return [lambda city, others: table[city, others]]

    def compute_minima(rows: slice, offsets: np.ndarray | float, axis: int) -> np.ndarray:
        block = table[rows] - offsets
        np.fill_diagonal(block[:, rows], np.inf)
        return block.min(axis)

    entry_costs = np.min(map_row_blocks(lambda rows: compute_minima(rows, 0, 0), *table.shape), 0)
    exit_costs = np.concatenate(map_row_blocks(lambda rows: compute_minima(rows, entry_costs, 1), *table.shape))
    visit_costs = entry_costs + exit_costs

    def compute_round_trips(city: int, others: Cities) -> np.ndarray:
        outgoing, incoming = table[city, others], table[others, city]
        return outgoing + incoming

    def compute_reduced_round_trips(city: int, others: Cities) -> np.ndarray:
        costs = compute_round_trips(city, others)
        reduced_costs: np.ndarray = costs - visit_costs[city] - visit_costs[others]
        return np.where(reduced_costs > _ROUNDING_TOLERANCE * costs, reduced_costs, 0)

    return [compute_round_trips, compute_reduced_round_trips]

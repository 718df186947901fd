"""A tour of an asymmetric problem from its assignment relaxation, whose optimum is often close to the best tour."""

import time

import numpy as np
from jaxtyping import Float
from scipy import optimize, sparse
from scipy.sparse.csgraph import connected_components

from jaxnet.problems.tsp.construction import Cities
from jaxnet.solving.search.partition_crossover import trace_tour

_WORST_CASE_SECONDS = 1e-9  # times n³
_SAMPLE_TIME_FRACTION = 0.05  # of the available time, in the worst case


def can_solve_assignment(distances: Float[np.ndarray, "n n"], seconds: float) -> bool:
    """Return whether the assignment solver, which cannot be interrupted, is expected to finish within `seconds`.

    Most matrices take a small fraction of the worst case. If that is too long, the time for a sample of the cities is
    extrapolated with the exponent of the worst case.
    """
    n, max_city_count = len(distances), (max(seconds, 0) / _WORST_CASE_SECONDS) ** (1 / 3)
    sample_size = int(_SAMPLE_TIME_FRACTION ** (1 / 3) * max_city_count)
    if n <= max_city_count or sample_size < 2:
        return n <= max_city_count
    cities = np.random.default_rng(0).choice(n, sample_size, replace=False)
    sample, start_time = distances[np.ix_(cities, cities)], time.perf_counter()
    _assign_successors(sample)
    return (time.perf_counter() - start_time) * (n / sample_size) ** 3 <= seconds


def build_patched_tour(distances: Float[np.ndarray, "n n"]) -> Cities:
    """Give each city a distinct successor at the minimum total of the finite `distances`, and merge the cycles.

    Each merge exchanges the successors of a city in the smallest cycle and of one outside it, at the lowest cost. After
    Karp, "A patching algorithm for the nonsymmetric traveling-salesman problem" (1979).
    """
    n = len(distances)
    cities, successors = np.arange(n), _assign_successors(distances)
    cycle_count, labels = connected_components(sparse.csr_array((np.ones(n), (cities, successors)), (n, n)))
    for _ in range(cycle_count - 1):
        cycle_sizes = np.bincount(labels)[labels]
        is_inside = labels == labels[cycle_sizes.argmin()]
        inner, outer = cities[is_inside][:, None], cities[~is_inside]
        lengths = distances[cities, successors]
        added: np.ndarray = distances[inner, successors[outer]] + distances[outer, successors[inner]]
        costs: np.ndarray = added - lengths[inner] - lengths[outer]
        row, column = divmod(int(costs.argmin()), len(outer))
        a, b = inner.item(row), outer.item(column)
        successors[a], successors[b], labels[is_inside] = successors[b], successors[a], labels[b]
    return trace_tour(cities, successors, symmetric=False)


def _assign_successors(distances: Float[np.ndarray, "n n"]) -> Cities:
    return optimize.linear_sum_assignment(np.where(np.eye(len(distances), dtype=bool), np.inf, distances))[1]

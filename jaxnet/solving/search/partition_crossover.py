"""Partition crossover of two tours, on the host."""

from collections.abc import Callable

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components, depth_first_order

from jaxnet.problems.tsp.construction import Cities

type DistanceFunction = Callable[[Cities, Cities], np.ndarray]

_MAX_FUSION_PASSES = 12


def recombine_tours(first: Cities, second: Cities, distance: DistanceFunction, symmetric: bool) -> Cities:
    """Return a tour that is no longer than either parent, by partition crossover. `distance` must be finite.

    In each region that both tours enter and leave at the same cities, the shorter path is kept. After Whitley, Hains
    and Howe, "Tunneling between optima" (2009).
    """
    n, successors = len(first), [_compute_successors(tour) for tour in (first, second)]
    cities = np.arange(n)
    # Whether the edge that leaves each city in one parent is absent from the other.
    is_unique = [(a != b) & ~(symmetric & (b[a] == cities)) for a, b in (successors, successors[::-1])]
    if not is_unique[0].any():
        return first
    origins = np.concatenate([cities[mask] for mask in is_unique])
    ends = np.concatenate([successor[mask] for successor, mask in zip(successors, is_unique, strict=True)])
    region = connected_components(_build_graph(origins, ends, n), directed=False)[1]
    differs = np.bincount(np.append(origins, ends), minlength=n) > 0
    region = _fuse_regions(region, first[differs[first]], second[differs[second]], symmetric)
    savings = np.repeat([1, -1], is_unique[0].sum()) * distance(origins, ends)
    takes_second = (np.bincount(region[origins], savings, n) >= 0)[region]
    if not takes_second[origins].any():
        return first
    from_first, from_second = ~(is_unique[0] & takes_second), is_unique[1] & takes_second
    origins = np.append(cities[from_first], cities[from_second])
    ends = np.append(successors[0][from_first], successors[1][from_second])
    return trace_tour(origins, ends, symmetric, first.item(0)).astype(first.dtype)


def trace_tour(origins: Cities, ends: Cities, symmetric: bool, start: int = 0) -> Cities:
    """Return the cities in the order of the tour whose n edges lead from `origins` to `ends`."""
    graph = _build_graph(origins, ends, len(origins))
    return depth_first_order(graph, start, directed=not symmetric, return_predecessors=False)


def _compute_successors(tour: Cities) -> Cities:
    successors = np.empty_like(tour)
    successors[tour[:-1]], successors[tour[-1]] = tour[1:], tour[0]
    return successors


def _build_graph(origins: Cities, ends: Cities, n: int) -> sparse.csr_array:
    row_starts = np.append(0, np.cumsum(np.bincount(origins, minlength=n))).astype(np.int32)
    return sparse.csr_array((np.ones(len(ends)), ends[np.argsort(origins)].astype(np.int32), row_starts), (n, n))


def _fuse_regions(region: Cities, first: Cities, second: Cities, symmetric: bool) -> Cities:
    """Return each city's region, after merging regions until both tours have the same entries and exits in each.

    `first` and `second` list only the cities at which the tours differ.
    """
    n = len(region)
    for _ in range(_MAX_FUSION_PASSES):
        is_mismatch = _find_exits(first, region, symmetric)[first] != _find_exits(second, region, symmetric)[first]
        path = region[first]
        needs_fusion = (np.bincount(path[is_mismatch], minlength=n) > 0)[region]
        if not needs_fusion[first].all():  # a region that can be exchanged alone is only a path between the others
            first, second = first[needs_fusion[first]], second[needs_fusion[second]]
            if not len(first):
                return region
            continue
        source, target = path[:-1], path[1:]
        keys = np.minimum(source, target) * np.int64(n) + np.maximum(source, target)
        pairs, counts = np.unique(keys[source != target], return_counts=True)
        sizes, merged, matched = np.bincount(path, minlength=n), np.arange(n), set[int]()
        low, high = np.divmod(pairs, n)
        order = np.lexsort((sizes[low] + sizes[high], -counts))
        for a, b in zip(low[order].tolist(), high[order].tolist(), strict=True):
            if a not in matched and b not in matched:
                merged[b] = a
                matched.update((a, b))
        region = merged[region]
    region[first] = region.item(first.item(0))
    return region


def _find_exits(tour: Cities, region: Cities, symmetric: bool) -> Cities:
    """Map each city at which `tour` enters a region to the city at which it leaves, and the reverse if `symmetric`."""
    ends, regions = np.full(len(region), -1), region[tour]
    entries = np.flatnonzero(regions != np.append(regions[-1], regions[:-1]))
    next_entries = np.append(entries[1:], entries[:1])
    exits = tour[next_entries - 1]
    ends[tour[entries]] = exits
    if symmetric:
        ends[exits] = tour[entries]
    return ends

"""Construction heuristics, which build a tour without local search."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float, Int

from jaxnet.problems.tsp import neighbors
from jaxnet.problems.tsp.metrics import EXACT_METRICS
from jaxnet.problems.tsp.neighbors import Neighbors, Points

type Cities = Int[np.ndarray, " count"]

_GREEDY_NEIGHBOR_COUNT = 6
_MAX_FRAGMENT_RATIO = 0.8  # of two rounds of the greedy heuristic; ties between many edges cause a larger ratio
_MAX_PAIR_COUNT = 1e7  # of each search for neighbors in many dimensions
_EDGE_CHUNK_SIZE = 2**14
_MAX_COMPARED_FRAGMENTS = 512
_MAX_CURVE_DIMENSIONS = 10


class _Fragments:
    """Disjoint paths that cover n cities.

    Each path has two ports, which are the indices 2·city (its entry) and 2·city + 1 (its exit) of its end cities.
    """

    def __init__(self, n: int, symmetric: bool) -> None:
        self.symmetric, self.count = symmetric, n
        self.links = np.full(2 * n, -1)  # the port to which each port is connected, or −1
        self.opposites = np.arange(2 * n) ^ 1  # of each free port: the free port at the other end of its path

    def connect_ports(self, origins: Cities, destinations: Cities, lengths: Float[np.ndarray, " count"]) -> None:
        """Add each edge, shortest first, if both cities have a free port and it closes no cycle."""
        order, links, opposites = lengths.argsort(), self.links.data, self.opposites.data
        for start in range(0, len(order), _EDGE_CHUNK_SIZE):
            edges = order[start : start + _EDGE_CHUNK_SIZE]
            exits, entries = 2 * origins[edges] + 1, 2 * destinations[edges]
            is_free = self.links < 0
            is_open = (is_free[exits] | is_free[exits ^ self.symmetric]) & (
                is_free[entries] | is_free[entries ^ self.symmetric]
            )
            for a, b in zip(exits[is_open].tolist(), entries[is_open].tolist(), strict=True):
                if self.symmetric:  # either port of a city will do
                    a, b = a ^ (links[a] >= 0), b ^ (links[b] >= 0)
                if links[a] < 0 and links[b] < 0 and opposites[a] != b and a >> 1 != b >> 1:
                    links[a], links[b], first, last = b, a, opposites[a], opposites[b]
                    opposites[first], opposites[last] = last, first
        self.count = int((self.links < 0).sum()) // 2

    def get_entries(self) -> Cities:
        """Return one free port of each path, which is an entry if the distances are asymmetric."""
        ports = np.flatnonzero(self.links < 0)
        return ports[ports < self.opposites[ports] if self.symmetric else ports % 2 == 0]

    def concatenate_paths(self, entries: Cities) -> Cities:
        """Return the cities of the paths that begin at the ports `entries`, in that order."""
        tour, links = [], self.links.data
        for port in entries.tolist():
            while port >= 0:
                tour.append(port >> 1)
                port = links[port ^ 1]
        return np.array(tour, np.int32)


def build_greedy_tour(
    candidates: Neighbors, distances: np.ndarray, source: np.ndarray, metric: str | None, symmetric: bool
) -> Cities:
    """Return the tour of the greedy edge heuristic, which adds the shortest edge that keeps a set of paths.

    `source` is a finite distance table if `metric` is None, and otherwise the points. The first round uses the edges
    to the sorted `candidates`, and each later round those between nearby ends of paths.
    """
    n = len(candidates)
    fragments, origins = _Fragments(n, symmetric), np.arange(n)
    targets, lengths = candidates[:, :_GREEDY_NEIGHBOR_COUNT], distances[:, :_GREEDY_NEIGHBOR_COUNT]
    while True:
        previous_count = fragments.count
        fragments.connect_ports(origins.repeat(targets.shape[1]), targets.ravel(), lengths.ravel())
        if not 1 < fragments.count <= _MAX_FRAGMENT_RATIO * previous_count:
            break
        entries = fragments.get_entries()
        origins, destinations = fragments.opposites[entries] // 2, entries // 2
        if symmetric:
            origins = destinations = np.union1d(origins, destinations)
        count = min(_GREEDY_NEIGHBOR_COUNT + 2, len(origins))  # a path's own ends may be among the nearest
        if metric is None:
            table = source[np.ix_(origins, destinations)]
            nearest = neighbors.find_nearest_columns(table, count)
            lengths = np.take_along_axis(table, nearest, 1)
        else:
            nearest = neighbors.find_nearest_points(source[origins], count, metric, _MAX_PAIR_COUNT)
            lengths = neighbors.compute_neighbor_distances(source[origins], nearest, metric)
        targets = destinations[nearest]
    entries = fragments.get_entries()
    starts, ends = entries // 2, fragments.opposites[entries] // 2

    def compute_gaps(path: int, others: Cities) -> np.ndarray:
        if metric is None:
            return source[ends[path], starts[others]]
        return np.asarray(EXACT_METRICS[metric](np, source[ends[path]], source[starts[others]]))

    order = build_nearest_neighbor_tour(len(entries), compute_gaps, _MAX_COMPARED_FRAGMENTS if metric else n)
    return fragments.concatenate_paths(entries[order])


def build_nearest_neighbor_tour(
    n: int, compute_distances: Callable[[int, Cities], np.ndarray], max_compared_count: int
) -> Cities:
    """Return the tour that goes from city 0 to the nearest of the next `max_compared_count` unvisited cities."""
    tour = np.arange(n, dtype=np.int32)
    for position in range(1, n):
        unvisited = tour[position : position + max_compared_count]
        nearest = compute_distances(tour.item(position - 1), unvisited).argmin()
        unvisited[0], unvisited[nearest] = unvisited[nearest], unvisited[0]
    return tour


def build_hilbert_tour(points: Points) -> Cities:
    """Return the cities in the order of a Hilbert curve through the axes of `points` that have the largest ranges.

    After Skilling, "Programming the Hilbert curve" (2004).
    """
    sample = points[:: len(points) // 1000 + 1]
    axes = np.ascontiguousarray(points[:, np.argsort(-sample.std(0))[:_MAX_CURVE_DIMENSIONS]].T)
    axes = axes - axes.min(1, keepdims=True)
    bit_count = min(48 // len(axes), 31)
    x = (axes / (axes.max() or 1) * (2**bit_count - 1)).astype(np.int32)
    index, parity = np.zeros(len(points), np.int64), np.zeros(len(points), np.int32)
    for level in reversed(range(bit_count)):
        lower_bits, digit = (1 << level) - 1, np.zeros_like(parity)
        for row in x:
            bit = (row >> level) & 1
            parity ^= bit  # decodes the Gray code
            digit = digit << 1 | parity
            # Reflect the first axis if the bit is set, and otherwise exchange it with this axis.
            exchanged = (x[0] ^ row) & (bit - 1) & lower_bits
            x[0] ^= exchanged | -bit & lower_bits
            row ^= exchanged
        index = index << len(x) | digit
    return index.argsort().astype(np.int32)

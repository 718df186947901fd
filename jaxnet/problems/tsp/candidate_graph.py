"""The encoding of a TSP for local search: distances on demand, and a list of candidate neighbors for each city."""

import typing

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Scalar, UInt32
from scipy import spatial

from jaxnet.backend.cpu_fusion import read_element, read_row
from jaxnet.backend.host_threads import map_row_blocks
from jaxnet.core.arrays import AnyArray, is_traced
from jaxnet.core.problem import Encoding
from jaxnet.problems.matrices import SquareMatrix
from jaxnet.problems.tsp import metrics
from jaxnet.problems.tsp.construction import build_greedy_tour
from jaxnet.problems.tsp.metrics import EXACT_METRICS
from jaxnet.problems.tsp.neighbors import (
    Neighbors,
    Points,
    compute_neighbor_distances,
    find_nearest_columns,
    find_nearest_points,
)
from jaxnet.problems.tsp.problem import TSP
from jaxnet.problems.tsp.spacing import clip_spacings, compute_spacings, remove_common_offset
from jaxnet.validation import InputError

_CANDIDATE_COUNT = 16
_MIN_NEAREST_COUNT = 8  # the number of candidates that are always nearest neighbors
_MAX_LINEAR_DISTANCE = 1e4  # in median spacings; larger distances are compressed
_MAX_TABULATED_CITIES = 1500  # up to this size, looking up a distance is faster than computing it
_MAX_TRIANGULATED_CITIES = 16_000
_MAX_OCCLUSION_ENTRIES = 6_000_000


class CandidateGraph(Encoding):
    """The `data` of `MoveNetwork`. Lengths other than `costs` are in multiples of `unit`, the mean spacing."""

    distance_table: SquareMatrix | None  # finite distances, or None if they are computed from `points` with `metric`
    costs: SquareMatrix | None  # the problem's exact distances, or None if there is no table
    points: Float[AnyArray, "n axes"] | None
    candidates: UInt32[AnyArray, "n k"]  # each city's candidate neighbors, nearest first
    candidate_distances: Float[AnyArray, "n k"]  # each row ends with infinity as a sentinel
    spacing: Float[AnyArray, " n"]  # each city's mean distance to its three nearest neighbors
    initial_tour: Int[AnyArray, " n"]  # from the greedy edge heuristic
    unit: Float[AnyArray, ""]
    metric: str | None = eqx.field(static=True)
    symmetric: bool = eqx.field(static=True)

    def __init__(self, tsp: TSP) -> None:
        if is_traced(tsp):
            raise InputError("`MoveNetwork` cannot use traced distances. For gradients, use `PottsNetwork`.")
        self.symmetric, cities = tsp.symmetric, np.arange(tsp.n)[:, None]
        self.distance_table = self.costs = self.points = self.metric = None
        if tsp.matrix is None and tsp.n > _MAX_TABULATED_CITIES:
            points, self.metric = _to_cartesian_points(tsp)
            candidates = _select_candidates(tsp, None)
            distances = compute_neighbor_distances(points, candidates, self.metric)
        else:
            self.costs = tsp.distances if tsp.matrix is None else tsp.matrix
            table = np.array(self.costs) if tsp.matrix is None else _compress_costs(self.costs)
            candidates = _select_candidates(tsp, table)
            distances = table[cities, candidates]
        is_padding = candidates == cities
        distances = np.where(is_padding, np.inf, distances)
        rows = np.flatnonzero((distances[:, 1:] < distances[:, :-1]).any(1))
        order = rows[:, None], np.argsort(distances[rows], 1, kind="stable")
        candidates[rows], distances[rows] = candidates[order], distances[order]
        spacing = clip_spacings(compute_spacings(distances, np.inf))
        self.unit = np.asarray(unit := spacing.mean())
        self.spacing, source = spacing / unit, points if self.costs is None else table
        self.initial_tour = build_greedy_tour(candidates, distances, source, self.metric, self.symmetric)
        self.candidates = np.pad(candidates, ((0, 0), (0, 1))).astype(np.uint32)
        self.candidate_distances = np.pad(distances / unit, ((0, 0), (0, 1)), constant_values=np.inf)
        if self.costs is None:
            self.points = points / unit
        else:
            self.distance_table = np.divide(table, unit, out=table)

    @property
    def n(self) -> int:
        return len(self.initial_tour)

    @property
    def neurons(self) -> tuple[int, ...]:
        return (self.n,)

    def get_distance(self, a: Array, b: Array) -> Scalar:
        """Return the distance from city `a` to city `b`, in multiples of `unit`."""
        if self.distance_table is not None:
            return read_element(self.distance_table, a, b)
        points = typing.cast(AnyArray, self.points)
        return jnp.asarray(EXACT_METRICS[str(self.metric)](jnp, read_row(points, a), read_row(points, b)))

    def decode(self, x: Float[Array, "n ..."]) -> Int[Array, "n ..."]:
        """Return the cities sorted by their outputs `x`."""
        return jnp.argsort(x, 0)

    def compute_cost(self, solution: Int[Array, "n ..."]) -> Float[Array, "..."]:
        successors = jnp.roll(solution, -1, 0)
        if self.costs is not None:
            return jnp.asarray(self.costs)[solution, successors].sum(0)
        points = jnp.asarray(self.points)
        edge_lengths = jnp.asarray(EXACT_METRICS[str(self.metric)](jnp, points[solution], points[successors]))
        return jnp.multiply(self.unit, edge_lengths.sum(0))

    def is_unambiguous(self, rounded: Float[Array, "n ..."]) -> Bool[Array, "..."]:
        return jnp.ones(rounded.shape[1:], bool)


def estimate_build_seconds(tsp: TSP) -> float:
    """Return roughly how long two cores take to build the graph of `tsp` and to run one sweep on it."""
    if tsp.matrix is not None:
        return 2.6e-8 * tsp.n**2
    dimension_count = np.asarray(tsp.coordinates).shape[1]
    search_seconds = 3e-9 * min(tsp.n**2, 1e8) if dimension_count > 4 else 0
    return (7e-6 + 4e-7 * dimension_count) * tsp.n + search_seconds


def _compress_costs(costs: SquareMatrix) -> Float[np.ndarray, "n n"]:
    """Return distances that float32 can sum: huge `costs` grow logarithmically, and a missing edge exceeds any tour."""
    table = np.asarray(remove_common_offset(costs))
    threshold = _MAX_LINEAR_DISTANCE * float(np.median(compute_spacings(table, np.inf)))

    def compress_block(rows: slice) -> tuple[float, bool]:
        """Compress `rows` in place. Return their largest finite cost, and whether they have a missing edge."""
        block = table[rows]
        if (maximum := block.max()) <= threshold:
            return maximum, False
        is_huge = (block > threshold) & (has_edge := np.isfinite(block))
        block[is_huge] = threshold * (1 + np.log(block[is_huge] / threshold))
        return np.where(has_edge, block, 0).max(), not has_edge.all()

    maxima, has_missing_edges = zip(*map_row_blocks(compress_block, *table.shape), strict=True)
    if any(has_missing_edges):
        np.minimum(table, len(table) * (max(maxima) or 1.0), out=table)
    return table


def _to_cartesian_points(tsp: TSP) -> tuple[Float[np.ndarray, "n axes"], str]:
    """Return centered points, and the unrounded metric on them that approximates `tsp.metric` over short distances."""
    points, metric = np.asarray(tsp.coordinates), str(tsp.metric)
    if metric in metrics.SPHERICAL_METRICS:
        latitude, longitude = np.radians(metrics.convert_geo_to_degrees(np, points) if metric == "GEO" else points).T
        x, y, z = np.cos(latitude) * np.cos(longitude), np.cos(latitude) * np.sin(longitude), np.sin(latitude)
        points = metrics.EARTH_RADIUS_KM * np.column_stack([x, y, z])
    exact_metric = {"man": "manhattan", "max": "maximum"}.get(metric[:3].lower(), "euclidean")
    return (points - np.median(points, 0)) / (10**0.5 if metric == "ATT" else 1), exact_metric


def _select_candidates(tsp: TSP, table: Float[np.ndarray, "n n"] | None) -> Neighbors:
    """Return each city's unsorted candidates, padded with its own index. Without coordinates, `table` ranks them.

    They are its nearest neighbors, and the ends of extra edges in other directions, such as to another cluster.
    """
    count = min(_CANDIDATE_COUNT, tsp.n - 1)
    if tsp.matrix is None or table is None:
        points, metric = _to_cartesian_points(tsp)
        nearest, extra = find_nearest_points(points, count + 1, metric), _find_delaunay_neighbors(points)
    else:
        nearest, extra = find_nearest_columns(table, count + 1), _find_unoccluded_neighbors(table)
    # The extra edges rank directly after the guaranteed nearest neighbors.
    split_rank = _MIN_NEAREST_COUNT + 1
    return _take_distinct([nearest[:, :split_rank], extra, nearest[:, split_rank:]], max(count, 1))


def _take_distinct(rankings: list[Neighbors], count: int) -> Neighbors:
    """Return the first `count` distinct other cities in each row of the joined `rankings`, padded with its index."""

    def take_block(rows: slice) -> Neighbors:
        cities = np.arange(rows.start, rows.stop, dtype=np.int32)
        selected, ranks = np.tile(cities, (count + 1, 1)), np.zeros(len(cities), int)  # the last row is discarded
        columns = np.arange(len(cities))
        for neighbors in np.hstack([ranking[rows] for ranking in rankings], dtype=np.int32).T.copy():
            is_new = (selected[:count] != neighbors).all(0) & (ranks < count)
            selected.put(np.where(is_new, ranks, count) * len(cities) + columns, neighbors)
            ranks += is_new
        return selected[:count].T

    return np.ascontiguousarray(np.concatenate(map_row_blocks(take_block, len(rankings[0]), count)))


def _find_delaunay_neighbors(points: Points) -> Neighbors:
    """Return the neighbors in the Delaunay triangulation on the two principal axes of `points`, nearest first.

    Rows are padded with their own index. Of very many points, only a random sample is triangulated.
    """
    n, rng = len(points), np.random.default_rng(0)
    neighbors = np.arange(n, dtype=np.int32)[:, None].repeat(_CANDIDATE_COUNT, 1)
    if n <= _CANDIDATE_COUNT:
        return neighbors
    # In more dimensions, few edges of the projection are short, and clusters are connected by a small sample too.
    sample_size = _MAX_TRIANGULATED_CITIES if points.shape[1] <= 3 else _MAX_TRIANGULATED_CITIES // 10
    cities = np.arange(n) if n <= sample_size else rng.choice(n, sample_size, replace=False)
    padded = np.pad(points[cities], ((0, 0), (0, 1))) / (abs(points[cities]).max() or 1)
    projected = padded @ np.linalg.eigh(np.cov(padded.T))[1][:, -2:]
    # Without jitter, Qhull drops duplicate points and fails on collinear ones.
    projected += 1e-6 * rng.normal(size=projected.shape)
    offsets, indices = spatial.Delaunay(projected).vertex_neighbor_vertices
    ranks = np.arange(len(indices)) - offsets[:-1].repeat(np.diff(offsets))
    sample_origins = np.arange(len(cities)).repeat(np.diff(offsets))
    origins, destinations = cities[sample_origins], cities[indices]
    lengths = np.linalg.norm(points[origins] - points[destinations], axis=1)
    order = np.argsort(sample_origins + lengths / (2 * lengths.max() or 1))
    is_retained = ranks < _CANDIDATE_COUNT
    neighbors[origins[is_retained], ranks[is_retained]] = destinations[order][is_retained]
    return neighbors


def _find_unoccluded_neighbors(table: Float[np.ndarray, "n n"]) -> Neighbors:
    """Repeatedly join each city to the nearest city that is closer to it than to any of its earlier selections.

    Rows are padded with their own index. In a large table, only evenly spaced columns are considered.
    """
    stride = table.size // _MAX_OCCLUSION_ENTRIES + 1
    columns = np.ascontiguousarray(table[:, ::stride])

    def find_in_block(rows: slice) -> Neighbors:
        cities, block, selections = np.arange(rows.start, rows.stop), columns[rows], []
        remaining = np.where(block == 0, np.inf, block)  # the city itself or a duplicate would occlude all others
        for _ in range(_CANDIDATE_COUNT - _MIN_NEAREST_COUNT):
            selected = remaining.argmin(1)
            distances = remaining[cities - rows.start, selected]
            selection = np.where(np.isfinite(distances), stride * selected, cities)
            selections.append(selection)
            np.putmask(remaining, columns[stride * selected] <= block, np.inf)
        return np.column_stack(selections)

    return np.concatenate(map_row_blocks(find_in_block, *columns.shape))

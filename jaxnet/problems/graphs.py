"""Conversion of NetworkX graphs, dicts of pairs, edge lists and labeled matrices to a matrix and its labels."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence, Set
from typing import Protocol, TypeGuard, runtime_checkable

import jax
import numpy as np
from jaxtyping import Float, PyTree
from numpy.typing import ArrayLike
from scipy import sparse

from jaxnet.backend.devices import check_memory
from jaxnet.core.arrays import is_traced
from jaxnet.core.labels import Names, get_original_labels, has_labels, split_square_frame
from jaxnet.problems.matrices import (
    DenseOrSparse,
    as_square_matrix,
    clear_diagonal,
    iterate_tile_pairs,
    remove_diagonal,
)
from jaxnet.validation import InputError

type Entry = tuple[Hashable, Hashable, object]  # a row label, a column label and a value


@runtime_checkable
class Graph(Protocol):
    """The interface of a NetworkX graph, which is recognized without importing NetworkX."""

    def __iter__(self) -> Iterator[Hashable]: ...

    def is_directed(self) -> bool: ...

    def is_multigraph(self) -> bool: ...

    def edges(self, *, data: str, default: float | None) -> Iterable[Entry]: ...


type PairDict = Mapping[PyTree, float]  # its keys are pairs of labels, and `Mapping` is invariant in its key type
type GraphLike = ArrayLike | Graph | PairDict | Iterable[tuple[Hashable, ...]]


def as_adjacency(name: str, graph: object, *, weighted: bool = True) -> tuple[DenseOrSparse, Names | None]:
    """Return argument `name` as a square float64 weight matrix, and its vertex labels, which are None for a matrix.

    The diagonal is kept. An undirected NetworkX graph gives a symmetric matrix. Every other edge (u, v) sets only the
    entry [u, v], so a caller that needs an undirected graph symmetrizes the result.

    Args:
        name: The parameter name for error messages.
        graph: A NetworkX graph, whose parallel edges add up; a dict {(u, v): weight}; a collection of tuples (u, v)
            or (u, v, weight); a data frame, either square or with the columns `source` and `target`; or a matrix.
        weighted: If false, each edge has the weight 1, even if `graph` states 0 or a non-numeric weight.
    """
    if isinstance(graph, Graph):
        entries = list(graph.edges(data="weight", default=1))
        if not graph.is_directed():
            entries += [(v, u, weight) for u, v, weight in entries if u != v]
        labels = tuple(graph)
    elif (edges := _list_edges(name, graph, weighted)) is not None:
        entries, labels = edges, collect_labels(label for u, v, _ in edges for label in (u, v))
    else:
        hint = "Entry [i, j] is the weight of the edge from i to j. For a list of edges, pass tuples (u, v)."
        return as_labeled_matrix(name, graph, hint)
    matrix = build_matrix(name, entries if weighted else [(u, v, 1) for u, v, _ in entries], labels)
    return (matrix if weighted else matrix.sign()), labels


def to_undirected(name: str, adjacency: DenseOrSparse, labels: Names | None) -> DenseOrSparse:
    """Return the symmetric weights, without self-loops, of a result of `as_adjacency`, which may be overwritten.

    Raise an `InputError` if an edge of argument `name` has a different weight in each direction.
    """

    def merge_directions(forward: DenseOrSparse, backward: DenseOrSparse, origin: tuple[int, int]) -> DenseOrSparse:
        is_listed_twice = (forward != 0) * (backward != 0)
        if not is_traced(forward):
            if not is_listed_twice.sum():
                return forward + backward
            if not (forward != backward).sum():
                return forward
            rows, columns = (is_listed_twice * abs(forward - backward) > 1e-12 * abs(forward)).nonzero()
            if rows.size:
                i, j = rows[0] + origin[0], columns[0] + origin[1]
                u, v = (repr(labels[k]) if labels else k for k in (i, j))
                raise InputError(
                    f"`{name}` must be symmetric or list each edge once, but has {W[i, j]:g} at [{u}, {v}] and "
                    f"{W[j, i]:g} at [{v}, {u}]. To add the two directions, pass W + W.T."
                )
        total = forward + backward
        return total - total * is_listed_twice / 2

    if not isinstance(adjacency, np.ndarray):
        W = remove_diagonal(adjacency)
        return merge_directions(W, W.T, (0, 0))
    W = clear_diagonal(adjacency)
    for rows, columns in iterate_tile_pairs(len(W)):
        tile = merge_directions(W[rows, columns].copy(), W[columns, rows].T.copy(), (rows.start, columns.start))
        W[rows, columns], W[columns, rows] = tile, tile.T
    return W


def as_labeled_matrix(name: str, value: object, shape_hint: str) -> tuple[DenseOrSparse, Names | None]:
    """Apply `as_square_matrix`, and also return the labels of a data frame, unless they are its default index."""
    return as_square_matrix(name, value, shape_hint), get_original_labels(value, split_square_frame(name, value))


def is_dict(value: object) -> TypeGuard[Mapping[Hashable, object]]:
    """Return whether `value` is a mapping, other than SciPy's DOK matrix and NetworkX's edge view."""
    return isinstance(value, Mapping) and not isinstance(value, Set) and not sparse.issparse(value)


def build_distance_matrix(name: str, graph: Graph) -> Float[np.ndarray, "n n"]:
    """Return the least weight of the edges between each pair of vertices, or infinity if there is no edge."""
    indices = {label: index for index, label in enumerate(graph)}
    check_memory(f"A matrix for {len(indices):,} cities", 32 * len(indices) ** 2, "Use coordinates, or fewer cities.")
    matrix = np.full((len(indices), len(indices)), np.inf)
    for u, v, weight in graph.edges(data="weight", default=None):
        if np.isnan(distance := _to_float(weight)):
            edge = f"({u!r:.40}, {v!r:.40}) has {weight!r:.60}"
            raise InputError(f"Each edge of `{name}` must have a numeric attribute 'weight', but {edge}.")
        matrix[indices[u], indices[v]] = min(matrix[indices[u], indices[v]], distance)
    return matrix if graph.is_directed() else np.minimum(matrix, matrix.T)


def list_entries(name: str, mapping: Mapping[Hashable, object]) -> list[Entry]:
    """Return the items of argument `name`, a dict {(u, v): value}, as tuples (u, v, value)."""
    entries = []
    for key, value in mapping.items():
        if not isinstance(key, tuple) or len(key) != 2:
            raise InputError(f"Each key of `{name}` must be a pair (u, v), but one is {key!r:.60}.")
        entries.append((key[0], key[1], value))
    return entries


def collect_labels(labels: Iterable[Hashable]) -> Names:
    """Return the distinct `labels`: ascending if all are integers, and otherwise in order of first appearance."""
    distinct = list(dict.fromkeys(labels))
    integers = [label for label in distinct if isinstance(label, int | np.integer)]
    return tuple(sorted(map(int, integers)) if len(integers) == len(distinct) else distinct)


def build_matrix(name: str, entries: Sequence[Entry], labels: Names) -> sparse.csr_array:
    """Return the matrix whose rows and columns follow `labels`. Repeated `entries` of argument `name` add up."""
    if not labels:
        raise InputError(f"`{name}` must have at least one vertex or variable, but is empty.")
    indices = {label: index for index, label in enumerate(labels)}
    rows, columns = [indices[u] for u, _, _ in entries], [indices[v] for _, v, _ in entries]
    values = np.array([_to_float(value) for _, _, value in entries], np.float64)
    if not (is_finite := np.isfinite(values)).all():
        u, v, value = entries[int(is_finite.argmin())]
        raise InputError(f"`{name}` must have finite real values, but has {value!r:.60} at ({u!r:.40}, {v!r:.40}).")
    return sparse.csr_array((values, (rows, columns)), (len(labels), len(labels)))


def is_nonnegative_integer(values: Float[np.ndarray, "..."]) -> bool:
    """Return whether all `values` are nonnegative integers."""
    return bool(((values >= 0) & (values == values.round()) & np.isfinite(values)).all())


def is_simple_edge_list(pairs: Float[np.ndarray, "rows 2"]) -> bool:
    """Return whether `pairs` are vertex numbers without a self-loop or a pair that recurs in either direction."""
    has_self_loop = (pairs[:, 0] == pairs[:, 1]).any()
    return is_nonnegative_integer(pairs) and not has_self_loop and len(np.unique(np.sort(pairs), axis=0)) == len(pairs)


def is_undirected(matrix: Float[np.ndarray, "n n"]) -> bool:
    """Return whether each edge that `matrix` lists in both directions has the same weight in both."""
    return not ((matrix != matrix.T) & (matrix != 0) & (matrix.T != 0)).any()


def _to_float(value: object) -> float:
    """Return `value` as a float, or NaN if it is not a real number."""
    try:
        return np.nan if isinstance(value, str | np.complexfloating) else float(value)  # type: ignore[arg-type]
    except TypeError, ValueError, OverflowError:
        return np.nan


def _list_edges(name: str, graph: object, weighted: bool) -> list[Entry] | None:
    """Return the edges of a dict, a collection of tuples or an edge table, or None if `graph` is a matrix."""
    if is_dict(graph):
        return list_entries(name, graph)
    if has_labels(graph):
        columns = list(getattr(graph, "columns", ()))
        if not {"source", "target"} <= set(columns) - set(getattr(graph, "index", ())):
            return None
        series = [graph[column].to_list() for column in ("source", "target", "weight") if column in columns]
        rows = list(zip(*series, strict=True))
    else:
        is_array = sparse.issparse(graph) or isinstance(graph, np.ndarray | jax.Array)
        rows = list(graph) if isinstance(graph, Iterable) and not is_array else []
        if not rows or not all(isinstance(row, tuple) and len(row) in (2, 3) for row in rows):
            return None
        if isinstance(graph, list | tuple) and (is_traced(rows) or _is_matrix(name, rows)):
            return None
    edges: dict[tuple[Hashable, Hashable], object] = {}
    for u, v, *rest in rows:
        if not (isinstance(u, Hashable) and isinstance(v, Hashable)) or u != u or v != v:
            raise InputError(f"The vertices of `{name}` must be hashable and not NaN, but an edge is {(u, v)!r:.60}.")
        if weighted and (u, v) in edges:
            raise InputError(f"`{name}` must list each edge once, but repeats ({u!r:.40}, {v!r:.40}).")
        weight = rest[0] if rest else 1
        edges[u, v] = weight.get("weight", 1) if isinstance(weight, Mapping) else weight
    return [(u, v, weight) for (u, v), weight in edges.items()]


def _is_matrix(name: str, rows: Sequence[tuple[object, ...]]) -> bool:
    """Return whether `rows` are a 2 × 2 or 3 × 3 matrix and not edges. Raise an `InputError` if they could be both."""
    if any(len(row) != len(rows) or not all(np.isfinite(_to_float(item)) for item in row) for row in rows):
        return False
    matrix = np.array(rows, np.float64)
    if not is_simple_edge_list(matrix[:, :2]):
        return True
    if not is_undirected(matrix):
        return False
    hint = "Pass a NumPy array for a matrix, or a set of the tuples for edges."
    raise InputError(f"`{name}` could be a {len(rows)} × {len(rows)} matrix or a list of {len(rows)} edges. {hint}")

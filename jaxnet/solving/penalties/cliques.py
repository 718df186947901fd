"""The decomposition of a model's large couplings into cliques."""

from collections.abc import Callable, Iterator

import numpy as np
from scipy import sparse

from jaxnet.solving.penalties.model import PenaltyModel

_MIN_GAP = 0.1  # between the couplings of the objective and those of the penalties, relative to the largest
_MIN_REPEAT_COUNT = 6
_MIN_WEIGHT_RATIO = 0.02  # to the smallest weight of the constraints with unequal coefficients
_BASE_READ_COUNT, _READS_PER_COUPLING = 1e7, 20  # limit the search for cliques, which is cubic on a dense graph


def select_large_couplings(model: PenaltyModel) -> tuple[sparse.csr_array, float]:
    """Return the couplings above the lowest wide gap in the positive values of W, and the center of that gap.

    Above a gap in the tail of an objective's couplings, the next value is neither repeated nor much larger.
    """
    W, other_weight = (
        model.to_sparse(),
        min((row.weight for row in model.constraints if row.weight < np.inf), default=0),
    )
    levels, counts = np.unique(np.append(0, W.data[W.data > 0]), return_counts=True)
    is_distinct = (counts[1:] >= _MIN_REPEAT_COUNT) | (levels[1:] > 2 * levels[:-1])
    is_distinct &= levels[1:] > _MIN_WEIGHT_RATIO * 2 * other_weight
    gaps = np.flatnonzero((np.diff(levels) > _MIN_GAP * levels[-1]) & is_distinct)
    threshold = levels[gaps[0] : gaps[0] + 2].mean() if gaps.size else np.inf
    large = W.copy()
    large.data[large.data <= threshold] = 0
    large.eliminate_zeros()
    return large, threshold


def find_cliques(
    large: sparse.csr_array, threshold: float, should_stop: Callable[[], bool]
) -> Iterator[tuple[np.ndarray, float]]:
    """Subtract cliques from `large` greedily, until no entry exceeds `threshold`. Yield each with its weight."""
    offsets, columns, remaining = large.indptr, large.indices, large.data.copy()
    positions, reads_left = np.full(large.shape[0], -1), _BASE_READ_COUNT + _READS_PER_COUPLING * large.nnz
    for seed in np.argsort(np.diff(offsets), kind="stable"):
        while (is_open := remaining[offsets[seed] : offsets[seed + 1]] > threshold).any():
            if reads_left < 0 or should_stop():
                return
            members = np.append(seed, columns[offsets[seed] : offsets[seed + 1]][is_open])
            lengths = offsets[members + 1] - offsets[members]
            entries = np.arange(lengths.sum()) + np.repeat(offsets[members + 1] - lengths.cumsum(), lengths)
            reads_left -= len(entries)
            positions[members] = np.arange(len(members))
            rows, entry_columns = np.repeat(positions[members], lengths), positions[columns[entries]]
            positions[members] = -1
            is_inside = (entry_columns >= 0) & (remaining[entries] > threshold)
            entries, rows, entry_columns = entries[is_inside], rows[is_inside], entry_columns[is_inside]
            is_pair = np.bincount(rows, minlength=len(members)) == 1
            if len(members) > 2 and is_pair.any():  # edges in no triangle, which are most of a sparse conflict graph
                yield from zip(members[np.argwhere(is_pair) * [0, 1]], remaining[entries[is_pair[rows]]], strict=True)
                remaining[entries[is_pair[rows] | is_pair[entry_columns]]] = 0
                continue
            adjacency = np.eye(len(members), dtype=bool)
            adjacency[rows, entry_columns] = True
            is_member = _grow_clique(adjacency)
            entries = entries[is_member[rows] & is_member[entry_columns]]
            weight = remaining[entries].min()
            remaining[entries] -= weight
            yield members[is_member], weight


def _grow_clique(adjacency: np.ndarray) -> np.ndarray:
    """Return the mask of a maximal clique. Each step keeps the neighbors of the best-connected remaining vertex."""
    is_member = np.ones(len(adjacency), bool)
    degrees = adjacency.sum(1)
    while (is_undecided := is_member & (degrees < is_member.sum())).any():
        is_removed = is_member & ~adjacency[np.argmax(degrees * is_undecided)]
        is_member &= ~is_removed
        degrees -= adjacency[is_removed].sum(0)
    return is_member

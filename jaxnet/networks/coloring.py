"""Graph coloring, so that the spins of one color class can update in parallel on an accelerator."""

import equinox as eqx
import numpy as np
from jax import lax
from jaxtyping import Array, Int, Num, UInt32
from scipy import sparse

from jaxnet.backend.cpu_fusion import read_row, replace_row
from jaxnet.core.arrays import AnyArray, append_axes, round_up_size
from jaxnet.problems.spin.couplings import SpinOutputs, UpdateRule


class ColorClasses(eqx.Module):
    """The neurons, sorted by color into padded classes of equal size. A frequent color fills several classes."""

    members: UInt32[AnyArray, "classes size"]  # the neuron at each sorted index
    sorted_indices: UInt32[AnyArray, " n"]  # each neuron's index into the flattened `members`
    neighbors: UInt32[AnyArray, "classes degree size"]  # the sorted indices of each member's inputs
    weights: Num[AnyArray, "classes degree size"]  # of the `neighbors`, or 0 for padding
    thresholds: Num[AnyArray, "classes size"]

    def run_sweep(self, x: SpinOutputs, update: UpdateRule) -> SpinOutputs:
        """Apply `update` to one class after another, in parallel within each, and return the new `x`."""

        def gather_rows(rows: Array, indices: AnyArray) -> Array:
            return rows.at[indices].get(mode="promise_in_bounds")

        def update_class(i: Array, sorted_x: Array) -> Array:
            inputs = gather_rows(sorted_x.reshape(-1, *x.shape[1:]), read_row(self.neighbors, i))
            weights, old = append_axes(read_row(self.weights, i), inputs), read_row(sorted_x, i)
            fields = (weights * inputs).sum(0, dtype=weights.dtype) - append_axes(read_row(self.thresholds, i), old)
            new = update(append_axes(read_row(self.members, i), old), old, fields)
            return replace_row(sorted_x, i, lax.optimization_barrier(new))  # otherwise XLA copies `sorted_x` each time

        sorted_x = lax.fori_loop(0, len(self.members), update_class, gather_rows(x, self.members))
        return gather_rows(sorted_x.reshape(-1, *x.shape[1:]), self.sorted_indices)


def build_color_classes(W: sparse.csr_array, thresholds: np.ndarray, colors: np.ndarray) -> ColorClasses | None:
    """Group the neurons by `colors` into padded neighbor tables. Return None if a high degree makes these too large."""
    n, counts, degrees = len(colors), np.bincount(colors), np.diff(W.indptr)
    size, max_degree = round_up_size(-(-n // len(counts))), round_up_size(int(degrees.max(initial=1)))
    class_ends = np.cumsum(-(-counts // size))
    color_offsets = size * np.append(0, class_ends)
    class_count = round_up_size(int(color_offsets[-1]) // size)
    if class_count * size * max_degree > 4 * len(counts) * (W.nnz + n):  # the fallback is a product for each color
        return None
    sorted_indices = np.empty(n, np.uint32)
    padding = color_offsets[:-1] - (np.cumsum(counts) - counts)
    sorted_indices[np.argsort(colors, kind="stable")] = np.arange(n) + np.repeat(padding, counts)
    members = np.zeros((class_count, size), np.uint32)
    members.flat[sorted_indices] = np.arange(n)
    class_indices, member_indices = np.divmod(np.repeat(sorted_indices, degrees), size)
    entries = class_indices, np.arange(W.nnz) - np.repeat(W.indptr[:-1], degrees), member_indices
    neighbors, weights = (np.zeros((class_count, max_degree, size), dtype) for dtype in (np.uint32, thresholds.dtype))
    neighbors[entries], weights[entries] = sorted_indices[W.indices], W.data
    return ColorClasses(members, sorted_indices, neighbors, weights, thresholds[members])


def color_graph(adjacency: sparse.csr_array) -> Int[np.ndarray, " n"]:
    """Return a greedy coloring, in which neurons that `adjacency` connects in either direction differ in color."""
    adjacency = sparse.csr_array(adjacency + adjacency.T)
    offsets, neighbors, colors = adjacency.indptr.tolist(), adjacency.indices.tolist(), [-1] * adjacency.shape[0]
    for i in range(len(colors)):
        used_colors = {colors[j] for j in neighbors[offsets[i] : offsets[i + 1]]}
        colors[i] = next(color for color in range(len(used_colors) + 1) if color not in used_colors)
    return np.array(colors, np.int32)

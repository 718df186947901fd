"""Device representations of a weight matrix W: dense, low-rank and sparse.

For outputs x of shape (n, ...), `compute_product` returns Wx, and `compute_quadratic_form` returns xᵀWx, accumulated in
`dtype`. `run_sweep` applies `update` to one neuron at a time, in `order`, and returns the new x.
"""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, Num, UInt32
from scipy import sparse

from jaxnet.backend import devices
from jaxnet.backend.cpu_fusion import fuse_loop, read_row, replace_row, run_index_loop
from jaxnet.core.arrays import AnyArray, append_axes, round_up_size
from jaxnet.core.linalg import apply_matrix, contract_axes, sum_leading_axes

SpinOutputs = Num[Array, "n ..."]
UpdateOrder = Callable[[Array], Array]  # maps an iteration of a sweep to the index of the neuron that it updates
UpdateRule = Callable[[Array, Array, Array], Array]  # maps (i, x[i], (Wx)[i]) to the next x[i]

MAX_UNBLOCKED_SIZE = 2048  # the number of neurons above which a dense sweep runs in blocks
_BLOCK_SIZE = 64


class DenseCouplings(eqx.Module):
    """W as a dense matrix."""

    matrix: Num[AnyArray, "n n"]
    has_small_integers: bool = eqx.field(default=False, static=True)  # whether all entries are integers within ±256

    def compute_product(self, x: SpinOutputs) -> Num[Array, "n ..."]:
        """Return Wx. Integers are converted to floats, which represent them exactly and multiply faster."""
        is_exact_in_low_precision = self.has_small_integers and x.dtype == np.int8
        return apply_matrix(self.matrix, x.astype(jnp.result_type(self.matrix, x)), is_exact_in_low_precision)

    def compute_quadratic_form(self, x: SpinOutputs, dtype: DTypeLike) -> Float[Array, "..."]:
        return sum_leading_axes(x * self.compute_product(x).astype(dtype), 1)

    def to_host_matrix(self) -> Num[AnyArray, "n n"]:
        return self.matrix

    def run_sweep(self, x: SpinOutputs, order: UpdateOrder, update: UpdateRule) -> SpinOutputs:
        def update_neuron(iteration: Array, x: Array) -> Array:
            i = order(iteration)
            old, local_field = read_row(x, i), contract_axes(read_row(self.matrix, i), x.astype(self.matrix.dtype))
            return replace_row(x, i, update(i, old, local_field))

        if len(x) > MAX_UNBLOCKED_SIZE:
            return self._run_blocked_sweep(x, order, update)
        return run_index_loop(len(x), update_neuron, x)

    def _run_blocked_sweep(self, x: SpinOutputs, order: UpdateOrder, update: UpdateRule) -> SpinOutputs:
        """Compute the fields of `_BLOCK_SIZE` neurons in one product, and correct them for the flips among those."""
        n, dtype = len(x), self.matrix.dtype

        def update_block(block: Array, x: Array) -> Array:
            start = jnp.minimum(block * _BLOCK_SIZE, n - _BLOCK_SIZE)  # the last block overlaps the one before
            indices = jax.vmap(order)((start + jnp.arange(_BLOCK_SIZE)).astype(np.uint32))
            rows, old = jnp.asarray(self.matrix)[indices], x[indices]
            fields, weights = apply_matrix(rows, x.astype(dtype)), rows[:, indices]

            def update_neuron(k: Array, changes: Array) -> Array:
                local_field = read_row(fields, k) + contract_axes(read_row(weights, k), changes)
                new = update(read_row(indices, k), old_row := read_row(old, k), local_field)
                return replace_row(changes, k, (new - old_row).astype(dtype))

            def run_loop() -> Array:
                first = (block * _BLOCK_SIZE - start).astype(np.uint32)
                return lax.fori_loop(first, np.uint32(_BLOCK_SIZE), update_neuron, jnp.zeros(old.shape, dtype))

            changes = fuse_loop(run_loop) if devices.is_cpu(devices.get_default_device()) else run_loop()
            return x.at[indices].set(old + changes.astype(x.dtype), unique_indices=True)

        return lax.fori_loop(0, -(-n // _BLOCK_SIZE), update_block, x)


class LowRankCouplings(eqx.Module):
    """W = left·rightᵀ + diag(diagonal). A sweep updates the overlaps rightᵀx incrementally, and never forms W."""

    left: Float[AnyArray, "n rank"]
    right: Float[AnyArray, "n rank"]
    diagonal: Float[AnyArray, " n"]

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.left), len(self.left)

    def compute_product(self, x: SpinOutputs) -> Float[Array, "n ..."]:
        return apply_matrix(self.left, self._compute_overlaps(x)) + append_axes(self.diagonal, x) * x

    def compute_quadratic_form(self, x: SpinOutputs, dtype: DTypeLike) -> Float[Array, "..."]:
        return sum_leading_axes(x * self.compute_product(x).astype(dtype), 1)

    def to_host_matrix(self) -> Float[AnyArray, "n n"]:
        return self.left @ self.right.T + np.diag(self.diagonal)

    def run_sweep(self, x: SpinOutputs, order: UpdateOrder, update: UpdateRule) -> SpinOutputs:
        def update_neuron(iteration: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            (next_x, overlaps), i = carry, order(iteration)
            old = read_row(x, i)  # reading from `next_x` would make XLA copy that array for each neuron
            new = update(i, old, contract_axes(read_row(self.left, i), overlaps) + read_row(self.diagonal, i) * old)
            return replace_row(next_x, i, new), overlaps + append_axes(read_row(self.right, i), overlaps) * (new - old)

        return run_index_loop(len(x), update_neuron, (x, self._compute_overlaps(x)))[0]

    def _compute_overlaps(self, x: SpinOutputs) -> Float[Array, "rank ..."]:
        return apply_matrix(self.right.T, x.astype(self.right.dtype))


class SparseCouplings(eqx.Module):
    """W in a chunked ELLPACK format: each row's nonzeros are split into chunks of one width, padded with zero weights.

    A row of high degree takes many chunks and pads no other row, so the size is linear in the number of nonzeros.
    """

    row_offsets: UInt32[AnyArray, " n+1"]  # row i has the chunks from row_offsets[i] up to row_offsets[i + 1]
    row_indices: Int[AnyArray, " chunks"]
    column_indices: UInt32[AnyArray, "chunks width"]
    weights: Num[AnyArray, "chunks width"]

    def __init__(self, matrix: sparse.csr_array, dtype: DTypeLike) -> None:
        """Store the weights of `matrix` in `dtype`, which must also be able to hold the absolute row sums."""
        n, degrees = matrix.shape[0], np.diff(matrix.indptr)
        width = 4 if matrix.nnz <= 6 * n else 8 if matrix.nnz <= 24 * n else 16
        chunks_per_row = np.maximum(-(-degrees // width), 1)
        offsets = np.append(0, np.cumsum(chunks_per_row))
        chunk_count = round_up_size(int(offsets[-1]))  # rounded so that similar graphs share their compiled code
        columns, weights = np.zeros((chunk_count, width), np.uint32), np.zeros((chunk_count, width), dtype)
        run_lengths = np.column_stack([degrees, chunks_per_row * width - degrees]).ravel()
        is_entry = np.tile([True, False], n).repeat(run_lengths)
        for padded, values in ((columns, matrix.indices), (weights, matrix.data)):
            padded.reshape(-1)[: len(is_entry)][is_entry] = values
        self.row_offsets, self.column_indices, self.weights = offsets.astype(np.uint32), columns, weights
        rows = np.repeat(np.arange(n, dtype=np.int32), chunks_per_row)
        self.row_indices = np.pad(rows, (0, chunk_count - len(rows)), "edge")

    def compute_product(self, x: SpinOutputs) -> Num[Array, "n ..."]:
        return jax.ops.segment_sum(self._multiply_chunks(x), self.row_indices, len(x), indices_are_sorted=True)

    def compute_quadratic_form(self, x: SpinOutputs, dtype: DTypeLike) -> Float[Array, "..."]:
        row_outputs = x.at[self.row_indices].get(mode="promise_in_bounds")
        return sum_leading_axes((row_outputs * self._multiply_chunks(x)).astype(dtype), 1)

    def to_host_matrix(self) -> sparse.csr_array:
        coordinates = np.repeat(self.row_indices, self.weights.shape[1]), self.column_indices.ravel()
        n = len(self.row_offsets) - 1
        return sparse.csr_array((self.weights.ravel().astype(np.float64), coordinates), (n, n))

    def run_sweep(self, x: SpinOutputs, order: UpdateOrder, update: UpdateRule) -> SpinOutputs:
        def update_neuron(iteration: Array, x: Array) -> Array:
            i = order(iteration)
            return replace_row(x, i, update(i, read_row(x, i), self._multiply_row(i, x)))

        return run_index_loop(len(x), update_neuron, x)

    def _multiply_chunks(self, x: SpinOutputs) -> Num[Array, "chunks ..."]:
        """Return each chunk's contribution to its row of Wx."""
        x = jnp.asarray(x).astype(jnp.result_type(self.weights, x))
        columns = zip(self.column_indices.T, self.weights.T, strict=True)
        terms = [append_axes(weights, x) * x.at[indices].get(mode="promise_in_bounds") for indices, weights in columns]
        return sum(terms[1:], terms[0])

    def _multiply_row(self, i: Array, x: SpinOutputs) -> Num[Array, "..."]:
        """Return row `i` of Wx."""

        def add_chunk(chunk: Array, row_sum: Array) -> Array:
            for index, weight in zip(read_row(self.column_indices, chunk), read_row(self.weights, chunk), strict=True):
                row_sum += weight * read_row(x, index).astype(weight.dtype)
            return row_sum

        first_chunk = read_row(self.row_offsets, i)
        start, stop = first_chunk + 1, read_row(self.row_offsets, i + 1)
        return lax.fori_loop(start, stop, add_chunk, add_chunk(first_chunk, jnp.zeros(x.shape[1:], self.weights.dtype)))

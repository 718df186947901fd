"""Metropolis sweeps of 64 replicas of a spin problem, in byte arithmetic and with noise from a table.

A spin is a sign mask: 0 for +1, and −1 for −1. Its product with an integer weight is then a bitwise and, which matters
because SIMD units cannot multiply bytes. Each function that reads a chunk of neighbors has one call site, since XLA
merges equal fusions, and LLVM inlines only one that is called once.
"""

import functools
import math
from collections.abc import Callable
from typing import cast

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int8, Num, UInt32

from jaxnet.backend.cpu_fusion import outline_in_fused_loop, read_element, read_row, replace_row, run_index_loop
from jaxnet.core.arrays import AnyArray
from jaxnet.core.noise import TIE_COST, hash_word
from jaxnet.problems.spin.couplings import SparseCouplings
from jaxnet.problems.spin.encoding import SpinEncoding

type Replicas = Int8[Array, "n replicas"]
type Masks = Int8[Array, " replicas"]  # one spin in every replica

REPLICA_COUNT = 64  # one cache line for each spin

_MAX_BYTE = np.iinfo(np.int8).max
_OFFSET_BITS = 11
_NOISE_SIZE = 2**_OFFSET_BITS + REPLICA_COUNT
# The temperature levels of the byte table. At the lowest, the table's largest noise is below any positive flip cost.
_MIN_LEVEL_TEMPERATURE = 0.2
_LOG_LEVEL_RATIO = 0.04
_LEVEL_COUNT = 180


class ReplicaEncoding(SpinEncoding):
    """A sparse encoding whose spins are ordered by the type that their local fields need."""

    weights: SparseCouplings
    spin_order: UInt32[np.ndarray, " n"]  # first the spins whose fields need the weights' type, then those in int8
    wide_count: UInt32[np.ndarray, ""]  # the number of the former
    byte_weights: Int8[np.ndarray, "chunks width"] | None  # valid for the latter, and None if there are none
    base_fields: Num[np.ndarray, " n"]  # the local fields if every spin is +1
    log_degrees: Float[np.ndarray, " n"]  # ln(σᵢ²/σ²), where σᵢ² is the sum of the squared weights of spin i

    def __init__(self, encoding: SpinEncoding) -> None:
        encoding.copy_fields_to(self)
        couplings, thresholds = cast("SparseCouplings", encoding.weights), np.asarray(encoding.thresholds)
        weights = np.asarray(couplings.weights, np.float64)

        def sum_rows(entries: np.ndarray) -> np.ndarray:
            return np.bincount(couplings.row_indices, entries.sum(1), len(thresholds))

        is_wide = (sum_rows(abs(weights)) + abs(thresholds) > _MAX_BYTE) | (thresholds.dtype.kind == "f")
        self.spin_order = np.argsort(~is_wide, kind="stable").astype(np.uint32)
        self.wide_count = np.array(is_wide.sum(), np.uint32)
        self.byte_weights = None if is_wide.all() else np.asarray(couplings.weights).astype(np.int8)
        self.base_fields = (sum_rows(weights) - thresholds).astype(thresholds.dtype)
        degrees = sum_rows(weights**2) / encoding.field_scale**2
        self.log_degrees = np.log(np.where(degrees > 0, degrees, 1))

    def run_sweep(self, replicas: Replicas, log_temperatures: Float[Array, " n"], seed: ArrayLike) -> Replicas:
        """Return `replicas` after one sweep, in which each spin reads its noise at a random offset in a table."""
        spin_count = np.uint32(len(replicas))
        offsets = hash_word(hash_word(jnp.asarray(seed)) ^ lax.iota(np.uint32, len(replicas))) >> (32 - _OFFSET_BITS)
        if self.thresholds.dtype != np.int8:
            scales = jnp.exp(log_temperatures) / 2
            replicas = self._update_spins(
                replicas,
                (np.uint32(0), self.wide_count),
                self.weights.weights,
                lambda i: read_row(scales, i) * _read_noise(_build_noise_table(), read_row(offsets, i)),
            )
        if self.byte_weights is not None:
            levels = (log_temperatures - math.log(_MIN_LEVEL_TEMPERATURE)) / _LOG_LEVEL_RATIO
            rows = jnp.where(log_temperatures > -np.inf, jnp.clip(levels + 1.5, 1, _LEVEL_COUNT), 0)
            starts = rows.astype(np.int32).astype(np.uint32) * _NOISE_SIZE + offsets
            replicas = self._update_spins(
                replicas,
                (self.wide_count, spin_count),
                self.byte_weights,
                lambda i: _read_noise(_build_byte_table(), read_row(starts, i)),
            )
        return replicas

    def compute_relative_energies(self, replicas: Replicas) -> Float[Array, " replicas"]:
        """Return each replica's normalized energy, minus that of the state in which every spin is +1."""
        couplings = self.weights

        @outline_in_fused_loop
        def sum_cut_weights(chunk: Array, masks: Masks) -> Num[Array, " replicas"]:
            return self._sum_chunk(couplings.weights, chunk, lambda j: masks ^ read_row(replicas, j))

        def add_chunk(chunk: Array, energies: Array) -> Array:
            i = read_row(couplings.row_indices, chunk)
            masks, is_first_chunk = read_row(replicas, i), chunk == read_row(couplings.row_offsets, i)
            threshold = jnp.where(is_first_chunk, read_row(self.thresholds, i), 0).astype(energies.dtype)
            return energies + sum_cut_weights(chunk, masks) + 2 * threshold * masks

        return run_index_loop(len(couplings.weights), add_chunk, jnp.zeros(REPLICA_COUNT))

    def _update_spins(
        self,
        replicas: Replicas,
        bounds: tuple[ArrayLike, ArrayLike],
        weights: Num[AnyArray, "chunks width"],
        read_limits: Callable[[Array], Num[Array, " replicas"]],
    ) -> Replicas:
        """Flip each spin i in `spin_order[start:stop]` in the replicas where ΔE/2 is below `read_limits(i)`."""
        row_offsets, (start, stop) = self.weights.row_offsets, bounds

        @outline_in_fused_loop
        def add_chunk(chunk: Array, sums: Array, replicas: Replicas) -> Array:
            return sums + self._sum_chunk(weights, chunk, functools.partial(read_row, replicas))

        @outline_in_fused_loop
        def apply_metropolis_rule(i: Array, sums: Array, replicas: Replicas) -> Masks:
            masks = read_row(replicas, i)
            fields = read_row(self.base_fields, i).astype(sums.dtype) - 2 * sums  # an integer overflow cancels
            return jnp.where(jnp.where(masks < 0, -fields, fields) < read_limits(i), ~masks, masks)

        def update_spin(index: Array, replicas: Replicas) -> Replicas:
            i, zeros = read_row(self.spin_order, index), jnp.zeros(REPLICA_COUNT, jnp.result_type(weights))
            chunks = read_row(row_offsets, i), read_row(row_offsets, i + 1)
            sums = lax.fori_loop(*chunks, lambda chunk, sums: add_chunk(chunk, sums, replicas), zeros)
            return replace_row(replicas, i, apply_metropolis_rule(i, sums, replicas))

        return run_index_loop(stop, update_spin, replicas, start)

    def _sum_chunk(self, weights: AnyArray, chunk: Array, read_masks: Callable[[Array], Masks]) -> Array:
        """Return the sum of the `weights` in `chunk` to the neighbors j for which `read_masks(j)` is −1."""
        terms = []
        for k in np.arange(weights.shape[1], dtype=np.uint32):
            masks = read_masks(read_element(self.weights.column_indices, chunk, k))
            weight = read_element(weights, chunk, k)
            terms.append(-weight * masks if weights.dtype.kind == "f" else weight & masks)
        return sum(terms[1:], terms[0])


def copy_replicas(replicas: Replicas, parents: UInt32[Array, " replicas"], is_enabled: Bool[Array, ""]) -> Replicas:
    """Return `replicas[:, parents]` if `is_enabled`, and otherwise `replicas`.

    With one gather of the entire array, or under `cond`, XLA would transpose or copy it even if `is_enabled` is false.
    """

    @outline_in_fused_loop
    def gather_parents(i: Array, replicas: Replicas) -> Masks:
        return read_row(replicas, i).at[parents].get(mode="promise_in_bounds")

    spin_count = jnp.where(is_enabled, len(replicas), 0)
    return run_index_loop(spin_count, lambda i, rows: replace_row(rows, i, gather_parents(i, rows)), replicas)


def _read_noise(table: np.ndarray, start: Array) -> Num[Array, " replicas"]:
    return lax.dynamic_slice_in_dim(table, start, REPLICA_COUNT, allow_negative_indices=False)


@functools.cache
def _build_noise_table() -> Float[np.ndarray, " size"]:
    """Return shuffled quantiles of the exponential distribution. Those below `TIE_COST` are 0, which rejects a tie."""
    ranks = np.argsort(hash_word(np.arange(_NOISE_SIZE, dtype=np.uint32)))
    quantiles = -np.log((ranks + 0.5) / _NOISE_SIZE)
    return np.where(quantiles < TIE_COST, 0, quantiles).astype(np.float32)


@functools.cache
def _build_byte_table() -> Int8[np.ndarray, " size"]:
    """Return the concatenated rows ⌈noise·T/2⌉, for T = 0 and then for each temperature level."""
    temperatures = np.append(0, _MIN_LEVEL_TEMPERATURE * np.exp(_LOG_LEVEL_RATIO * np.arange(_LEVEL_COUNT)))
    limits = np.ceil(np.outer(temperatures / 2, _build_noise_table()))
    return limits.clip(max=_MAX_BYTE).astype(np.int8).ravel()

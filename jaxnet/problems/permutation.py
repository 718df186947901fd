"""Permutation problems, and their encoding on an n × n grid of neurons: rows are items, and columns are positions."""

import abc
import itertools
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int
from numpy.typing import ArrayLike

from jaxnet.backend.cpu_math import compute_maximum
from jaxnet.core.arrays import AnyArray, append_axes, get_namespace
from jaxnet.core.labels import check_no_labels_or_mask
from jaxnet.core.linalg import sum_leading_axes
from jaxnet.core.problem import Encoding, Problem
from jaxnet.validation import InputError

GridOutputs = Float[Array, "items positions ..."]


class PermutationGrid(Encoding):
    """An encoding in which the output x[i, j] is 1 if item i is at position j."""

    @property
    @abc.abstractmethod
    def n(self) -> int: ...

    @property
    def neurons(self) -> tuple[int, ...]:
        return self.n, self.n

    def decode(self, x: GridOutputs) -> Int[Array, "positions ..."]:
        """Return the item with the largest output at each position. Ties go to the lowest index."""
        # Two plain reductions vectorize on a CPU, and argmax does not.
        reversed_items = append_axes(jnp.arange(len(x) - 1, -1, -1, dtype=jnp.int32), x)
        return len(x) - 1 - compute_maximum(jnp.where(x == compute_maximum(x)[None], reversed_items, 0))

    def is_unambiguous(self, rounded: GridOutputs) -> Bool[Array, "..."]:
        return (sum_leading_axes((rounded > 0).astype(rounded.dtype), 1) == 1).all(0)


class PermutationProblem(Problem):
    """A problem whose solutions are permutations of 0, ..., n − 1."""

    has_exact_encoding: ClassVar[bool] = True

    @abc.abstractmethod
    def _compute_values(self, solutions: Int[np.ndarray, "... n"]) -> Float[np.ndarray, "..."]:
        """Return the objective values of `solutions`, whose entries are in range, without validation."""

    @property
    def neuron_count(self) -> int:
        return self.n**2

    def evaluate(self, solutions: ArrayLike) -> Float[np.ndarray, "..."]:
        """Return the value of each 0-based row of `solutions`, or NaN if it is no permutation or has a missing edge."""
        check_no_labels_or_mask("solutions", solutions)
        indices = np.asarray(solutions)
        if indices.shape[-1:] != (self.n,) or indices.dtype.kind not in "iu":
            raise InputError(
                f"A solution must have {self.n} integer indices of cities or locations, but has dtype {indices.dtype} "
                f"and shape {indices.shape}. List each index once, without returning to the first."
            )
        is_valid = is_permutation(np.moveaxis(indices, -1, 0))
        values = self._compute_values(np.where(is_valid[..., None], indices, 0))
        return np.where(is_valid & np.isfinite(values), values, np.nan)[()]

    def repair(self, outputs: Float[np.ndarray, "restarts items positions"]) -> Int[np.ndarray, "restarts n"]:
        """Return the items of each restart, sorted by the position of their largest output. Costs are not used."""
        peak = outputs.argmax(-1, keepdims=True)
        left, center, right = (np.take_along_axis(outputs, (peak + shift) % self.n, -1) for shift in (-1, 0, 1))
        # The outputs at the adjacent positions break ties between items that peak at the same position.
        peak_offset = (right - left) / (2 * (abs(left) + abs(center) + abs(right)) + 1e-30)
        return np.argsort((peak + peak_offset)[..., 0], axis=-1, kind="stable")

    def get_trivial_solution(self) -> Int[np.ndarray, " n"] | None:
        """Return the optimum by enumeration if n ≤ 3, and None otherwise."""
        if self.n > 3:
            return None
        permutations = np.array(list(itertools.permutations(range(self.n))), np.int32)
        values = np.nan_to_num(self.evaluate(permutations), nan=np.inf)
        return permutations[np.argmax(values <= values.min() + 1e-15 * abs(values.min()))]


def is_permutation(indices: Int[AnyArray, "positions ..."]) -> Bool[AnyArray, "..."]:
    """Return whether `indices` contains each of 0, ..., n − 1 once along its first axis, which has length n."""
    n, unit_axes = len(indices), [1] * (indices.ndim - 1)
    if get_namespace(indices) is np:
        return (np.sort(indices, axis=0) == np.arange(n).reshape(-1, *unit_axes)).all(0)
    # On a device, a bit set is faster than a sort. A sum of n single bits has n bits only if they are distinct.
    words = np.arange(-(-n // 32))
    full_words = (2 ** np.minimum(n - 32 * words, 32) - 1).astype(np.uint32).reshape(-1, *unit_axes)
    bits = jnp.uint32(1) << (indices & 31).astype(jnp.uint32)
    sums = jnp.where((indices >> 5)[None] == words.reshape(-1, 1, *unit_axes), bits[None], 0).sum(1, dtype=jnp.uint32)
    return (sums == full_words).all(0)


def to_permutation_matrix(permutation: Int[np.ndarray, "... positions"]) -> Bool[np.ndarray, "... items positions"]:
    return permutation[..., None, :] == np.arange(permutation.shape[-1])[:, None]

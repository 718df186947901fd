"""The greedy construction of a solution to a spin problem."""

import numpy as np
from jaxtyping import Float
from scipy import sparse

from jaxnet.problems.matrices import DenseOrSparse

_MAX_BLOCK_SIZE = 32  # rows of a dense matrix, which then stay in the cache


def build_greedy_spins(
    matrix: DenseOrSparse, factor: float, h: Float[np.ndarray, " n"], rng: np.random.Generator
) -> Float[np.ndarray, " n"]:
    """Set each spin to minimize `factor`·sᵀ(`matrix`)s + hᵀs, given the spins before it in a random order.

    It reads the matrix once. Spins are set in blocks, which shrink towards the end so that they can satisfy a penalty
    on a sum.
    """
    n = len(h)
    spins, column_fields, remaining = np.zeros(n), np.zeros(n), rng.permutation(n)
    max_size = n if sparse.issparse(matrix) else _MAX_BLOCK_SIZE
    while len(remaining):
        block, remaining = np.split(remaining, [min(len(remaining) // 8 + 1, max_size)])
        rows = matrix[block]
        fields = h[block] + factor * (rows @ spins + column_fields[block])
        spins[block] = np.where(fields == 0, rng.choice([-1, 1], len(block)), -np.sign(fields))
        column_fields += spins[block] @ rows
    return spins

"""Simulated bifurcation with matrix-vector products in 16-bit fixed point, for one restart at a time on a CPU."""

from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int16

from jaxnet.backend.cpu_fusion import fuse_loop, outline_in_fused_loop, read_row, run_index_loop
from jaxnet.core.linalg import sum_leading_axes
from jaxnet.core.problem import Problem
from jaxnet.energies.spins import require_spin_problem
from jaxnet.networks.simulated_bifurcation import DampedSpinEncoding, SimulatedBifurcation
from jaxnet.problems.spin.couplings import DenseCouplings, SpinOutputs
from jaxnet.problems.spin.encoding import SpinEncoding
from jaxnet.problems.spin.problem import SpinProblem
from jaxnet.validation import InputError

_ROWS_PER_PASS = 8
_MAX_ABSOLUTE_SUM = 4096  # of n·max|w|, which leaves at least 7 levels for an output between 0 and 1


class ByteCouplings(DenseCouplings):
    """A symmetric W as an int8 matrix. A product with one vector is limited by memory, and reads a quarter as much."""

    max_weight: int = eqx.field(default=1, static=True)

    def compute_product(self, x: SpinOutputs) -> Float[Array, "n ..."]:
        """Return Wx for x in [−1, 1]ⁿ, rounded to the finest grid at which no sum overflows. ±1 lies on that grid."""
        if x.ndim > 1:
            return jax.vmap(self.compute_product, -1, -1)(x)
        x = x.astype(float)
        max_norm = np.iinfo(np.int16).max / self.max_weight - len(x) / 2  # rounding adds up to n/2
        scale = jnp.floor(max_norm / jnp.maximum(sum_leading_axes(abs(x), 1), 1))
        factors = jnp.pad(jnp.round(scale * x).astype(np.int16), (0, -len(x) % _ROWS_PER_PASS))

        def add_rows(index: Array, sums: Int16[Array, " n"]) -> Int16[Array, " n"]:
            rows = [index * _ROWS_PER_PASS + k for k in range(_ROWS_PER_PASS)]  # a read clamps those of the padding
            return sum((read_row(self.matrix, row) * read_row(factors, row) for row in rows), sums)

        pass_count, zeros = len(factors) // _ROWS_PER_PASS, jnp.zeros(len(x), np.int16)
        return fuse_loop(lambda: run_index_loop(pass_count, outline_in_fused_loop(add_rows), zeros)) / scale


class FixedPointBifurcation(SimulatedBifurcation):
    """`SimulatedBifurcation` with `ByteCouplings`. It needs dense integer weights with n·max|w| ≤ 4096."""

    serial: ClassVar[bool] = True

    def prepare(self, problem: Problem | None) -> DampedSpinEncoding:
        spins = require_spin_problem(self, problem)
        if (weights := get_byte_couplings(spins)) is None:
            requirement = f"dense integer weights with n·max|w| ≤ {_MAX_ABSOLUTE_SUM}"
            raise InputError(f"FixedPointBifurcation needs {requirement}. Use simulated_bifurcation for {spins!r}.")
        return eqx.tree_at(lambda data: data.weights, super().prepare(problem), weights)


def get_byte_couplings(problem: SpinProblem) -> ByteCouplings | None:
    """Return the cached `ByteCouplings` of `problem`, or None if its weights are not dense, small integers."""
    return problem.memoize("byte_couplings", lambda: _build_byte_couplings(problem.encode()))


def _build_byte_couplings(encoding: SpinEncoding) -> ByteCouplings | None:
    weights, (n,) = encoding.weights, encoding.neurons
    if not (isinstance(weights, DenseCouplings) and weights.has_small_integers and n <= _MAX_ABSOLUTE_SUM):
        return None
    max_weight = max(int(weights.matrix.max()), -int(weights.matrix.min()), 1)
    if max_weight > min(_MAX_ABSOLUTE_SUM / n, np.iinfo(np.int8).max):
        return None
    return ByteCouplings(weights.matrix.astype(np.int8), True, max_weight)

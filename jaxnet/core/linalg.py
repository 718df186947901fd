"""Matrix products, sums and other numerical kernels that several networks and problems share."""

from collections.abc import Callable
from types import ModuleType

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxnet.backend.cpu_fusion import outline_in_fused_loop, should_unroll_product
from jaxnet.backend.precision import get_matmul_precision
from jaxnet.core.arrays import AnyArray


def apply_matrix(
    matrix: Float[AnyArray, "m n"], x: Float[Array, "n ..."], has_8_bit_entries: bool = False
) -> Float[Array, "m ..."]:
    """Return `matrix @ x` as one product over all trailing axes of `x`, in full precision on every device.

    `matrix` may have a third axis, which is a batch axis that pairs with the last axis of `x`. `has_8_bit_entries`
    declares that no entry has more than 8 significant bits, so that an accelerator's low-precision product is exact.
    """
    if x.ndim > 1 and should_unroll_product(len(x)):
        columns = jnp.swapaxes(matrix, 0, 1)
        columns = columns.reshape(*columns.shape[:2], *[1] * (x.ndim - 2), -1)
        return outline_in_fused_loop(_sum_products)(columns, x)
    if matrix.ndim == 3:
        terms = [matrix[:, i].reshape(len(matrix), *[1] * (x.ndim - 2), -1) * x[i : i + 1] for i in range(len(x))]
        return jax.lax.optimization_barrier(sum(terms[1:], terms[0]))  # otherwise XLA repeats the sum in each consumer
    precision = "default" if has_8_bit_entries else get_matmul_precision()
    return jnp.matmul(matrix, x.reshape(x.shape[0], -1), precision=precision).reshape(matrix.shape[0], *x.shape[1:])


def _sum_products(columns: Float[Array, "n m ..."], x: Float[Array, "n ..."]) -> Float[Array, "m ..."]:
    return (columns * x[:, None]).sum(0)


def contract_axes(a: AnyArray, b: AnyArray, axes: int = 1) -> Array:
    """Return `tensordot(a, b, axes)`, in full precision on every device."""
    return jnp.tensordot(a, b, axes, precision=get_matmul_precision())


def sum_leading_axes(x: Float[Array, "..."], axis_count: int) -> Float[Array, "..."]:
    """Sum over the first `axis_count` axes, as a product with ones. On a CPU that is 10 times faster than `sum`."""
    rows = x.reshape(-1, *x.shape[axis_count:])
    return apply_matrix(jnp.ones((1, len(rows)), x.dtype), rows)[0]


def compute_masked_sqrt[T: AnyArray](square: T, mask: AnyArray, xp: ModuleType = jnp) -> T:
    """Return √`square` where `mask` is true, and elsewhere 0 with a zero gradient. The gradient of √0 is infinite."""
    return xp.where(mask, xp.sqrt(xp.where(mask, square, 1)), 0)


def estimate_spectral_radius[T: AnyArray](
    multiply: Callable[[T], T], vector: T, step_count: int, compute_squared_norm: Callable[[T], T], xp: ModuleType
) -> T:
    """Estimate the largest |eigenvalue| of the linear map `multiply` by power iteration, starting from `vector`."""
    return run_power_iteration(multiply, vector, step_count, compute_squared_norm, xp)[0]


def run_power_iteration[T: AnyArray](
    multiply: Callable[[T], T], vector: T, step_count: int, compute_squared_norm: Callable[[T], T], xp: ModuleType
) -> tuple[T, T]:
    """Return the result of `estimate_spectral_radius` and the last iterate, an estimate of the unit eigenvector."""
    for _ in range(step_count):
        vector = multiply(vector)
        norm = xp.sqrt(compute_squared_norm(vector) + 1e-30)
        vector = vector / norm
    return norm, vector

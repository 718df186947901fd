"""The solution set of linear equalities, whose rows may be dependent or inconsistent."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxnet.core.arrays import cond_likely
from jaxnet.problems.convex import linalg
from jaxnet.problems.convex.linalg import SquareMatrix, Vector, multiply_matrices


class AffineSubspace(NamedTuple):
    """The set {x: Ux = rhs}. The rows of U are orthonormal, except that each dependent equality leaves a zero row."""

    U: Float[Array, "m size"]
    U_transposed: Float[Array, "size m"]
    rhs: Float[Array, " m"]
    is_consistent: Bool[Array, ""]  # whether the original equalities Ax = b have a solution
    transform: SquareMatrix | None = None  # T, for which U = TA

    @classmethod
    def from_equalities(cls, A: Array, b: Array, input_epsilon: float, is_embedded: bool = False) -> Self:
        """Orthonormalize Ax = b by a Cholesky factorization of AAᵀ, or by a truncated SVD if that is ill-conditioned.

        `input_epsilon` is the relative rounding error of `A` and `b`. `is_embedded` states that `A` is φ of a matrix.
        """
        if not len(A):
            return cls(A, A.T, b, jnp.asarray(True), A @ A.T)
        epsilon = jnp.maximum(input_epsilon, jnp.finfo(A.dtype).eps)
        row_scales = linalg.compute_inverse_row_norms(A)
        matrix, offset = A * row_scales[:, None], b * row_scales
        gram = multiply_matrices(matrix, matrix.T, is_embedded)
        inverse_factor, is_well_conditioned = linalg.invert_cholesky_factor(gram, epsilon, is_embedded)

        def refine_rows(rows: Array, rhs: Array, is_embedded: bool) -> tuple[Array, Array]:
            """Orthonormalize `rows` by one Newton–Schulz step, which recovers the digits lost in forming AAᵀ."""
            step = 1.5 * jnp.eye(len(rows), dtype=rows.dtype) - 0.5 * multiply_matrices(rows, rows.T, is_embedded)
            return multiply_matrices(step, rows, is_embedded), step @ rhs

        def factor_by_cholesky() -> tuple[Array, ...]:
            rows = multiply_matrices(inverse_factor, matrix, is_embedded)
            return *refine_rows(rows, inverse_factor @ offset, is_embedded), inverse_factor, jnp.asarray(True)

        def factor_by_svd() -> tuple[Array, ...]:
            # The SVD has no derivative at repeated singular values, so `refine_rows` supplies that of the rows.
            constant = lax.stop_gradient(matrix)
            left, singular_values, right = jnp.linalg.svd(constant, full_matrices=False)
            is_nonzero = singular_values > (epsilon**0.5 * 1e-4 + 8 * epsilon) * singular_values[0]
            transform = (left * jnp.where(is_nonzero, 1 / singular_values, 0)[None]).T
            max_residual = abs(offset - left @ jnp.where(is_nonzero, offset @ left, 0)).max()
            is_consistent = max_residual <= (epsilon**0.5 * 0.1 + 8 * epsilon) * abs(offset).max()
            rows = right * is_nonzero[:, None] + transform @ (matrix - constant)
            factors = *refine_rows(rows, transform @ offset, False), transform
            padding = [(0, len(A) - len(rows)), (0, 0)]
            return *(jnp.pad(factor, padding[: factor.ndim]) for factor in factors), is_consistent

        U, rhs, transform, is_consistent = cond_likely(is_well_conditioned, factor_by_cholesky, factor_by_svd)
        U_transposed = linalg.materialize_transpose(U)
        is_consistent &= ((A != 0).any(1) | (b == 0)).all()
        return cls(U, U_transposed, rhs, is_consistent, transform * row_scales[None])

    @property
    def min_norm_point(self) -> Vector:
        return self.rhs @ self.U

    def compute_residual(self, x: Vector) -> Float[Array, " m"]:
        return x @ self.U_transposed - self.rhs

    def project_point(self, x: Vector) -> Vector:
        return x - self.compute_residual(x) @ self.U if len(self.U) else x

    def project_to_null_space(self, rows: Float[Array, "... size"]) -> Float[Array, "... size"]:
        """Apply Π = I − UᵀU, the orthogonal projector onto the null space of A, to each of `rows`."""
        return rows - (rows @ self.U_transposed) @ self.U if len(self.U) else rows

    def project_gradient(self, gradient: Vector) -> Vector:
        """Return Π·gradient, or 0 if that is within the rounding error of `gradient`."""
        projected, eps = self.project_to_null_space(gradient), jnp.finfo(gradient.dtype).eps
        return jnp.where(abs(projected).max() <= 30 * eps * abs(gradient).max(), 0, projected)

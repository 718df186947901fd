"""Norms, dense matrix operations and factorizations for convex programs, on the device.

`is_embedded` states that a matrix is the real embedding φ of a complex matrix, which is cheaper to operate on.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float, Scalar, ScalarLike

from jaxnet.core.linalg import compute_masked_sqrt
from jaxnet.problems.convex.embedding import embed_matrix, unembed_matrix

Vector = Float[Array, " size"]
SquareMatrix = Float[Array, "m m"]
type Pair = tuple[Array, Array]


def compute_safe_sqrt(values: Array) -> Array:
    """Return the square root of `values`, with a derivative of 0 at 0 instead of infinity."""
    return compute_masked_sqrt(values, values != 0)


def compute_norm(values: Float[Array, "..."]) -> Scalar:
    """Return the Euclidean norm of all entries of the real array `values`. Its gradient at 0 is 0."""
    return compute_safe_sqrt((values * values).sum())


def normalize_vector(vector: Vector) -> Vector:
    """Return vector/‖vector‖ without overflow or underflow, or 0 for the zero vector."""
    max_entry = abs(vector).max()
    scaled = vector / jnp.where(max_entry > 0, max_entry, 1)
    return scaled / jnp.maximum(compute_norm(scaled), 1)


def compute_inverse_row_norms(matrix: Float[Array, "m n"]) -> Float[Array, " m"]:
    """Return 1/‖row‖ for each row of `matrix`, or 1 for a row of zeros."""
    norms = compute_safe_sqrt((matrix * matrix).sum(-1))
    return 1 / jnp.where(norms > 0, norms, 1)


def multiply_matrices(left: Float[Array, "m k"], right: Float[Array, "k n"], is_embedded: bool) -> Float[Array, "m n"]:
    """Return left @ right. If the product `is_embedded`, its lower half is copied from its upper half."""
    if not is_embedded:
        return left @ right
    upper = left[: len(left) // 2] @ right
    real, negated_imaginary = jnp.split(upper, 2, 1)
    return jnp.concatenate([upper, jnp.concatenate([-negated_imaginary, real], 1)])


def materialize_transpose(matrix: Float[Array, "m n"]) -> Float[Array, "n m"]:
    """Return matrixᵀ as a copy that XLA keeps. On a CPU, v @ matrixᵀ is several times faster than matrix @ v."""
    return lax.optimization_barrier(matrix.T.ravel()).reshape(matrix.shape[::-1])


def invert_cholesky_factor(gram: SquareMatrix, epsilon: ScalarLike, is_embedded: bool) -> tuple[SquareMatrix, Array]:
    """Return L⁻¹ for `gram` = LLᵀ with a unit diagonal, and whether L is well-conditioned at precision `epsilon`."""
    lower = jnp.linalg.cholesky(unembed_matrix(gram) if is_embedded else gram, symmetrize_input=False)
    inverse = solve_triangular(lower, jnp.eye(len(lower), dtype=lower.dtype), lower=True)
    inverse = jnp.asarray(embed_matrix(inverse)) if is_embedded else inverse
    return inverse, (abs(inverse) < 0.2 * epsilon**-0.25).all()


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def diagonalize_matrix(matrix: SquareMatrix, is_embedded: bool) -> tuple[SquareMatrix, SquareMatrix]:
    """Return the eigenvectors E of the symmetric `matrix`, and the diagonal matrix Eᵀ·matrix·E.

    The derivative holds E constant, so it exists at repeated eigenvalues, where that of `eigh` does not. The tangent
    of the diagonal matrix is then a full matrix, which costs nothing unless the result is differentiated.
    """
    eigenvalues, eigenvectors = _compute_eigenpairs(matrix, is_embedded)
    return eigenvectors, jnp.diag(eigenvalues)


@diagonalize_matrix.defjvp
def _diagonalize_matrix_jvp(is_embedded: bool, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Pair, Pair]:
    eigenvectors, diagonal = diagonalize_matrix(*primals, is_embedded)
    return (eigenvectors, diagonal), (jnp.zeros_like(eigenvectors), eigenvectors.T @ tangents[0] @ eigenvectors)


def _compute_eigenpairs(matrix: SquareMatrix, is_embedded: bool) -> tuple[Vector, SquareMatrix]:
    """Return the eigenvalues of the symmetric `matrix`, the smallest first and the largest last, and eigenvectors."""
    if not is_embedded:
        return tuple(jnp.linalg.eigh(matrix, symmetrize_input=False))
    eigenvalues, eigenvectors = jnp.linalg.eigh(unembed_matrix(matrix), symmetrize_input=False)
    return jnp.tile(eigenvalues, 2), jnp.asarray(embed_matrix(eigenvectors))


@jax.custom_jvp
def solve_diagonal_system(D: SquareMatrix, diagonal: Vector, a: Scalar, b: Scalar, rhs: Vector) -> Vector:
    """Solve (a·D + b·(I − D))·w = rhs for w. The value of `D` is diag(`diagonal`), but its tangent may be full."""
    return rhs / (a * diagonal + b * (1 - diagonal))


@solve_diagonal_system.defjvp
def _solve_diagonal_system_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> Pair:
    (D, _, a, b, _), w = primals, solve_diagonal_system(*primals)
    D_tangent, _, a_tangent, b_tangent, rhs_tangent = tangents
    coefficient_term = (a_tangent - b_tangent) * (D @ w) + b_tangent * w
    return w, solve_diagonal_system(*primals[:4], rhs_tangent - coefficient_term - (a - b) * (D_tangent @ w))


def factor_pseudoinverse(matrix: SquareMatrix, cutoff: float, is_embedded: bool) -> tuple[Array, Array, Vector]:
    """Return a V for which VVᵀ is the pseudoinverse of the symmetric `matrix`, its null vectors, and its eigenvalues.

    Eigenvalues up to `cutoff` times the largest count as 0. V has zero columns for them, and the null vectors have
    zero columns for the others. The first derivative of VVᵀ is that of the pseudoinverse at constant rank.
    """
    constant = lax.stop_gradient(matrix)
    eigenvalues, eigenvectors = _compute_eigenpairs(constant, is_embedded)
    is_nonzero = eigenvalues > cutoff * eigenvalues[-1]
    V = eigenvectors * jnp.where(is_nonzero, lax.rsqrt(abs(eigenvalues)), 0)[None]
    null_vectors, perturbation = eigenvectors * ~is_nonzero[None], (matrix - constant) @ V  # 0, with a nonzero tangent
    V = V - 0.5 * V @ (V.T @ perturbation) + null_vectors @ (null_vectors.T @ perturbation) @ (V.T @ V)
    return V, null_vectors, eigenvalues

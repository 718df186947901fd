"""The encoding for Douglas–Rachford splitting, in which one factorization solves the x update for every ρ."""

import itertools
from typing import NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Scalar

from jaxnet.core.arrays import AnyArray, cond_likely, prepend_axes
from jaxnet.problems.convex import linalg
from jaxnet.problems.convex.affine_subspace import AffineSubspace
from jaxnet.problems.convex.constraints import Box, Cone, Constraint, Unconstrained
from jaxnet.problems.convex.embedding import VariableSpace
from jaxnet.problems.convex.linalg import SquareMatrix, Vector, multiply_matrices
from jaxnet.problems.convex.program import ConvexProgram, ProgramEncoding
from jaxnet.problems.convex.terms import Norm, ProgramFunction, RowParts, SmoothTerm, as_weighted_sum
from jaxnet.validation import InputError

StackedRows = Float[Array, " rows"]  # one entry for each row of the stacked K

_SINKHORN_ITERATION_COUNT = 2
_MIN_SCALE_EXPONENT = 3  # columns are not scaled if all scales are within a factor of 2³ of their geometric mean


class ProximalBlock(eqx.Module):
    """A norm with its `weight`, or a constraint. Its rows have `shape` = (parts, m) and are multiplied by `scale`."""

    term: Norm | Constraint
    weight: Scalar
    scale: Float[Array, "..."]
    shape: tuple[int, ...] = eqx.field(static=True)

    def apply_prox(self, u: RowParts, rho: Scalar, margin: Scalar) -> RowParts:
        """Apply the proximal operator of h/`rho` to `u`. A constraint is tightened by `margin`."""
        if isinstance(self.term, Norm):
            return self.term.apply_prox(u, self.weight / rho / self.scale)
        return self.term.project(u, self.scale, jnp.asarray(margin))


class StackedProgram(NamedTuple):
    """A structured program as ½xᵀQx + qᵀx + Σ h(Kx − c), in the equilibrated real variables x/column_scales.

    Each h is the norm or the constraint of one of `blocks`, and K and c stack the rows of all of them.
    """

    Q: SquareMatrix | None
    q: Vector
    K: Float[Array, "rows size"]
    c: StackedRows
    blocks: tuple[ProximalBlock, ...]
    identity_count: int  # the number of blocks if the matrix of each is the identity, and 0 otherwise
    column_scales: Vector | float = 1.0

    @classmethod
    def from_program(cls, program: ConvexProgram, column_scales: Vector | None = None) -> Self:
        """Stack the terms of `program` and normalize their rows. If `column_scales` is None, it is computed."""
        if not program.is_structured:
            raise InputError("The program must consist of `jn.convex` terms. Use `LearnedMetric` for plain functions.")
        space, objective = program.space, as_weighted_sum(program.f)
        Q, q = None, jnp.zeros(space.size)
        nonsmooth: list[tuple[ProgramFunction, AnyArray | float]] = []
        for term, weight in zip(objective.terms, objective.weights, strict=True):
            if isinstance(term, SmoothTerm):
                term_Q, term_q = term.to_quadratic_form(space)
                if term_Q is not None:
                    weighted_Q = jnp.asarray(weight * term_Q)
                    Q = weighted_Q + (0 if Q is None else Q)
                q = q + weight * term_q
            else:
                nonsmooth.append((term, weight))
        nonsmooth += [(constraint, 0.0) for constraint in program.inequalities]
        terms, weights = zip(*nonsmooth or [(Unconstrained(), 0.0)], strict=True)
        maps = [term.embed_affine_map(space) for term in terms]
        is_identity = [
            term.K is None and offset.shape == (space.size / space.n, space.n) and not _is_single_part_box(term)
            for term, (_, offset) in zip(terms, maps, strict=True)
        ]
        # An identity block remains the identity under column scaling only if its rows can be scaled separately.
        is_separable = all(term.is_separable for term in terms)
        identity_count = len(terms) * (all(is_identity) and (Q is None or is_separable))
        if column_scales is None and identity_count and not is_separable:
            column_scales = jnp.ones(space.size)
        elif column_scales is None:
            rows = [program.equalities()[0], q[None] if Q is None else jnp.sqrt(abs(Q.diagonal()))[None]]
            rows += [K.reshape(-1, space.size) for (K, _), skip in zip(maps, is_identity, strict=True) if not skip]
            column_scales = _compute_column_scales(rows, space)
        blocks, matrices, offsets = [], [], []
        for term, weight, (matrix, offset) in zip(terms, weights, maps, strict=True):
            matrix = matrix * column_scales[None, None]
            if identity_count:
                scale = 1 / column_scales[: space.n] if term.is_separable else jnp.ones(())
            else:  # scale each group of rows that must share a scale to a root-mean-square row norm of 1
                groups = matrix.transpose(1, 0, 2).reshape(offset.shape[1] if term.is_separable else 1, -1)
                scale = linalg.compute_inverse_row_norms(groups) * (offset.size / len(groups)) ** 0.5
                scale = scale if term.is_separable else scale[0]
            blocks.append(ProximalBlock(term, jnp.asarray(weight), scale, offset.shape))
            matrices.append((matrix * prepend_axes(scale[..., None], matrix)).reshape(-1, space.size))
            offsets.append((offset * prepend_axes(scale, offset)).ravel())
        Q = None if Q is None else Q * jnp.outer(column_scales, column_scales)
        K, c = jnp.concatenate(matrices), jnp.concatenate(offsets)
        return cls(Q, q * column_scales, K, c, tuple(blocks), identity_count, column_scales)


def split_by_block(blocks: tuple[ProximalBlock, ...], rows: StackedRows) -> list[tuple[ProximalBlock, RowParts]]:
    """Pair each of `blocks` with its entries of `rows`, reshaped to `block.shape`."""
    ends = list(itertools.accumulate(block.shape[0] * block.shape[1] for block in blocks))
    return [(block, u.reshape(block.shape)) for block, u in zip(blocks, jnp.split(rows, ends[:-1]), strict=True)]


def _is_single_part_box(term: object) -> bool:
    """Return whether `term` is a `Box` that bounds only the real part or only the imaginary part."""
    return isinstance(term, Box) and term.part != "both"


def _compute_column_scales(matrices: list[Float[Array, "rows size"]], space: VariableSpace) -> Vector:
    """Return powers of two that equalize the column sums of the row-normalized `matrices`, by Sinkhorn's iteration.

    The real and imaginary parts of a complex variable have the same scale.
    """
    magnitudes, scales = [abs(lax.stop_gradient(matrix)) for matrix in matrices], jnp.ones(space.size)
    for _ in range(_SINKHORN_ITERATION_COUNT):
        row_sums = [matrix @ scales for matrix in magnitudes]
        pairs = zip(row_sums, magnitudes, strict=True)
        column_sums = sum(jnp.where(sums > 0, 1 / sums, 0) @ matrix for sums, matrix in pairs)
        if not space.is_real:
            other_part_indices = space.inverse_indices[(space.embedded_indices + space.n) % (2 * space.n)]
            column_sums = column_sums + jnp.append(column_sums, 0)[other_part_indices]
        is_nonzero = jnp.greater(column_sums, 0)
        exponents = -jnp.log2(jnp.where(is_nonzero, column_sums, 1))
        exponents = jnp.where(is_nonzero, exponents - exponents.sum() / jnp.maximum(is_nonzero.sum(), 1), 0)
        scales = jnp.exp2(exponents)
    exponents = jnp.where(abs(exponents).max() > _MIN_SCALE_EXPONENT, jnp.round(exponents), 0)
    return jnp.ldexp(jnp.ones_like(scales), exponents.astype(jnp.int32))


class SplittingEncoding(ProgramEncoding):
    """A `StackedProgram` in coordinates w in which Q and KᵀK are both diagonal on the subspace Az = b.

        x/column_scales = subspace.min_norm_point + ΠVw,    Kx − c = Ww + c0

    `V` and `W` are None if there is no Q and the matrix of every block is the identity.
    """

    blocks: tuple[ProximalBlock, ...]
    V: SquareMatrix | None
    W: Float[Array, "rows size"] | None
    W_transposed: Float[Array, "size rows"] | None
    c0: StackedRows
    hessian_diagonal: Vector  # of Q/rho0 in w; the diagonal of KᵀK is 1 minus this
    gradient: Vector  # of the smooth terms with respect to w, at w = 0
    rho0: Scalar  # the initial ρ
    data_scale: Scalar  # the largest magnitude among the offsets, the bounds and gradient/rho0, in units of the rows
    has_unbounded_direction: Bool[Array, ""]  # whether the objective decreases in the null space of A, Q and K
    is_convex: Bool[Array, ""]
    column_scales: Vector | float = 1.0
    hessian: SquareMatrix | None = None  # diag(hessian_diagonal), whose tangent is the full one of Q/rho0 in w

    def __init__(self, program: ConvexProgram) -> None:
        Q, q, K, c, self.blocks, identity_count, self.column_scales = StackedProgram.from_program(program)
        A, b = program.equalities()
        self.program, self.hessian, is_embedded = program, None, _is_complex_linear(program)
        A = A * prepend_axes(self.column_scales, A)
        self.subspace = subspace = AffineSubspace.from_equalities(A, b, program.equality_epsilon, is_embedded)
        origin, eps = subspace.min_norm_point, jnp.finfo(q.dtype).eps
        self.c0 = (jnp.tile(origin, identity_count) if identity_count else K @ origin) - c
        full_gradient = q if Q is None else q + Q @ origin
        gradient = subspace.project_gradient(full_gradient)
        self.rho0, magnitudes = _estimate_penalty(self.blocks, self.c0, gradient)
        self.hessian_diagonal = jnp.zeros_like(q)
        self.has_unbounded_direction, self.is_convex = jnp.asarray(False), jnp.asarray(True)
        if identity_count and Q is None:
            self.V, self.W, self.gradient = None, None, gradient / identity_count**0.5
        else:
            K = subspace.project_to_null_space(K)
            gram = multiply_matrices(K.T, K, is_embedded)
            if Q is not None:  # choose rho0 so that M = ΠQΠ/rho0 and KᵀK have the same trace
                M = subspace.project_to_null_space(subspace.project_to_null_space(Q).T)
                trace = abs(M.diagonal()).sum()
                has_curvature = trace > 30 * eps * abs(Q.diagonal()).sum()
                self.rho0 = jnp.where(has_curvature, trace / jnp.maximum(gram.trace(), 1), self.rho0)
                M = jnp.where(has_curvature | ~Q.diagonal().any(), M / self.rho0, 0)
                gram += M
            whitening = _whiten_gram_matrix(gram, subspace, gradient, abs(full_gradient).max(), is_embedded)
            V, self.has_unbounded_direction, self.is_convex = whitening
            if Q is not None:  # rotate V so that it diagonalizes M as well
                whitened = multiply_matrices(multiply_matrices(V.T, M, is_embedded), V, is_embedded)
                eigenvectors, self.hessian = linalg.diagonalize_matrix(whitened, is_embedded)
                diagonal = self.hessian.diagonal()
                self.is_convex &= ~(diagonal[0] < -1e-5 * diagonal[-1] - 1e3 * eps)
                V = multiply_matrices(V, eigenvectors, is_embedded)
                self.hessian_diagonal = jnp.where(diagonal > 300 * eps * diagonal[-1], jnp.minimum(diagonal, 1), 0)
            self.V, self.W, self.gradient = V, K @ V, gradient @ V
        self.W_transposed = None if self.W is None else linalg.materialize_transpose(self.W)
        self.data_scale = jnp.maximum(magnitudes.max(), abs(self.gradient).max() / self.rho0)

    @property
    def multiplier_count(self) -> int:
        """The number of real rows in the program's norms, inequalities and equalities."""
        return len(self.subspace.U) + (0 if isinstance(self.blocks[0].term, Unconstrained) else len(self.c0))

    def apply_adjoint(self, rows: StackedRows) -> Vector:
        """Return Wᵀ·rows."""
        if self.W is None:
            total = jnp.asarray(sum(jnp.split(rows, len(self.blocks))))
            return self.subspace.project_to_null_space(total / len(self.blocks) ** 0.5)
        return rows @ self.W

    def compute_rows(self, w: Vector) -> StackedRows:
        """Return Kx − c = Ww + c0, for a `w` in the range of `apply_adjoint`."""
        if self.W_transposed is None:
            return jnp.tile(w / len(self.blocks) ** 0.5, len(self.blocks)) + self.c0
        return w @ self.W_transposed + self.c0

    def compute_point(self, w: Vector) -> Vector:
        """Convert the coordinates `w` to x, in the program's original units."""
        displacement = w / len(self.blocks) ** 0.5 if self.V is None else self.V @ w
        return self.column_scales * self.subspace.project_point(self.subspace.min_norm_point + displacement)

    def compute_system_diagonal(self, rho: Scalar) -> Vector:
        """Return the diagonal of Q + ρKᵀK in w, which is the Hessian of the x update."""
        return self.rho0 * self.hessian_diagonal + rho * (1 - self.hessian_diagonal)

    def solve_system(self, rho: Scalar, rhs: Vector) -> Vector:
        """Solve (Q + ρKᵀK)·w = rhs in the coordinates w."""
        if self.hessian is None:
            return rhs / self.compute_system_diagonal(rho)
        return linalg.solve_diagonal_system(self.hessian, self.hessian_diagonal, self.rho0, rho, rhs)


def _is_complex_linear(program: ConvexProgram) -> bool:
    """Return whether each matrix in the real form of `program` is φ of a complex matrix."""
    has_real_rows = any(isinstance(g, Cone) or _is_single_part_box(g) for g in program.inequalities)
    return not (program.space.real_indices or has_real_rows or program.real_A is not None)


def _estimate_penalty(blocks: tuple[ProximalBlock, ...], c0: StackedRows, gradient: Vector) -> tuple[Scalar, Array]:
    """Return an initial ρ from the ratio of the dual and primal scales, and the magnitudes of `c0` and the bounds."""
    bounds = [jnp.ravel(b.term.compute_bound_magnitudes(b.scale)) for b in blocks if isinstance(b.term, Constraint)]
    magnitudes = jnp.concatenate([abs(c0).max()[None], *bounds])
    primal_scale = jnp.where(magnitudes[0] > 0, magnitudes[0], jnp.where(magnitudes > 0, magnitudes, jnp.inf).min())
    primal_scale = jnp.where(jnp.isfinite(primal_scale), primal_scale, 1)
    # The derivative of `max` is 0/0 if XLA recomputes its operand with different rounding, so `argmax` selects it.
    max_gradient = abs(gradient[jnp.argmax(abs(gradient))])
    dual_scale = jnp.stack([max_gradient, *((block.weight / block.scale).mean() for block in blocks)]).max()
    return 3 * jnp.where(dual_scale > 0, dual_scale, 1) / primal_scale, magnitudes


def _whiten_gram_matrix(
    gram: SquareMatrix, subspace: AffineSubspace, gradient: Vector, gradient_scale: Scalar, is_embedded: bool
) -> tuple[SquareMatrix, Array, Array]:
    """Return a V with Vᵀ·gram·V = I on `subspace`, whether `gradient` has a component in the null space of `gram`
    relative to `gradient_scale`, and whether `gram` is positive semidefinite.
    """
    gram += subspace.U.T @ subspace.U
    eps, diagonal = jnp.finfo(gram.dtype).eps, abs(gram.diagonal())
    scale = lax.rsqrt(jnp.where(diagonal > 0, diagonal, 1))
    scaled_gram = gram * scale[None] * scale[:, None]
    inverse_factor, is_well_conditioned = linalg.invert_cholesky_factor(scaled_gram, eps, is_embedded)

    def whiten_by_eigenvalues() -> tuple[SquareMatrix, Array, Array]:
        V, null_vectors, eigenvalues = linalg.factor_pseudoinverse(scaled_gram, 100 * eps, is_embedded)
        null_vectors = scale[:, None] * null_vectors
        null_component = abs(gradient @ null_vectors * linalg.compute_inverse_row_norms(null_vectors.T)).max()
        return V, null_component > 30 * eps**0.5 * gradient_scale, ~(eigenvalues[0] < -1e-5 * eigenvalues[-1])

    V, has_null_component, is_semidefinite = cond_likely(
        is_well_conditioned, lambda: (inverse_factor.T, jnp.asarray(False), jnp.asarray(True)), whiten_by_eigenvalues
    )
    return scale[:, None] * V, has_null_component, is_semidefinite

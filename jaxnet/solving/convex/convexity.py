"""The convexity check of the quadratic terms, and their factorization as a sum of squares."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import get_lapack_funcs

from jaxnet.solving.convex import blocks
from jaxnet.solving.convex.certificates import BatchMask
from jaxnet.solving.convex.host_program import HostProgram
from jaxnet.solving.convex.linalg import EPSILON, Matrix, Vector, decompose_scaled

# From this size OpenBLAS's blocked Cholesky uses threads, which wait long for a core while the executor's workers run.
_MIN_THREADED_SIZE = 64


class QuadraticFactor(NamedTuple):
    """½‖factor·x‖² + linear·x, which equals ½xᵀQx up to a constant wherever the equalities hold.

    With `includes_squares`, it also includes the least-squares terms.
    """

    factor: Matrix
    linear: Vector
    includes_squares: bool = False


def check_convexity(program: HostProgram) -> BatchMask:
    """Check that the smooth terms together are convex on the solutions of the equalities."""
    is_convex = np.ones(program.batch_size, bool)
    if program.quadratic is not None and not _are_positive_definite(np.asarray(program.quadratic.matrix)):
        is_convex[:] = [factor_quadratic(program.select([i])) is not None for i in range(program.batch_size)]
    for block in program.blocks:
        if isinstance(block, blocks.Penalty):
            is_convex &= block.weight[:, 0, 0] >= 0  # the constructors cannot check a traced weight
    return is_convex


def factor_quadratic(program: HostProgram) -> QuadraticFactor | None:
    """Factor the Q of a batch of one program. Return None if the program is not convex."""
    size = program.space.size
    if program.quadratic is None:
        return QuadraticFactor(np.zeros((0, size)), np.zeros(size))
    hessian, rounding = program.quadratic.to_dense(1)[0], max(map(_infer_rounding, program.quadratic_terms))
    scales = _get_symmetric_scales(hessian)
    factor = _factor_semidefinite(hessian * np.outer(scales, scales), np.eye(size), rounding)
    if factor is not None:
        return QuadraticFactor(factor / scales, np.zeros(size))

    if not np.isfinite(hessian).all():
        return None
    matrix, offsets = program.matrix[0], program.offsets[0]
    curvatures = program.square_curvatures[0]
    is_equality = program.map_blocks(lambda block: isinstance(block, blocks.Equality))[0] > 0
    hessian = hessian + matrix.T @ (curvatures[:, None] * matrix)
    scales = _get_symmetric_scales(hessian)
    equalities, row_scales = decompose_scaled(matrix[is_equality], scales, program.equality_rounding)
    factor = _factor_semidefinite(hessian * np.outer(scales, scales), equalities.null_space, rounding)
    if factor is None:
        return None
    origin = scales * equalities.solve(row_scales * offsets[is_equality])
    return QuadraticFactor(factor / scales, hessian @ origin - (curvatures * offsets) @ matrix, includes_squares=True)


def _are_positive_definite(matrices: np.ndarray) -> bool:
    """Test by Cholesky factorization, which needs no scaling because its errors are relative to the diagonal."""
    if matrices.shape[1] >= _MIN_THREADED_SIZE:
        factor_unblocked = get_lapack_funcs("pstf2", [matrices])
        return all(factor_unblocked(matrix.T, tol=0.0)[3] == 0 for matrix in matrices)
    try:
        np.linalg.cholesky(matrices)
    except np.linalg.LinAlgError:
        return False
    return True


def _infer_rounding(matrix: np.ndarray) -> float:
    """Return float32's epsilon if all entries are float32 values and not all small integers, or else float64's."""
    # A matrix that was computed in float32 may be indefinite by that rounding error.
    is_exact = (matrix == matrix.round()).all() and abs(matrix).max() < 2**24
    is_float32 = (matrix.astype(np.complex64) == matrix).all()
    return float(np.finfo(np.float32).eps) if is_float32 and not is_exact else EPSILON


def _get_symmetric_scales(hessian: Matrix) -> Vector:
    """Return scales that give a unit diagonal. A zero on the diagonal is scaled by the rest of its row."""
    roots = np.sqrt(abs(hessian.diagonal()))
    roots = np.where(roots > 0, roots, (abs(hessian) / np.where(roots > 0, roots, 1)).max(1))
    return 1 / np.where(roots > 0, roots, 1)


def _factor_semidefinite(hessian: Matrix, basis: Matrix, rounding: float) -> Matrix | None:
    """Factor a scaled matrix on the span of `basis`. Return None if an eigenvalue is below its rounding error."""
    if not np.isfinite(hessian).all():
        return None
    eigenvalues, eigenvectors = np.linalg.eigh(basis.T @ hessian @ basis)
    norm = max(abs(eigenvalues).max(initial=1), len(hessian) ** 0.5)
    if eigenvalues.min(initial=0) < -max(4 * rounding, 64 * EPSILON) * norm:
        return None
    is_positive = eigenvalues > 4 * EPSILON * norm
    eigenvalues, eigenvectors = eigenvalues[is_positive, None], eigenvectors[:, is_positive]
    return np.sqrt(eigenvalues) * (basis @ eigenvectors).T * hessian.any(0)

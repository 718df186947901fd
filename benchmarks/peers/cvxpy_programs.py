"""MVDR beamforming and basis pursuit as parameterized cvxpy problems in real variables."""

from collections.abc import Callable

import cvxpy as cp
import numpy as np

from benchmarks.problems.convex_programs import SIDELOBE_LIMIT, BeamformingData, SensingData
from jaxnet.convex import embed, embed_matrix

# The options that set each solver's tolerances to 1e-6.
_SOLVER_OPTIONS = {
    "CLARABEL": {"tol_gap_abs": 1e-6, "tol_gap_rel": 1e-6, "tol_feas": 1e-6},
    "SCS": {"eps_abs": 1e-6, "eps_rel": 1e-6},
}


def make_beamforming_solver(example: BeamformingData, solver: str) -> Callable[[BeamformingData], float]:
    """Return a function that solves an instance with `solver`, and returns its optimal value.

    cvxpy compiles the problem once, so instances may differ from `example` only in their covariance.
    """
    x = cp.Variable(2 * len(example.covariance))
    cholesky_factor = cp.Parameter((x.size, x.size))
    constraints = [
        embed_matrix(example.look_vector) @ x == [1, 0],
        _compute_moduli(embed_matrix(example.sidelobe_vectors) @ x) <= SIDELOBE_LIMIT,
    ]
    problem = cp.Problem(cp.Minimize(cp.sum_squares(cholesky_factor @ x)), constraints)

    def solve_instance(data: BeamformingData) -> float:
        cholesky_factor.value = embed_matrix(np.linalg.cholesky(data.covariance).conj().T)
        return problem.solve(solver, **_SOLVER_OPTIONS[solver])

    return solve_instance


def make_basis_pursuit_solver(example: SensingData, solver: str) -> Callable[[SensingData], float]:
    """Return a function that solves an instance with `solver`, and returns its optimal value.

    cvxpy compiles the problem once, so instances must have the shapes of `example`.
    """
    A, b = cp.Parameter(embed_matrix(example.A).shape), cp.Parameter(2 * len(example.b))
    x = cp.Variable(A.shape[1])
    problem = cp.Problem(cp.Minimize(cp.sum(_compute_moduli(x))), [A @ x == b])

    def solve_instance(data: SensingData) -> float:
        A.value, b.value = embed_matrix(data.A), embed(data.b)
        return problem.solve(solver, **_SOLVER_OPTIONS[solver])

    return solve_instance


def _compute_moduli(embedded: cp.Expression) -> cp.Expression:
    """Return the moduli of a complex vector, from its real parts followed by its imaginary parts."""
    return cp.norm(cp.reshape(embedded, (2, -1), order="C"), axis=0)

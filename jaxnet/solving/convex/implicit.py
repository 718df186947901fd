"""The solution of a structured program as a function of its data, with derivatives by implicit differentiation.

The optimality (KKT) conditions in x and the multipliers y are Qx + q + Kᵀy = 0 and u − prox(u + y/ρ) = 0, with
u = Kx − c. They hold for any ρ > 0 that is constant within each group of rows.
"""

import functools
from collections.abc import Callable, Sequence
from typing import cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PyTree

from jaxnet.backend.host_calls import call_on_host, pack_words
from jaxnet.backend.precision import get_matmul_precision
from jaxnet.backend.tracing import filter_jit
from jaxnet.core.arrays import AnyArray, cast_floats
from jaxnet.core.starts import seed_to_key_data
from jaxnet.networks.convex.base import Verdict
from jaxnet.networks.convex.douglas_rachford import DouglasRachford
from jaxnet.problems.convex.constraints import Constraint
from jaxnet.problems.convex.program import ConvexProgram
from jaxnet.problems.convex.terms import AffineComposition, LeastSquares, Norm, Point, SmoothTerm, as_weighted_sum
from jaxnet.solving.convex import certificates, linalg
from jaxnet.solving.convex.blocks import Grouped, HostBlock, Penalty, Squares, get_group_norms
from jaxnet.solving.convex.convexity import factor_quadratic
from jaxnet.solving.convex.host_program import HostProgram, build_host_program
from jaxnet.solving.convex.linalg import Columns, Matrix, Rows, Vector, get_inverse_norms
from jaxnet.solving.convex.runner import MAX_STEP, RunStart, advance_run, init_run
from jaxnet.solving.convex.structured import verify_structured
from jaxnet.validation import InputError

type _RowVector = Float[Array, " rows"]


def solution(program: ConvexProgram, network: DouglasRachford | None = None) -> Point:
    """Return the optimum of a convex program, as a pure function that supports `jit`, `vmap` and `grad`.

    The network runs in JAX's current precision. A host callback then verifies and refines its result in float64, as
    `solve` does. Derivatives come from implicit differentiation of the optimality (KKT) conditions, at the cost of a
    dense factorization on the host. They are exact where the solution is unique and smooth in the data.

    Args:
        program: A `ConvexProgram` that consists only of terms and constraints from `jn.convex`.
        network: The `DouglasRachford` network to run. The default has the default settings.

    Returns:
        The optimal z, of shape `(n,)`. It is NaN if `solve` would not give the verdict `"solved"`.
    """
    if not isinstance(program, ConvexProgram):
        raise InputError(f"`program` must be a ConvexProgram, but is a {type(program).__name__}.")
    if program.data is not None and program.is_structured:
        program = eqx.tree_at(lambda node: node.data, program, None)
    rounded = cast_floats((program, network or DouglasRachford()), jnp.result_type(float))
    packed_leaves = [pack_words(leaf) for leaf in jax.tree.leaves(program) if eqx.is_inexact_array(leaf)]
    with jax.default_matmul_precision(get_matmul_precision()):
        return _solve_differentiably(*rounded, packed_leaves)


@filter_jit
def _solve_differentiably(program: ConvexProgram, network: DouglasRachford, packed_leaves: list[PyTree]) -> Point:
    """Solve `program` under `lax.custom_root`. `packed_leaves` are its leaves in their original precision."""
    constant, network = jax.tree.map(lambda a: lax.stop_gradient(a) if eqx.is_array(a) else a, (program, network))
    data = network.prepare(constant)
    start = RunStart(seed_to_key_data(0), np.zeros((), np.uint32), None)
    run = advance_run(init_run(network, data, start), network, data, step_limit=0, end_step=MAX_STEP)
    x, size = jnp.asarray(program.space.embed(run.solution)), program.space.size
    packed_program = jax.tree.unflatten(jax.tree.structure(program), packed_leaves)
    row_count = len(_stack_affine_maps(constant)[1])
    assert run.multipliers is not None
    packed = map(pack_words, (x, run.multipliers, jnp.asarray(network.at(1.0).tolerance, x.dtype)))
    verify = functools.partial(_verify_on_host, x.dtype)
    x, y, penalties = call_on_host(verify, [(size,), (row_count,), (row_count,)], x.dtype, packed_program, *packed)
    is_solved = jnp.isfinite(x).all()
    optimum = jnp.where(is_solved, jnp.concatenate([x, y]), 0)

    def compute_kkt_residual(unknowns: Array) -> Array:
        x, y = jnp.split(unknowns, [size])
        K, c = _stack_affine_maps(program)
        u = K @ x - c
        stationarity = _compute_smooth_gradient(program, x) + y @ K
        return jnp.concatenate([stationarity, u - _apply_prox(program, u + y / penalties, penalties)])

    def solve_linearized(apply_jacobian: Callable[[Array], Array], residual: Array) -> Array:
        K, c = _stack_affine_maps(constant)
        prox_jacobian = jax.jacfwd(lambda s: _apply_prox(constant, s, penalties))(K @ x - c + y / penalties)
        invert = functools.partial(_invert_on_host, x.dtype)
        packed = map(pack_words, (x, penalties, prox_jacobian))
        (inverse,) = call_on_host(invert, [(len(optimum),) * 2], x.dtype, packed_program, *packed)
        return lax.custom_linear_solve(apply_jacobian, residual, lambda _, v: inverse @ v, lambda _, v: v @ inverse)

    unknowns = lax.custom_root(compute_kkt_residual, optimum, lambda _, root: root, solve_linearized)
    return jnp.asarray(program.space.unembed(unknowns[:size] * jnp.where(is_solved, 1, jnp.nan)))


def _list_weighted_blocks(program: ConvexProgram) -> list[tuple[AffineComposition, AnyArray | float]]:
    """Return the terms and constraints of Kz − c, with their weights, in the order of `HostProgram.blocks`."""
    objective = as_weighted_sum(program.f)
    weighted = list(zip(objective.terms, objective.weights, strict=True))
    terms = [(term, weight) for cls in (LeastSquares, Norm) for term, weight in weighted if isinstance(term, cls)]
    return [*terms, *((g, 1.0) for g in cast("Sequence[Constraint]", program.inequalities))]


def _stack_affine_maps(program: ConvexProgram) -> tuple[Float[Array, "rows size"], _RowVector]:
    """Return the real K and c of all blocks, followed by those of the equalities."""
    systems = [term.embed_affine_map(program.space) for term, _ in _list_weighted_blocks(program)]
    systems.append(program.equalities())
    matrices = [matrix.reshape(-1, program.space.size) for matrix, _ in systems]
    return jnp.concatenate(matrices), jnp.concatenate([offset.ravel() for _, offset in systems])


def _compute_smooth_gradient(program: ConvexProgram, x: Float[Array, " size"]) -> Float[Array, " size"]:
    """Return Qx + q, without the least-squares terms, whose Q would square the condition number."""
    objective, gradient = as_weighted_sum(program.f), jnp.zeros_like(x)
    for term, weight in zip(objective.terms, objective.weights, strict=True):
        if isinstance(term, SmoothTerm) and not isinstance(term, LeastSquares):
            Q, q = term.to_quadratic_form(program.space)
            term_gradient = q if Q is None else jnp.matmul(Q, x) + q
            gradient += weight * term_gradient
    return gradient


def _apply_prox(program: ConvexProgram, s: _RowVector, penalties: _RowVector) -> _RowVector:
    """Apply each block's proximal operator, with the step size 1/`penalties`, to its rows of `s`."""
    results, start = [], 0
    for term, weight in _list_weighted_blocks(program):
        shape = term.embed_affine_map(program.space)[1].shape
        u, rho = (rows[start : start + shape[0] * shape[1]].reshape(shape) for rows in (s, penalties))
        if isinstance(term, Constraint):
            results.append(term.project(u, jnp.ones(()), jnp.zeros(())))
        elif isinstance(term, Norm):
            results.append(term.apply_prox(u, jnp.divide(weight, rho[0] if term.is_separable else rho[0, 0])))
        else:
            results.append(u / (1 + 2 * weight / rho))
        start += u.size
    return jnp.concatenate([*(result.ravel() for result in results), 0 * s[start:]])


def _verify_on_host(
    dtype: np.dtype, programs: ConvexProgram, x: np.ndarray, multipliers: np.ndarray, tolerances: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Return the verified x (NaN unless it is solved), its multipliers y, and the penalties ρ of the KKT system."""
    host, tolerance = build_host_program(programs, len(x)), certificates.get_gap_tolerance(tolerances.min(), dtype)
    verified, y = verify_structured(host, x, multipliers, np.ones(len(x), bool), tolerance, lambda: False)
    is_solved = verified.verdicts[:, None] == Verdict.SOLVED
    x = np.where(is_solved, verified.x, np.nan)
    return x, y, _choose_penalties(host, x, y)


def _invert_on_host(
    dtype: np.dtype, programs: ConvexProgram, x: np.ndarray, penalties: np.ndarray, prox_jacobians: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Return the inverse KKT Jacobian of each program, or NaN if its inputs are not finite."""
    host, unknown_count = build_host_program(programs, len(x)), x.shape[1] + penalties.shape[1]
    inverses = np.full((len(x), unknown_count, unknown_count), np.nan)
    for i in np.flatnonzero(np.isfinite(x).all(1) & np.isfinite(prox_jacobians).all((1, 2))).tolist():
        inverses[i] = _invert_kkt_jacobian(host.select([i]), penalties[i], prox_jacobians[i], np.finfo(dtype).eps)
    return (inverses,)


def _choose_penalties(program: HostProgram, x: Columns, y: Rows) -> Rows:
    """Return a ρ for each row at which the error of u, even in float32, cannot change the active set."""
    u = program.get_residuals(x)
    scales = certificates.get_reference_scales(program, x, *certificates.get_row_scales(program, x, u))

    def choose_block_penalties(block: HostBlock, u: Grouped, y: Grouped, scales: Grouped) -> np.ndarray:
        if isinstance(block, Squares):
            return 2 * block.weight
        multiplier_norms = block.weight if isinstance(block, Penalty) else get_group_norms(y)
        residual_norms = get_group_norms(u) + 0.01 * get_group_norms(scales)
        return multiplier_norms / residual_norms

    penalties = program.map_blocks(choose_block_penalties, u, y, scales)
    return np.where(np.isfinite(penalties) & (penalties > 0), np.clip(penalties, 1e-30, 1e30), 1)


def _invert_kkt_jacobian(program: HostProgram, penalties: Vector, prox_jacobian: Matrix, rounding: float) -> Matrix:
    """Return a generalized inverse for one program. `rounding` is the relative error of `prox_jacobian`.

    In the eigenbasis of that Jacobian, a row with eigenvalue 0 is an active equality, and any other adds curvature.
    """
    eigenvalues, rotation = _diagonalize_groups(program, prox_jacobian)
    K, size = rotation.T @ program.matrix[0], program.space.size
    is_fixed = eigenvalues < 100 * rounding
    is_curved = ~is_fixed & (eigenvalues < 1 - 100 * rounding)
    gains = np.where(is_fixed, 0, penalties / eigenvalues)
    roots = np.sqrt(gains * (1 - eigenvalues))[is_curved]
    hessian = np.zeros((size, size)) if program.quadratic is None else program.quadratic.to_dense(1)[0]
    quadratic = factor_quadratic(program)
    assert quadratic is not None
    is_in_quadratic = program.map_blocks(lambda block: quadratic.includes_squares and isinstance(block, Squares))[0] > 0
    F = np.concatenate([(roots * ~is_in_quadratic[is_curved])[:, None] * K[is_curved], quadratic.factor])

    scales = linalg.equilibrate_columns(np.concatenate([K[is_fixed], F]))
    active, row_scales = linalg.decompose_scaled(K[is_fixed], scales, program.equality_rounding)
    active_inverse = scales[:, None] * active.whitener @ active.range.T * row_scales
    # Rows are normalized to decide the rank, so that a small weight does not lower it.
    basis, square_scales = scales[:, None] * active.null_space, get_inverse_norms(F * scales)
    curved = linalg.decompose_matrix(square_scales[:, None] * F @ basis, min_scale=1.0)
    order, column = np.argsort(square_scales), square_scales[:, None]
    weighted = curved.range / column
    orthogonal, triangle = np.linalg.qr(weighted[order])
    orthogonal, root_inverse = orthogonal[np.argsort(order)], basis @ curved.whitener @ np.linalg.inv(triangle)
    hessian_inverse, F_inverse = root_inverse @ root_inverse.T, root_inverse @ orthogonal.T

    # Columns of `row_responses` are the changes of x for unit residuals of the rows.
    row_responses = hessian_inverse @ K.T * gains
    is_factored = is_curved & ~is_in_quadratic
    row_responses[:, is_factored] = (F_inverse[:, : len(roots)] * gains[is_curved] / roots)[:, is_factored[is_curved]]
    if quadratic.includes_squares:
        full_hessian = hessian + K[is_curved].T @ (roots[:, None] ** 2 * K[is_curved])
        row_responses[:, is_fixed] = active_inverse - hessian_inverse @ full_hessian @ active_inverse
    else:
        row_responses[:, is_fixed] = active_inverse - F_inverse @ (F @ active_inverse)
    dx = np.column_stack([hessian_inverse, row_responses @ rotation.T])
    dy = (gains * (1 - eigenvalues) * is_curved)[:, None] * (K @ dx)
    dy -= np.pad(gains[:, None] * rotation.T, ((0, 0), (size, 0)))
    dy[is_fixed] = active_inverse.T @ (np.eye(*dx.shape) - hessian @ dx - K.T @ dy)
    return np.concatenate([dx, rotation @ dy])


def _diagonalize_groups(program: HostProgram, jacobian: Matrix) -> tuple[Vector, Matrix]:
    """Diagonalize each group separately, so that rows with different scales are never mixed."""
    eigenvalues, eigenvectors = np.zeros(len(jacobian)), np.zeros_like(jacobian)
    for grouped in program.split(np.arange(len(jacobian))[None]):
        rows = grouped[0].T
        index = rows[:, :, None], rows[:, None, :]
        eigenvalues[rows], eigenvectors[index] = np.linalg.eigh(jacobian[index])
    return eigenvalues, eigenvectors

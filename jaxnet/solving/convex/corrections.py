"""Small corrections that make an approximate point feasible, or approximate multipliers stationary, to rounding error.

Each entry changes in proportion to its own magnitude, so the corrections do not depend on the scaling of the program.
They propose candidates, which only `certificates` can accept.
"""

import numpy as np
from jaxtyping import Float

from jaxnet.solving.convex import certificates
from jaxnet.solving.convex.blocks import divide_or_zero, get_group_dots, get_group_norms
from jaxnet.solving.convex.certificates import Dual
from jaxnet.solving.convex.host_program import HostProgram
from jaxnet.solving.convex.linalg import EPSILON, Columns, Rows

_MAX_ROUNDS = 6
_CANCELLATION_FACTOR = 1e-7  # an entry that one correction reduces by this factor is rounding noise, and becomes 0


def correct_multipliers(program: HostProgram, dual: Dual, use_svd: bool) -> Dual:
    """Change the multipliers within their active set, and the anchor, until the Lagrangian is stationary."""
    y, anchor = certificates.project_multipliers(program, dual.y, 0.0), dual.anchor
    for _ in range(_MAX_ROUNDS):
        gradient, column_scales = certificates.get_stationarity(program, Dual(y, anchor))
        is_pending = ~certificates.is_stationary(gradient, column_scales)[:, None]
        if not is_pending.any():
            break
        # A multiplier may also change by as much as leaves the scale of each of its columns unchanged.
        positive_scales = np.maximum(column_scales, 1e-150)
        floors = divide_or_zero(1, program.apply_magnitudes(1 / positive_scales))
        ranges = program.map_blocks(lambda block, y: block.get_multiplier_range(y), y)
        floors *= floors > 1e-100
        floors = np.minimum(floors, ranges)
        magnitudes = abs(y) + floors
        normals = magnitudes * program.map_blocks(lambda block, y: block.get_multiplier_normal(y), y)
        normals = program.map_blocks(lambda _, normal: divide_or_zero(normal, get_group_norms(normal)), normals)
        directions = _project_on_tangents(program, normals, magnitudes[..., None] * program.matrix)
        if program.quadratic is not None:
            hessian = program.quadratic.to_dense(program.batch_size)
            directions = np.concatenate([directions, abs(anchor)[..., None] * hessian], 1)
        matrix = divide_or_zero(directions.swapaxes(1, 2), column_scales[..., None])
        step = solve_least_norm(matrix, -divide_or_zero(gradient, column_scales) * is_pending, use_svd)
        y_step, anchor_step = np.split(step, [y.shape[1]], 1)
        y_step = _project_on_tangents(program, normals, y_step[..., None])[..., 0]
        y = certificates.project_multipliers(program, add_step(y, magnitudes * y_step), 0.0)
        if program.quadratic is not None:
            anchor = add_step(anchor, abs(anchor) * anchor_step)
    return Dual(y, anchor)


def correct_point(program: HostProgram, x: Columns, y: Rows | None, use_svd: bool) -> Columns:
    """Project x on the equalities, the violated constraints, and the active set of the multipliers y, if given."""
    is_violated = np.zeros(program.offsets.shape, bool)
    for round_index in range(_MAX_ROUNDS if program.blocks else 0):
        u = program.get_residuals(x)
        row_scales = certificates.get_row_scales(program, x, u)[0]
        violations = certificates.find_violations(program, u, row_scales)
        is_pending = violations.any(1) | (y is not None and round_index < 2)
        if not is_pending.any():
            break
        is_violated |= violations
        equations = []
        arrays = map(program.split, (u, 0 * u if y is None else y, is_violated, row_scales))
        for block, rows, *grouped in zip(program.blocks, program.row_slices, *arrays, strict=True):
            block_u, block_y, mask, scales = grouped
            if y is None and not block.is_constraint:
                continue
            active = block.get_active_set(block_u, block_y, mask[:, :1])
            # The last column holds the residual, so that each equation is combined and scaled as one row.
            system = program.matrix[:, rows].reshape(*block_u.shape, -1)
            distances, weights = active.target - block_u, divide_or_zero(active.is_fixed, scales)[..., None]
            fixed = np.concatenate([system, distances[..., None]], 3) * weights
            equations.append(fixed.reshape(len(x), -1, x.shape[1] + 1))
            if active.normal is not None and active.normal.any():
                residual = active.right_side - get_group_dots(active.normal, block_u)
                tangent = np.concatenate([np.einsum("bdg,bdgn->bgn", active.normal, system), residual.mT], 2)
                equations.append(divide_or_zero(tangent, get_group_dots(abs(active.normal), scales).mT))
        system = np.concatenate(equations, 1) if equations else np.zeros((len(x), 0, x.shape[1] + 1))
        system = system[:, system.any((0, 2))]
        magnitudes = abs(np.asarray(program.space.unembed(x)))[:, program.space.embedded_indices % program.space.n]
        step = solve_least_norm(system[..., :-1] * magnitudes[:, None], system[..., -1] * is_pending[:, None], use_svd)
        x = add_step(x, magnitudes * step)
    return x


def add_step(values: np.ndarray, step: np.ndarray) -> np.ndarray:
    """Return `values + step`, with 0 for each entry that cancels to rounding noise."""
    updated = values + step
    return np.where(abs(updated) <= _CANCELLATION_FACTOR * abs(values), 0, updated)


def solve_least_norm(
    matrix: Float[np.ndarray, "batch m n"], residual: Float[np.ndarray, "batch m"], use_svd: bool
) -> Float[np.ndarray, "batch n"]:
    """Return the minimum-norm least-squares solution of matrix·x = residual, whose rows have norms of order 1.

    Without `use_svd`, solve the normal equations, which is faster but needs a well-conditioned `matrix`.
    """
    is_finite = np.isfinite(matrix).all((1, 2)) & np.isfinite(residual).all(1)
    mask = np.reshape(is_finite, (-1, 1, 1))
    matrix, residual = np.where(mask, matrix, 0), np.where(mask.squeeze(2), residual, 0)
    if use_svd:
        left, singular_values, right = np.linalg.svd(matrix, full_matrices=False)
        components = np.vecmat(residual, left)
        # Dividing a component at the level of rounding by a small singular value would only amplify noise.
        is_significant = (singular_values > 4 * EPSILON) & ((abs(components) > EPSILON) | (singular_values > 1e-3))
        return np.vecmat(divide_or_zero(components, singular_values * is_significant), right)
    is_wide = matrix.shape[1] <= matrix.shape[2]
    gram = matrix @ matrix.mT if is_wide else matrix.mT @ matrix
    gram += 1e-13 * (1 + gram.trace(axis1=1, axis2=2))[:, None, None] * np.eye(gram.shape[1])
    right_side = residual if is_wide else np.vecmat(residual, matrix)
    column = right_side[..., None]
    solution = np.linalg.solve(gram, column).squeeze(-1)
    return np.vecmat(solution, matrix) if is_wide else solution


def _project_on_tangents(program: HostProgram, normals: Rows, matrix: np.ndarray) -> np.ndarray:
    """Remove from each column of `matrix` its component along each group's unit normal."""
    projected = matrix.copy()
    for rows, normal in zip(program.row_slices, program.split(normals), strict=True):
        if normal.any():
            components = np.einsum("bdg,bdgn->bgn", normal, matrix[:, rows].reshape(*normal.shape, -1))
            projected[:, rows] -= (normal[..., None] * components[:, None]).reshape(len(matrix), -1, matrix.shape[2])
    return projected

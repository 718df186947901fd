"""Checks of optimality, infeasibility and unboundedness against the original data of a batch of programs."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool

from jaxnet.solving.convex import blocks
from jaxnet.solving.convex.blocks import Grouped, HostBlock, divide_or_zero, get_group_dots, get_group_norms
from jaxnet.solving.convex.host_program import HostProgram
from jaxnet.solving.convex.linalg import EPSILON, Columns, Rows

type BatchMask = Bool[np.ndarray, " batch"]

RESIDUAL_ROUNDING = 32 * EPSILON  # of a residual, relative to the sum of the magnitudes of its terms
VALUE_ROUNDING = 4 * EPSILON  # of the objective or of an inequality, likewise
CERTIFICATE_MARGIN = 1e-13  # the smallest relative contradiction or slope that counts as a certificate
_EQUALITY_TOLERANCE = 1e-11  # relative to b, which for dependent rows is rarely consistent to the last digit
_MAX_CANCELLATION_ERROR = 1e-6  # of the objective, at a point that the network found


class Dual(NamedTuple):
    """A point of the dual program: the multipliers `y`, and the point `anchor` at which the quadratic is linearized."""

    y: Rows
    anchor: Columns


def get_gap_tolerance(tolerance: float, dtype: np.dtype) -> float:
    """Return the relative duality gap to accept from a network that stops at the relative residual `tolerance`."""
    return min(max(100 * tolerance, 1e-12 if np.dtype(dtype) == np.float64 else 1e-6), max(tolerance, 1e-3))


def get_row_scales(program: HostProgram, x: Columns, u: Rows) -> tuple[Rows, Rows]:
    """Return the magnitude of the terms in each row, and that of the constant terms alone."""
    constants = program.map_blocks(lambda block, u: abs(block.offset) + block.get_bound(u), u)
    return program.apply_magnitudes(x) + constants, constants


def get_reference_scales(program: HostProgram, x: Columns, row_scales: Rows, constants: Rows) -> Rows:
    """Return row scales that do not vanish with x.

    Each variable counts with at least the magnitude at which it would affect a row that has a constant term.
    """
    inverse_magnitudes = program.apply_adjoint_magnitudes(divide_or_zero(constants > 0, row_scales))
    if program.quadratic is not None and program.linear.any():
        gradient_scales = program.apply_quadratic_magnitudes(x) + abs(program.linear)
        inverse_magnitudes += program.apply_quadratic_magnitudes(divide_or_zero(program.linear != 0, gradient_scales))
    return row_scales + program.apply_magnitudes(divide_or_zero(1, inverse_magnitudes))


def find_violations(program: HostProgram, u: Rows, row_scales: Rows) -> Bool[np.ndarray, "batch rows"]:
    """Return the rows of the constraints that are violated by more than rounding error."""

    def is_violated(block: HostBlock, u: Grouped, scales: Grouped) -> np.ndarray | bool:
        if isinstance(block, blocks.Equality):
            rounding = max(RESIDUAL_ROUNDING, 8 * program.equality_rounding)
            return ~(abs(u) <= rounding * scales + _EQUALITY_TOLERANCE * abs(block.offset))
        return block.is_constraint and ~(block.get_violation(u) <= VALUE_ROUNDING * get_group_norms(scales))

    return program.map_blocks(is_violated, u, row_scales) > 0


def check_feasibility(program: HostProgram, x: Columns) -> BatchMask:
    """Return whether each x is finite and satisfies all constraints to rounding error."""
    u = program.get_residuals(x)
    return np.isfinite(x).all(1) & ~find_violations(program, u, get_row_scales(program, x, u)[0]).any(1)


def project_multipliers(program: HostProgram, y: Rows, tolerance: float) -> Rows:
    """Project y into the domain of the dual program, with the norms' weights raised by the fraction `tolerance`.

    That raises the optimum by at most the same fraction. Programs with a linear term keep their exact weights.
    """
    weight_tolerance = tolerance * ~program.linear.any(1)[:, None, None]
    return program.map_blocks(lambda block, y: block.project_multiplier(y, weight_tolerance), y)


def get_stationarity(program: HostProgram, dual: Dual) -> tuple[Columns, Columns]:
    """Return the gradient of the Lagrangian, and the magnitude of the terms in each of its entries."""
    gradient = program.apply_quadratic(dual.anchor) + program.linear + program.apply_adjoint(dual.y)
    smooth_scales = program.apply_quadratic_magnitudes(dual.anchor) + abs(program.linear)
    return gradient, smooth_scales + program.apply_adjoint_magnitudes(dual.y)


def is_stationary(gradient: Columns, column_scales: Columns) -> BatchMask:
    return ((abs(gradient) <= RESIDUAL_ROUNDING * column_scales) & np.isfinite(column_scales)).all(1)


def check_optimality(
    program: HostProgram, x: Columns, dual: Dual, tolerance: float, allow_cancellation: bool = False
) -> BatchMask:
    """Check that x is feasible, that `dual` is feasible, and that the gap is small in total and in each column.

    The gap may include the rounding error of evaluating the objective at x. Without `allow_cancellation`, that
    error must be small relative to the value and the data, so that a point cannot pass through a large norm.
    """
    y = project_multipliers(program, dual.y, tolerance)
    gradient, column_scales = get_stationarity(program, Dual(y, dual.anchor))
    u = program.get_residuals(x)
    row_scales, constants = get_row_scales(program, x, u)
    is_feasible = is_stationary(gradient, column_scales) & ~find_violations(program, u, row_scales).any(1)
    if not is_feasible.any():
        return is_feasible

    shift = x - dual.anchor
    shift_gradient = program.apply_quadratic(shift) if shift.any() else shift
    value = ((0.5 * program.apply_quadratic(x) + program.linear) * x).sum(1)
    gap = 0.5 * abs((shift * shift_gradient).sum(1))
    rounding = VALUE_ROUNDING * (abs(x) * column_scales).sum(1)
    data_scale, squares_rounding = (abs(y) * constants).sum(1), np.zeros(len(x))
    # A block's gap divided by its row scale has the unit of a multiplier, so it can be assigned to the columns.
    multiplier_errors, multiplier_floors = np.zeros((2, *y.shape))
    references = get_reference_scales(program, x, row_scales, constants)
    arrays = map(program.split, (u, y, row_scales, references, multiplier_errors, multiplier_floors))
    for block, block_u, block_y, scales, reference, errors, floors in zip(program.blocks, *arrays, strict=True):
        block_gap = abs(block.get_gap(block_u, block_y))
        gap += block_gap.sum((1, 2))
        if isinstance(block, blocks.Squares):
            squares_rounding += block.get_value(VALUE_ROUNDING * scales).sum((1, 2))
            errors[...], floors[...] = np.sqrt(4 * block.weight * block_gap), 2 * block.weight * scales
        else:
            floors[...] = 0 if block.is_constraint else block.get_multiplier_range(block_y)
            magnitudes = abs(block_y) + floors
            errors[...] = magnitudes * divide_or_zero(block_gap, get_group_dots(magnitudes, reference))
        if not block.is_constraint:
            value += block.get_value(block_u).sum((1, 2))
    is_norm_row = program.map_blocks(lambda block: not (block.is_constraint or isinstance(block, blocks.Squares)))
    rounding += VALUE_ROUNDING * ((abs(y) + multiplier_floors * is_norm_row) * row_scales).sum(1)
    if not allow_cancellation:
        is_feasible &= rounding <= _MAX_CANCELLATION_ERROR * (abs(value) + data_scale)
        rounding = np.minimum(rounding, tolerance * (abs(value) + data_scale))
    column_errors = program.apply_adjoint_magnitudes(multiplier_errors) + abs(shift_gradient)
    column_scales += program.apply_adjoint_magnitudes(multiplier_floors) if multiplier_floors.any() else 0
    is_complementary = (column_errors <= max(tolerance, 0.01 * tolerance**0.5) * 10 * column_scales).all(1)
    is_tight = gap <= tolerance * abs(value) + rounding + squares_rounding
    return is_feasible & is_complementary & is_tight & np.isfinite(value + gap)


def check_infeasibility(program: HostProgram, y: Rows, x: Columns | None = None) -> BatchMask:
    """Check a Farkas certificate: Kᵀy = 0, and y·(Kx − c) exceeds its maximum over the constraints' sets.

    `program` has no objective. The contradiction must also exceed what rounding K causes at `x`, the best candidate.
    """
    y = project_multipliers(program, y, 0.0)
    contradiction, scale = np.zeros((2, len(y)))
    if x is not None:
        scale += 2 * EPSILON * (abs(y) * program.apply_magnitudes(x)).sum(1)
    for block, block_y in zip(program.blocks, program.split(y), strict=True):
        equality_margin = max(_EQUALITY_TOLERANCE, 8 * program.equality_rounding)
        margin = equality_margin if isinstance(block, blocks.Equality) else CERTIFICATE_MARGIN
        support = block.get_gap(0 * block.offset, block_y)
        contradiction -= block.get_gap(-block.offset, block_y).sum((1, 2))
        scale += margin * (abs(support) + get_group_dots(abs(block.offset), abs(block_y))).sum((1, 2))
    return is_stationary(*get_stationarity(program, Dual(y, program.linear))) & (contradiction > scale)


def check_descent_ray(recession: HostProgram, ray: Columns, has_curvature: bool | np.bool = False) -> BatchMask:
    """Check that `ray` is feasible and has a negative value in a program from `HostProgram.homogenize`.

    `has_curvature` is whether a quadratic term acts on the ray. Its rounding error ε can bound a slope of up to √ε.
    """
    margin = RESIDUAL_ROUNDING**0.5 if has_curvature else CERTIFICATE_MARGIN
    linear_terms = recession.linear * ray
    slope = linear_terms.sum(1)
    for block, u in zip(recession.blocks, recession.split(recession.get_residuals(ray)), strict=True):
        slope += block.get_value(u).sum((1, 2))
    return check_feasibility(recession, ray) & (slope < -margin * abs(linear_terms).sum(1))

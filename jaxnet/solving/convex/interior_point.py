"""A primal-dual interior-point iteration on the homogeneous embedding of a dense second-order cone program.

    minimize ½‖Fw − d‖² + cᵀw    subject to    s = h − Gw ∈ a product of second-order cones

It uses Nesterov–Todd scaling and Mehrotra's corrector. Each Newton system is solved by QR factorization, without
forming normal equations. A cone of dimension 1 is a linear inequality. `ConicForm` converts a program to this form.
"""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from scipy import linalg

from jaxnet.solving.convex.blocks import Interval
from jaxnet.solving.convex.convexity import QuadraticFactor
from jaxnet.solving.convex.host_program import HostProgram
from jaxnet.solving.convex.linalg import Matrix, Vector, decompose_matrix, equilibrate_columns, get_inverse_norms

_MAX_ITERATIONS = 150
_STEP_FRACTION = 0.99  # of the distance to the boundary of the cones
_MIN_STEP = 1e-7


class ConeProduct:
    """The Jordan algebra of a product of second-order cones. Vectors concatenate the cones, each as (head, tail)."""

    def __init__(self, dimensions: np.ndarray) -> None:
        self.count = len(dimensions)
        self.heads = np.cumsum(dimensions) - dimensions
        self.cone_index = np.repeat(np.arange(self.count), dimensions)
        self.identity = np.zeros(len(self.cone_index))
        self.identity[self.heads] = 1
        self._is_tail = 1 - self.identity

    def sum_cones(self, values: np.ndarray) -> np.ndarray:
        """Return the sum over each cone along the last axis, repeated for each of the cone's entries."""
        return np.add.reduceat(values, self.heads, -1)[..., self.cone_index]

    def get_heads(self, values: np.ndarray) -> np.ndarray:
        return values[..., self.heads[self.cone_index]]

    def get_tail_norms(self, values: Vector) -> Vector:
        return np.sqrt(self.sum_cones(self._is_tail * values**2))

    def get_hyperbolic_norms(self, values: Vector) -> Vector:
        """Return √(head² − ‖tail‖²) of each cone, repeated for each of its entries."""
        heads, tails = self.get_heads(values), self.get_tail_norms(values)
        return np.sqrt(heads - tails) * np.sqrt(heads + tails)

    def negate_tails(self, values: Vector) -> Vector:
        return values * (self.identity - self._is_tail)

    def rotate(self, unit: Vector, values: np.ndarray) -> np.ndarray:
        """Apply the hyperbolic rotation that maps the identity to `unit`."""
        tail, unit_head, head = unit * self._is_tail, self.get_heads(unit), self.get_heads(values)
        dot = self.sum_cones(tail * values)
        return np.where(self.identity, unit_head * head + dot, values + (head + dot / (1 + unit_head)) * tail)

    def multiply(self, first: Vector, second: Vector) -> Vector:
        """Return the Jordan product of `first` and `second`. `divide` is its inverse."""
        tails = self.get_heads(first) * second + self.get_heads(second) * first
        return np.where(self.identity, self.sum_cones(first * second), tails)

    def divide(self, numerator: Vector, denominator: Vector) -> Vector:
        head = self.sum_cones(self.negate_tails(denominator) * numerator) / self.get_hyperbolic_norms(denominator) ** 2
        return np.where(self.identity, head, (numerator - head * denominator) / self.get_heads(denominator))

    def get_inverse_step(self, point: Vector, directions: Matrix) -> float:
        """Return 1/α for the largest α that keeps point + α·direction in the cones for all the directions."""
        norms = self.get_hyperbolic_norms(point)
        rotated = self.rotate(self.negate_tails(point) / norms, directions) / norms
        return (self.get_tail_norms(rotated) - self.get_heads(rotated)).max(initial=0)


class ConeProgram(NamedTuple):
    """The data of the program in the module docstring. [F; G] has full column rank."""

    F: Matrix
    d: Vector
    c: Vector
    G: Matrix
    h: Vector
    cones: ConeProduct


class Iterate(NamedTuple):
    """(w, z)/tau approaches a solution and its multipliers. If tau goes to 0, w or z approaches a certificate."""

    w: Vector
    r: Vector  # Fw − d·tau
    s: Vector
    z: Vector
    tau: float
    kappa: float

    @property
    def complementarity(self) -> float:
        return self.s @ self.z + self.tau * self.kappa


def generate_iterates(program: ConeProgram, primal_scale: float, dual_scale: float) -> Iterator[Iterate]:
    """Yield iterates until rounding prevents progress. The scales are estimates of the optimal s and z."""
    cones = program.cones
    slack = primal_scale + np.sqrt(cones.sum_cones(program.h**2))
    product = primal_scale * dual_scale
    point = Iterate(0 * program.c, -program.d, cones.identity * slack, cones.identity * product / slack, 1.0, product)
    for _ in range(_MAX_ITERATIONS):
        yield point
        if (successor := _take_step(program, point)) is None:
            return
        point = successor


def _take_step(program: ConeProgram, point: Iterate) -> Iterate | None:
    """Return the iterate after one predictor-corrector step, or None if rounding prevents progress."""
    (F, _, c, G, h, cones), (w, r, s, z, tau, kappa) = program, point
    s_norms, z_norms = cones.get_hyperbolic_norms(s), cones.get_hyperbolic_norms(z)
    unit = s / s_norms + cones.negate_tails(z) / z_norms
    unit /= np.sqrt(2 + 2 * cones.sum_cones(s * z) / (s_norms * z_norms))
    ratio = np.sqrt(s_norms / z_norms)

    def apply_scaling(values: np.ndarray) -> np.ndarray:
        return cones.rotate(unit, values) * ratio

    def apply_inverse_scaling(values: np.ndarray) -> np.ndarray:
        return cones.rotate(cones.negate_tails(unit), values) / ratio

    scaled, matrix = apply_scaling(z), np.concatenate([F, apply_inverse_scaling(G.T).T])
    if not (np.isfinite(matrix).all() and np.isfinite(scaled).all()):
        return None
    system = _AugmentedSystem(matrix)
    dual_residual, primal_residual = r @ F + z @ G + c * tau, apply_inverse_scaling(G @ w + s - h * tau)
    # The step is taken relative to w/tau, which avoids cancellation between the primal and the dual objective.
    centered = np.concatenate([-r, scaled - primal_residual]) / tau
    gap_residual = kappa + centered[len(r) :] @ scaled
    w_per_tau, v_per_tau = system.solve(-c, centered)
    r_per_tau, z_per_tau = v_per_tau[: len(r)] - r / tau, v_per_tau[len(r) :]
    curvature = kappa / tau + (r_per_tau**2).sum() + (z_per_tau**2).sum()

    def compute_direction(reduction: float, target: Vector, kappa_target: float) -> tuple[Iterate, float]:
        """Return the direction, with s and z in the scaled space, and the inverse of its largest step."""
        dw, dv = system.solve(-reduction * dual_residual, np.append(0 * r, -reduction * primal_residual - target))
        gap_derivative = c @ dw + centered @ dv + 2 * (r @ dv[: len(r)]) / tau
        dtau = (reduction * gap_residual + kappa_target / tau + gap_derivative) / curvature
        dw, dv = dw + dtau * (w_per_tau + w / tau), dv + dtau * v_per_tau
        dr, dz, dkappa = dv[: len(r)], dv[len(r) :], (kappa_target - kappa * dtau) / tau
        inverse_step = max(cones.get_inverse_step(scaled, np.stack([target - dz, dz])), -dtau / tau, -dkappa / kappa)
        return Iterate(dw, dr, target - dz, dz, dtau, dkappa), inverse_step

    affine, inverse_step = compute_direction(1.0, -scaled, -tau * kappa)
    centering = (1 - 1 / max(inverse_step, 1)) ** 3
    barrier = centering * point.complementarity / (cones.count + 1)
    target = cones.divide(barrier * cones.identity - cones.multiply(affine.s, affine.z), scaled) - scaled
    kappa_target = barrier - tau * kappa - affine.tau * affine.kappa
    direction, inverse_step = compute_direction(1 - centering, target, kappa_target)
    step = _STEP_FRACTION / max(inverse_step, 1)
    direction = direction._replace(s=apply_scaling(direction.s), z=apply_inverse_scaling(direction.z))
    successor = jax.tree.map(lambda value, change: value + step * change, point, direction)
    return successor if step > _MIN_STEP and np.isfinite(successor.w).all() and successor.complementarity > 0 else None


class _AugmentedSystem:
    """Solves Mᵀv = a and Mw − v = b by QR. With row sorting and column pivoting, errors are relative to each row."""

    def __init__(self, matrix: Matrix) -> None:
        order = np.argsort(-abs(matrix).max(1, initial=0))
        orthogonal, triangle, pivots = linalg.qr(matrix[order], mode="economic", pivoting=True, check_finite=False)
        self._matrix, self._orthogonal = matrix, orthogonal[np.argsort(order)]
        self._inverse = (linalg.lapack.dtrtri(triangle)[0] if triangle.size else triangle)[np.argsort(pivots)]

    def solve(self, a: Vector, b: Vector) -> tuple[Vector, Vector]:
        """Return (w, v), after one step of iterative refinement."""
        w, v = self._solve_once(a, b)
        w_correction, v_correction = self._solve_once(a - v @ self._matrix, b - self._matrix @ w + v)
        return w + w_correction, v + v_correction

    def _solve_once(self, a: Vector, b: Vector) -> tuple[Vector, Vector]:
        coordinates = a @ self._inverse + b @ self._orthogonal
        return self._inverse @ coordinates, self._orthogonal @ coordinates - b


class ConicForm:
    """An equilibrated and whitened cone program in w, for a `program` that is a batch of one.

    x and one epigraph variable for each norm equal origin + transform·w. The program is expanded about the x `center`,
    so a previous solution there gives iterative refinement. With `scale_by_constants`, bounds and offsets take part in
    the equilibration with the matrices.

    Attributes:
        origin: the solution of the equalities that is nearest to `center`, in the least-squares sense.
        free_descent: the steepest descent direction among those that no constraint or curvature restricts.
        equality_conflict: multipliers of the part of the equalities that no x satisfies.
    """

    def __init__(
        self, program: HostProgram, quadratic: QuadraticFactor, center: Vector, scale_by_constants: bool
    ) -> None:
        self._program, self._quadratic, self._size = program, quadratic, program.space.size
        K, u = program.matrix[0], program.get_residuals(center[None])[0]
        self._rows, self._signs, bounds, epigraph, costs, cones = _collect_cones(program)
        self._is_equality = program.map_blocks(lambda block: block.get_equality_mask())[0] > 0
        targets = program.map_blocks(lambda block: block.low if isinstance(block, Interval) else 0)[0]
        self._curvatures = program.square_curvatures[0]
        self._is_square = (self._curvatures > 0) & (not quadratic.includes_squares)
        roots = np.sqrt(self._curvatures[self._is_square])

        def append_epigraph_columns(matrix: Matrix) -> Matrix:
            return np.pad(matrix, ((0, 0), (0, len(costs))))

        F = append_epigraph_columns(np.concatenate([roots[:, None] * K[self._is_square], quadratic.factor]))
        d = -np.concatenate([roots * u[self._is_square], quadratic.factor @ center])
        c = np.concatenate([program.linear[0] + quadratic.linear, costs])
        signed_K, is_epigraph = self._signs[:, None] * K[self._rows], epigraph[:, None] == np.arange(len(costs))
        G = -np.column_stack([signed_K, is_epigraph])
        h = self._signs * u[self._rows] + bounds
        A, b = append_epigraph_columns(K[self._is_equality]), (targets - u)[self._is_equality]

        # The rows of one cone share a scale, so each cone counts as one row.
        squares = cones.sum_cones(np.vstack([G.T, h]) ** 2)[:, cones.heads]
        cone_rows = np.sqrt(squares.T)
        pattern = np.vstack([np.column_stack([F, d]), np.column_stack([A, b]), cone_rows, np.append(c, 0)])
        pattern[:, -1] *= scale_by_constants
        scales = equilibrate_columns(pattern)[:-1]
        F, c, G, A = F * scales, c * scales, G * scales, A * scales
        self._equality_scales = get_inverse_norms(A)
        self._cone_scales = get_inverse_norms(cone_rows[:, :-1] * scales)[cones.cone_index]
        G, h, b = G * self._cone_scales[:, None], h * self._cone_scales, b * self._equality_scales

        self._equalities = decompose_matrix(A * self._equality_scales[:, None], program.equality_rounding)
        origin, basis = self._equalities.solve(b), self._equalities.null_space
        self.equality_conflict = np.zeros(len(K))
        conflict = self._equalities.range @ (b @ self._equalities.range) - b
        conflict -= self._equalities.range @ (conflict @ self._equalities.range)
        self.equality_conflict[self._is_equality] = conflict * self._equality_scales

        square_scales = get_inverse_norms(F)
        stacked = decompose_matrix(np.concatenate([F * square_scales[:, None], G]) @ basis, min_scale=1.0)
        transform, free = basis @ stacked.whitener, basis @ stacked.null_space
        self.free_descent = -(scales * (free @ (c @ free)))[: self._size]
        scaled_F, whitened_G = np.split(stacked.range, [len(F)])
        whitened_F = scaled_F / square_scales.reshape(-1, 1)
        self.cone_program = ConeProgram(whitened_F, d - F @ origin, c @ transform, whitened_G, h - G @ origin, cones)
        self._scales, self.origin = scales, center + (scales * origin)[: self._size]
        self._transform = (scales[:, None] * transform)[: self._size]

    def get_direction(self, iterate: Iterate) -> Vector:
        """Return transform·w, which approaches a descent ray in x if the program is unbounded."""
        return self._transform @ iterate.w

    def get_point(self, iterate: Iterate) -> Vector:
        """Return the x of the original program that `iterate` represents."""
        return self.origin + self.get_direction(iterate) / iterate.tau

    def get_multipliers(self, iterate: Iterate) -> Vector:
        """Return the y of the original program that `iterate` represents."""
        program, x = self._program, self.get_point(iterate)[None]
        y = self._scatter_cone_multipliers(iterate.z / iterate.tau) + self._curvatures * program.get_residuals(x)[0]
        square_count = self._is_square.sum()
        y[self._is_square] = np.sqrt(self._curvatures[self._is_square]) * iterate.r[:square_count] / iterate.tau
        return self._add_equality_multipliers(y, (program.apply_quadratic(x) + program.linear)[0])

    def get_farkas_multipliers(self, iterate: Iterate) -> Vector:
        """Return a candidate certificate of infeasibility. The program must have no objective."""
        return self._add_equality_multipliers(self._scatter_cone_multipliers(iterate.z), np.zeros(self._size))

    def _scatter_cone_multipliers(self, z: Vector) -> Vector:
        return -1.0 * np.bincount(self._rows, self._signs * self._cone_scales * z, len(self._is_equality))

    def _add_equality_multipliers(self, y: Vector, smooth_gradient: Vector) -> Vector:
        """Set the equalities' entries of `y` to the least-squares solution of the stationarity condition."""
        gradient = np.zeros(len(self._scales))
        gradient[: self._size] = smooth_gradient + y @ self._program.matrix[0]
        y[self._is_equality] = -self._equalities.solve_transposed(gradient * self._scales) * self._equality_scales
        return y


def _collect_cones(program: HostProgram) -> tuple[np.ndarray, Vector, Vector, Vector, Vector, ConeProduct]:
    """Return each conic row's index in u, sign, constant and epigraph index; the epigraph costs; and the cones."""
    tables, dimensions = [np.zeros((0, 4))], []
    costs: list[float] = []
    for block, row_slice in zip(program.blocks, program.row_slices, strict=True):
        if (cones := block.get_cones()) is None:
            continue
        count, tail_length = cones.tail_rows.shape
        table = np.tile([row_slice.start, 1.0, 0.0, -1], (count, 1 + tail_length, 1))
        table[:, 0, 0] += cones.head_row
        table[:, 1:, 0] += cones.tail_rows
        table[:, 0, 1], table[:, 0, 2] = cones.head_sign, cones.head_offset
        if cones.cost:
            table[:, 0, 3] = len(costs) + cones.epigraph
            costs += [cones.cost] * (np.max(cones.epigraph) + 1)
        tables.append(table.reshape(-1, 4))
        dimensions += [1 + tail_length] * count
    rows, signs, constants, epigraph = np.concatenate(tables).T
    return rows.astype(int), signs, constants, epigraph, np.array(costs), ConeProduct(np.array(dimensions, int))

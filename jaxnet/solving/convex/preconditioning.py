"""A change of variables that improves the conditioning of a program given as plain functions."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxnet.core.arrays import AnyArray
from jaxnet.problems.convex.program import ConvexProgram
from jaxnet.solving.convex import linalg
from jaxnet.solving.convex.host_program import HostProgram
from jaxnet.solving.convex.linalg import EPSILON, Matrix, Vector, get_inverse_norms
from jaxnet.solving.convex.oracle import POINTS_PER_CALL, Cuts, Oracle

_WHITENING_ROUNDS = 7
_MAX_CONDITION = 1e13


class Substitution(NamedTuple):
    """The change of variables x = origin + basis·w, which conditions a program for another run of the network.

    The basis spans the solutions of the equalities, and is padded with zero columns.
    """

    origin: Vector
    basis: Matrix
    row_scales: Vector

    def get_point(self, w: AnyArray) -> AnyArray:
        return self.origin + self.basis @ w


def apply_substitution(program: ConvexProgram, substitution: Substitution) -> ConvexProgram:
    """Return the program in w. Equalities fix the entries of w that have no effect to 0."""
    size, is_unused = program.space.size, ~substitution.basis.any(0)
    inequalities = _compute_constraints if program.inequalities else None
    A, data = np.diag(1.0 * is_unused), (program, substitution)
    return ConvexProgram(_compute_objective, size, inequalities, A, np.zeros(size), real=True, data=data)


def _compute_objective(w: Array, data: tuple[ConvexProgram, Substitution]) -> Array:
    program, substitution = data
    return program.compute_objective(jnp.asarray(program.space.unembed(substitution.get_point(w))))


def _compute_constraints(w: Array, data: tuple[ConvexProgram, Substitution]) -> Array:
    program, substitution = data
    return substitution.row_scales * program.constraints(jnp.asarray(program.space.unembed(substitution.get_point(w))))


def estimate_substitution(oracle: Oracle, equalities: HostProgram, x: Vector, is_centered: bool) -> Substitution:
    """Find coordinates in which subgradients sampled isotropically about x are isotropic too.

    Directions along which no sampled function varies are removed. The origin is x if `is_centered` is set, and
    otherwise the solution of the equalities that is nearest to 0.
    """
    rng, A, b, size = np.random.default_rng(0), equalities.matrix[0], equalities.offsets[0], len(x)
    radii = np.tile(np.geomspace(1e-2, 1e4, POINTS_PER_CALL), 1 + size // 16)[:, None]

    def sample_gradients(center: Vector, basis: Matrix) -> Matrix:
        points = center + radii * rng.normal(size=(len(radii), basis.shape[1])) @ basis.T
        row_indices = rng.permutation(max(oracle.constraint_count, len(radii)))[: len(radii)]
        return Cuts.from_samples(oracle.sample(points, row_indices % max(oracle.constraint_count, 1))).gradients

    gradients = np.concatenate([Cuts.from_samples(oracle.linearize(x)).gradients, sample_gradients(x, np.eye(size))])
    scales = linalg.equilibrate_columns(np.concatenate([gradients, A]))
    factors, row_scales = linalg.decompose_scaled(A, scales, equalities.equality_rounding)
    origin = x * is_centered
    origin = origin + scales * factors.solve(row_scales * (b - A @ origin))
    null_basis = scales[:, None] * factors.null_space
    metric, length = np.eye(null_basis.shape[1]), np.linalg.norm(x / scales) or 1.0
    for _ in range(_WHITENING_ROUNDS * bool(null_basis.size)):
        new_gradients = sample_gradients(origin, length * null_basis @ metric)
        gradients, rows = np.concatenate([gradients, new_gradients]), new_gradients @ null_basis @ metric
        if rows.any():
            # Half of the whitening: a smooth function's gradients vary with the square of its conditioning.
            _, singular_values, directions = np.linalg.svd(rows * get_inverse_norms(rows).reshape(-1, 1))
            padded = np.append(singular_values, np.zeros(len(metric) - len(singular_values)))
            padded = np.maximum(padded, EPSILON * padded.item(0))
            axes, extents, _ = np.linalg.svd(metric @ directions.T / np.sqrt(padded))
            metric = axes * np.maximum(extents / extents[0], 1 / _MAX_CONDITION)

    normalized = gradients * np.outer(get_inverse_norms(gradients * scales), scales) @ factors.null_space
    varying = linalg.decompose_matrix(normalized, min_scale=len(normalized) ** 0.5 / 2).row_space
    axes, extents, _ = np.linalg.svd(varying @ metric, full_matrices=False)
    basis = null_basis @ varying.T @ (axes * extents)
    basis = np.pad(basis, ((0, 0), (0, size - basis.shape[1])))
    basis *= _estimate_radius(oracle, origin, basis, rng)
    samples = oracle.linearize(origin + basis @ rng.normal(size=size))
    constraint_scales = get_inverse_norms(np.nan_to_num(samples.g_gradients) @ basis)
    return Substitution(origin, basis, constraint_scales[: oracle.constraint_count])


def _estimate_radius(oracle: Oracle, origin: Vector, basis: Matrix, rng: np.random.Generator) -> float:
    """Return the distance in w to the farthest violated constraint, or else a typical one at which a value doubles."""
    radii, direction = np.append(0, np.geomspace(1e-40, 1e40, 2 * POINTS_PER_CALL - 1)), rng.normal(size=len(origin))
    lines = [oracle.sample(origin + np.outer(sign * radii, basis @ direction)) for sign in (1, -1)]
    forward, backward = (np.column_stack([line.f, line.g]) for line in lines)
    at_origin = forward[0]
    forward, backward = abs(forward - at_origin), abs(backward - at_origin)
    changes = np.maximum(forward, backward)
    is_doubled = (changes > abs(at_origin)) & (at_origin != 0)
    distances, has_distance = radii[is_doubled.argmax(0)], is_doubled.any(0)
    violated = distances[1:][(has_distance & (at_origin > 0))[1:]]
    radius = violated.max() if len(violated) else np.median(distances[has_distance]) if has_distance.any() else 1.0
    # Values that are 0 up to rounding give distances at the level of rounding.
    return max(radius, 1e-6 * np.linalg.norm(np.linalg.lstsq(basis, origin)[0]))

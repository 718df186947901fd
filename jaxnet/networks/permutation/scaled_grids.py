"""Encodings of the TSP and the QAP with normalized costs, on which one set of network parameters fits all problems."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Scalar, ScalarLike

from jaxnet.core.arrays import AnyArray, append_axes, get_namespace
from jaxnet.core.linalg import apply_matrix, estimate_spectral_radius, sum_leading_axes
from jaxnet.problems.matrices import SquareMatrix
from jaxnet.problems.permutation import GridOutputs
from jaxnet.problems.qap import QAP, AssignmentGrid
from jaxnet.problems.tsp.encoding import TourGrid
from jaxnet.problems.tsp.problem import TSP
from jaxnet.problems.tsp.spacing import compute_city_spacings, compute_spacings, remove_common_offset

_GRADIENT_STD = 3.0  # the standard deviation of a scaled QAP's gradient, at a random assignment


class ScaledTourGrid(TourGrid):
    """A TSP encoding whose distances are in units of the mean `spacing`."""

    spacing: Float[AnyArray, " n"]  # each city's mean distance to its three nearest neighbors
    critical_temperature: Scalar  # below it, the uniform mean-field state is unstable

    def __init__(self, tsp: TSP) -> None:
        costs = distances = tsp.distances
        xp = get_namespace(costs)
        max_distance: ScalarLike = np.inf
        if tsp.metric is None:  # distances from coordinates have no missing edges and no offset
            distances = remove_common_offset(costs)
            max_distance = _compute_max_distance(distances)
            distances = xp.minimum(distances, max_distance)
        spacing = compute_city_spacings(distances, max_distance)
        unit = spacing.mean()
        super().__init__(costs, tsp.symmetric, distances / unit, 1 / unit)
        self.spacing = spacing / unit
        self.critical_temperature = xp.maximum(2 * _estimate_max_eigenvalue(self.distances) / tsp.n, 1)

    def compute_gradient(self, x: GridOutputs, diagonal: Float[Array, " n"]) -> tuple[Array, GridOutputs]:
        """Return the row sums of `x` and the gradient of the tour length, with d[i, i] = `diagonal[i]`."""
        row_sums, _, _, to_next, from_previous = self.compute_sums(x, diagonal)
        return row_sums[:, 0], to_next + from_previous


class ScaledAssignmentGrid(AssignmentGrid):
    """A QAP encoding with the cost Σ A[i, j]·B[p[i], p[j]] + Σ C[p[i], i], an affine function of the problem's cost."""

    A: SquareMatrix  # A and B have a zero diagonal and a zero mean
    B: SquareMatrix
    C: SquareMatrix
    spacing: Float[AnyArray, " n"]  # all ones, for the interface of `ScaledTourGrid`
    critical_temperature: Scalar

    def __init__(self, qap: QAP) -> None:
        xp, n = get_namespace(qap), qap.n
        self.flow, self.distance = qap.flow, qap.distance
        flow, distance = _normalize_exponent(qap.flow), _normalize_exponent(qap.distance)
        A, B = _center_off_diagonal(flow), _center_off_diagonal(distance)
        diagonals: list[AnyArray] = [matrix.diagonal() for matrix in (distance, flow)]
        C = xp.outer(*(diagonal - diagonal.mean() for diagonal in diagonals))
        variance = 4 * n * (A**2).mean() * (B**2).mean() + (C**2).mean()
        unit = xp.sqrt(xp.where(variance > 0, variance, 1)) / _GRADIENT_STD
        # The factor is split between A and B, so that neither exceeds the range of float32.
        B_rms = xp.sqrt(xp.where((B**2).mean() > 0, (B**2).mean(), 1))
        self.A, self.B, self.C, self.spacing = A * B_rms / unit, B / B_rms, C / unit, xp.ones(n)
        eigenvalue = 2 * _estimate_max_eigenvalue(self.A) * _estimate_max_eigenvalue(self.B)
        self.critical_temperature = xp.maximum(eigenvalue / n, 1)

    def compute_gradient(self, x: GridOutputs, diagonal: Array | None = None) -> tuple[Array, GridOutputs]:
        """Return the row sums of `x` and the gradient of the cost. `diagonal` applies only to tours, and is ignored."""

        def multiply(A: SquareMatrix, B: SquareMatrix) -> GridOutputs:  # B·x·Aᵀ
            return apply_matrix(B, jnp.swapaxes(apply_matrix(A, jnp.swapaxes(x, 0, 1)), 0, 1))

        return x.sum(1), multiply(self.A, self.B) + multiply(self.A.T, self.B.T) + append_axes(self.C, x)

    def compute_relaxed_cost(self, x: GridOutputs) -> Float[Array, "..."]:
        """Return the scaled cost, extended from permutation matrices to continuous outputs `x`."""
        return sum_leading_axes(x * (self.compute_gradient(x)[1] + append_axes(self.C, x)), 2) / 2


def _compute_max_distance(costs: SquareMatrix) -> Scalar:
    """Return twice the weight of a minimum spanning tree (Prim's algorithm). No metric distance approaches this cap."""
    xp, n = get_namespace(costs), len(costs)
    edges = xp.minimum(costs, costs.T)

    def add_nearest_city(_: int, tree: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        is_in_tree, distances, weight = tree
        city = xp.where(is_in_tree, np.inf, xp.nan_to_num(distances)).argmin()
        edge = xp.where(xp.isfinite(distances[city]), distances[city], 0)
        return is_in_tree | (xp.arange(n) == city), xp.minimum(distances, edges[city]), weight + edge

    tree = (xp.arange(n) == 0, edges[0], xp.zeros((), edges.dtype))
    if xp is np:
        for i in range(1, n):
            tree = add_nearest_city(i, tree)
    else:
        tree = jax.lax.fori_loop(1, n, add_nearest_city, tree)
    # If edges of cost 0 span all cities, the smallest positive costs set the scale.
    return 2 * xp.maximum(tree[2], n * xp.median(compute_spacings(costs, np.inf, neighbor_count=1)))


def _estimate_max_eigenvalue(matrix: SquareMatrix) -> Scalar:
    """Estimate the largest |eigenvalue| of the centered, symmetrized `matrix` by power iteration."""

    def multiply(vector: Array) -> Array:
        centered = vector - vector.mean()
        return (matrix @ centered + centered @ matrix) / 2

    def compute_squared_norm(vector: Array) -> Array:
        return ((vector - vector.mean()) ** 2).sum()

    xp = get_namespace(matrix)
    return estimate_spectral_radius(multiply, xp.cos(xp.arange(len(matrix)) ** 2.0), 12, compute_squared_norm, xp)


def _normalize_exponent(matrix: SquareMatrix) -> SquareMatrix:
    """Scale `matrix` exactly by a power of two, so that the squares of its entries stay in range."""
    xp = get_namespace(matrix)
    return xp.ldexp(matrix, -xp.frexp(xp.abs(matrix).max())[1])


def _center_off_diagonal(matrix: SquareMatrix) -> SquareMatrix:
    """Subtract the mean of the off-diagonal entries of `matrix`, and set its diagonal to 0."""
    xp, n = get_namespace(matrix), len(matrix)
    return xp.where(np.eye(n, dtype=bool), 0, matrix - (matrix.sum() - matrix.trace()) / max(n * n - n, 1))

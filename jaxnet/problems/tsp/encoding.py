"""The grid encoding of a tour: the output x[i, j] is 1 if city i is visited at position j. Positions are cyclic."""

import copy
from typing import ClassVar, NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Scalar, ScalarLike

from jaxnet.core.arrays import AnyArray, append_axes, get_namespace
from jaxnet.core.linalg import apply_matrix, contract_axes
from jaxnet.problems.matrices import SquareMatrix
from jaxnet.problems.permutation import GridOutputs, PermutationGrid, is_permutation

_MAX_CITIES_FOR_PER_RESTART_MATRICES = 32


class CouplingSums(NamedTuple):
    """The sums through which neuron (i, j) depends on the other neurons. Each broadcasts against x."""

    row: Array  # Σ_j x[i, j]
    column: Array  # Σ_i x[i, j]
    total: Array  # Σ_ij x[i, j]
    successor_distance: Array  # Σ_m d[i, m] x[m, j+1]
    predecessor_distance: Array  # Σ_m d[m, i] x[m, j−1]


class LocalInputs(NamedTuple):
    """What neuron (i, j) reads of its own city, in a `SpacingTourGrid`. Each broadcasts against x."""

    mean_spacing: Scalar
    spacing_deviation: Array  # the spacing of city i minus `mean_spacing`
    adjacent_outputs: Array  # x[i, j+1] + x[i, j−1]


class TourGrid(PermutationGrid):
    """The `data` of a network with n × n neurons on a TSP."""

    broadcasts_over_problems: ClassVar[bool] = True  # its arrays may have a last axis over the restarts

    costs: SquareMatrix  # the problem's exact distances, by which tours are ranked
    distances: SquareMatrix  # d in the network's equations, which is finite and `scale` times the problem's distances
    scale: Scalar
    symmetric: bool = eqx.field(static=True)
    _has_separate_sums: bool = eqx.field(default=False, static=True, repr=False, kw_only=True)

    def __init__(
        self, costs: SquareMatrix, symmetric: bool, distances: SquareMatrix | None = None, scale: ScalarLike = 1.0
    ) -> None:
        xp = get_namespace(costs, scale)
        if distances is None:
            # A missing edge costs twice as much as the longest existing one.
            distances = scale * xp.where(xp.isfinite(costs), costs, 2 * compute_max_finite_distance(costs))
        self.costs, self.distances, self.scale, self.symmetric = costs, distances, xp.asarray(scale), symmetric
        self._has_separate_sums = False

    @property
    def n(self) -> int:
        return len(self.costs)

    @property
    def has_cheap_products(self) -> bool:
        """Whether one distance matrix per restart is faster than padding each problem's restarts to a full batch."""
        return self.n <= _MAX_CITIES_FOR_PER_RESTART_MATRICES

    def compute_cost(self, solution: Int[AnyArray, "positions ..."]) -> Float[Array, "..."]:
        xp = get_namespace(self.costs) if isinstance(solution, np.ndarray) else jnp
        restart_indices = [xp.broadcast_to(xp.arange(count), solution.shape) for count in self.costs.shape[2:]]
        edge_costs = xp.asarray(self.costs)[solution, xp.roll(solution, -1, 0), *restart_indices]
        # NumPy sums a contiguous axis in the same order as `TSP.evaluate`.
        length = (xp.asfortranarray(edge_costs) if xp is np else edge_costs).sum(0)
        return xp.where(is_permutation(solution), length, np.inf)

    def groups(self) -> Int[np.ndarray, "cities positions"]:
        """Return each neuron's block for block updates: 0 at even positions, and 1 at odd ones."""
        return np.broadcast_to(np.arange(self.n) % 2, self.neurons)

    def with_separate_sums(self) -> Self:
        """Return a copy whose matrix products involve only `distances`, which is the form that GPU kernels support."""
        grid = copy.copy(self)
        object.__setattr__(grid, "_has_separate_sums", True)
        return grid

    def compute_sums(self, x: GridOutputs, diagonal: Float[Array, " n"] | None = None) -> CouplingSums:
        """Return the coupling sums of the outputs `x`, with `diagonal` added to the diagonal of `distances`."""
        if self._has_separate_sums:
            outgoing = _multiply_with_diagonal(self.distances, diagonal, x)
            incoming = outgoing if self.symmetric else _multiply_with_diagonal(self.distances.T, diagonal, x)
            successor, predecessor = self._shift_positions(outgoing, 1), self._shift_positions(incoming, -1)
            row = x.sum(1, keepdims=True)
            return CouplingSums(row, x.sum(0, keepdims=True), row.sum(0, keepdims=True), successor, predecessor)
        # A row of ones adds the column sums to the product. Shifting after the product lets both neighbors share it.
        distances = self.distances if diagonal is None else self.distances + jnp.diag(diagonal)
        outgoing = apply_matrix(jnp.concatenate([distances, jnp.ones_like(distances[:1])]), x)
        incoming = outgoing if self.symmetric else apply_matrix(distances.swapaxes(0, 1), x)
        row = x.sum(1, keepdims=True)
        successor, predecessor = self._shift_positions(outgoing, 1), self._shift_positions(incoming, -1)
        return CouplingSums(row, outgoing[self.n :], row.sum(0, keepdims=True), successor, predecessor)

    def _shift_positions(self, rows: Array, shift: int) -> GridOutputs:
        """Return the array whose entry [i, j] is `rows[i, (j + shift) % n]`, for the first n rows."""
        if rows.ndim == 2 and not self._has_separate_sums:  # a gather along the last axis compiles to scalar loads
            return jnp.roll(rows[: self.n], -shift, 1)
        # With restart axes, a gather fuses into vector loads, and `jnp.roll` can take twice as long.
        return rows.at[:, (np.arange(self.n) + shift) % self.n].get(mode="promise_in_bounds")[: self.n]

    def around(self, x: GridOutputs, index: tuple[Array, ...]) -> TourNeuronView:
        """Return the data for a serial update of the neuron at `index`, which is (city, position)."""
        city, position = index
        distances = jnp.asarray(self.distances)
        successor = contract_axes(distances[city], x[:, (position + 1) % self.n])
        predecessor = contract_axes(distances[:, city], x[:, (position + self.n - 1) % self.n])
        sums = CouplingSums(x[city].sum(0), x[:, position].sum(0), x.sum((0, 1)), successor, predecessor)
        return TourNeuronView(self.n, sums)


class TourNeuronView(NamedTuple):
    """The precomputed sums of one neuron, which replace the `TourGrid` while a serial sweep updates that neuron."""

    n: int
    sums: CouplingSums
    local_inputs: LocalInputs | None = None  # for a `SpacingTourGrid`

    def compute_local_inputs(self, x: Array) -> LocalInputs | None:
        return self.local_inputs

    def compute_sums(self, x: Array) -> CouplingSums:
        return self.sums


def compute_max_finite_distance(costs: SquareMatrix) -> Scalar:
    """Return the largest finite absolute value in `costs`, or 1 if that is 0."""
    xp = get_namespace(costs)
    max_distance = abs(xp.where(xp.isfinite(costs), costs, 0)).max()
    return xp.where(max_distance > 0, max_distance, 1)


def _multiply_with_diagonal(matrix: AnyArray, diagonal: Float[Array, " n"] | None, x: GridOutputs) -> GridOutputs:
    """Return (`matrix` + diag(`diagonal`))·`x`, without forming the sum of the matrices."""
    return apply_matrix(matrix, x) if diagonal is None else apply_matrix(matrix, x) + append_axes(diagonal, x) * x

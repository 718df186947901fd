"""The quadratic assignment problem."""

import math
import typing
from typing import Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from numpy.typing import ArrayLike, DTypeLike
from scipy import sparse

from jaxnet.core.labels import check_no_labels_or_mask, split_square_frame
from jaxnet.core.linalg import contract_axes
from jaxnet.core.problem import Problem, ProblemLabel
from jaxnet.core.tolerances import bound_magnitude, estimate_sum_error, is_rankable_in_float32
from jaxnet.problems.matrices import SquareMatrix, as_square_matrix
from jaxnet.problems.permutation import PermutationGrid, PermutationProblem, is_permutation
from jaxnet.problems.spin.problem import QUBO
from jaxnet.validation import InputError, as_finite_float


class UncheckedAssignment(np.ndarray):
    """A permutation from a QAPLIB solution file, which lists either the facilities' locations or their inverse.

    Only `stated_cost` determines which, once the problem is known. Arrays derived from this one have no stated cost.
    """

    stated_cost: float | None = None

    @classmethod
    def create(cls, permutation: Int[np.ndarray, " n"], stated_cost: float) -> Self:
        """Return a view of `permutation` that records `stated_cost`."""
        assignment = permutation.view(cls)
        assignment.stated_cost = stated_cost
        return assignment

    def __array_wrap__[T: np.ndarray](self, array: T, context: object = None, return_scalar: bool = False) -> T:
        return typing.cast(T, np.asarray(array)[()] if return_scalar else np.asarray(array))


class AssignmentGrid(PermutationGrid):
    """The encoding of a `QAP`: the output x[l, i] is 1 if facility i is at location l."""

    flow: SquareMatrix
    distance: SquareMatrix

    @property
    def n(self) -> int:
        return len(self.flow)

    def compute_cost(self, solution: Int[Array, "n ..."]) -> Float[Array, "..."]:
        permuted_distance = jnp.asarray(self.distance).at[solution[:, None], solution].get(mode="promise_in_bounds")
        return jnp.where(is_permutation(solution), contract_axes(self.flow, permuted_distance, 2), jnp.inf)


class QAP(PermutationProblem):
    """Assign each facility i a location p[i] so as to minimize Σ flow[i, j]·distance[p[i], p[j]].

    `flow[i, j]` is the flow from facility i to facility j, and `distance[k, l]` is the distance from location k to
    location l. Both are n × n matrices that may be asymmetric, and their diagonals are part of the sum. Results and
    plots show `name`.
    """

    flow: Float[np.ndarray, "n n"]
    distance: Float[np.ndarray, "n n"]
    _label: ProblemLabel = eqx.field(static=True)

    def __init__(self, flow: ArrayLike, distance: ArrayLike, *, name: str = "QAP") -> None:
        distance = split_square_frame("distance", distance).values
        check_no_labels_or_mask("distance", distance)  # a masked flow means 0, but a masked distance is an error
        flow_matrix = as_square_matrix("flow", flow, "Entry [i, j] is the flow from facility i to facility j.")
        shape_hint = "Entry [k, l] is the distance from location k to location l."
        matrices = flow_matrix, as_square_matrix("distance", distance, shape_hint, "Specify every distance.")
        self.flow, self.distance = (M.toarray() if isinstance(M, sparse.sparray) else M for M in matrices)
        self._label = ProblemLabel(name)
        if self.flow.shape != self.distance.shape:
            hint = " For unused locations, pad `flow` with zeros." if len(self.flow) < len(self.distance) else ""
            shapes = f"{self.flow.shape} and {self.distance.shape}"
            raise InputError(f"`flow` and `distance` must have the same shape, but have shapes {shapes}.{hint}")

    def __repr__(self) -> str:
        return f"QAP({self.name!r}, {self.n} facilities)"

    @property
    def n(self) -> int:
        return len(self.flow)

    @property
    def is_integral(self) -> bool:
        has_integers = all(np.array_equal(matrix, np.floor(matrix)) for matrix in (self.flow, self.distance))
        return has_integers and bool(np.abs(self.flow).sum() * np.abs(self.distance).max() < 2**53)

    @property
    def dtype(self) -> type[np.floating] | None:
        off_diagonal = ~np.eye(self.n, dtype=bool) | (self.n == 1)
        magnitudes = [float(abs(matrix).max()) for matrix in (self.flow, self.distance)]
        ranges = [float(np.ptp(matrix[off_diagonal])) for matrix in (self.flow, self.distance)]
        scales = [*zip(magnitudes, ranges, strict=True), (math.prod(magnitudes), math.prod(ranges))]
        return None if all(is_rankable_in_float32(*scale) for scale in scales) else np.float64

    def encode(self) -> AssignmentGrid:
        return AssignmentGrid(self.flow, self.distance)

    def evaluate(self, solutions: ArrayLike) -> Float[np.ndarray, "..."]:
        """Return the exact cost of each 0-based row of `solutions`, or NaN if it is not a permutation."""
        if isinstance(solutions, UncheckedAssignment) and (orient_solution(self, solutions) != solutions).any():
            raise InputError(
                f"The solution file lists the inverse of the assignment that costs {solutions.stated_cost:.15g}. "
                "Pass np.argsort(solution), or load the file from the directory of its .dat file."
            )
        return super().evaluate(solutions)

    def estimate_rounding_error(self, cost: float, solution: np.ndarray | None, dtype: DTypeLike) -> float:
        def bound_negative_terms() -> float:
            """Bound the absolute sum of any assignment's negative terms, by the rearrangement inequality."""
            flows, distances = np.sort(self.flow, None), np.sort(self.distance, None)[::-1]
            products = flows * distances
            return -products[products < 0].sum()

        if self.is_integral:
            return 0.0
        magnitude = bound_magnitude(cost, np.inf, self.memoize("negative terms", bound_negative_terms))
        return estimate_sum_error(magnitude, self.n**2)

    def to_qubo(self, penalty: float | None = None) -> QUBO:
        """Return a QUBO in which variable i·n + l is 1 if facility i is at location l. Assignments keep their costs.

        A row or column of the n × n variables that has k ones costs `penalty`·(k − 1)². The default `penalty` is large
        enough that the optimum is a permutation.
        """
        if penalty is None:
            # With negative entries, violating a constraint can lower the cost n times as much.
            factor = self.n if min(self.flow.min(), self.distance.min()) < 0 else 1
            abs_flow = abs(np.asarray(self.flow))
            penalty = 2 * (abs_flow.sum(0) + abs_flow.sum(1)).max() * np.abs(self.distance).max() * factor + 1
        penalty = as_finite_float("penalty", penalty)
        identity, ones = sparse.eye_array(self.n), np.ones((self.n, self.n))
        constraints = sparse.kron(identity, ones) + sparse.kron(ones, identity) - 4 * sparse.eye_array(self.n**2)
        Q = sparse.kron(sparse.csr_array(self.flow), sparse.csr_array(self.distance)) + penalty * constraints
        return QUBO(Q, offset=2 * self.n * penalty, name=self.name)

    def _compute_values(self, solutions: Int[np.ndarray, "... n"]) -> Float[np.ndarray, "..."]:
        rows, distance = solutions.reshape(-1, self.n), np.asarray(self.distance)
        values = [np.vdot(self.flow, distance.take(row, 0).take(row, 1)) for row in rows]
        return np.reshape(values, solutions.shape[:-1])


def orient_solution[Solution](problem: Problem, solution: Solution) -> Solution | np.ndarray:
    """Return an `UncheckedAssignment` or its inverse, whichever has the stated cost, and anything else unchanged."""
    if not (isinstance(problem, QAP) and isinstance(solution, UncheckedAssignment)) or solution.stated_cost is None:
        return solution
    stated_cost, permutation = solution.stated_cost, np.asarray(solution)
    if len(permutation) != problem.n:
        raise InputError(f"The solution assigns {len(permutation)} facilities, but {problem.name} has {problem.n}.")
    candidates = np.array([permutation, np.argsort(permutation)])
    costs = problem.evaluate(candidates)
    errors = abs(costs - stated_cost)
    # A fractional cost is accurate only to its last printed digit.
    decimal_count = len(np.format_float_positional(stated_cost).partition(".")[2])
    tolerance = 0 if problem.is_integral else max(10.0**-decimal_count, 1e-9 * abs(stated_cost))
    if not errors.min() <= tolerance:
        raise InputError(
            f"The solution file states the cost {stated_cost:.15g}, but in {problem.name} its permutation costs "
            f"{costs[0]:.15g} and the inverse {costs[1]:.15g}. Check that it belongs to that problem."
        )
    return candidates[errors.argmin()]

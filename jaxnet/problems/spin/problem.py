"""Ising models, QUBOs and Max-Cut: three formulations of quadratic optimization over two-state variables."""

import abc
import typing
from collections.abc import Hashable, Iterable, Mapping
from typing import ClassVar, Self

import equinox as eqx
import numpy as np
from jaxtyping import Float, Int, PyTree, ScalarLike
from numpy.typing import ArrayLike, DTypeLike
from scipy import sparse

from jaxnet.core.arrays import get_namespace, is_traced, round_up_size
from jaxnet.core.labels import Names, as_names, check_no_labels_or_mask, order_by_name
from jaxnet.core.problem import Problem, ProblemLabel
from jaxnet.core.tolerances import bound_magnitude, estimate_sum_error
from jaxnet.problems import matrices
from jaxnet.problems.graphs import Graph, GraphLike, PairDict, as_adjacency, to_undirected
from jaxnet.problems.matrices import DenseOrSparse, remove_diagonal
from jaxnet.problems.spin.construction import build_greedy_spins
from jaxnet.problems.spin.couplings import MAX_UNBLOCKED_SIZE
from jaxnet.problems.spin.encoding import SpinEncoding
from jaxnet.problems.spin.glass_detection import has_random_couplings
from jaxnet.problems.spin.inputs import read_coefficients, read_ising
from jaxnet.problems.spin.objective import QuadraticObjective
from jaxnet.validation import InputError, as_finite_float

type IsingTerms = tuple[float, np.ndarray, np.ndarray]
type Coefficients = tuple[DenseOrSparse, np.ndarray, np.ndarray]


class SpinProblem(Problem):
    """A quadratic function of n two-state variables. Conversions between spins s and bits x use x = (1 + s)/2."""

    off_value: ClassVar[int] = -1  # the value of a variable that is not 1

    offset: Float[np.ndarray, ""]
    maximize: bool = eqx.field(static=True)
    _label: ProblemLabel = eqx.field(static=True)

    @abc.abstractmethod
    def to_ising(self) -> Ising:
        """Return the Ising model in which every solution has the same value."""

    @abc.abstractmethod
    def get_coefficients(self) -> Coefficients:
        """Return M, v and c of the objective zᵀMz + vᵀz + c, in this problem's own variables z."""

    @abc.abstractmethod
    def _get_ising_terms(self) -> IsingTerms:
        """Return a, h and c of the Ising form a·sᵀMs + hᵀs + c, where M is `_matrix` without its diagonal."""

    def to_qubo(self) -> QUBO:
        """Return the QUBO in which every solution has the same value."""
        ising = self.to_ising()
        J = remove_diagonal(ising.J)
        column_sums, row_sums = J.sum(0), J.sum(1)
        linear = 2 * (ising.h - column_sums - row_sums)
        offset = ising.offset + ising.J.sum() - ising.h.sum()
        Q = 4 * J + matrices.build_diagonal_matrix(linear, J)
        return QUBO(Q, self.maximize, offset=offset, name=self.name, names=self.names)

    def to_maxcut(self) -> MaxCut:
        """Return the Max-Cut problem with the same values, which are negated if this problem is minimized.

        Nonzero fields add a last vertex, whose side of the cut represents the spin +1. Its name is "+1".
        """
        ising = self.to_ising()
        weights, h = 2 * self.sign * remove_diagonal(ising.J + ising.J.T), 2 * self.sign * ising.h
        names = self.names
        if h.any():
            names = names and (*names, _create_unique_name("+1", names))
            extended = sparse.block_array([[sparse.csr_array(weights), h[:, None]], [h[None], None]])
            weights = extended if sparse.issparse(ising.J) else extended.toarray()
        offset = ising.offset + ising.J.sum() + ising.h.sum()
        return MaxCut(weights, offset=-self.sign * offset, name=self.name, names=names)

    def __repr__(self) -> str:
        sense = "maximize" if self.maximize else "minimize"
        return f"{type(self).__name__}({self.name!r}, {self.n:,} variables, {sense})"

    @property
    @abc.abstractmethod
    def _matrix(self) -> DenseOrSparse: ...

    @property
    def n(self) -> int:
        return self._matrix.shape[0]

    @property
    def names(self) -> Names | None:
        """The labels of the variables, in the order of a solution's entries, or None if they have none."""
        return self._label.names

    @property
    def density(self) -> float:
        """The fraction of the matrix entries that are nonzero. It is 1 for a traced matrix."""
        if is_traced(self._matrix):
            return 1.0
        return self.memoize("density", lambda: matrices.count_nonzeros(self._matrix) / self.n**2)

    def to_compact_storage(self) -> Self:
        """Return this problem with a CSR matrix if its `density` is at most 5%, and unchanged otherwise."""
        if sparse.issparse(self._matrix) or is_traced(*vars(self).values()) or self.density > 0.05:
            return self
        return self.memoize("compact", lambda: eqx.tree_at(lambda p: p._matrix, self, matrices.to_csr(self._matrix)))

    @property
    def work_per_neuron(self) -> int:
        return round_up_size(max(int(self.density * self.n / 16), 1), bits=1)

    @property
    def is_large_and_dense(self) -> bool:
        """Whether a sparse copy of the couplings would take longer to build and to sweep than the dense matrix."""
        return self.n > MAX_UNBLOCKED_SIZE and self.density > 0.2

    @property
    def is_dense_glass(self) -> bool:
        """Whether this is a dense spin glass: n > 200, a density above 10%, random-like couplings and weak fields."""
        is_dense = self.n > 200 and self.density > 0.1
        return is_dense and self.memoize("is random", lambda: has_random_couplings(self.encode()))

    @property
    def has_exact_encoding(self) -> bool:
        """True only for integer coefficients, since others lose precision by cancellation against the offset."""
        return self.is_integral

    @property
    def is_integral(self) -> bool:
        return self._objective.has_integer_terms and float(self.offset).is_integer() and abs(float(self.offset)) < 2**52

    @property
    def _objective(self) -> QuadraticObjective:
        return self.memoize("objective", lambda: self.to_compact_storage()._build_objective())

    def _build_objective(self) -> QuadraticObjective:
        matrix, vector, constant = self.get_coefficients()
        return QuadraticObjective(matrix, vector, float(constant))

    def encode(self, prefer_sparse: bool = False) -> SpinEncoding:
        """Return the cached encoding. With `prefer_sparse`, its weights are sparse at any density."""

        def build_encoding() -> SpinEncoding:
            problem, sign = self.to_compact_storage(), self.sign
            factor, h, offset = problem._get_ising_terms()
            weights = matrices.add_transpose(problem._matrix, -sign * factor)
            flags = prefer_sparse, self.off_value == 0, self.maximize
            return SpinEncoding(weights, sign * h, sign * offset, *flags, overwrite_weights=True)

        return self.memoize(("encoding", prefer_sparse), build_encoding)

    def evaluate(self, solutions: ArrayLike | Mapping[PyTree, int]) -> Float[np.ndarray, "..."]:
        """Return the exact value of each row of `solutions`, or NaN if a variable has neither of its two values.

        One solution may also be a dict from each of `names` to its value.
        """
        if isinstance(solutions, Mapping):
            solutions = order_by_name("solutions", solutions, self.names or range(self.n))
        check_no_labels_or_mask("solutions", solutions)
        z = np.asarray(solutions)
        if z.shape[-1:] != (self.n,) or z.dtype.kind not in "iubf":
            expected = f"{self.n} numbers, each {self.off_value} or 1"
            raise InputError(f"A solution must have {expected}, but has dtype {z.dtype} and shape {z.shape}.")
        is_valid = ((z == 1) | (z == self.off_value)).all(-1)
        values = np.full(is_valid.shape, np.nan)
        values[is_valid] = self._objective.evaluate(z[is_valid])
        return values[()]

    def construct_solution(self, rng: np.random.Generator) -> Int[np.ndarray, " n"]:
        """Return the solution of one greedy pass over the variables, in a random order."""
        factor, h, _ = self._get_ising_terms()
        spins = build_greedy_spins(self._matrix, self.sign * factor, self.sign * h, rng)
        return np.maximum(spins, self.off_value).astype(np.int8)

    def repair(self, outputs: Float[np.ndarray, "restarts n"]) -> Int[np.ndarray, "restarts n"]:
        return np.where(outputs > 0, 1, self.off_value)

    def estimate_rounding_error(self, cost: float, solution: np.ndarray | None, dtype: DTypeLike) -> float:
        if self.is_integral:
            return 0.0
        (positive, negative), constant = self._objective.term_sums, self._objective.constant
        term_sum = self.sign * cost - constant
        # A variable that is 0 removes its terms from the sum, and one that is −1 does not.
        magnitude = bound_magnitude(term_sum, positive, negative) if self.off_value == 0 else positive + negative
        return estimate_sum_error(magnitude, self.n) + estimate_sum_error(abs(constant), 0)

    def get_max_tolerance(self, cost: float) -> float:
        """Return a relative tolerance of 1e-9, since one flip can change `cost` by less than a relative 1e-6."""
        return 0.0 if self.is_integral else 1e-9 * abs(cost)


class Ising(SpinProblem):
    """Minimize sᵀJs + hᵀs + offset over s in {−1, 1}ⁿ.

    Args:
        J: The couplings: an n × n matrix, dense or sparse, both of whose triangles are part of the sum; a dict
            {(u, v): coupling} with any hashable labels; a NetworkX graph, each of whose edges is one term; or None.
        h: The external fields: a vector of shape (n,), a dict by label, or one number for all spins. The default is 0.
        maximize: Whether to maximize the value instead.
        offset: A constant that is added to every value.
        name: The name in results and plots.
        names: The labels of the variables. The default is those of a dict, a graph or a data frame.
    """

    J: DenseOrSparse
    h: Float[np.ndarray, " n"]

    def __init__(
        self,
        J: ArrayLike | PairDict | Graph | None,
        h: ArrayLike | Mapping[PyTree, float] | None = None,
        *,
        maximize: bool = False,
        offset: ScalarLike = 0.0,
        name: str = "Ising",
        names: Iterable[Hashable] | None = None,
    ) -> None:
        self.J, self.h, labels = read_ising(J, h)
        self.offset, self.maximize = _as_offset(offset), bool(maximize)
        self._label = ProblemLabel(name, as_names(names, self.n, labels))

    @property
    def _matrix(self) -> DenseOrSparse:
        return self.J

    def to_ising(self) -> Ising:
        return self

    def get_coefficients(self) -> Coefficients:
        return self.J, self.h, self.offset

    def _get_ising_terms(self) -> IsingTerms:
        return 1, self.h, self.offset + self.J.trace()


class QUBO(SpinProblem):
    """Minimize xᵀQx + offset over x in {0, 1}ⁿ: quadratic unconstrained binary optimization.

    `Q` is an n × n matrix, dense or sparse, and both of its triangles are part of the sum. Like `J` in `Ising`, it
    may also be a dict {(u, v): coefficient} or a NetworkX graph. The other arguments are as in `Ising`.
    """

    off_value: ClassVar[int] = 0

    Q: DenseOrSparse

    def __init__(
        self,
        Q: ArrayLike | PairDict | Graph,
        maximize: bool = False,
        *,
        offset: ScalarLike = 0.0,
        name: str = "QUBO",
        names: Iterable[Hashable] | None = None,
    ) -> None:
        self.Q, labels = read_coefficients("Q", Q, "Entry [i, j] is the coefficient of x[i]·x[j].")
        self.offset, self.maximize = _as_offset(offset), bool(maximize)
        self._label = ProblemLabel(name, as_names(names, self.n, labels))

    @property
    def _matrix(self) -> DenseOrSparse:
        return self.Q

    def to_ising(self) -> Ising:
        factor, h, offset = self._get_ising_terms()
        J = remove_diagonal(self.Q) * factor
        return Ising(J, h, maximize=self.maximize, offset=offset, name=self.name, names=self.names)

    def to_qubo(self) -> QUBO:
        return self

    def get_coefficients(self) -> Coefficients:
        return self.Q, np.zeros(self.n), self.offset

    def _get_ising_terms(self) -> IsingTerms:
        column_sums, row_sums = self.Q.sum(0), self.Q.sum(1)
        return 1 / 4, (column_sums + row_sums) / 4, self.offset + (row_sums.sum() + self.Q.trace()) / 4


class MaxCut(SpinProblem):
    """Partition the vertices of a graph into the sides −1 and 1 so as to maximize the weight of the edges between them.

    `weights` is the n × n adjacency matrix, dense or sparse; a NetworkX graph; a dict {(u, v): weight}; or a list of
    tuples (u, v) or (u, v, weight). Each edge is listed once, or in both directions with the same weight, and
    self-loops are ignored. The other arguments are as in `Ising`.
    """

    weights: DenseOrSparse

    def __init__(
        self,
        weights: GraphLike,
        *,
        offset: ScalarLike = 0.0,
        name: str = "MaxCut",
        names: Iterable[Hashable] | None = None,
    ) -> None:
        adjacency, labels = as_adjacency("weights", weights)
        self.weights = to_undirected("weights", adjacency, labels)
        self.offset, self.maximize = _as_offset(offset), True
        self._label = ProblemLabel(name, as_names(names, self.n, labels))

    @property
    def _matrix(self) -> DenseOrSparse:
        return self.weights

    def to_ising(self) -> Ising:
        matrix, _, constant = self.get_coefficients()
        return Ising(matrix, maximize=True, offset=constant, name=self.name, names=self.names)

    def to_maxcut(self) -> MaxCut:
        return self

    def get_coefficients(self) -> Coefficients:
        weights = self.weights
        upper = sparse.triu(weights, format="csr") if sparse.issparse(weights) else get_namespace(weights).triu(weights)
        return upper / -2, np.zeros(self.n), self.offset + upper.sum() / 2

    def _get_ising_terms(self) -> IsingTerms:
        return -1 / 4, np.zeros(self.n), self.offset + self.weights.sum() / 4

    def _build_objective(self) -> QuadraticObjective:
        """Use one triangle of a sparse matrix, which halves the work, and a dense matrix as it is, to avoid a copy."""
        factor, vector, constant = self._get_ising_terms()
        if sparse.issparse(self.weights):
            return QuadraticObjective(sparse.triu(self.weights, format="csr"), vector, float(constant), 2 * factor)
        return QuadraticObjective(self.weights, vector, float(constant), factor)


def _create_unique_name(name: str, names: Names) -> str:
    """Return `name`, with as many primes appended as it needs to differ from all `names`."""
    return _create_unique_name(f"{name}'", names) if name in names else name


def _as_offset(offset: ScalarLike) -> Float[np.ndarray, ""]:
    """Return a finite `offset` as a float64 array, and a traced one unchanged."""
    return typing.cast(np.ndarray, offset) if is_traced(offset) else np.array(as_finite_float("offset", offset))

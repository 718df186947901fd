"""The traveling salesman problem."""

import typing
from collections.abc import Iterable

import equinox as eqx
import numpy as np
from jaxtyping import Float, Int
from numpy.typing import ArrayLike, DTypeLike

from jaxnet.backend.devices import check_memory
from jaxnet.backend.host_threads import map_row_blocks
from jaxnet.core.arrays import AnyArray, get_namespace, is_traced
from jaxnet.core.problem import ProblemLabel
from jaxnet.core.tolerances import EPSILON, bound_magnitude, estimate_sum_error, is_rankable_in_float32
from jaxnet.problems.graphs import Graph
from jaxnet.problems.matrices import SquareMatrix, clear_diagonal, has_integer_entries, is_symmetric
from jaxnet.problems.permutation import PermutationProblem
from jaxnet.problems.tsp import inputs
from jaxnet.problems.tsp.encoding import TourGrid
from jaxnet.problems.tsp.metrics import METRICS, TSPLIB_METRICS
from jaxnet.validation import InputError

_KILOMETERS_PER_DEGREE = 111.2


class TSP(PermutationProblem):
    """Find the shortest closed tour through n cities: the traveling salesman problem.

    Args:
        distances: An n × n matrix, whose entry [i, j] is the cost from city i to city j. It may be asymmetric.
            Infinity marks a missing edge, as does a masked entry or an absent entry of a sparse matrix. The diagonal
            is ignored. A data frame's columns are matched to its rows by label. It may also be a NetworkX graph whose
            edges have the attribute `weight`.
        coordinates: One row for each city, for plots. They define the distances only if `distances` is None.
        metric: The distance function on `coordinates`, as in `from_coordinates`.
        name: The problem's name in results and plots.
        names: The cities' names in results and plots. The default is a data frame's labels.
    """

    matrix: SquareMatrix | None
    coordinates: Float[AnyArray, "n axes"] | None
    metric: str | None = eqx.field(static=True)
    _label: ProblemLabel = eqx.field(static=True)

    def __init__(
        self,
        distances: ArrayLike | Graph | None = None,
        *,
        coordinates: ArrayLike | None = None,
        metric: str | None = None,
        name: str = "TSP",
        names: Iterable[object] | None = None,
    ) -> None:
        matrix = None if distances is None and coordinates is not None else inputs.read_distances(distances)
        cities = None if coordinates is None else inputs.read_coordinates(coordinates, metric)
        if matrix is not None and cities is not None:
            cities = cities.align_with(matrix.row_labels)
        self.coordinates = None if cities is None else inputs.as_coordinates(cities.points.values, cities.metric)
        self.matrix = None if matrix is None else clear_diagonal(inputs.as_distance_matrix(matrix.values))
        self.metric = cities.metric if matrix is None and cities is not None else None
        if self.coordinates is not None and (count := len(self.coordinates)) != self.n:
            raise InputError(f"`coordinates` must have one row for each of the {self.n} cities, but has {count} rows.")
        self._label = ProblemLabel(name, inputs.read_names(names, self.n, matrix, cities))

    @classmethod
    def from_coordinates(
        cls,
        coordinates: ArrayLike,
        metric: str | None = None,
        name: str = "TSP",
        *,
        names: Iterable[object] | None = None,
    ) -> TSP:
        """Create a TSP whose distances are computed from coordinates. It stores no n × n matrix.

        Args:
            coordinates: One row for each city. A data frame's column headings select the axes, as in a CSV file.
            metric: `"euclidean"`, `"manhattan"` or `"maximum"`, which are unrounded; `"great_circle"`, in kilometers
                between (latitude, longitude) in degrees; or a TSPLIB type such as `"EUC_2D"` or `"GEO"`. The default is
                `"great_circle"` for a data frame with latitude and longitude columns, and `"euclidean"` otherwise.
            name: The problem's name in results and plots.
            names: The cities' names in results and plots. The default is a data frame's labels.
        """
        return cls(coordinates=coordinates, metric=metric, name=name, names=names)

    def __repr__(self) -> str:
        description = self.metric or ("symmetric matrix" if self.symmetric else "asymmetric matrix")
        return f"TSP({self.name!r}, {self.n} cities, {description})"

    @property
    def names(self) -> tuple[str, ...] | None:
        """The cities' names, or None if they have none."""
        return typing.cast("tuple[str, ...] | None", self._label.names)

    @property
    def symmetric(self) -> bool:
        """Whether the distances are symmetric. False for a traced matrix, whose entries have separate gradients."""
        if self.matrix is None or is_traced(self.matrix):
            return self.matrix is None
        return self.memoize("symmetric", lambda: is_symmetric(np.asarray(self.matrix)))

    @property
    def n(self) -> int:
        return len(self._source)

    @property
    def is_integral(self) -> bool:
        if self.metric:
            return self.metric in TSPLIB_METRICS
        return self.memoize("integral", lambda: has_integer_entries(np.asarray(self.matrix)))

    @property
    def dtype(self) -> type[np.floating] | None:
        if self.matrix is None:
            offsets = self._source - self._source[0]
            magnitude = value_range = float(abs(offsets).max())
        else:
            low, high = self.memoize("cost range", lambda: _compute_cost_range(np.asarray(self.matrix)))
            magnitude, value_range = max(high, -low), max(high - low, 0)
        return None if is_rankable_in_float32(magnitude, value_range) else np.float64

    @property
    def distances(self) -> SquareMatrix:
        """The full n × n distance matrix, with a zero diagonal."""
        if self.matrix is not None:
            return clear_diagonal(self.matrix.copy())
        is_concrete, cities = not is_traced(self._source), np.arange(self.n)
        byte_count = 8 * self.neuron_count * (2 if is_concrete else 2 + 2 * self._source.shape[1])
        check_memory(f"A distance matrix for {self.n:,} cities", byte_count, "Use fewer cities.")

        def compute_rows(rows: slice) -> AnyArray:
            return self._compute_distances(cities[rows, None], cities[None])

        if not is_concrete:
            return compute_rows(slice(None))
        return np.concatenate(map_row_blocks(compute_rows, self.n, self._source.size))

    def distance(self, origin: ArrayLike, destination: ArrayLike) -> Float[AnyArray, "..."]:
        """Return the cost from `origin` to `destination`, which are city indices or arrays of them."""
        return self._compute_distances(origin, destination)

    def _compute_distances(self, origin: ArrayLike, destination: ArrayLike) -> Float[AnyArray, "..."]:
        """Implement `distance`. A private method avoids the overhead of Equinox's method wrapper."""
        xp = get_namespace(self._source, origin, destination)
        source = xp.asarray(self._source)
        if self.metric is None:
            return source[origin, destination]
        return xp.where(origin == destination, 0, METRICS[self.metric](xp, source[origin], source[destination]))

    def encode(self) -> TourGrid:
        return TourGrid(self.distances, self.symmetric)

    def _compute_values(self, solutions: Int[np.ndarray, "... n"]) -> Float[np.ndarray, "..."]:
        return np.asarray(self._compute_distances(solutions, np.roll(solutions, -1, -1)), np.float64).sum(-1)

    def estimate_rounding_error(self, cost: float, solution: np.ndarray | None, dtype: DTypeLike) -> float:
        if self.matrix is not None:
            # No row's minimum is positive, since the diagonal is 0.
            negative_sum = self.memoize("negative terms", lambda: -float(self._source.min(1).sum()))
            magnitude = bound_magnitude(cost, np.inf, negative_sum)
            return 0.0 if magnitude < 2**53 and self.is_integral else estimate_sum_error(magnitude, self.n)
        if self.is_integral:
            return 0.0
        # Each coordinate has a rounding error, which affects two edges.
        scale = _KILOMETERS_PER_DEGREE if self.metric == "great_circle" else 1
        return estimate_sum_error(abs(cost), self.n) + EPSILON * scale * abs(self._source).sum()

    def describe_failure(self) -> str:
        return "no valid solution was found, and with missing edges there may be none"

    @property
    def _source(self) -> np.ndarray:
        """The array that defines the distances: `matrix` if there is one, and otherwise `coordinates`."""
        return typing.cast(np.ndarray, self.coordinates if self.matrix is None else self.matrix)


def _compute_cost_range(matrix: Float[np.ndarray, "n n"]) -> tuple[float, float]:
    """Return the minimum and the maximum of the finite off-diagonal entries, or ∞ and −∞ if there are none."""

    def compute_block_range(rows: slice) -> tuple[float, float]:
        block = matrix[rows] * 0  # NaN for a missing edge
        np.fill_diagonal(block[:, rows], np.nan)
        block += matrix[rows]
        return np.fmin.reduce(block, None, initial=np.inf), np.fmax.reduce(block, None, initial=-np.inf)

    with np.errstate(invalid="ignore"):
        minima, maxima = zip(*map_row_blocks(compute_block_range, *matrix.shape), strict=True)
    return float(min(minima)), float(max(maxima))

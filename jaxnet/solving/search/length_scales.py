"""The length scales of a function around a point, measured by evaluating it along each axis."""

from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float, Int
from numpy.lib.stride_tricks import sliding_window_view

from jaxnet.problems.box_encoding import MAX_FLOAT, get_half_widths
from jaxnet.problems.function import Function

type Vector = Float[np.ndarray, " n"]

_DISTANCE_COUNT = 48  # in each direction; consecutive distances differ by a factor of about 3
_MAX_DISTANCE = 1e6  # relative to max(|x|, 1)
_MAX_ELEMENTS = 2**21  # of the evaluated points; with more variables, a random subset is measured
_MIN_GROWTH_COUNT = 5  # consecutive increases of f, which rounding errors do not produce


class AxisProfiles(NamedTuple):
    """The increase of f at geometrically spaced distances from a point, in both directions along the axes `indices`."""

    n: int
    indices: Int[np.ndarray, " axes"]
    distances: Float[np.ndarray, "axes 2 distances"]
    increases: Float[np.ndarray, "axes 2 distances"]  # NaN outside the bounds, and where f is not finite

    @classmethod
    def measure(cls, problem: Function, center: Vector, rng: np.random.Generator) -> Self:
        n, half_widths = problem.n, get_half_widths(problem.bounds)
        axis_count = max(_MAX_ELEMENTS // (2 * _DISTANCE_COUNT * n), 1)
        indices = rng.permutation(np.flatnonzero(half_widths))[:axis_count]
        magnitudes, half_widths = abs(center[indices]), half_widths[indices]
        shortest = 1e-15 * np.maximum(magnitudes, 1e-3 * np.minimum(half_widths, 1))
        longest = np.minimum(half_widths, _MAX_DISTANCE * np.clip(magnitudes, 1, MAX_FLOAT / _MAX_DISTANCE / 4))
        exponents = (np.arange(_DISTANCE_COUNT) + rng.random((len(indices), 2, 1))) / _DISTANCE_COUNT
        distances = shortest[:, None, None] * (longest / shortest)[:, None, None] ** exponents
        points = np.tile(center, (*distances.shape, 1))
        with np.errstate(over="ignore"):
            points[np.arange(len(indices)), :, :, indices] += distances * [[-1], [1]]
            values = problem.evaluate(np.vstack([center, points.reshape(-1, n)]))
            return cls(n, indices, distances, values[1:].reshape(distances.shape) - values[0])

    def compute_basin_radii(self) -> Vector:
        """Return the distance at which f stops growing as fast as √distance, which is ∞ where f is convex."""
        inner, outer = self.increases[..., :-1], self.increases[..., 1:]
        ratios: np.ndarray = self.distances[..., 1:] / self.distances[..., :-1]
        factors = np.sqrt(ratios)
        is_growing = (inner > 0) & (outer / factors > inner)
        has_grown = sliding_window_view(is_growing[..., :-1], _MIN_GROWTH_COUNT, -1).all(-1)
        is_edge = has_grown & (outer / factors <= inner)[..., _MIN_GROWTH_COUNT:]
        return self._expand(np.where(is_edge, self.distances[..., _MIN_GROWTH_COUNT:-1], np.inf).min((1, 2)))

    def compute_level_radii(self, level: float) -> Vector:
        """Return the first distance at which f has increased by more than `level` in both directions."""
        is_below = np.logical_and.accumulate(self.increases <= level, -1)
        positions = np.minimum(is_below.sum(-1, keepdims=True), _DISTANCE_COUNT - 1)
        return self._expand(np.take_along_axis(self.distances, positions, -1).max((1, 2)))

    def sample_level(self, rng: np.random.Generator) -> float:
        """Return one of the measured increases, preferring the large ones, or 0 if f is flat."""
        positive = self.increases[self.increases > 0]
        levels = np.sort(positive)
        return float(levels[int(len(levels) * np.sqrt(rng.random()))]) if len(levels) else 0.0

    def _expand(self, radii: Float[np.ndarray, " axes"]) -> Vector:
        """Return `radii` for all variables, with their median for those that were not measured."""
        expanded = np.full(self.n, np.sort(radii)[len(radii) // 2])
        expanded[self.indices] = radii
        return expanded

"""The planned search of a `Function`, which continues in sub-boxes if the bounds are too wide to resolve a minimum."""

import enum
import itertools
import math
from typing import cast

import numpy as np

from jaxnet.core.network import Data
from jaxnet.core.user_functions import HOST_BATCH_SIZE
from jaxnet.engine.jobs import Job, PreparedInstance
from jaxnet.engine.results import find_best_index
from jaxnet.networks.chaotic_descent import ChaoticDescent
from jaxnet.problems.box_encoding import Bounds, BoxEncoding, get_half_widths, intersect_bounds
from jaxnet.problems.function import Function
from jaxnet.solving.driver import RestartDriver
from jaxnet.solving.search.base import reheat_job
from jaxnet.solving.search.elite_search import EliteSearch, EliteSet
from jaxnet.solving.search.length_scales import AxisProfiles, Vector
from jaxnet.solving.tasks import SearchResult, Task
from jaxnet.validation import InputError

# The bounds are tested after this many rounds without improvement, and at this interval while the search improves.
_TEST_STALLED_COUNT, _TEST_INTERVAL = 2, 16
_MAX_BASIN_RATIO = 150  # of the bounds' half-width to a basin's radius, up to which the whole box is searched
_MAX_MAGNITUDE_RATIO = 1e6  # of the bounds' half-width to max(|x|, 1), likewise
_MAX_ROUND_FACTOR = 4.0
_BASIN_BOX_RADII = 4, 20  # the range of the half-width of a sub-box, in basin radii
_MAX_UNIT = 1e30  # the largest magnitude, and the inverse of the smallest, at which a coordinate is resampled
_MIN_UNBOUNDED_MAGNITUDE = 1e100  # of a coordinate or of −f


class SubBox(enum.Enum):
    """The region that one round searches. All but `ORIGIN` and `BOUNDS` are centered on the best point."""

    BASINS = enum.auto()  # a few basins in each direction
    LEVEL = enum.auto()  # the extent of a sublevel set of f, which also equilibrates the variables
    RELATIVE = enum.auto()  # a multiple of each coordinate's magnitude
    CUBE = enum.auto()  # one random radius for all variables
    ORIGIN = enum.auto()  # a cube around the point of the bounds that is nearest to 0, with random initial states
    BOUNDS = enum.auto()


_SCHEDULE = [
    *(SubBox.BASINS, SubBox.LEVEL, SubBox.RELATIVE, SubBox.BASINS, SubBox.CUBE),
    *(SubBox.BASINS, SubBox.LEVEL, SubBox.ORIGIN, SubBox.BASINS, SubBox.BOUNDS),
]


class FunctionSearch(EliteSearch):
    """An elite search that becomes a variable neighborhood search once it detects that the bounds are wide.

    A network's perturbations and its resolution are fixed fractions of the box. Each round therefore runs on the
    encoding of a sub-box, which needs no compilation.
    """

    def __init__(self, task: Task, driver: RestartDriver) -> None:
        super().__init__(task, driver)
        self._problem, self._schedule = cast("Function", task.problem), itertools.cycle(_SCHEDULE)
        self._half_widths = get_half_widths(self._problem.bounds)
        self._origin = np.clip(np.zeros(task.problem.n), *self._problem.bounds.T)
        self._rng = np.random.default_rng([task.options.seed, 1])  # so that a test does not change later rounds
        self._center, self._center_cost = self._origin, math.inf
        self._profiles: AxisProfiles | None = None  # around `_center`
        self._is_wide = False

    @staticmethod
    def is_applicable(task: Task, data: Data) -> bool:
        return task.allows_reheating and isinstance(task.network, ChaoticDescent) and isinstance(data, BoxEncoding)

    def run(self, job: Job) -> SearchResult:
        result = super().run(job)
        if self.control.stopped_by in (None, "time limit"):
            self._check_bounded_below()
        if self._is_wide and (best := self.driver.collector.best) and best.outputs is not None:
            outputs = job.instance.data.to_outputs(best.solution)  # the restart's own may refer to a sub-box
            self.driver.collector.best = best._replace(outputs=outputs.astype(best.outputs.dtype))
        return result

    def _create_reheated_job(self, job: Job, rng: np.random.Generator, elite: EliteSet, steps: int) -> Job:
        is_test_due = elite.stalled_count == _TEST_STALLED_COUNT or (elite.round_count + 1) % _TEST_INTERVAL == 0
        if self._is_wide or is_test_due or np.isinf(self._half_widths).any():
            self._update_center(elite)
        if elite.stalled_count == len(_SCHEDULE):
            self._check_bounded_below()
        kind = next(self._schedule) if self._is_wide else SubBox.BOUNDS
        if self._is_wide and not elite.solutions:
            kind = SubBox.ORIGIN
        elif kind is SubBox.BOUNDS or (kind is SubBox.ORIGIN and self._round_factor == 1):
            return super()._create_reheated_job(job, rng, elite, steps)
        data = job.instance.data.restrict(self._sample_sub_box(kind))
        job = job._replace(instance=PreparedInstance(self._problem, data))
        if kind is SubBox.ORIGIN:
            return job
        return reheat_job(job, rng, np.tile(self._center, (job.restarts, 1)), steps)

    def _update_center(self, elite: EliteSet) -> None:
        """Move to the best elite solution or sampled point, measure f around it, and test if the bounds are wide."""
        if elite.solutions and elite.min_cost == self._center_cost:
            return
        previous_minimum, points = elite.min_cost, self._sample_points(elite.solutions.get(elite.min_cost))
        costs = self._problem.evaluate(points)
        if (index := find_best_index(costs)) is not None and costs[index] < previous_minimum:
            elite.merge_solutions([(costs[index], points[index])])
        if not elite.solutions:
            self._is_wide = True
            return
        self._center_cost, self._center = elite.min_cost, elite.solutions[elite.min_cost].astype(float)
        self._profiles = AxisProfiles.measure(self._problem, self._center, self._rng)
        half_widths = np.minimum(self._half_widths, 1e200)
        excess = (half_widths / self._profiles.compute_basin_radii()).max() / _MAX_BASIN_RATIO
        is_unresolved = (self._half_widths / _MAX_MAGNITUDE_RATIO > np.maximum(abs(self._center), 1)).any()
        if is_unresolved or np.isinf(self._half_widths).any() or elite.min_cost < previous_minimum:
            excess = math.inf
        self._is_wide |= bool(excess > 1)
        self._round_factor = max(self._round_factor, min(math.log10(max(excess, 1)), _MAX_ROUND_FACTOR))

    def _sample_points(self, best: Vector | None) -> np.ndarray:
        """Return points at all distances from the origin and two corners. Infinite bounds add variations of `best`."""
        rng, shape, corners = self._rng, (HOST_BATCH_SIZE, self._problem.n), self._problem.bounds.T
        centers = np.vstack([self._origin, self._origin, np.where(abs(corners) < 1e300, corners, self._origin)])
        directions = rng.uniform(-1, 1, shape) * rng.random((shape[0], 1)) + rng.uniform(-1, 1, (shape[0], 1))
        points = np.resize(centers, shape) + self._sample_magnitudes(shape[0])[:, None] * directions
        points = np.clip(points, *self._problem.bounds.T)
        if best is None or np.isfinite(self._half_widths).all():
            return points
        exponents = np.unique(np.geomspace(1, 1023, HOST_BATCH_SIZE).astype(int))
        ray = self._scale_unbounded(best, 2.0 ** exponents[:, None])
        return np.vstack([points, ray, self._sample_rescaled_points(best)])

    def _sample_rescaled_points(self, best: Vector) -> np.ndarray:
        """Return copies of `best` with one coordinate or all at a random magnitude, since the units are unknown."""
        rng, n, count = self._rng, self._problem.n, 4 * HOST_BATCH_SIZE
        magnitudes = np.geomspace(1 / _MAX_UNIT, _MAX_UNIT, count)[:, None]
        directions = rng.choice([-1, 1], (count, 1)) * rng.uniform(0.5, 1, (count, n))
        is_replaced = (np.arange(n) == rng.integers(n, size=(count, 1))) | (rng.random((count, 1)) < 0.25)
        points = np.where(is_replaced, self._origin + magnitudes * directions, best)
        return np.clip(points, *self._problem.bounds.T)

    def _sample_magnitudes(self, count: int) -> np.ndarray:
        """Return distances up to the largest half-width, from a distribution with a heavy tail above 1."""
        limit = np.arcsinh(np.arcsinh(min(self._half_widths.max(), 1e300)))
        return np.sinh(np.sinh(limit * self._rng.uniform(0.1, 1, count)))

    def _sample_sub_box(self, kind: SubBox) -> Bounds:
        rng, center, profiles = self._rng, self._center, cast("AxisProfiles", self._profiles)
        radii: Vector | float
        with np.errstate(over="ignore"):
            match kind:
                case SubBox.ORIGIN:
                    center, radii = self._origin, self._sample_magnitudes(2).min()
                case SubBox.RELATIVE:
                    radii = abs(center) * 10 ** rng.uniform(-1, 2)
                case SubBox.CUBE:
                    radii = max(abs(center).max(), 1) ** rng.uniform(0, 1) * 10 ** rng.uniform(-1, 2)
                case _:
                    radii = 4 * profiles.compute_level_radii(profiles.sample_level(rng))
                    if kind is SubBox.BASINS:
                        basin_radii = profiles.compute_basin_radii() * rng.uniform(*_BASIN_BOX_RADII)
                        radii = np.where(np.isfinite(basin_radii), basin_radii, radii)
        return intersect_bounds(self._problem.bounds, center, radii)

    def _scale_unbounded(self, point: Vector, factors: np.ndarray) -> np.ndarray:
        """Return `point` with its offset from the origin multiplied by `factors`, in the unbounded directions."""
        low, high = self._problem.bounds.T
        is_unbounded = np.isinf(np.where(point < self._origin, low, high))
        with np.errstate(over="ignore"):
            return np.where(is_unbounded, self._origin + factors * (point - self._origin), point)

    def _check_bounded_below(self) -> None:
        """Raise an `InputError` if f decreases toward an infinite bound until the point or the value overflows."""
        point, cost = self._center, self._center_cost
        if max(abs(point).max(), -cost) < _MIN_UNBOUNDED_MAGNITUDE:
            return
        # If a coordinate is huge, the others stay fixed: scaling them away from their minimum would increase f.
        is_huge = abs(point) >= _MIN_UNBOUNDED_MAGNITUDE
        factors = np.where(is_huge | ~is_huge.any(), [[0.5], [2]], 1)
        inner, outer = self._problem.evaluate(self._scale_unbounded(point, factors))
        if np.isnan(outer) and inner > cost + 1e-9 * max(abs(cost), 1):
            with np.printoptions(precision=3, threshold=8):
                raise InputError(
                    f"`f` has no minimum within `bounds`, and may be unbounded below: it reaches {cost:.3g} at "
                    f"{point}, and decreases until float64 overflows. Check the sign of `f`, or pass finite bounds."
                )

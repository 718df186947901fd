"""Merging of cities that have the same coordinates."""

import dataclasses
from typing import Self

import numpy as np
from jaxtyping import Int

from jaxnet.engine.run_control import RunControl
from jaxnet.problems.tsp.problem import TSP
from jaxnet.solving.presolve.base import Presolver
from jaxnet.solving.result import Result
from jaxnet.solving.tasks import Task

_MIN_DUPLICATE_COUNT = 4  # cities at one point


@dataclasses.dataclass(frozen=True)
class DuplicateCityMerging(Presolver):
    """Keeps one city for each unique coordinate, since duplicates would fill each other's candidate lists.

    It applies only to coordinates: under an arbitrary matrix, an optimal tour may return to a point.
    """

    point_indices: Int[np.ndarray, " n"]  # of each original city
    original_start: np.ndarray | None
    reduced_start: np.ndarray | None

    @classmethod
    def reduce(cls, task: Task, control: RunControl) -> Self | None:
        tsp, start = task.problem, task.start
        if not (task.network.serial and task.allows_reheating and isinstance(tsp, TSP) and tsp.metric is not None):
            return None
        coordinates = np.asarray(tsp.coordinates)
        keys = coordinates[:, 0] + np.pi * coordinates[:, -1]
        keys.sort()  # much faster than sorting the rows
        if not (keys[_MIN_DUPLICATE_COUNT - 1 :] == keys[: 1 - _MIN_DUPLICATE_COUNT]).any():
            return None
        points, indices, counts = np.unique(coordinates, return_inverse=True, return_counts=True, axis=0)
        indices = indices.ravel()
        duplicates = np.flatnonzero(indices == counts.argmax())
        if len(duplicates) < _MIN_DUPLICATE_COUNT or tsp.distance(*duplicates[:2]):  # GEO's minimum distance is 1
            return None
        reduced = TSP.from_coordinates(points, tsp.metric, tsp.name)
        if start is None:
            return cls(tsp, reduced, indices, None, None)
        order = np.argsort(np.unique(indices[start], return_index=True)[1]).astype(start.dtype)
        # Rounded distances can violate the triangle inequality, and `start` must never get worse.
        is_longer = tsp.is_integral and reduced.compute_costs(order) > tsp.compute_costs(start)
        return None if is_longer else cls(tsp, reduced, indices, start, order)

    def get_reduced_task(self, task: Task) -> Task:
        return task._replace(problem=self.reduced, start=self.reduced_start)

    def restore_solutions(self, solutions: np.ndarray) -> np.ndarray:
        positions = np.argsort(solutions, -1)
        return np.argsort(positions[..., self.point_indices], -1, kind="stable").astype(solutions.dtype)

    def restore(self, result: Result) -> Result:
        result.settings["start"] = self.original_start
        return self._restore_arrays(result, None if result.outputs is None else result.outputs[self.point_indices])

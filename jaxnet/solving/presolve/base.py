"""The interface of presolvers, which reduce a problem to a smaller one with the same optimum."""

import abc
import dataclasses
from typing import Self

import numpy as np
from jaxtyping import PyTree

from jaxnet.core.problem import Problem
from jaxnet.engine.run_control import RunControl
from jaxnet.solving.result import Result, as_result_value
from jaxnet.solving.search.base import get_max_retained_restarts
from jaxnet.solving.tasks import Task, TaskSolver

_RESTORED_ENTRIES_PER_SECOND = 5e5  # of a search that used all its time, which restoring then extends by a few percent


@dataclasses.dataclass(frozen=True)
class Presolver(abc.ABC):
    """A reduction of the problem `original` to a smaller problem, `reduced`, with the same optimal value."""

    original: Problem
    reduced: Problem

    @classmethod
    def solve(cls, task: Task, control: RunControl, solve_next: TaskSolver) -> Result:
        """Solve the reduced task and restore its result, or solve `task` itself if no reduction applies."""
        if presolver := cls.reduce(task, control):
            return presolver.restore(solve_next(presolver.get_reduced_task(task), control))
        return solve_next(task, control)

    @classmethod
    @abc.abstractmethod
    def reduce(cls, task: Task, control: RunControl) -> Self | None:
        """Return the reduction of the task's problem, or None if it does not apply."""

    @abc.abstractmethod
    def get_reduced_task(self, task: Task) -> Task: ...

    @abc.abstractmethod
    def restore_solutions(self, solutions: np.ndarray) -> np.ndarray:
        """Convert solutions of `reduced`, along the last axis, to solutions of `original`."""

    @abc.abstractmethod
    def restore(self, result: Result) -> Result:
        """Convert a result on `reduced` to a result on `original`."""

    def _restore_arrays(self, result: Result, outputs: np.ndarray | None) -> Result:
        """Return `result` with `outputs`, with restored solutions, and with their values recomputed."""
        problem = self.original
        rows = slice(max(get_max_retained_restarts(problem.n), (result.restart or 0) + 1))
        if result.stopped_by == "time limit":
            rows = slice(min(rows.stop, int(_RESTORED_ENTRIES_PER_SECOND * result.seconds / problem.n) + 1))
        changes: dict[str, PyTree] = {"status": result.status[rows], "steps": result.steps[rows], "outputs": outputs}
        for prefix in ("", "best_"):
            solutions, values = (getattr(result, prefix + name)[rows] for name in ("solutions", "values"))
            solutions, is_missing = self.restore_solutions(solutions), np.isnan(values)
            changes[f"{prefix}solutions"] = np.where(is_missing[:, None], -1, solutions)
            changes[f"{prefix}values"] = np.where(is_missing, np.nan, problem.evaluate(solutions))
        if result.solution is not None:
            changes["solution"] = solution = self.restore_solutions(result.solution)
            changes["value"] = as_result_value(problem, problem.evaluate(solution))
        return dataclasses.replace(result, problem=problem, **changes)

"""The base class of problems over bits with linear constraints."""

import abc
from collections.abc import Hashable
from typing import ClassVar

import equinox as eqx
import numpy as np
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike

from jaxnet.core.arrays import round_up_size
from jaxnet.core.labels import check_no_labels_or_mask
from jaxnet.core.problem import Problem, ProblemLabel
from jaxnet.problems.binary.encoding import BinaryEncoding
from jaxnet.problems.binary.model import BinaryModel
from jaxnet.validation import InputError

_MAX_BATCH_ELEMENTS = 2**21  # the number of bits and residuals that `evaluate` holds at once


class BinaryProblem(Problem):
    """A problem that reduces to a `BinaryModel`."""

    is_soft: ClassVar[bool] = False  # whether violated constraints are counted, and not forbidden

    _label: ProblemLabel = eqx.field(static=True)

    @abc.abstractmethod
    def _build_model(self) -> BinaryModel: ...

    @abc.abstractmethod
    def _compute_values(self, solutions: Int[np.ndarray, "count n"]) -> Float[np.ndarray, " count"]:
        """Return the exact value of each of `solutions`, whose entries are in range, or NaN if it is infeasible."""

    @property
    def names(self) -> tuple[Hashable, ...] | None:
        """The label of each entry of a solution, or None if the input had no labels."""
        return self._label.names

    @property
    def model(self) -> BinaryModel:
        return self.memoize("model", self._build_model)

    @property
    def level_count(self) -> int:
        """The number of values that each entry of a solution can take, from 0 up."""
        return 2

    @property
    def cost_bound(self) -> float:
        """A lower bound on the cost. A solution that attains it is optimal, and ends a search."""
        return float(self.model.c.clip(max=0).sum() + self.model.W.data.clip(max=0).sum() / 2)

    @property
    def dtype(self) -> type[np.floating] | None:
        return None if self.memoize("is exact", lambda: self.model.is_exact_in_float32) else np.float64

    @property
    def work_per_neuron(self) -> int:
        entry_count = self.model.A.nnz + self.model.W.nnz // 4 + len(self.model.b)
        return round_up_size(2 + entry_count // self.neuron_count, bits=2)

    @property
    def is_integral(self) -> bool:
        return True

    def encode(self) -> BinaryEncoding:
        return self.memoize("encoding", lambda: BinaryEncoding(self.model, self.maximize, self.is_soft))

    def evaluate(self, solutions: ArrayLike) -> Float[np.ndarray, "..."]:
        """Return the exact value of each row of `solutions`, or NaN if it is infeasible or out of range."""
        rows, is_in_range = self._as_solution_rows(solutions)
        values, batch_size = np.empty(len(rows)), _MAX_BATCH_ELEMENTS // max(self.model.A.shape) + 1
        for start in range(0, len(rows), batch_size):
            values[start : start + batch_size] = self._compute_values(rows[start : start + batch_size])
        return np.where(is_in_range, values.reshape(is_in_range.shape), np.nan)[()]

    def as_solution(self, name: str, solution: ArrayLike) -> Int[np.ndarray, " n"]:
        """Return argument `name` as one solution whose entries are in range. It need not be feasible."""
        rows, is_in_range = self._as_solution_rows(solution)
        if is_in_range.ndim or not is_in_range:
            expected = f"{self.n} integers from 0 to {self.level_count - 1}"
            raise InputError(f"`{name}` must be {expected}, but is {solution!r:.60}.")
        return rows[0]

    def repair(self, outputs: Float[np.ndarray, "restarts n"]) -> Int[np.ndarray, "restarts n"]:
        """Round the outputs. The result may still be infeasible, and is then never returned as the solution."""
        return (outputs > 0.5).astype(np.int8)

    def get_max_tolerance(self, cost: float) -> float:
        return 0.0 if self.is_integral else 1e-9 * abs(cost)

    def describe_failure(self) -> str:
        return "no feasible solution was found; there may be none, or a larger `time_limit` may find one"

    def _as_solution_rows(self, solutions: ArrayLike) -> tuple[Int[np.ndarray, "count n"], Bool[np.ndarray, "..."]]:
        """Return `solutions` as a matrix with 0 for each entry out of range, and which solutions have no such entry."""
        check_no_labels_or_mask("solutions", solutions)
        array = np.asarray(solutions)
        if array.shape[-1:] != (self.n,) or array.dtype.kind not in "iubf":
            expected = f"{self.n} integers from 0 to {self.level_count - 1}"
            raise InputError(f"A solution must have {expected}, but has dtype {array.dtype} and shape {array.shape}.")
        is_in_range = (array >= 0) & (array < self.level_count) & (array == np.floor(array))
        rows = np.where(is_in_range, array, 0).astype(np.int32)
        return rows.reshape(-1, self.n), is_in_range.all(-1)


def require_binary_problem(caller: object, problem: Problem | None) -> BinaryProblem:
    """Return `problem` if it is a `BinaryProblem`. Otherwise raise an `InputError` that names the class of `caller`."""
    if not isinstance(problem, BinaryProblem):
        raise InputError(
            f"`problem` must be a BinaryProgram, MaxSAT, GraphColoring or IndependentSet for {type(caller).__name__}, "
            f"but has type {type(problem).__name__}. Omit `network` to use the default for this problem."
        )
    return problem


def reject_binary_problem(caller: object, problem: Problem | None) -> None:
    """Raise an `InputError` that names the suitable presets if `problem` is a `BinaryProblem`."""
    if isinstance(problem, BinaryProblem):
        raise InputError(
            f"{type(caller).__name__} does not apply to {type(problem).__name__}, since it has no multipliers. "
            "Omit `network`, or use the preset 'chaotic_binary' or 'hopfield_binary'."
        )

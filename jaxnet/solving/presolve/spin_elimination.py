"""Exact elimination of spins of degree at most 3."""

import dataclasses
import itertools
from typing import NamedTuple, cast

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse

from jaxnet.core.arrays import round_up_size
from jaxnet.engine.run_control import RunControl
from jaxnet.problems.spin.problem import Ising, SpinProblem
from jaxnet.solving.driver import Reduction
from jaxnet.solving.presolve.base import Presolver
from jaxnet.solving.result import Origin, Result
from jaxnet.solving.tasks import Task

_MIN_VARIABLE_COUNT = 1000  # smaller spin problems anneal well without presolve
_MIN_FIRST_FRACTION = 0.05  # of the variables, for the first layer
_MIN_LAYER_FRACTION = 0.002  # of the variables, for each later layer
_MAX_TIME_FRACTION = 0.2  # of the remaining time
_SECONDS_PER_SPIN = 1.2e-6  # an estimate for the first layer and the reduced problem, which cannot be interrupted
_MAX_DEGREE = 3
_PATTERNS = np.array([(1, *signs) for signs in itertools.product((1, -1), repeat=_MAX_DEGREE - 1)])


class _Layer(NamedTuple):
    """An independent set of eliminated spins, with their neighbors, padded with zero weights."""

    spins: Int[np.ndarray, " m"]
    neighbors: Int[np.ndarray, "m 3"]
    weights: Float[np.ndarray, "m 3"]


@dataclasses.dataclass(frozen=True)
class SpinElimination(Presolver):
    """Reduces a sparse spin problem to an Ising model on the spins `core_indices`, padded with free spins.

    At its optimum, a spin with weights w adds −|w·s| to the cost. For up to three neighbors s, that is quadratic in s,
    so spins of degree at most 3 are eliminated exactly.
    """

    original: SpinProblem
    core_indices: Int[np.ndarray, " core"]
    layers: list[_Layer]
    original_start: np.ndarray | None = None

    @classmethod
    def reduce(cls, task: Task, control: RunControl) -> SpinElimination | None:
        presolver = eliminate_spins(cast("SpinProblem", task.problem), control) if task.is_default_spin_search else None
        return presolver and dataclasses.replace(presolver, original_start=task.start)

    def get_reduced_task(self, task: Task) -> Task:
        start = None
        if task.start is not None:  # back-substitution is optimal, so the restored start is never worse
            start = np.ones((*task.start.shape[:-1], self.reduced.n), np.int8)
            start[..., : len(self.core_indices)] = np.where(task.start[..., self.core_indices] > 0, 1, -1)
        return task._replace(
            problem=self.reduced, start=start, reduction=Reduction(self.original, self.restore_solutions)
        )

    def restore_solutions(self, solutions: np.ndarray) -> np.ndarray:
        return np.maximum(self._back_substitute(solutions), self.original.off_value)

    def restore(self, result: Result) -> Result:
        result.settings["peeled"] = self.original.n - len(self.core_indices)
        result.settings["start"] = start = self.original_start
        result = self._restore_arrays(result, None if result.outputs is None else self._back_substitute(result.outputs))
        if result.origin is not Origin.START or start is None:
            return result
        best_start = np.atleast_2d(start)[np.argmin(self.original.compute_costs(start))]
        if self.original.compute_costs(best_start) > self.original.sign * result.value:
            return dataclasses.replace(result, origin=Origin.RECOMBINED)  # from its core and optimal other spins
        return dataclasses.replace(result, solution=best_start.astype(np.int64))

    def _back_substitute(self, core: Int[np.ndarray, "... core"]) -> Int[np.ndarray, "... n"]:
        """Return all spins, with each eliminated spin set to the sign of its local field."""
        s = np.ones((self.original.n + 1, *core.shape[:-1]), core.dtype)
        s[self.core_indices] = core.T[: len(self.core_indices)]
        for spins, neighbors, weights in reversed(self.layers):
            s[spins] = np.where(np.einsum("mk,mk...->m...", weights, s[neighbors]) < 0, -1, 1)
        return s[:-1].T


def eliminate_spins(problem: SpinProblem, control: RunControl) -> SpinElimination | None:
    """Eliminate spins in layers. Return None for a small or dense problem, for lack of time, or if under 5% qualify."""
    n = problem.n
    if n <= _MIN_VARIABLE_COUNT or problem.density * n > 20 or _SECONDS_PER_SPIN * n > control.seconds_left / 3:
        return None
    # In the encoding's unit, integer weights cancel exactly. The cost is −½·sᵀWs; a last spin of +1 holds the fields.
    encoding = problem.encode(prefer_sparse=True)
    fields = sparse.csr_array(-np.asarray(encoding.thresholds, float)[None])
    W = sparse.block_array([[encoding.weights.to_host_matrix(), fields.T], [fields, None]], format="csr")
    remaining, layers, gain = np.arange(n + 1) < n, list[_Layer](), 0.0
    tie_breakers = np.random.default_rng(0).random(n + 1)
    deadline = control.seconds + _MAX_TIME_FRACTION * control.seconds_left
    while not control.should_stop() and control.seconds < deadline:
        W.eliminate_zeros()
        is_eligible = remaining & (np.diff(W.indptr) <= _MAX_DEGREE)
        if is_eligible.sum() < (_MIN_LAYER_FRACTION if layers else _MIN_FIRST_FRACTION) * n:
            break
        layers.append(layer := _select_layer(W, is_eligible, tie_breakers))
        remaining[layer.spins] = False
        W, constant = _eliminate_layer(W, layer)
        gain += constant
    if not layers:
        return None
    retained, scale = np.flatnonzero(remaining), -problem.sign * float(encoding.unit)
    J, h = scale * sparse.triu(W[retained][:, retained], format="csr"), scale * W[[n]].toarray()[0, retained]
    size = round_up_size(max(len(retained), 1), bits=5)  # so that similar problems share their compiled code
    J.resize(size, size)
    offset = problem.sign * float(encoding.offset) + scale * gain
    core = Ising(J, np.pad(h, (0, size - len(retained))), maximize=problem.maximize, offset=offset, name=problem.name)
    return SpinElimination(problem, core, retained, layers)


def _select_layer(W: sparse.csr_array, is_eligible: np.ndarray, tie_breakers: np.ndarray) -> _Layer:
    """Select the eligible spins that precede all their eligible neighbors, by degree and then by `tie_breakers`."""
    spins, degrees = np.flatnonzero(is_eligible), np.diff(W.indptr)
    is_edge = np.arange(_MAX_DEGREE) < degrees[spins, None]
    neighbors, weights = np.full(is_edge.shape, len(tie_breakers) - 1), np.zeros(is_edge.shape)
    entry_indices = (W.indptr[spins, None] + np.arange(_MAX_DEGREE))[is_edge]
    neighbors[is_edge], weights[is_edge] = W.indices[entry_indices], W.data[entry_indices]
    rank = np.where(is_eligible, degrees + tie_breakers, np.inf)
    is_selected = rank[spins] < rank[neighbors].min(1)
    return _Layer(spins[is_selected], neighbors[is_selected], weights[is_selected])


def _eliminate_layer(W: sparse.csr_array, layer: _Layer) -> tuple[sparse.csr_array, float]:
    """Return W with the layer's spins replaced by weights between their neighbors, and the constant in Σ|w·s|."""
    magnitudes, (first, second) = abs(layer.weights @ _PATTERNS.T) / len(_PATTERNS), np.triu_indices(_MAX_DEGREE, 1)
    pairs = magnitudes @ (_PATTERNS[:, first] * _PATTERNS[:, second])
    pairs[layer.weights[:, second] == 0] = 0  # padding, which rounding could leave with a weight
    ends = layer.neighbors[:, first].ravel(), layer.neighbors[:, second].ravel()
    added, is_retained = sparse.csr_array((pairs.ravel(), ends), W.shape), np.ones(W.shape[0])
    is_retained[layer.spins] = 0
    return sparse.csr_array(W * is_retained * is_retained[:, None]) + added + added.T, magnitudes.sum()

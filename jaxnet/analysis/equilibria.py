"""`equilibria`: the equilibrium states of a network, and their linear stability."""

import enum
import functools
import math
from typing import NamedTuple, Unpack

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Complex, Float
from numpy.typing import ArrayLike

from jaxnet.analysis.dogleg import Linearizer, approach_roots
from jaxnet.analysis.ensemble import AnalysisOptions, Ensemble
from jaxnet.analysis.variables import compute_min_offset, flatten_variables
from jaxnet.backend.compilation import CompiledFunction
from jaxnet.core.arrays import as_bounds
from jaxnet.core.complex_states import embed_complex, promote_like, restore_complex
from jaxnet.core.network import Flow, Network, Outputs, State, StateWithOutputs
from jaxnet.core.problem import Problem
from jaxnet.core.state_partition import mark_auxiliary_leaves, partition_state, select_variables
from jaxnet.core.steppers import RunContext
from jaxnet.engine.batch import Batch
from jaxnet.validation import InputError, as_count

type _Vector = Float[np.ndarray, " variables"]
type _Matrix = Float[np.ndarray, "variables variables"]

_MAX_VARIABLES = 2500
_MAX_BATCH_SIZE, _MAX_BATCH_ELEMENTS = 64, 2**11  # of the Jacobians that one device call computes
_MAX_DOGLEG_VARIABLES = 50  # above which linear algebra dominates, and vectorizing over the guesses gains nothing
_SEARCH_SIZE = 1024  # the number of guesses that are searched together


class Stability(enum.StrEnum):
    """The linear stability of an equilibrium. Each member equals its string value.

    Attributes:
        STABLE: Every direction contracts.
        UNSTABLE: Some direction expands, and none contracts.
        SADDLE: Some directions expand, and some contract.
        MARGINAL: The linearization is inconclusive: a direction is neutral, or the one-sided Jacobians disagree.
    """

    STABLE = "stable"
    UNSTABLE = "unstable"
    SADDLE = "saddle"
    MARGINAL = "marginal"


class Equilibrium(NamedTuple):
    """An equilibrium that `equilibria` found.

    Attributes:
        state: The equilibrium state.
        outputs: The neuron outputs in that state.
        eigenvalues: The eigenvalues of a flow's Jacobian, or the multipliers of a map, least stable first.
        stability: "stable", "unstable", "saddle" or "marginal".
    """

    state: State
    outputs: Outputs
    eigenvalues: Complex[np.ndarray, " variables"]
    stability: Stability

    def __repr__(self) -> str:
        with np.printoptions(precision=6, suppress=True, threshold=8):
            return f"Equilibrium({self.stability} at {self.state}, eigenvalues {np.real_if_close(self.eigenvalues)})"


class _Root(NamedTuple):
    point: _Vector
    error: _Vector  # a bound for each variable
    jacobian: _Matrix
    jacobian_error: float  # the norm of the Jacobian's change over the root's error
    one_sided_jacobians: list[_Matrix]  # those that differ from `jacobian`, at a kink


def equilibria(
    network: Network | str,
    problem: Problem | None = None,
    *,
    bounds: ArrayLike | None = None,
    **options: Unpack[AnalysisOptions],
) -> list[Equilibrium]:
    """Return the distinct equilibria that Powell's trust-region method finds from initial guesses, in float64.

    The search may miss some. An annealed network is frozen at step `at`, by default 0. Auxiliary leaves are not
    variables, and keep their values from the first initial state. `seed`, `at` and `update` are as in `simulate`.
    Noise is ignored, so the result describes the drift.

    Args:
        network: A network, or the name of a preset.
        problem: The problem, if the network needs one.
        bounds: The search region: a (low, high) pair for each variable, or one pair for all.

    Keyword Args:
        y0: Initial guesses. A network that does not define its shape needs them, or a pair of `bounds` per variable.
        restarts: The number of additional random guesses: by default 400, fewer above 35 variables, and none if `y0`
            is a stack. They fill `bounds`, or else lie 0.001 to 1000 away from `y0` or the origin.
    """
    restarts, options["dtype"], options["drift_only"] = options.pop("restarts", None), np.float64, True
    box = None if bounds is None else as_bounds(bounds).T
    corner = box[0] if box is not None and np.shape(bounds) != (2,) else None  # type: ignore[arg-type]
    ensemble = Ensemble(network, problem, freeze=True, fallback_y0=corner, **options)
    network, n, name = ensemble.network, ensemble.dynamical_variable_count, type(ensemble.network).__name__
    if ensemble.grid.shape or isinstance(ensemble.at, np.ndarray):
        raise InputError("`equilibria` cannot sweep `grid` or `at`. Call it for each value, with `network.replace`.")
    constants, is_flow = partition_state(network, ensemble.state_shapes)[1], isinstance(network, Flow)
    discrete_leaves = eqx.filter(constants, mark_auxiliary_leaves(network, ensemble.state_shapes), inverse=True)
    if not n or (jax.tree.leaves(discrete_leaves) and not is_flow):
        raise InputError(f"{name}'s state is not all real numbers, so it has no Jacobian. Try jn.classify.")
    if n > _MAX_VARIABLES:
        raise InputError(f"{name} has {n:,} variables, too many for a dense Jacobian. jn.classify finds stable states.")
    if box is not None and box.shape[1] not in (1, n):
        raise InputError(f"`bounds` must have 1 or {n} (low, high) pairs, but has {box.shape[1]}.")
    if ensemble.is_forced:
        raise InputError(f"{name}'s equation depends on t, so it may have no equilibrium. Pass at=0 to freeze t at 0.")
    if restarts is None:
        restarts = 0 if ensemble.shape else int(np.clip(200 * (50 / n) ** 2, 4, 400))
    initial_points = flatten_variables(partition_state(network, ensemble.compute_initial_states())[0], 1)
    center = initial_points[0] * (options.get("y0") is not None)
    guesses = _sample_guesses(as_count("restarts", restarts, minimum=0), center, box, options.get("seed", 0))

    with ensemble.use_device():
        arguments = ensemble.get_batch(np.zeros(1, int), 1, is_vmapped=False), ensemble.compute_first_initial_state()
        shape = int(np.clip(_MAX_BATCH_ELEMENTS // n**2, 1, _MAX_BATCH_SIZE)), n
        linearize_batch, build_state = (
            CompiledFunction(function, ensemble.device, example, *arguments).bind_trailing_arguments(*arguments)
            for function, example in ((_linearize_residuals, np.zeros(shape)), (_build_state_with_outputs, np.zeros(n)))
        )

        def linearize(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            batches = np.resize(points, (-(-points.size // math.prod(shape)), *shape))
            rows = np.concatenate([np.asarray(linearize_batch(batch)) for batch in batches])[: points.size // n]
            return rows[:, 0].reshape(points.shape), rows[:, 1:].mT.reshape(*points.shape, n)

        with np.errstate(all="ignore"):
            roots = _find_roots(linearize, np.vstack([initial_points, guesses]), box)
        roots.sort(key=lambda root: tuple(root.point.round(6)))
        return [Equilibrium._make((*jax.device_get(build_state(r.point)), *_classify_root(r, is_flow))) for r in roots]


def _sample_guesses(count: int, center: _Vector, box: np.ndarray | None, seed: int) -> np.ndarray:
    """Return `count` points: the midpoint of `box` and uniform samples, or else `center` and samples around it."""
    rng, shape = np.random.default_rng(int(seed)), (count, len(center))
    if box is not None:
        points: list[np.ndarray] = [box.mean(0) + 0 * center, rng.uniform(box[0], box[1], shape)]
        return np.vstack(points)[:count]
    distances: np.ndarray = np.append(0, np.geomspace(1e-3, 1e3, count))
    return center + distances[:count, None] * rng.normal(size=shape)


def _linearize_residuals(points: Array, batch: Batch, template: State) -> Float[Array, "count 1+variables variables"]:
    """Return a flow's derivative or a map's increment at each point, stacked on its transposed Jacobian."""

    def compute_residual(point: Array) -> Array:
        run, state = _build_context_and_state(point, batch, template)
        network, t = run.get_network_and_time(0, state)
        variables = partition_state(network, state)[0]
        if isinstance(network, Flow):
            return _flatten_like(variables, network.vector_field(t, state, run.data))
        next_state = run.compute_next_state(0, run.attach_outputs(0, state))
        return _flatten_like(variables, next_state) - point

    def linearize(point: Array) -> Array:
        residual, jvp = jax.linearize(compute_residual, point)
        return jnp.concatenate([residual[None], jax.vmap(jvp)(jnp.eye(len(point)))])

    return jax.vmap(linearize)(points)


def _flatten_like(variables: State, tree: State) -> Float[Array, " variables"]:
    """Return the real coordinates of the leaves of `tree` that correspond to `variables`."""
    return ravel_pytree(embed_complex(promote_like(select_variables(variables, tree), variables)))[0]


def _build_state_with_outputs(point: Array, batch: Batch, template: State) -> StateWithOutputs:
    run, state = _build_context_and_state(point, batch, template)
    return run.attach_outputs(0, state)


def _build_context_and_state(point: Array, batch: Batch, template: State) -> tuple[RunContext, State]:
    """Return the frozen context of `batch`, and `template` with its dynamical variables read from `point`."""
    run = RunContext(batch.network, batch.data, batch.steps, batch.update, frozen_step=batch.frozen_step)
    variables, constants = partition_state(batch.network, template)
    return run, eqx.combine(restore_complex(ravel_pytree(embed_complex(variables))[1](point), variables), constants)


def _find_roots(linearize: Linearizer, guesses: np.ndarray, box: np.ndarray | None) -> list[_Root]:
    """Return the distinct roots within `box` that are reached from the rows of `guesses`."""
    roots: list[_Root] = []
    search = approach_roots if guesses.shape[1] <= _MAX_DOGLEG_VARIABLES else _approach_roots_with_minpack
    for offset in range(0, len(guesses), _SEARCH_SIZE):
        points = search(functools.partial(_linearize_safely, linearize), guesses[offset : offset + _SEARCH_SIZE])
        for known in roots:
            points = points[~(abs(points - known.point) <= known.error).all(1)]
        while len(points):
            root, points = _verify_root(linearize, points[0], roots), points[1:]
            if root is None:
                continue
            points = points[~(abs(points - root.point) <= root.error).all(1)]
            if box is None or all((box[0] - root.error <= root.point) & (root.point <= box[1] + root.error)):
                roots.append(root)
    return roots


def _approach_roots_with_minpack(linearize: Linearizer, guesses: np.ndarray) -> np.ndarray:
    """Run the hybrid Powell method from each guess. Its rank-one updates suit large systems."""
    from scipy.optimize import root

    return np.array([root(linearize, guess, jac=True, options={"xtol": 1e-12, "maxfev": 200}).x for guess in guesses])


def _linearize_safely(linearize: Linearizer, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Replace a non-finite Jacobian, which JAX returns even for y·‖y‖ at 0, with that of an adjacent point."""
    residuals, jacobians = linearize(points)
    if (is_undefined := np.isfinite(residuals).all(-1) & ~np.isfinite(jacobians).all((-2, -1))).any():
        adjacent = linearize(points + compute_min_offset(points))[1]
        jacobians = np.where(is_undefined[..., None, None], adjacent, jacobians)
    return residuals, jacobians


def _verify_root(linearize: Linearizer, point: _Vector, known_roots: list[_Root]) -> _Root | None:
    """Return the root near `point`, or None if there is none or it is among `known_roots`."""
    # The search also ends where the residual merely flattens, so Newton's method verifies the root. Its steps
    # estimate the error, and refine a multiple root, to which they converge only linearly.
    step_norm = np.inf
    for _ in range(100):
        residual, jacobian = _linearize_safely(linearize, point)
        if not (np.isfinite(residual).all() and np.isfinite(jacobian).all()):
            return None
        step = np.linalg.lstsq(jacobian, -residual)[0]
        scale, step_norm, previous_norm = abs(point).max(), abs(step).max(), step_norm
        tolerance = 1e-12 * abs(jacobian).max() * scale + 1e-6 * abs(residual).max()
        if abs(residual + jacobian @ step).max() > tolerance or step_norm > 0.1 * (scale + 1e-3):
            return None
        if (abs(step) <= 1e-9 * abs(point) + 1e-14).all() or previous_norm <= step_norm <= 1e-9 * scale:
            break
        point = point + step
    else:
        return None
    error = 100 * abs(step) + 1e-7 * abs(point) + 1e-11 * scale + 1e-12
    if any((abs(point - other.point) <= error + other.error).all() for other in known_roots):
        return None
    jacobian_error = float(np.nan_to_num(np.linalg.norm(_linearize_safely(linearize, point + 10 * step)[1] - jacobian)))
    point = np.where(abs(point + step) < compute_min_offset(np.zeros(1)), 0, point + step)
    return _Root(point, error, jacobian, jacobian_error, _find_one_sided_jacobians(linearize, point, error, jacobian))


def _find_one_sided_jacobians(linearize: Linearizer, point: _Vector, error: _Vector, center: _Matrix) -> list[_Matrix]:
    """Return the Jacobians at `point` ± `error` that differ from the Jacobian `center` by a jump, not by curvature."""
    directions = np.vstack([np.ones(len(point)), np.random.default_rng(0).choice([-1, 1], (3, len(point)))])
    offsets, jacobians = np.unique(np.vstack([directions, -directions]), axis=0) * error, []
    for pair in point + offsets[:, None] * [[1], [2]]:
        (residual, outer_residual), (jacobian, outer) = linearize(pair)
        jump = abs(jacobian - center).max()
        if abs(residual).max() > 100 * max(abs(outer_residual - residual).max(), (abs(jacobian) @ error).max(), 1e-14):
            jacobians.append(np.zeros_like(jacobian))  # the residual itself jumps, so linearization is inconclusive
        elif jump > 1e-6 * abs(jacobian).max() and jump > 10 * abs(outer - jacobian).max():
            jacobians.append(jacobian)
    return jacobians


def _classify_root(root: _Root, is_flow: bool) -> tuple[np.ndarray, Stability]:
    """Return the eigenvalues and the stability of `root`, which is marginal if a one-sided Jacobian disagrees."""
    error = 0 if root.one_sided_jacobians else root.jacobian_error
    eigenvalues, stability = _classify_jacobian(root.jacobian, error, is_flow)
    is_consistent = all(_classify_jacobian(side, 0, is_flow)[1] is stability for side in root.one_sided_jacobians)
    return eigenvalues, stability if is_consistent else Stability.MARGINAL


def _classify_jacobian(jacobian: _Matrix, error: float, is_flow: bool) -> tuple[np.ndarray, Stability]:
    """Return the sorted eigenvalues or multipliers, and their stability. A rate within `error` of 0 is neutral."""
    eigenvalues = np.linalg.eigvals(jacobian).astype(complex) + (0 if is_flow else 1)
    rates = eigenvalues.real if is_flow else abs(eigenvalues) - 1
    tolerance = error + 1e-11 * abs(jacobian).max(initial=not is_flow)
    if (rates > tolerance).any():
        stability = Stability.SADDLE if (rates < -tolerance).any() else Stability.UNSTABLE
    else:
        stability = Stability.STABLE if (rates < -tolerance).all() else Stability.MARGINAL
    return eigenvalues[np.lexsort((-eigenvalues.imag, -rates))], stability

"""`run_restarts`: the restarts of `solve` as one pure function, for use inside JAX's transformations."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray, Shaped, UInt32

from jaxnet.backend import devices
from jaxnet.backend.tracing import filter_jit
from jaxnet.backend.transformation_rules import call_without_derivative
from jaxnet.core.arrays import cast_floats, is_traced
from jaxnet.core.network import Network
from jaxnet.core.network_flags import declares_noise
from jaxnet.core.noise import derive_noise_keys
from jaxnet.core.problem import Problem
from jaxnet.core.starts import KeyData, as_key_data
from jaxnet.core.update_orders import check_update
from jaxnet.engine import plan as planning
from jaxnet.engine.batch import Batch, SeededStarts
from jaxnet.engine.jobs import PreparedInstance, RunOptions
from jaxnet.engine.loop import LoopOptions, run_segment
from jaxnet.engine.restart_tracker import RestartTracker, start_restarts
from jaxnet.engine.restarts import RestartRunner
from jaxnet.engine.results import RestartResults, build_results
from jaxnet.presets import as_network
from jaxnet.problems.convex.program import ConvexProgram
from jaxnet.solving.device_scoring import DeviceScorer, create_scorer
from jaxnet.validation import InputError, as_count

_DERIVATIVE_MESSAGE = (
    "`run_restarts` cannot be differentiated, since decoding makes the derivative zero or meaningless. Use "
    "jn.smoothed_value_and_grad or jn.rollout, or apply jax.lax.stop_gradient to the network and the problem."
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Restarts:
    """The result of `run_restarts`: JAX arrays with the restart axis first, named as in `Result`.

    It is a pytree, and it unpacks as `solutions, values, valid`.

    Attributes:
        solutions: Each restart's final solution, without repair.
        values: Their objective values in the precision of the run, which are NaN for invalid solutions.
        valid: Whether each final solution is valid.
        best_solutions: Each restart's best valid solution at any check, or −1 if it had none.
        best_values: Their values, or NaN.
    """

    solutions: Shaped[Array, "restarts ..."]
    values: Float[Array, " restarts"]
    valid: Bool[Array, " restarts"]
    best_solutions: Shaped[Array, "restarts ..."]
    best_values: Float[Array, " restarts"]

    def __iter__(self) -> Iterator[Array]:
        return iter((self.solutions, self.values, self.valid))


class _RestartLayout(NamedTuple):
    """The compile-time settings of a call."""

    restart_count: int
    batch_size: int
    loop_options: LoopOptions
    is_on_cpu: bool
    sign: int
    solution_shape: tuple[int, ...]


def run_restarts(
    network: Network | str,
    problem: Problem,
    key: PRNGKeyArray,
    restarts: int,
    steps: ArrayLike | None = None,
    *,
    update: str = "synchronous",
    early_stop: bool = True,
) -> Restarts:
    """Run independent restarts of a network, and return their decoded solutions and values.

    The function is pure, so it works inside `jit`, `vmap` and `scan`. It runs in JAX's default precision.
    Differentiating it raises an `InputError`; use `smoothed_value_and_grad`.

    Args:
        network: A network or a preset's name. Its parameters may be traced.
        problem: Any problem but a convex program. Its arrays may be traced.
        key: A typed or legacy PRNG key. `jax.random.key(seed)` gives the initial states and the noise of
            `solve(seed=seed)`, and those of restart i do not depend on `restarts`.
        restarts: The number of restarts. It must not be traced.
        steps: The number of steps of each restart. It may be traced. The default is the network's.
        update: The update order of the neurons: "synchronous", "block" or "serial".
        early_stop: Whether each restart stops once it has converged.

    Returns:
        The final and the best solution of each restart, with their values.
    """
    network, dtype = as_network(network), np.dtype(jnp.result_type(float))
    _check_problem(problem)
    check_update(network, update)
    key_data, restart_count = as_key_data("key", key), _as_restart_count(restarts)
    plan = _make_plan(network, problem, restart_count, dtype)
    data = planning.prepare_data(network, problem, plan.device, "xla")
    options = RunOptions(dtype, update=update, early_stop=bool(early_stop), kernel="xla")
    runner = RestartRunner(network, PreparedInstance(problem, data), options, plan)
    step_count = _as_step_count(network.default_steps(data) if steps is None else steps)
    network, data, scorer = cast_floats((network, data, create_scorer(problem, dtype)), dtype)
    batch = Batch(network, data, step_count, update, {}, None, runner.is_vmapped)
    layout = _RestartLayout(
        restart_count, plan.batch_size, runner.xla_options, plan.is_on_cpu, problem.sign, problem.solution_shape
    )
    return _run_batches(batch, runner.tracker, scorer, key_data, layout)


@filter_jit
def _run_batches(
    batch: Batch, tracker: RestartTracker, scorer: DeviceScorer, key_data: KeyData, layout: _RestartLayout
) -> Restarts:
    """Run the restarts in consecutive batches. The last batch is padded with restarts that never become active."""
    restart_count, batch_size = layout.restart_count, layout.batch_size

    def compute_costs(solutions: Shaped[Array, "batch n"]) -> Float[Array, " batch"]:
        costs = scorer.compute_costs(solutions.T)
        return jnp.where(jnp.isfinite(costs), costs, jnp.nan)

    def run_batch(indices: UInt32[Array, " batch"]) -> RestartResults:
        noise_keys = derive_noise_keys(key_data, indices) if declares_noise(batch.network) else None
        seeded = batch._replace(noise_keys=noise_keys)
        carry, _ = start_restarts(seeded, tracker, SeededStarts(key_data, indices, None), indices >= restart_count)
        length = tracker.config.block_length
        (_, state), _ = run_segment(
            carry, seeded, tracker, (batch.steps - 1) // length + 1, length, layout.loop_options
        )
        return build_results(state, False, lambda final, best: (compute_costs(final), compute_costs(best)))

    def run_all() -> Restarts:
        indices = jnp.arange(-(-restart_count // batch_size) * batch_size, dtype=np.uint32).reshape(-1, batch_size)
        results = jax.tree.map(
            lambda leaf: jax.lax.collapse(leaf, 0, 2)[:restart_count], jax.lax.map(run_batch, indices)
        )
        final, best = (rows.reshape(-1, *layout.solution_shape) for rows in (results.solutions, results.best_solutions))
        # The selection turns −0 into 0. XLA would remove an addition of 0.
        values, best_values = (jnp.where(c == 0, 0, layout.sign * c) for c in (results.costs, results.best_costs))
        return Restarts(final, values, ~jnp.isnan(values), best, best_values)

    # On a CPU, another batch axis would overflow the cache, and add operations that a fused loop does not support.
    return call_without_derivative(run_all, _DERIVATIVE_MESSAGE, is_sequential=layout.is_on_cpu)


def _make_plan(network: Network, problem: Problem, restart_count: int, dtype: np.dtype) -> planning.Plan:
    """Return a plan for one core or accelerator. Raise an `InputError` if a batch or the result exceeds its memory."""
    local_devices, neuron_count = devices.get_local_devices()[:1], network.neuron_count(problem)
    workload = planning.Workload.from_network(network, restart_count, neuron_count, dtype, "xla")
    batch_size = planning.choose_batch_size(local_devices, workload, is_reproducible=True)
    plan = planning.Plan(local_devices, 1 if network.serial else batch_size)
    subject = f"A network of {neuron_count:,} neurons (n = {problem.n:,})"
    planning.check_batch_memory(plan, workload._replace(trajectory_count=1), subject, "Use a smaller problem.")
    byte_count = restart_count * RestartResults.get_restart_bytes(problem.n * dtype.itemsize)
    devices.check_memory(f"The result of {restart_count:,} restarts", byte_count, "Use fewer restarts.", plan.device)
    return plan


def _check_problem(problem: object) -> None:
    if not isinstance(problem, Problem):
        hint = "Use a class such as jn.TSP, and jax.vmap for several problems."
        raise InputError(f"`problem` must be one problem, but has type {type(problem).__name__}. {hint}")
    if isinstance(problem, ConvexProgram):
        hint = "Its verdict is verified on the host. Use jn.convex.solution inside jit, vmap or grad."
        raise InputError(f"`problem` must not be a ConvexProgram for `run_restarts`. {hint}")


def _as_restart_count(restarts: int) -> int:
    if is_traced(restarts):
        raise InputError("`restarts` sets the shape of the result and must be static, but is traced.")
    return as_count("restarts", restarts)


def _as_step_count(steps: ArrayLike) -> Array | np.int32:
    """Validate `steps`. Only the type of a traced value is known, so one below 1 counts as 1."""
    if not is_traced(steps):
        return np.int32(as_count("steps", steps))
    if jnp.ndim(steps) or not jnp.issubdtype(jnp.result_type(steps), jnp.integer):
        raise InputError(f"`steps` must be an integer scalar, but is {jax.typeof(steps)}.")
    return jnp.maximum(cast(Array, steps), 1).astype(np.int32)

"""`tune`: the assembly of its search and its result."""

import contextlib
import time
import warnings
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import optax  # type: ignore[import-untyped]
from jax.typing import DTypeLike

from jaxnet.backend import devices, distributed
from jaxnet.backend.scopes import use_call_scope
from jaxnet.core.network import Network
from jaxnet.core.problem import Problem
from jaxnet.core.update_orders import check_update
from jaxnet.engine.jobs import RunOptions
from jaxnet.engine.plan import KernelName, get_device_setting, get_kernel_setting
from jaxnet.engine.run_control import InterruptibleRunner, RunControl
from jaxnet.io.serialization import saved_files
from jaxnet.io.serialization.digests import compute_value_digest
from jaxnet.presets import as_network
from jaxnet.solving.arguments import References
from jaxnet.tuning import arguments
from jaxnet.tuning.budget import choose_budget
from jaxnet.tuning.comparison import compare_networks, is_improvement
from jaxnet.tuning.evaluation import (
    Loss,
    TrialRunner,
    TrialSettings,
    TuningCase,
    TuningInterrupted,
    check_loss,
    create_cases,
)
from jaxnet.tuning.objectives import BestOf, CustomObjective, GroupFunction
from jaxnet.tuning.parameter_names import as_parameter_names
from jaxnet.tuning.parameter_transform import ParameterTransform
from jaxnet.tuning.result import Tuned
from jaxnet.tuning.search import OptimizationLoop
from jaxnet.validation import as_count, as_finite_float


@distributed.propagate_errors()
@use_call_scope()
def tune(
    network: Network | str,
    problems: Problem | Sequence[Problem],
    params: Sequence[str] | str,
    *,
    objective: str | BestOf | GroupFunction = "mean",
    reference: References = None,
    group_size: int = 16,
    starts: int | None = None,
    steps: int | None = None,
    updates: int | None = None,
    restarts: int | None = None,
    validation: Problem | Sequence[Problem] | None = None,
    optimizer: optax.GradientTransformation | None = None,
    gradient: str = "smoothed",
    spread: float = 0.5,
    loss: Loss | None = None,
    bounds: Mapping[str, tuple[float, float]] | None = None,
    seed: int = 0,
    update: str = "synchronous",
    dtype: DTypeLike | None = None,
    kernel: KernelName | None = None,
    progress: bool | None = None,
) -> Tuned:
    """Optimize the parameters `params` of `network` on `problems` by stochastic gradient descent.

    The default gradient estimator is antithetic evolution strategies, with covariance adaptation as in CMA-ES.
    `gradient="exact"` is backpropagation through the run. A `RuntimeWarning` is issued if every loss was NaN or
    infinite, or if `updates` is None and the parameters did not converge. `update`, `dtype`, `kernel` and `progress`
    are as for `solve`.

    Args:
        network: A network, or the name of a preset.
        problems: A problem, or a list of problems of any sizes. Their optima need not be known.
        params: Names from `network.settings()`, which may include "steps". All scalars of a schedule, an array or a
            submodule are tuned. "all" stands for every float parameter except the couplings of the neurons and a
            decay rate of 0, and for "steps" too if the objective is "time_to_solution" and `steps` is None.
        objective: "mean", "success_rate", "time_to_solution", `BestOf(count)`, or a function to minimize that maps a
            `RestartGroup` to a number.
        reference: The value that defines success and gaps: one number, one for each training problem and then each
            validation problem, or a dict by problem name. The default is the best value seen on that problem so far.
        group_size: The number of restarts that a function in `objective` receives.
        starts: The number of initial points, including `network`, of which successive halving keeps one. The default
            is the number of problems in an update, which is one for every 64 `restarts` and at most 8. It is 1 if
            "exact", or with fewer than 20 `updates`.
        steps: The number of steps of each restart, or its initial value. The default is the network's.
        updates: The number of optimizer updates. By default, up to five cycles of 80 run until the parameters converge.
            For an objective of the best restarts, cycles of short runs may precede them.
        restarts: The number of restarts in each update, over all problems. The default is 128 if "exact", 1024 if
            "steps" is tuned for "time_to_solution", and otherwise the largest of 512, 4·`BestOf.count` and
            2·`group_size`.
        validation: Held-out problems on which the loss must also decrease. The optimizer does not use them.
        optimizer: An Optax optimizer. The default is Adam with a cosine decay.
        gradient: "smoothed" for evolution strategies, which also work for chaotic or discrete networks, or "exact".
        spread: The initial standard deviation of the noise for "smoothed", relative to each parameter.
        loss: A JAX function `f(t, state, x, data)` of a restart's final state, whose mean replaces the default loss.
        bounds: A `(low, high)` pair by parameter name. Other parameters keep their declared range, or else their sign.
        seed: The seed of the initial states, of the network's noise and of the parameter noise.

    Returns:
        The tuned network if a paired comparison on held-out initial states favors it, and otherwise the initial one.
    """
    start_time, network = time.perf_counter(), as_network(network)
    check_update(network, update)
    goal = arguments.as_compatible_objective(objective, group_size, gradient, loss)
    sets, bounds = arguments.as_problem_sets(problems, validation, loss), arguments.as_bounds(bounds)
    references, spread = arguments.get_references(reference, sets), as_finite_float("spread", spread, positive=True)
    steps = None if steps is None else as_count("steps", steps)
    names, initial = as_parameter_names(network, params, goal.counts_steps, steps is not None), network
    if "steps" in names:
        initial = arguments.set_initial_steps(network, sets["training"][0], steps, gradient)
        steps = initial.steps
    transform = ParameterTransform(initial, names, bounds)
    budget = choose_budget(goal, names, gradient, updates, restarts, starts)
    default_dtype = next(filter(None, (problem.dtype for problem in sets["training"])), None)
    # A custom loss may read a state that still changes after its solution has converged, so it disables early stopping.
    options = RunOptions.from_arguments(default_dtype if dtype is None else dtype, seed, update, loss is None, kernel)
    settings: dict[str, object] = {
        "params": list(transform.initial_values),
        "steps": steps,
        "updates": budget.update_count,
        "restarts": budget.restarts,
        "gradient": gradient,
        "spread": spread,
        "objective": goal.name,
        "reference": references,
        "starts": budget.start_count,
        "bounds": {name: tuple(map(float, pair)) for name, pair in bounds.items()},
        "seed": options.seed,
        "update": update,
        "dtype": options.dtype.name,
        "loss": "default" if loss is None else getattr(loss, "__name__", type(loss).__name__),
        "optimizer": "default" if optimizer is None else "the caller's",
        **{name: compute_value_digest(members) for name, members in sets.items()},
    }
    distributed.check_arguments_match(lambda: compute_value_digest((network, settings)))
    total_restarts = budget.update_count * budget.restarts
    trials = TrialSettings(options, goal, budget.trial_restarts, budget.trial_count, total_restarts, steps, loss)
    cases = {name: create_cases(transform, sets[name], references[name], trials) for name in sets}
    if loss is not None:
        check_loss(loss, cases["training"][0])
    interruptible = InterruptibleRunner(progress)
    control = interruptible.create_control(sign=None)
    loop = OptimizationLoop(transform, cases["training"], budget, gradient, spread, options, control)

    def run_tuning() -> Tuned:
        unconverged: dict[str, str] | None = None
        with devices.use_device(options.dtype, devices.get_host_device()), contextlib.suppress(TuningInterrupted):
            unconverged = loop.run(optimizer)
        point, is_default_loss = loop.paths[0].point, loss is None and not isinstance(goal, CustomObjective)
        final_runner = TrialRunner(options, RunControl())  # a new control, so that it also runs after Ctrl-C
        comparisons = {name: compare_networks(final_runner, transform, point, cases[name]) for name in cases}
        improved = all(is_improvement(comparison, is_default_loss) for comparison in comparisons.values())
        candidate = transform.build_network(point)
        candidate = candidate if "steps" in names else candidate.replace(steps=steps or network.steps)
        final = comparisons["training"].after
        is_usable = bool(np.isfinite(final.loss) and (not is_default_loss or final.valid_rate))
        return Tuned(
            network=candidate if improved else network,
            given=network,
            improved=improved,
            comparisons=comparisons,
            history={name: np.array(entries) for name, entries in loop.history.items()},
            network_steps=loop.runner.step_count,
            seconds=time.perf_counter() - start_time,
            stopped_by="interrupt" if unconverged is None else None,
            settings=settings | _describe_execution(case for members in cases.values() for case in members),
            converged=None if unconverged is None else not unconverged and is_usable,
            unconverged=unconverged or {},
            candidate=candidate,
        )

    result = interruptible.run(run_tuning)
    if not result.has_finite_loss or (updates is None and result.unconverged):
        warnings.warn(f"tune: {'; '.join(result.describe_outcome())}.", RuntimeWarning, stacklevel=4)
    return result


def _describe_execution(cases: Iterable[TuningCase]) -> dict[str, object]:
    """Return the entries of `Tuned.settings` for the devices, libraries and kernels with which `cases` ran."""
    runners = {case.runner for case in cases}
    return {
        "device": get_device_setting(runner.plan for runner in runners),
        **saved_files.get_library_versions(),
        "kernel": get_kernel_setting({runner.kernel for runner in runners}),
    }

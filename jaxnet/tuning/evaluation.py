"""Evaluation of a network's loss at many trial values of its parameters, on all cores, devices and hosts."""

import collections
import functools
import inspect
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, ScalarLike

from jaxnet.backend import devices, distributed
from jaxnet.backend.compilation import CompiledFunction
from jaxnet.backend.scopes import isolate_trace
from jaxnet.core.arrays import AnyArray, cast_floats
from jaxnet.core.custom_data import unwrap_data
from jaxnet.core.network import Data, Network, Outputs, State, StateWithOutputs
from jaxnet.core.network_flags import stretch_anneal
from jaxnet.core.parameters import replace_leaves
from jaxnet.core.problem import CustomEncoding, Problem
from jaxnet.core.starts import create_example_state
from jaxnet.core.steppers import RunContext
from jaxnet.engine.batch import Batch, SweptValues, get_batch_size, take_trajectories
from jaxnet.engine.executor import Executor
from jaxnet.engine.jobs import Job, RunOptions, group_into_batches
from jaxnet.engine.parameter_batch import ProblemGroup, group_problems
from jaxnet.engine.plan import CPU_MIN_BATCH_SIZE
from jaxnet.engine.restarts import BatchResult, RestartRunner
from jaxnet.engine.run_control import RunControl
from jaxnet.engine.summaries import summarize_jobs
from jaxnet.tuning.losses import Scorer, TrialResult, compute_violation
from jaxnet.tuning.objectives import CustomObjective, Objective
from jaxnet.tuning.parameter_transform import ParameterTransform, split_steps
from jaxnet.validation import InputError

type Minibatch = Sequence[tuple[TuningCase, np.ndarray]]  # the problems of one update, each with its restart indices
type Loss = Callable[[Array, State, Outputs, Data], ScalarLike]  # f(t, state, x, data) at the end of one restart

FIRST_HELD_OUT_INDEX = 2**31  # the optimizer's updates use only restart indices below this
MIN_TRIAL_RESTARTS = 64
_MAX_SMALL_NEURON_COUNT = 512
_UNMIXED_BATCH_SIZE = 16  # where all restarts of a batch must have the same parameter values


class TuningInterrupted(Exception):
    """Ctrl-C stopped the trials before all had finished."""


class TuningCase:
    """The problem `index` of `problems`, prepared for trials. Each `group_size` restarts share parameter values."""

    def __init__(
        self, problems: ProblemGroup, index: int, runner: RestartRunner, loss: Loss | None, scorer: Scorer
    ) -> None:
        self.problems, self.index, self.runner, self.loss, self.scorer = problems, index, runner, loss, scorer
        self.instance = problems.instances[index]
        self.group_size = math.lcm(1 if problems.can_mix else runner.plan.group_size, scorer.objective.group_size)

    @functools.cached_property
    def stretched_network(self) -> Network:
        """The network whose anneal ends in a shortened run where it does in a full one."""
        return stretch_anneal(self.problems.network, self.problems.steps)


class TrialSettings(NamedTuple):
    """What all trials of a call measure. An update has `trial_count` trials of `trial_restarts` restarts."""

    options: RunOptions
    objective: Objective
    trial_restarts: int
    trial_count: int
    total_restarts: int
    steps: int | None = None
    loss: Loss | None = None


class TuningTrial(NamedTuple):
    """Restarts on one problem. Each has its parameters on the last axis of `values`, and its own initial state."""

    case: TuningCase
    values: SweptValues
    restart_indices: Int[np.ndarray, " restarts"]


class _TrialPart(NamedTuple):
    """The restarts `rows` of the trial with the index `trial`. They fit in a batch, and have equal `steps`."""

    trial: int
    rows: Int[np.ndarray, " restarts"]
    steps: int


def create_cases(
    transform: ParameterTransform,
    problems: Sequence[Problem],
    references: Sequence[float | None],
    settings: TrialSettings,
) -> list[TuningCase]:
    """Return a case for each of `problems`, on which success means reaching its entry of `references`."""
    options, objective, trial_restarts, trial_count, total_restarts, steps, loss = settings
    samples, _ = split_steps(transform.compute_values(np.outer([-0.1, 0.1], np.ones(transform.size))))
    cases: dict[int, TuningCase] = {}
    ready_count = -(-trial_restarts * trial_count // len(problems))
    for group in group_problems(transform.network, problems, [options] * len(problems), steps, samples, ready_count):
        group = group if samples else group._replace(can_mix=True)
        size = trial_restarts + trial_restarts % 2
        if devices.is_cpu(group.local_devices[0]):  # larger batches would leave cores unused, or overflow their caches
            size = MIN_TRIAL_RESTARTS if group.neuron_count <= _MAX_SMALL_NEURON_COUNT else 2 * CPU_MIN_BATCH_SIZE
        if transform.max_steps:  # the two halves of a trial differ in their steps
            size = size if 2 * size <= trial_restarts else size // 2
        size, problem_count = (size, trial_count) if group.can_mix else (_UNMIXED_BATCH_SIZE, 1)
        runner = group.create_runner(size, problem_count, group.can_mix, total_restarts)
        for index, instance in group.instances.items():
            max_steps = transform.max_steps or group.steps
            scorer = Scorer(instance.problem, instance.data, objective, bool(loss), references[index], max_steps)
            cases[index] = TuningCase(group, index, runner, loss, scorer)
    return [cases[index] for index in range(len(problems))]


class TrialRunner:
    """Runs trials in parallel, and accumulates the network steps of their restarts in `step_count`."""

    def __init__(self, options: RunOptions, control: RunControl) -> None:
        self.options, self.control, self.step_count = options, control, 0

    def run(self, trials: Sequence[TuningTrial], run_fraction: float = 1.0) -> list[TrialResult]:
        """Return the result of each of `trials`, which are split and combined into the engine's batches.

        Each restart runs `run_fraction` of its steps, over which its anneal is stretched.
        """
        by_runner: dict[tuple[RestartRunner, int], list[_TrialPart]] = collections.defaultdict(list)
        for index, (case, values, restart_indices) in enumerate(trials):
            full_steps = split_steps(values, case.problems.steps)[1]
            steps = np.broadcast_to(np.ceil(run_fraction * full_steps).astype(int), len(restart_indices))
            for step_count in np.unique(steps).tolist():
                rows, size = np.flatnonzero(steps == step_count), case.runner.plan.group_size
                parts = [_TrialPart(index, rows[i : i + size], step_count) for i in range(0, len(rows), size)]
                by_runner[case.runner, step_count] += parts
        batches = [batch for key, parts in by_runner.items() for batch in group_into_batches(parts, key[0].plan)]

        def run_batch(parts: Sequence[_TrialPart], device: jax.Device) -> list[list[list[float]]] | None:
            case = trials[parts[0].trial].case
            network = case.stretched_network if run_fraction < 1 else case.problems.network
            jobs = [_create_job(trials[part.trial], part, network) for part in parts]
            measure = functools.partial(_measure_restarts, case, device)
            summaries = summarize_jobs(case.runner, jobs, device, self.control, measure)
            return [[a.tolist() for a in (s.costs, s.best_costs, s.steps, s.measured)] for s in summaries] or None

        results = self.map_tasks(run_batch, batches, [trials[parts[0].trial].case for parts in batches])
        by_trial = collections.defaultdict(list)
        for part, columns in zip(itertools.chain(*batches), itertools.chain(*results), strict=True):
            by_trial[part.trial].append((part.rows, *columns))
        merged = []
        for index in range(len(trials)):
            rows, *arrays = map(np.concatenate, zip(*by_trial[index], strict=True))
            merged.append(TrialResult._make(array[np.argsort(rows)] for array in arrays))
        self.step_count += sum(int(result.steps.sum()) for result in merged)
        return merged

    def compare_points(
        self, values: SweptValues, minibatch: Minibatch, run_fraction: float = 1.0
    ) -> list[tuple[TuningCase, list[TrialResult]]]:
        """Run each set of parameters on the last axis of `values` on `minibatch`, from the same initial states."""
        count, trials = get_batch_size(values), []
        for case, indices in minibatch:
            indices = np.resize(indices, case.group_size * -(-len(indices) // case.group_size))
            repeated = take_trajectories(values, np.arange(count).repeat(len(indices)))
            trials.append(TuningTrial(case, repeated, np.tile(indices, count)))
        results = self.run(trials, run_fraction)
        return [(trial.case, result.split(count)) for trial, result in zip(trials, results, strict=True)]

    def map_tasks[Task, Json](
        self, function: Callable[[Task, jax.Device], Json | None], tasks: Sequence[Task], cases: Sequence[TuningCase]
    ) -> list[Json]:
        """Return `function(task, device)` for all `tasks` on every host. `tasks[i]` runs on a device of `cases[i]`.

        Hosts exchange the results as JSON. A result of None marks an interrupted task, and raises `TuningInterrupted`.
        """

        def run_local_tasks() -> list[tuple[int, Json | None]]:
            by_devices = collections.defaultdict(list)
            results: list[tuple[int, Json | None]] = []
            for index in distributed.get_local_tasks(range(len(tasks))):
                by_devices[cases[index].problems.local_devices].append(index)
            for local_devices, indices in by_devices.items():
                with Executor(local_devices, self.options.dtype, self.control) as executor:
                    results += zip(indices, executor.map(function, [tasks[index] for index in indices]), strict=True)
            return results

        by_host = distributed.gather_results(run_local_tasks)
        results = {index: result for pairs in by_host for index, result in pairs if result is not None}
        if len(results) < len(tasks):
            raise TuningInterrupted
        return [results[index] for index in range(len(tasks))]


def _create_job(trial: TuningTrial, part: _TrialPart, network: Network) -> Job:
    problems, indices = trial.case.problems, trial.restart_indices[part.rows]
    values = take_trajectories(split_steps(trial.values)[0], part.rows)
    if not problems.can_mix:
        network = replace_leaves(network, take_trajectories(values, 0))
    instance, swept = problems.get_instance(trial.case.index, network), values if problems.can_mix else None
    return Job(instance, network, len(indices), part.steps, indices=indices, swept=swept)


def _measure_restarts(case: TuningCase, device: jax.Device, result: BatchResult) -> AnyArray:
    """Return `TrialResult.measurements` for a finished batch."""
    if isinstance(case.scorer.objective, CustomObjective):
        return result.results.solutions
    x = result.final_state.x
    if case.loss:
        arguments = case.loss, result.batch, result.final_state
        return CompiledFunction(_compute_custom_losses, device, *arguments)(*arguments)
    if getattr(x, "ndim", 0) != 3 or x.shape[0] != x.shape[1] or isinstance(result.batch.data, CustomEncoding):
        return np.zeros(len(result.results.steps))
    if not devices.is_cpu(device):
        return CompiledFunction(compute_violation, device, x)(x)
    with np.errstate(all="ignore"):
        return compute_violation(np.asarray(x))


def check_loss(loss: Loss, case: TuningCase) -> None:
    """Raise an `InputError` unless `loss` takes four arguments, is traceable on `case`, and returns a real scalar."""

    def compute_initial_loss(network: Network, data: Data) -> Array:
        run, state = RunContext(network, data, 1), create_example_state(network, data)
        return jnp.asarray(
            loss(run.get_network_and_time(0, state)[1], *run.attach_outputs(0, state), unwrap_data(data))
        )

    try:
        inspect.signature(loss).bind(*range(4))
    except TypeError:
        raise InputError(f"`loss` must be a function f(t, state, x, data), but is {loss!r:.60}.") from None
    dtype = case.problems.options.dtype
    with devices.use_device(dtype, case.problems.local_devices[0]):
        try:
            arguments = cast_floats((case.problems.network, case.instance.data), dtype)
            value = eqx.filter_eval_shape(isolate_trace()(compute_initial_loss), *arguments)
        except jax.errors.JAXTypeError as error:
            raise InputError("`loss` must be traceable by JAX. Use `jax.numpy`, and `jnp.where` for `if`.") from error
    if value.shape or value.dtype.kind == "c":
        actual = f"{value.dtype} of shape {value.shape}"
        raise InputError(f"`loss` must return a real scalar, but returns {actual}. Sum over the neurons.")


def _compute_custom_losses(loss: Loss, batch: Batch, final: StateWithOutputs) -> Float[Array, " batch"]:
    def compute_loss(run: RunContext, final: StateWithOutputs) -> ScalarLike:
        return loss(run.get_network_and_time(run.steps, final.state)[1], *final, unwrap_data(run.data))

    return batch._replace(is_vmapped=True).map_trajectories(compute_loss, final)

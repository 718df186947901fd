"""One problem of a `solve` call: its settings, its plan, and the `Result` of running it."""

import math
from collections.abc import Callable
from typing import NamedTuple, TypedDict

import jax
import numpy as np
from jaxtyping import PyTree

from jaxnet.backend import devices
from jaxnet.backend.devices import check_memory
from jaxnet.core.capabilities import SupportsReheat, SupportsVariableLength
from jaxnet.core.network import Data, Network, State
from jaxnet.core.problem import Problem
from jaxnet.core.schedules import has_schedules
from jaxnet.engine import plan as planning
from jaxnet.engine.executor import get_parallelism
from jaxnet.engine.jobs import RunOptions
from jaxnet.engine.restarts import RestartRunner
from jaxnet.engine.results import STATUS_NAMES, RestartResults
from jaxnet.engine.run_control import RunControl
from jaxnet.problems.binary.problem import BinaryProblem
from jaxnet.problems.spin.problem import SpinProblem
from jaxnet.problems.tsp.problem import TSP
from jaxnet.solving.driver import Candidate, Reduction
from jaxnet.solving.result import Result, as_result_value

type Settings = dict[str, PyTree]  # entries of `Result.settings`
type TaskSolver = Callable[[Task, RunControl], Result]

# The size of a network for each second of the time limit, above which each core runs one restart and not a batch.
_MAX_NEURONS_PER_SECOND, _MAX_WORK_PER_SECOND = 3e4, 4e5
_MAX_BATCHED_DEGREE = 128  # the mean number of a bit's couplings, above which a search runs the smallest batches
_MIN_PLANNED_SECONDS = 0.1  # a shorter limit changes no plan, so that small problems compile no further batch size


class Task(NamedTuple):
    """One problem with the arguments of `solve` that apply to it. `restarts` is None in a planned search."""

    problem: Problem
    network: Network
    options: RunOptions
    local_devices: tuple[jax.Device, ...]
    restarts: int | None
    steps: int | None
    init: State
    start: np.ndarray | None
    reference: float | None
    has_default_network: bool
    sufficient_steps: float = math.inf  # finite for the first phase of a two-phase search
    reduction: Reduction | None = None
    setup_seconds: float = 0.0  # that `solve` took to inspect the problem, which count toward the time limit

    @property
    def allows_reheating(self) -> bool:
        """Whether the search may warm-start restarts from earlier solutions."""
        is_unconstrained = self.restarts is None and self.init is None and not self.options.quantities
        return is_unconstrained and isinstance(self.network, SupportsReheat)

    @property
    def allows_shortening(self) -> bool:
        """Whether a search that reheats may also run fewer steps than the network's default."""
        return self.allows_reheating and not (self.steps or self.network.steps)

    @property
    def has_variable_length(self) -> bool:
        """Whether the search may choose the number of steps, over which the network's schedule then scales."""
        is_unconstrained = not (self.steps or self.network.steps or self.options.quantities) and self.init is None
        is_allowed = isinstance(self.network, SupportsVariableLength) and self.network.allows_variable_length
        is_annealer = is_allowed or isinstance(self.problem, SpinProblem)
        return is_unconstrained and is_annealer and has_schedules(self.network)

    @property
    def is_default_search(self) -> bool:
        """Whether the network, the restarts and the steps are all left to an annealing search."""
        return self.has_default_network and self.restarts is None and self.has_variable_length

    @property
    def is_default_spin_search(self) -> bool:
        return self.is_default_search and isinstance(self.problem, SpinProblem)

    @property
    def is_on_cpu(self) -> bool:
        return devices.is_cpu(self.local_devices[0])

    @property
    def uses_cpu_kernels(self) -> bool:
        """Whether the task runs on a CPU, and does not interpret a GPU kernel there."""
        return self.is_on_cpu and self.options.kernel != "pallas"

    @property
    def runs_single_restarts(self) -> bool:
        """Whether a first phase of matrix products has one restart for each core, which meets a target soonest."""
        return self.uses_cpu_kernels and self.options.target is not None

    def get_workload(self) -> planning.Workload:
        neuron_count = self.network.neuron_count(self.problem)
        count, options = self.restarts or planning.SEARCH_BATCH_SIZE, self.options
        return planning.Workload.from_network(self.network, count, neuron_count, options.dtype, options.kernel)

    def has_slow_batches(self, time_limit: float | None) -> bool:
        """Return whether a planned search on a CPU could run only a few steps of full batches within `time_limit`."""
        if time_limit is None or self.restarts is not None or not self.is_on_cpu:
            return False
        if not isinstance(self.problem, SpinProblem | BinaryProblem):
            return False
        neuron_count, seconds = self.network.neuron_count(self.problem), max(time_limit, _MIN_PLANNED_SECONDS)
        work = neuron_count * self.problem.work_per_neuron
        return neuron_count > _MAX_NEURONS_PER_SECOND * seconds or work > _MAX_WORK_PER_SECOND * seconds

    def make_plan(self, time_limit: float | None = None) -> planning.Plan:
        return planning.Plan(self.local_devices, self._choose_batch_size(time_limit))

    def _choose_batch_size(self, time_limit: float | None) -> int:
        local_devices, workload = self.local_devices, self.get_workload()
        if self.network.serial:  # a batch of 4 only amortizes the dispatch overhead of a small problem
            is_small = self.problem.n <= 300 and (self.restarts or math.inf) > 2 * get_parallelism(local_devices)
            return 4 if is_small else 1
        if self.restarts is not None:
            return planning.choose_batch_size(local_devices, workload)
        small_size = self._choose_small_batch_size(time_limit) if self.is_on_cpu else None
        return small_size or planning.choose_search_batch_size(local_devices, workload, self.allows_reheating)

    def _choose_small_batch_size(self, time_limit: float | None) -> int | None:
        """Return the batch size of a planned search on a CPU if the engine's default is too large, or else None."""
        problem, sweeps = self.problem, self.network.sweeps
        is_first_phase = math.isfinite(self.sufficient_steps)
        if self.has_slow_batches(time_limit) or (is_first_phase and self.runs_single_restarts and not sweeps):
            return 1
        if is_first_phase:
            return planning.CPU_MIN_BATCH_SIZE
        # With dense couplings, one restart's flip makes a sweep update a long gradient of its entire batch.
        is_dense = (
            isinstance(problem, BinaryProblem) and sweeps and problem.model.W.nnz > _MAX_BATCHED_DEGREE * problem.n
        )
        return planning.CPU_MIN_BATCH_SIZE if is_dense else None

    def check_memory(self) -> None:
        """Raise an `InputError` if the network's data and batches would not fit in memory."""
        plan, workload = self.make_plan(), self.get_workload()
        subject = f"A network of {workload.element_count:,} neurons (n = {self.problem.n:,})"
        hint = "Use a smaller problem."
        if isinstance(self.problem, TSP) and not self.network.serial:
            hint = "This network has n² neurons for n cities. Omit `network` to use the move network, which has n."
        batch_bytes = planning.check_batch_memory(plan, workload, subject, hint)
        check_memory(subject, workload.element_count * 8 * 6 + (batch_bytes if plan.is_on_cpu else 0), hint)


class SearchResult(NamedTuple):
    """The restarts that a search retained, and the counts of all that it ran."""

    results: RestartResults
    history: dict[str, PyTree]
    steps: int = 0  # of a restart that is not reheated
    restart_count: int = 0
    reheated_count: int = 0


class Timing(TypedDict):
    """The fields of `Result` that describe the duration of a run."""

    stopped_by: str | None
    seconds: float
    compile_seconds: float


def describe_options(
    options: RunOptions, device: jax.Device, restarts: int | None, init: State, time_limit: float | None
) -> Settings:
    """Return the entries of `Result.settings` that every kind of problem has."""
    return {
        "restarts": restarts,
        "seed": options.seed,
        "init": init,
        "update": options.update,
        "dtype": options.dtype.name,
        "time_limit": time_limit,
        "target": None,
        "early_stop": options.early_stop,
        "record": [name for name, _ in options.quantities],
        "record_every": options.record_every,
        "device": device.device_kind,
        "kernel": "xla",
        "jax": jax.__version__,
    }


def describe_runner(runner: RestartRunner, network: Network) -> Settings:
    """Return the entries of `Result.settings` that the plan and the runner chose."""
    order = planning.choose_order(network, runner.plan.device, runner.options.kernel)
    return {
        **({} if order is None else {"order": order}),
        "early_stop": runner.tracker_config.early_stop,
        "check_every": runner.tracker_config.check_every,
        "width": runner.plan.batch_size,
        "workers": runner.plan.parallelism,
        "device": runner.plan.device.device_kind,
        "kernel": runner.kernel,
    }


def get_timing(control: RunControl) -> Timing:
    return {"stopped_by": control.stopped_by, "seconds": control.seconds, "compile_seconds": control.compile_seconds}


def build_result(
    task: Task, search: SearchResult, best: Candidate | None, timing: Timing, settings: Settings, data: Data = None
) -> Result:
    """Convert costs to values, and assemble the `Result`. `settings` override those of the task."""
    sign, target, results = task.problem.sign, task.options.target, search.results
    requested = describe_options(task.options, task.local_devices[0], task.restarts, task.init, None)
    requested |= {"target": target and sign * target, "reference": task.reference, "start": task.start}
    fields: dict[str, PyTree] = best._asdict() if best else dict.fromkeys(Candidate._fields) | {"value": math.nan}
    if best:
        # An accelerator sums in a different order than the problem's `evaluate`.
        value = sign * (best.value if task.is_on_cpu else task.problem.compute_costs(best.solution))
        fields["value"] = as_result_value(task.problem, value)
        if best.solution.dtype == np.int8:  # which would overflow in the user's s @ s
            fields["solution"] = best.solution.astype(np.int64)
        fields["solution"] = task.problem.unflatten_solutions(fields["solution"])
    return Result(
        solutions=task.problem.unflatten_solutions(results.solutions),
        values=sign * results.costs + 0.0,
        best_solutions=task.problem.unflatten_solutions(results.best_solutions),
        best_values=sign * results.best_costs + 0.0,
        status=STATUS_NAMES[results.status_codes],
        steps=results.steps,
        history=search.history,
        **fields,
        problem=task.problem,
        network=task.network,
        **timing,
        restarts_run=search.restart_count,
        reheated=search.reheated_count,
        scale=float(getattr(data, "scale", 1)),
        settings=requested | settings | {"steps": search.steps},
    )


def build_direct_result(task: Task, control: RunControl, best: Candidate | None) -> Result:
    """Return a result with the solution `best` and no restarts."""
    search = SearchResult(RestartResults.allocate(0, task.problem.n), {})
    return build_result(task, search, best, get_timing(control), {})

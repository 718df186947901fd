"""`solve`: run a network's restarts on a problem."""

import functools
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypedDict, Unpack, cast, overload

import jax
from jax.typing import DTypeLike
from numpy.typing import ArrayLike

from jaxnet import presets
from jaxnet.backend import devices
from jaxnet.backend.scopes import use_call_scope
from jaxnet.core.arrays import as_dtype
from jaxnet.core.network import Network, State
from jaxnet.core.problem import Problem
from jaxnet.core.recording import RecordArgument, as_recorded_quantities
from jaxnet.engine import plan as planning
from jaxnet.engine.jobs import RunOptions
from jaxnet.engine.run_control import InterruptibleRunner
from jaxnet.presets import as_network
from jaxnet.solving import arguments
from jaxnet.solving.dispatch import solve_tasks
from jaxnet.solving.local_search import check_polish, polish_results
from jaxnet.solving.result import ProgramResult, Result
from jaxnet.solving.tasks import Task, describe_options
from jaxnet.validation import as_count, as_finite_float

if TYPE_CHECKING:  # convex programs are slow to import
    from jaxnet.problems.convex.program import ConvexProgram

_POLISH_FRACTION = 0.2  # of the time limit


class _SolveKeywords(TypedDict, total=False):
    """The keyword arguments of `solve`, for its overloads."""

    restarts: int | None
    steps: int | None
    seed: int
    init: State
    start: ArrayLike | None
    polish: bool
    update: str
    dtype: DTypeLike | None
    time_limit: float | None
    target: float | Sequence[float] | None
    reference: float | Sequence[float] | None
    early_stop: bool
    check_every: int | None
    scale: float | str | None
    tolerance: float | None
    record: RecordArgument
    record_every: int
    kernel: planning.KernelName | None
    progress: bool | None


type _Network = Network | str | None


@overload
def solve(problem: ConvexProgram, network: _Network = None, **options: Unpack[_SolveKeywords]) -> ProgramResult: ...
@overload
def solve(problem: Problem, network: _Network = None, **options: Unpack[_SolveKeywords]) -> Result: ...
@overload
def solve(
    problem: Sequence[ConvexProgram], network: _Network = None, **options: Unpack[_SolveKeywords]
) -> list[ProgramResult]: ...
@overload
def solve(problem: Sequence[Problem], network: _Network = None, **options: Unpack[_SolveKeywords]) -> list[Result]: ...
@use_call_scope()
def solve(
    problem: Problem | Sequence[Problem],
    network: Network | str | None = None,
    *,
    restarts: int | None = None,
    steps: int | None = None,
    seed: int = 0,
    init: State = None,
    start: ArrayLike | None = None,
    polish: bool = False,
    update: str = "synchronous",
    dtype: DTypeLike | None = None,
    time_limit: float | None = None,
    target: float | Sequence[float] | None = None,
    reference: float | Sequence[float] | None = None,
    early_stop: bool = True,
    check_every: int | None = None,
    scale: float | str | None = None,
    tolerance: float | None = None,
    record: RecordArgument = None,
    record_every: int = 1,
    kernel: planning.KernelName | None = None,
    progress: bool | None = None,
) -> Result | Sequence[Result]:
    """Solve a problem, or each of a list of problems. Ctrl-C stops the run and returns the best solution so far.

    Args:
        problem: A problem or a list of problems.
        network: A network or a preset's name. The default depends on the problem, and scales itself to it.
        restarts: The exact number of independent restarts. By default the search is planned: it fills the time limit
            if there is one, and may warm-start later restarts from the best solutions so far.
        steps: The number of steps of each restart. The default is the network's.
        seed: Restart i draws its initial state from `fold_in(key(seed), i)`.
        init: One state, a stack of states with the restart axis first, or a function from a key to a state. If one
            state holds a random seed or key, every restart but the first gets a new one.
            On a spin problem, a binary problem or a user's problem, it may also be a solution, or a stack of them.
        start: A solution to improve. Except for a tour or a QAP, it may also be a stack of solutions. The result is
            never worse.
        polish: Whether to run local search from the best solutions at the end.
        update: "synchronous", "block" (even positions, then odd ones) or "serial" (one neuron at a time).
        dtype: float32 or float64. The default is JAX's, and float64 for a `Function`. JAX's settings do not change.
        time_limit: The time for the entire call in seconds, including set-up and polishing but not compilation.
        target: The run stops at the first solution whose value is at least this good.
        reference: A value for the gap and, if `restarts` is given, the success rate. The search does not use it.
        early_stop: Whether each restart stops once it has converged.
        check_every: The number of steps between checks for a better solution and for convergence.
        scale: The factor on the distances, for networks whose published settings assume the unit square, or
            "spacing", as in `TourEnergy`.
        tolerance: The relative accuracy at which a convex program counts as solved. The default is 1e-10.
        record: "energy", "outputs", "state", "value", a list of these, or a dict of functions `f(t, state, x, data)`.
        record_every: The number of steps between records.
        kernel: "pallas" for a persistent GPU kernel, which a CPU interprets, or "xla". The default is "pallas" on a
            GPU wherever a kernel is eligible.
        progress: Whether to show a progress bar. By default, long runs show one in a terminal or notebook.

    Returns:
        A `Result`, or a `ProgramResult` for a convex program. A list of problems gives a list of results.
    """
    problems = arguments.as_problems(problem)
    restarts = None if restarts is None else as_count("restarts", restarts)
    steps = None if steps is None else as_count("steps", steps)
    time_limit = None if time_limit is None else as_finite_float("time_limit", time_limit, positive=True)
    options = RunOptions.from_arguments(dtype, seed, update, early_stop, kernel)
    quantities, record_every = as_recorded_quantities(record), as_count("record_every", record_every)
    options = options._replace(quantities=quantities, record_every=record_every)
    targets = arguments.broadcast_to_problems("target", target, len(problems))
    references = arguments.broadcast_to_problems("reference", reference, len(problems))
    if problems and problems[0].is_convex_program:
        from jaxnet.solving.convex.driver import ProgramRequest, assign_devices, solve_programs

        unused = {"target": target, "scale": scale, "check_every": check_every, "record": record, "start": start}
        arguments.check_omitted(unused | {"update": None if update == "synchronous" else update}, "a convex program")
        programs = cast("list[ConvexProgram]", problems)
        network = as_network(network) if network else None
        request = assign_devices(programs, ProgramRequest(network, tolerance, restarts, steps, init, options), dtype)
        common = describe_options(request.options, request.local_devices[0], restarts, init, time_limit)
        settings = [common | {"tolerance": tolerance, "reference": value} for value in references]
        runner = InterruptibleRunner(progress)
        control = runner.create_control(time_limit)
        program_results = runner.run(lambda: solve_programs(programs, request, control, settings))
        return program_results[0] if isinstance(problem, Problem) else program_results
    arguments.check_omitted({"tolerance": tolerance}, "a problem that is not a convex program")
    for member in problems if polish else ():
        check_polish(member)
    get_network = functools.cache(lambda name: arguments.configure_network(name or network, update, scale, check_every))
    needs_grid = update != "synchronous" or init is not None or kernel == "pallas"
    tasks: list[Task] = []
    devices_by_workload: dict[planning.Workload, tuple[jax.Device, ...]] = {}
    devices.get_local_devices()  # starts JAX, which counts toward no time limit
    for member, target, reference in zip(problems, targets, references, strict=True):
        start_time = time.perf_counter()
        selected = get_network(presets.get_default_name(member, needs_grid=needs_grid) if network is None else None)
        task_dtype = as_dtype(member.dtype) if dtype is None and member.dtype else options.dtype
        task_options = options._replace(target=target and member.sign * target, dtype=task_dtype)
        solution = arguments.as_start_solution(start, member, selected, init)
        task = Task(member, selected, task_options, (), restarts, steps, init, solution, reference, network is None)
        if (workload := task.get_workload()) not in devices_by_workload:
            devices_by_workload[workload] = planning.choose_devices(workload)
            task._replace(local_devices=devices_by_workload[workload]).check_memory()
        setup_seconds = time.perf_counter() - start_time
        tasks.append(task._replace(local_devices=devices_by_workload[workload], setup_seconds=setup_seconds))
    results = solve_tasks(tasks, time_limit and time_limit * (1 - polish * _POLISH_FRACTION), progress)
    results = polish_results(results, solve, time_limit) if polish else results
    return results[0] if isinstance(problem, Problem) else results

"""The host driver for convex programs. It groups them by shape, and runs each group in batches on the executor."""

import collections
import functools
from collections.abc import Hashable
from typing import NamedTuple

import equinox as eqx
import jax
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import PyTree

from jaxnet.backend import devices
from jaxnet.core.arrays import as_dtype
from jaxnet.core.network import Network
from jaxnet.core.starts import count_states, seed_to_key_data
from jaxnet.engine import plan as planning
from jaxnet.engine.executor import Executor, get_parallelism
from jaxnet.engine.jobs import RunOptions
from jaxnet.engine.run_control import RunControl
from jaxnet.networks.convex.douglas_rachford import DouglasRachford
from jaxnet.networks.convex.learned_metric import LearnedMetric
from jaxnet.problems.convex.program import ConvexProgram
from jaxnet.solving.convex.runner import NetworkRunner, RunStart, map_over_batches
from jaxnet.solving.convex.verification import VerifiedRuns, Verifier
from jaxnet.solving.result import VERDICT_DESCRIPTIONS, VERDICTS_WITH_SOLUTION, Origin, ProgramResult
from jaxnet.solving.tasks import get_timing
from jaxnet.validation import InputError

type _Leaves = list[PyTree]  # a flattened program

_VERDICT_RANKS = {verdict: rank for rank, verdict in enumerate(VERDICT_DESCRIPTIONS)}
_MAX_TASK_BYTES = 2**24  # for one square float64 matrix per run
_MAX_FALLBACK_VARIABLES = 500  # real variables


class ProgramRequest(NamedTuple):
    """The arguments of `solve` that all programs share, and the devices. None selects a default."""

    network: Network | None
    tolerance: float | None
    restarts: int | None
    steps: int | None
    init: object
    options: RunOptions
    local_devices: tuple[jax.Device, ...] = ()


def assign_devices(programs: list[ConvexProgram], request: ProgramRequest, dtype: DTypeLike | None) -> ProgramRequest:
    """Return `request` with devices for `programs`, and with `dtype` or else float64 if the devices support it."""
    options = request.options
    if options.kernel == "pallas":
        raise InputError("kernel='pallas' cannot run this call, because no kernel covers convex programs. Omit it.")
    entry_count = max(program.neuron_count for program in programs) ** 2
    # A matrix entry costs far less than a neuron, which is the unit of a workload.
    workload = planning.Workload(len(programs) * (request.restarts or 1), entry_count / 16, options.dtype)
    local_devices = planning.choose_devices(workload)
    precision = as_dtype(dtype or (np.float64 if devices.has_float64(local_devices[0]) else np.float32))
    return request._replace(options=options._replace(dtype=precision), local_devices=local_devices)


def solve_programs(
    programs: list[ConvexProgram], request: ProgramRequest, control: RunControl, settings: list[dict[str, object]]
) -> list[ProgramResult]:
    """Solve each group of equally shaped `programs`. `settings` holds the `Result.settings` of each program."""
    control.work_planned = len(programs) * (request.restarts or 1)
    results: dict[int, ProgramResult] = {}
    for pending in _group_by_shape(programs):
        example = programs[next(iter(pending))]
        # A program without a strictly feasible point may have no multipliers, which `LearnedMetric` does not need.
        uses_splitting = request.network is None and example.is_structured
        has_fallback = uses_splitting and not request.steps and example.neuron_count <= _MAX_FALLBACK_VARIABLES
        for is_fallback in (False, True) if has_fallback else (False,):
            network = request.network or (DouglasRachford() if uses_splitting and not is_fallback else LearnedMetric())
            network = network.replace(**({} if request.tolerance is None else {"tolerance": request.tolerance}))
            solver = _GroupSolver(example, network, request, control, is_fallback)
            for index, runs in zip(pending, solver.solve(list(pending.values())), strict=True):
                if not is_fallback or runs.status[0] not in ("unconverged", "not run"):
                    results[index] = _build_result(programs[index], network, runs, control, settings[index])
            pending = {index: leaves for index, leaves in pending.items() if results[index].verdict == "unconverged"}
            if not pending or control.should_stop():
                break
    return [results[index] for index in range(len(programs))]


def _group_by_shape(programs: list[ConvexProgram]) -> list[dict[int, _Leaves]]:
    """Group the programs that can share a compilation. Each group maps indices in `programs` to their leaves."""
    groups: dict[Hashable, dict[int, _Leaves]] = collections.defaultdict(dict)
    for index, program in enumerate(programs):
        leaves, structure = jax.tree.flatten(program)
        shapes = tuple([(leaf.shape, leaf.dtype) if hasattr(leaf, "dtype") else leaf for leaf in leaves])
        groups[structure, shapes][index] = leaves
    return list(groups.values())


class _GroupSolver:
    """Runs and verifies programs that have the shapes of `example`. A run is one restart of one program."""

    def __init__(
        self, example: ConvexProgram, network: Network, request: ProgramRequest, control: RunControl, is_fallback: bool
    ) -> None:
        self._network, self._request, self._control, self._example = network, request, control, example
        self._runners: dict[jax.Device, NetworkRunner] = {}
        self._verifier = Verifier(example, network, request.steps, request.options.dtype, control, is_fallback)
        self._points, self._restarts = None, request.restarts or 1
        if request.init is not None:
            points = example.space.embed(example.as_points("init", request.init))
            self._restarts = self._restarts if points.ndim == 1 else count_states("init", points, request.restarts)
            self._points = np.broadcast_to(points.astype(request.options.dtype), (self._restarts, example.space.size))
        self._structure = jax.tree.structure(example)
        hint = "The networks for convex programs hold dense matrices, so use fewer variables."
        devices.check_memory(f"A program of {example.n:,} variables", 100 * example.neuron_count**2, hint)

    def solve(self, programs: list[_Leaves]) -> list[VerifiedRuns]:
        """Return the verified restarts of each program."""
        request, run_count, size = self._request, len(programs) * self._restarts, self._example.neuron_count
        batch_size = planning.choose_program_batch_size(request.local_devices, run_count, size)
        batch_count = -(-run_count // batch_size)
        # A task verifies several batches at once, which amortizes NumPy's overhead. Each worker still gets two tasks.
        max_batches = _MAX_TASK_BYTES // (8 * size**2 * batch_size)
        batches_per_task = min(batch_count // (2 * get_parallelism(request.local_devices)), max_batches)
        padded_indices = np.arange(batch_count * batch_size)
        tasks = np.split(padded_indices, padded_indices[:: batch_size * max(batches_per_task, 1)][1:])

        def compile_on_device(device: jax.Device) -> None:
            stacked, starts = self._stack_inputs(programs, padded_indices[:batch_size] % run_count)
            settings = request.steps, request.options.dtype, device
            self._runners[device] = NetworkRunner(self._network, self._example, stacked, starts, *settings)
            self._verifier.compile(stacked, batch_size, device)

        def run_task(run_indices: np.ndarray, device: jax.Device) -> VerifiedRuns:
            stacked, starts = self._stack_inputs(programs, run_indices % run_count)
            is_padding = run_indices >= run_count
            run_batch = functools.partial(self._runners[device].run, control=self._control)
            output = map_over_batches(run_batch, batch_size, stacked, starts, is_padding)
            runs = self._verifier.verify(stacked, output, is_padding, device)
            self._control.work_done += (~is_padding).sum()
            return runs

        with Executor(request.local_devices, request.options.dtype, self._control) as executor:
            with self._control.exclude_compilation():
                executor.run_concurrently([(device, compile_on_device) for device in executor.get_devices(len(tasks))])
            task_results = executor.map(run_task, tasks, required_count=len(tasks))
        fields = [np.concatenate(parts)[:run_count] for parts in zip(*filter(None, task_results), strict=True)]
        by_program = [field.reshape(len(programs), self._restarts, *field.shape[1:]) for field in fields]
        return [VerifiedRuns._make(arrays) for arrays in zip(*by_program, strict=True)]

    def _stack_inputs(self, programs: list[_Leaves], run_indices: np.ndarray) -> tuple[ConvexProgram, RunStart]:
        """Return the programs and the starts of the runs at `run_indices`, stacked along a leading axis."""
        program_indices, restart_indices = np.divmod(run_indices, self._restarts)
        columns = zip(*(programs[index] for index in program_indices), strict=True)
        stacked = [np.array(column) if eqx.is_array(column[0]) else column[0] for column in columns]
        seeds = np.tile(seed_to_key_data(self._request.options.seed), (len(run_indices), 1))
        points = None if self._points is None else self._points[restart_indices]
        return jax.tree.unflatten(self._structure, stacked), RunStart(seeds, restart_indices.astype(np.uint32), points)


def _build_result(
    program: ConvexProgram, network: Network, runs: VerifiedRuns, control: RunControl, settings: dict[str, object]
) -> ProgramResult:
    """Return the result of one program. Its best restart is chosen by verdict, then violation, then value."""
    status, values, violations = runs.status.tolist(), runs.values.tolist(), runs.violations.tolist()

    def get_sort_key(i: int) -> tuple[float, ...]:
        return _VERDICT_RANKS[status[i]], 0 if status[i] == "solved" else round(violations[i], 6), values[i]

    best = min(range(len(status)), key=get_sort_key) if len(status) > 1 else 0
    has_solution, refinement = status[best] in VERDICTS_WITH_SOLUTION, runs.refinements.item(best) or None
    return ProgramResult(
        solutions=runs.solutions,
        values=runs.values,
        best_solutions=runs.solutions,
        best_values=runs.values,
        status=runs.status,
        steps=runs.steps,
        history={},
        problem=program,
        network=network,
        solution=runs.solutions[best] if has_solution else None,
        value=values[best],
        origin=Origin.FINAL if has_solution else None,
        restart=best,
        outputs=None,
        **get_timing(control),
        restarts_run=len(status) - status.count("not run"),
        reheated=0,
        scale=1.0,
        settings=settings | {"restarts": len(status), "steps": int(runs.steps[best])},
        verdict=status[best],
        violation=violations[best],
        violations=runs.violations,
        refinement=refinement,
        unpolished_solution=runs.network_solutions[best] if refinement and has_solution else None,
        unpolished_value=runs.network_values.item(best) if refinement and has_solution else None,
    )

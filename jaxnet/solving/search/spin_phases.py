"""The networks that the default search runs on a spin problem, in order."""

import dataclasses
from typing import cast

import numpy as np

from jaxnet import presets
from jaxnet.core.network import Network
from jaxnet.core.schedules import Quenched
from jaxnet.engine.run_control import RunControl
from jaxnet.networks.discrete_hopfield import DiscreteHopfield
from jaxnet.networks.fixed_point_bifurcation import FixedPointBifurcation, get_byte_couplings
from jaxnet.networks.simulated_bifurcation import SimulatedBifurcation
from jaxnet.problems.spin.problem import SpinProblem
from jaxnet.solving.result import Result, get_best_result
from jaxnet.solving.tasks import Task, TaskSolver, get_timing

_MAX_SINGLE_PHASE_VARIABLE_COUNT = 500  # smaller problems are annealed before another network has compiled
_START_TEMPERATURE, _START_STEPS = Quenched(0.3, 0.13), 200  # of the local annealing around the spins of `start`
_MAX_RECOMBINATION_DEGREE = 8  # up to this mean degree, recombining independent restarts gains more than resampling
_MAX_WIDE_FRACTION = 0.05  # of the spins of a population, whose fields may exceed a byte
_MIN_WEAK_WEIGHT_RATIO = 1 / 30  # below it, `annealed_hopfield` cools further


def solve_in_phases(task: Task, control: RunControl, solve_next: TaskSolver) -> Result:
    """Return the best result of the phases of `task`. The first phase runs even if no time is left."""
    results: list[Result] = []
    for phase in get_phases(task, control.time_limit):
        if not (results and control.should_stop()):
            results.append(solve_next(phase, control))
    return dataclasses.replace(get_best_result(results), **get_timing(control)) if len(results) > 1 else results[0]


def get_phases(task: Task, time_limit: float | None = None) -> list[Task]:
    """Return the searches to run for `task`. All but the last do not gain from longer runs."""
    if not task.is_default_spin_search:
        return [task]
    problem, check_every, phases = cast("SpinProblem", task.problem), task.network.check_every, []
    if task.start is not None:  # the default initial temperature would erase most of the start
        network: Network = presets.annealed_hopfield(temperature=_START_TEMPERATURE, check_every=check_every)
        phases.append(task._replace(network=network, sufficient_steps=_START_STEPS))
    if problem.n <= _MAX_SINGLE_PHASE_VARIABLE_COUNT:
        return [*phases, task]
    if task.reduction is None and problem.is_dense_glass:
        # On random dense couplings, this network approaches the optimum many times sooner.
        is_fixed_point = task.runs_single_restarts and get_byte_couplings(problem) is not None
        network_type = FixedPointBifurcation if is_fixed_point else SimulatedBifurcation
        network = network_type(form="ballistic", check_every=check_every)
        # With a target, a CPU runs one restart in place of 16, so that it can take more steps in the same time.
        steps = 4 * problem.n if task.runs_single_restarts else problem.n // 2
        return [*phases, task._replace(network=network, sufficient_steps=steps), task]
    if not task.has_slow_batches(time_limit) and _is_suited_to_population(task, problem):
        task = task._replace(network=presets.population_annealing(check_every=check_every))
    return [*phases, task]


def _is_suited_to_population(task: Task, problem: SpinProblem) -> bool:
    """Return whether `task` runs the default network on a CPU, and `problem` has small integer fields."""
    is_default = isinstance(task.network, DiscreteHopfield) and task.network.relative  # a presolver may set another
    if not (is_default and task.uses_cpu_kernels):
        return False
    if problem.density * problem.n > np.iinfo(np.int8).max:
        return False
    encoding = problem.encode(prefer_sparse=True)
    if encoding.thresholds.dtype.kind == "f" or encoding.weak_weight_ratio < _MIN_WEAK_WEIGHT_RATIO:
        return False
    data = presets.population_annealing().prepare(problem)
    has_high_degree = np.count_nonzero(data.weights.weights) > _MAX_RECOMBINATION_DEGREE * problem.n
    return bool(has_high_degree and data.wide_count <= _MAX_WIDE_FRACTION * problem.n)

"""Local search from the best solutions of a result."""

import dataclasses
import itertools
from collections.abc import Callable

import jax
import numpy as np

from jaxnet.backend import devices
from jaxnet.backend.compilation import CompiledFunction
from jaxnet.backend.precision import use_float64
from jaxnet.core.network import Network, State
from jaxnet.core.problem import Problem
from jaxnet.engine.run_control import RunControl, as_time_limit
from jaxnet.networks.discrete_hopfield import DiscreteHopfield
from jaxnet.networks.metropolis import MetropolisNetwork
from jaxnet.networks.multiplier import MultiplierNetwork
from jaxnet.networks.permutation.move import MoveNetwork
from jaxnet.networks.permutation.refractory import RefractoryNetwork
from jaxnet.networks.permutation.swap import SwapNetwork
from jaxnet.problems.binary.problem import BinaryProblem
from jaxnet.problems.box_encoding import BoxEncoding, intersect_bounds
from jaxnet.problems.function import Function
from jaxnet.problems.permutation import PermutationProblem
from jaxnet.problems.qap import QAP
from jaxnet.problems.spin.problem import SpinProblem
from jaxnet.solving import warm_starts
from jaxnet.solving.result import Result, as_result_value
from jaxnet.validation import InputError

_MAX_START_COUNT = 16
_MAX_VARIABLES_PER_SECOND = 10_000  # of the time for polishing; a larger problem is polished from one solution
_MIN_SECONDS = 0.05  # for polishing, so that a small problem reaches a local optimum under any time limit
_SWEEP_COUNT = 10
_MAX_POLISH_RADIUS = 1e4  # of one descent on a function, relative to max(|x|, 1)
_MAX_RANDOM_ROUNDS = 4  # random moves can improve a solution almost indefinitely
_MULTIPLIER_TEMPERATURE = 0.01  # near the end of the default schedule


def check_polish(problem: Problem) -> None:
    """Raise an `InputError` if the solutions of `problem` cannot be polished, before any search has run."""
    if problem.is_custom:
        warm_starts.check_invertible("polish", problem)
    elif not isinstance(problem, Function | SpinProblem | PermutationProblem | BinaryProblem):
        raise InputError(f"`polish` must be False for {type(problem).__name__}, which has no local search.")


def polish_results(results: list[Result], solve: Callable[..., Result], time_limit: float | None) -> list[Result]:
    """Polish each of `results`, within an equal fraction of what their searches have left of `time_limit`."""
    seconds = None
    if time_limit is not None and results:
        seconds = max((time_limit - sum(result.seconds for result in results)) / len(results), _MIN_SECONDS)
        for result in results:
            result.settings["time_limit"] = time_limit / len(results)
    polished: list[Result] = []
    for result in results:
        polished.append(_polish_result(result, solve, RunControl(seconds)))
        if polished[-1].stopped_by == "interrupt":
            break
    return polished + results[len(polished) :]


def _polish_result(result: Result, solve: Callable[..., Result], control: RunControl) -> Result:
    """Run local search from the best distinct solutions of `result`, and return it with the best local optimum."""
    if result.solution is None or result.stopped_by == "interrupt":
        return result
    problem = result.problem
    _, distinct = np.unique(problem.sign * result.best_values, return_index=True)
    distinct = distinct[~np.isnan(result.best_values[distinct])]
    solutions = np.concatenate([result.solution[None], result.best_solutions[distinct]])[:_MAX_START_COUNT]
    solutions = solutions.reshape(len(solutions), -1)
    if control.time_limit is not None and problem.n > _MAX_VARIABLES_PER_SECOND * control.time_limit:
        solutions = solutions[:1]
    costs = np.append(problem.sign * result.value, problem.sign * result.best_values[distinct])[: len(solutions)]
    has_random_moves = problem.is_custom or isinstance(problem, BinaryProblem)
    for _ in range(_MAX_RANDOM_ROUNDS) if has_random_moves else itertools.count():
        if control.should_stop() or not result.restarts_run:  # without a restart, no network has been set up
            break
        if isinstance(problem, Function):
            descended = np.array([_minimize_function(problem, point, control) for point in solutions])
        else:
            network, init = _create_descent_network(problem, solutions, control)
            steps = None if has_random_moves else _SWEEP_COUNT
            time_limit = as_time_limit(control.seconds_left)
            run = solve(
                problem, network, init=init, steps=steps, dtype=np.float64, time_limit=time_limit, progress=False
            )
            control.compile_seconds += run.compile_seconds
            descended = run.solutions.reshape(solutions.shape)
            if run.stopped_by == "interrupt":
                control.stop("interrupt")
                result = dataclasses.replace(result, stopped_by="interrupt")
        new_costs = problem.compute_costs(descended) if isinstance(problem, Function) else problem.sign * run.values
        is_better = new_costs < costs - 1e-13 * abs(costs)
        if not is_better.any():
            break
        solutions, costs = np.where(is_better[:, None], descended, solutions), np.where(is_better, new_costs, costs)
    return dataclasses.replace(
        result,
        solution=problem.unflatten_solutions(solutions[costs.argmin()]),
        value=as_result_value(problem, problem.sign * costs.min()),
        unpolished_solution=result.solution,
        unpolished_value=result.value,
        seconds=result.seconds + control.seconds,
        compile_seconds=result.compile_seconds + control.compile_seconds,
        settings=result.settings | {"polish": True},
    )


def _create_descent_network(problem: Problem, solutions: np.ndarray, control: RunControl) -> tuple[Network, State]:
    """Return a network whose solution can only improve, and its initial states at `solutions`."""
    if isinstance(problem, SpinProblem):
        return DiscreteHopfield(), np.where(solutions > 0, 1, -1)
    if problem.is_custom or isinstance(problem, BinaryProblem):
        cold_multipliers = MultiplierNetwork(temperature=_MULTIPLIER_TEMPERATURE, progress=1)
        descent = MetropolisNetwork(temperature=0) if problem.is_custom else cold_multipliers
        with use_float64(), control.exclude_compilation():
            warm_start = warm_starts.create_warm_start("polish", solutions, problem, descent, descent.prepare(problem))
            return descent, warm_start.build_states(len(solutions), seed=0)
    network: RefractoryNetwork = (SwapNetwork if isinstance(problem, QAP) else MoveNetwork)(temperature=0)
    data = network.prepare(problem)
    return network, network.build_state(solutions, np.zeros((len(solutions), *data.neurons)), data)


def _minimize_function(problem: Function, point: np.ndarray, control: RunControl) -> np.ndarray:
    """Minimize from `point` by L-BFGS-B, with the bounds, or their part near `point`, scaled to the unit box."""

    def check_deadline(_: np.ndarray) -> None:
        if control.should_stop():
            raise StopIteration

    if control.should_stop():
        return point
    bounds = intersect_bounds(problem.bounds, point, _MAX_POLISH_RADIUS * np.clip(abs(point), 1, 1e300))
    with use_float64(devices.get_host_device()) as device:
        with control.exclude_compilation():
            from scipy.optimize import minimize

            problem = problem if (bounds == problem.bounds).all() else Function(problem.f, bounds)
            arguments = (box := problem.encode()), np.asarray(problem.spread)
            compiled = CompiledFunction(_compute_cost_and_gradient, device, np.zeros(problem.n), *arguments)
            compiled.compile()
        options = {"jac": True, "bounds": [(0, 1)] * problem.n, "method": "L-BFGS-B", "tol": 1e-15}
        objective = compiled.bind_trailing_arguments(*arguments)
        minimum = minimize(objective, box.to_outputs(point), callback=check_deadline, **options)
    return box.decode_on_host(minimum.x)


def _compute_cost_and_gradient(x: jax.Array, box: BoxEncoding, spread: jax.Array) -> tuple[jax.Array, jax.Array]:
    return jax.value_and_grad(lambda x: box.compute_cost(box.decode(x)) / spread)(x)

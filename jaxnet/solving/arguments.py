"""Validation and conversion of the arguments of `solve`."""

from collections.abc import Mapping, Sequence
from typing import cast

import numpy as np
from numpy.typing import ArrayLike

from jaxnet.core import starts
from jaxnet.core.arrays import is_traced
from jaxnet.core.capabilities import SupportsReheat
from jaxnet.core.labels import check_no_labels_or_mask
from jaxnet.core.network import Data, Network, State
from jaxnet.core.problem import Problem
from jaxnet.core.update_orders import check_update
from jaxnet.presets import as_network
from jaxnet.problems.permutation import PermutationProblem, is_permutation
from jaxnet.problems.qap import orient_solution
from jaxnet.solving import warm_starts
from jaxnet.solving.result import Result
from jaxnet.solving.start_solutions import as_solutions, find_solutions_in_init
from jaxnet.validation import InputError, as_finite_float, check_choice

type References = float | Sequence[float | None] | Mapping[str, float | None] | None


def as_problems(problem: object) -> list[Problem]:
    """Return one problem or a list of problems as a list, with their caches refreshed."""
    problems: list[Problem] = list(problem) if isinstance(problem, list | tuple) else [cast("Problem", problem)]
    for member in problems:
        if not isinstance(member, Problem):
            raise InputError(
                f"`problem` must be a problem or a list of problems, but has type {type(member).__name__}. Use "
                "jn.load(file), or wrap your data: jn.TSP, jn.QAP, jn.MaxCut, jn.QUBO, jn.Ising or jn.Function."
            )
    if len({member.is_convex_program for member in problems}) > 1:
        raise InputError("The list mixes convex programs with other problems. Call `solve` once for each kind.")
    if is_traced(problems[:1]):
        hint = "Use jn.run_restarts or jn.rollout there, or jn.convex.solution for a convex program."
        raise InputError(f"`solve` cannot run inside jit, vmap or grad. {hint}")
    return [member.refresh_cache() for member in problems]


def check_omitted(arguments: Mapping[str, object], problem_kind: str) -> None:
    """Raise an `InputError` for the first of `arguments` that is not None."""
    for name, value in arguments.items():
        if value is not None:
            hint = " Use jn.simulate to record a run." if name == "record" else ""
            raise InputError(f"`{name}` does not apply to {problem_kind} and must be omitted, but is {value!r}.{hint}")


def configure_network(network: object, update: str, scale: float | str | None, check_every: int | None) -> Network:
    """Return the network with `scale` and `check_every` applied, after checking that it supports `update`."""
    network = as_network(network)
    if scale is not None and "scale" not in network.settings():
        hint = "Only the published tour presets have a scale."
        raise InputError(f"`scale` does not apply to {type(network).__name__}, but is {scale}. {hint}")
    changes = {name: value for name, value in {"scale": scale, "check_every": check_every}.items() if value is not None}
    network = network.replace(**changes) if changes else network
    check_update(network, update)
    return network


def as_start_solution(start: ArrayLike | None, problem: Problem, network: Network, init: State) -> np.ndarray | None:
    """Validate `start`, and return a flat solution. Except for a permutation, it may also be a stack of them."""
    if start is None:
        return None
    if init is not None:
        raise InputError("`init` and `start` both set the initial state. Pass only one of them.")
    if isinstance(start, Result):
        raise InputError("`start` must be a solution, but is a Result. Pass its `solution`.")
    if (solutions := as_solutions("start", start, problem)) is not None:
        return solutions
    if not (isinstance(problem, PermutationProblem) and isinstance(network, SupportsReheat)):
        hint = "Use `init`."
        if isinstance(problem, PermutationProblem):
            hint = f"A TSP or a QAP requires a network with `reheat`, such as the default. {hint}"
        raise InputError(f"`start` does not apply to {type(problem).__name__} with {type(network).__name__}. {hint}")
    check_no_labels_or_mask("start", start)
    order = np.asarray(orient_solution(problem, start))
    if order.shape != (problem.n,) or order.dtype.kind not in "iu" or not is_permutation(order):
        actual = repr(start)[:60]
        hint = " Omit the return to the first city." if order.shape == (problem.n + 1,) else ""
        raise InputError(f"`start` must list the integers 0 to {problem.n - 1}, each once, but is {actual}.{hint}")
    return order.astype(np.int32)


def broadcast_to_problems(name: str, values: float | Sequence[float | None] | None, count: int) -> list[float | None]:
    """Return one finite float or None for each of `count` problems, from a single value or a sequence."""
    check_no_labels_or_mask(name, values)
    sequence = cast("Sequence[float]", values)
    items = [values] * count if values is None or np.ndim(sequence) == 0 else list(sequence)
    if len(items) != count:
        raise InputError(f"`{name}` must be one number, or one for each of the {count} problems, but has {len(items)}.")
    return [None if item is None else as_finite_float(name, item) for item in items]


def as_references(reference: References, labels: Sequence[str]) -> list[float | None]:
    """Return the reference value, or None, for each of the problems that have `labels`."""
    if not isinstance(reference, Mapping):
        return broadcast_to_problems("reference", reference, len(labels))
    values: dict[str, float | None] = dict.fromkeys(labels)
    for key, value in reference.items():
        check_choice("problem in `reference`", label := str(key), values)
        if (count := labels.count(label)) > 1:
            raise InputError(f"`reference` must be a list, since {count} problems are named {label!r}, but is a dict.")
        values[label] = None if value is None else as_finite_float(f"The `reference` of {label!r}", value)
    return [values[label] for label in labels]


def resolve_init(
    init: State, problem: Problem, network: Network, data: Data, restarts: int | None, seed: int
) -> tuple[State, int | None]:
    """Return `init` as None, a sampler or a stack of states, and the number of restarts that it implies."""
    if init is None:
        return None, restarts
    expected_shapes = starts.get_state_shapes(network, data)
    if callable(init):
        starts.check_sampler("init", init, expected_shapes, network)
        return init, restarts
    if (solutions := find_solutions_in_init(init, problem, network, expected_shapes)) is not None:
        count = (restarts or 1) if solutions.ndim == 1 else starts.count_states("init", solutions, restarts)
        return warm_starts.create_warm_start("init", solutions, problem, network, data).build_states(count, seed), count
    states, is_single = starts.as_initial_states("init", starts.as_state(init), expected_shapes, network)
    if not is_single:
        return states, starts.count_states("init", states, restarts)
    count = restarts or 1
    return starts.broadcast_initial_state(network, data, states, count, starts.seed_to_key_data(seed)), count

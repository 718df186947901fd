"""The validation of the arguments of `tune` that define what it optimizes, and on which problems."""

from collections.abc import Mapping

import numpy as np

from jaxnet.core.network import Network
from jaxnet.core.network_flags import stretch_anneal
from jaxnet.core.problem import Problem
from jaxnet.problems.convex.program import ConvexProgram
from jaxnet.solving.arguments import References, as_problems, as_references
from jaxnet.tuning.evaluation import Loss
from jaxnet.tuning.objectives import BestOf, GroupFunction, Objective, as_objective
from jaxnet.validation import InputError, check_choice

type ProblemSets = dict[str, list[Problem]]  # "training", and "validation" if there are such problems


def as_problem_sets(problems: object, validation: object, loss: Loss | None) -> ProblemSets:
    """Validate `problems` and `validation`, on which `loss` is minimized."""
    sets = {"training": _as_problem_set("problems", problems)}
    sets |= {} if validation is None else {"validation": _as_problem_set("validation", validation)}
    if loss is None and any(isinstance(problem, ConvexProgram) for members in sets.values() for problem in members):
        raise InputError("`loss` is required to tune on a ConvexProgram, since the default ignores its constraints.")
    return sets


def as_compatible_objective(
    objective: str | BestOf | GroupFunction, group_size: int, gradient: str, loss: Loss | None
) -> Objective:
    """Validate `objective`, and check that it supports `gradient` and `loss`."""
    check_choice("gradient", gradient, ("smoothed", "exact"))
    goal = as_objective(objective, group_size)
    if gradient == "exact" and objective != "mean":
        hint = "Omit `gradient`: the default estimator needs no derivative."
        raise InputError(f"`objective` must be 'mean' if `gradient` is 'exact', but is {goal.name}. {hint}")
    if loss is not None and not goal.accepts_custom_loss:
        raise InputError(f"`loss` must be None if `objective` is {goal.name}, which reads the decoded solutions.")
    return goal


def as_bounds(bounds: Mapping[str, tuple[float, float]] | None) -> Mapping[str, tuple[float, float]]:
    """Return `bounds` as a mapping. `ParameterTransform` validates its entries."""
    if not isinstance(bounds, Mapping | None):
        raise InputError(f"`bounds` must be a dict from names to (low, high) pairs, but is {bounds!r:.60}.")
    return bounds or {}


def set_initial_steps(network: Network, problem: Problem, steps: int | None, gradient: str) -> Network:
    """Return `network` with the initial value of a tuned `steps`, and with its anneal stretched over any run."""
    if gradient == "exact":
        raise InputError("`params` must not contain 'steps' if `gradient` is 'exact', since it has no derivative.")
    steps = steps or network.default_steps(network.prepare(problem))
    return stretch_anneal(network.replace(steps=steps), steps)


def get_references(reference: References, sets: ProblemSets) -> dict[str, list[float | None]]:
    """Return the reference of each problem in `sets`. A list of values may omit the validation problems."""
    problems, count = [problem for members in sets.values() for problem in members], len(sets["training"])
    if np.shape(np.asarray(reference, object)) == (count,):
        problems = problems[:count]
    values = as_references(reference, [problem.name for problem in problems])
    return {"training": values[:count], "validation": values[count:] or [None] * len(sets.get("validation", ()))}


def _as_problem_set(name: str, problems: object) -> list[Problem]:
    if not (members := as_problems(problems)):
        raise InputError(f"`{name}` must contain at least one problem, but is empty.")
    return members

"""The validated arguments of a study, and the plan, layout, settings and digests that follow from them."""

import dataclasses
import functools
from typing import NamedTuple

from jaxnet.backend import devices
from jaxnet.core.network import Network
from jaxnet.core.problem import Problem
from jaxnet.core.tolerances import SuccessCriterion
from jaxnet.engine.jobs import RunOptions
from jaxnet.engine.plan import get_device_setting
from jaxnet.io.serialization import saved_files
from jaxnet.io.serialization.digests import compute_code_digest, compute_value_digest
from jaxnet.problems.spin.problem import SpinProblem
from jaxnet.studies.layout import StudyLayout
from jaxnet.studies.shards import StudyPlan


class StudyProblem(NamedTuple):
    """A problem with the arguments that may differ between the problems of a study."""

    problem: Problem
    options: RunOptions
    reference: float | None  # a value, not a cost


@dataclasses.dataclass(frozen=True, eq=False)
class StudyDefinition:
    """The arguments of `study` that determine its table. The keys of `networks` and `problems` are their labels."""

    networks: dict[str, Network]
    problems: dict[str, StudyProblem]
    grid: dict[str, list[float]]
    restarts: int
    repeats: int
    steps: int | None
    stretch: bool

    @functools.cached_property
    def plan(self) -> StudyPlan:
        problems, options, _ = zip(*self.problems.values(), strict=True)
        arguments = self.grid, self.restarts, self.repeats, self.steps, self.stretch
        return StudyPlan(self.networks, problems, options, *arguments)

    @functools.cached_property
    def layout(self) -> StudyLayout:
        signs = [item.problem.sign for item in self.problems.values()]
        criteria = [
            None if value is None else tuple(SuccessCriterion.from_user_cost(problem, problem.sign * value))
            for problem, _, value in self.problems.values()
        ]
        labels = list(self.networks), list(self.problems)
        sizes = [int(item.problem.n) for item in self.problems.values()]
        return StudyLayout(*labels, signs, criteria, self.grid, self.restarts, self.repeats, sizes)

    @functools.cached_property
    def settings(self) -> dict[str, object]:
        """The arguments as plain values, with the networks and the problems replaced by digests."""
        problems, options, references = zip(*self.problems.values(), strict=True)
        # The names of variables affect no row of the table.
        unnamed = [problem.with_names(None) if isinstance(problem, SpinProblem) else problem for problem in problems]
        return {
            "networks": compute_value_digest(self.networks),
            "problems": compute_value_digest(dict(zip(self.problems, unnamed, strict=True))),
            "grid": list(map(list, self.grid.items())),
            "restarts": self.restarts,
            "repeats": self.repeats,
            "steps": self.steps,
            "stretch": self.stretch,
            "reference": list(references),
            "seed": options[0].seed,
            "update": options[0].update,
            "dtype": sorted({problem_options.dtype.name for problem_options in options}),
            "early_stop": options[0].early_stop,
            "platform": devices.get_default_device().platform,
            "kernel": options[0].kernel,
        }

    @functools.cached_property
    def environment(self) -> dict[str, str]:
        """The kind of device and the library versions."""
        device = get_device_setting(group.runner.plan for group in self.plan.groups)
        return {"device": device} | saved_files.get_library_versions()

    @functools.cached_property
    def digests(self) -> dict[str, str]:
        """Digests of the inputs that are not arguments: the user's code, and the step count of each series."""
        codes, step_counts = [], []
        for (_, problem), group in self.plan.series.items():
            with devices.use_device(group.runner.options.dtype, group.runner.plan.device):
                codes.append(compute_code_digest(group.problems.network, group.problems.instances[problem].data))
            step_counts.append(group.problems.steps)
        return {"code": compute_value_digest(codes), "step_counts": compute_value_digest(step_counts)}

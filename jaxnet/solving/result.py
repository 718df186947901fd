"""The results of `solve`."""

import collections
import dataclasses
import enum
from collections.abc import Hashable, Iterable

import numpy as np
from jaxtyping import Bool, Float, Int, PyTree, Shaped

from jaxnet.core.network import Network
from jaxnet.core.problem import Problem, get_names
from jaxnet.core.tolerances import SuccessCriterion
from jaxnet.engine.results import Status
from jaxnet.formatting import escape_control_characters, format_value
from jaxnet.problems.tsp.problem import TSP

VERDICT_DESCRIPTIONS = {  # for convex programs, from best to worst
    "solved": "",
    "finished": "this network has no optimality test",
    "unconverged": "no verdict passed its check; increase `steps` or `time_limit`",
    "not run": "the call stopped before it started",
    "infeasible": "no point satisfies all constraints",
    "inconsistent": "the equalities contradict each other",
    "unbounded": "f decreases without bound along a feasible ray",
    "not convex": "a quadratic term has a negative eigenvalue",
    "not finite": "a function or the state was NaN or infinite; constrain z to the function's domain, or pass `init`",
}
VERDICTS_WITH_SOLUTION = ("solved", "finished", "unconverged")


class Origin(enum.StrEnum):
    """The source of `Result.solution`.

    Attributes:
        START: It is the argument `start`, which no restart improved.
        FINAL: It is decoded from a restart's final state.
        SEEN: It is decoded from an intermediate state of a restart.
        REPAIRED: It is the valid solution that the problem's `repair` built from an invalid final state.
        RECOMBINED: It combines parts of several restarts' solutions.
        CONSTRUCTED: It comes from a construction heuristic, and no restart improved it.
        REFORMULATED: It solves the constrained problem that was recovered from a QUBO's penalty terms.
        TRIVIAL: The problem is small enough to be solved without a network.
        BRANCH_AND_BOUND: HiGHS found it, for a linear `BinaryProgram` with a weighted equality.
    """

    START = "the start"
    FINAL = "final state"
    SEEN = "seen on the way"
    REPAIRED = "repaired"
    RECOMBINED = "recombined"
    CONSTRUCTED = "constructed"
    REFORMULATED = "reformulated"
    TRIVIAL = "trivial"
    BRANCH_AND_BOUND = "branch and bound"


@dataclasses.dataclass(frozen=True)
class RestartArrays:
    """Arrays over the restarts. A value is NaN where the solution beside it is invalid."""

    solutions: Shaped[np.ndarray, "restarts n"]
    values: Float[np.ndarray, " restarts"]
    best_solutions: Shaped[np.ndarray, "restarts n"]
    best_values: Float[np.ndarray, " restarts"]
    status: Shaped[np.ndarray, " restarts"]
    steps: Int[np.ndarray, " restarts"]
    history: dict[str, PyTree]


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Result(RestartArrays):
    """The best solution found, and the outcome of each restart. Arrays are NumPy's, with the restart axis first.

    Attributes:
        solution: The best solution, or None if no valid one was found.
        value: Its exact objective value, or NaN.
        origin: How that solution was obtained.
        restart: The index of the restart that produced it.
        outputs: That restart's final outputs.
        solutions: Each restart's final solution, without repair.
        values: Their values, which are NaN for invalid solutions.
        best_solutions: Each restart's best valid solution at any check, or −1 if it had none.
        best_values: Their values, or NaN.
        status: How each restart ended, as a `Status` string.
        steps: The number of steps that each restart ran.
        history: The recorded quantities, each of shape (restarts, len(recorded_steps), ...).
        stopped_by: "time limit", "target" or "interrupt", or None if all the planned work was done.
        restarts_run: The number of restarts started. A long search retains the arrays of only its first restarts.
        reheated: The number of those that were warm-started from an earlier solution.
        seconds: The run time, excluding compilation.
        compile_seconds: The compilation time.
        scale: The factor by which the network scaled the problem's data.
        unpolished_solution: With `polish=True`, the best solution before local search, which `origin` describes.
        unpolished_value: Its value.
        settings: Every setting of the call, with the defaults filled in.
    """

    problem: Problem
    network: Network
    solution: Shaped[np.ndarray, " n"] | None
    value: float
    origin: Origin | None
    restart: int | None
    outputs: Float[np.ndarray, "..."] | None
    stopped_by: str | None
    restarts_run: int
    reheated: int
    seconds: float
    compile_seconds: float
    scale: float
    settings: dict[str, PyTree]
    unpolished_solution: Shaped[np.ndarray, " n"] | None = dataclasses.field(default=None, kw_only=True)
    unpolished_value: float | None = dataclasses.field(default=None, kw_only=True)

    @property
    def valid(self) -> Bool[np.ndarray, " restarts"]:
        """Whether each restart's final solution is valid."""
        return ~np.isnan(self.values)

    @property
    def named_solution(self) -> dict[Hashable, float] | list[Hashable] | None:
        """`solution` by the problem's `names`, which default to the indices, or None if there is no solution.

        It is a dict from each variable's name to its value. For a TSP, it is the list of names in tour order.
        """
        if self.solution is None:
            return None
        entries = np.atleast_1d(self.solution).tolist()
        names = get_names(self.problem) or range(len(entries))
        if isinstance(self.problem, TSP):
            return [names[city] for city in entries]
        return dict(zip(names, entries, strict=True))

    @property
    def repaired(self) -> bool:
        """Whether `solution` was repaired from an invalid final state."""
        return self.origin is Origin.REPAIRED

    @property
    def completed(self) -> Bool[np.ndarray, " restarts"]:
        """Whether each restart ran until it ended by itself. The rates count only these restarts."""
        return ~np.isin(self.status, [Status.CUT_SHORT, Status.NOT_RUN])

    @property
    def valid_rate(self) -> float:
        """The fraction of the completed restarts whose final solution is valid."""
        return self._compute_rate(self.valid)

    @property
    def success_rate(self) -> float | None:
        """The fraction of the completed restarts whose final solution meets `reference`, or None without one.

        It is NaN for a planned search, whose restarts are not independent. It is also NaN if the target stopped
        the call, since the restarts that completed are then those that missed.
        """
        if self.settings["reference"] is None:
            return None
        if self.settings["restarts"] is None or self.stopped_by == "target":
            return np.nan
        return self._compute_rate(self._create_criterion().is_met_by(self.problem.sign * self.values))

    @property
    def recorded_steps(self) -> Int[np.ndarray, " times"]:
        """The step of each entry of `history`."""
        return np.arange(0, self.settings["steps"] + 1 if self.history else 0, self.settings["record_every"])

    def _create_criterion(self) -> SuccessCriterion:
        cost = self.problem.sign * self.settings["reference"]
        return SuccessCriterion.from_user_cost(self.problem, cost, self.solution, self.settings["dtype"])

    def _compute_rate(self, mask: Bool[np.ndarray, " restarts"]) -> float:
        completed = self.completed
        return float(mask[completed].mean()) if completed.any() else float("nan")

    def __repr__(self) -> str:
        rows = {"best": self._format_best(), **self._format_restarts(), "time": self._format_time()}
        title = f"{escape_control_characters(self.problem.name)} (n = {self.problem.n}), {type(self.network).__name__}"
        return "\n".join([title, *(f"  {label:<8} {text}" for label, text in rows.items())])

    def _format_best(self) -> str:
        if self.solution is None:
            if self.stopped_by and not self.completed.any():
                return "none yet"
            if set(self.status) == {Status.DIVERGED}:
                return "none: every restart diverged; try a smaller step or weaker weights"
            return f"none: {self.problem.describe_failure()}"
        source = f"{self.origin}" + ("" if self.restart is None else f", restart {self.restart}")
        if self.unpolished_value is not None:
            source = f"polished from {format_value(self.unpolished_value)}, {source}"
        line = f"{format_value(self.value)} ({source})"
        if self.settings["reference"] is None:
            return line
        gap = self.problem.sign * self._create_criterion().compute_gaps(self.problem.sign * self.value)
        return line if np.isnan(gap) else f"{line}, {gap:+z.2%} from the reference"

    def _format_restarts(self) -> dict[str, str]:
        if not len(self.status):
            return {}
        counts = collections.Counter(self.status.tolist())
        statuses = ", ".join(f"{counts[status]:,} {status}" for status in Status if counts[status])
        if self.restarts_run > len(self.status):
            statuses = f"{self.restarts_run:,} run; of the first {len(self.status):,}: {statuses}"
        reheated = f" ({self.reheated:,} reheated from the best so far)" if self.reheated else ""
        lines = {"restarts": statuses + reheated}
        if self.restarts_run:
            order = "sweeps" if self.network.sweeps else self.settings["update"]
            lines["steps"] = f"{self.settings['steps']:,}, {order}"
        if completed := int(self.completed.sum()):
            values = self.values[self.completed & self.valid]
            lines["valid"] = f"{self.valid_rate:.1%} ({len(values):,} of {completed:,})"
            if (success := self.success_rate) is not None and not np.isnan(success):
                lines["success"] = f"{success:.1%}"
            if len(values):
                low, median, high = map(format_value, np.quantile(values, [0, 0.5, 1]))
                lines["spread"] = f"min {low}, median {median}, max {high}"
        if count := self.settings.get("peeled"):
            lines["peeled"] = f"{count:,} variables, eliminated exactly by presolve"
        if self.scale != 1:
            lines["scale"] = f"{self.scale:.4g}"
        return lines

    def _format_time(self) -> str:
        line = f"{self.seconds:.2f} s on {self.settings['device']}"
        line += " (Pallas kernel)" * (self.settings.get("kernel") == "pallas")
        if self.compile_seconds >= 0.05:
            line += f", after {self.compile_seconds:.2f} s of compiling"
        return line + (f"; stopped by the {self.stopped_by}" if self.stopped_by else "")


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class ProgramResult(Result):
    """The `Result` that `solve` returns for a `ConvexProgram`. Each verdict is verified in float64.

    Attributes:
        verdict: The termination status of the best restart: `"solved"`, `"finished"` (the network has no optimality
            test), `"unconverged"`, `"not run"`, `"infeasible"`, `"inconsistent"` (the equalities have no solution),
            `"unbounded"`, `"not convex"` or `"not finite"`.
        status: The verdict of each restart.
        solution: The best restart's point z. It is None unless `verdict` is one of the first three.
        value: The objective f at `solution`, or NaN if that is None.
        violation: The constraint violation max(0, g(z), |Az − b|) at the best restart's final point.
        violations: The constraint violation of each restart.
        refinement: The method that refined the network's result: `"projection"`, `"interior point"`,
            `"rescaled run"` or None.
        unpolished_solution: The network's point before a refinement, or None.
        unpolished_value: The objective at `unpolished_solution`, or None.
    """

    verdict: str
    violation: float
    violations: Float[np.ndarray, " restarts"]
    refinement: str | None = dataclasses.field(default=None, kw_only=True)

    @property
    def solved(self) -> bool:
        """Whether `verdict` is `"solved"`: `solution` is feasible, and optimal within the tolerance."""
        return self.verdict == "solved"

    @property
    def valid(self) -> Bool[np.ndarray, " restarts"]:
        """Whether each restart is solved."""
        return self.status == "solved"

    def _format_best(self) -> str:
        return "none" if self.solution is None else format_value(self.value)

    def _format_restarts(self) -> dict[str, str]:
        verdict = self.verdict if self.solved else f"{self.verdict}: {VERDICT_DESCRIPTIONS[self.verdict]}"
        lines = {"verdict": verdict, "violation": f"{self.violation:.2g}"}
        lines["steps"] = f"{self.steps[self.restart]:,}, in {self.settings['dtype']}"
        lines |= {"refinement": self.refinement} if self.refinement else {}
        return lines | ({"solved": f"{self.valid.sum():,} of {len(self.status):,}"} if len(self.status) > 1 else {})


def as_result_value(problem: Problem, value: float | np.ndarray) -> float:
    """Convert a scalar to the type of `Result.value`: an int if `problem` is integral, and never −0.0."""
    return int(value) if problem.is_integral else float(value) + 0.0


def get_best_result(results: Iterable[Result]) -> Result:
    """Return the first of `results` with the best value. All must belong to one problem."""
    return min(results, key=lambda result: result.problem.sign * result.value)

"""The result of `tune`."""

import dataclasses
import math
from typing import NamedTuple, cast

import jax
import numpy as np

from jaxnet.core.network import Network
from jaxnet.core.parameters import Parameter, get_setting
from jaxnet.core.schedules import PowerOfN
from jaxnet.tuning.objectives import get_summary_format

_SCORE_FORMATS = {"loss": ".4g", "valid": ".1%", "mean gap": ".2%"}


class Score(NamedTuple):
    """The performance of one network on a set of problems, from initial states that the optimizer did not use.

    Attributes:
        loss: The loss that the tuner minimizes, which is by default the mean over the restarts.
        valid_rate: The fraction of restarts with a valid solution.
        mean_gap: Their mean relative gap to the reference, or else to the best value found on the same problem.
        objective: The success rate, the median steps to solution, or the mean gap of the best of `BestOf.count`
            restarts. For the other objectives it equals `loss`. It is NaN in files of format version 1.
    """

    loss: float
    valid_rate: float
    mean_gap: float
    objective: float = math.nan


class Comparison(NamedTuple):
    """A paired comparison of two networks, which run from the same initial states.

    Attributes:
        before: The score of the initial network.
        after: The score of the network after the last update.
        error: The standard error of the difference between their losses. It is that of a permutation test if the
            objective is not a mean.
    """

    before: Score
    after: Score
    error: float


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Tuned:
    """The result of `tune`.

    Attributes:
        network: The tuned network if `improved`, and otherwise `given`.
        given: The initial network.
        improved: Whether tuning lowered the loss significantly on every set of problems.
        comparisons: The comparisons that determine `improved`, for "training" and, if passed, "validation".
        history: "loss" and each parameter, with a row for each update. A schedule or a submodule is flattened.
        network_steps: The total number of steps of all restarts, excluding those of `comparisons`.
        seconds: The wall-clock time of the call.
        stopped_by: "interrupt" after Ctrl-C, and otherwise None.
        settings: The settings of the call, including defaults.
        converged: Whether the final parameters are near a minimum of the training loss. None if untested (Ctrl-C).
        unconverged: The reason for each parameter that has not converged, by name.
        candidate: The network after the last update, even if it was rejected. It is None in files of format version 1.
    """

    network: Network
    given: Network
    improved: bool
    comparisons: dict[str, Comparison]
    history: dict[str, np.ndarray]
    network_steps: int
    seconds: float
    stopped_by: str | None
    settings: dict[str, object]
    converged: bool | None = None
    unconverged: dict[str, str] = dataclasses.field(default_factory=dict)
    candidate: Network | None = None

    @property
    def has_finite_loss(self) -> bool:
        """False if the loss was NaN or infinite in every restart of every update."""
        return not len(self.history["loss"]) or bool(np.isfinite(self.history["loss"]).any())

    @property
    def before(self) -> Score:
        """The score of `given` on the validation problems, or on the training problems if there are none."""
        return self.comparisons[self._evaluation_set].before

    @property
    def after(self) -> Score:
        """The score of `network` on the same problems as `before`."""
        return self.comparisons[self._evaluation_set].after if self.improved else self.before

    @property
    def parameters(self) -> dict[str, Parameter]:
        """The values in `network` of the parameters that `params` named."""
        return {name: get_setting(self.network, name) for name in cast(list[str], self.settings["params"])}

    @property
    def _evaluation_set(self) -> str:
        return "validation" if "validation" in self.comparisons else "training"

    def describe_outcome(self) -> list[str]:
        """Return a summary line, followed by a line for each parameter that has not converged."""
        final = self.comparisons["training"].after
        lacks_solutions = self.settings["loss"] == "default" and not final.valid_rate
        if self.improved and lacks_solutions:
            summary = "improved, but no restart found a valid solution"
        elif self.improved and self.stopped_by:
            summary = "improved so far"
        elif self.improved:
            summary = "improved, but not converged" if self.converged is False else "tuned"
        elif not self.has_finite_loss:
            summary = "unchanged, since every loss was NaN or infinite"
        elif not math.isfinite(final.loss):
            summary = "unchanged, since the loss is NaN or infinite in some restarts"
        elif lacks_solutions:
            summary = "unchanged, since no restart found a valid solution"
        else:
            summary = "unchanged, since the improvement is not significant"
        return [summary, *(f"{name} has not converged: {reason}" for name, reason in self.unconverged.items())]

    def __repr__(self) -> str:
        summary, *details = self.describe_outcome()
        is_rejected = not self.improved and self.candidate is not None
        rows: list[tuple[str, ...]] = [("", "before", "rejected" if is_rejected else "after")]
        for name in self.parameters:
            initial = self.settings["steps"] if name == "steps" else get_setting(self.given, name)
            final = get_setting(self.candidate or self.network, name)
            rows.append((name, _format_parameter(initial), _format_parameter(final)))
        scores = self.before, self.comparisons[self._evaluation_set].after if is_rejected else self.after
        formats = _SCORE_FORMATS | get_summary_format(str(self.settings.get("objective", "mean")))
        for (label, spec), *values in zip(formats.items(), *scores, strict=False):
            rows.append((label, *("-" if math.isnan(value) else format(value, spec) for value in values)))
        label_width, value_width = (max(len(row[column]) for row in rows) + 2 for column in (0, 1))
        suffix = f"; stopped by the {self.stopped_by}" if self.stopped_by else ""
        lines = [f"{label:<{label_width}}{old:<{value_width}}{new}" for label, old, new in rows] + details
        lines.append(f"evaluated on the {self._evaluation_set} problems, from held-out initial states")
        lines.append(f"{len(self.history['loss'])} updates in {self.seconds:.1f} s{suffix}")
        return "\n  ".join([f"{type(self.network).__name__}, {summary}", *lines])


def as_parameter_array(value: Parameter) -> np.ndarray:
    """Return an array `value` in its own shape, and the numeric leaves of any other pytree as one vector."""
    leaves = [leaf for leaf in jax.tree.leaves(value) if not callable(leaf)]
    return np.asarray(value) if leaves[0] is value else np.concatenate([np.ravel(leaf) for leaf in leaves])


def _format_parameter(value: Parameter) -> str:
    if value is None:
        return "None"
    if isinstance(value, PowerOfN):
        size = "n" if value.reference_size is None else f"(n/{value.reference_size})"
        return f"({_format_parameter(value.factor)}) * {size}^({_format_parameter(value.power)})"
    if isinstance(value, int):
        return str(value)
    scalars = [f"{scalar:.4g}" for scalar in np.ravel(as_parameter_array(value))]
    return ", ".join(scalars if len(scalars) <= 3 else [scalars[0], "...", scalars[-1]])

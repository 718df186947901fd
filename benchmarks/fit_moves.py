"""Fit the defaults of `MoveNetwork` and `SwapNetwork` by coordinate search on generated problems.

Run `python -m benchmarks.fit_moves`; it takes about three minutes. Each default in turn is halved and doubled, and the
change is accepted if it lowers the loss by over `_MIN_IMPROVEMENT`. The loss is the mean log cost that `jn.solve`
reaches in a fixed time, so no optimum is needed. The result varies with the machine by about 0.1%.
"""

from collections.abc import Sequence

import numpy as np

import jaxnet as jn
from benchmarks.problems.generators import generate_training_tsps

_TIME_LIMIT_SECONDS = 0.8
_MIN_IMPROVEMENT = 5e-4


def generate_training_qaps(rng: np.random.Generator, n: int) -> list[jn.QAP]:
    """Return four symmetric QAPs of size `n`.

    The first has uniform flows and distances. The others have Manhattan distances between random points, and flows
    with a density of 2/n, with a density of 0.4, and from a log-uniform distribution.
    """
    points = rng.random((n, 2))
    manhattan_distances = abs(points[:, None] - points).sum(-1)
    uniform_flow, uniform_distances, variates = rng.random((3, n, n))
    flows = [uniform_flow * (rng.random((n, n)) < 2 / n), uniform_flow * (variates < 0.4), 1e4**variates]
    uniform_qap = jn.QAP(uniform_flow + uniform_flow.T, uniform_distances + uniform_distances.T)
    return [uniform_qap, *(jn.QAP(flow + flow.T, manhattan_distances) for flow in flows)]


def fit_parameters(preset: str, parameters: dict[str, float], problems: Sequence[jn.TSP | jn.QAP]) -> dict[str, float]:
    """Return `parameters` after one pass of coordinate search, and print the loss changes for each.

    `parameters` holds the keyword arguments of `compute_loss`. Its `decay` is 1 − k.
    """

    def compute_loss(initial_temperature: float, final_temperature: float, decay: float, **overrides: float) -> float:
        temperature = jn.Linear(initial_temperature, final_temperature)
        network = jn.presets.get(preset, temperature=temperature, k=max(1 - decay, 0), **overrides)
        costs = [jn.solve(problem, network, time_limit=_TIME_LIMIT_SECONDS).value for problem in problems]
        return float(np.mean([np.log(cost) for cost in costs]))

    best_loss = compute_loss(**parameters)
    for name in parameters:
        candidates = [parameters | {name: parameters[name] * factor} for factor in (0.5, 2)]
        losses = [compute_loss(**candidate) for candidate in candidates]
        percent_changes = np.round(100 * (np.array(losses) - best_loss), 2)
        print(preset, name, "halved and doubled, in %:", percent_changes, flush=True)
        if min(losses) < best_loss - _MIN_IMPROVEMENT:
            parameters, best_loss = candidates[np.argmin(losses)], min(losses)
    return parameters


def main() -> None:
    rng = np.random.default_rng(0)
    tsps = [problem for n in (500, 1000) for problem in generate_training_tsps(rng, n)]
    move_defaults = {"initial_temperature": 1.5, "final_temperature": 0.6, "decay": 1, "alpha": 1, "stretch": 0.1}
    print(fit_parameters("moves", move_defaults, tsps))
    qaps = [problem for n in (35, 50) for problem in generate_training_qaps(rng, n)]
    swap_defaults = {"initial_temperature": 1, "final_temperature": 1, "decay": 0.2, "alpha": 1}
    print(fit_parameters("swaps", swap_defaults, qaps))


if __name__ == "__main__":
    main()

"""CMA-ES and Optuna's TPE on the loss of `jn.tune`, with the same engine, parameter transform and step accounting."""

import itertools
from collections.abc import Sequence

import numpy as np

import jaxnet as jn
from jaxnet.engine.batch import take_trajectories
from jaxnet.engine.jobs import RunOptions
from jaxnet.engine.run_control import RunControl
from jaxnet.tuning.evaluation import (
    FIRST_HELD_OUT_INDEX,
    MIN_TRIAL_RESTARTS,
    TrialRunner,
    TrialSettings,
    TuningCase,
    TuningTrial,
    create_cases,
)
from jaxnet.tuning.objectives import Objective
from jaxnet.tuning.parameter_transform import ParameterTransform

_TPE_SEARCH_RADIUS = 3.0  # in each coordinate, which is a factor of e³ from the initial value
_PROBLEMS_PER_UPDATE = 8


class TuningObjective:
    """The loss of `jn.tune` as a black-box function of a point, whose origin is the initial `network`.

    Attributes:
        transform: The transform between points and the values of `parameter_names`.
        trials: The evaluator, which runs the restarts and counts their steps.
        cases: One prepared case for each of `problems`.
    """

    def __init__(self, network: jn.Network, problems: Sequence[jn.TSP], parameter_names: list[str], seed: int) -> None:
        self.transform = ParameterTransform(network, parameter_names, {})
        options = RunOptions(np.dtype(np.float32), seed)
        self.trials = TrialRunner(options, RunControl())
        settings = TrialSettings(options, Objective(), MIN_TRIAL_RESTARTS, _PROBLEMS_PER_UPDATE, total_restarts=40_000)
        self.cases = create_cases(self.transform, problems, [None] * len(problems), settings)
        self._restart_offsets = itertools.count(0, MIN_TRIAL_RESTARTS)

    @property
    def network_steps(self) -> int:
        """The number of network steps in all evaluations so far."""
        return self.trials.step_count

    def compute_losses(self, points: np.ndarray, cases: Sequence[TuningCase]) -> np.ndarray:
        """Return the mean loss over `cases` of each row of `points`.

        On each problem, the points share one batch and use the same initial states (common random numbers).
        """
        restarts_per_point = max(MIN_TRIAL_RESTARTS // len(points), 1)
        values = take_trajectories(
            self.transform.compute_values(points), np.arange(len(points)).repeat(restarts_per_point)
        )
        restart_indices = np.tile(np.arange(restarts_per_point), len(points))
        trials = [
            TuningTrial(case, values, (next(self._restart_offsets) + restart_indices) % FIRST_HELD_OUT_INDEX)
            for case in cases
        ]
        losses = [
            case.scorer.compute_losses(result) for case, result in zip(cases, self.trials.run(trials), strict=True)
        ]
        return np.reshape(losses, (len(cases), len(points), restarts_per_point)).mean((0, 2))


def tune_with_cma_es(objective: TuningObjective, max_steps: int, seed: int) -> jn.Network:
    """Run CMA-ES until it has taken `max_steps` network steps, and return the network at its final mean.

    A generation has as many restarts and problems as one update of `jn.tune`.
    """
    import cma

    dimension, rng = objective.transform.size, np.random.default_rng(seed)
    options = {"seed": seed + 1, "popsize": 8 if dimension < 10 else 16, "verbose": -9}
    strategy = cma.CMAEvolutionStrategy(np.zeros(dimension), 0.5, options)
    while objective.network_steps < max_steps:
        points = strategy.ask()
        cases = [objective.cases[index] for index in rng.permutation(len(objective.cases))[:_PROBLEMS_PER_UPDATE]]
        strategy.tell(points, objective.compute_losses(np.array(points), cases).tolist())
    return objective.transform.build_network(strategy.mean)


def tune_with_tpe(objective: TuningObjective, max_steps: int, seed: int) -> jn.Network:
    """Run the tree-structured Parzen estimator (TPE) for `max_steps` network steps, and return its best network.

    Trials run four at a time, each with 16 restarts on every problem.
    """
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
    distributions = {
        str(index): optuna.distributions.FloatDistribution(-_TPE_SEARCH_RADIUS, _TPE_SEARCH_RADIUS)
        for index in range(objective.transform.size)
    }
    study.enqueue_trial(dict.fromkeys(distributions, 0.0))
    while objective.network_steps < max_steps:
        trials = [study.ask(distributions) for _ in range(4)]
        points = np.array([[trial.params[name] for name in distributions] for trial in trials])
        for trial, loss in zip(trials, objective.compute_losses(points, objective.cases), strict=True):
            study.tell(trial, loss)
    return objective.transform.build_network(np.array([study.best_params[name] for name in distributions]))

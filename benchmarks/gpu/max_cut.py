"""Max-Cut on an accelerator: the time to reach a cut, compared with `simulated-bifurcation` and `qqa`."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

import jaxnet as jn
from benchmarks.harness.config import Config, Measurements, Row
from benchmarks.harness.environment import require_accelerator
from benchmarks.harness.report import compare_with_minimum, get_result_setting
from benchmarks.harness.timing import time_call
from benchmarks.harness.worker import report_exception
from benchmarks.peers.spin_annealers import Annealer
from benchmarks.peers.torch_annealers import make_torch_annealers
from benchmarks.problems.generators import make_dense_graph
from benchmarks.problems.public_instances import list_instances
from jaxnet.core.tolerances import compute_restarts_to_solution

_STEP_COUNTS = (50, 200, 800, 3200, 12_800)
_BATCH_SIZES = (256, 2048)
_TARGET_FRACTIONS = (0.99, 0.995, 0.999, 1.0)  # of the reference cut
_MAX_SOLVER_SECONDS = 6.0  # of warm calls, for one solver on one graph
_MIN_SUCCESSES = 3  # fewer give no usable estimate of a probability


class Trial(NamedTuple):
    """The calls of one solver at one step count and batch size.

    `seconds` is the duration of the fastest call, and `cuts` has the cut value of every restart in all calls.
    """

    solver: str
    steps: int
    batch_size: int
    seconds: float
    cuts: np.ndarray

    def estimate_time_to_cut(self, target: float) -> float:
        """Return the seconds to reach `target` with probability 0.99, which are at least those of one call."""
        success_count = int((self.cuts >= target).sum())
        if success_count < _MIN_SUCCESSES:
            return math.inf
        restart_count = compute_restarts_to_solution(success_count / len(self.cuts))
        return self.seconds * max(restart_count / self.batch_size, 1)


def measure_time_to_cut(config: Config) -> Measurements:
    """Estimate the time to reach fractions of a reference cut with probability 0.99, compared with the fastest peer.

    Each solver uses its best step count and batch size for that cut. The reference is the best known cut, or for the
    dense graph the best cut from any solver. A time is empty if the cut was reached fewer than three times.
    """
    graph_names = ("G1", "dense") if config.is_quick else ("G1", "G22", "dense")
    return {name: functools.partial(_compare_solvers, name, config) for name in graph_names}


def _compare_solvers(graph_name: str, config: Config) -> Iterator[Row]:
    """Yield an error row for each peer that fails on `graph_name`, then a row for each of `_TARGET_FRACTIONS`."""
    require_accelerator(config)
    problem, best_known = _load_graph(graph_name, config)
    kernels: set[str] = set()

    def run_jaxnet(steps: int, batch_size: int, seed: int) -> np.ndarray:
        result = jn.solve(problem, restarts=batch_size, steps=steps, seed=seed, progress=False)
        if kernel := get_result_setting(result, "kernel"):
            kernels.add(kernel)
        return result.best_values

    jaxnet_trials, peer_trials = _run_trials("jaxnet", run_jaxnet, config), []
    for peer_name, annealer in make_torch_annealers(problem).items():
        try:
            peer_trials += _run_trials(peer_name, annealer, config)
        except Exception as error:
            yield {"peer": peer_name, "error": report_exception(error)}
    reference_cut = best_known or max(float(trial.cuts.max()) for trial in jaxnet_trials + peer_trials)
    for fraction in _TARGET_FRACTIONS:
        target = math.ceil(fraction * reference_cut)
        seconds, description = _find_fastest_trial(jaxnet_trials, target)
        peer_seconds, peer_description = _find_fastest_trial(peer_trials, target)
        speedup = peer_seconds and peer_seconds / (seconds or math.inf)
        yield {
            "cut": target,
            "% of reference": 100 * fraction,
            "kernel": ", ".join(sorted(kernels)),
            "ms": seconds and 1000 * seconds,
            "setting": description,
            "peer ms": peer_seconds and 1000 * peer_seconds,
            "peer": peer_description if peer_trials else "none ran",
            **compare_with_minimum("speedup", speedup, 4),
        }


def _run_trials(solver_name: str, annealer: Annealer, config: Config) -> list[Trial]:
    """Run `annealer` at increasing step counts for each batch size.

    A trial is omitted if linear extrapolation predicts that the total time would exceed `_MAX_SOLVER_SECONDS`.
    """
    step_counts, batch_sizes = ((10, 40), (4,)) if config.is_quick else (_STEP_COUNTS, _BATCH_SIZES)
    trials: list[Trial] = []
    for steps in step_counts:
        for batch_size in batch_sizes:
            if shorter_trials := [trial for trial in trials if trial.batch_size == batch_size]:
                predicted_seconds = shorter_trials[-1].seconds * steps / shorter_trials[-1].steps
                if 2 * (predicted_seconds + sum(trial.seconds for trial in trials)) > _MAX_SOLVER_SECONDS:
                    continue
            # A trial has two calls, because the first may compile.
            seconds, cuts = zip(
                *(time_call(functools.partial(annealer, steps, batch_size, seed)) for seed in (0, 1)), strict=True
            )
            trials.append(Trial(solver_name, steps, batch_size, min(seconds), np.concatenate(cuts)))
    return trials


def _load_graph(name: str, config: Config) -> tuple[jn.MaxCut, float | None]:
    """Return the Gset graph `name` and its best known cut, or a generated graph and None if `name` is "dense"."""
    if name == "dense":
        return make_dense_graph(24 if config.is_quick else 2000), None
    instances = {instance.metadata["name"]: instance for instance in list_instances(config, "gset/best_known.csv")}
    path, metadata = instances[name]
    return jn.load(path), float(metadata["best_known"])


def _find_fastest_trial(trials: Sequence[Trial], target: float) -> tuple[float | None, str | None]:
    """Return the shortest time to `target` and a description of its trial, or (None, None) if no trial reached it."""
    fastest = min(trials, key=lambda trial: trial.estimate_time_to_cut(target), default=None)
    if fastest is None or math.isinf(seconds := fastest.estimate_time_to_cut(target)):
        return None, None
    return seconds, f"{fastest.solver}, {fastest.batch_size} × {fastest.steps} steps"

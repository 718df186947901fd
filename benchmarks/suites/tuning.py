"""The gains from `jn.tune`, its comparison with other tuners, and the memory of differentiating a rollout."""

import functools
import itertools
import statistics
from collections.abc import Iterator
from typing import ClassVar

import jax
import numpy as np

import jaxnet as jn
from benchmarks.harness.config import Config, Row, SkipBenchmark
from benchmarks.harness.environment import is_installed
from benchmarks.harness.timing import profile_script
from benchmarks.peers.tuners import TuningObjective, tune_with_cma_es, tune_with_tpe
from benchmarks.problems.generators import make_random_tsp
from jaxnet.core.parameters import Parameter
from jaxnet.problems.tsp.encoding import TourGrid

_PROBLEM_COUNT = 20
_SEED_COUNT = 10
_PRESET_TEST_SETS = ((30, 100), (50, 50), (100, 32))  # the numbers of cities and of problems

_GRADIENT_SCRIPT = """
import jax, numpy as np, jaxnet as jn
coordinates, network = np.random.default_rng(0).random((30, 2)), jn.presets.slf_tsp()
initial_states = jn.starts(network, jn.TSP.from_coordinates(coordinates), 64)
def compute_loss(network, coordinates):
    def run_restart(state):
        return jn.rollout(network, jn.TSP.from_coordinates(coordinates), state, 10_000)
    return jax.vmap(run_restart)(initial_states).var()
jax.block_until_ready(jax.jit(jax.grad(compute_loss, (0, 1)))(network, coordinates))
"""


def measure_tuning_gains(config: Config) -> Iterator[Row]:
    """Tune four parameters on 20 random problems with default settings, and evaluate them on 20 held-out problems.

    The time includes compilation. A gap is relative to the default search's tour.
    """
    config.skip_if_quick()
    # {name: (initial network, the activation parameter to tune, city count)}
    cases = {
        "SLF, 700 steps": (_make_slf_network(), "lam", 10),
        "SLF, 700 steps, D = 6, λ = 0.73": (_make_slf_network(D=6, lam=0.73), "lam", 10),
        "continuous, D = 0.1": (_make_continuous_network(0.1), "u0", 10),
        "continuous, D = 6": (_make_continuous_network(6), "u0", 10),
        **{f"slf_tsp, {n} cities": (jn.presets.slf_tsp(), "lam", n) for n in (10, 20, 30)},
    }
    for name, (network, activation_parameter, city_count) in cases.items():
        tuned = jn.tune(network, _make_training_problems(city_count), ["A", "B", "D", activation_parameter])
        before, after = _evaluate_network(network, city_count), _evaluate_network(tuned.network, city_count)
        yield {
            "start": name,
            "% valid before": before["% valid"],
            "gap % before": before["gap %"],
            "% valid after": after["% valid"],
            "gap % after": after["gap %"],
            "seconds": tuned.seconds,
        }


def measure_best_of_tuning(config: Config) -> Iterator[Row]:
    """Tune all parameters of `slf_tsp` on 30 cities for the best of 32 restarts, and evaluate 1024 restarts."""
    config.skip_if_quick()
    tuned = jn.tune("slf_tsp", _make_training_problems(30), "all", objective=jn.BestOf(32))
    longer = tuned.network.replace(anneal_span=2000, steps=8000)
    cases = ("tuned", tuned.network, 1024, 50), ("tuned, stretched to 8000 steps", longer, 256, _PROBLEM_COUNT)
    for name, network, restarts, problem_count in cases:
        yield {
            "network": name,
            **_evaluate_network(network, 30, restarts, problem_count),
            "problems": problem_count,
            "restarts": restarts,
            "seconds": tuned.seconds,
        }


def measure_time_to_solution(config: Config) -> Iterator[Row]:
    """Tune `slf_tsp` for the time to solution on 20 cities, and compare it with the published chaotic presets."""
    config.skip_if_quick()
    tuned = jn.tune("slf_tsp", _make_training_problems(20, 100), "all", objective="time_to_solution")
    problems, optima = _make_test_set(20, 100)
    networks = {"slf_tsp": "slf_tsp", "chen_aihara_tsp": "chen_aihara_tsp", "tuned": tuned.network}
    table = jn.study(networks, problems, restarts=1024, reference=optima, seed=1000)
    for name in networks:
        rows = table.where(network=name)
        yield {
            "network": name,
            "median ms": 1e3 * float(np.median(rows["time_to_solution"])),
            "median steps": float(np.median(rows["steps_to_solution"])),
            "% solved": 100 * float(np.mean(rows["success_rate"] > 0)),
            "tuning seconds": tuned.seconds,
        }


def measure_tuned_preset(config: Config) -> Iterator[Row]:
    """Evaluate `tuned_slf_tsp` and `slf_tsp` on held-out random problems, with 16 restarts on each."""
    config.skip_if_quick()
    for name, (city_count, problem_count) in itertools.product(("tuned_slf_tsp", "slf_tsp"), _PRESET_TEST_SETS):
        scores = _evaluate_network(jn.presets.get(name), city_count, 16, problem_count)
        yield {"network": f"{name}, {city_count} cities", "problems": problem_count, **scores}


def compare_tuners_on_scalars(config: Config) -> Iterator[Row]:
    """Compare `jn.tune` with CMA-ES and TPE on four parameters from two initial points."""
    for name, network in {"SLF": _make_slf_network(), "D = 6, λ = 0.73": _make_slf_network(D=6, lam=0.73)}.items():
        yield from ({"start": name, **row} for row in _compare_tuners(network, ["A", "B", "D", "lam"], config))


def compare_tuners_on_schedule(config: Config) -> Iterator[Row]:
    """Compare `jn.tune` with CMA-ES and TPE on 54 parameters: A, B, D, λ, and a self-feedback schedule of 50 knots."""
    network = _make_slf_network(beta=0, z0=jn.Piecewise(0.8 * 0.995 ** np.linspace(0, 700, 50)))
    yield from _compare_tuners(network, ["A", "B", "D", "lam", "z0"], config)


def measure_gradient_memory(config: Config) -> Iterator[Row]:
    """Measure the peak memory of a process that differentiates 10,000 steps of 64 restarts on 30 cities."""
    config.skip_if_quick()
    (peak_megabytes,) = profile_script(_GRADIENT_SCRIPT)
    yield {"network": "slf_tsp", "peak MB": peak_megabytes}


class _RampedTourEnergy(jn.TourEnergy):
    """`TourEnergy` with its x(1 − x) penalty multiplied by `binarization_weight`, which rises from 0 to 1."""

    broadcasts: ClassVar[bool] = True

    binarization_weight: Parameter = jn.parameter(jn.Linear(0, 1))

    def value(self, x: jax.Array, data: TourGrid) -> jax.Array:
        energy = super().value(x, data)
        return energy - (1 - self.binarization_weight) * (self.A + self.B) / 2 * (x * (1 - x)).sum((0, 1))

    def force(self, x: jax.Array, data: TourGrid) -> jax.Array:
        return super().force(x, data) - (1 - self.binarization_weight) * (self.A + self.B) * (x - 0.5)


def _make_continuous_network(D: float) -> jn.Network:
    """Return a continuous Hopfield network of 700 Euler steps, whose energy weights the tour length by `D`."""
    energy, activation = _RampedTourEnergy(A=1, B=1, D=D), jn.ShiftedTanh(u0=0.02)
    return jn.ContinuousHopfield(energy, activation, start_noise=0.002, dt=0.003, method="euler", steps=700)


def _make_slf_network(**overrides: float | jn.Schedule) -> jn.Network:
    """Return `slf_tsp`, shortened to 700 steps, with the parameters `overrides`."""
    return jn.presets.slf_tsp(beta=0.005, steps=700).replace(**overrides)


def _compare_tuners(network: jn.Network, parameter_names: list[str], config: Config) -> Iterator[Row]:
    """Yield each tuner's network steps and held-out results on ten cities, as means over `_SEED_COUNT` seeds.

    The peers take twice as many network steps as `jn.tune` does in 34 updates.
    """
    config.skip_if_quick()
    if not (is_installed("cma") and is_installed("optuna")):
        raise SkipBenchmark("requires cma and optuna")
    scores_by_tuner: dict[str, list[dict[str, float]]] = {}
    for seed in range(_SEED_COUNT):
        tuned = jn.tune(network, _make_training_problems(10), parameter_names, updates=34, seed=seed)
        results = {"jn.tune": (tuned.network, tuned.network_steps)}
        for name, tune_with_peer in {"CMA-ES": tune_with_cma_es, "TPE": tune_with_tpe}.items():
            objective = TuningObjective(network, _make_training_problems(10), parameter_names, seed)
            results[name] = tune_with_peer(objective, 2 * tuned.network_steps, seed), objective.network_steps
        for name, (tuned_network, network_steps) in results.items():
            score = {"million steps": network_steps / 1e6, **_evaluate_network(tuned_network, 10)}
            scores_by_tuner.setdefault(name, []).append(score)
    for name, scores in scores_by_tuner.items():
        means = {column: statistics.mean(score[column] for score in scores) for column in scores[0]}
        by_seed = [score["score %"] for score in scores]
        yield {"tuner": name, **means, "median seed": statistics.median(by_seed), "worst seed": max(by_seed)}


def _make_training_problems(city_count: int, problem_count: int = _PROBLEM_COUNT) -> list[jn.TSP]:
    """Return up to 100 problems, whose seeds are below those of the held-out problems."""
    return [make_random_tsp(city_count, seed) for seed in range(problem_count)]


@functools.cache
def _make_test_set(city_count: int, problem_count: int) -> tuple[list[jn.TSP], list[float]]:
    """Return the held-out problems, and the default search's tour length on each."""
    problems = [make_random_tsp(city_count, 100 + seed) for seed in range(problem_count)]
    return problems, [result.value for result in jn.solve(problems)]


def _evaluate_network(
    network: jn.Network, city_count: int, restarts: int | None = None, problem_count: int = _PROBLEM_COUNT
) -> dict[str, float]:
    """Return the percentage of valid final states on held-out problems, their mean gap, and a combined score.

    The score is the gap plus 30 percentage points times the fraction of invalid restarts. A problem is solved if any
    final state is as short as the default search's tour.
    """
    problems, reference_lengths = _make_test_set(city_count, problem_count)
    results = jn.solve(problems, network, restarts=restarts or (256 if city_count == 10 else 64), seed=1000)
    gaps = 100 * np.array(
        [result.values / length - 1 for result, length in zip(results, reference_lengths, strict=True)]
    )
    is_valid = ~np.isnan(gaps)
    valid_rate = float(is_valid.mean())
    mean_gap = float(gaps[is_valid].mean()) if is_valid.any() else float("nan")
    scores = {"% valid": 100 * valid_rate, "gap %": mean_gap, "score %": mean_gap + 30 * (1 - valid_rate)}
    return scores | {"% solved": 100 * float((gaps < 1e-9).any(1).mean())}

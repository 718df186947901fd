"""Max-Cut and QUBO: speed compared with other annealers, quality on public instances, and scaling with size."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

import jaxnet as jn
from benchmarks.harness.config import Config, Row
from benchmarks.harness.environment import get_core_count, is_installed
from benchmarks.harness.timing import profile_script, time_call, time_with_cooldown
from benchmarks.peers.spin_annealers import Annealer, make_peer_annealers
from benchmarks.problems.generators import make_dense_graph, make_random_graph, make_unit_weights
from benchmarks.problems.public_instances import list_instances
from jaxnet.core.tolerances import compute_restarts_to_solution

_PEERS = ("dwave", "openjij", "simulated_bifurcation")
_SAMPLING_SECONDS = 1.5  # for one annealer at one sweep count
_MIN_SUCCESSES = 3  # fewer give no usable estimate of a probability

_SCALING_SCRIPT = """
import sys, jaxnet as jn
from benchmarks.problems.generators import draw_signs, make_random_graph
vertex_count = int(sys.argv[1])
graph = make_random_graph(vertex_count, 2 * vertex_count, draw_signs)
print(jn.solve(graph, restarts=128, steps=50).seconds)
"""


def measure_time_to_cut(config: Config) -> Iterator[Row]:
    """Estimate the time to reach the best known cut with probability 0.99.

    For a generated graph, the target is the best cut of a 3 s search.
    """
    cases = [
        (jn.load(path), float(metadata["best_known"]))
        for path, metadata in list_instances(config, "gset/best_known.csv")
        if metadata["name"] in ("G1", "G11", "G43")
    ]
    if not config.is_quick:
        generated_problems = [
            make_random_graph(700, 16_000, make_unit_weights),
            make_random_graph(400, 4000, lambda rng, count: rng.normal(size=count)),
        ]
        cases += [(problem, jn.solve(problem, time_limit=3).value) for problem in generated_problems]
    sweep_counts = [50] if config.is_quick else [100, 200, 400, 800, 1600, 3200, 6400]
    for problem, target in cases:
        annealers = {"jaxnet": (_make_jaxnet_annealer(problem), 64 * get_core_count())}
        row = _compare_times_to_solution(problem, target, sweep_counts, annealers, config)
        if not config.is_quick:
            row |= _time_search_without_target(problem, target)
        yield row


def measure_dense_time_to_cut(config: Config) -> Iterator[Row]:
    """Estimate the time to 99.5% of a 5 s search's cut, on a complete graph of 1000 vertices with weights ±1."""
    config.skip_if_quick()
    problem = make_dense_graph(1000)
    annealers = {
        "ballistic": (_make_jaxnet_annealer(problem, "simulated_bifurcation", form="ballistic"), 16 * get_core_count()),
        "discrete": (_make_jaxnet_annealer(problem, "simulated_bifurcation"), 16 * get_core_count()),
        "hopfield": (_make_jaxnet_annealer(problem), 64 * get_core_count()),
    }
    target = 0.995 * jn.solve(problem, time_limit=5).value
    yield _compare_times_to_solution(problem, target, [50, 100, 200, 400, 800, 1600], annealers, config)


def measure_cold_start(config: Config) -> Iterator[Row]:
    """Time a new process, with no compilation cache, that runs 32 anneals of 1000 sweeps on a graph like G1."""
    config.skip_if_quick()
    setup = "import numpy as np; weights = np.triu(np.random.default_rng(0).random((800, 800)) < 0.06, 1) * 1.0"
    scripts = {"jaxnet": "import jaxnet as jn; jn.solve(jn.MaxCut(weights), restarts=32, steps=1000)"}
    if is_installed("dwave"):
        scripts["dwave"] = (
            "import dimod; from dwave.samplers import SimulatedAnnealingSampler;"
            "SimulatedAnnealingSampler().sample(dimod.BQM(weights, 'SPIN'), num_reads=32, num_sweeps=1000)"
        )
    calls = {name: functools.partial(profile_script, f"{setup}; {script}") for name, script in scripts.items()}
    yield {**time_with_cooldown(calls, config.repeat_count)}


def compare_at_equal_time(config: Config) -> Iterator[Row]:
    """Report the best known cut minus the best cut after 2 s and after 10 s. dwave runs one anneal on each core."""
    for path, metadata in list_instances(config, "gset/best_known.csv"):
        problem, best_known = jn.load(path), int(metadata["best_known"])
        row: Row = {"graph": problem.name, "n": problem.n, "best known": best_known}
        peers = {} if config.is_quick else make_peer_annealers(problem, ("dwave",))
        for time_limit in (0.05,) if config.is_quick else (2, 10):
            row[f"jaxnet {time_limit} s"] = best_known - jn.solve(problem, time_limit=time_limit).value
            for name, annealer in peers.items():
                cuts = _anneal_for_duration(annealer, time_limit, initial_sweeps=10**7 // problem.n)
                row[f"{name} {time_limit} s"] = best_known - int(cuts.max())
        yield row


def measure_beasley_qubos(config: Config) -> Iterator[Row]:
    """Solve Beasley's QUBOs with `time_limit=5`, and with the best known value as `target`."""
    for path, metadata in list_instances(config, "bqp/best_known.csv"):
        best_known = int(metadata["best_known"])
        result = jn.solve(jn.load(path, maximize=metadata["sense"] == "max"), time_limit=5, target=best_known)
        yield {"instance": metadata["name"], "best known": best_known, "value": result.value, "seconds": result.seconds}


def measure_size_scaling(config: Config) -> Iterator[Row]:
    """Time 128 restarts of 50 sweeps on graphs with two edges per vertex, in a new process, excluding compilation."""
    config.skip_if_quick()
    for vertex_count in (20_000, 100_000, 1_000_000):
        seconds, peak_megabytes = profile_script(_SCALING_SCRIPT, vertex_count)
        yield {
            "vertices": vertex_count,
            "seconds": seconds,
            "ns an update": 1e9 * seconds / (vertex_count * 128 * 50),
            "peak MB": peak_megabytes,
        }


def _time_search_without_target(problem: jn.MaxCut, target: float) -> Row:
    """Return the mean time of `jn.solve(problem)` over 10 seeds, and how many of them reach `target`."""
    results = [jn.solve(problem, seed=seed) for seed in range(10)]
    hit_count = sum(result.value >= target - 1e-9 * abs(target) for result in results)
    return {"no target, mean ms": 1000 * np.mean([result.seconds for result in results]), "hits of 10": hit_count}


def _make_jaxnet_annealer(problem: jn.MaxCut, preset: str = "annealed_hopfield", **overrides: object) -> Annealer:
    """Return `jn.solve` with the network `preset` and the parameters `overrides`, in the interface of the peers."""
    network = jn.presets.get(preset, **overrides)
    return lambda sweeps, restarts, seed: jn.solve(problem, network, restarts=restarts, steps=sweeps, seed=seed).values


def _time_annealer(annealer: Annealer, sweeps: int, restarts: int, seed: int) -> tuple[float, np.ndarray]:
    """Return the seconds and the cut values of one call of `annealer`."""
    return time_call(lambda: annealer(sweeps, restarts, seed))


def _compare_times_to_solution(
    problem: jn.MaxCut,
    target: float,
    sweep_counts: Sequence[int],
    jaxnet_annealers: Mapping[str, tuple[Annealer, int]],
    config: Config,
) -> Row:
    """Return the time to solution in milliseconds of each of `jaxnet_annealers` and of each installed peer.

    `jaxnet_annealers` maps a name to an annealer and its batch size. "× best peer" refers to its first entry.
    """
    estimate_seconds = functools.partial(
        _estimate_time_to_solution,
        target=target,
        sweep_counts=sweep_counts,
        sampling_seconds=0.01 if config.is_quick else _SAMPLING_SECONDS,
    )
    peers = {} if config.is_quick else make_peer_annealers(problem, _PEERS)
    jaxnet_seconds = {
        name: estimate_seconds(annealer, batch_size=batch_size, min_batch_size=batch_size)
        for name, (annealer, batch_size) in jaxnet_annealers.items()
    }
    peer_seconds = {
        name: estimate_seconds(annealer, batch_size=6 * get_core_count(), min_batch_size=get_core_count())
        for name, annealer in peers.items()
    }
    return {
        "graph": problem.name,
        **{f"{name} ms": 1000 * seconds for name, seconds in (jaxnet_seconds | peer_seconds).items()},
        "× best peer": min(peer_seconds.values(), default=math.nan) / next(iter(jaxnet_seconds.values())),
    }


def _estimate_time_to_solution(
    annealer: Annealer,
    target: float,
    sweep_counts: Sequence[int],
    batch_size: int,
    min_batch_size: int,
    sampling_seconds: float,
) -> float:
    """Return the seconds to reach the cut `target` with probability 0.99, minimized over `sweep_counts`.

    At each sweep count, calls of `batch_size` restarts estimate the success probability for `sampling_seconds`. The
    result is at least the time of one call of `min_batch_size` restarts. It is infinite if no sweep count had
    `_MIN_SUCCESSES` successes.
    """
    annealer(sweep_counts[0], batch_size, 0)  # the first call may compile
    best_seconds = math.inf
    for sweeps in sweep_counts:
        call_seconds: list[float] = []
        successes: list[bool] = []
        while sum(call_seconds) < sampling_seconds:
            seconds, cuts = _time_annealer(annealer, sweeps, batch_size, seed=len(call_seconds) + 1)
            call_seconds.append(seconds)
            successes.extend(cuts >= target - 1e-9 * abs(target))
        median_seconds = np.median(call_seconds)
        if sum(successes) >= _MIN_SUCCESSES:
            call_count = compute_restarts_to_solution(float(np.mean(successes))) / batch_size
            min_seconds = min(_time_annealer(annealer, sweeps, min_batch_size, seed=0)[0] for _ in range(3))
            best_seconds = min(best_seconds, max(median_seconds * call_count, min_seconds))
        # Stop once the smallest call takes longer than the best estimate, or too long to be sampled.
        if median_seconds * min_batch_size / batch_size > min(best_seconds, sampling_seconds / 4):
            break
    return best_seconds


def _anneal_for_duration(annealer: Annealer, time_limit: float, initial_sweeps: int) -> np.ndarray:
    """Return the cuts of one anneal per core, with the sweeps increased until it takes over 90% of `time_limit`."""
    sweeps = initial_sweeps
    while True:
        seconds, cuts = _time_annealer(annealer, sweeps, get_core_count(), seed=1)
        if seconds > 0.9 * time_limit:
            return cuts
        # The time of a short call is mostly setup, so it is extrapolated only to 30% of the limit.
        sweeps = int(sweeps * (1.05 if seconds > 0.15 * time_limit else 0.3) * time_limit / seconds)

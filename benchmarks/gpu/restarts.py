"""Restarts of `slf_tsp` on an accelerator, compared with plain JAX and with the throughput of the kernel alone."""

import functools

import jax
import numpy as np

import jaxnet as jn
from benchmarks.gpu.kernel_rate import measure_kernel_rate
from benchmarks.harness.config import Config, Measurements, Row
from benchmarks.harness.environment import require_accelerator
from benchmarks.harness.report import compare_with_minimum, get_result_setting
from benchmarks.harness.timing import time_warm_calls
from benchmarks.peers.tour_networks import STEP_FUNCTIONS, solve_on_device
from benchmarks.problems.generators import make_random_tsp

# (city count, restart counts, target speedup)
_CASES = [(10, (10_000, 500_000), 5), (30, (10_000, 50_000), 4), (100, (10_000, 20_000), 2.5)]


def measure_solve(config: Config) -> Measurements:
    """Compare `jn.solve` with `jit(vmap(scan))` on the same device, for 2000 steps of `slf_tsp` with no early stop.

    Both return each restart's tour length to the host. The peer's initial states are drawn outside its timing.
    """
    return {
        f"{city_count} cities, {restarts:,} restarts": functools.partial(
            _compare_solve_with_jax, city_count, restarts, target_speedup, config
        )
        for city_count, restart_counts, target_speedup in ([(6, (20,), 5)] if config.is_quick else _CASES)
        for restarts in restart_counts
    }


def measure_study(config: Config) -> Measurements:
    """Compare the update rate of `jn.study` with the kernel's alone, for `slf_tsp` on ten cities with no early stop."""
    restarts = 20 if config.is_quick else 10_000_000
    return {f"{restarts:,} restarts": functools.partial(_compare_study_with_kernel, restarts, config)}


def _compare_solve_with_jax(city_count: int, restarts: int, target_speedup: float, config: Config) -> Row:
    """Return the times and the percentages of valid tours of `jn.solve` and of `jit(vmap(scan))`."""
    require_accelerator(config)
    problem, network, steps = make_random_tsp(city_count), jn.presets.slf_tsp(), 20 if config.is_quick else 2000
    distances = jax.device_put(np.asarray(network.prepare(problem).distances, np.float32))
    initial_states = jn.starts(network, problem, restarts)
    calls = {
        "jaxnet": lambda: jn.solve(problem, network, restarts=restarts, steps=steps, early_stop=False, progress=False),
        "peer": lambda: np.asarray(solve_on_device(STEP_FUNCTIONS["slf_tsp"], initial_states, distances, steps)),
    }
    timing, peer_timing = time_warm_calls(calls, config).values()
    return {
        "kernel": get_result_setting(timing.result, "kernel"),
        "first call": timing.first_seconds,
        "seconds": timing.seconds,
        "ps per update": 1e12 * timing.seconds / (restarts * steps * city_count**2),
        "peer seconds": peer_timing.seconds,
        "% valid": 100 * timing.result.valid_rate,
        "peer % valid": 100 * float(np.isfinite(peer_timing.result).mean()),
        **compare_with_minimum("speedup", peer_timing.seconds / timing.seconds, target_speedup),
    }


def _compare_study_with_kernel(restarts: int, config: Config) -> Row:
    """Return the neuron update rates of `jn.study` and of the kernel alone, and their ratio."""
    device = require_accelerator(config)
    problem, network = make_random_tsp(10), jn.presets.slf_tsp(steps=20 if config.is_quick else 2000)
    kernel_rate = None
    if device.platform != "cpu":  # a CPU only interprets the kernel
        kernel_rate = measure_kernel_rate(network, problem)
    call = functools.partial(jn.study, network, problem, restarts=restarts, early_stop=False, progress=False)
    (timing,) = time_warm_calls({"study": call}, config).values()
    study_rate = restarts * float(timing.result["mean_steps"][0]) * problem.n**2 / timing.seconds
    return {
        "kernel": get_result_setting(timing.result, "kernel"),
        "seconds": timing.seconds,
        "updates per ns": study_rate / 1e9,
        "kernel updates per ns": kernel_rate and kernel_rate / 1e9,
        **compare_with_minimum("fraction", kernel_rate and study_rate / kernel_rate, 0.8),
    }

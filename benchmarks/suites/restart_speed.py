"""The speed of restarts in `jn.solve`, compared with the same networks in NumPy, JAX and Numba."""

import importlib.util
import math
import time
import timeit
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import threadpoolctl

import jaxnet as jn
from benchmarks.harness.config import Config, Row
from benchmarks.harness.environment import get_core_count
from benchmarks.harness.timing import time_with_cooldown
from benchmarks.peers.tour_networks import (
    STEP_FUNCTIONS,
    compute_tour_lengths,
    run_batched_numpy,
    run_numpy_loop,
    run_vmapped_scan,
)
from benchmarks.problems.generators import make_random_tsp

_MAX_LOOP_RESTARTS = 8  # the NumPy loop's time is proportional to its restarts, so it is extrapolated from this many
_PRODUCT_BATCH_NEURONS = 50_000


def measure_slf(config: Config) -> Iterator[Row]:
    """Time 2000 warm steps of `slf_tsp`, including decoding. A ratio is a peer's time divided by jaxnet's."""
    for city_count, restarts in [(6, 20)] if config.is_quick else [(10, 1024), (30, 256), (100, 128)]:
        yield _compare_with_peers("slf_tsp", city_count, restarts, config)


def measure_few_restarts(config: Config) -> Iterator[Row]:
    """Time 2000 warm steps of `slf_tsp` with 1 and 100 restarts. A ratio is a peer's time divided by jaxnet's."""
    for restarts in (1,) if config.is_quick else (1, 100):
        for city_count in (6,) if config.is_quick else (10, 30, 100):
            yield _compare_with_peers("slf_tsp", city_count, restarts, config)


def measure_other_presets(config: Config) -> Iterator[Row]:
    """Time 2000 warm steps of each published preset but `slf_tsp`. Only jaxnet also tracks the best tour so far."""
    for preset in [name for name in STEP_FUNCTIONS if name != "slf_tsp"]:
        for city_count, restarts in [(6, 20)] if config.is_quick else [(10, 1024), (30, 256), (100, 32)]:
            yield _compare_with_peers(preset, city_count, restarts, config)


def measure_run_restarts(config: Config) -> Iterator[Row]:
    """Time 2000 warm steps of `slf_tsp` in `jit(vmap(run_restarts))` over 4 instances, without early stopping.

    A ratio is another call's time divided by that of `run_restarts`. Only `solve` runs a batch on every core.
    """
    for city_count, restarts in [(6, 20)] if config.is_quick else [(10, 256), (30, 64)]:
        yield _compare_with_solve_and_rollout(city_count, restarts, config)


def _compare_with_solve_and_rollout(city_count: int, restarts: int, config: Config) -> Row:
    """Return the time of `run_restarts`, and the ratios of the other calls' wall-clock and CPU times to its own."""
    network, steps = jn.presets.slf_tsp(), 20 if config.is_quick else 2000
    cities = np.random.default_rng(0).random((4, city_count, 2))
    problems = [jn.TSP.from_coordinates(xy) for xy in cities]
    states = jn.starts(network, problems[0], restarts)

    @jax.jit
    @jax.vmap
    def run_restarts(xy: jax.Array) -> jn.Restarts:
        problem = jn.TSP.from_coordinates(xy)
        return jn.run_restarts(network, problem, jax.random.key(0), restarts, steps, early_stop=False)

    @jax.jit
    @jax.vmap
    def run_rollouts(xy: jax.Array) -> jax.Array:
        return jax.vmap(lambda state: jn.rollout(network, jn.TSP.from_coordinates(xy), state, steps))(states)

    calls = {
        "run_restarts": lambda: jax.block_until_ready(run_restarts(cities)),
        "solve": lambda: jn.solve(problems, network, restarts=restarts, steps=steps, early_stop=False, progress=False),
        "vmap(rollout)": lambda: jax.block_until_ready(run_rollouts(cities)),
    }
    seconds = time_with_cooldown(calls, config.repeat_count)
    cpu_seconds = {name: timeit.timeit(call, timer=time.process_time, number=1) for name, call in calls.items()}
    peers = ("solve", "vmap(rollout)")
    return {
        "cities": city_count,
        "restarts": restarts,
        "seconds": seconds["run_restarts"],
        **{f"× {peer}": seconds[peer] / seconds["run_restarts"] for peer in peers},
        **{f"× {peer}, CPU time": cpu_seconds[peer] / cpu_seconds["run_restarts"] for peer in peers},
    }


def _compare_with_peers(preset: str, city_count: int, restarts: int, config: Config) -> Row:
    """Return jaxnet's time for `restarts` runs of `preset` on a random TSP, and the ratio of each peer's time to it."""
    problem, network, step_function = make_random_tsp(city_count), jn.presets.get(preset), STEP_FUNCTIONS[preset]
    steps = 20 if config.is_quick else 2000
    distances = np.asarray(network.prepare(problem).distances, np.float32)
    device_states = jn.starts(network, problem, restarts)
    states = np.asarray(device_states)

    calls = {
        "jaxnet": lambda: jn.solve(problem, network, restarts=restarts, steps=steps, early_stop=False, progress=False),
        "jit(vmap(scan))": lambda: compute_tour_lengths(
            jax.device_get(run_vmapped_scan(step_function, device_states, distances, steps)), distances
        ),
        "batched NumPy": lambda: compute_tour_lengths(
            run_batched_numpy(step_function, states, distances, steps), distances
        ),
        "NumPy loop": lambda: compute_tour_lengths(
            run_numpy_loop(step_function, states[:_MAX_LOOP_RESTARTS], distances, steps), distances
        ),
    }
    calls["products alone"] = lambda: _run_matrix_products(distances, restarts, steps)
    if preset == "slf_tsp" and not config.is_quick and importlib.util.find_spec("numba"):
        from benchmarks.peers.numba_slf import run_numba_slf

        calls["Numba"] = lambda: compute_tour_lengths(run_numba_slf(states, distances, steps), distances)
    seconds = time_with_cooldown(calls, config.repeat_count)
    seconds["NumPy loop"] *= restarts / min(restarts, _MAX_LOOP_RESTARTS)
    jaxnet_seconds, product_seconds = seconds.pop("jaxnet"), seconds.pop("products alone")
    return {
        "network": preset,
        "cities": city_count,
        "restarts": restarts,
        "seconds": jaxnet_seconds,
        "ns per neuron": jaxnet_seconds / (restarts * steps * city_count**2) * 1e9,
        **{f"× {peer}": peer_seconds / jaxnet_seconds for peer, peer_seconds in seconds.items()},
        "jit(vmap(scan)) / products alone": seconds["jit(vmap(scan))"] / product_seconds,
    }


def _run_matrix_products(distances: np.ndarray, restarts: int, steps: int) -> None:
    """Compute only the n × n products of `restarts` runs, by BLAS on every core, in batches that fit in its cache."""
    n, core_count = len(distances), get_core_count()
    batch_count = core_count * math.ceil(restarts * n**2 / (core_count * _PRODUCT_BATCH_NEURONS))

    def run_batch(indices: np.ndarray) -> None:
        outputs, products = np.ones((2, n, n * len(indices)), np.float32)
        for _ in range(steps):
            np.matmul(distances, outputs, out=products)

    with threadpoolctl.threadpool_limits(1), ThreadPoolExecutor(core_count) as pool:
        list(pool.map(run_batch, np.array_split(np.arange(restarts), min(batch_count, restarts))))

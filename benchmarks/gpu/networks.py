"""Each network on an accelerator, compared with the same call on all CPU cores."""

from collections.abc import Iterator

import jax
import numpy as np

import jaxnet as jn
from benchmarks.harness.config import Config, Row
from benchmarks.harness.environment import get_cpu_device, require_accelerator
from benchmarks.harness.timing import time_first_and_warm_calls
from benchmarks.problems.convex_programs import generate_beamforming_data, generate_sensing_data
from benchmarks.problems.generators import (
    draw_signs,
    make_dense_graph,
    make_random_graph,
    make_random_tsp,
    make_rastrigin_problem,
)
from benchmarks.workloads import Call


def measure_networks(config: Config) -> Iterator[Row]:
    """Time warm calls with default settings. The number after a problem is its number of restarts."""
    require_accelerator(config)
    calls = _build_tour_calls()
    if not config.is_quick:
        calls |= _build_spin_calls() | _build_continuous_calls()
    for name, call in list(calls.items())[: 1 if config.is_quick else None]:
        first_seconds, seconds = time_first_and_warm_calls(call, config.repeat_count)
        with jax.default_device(get_cpu_device()):
            _, host_seconds = time_first_and_warm_calls(call, config.repeat_count)
        yield {
            "call": name,
            "first call": first_seconds,
            "seconds": seconds,
            "host seconds": host_seconds,
            "speedup": host_seconds / seconds,
        }


def _make_solve_call(
    problem: jn.TSP | jn.MaxCut | jn.Function, network: str | None, restarts: int, steps: int | None = None
) -> Call:
    return lambda: jn.solve(problem, network, restarts=restarts, steps=steps)


def _build_tour_calls() -> dict[str, Call]:
    """Return calls of `jn.solve`, `jn.study` and `jn.tune` with the TSP networks, by row name."""
    tsp_10, tsp_30, tsp_100 = map(make_random_tsp, (10, 30, 100))
    return {
        "slf_tsp, 10 cities, 100 restarts": _make_solve_call(tsp_10, "slf_tsp", 100),
        "slf_tsp, 10 cities, 100,000": _make_solve_call(tsp_10, "slf_tsp", 100_000),
        "slf_tsp, 30 cities, 10,000": _make_solve_call(tsp_30, "slf_tsp", 10_000),
        "chen_aihara_tsp, 30 cities, 10,000": _make_solve_call(tsp_30, "chen_aihara_tsp", 10_000),
        "hopfield_tank_tsp, 30 cities, 4096": _make_solve_call(tsp_30, "hopfield_tank_tsp", 4096),
        "improved_hopfield_tsp, 10 cities, 10,000": _make_solve_call(tsp_10, "improved_hopfield_tsp", 10_000),
        "potts, 100 cities, 1024": _make_solve_call(tsp_100, "potts", 1024),
        "study, 100 grid points × 1000": lambda: jn.study(
            "slf_tsp", tsp_10, grid={"D": np.linspace(1, 3, 10), "lam": np.linspace(0, 1, 10)}, restarts=1000
        ),
        "tune, 8 problems, 20 updates": lambda: jn.tune(
            "slf_tsp", [make_random_tsp(10, seed) for seed in range(8)], ["A", "B", "D", "lam"], updates=20
        ),
    }


def _build_spin_calls() -> dict[str, Call]:
    """Return calls of the Max-Cut networks and of the associative memories, by row name."""
    small_graph = make_random_graph(800, 20_000, draw_signs)
    large_graph = make_random_graph(20_000, 40_000, draw_signs)
    dense_graph = make_dense_graph(2000)
    patterns = draw_signs(np.random.default_rng(0), (50, 1024))
    is_flipped = np.random.default_rng(1).random((10_000, 1024)) < 0.1
    cues = np.tile(patterns, (200, 1)) * np.where(is_flipped, -1, 1)
    memory, dense_memory = jn.Memory(patterns), jn.Memory(patterns, rule="dense")
    return {
        "annealed_hopfield, 800 vertices, 128": _make_solve_call(small_graph, "annealed_hopfield", 128),
        "annealed_hopfield, 800 vertices, 8192": _make_solve_call(small_graph, "annealed_hopfield", 8192),
        "annealed_hopfield, 20,000 vertices, 1024": _make_solve_call(large_graph, "annealed_hopfield", 1024),
        "simulated_bifurcation, dense 2000, 1024": _make_solve_call(dense_graph, "simulated_bifurcation", 1024, 500),
        "slf_spins, 800 vertices, 1024": _make_solve_call(small_graph, "slf_spins", 1024),
        "recall, 10,000 cues of 1024 bits": lambda: memory.recall(cues),
        "the same, dense memory": lambda: dense_memory.recall(cues),
    }


def _build_continuous_calls() -> dict[str, Call]:
    """Return calls of the convex solver, of global minimization and of the analyses, by row name."""
    mvdr_programs = [generate_beamforming_data(32, seed).build_program() for seed in range(1024)]
    basis_pursuit_programs = [generate_sensing_data(32, 128, seed).build_program() for seed in range(1024)]
    rastrigin = make_rastrigin_problem(10)
    grid_500 = np.linspace(0, 1, 500)
    return {
        "one MVDR program, n = 32": lambda: jn.solve(mvdr_programs[0]),
        "1024 MVDR programs": lambda: jn.solve(mvdr_programs),
        "1024 basis pursuits": lambda: jn.solve(basis_pursuit_programs),
        "Rastrigin in 10 dimensions": lambda: jn.solve(rastrigin),
        "the same, 100,000 restarts": _make_solve_call(rastrigin, None, 100_000),
        "simulate: Lorenz, 10,000 steps": lambda: jn.simulate(jn.Lorenz()),
        "lyapunov: Lorenz": lambda: jn.lyapunov(jn.Lorenz(), steps=20_000),
        "lyapunov: the neuron, 500 × 500": lambda: jn.lyapunov("slf_neuron", grid={"z0": grid_500, "lam": grid_500}),
        "lyapunov: k = 1 of 10,000 neurons": lambda: jn.lyapunov("slf_tsp", make_random_tsp(100), k=1),
        "bifurcation: Lorenz, 500 values": lambda: jn.bifurcation(jn.Lorenz(), "rho", 200 * grid_500),
    }

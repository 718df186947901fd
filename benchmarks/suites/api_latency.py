"""The time of the first call and of a warm call of each public entry point, at two input sizes."""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

import jaxnet as jn
from benchmarks.harness.config import Config, Row
from benchmarks.harness.timing import time_first_and_warm_calls
from benchmarks.problems.convex_programs import generate_beamforming_data
from benchmarks.problems.generators import (
    draw_signs,
    make_random_graph,
    make_random_tsp,
    make_rastrigin_problem,
    make_two_neuron_circuit,
)


def measure_latencies(config: Config) -> Iterator[Row]:
    """Time the first call, which compiles, and warm calls with default settings, at a typical size and at 10× that."""
    config.skip_if_quick()
    with tempfile.TemporaryDirectory() as directory:
        typical_calls, large_calls = (_build_calls(scale, Path(directory)) for scale in (1, 10))
        for name in typical_calls:
            row: Row = {"call": name}
            row["first"], row["warm"] = time_first_and_warm_calls(typical_calls[name], config.repeat_count)
            row["10× first"], row["10× warm"] = time_first_and_warm_calls(large_calls[name], config.repeat_count)
            yield row


def _build_calls(scale: int, directory: Path) -> dict[str, Callable[[], object]]:
    """Return the calls by name, at `scale` times the sizes in their names. Their files are written to `directory`."""
    rng = np.random.default_rng(scale)
    small_tsp, tsp = make_random_tsp(10), make_random_tsp(100 * scale)
    qap = jn.QAP(*rng.integers(9, size=(2, 12 * scale, 12 * scale)))
    graph = make_random_graph(500 * scale, 2500 * scale, lambda rng, count: rng.normal(size=count))
    rastrigin = make_rastrigin_problem(2 * scale)
    programs = [generate_beamforming_data(16, seed).build_program() for seed in range(100 * scale)]
    patterns = draw_signs(rng, (20, 400))
    cues = np.tile(patterns, (50 * scale, 1)) * rng.choice([-1, 1], (1000 * scale, 400), p=[0.1, 0.9])
    circuit, y_axis = make_two_neuron_circuit(), np.linspace(-1, 1, 30)
    result = jn.solve(small_tsp, "slf_tsp", restarts=1000 * scale)
    csv_path = directory / f"{scale}.csv"
    np.savetxt(csv_path, rng.random((10_000 * scale, 2)), delimiter=",")
    return {
        "solve: 100 cities": lambda: jn.solve(tsp),
        "solve: QAP of 12": lambda: jn.solve(qap),
        "solve: Max-Cut of 500": lambda: jn.solve(graph),
        "solve: function of 2": lambda: jn.solve(rastrigin),
        "solve: 100 convex programs": lambda: jn.solve(programs),
        "study: 1000 restarts × 3": lambda: jn.study(
            "slf_tsp", small_tsp, grid={"D": [1, 2, 3]}, restarts=1000 * scale
        ),
        "tune: 8 updates": lambda: jn.tune("slf_tsp", small_tsp, ["A", "B", "D", "lam"], updates=8 * scale),
        "simulate: 10,000 steps": lambda: jn.simulate(jn.Lorenz(), steps=10_000 * scale),
        "lyapunov: 100,000 steps": lambda: jn.lyapunov(jn.Lorenz(), steps=100_000 * scale),
        "bifurcation: 1000 values": lambda: jn.bifurcation(jn.Logistic(), "r", np.linspace(3, 4, 1000 * scale)),
        "settling_step: 100 starts": lambda: jn.settling_step("slf_tsp", small_tsp, restarts=100 * scale),
        "classify: 100 starts": lambda: jn.classify(jn.Lorenz(), restarts=100 * scale),
        "equilibria: 100 starts": lambda: jn.equilibria(jn.Lorenz(), restarts=100 * scale),
        "basins: 900 starts": lambda: jn.basins(circuit, np.linspace(-1, 1, 30 * scale), y_axis),
        "recall: 1000 cues": lambda: jn.Memory(patterns).recall(cues),
        "attractors: 1000 samples": lambda: jn.attractors(jn.Memory(patterns), samples=1000 * scale),
        "capacity: 100 neurons": lambda: jn.capacity(100 * scale, [0.05, 0.1, 0.15]),
        "load: 10,000 rows": lambda: jn.load(csv_path),
        "save and load: 1000 restarts": lambda: _save_and_load_result(result, directory / "result.json"),
    }


def _save_and_load_result(result: jn.Result, path: Path) -> jn.Result:
    jn.save(path, result, overwrite=True)
    return jn.load(path)

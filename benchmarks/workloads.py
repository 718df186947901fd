"""Calls of the public API at a specified size. Each `make_` function builds its inputs, and returns the call to time.

`benchmarks.regression` runs these against other versions of jaxnet, so this module and its imports may use only
jaxnet's public names. Any `options` are passed to the jaxnet function.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import jaxnet as jn
from benchmarks.harness.config import Config
from benchmarks.problems.convex_programs import generate_beamforming_data, generate_sensing_data
from benchmarks.problems.generators import (
    draw_signs,
    make_dense_graph,
    make_random_graph,
    make_random_tsp,
    make_rastrigin_problem,
    make_two_neuron_circuit,
)

type Call = Callable[[], object]
type Argument = int | str | dict[str, list[int]]

# The maximum of each size argument with `--quick`.
_MAX_QUICK_SIZES = {
    "city_count": 6,
    "vertex_count": 24,
    "dimension": 4,
    "restarts": 4,
    "count": 2,
    "steps": 20,
    "updates": 1,
}


class Workload(NamedTuple):
    """One of this module's `make_` functions, with its keyword arguments."""

    factory: Callable[..., Call]
    arguments: dict[str, Argument]

    def build_call(self, config: Config) -> Call:
        """Build the inputs, and return the call to time. `config.is_quick` limits the sizes to `_MAX_QUICK_SIZES`."""
        max_sizes = _MAX_QUICK_SIZES if config.is_quick else {}
        sizes = {name: min(value, max_sizes[name]) for name, value in self.arguments.items() if name in max_sizes}
        return self.factory(**self.arguments | sizes)


def define_workload(factory: Callable[..., Call], **arguments: Argument) -> Workload:
    """Return the workload for `factory(**arguments)`, without building its inputs."""
    return Workload(factory, arguments)


def make_tour_call(city_count: int, network: str | None = None, **options: Argument) -> Call:
    """Return a call of `jn.solve` on a random TSP."""
    problem = make_random_tsp(city_count)
    return lambda: jn.solve(problem, network, **options)


def make_sparse_cut_call(vertex_count: int, **options: Argument) -> Call:
    """Return a call of `jn.solve` on Max-Cut with ten edges per vertex and weights ±1."""
    problem = make_random_graph(vertex_count, 10 * vertex_count, draw_signs)
    return lambda: jn.solve(problem, **options)


def make_dense_cut_call(vertex_count: int, network: str | None = None, **options: Argument) -> Call:
    """Return a call of `jn.solve` on Max-Cut of a complete graph with weights ±1."""
    problem = make_dense_graph(vertex_count)
    return lambda: jn.solve(problem, network, **options)


def make_function_call(dimension: int, **options: Argument) -> Call:
    """Return a call of `jn.solve` on the Rastrigin function."""
    problem = make_rastrigin_problem(dimension)
    return lambda: jn.solve(problem, **options)


def make_mvdr_call(count: int, dimension: int) -> Call:
    """Return a call of `jn.solve` on `count` MVDR beamformers with `dimension` sensors each."""
    programs = [generate_beamforming_data(dimension, seed).build_program() for seed in range(count)]
    return lambda: jn.solve(programs)


def make_basis_pursuit_call(count: int, dimension: int) -> Call:
    """Return a call of `jn.solve` on `count` basis pursuit programs with `dimension // 4` measurements each."""
    programs = [generate_sensing_data(dimension // 4, max(dimension, 6), seed).build_program() for seed in range(count)]
    return lambda: jn.solve(programs)


def make_simulate_call(restarts: int, steps: int, record_every: int = 1) -> Call:
    """Return a call of `jn.simulate` on the Lorenz system."""
    return lambda: jn.simulate(jn.Lorenz(), restarts=restarts, steps=steps, record_every=min(record_every, steps))


def make_lyapunov_call(restarts: int, steps: int) -> Call:
    """Return a call of `jn.lyapunov` on the Lorenz system."""
    return lambda: jn.lyapunov(jn.Lorenz(), restarts=restarts, steps=steps)


def make_bifurcation_call(count: int) -> Call:
    """Return a call of `jn.bifurcation` on the logistic map, at `count` values of r."""
    return lambda: jn.bifurcation(jn.Logistic(), "r", np.linspace(3, 4, count))


def make_basins_call(count: int) -> Call:
    """Return a call of `jn.basins` on a grid of `count` × `count` initial states of a two-neuron circuit."""
    circuit, axis = make_two_neuron_circuit(), np.linspace(-1, 1, count)
    return lambda: jn.basins(circuit, axis, axis + 0.01)


def make_recall_call(count: int) -> Call:
    """Return a call of `Memory.recall` on `count` cues, each a stored pattern with 10% of its 400 bits flipped."""
    rng = np.random.default_rng(0)
    patterns = draw_signs(rng, (20, 400))
    cues = patterns[np.arange(count) % len(patterns)] * rng.choice([-1, 1], (count, 400), p=[0.1, 0.9])
    memory = jn.Memory(patterns)
    return lambda: memory.recall(cues)


def make_study_call(city_count: int, **options: Argument) -> Call:
    """Return a call of `jn.study` with `slf_tsp` on a random TSP."""
    problem = make_random_tsp(city_count)
    return lambda: jn.study("slf_tsp", problem, **options)


def make_tune_call(city_count: int, **options: Argument) -> Call:
    """Return a call of `jn.tune` for four parameters of `slf_tsp` on a random TSP."""
    problem = make_random_tsp(city_count)
    return lambda: jn.tune("slf_tsp", problem, ["A", "B", "D", "lam"], **options)

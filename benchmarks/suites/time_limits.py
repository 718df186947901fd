"""Adherence to `time_limit`, for networks with slow steps and for problems with a slow set-up."""

import functools
import time
from collections.abc import Callable

import numpy as np
from scipy import sparse
from scipy.spatial.distance import cdist

import jaxnet as jn
from benchmarks.harness.config import Config, Measurements, Row
from benchmarks.harness.report import compare_with_maximum
from benchmarks.problems.generators import draw_signs, make_random_tsp

type Constructor = Callable[[], jn.Problem]  # with its arguments already generated

_TIME_LIMIT, _MAX_RATIO = 1.0, 1.3
_GRID_CASES = ((10, 0.5), (100, 1), (300, 2), (1000, 5))  # cities and time limit


def measure_time_limit_overrun(config: Config) -> Measurements:
    """Divide the wall-clock time of `jn.solve` on a new problem, excluding compilation, by its `time_limit`."""
    measurements: Measurements = {}
    for preset in ("potts", "slf_tsp"):
        for city_count, time_limit in _GRID_CASES[: 1 if config.is_quick else None]:
            construct = functools.partial(make_random_tsp, city_count)
            measurements[f"{preset}, {city_count} cities"] = functools.partial(_measure, construct, time_limit, preset)
    for name, (generate, size) in _LARGE_PROBLEMS.items():
        size = size // 100 if config.is_quick else size
        measurements[name.format(size)] = functools.partial(_measure_large_problem, generate, size)
    return measurements


def _measure_large_problem(generate: Callable[[np.random.Generator, int], Constructor], size: int) -> Row:
    return _measure(generate(np.random.default_rng(0), size), _TIME_LIMIT)


def _measure(construct: Constructor, time_limit: float, preset: str | None = None) -> Row:
    start_time = time.perf_counter()
    problem = construct()
    solve_time = time.perf_counter()
    result = jn.solve(problem, preset, time_limit=time_limit)
    seconds = time.perf_counter() - solve_time - result.compile_seconds
    row: Row = {"constructor": solve_time - start_time, "limit": time_limit, "reported": result.seconds}
    row |= {"value": result.value, "origin": str(result.origin)}
    return row | compare_with_maximum("time / limit", seconds / time_limit, _MAX_RATIO)


def _generate_glass(rng: np.random.Generator, n: int) -> Constructor:
    return functools.partial(jn.Ising, np.triu(rng.normal(size=(n, n)), 1))


def _generate_cardinality_qubo(rng: np.random.Generator, n: int) -> Constructor:
    """Return Gaussian coefficients with the penalty 10·(Σx − n/5)²."""
    return functools.partial(jn.QUBO, rng.normal(size=(n, n)) + 10 - 4 * n * np.eye(n), offset=10 * (n / 5) ** 2)


def _generate_complete_graph(rng: np.random.Generator, n: int) -> Constructor:
    return functools.partial(jn.MaxCut, np.triu(draw_signs(rng, (n, n)), 1))


def _generate_sparse_glass(rng: np.random.Generator, n: int) -> Constructor:
    couplings = sparse.csr_array((rng.normal(size=3 * n), rng.integers(n, size=(2, 3 * n))), (n, n))
    return functools.partial(jn.Ising, couplings)


def _generate_asymmetric_matrix(rng: np.random.Generator, n: int) -> Constructor:
    return functools.partial(jn.TSP, rng.random((n, n)))


def _generate_symmetric_matrix(rng: np.random.Generator, n: int) -> Constructor:
    points = rng.random((n, 2))
    return functools.partial(jn.TSP, cdist(points, points))


def _generate_points(rng: np.random.Generator, n: int, dimension_count: int = 2) -> Constructor:
    return functools.partial(jn.TSP.from_coordinates, rng.random((n, dimension_count)))


def _generate_geographic_points(rng: np.random.Generator, n: int) -> Constructor:
    return functools.partial(jn.TSP.from_coordinates, rng.random((n, 2)) * (60, 120), "great_circle")


def _generate_qap(rng: np.random.Generator, n: int) -> Constructor:
    return functools.partial(jn.QAP, *rng.integers(100, size=(2, n, n)))


def _generate_set_cover(rng: np.random.Generator, n: int) -> Constructor:
    """Return n sets with random costs that must cover n/2 elements, each of which is in up to ten sets."""
    entries = np.arange(n // 2).repeat(10), rng.integers(n, size=n // 2 * 10)
    incidence = sparse.csr_array((np.ones(n // 2 * 10), entries), (n // 2, n)).sign()
    return functools.partial(jn.BinaryProgram, rng.integers(1, 100, n), A_ub=-incidence, b_ub=-1)


_LARGE_PROBLEMS: dict[str, tuple[Callable[[np.random.Generator, int], Constructor], int]] = {
    "dense Ising, {:,} spins": (_generate_glass, 5000),
    "dense QUBO with a penalty, {:,} bits": (_generate_cardinality_qubo, 5000),
    "dense Max-Cut, {:,} vertices": (_generate_complete_graph, 5000),
    "sparse Ising, {:,} spins": (_generate_sparse_glass, 200_000),
    "asymmetric matrix, {:,} cities": (_generate_asymmetric_matrix, 4000),
    "symmetric matrix, {:,} cities": (_generate_symmetric_matrix, 4000),
    "plane, {:,} cities": (_generate_points, 100_000),
    "plane without a network, {:,} cities": (_generate_points, 1_000_000),
    "sphere, {:,} cities": (_generate_geographic_points, 100_000),
    "50 dimensions, {:,} cities": (functools.partial(_generate_points, dimension_count=50), 20_000),
    "QAP, {:,} facilities": (_generate_qap, 800),
    "set cover, {:,} sets": (_generate_set_cover, 100_000),
}

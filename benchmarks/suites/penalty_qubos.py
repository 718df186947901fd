"""The default search on generated QUBOs with penalty terms, beside D-Wave's tabu sampler."""

import functools
import math
from collections.abc import Callable

import numpy as np

import jaxnet as jn
from benchmarks.harness.config import Config, Measurements, Row
from benchmarks.harness.environment import is_installed
from benchmarks.peers.highs import run_highs
from benchmarks.problems import binary_programs as programs
from benchmarks.problems import penalty_qubos as qubos
from benchmarks.problems.penalty_qubos import PenaltyInstance

_SEED = 1000
_SECONDS, _QUICK_SECONDS = 3, 0.1
_REFERENCE_SECONDS = 1
_MAX_GAP = 0.01

FAMILIES: dict[str, Callable[[int], PenaltyInstance]] = {
    "10 of 201": functools.partial(qubos.generate_selection, 201, 10),
    "portfolio, 30 of 500": functools.partial(qubos.generate_portfolio, 500, 30),
    "densest subgraph, 30 of 300": functools.partial(qubos.generate_densest_subgraph, 300, 30),
    "bisection, 300 vertices": functools.partial(qubos.generate_bisection, 300),
    "one-hot, 40 groups of 6": functools.partial(qubos.generate_one_hot_groups, 40, 6),
    "assignment, 30 × 30": functools.partial(qubos.generate_assignment, 30),
    "assignment, 60 × 60": functools.partial(qubos.generate_assignment, 60),
    "TSP, 30 cities": functools.partial(qubos.generate_tsp, 30),
    "QAP, 15 facilities": functools.partial(qubos.generate_qap, 15),
    "3-coloring, 200 vertices": functools.partial(qubos.generate_coloring, 200, 4.6, 3),
    "set partitioning, 40 × 300": functools.partial(qubos.generate_set_partitioning, 40, 300),
    "4 overlapping counts": functools.partial(qubos.generate_overlapping_counts, 200, 4),
    "30 one-hot groups, 3 weighted equalities": lambda seed: qubos.add_penalties(
        jn.BinaryProgram(**programs.generate_weighted_choice(30, 4, 3, seed)), 500
    ),
    "facility location, 10 × 30": functools.partial(qubos.generate_facility_location, 10, 30),
    "shortest path, 12 × 12 grid": functools.partial(qubos.generate_shortest_path, 12),
    "knapsack, 12 items": functools.partial(qubos.generate_knapsack, 12, 1, 1000),
    "knapsack, 60 items × 5": functools.partial(qubos.generate_knapsack, 60, 5, 100),
    "knapsack, unary slack": functools.partial(qubos.generate_knapsack, 40, 2, 10, slack="unary"),
    "knapsack, one-hot slack": functools.partial(qubos.generate_knapsack, 20, 1, 30, slack="one-hot"),
    "knapsack, weak penalty": functools.partial(qubos.generate_knapsack, 50, 1, 1000, weight=0.0002),
    "quadratic knapsack, 100 items": lambda seed: qubos.add_penalties(
        jn.BinaryProgram(**programs.generate_quadratic_knapsack(100, seed)), 5000
    ),
    "generalized assignment, 5 × 30": lambda seed: qubos.add_penalties(
        jn.BinaryProgram(**programs.generate_generalized_assignment(5, 30, seed)), 500
    ),
}


def compare_with_tabu(config: Config) -> Measurements:
    """Give jaxnet and `TabuSampler` 3 s each on a QUBO with shuffled variables. The time excludes compilation.

    A gap is relative to the best of both results and a reference, which is computed on the problem that the QUBO
    encodes: by HiGHS if that is linear, and otherwise by jaxnet, for 1 s.
    """
    names, seconds = (["knapsack, 12 items"], _QUICK_SECONDS) if config.is_quick else (FAMILIES, _SECONDS)
    return {name: functools.partial(_compare_solvers, name, seconds) for name in names}


def _compare_solvers(name: str, seconds: float) -> Row:
    qubo, source = qubos.shuffle_variables(FAMILIES[name](_SEED), _SEED)
    values = {"jaxnet": jn.solve(qubo, time_limit=seconds).value}
    if is_installed("dwave"):
        values["tabu"] = run_tabu(qubo, seconds)
    reference, is_proved = compute_reference(source)
    best = min(reference, *values.values())
    gaps = {solver: round((value - best) / abs(best), 8) for solver, value in values.items()}
    row: Row = {"problem": name, "bits": qubo.n, "best": best, "proved": is_proved and math.isclose(best, reference)}
    row |= {f"{solver} gap %": 100 * gap for solver, gap in gaps.items()}
    return row | {"met": gaps["jaxnet"] <= min(_MAX_GAP, *gaps.values())}


def run_tabu(qubo: jn.QUBO, seconds: float) -> float:
    """Return the value of one read of `TabuSampler`, which restarts by itself until its timeout."""
    import dimod
    from dwave.samplers import TabuSampler

    model = dimod.BQM(qubo.Q if isinstance(qubo.Q, np.ndarray) else qubo.Q.toarray(), "BINARY")
    return float(qubo.evaluate(TabuSampler().sample(model, timeout=int(1000 * seconds), seed=_SEED).first.sample))


def compute_reference(source: jn.Problem) -> tuple[float, bool]:
    """Return the lowest known cost of `source`, and whether it is proved optimal."""
    if not isinstance(source, jn.BinaryProgram) or source.Q.nnz:
        return source.sign * jn.solve(source, time_limit=_REFERENCE_SECONDS).value, False
    solution, is_proved = run_highs(source, 5 * _REFERENCE_SECONDS)
    return float(source.compute_costs(solution)), is_proved

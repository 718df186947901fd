"""The overhead of solving many small problems in one call, relative to as many restarts on one problem."""

import functools
from collections.abc import Callable

import jaxnet as jn
from benchmarks.harness.config import Config, Measurements, Row
from benchmarks.harness.report import compare_with_maximum
from benchmarks.harness.timing import time_warm_calls
from benchmarks.problems.generators import make_random_tsp

_RESTARTS_PER_PROBLEM = 6


def measure_problem_batches(config: Config) -> Measurements:
    """Compare `slf_tsp` on 300 eleven-city problems with 6 restarts each, with 1800 restarts on one of them."""
    entry_points = {"solve": _run_solve, "study": _run_study}
    return {name: functools.partial(_compare_with_one_problem, run, config) for name, run in entry_points.items()}


def _compare_with_one_problem(run_restarts: Callable[[list[jn.TSP], int], object], config: Config) -> Row:
    """Time `run_restarts(problems, restarts)` on many problems, and on one problem with the same total of restarts."""
    problems = [make_random_tsp(11, seed) for seed in range(3 if config.is_quick else 300)]
    calls = {
        "many problems": lambda: run_restarts(problems, _RESTARTS_PER_PROBLEM),
        "one problem": lambda: run_restarts(problems[:1], _RESTARTS_PER_PROBLEM * len(problems)),
    }
    many_seconds, one_seconds = (timing.seconds for timing in time_warm_calls(calls, config).values())
    return {
        "seconds": many_seconds,
        "seconds on one problem": one_seconds,
        **compare_with_maximum("ratio", many_seconds / one_seconds, 1.5),
    }


def _run_solve(problems: list[jn.TSP], restarts: int) -> list[jn.Result]:
    return jn.solve(problems, "slf_tsp", restarts=restarts, progress=False)


def _run_study(problems: list[jn.TSP], restarts: int) -> jn.Table:
    return jn.study("slf_tsp", problems, restarts=restarts, progress=False)

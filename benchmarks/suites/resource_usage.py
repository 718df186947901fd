"""The startup time of the command line, and memory use."""

import functools
import itertools
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator

from benchmarks.harness.config import CHECKOUT_DIRECTORY, Config, Row
from benchmarks.harness.timing import profile_script, time_warm_calls

_COMMANDS = [
    "--help",
    "solve hopfield10",
    "solve hopfield30 --network slf_tsp --restarts 100",
    "tune hopfield10 --network slf_tsp --params D,lam --updates 8",
    "study hopfield10 --network slf_tsp --grid D=1,2,3 --restarts 1000",
]
_RESTARTS_SCRIPT = """
import sys, jaxnet as jn
print(jn.solve(jn.load('hopfield10'), sys.argv[1], restarts=int(sys.argv[2])).seconds)
"""
_JAX_SCRIPT = "import jax; jax.numpy.zeros(1).block_until_ready()"
_GROWTH_SCRIPT = """
import sys, numpy as np, psutil, jaxnet as jn
from benchmarks.problems import generators
problem_factories = [
    lambda index: generators.make_random_tsp(20 + index),
    lambda index: generators.make_dense_graph(20 + index),
    lambda index: jn.QAP(*np.random.default_rng(0).integers(9, size=(2, 8 + index, 8 + index))),
    lambda index: generators.make_rastrigin_problem(2 + index),
]
solve_count, interval = map(int, sys.argv[1:])
for count in range(solve_count):
    index, kind = divmod(count, len(problem_factories))
    jn.solve(problem_factories[kind](index), time_limit=0.05)
    if (count + 1) % interval == 0:
        print(psutil.Process().memory_info().rss / 1e6, len(psutil.Process().memory_maps(grouped=False)))
"""


def measure_startup(config: Config) -> Iterator[Row]:
    """Time each command with an empty cache, and then with the filled cache beside a process that only starts JAX."""
    for command in _COMMANDS[: 1 if config.is_quick else None]:
        with tempfile.TemporaryDirectory() as cache_directory:
            run_command = functools.partial(_run_python, cache_directory, "-m", "jaxnet", *command.split())
            calls = {"repeated": run_command, "JAX alone": lambda: _run_python(cache_directory, "-c", _JAX_SCRIPT)}
            command_timing, jax_timing = time_warm_calls(calls, config).values()
        yield {
            "command": f"jaxnet {command}",
            "empty cache": command_timing.first_seconds,
            "repeated": command_timing.seconds,
            "JAX alone": jax_timing.seconds,
            "repeated / JAX alone": command_timing.seconds / jax_timing.seconds,
        }


def measure_memory_growth(config: Config) -> Iterator[Row]:
    """Measure the resident memory and the memory mappings of a process that solves problems of different sizes."""
    solve_count, interval = (2, 1) if config.is_quick else (300, 50)
    *samples, _ = profile_script(_GROWTH_SCRIPT, solve_count, interval)
    for index, (megabytes, mapping_count) in enumerate(itertools.batched(samples, 2, strict=True), start=1):
        yield {"solves": index * interval, "resident MB": megabytes, "mappings": int(mapping_count)}


def measure_peak_memory(config: Config) -> Iterator[Row]:
    """Measure the peak memory of a process that runs 100,000 restarts on ten cities."""
    for preset, restarts in [("slf_tsp", 10)] if config.is_quick else [("slf_tsp", 100_000), ("potts", 100_000)]:
        seconds, peak_megabytes = profile_script(_RESTARTS_SCRIPT, preset, restarts)
        yield {"network": preset, "restarts": restarts, "peak MB": peak_megabytes, "seconds": seconds}


def _run_python(cache_directory: str, *arguments: str) -> None:
    """Run Python with `arguments`. Only the `jaxnet` command has a compilation cache, below `cache_directory`."""
    environment = {name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    environment["XDG_CACHE_HOME"] = cache_directory
    subprocess.run(
        [sys.executable, *arguments], env=environment, cwd=CHECKOUT_DIRECTORY, check=True, capture_output=True
    )

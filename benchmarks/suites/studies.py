"""The throughput and memory of a large study compared with `jn.solve`, and its recovery after being killed."""

import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import jaxnet as jn
from benchmarks.harness.config import Config, Row
from benchmarks.harness.timing import profile_script

_TIMING_SCRIPT_TEMPLATE = """
import time, jaxnet as jn
problem = jn.load('hopfield10')
jn.solve(problem, 'slf_tsp', restarts=12_000)
start_time = time.perf_counter()
{call}
print(time.perf_counter() - start_time)
"""
_RESUMABLE_STUDY_SCRIPT = """
import sys, jaxnet as jn
jn.study('slf_tsp', jn.load('hopfield10'), restarts=150_001, out=sys.argv[1])
"""


def measure_throughput(config: Config) -> Iterator[Row]:
    """Run `slf_tsp` restarts on ten cities, with each call in a new process after a warm-up call."""
    config.skip_if_quick()
    grid = "{'D': [1.5 + i / 100 for i in range(100)], 'lam': [0.3 + i / 100 for i in range(60)]}"
    with tempfile.TemporaryDirectory() as directory:
        # (name, total restarts, source code of the call)
        cases = [("solve", 200_000, "jn.solve(problem, 'slf_tsp', restarts=200_000)")]
        for restarts in (10**5, 10**6):
            output_directory = f"{directory}/{restarts}"
            call = f"jn.study('slf_tsp', problem, restarts={restarts}, out={output_directory!r})"
            cases.append(("study", restarts, call))
        cases.append(("study of 6000 grid points", 96_000, f"jn.study('slf_tsp', problem, grid={grid}, restarts=16)"))
        rates: list[float] = []
        for name, restarts, call in cases:
            seconds, peak_megabytes = profile_script(_TIMING_SCRIPT_TEMPLATE.format(call=call))
            rates.append(restarts / seconds)
            yield {
                "call": name,
                "restarts": restarts,
                "peak MB": peak_megabytes,
                "restarts a second": rates[-1],
                "× solve": rates[-1] / rates[0],
            }


def check_resumption(config: Config) -> Iterator[Row]:
    """Kill a study of 150,001 restarts at three random times, resume it, and compare it with an uninterrupted one."""
    config.skip_if_quick()
    problem, shard_counts = jn.load("hopfield10"), [0]
    with tempfile.TemporaryDirectory() as directory:
        for _ in range(3):
            with subprocess.Popen([sys.executable, "-c", _RESUMABLE_STUDY_SCRIPT, directory]) as process:
                while _count_finished_shards(directory) == shard_counts[-1] and process.poll() is None:
                    time.sleep(0.02)
                time.sleep(random.uniform(0, 1.5))
                process.kill()
            shard_counts.append(_count_finished_shards(directory))
        actual, expected = (jn.study("slf_tsp", problem, restarts=150_001, out=out) for out in (directory, None))
        yield {
            "shards at each kill": shard_counts[1:],
            "total shards": _count_finished_shards(directory),
            "columns that differ": ", ".join(name for name in expected.columns if actual[name] != expected[name]),
        }


def _count_finished_shards(directory: str) -> int:
    """Return the number of complete lines in the journals of the study in `directory`. Each records one shard."""
    return sum(journal.read_bytes().count(b"\n") for journal in Path(directory).glob("journal/*"))

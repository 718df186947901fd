"""Measure the wall-clock time of calls, and the peak memory of scripts.

A call is warm if an earlier call has compiled it. A timed call must block until its device has finished.
"""

import contextlib
import statistics
import subprocess
import sys
import time
import timeit
from collections.abc import Callable, Mapping
from typing import NamedTuple

import psutil

from benchmarks.harness.config import CHECKOUT_DIRECTORY, Config

_COOLDOWN_SECONDS = 0.2  # BLAS and OpenMP threads spin-wait after a call, which would slow down the next one
_MIN_SAMPLING_SECONDS = 0.5  # short calls are repeated for this long, to reduce the noise of their medians
_MAX_SAMPLING_SECONDS = 4.0  # no further round starts after this


class Timing[Result](NamedTuple):
    """The median duration of a warm call, and the duration and return value of the first call."""

    seconds: float
    first_seconds: float
    result: Result


def time_call[Result](call: Callable[[], Result]) -> tuple[float, Result]:
    """Return the duration of `call` in seconds, and its return value."""
    start_time = time.perf_counter()
    result = call()
    return time.perf_counter() - start_time, result


def time_first_and_warm_calls(call: Callable[[], object], repeat_count: int) -> tuple[float, float]:
    """Return the duration of the first call in seconds, and the median of `repeat_count` further calls."""
    first_seconds, *warm_seconds = timeit.repeat(call, number=1, repeat=1 + repeat_count)
    return first_seconds, statistics.median(warm_seconds)


def time_with_cooldown(calls: Mapping[str, Callable[[], object]], repeat_count: int) -> dict[str, float]:
    """Return each call's median duration in seconds over `repeat_count` rounds, which follow one warm-up round.

    Every call follows a cooldown. The calls are interleaved, so that a change in the machine's load affects them all.
    """
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(1 + repeat_count):
        for name, call in calls.items():
            time.sleep(_COOLDOWN_SECONDS)
            start_time = time.perf_counter()
            call()
            samples[name].append(time.perf_counter() - start_time)
    return {name: statistics.median(seconds[1:]) for name, seconds in samples.items()}


def time_warm_calls[Result](calls: Mapping[str, Callable[[], Result]], config: Config) -> dict[str, Timing[Result]]:
    """Run each call once to compile it, then time the calls in interleaved rounds with no cooldown.

    There are `config.repeat_count` rounds, or as many as keep the total between `_MIN_SAMPLING_SECONDS` and
    `_MAX_SAMPLING_SECONDS`, and at least one.
    """
    first_calls = {name: time_call(call) for name, call in calls.items()}
    samples: dict[str, list[float]] = {name: [] for name in calls}
    round_count, elapsed_seconds, min_seconds = 0, 0.0, 0 if config.is_quick else _MIN_SAMPLING_SECONDS
    while (
        not round_count
        or elapsed_seconds < min_seconds
        or (round_count < config.repeat_count and elapsed_seconds < _MAX_SAMPLING_SECONDS)
    ):
        for name, call in calls.items():
            samples[name].append(time_call(call)[0])
        round_count, elapsed_seconds = round_count + 1, sum(map(sum, samples.values()))
    return {name: Timing(statistics.median(samples[name]), *first_calls[name]) for name in calls}


def profile_script(script: str, *arguments: object) -> list[float]:
    """Run the Python source `script` in a new process, with `arguments` in its `sys.argv`.

    Returns:
        The numbers that the script prints, followed by its peak resident memory in MB.
    """
    command = [sys.executable, "-c", script, *map(str, arguments)]
    # The parent samples the memory, because a child's own high-water mark starts at its parent's.
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True, cwd=CHECKOUT_DIRECTORY) as process:
        peak_bytes = 0
        while process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                peak_bytes = max(peak_bytes, process.memory_info().rss)
            time.sleep(0.01)
        if process.returncode:
            raise RuntimeError(f"The profiled script exited with status {process.returncode}.")
        return [*map(float, process.stdout.read().split()), peak_bytes / 1e6]

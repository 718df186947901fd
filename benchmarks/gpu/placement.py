"""The same call on an accelerator and on the host's CPU cores."""

import functools

import jax

from benchmarks import workloads
from benchmarks.harness.config import Config, Measurements, Row
from benchmarks.harness.environment import get_cpu_device, require_accelerator
from benchmarks.harness.report import compare_with_maximum, compare_with_minimum, get_result_setting
from benchmarks.harness.timing import Timing, time_warm_calls
from benchmarks.workloads import Call, Workload, define_workload

_LARGE_CALLS = {
    "tune, 30 cities": define_workload(workloads.make_tune_call, city_count=30, updates=80),
    "1024 MVDR programs": define_workload(workloads.make_mvdr_call, count=1024, dimension=32),
}
_DEFAULT_CALLS = {
    "slf_tsp, 10 cities, 1 restart": define_workload(
        workloads.make_tour_call, city_count=10, network="slf_tsp", restarts=1
    ),
    "slf_tsp, 10 cities, 100 restarts": define_workload(
        workloads.make_tour_call, city_count=10, network="slf_tsp", restarts=100
    ),
    "potts, 30 cities, 64 restarts": define_workload(
        workloads.make_tour_call, city_count=30, network="potts", restarts=64
    ),
    "solve, 100 cities": define_workload(workloads.make_tour_call, city_count=100),
    "solve, Max-Cut of 100": define_workload(workloads.make_sparse_cut_call, vertex_count=100),
    "solve, function of 2": define_workload(workloads.make_function_call, dimension=2),
    "16 MVDR programs": define_workload(workloads.make_mvdr_call, count=16, dimension=8),
    "simulate, 1 trajectory": define_workload(workloads.make_simulate_call, restarts=1, steps=10_000),
    "lyapunov, 1 trajectory": define_workload(workloads.make_lyapunov_call, restarts=1, steps=20_000),
    "bifurcation, 1000 values": define_workload(workloads.make_bifurcation_call, count=1000),
    "recall, 100 cues": define_workload(workloads.make_recall_call, count=100),
    "study, 100 restarts × 3": define_workload(
        workloads.make_study_call, city_count=10, restarts=100, grid={"D": [1, 2, 3]}
    ),
}
# {name: (workload, name of the size argument, its values)}
_SCALED_CALLS = {
    "slf_tsp on 10 cities": (
        define_workload(workloads.make_tour_call, city_count=10, network="slf_tsp"),
        "restarts",
        (1, 16, 256, 4096),
    ),
    "slf_tsp on 100 cities": (
        define_workload(workloads.make_tour_call, city_count=100, network="slf_tsp"),
        "restarts",
        (1, 16),
    ),
    "Max-Cut of 800": (
        define_workload(workloads.make_sparse_cut_call, vertex_count=800, steps=1000),
        "restarts",
        (1, 64, 1024),
    ),
    "function of 10": (define_workload(workloads.make_function_call, dimension=10), "restarts", (64, 2048, 65_536)),
    "MVDR": (define_workload(workloads.make_mvdr_call, dimension=32), "count", (1, 16, 256)),
    "simulate": (
        define_workload(workloads.make_simulate_call, steps=10_000, record_every=100),
        "restarts",
        (1, 64, 1024, 16_384),
    ),
    "lyapunov": (define_workload(workloads.make_lyapunov_call, steps=10_000), "restarts", (1, 64, 1024)),
    "study": (define_workload(workloads.make_study_call, city_count=10), "restarts", (16, 256, 4096)),
}


def measure_large_calls(config: Config) -> Measurements:
    """Compare large calls with default settings with the same calls under `jax.default_device(cpu)`."""

    def measure_speedup(workload: Workload) -> Row:
        timing, host_timing = _time_on_device_and_host(workload, None, config)
        speedup = host_timing.seconds / timing.seconds
        return _describe_timings(timing, host_timing) | compare_with_minimum("speedup", speedup, 3)

    return {name: functools.partial(measure_speedup, workload) for name, workload in _LARGE_CALLS.items()}


def measure_default_placement(config: Config) -> Measurements:
    """Compare small and medium calls on the device that jaxnet selects with the same calls forced to the host."""

    def measure_slowdown(workload: Workload) -> Row:
        timing, host_timing = _time_on_device_and_host(workload, None, config)
        slowdown = timing.seconds / host_timing.seconds
        return _describe_timings(timing, host_timing) | compare_with_maximum("default / host", slowdown, 1.2)

    return {name: functools.partial(measure_slowdown, workload) for name, workload in _DEFAULT_CALLS.items()}


def measure_placement_thresholds(config: Config) -> Measurements:
    """Time calls of increasing size, forced to the accelerator and to the host, to set the placement thresholds."""

    def measure_speedup(workload: Workload, size_argument: str, size: int) -> Row:
        workload = workload._replace(arguments=workload.arguments | {size_argument: size})
        timing, host_timing = _time_on_device_and_host(workload, require_accelerator(config), config)
        return _describe_timings(timing, host_timing) | {"speedup": host_timing.seconds / timing.seconds}

    return {
        f"{name}, {size_argument}={size}": functools.partial(measure_speedup, workload, size_argument, size)
        for name, (workload, size_argument, sizes) in _SCALED_CALLS.items()
        for size in sizes[: 1 if config.is_quick else None]
    }


def _time_on_device_and_host(workload: Workload, device: jax.Device | None, config: Config) -> list[Timing[object]]:
    """Return the timings of `workload` on `device` and on the host. If `device` is None, jaxnet selects it."""
    require_accelerator(config)

    def run_on_device(default_device: jax.Device | None, call: Call) -> object:
        with jax.default_device(default_device):
            return call()

    # Each device has separate inputs, because a problem caches data that may depend on the device.
    calls = {
        "device": functools.partial(run_on_device, device, workload.build_call(config)),
        "host": functools.partial(run_on_device, get_cpu_device(), workload.build_call(config)),
    }
    return list(time_warm_calls(calls, config).values())


def _describe_timings(timing: Timing[object], host_timing: Timing[object]) -> Row:
    """Return the device, kernel and times of `timing`, and the warm time of `host_timing`, as columns."""
    return {
        "device": get_result_setting(timing.result, "device"),
        "kernel": get_result_setting(timing.result, "kernel"),
        "first call": timing.first_seconds,
        "seconds": timing.seconds,
        "host seconds": host_timing.seconds,
    }

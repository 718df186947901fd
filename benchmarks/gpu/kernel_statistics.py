"""Static statistics of the TSP kernel that the default plan would launch, compiled on a machine with no GPU."""

import functools
from collections.abc import Iterator, Sequence

import jaxnet as jn
from benchmarks.gpu.offline_compilation import (
    GPU_MODELS,
    has_cuda_plugin,
    inspect_kernel,
    run_in_new_process,
    trace_call,
)
from benchmarks.harness.config import Config, Row, SkipBenchmark
from benchmarks.problems.generators import make_random_tsp
from jaxnet.engine.gpu.tours import TourLayout


def measure_kernel_statistics(config: Config) -> Iterator[Row]:
    """Compile 10,000 restarts of `slf_tsp`, and report the kernel's launches, registers and instructions.

    The instructions are those of all threads in one step, including padding, divided by the number of neurons.
    """
    if not has_cuda_plugin():
        raise SkipBenchmark("requires JAX's CUDA plugin; install the `offline` extra")
    for gpu_name in ("H100",) if config.is_quick else ("H100", "A100", "L4"):
        yield from run_in_new_process(_inspect_tour_kernels, gpu_name, (10,) if config.is_quick else (10, 30, 100))


def _inspect_tour_kernels(gpu_name: str, city_counts: Sequence[int]) -> list[Row]:
    """Return a row of statistics for each of `city_counts`, compiled for `GPU_MODELS[gpu_name]`."""
    gpu = GPU_MODELS[gpu_name]
    rows: list[Row] = []
    for city_count in city_counts:
        call = functools.partial(jn.solve, make_random_tsp(city_count), "slf_tsp", restarts=10_000)
        report = inspect_kernel(trace_call(call, gpu)["run_restarts"], gpu)
        threads_per_neuron = report.thread_count / (TourLayout(city_count).trajectory_count * city_count**2)
        rows.append(
            {
                "GPU": gpu_name,
                "cities": city_count,
                "launches per block of steps": report.launches_per_block,
                "registers": report.registers,
                "spilled bytes": report.spilled_bytes,
                "instructions per update": report.step_instructions and report.step_instructions * threads_per_neuron,
            }
        )
    return rows

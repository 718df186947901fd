"""Run any or all of the benchmarks, and print their tables."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks import convex_verdicts
from benchmarks.gpu import ensembles, kernel_statistics, max_cut, networks, placement, restarts
from benchmarks.harness.config import CHECKOUT_DIRECTORY, Benchmark, Config
from benchmarks.harness.report import Report
from benchmarks.harness.runner import run_benchmarks, select_rows
from benchmarks.suites import (
    analyses,
    api_latency,
    constrained_search,
    convex_solver,
    default_max_cut,
    global_minimization,
    memory_recall,
    penalty_qubos,
    permutation_search,
    problem_batches,
    resource_usage,
    restart_speed,
    spin_search,
    studies,
    time_limits,
    tour_quality,
    tuning,
)

# The keys are the names on the command line and in the JSON report. A function's docstring is printed above its table.
BENCHMARKS: dict[str, Benchmark] = {
    "slf": restart_speed.measure_slf,
    "few_restarts": restart_speed.measure_few_restarts,
    "run_restarts": restart_speed.measure_run_restarts,
    "presets": restart_speed.measure_other_presets,
    "problem_batches": problem_batches.measure_problem_batches,
    "gpu": restarts.measure_solve,
    "gpu_study": restarts.measure_study,
    "gpu_lorenz": ensembles.measure_lorenz_ensemble,
    "gpu_cut": max_cut.measure_time_to_cut,
    "gpu_host": placement.measure_large_calls,
    "gpu_defaults": placement.measure_default_placement,
    "placement": placement.measure_placement_thresholds,
    "gpu_networks": networks.measure_networks,
    "offline": kernel_statistics.measure_kernel_statistics,
    "rates": tour_quality.measure_success_rates,
    "potts": tour_quality.measure_potts_gaps,
    "tsplib": permutation_search.measure_tsplib_gaps,
    "tight_clusters": permutation_search.measure_cluster_gaps,
    "qaplib": permutation_search.measure_qaplib_gaps,
    "other_solvers": permutation_search.compare_with_other_solvers,
    "many_cities": permutation_search.measure_large_tsps,
    "default_cut": default_max_cut.measure_default_time_to_cut,
    "time_to_cut": spin_search.measure_time_to_cut,
    "dense": spin_search.measure_dense_time_to_cut,
    "cold_cut": spin_search.measure_cold_start,
    "equal_time": spin_search.compare_at_equal_time,
    "best_known": spin_search.measure_beasley_qubos,
    "growth": spin_search.measure_size_scaling,
    "constraints": constrained_search.measure_time_to_feasibility,
    "knapsacks": constrained_search.measure_gaps,
    "penalty_solvers": constrained_search.compare_at_equal_time,
    "penalty_qubos": penalty_qubos.compare_with_tabu,
    "recall": memory_recall.measure_recall,
    "convex_accuracy": convex_solver.measure_accuracy,
    "convex_batches": convex_solver.measure_batch_throughput,
    "convex_cold": convex_solver.measure_cold_start,
    "convex_verdicts": convex_verdicts.measure_all_families,
    "lyapunov": analyses.measure_lyapunov,
    "analyses": analyses.measure_analyses,
    "functions": global_minimization.measure_minimization,
    "wide_bounds": global_minimization.measure_wide_bounds,
    "tuning": tuning.measure_tuning_gains,
    "best_of": tuning.measure_best_of_tuning,
    "time_to_solution": tuning.measure_time_to_solution,
    "tuned_preset": tuning.measure_tuned_preset,
    "tuners": tuning.compare_tuners_on_scalars,
    "schedule_tuners": tuning.compare_tuners_on_schedule,
    "gradient_memory": tuning.measure_gradient_memory,
    "study": studies.measure_throughput,
    "resuming": studies.check_resumption,
    "verbs": api_latency.measure_latencies,
    "startup": resource_usage.measure_startup,
    "memory": resource_usage.measure_peak_memory,
    "memory_growth": resource_usage.measure_memory_growth,
    "time_limit": time_limits.measure_time_limit_overrun,
}
# The defaults under `--gpu`.
GPU_BENCHMARK_NAMES = ["gpu", "gpu_study", "gpu_lorenz", "gpu_cut", "gpu_host", "gpu_defaults"]
_GPU_DEADLINE, _GPU_ROW_TIMEOUT = 560, 120  # seconds


def main(arguments: Sequence[str] | None = None) -> int:
    """Run or list the benchmarks that `arguments` select. Return the exit status, which is 1 if a row failed."""
    parser = _build_parser()
    options = parser.parse_args(arguments)
    config, selections = Config(options.data, options.repeats, options.quick), []
    for selector in options.names or (GPU_BENCHMARK_NAMES if options.gpu else BENCHMARKS):
        name, _, pattern = selector.partition(":")
        if name not in BENCHMARKS:
            parser.error(f"unknown benchmark {name}; choose from {', '.join(BENCHMARKS)}")
        selections.append(select_rows(name, BENCHMARKS[name], pattern, config))
        if not selections[-1].row_names:
            parser.error(f"{name} has no row whose name contains {pattern!r}; --list shows the names")
    if options.list:
        for selection in selections:
            for row_name in selection.row_names:
                print(f"{selection.name}:{row_name}" if row_name else selection.name)
        return 0
    deadline = _GPU_DEADLINE if options.gpu and options.deadline is None else options.deadline
    row_timeout = _GPU_ROW_TIMEOUT if options.gpu and options.row_timeout is None else options.row_timeout
    report = Report(options.json)
    run_benchmarks(selections, config, report, deadline, row_timeout)
    if report.error_count:
        print(f"\nFailed rows: {report.error_count}.", file=sys.stderr)
    return int(report.error_count > 0)


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    gpu_defaults = f"{' '.join(GPU_BENCHMARK_NAMES)} --deadline {_GPU_DEADLINE} --row-timeout {_GPU_ROW_TIMEOUT}"
    parser.add_argument("names", nargs="*", metavar="NAME[:ROW]", help=f"from: {', '.join(BENCHMARKS)} (default: all)")
    parser.add_argument("--gpu", action="store_true", help=f"default to {gpu_defaults}")
    parser.add_argument("--list", action="store_true", help="print the selected rows' names; ROW is a substring of one")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results to this file, after each row")
    parser.add_argument(
        "--data",
        type=Path,
        default=CHECKOUT_DIRECTORY.parent / "shared" / "data",
        metavar="DIR",
        help="the directory with tsplib/, qaplib/, gset/ and bqp/",
    )
    parser.add_argument("--repeats", type=int, default=3, metavar="N", help="report the median of N timings")
    parser.add_argument(
        "--deadline", type=float, metavar="SECONDS", help="stop after this time, and skip the remaining rows"
    )
    parser.add_argument("--row-timeout", type=float, metavar="SECONDS", help="fail a row that exceeds this time")
    parser.add_argument("--quick", action="store_true", help="use minimal sizes, only to check that the benchmarks run")
    return parser


if __name__ == "__main__":
    sys.exit(main())

"""The accuracy, batch throughput and cold-start time of the convex solver, compared with Clarabel and SCS."""

import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence

import numpy as np

import jaxnet as jn
from benchmarks.harness.config import Config, Row, SkipBenchmark
from benchmarks.harness.environment import get_core_count, is_installed
from benchmarks.harness.timing import time_with_cooldown
from benchmarks.problems.convex_programs import (
    BeamformingData,
    SensingData,
    generate_beamforming_data,
    generate_sensing_data,
    make_convex_cases,
)

_BATCH_SIZE = 256
_PEER_BATCH_SIZE = 16
_PEER_SOLVERS = ("CLARABEL", "SCS")
_TOLERANCE = 3e-6  # jaxnet's, in the comparison with the peers at 1e-6


def measure_accuracy(config: Config) -> Iterator[Row]:
    """Report the worst error and violation over seven scalings: none, and f, z or the constraints by 1e±4.

    The reference is Clarabel at a tolerance of 1e-10.
    """
    _require_cvxpy(config)
    scalings: list[dict[str, float]] = [{}, *({name: factor} for name in ("f", "z", "g") for factor in (1e-4, 1e4))]
    for name, case in make_convex_cases(seed=1).items():
        optimum = case.compute_reference_optimum()
        for form in ("structured", "plain"):
            results = jn.solve([case.apply_scaling(**scaling).build_program(form) for scaling in scalings])
            values = [result.value / scaling.get("f", 1) for result, scaling in zip(results, scalings, strict=True)]
            yield {
                "program": name,
                "form": form,
                "solved": sum(result.solved for result in results),
                "error": abs(np.array(values) / optimum - 1).max(),
                "violation": max(result.violation for result in results),
                "steps": int(results[0].steps[0]),
            }


def measure_batch_throughput(config: Config) -> Iterator[Row]:
    """Report the milliseconds per program in a batch of 256.

    The peers solve 16 programs on one core, and their time is divided by the number of cores.
    """
    _require_cvxpy(config)
    from benchmarks.peers.cvxpy_programs import make_basis_pursuit_solver, make_beamforming_solver

    for n in (16, 32, 64):
        beamformers = [generate_beamforming_data(n, seed) for seed in range(_BATCH_SIZE)]
        yield {"family": f"MVDR {n}", **_compare_batch(beamformers, make_beamforming_solver, config)}
    measurements = [generate_sensing_data(32, 128, seed) for seed in range(_BATCH_SIZE)]
    yield {"family": "basis pursuit 32 × 128", **_compare_batch(measurements, make_basis_pursuit_solver, config)}


def measure_cold_start(config: Config) -> Iterator[Row]:
    """Time a new process that solves one MVDR program with n = 16, including its imports."""
    _require_cvxpy(config)
    setup = (
        "import numpy as np; R = np.cov(np.exp(7j * np.random.rand(16, 64))); "
        "S = np.exp(1j * np.outer(np.arange(8, 40) / 8, range(16)))"
    )
    scripts = {
        "jaxnet": "import jaxnet as jn; "
        "jn.solve(jn.ConvexProgram(jn.convex.Quadratic(R), 16, jn.convex.Disc(.1, S), [1] * 16, 1))",
        "cvxpy": "import cvxpy as cp; z = cp.Variable(16, complex=True); "
        "cp.Problem(cp.Minimize(cp.quad_form(z, R)), [cp.abs(S @ z) <= .1, cp.sum(z) == 1]).solve('CLARABEL')",
    }
    for library, script in scripts.items():
        start_time = time.perf_counter()
        subprocess.run([sys.executable, "-c", f"{setup}; {script}"], check=True, capture_output=True)
        yield {"library": library, "seconds": time.perf_counter() - start_time}


def _require_cvxpy(config: Config) -> None:
    """Skip the benchmark if `config.is_quick` is set or cvxpy is missing. Otherwise suppress cvxpy's warnings."""
    if config.is_quick or not is_installed("cvxpy"):
        raise SkipBenchmark("requires cvxpy, and is not supported with --quick")
    warnings.filterwarnings("ignore", module="cvxpy")


def _compare_batch[Instance: (BeamformingData, SensingData)](
    instances: Sequence[Instance],
    make_peer_solver: Callable[[Instance, str], Callable[[Instance], float]],
    config: Config,
) -> Row:
    """Return the milliseconds per instance of jaxnet and of each peer, and jaxnet's accuracy at `_TOLERANCE`.

    The error is relative to jaxnet's value at its default tolerance, which is tighter.
    """
    programs = [instance.build_program() for instance in instances]

    def make_peer_call(solver: str) -> Callable[[], list[float]]:
        solve_instance = make_peer_solver(instances[0], solver)
        return lambda: [solve_instance(instance) for instance in instances[:_PEER_BATCH_SIZE]]

    calls: dict[str, Callable[[], object]] = {
        "jaxnet": lambda: jn.solve(programs, tolerance=_TOLERANCE),
        "default": lambda: jn.solve(programs),
        "building": lambda: [instance.build_program() for instance in instances],
        **{solver: make_peer_call(solver) for solver in _PEER_SOLVERS},
    }
    milliseconds = {
        name: 1000 * seconds / (_PEER_BATCH_SIZE * get_core_count() if name in _PEER_SOLVERS else _BATCH_SIZE)
        for name, seconds in time_with_cooldown(calls, config.repeat_count).items()
    }
    best_peer_milliseconds = min(milliseconds[solver] for solver in _PEER_SOLVERS)
    results, references = jn.solve(programs, tolerance=_TOLERANCE), jn.solve(programs)
    errors = [abs(result.value / reference.value - 1) for result, reference in zip(results, references, strict=True)]
    return {
        **{f"{name} ms": value for name, value in milliseconds.items()},
        "× best peer": best_peer_milliseconds / milliseconds["jaxnet"],
        "× at default": best_peer_milliseconds / milliseconds["default"],
        "worst error": max(errors),
        "worst violation": max(result.violation for result in results),
    }

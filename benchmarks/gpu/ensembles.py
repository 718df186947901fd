"""Ensembles of small dynamical systems on an accelerator, compared with Diffrax."""

import functools

import jax
import numpy as np

import jaxnet as jn
from benchmarks.harness.config import Config, Measurements, Row, SkipBenchmark
from benchmarks.harness.environment import is_installed, require_accelerator
from benchmarks.harness.report import compare_with_minimum
from benchmarks.harness.timing import time_warm_calls

_DT = 0.001


def measure_lorenz_ensemble(config: Config) -> Measurements:
    """Compare `jn.simulate` with Diffrax under `vmap`, on 65,536 Lorenz trajectories of classic RK4 with dt = 0.001.

    Both times include transferring the initial states from the host, and the final states to it.
    """
    return {
        f"{dtype}, {steps:,} steps": functools.partial(_compare_with_diffrax, np.dtype(dtype), steps, config)
        for steps in ((20,) if config.is_quick else (10_000, 1000))
        for dtype in ("float32", "float64")
    }


def _compare_with_diffrax(dtype: np.dtype, steps: int, config: Config) -> Row:
    """Return the times of jaxnet and Diffrax, and the median absolute difference between their final states."""
    require_accelerator(config)
    if not is_installed("diffrax"):
        raise SkipBenchmark("requires diffrax")
    from benchmarks.peers.diffrax_lorenz import integrate_lorenz

    initial_states = np.random.default_rng(0).uniform(-10, 10, (8 if config.is_quick else 65_536, 3)).astype(dtype)
    network = jn.Lorenz(dt=_DT, method="rk4")

    def run_jaxnet() -> np.ndarray:
        result = jn.simulate(network, y0=initial_states, steps=steps, record_every=steps, dtype=dtype, progress=False)
        return result.ys[:, -1]

    def run_diffrax() -> np.ndarray:
        with jax.enable_x64(dtype == np.float64):
            return np.asarray(integrate_lorenz(initial_states, _DT, steps))

    timing, peer_timing = time_warm_calls({"jaxnet": run_jaxnet, "peer": run_diffrax}, config).values()
    return {
        "first call": timing.first_seconds,
        "seconds": timing.seconds,
        "peer seconds": peer_timing.seconds,
        "median difference": float(np.median(abs(timing.result - peer_timing.result))),
        **compare_with_minimum("speedup", peer_timing.seconds / timing.seconds, 30),
    }

"""Query the devices, CPU cores and optional packages that are available to the benchmarks."""

import importlib.metadata
import importlib.util
import os
import platform
from pathlib import Path

import jax

import jaxnet as jn
from benchmarks.harness.config import Config, Row, SkipBenchmark

_REPORTED_PACKAGES = ("jax", "equinox", "numpy", "numba", "diffrax", "torch")
_REPORTED_ENVIRONMENT_VARIABLES = ("XLA_FLAGS", "OPENBLAS_CORETYPE")


def get_cpu_device() -> jax.Device:
    return jax.local_devices(backend="cpu")[0]


def require_accelerator(config: Config) -> jax.Device:
    """Return JAX's first device, or skip the benchmark if that is a CPU. With `config.is_quick`, a CPU is accepted."""
    device = jax.local_devices()[0]
    if device.platform == "cpu" and not config.is_quick:
        raise SkipBenchmark("JAX has no accelerator device")
    return device


def get_core_count() -> int:
    """Return the number of CPU cores that this process may use."""
    return os.process_cpu_count() or 1


def is_installed(module_name: str) -> bool:
    """Return whether the top-level module `module_name` is installed.

    An installed module is also imported, so that its import time counts in no later measurement.
    """
    if importlib.util.find_spec(module_name) is None:
        return False
    importlib.import_module(module_name)
    return True


def describe_machine() -> Row:
    """Return the hardware, package versions and environment variables that affect the timings."""
    device = jax.local_devices()[0]
    versions = {package.name.lower(): package.version for package in importlib.metadata.distributions()}
    return {
        "processor": _get_processor_name(),
        "cores": get_core_count(),
        "device": device.device_kind,
        "python": platform.python_version(),
        "jaxnet": jn.__version__,
        **{name: versions[name] for name in _REPORTED_PACKAGES if name in versions},
        **{name: os.environ[name] for name in _REPORTED_ENVIRONMENT_VARIABLES if name in os.environ},
    }


def _get_processor_name() -> str:
    """Return the CPU's model name on Linux, and the machine's architecture elsewhere."""
    path = Path("/proc/cpuinfo")
    lines = path.read_text().splitlines() if path.exists() else []
    return next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine())

"""Floating-point precision on each device: float64 scopes and full-precision matrix products."""

import contextlib
from collections.abc import Iterator

import jax
import numpy as np

from jaxnet.backend import devices


@contextlib.contextmanager
def use_float64(device: jax.Device | None = None) -> Iterator[jax.Device]:
    """Compute in float64 on `device` or the default device, or on the host if that lacks float64. Yield the device."""
    device = device or devices.get_default_device()
    device = device if devices.has_float64(device) else devices.get_host_device()
    with devices.use_device(np.dtype(np.float64), device):
        yield device


def get_matmul_precision() -> str:
    """Return the `precision` for full-precision products. A CPU has it by default, and "highest" is 10 times slower."""
    return "default" if devices.is_cpu(devices.get_default_device()) else "highest"


def use_full_matmul_precision(device: jax.Device) -> contextlib.AbstractContextManager[None]:
    """Make "highest" the default precision of matrix products on an accelerator, unless the caller has set one."""
    if devices.is_cpu(device) or jax.config.values["jax_default_matmul_precision"] is not None:
        return contextlib.nullcontext()
    return jax.default_matmul_precision("highest")

"""This host's devices: their selection, cores and memory."""

import contextlib
import functools
import math
import os
import sys
from collections.abc import Iterator

import equinox as eqx
import jax
import numpy as np
import proclimits
import psutil
from jaxtyping import PyTree

from jaxnet.backend.scopes import use_dtype
from jaxnet.validation import InputError


def get_local_devices() -> tuple[jax.Device, ...]:
    """Return this host's devices of the default platform, or the one device that `jax.default_device` selects."""
    selected = jax.config.values["jax_default_device"]
    return tuple(jax.local_devices(backend=selected)) if isinstance(selected, str | None) else (selected,)


def get_default_device() -> jax.Device:
    return get_local_devices()[0]


def get_host_device() -> jax.Device:
    """Return the CPU device, or the default device if `JAX_PLATFORMS` excludes the CPU."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return get_default_device()


def is_device_pinned() -> bool:
    """Return whether the user has selected a device or a platform with `jax.default_device`."""
    return jax.config.values["jax_default_device"] is not None


def is_cpu(device: jax.Device) -> bool:
    return device.platform == "cpu"


def is_pallas_interpreted(device: jax.Device) -> bool:
    return device.platform == "cpu"


def has_float64(device: jax.Device) -> bool:
    return device.platform in ("cpu", "gpu")


def get_core_count(device: jax.Device) -> int:
    """Return the number of batches that `device` runs concurrently: the usable cores of a CPU, and otherwise 1."""
    return min(os.process_cpu_count() or 1, _get_cpu_quota()) if is_cpu(device) else 1


@functools.cache
def _get_cpu_quota() -> int:
    """Return the container's CPU limit in cores, rounded up, or `sys.maxsize` if there is none."""
    return math.ceil(proclimits.get_cpu_limit() or sys.maxsize)


@contextlib.contextmanager
def use_device(dtype: np.dtype, device: jax.Device) -> Iterator[None]:
    """Set JAX's default float type and device. Both are thread-local, so every thread that calls JAX needs this."""
    with use_dtype(dtype), jax.default_device(device):
        yield


def copy_to_device[Tree](tree: Tree, device: jax.Device) -> Tree:
    """Copy the arrays of `tree` to `device`. On a CPU, skip small arrays, which are cheaper to pass than to copy."""
    min_size = 1025 if is_cpu(device) else 0
    return jax.tree.map(
        lambda leaf: jax.device_put(leaf, device) if eqx.is_array(leaf) and leaf.size >= min_size else leaf, tree
    )


def count_bytes(tree: PyTree) -> int:
    """Return the total size in bytes of the arrays or `ShapeDtypeStruct`s in `tree`."""
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def get_free_memory(device: jax.Device | None = None) -> int:
    """Return the free bytes of an accelerator, or else of the host within the limits of the process and container."""
    statistics = (device and device.memory_stats()) or {}
    if "bytes_limit" in statistics:
        return statistics["bytes_limit"] - statistics["bytes_in_use"]
    limits = [psutil.virtual_memory().available]
    if container_memory := proclimits.get_memory_budget():
        limits.append(container_memory.available)
    if hasattr(psutil, "RLIMIT_AS"):  # only on some operating systems
        process = psutil.Process()
        if (address_limit := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
            limits.append(address_limit - process.memory_info().vms)
    return max(min(limits), 0)


def check_memory(subject: str, byte_count: float, hint: str, device: jax.Device | None = None) -> None:
    """Raise an `InputError` that names `subject` and `hint` if `byte_count` exceeds both 64 MiB and the free memory."""
    if byte_count > 2**26 and byte_count > (free_bytes := get_free_memory(device)):
        raise InputError(
            f"{subject} needs about {byte_count / 1e9:,.1f} GB of memory; {free_bytes / 1e9:,.1f} GB is free. {hint}"
        )

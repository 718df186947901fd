"""The in-memory caches of jaxnet and of JAX release what calls of earlier shapes have left in them."""

import functools
import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxnet.backend import compilation, devices, internals


def square_elements(x):
    return x * x


def call_compiled(function, size):
    x = np.ones(size, np.float32)
    return compilation.CompiledFunction(function, devices.get_host_device(), x)(x)


@pytest.mark.parametrize("function", [jnp.flip, square_elements])
def test_evicted_executables_are_freed_and_compile_again(function, monkeypatch):
    monkeypatch.setattr(compilation, "LazyExecutable", functools.lru_cache(2)(compilation.LazyExecutable.__wrapped__))
    client = devices.get_host_device().client
    earlier_executables = client.live_executables()
    for size in range(901, 906):
        call_compiled(function, size)
    gc.collect(1)
    assert len(client.live_executables()) == len(earlier_executables) + 2
    assert call_compiled(function, 901).tolist() == [1] * 901


def test_internal_traces_are_evicted_and_those_of_users_are_kept(monkeypatch):
    monkeypatch.setattr(internals, "_MAX_INTERNAL_TRACE_COUNT", 10)
    traced_sizes = []

    @jax.jit
    def record_size(x):
        traced_sizes.append(x.size)
        return x + x

    for size in range(1, 40):
        record_size.trace(np.ones(size))
        compilation.CompiledFunction(square_elements, devices.get_host_device(), np.ones(950 + size, np.float32))
    modules = [getattr(reference(), "__module__", "") for reference, *_ in internals._trace_cache.cache_keys()]
    assert sum(str(module).startswith("jax.") for module in modules) <= 12
    record_size.trace(np.ones(1))
    assert traced_sizes == list(range(1, 40))

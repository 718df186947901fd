"""Calls respect the caller's JAX contexts and the process's resource limits, and change no global state."""

import threading
import types

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest

import jaxnet as jn
from jaxnet.backend import devices, scopes
from jaxnet.backend.compilation import CompiledFunction
from jaxnet.engine import plan

pytestmark = pytest.mark.usefixtures("disable_optimization")

TPU = types.SimpleNamespace(platform="tpu", device_kind="TPU v6")


def count_constants(matrix):
    def multiply_repeatedly(x):
        for _ in range(5):
            x = jnp.matmul(matrix, x)
        return x

    return len(jax.make_jaxpr(multiply_repeatedly)(jnp.ones(len(matrix))).consts)


def test_external_traces_deduplicate_constants_during_and_after_a_call():
    matrix, counts = np.ones((40, 40)), []
    with scopes.use_dtype(np.float64):
        thread = threading.Thread(target=lambda: counts.append(count_constants(matrix)))
        thread.start()
        thread.join()
    assert [*counts, count_constants(matrix)] == [1, 1]


def test_compiled_function_deduplicates_constants():
    matrix, counts = np.ones((40, 40)), []
    CompiledFunction(lambda: counts.append(count_constants(matrix)), devices.get_default_device())
    assert counts == [1]


def test_call_does_not_populate_the_jax_conversion_cache():
    offsets = np.zeros(2)
    problem = jn.Function(lambda x: jnp.sum((x - offsets) ** 2), [(-5, 5)] * 2)
    offsets[:] = 3
    actual = jnp.zeros(2) + offsets
    assert actual.dtype == np.float32 and actual.tolist() == [3, 3] and problem.evaluate([0, 0]) == 18


def test_worker_threads_inherit_the_callers_contexts(hopfield10):
    observed_settings = set()

    def record_settings(y):
        names = "jax_default_matmul_precision", "jax_numpy_rank_promotion"
        observed_settings.add((*(jax.config.values[name] for name in names), np.geterr()["under"]))
        return jax.nn.sigmoid(y)

    with jax.default_matmul_precision("bfloat16"), jax.numpy_rank_promotion("raise"), np.errstate(under="warn"):
        jn.solve(hopfield10, jn.presets.slf_tsp(activation=record_settings), restarts=2, steps=1)
    assert observed_settings == {("bfloat16", "raise", "warn")}


def test_a_context_applies_to_code_that_was_compiled_without_it(hopfield10):
    network = jn.presets.slf_tsp(activation=lambda y: jax.nn.sigmoid(y + jnp.zeros((1, 1)) + jnp.zeros(1)).sum())
    jn.solve(hopfield10, network, restarts=2, steps=1)
    with jax.numpy_rank_promotion("raise"), pytest.raises(ValueError, match="rank_promotion"):
        jn.solve(hopfield10, network, restarts=2, steps=1)


def test_debug_nans_raises_only_for_a_network_that_computes_nan(hopfield10):
    with jax.debug_nans(True):
        assert jn.solve(hopfield10, "slf_tsp", restarts=2, steps=3, record="energy").restarts_run == 2
        with pytest.raises(FloatingPointError):
            jn.solve(hopfield10, jn.presets.slf_tsp(activation=jnp.log), restarts=2, steps=3)


def test_strict_promotion_and_debug_infs_do_not_break_the_engine(hopfield10):
    with jax.numpy_dtype_promotion("strict"), jax.debug_infs(True):
        assert jn.solve(hopfield10, "slf_tsp", restarts=2, steps=3, record="energy").restarts_run == 2


def test_results_do_not_depend_on_the_default_key_implementation():
    problem = jn.MaxCut(np.ones((6, 6)) - np.eye(6))
    network = jn.DiscreteHopfield(temperature=1.0, order="random")
    expected = jn.solve(problem, network, restarts=2, steps=3).solutions
    with jax.default_prng_impl("rbg"):
        assert (jn.solve(problem, network, restarts=2, steps=3).solutions == expected).all()


@pytest.mark.parametrize(("requested", "expected"), [(None, "HIGHEST"), ("high", "HIGH")])
def test_user_matmul_defaults_to_full_precision_on_an_accelerator(requested, expected):
    accelerator = type("Accelerator", (), {"platform": "gpu"})()
    with jax.default_matmul_precision(requested):
        executable = CompiledFunction(lambda a: a @ a, accelerator, np.eye(2, dtype=np.float32)).executable
    assert f"precision = [{expected}, {expected}]" in executable.traced.lower().as_text()


def test_float64_is_not_scheduled_on_a_tpu(monkeypatch):
    monkeypatch.setattr(devices, "get_local_devices", lambda: (TPU,))
    single, double = (plan.Workload(10**6, 100, np.dtype(dtype)) for dtype in (np.float32, np.float64))
    assert plan.choose_devices(single) == (TPU,) and plan.choose_devices(double) == (devices.get_host_device(),)
    monkeypatch.setattr(devices, "get_host_device", lambda: TPU)
    with pytest.raises(jn.InputError, match="no float64"):
        plan.choose_devices(double)


def test_container_limits_bound_cores_and_memory(monkeypatch):
    monkeypatch.setattr(devices.os, "process_cpu_count", lambda: 64)
    monkeypatch.setattr(devices.proclimits, "get_cpu_limit", lambda: 2.5)
    monkeypatch.setattr(devices, "_get_cpu_quota", devices._get_cpu_quota.__wrapped__)
    monkeypatch.setattr(devices.proclimits, "get_memory_budget", lambda: types.SimpleNamespace(available=1000))
    assert devices.get_core_count(devices.get_host_device()) == 3 and devices.get_free_memory() == 1000


@pytest.mark.skipif(not hasattr(psutil, "RLIMIT_AS"), reason="this system has no address-space limit")
def test_address_space_limit_bounds_memory(monkeypatch):
    limit = psutil.Process().memory_info().vms + 2**28
    monkeypatch.setattr(psutil.Process, "rlimit", lambda self, resource: (limit, limit))
    with pytest.raises(jn.InputError, match=r"0\.\d GB is free"):
        devices.check_memory("The matrix", 2**30, "")

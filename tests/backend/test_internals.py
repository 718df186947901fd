"""The installed JAX has every private or experimental feature that jaxnet uses, and each fallback is correct.

A failure of a `test_jax_*` or `test_xla_*` test means that the feature was removed or changed.
"""

import contextlib
import functools
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnet as jn
from jaxnet.backend import compilation, cpu_fusion, devices, distributed, gpu_launch, internals, jaxprs, scopes


def compile_to_hlo(function, argument, **options):
    with jax.default_device(devices.get_host_device()):
        return jax.jit(function).lower(argument).compile(options).as_text()


def iterate_sine(x):
    return jax.lax.while_loop(lambda x: x > 0.1, jnp.sin, x)


def run_module(name, *arguments):
    command = [sys.executable, "-m", f"tests.backend.{name}", *arguments]
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    return subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, timeout=120).returncode


def test_jax_raises_its_internal_nan_error_from_an_executable():
    executable = jax.jit(jnp.log).lower(-1.0).compile()
    with jax.debug_nans(True), pytest.raises(compilation._InternalNanError) as raised:
        executable(-1.0)
    assert raised.type.__name__ == "InternalFloatingPointError"


def test_jax_trace_context_includes_the_profile_version():
    from jax._src import config

    assert scopes.get_trace_settings is config.trace_context
    assert scopes._use_cache_salt is config.jax_xla_profile_version
    with scopes.isolate_trace():
        isolated_settings = scopes.get_trace_settings()
    assert isolated_settings != scopes.get_trace_settings()


def test_jax_registers_its_thread_local_settings(monkeypatch):
    monkeypatch.setattr(scopes, "_PUBLIC_CONTEXTS", "")
    with jax.numpy_rank_promotion("warn"), ThreadPoolExecutor(1) as pool:
        assert pool.submit(scopes.bind_context(lambda: jax.config.jax_numpy_rank_promotion)).result() == "warn"


def test_jax_converts_arrays_through_the_overridden_function():
    array, copies = np.ones(2), {}
    with scopes.override_conversion(copies):
        jaxpr = jax.make_jaxpr(lambda: jax.lax.neg(array))()
    assert jaxpr.consts[0] is copies[id(array)]


def test_jax_stores_derivative_rules_under_the_expected_names():
    function = jax.custom_vjp(jax.nn.relu)
    function.defvjp(lambda x: (x, None), lambda _, cotangent: (cotangent,))
    equations = jaxprs.iterate_equations(jax.make_jaxpr(function)(1.0))
    assert {name for equation in equations for name in equation.params} >= jaxprs._DERIVATIVE_RULES


def test_jax_provides_mosaic_gpu():
    assert gpu_launch._import_error is None


def test_jax_provides_the_coordination_and_preemption_services():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{listener.getsockname()[1]}"
    assert run_module("terminated_host", address) == 128 + signal.SIGTERM


def test_xla_receives_the_small_call_attribute():
    hlo = compile_to_hlo(lambda x: cpu_fusion.fuse_loop(lambda: jnp.sin(x)), np.ones(3, np.float32))
    assert 'xla_cpu_small_call="true"' in hlo


def test_xla_marks_small_loops_with_the_same_attribute_in_the_hoisting_pass():
    assert "xla_cpu_small_call" in compile_to_hlo(iterate_sine, 1.0)
    disabled = {"xla_disable_hlo_passes": "small-while-loop-hoisting"}
    assert "xla_cpu_small_call" not in compile_to_hlo(iterate_sine, 1.0, **disabled)


def test_xla_supports_every_cpu_option():
    options = compilation._CPU_OPTIONS | {"xla_backend_optimization_level": 2}
    assert [name for name, value in options.items() if not compilation._is_supported_option(name, value)] == []


def test_equinox_unvmap_all_reduces_over_the_batch_axis():
    jaxpr = jax.make_jaxpr(jax.vmap(internals.unvmap_all, out_axes=None))(np.array([True, False]))
    assert jaxpr.out_avals[0].shape == ()


def test_results_are_correct_without_the_optional_internals():
    assert run_module("missing_internals") == 0


def test_worker_threads_inherit_public_contexts_without_the_settings_registry(monkeypatch):
    from jax._src import config

    monkeypatch.delattr(config, "config_states")
    with jax.enable_x64(True), jax.numpy_rank_promotion("warn"), ThreadPoolExecutor(1) as pool:
        assert pool.submit(scopes.bind_context(lambda: jax.config.values)).result() == jax.config.values


def test_public_settings_key_changes_with_a_context():
    with jax.default_matmul_precision("bfloat16"):
        key = scopes._get_public_settings()
    assert len({key, scopes._get_public_settings(), scopes._get_public_settings()}) == 2


@pytest.mark.parametrize("name", ["override_conversion", "_use_cache_salt"])
def test_call_raises_if_jax_caches_cannot_be_bypassed(name, monkeypatch):
    monkeypatch.setattr(scopes, name, contextlib.nullcontext)
    monkeypatch.setattr(scopes, "_check_isolation", functools.cache(scopes._check_isolation.__wrapped__))
    with pytest.raises(RuntimeError, match="cannot bypass the trace and array caches"):
        jn.Function(jnp.sum, [(0, 1)])


def test_exchange_raises_without_the_coordination_client(monkeypatch):
    monkeypatch.setattr(distributed, "_is_multi_host", lambda: True)
    monkeypatch.setattr(distributed, "import_optional", lambda name, fallback: fallback)
    with pytest.raises(RuntimeError, match="cannot access the coordination service"):
        distributed.gather_results(list)


def test_override_is_unnecessary_if_jax_does_not_cache_conversions(monkeypatch):
    from jax._src import dtypes

    convert = dtypes.canonicalize_value
    monkeypatch.setattr(dtypes, "canonicalize_value", lambda x: convert(x.copy() if type(x) is np.ndarray else x))
    monkeypatch.setattr(scopes, "override_conversion", contextlib.nullcontext)
    monkeypatch.setattr(scopes, "_check_isolation", functools.cache(scopes._check_isolation.__wrapped__))
    offsets = np.zeros(1)
    problem = jn.Function(lambda x: jnp.sum(x + offsets), [(0, 1)])
    offsets[0] = 2
    assert problem.evaluate([0]) == 2

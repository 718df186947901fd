"""The persistent cache skips tracing for library code, and never returns an outdated program."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src import compilation_cache

from jaxnet.backend import compilation, devices, persistent_cache, tracing

X = np.arange(3, dtype=np.float32)
GAIN = 2


def scale_by_gain(x):
    return GAIN * x


@pytest.fixture
def start_process(monkeypatch, tmp_path):
    """Return a function that resets the in-memory caches, and enables the cache in `tmp_path` as a command does."""
    settings = {name: jax.config.values[name] for name in jax.config.values if "_cache" in name}
    monkeypatch.setattr(compilation_cache, "_cache", None)
    monkeypatch.setattr(compilation_cache, "_cache_initialized", False)
    monkeypatch.setattr(persistent_cache, "_store", None)
    monkeypatch.setattr(persistent_cache, "_SOURCE_DIRECTORY", tmp_path)
    (tmp_path / "module.py").write_text("version = 1")

    def reset_caches():
        monkeypatch.setattr(tracing, "_TraceCache", functools.cache(tracing._TraceCache.__wrapped__))
        jax.config.update("jax_compilation_cache_dir", str(tmp_path))
        persistent_cache.enable_cache()

    yield reset_caches
    for name, value in settings.items():
        jax.config.update(name, value)


@pytest.fixture
def call_in_new_process(start_process):
    """Return a function that returns the result of a compiled call, and whether the call was traced."""

    def call_function(function, *arguments):
        start_process()
        compiled = compilation.CompiledFunction(function, devices.get_host_device(), *arguments)
        is_traced = "traced" in vars(compiled.executable)
        return np.asarray(compiled(*arguments)).tolist(), is_traced

    return call_function


def test_library_call_is_traced_only_for_a_new_signature(call_in_new_process):
    assert call_in_new_process(jnp.repeat, X, 2) == ([0, 0, 1, 1, 2, 2], True)
    assert call_in_new_process(jnp.repeat, X + 1, 2) == ([1, 1, 2, 2, 3, 3], False)
    assert call_in_new_process(jnp.repeat, X, 1) == ([0, 1, 2], True)
    assert call_in_new_process(jnp.repeat, X[:1], 2) == ([0, 0], True)


def test_damaged_entries_are_replaced(call_in_new_process, tmp_path):
    call_in_new_process(jnp.flip, X)
    for path in (tmp_path / "jaxnet").iterdir():
        path.write_bytes(path.read_bytes()[:-1])
    assert [call_in_new_process(jnp.flip, X) for _ in range(2)] == [([2, 1, 0], True), ([2, 1, 0], False)]


def test_key_depends_on_source_versions_and_settings(start_process, tmp_path, monkeypatch):
    def get_key():
        start_process()
        return persistent_cache.get_call_key(jnp.flip, devices.get_host_device())

    keys = [get_key()]
    assert get_key() == keys[0]
    with jax.default_matmul_precision("highest"):
        keys.append(get_key())
    (tmp_path / "module.py").write_text("version = 2")
    keys.append(get_key())
    monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_enable_fast_math=true")
    keys.append(get_key())
    monkeypatch.setattr("importlib.metadata.version", lambda name: "0")
    assert len({*keys, get_key(), None}) == 6


def test_nothing_is_stored_after_the_source_has_changed(start_process, tmp_path):
    start_process()
    (tmp_path / "module.py").write_text("version = 2")
    assert [persistent_cache.load_or_compute("key", lambda value=value: value) for value in (1, 2)] == [1, 2]


def test_user_code_is_always_traced_and_uses_the_level_of_jax(call_in_new_process, monkeypatch, tmp_path):
    assert call_in_new_process(scale_by_gain, X) == ([0, 2, 4], True)
    monkeypatch.setitem(globals(), "GAIN", 3)
    assert call_in_new_process(scale_by_gain, X) == ([0, 3, 6], True)
    paths = list((tmp_path / "jaxnet").glob("*scale_by_gain*"))
    assert [path.name.partition("-")[0] for path in paths] == ["jit_scale_by_gain"] * 2


def test_program_with_a_custom_call_is_always_traced(call_in_new_process):
    matrix = np.diag(X + 1) ** 2
    results = [call_in_new_process(jax.lax.linalg.cholesky, matrix) for _ in range(2)]
    assert results == [(np.diag(X + 1).tolist(), True)] * 2


def test_setting_of_jax_disables_the_cache(start_process, tmp_path):
    jax.config.update("jax_enable_compilation_cache", False)
    start_process()
    assert persistent_cache.get_call_key(jnp.flip, devices.get_host_device()) is None
    assert not (tmp_path / "jaxnet").exists()

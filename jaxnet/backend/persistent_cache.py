"""The cache of compiled programs on disk, which the command line enables.

It has two levels. JAX finds any program by its lowered module, which it must first trace. A call that reaches only
library code is also found by its function and signature, and is then neither traced nor lowered.
"""

import contextlib
import hashlib
import importlib.metadata
import io
import os
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
from jax._src import compilation_cache, config
from jax.experimental import serialize_executable
from jaxlib import xla_client

from jaxnet.backend.disk_cache import DiskCache

_DEFAULT_MAX_BYTES = 2**28
_SOURCE_DIRECTORY = Path(__file__).parents[1]
_TRACED_PACKAGES = ("equinox", "jax", "jaxlib", "ml_dtypes", "numpy", "optax")
_COMPILER_VARIABLES = ("XLA_FLAGS", "LIBTPU_INIT_ARGS")
_PICKLING_ERRORS = (pickle.PicklingError, AttributeError, RecursionError, TypeError, ValueError)


class _Store(NamedTuple):
    """The enabled cache, with the state of the code when it was enabled."""

    entries: DiskCache
    source_digest: bytes
    versions: tuple[str, ...]


_store: _Store | None = None


def enable_cache() -> None:
    """Cache this process's programs in a `jaxnet` subdirectory of JAX's cache directory, or else of the user's."""
    global _store
    settings = jax.config.values
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    parent, max_bytes = settings["jax_compilation_cache_dir"], settings["jax_compilation_cache_max_size"]
    if not settings["jax_enable_compilation_cache"] or "://" in (parent or ""):  # JAX manages a remote directory
        return
    jax.config.update("jax_compilation_cache_dir", None)  # JAX's own storage checks neither contents nor owners
    directory = Path(os.path.expanduser(parent or os.environ.get("XDG_CACHE_HOME") or "~/.cache"), "jaxnet")
    if directory.parts[0] == "~":  # the user has no home directory
        return
    if entries := DiskCache.open(directory, _DEFAULT_MAX_BYTES if max_bytes < 0 else max_bytes):
        compilation_cache._cache = entries  # type: ignore[assignment]
        _store = _Store(entries, _hash_source(), (sys.version, *map(importlib.metadata.version, _TRACED_PACKAGES)))


def get_call_key(function: Callable[..., object], device: jax.Device, *description: object) -> str | None:
    """Return a key of library code `function`, the `description` of its call, and all that its program depends on.

    Return None if the cache is disabled, or if `description` cannot be pickled.
    """
    if _store is None:
        return None
    topology = xla_client.get_topology_for_devices([device])  # on a CPU, it includes the instruction set
    platform = repr(device), device.device_kind, device.client.platform_version, topology.fingerprint()
    flags = (
        repr((jax.config.values, jax.sharding.get_abstract_mesh())),
        [os.environ.get(name) for name in _COMPILER_VARIABLES],
    )
    pickler = pickle.Pickler(buffer := io.BytesIO())
    pickler.fast = True  # without the memo, the bytes do not depend on the identity of equal objects
    try:
        pickler.dump((_store.source_digest, _store.versions, platform, flags, function, description))
    except _PICKLING_ERRORS:
        return None
    return f"{function.__name__}-{hashlib.sha256(buffer.getvalue()).hexdigest()}"


def load_or_compute[Value](key: str | None, compute_value: Callable[[], Value]) -> Value:
    """Return the value that is stored under `key`, or else compute and store it."""
    if content := read_entry(key):
        return pickle.loads(content)
    value = compute_value()
    _write_entry(key, lambda: value)
    return value


def read_entry(key: str | None) -> bytes | None:
    return _store.entries.get(key) if _store and key else None


def load_executable(content: bytes, device: jax.Device) -> jax.stages.Compiled:
    """Load the `content` of an entry that `compile_and_store` wrote."""
    serialized, input_structure, output_structure = pickle.loads(content)
    return serialize_executable.deserialize_and_load(
        serialized, input_structure, output_structure, device.client, [device]
    )


def compile_and_store(
    key: str | None, lowered: jax.stages.Lowered, compile_program: Callable[[], jax.stages.Compiled]
) -> jax.stages.Compiled:
    """Return `compile_program()`, and store it under `key`.

    A program with a custom call is left to JAX's level, since only lowering initializes a target such as LAPACK.
    """
    if key is None or "custom_call" in lowered.as_text():
        return compile_program()
    with config.enable_compilation_cache(False):  # a CPU executable that JAX has loaded serializes without its code
        compiled = compile_program()
    _write_entry(key, lambda: serialize_executable.serialize(compiled))
    return compiled


def _write_entry(key: str | None, get_value: Callable[[], object]) -> None:
    """Store the value if it can be pickled, and if no edit of the source may have reached this process's imports."""
    if _store and key and _hash_source() == _store.source_digest:
        with contextlib.suppress(*_PICKLING_ERRORS):
            _store.entries.put(key, pickle.dumps(get_value()))


def _hash_source() -> bytes:
    """Return a digest of the names and contents of jaxnet's modules."""
    digest = hashlib.sha256()
    for directory, subdirectories, names in os.walk(_SOURCE_DIRECTORY):
        subdirectories[:] = sorted(set(subdirectories) - {"__pycache__"})
        for name in sorted(name for name in names if name.endswith(".py") and not name.startswith(".")):
            with open(os.path.join(directory, name), "rb") as file:
                digest.update(name.encode() + file.read())
    return digest.digest()

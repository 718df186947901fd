"""A replacement for JAX's conversion of NumPy arrays, which applies only inside jaxnet's calls.

JAX caches a conversion by the array's identity, for as long as any trace holds the result. An array that a function
closes over would keep its first values and its first precision, in jaxnet's calls and in the user's.
"""

import contextlib
import threading
from collections.abc import Iterator
from contextvars import ContextVar

import jax
import numpy as np
from jax._src import dtypes
from jax._src.dtypes import canonicalize_value
from jax._src.literals import TypedNdArray

_lock = threading.Lock()
_scope_count = 0  # in all threads
_is_active = ContextVar("is_active", default=False)
_copies = ContextVar[dict[int, np.ndarray] | None]("copies", default=None)


@contextlib.contextmanager
def override_conversion(copies: dict[int, np.ndarray] | None) -> Iterator[None]:
    """Bypass JAX's conversion cache in the current context. Other threads keep JAX's conversion.

    With an empty dictionary as `copies`, each converted array is copied, and copied again only if its contents change.
    None inherits the enclosing scope's dictionary, if there is one.
    """
    global _scope_count
    with _lock:
        _scope_count += 1
        dtypes.canonicalize_value = _convert_value
    try:
        with _is_active.set(True), _copies.set(_copies.get() if copies is None else copies):
            yield
    finally:
        with _lock:
            _scope_count -= 1
            if not _scope_count:
                dtypes.canonicalize_value = canonicalize_value


def _convert_value(value: object) -> object:
    """Convert a NumPy array to the current precision. Delegate to JAX for other values and outside the override."""
    if type(value) is not np.ndarray or not _is_active.get():
        return canonicalize_value(value)
    array = np.asarray(value, jax.dtypes.canonicalize_dtype(value.dtype))
    if (copies := _copies.get()) is None:
        return TypedNdArray(array)
    if id(value) not in copies or not _is_identical(copies[id(value)], array):  # it may be mutated between two uses
        copies[id(value)] = TypedNdArray(array.copy())
    return copies[id(value)]


def _is_identical(first: np.ndarray, second: np.ndarray) -> bool:
    return (first.shape, first.dtype) == (second.shape, second.dtype) and first.tobytes() == second.tobytes()

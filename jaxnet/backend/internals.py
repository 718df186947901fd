"""Access to the APIs of JAX and Equinox that have no stability guarantee, for the rest of the package."""

# ruff: noqa: F401, since the imports are re-exported

import pkgutil

import jax.numpy as jnp
from jax.core import ShapedArray, Tracer, eval_context, eval_jaxpr
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Primitive, Var, jaxpr_as_fun, jaxprs_in_params

_MAX_INTERNAL_TRACE_COUNT = 2048  # a solve of a new size adds about 50


def import_optional[Object](name: str, fallback: Object) -> Object:
    """Return the object that `name` ("module:attribute") refers to, or `fallback` if it is not installed."""
    try:
        return pkgutil.resolve_name(name)
    except ImportError, AttributeError:
        return fallback


# `jnp.all` that also reduces over the axes of enclosing `vmap`s. Callers may use it only to skip work.
unvmap_all = import_optional("equinox.internal:unvmap_all", jnp.all)

_trace_cache = import_optional("jax._src.interpreters.partial_eval:trace_to_jaxpr", None)


def evict_internal_traces() -> None:
    """Evict the traces of JAX's own functions, such as `jnp.where`, if there are more than `_MAX_INTERNAL_TRACE_COUNT`.

    JAX keeps one for each shape and setting, with no limit. Users' functions keep their traces and their executables.
    """
    if _trace_cache is None or _trace_cache.cache_info().currsize <= _MAX_INTERNAL_TRACE_COUNT:
        return
    functions = (reference() for reference, *_ in _trace_cache.cache_keys())
    internal = [function for function in functions if str(getattr(function, "__module__", "")).startswith("jax.")]
    if len(internal) > _MAX_INTERNAL_TRACE_COUNT:
        for function in internal:
            _trace_cache.evict_weakref(function)

"""Trace caches that are invalidated when the state of user code changes, and that share equal computations."""

import collections
import functools
import threading
from collections.abc import Callable, Hashable
from typing import NamedTuple, cast

import equinox as eqx
import jax
from jax import ShapeDtypeStruct
from jax.tree_util import PyTreeDef
from jaxtyping import Array, PyTree

from jaxnet.backend import devices, persistent_cache, scopes
from jaxnet.backend.internals import Tracer, eval_jaxpr, evict_internal_traces
from jaxnet.backend.jaxprs import decorate_derivative_rules, get_jaxpr_key
from jaxnet.backend.precision import use_full_matmul_precision
from jaxnet.backend.snapshots import Snapshot, take_snapshot

type Signature = tuple[PyTreeDef, tuple[Hashable, ...]]
type _Function = Callable[..., object]
type _ArrayTypes = list[ShapeDtypeStruct]

MAX_EXECUTABLE_COUNT = 128  # a solve needs two or three for each problem size, of a few MB each
_LARGE_CONSTANT_SIZE = 2**17  # elements
_MAX_LARGE_TRACE_COUNT = 16
_large_trace_caches: collections.deque[_TraceCache] = collections.deque()
_get_array_type = functools.lru_cache(maxsize=4096)(ShapeDtypeStruct)


class Computation:
    """A jitted function of arrays, with the types of its inputs. Instances compare by identity.

    `persistent_key` identifies a computation of library code across processes, if the persistent cache is enabled.
    """

    def __init__(
        self, function: _Function, input_types: _ArrayTypes, donated_count: int, persistent_key: str | None = None
    ) -> None:
        self.persistent_key = persistent_key
        self.function, self._input_types = jax.jit(function, donate_argnums=range(donated_count)), input_types

    @functools.cached_property
    def traced(self) -> jax.stages.Traced:
        return self.function.trace(*self._input_types)

    def release_trace(self) -> None:
        """Free the jaxpr, and with it the lowered module and the executable that JAX caches for it."""
        vars(self).pop("traced", None)
        self.function.clear_cache()  # type: ignore[attr-defined]


class Trace(NamedTuple):
    """The result of tracing a function."""

    output_shapes: PyTree  # the function's result, with a `ShapeDtypeStruct` for each array
    constants: list[Array]  # the arrays that user code closes over
    get_computation: Callable[[], Computation]  # memoized; its inputs are the arguments' arrays, then `constants`


class _TraceOptions(NamedTuple):
    """Everything besides its jaxpr on which a computation depends."""

    device: jax.Device
    donated_count: int
    is_differentiable: bool
    jax_settings: Hashable


def get_signature(tree: PyTree) -> Signature:
    """Return the structure and the leaves of `tree` as a cache key, with a `ShapeDtypeStruct` for each array."""
    leaves, structure = jax.tree.flatten(tree)
    return structure, tuple(
        _get_array_type(leaf.shape, leaf.dtype) if eqx.is_array(leaf) or isinstance(leaf, ShapeDtypeStruct) else leaf
        for leaf in leaves
    )


def get_trace(
    function: _Function, signature: Signature, device: jax.Device, donated_count: int, is_differentiable: bool = False
) -> Trace:
    """Return a trace of `function` with the current state of user code. It donates its first `donated_count` arrays."""
    options = _TraceOptions(device, donated_count, is_differentiable, scopes.get_trace_settings())
    return _TraceCache(function, signature, options).get_trace(function, signature, options)


def get_result_shapes(function: _Function, *arguments: PyTree) -> PyTree:
    """Return `jax.eval_shape(function, *arguments)`, for arguments that may contain user code."""
    types = jax.tree.map(lambda x: ShapeDtypeStruct.like(jax.typeof(x)) if eqx.is_array(x) else x, arguments)
    return get_trace(function, get_signature(types), devices.get_default_device(), donated_count=0).output_shapes


def filter_jit[Function: _Function](function: Function) -> Function:
    """Compile `function` as `equinox.filter_jit` does, for positional arguments that may contain user code."""

    @functools.wraps(function)
    def partition_result(*arguments: PyTree) -> tuple[PyTree, _StaticTree]:
        arrays, static = eqx.partition(function(*arguments), eqx.is_array)
        leaves, structure = jax.tree.flatten(static)
        return arrays, _StaticTree(structure, tuple(leaves))

    @functools.wraps(function)
    def call_compiled(*arguments: PyTree) -> PyTree:
        if jax.config.values["jax_disable_jit"]:
            return function(*arguments)
        with scopes.use_call_scope():
            signature, device = get_signature(arguments), devices.get_default_device()
            trace = get_trace(partition_result, signature, device, donated_count=0, is_differentiable=True)
            inputs = filter(eqx.is_array, jax.tree.leaves(arguments))
            arrays, _ = trace.get_computation().function(*inputs, *trace.constants)
        _, static = trace.output_shapes  # a shared computation returns the static leaves of the call that created it
        return eqx.combine(arrays, jax.tree.unflatten(static.structure, static.leaves))

    return cast(Function, call_compiled)


class _StaticTree(eqx.Module):
    """The non-array part of a pytree, in a form that a traced function can return."""

    structure: PyTreeDef = eqx.field(static=True)
    leaves: tuple[object, ...] = eqx.field(static=True)


@functools.lru_cache(maxsize=256)
class _TraceCache:
    """The latest trace for one key. Equal keys may contain different objects, so `get_trace` takes the key again."""

    def __init__(self, *key: Hashable) -> None:
        self._lock = threading.RLock()
        self._trace: Trace | None = None
        self._snapshot, self._call_id = Snapshot(None), 0

    def get_trace(self, function: _Function, signature: Signature, options: _TraceOptions) -> Trace:
        """Return the cached trace if the state that `function` can read is unchanged, and otherwise a new trace."""
        with self._lock:
            trace, previous = self._trace, self._snapshot
            if trace and previous.is_constant:
                return trace
            structure, leaves = signature
            static_leaves = [leaf for leaf in leaves if not isinstance(leaf, ShapeDtypeStruct)]
            snapshot = take_snapshot((function, structure, static_leaves))
            if snapshot.digest is None:  # the state cannot be inspected, so trace once in each public call
                snapshot = Snapshot(None, references=tuple(filter(callable, static_leaves)))
                has_same_functions = [*map(id, snapshot.references)] == [*map(id, previous.references)]
                is_valid = has_same_functions and self._call_id == scopes.get_call_id()
            else:
                is_valid = snapshot.digest == previous.digest
            if trace and is_valid:
                return trace
            evict_internal_traces()
            trace = (_trace_library_code if snapshot.is_constant else _trace_user_code)(function, signature, options)
            if not any(isinstance(constant, Tracer) for constant in trace.constants):
                self._trace, self._snapshot, self._call_id = trace, snapshot, scopes.get_call_id()
                self._limit_memory(trace)
            return trace

    def _limit_memory(self, trace: Trace) -> None:
        """Register `trace` if its constants are large, and evict the oldest beyond `_MAX_LARGE_TRACE_COUNT`."""
        if sum(array.size for array in trace.constants) > _LARGE_CONSTANT_SIZE and self not in _large_trace_caches:
            _large_trace_caches.append(self)
            if len(_large_trace_caches) > _MAX_LARGE_TRACE_COUNT:
                _large_trace_caches.popleft()._trace = None


def _flatten_function(function: _Function, signature: Signature, device: jax.Device) -> tuple[_Function, _ArrayTypes]:
    """Return `function` as a function of only the arrays in `signature`, and the types of those arrays."""
    structure, leaves = signature

    def call_with_arrays(*inputs: Array) -> object:
        remaining = iter(inputs)
        arguments = [next(remaining) if isinstance(leaf, ShapeDtypeStruct) else leaf for leaf in leaves]
        with use_full_matmul_precision(device):
            return function(*jax.tree.unflatten(structure, arguments))

    call_with_arrays.__name__ = function.__name__
    # JAX warns about a user's int64 data in a float32 trace, unless its type is narrowed as its values will be.
    types, integer = [leaf for leaf in leaves if isinstance(leaf, ShapeDtypeStruct)], jax.dtypes.canonicalize_dtype(int)
    return call_with_arrays, [item.update(dtype=integer) if item.dtype == "int64" else item for item in types]


def _trace_library_code(function: _Function, signature: Signature, options: _TraceOptions) -> Trace:
    """Trace code that reads no mutable state, directly with `jax.jit`, unless the persistent cache has its shapes."""
    key = persistent_cache.get_call_key(function, options.device, signature, options.donated_count)
    computation = Computation(*_flatten_function(function, signature, options.device), options.donated_count, key)
    return Trace(persistent_cache.load_or_compute(key, lambda: computation.traced.out_info), [], lambda: computation)


def _trace_user_code(function: _Function, signature: Signature, options: _TraceOptions) -> Trace:
    """Trace in isolation from JAX's caches. Constants become inputs, so that equal jaxprs share one computation."""
    flat_function, input_types = _flatten_function(function, signature, options.device)
    closed_jaxpr, shapes = jax.make_jaxpr(scopes.isolate_trace()(flat_function), return_shape=True)(*input_types)
    jaxpr, output_structure = closed_jaxpr.replace(consts=[]), jax.tree.structure(shapes)
    constant_types = [ShapeDtypeStruct.like(jax.typeof(constant)) for constant in closed_jaxpr.consts]
    if options.is_differentiable:  # JAX traces the derivative rules later, outside this call
        decorate_derivative_rules(jaxpr, scopes.isolate_trace())

    def evaluate_jaxpr(*inputs: Array) -> PyTree:
        outputs = eval_jaxpr(jaxpr, [], *inputs[len(input_types) :], *inputs[: len(input_types)])
        return jax.tree.unflatten(output_structure, outputs)

    @functools.cache
    def get_computation() -> Computation:
        cache = _ComputationCache(get_jaxpr_key(jaxpr, options.is_differentiable), output_structure, options)
        cache.value = cache.value or Computation(evaluate_jaxpr, input_types + constant_types, options.donated_count)
        return cache.value

    evaluate_jaxpr.__name__ = function.__name__
    return Trace(shapes, list(closed_jaxpr.consts), get_computation)


@functools.lru_cache(maxsize=MAX_EXECUTABLE_COUNT)
class _ComputationCache:
    """The first computation that was created for one key."""

    def __init__(self, *key: Hashable) -> None:
        self.value: Computation | None = None

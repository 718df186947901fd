"""Compilation of an entire loop into one CPU kernel, and array indexing that keeps the loop fusible.

XLA launches each operation of a loop body as a separate kernel, at tens of nanoseconds each, which dominates a small
step. It compiles a call marked `xla_cpu_small_call` into one function instead, but supports only some operations there.
"""

import functools
import math
from collections.abc import Callable
from contextvars import ContextVar
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from jaxnet.backend.cpu_math import MAX_UNROLLED_TERMS
from jaxnet.backend.devices import count_bytes
from jaxnet.backend.internals import JaxprEqn, ShapedArray, eval_jaxpr, import_optional
from jaxnet.backend.jaxprs import iterate_equations

_ELEMENTWISE = """abs add add_any and bitcast_convert_type ceil clamp convert_element_type cos div eq exp expm1 floor ge
    gt integer_pow is_finite le log log1p logistic lt max min mul ne neg not or pow rem round rsqrt select_n shift_left
    shift_right_arithmetic shift_right_logical sign sin sqrt square sub tanh xor"""
_STRUCTURAL = """broadcast_in_dim concatenate copy dynamic_slice dynamic_update_slice gather iota pad reduce_and
    reduce_max reduce_min reduce_or reduce_sum reshape rev slice split squeeze stack tile transpose unstack"""
_CONTROL_FLOW = "closed_call cond custom_jvp_call jit scan stop_gradient while xla_metadata_call"
_FUSIBLE_PRIMITIVES = frozenset(f"{_ELEMENTWISE} {_STRUCTURAL} {_CONTROL_FLOW}".split())
_MAX_MULTIPLICATION_COUNT = 20_000  # a library call is faster for a larger matrix product
_MIN_OUTLINED_BYTES = 2**15
_MIN_PARALLEL_COPY_BYTES = 2**20

# Wraps a function in an XLA call with attributes. Without it, loops compile unfused.
_annotate_call = import_optional("jax.experimental.xla_metadata:xla_metadata_call", lambda function, **_: function)
# Tracing state, not an argument, since it must pass through networks' `step` methods, whose signature is public.
_is_in_fused_loop = ContextVar("is_in_fused_loop", default=False)


def fuse_loop[Result](loop: Callable[[], Result]) -> Result:
    """Trace `loop()` as one CPU kernel, or as ordinary operations if any of them is not fusible."""
    with _is_in_fused_loop.set(True):
        jaxpr, shapes = jax.make_jaxpr(loop, return_shape=True)()
    operands = [jnp.asarray(operand) for operand in jaxpr.consts]

    def evaluate_loop(operands: list[Array]) -> Result:
        return jax.tree.unflatten(jax.tree.structure(shapes), eval_jaxpr(jaxpr, operands))

    is_supported = all(operand.size and not jnp.issubdtype(operand.dtype, jax.dtypes.prng_key) for operand in operands)
    if not (operands and is_supported and all(map(_is_fusible, iterate_equations(jaxpr)))):
        return evaluate_loop(operands)
    return _annotate_call(evaluate_loop, xla_cpu_small_call=True, inlineable=False)(operands)


def should_unroll_product(term_count: int) -> bool:
    """Return whether a matrix product with `term_count` terms in each entry is faster as an elementwise sum.

    Inside `fuse_loop`, LLVM unrolls and vectorizes a short sum, whereas a library spends its time packing operands.
    """
    return _is_in_fused_loop.get() and term_count <= MAX_UNROLLED_TERMS


def run_index_loop[Carry](
    stop: ArrayLike, update: Callable[[Array, Carry], Carry], carry: Carry, start: ArrayLike = 0
) -> Carry:
    """Apply `carry = update(index, carry)` for each uint32 index in `range(start, stop)`.

    Inside `fuse_loop`, a loop with a large `carry` is fused separately, since XLA may not fuse the enclosing loop.
    """

    def run_loop(initial: Carry) -> Carry:
        return jax.lax.fori_loop(start, stop, lambda index, carry: update(index.astype(np.uint32), carry), initial)

    if not _is_large_fused_operand(carry):
        return run_loop(carry)
    return fuse_loop(lambda: run_loop(jax.tree.map(_avoid_parallel_copy, carry)))


def _avoid_parallel_copy(array: Array) -> Array:
    """Return a huge `array` as the result of a computation, so that a loop can update it without a copy.

    XLA splits a huge copy across threads, and then does not fuse the loop. It does not simplify this identity.
    """
    return (
        jnp.maximum(array, jnp.minimum(array, array[:1])) if count_bytes(array) >= _MIN_PARALLEL_COPY_BYTES else array
    )


def outline_in_fused_loop[Function: Callable[..., Array]](function: Function) -> Function:
    """Return `function` as one XLA call inside `fuse_loop`, so that its result is computed once and stored.

    XLA would otherwise copy it into each consumer, where a long body may keep LLVM from vectorizing. The accesses in
    `function` get no calls of their own, each of which would copy its row one element at a time.
    """

    def trace_body(*arguments: object) -> Array:
        with _is_in_fused_loop.set(False):
            return function(*arguments)

    return cast(Function, _annotate_call(trace_body, inlineable=False)) if _is_in_fused_loop.get() else function


def _outline_large_access[Function: Callable[..., Array]](access: Function) -> Function:
    """Decorate `access(array, ...)` so that it is a separate XLA call for a large `array` inside `fuse_loop`.

    XLA does not fuse a loop with two independent operations on 256 kB of arrays, however few elements they read. It
    does not count an operation inside a call, which LLVM then inlines.
    """
    outlined = _annotate_call(access, inlineable=False)

    @functools.wraps(access)
    def dispatch_access(array: object, *arguments: object) -> Array:
        return (outlined if _is_large_fused_operand(array) else access)(array, *arguments)

    return cast(Function, dispatch_access)


@_outline_large_access
def read_row(array: Array | np.ndarray, index: Array | int) -> Array:
    """Return `array[index]` for a non-negative `index`, in a form that compiles to scalar code."""
    return jax.lax.dynamic_index_in_dim(array, index, keepdims=False, allow_negative_indices=False)


@_outline_large_access
def read_element(array: Array | np.ndarray, *indices: ArrayLike) -> Array:
    """Return the scalar `array[*indices]` for non-negative `indices`."""
    return jax.lax.dynamic_slice(array, indices, (1,) * len(indices), allow_negative_indices=False).reshape(())


@_outline_large_access
def replace_row(array: Array, index: ArrayLike, row: Array) -> Array:
    """Return `array.at[index].set(row)` for a non-negative `index`."""
    return jax.lax.dynamic_update_index_in_dim(array, row, index, 0, allow_negative_indices=False)


def _is_large_fused_operand(tree: object) -> bool:
    return _is_in_fused_loop.get() and count_bytes(tree) >= _MIN_OUTLINED_BYTES


def _is_fusible(equation: JaxprEqn) -> bool:
    """Return whether `equation` is a supported primitive, a matrix-vector product or a small matrix product."""
    if equation.primitive.name != "dot_general":
        return equation.primitive.name in _FUSIBLE_PRIMITIVES
    (contracted_axes, _), _ = equation.params["dimension_numbers"]
    left, right, result = (cast(ShapedArray, variable.aval) for variable in (*equation.invars, *equation.outvars))
    multiplication_count = result.size * math.prod(left.shape[axis] for axis in contracted_axes)
    return min(left.ndim, right.ndim) == 1 or multiplication_count <= _MAX_MULTIPLICATION_COUNT

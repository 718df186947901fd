"""Inspection and conversion of arrays that may be on the host, on a device, or traced.

The `as_*` functions validate user input. They return a NumPy array, or a tracer if the input is traced.
"""

import math
from collections.abc import Callable
from types import ModuleType
from typing import TypeAlias, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float, PyTree

from jaxnet.backend import devices
from jaxnet.backend.internals import Tracer, unvmap_all
from jaxnet.core.labels import check_no_labels_or_mask
from jaxnet.formatting import format_name
from jaxnet.validation import InputError

AnyArray: TypeAlias = Array | np.ndarray  # noqa: UP040, since jaxtyping needs the union itself

KEY_IMPLEMENTATION = "threefry2x32"


def is_traced(*trees: object) -> bool:
    """Return whether any leaf of `trees` is a JAX tracer."""
    others = [tree for tree in trees if type(tree) is not np.ndarray]
    return bool(others) and any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(others))


def get_namespace(*trees: object) -> ModuleType:
    """Return `jax.numpy` if any leaf of `trees` is traced, else NumPy, which keeps float64 and compiles nothing."""
    return jnp if is_traced(*trees) else np


def create_key(seed: int) -> Array:
    """Return a Threefry PRNG key, the type that restarts receive regardless of `jax_default_prng_impl`."""
    return jax.random.key(seed, impl=KEY_IMPLEMENTATION)


def is_prng_key(leaf: object) -> bool:
    """Return whether `leaf` is a typed JAX key array. A state may contain one, but NumPy cannot represent it."""
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def is_inexact(value: object) -> bool:
    """Return whether `value` is a float, a complex number, or an array of them, which may be traced."""
    return isinstance(value, float | complex) or eqx.is_inexact_array(value)


def is_complex(leaf: object) -> bool:
    """Return whether `leaf` is a complex number, or an array or a shape of a complex dtype."""
    return isinstance(leaf, complex) or (hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.complexfloating))


def unwrap_prng_keys[Tree](tree: Tree) -> Tree:
    """Replace each key array in `tree` with its uint32 words, which form a new leading axis."""
    return jax.tree.map(lambda x: jnp.moveaxis(jax.random.key_data(x), -1, 0) if is_prng_key(x) else x, tree)


def round_up_size(size: int, bits: int = 3) -> int:
    """Round `size` up to a number with `bits` significant bits. With 3 bits the padding is at most 25%."""
    unit = 2 ** max(size.bit_length() - bits, 0)
    return -(-size // unit) * unit


def as_real_array(name: str, value: object) -> np.ndarray:
    """Return a dense float64 copy of `value`. Complex, ragged, labeled or masked input raises an `InputError`."""
    if is_traced(value):
        return cast(np.ndarray, jnp.asarray(value, dtype=_get_inexact_dtype(value)))
    check_no_labels_or_mask(name, value)
    if hasattr(value, "toarray"):  # a SciPy sparse matrix
        value = value.toarray()
    try:
        if not np.iscomplexobj(cast(np.ndarray, value)) and value is not None:
            return np.array(value, dtype=np.float64, order="C")
    except TypeError, ValueError:
        pass
    layout = " in rows of equal length" if isinstance(value, list | tuple) else ""
    raise InputError(f"{format_name(name)} must contain only real numbers{layout}, but is {value!r:.60}.")


def as_inexact_array(name: str, value: object) -> np.ndarray:
    """Apply `as_real_array`, except that a `value` with a complex entry becomes complex128."""
    if is_traced(value) or not any(map(is_complex, jax.tree.leaves(value))):
        return as_real_array(name, value)
    check_no_labels_or_mask(name, value)
    try:
        return np.array(value, dtype=np.complex128, order="C")
    except TypeError, ValueError:
        raise InputError(
            f"{format_name(name)} must contain numbers in rows of equal length, but is {value!r:.60}."
        ) from None


def as_finite_array(
    name: str, value: object, max_ndim: int, real: bool = False, allow_infinite: bool = False
) -> np.ndarray:
    """Return a dense float64 or complex128 copy of `value`, which has at most `max_ndim` axes and no NaN.

    Infinite entries are an error unless `allow_infinite` is set, and complex entries are an error if `real` is set.
    """
    if (type(value) is float and math.isfinite(value)) or (type(value) is int and abs(value) < 2**63):
        return np.array(value, np.float64)
    if type(value) is not np.ndarray and is_traced(value):
        return cast(np.ndarray, jnp.asarray(value) * 1.0)
    check_no_labels_or_mask(name, value)
    name = format_name(name)
    try:
        array = np.asarray(value.toarray() if hasattr(value, "toarray") else value)
    except ValueError:
        raise InputError(f"{name} must have rows of equal length, but is {value!r:.60}.") from None
    if array.dtype.kind not in ("fiub" if real else "fiubc"):
        raise InputError(f"{name} must contain only {'real numbers' if real else 'numbers'}, but is {value!r:.60}.")
    if array.ndim > max_ndim:
        expected = ("a scalar", "a vector", "a matrix")[max_ndim]
        raise InputError(f"{name} must be {expected}, but has shape {array.shape}.")
    array = array.astype(np.complex128 if array.dtype.kind == "c" else np.float64, order="C")
    if not (is_valid := ~np.isnan(array) if allow_infinite else np.isfinite(array)).all():
        expected = "free of NaN" if allow_infinite else "finite"
        raise InputError(f"{name} must be {expected}, but contains {array[~is_valid][0]}.")
    return array


def as_bounds(bounds: object, allow_infinite: bool = False) -> Float[np.ndarray, "variables 2"]:
    """Convert one (low, high) pair, a sequence of pairs or a `scipy.optimize.Bounds` to one row for each variable.

    With `allow_infinite`, a low bound may be −∞ and a high bound +∞. None stands for either, as in SciPy.
    """
    if hasattr(bounds, "lb") and hasattr(bounds, "ub"):
        bounds = np.transpose(np.broadcast_arrays(bounds.lb, bounds.ub))
    pairs = as_real_array("bounds", bounds)
    pairs = pairs[None] if pairs.shape == (2,) else pairs
    requirement, hint = "`bounds` must have a (low, high) pair for each variable", "Try [(-5, 5)] * n."
    if pairs.ndim != 2 or pairs.shape[1] != 2 or not len(pairs):
        raise InputError(f"{requirement}, but has shape {pairs.shape}. {hint}")
    if is_traced(pairs):
        return pairs
    if np.isnan(pairs).any():
        is_none = [entry is None for entry in np.asarray(bounds, object).flat]
        pairs = np.where(np.reshape(is_none, pairs.shape), [-np.inf, np.inf], pairs)
    low, high = pairs.T
    is_in_range = (low < np.inf) & (high > -np.inf) if allow_infinite else np.isfinite(pairs).all(1)
    if not (is_valid := is_in_range & (low <= high)).all():
        index = int(is_valid.argmin())
        expected = "have low ≤ high, low < ∞ and high > −∞" if allow_infinite else "be finite with low ≤ high"
        raise InputError(f"`bounds` must {expected}, but is {tuple(pairs[index].tolist())} for variable {index}.")
    if (low == high).all():
        raise InputError(f"{requirement}, but low equals high in every pair, so no variable is free. {hint}")
    return pairs


def as_dtype(dtype: DTypeLike | None) -> np.dtype:
    """Validate a `dtype` argument, which must be float32 or float64. None selects JAX's default float type."""
    try:
        if (result := np.dtype(jnp.result_type(float) if dtype is None else dtype)) in (np.float32, np.float64):
            return result
    except TypeError:
        pass
    raise InputError(f"`dtype` must be float32 or float64, but is {dtype!r}.")


def cast_floats[Tree](tree: Tree, dtype: DTypeLike) -> Tree:
    """Convert every float or complex leaf to an array of precision `dtype`, so that new values reuse compiled code."""

    def cast_leaf(leaf: PyTree) -> PyTree:
        if type(leaf) is np.ndarray and leaf.dtype.kind == "f":  # the usual case, for which the tests below are slow
            return np.asarray(leaf, dtype)
        if isinstance(leaf, float) or (eqx.is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.floating)):
            return get_namespace(leaf).asarray(leaf, dtype=dtype)
        if isinstance(leaf, complex) or (eqx.is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.complexfloating)):
            return get_namespace(leaf).asarray(leaf, dtype=np.result_type(dtype, np.complex64))
        return leaf

    with np.errstate(over="ignore"):  # a huge cost that marks a missing edge may overflow to infinity
        return jax.tree.map(cast_leaf, tree)


def get_float_dtype(tree: object) -> np.dtype:
    """Return the real dtype with the precision of the inexact array leaves of `tree`, or JAX's default float type."""
    return jnp.finfo(_get_inexact_dtype(tree)).dtype


def _get_inexact_dtype(tree: object) -> np.dtype:
    return jnp.result_type(float, *filter(eqx.is_inexact_array, jax.tree.leaves(tree)))


def append_axes(array: ArrayLike, like: ArrayLike) -> Array:
    """Append unit axes to `array`, so that it broadcasts over the trailing restart axes of `like`."""
    return jnp.reshape(array, jnp.shape(array) + (1,) * (jnp.ndim(like) - jnp.ndim(array)))


def prepend_axes[Value: ArrayLike](array: Value, like: ArrayLike) -> Value | Array:
    """Prepend unit axes to a non-scalar `array` up to the rank of `like`. This is explicit rank promotion."""
    axis_count = jnp.ndim(like) - jnp.ndim(array)
    return jnp.expand_dims(array, range(axis_count)) if axis_count > 0 and jnp.ndim(array) else array


def move_batch_axis_last[Tree](tree: Tree) -> Tree:
    """Move the leading axis of every leaf to the end, where the engine keeps the restarts."""
    return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 0, -1), tree)


def map_last_axis[Tree](function: Callable[[Tree], Tree], tree: Tree) -> Tree:
    """Apply `function` sequentially to each restart of `tree`, whose leaves have the restarts on their last axis."""
    return move_batch_axis_last(jax.lax.map(function, jax.tree.map(lambda leaf: jnp.moveaxis(leaf, -1, 0), tree)))


def cond_likely[T](predicate: ArrayLike, if_true: Callable[[], T], if_false: Callable[[], T]) -> T:
    """Apply `lax.cond` to a `predicate` that is rarely false.

    Under `vmap` on an accelerator, `if_false` runs only if `predicate` is false for some element of the batch.
    """
    if devices.is_cpu(devices.get_default_device()):
        return jax.lax.cond(predicate, if_true, if_false)
    return jax.lax.cond(unvmap_all(predicate), if_true, lambda: jax.lax.cond(predicate, if_true, if_false))

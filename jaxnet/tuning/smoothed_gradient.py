"""`smoothed_value_and_grad`: the antithetic evolution-strategies gradient of any function."""

import functools
import inspect
import re
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree, Scalar

from jaxnet.core.arrays import as_real_array, is_inexact, is_traced
from jaxnet.core.starts import is_single_key
from jaxnet.validation import InputError, as_count

type _Loss = Callable[..., PyTree]

_KEY_NAME = re.compile(r"key|rng|^k$", re.IGNORECASE)


def smoothed_value_and_grad(
    loss: _Loss, spread: PyTree = 0.1, pairs: int = 8, *, has_aux: bool = False, batch_size: int | None = None
) -> Callable[..., tuple[PyTree, PyTree]]:
    """Return a function that estimates the value and the gradient of `loss` after Gaussian smoothing.

        L(θ) = E[loss(θ + σ·ε)],    ∇L(θ) ≈ mean of (loss(θ + σ·ε) − loss(θ − σ·ε))·ε / (2σ),    ε ~ N(0, 1)

    `loss` needs no derivative. The returned function is pure, and is called as `function(params, key, *args)`. `params`
    is any pytree, whose float and complex leaves are perturbed. The key is the keyword argument `key`, or else the
    first PRNG key among the positional arguments. `loss` receives the same arguments, with that key replaced by a new
    one for each pair, or omitted if `loss` has no parameter for one.

    A loss that is NaN or infinite counts as the largest finite loss of the call, plus the range of the finite losses.
    If none is finite, the value is infinite and the gradient is zero.

    Args:
        loss: A JAX function of `params` and other arguments that returns a real scalar.
        spread: The standard deviation σ of the perturbations, in the units of the parameters: a scalar, or a prefix
            pytree of `params` whose leaves broadcast to theirs. It may be traced. An entry of 0 or None holds its
            parameters constant, and gives them a zero gradient.
        pairs: The number of antithetic pairs. Both members of a pair receive the same key.
        has_aux: Whether `loss` returns `(value, aux)`. `aux` is from one more evaluation, at the unperturbed `params`.
        batch_size: The number of evaluations that run at once, which bounds the memory. The default is all of them.

    Returns:
        A function that returns `(value, grads)`, or `((value, aux), grads)` with `has_aux`. `value` is the mean of the
        perturbed losses. `grads` has the structure of `params`, with None for each leaf that is not perturbed.
    """
    if not callable(loss):
        raise InputError(f"`loss` must be a function, but is {loss!r:.60}.")
    pair_count = as_count("pairs", pairs, maximum=2**30 - 1)
    batch_size = None if batch_size is None else as_count("batch_size", batch_size)

    def compute_value_and_grad(params: PyTree, /, *args: PyTree, **kwargs: PyTree) -> tuple[PyTree, PyTree]:
        key, call_loss = _bind_arguments(loss, args, kwargs)
        noise_key, loss_key = jax.random.split(key)
        variables, constants = eqx.partition(params, is_inexact)
        centers, structure = jax.tree.flatten(jax.tree.map(jnp.asarray, variables))
        perturbation = _Perturbation(centers, _broadcast_spread(spread, params), noise_key)

        def evaluate_member(index: Int[Array, ""]) -> tuple[Scalar, PyTree]:
            """Evaluate a member of the pair `index // 2`. The index after the last pair is the unperturbed point."""
            sign = jnp.where(index < 2 * pair_count, 1 - 2 * (index % 2), 0)
            member = eqx.combine(jax.tree.unflatten(structure, perturbation.apply(index // 2, sign)), constants)
            return _split_loss_result(call_loss(member, jax.random.fold_in(loss_key, index // 2)), has_aux)

        indices = jnp.arange(2 * pair_count + bool(has_aux))
        if batch_size is None:
            losses, aux = jax.vmap(evaluate_member)(indices)
        else:
            losses, aux = jax.lax.map(evaluate_member, indices, batch_size=batch_size)
        losses, has_finite_loss = _penalize_nonfinite(losses[: 2 * pair_count])
        weights = (losses[0::2] / 2 - losses[1::2] / 2) / pair_count
        grads = jax.tree.unflatten(structure, perturbation.estimate_gradient(weights, batch_size))
        value = jnp.where(has_finite_loss, losses.mean(), jnp.inf)
        return ((value, jax.tree.map(lambda leaf: leaf[-1], aux)) if has_aux else value), grads

    return compute_value_and_grad


class _Perturbation(NamedTuple):
    """The Gaussian perturbations of a list of arrays. The noise is recomputed from `key`, so that none is stored."""

    centers: list[Array]
    spreads: list[Array]
    key: PRNGKeyArray

    def sample_noise(self, pair_index: Int[Array, ""]) -> list[Array]:
        """Return ε for one pair. The real and the imaginary part of a complex entry each have variance 1."""
        part_count = 2 if any(map(jnp.iscomplexobj, self.centers)) else 1
        offsets = np.cumsum([center.size for center in self.centers]).tolist()
        # One sample for all leaves compiles much faster than one for each.
        samples = jax.random.normal(jax.random.fold_in(self.key, pair_index), (part_count, offsets[-1]))
        noise = []
        for center, parts in zip(self.centers, jnp.split(samples, offsets[:-1], 1), strict=True):
            values = jax.lax.complex(parts[0], parts[1]) if jnp.iscomplexobj(center) else parts[0]
            noise.append(values.reshape(center.shape).astype(center.dtype))
        return noise

    def apply(self, pair_index: Int[Array, ""], sign: Int[Array, ""]) -> list[Array]:
        """Return θ + `sign`·σ·ε."""
        leaves = zip(self.centers, self.spreads, self.sample_noise(pair_index), strict=True)
        return [center + sign.astype(noise.dtype) * spread * noise for center, spread, noise in leaves]

    def estimate_gradient(self, weights: Float[Array, " pairs"], batch_size: int | None) -> list[Array]:
        """Return Σ `weights`·ε/σ over the pairs, conjugated as `jax.grad` does, from `batch_size` pairs at a time."""
        indices = jnp.arange(len(weights))

        def sum_noise(weights: Float[Array, " batch"], indices: Int[Array, " batch"]) -> list[Array]:
            return [jnp.tensordot(weights, noise, 1) for noise in jax.vmap(self.sample_noise)(indices)]

        if batch_size is None or batch_size >= len(weights):
            totals = sum_noise(weights, indices)
        else:
            padding = -len(weights) % batch_size
            batches = [jnp.pad(array, (0, padding)).reshape(-1, batch_size) for array in (weights, indices)]
            zeros = [jnp.zeros_like(center, jnp.promote_types(center.dtype, weights.dtype)) for center in self.centers]
            totals, _ = jax.lax.scan(
                lambda totals, batch: (jax.tree.map(jnp.add, totals, sum_noise(*batch)), None), zeros, batches
            )
        return [
            jnp.where(spread == 0, 0, total.conj() / jnp.where(spread == 0, 1, spread)).astype(spread.dtype)
            for total, spread in zip(totals, self.spreads, strict=True)
        ]


def _broadcast_spread(spread: PyTree, params: PyTree) -> list[Array]:
    """Validate `spread`, and return an array with the shape and dtype of each inexact leaf of `params`."""
    matches: list[tuple[PyTree, PyTree]] = []
    try:
        jax.tree.map(lambda *match: matches.append(match), spread, params, is_leaf=lambda node: node is None)
    except ValueError as error:
        raise InputError(f"`spread` must be a scalar or a prefix pytree of `params`. {str(error)[:200]}") from None
    spreads, is_constant = [], True
    for entry, subtree in matches:
        for leaf in filter(is_inexact, jax.tree.leaves(subtree)):
            array, shape = as_real_array("spread", 0 if entry is None else entry), jnp.shape(leaf)
            if not is_traced(array) and (is_invalid := ~np.isfinite(array) | (array < 0)).any():
                raise InputError(f"`spread` must be finite and at least 0, but contains {array[is_invalid][0]}.")
            if array.ndim > len(shape) or any(
                a not in (1, b) for a, b in zip(array.shape[::-1], shape[::-1], strict=False)
            ):
                raise InputError(
                    f"`spread` must broadcast to a parameter's shape {shape}, but has shape {array.shape}."
                )
            is_constant &= not is_traced(array) and not array.any()
            spreads.append(jnp.broadcast_to(jnp.asarray(array, jnp.result_type(leaf)), shape))
    if not spreads:
        raise InputError(f"`params` must have a float leaf, but is {params!r:.60}. Write 1.0 instead of 1.")
    if is_constant:
        raise InputError(f"`spread` must be positive for at least one parameter, but is {spread!r:.60}.")
    return spreads


def _bind_arguments(
    loss: _Loss, args: tuple[PyTree, ...], kwargs: dict[str, PyTree]
) -> tuple[PRNGKeyArray, Callable[[PyTree, PRNGKeyArray], PyTree]]:
    """Return the key among the arguments, and `loss` as a function of the parameters and a substitute for that key."""
    key_indices = [index for index, argument in enumerate(args) if is_single_key(argument)]
    if not (is_single_key(kwargs["key"]) if "key" in kwargs else key_indices):
        actual = ", ".join(f"{argument!r:.40}" for argument in (*args, *kwargs.values())) or "none"
        raise InputError(
            f"An argument after `params` must be one key, such as jax.random.key(0), but they are: {actual}."
        )
    key_index = None if "key" in kwargs else key_indices[0]

    def call_function(function: _Loss, params: PyTree, *keys: PyTree) -> PyTree:
        """Call `function` with the key replaced by `keys`, which has one item or none."""
        if key_index is not None:
            return function(params, *args[:key_index], *keys, *args[key_index + 1 :], **kwargs)
        others = {name: value for name, value in kwargs.items() if name != "key"}
        return function(params, *args, **others, **({"key": keys[0]} if keys else {}))

    key = kwargs["key"] if key_index is None else args[key_index]
    if _accepts_key(loss, call_function):
        return key, functools.partial(call_function, loss)
    return key, lambda params, _: call_function(loss, params)


def _accepts_key(loss: _Loss, call_function: _Loss) -> bool:
    """Return whether `loss` requires the key, or would receive it in a parameter that is variadic or named as a key."""
    marker = object()
    try:
        signature = inspect.signature(loss)
        call_function(signature.bind, None)
    except TypeError, ValueError:
        return True
    try:
        arguments = call_function(signature.bind, None, marker).arguments
    except TypeError:
        return False
    return all(_KEY_NAME.search(name) for name, value in arguments.items() if value is marker)


def _split_loss_result(result: PyTree, has_aux: bool) -> tuple[Scalar, PyTree]:
    """Validate the `result` of the loss, and return its value in at least float32, and its auxiliary data."""
    if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
        raise InputError(f"With `has_aux`, `loss` must return (value, aux), but returns a {type(result).__name__}.")
    value, aux = result if has_aux else (result, None)
    is_numeric = eqx.is_array(value) or isinstance(value, int | float)
    if not is_numeric or jnp.ndim(value) or jnp.iscomplexobj(value):
        actual = jax.typeof(value) if is_numeric else f"a {type(value).__name__}. Set `has_aux` for a pair"
        raise InputError(f"`loss` must return a real scalar, but returns {actual}.")
    return jnp.asarray(value, float), aux


def _penalize_nonfinite(losses: Float[Array, " members"]) -> tuple[Float[Array, " members"], Scalar]:
    """Return `losses` with each NaN or infinity above every finite loss, and whether any loss is finite."""
    is_finite = jnp.isfinite(losses)
    low, high = losses.min(where=is_finite, initial=jnp.inf), losses.max(where=is_finite, initial=-jnp.inf)
    margin = jnp.where(high > low, high - low, jnp.where(high == 0, 1, abs(high)))
    penalty = jnp.where(is_finite.any(), jnp.minimum(high + margin, jnp.finfo(losses.dtype).max), 0)
    return jnp.where(is_finite, losses, penalty), is_finite.any()

"""Initial states of restarts: sampling, validation of users' states, and independent seeds for copies of one state.

Restart i is sampled with `fold_in(key(seed), i)`, so its state does not depend on how the restarts are batched.
"""

import math
import re
from collections.abc import Callable
from typing import cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray, PyTree, UInt32

from jaxnet.backend.tracing import get_result_shapes
from jaxnet.core.arrays import KEY_IMPLEMENTATION, AnyArray, as_inexact_array, create_key, is_prng_key
from jaxnet.core.complex_states import check_complex_support, promote_like, promote_state
from jaxnet.core.labels import check_no_labels_or_mask
from jaxnet.core.network import Data, Network, State
from jaxnet.validation import InputError, as_count

StateSampler = Callable[[PRNGKeyArray], State]
type KeyData = UInt32[AnyArray, " 2"]

_SEED_NAME = re.compile(r"(^|_)(seed|rng|prng|key)s?($|_)", re.IGNORECASE)
_MAX_KEY_WORDS = 4  # the number of uint32 words in the largest JAX key
_SAMPLE_COUNT = 16  # the number of initial states that are compared to detect an unnamed seed
_MIN_SEED_RANGE = 2**26  # no index or counter varies this much between initial states


def seed_to_key_data(seed: int) -> UInt32[np.ndarray, " 2"]:
    """Validate `seed`, and return the data of `jax.random.key(seed)` without compiling anything."""
    if is_prng_key(seed):
        raise InputError("`seed` must be an integer, but is a PRNG key.")
    return np.array(divmod(as_count("seed", seed, minimum=0, maximum=2**63 - 1), 2**32), dtype=np.uint32)


def as_key_data(name: str, key: PRNGKeyArray) -> KeyData:
    """Return the two words of a typed or legacy `key`. A key of another implementation than Threefry generates them."""
    if not is_single_key(key):
        actual = jax.typeof(key) if eqx.is_array(key) else f"{key!r:.60}"
        raise InputError(f"`{name}` must be one PRNG key, such as jax.random.key(0), but is {actual}.")
    words = jax.random.key_data(key) if is_prng_key(key) else key
    return words if words.shape == (2,) else jax.random.bits(key, (2,), np.uint32)


def is_single_key(value: PyTree) -> bool:
    """Return whether `value` is one typed key, or has the type of a result of `jax.random.PRNGKey`."""
    if is_prng_key(value):
        return value.shape == ()
    return eqx.is_array(value) and value.dtype == np.uint32 and value.shape in ((2,), (_MAX_KEY_WORDS,))


def sample_initial_states(
    network: Network, data: Data, key_data: KeyData, indices: Int[AnyArray, " n"], sampler: StateSampler | None = None
) -> State:
    """Sample the restarts `indices` with `sampler`, or else with `network.init`, and stack them on a leading axis."""
    key = jax.random.wrap_key_data(jnp.asarray(key_data), impl=KEY_IMPLEMENTATION)

    def sample_restart(index: Int[AnyArray, ""]) -> State:
        restart_key = jax.random.fold_in(key, index)
        state = as_state(sampler(restart_key)) if sampler else network.at(0.0, data).init(restart_key, data)
        return promote_state(network, data, state)

    return jax.vmap(sample_restart)(indices)


def create_example_state(network: Network, data: Data) -> State:
    """Return the initial state for a fixed key, as an input for tracing."""
    return promote_state(network, data, network.at(0.0, data).init(create_key(0), data))


def get_state_shapes(network: Network, data: Data) -> State:
    """Return the shapes and dtypes of one restart's state, without computing it."""
    return get_result_shapes(create_example_state, network, data)


def get_sample_shapes(sampler: StateSampler) -> State:
    """Return the shapes and dtypes of the state that `sampler` returns, without computing it."""
    return get_result_shapes(_sample_example_state, sampler)


def _sample_example_state(sampler: StateSampler) -> State:
    return as_state(sampler(create_key(0)))


def as_state(state: State) -> State:
    """Convert numbers, nested lists and integer arrays to one inexact array. Return any other pytree unchanged."""
    for leaf in jax.tree.leaves(state):
        check_no_labels_or_mask("A state", leaf)
    is_integer_array = eqx.is_array(state) and not is_prng_key(state) and state.dtype.kind in "iub"
    is_number_tuple = type(state) is tuple and all(isinstance(item, int | float | complex) for item in state)
    is_convertible = is_integer_array or is_number_tuple or isinstance(state, list | int | float | complex)
    return as_inexact_array("A state", state) if is_convertible else state


def as_state_batch(name: str, states: State, expected: State) -> tuple[State, bool]:
    """Return one state or a batch, shaped like `expected`, as a batch on the host, and whether it was one state."""
    is_single = _check_state_shapes(name, states, expected, allow_batch=True)
    states = jax.tree.map(lambda leaf: leaf if is_prng_key(leaf) else np.asarray(leaf), states)
    return jax.tree.map(lambda leaf: leaf[None], states) if is_single else states, is_single


def as_initial_states(name: str, states: State, expected: State, network: Network) -> tuple[State, bool]:
    """Apply `as_state_batch` and `network.check_states` to a user's states, and cast to the dtypes of `expected`."""
    batch, is_single = as_state_batch(name, states, expected)
    check_complex_support(name, batch, network)
    network.check_states(batch)
    expected = promote_like(expected, batch)
    batch = jax.tree.map(lambda leaf, like: leaf if is_prng_key(leaf) else leaf.astype(like.dtype), batch, expected)
    return batch, is_single


def check_sampler(name: str, sampler: StateSampler, expected: State, network: Network) -> None:
    """Raise an `InputError` unless `sampler` returns one state of `network`, with the shapes of `expected`."""
    shapes = get_sample_shapes(sampler)
    _check_state_shapes(name, shapes, expected, allow_batch=False)
    check_complex_support(name, shapes, network)


def _check_state_shapes(name: str, states: State, expected: State, allow_batch: bool) -> bool:
    """Return True if `states` is one state like `expected`, and False for a non-empty batch. Raise otherwise."""
    shapes, expected_shapes = ([np.shape(leaf) for leaf in jax.tree.leaves(tree)] for tree in (states, expected))
    is_single = shapes == expected_shapes
    is_batch = allow_batch and len({shape[:1] for shape in shapes}) == 1 and shapes[0][:1] > (0,)
    is_batch = is_batch and [shape[1:] for shape in shapes] == expected_shapes
    if len({jax.tree.structure(states), jax.tree.structure(expected)}) > 1 or not (is_single or is_batch):
        raise InputError(
            f"`{name}` must be a state of shape {jax.tree.map(np.shape, expected)}, a batch of such states or a "
            f"function of a key, but has shape {jax.tree.map(np.shape, states)}. jn.starts returns valid states."
        )
    return is_single


def count_states(name: str, batch: State, restarts: int | None) -> int:
    """Return the number of states in `batch`, which must equal `restarts` unless that is None."""
    count = len(jax.tree.leaves(batch)[0])
    if restarts not in (None, count):
        raise InputError(f"`{name}` must be one state, or one for each of the {restarts} restarts, but has {count}.")
    return count


def broadcast_initial_state(network: Network, data: Data, batch: State, count: int, key_data: KeyData) -> State:
    """Expand a `batch` of one state to `count` copies with independent seeds. Return it unchanged if it has no seed.

    Copy 0 keeps the original seeds. Those of copy i depend on them, on `key_data` and on i, but not on `count`.
    """
    if count == 1 or not any(is_seed := _mark_seed_leaves(network, data, batch)):
        return batch
    leaves, structure = jax.tree.flatten(batch)
    for index, leaf in enumerate(leaves):
        shape, entropy = (count, *leaf.shape[1:]), [*key_data, index]
        leaves[index] = _derive_seeds(leaf, count, entropy) if is_seed[index] else np.broadcast_to(leaf, shape)
    return jax.tree.unflatten(structure, leaves)


def _mark_seed_leaves(network: Network, data: Data, batch: State) -> list[bool]:
    """Return whether each leaf is a JAX key, an integer named as a seed, or a few words that `init` randomizes."""
    is_seed, candidates = [], []
    for index, (path, leaf) in enumerate(jax.tree.leaves_with_path(batch)):
        name = jax.tree_util.keystr(path, simple=True, separator="_")
        is_wide_integer = not is_prng_key(leaf) and leaf.dtype.kind in "iu" and leaf.dtype.itemsize >= 4
        is_key_sized = math.prod(leaf.shape) <= _MAX_KEY_WORDS
        has_seed_name = bool(_SEED_NAME.search(name)) and (is_key_sized or "seed" in name)
        is_seed.append(is_prng_key(leaf) or (is_wide_integer and has_seed_name))
        if is_wide_integer and is_key_sized and not has_seed_name:
            candidates.append((index, leaf))
    if candidates and type(network).init is Network.init:
        for index, leaf in candidates:
            is_seed[index] = (leaf.dtype, leaf.shape) == (np.uint32, (1, 2))  # the layout of `jax.random.PRNGKey`
    elif candidates:
        indices = np.arange(_SAMPLE_COUNT, dtype=np.uint32)
        samples = jax.tree.leaves(sample_initial_states(network, data, np.zeros(2, np.uint32), indices))
        for index, _ in candidates:
            values: np.ndarray = np.asarray(samples[index], float)
            is_seed[index] = bool(np.ptp(values, axis=0).max(initial=0) >= _MIN_SEED_RANGE)
    return is_seed


def _derive_seeds(seed: AnyArray, count: int, entropy: list[int]) -> AnyArray:
    """Extend the leading axis of `seed` from 1 to `count` with new seeds, generated from `entropy` and `seed`."""
    if is_prng_key(seed):
        words = _derive_seeds(np.asarray(jax.random.key_data(seed)), count, entropy)
        return jax.random.wrap_key_data(jnp.asarray(words), impl=jax.random.key_impl(cast(Array, seed)))
    seed_words: list[int] = np.array(seed).astype(np.uint64).ravel().tolist()
    rng = np.random.default_rng(entropy + seed_words)
    high = 2**31 if seed.dtype.kind == "i" else 2**32
    new_seeds = rng.integers(1, high, (count - 1, *seed.shape[1:])).astype(seed.dtype)
    return np.concatenate([seed, new_seeds])

"""Initial states at given solutions, for a network without `reheat` on a problem that is not a permutation.

The outputs x between 0 and 1 that represent a solution become the potentials 2x − 1. These replace the first leaf of
a sampled state that has the shape of the neurons, so seeds and other variables are as in a random restart.
"""

from typing import cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxnet.backend.precision import use_float64
from jaxnet.backend.tracing import filter_jit
from jaxnet.core.arrays import KEY_IMPLEMENTATION, AnyArray, cast_floats, create_key, is_prng_key
from jaxnet.core.capabilities import SupportsInitFromPotentials, SupportsSolutionEncoding
from jaxnet.core.network import Data, Network, State
from jaxnet.core.problem import CustomEncoding, Problem
from jaxnet.core.starts import seed_to_key_data
from jaxnet.problems.binary.problem import BinaryProblem
from jaxnet.solving.start_solutions import Solutions
from jaxnet.validation import InputError

_ENCODING_HINT = "Define `encode_solution(self, solution)`, which returns outputs from 0 to 1 that decode to it."


class WarmStart(eqx.Module):
    """A sampler of initial states of `network` at one of the rows of `potentials`.

    If the state is a single float array, each potential shrinks by a random fraction of at most `spread`.
    """

    network: Network
    data: Data
    potentials: Float[AnyArray, "count ..."]
    spread: float = eqx.field(static=True)

    def __call__(self, key: PRNGKeyArray) -> State:
        return self.build_state(key, jax.random.randint(jax.random.fold_in(key, 1), (), 0, len(self.potentials)))

    def build_states(self, count: int, seed: int) -> State:
        """Return a stack of `count` states on the host, which cycle through the rows of `potentials`."""
        states = _build_states(self, seed_to_key_data(seed), np.arange(count, dtype=np.uint32))
        return jax.tree.map(lambda leaf: leaf if is_prng_key(leaf) else np.asarray(leaf), states)

    def build_state(self, key: PRNGKeyArray, row: Int[Array, ""]) -> State:
        potentials = jnp.asarray(self.potentials)[row]
        if isinstance(self.network, SupportsInitFromPotentials):
            return self.network.init_from_potentials(key, potentials, self.data)
        leaves, structure = jax.tree.flatten(self.network.at(0.0, self.data).init(key, self.data))
        if self.spread and len(leaves) == 1 and eqx.is_inexact_array(leaves[0]):
            potentials *= 1 - self.spread * jax.random.uniform(jax.random.fold_in(key, 2), potentials.shape)
        for index, leaf in enumerate(leaves):
            if jnp.shape(leaf) == potentials.shape:
                leaves[index] = potentials.astype(leaf.dtype)
                break
        return jax.tree.unflatten(structure, leaves)


def create_warm_start(
    name: str, solutions: Solutions, problem: Problem, network: Network, data: Data, spread: float = 0.0
) -> WarmStart:
    """Return the sampler at `solutions`, the argument `name`, after checking that its states decode to them."""
    rows = np.atleast_2d(solutions)
    outputs = _encode_custom_solutions(name, problem, rows) if problem.is_custom else rows > 0
    if isinstance(problem, BinaryProblem):
        outputs = np.asarray(problem.encode().to_bits(rows.T)).T
    arguments = cast_floats((network, data, 2.0 * outputs - 1), jnp.result_type(float))
    if not _are_close(_decode_initial_states(WarmStart(*arguments, spread=0.0)), rows):
        raise InputError(
            f"`{name}` cannot set the state of {type(network).__name__}: with the potentials 2x − 1 in its first leaf "
            f"of shape {outputs.shape[1:]}, it decodes to another solution. Define `reheat`, or pass states as `init`."
        )
    return WarmStart(*arguments, spread=spread)


def check_invertible(name: str, problem: Problem) -> None:
    """Raise an `InputError` about the argument `name` unless a random solution of a user's problem can be encoded."""
    data = cast("CustomEncoding", problem.encode())
    with use_float64():
        solution = _decode_outputs(cast_floats(data, np.float64), np.random.default_rng(0).random(data.neurons))
    _encode_custom_solutions(name, problem, np.asarray(solution).reshape(1, -1))


def _encode_custom_solutions(name: str, problem: Problem, rows: np.ndarray) -> Float[np.ndarray, "count ..."]:
    """Return outputs that decode to `rows`. Without `encode_solution`, a solution must be its own outputs."""
    data, class_name = cast("CustomEncoding", problem.encode()), type(problem).__name__
    has_inverse = isinstance(problem, SupportsSolutionEncoding)
    if has_inverse or data.solution_shape == data.neurons:
        with use_float64():
            outputs, decoded = _encode_and_decode(cast_floats(data, np.float64), problem.unflatten_solutions(rows))
        if _are_close(decoded, rows):
            return np.asarray(outputs)
    hint = "Check the solution and `encode_solution`." if has_inverse else _ENCODING_HINT
    raise InputError(f"`{name}` needs outputs that {class_name}.decode maps to a solution, but found none. {hint}")


def _are_close(decoded: AnyArray, rows: np.ndarray) -> bool:
    """Compare solutions exactly, or up to float32 rounding if they are continuous."""
    tolerance = 1e-5 * max(abs(rows).max(), 1) if rows.dtype.kind == "f" else 0
    return np.size(decoded) == rows.size and np.allclose(np.asarray(decoded).reshape(rows.shape), rows, 0, tolerance)


@filter_jit
def _decode_outputs(data: CustomEncoding, x: AnyArray) -> Array:
    return data.decode(jnp.asarray(x))


@filter_jit
def _encode_and_decode(data: CustomEncoding, solutions: AnyArray) -> tuple[Array, Array]:
    outputs = jnp.asarray(solutions)
    if isinstance(data.problem, SupportsSolutionEncoding):
        outputs = jax.vmap(data.problem.encode_solution)(outputs)
    outputs = jnp.clip(outputs.astype(float), 0, 1)
    return outputs, jax.vmap(data.decode)(outputs)


@filter_jit
def _build_states(warm_start: WarmStart, key_data: AnyArray, indices: AnyArray) -> State:
    key = jax.random.wrap_key_data(jnp.asarray(key_data), impl=KEY_IMPLEMENTATION)
    row_count = len(warm_start.potentials)
    return jax.vmap(lambda index: warm_start.build_state(jax.random.fold_in(key, index), index % row_count))(indices)


@filter_jit
def _decode_initial_states(warm_start: WarmStart) -> Array:
    network, data = warm_start.network.at(0.0, warm_start.data), warm_start.data

    def decode_row(row: Array) -> Array:
        state = warm_start.build_state(create_key(0), row)
        return network.decode(state, network.outputs(jnp.zeros(()), state, data), data)

    return jax.vmap(decode_row)(jnp.arange(len(warm_start.potentials)))

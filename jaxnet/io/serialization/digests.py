"""Digests of values and of user-defined code, which detect whether two calls have the same arguments."""

import hashlib
import json

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxnet.backend.jaxprs import get_constants, iterate_equations
from jaxnet.backend.scopes import isolate_trace
from jaxnet.core.arrays import cast_floats
from jaxnet.core.network import Data, Network, StateWithOutputs
from jaxnet.core.rollout import advance_step
from jaxnet.core.starts import create_example_state
from jaxnet.core.steppers import RunContext
from jaxnet.io.serialization.codec import encode_value
from jaxnet.io.serialization.names import is_defined_in_jaxnet
from jaxnet.io.serialization.stored_types import get_stable_name


def compute_value_digest(value: object) -> str:
    """Return 16 hex digits of the SHA-256 of `value` as JSON. Classes and functions contribute only their names."""
    encoded = encode_value(value, _get_digest_name, is_digest=True)
    return hashlib.sha256(json.dumps(encoded).encode()).hexdigest()[:16]


def compute_code_digest(network: Network, data: Data) -> str | None:
    """Return a digest of the lowered program of one step, or None if `network` and `data` contain no user code.

    It detects edits to a user's class or function that keep its name, which `compute_value_digest` does not.
    """
    if not has_user_code((network, data)):
        return None

    # The program text names the jitted lambda and each leaf of this result, so changing either changes the digest.
    @isolate_trace()
    def run_one_step(network: Network, data: Data) -> tuple[StateWithOutputs, Array, Array]:
        run = RunContext(network, data, 2)
        start = jnp.int32(0), run.attach_outputs(0, create_example_state(network, data))
        step, neurons = advance_step(run, start, noise=run.sample_noise(np.zeros(2, np.uint32), *start))
        current_network, t = run.get_network_and_time(step, neurons.state)
        cost = data.compute_cost(current_network.decode(*neurons, data))
        return neurons, cost, current_network.done(t, neurons.state, data)

    arrays, static = eqx.partition(cast_floats((network, data), jnp.result_type(float)), eqx.is_array)
    traced = jax.jit(lambda arrays: run_one_step(*eqx.combine(arrays, static))).trace(arrays)
    # The program text may omit the arrays that a function closes over, and does not show what a callback computes.
    components: list[object] = [traced.lower().as_text(), get_constants(traced.jaxpr)]
    if any(equation.primitive.name == "pure_callback" for equation in iterate_equations(traced.jaxpr)):
        components.append(jax.tree.leaves(traced.lower().compile()(arrays)))
    # A user-defined `prepare` runs outside the step, so its result `data` is hashed instead of its code.
    modules = network, getattr(network, "network", None), getattr(network, "energy", None)
    methods = [getattr(type(module), "prepare", None) for module in modules]
    has_user_prepare = not all(map(is_defined_in_jaxnet, filter(None, methods)))
    return compute_value_digest([*components, data] if has_user_prepare else components)


def has_user_code(value: object) -> bool:
    """Return whether `value` contains a function, or an instance of a class, that is defined outside jaxnet."""
    definitions: list[object] = []
    encode_value(value, definitions.append, is_digest=True)
    return not all(map(is_defined_in_jaxnet, definitions))


def _get_digest_name(definition: object) -> str:
    """Return the unqualified name of `definition`. For jaxnet's classes, use the stable name, which never changes."""
    if isinstance(definition, type) and (stable_name := get_stable_name(definition)):
        return stable_name.rpartition(".")[2]
    return getattr(definition, "__name__", type(definition).__name__)

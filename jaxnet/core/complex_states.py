"""Complex states: the real embedding φ(z) = (Re z, Im z), and the promotion of a real initial state.

A state stays complex in the engine, where JAX's forward mode gives the real-linear derivative of any equation. Code
that needs real coordinates, such as a norm, a Jacobian or a plot, reads them through `embed_complex`.
"""

import contextlib
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from jaxnet.backend.internals import Jaxpr
from jaxnet.backend.jaxprs import iterate_equations
from jaxnet.core.arrays import get_float_dtype, get_namespace, is_complex, is_traced
from jaxnet.core.network import Data, Network, State
from jaxnet.core.network_flags import is_builtin
from jaxnet.core.state_partition import mark_variable_leaves
from jaxnet.validation import InputError


def count_complex_leaves(tree: PyTree) -> int:
    return sum(map(is_complex, jax.tree.leaves(tree)))


def embed_complex[Tree](tree: Tree, axis: int = 0) -> Tree:
    """Apply φ: replace each complex leaf with its real and imaginary parts, stacked on a new `axis`."""
    return jax.tree.map(lambda z: get_namespace(z).stack([z.real, z.imag], axis) if is_complex(z) else z, tree)


def restore_complex[Tree](tree: Tree, like: Tree, axis: int = 0) -> Tree:
    """Invert `embed_complex` for the leaves that are complex in `like`."""

    def restore_leaf(parts: Array, template: Array) -> Array:
        if not is_complex(template):
            return parts
        real, imaginary = get_namespace(parts).unstack(parts, axis=axis)
        return jax.lax.complex(real, imaginary) if is_traced(parts) else real + 1j * imaginary

    return jax.tree.map(restore_leaf, tree, like)


def get_embedded_shape(leaf: Array | np.ndarray | jax.ShapeDtypeStruct) -> tuple[int, ...]:
    """Return the shape of φ(`leaf`)."""
    return (2, *leaf.shape) if is_complex(leaf) else leaf.shape


def count_real_scalars(tree: PyTree) -> int:
    """Return the number of elements of φ(`tree`), whose leaves may be shapes."""
    return sum(math.prod(get_embedded_shape(leaf)) for leaf in jax.tree.leaves(tree))


def promote_like[Tree](tree: Tree, like: PyTree) -> Tree:
    """Make each leaf of `tree`, an array or a shape, complex if the corresponding leaf of `like` is."""

    def promote_leaf(leaf: PyTree, template: PyTree) -> PyTree:
        if is_complex(leaf) or not is_complex(template):
            return leaf
        dtype = np.promote_types(get_float_dtype(leaf), np.complex64)
        return (
            leaf.update(dtype=dtype)
            if isinstance(leaf, jax.ShapeDtypeStruct)
            else get_namespace(leaf).asarray(leaf, dtype)
        )

    return jax.tree.map(promote_leaf, tree, like) if count_complex_leaves(like) else tree


def check_complex_support(name: str, states: State, network: Network) -> None:
    """Raise an `InputError` if the argument `name` has complex `states`, or shapes, and `network` is built in."""
    if count_complex_leaves(states) and is_builtin(network):
        hint = "Its equation has no variables for real and imaginary parts."
        raise InputError(f"`{name}` must contain real numbers for {type(network).__name__}, but is complex. {hint}")


def promote_state(network: Network, data: Data, state: State) -> State:
    """Return one restart's `state` with every leaf complex that the equation eventually makes complex."""
    if is_builtin(network):
        return state

    def take_step(state: State) -> State:
        initial_network, t = network.at(0.0, data), jnp.zeros((), get_float_dtype(state))
        return initial_network.next_state(t, state, initial_network.outputs(t, state, data), data)

    with contextlib.suppress(Exception):  # the run itself reports an error in the equation or in the state's shape
        while True:
            jaxpr, next_state = jax.make_jaxpr(functools.partial(take_step, state), return_shape=True)()
            if _scatters_complex_into_real(jaxpr):
                next_state = jax.tree.map(lambda is_variable: is_variable and 1j, mark_variable_leaves(network, state))
            promoted = promote_like(state, next_state)
            if count_complex_leaves(promoted) == count_complex_leaves(state):
                break
            state = promoted
    return state


def _scatters_complex_into_real(jaxpr: Jaxpr) -> bool:
    """Return whether `jaxpr` has an `array.at[...].set(value)`, or a similar update, that drops an imaginary part."""
    equations = list(iterate_equations(jaxpr))
    scattered = {id(equation.outvars[0]) for equation in equations if equation.primitive.name.startswith("scatter")}
    return any(
        id(equation.invars[0]) in scattered
        and is_complex(equation.invars[0].aval)
        and not is_complex(equation.outvars[0].aval)
        for equation in equations
        if equation.primitive.name == "convert_element_type"
    )

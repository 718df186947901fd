"""Validation of the argument `y0` of the analyses, and the shapes of the state that it implies."""

import contextlib

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jaxnet.analysis import introspection
from jaxnet.analysis.variables import StackedStates
from jaxnet.backend.tracing import get_result_shapes
from jaxnet.core import starts
from jaxnet.core.arrays import AnyArray, cast_floats, is_prng_key
from jaxnet.core.complex_states import count_complex_leaves, promote_like, promote_state
from jaxnet.core.custom_data import unwrap_data
from jaxnet.core.network import Data, Network, State
from jaxnet.core.network_flags import is_builtin
from jaxnet.validation import InputError


def resolve_y0(
    y0: State | None, fallback: np.ndarray | None, network: Network, data: Data, device: jax.Device
) -> tuple[State, State | None, bool]:
    """Return the shapes of one state, the stacked states (None if they are sampled), and False if `y0` is a stack."""
    if isinstance(y0, StackedStates):
        states = cast_floats(y0.states, jnp.result_type(float))
        return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), states), states, False
    # With a custom `prepare` and the default `init`, a given state need not have the shape of the problem's neurons.
    has_free_shape = y0 is not None and type(network).init is Network.init
    shapes = introspection.trace_init_shapes(network, unwrap_data(data) if has_free_shape else data, device)
    if y0 is None and shapes is not None:
        return shapes, None, True
    if y0 is None:
        if fallback is None:
            raise InputError(
                f"{type(network).__name__} has no initial state. Pass `y0` or a problem, or define `init`."
            )
        y0 = _read_fallback(fallback, network, data, device)
    if callable(y0):
        sample_shapes = starts.get_sample_shapes(y0)
        shapes = sample_shapes if shapes is None else shapes
        starts.check_sampler("y0", y0, shapes, network)
        return _promote_shapes(network, data, promote_like(shapes, sample_shapes)), None, True
    states = _as_finite_states(original := network.read_start(y0, data))
    if shapes is None:
        states = introspection.restore_integer_leaves(original, states, network, data, device)
        shapes = introspection.infer_state_shapes(states, network, data, device)
    elif getattr(shapes, "shape", None) == (1,) and eqx.is_array(states) and states.shape != (1,) and states.ndim < 2:
        states = states[..., None]  # a state of one variable may be given as a scalar
    states, is_single = starts.as_initial_states("y0", states, shapes, network)
    shapes = _promote_shapes(network, data, promote_like(shapes, states))
    return shapes, promote_like(states, shapes), is_single


def _promote_shapes(network: Network, data: Data, shapes: State) -> State:
    if is_builtin(network):
        return shapes
    return promote_like(shapes, get_result_shapes(promote_state, network, data, shapes))


def _read_fallback(fallback: np.ndarray, network: Network, data: Data, device: jax.Device) -> np.ndarray:
    """Return φ⁻¹(`fallback`) if the equation is complex and accepts that shape, and otherwise `fallback`."""
    if len(fallback) % 2 == 0:
        real, imaginary = np.split(fallback, 2)
        with contextlib.suppress(InputError):
            if count_complex_leaves(resolve_y0(real, None, network, data, device)[0]):
                return real + 1j * imaginary
    return fallback


def _as_finite_states(y0: State) -> State:
    def as_finite_array(leaf: AnyArray) -> AnyArray:
        if is_prng_key(leaf):
            return leaf
        array = np.asarray(leaf)
        if array.dtype.kind not in "fiubc" or not array.size:
            raise InputError(f"`y0` must contain real or complex numbers, but is {y0!r:.60}.")
        if not (is_finite := np.isfinite(array)).all():
            raise InputError(f"`y0` must be finite, but contains {array[~is_finite][0]}.")
        return array

    if type(y0) is tuple and all(isinstance(row, list | tuple) for row in y0):
        y0 = list(y0)
    states = jax.tree.map(starts.as_state, starts.as_state(y0), is_leaf=lambda node: isinstance(node, list))
    return cast_floats(jax.tree.map(as_finite_array, states), jnp.result_type(float))

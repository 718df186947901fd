"""What tracing a network reveals: the shapes of its state, and its equation's dependencies and discontinuities."""

import operator
from collections.abc import Sequence
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from jaxnet.backend.compilation import CompiledFunction
from jaxnet.backend.internals import Jaxpr, JaxprEqn, jaxprs_in_params
from jaxnet.core.arrays import AnyArray, is_prng_key
from jaxnet.core.capabilities import HasNeuronShape
from jaxnet.core.network import Data, Flow, Map, Network, State
from jaxnet.core.network_flags import declares_noise
from jaxnet.core.starts import create_example_state
from jaxnet.core.state_partition import partition_state, select_variables
from jaxnet.core.steppers import RunContext
from jaxnet.validation import InputError

type _Labels = frozenset[str]

# Maps the label of an input to the label of a piecewise constant function of it.
_JUMP_LABELS = {"reads_time": "jumps_in_time", "reads_state": "jumps_in_state"}
_JUMP_PRIMITIVES = frozenset(
    {"argmax", "argmin", "atan2", "ceil", "floor", "rem", "round", "sign"}
    | {"eq", "ge", "gt", "le", "le_to", "lt", "lt_to", "ne"}
)
_POLYNOMIAL_PRIMITIVES = frozenset(  # unless they divide by the state
    {"add", "add_any", "div", "dot_general", "integer_pow", "mul", "neg", "reduce_sum", "square", "sub"}
    | {"broadcast_in_dim", "concatenate", "convert_element_type", "copy", "pad", "reshape", "rev", "slice", "split"}
    | {"dynamic_slice", "gather", "scatter", "scatter-add", "squeeze", "stack", "transpose", "unstack"}
    | {"complex", "conj", "imag", "real"}
)
# Built-in JAX functions that contain a comparison but are continuous.
_CONTINUOUS_FUNCTIONS = frozenset({"celu", "elu", "leaky_relu", "selu", "sinc", "softplus", "sparse_plus"})


class Dependencies(NamedTuple):
    """Properties of a network's step. A jump is any `sign`, `floor` or comparison, even in a continuous equation.

    `is_ode` means that the step approximates a real differential equation, so that another step size may replace it.
    That excludes a flow that reads its own `dt`, or overrides `next_state` or `integrate`.
    """

    is_ode: bool = False
    reads_time: bool = False
    is_nonpolynomial: bool = False  # in the state
    has_pole: bool = False  # whether it divides by an affine function of the state, as Michaelis–Menten kinetics do
    jumps_in_time: bool = False
    jumps_in_state: bool = False
    noise_reads_time: bool = False  # the other fields describe the drift alone


def trace_dependencies(network: Network, data: Data, state: State) -> dict[str, None]:
    """Return the names of the true `Dependencies` fields as dict keys, so that tracing suffices to compute them."""
    network, cls = network.at(0.0, data), type(network)
    variables, constants = partition_state(network, state)
    is_ode = issubclass(cls, Flow) and (cls.next_state, cls.integrate) == (Flow.next_state, Flow.integrate)

    def evaluate_equation(t: Array, dt: Array, variables: State) -> State:
        state = eqx.combine(variables, constants)
        if not is_ode:
            return network.next_state(t, state, network.outputs(t, state, data), data)
        return select_variables(variables, eqx.tree_at(lambda flow: flow.dt, network, dt).vector_field(t, state, data))

    jaxpr = jax.make_jaxpr(evaluate_equation)(0.0, 1.0, variables).jaxpr
    inputs = ["reads_time", "reads_dt", *["reads_state"] * len(jax.tree.leaves(variables))]
    labels = set[str]().union(*_propagate_labels(jaxpr, [frozenset({label}) for label in inputs]))
    if is_ode and "reads_dt" not in labels:
        labels.add("is_ode")
    if declares_noise(network) and _does_noise_read_time(network, data, state):
        labels.add("noise_reads_time")
    return dict.fromkeys(labels.intersection(Dependencies._fields))


def _does_noise_read_time(network: Network, data: Data, state: State) -> bool:
    traced = jax.make_jaxpr(lambda t: network.noise_amplitude(t, state, network.outputs(t, state, data), data))(0.0)
    return any(_propagate_labels(traced.jaxpr, [frozenset({"reads_time"})]))


def _propagate_labels(jaxpr: Jaxpr, inputs: Sequence[_Labels]) -> list[_Labels]:
    """Return the labels of each output: those of the inputs that it depends on, and those of the jumps in between."""
    labels = dict(zip(map(id, jaxpr.invars), inputs, strict=True))
    for equation in jaxpr.eqns:
        operands = [labels.get(id(atom), frozenset()) for atom in equation.invars]
        if merged := frozenset[str]().union(*operands):
            labels.update(zip(map(id, equation.outvars), _label_results(equation, operands, merged), strict=True))
    return [labels.get(id(atom), frozenset()) for atom in jaxpr.outvars]


def _label_results(equation: JaxprEqn, operands: list[_Labels], merged: _Labels) -> list[_Labels]:
    """Return the labels of each result of `equation`. `merged` is the union of the labels of its `operands`."""
    is_continuous = equation.params.get("name") in _CONTINUOUS_FUNCTIONS
    for inner in () if is_continuous else jaxprs_in_params(equation.params):
        if equation.primitive.name == "jit":
            return _propagate_labels(inner, operands)
        merged = merged.union(*_propagate_labels(inner, [merged] * len(inner.invars)))
    if _is_jump(equation):
        merged = merged.union(_JUMP_LABELS[label] for label in merged & _JUMP_LABELS.keys())
    if "reads_state" in merged:
        merged |= _classify_operation(equation, operands)
    return [merged] * len(equation.outvars)


def _classify_operation(equation: JaxprEqn, operands: list[_Labels]) -> set[str]:
    """Return the labels that an operation on the state adds."""
    name, exponent = equation.primitive.name, equation.params.get("y", 1)
    is_division = "reads_state" in operands[1] if name == "div" else name == "integer_pow" and exponent < 0
    if name in _POLYNOMIAL_PRIMITIVES and not is_division:
        is_product = name in ("mul", "dot_general") and all("reads_state" in labels for labels in operands)
        return {"is_nonlinear"} if is_product or name == "square" or exponent > 1 else set()
    has_pole = is_division and "is_nonlinear" not in operands[-1]
    return {"is_nonlinear", "is_nonpolynomial"} | ({"has_pole"} if has_pole else set())


def _is_jump(equation: JaxprEqn) -> bool:
    """Return whether `equation` is a discontinuous function of a float operand."""
    name, first = equation.primitive.name, equation.invars[0]
    if not jnp.issubdtype(getattr(first.aval, "dtype", bool), jnp.floating):
        return False
    if name == "convert_element_type":
        return not jnp.issubdtype(equation.params["new_dtype"], jnp.inexact)
    if name == "sort":
        return len(equation.invars) > 1  # an argsort
    is_nan_test = name == "ne" and first is equation.invars[1]
    return name in _JUMP_PRIMITIVES and not is_nan_test


def restore_integer_leaves(original: State, states: State, network: Network, data: Data, device: jax.Device) -> State:
    """Undo the float conversion of `original`'s integer arrays, if it also has floats and the equation keeps them."""

    def restore_leaf(converted: AnyArray, leaf: PyTree) -> AnyArray:
        is_integer = eqx.is_array(leaf) and not is_prng_key(leaf) and leaf.dtype.kind in "iub"
        return np.asarray(leaf, jax.dtypes.canonicalize_dtype(leaf.dtype)) if is_integer else converted

    def select_leaf(converted: AnyArray, restored: AnyArray, result: jax.ShapeDtypeStruct) -> AnyArray:
        return converted if jnp.issubdtype(result.dtype, jnp.inexact) else restored

    try:
        leaves = jax.tree.leaves(restored := jax.tree.map(restore_leaf, states, original))
        is_unchanged = all(map(operator.is_, leaves, jax.tree.leaves(states), strict=True))
        if is_unchanged or not any(map(eqx.is_inexact_array, leaves)):
            return states
        results = CompiledFunction(_evaluate_field_or_step, device, network, data, restored).output_shapes
        return jax.tree.map(select_leaf, states, restored, results)
    except TypeError, ValueError, IndexError:
        return states


def _evaluate_field_or_step(network: Flow | Map, data: Data, state: State) -> State:
    network = network.at(0.0, data)
    equation = network.field if isinstance(network, Flow) else network.step
    return equation(0, state, network.outputs(0, state, data), data)


def trace_init_shapes(network: Network, data: Data, device: jax.Device) -> State | None:
    """Return the shapes of the state that `network.init` samples, or None if it cannot sample one for `data`."""
    if type(network).init is Network.init and not isinstance(data, HasNeuronShape):
        return None
    try:
        return CompiledFunction(create_example_state, device, network, data).output_shapes
    except InputError:
        return None


def infer_state_shapes(states: State, network: Network, data: Data, device: jax.Device) -> State:
    """Return shapes that a step preserves: those of `states[0]` for an array with ndim > 1, or else of `states`."""
    full = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), states)
    may_be_stack, errors = eqx.is_array(states) and states.ndim > 1, []
    for shapes in [jax.ShapeDtypeStruct(full.shape[1:], full.dtype), full] if may_be_stack else [full]:
        try:
            next_shapes = CompiledFunction(_take_first_step, device, network, data, shapes).output_shapes
        except (TypeError, ValueError, IndexError) as error:
            errors.append(error)
            continue
        before, after = jax.tree.map(np.shape, shapes), jax.tree.map(np.shape, next_shapes)
        if before == after:
            return shapes
        errors.append(ValueError(f"a step turns shape {before} into {after}"))
    name, shape, cause = type(network).__name__, jax.tree.map(np.shape, full), str(errors[0]).splitlines()[0]
    raise InputError(f"{name} cannot take a step from a `y0` of shape {shape}: {cause}") from errors[0]


def _take_first_step(network: Network, data: Data, state: State) -> State:
    run = RunContext(network, data, 1)
    return run.compute_next_state(0, run.attach_outputs(0, state))

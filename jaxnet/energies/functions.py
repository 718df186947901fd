"""The energy of a `Function` problem."""

from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxnet.core.arrays import is_traced
from jaxnet.core.energy import Energy
from jaxnet.core.problem import Problem
from jaxnet.problems.binary.problem import reject_binary_problem
from jaxnet.problems.box_encoding import BoxEncoding
from jaxnet.problems.function import Function
from jaxnet.validation import InputError


def require_function(caller: object, problem: Problem | None) -> Function:
    """Return `problem` if it is a `Function`. Otherwise raise an `InputError` that names the class of `caller`."""
    reject_binary_problem(caller, problem)
    if not isinstance(problem, Function):
        raise InputError(
            f"`problem` must be a Function for {type(caller).__name__}, but has type {type(problem).__name__}. "
            "Create one with jn.Function(f, bounds)."
        )
    return problem


def compute_value_and_force(x: Float[Array, "n ..."], data: BoxEncoding) -> tuple[Float[Array, "..."], Array]:
    """Return f and −∂f/∂x at the outputs `x`. A non-finite derivative, as at the tip of a cone, gives a zero force."""
    value, vjp = jax.vjp(lambda x: data.compute_cost(data.decode(x)), x)
    (gradient,) = vjp(jnp.ones_like(value))
    return value, jnp.where(jnp.isfinite(gradient), -gradient, 0)


class FunctionEnergy(Energy):
    """The objective f of a `Function` as an energy of outputs between 0 and 1.

        E(x) = f(low + x·(high − low))

    The force is computed by automatic differentiation.
    """

    broadcasts: ClassVar[bool] = True

    def prepare(self, problem: Problem | None) -> BoxEncoding:
        function = require_function(self, problem)
        if not is_traced(function.bounds) and (is_infinite := np.isinf(function.bounds).any(1)).any():
            raise InputError(
                f"FunctionEnergy requires finite `bounds`, but those of variable {is_infinite.argmax()} are infinite. "
                "Pass finite bounds, or use the default network, 'chaotic_descent'."
            )
        return function.encode()

    def value(self, x: Float[Array, "n ..."], data: BoxEncoding) -> Float[Array, "..."]:
        return compute_value_and_force(x, data)[0]

    def force(self, x: Float[Array, "n ..."], data: BoxEncoding) -> Float[Array, "n ..."]:
        return compute_value_and_force(x, data)[1]

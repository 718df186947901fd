"""Rules for the transformations that a user applies around a pure function of the library."""

from collections.abc import Callable
from typing import NoReturn

import jax
from jax.custom_batching import sequential_vmap
from jaxtyping import Array

from jaxnet.backend.internals import eval_jaxpr
from jaxnet.validation import InputError


def call_without_derivative[Result](function: Callable[[], Result], message: str, is_sequential: bool) -> Result:
    """Return `function()`. Differentiation with respect to an array that it closes over raises `InputError(message)`.

    With `is_sequential`, an enclosing `vmap` loops over its elements, so that it changes no array inside `function`.
    """
    jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)()  # custom rules do not apply to closed-over tracers
    open_jaxpr = jaxpr.replace(consts=[])

    def evaluate_jaxpr(*operands: Array) -> list[Array]:
        return eval_jaxpr(open_jaxpr, [], *operands)

    @jax.custom_jvp
    def forward_operands(operands: list[Array]) -> list[Array]:
        return operands

    @forward_operands.defjvp
    def reject_derivative(primals: object, tangents: object) -> NoReturn:
        raise InputError(message)

    evaluate = sequential_vmap(evaluate_jaxpr) if is_sequential else evaluate_jaxpr
    return jax.tree.unflatten(jax.tree.structure(shapes), evaluate(*forward_operands(list(jaxpr.consts))))

"""Subgradients by automatic differentiation, including at nondifferentiable points where it returns NaN."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Inexact
from numpy.typing import ArrayLike

from jaxnet.backend.internals import Jaxpr, Literal, Var, eval_jaxpr
from jaxnet.core.arrays import cond_likely
from jaxnet.problems.convex.embedding import embed, unembed
from jaxnet.problems.convex.linalg import Vector, compute_safe_sqrt


def subgradient(f: Callable[..., jax.typing.ArrayLike], z: ArrayLike) -> Inexact[Array, " n"]:
    """Return the subgradient ∂f/∂Re z + i·∂f/∂Im z, which is the complex conjugate of what `jax.grad` returns.

    `f` is a JAX function of a complex vector, with a real scalar value. The point `z` has shape `(n,)`, and `f` need
    not be differentiable there, as for ‖z‖ at 0.
    """
    x = jnp.asarray(embed(z)) * 1.0
    return jnp.asarray(unembed(evaluate_with_subgradient(lambda x: jnp.real(f(unembed(x))), x)[1]))


def evaluate_with_subgradient(
    function: Callable[[Vector], Array], x: Vector, get_weights: Callable[[Array], Array] = jnp.ones_like
) -> tuple[Array, Vector]:
    """Return the values of `function` at `x`, and a subgradient of their sum weighted by `get_weights(values)`."""
    values, vjp = jax.vjp(function, x)
    weights = get_weights(values).astype(values.dtype)
    (gradient,) = vjp(weights)

    def compute_fallback_gradient() -> Vector:
        """Differentiate a few rounding errors away from `x`, with roots whose derivative at 0 is 0."""
        scale = abs(x).max() + jnp.finfo(x.dtype).tiny ** 0.25
        direction = 3 + np.cos(np.arange(len(x)) ** 2.0)
        perturbation = jnp.finfo(x.dtype).eps * scale * direction.astype(x.dtype)
        _, vjp = jax.vjp(lambda x: _evaluate_with_safe_roots(jax.make_jaxpr(function)(x), x)[0], x + perturbation)
        return vjp(weights)[0]

    return values, cond_likely(jnp.isfinite(gradient).all(), lambda: gradient, compute_fallback_gradient)


def _evaluate_with_safe_roots(jaxpr: Jaxpr, *arguments: Array) -> list[Array]:
    """Interpret `jaxpr`, replacing square roots and fractional powers with versions whose derivative at 0 is 0."""
    environment = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*jaxpr.consts, *arguments], strict=True))

    def read_atom(atom: Var | Literal) -> Array:
        return atom.val if isinstance(atom, Literal) else environment[atom]

    for equation in jaxpr.eqns:
        name, inputs = equation.primitive.name, list(map(read_atom, equation.invars))
        if name == "jit":
            outputs = _evaluate_with_safe_roots(equation.params["jaxpr"], *inputs)
        elif name == "sqrt":
            outputs = [compute_safe_sqrt(*inputs)]
        elif name == "pow":
            base, power = inputs
            is_singular = (base == 0) & (jnp.real(power) > 0) & (jnp.real(power) < 1)
            outputs = [jnp.where(is_singular, 0, lax.pow(jnp.where(is_singular, jnp.ones_like(base), base), power))]
        else:
            variables = list(dict.fromkeys(atom for atom in equation.invars if not isinstance(atom, Literal)))
            single_equation = jaxpr.replace(constvars=[], invars=variables, outvars=equation.outvars, eqns=[equation])
            outputs = eval_jaxpr(single_equation, [], *map(read_atom, variables))
        environment.update(zip(equation.outvars, outputs, strict=True))
    return list(map(read_atom, jaxpr.outvars))

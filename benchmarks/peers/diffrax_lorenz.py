"""Integrate the Lorenz system with Diffrax, by the classic fourth-order Runge–Kutta method."""

import functools
from collections.abc import Callable
from typing import ClassVar

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike


class ClassicRK4(diffrax.AbstractERK):
    """The classic fourth-order Runge–Kutta method as a Diffrax solver, with no error estimate."""

    tableau: ClassVar[diffrax.ButcherTableau] = diffrax.ButcherTableau(
        c=np.array([0.5, 0.5, 1.0]),
        b_sol=np.array([1, 2, 2, 1]) / 6,
        b_error=np.zeros(4),
        a_lower=(np.array([0.5]), np.array([0.0, 0.5]), np.array([0.0, 0.0, 1.0])),
    )
    interpolation_cls: ClassVar[Callable[..., diffrax.ThirdOrderHermitePolynomialInterpolation]] = (
        diffrax.ThirdOrderHermitePolynomialInterpolation.from_k
    )


@functools.partial(jax.jit, static_argnums=(1, 2))
def integrate_lorenz(initial_states: jax.Array | np.ndarray, dt: float, steps: int) -> jax.Array:
    """Return the final state for each row of `initial_states`, in the same dtype."""

    def vector_field(t: ArrayLike, state: jax.Array, args: None) -> jax.Array:
        x, y, z = state
        return jnp.stack([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z])

    def integrate_trajectory(initial_state: jax.Array) -> jax.Array:
        term = diffrax.ODETerm(vector_field)
        return diffrax.diffeqsolve(term, ClassicRK4(), 0.0, steps * dt, dt, initial_state, max_steps=steps + 1).ys[0]

    return jax.vmap(integrate_trajectory)(initial_states)

"""Explicit fixed-step integrators. Each receives the first stage `k1`, which is computed from cached outputs."""

from collections.abc import Callable

import jax
from jaxtyping import Array, PyTree, ScalarLike

# Maps a fraction of the step and a state to the vector field there.
type StageFunction = Callable[[float, PyTree], PyTree]


def step_euler(f: StageFunction, y: PyTree, k1: PyTree, dt: ScalarLike) -> PyTree:
    """Take one step of the forward Euler method."""
    return _add_scaled(y, k1, dt)


def step_rk4(f: StageFunction, y: PyTree, k1: PyTree, dt: ScalarLike) -> PyTree:
    """Take one step of the classical fourth-order Runge-Kutta method."""
    stages = compute_rk4_stages(f, y, k1, dt)
    return _add_scaled(y, jax.tree.map(lambda k1, k2, k3, k4: k1 + 2 * (k2 + k3) + k4, *stages), dt / 6)


def compute_rk4_stages(f: StageFunction, y: PyTree, k1: PyTree, dt: ScalarLike) -> tuple[PyTree, ...]:
    """Return the stage derivatives k1 to k4 of one RK4 step from `y`."""
    k2 = f(0.5, _add_scaled(y, k1, dt / 2))
    k3 = f(0.5, _add_scaled(y, k2, dt / 2))
    return k1, k2, k3, f(1.0, _add_scaled(y, k3, dt))


def compute_amplification(method: str, real: Array, imaginary: Array) -> Array:
    """Return |R(z)|, the factor by which one step of `method` multiplies the solution of y' = λy, for z = dt·λ."""

    def multiply_by_z(_: float, y: tuple[Array, Array]) -> tuple[Array, Array]:
        return real * y[0] - imaginary * y[1], real * y[1] + imaginary * y[0]

    a, b = INTEGRATORS[method](multiply_by_z, (1.0, 0.0), (real, imaginary), 1.0)
    return (a * a + b * b) ** 0.5


def _add_scaled(y: PyTree, rates: PyTree, dt: ScalarLike) -> PyTree:
    return jax.tree.map(lambda leaf, rate: leaf + dt * rate, y, rates)


INTEGRATORS = {"euler": step_euler, "rk4": step_rk4}

"""Calls of `lyapax` and `lyapynov` that compute Lyapunov spectra of the Lorenz system and of the logistic map."""

from collections.abc import Callable
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.harness.environment import is_installed
from jaxnet.core.arrays import AnyArray

LYAPYNOV_STEP_DIVISOR = 10  # lyapynov takes a tenth of the Lorenz steps
_TUNED_RENORMALIZATION_INTERVAL = 50  # the longest at which lyapax's Lorenz spectrum lost no accuracy


def make_lorenz_calls(steps: int, dt: float) -> dict[str, Callable[[], object]]:
    """Return the installed peers' calls for the spectrum from the initial state (1, 1, 1), by name.

    lyapynov takes only `steps // LYAPYNOV_STEP_DIVISOR` steps.
    """
    calls: dict[str, Callable[[], object]] = {}
    if is_installed("lyapax"):
        import lyapax

        def compute_spectrum(initial_state: jax.Array, interval: int) -> jax.Array:
            problem = lyapax.ode_problem(lambda state: _evaluate_lorenz_field(jnp, state), initial_state, dt)
            return lyapax.lyapunov_spectrum(problem, n_steps=steps, renorm_every=interval).exponents

        calls |= _make_lyapax_variants(compute_spectrum, jnp.ones(3))
    if is_installed("lyapynov"):
        import lyapynov

        def compute_jacobian(state: np.ndarray, t: float) -> np.ndarray:
            x, y, z = state
            return np.array([[-10, 10, 0], [28 - z, -1, -x], [y, x, -8 / 3]])

        def run_lyapynov() -> np.ndarray:
            system = lyapynov.ContinuousDS(
                np.ones(3), 0.0, lambda state, t: _evaluate_lorenz_field(np, state), compute_jacobian, dt
            )
            return lyapynov.LCE(system, 3, 0, steps // LYAPYNOV_STEP_DIVISOR, False)

        calls["lyapynov"] = run_lyapynov
    return calls


def make_logistic_calls(steps: int, r_values: np.ndarray) -> dict[str, Callable[[], object]]:
    """Return the installed peers' calls for the exponent at each of `r_values` from x = 0.3, by name.

    lyapynov computes only the exponent at r = 3.9.
    """
    calls: dict[str, Callable[[], object]] = {}
    if is_installed("lyapax"):
        from lyapax.sweep import sweep_lyapunov_spectrum

        def compute_spectrum(r: jax.Array, interval: int) -> jax.Array:
            def apply_map(x: jax.Array, parameters: dict[str, jax.Array]) -> jax.Array:
                return parameters["r"] * x * (1 - x)

            result = sweep_lyapunov_spectrum(apply_map, jnp.array([0.3]), {"r": r}, 1.0, steps, renorm_every=interval)
            return result.exponents

        calls |= _make_lyapax_variants(compute_spectrum, jnp.asarray(r_values))
    if is_installed("lyapynov"):
        import lyapynov

        def run_lyapynov(r: float = 3.9) -> np.ndarray:
            system = lyapynov.DiscreteDS(np.array([0.3]), 0, lambda x, t: r * x * (1 - x), lambda x, t: r - 2 * r * x)
            return lyapynov.LCE(system, 1, 0, steps, False)

        calls["lyapynov"] = run_lyapynov
    return calls


def _evaluate_lorenz_field(xp: ModuleType, state: AnyArray) -> AnyArray:
    """Return the time derivative of `state`, as an array of the namespace `xp`."""
    x, y, z = state
    return xp.array([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z])


def _make_lyapax_variants(
    compute_spectrum: Callable[[jax.Array, int], jax.Array], argument: jax.Array
) -> dict[str, Callable[[], object]]:
    """Return three calls of `compute_spectrum(argument, interval)`, whose `interval` is between renormalizations.

    The first is as lyapax's manual shows, the second is under `jax.jit`, and the third also has a tuned interval.
    """
    compute_jitted = jax.jit(compute_spectrum, static_argnums=1)
    return {
        "lyapax": lambda: np.asarray(compute_spectrum(argument, 1)),
        "lyapax in jit": lambda: np.asarray(compute_jitted(argument, 1)),
        "lyapax in jit, tuned": lambda: np.asarray(compute_jitted(argument, _TUNED_RENORMALIZATION_INTERVAL)),
    }

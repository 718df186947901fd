"""The published TSP networks in NumPy and in JAX, without jaxnet. The benchmarks run them in float32.

The equations are deliberately independent of the library: the tests check that they agree with the presets.

States have the shape (..., city, position). `xp` is their array namespace, `numpy` or `jax.numpy`, and `t` is the step.
"""

import functools
from collections.abc import Callable
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np

from jaxnet.core.arrays import AnyArray

type StepIndex = int | jax.Array
# A function (xp, state, t, distances) that returns the next state.
type StepFunction = Callable[[ModuleType, AnyArray, StepIndex, AnyArray], AnyArray]


def _sum_rows_and_columns(x: AnyArray) -> tuple[AnyArray, AnyArray]:
    return x.sum(-1, keepdims=True), x.sum(-2, keepdims=True)


def _sum_neighbor_distances(xp: ModuleType, x: AnyArray, distances: AnyArray) -> AnyArray:
    """Return Σₖ distances[i, k]·(x[k, j − 1] + x[k, j + 1]) for each city i and position j."""
    return distances @ (xp.roll(x, 1, -1) + xp.roll(x, -1, -1))


def _compute_tour_force(xp: ModuleType, x: AnyArray, distances: AnyArray) -> AnyArray:
    """Return −∂E/∂x for the energy of the two chaotic networks, with A = B = 1 and D = 2."""
    row_sums, column_sums = _sum_rows_and_columns(x)
    return 2 * x - (row_sums - 1) - column_sums - _sum_neighbor_distances(xp, x, distances)


def _advance_slf(xp: ModuleType, y: AnyArray, t: StepIndex, distances: AnyArray) -> AnyArray:
    """Take one step of the SLF chaotic network, whose activation mixes a sigmoid with Legendre polynomials."""
    polynomial = 0.5 + y * (-0.5 + y * (1.5 + 2.5 * y))
    x = xp.clip((0.5 + 0.5 * xp.tanh(25 * y)) / 3 + 2 / 3 * polynomial, 0, 1)
    return y + 0.4 * _compute_tour_force(xp, x, distances) - 0.8 * 0.998**t * (x - 0.5)


def _advance_chen_aihara(xp: ModuleType, y: AnyArray, t: StepIndex, distances: AnyArray) -> AnyArray:
    """Take one step of Chen and Aihara's transiently chaotic network."""
    x = 0.5 + 0.5 * xp.tanh(125 * y)
    return 0.9 * y + 0.015 * _compute_tour_force(xp, x, distances) - 0.08 * 0.997**t * (x - 0.65)


def _advance_hopfield_tank(xp: ModuleType, u: AnyArray, t: StepIndex, distances: AnyArray) -> AnyArray:
    """Take one Euler step of Hopfield and Tank's continuous network."""
    v = 0.5 + 0.5 * xp.tanh(50 * u)
    row_sums, column_sums = _sum_rows_and_columns(v)
    excess_activity = row_sums.sum(-2, keepdims=True) - 1.5 * len(distances)
    return u + 1e-5 * (
        -u - 500 * (row_sums + column_sums - 2 * v + _sum_neighbor_distances(xp, v, distances)) - 200 * excess_activity
    )


def _advance_improved_hopfield(xp: ModuleType, u: AnyArray, t: StepIndex, distances: AnyArray) -> AnyArray:
    """Take one Euler step of the network of the Hopfield TSP tutorial, with A = n² and D = n/2."""
    n, v = len(distances), 0.5 + 0.5 * xp.tanh(u / 0.0009)
    row_sums, column_sums = _sum_rows_and_columns(v)
    return u - 1e-4 * (n**2 * (row_sums - 2 + column_sums) + n / 2 * (distances @ xp.roll(v, -1, -1)))


# The keys are the names of the equivalent presets.
STEP_FUNCTIONS: dict[str, StepFunction] = {
    "slf_tsp": _advance_slf,
    "chen_aihara_tsp": _advance_chen_aihara,
    "hopfield_tank_tsp": _advance_hopfield_tank,
    "improved_hopfield_tsp": _advance_improved_hopfield,
}


def compute_tour_lengths(states: AnyArray, distances: AnyArray, xp: ModuleType = np) -> AnyArray:
    """Decode `states` by the argmax at each position, and return the tour lengths, with NaN for an invalid tour."""
    tours = xp.asarray(states).argmax(-2)
    is_valid = (xp.sort(tours) == xp.arange(len(distances))).all(-1)
    return xp.where(is_valid, distances[tours, xp.roll(tours, -1, -1)].sum(-1), np.nan)


def run_batched_numpy(step_function: StepFunction, states: np.ndarray, distances: np.ndarray, steps: int) -> np.ndarray:
    """Return the final states, computed by NumPy with all restarts in one array."""
    for t in range(steps):
        states = step_function(np, states, t, distances)
    return states


def run_numpy_loop(step_function: StepFunction, states: np.ndarray, distances: np.ndarray, steps: int) -> np.ndarray:
    """Return the final states, computed by NumPy one restart at a time."""
    return np.stack([run_batched_numpy(step_function, state, distances, steps) for state in states])


@functools.partial(jax.jit, static_argnums=(0, 3))
def run_vmapped_scan(step_function: StepFunction, states: AnyArray, distances: AnyArray, steps: int) -> jax.Array:
    """Return the final states, computed by the idiomatic JAX program `jit(vmap(scan))`."""

    def run_restart(state: jax.Array) -> jax.Array:
        step_indices = jnp.arange(steps, dtype=state.dtype)
        return jax.lax.scan(lambda y, t: (step_function(jnp, y, t, distances), None), state, step_indices)[0]

    return jax.vmap(run_restart)(states)


@functools.partial(jax.jit, static_argnums=(0, 3))
def solve_on_device(step_function: StepFunction, states: AnyArray, distances: AnyArray, steps: int) -> jax.Array:
    """Return the tour lengths after `run_vmapped_scan`. One program also decodes, so only lengths leave the device."""
    return compute_tour_lengths(run_vmapped_scan(step_function, states, distances, steps), distances, jnp)

"""`weights_and_biases`: the explicit form of a quadratic energy."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxnet.backend.devices import check_memory
from jaxnet.backend.scopes import use_dtype
from jaxnet.backend.tracing import filter_jit
from jaxnet.core.arrays import cast_floats
from jaxnet.core.custom_data import attach_encoding
from jaxnet.core.energy import Energy
from jaxnet.core.network import Network
from jaxnet.core.problem import Problem
from jaxnet.core.schedules import evaluate_schedules
from jaxnet.presets import as_network
from jaxnet.validation import InputError


def weights_and_biases(
    energy: Energy | Network | str, problem: Problem
) -> tuple[Float[np.ndarray, "neurons neurons"], Float[np.ndarray, " neurons"]]:
    """Return the weights T and biases I, in float64, for which the force of a quadratic energy is T·x + I.

    `energy`, or the energy of that network or preset, is applied to `problem`, with its schedules evaluated at the
    start of the run. Neurons are numbered in row-major order, so city i at position j has index i·n + j.
    """
    energy = as_network(energy) if isinstance(energy, str) else energy
    if not isinstance(source := getattr(energy, "energy", energy), Energy):
        raise InputError(f"`energy` must be an Energy or a network that has one, but has type {type(energy).__name__}.")
    count = problem.neuron_count
    hint = "Explicit weights are for small problems; `solve` does not need them."
    check_memory(f"A {count:,} × {count:,} weight matrix", 4 * 8 * count**2, hint)
    with use_dtype(np.float64):
        data = attach_encoding(source.prepare(problem), problem)
        initial_energy, data = cast_floats((evaluate_schedules(source, 0.0, data), data), np.float64)

        def compute_force(x: Float[Array, " neurons"]) -> Float[Array, " neurons"]:
            return initial_energy.force(x.reshape(data.neurons), data).ravel()

        weights, biases = filter_jit(lambda x: (jax.jacfwd(compute_force)(x), compute_force(x)))(jnp.zeros(count))
        return np.array(weights), np.array(biases)

"""Calls that a Pallas kernel must cover. Each takes the keyword `kernel`, and returns its arrays and its settings."""

from functools import partial
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

import jaxnet as jn
from tests.helpers import STABLE_CIRCUIT, UserFlow, make_asymmetric_tsp, make_euclidean_tsp

STEPS = 3


class LeakyNeurons(jn.Map):
    """A user's neuronwise network."""

    broadcasts: ClassVar[bool] = True
    neuronwise: ClassVar[bool] = True

    energy: jn.Energy
    leak: float = jn.parameter(0.2)

    def outputs(self, t, state, data):
        return jax.nn.sigmoid(4 * state)

    def step(self, t, state, x, data):
        return (1 - self.leak) * state + 0.1 * self.energy.force(x, data) / (1 + 0.01 * t)


class Duffing(jn.Flow):
    """A user's forced flow, written for one trajectory."""

    damping: float = jn.parameter(0.2)

    def vector_field(self, t, state, data):
        force = state[0] - state[0] ** 3 - self.damping * state[1] + 0.3 * jnp.cos(1.2 * t)
        return jnp.zeros(2).at[0].set(state[1]).at[1].set(force)


def evaluate_multimodal_objective(x):
    return (x**2 - jnp.cos(3 * x)).sum() + x[0] * x[1] / 4


def make_graph(n, density, is_integer):
    rng = np.random.default_rng(n)
    weights = rng.choice([-1.0, 1.0], (n, n)) if is_integer else rng.normal(size=(n, n))
    return jn.MaxCut(sparse.csr_array(np.triu(weights * (rng.random((n, n)) < density), 1)))


def solve_states(problem, network, restarts=5, **options):
    result = jn.solve(problem, network, restarts=restarts, steps=STEPS, record="state", record_every=STEPS, **options)
    return result.history["state"], result.settings


def simulate_arrays(network, **options):
    trajectory = jn.simulate(network, steps=12, discard=3, record_every=4, **options)
    return (trajectory.ts, trajectory.ys, trajectory.xs), trajectory.settings


def compute_exponents(network, **options):
    return jn.lyapunov(network, steps=70, discard=0, restarts=3, **options), None


def compute_bifurcations(**options):
    diagram = jn.bifurcation(jn.Logistic(), "r", np.linspace(2.8, 3.9, 130), steps=5, discard=6, **options)
    return diagram.points, diagram.settings


def compute_basins(**options):
    basins = jn.basins(STABLE_CIRCUIT.replace(dt=0.5), [-1, 0.5, 2], [-1.5, 1], y0=[0, 0], steps=200, **options)
    return (basins.labels, basins.classes.state), basins.settings


PRESETS = jn.presets
CASES = {
    "slf_tsp, 10 cities": partial(solve_states, make_euclidean_tsp(10), "slf_tsp", restarts=40),
    "chen_aihara_tsp, 30 cities": partial(solve_states, make_euclidean_tsp(30), "chen_aihara_tsp"),
    "hopfield_tank_tsp, 17 asymmetric cities": partial(solve_states, make_asymmetric_tsp(17), "hopfield_tank_tsp"),
    "improved_hopfield_tsp, 7 cities": partial(
        solve_states, make_euclidean_tsp(7), PRESETS.improved_hopfield_tsp(u0=0.1)
    ),
    "slf_tsp, 128 asymmetric cities": partial(
        solve_states, make_asymmetric_tsp(128), PRESETS.slf_tsp(alpha=0.004), restarts=2
    ),
    "local terms and biases, 9 asymmetric cities": partial(
        solve_states,
        make_asymmetric_tsp(9),
        PRESETS.slf_tsp(
            diagonal=0.5, local_diagonal=1, local_hardening=1, bias_rate=0.05, bias_noise=0.1, D=jn.PowerOfN(0.5, 0.5)
        ).replace(step_momentum=0.5),
    ),
    "potts, 23 cities": partial(solve_states, make_euclidean_tsp(23), "potts"),
    "user activation and feedback, noise and schedules": partial(
        solve_states,
        make_euclidean_tsp(6),
        PRESETS.slf_tsp(
            activation=lambda y: 0.5 + jnp.arctan(9 * y) / 3,
            D=jn.Piecewise([1, 3, 2]),
            k=jn.Geometric(1, 0.5),
            noise=jn.Linear(0.1, 0.05),
            feedback_function=lambda x: jnp.sin(2 * x - 1) / 2,
        ),
    ),
    "user neuronwise network": partial(solve_states, make_euclidean_tsp(14), LeakyNeurons(jn.TourEnergy())),
    "user flow on a tour": partial(solve_states, make_euclidean_tsp(5), UserFlow(method="rk4")),
    "function": partial(
        solve_states, jn.Function(evaluate_multimodal_objective, [(-2, 3)] * 2), jn.ChaoticDescent(eps=0.5)
    ),
    "simulate, user flow": partial(simulate_arrays, Duffing(), y0=[0.5, 0], grid={"damping": [0.1, 0.3]}),
    "simulate, float32 and frozen schedules": partial(simulate_arrays, "slf_neuron", at=[0, 2500], dtype="float32"),
    "lyapunov": partial(compute_exponents, jn.Lorenz()),
    "bifurcation": compute_bifurcations,
    "basins": compute_basins,
    "sparse spins, integer weights": partial(
        solve_states, make_graph(150, 0.05, True), PRESETS.annealed_hopfield(order="colours")
    ),
    "sparse spins, float weights": partial(
        solve_states, make_graph(41, 0.08, False), PRESETS.annealed_hopfield(order="colours")
    ),
    "dense spins, integer weights": partial(
        solve_states, make_graph(140, 1, True), "simulated_bifurcation", restarts=10
    ),
    "dense spins, float weights": partial(
        solve_states, make_graph(37, 1, False), PRESETS.simulated_bifurcation(form="ballistic")
    ),
}

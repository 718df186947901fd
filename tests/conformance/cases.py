"""The networks that the conformance suite checks, each with its problem. Every exported network needs a case."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np

import jaxnet as jn
from tests.helpers import UserEnergy, UserFlow, UserMap, make_euclidean_tsp

STEPS = 12


class Case(NamedTuple):
    """A network, and the properties that select its checks.

    Attributes:
        make_problem: maps a seed to a problem. All seeds give the same shapes.
        has_integer_state: whether the state has an integer leaf, which no ODE solver or gradient applies to.
        updates_auxiliary_leaves: whether each step changes auxiliary leaves, which an ODE solver would hold constant.
    """

    network: jn.Network
    make_problem: Callable[[int], Any]
    has_integer_state: bool = False
    updates_auxiliary_leaves: bool = False

    @property
    def is_convex(self):
        return isinstance(self.make_problem(0), jn.ConvexProgram)

    @property
    def has_problem(self):
        return self.make_problem(0) is not None


class SinusoidalQuadratic(eqx.Module):
    """A multimodal objective: a quadratic around `center` plus a sine term."""

    center: np.ndarray

    def __call__(self, x):
        return ((x - self.center) ** 2 + jnp.sin(5 * x) / 4).sum()


def make_tsp(seed):
    return make_euclidean_tsp(5, seed)


def make_function(seed):
    return jn.Function(SinusoidalQuadratic(np.arange(3) / 5 + seed / 9), [(-0.5, 0.7 + seed)] * 3)


def make_qap(seed):
    return jn.QAP(*np.random.default_rng(seed).random((2, 5, 5)))


def make_ising(seed):
    rng = np.random.default_rng(seed)
    return jn.Ising(np.triu(rng.normal(size=(5, 5)), 1), rng.normal(size=5))


def make_program(seed):
    rng = np.random.default_rng(seed)
    K, c = rng.normal(size=(3, 2)) + 1j * rng.normal(size=(3, 2)), rng.normal(size=3)
    objective = jn.convex.LeastSquares(K, c) + jn.convex.L1()
    return jn.ConvexProgram(objective, 2, jn.convex.Ball(2.0 + seed), A=[[1, 2j]], b=[1 + 1j])


def make_real_program(seed):
    rng = np.random.default_rng(seed)
    objective = jn.convex.LeastSquares(rng.normal(size=(4, 3)), rng.normal(size=4)) + jn.convex.L1()
    return jn.ConvexProgram(objective, 3, jn.convex.Ball(2.0 + seed), A=[[1, 2, 3]], b=[1], real=True)


class Subset(jn.Problem):
    """A user's problem: the most valuable subset of at most two items."""

    values: np.ndarray
    shape, maximize = 5, True

    def decode(self, x):
        return (x > 0.5).astype(jnp.int32)

    def value(self, chosen):
        return self.values @ chosen

    def is_feasible(self, chosen):
        return chosen.sum() <= 2


def make_subset(seed):
    return Subset(np.random.default_rng(seed).random(5))


def make_binary_program(seed):
    rng = np.random.default_rng(seed)
    return jn.BinaryProgram(rng.normal(size=5), rng.normal(size=(5, 5)), rng.random((2, 5)), 0.6, np.ones(5), 2)


def make_no_problem(seed):
    return None


def make_case(network, make_problem, **properties):
    return Case(network.replace(steps=STEPS), make_problem, **properties)


TOUR_AND_FUNCTION_CASES = {
    **{name: make_case(preset(), make_tsp) for name, preset in jn.presets.PRESETS.items() if "tsp" in name},
    # At its own potentials of about 100, the derivative with respect to λ is 1e8, which no finite difference resolves.
    "tuned_slf_tsp": make_case(jn.presets.tuned_slf_tsp(z0=0.8, alpha=0.02, start_noise=0.1), make_tsp),
    "potts": make_case(jn.presets.potts(), make_tsp),
    "chaotic_descent": make_case(jn.presets.chaotic_descent(), make_function),
    "slf_function": make_case(jn.presets.slf_function(), make_function),
    "rk4": make_case(jn.ContinuousHopfield(jn.TourEnergy(D=jn.Linear(1, 2)), jn.Sigmoid(0.2), method="rk4"), make_tsp),
    "user activation": make_case(jn.presets.slf_tsp(activation=lambda y: 0.5 + jnp.arctan(20 * y) / jnp.pi), make_tsp),
    "user energy": make_case(jn.ChaoticNetwork(UserEnergy()), make_tsp),
    "user flow": make_case(UserFlow(), make_tsp),
    "user map": make_case(UserMap(), make_tsp),
}
CASES = TOUR_AND_FUNCTION_CASES | {
    "moves": make_case(jn.presets.moves(), make_tsp, has_integer_state=True),
    "swaps": make_case(jn.presets.swaps(), make_qap, has_integer_state=True),
    # The default order depends on the platform.
    "annealed_hopfield": make_case(jn.presets.annealed_hopfield(order="colours"), make_ising, has_integer_state=True),
    "population_annealing": make_case(jn.presets.population_annealing(), make_ising, has_integer_state=True),
    "tabu": make_case(jn.presets.tabu(), make_ising, has_integer_state=True),
    "simulated_bifurcation": make_case(jn.presets.simulated_bifurcation(), make_ising),
    "coherent_ising_machine": make_case(jn.presets.coherent_ising_machine(start_noise=0.5), make_ising),
    "complex_network": make_case(jn.ComplexNetwork(dt=0.25), make_program),
    "douglas_rachford": make_case(jn.DouglasRachford(), make_real_program),
    "learned_metric": make_case(jn.LearnedMetric(), make_program)._replace(updates_auxiliary_leaves=True),
    "metropolis": make_case(jn.presets.metropolis(), make_subset, has_integer_state=True),
    "multipliers": make_case(jn.presets.multipliers(), make_binary_program, has_integer_state=True),
    "chaotic_binary": make_case(jn.presets.chaotic_binary(eps=0.1), make_binary_program),
    "hopfield_binary": make_case(jn.presets.hopfield_binary(), make_binary_program),
    "lorenz": make_case(jn.Lorenz(), make_no_problem),
    "cai": make_case(jn.Cai(), make_no_problem),
    "logistic": make_case(jn.Logistic(), make_no_problem),
    "softmax_memory": make_case(jn.SoftmaxMemory(np.random.default_rng(0).normal(size=(3, 4))), make_no_problem),
}

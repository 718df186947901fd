"""The penalty energy, and the multiplier neurons around graded networks."""

import itertools
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnet as jn
from jaxnet.core.arrays import cast_floats
from jaxnet.core.network_flags import declares_capability
from jaxnet.core.state_partition import partition_state
from jaxnet.networks.augmented_lagrangian import LagrangianState
from tests.helpers import assert_close

pytestmark = pytest.mark.usefixtures("disable_optimization")

RNG = np.random.default_rng(0)
ARGUMENTS = {
    "c": RNG.integers(1, 50, 10),
    "Q": np.triu(RNG.integers(-3, 4, (10, 10)), 1),
    "A_ub": RNG.integers(1, 20, (2, 10)),
    "b_ub": np.array([40, 45]),
    "A_eq": np.array([[1] * 4 + [0] * 6]),
    "b_eq": np.array([1]),
}
PROGRAM = jn.BinaryProgram(**ARGUMENTS, maximize=True)
OPTIMUM = np.nanmax(PROGRAM.evaluate(list(itertools.product([0, 1], repeat=10))))
ENERGY = jn.PenaltyEnergy(rho=0.7, hardening=0.3)
OUTPUTS = RNG.random((10, 4)) * np.array([0.2, 0.5, 1, 1])


class DriftState(NamedTuple):
    potentials: jax.Array
    constant: jax.Array


class NoisyFlow(jn.Flow):
    """A user's network with a structured state, its own `data`, an explicit time, and noise."""

    energy: jn.Energy
    auxiliary_leaves, noise_distribution = ("constant",), "uniform"

    def prepare(self, problem):
        return {"encoding": self.energy.prepare(problem)}

    def init(self, key, data):
        return DriftState(jax.random.normal(key, (10,)), jnp.ones(()))

    def outputs(self, t, state, data):
        return jax.nn.sigmoid(state.potentials)

    def field(self, t, state, x, data):
        return DriftState(self.energy.force(x, data["encoding"]) + jnp.sin(t), 0 * state.constant)

    def noise_amplitude(self, t, state, x, data):
        return 0.5


@eqx.filter_jit
def compute_force_and_gradient(data):
    return ENERGY.force(OUTPUTS, data), jax.grad(lambda x: ENERGY.value(x, data).sum())(OUTPUTS)


@pytest.mark.usefixtures("x64")
def test_force_is_the_negative_gradient_at_any_scale():
    force, gradient = compute_force_and_gradient(ENERGY.prepare(PROGRAM))
    assert_close(force, -gradient, 1e-12)
    scales = np.array([1e9, 1])
    factors = {"c": 1e-7, "Q": 1e-7, "A_ub": scales[:, None], "b_ub": scales, "A_eq": -0.3, "b_eq": -0.3}
    scaled = jn.BinaryProgram(**{name: factors[name] * value for name, value in ARGUMENTS.items()}, maximize=True)
    assert_close(compute_force_and_gradient(ENERGY.prepare(scaled))[0], force, 1e-12)


@pytest.mark.usefixtures("x64")
def test_step_follows_the_augmented_lagrangian():
    network = jn.AugmentedLagrangian(jn.ContinuousHopfield(ENERGY, resistance=np.inf, dt=0.5, method="euler"), eta=0.9)
    data, x, multipliers = network.prepare(PROGRAM), OUTPUTS[:, 0], np.array([0.1, 3, -0.4])
    A, b = PROGRAM.model.A.toarray(), PROGRAM.model.b
    residuals, lower_bounds = data.row_scales * (A @ x - b), [0, 0, -np.inf]
    z = np.maximum(multipliers + 0.7 * residuals, lower_bounds)
    assert z[0] == 0 < z[1]
    objective_gradient = (PROGRAM.model.c + PROGRAM.model.W @ x) / (data.unit * data.coarse_scale)
    force = 0.3 * (x - 0.5) - objective_gradient - (z * data.row_scales) @ A
    expected = LagrangianState(0.5 * force, np.maximum(multipliers + 0.9 * 0.7 * residuals, lower_bounds))
    state = LagrangianState(np.zeros(10), multipliers)
    assert_close(eqx.filter_jit(network.step)(0, state, x, cast_floats(data, np.float64)), expected, 1e-12)


@pytest.mark.parametrize("update", ["block", "serial"])
def test_user_network_is_unchanged_by_constant_zero_multipliers(update):
    inner = NoisyFlow(ENERGY, dt=0.25, method="euler")
    network, start = jn.AugmentedLagrangian(inner, eta=0), DriftState(np.float32(OUTPUTS[:, 0]), np.float32(1))
    state = LagrangianState(start, np.zeros(3, np.float32))
    actual = jn.rollout(network, PROGRAM, state, 3, update=update, seed=5)
    assert_close(actual.neurons, jn.rollout(inner, PROGRAM, start, 3, update=update, seed=5), 1e-5)
    assert jn.rollout(network.replace(eta=0.5), PROGRAM, state, 3, update=update).multipliers.all()
    assert partition_state(network, state)[0].neurons.constant is None
    assert not declares_capability(network, "broadcasts")


@pytest.mark.parametrize("preset", ["chaotic_binary", "hopfield_binary"])
def test_preset_needs_its_multipliers_to_reach_the_optimum(preset):
    network = jn.presets.get(preset)
    result = jn.solve(PROGRAM, network, restarts=16)
    assert result.value == OPTIMUM
    assert result.valid_rate > 0.8
    assert jn.solve(PROGRAM, network.replace(eta=0, rho=0.01), restarts=16).valid_rate == 0


def test_multipliers_of_conflicting_clauses_stay_bounded():
    formula, network = jn.MaxSAT([[1], [-1]]), jn.presets.hopfield_binary()
    state = jn.rollout(network, formula, LagrangianState(np.ones(1, np.float32), np.zeros(2, np.float32)), 50)
    assert state.multipliers.max() == 1


def test_study_sweeps_rho_and_eta():
    table = jn.study("hopfield_binary", PROGRAM, grid={"rho": [1e-4, 0.5], "eta": [0, 0.2]}, restarts=4)
    valid_rates = {(row["rho"], row["eta"]): row["valid_rate"] for row in table}
    assert valid_rates[1e-4, 0] == valid_rates[1e-4, 0.2] == valid_rates[0.5, 0] == 0
    assert valid_rates[0.5, 0.2] > 0.5


def test_tune_increases_rho_and_eta_that_are_too_small():
    network = jn.presets.hopfield_binary(rho=1, eta=0.05, steps=100)
    tuned = jn.tune(network, PROGRAM, params=["rho", "eta"], updates=5, restarts=16)
    assert tuned.network.settings()["rho"] > 1.1
    assert tuned.network.eta > 0.055


@pytest.mark.parametrize("preset", ["slf_tsp", "potts", "hopfield_spins", "annealed_hopfield", "slf_function"])
def test_preset_for_another_problem_names_the_binary_presets(preset):
    with pytest.raises(jn.InputError, match="'chaotic_binary' or 'hopfield_binary'"):
        jn.solve(PROGRAM, preset)


def test_invalid_components_raise():
    with pytest.raises(jn.InputError, match="`energy` is a PenaltyEnergy"):
        jn.AugmentedLagrangian(jn.presets.slf_spins())
    with pytest.raises(jn.InputError, match="`dt` must be a number"):
        jn.presets.hopfield_binary(dt=jn.Linear(1, 2))
    with pytest.raises(jn.InputError, match="outputs from 0 to 1"):
        jn.presets.hopfield_binary(activation=jn.Tanh())
    with pytest.raises(jn.InputError, match="must be a BinaryProgram"):
        jn.solve(jn.Ising(np.zeros((2, 2))), "chaotic_binary")


def test_convergence_is_tested_only_without_an_objective():
    network = jn.AugmentedLagrangian(jn.ContinuousHopfield(ENERGY, jn.ShiftedTanh(), method="euler"))
    assert network.has_convergence_test(network.prepare(jn.BinaryProgram([0, 0], A_eq=[[1, 1]], b_eq=[1])))
    assert np.isnan(jn.study(network, PROGRAM, restarts=2, steps=100)["converged_rate"]).all()

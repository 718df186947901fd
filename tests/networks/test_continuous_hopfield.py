import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnet as jn
from jaxnet.networks.activations import integrate_inverse
from tests.helpers import assert_close, make_hopfield_circuit, sample_initial_state

pytestmark = pytest.mark.usefixtures("x64")


def test_stable_circuit_matches_reference_values():
    quantities = ["state", "outputs", "energy"]
    _, history = jn.rollout(
        make_hopfield_circuit([[0, 1], [1, 0]]), None, [0.3, -0.1], 3000, record=quantities, record_every=100
    )
    assert_close(history["state"][1], np.array([0.253842, 0.229181]), 1e-5)
    assert_close(history["outputs"][30], np.array([0.957504, 0.957504]), 1e-5)
    assert_close(history["energy"][np.array([0, 1, 30])], np.array([0.191851, -0.096245, -0.326524]), 1e-5)


@pytest.mark.parametrize(("method", "order"), [("euler", 1), ("rk4", 4)])
def test_integrators_have_their_order_of_convergence_on_a_linear_circuit(method, order):
    def compute_error(steps):
        network = make_hopfield_circuit([[0, 2], [2, 0]], lambda u: u, dt=1 / steps, method=method)
        return abs(jn.rollout(network, None, [1, 1], steps)[0] - np.e)

    assert np.log2(compute_error(20) / compute_error(40)) == pytest.approx(order, abs=0.1)


def test_energy_derivative_matches_the_analytic_dissipation():
    capacitance, u = np.array([0.5, 2.0]), jnp.array([0.3, -0.1])
    energy = jn.QuadraticEnergy([[0.2, 1], [1, 0]], [0.1, -0.3])
    network = jn.ContinuousHopfield(energy, jn.Tanh(0.5), capacitance=capacitance, resistance=[3.0, 0.7])
    rate = network.vector_field(0.0, u, None)
    _, energy_rate = jax.jvp(lambda u: network.total_energy(0.0, u, network.outputs(0.0, u, None), None), (u,), (rate,))
    assert energy_rate == pytest.approx(-(capacitance * 2 / np.cosh(2 * u) ** 2 * rate**2).sum())


def test_resistance_array_is_not_broadcast_along_the_restart_axis():
    problem = jn.TSP.from_coordinates(np.random.default_rng(0).random((16, 2)))
    network = jn.presets.hopfield_tank_tsp(resistance=np.geomspace(1e-4, 1, 16))
    result = jn.solve(problem, network, restarts=16, steps=5, record="state", record_every=5)
    assert_close(
        result.history["state"][0, 1], jn.rollout(network, problem, sample_initial_state(network, problem), 5), 1e-10
    )


@pytest.mark.parametrize(
    "network",
    [
        jn.presets.hopfield_tank_tsp(dt=1e-6),
        jn.presets.improved_hopfield_tsp(A=200, D=100, u0=0.1, start_shift=1, gradient="exact", dt=1e-5),
        jn.presets.improved_hopfield_tsp(gradient="exact", dt=1e-7),
    ],
    ids=["four-term", "textbook", "tutorial"],
)
def test_energy_never_increases_under_the_exact_gradient(hopfield10, network):
    energies = jn.solve(hopfield10, network, restarts=16, steps=10_000, record="energy").history["energy"]
    assert np.diff(energies).max() <= 1e-9
    assert (energies[:, -1] < energies[:, 0]).all()


def test_energy_increases_under_the_published_field(hopfield10):
    network = jn.presets.improved_hopfield_tsp(A=200, D=100, u0=0.1, start_shift=1)
    energies = jn.solve(hopfield10, network, restarts=16, record="energy").history["energy"]
    assert (np.diff(energies).max(1) > 1e-6).all()


@pytest.mark.parametrize("activation", [jn.Tanh(0.5), jn.ShiftedTanh(0.001), jn.Sigmoid(0.02)])
def test_quadrature_matches_the_closed_form_integrals(activation):
    u = jnp.array([-40, -0.3, -1e-3, 0, 0.02, 1, 500])
    expected = activation.inverse_integral(activation(u)) - activation.inverse_integral(activation(0 * u))
    assert_close(integrate_inverse(lambda y: activation(y), u, activation(u)), expected, 1e-7)

"""The extended state of `ChaoticNetwork`: biases, which integrate the force of the constraints, and momentum."""

import equinox as eqx
import numpy as np
import pytest

import jaxnet as jn
from jaxnet.networks.chaotic import ExtendedState
from jaxnet.networks.permutation.tour_biases import TourBiases
from jaxnet.tuning.parameter_names import get_tunable_names
from tests.helpers import assert_close, make_euclidean_tsp

pytestmark = pytest.mark.usefixtures("disable_optimization")

PROBLEM = make_euclidean_tsp(5)
PLAIN = jn.presets.chen_aihara_tsp(A=1.2, B=0.7, eps=0.5)
BIASED = PLAIN.replace(bias_rate=0.3, bias_noise=0.2)
Y, FIELD, OTHER = np.random.default_rng(0).uniform(-1, 1, (3, 5, 5))
STATE = ExtendedState(Y, TourBiases(OTHER[:, :1], OTHER[:1], FIELD))


def compute_expected_step(y, biases):
    x = np.asarray(PLAIN.activation(y))
    row, column = biases.row - 0.3 * 1.2 * (x.sum(1, keepdims=True) - 1), biases.column - 0.3 * 0.7 * (x.sum(0) - 1)
    unbiased = y + eqx.filter_jit(PLAIN.vector_field)(0, y, PLAIN.prepare(PROBLEM))
    return ExtendedState(
        np.asarray(unbiased + 0.015 * (row + column + 2 * 0.2 * FIELD)), TourBiases(row, column, FIELD)
    )


@pytest.mark.usefixtures("x64")
def test_step_matches_the_equation():
    assert_close(jn.rollout(BIASED, PROBLEM, STATE, 1), compute_expected_step(*STATE[:2]), 1e-12)


@pytest.mark.usefixtures("x64")
def test_serial_sweep_updates_the_multipliers_with_its_first_neuron():
    y, biases = Y.copy(), STATE.biases
    for index in np.ndindex(5, 5):
        expected = compute_expected_step(y, biases)
        y[index], biases = expected.y[index], biases if any(index) else expected.biases
    assert_close(jn.rollout(BIASED, PROBLEM, STATE, 1, update="serial"), ExtendedState(y, biases), 1e-12)


def test_random_field_is_one_harmonic_and_leaves_the_potentials_unchanged():
    y, (row, column, field), _ = jn.starts(BIASED, PROBLEM, 512)
    assert_close(y, jn.starts(PLAIN, PROBLEM, 512), 0)
    assert not row.any() and not column.any()
    assert (abs(np.fft.rfft(field)).max((0, 1)) > 1e-5).tolist() == [False, True, False]
    assert field.std() == pytest.approx(PLAIN.prepare(PROBLEM).distances.mean(), rel=0.1)
    lower, upper = np.quantile(field.std((1, 2)), [0.25, 0.75])
    assert upper / lower == pytest.approx(4, rel=0.2)


def test_potentials_alone_start_with_zero_biases():
    expected = ExtendedState(Y, TourBiases(np.zeros((5, 1)), np.zeros((1, 5)), np.zeros((5, 5))))
    assert_close(BIASED.read_start(Y, None), expected, 0)


def test_noise_is_not_applied_to_biases():
    assert BIASED.replace(noise=0.1).noise_amplitude(0, STATE, Y, None).biases is None


class CustomStep(jn.ChaoticNetwork):
    def step(self, t, state, x, data):
        return state + self.energy.force(x, data)


@pytest.mark.parametrize(
    ("network", "name", "message"),
    [
        (CustomStep(jn.TourEnergy()), "bias_rate", "overrides no method"),
        (CustomStep(jn.TourEnergy()), "step_momentum", "overrides no method"),
        (jn.ChaoticNetwork(jn.SpinEnergy()), "bias_noise", "require a TourEnergy"),
    ],
)
def test_settings_are_rejected_where_they_would_be_ignored(network, name, message):
    assert name not in get_tunable_names(network, counts_steps=True)
    with pytest.raises(jn.InputError, match=message):
        network.replace(**{name: 0.1})


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("update", ["synchronous", "block", "serial"])
def test_momentum_of_zero_gives_the_published_equation(update):
    state = jn.rollout(PLAIN.replace(step_momentum=0), PROBLEM, ExtendedState(Y, None, OTHER), 3, update=update)
    assert_close(state.y, jn.rollout(PLAIN, PROBLEM, Y, 3, update=update), 1e-12)


@pytest.mark.usefixtures("x64")
def test_momentum_adds_a_fraction_of_the_previous_step():
    state = jn.rollout(BIASED.replace(step_momentum=0.7), PROBLEM, STATE._replace(velocity=OTHER), 1)
    y, biases, _ = compute_expected_step(*STATE[:2])
    assert_close(state, ExtendedState(y + 0.7 * OTHER, biases, y + 0.7 * OTHER - Y), 1e-12)


def test_potentials_alone_start_at_rest():
    assert_close(PLAIN.replace(step_momentum=0.5).read_start(Y, None), ExtendedState(Y, None, np.zeros((5, 5))), 0)


@pytest.mark.parametrize(("bias", "expected"), [(0.1, True), (-0.1, False)])
def test_neuron_that_momentum_carries_against_its_force_has_not_converged(bias, expected):
    network = jn.ChaoticNetwork(jn.QuadraticEnergy(np.zeros((1, 1)), np.array([bias])), z0=0, step_momentum=0.9)
    data = jn.Ising(np.zeros((1, 1))).encode()
    assert network.done(0, ExtendedState(np.ones(1), None, np.ones(1)), data) == expected

"""Values, forces and explicit weights of the TSP energies."""

import jax
import numpy as np
import pytest

import jaxnet as jn
from tests.helpers import assert_close, compute_tour_length, make_asymmetric_tsp, make_euclidean_tsp

pytestmark = pytest.mark.usefixtures("x64")

LOCAL_WEIGHTS = {"diagonal": 0.6, "local_diagonal": 1.3, "local_hardening": 0.8}

# Each energy, and the ratio of its value on a permutation matrix to the tour length.
ENERGIES = [
    (jn.TourEnergy(A=1.2, B=0.7, D=3, scale=1), 1.5),
    (jn.TourEnergy(A=1.2, B=0.7, D=3, scale=1, **LOCAL_WEIGHTS), 1.5),
    (jn.FourTermEnergy(A=5, B=4, C=2, D=3, scale=1), 3),
    (jn.ImprovedEnergy(A=5, D=3, gradient="exact", scale=1), 1.5),
]


@pytest.mark.parametrize("problem", [make_euclidean_tsp(6), make_asymmetric_tsp(6)], ids=["symmetric", "asymmetric"])
@pytest.mark.parametrize(("energy", "factor"), ENERGIES, ids=["chaotic", "local", "four-term", "improved"])
def test_force_weights_and_value_agree(energy, factor, problem):
    data, rng = energy.prepare(problem), np.random.default_rng(0)
    x, tour = jax.numpy.asarray(rng.random((6, 6))), rng.permutation(6)
    assert_close(energy.force(x, data), -jax.jit(jax.grad(lambda x: energy.value(x, data)))(x), 1e-12)
    compute_value = jax.jit(lambda x: energy.value(x, data))
    assert compute_value(np.eye(6)[:, tour]) == pytest.approx(factor * compute_tour_length(problem.distances, tour))
    explicit = jn.QuadraticEnergy(*jn.weights_and_biases(energy, problem))
    assert explicit.value(x, data) == pytest.approx(float(compute_value(x) - compute_value(0 * x)))


def test_four_term_weights_match_hopfield_and_tank_formula():
    problem, n = make_euclidean_tsp(4), 4
    weights, biases = jn.weights_and_biases(jn.presets.hopfield_tank_tsp(A=5, B=4, C=2, D=3, scale=1), problem)
    identity, adjacent = np.eye(n), np.roll(np.eye(n), 1, 0) + np.roll(np.eye(n), -1, 0)
    expected = (
        -5 * np.kron(identity, 1 - identity)
        - 4 * np.kron(1 - identity, identity)
        - 2
        - 3 * np.kron(problem.distances, adjacent)
    )
    assert_close((weights, biases), (expected, np.full(n * n, 2 * 1.5 * n)), 1e-12)


def test_published_improved_force_is_not_a_gradient():
    weights, _ = jn.weights_and_biases(jn.ImprovedEnergy(), make_euclidean_tsp(4))
    assert not np.allclose(weights, weights.T)


@pytest.mark.parametrize(("max_distance", "scale"), [(0.5, 1), (1.4, 1), (0.4, 0.85 / 0.4), (100, 0.0085)])
def test_default_scale_depends_on_max_distance(max_distance, scale):
    problem = jn.TSP([[0, max_distance, np.inf], [max_distance, 0, 0.1], [0.1, 0.1, 1e9]])
    data = jn.TourEnergy().prepare(problem)
    assert data.scale == pytest.approx(scale)
    assert np.isfinite(data.distances).all()


def test_local_force_of_one_neuron_equals_that_of_the_grid():
    energy, x = jn.TourEnergy(**LOCAL_WEIGHTS), jax.numpy.asarray(np.random.default_rng(0).random((6, 6)))
    data = energy.prepare(make_asymmetric_tsp(6))
    compute_forces = jax.jit(lambda x: (energy.force(x[2, 5], data.around(x, (2, 5))), energy.force(x, data)[2, 5]))
    assert_close(*compute_forces(x), 1e-12)


def test_local_terms_match_their_formula():
    problem, x = make_euclidean_tsp(8), jax.numpy.asarray(np.random.default_rng(0).random((8, 8)))
    spacings = np.sort(problem.distances)[:, 1:4].mean(1, keepdims=True)
    deviations = spacings - spacings.mean()
    diagonal_length = ((0.6 * spacings.mean() + 1.3 * deviations) * x * np.roll(x, -1, 1)).sum()
    expected = 3 / 2 * diagonal_length + 3 / 4 * 0.8 * (deviations * x * (1 - x)).sum()
    plain, local = (jn.TourEnergy(D=3, scale=1, **weights) for weights in ({}, LOCAL_WEIGHTS))
    assert local.value(x, local.prepare(problem)) - plain.value(x, plain.prepare(problem)) == pytest.approx(expected)


@pytest.mark.parametrize("off", [0.0, -1.0])
def test_outputs_are_unambiguous_with_one_neuron_on_at_each_position(off):
    grid, is_active = make_euclidean_tsp(3).encode(), np.eye(3, dtype=bool)
    assert grid.is_unambiguous(np.where(is_active, 1.0, off))
    assert not grid.is_unambiguous(np.where(~is_active, 1.0, off))

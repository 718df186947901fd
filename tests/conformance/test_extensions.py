"""User-defined networks, energies and activations."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnet as jn
from tests.helpers import assert_close, make_asymmetric_tsp, make_euclidean_tsp, sample_initial_state

pytestmark = pytest.mark.usefixtures("disable_optimization")


def test_energy_subclass_that_overrides_value_does_not_inherit_force(hopfield10):
    class FixedFirstCityEnergy(jn.TourEnergy):
        def value(self, x, data):
            return super().value(x, data) + 1000 * (1 - x[3, 0])

    assert (
        jn.solve(hopfield10, jn.presets.slf_tsp(energy=FixedFirstCityEnergy()), restarts=16).solutions[:, 0] == 3
    ).all()


@pytest.mark.parametrize(
    ("parent", "settings"),
    [
        (jn.ContinuousHopfield, {"resistance": np.inf, "method": "euler", "dt": 1}),
        (jn.ContinuousHopfield, {"resistance": np.inf, "method": "rk4", "dt": 1}),
        (jn.ChaoticNetwork, {"z0": 0}),
    ],
)
def test_rollout_uses_overridden_vector_field(parent, settings):
    class BiasedNetwork(parent):
        def vector_field(self, t, state, data):
            return super().vector_field(t, state, data) + 2

    assert_close(jn.rollout(BiasedNetwork(jn.QuadraticEnergy([[0]]), **settings), None, [0], 3), np.array([6]), 1e-6)


def test_overrides_apply_to_submodule_that_is_listed_after_them():
    network = jn.presets.slf_tsp(lam=jn.Linear(0.3, 1), eps=lambda s: 1 + s, activation=jn.SLF())
    assert (network.at(1.0).activation.lam, network.at(1.0).activation.eps) == (1, 2)


def test_integer_in_float_field_becomes_parameter():
    class SteepSigmoid(eqx.Module):
        slope: float = 200

        def __call__(self, y):
            return jax.nn.sigmoid(self.slope * y)

    assert type(jn.presets.slf_tsp(activation=SteepSigmoid()).activation.slope) is float
    assert jn.presets.slf_tsp(activation=SteepSigmoid(), slope=lambda s: 1 + s).at(1.0).activation.slope == 2


def test_unhashable_activation_raises():
    mutable_class = dataclasses.make_dataclass("Mutable", ["gain"], namespace={"__call__": lambda self, y: y})
    with pytest.raises(jn.InputError, match=r"eqx\.Module"):
        jn.presets.slf_tsp(activation=mutable_class(1.0))


def test_equivalent_sigmoid_and_shifted_tanh_give_same_initial_states(hopfield10):
    sigmoid_network = jn.presets.hopfield_tank_tsp(activation=jn.Sigmoid(eps=0.01))
    assert_close(
        jn.starts(sigmoid_network, hopfield10, 2), jn.starts(jn.presets.hopfield_tank_tsp(), hopfield10, 2), 1e-7
    )


class NoisyMap(jn.Map):
    def init(self, key, data):
        return {"y": jnp.zeros(data.n**2), "key": key, "count": jnp.uint32(2**31 + 1)}

    def step(self, t, state, x, data):
        key, noise_key = jax.random.split(state["key"])
        return state | {"y": jax.random.normal(noise_key, state["y"].shape), "key": key}

    def decode(self, state, x, data):
        return data.decode(state["y"].reshape(data.neurons))


def test_solve_supports_keys_and_integers_in_state_and_custom_decode():
    problem, options = make_euclidean_tsp(3), {"steps": 5, "record": "state"}
    sampled = jn.solve(problem, NoisyMap(), restarts=16, **options)
    explicit = jn.solve(problem, NoisyMap(), init=jn.starts(NoisyMap(), problem, 16), **options)
    assert 0 < sampled.valid.sum() < 16
    assert_close(explicit.history, sampled.history, 0)
    assert (sampled.history["state"]["count"] == 2**31 + 1).all()
    assert jn.solve(make_euclidean_tsp(12), NoisyMap(), restarts=1, steps=1).solution is None


def test_undecodable_outputs_raise_with_hint():
    class UndecodableMap(NoisyMap):
        decode = jn.Network.decode

    with pytest.raises(jn.InputError, match="Override `outputs`"):
        jn.solve(make_euclidean_tsp(3), UndecodableMap(), restarts=1)


def test_rollout_rejects_batch_of_states(hopfield10):
    network = jn.presets.slf_tsp()
    with pytest.raises(jn.InputError, match=r"jax\.vmap"):
        jn.rollout(network, hopfield10, jn.starts(network, hopfield10, 10), 5)


@pytest.mark.usefixtures("x64")
def test_tsp_stays_consistent_under_grad_tree_at_and_vmap():
    network, symmetric = jn.presets.hopfield_tank_tsp(), jn.TSP(make_euclidean_tsp(5).distances, name="a")
    state = sample_initial_state(network, symmetric)

    def compute_loss(problem):
        return jnp.sin(50 * jn.rollout(network, problem, state, 5)).sum()

    matrix_gradient = jax.grad(lambda matrix: compute_loss(jn.TSP(matrix)))(symmetric.distances)
    assert_close(jax.grad(compute_loss)(symmetric).matrix, matrix_gradient, 1e-12)
    asymmetric = make_asymmetric_tsp(5)
    assert not eqx.tree_at(lambda problem: problem.matrix, symmetric, asymmetric.matrix).symmetric
    stacked = jax.tree.map(lambda *matrices: np.stack(matrices), symmetric, asymmetric)
    assert_close(jax.vmap(compute_loss)(stacked), np.array([compute_loss(symmetric), compute_loss(asymmetric)]), 1e-10)

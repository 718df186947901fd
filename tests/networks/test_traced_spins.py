"""The discrete network's default update order under jit, vmap and grad."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import sparse

import jaxnet as jn
from tests.helpers import sample_initial_state

NETWORK = jn.presets.annealed_hopfield()
RNG = np.random.default_rng(0)
J, H = np.triu(RNG.integers(-3, 4, (24, 24)), 1).astype(float), RNG.integers(-2, 3, 24).astype(float)
INITIAL_STATE = sample_initial_state(NETWORK, jn.Ising(J))


def run_rollout(problem, network=NETWORK):
    state, history = jn.rollout(network, problem, INITIAL_STATE, 10, record="value", record_every=10)
    return history["value"][-1], state.a


def test_traced_couplings_give_the_concrete_result_and_its_gradient():
    value, spins = run_rollout(jn.Ising(J, H))
    compute_result = jax.value_and_grad(lambda J, network: run_rollout(jn.Ising(J, H), network), has_aux=True)
    (values, actual), gradients = jax.jit(jax.vmap(compute_result, (0, None)))(np.stack([J, 2 * J]), NETWORK)
    np.testing.assert_array_equal(actual[0], spins)
    assert values[0] == value < -100
    np.testing.assert_allclose(gradients[0], np.outer(spins, spins))


def test_traced_fields_and_offset_work_with_sparse_couplings():
    def compute_result(h, offset, network=NETWORK):
        return run_rollout(jn.Ising(sparse.csr_array(J), h, offset=offset), network)

    # An accelerator's default order falls back to the serial one.
    actual = jax.jit(lambda h: compute_result(h, h[0], NETWORK.replace(order="colours")))(H)
    jax.tree.map(np.testing.assert_array_equal, actual, compute_result(H, H[0]))


def test_traced_explicit_weights_use_the_serial_order():
    def run_pair(weights):
        return jn.rollout(jn.DiscreteHopfield(weights), None, jnp.array([1.0, -1.0]), 1)

    assert jax.jit(run_pair)(1 - np.eye(2)).tolist() == [-1, -1]


@pytest.mark.parametrize("couplings", [1e-25 * J * np.logspace(0, 8, 24), 0 * J])
def test_traced_scales_match_the_concrete_ones(couplings):
    def get_scales(couplings, h):
        encoding = jn.Ising(couplings, h).encode()
        return encoding.field_scale * encoding.unit, encoding.weak_weight_ratio

    np.testing.assert_allclose(jax.jit(get_scales)(couplings, 1e-22 * H), get_scales(couplings, 1e-22 * H), 1e-5)


def test_a_traced_problem_does_not_cache_tracers_of_an_inner_trace():
    def compute_field_scales(couplings):
        problem = jn.Ising(couplings)
        return jax.jit(lambda: problem.encode().field_scale)(), problem.encode().field_scale

    inner, outer = jax.jit(compute_field_scales)(J)
    assert inner == outer

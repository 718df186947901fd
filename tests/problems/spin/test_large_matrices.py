"""The code that processes a dense matrix in blocks or tiles."""

import math

import jax
import numpy as np
import pytest

import jaxnet as jn
from jaxnet.problems.spin import couplings, objective


@pytest.mark.parametrize(("outlier", "unit"), [(6, 6), (2, 2), (6e-14, 6), (np.pi, 6)])
def test_encoding_keeps_a_weight_that_its_sample_misses(outlier, unit):
    J = np.triu(np.random.default_rng(0).choice([-6.0, 6.0], (450, 450)), 1)
    J[301, 402] = outlier
    for prefer_sparse in (False, True):
        encoding = jn.Ising(J).encode(prefer_sparse)
        weights = encoding.weights.to_host_matrix()
        assert encoding.unit == unit
        np.testing.assert_allclose(-unit * (weights.toarray() if prefer_sparse else weights), J + J.T, rtol=1e-15)


def test_max_cut_merges_directions_and_locates_a_conflict_in_any_tile():
    upper = np.triu(np.random.default_rng(0).random((450, 450)), 1)
    weights = upper + upper.T * (np.arange(450) % 2) + np.eye(450)
    np.testing.assert_array_equal(jn.MaxCut(weights).weights, upper + upper.T)
    weights[430, 210] = 7
    with pytest.raises(jn.InputError, match=r"at \[210, 430\] and 7 at \[430, 210\]"):
        jn.MaxCut(weights)


@pytest.mark.parametrize("coefficient", [0.1, 3.0])
def test_uncached_evaluation_is_correctly_rounded(coefficient, monkeypatch):
    monkeypatch.setattr(objective, "_MAX_CACHED_ENTRIES", 0)
    Q, x = np.full((600, 600), coefficient), np.arange(600) % 3 > 0
    assert jn.QUBO(Q).evaluate([x, 0 * x]).tolist() == [math.fsum(Q[x][:, x].ravel()), 0]


@pytest.mark.parametrize("batch_shape", [(), (3,)])
def test_blocked_sweep_equals_a_sweep_of_single_neurons(batch_shape, monkeypatch):
    monkeypatch.setattr(couplings, "MAX_UNBLOCKED_SIZE", 0)
    rng, n = np.random.default_rng(0), 150
    W, order = rng.integers(-5, 6, (n, n)).astype(np.float32), rng.permutation(n).astype(np.uint32)
    initial = rng.choice(np.int8([-1, 1]), (n, *batch_shape))

    def update(i, old, field):  # it depends on `old`, so that a second update of a neuron would show
        return (2 * (field - 30 * old > i % 2) - 1).astype(np.int8)

    expected = initial.copy()
    for i in order:
        expected[i] = update(i, expected[i], W[i] @ expected)
    sweep = jax.jit(lambda x, order: couplings.DenseCouplings(W).run_sweep(x, lambda k: order[k], update))
    np.testing.assert_array_equal(sweep(initial, order), expected)

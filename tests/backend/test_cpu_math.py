"""The CPU forms of elementwise functions and reductions agree with NumPy."""

import jax
import numpy as np
import pytest

from jaxnet.backend.cpu_math import clip_values, compute_maximum, compute_tanh


def test_tanh_is_odd_bounded_and_accurate_at_every_magnitude():
    x = np.concatenate([np.linspace(0, 12, 200_001), np.geomspace(1e-30, 3e38, 10_000)]).astype(np.float32)
    positive, negative = np.asarray(jax.jit(compute_tanh)(np.stack([x, -x])))
    np.testing.assert_allclose(positive, np.tanh(x.astype(float)), rtol=4e-7)
    assert (negative == -positive).all() and positive.max() == 1
    assert (positive[x > 9.01] == 1).all()


def test_tanh_and_clip_preserve_nan_and_saturate_at_infinity():
    x = np.float32([np.nan, np.inf, -np.inf, 0])
    np.testing.assert_array_equal(jax.jit(compute_tanh)(x), [np.nan, 1, -1, 0])
    np.testing.assert_array_equal(jax.jit(lambda x: clip_values(x, -2, 3))(x), [np.nan, 3, -2, 0])


@pytest.mark.parametrize("length", [20, 21, 25, 47])
def test_maximum_reads_every_row_and_preserves_nan(length):
    x = np.column_stack([np.eye(length), np.where(np.arange(length) == 7, np.nan, 0)]).astype(np.float32)
    np.testing.assert_array_equal(jax.jit(compute_maximum)(x), x.max(0))


def test_first_and_second_derivatives_of_tanh():
    x = np.float32([0, 0.3, -2, 5, 1e30])
    slope = 1 - np.tanh(x.astype(float)) ** 2
    np.testing.assert_allclose(jax.vmap(jax.grad(compute_tanh))(x), slope, atol=1e-6)
    np.testing.assert_allclose(jax.vmap(jax.grad(jax.grad(compute_tanh)))(x), -2 * np.tanh(x) * slope, atol=2e-6)


def test_tanh_keeps_the_precision_of_float64(x64):
    x = np.linspace(-20, 20, 101)
    np.testing.assert_allclose(compute_tanh(x), np.tanh(x), rtol=1e-14)

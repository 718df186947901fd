"""Decoding and validating permutations on a device."""

import jax
import numpy as np
import pytest

from jaxnet.problems.permutation import is_permutation
from jaxnet.problems.tsp.encoding import TourGrid


@pytest.mark.parametrize("n", [1, 5, 32, 33, 70])
def test_device_accepts_only_permutations(n):
    rng = np.random.default_rng(n)
    rows = rng.permuted(np.tile(np.arange(n, dtype=np.int32), (400, 1)), axis=1)
    for changed in (rows[100:], rows[250:]):  # one or two entries, which may then be out of range
        changed[np.arange(len(changed)), rng.integers(n, size=len(changed))] = rng.integers(-33, n + 33, len(changed))
    expected = [sorted(row) == list(range(n)) for row in rows]
    np.testing.assert_array_equal(jax.jit(is_permutation)(rows.T), expected)


@pytest.mark.parametrize("n", [4, 23])
def test_decoding_selects_the_first_largest_output(n):
    x = np.random.default_rng(0).integers(n, size=(n, n, 30)).astype(np.float32)
    np.testing.assert_array_equal(jax.jit(lambda x: TourGrid(np.ones((n, n)), True).decode(x))(x), x.argmax(0))

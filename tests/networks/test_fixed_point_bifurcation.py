import jax
import numpy as np
import pytest

import jaxnet as jn
from jaxnet.networks.fixed_point_bifurcation import FixedPointBifurcation, get_byte_couplings

pytestmark = pytest.mark.usefixtures("disable_optimization")


def test_product_is_exact_for_spins_and_never_overflows():
    rng, n = np.random.default_rng(0), 37  # not a multiple of the rows in one pass
    couplings = np.triu(rng.integers(-100, 101, (n, n)), 1)
    couplings[0, 1:] = 100
    weights = get_byte_couplings(jn.Ising(couplings))
    matrix = weights.matrix.astype(float)
    x = np.column_stack([np.ones(n), rng.choice([-1, 1], n), np.zeros(n), rng.uniform(0, 1, n), rng.normal(0, 0.01, n)])
    errors = abs(np.asarray(jax.jit(lambda x: weights.compute_product(x))(x.astype(np.float32))) - matrix @ x).max(0)
    assert (errors[:3] < 1e-3).all()
    assert (errors[3:] < 0.1 * abs(matrix @ x).max(0)[3:]).all()


@pytest.mark.parametrize("weight", [0.5**0.5, 120, 200])
def test_weights_that_are_not_small_integers_are_rejected(weight):
    couplings = np.triu(np.ones((40, 40)), 1)
    couplings[0, 1] = weight
    with pytest.raises(jn.InputError, match="dense integer weights"):
        FixedPointBifurcation().prepare(jn.Ising(couplings))

"""The Optax optimizers that `tune` accepts."""

import jax
import numpy as np
import optax
import pytest

import jaxnet as jn
from jaxnet.tuning.optimizers import NormalizedOptimizer

pytestmark = pytest.mark.usefixtures("disable_optimization")


def create_optimizer(rule):
    optimizer = NormalizedOptimizer(rule, 2, jax.devices("cpu")[0], np.dtype(np.float32))
    optimizer.check_steps(4)
    return optimizer


@pytest.mark.parametrize(
    "rule",
    [optax.MultiSteps(optax.adam(0.1), 2), optax.lamb(0.05), optax.adafactor(0.05), optax.fromage(0.03)],
    ids=["MultiSteps", "lamb", "adafactor", "fromage"],
)
def test_optimizer_reaches_the_minimum(rule):
    optimizer, point, minimum = create_optimizer(rule), np.zeros(2), np.array([1, -0.5])
    for _ in range(100):
        point = point + optimizer.compute_step(0.0, point - minimum)
    np.testing.assert_allclose(point, minimum, atol=0.15)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (optax.MultiSteps(optax.adam(0.1), 5), "more gradients than `updates`"),
        (optax.stateless(lambda gradient, point: -gradient * point), "multiplies each step"),
        (optax.lookahead(optax.adam(0.1), 2, 0.5), "one vector of parameters"),
    ],
)
def test_unusable_optimizer_raises_input_error(rule, message):
    with pytest.raises(jn.InputError, match=message):
        create_optimizer(rule)

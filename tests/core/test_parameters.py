"""Validation of parameters, and their replacement by name."""

import equinox as eqx
import jax
import numpy as np
import pytest

import jaxnet as jn


class PowerSigmoid(eqx.Module):
    """An activation with a custom `__init__`, and a field `alpha` that `ChaoticNetwork` also has."""

    alpha: float
    slope: float

    def __init__(self, value):
        self.alpha = self.slope = value

    def __call__(self, y):
        return jax.nn.sigmoid(self.slope * y) ** self.alpha


def test_replace_sets_nested_parameters_on_a_copy():
    network = jn.presets.slf_tsp()
    changed = network.replace(D=6, lam=0.7, beta=jn.Linear(0.001, 0.002))
    assert (changed.energy.D, changed.activation.lam, changed.beta.end) == (6, 0.7, 0.002)
    assert changed.energy.D.dtype == np.float64
    assert network.settings()["D"] == 2


def test_float_fields_of_user_activation_are_parameters():
    network = jn.presets.slf_tsp(slope=3, activation=PowerSigmoid(1.0))
    assert (network.activation.slope, network.activation.slope.dtype) == (3, np.float64)
    assert network.replace(**{"activation.alpha": 2.0}).activation.alpha == 2
    assert network.replace(alpha=0.1).alpha == 0.1
    assert network.replace(slope=lambda s: 1 + s).at(0.5).activation.slope == 1.5


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lambda_": 1}, "Unknown parameter 'lambda_'. Did you mean 'lam'"),
        ({"d": 1}, "Did you mean 'D'"),
        ({"lam": 1.5}, "`lam` must be between 0 and 1"),
        ({"eps": 0}, "`eps` must be positive"),
        ({"eps": jn.Linear(1, -1)}, "`eps` must be positive"),
        ({"D": float("nan")}, "`D` must be finite"),
        ({"D": "big"}, "`D` must contain only real numbers"),
        ({"D": None}, "`D` must contain only real numbers"),
        ({"D": [1, 2]}, "`D` must be a scalar"),
        ({"steps": 0}, "`steps` must be a positive integer"),
        ({"scale": -1}, "`scale` must be a finite positive"),
        ({"activation": jn.Sigmoid}, "`activation` must be a function"),
    ],
)
def test_invalid_override_raises(changes, message):
    with pytest.raises(jn.InputError, match=message):
        jn.presets.slf_tsp(**changes)


def test_constructors_validate_arguments():
    with pytest.raises(jn.InputError, match="`eps` must be positive"):
        jn.SLF(eps=-1)
    with pytest.raises(jn.InputError, match="same sign"):
        jn.Geometric(1, 0)
    with pytest.raises(jn.InputError, match="square"):
        jn.QuadraticEnergy(np.zeros((2, 3)))
    with pytest.raises(TypeError, match="no equation"):
        type("Empty", (jn.Flow,), {})()


def test_repr_shows_parameter_values():
    assert "D=6.0" in repr(jn.presets.slf_tsp(D=6))

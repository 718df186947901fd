"""Leaves of a state that are not dynamical variables."""

from typing import ClassVar

import jax.numpy as jnp
import numpy as np
import pytest

import jaxnet as jn
from tests.helpers import assert_close

pytestmark = pytest.mark.usefixtures("disable_optimization")


class Contraction(jn.Map):
    """y ← y·(1/2 − ‖y‖), whose Jacobian at 0 is 1/2, although JAX computes NaN there."""

    auxiliary_leaves: ClassVar = ("log",)

    def init(self, key, data):
        return {"y": jnp.array([0.1, 0.2]), "log": {"time": jnp.zeros(()), "count": jnp.uint32(0)}}

    def step(self, t, state, x, data):
        y, log = state["y"], state["log"]
        return {"y": y * (0.5 - jnp.linalg.norm(y)), "log": {"time": log["time"] + 1, "count": log["count"] - 1}}


class Relaxation(jn.Flow):
    auxiliary_leaves: ClassVar = ("target",)

    def init(self, key, data):
        return {"y": jnp.zeros(()), "target": jnp.array(2.0), "rate": jnp.int32(3)}

    def field(self, t, state, x, data):
        return {"y": state["rate"] * (state["target"] - state["y"]), "target": 1.0, "rate": 1}


def test_map_updates_auxiliary_leaves_without_rate_or_exponent():
    network = Contraction()
    assert network.vector_field(0, network.init(None, None), None)["log"] == {"time": 0, "count": 0}
    assert_close(jn.lyapunov(network, steps=1000), np.log([0.5, 0.5]), 1e-9)
    result = jn.classify(network)
    assert (result.kind, result.state["log"]["time"]) == ("fixed point", result.steps)


def test_flow_holds_auxiliary_leaves_constant():
    network = Relaxation()
    assert network.vector_field(0.0, network.init(None, None), None) == {"y": 6, "target": 0, "rate": 0}
    assert_close(jn.lyapunov(network, steps=100), np.array([-3]), 1e-6)
    (point,) = jn.equilibria(network, restarts=2)
    assert_close([point.state, point.eigenvalues], [{"y": 2, "target": 2, "rate": 3}, np.array([-3])], 1e-9)


def test_unknown_auxiliary_leaf_name_raises():
    class Misspelled(Relaxation):
        auxiliary_leaves: ClassVar = ("taget",)

    with pytest.raises(jn.InputError, match=r"auxiliary_leaves contains 'taget'.*'rate', 'target', 'y'"):
        jn.lyapunov(Misspelled())

import jax.numpy as jnp
import numpy as np
import pytest

import jaxnet as jn
from tests.analysis.systems import PulsedMap, TwoScaleFlow
from tests.helpers import (
    STABLE_CIRCUIT,
    Henon,
    assert_close,
)


def test_equilibria_resolves_each_leaf_at_its_own_scale():
    y0 = {"large": 0.0, "small": 0.0}
    result = jn.equilibria(TwoScaleFlow(), y0=y0, bounds=[(0, 1e3), (-2e-5, 2e-5)], restarts=30)
    assert sorted(point.state["small"] for point in result) == pytest.approx([-1e-5, 0, 1e-5])


def test_cai_flow_has_three_saddles():
    left, origin, right = jn.equilibria(jn.Cai())
    assert_close(
        np.array([left.state, right.state]), np.array([[-1], [1]]) * [8.299398, 8.299398, 0] + [0, 0, 24.6], 1e-6
    )
    assert_close(origin.state, np.zeros(3), 1e-12)
    assert_close(origin.eigenvalues, np.array([17.9736, -2.8, -27.3736]), 1e-5)
    assert_close(right.eigenvalues, np.array([3.2419 + 11.7027j, 3.2419 - 11.7027j, -18.6839]), 1e-5)
    assert {point.stability for point in (left, origin, right)} == {"saddle"}
    assert len(jn.equilibria(jn.Cai(), bounds=[(0, 20), (-20, 20), (0, 30)], restarts=30)) == 2


def test_circuit_and_henon_equilibria_match_reference_values():
    low, origin, high = jn.equilibria(STABLE_CIRCUIT, restarts=40)
    assert [point.stability for point in (low, origin, high)] == ["stable", "saddle", "stable"]
    assert_close([high.outputs, origin.eigenvalues], [np.full(2, 0.957504), np.array([1, -3])], 1e-6)
    _, inner = jn.equilibria(Henon(), bounds=[(-2, 2)] * 2, restarts=40)
    assert_close(inner.state, np.array([0.631354, 0.189406]), 1e-6)
    assert_close(inner.eigenvalues, np.array([-1.923739, 0.155946]), 1e-6)


class FunctionFlow(jn.Flow):
    rate: object

    def vector_field(self, t, state, data):
        return self.rate(state)


@pytest.mark.parametrize(
    ("rate", "expected"),
    [
        (lambda x: jnp.exp(-x), []),
        (lambda x: x**2 + 1e-4, []),
        (lambda x: -((x - 1) ** 3), ["marginal"]),
        (lambda x: 1e-12 * x * (1 - x), ["unstable", "stable"]),
        (lambda x: (x - 1e-6) * (x + 1e-6), ["stable", "unstable"]),
    ],
    ids=["flattening", "near miss", "triple", "slow", "close"],
)
def test_equilibria_handles_ill_conditioned_and_missing_roots(rate, expected):
    assert [point.stability for point in jn.equilibria(FunctionFlow(rate), y0=0.1, restarts=30)] == expected


class Nonsmooth(jn.Flow):
    """y' = −(y − c)·(1 + ‖y − c‖) + kink·|y − c| + jump·sign(y − c)."""

    center: float = jn.parameter(0.0)
    kink: float = jn.parameter(0.0)
    jump: float = jn.parameter(0.0)

    def vector_field(self, t, state, data):
        y = state - self.center
        return -y * (1 + jnp.linalg.norm(y)) + self.kink * abs(y) + self.jump * jnp.sign(y)


@pytest.mark.parametrize("center", [0, 2])
def test_equilibrium_is_found_where_the_derivative_of_a_norm_is_nan(center):
    (point,) = jn.equilibria(Nonsmooth(center), y0=[1, 1], restarts=10)
    assert_close([point.state, point.eigenvalues], [np.full(2, center), np.full(2, -1)], 1e-9)
    assert point.stability == "stable"


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({"kink": 0.5}, "stable"), ({"kink": -2}, "marginal"), ({"jump": 1}, "marginal")],
)
def test_stability_at_a_kink_requires_one_sided_jacobians_to_agree(settings, expected):
    (point,) = jn.equilibria(Nonsmooth(**settings), y0=[0, 0], restarts=0)
    assert point.stability == expected


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jn.equilibria(PulsedMap(), y0=0), "depends on t"),
        (lambda: jn.equilibria(jn.Lorenz(), bounds=(1, -1)), "low ≤ high"),
        (lambda: jn.equilibria(jn.Lorenz(), bounds=[(0, 1)] * 2), "1 or 3"),
    ],
)
def test_invalid_arguments_raise_input_error(call, message):
    with pytest.raises(jn.InputError, match=message):
        call()


def test_large_circuit_has_both_stable_equilibria():
    network = jn.ContinuousHopfield(jn.QuadraticEnergy(np.full((60, 60), 1 / 60)), jn.Tanh(u0=0.5))
    points = jn.equilibria(network, y0=np.outer([-2, 0.01, 2], np.ones(60)))
    assert [point.stability for point in points] == ["stable", "saddle", "stable"]
    np.testing.assert_allclose(points[2].state, 0.957504, rtol=1e-6)  # the root of y = tanh(2y)

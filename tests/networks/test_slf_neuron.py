"""Reference values of the single SLF neuron, for λ = 1/3, 1/2, 2/3 and 1."""

import numpy as np
import pytest

import jaxnet as jn

LAMBDAS = {"lam": [1 / 3, 1 / 2, 2 / 3, 1]}


def assert_near(actual, expected, tolerance):
    np.testing.assert_allclose(actual, expected, atol=tolerance, rtol=0)


def test_initial_and_final_outputs_match_reference_values():
    trajectory = jn.simulate("slf_neuron", grid=LAMBDAS)
    assert_near(trajectory.xs[:, 0, 0], [0.642769, 0.730404, 0.818038, 0.993307], 1e-5)
    assert_near(trajectory.xs[:, 1, 0], [0.567396, 0.286691, 0.201174, 0], 1e-5)
    assert_near(trajectory.xs[:, -1, 0], 0.56, 1e-9)
    assert_near(trajectory.ys[:, -1, 0], [0.016538, 0.010212, 0.007430, 0.004823], 1e-5)
    assert trajectory.xs[:3].min() > 0 and trajectory.xs[:3].max() < 1


def test_the_activation_is_not_monotone():
    y = np.linspace(-1.5, 1, 2501)
    x = np.asarray(jn.SLF(lam=1 / 3)(y))
    assert_near(y[1:-1][np.diff(np.sign(np.diff(x))) ** 2 == 4], [-0.527, -0.071], 2e-3)
    assert_near([x[y < -0.1].max(), x[y <= -1].max(), x[y >= 0.522].min(), x[1500]], [0.543, 0, 1, 0.5], 1e-3)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_settling_steps_match_reference_values(dtype):
    steps = jn.settling_step("slf_neuron", grid=LAMBDAS, y0=[0.05, 0.1, 0.15], dtype=dtype)
    assert_near(steps.T, [[516, 1077, 1418, 1866]] * 3, 3)


def test_settling_step_is_nan_if_the_run_is_too_short():
    assert np.isnan(jn.settling_step("slf_neuron", grid=LAMBDAS, steps=1000)).tolist() == [False, True, True, True]


def test_lyapunov_exponents_over_time_match_reference_values():
    curves = jn.lyapunov("slf_neuron", grid=LAMBDAS, at=range(3000), discard=500, steps=2000)[..., 0]
    assert_near(curves[:, 0], [0.34, 0.39, 0.21, 0.42], 0.04)
    assert_near([np.flatnonzero(curve > 0.01)[-1] for curve in curves], [71, 429, 404, 634], 10)
    assert_near(curves[:, -1], [-0.1714, -0.3207, -0.4860, -0.9183], 1e-3)
    assert_near(1000 + curves[:, 1000:].argmin(1), [1152, 1706, 2045, 2490], 1)


@pytest.mark.parametrize(
    ("lam", "halving_step"), list(zip(LAMBDAS["lam"], [458.7, 1013.4, 1352.0, 1797.0], strict=True))
)
def test_the_fixed_point_becomes_stable_at_the_last_period_halving(lam, halving_step):
    neuron = jn.presets.slf_neuron(lam=lam)
    (before,), (after,) = (jn.equilibria(neuron, at=round(halving_step) + shift, restarts=20) for shift in (-1, 1))
    assert (before.stability, after.stability) == ("unstable", "stable")
    assert_near(after.outputs, 0.56, 1e-12)
    assert_near(after.eigenvalues, -1, 0.005)


def test_exponent_of_a_clipped_neuron_is_finite_unless_k_is_zero():
    assert jn.lyapunov("slf_neuron", y0=1e6, grid={"k": [1]}, steps=100, discard=0) == 0
    assert jn.lyapunov("slf_neuron", y0=1e6, grid={"k": [0]}, steps=100, discard=0) == -np.inf


def test_median_settling_step_of_slf_tsp_matches_reference_value(hopfield10):
    assert np.nanmedian(jn.settling_step("slf_tsp", hopfield10, restarts=100)) == pytest.approx(417, abs=5)

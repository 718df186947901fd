"""Analyses of stiff and discontinuous flows. Few classes and batch sizes are used, to limit compilation."""

import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.integrate import solve_ivp

import jaxnet as jn
from jaxnet.analysis.ensemble import Ensemble
from jaxnet.io.serialization.digests import compute_value_digest
from tests.helpers import assert_close

pytestmark = pytest.mark.usefixtures("disable_optimization")


class Planar(jn.Flow):
    """Linear decay, a rotation, Van der Pol's oscillator or a finite-time singularity, depending on the parameters."""

    decay: float = jn.parameter(0.0)
    omega: float = jn.parameter(0.0)
    mu: float = jn.parameter(0.0)
    quadratic: float = jn.parameter(0.0)

    def vector_field(self, t, state, data):
        x, v = state
        return jnp.array(
            [
                self.omega * v - self.decay * x + self.quadratic * x**2,
                self.mu * (1 - x**2) * v - self.omega * x - (self.omega == 0) * v,
            ]
        )


class Tracker(jn.Flow):
    """y follows cos t, at a rate that is `peak` higher from about t = 3.15 to 3.35, which is between two samples."""

    peak: float = jn.parameter(0.0)

    def compute_rate(self, t, y, xp):
        return -(0.1 + self.peak * xp.exp(-(((t - 3.25) / 0.04) ** 2))) * (y - xp.cos(t))

    def vector_field(self, t, state, data):
        return self.compute_rate(t, state, jnp)


class Relay(jn.Flow):
    """For gain > 0, a limit cycle whose multiplier is exp(−T/4). For gain < 0, dry friction."""

    gain: float = jn.parameter(1.0)

    def vector_field(self, t, state, data):
        return jnp.array([state[1], -0.5 * state[1] - state[0] + self.gain * jnp.sign(state[1])])


def test_stiffness_between_samples_is_detected_at_every_grid_point():
    peaks = [0, 3000, 0, 400, 0]
    trajectory = jn.simulate(Tracker(), y0=[1.0], grid={"peak": peaks}, steps=400, discard=100, record_every=4)
    assert_close(trajectory.ts, np.linspace(1, 5, 101), 1e-14)
    for peak, actual in zip(peaks, trajectory.ys, strict=True):
        options = {"t_eval": trajectory.ts, "args": (np,), "rtol": 1e-10, "atol": 1e-12, "max_step": 0.01}
        assert_close(actual, solve_ivp(Tracker(peak).compute_rate, (0, 5), [1.0], "LSODA", **options).y.T, 1e-6)
    np.testing.assert_array_equal(
        trajectory.ys[0], jn.simulate(Tracker(), y0=[1.0], grid={"peak": [0] * 5}, dt=0.01).ys[0, 100:501:4]
    )


def test_unstable_dt_raises_and_suggests_a_stable_dt():
    options = {"y0": [1.0], "grid": {"peak": [0, 3000, 0, 400, 0]}}
    with pytest.raises(jn.InputError, match=r"dt=0\.01 is numerically unstable .*\(peak=3000\)") as error:
        jn.simulate(Tracker(dt=0.01), steps=500, **options)
    dt = float(re.search(r"stable step is dt=([\d.e-]*\d)", str(error.value))[1])
    assert 0.1 < 3000 * dt < 2.78  # the stability limit of RK4
    assert abs(jn.simulate(Tracker(), dt=dt, steps=round(5 / dt), record_every=100, **options).ys).max() <= 1


@pytest.mark.parametrize(("decay", "x0"), [(100, 1), (270, 1), (270, 0), (300, 1), (2000, 1)])
def test_lyapunov_resolves_fast_decay(decay, x0):
    """If x starts at 0, only the tangent vectors excite the fast mode."""
    np.testing.assert_allclose(jn.lyapunov(Planar(decay), y0=[x0, 1], steps=200), [-1, -decay], rtol=1e-4)


def test_a_new_substep_count_compiles_nothing(record_compilations):
    jn.lyapunov(Planar(300), y0=[1, 1], steps=10)
    with record_compilations() as events:
        jn.lyapunov(Planar(5000), y0=[1, 1], steps=20)
    assert not events


def test_a_stable_dt_is_used_as_given():
    """RK4 multiplies by 1/3 at dt·λ = −2."""
    assert jn.lyapunov(Planar(200), y0=[1, 1], steps=200, dt=0.01)[1] == pytest.approx(np.log(1 / 3) / 0.01)


def test_classify_resolves_stiff_flows():
    """The period of Van der Pol's oscillator is from Radau's method at a tolerance of 1e-10."""
    relaxation = jn.classify(Planar(omega=1, mu=60), y0=[2, 0], steps=45_000)
    assert (relaxation.kind, relaxation.period) == ("limit cycle", pytest.approx(98.545, abs=1e-3))
    rotation = jn.classify(Planar(omega=400), y0=[1, 0])
    assert (rotation.kind, rotation.period) == ("limit cycle", pytest.approx(2 * np.pi / 400))
    decay = jn.classify(Planar(300), y0=[1, 1])
    assert (decay.kind, decay.exponent) == ("fixed point", pytest.approx(-1))


@pytest.mark.parametrize("dt", [None, 0.01])
@pytest.mark.parametrize(
    "flow", [Planar(quadratic=1), Planar(-300), Planar(-1, omega=30)], ids=["singular", "fast", "spiral"]
)
def test_classify_reports_true_divergence(flow, dt):
    assert jn.classify(flow, y0=[1, 1], dt=dt, steps=8000).kind == "divergence"


@pytest.mark.parametrize("flow", [Planar(300), Planar(omega=1, mu=60)], ids=["spurious divergence", "spurious chaos"])
def test_classify_raises_if_dt_causes_a_spurious_class(flow):
    with pytest.raises(jn.InputError, match="numerically unstable"):
        jn.classify(flow, y0=[2, 0], dt=0.01)


def test_a_relaxation_oscillation_matches_scipy():
    """The fixed step is stable on the slow branches, and wrong in the jumps between them, which take a few steps."""
    trajectory = jn.simulate(Planar(omega=1, mu=60), y0=[2, 0], steps=12_000, record_every=100)
    options = {"t_eval": trajectory.ts, "rtol": 1e-10, "atol": 1e-12}
    expected = solve_ivp(lambda t, y: [y[1], 60 * (1 - y[0] ** 2) * y[1] - y[0]], (0, 120), [2, 0], "LSODA", **options)
    assert_close(trajectory.ys, expected.y.T, 1e-5)


def test_euler_step_is_checked():
    """At a rate of 40, Euler's method multiplies by 0.6 instead of exp(−0.4). It amplifies a rotation for every dt."""
    trajectory = jn.simulate(Planar(40, method="euler"), y0=[1, 1], steps=5)
    assert_close(trajectory.ys[:, 0], np.exp(-40 * trajectory.ts), 1e-6)
    with pytest.raises(jn.InputError, match=r"numerically unstable .* with method='rk4'"):
        jn.simulate(Planar(omega=10, method="euler"), y0=[1, 1], steps=5000, dt=0.01)


def test_bifurcation_finds_peaks_within_a_step():
    diagram = jn.bifurcation(Planar(), "omega", [400], y0=[3, 4], steps=100, discard=0)
    assert diagram.points.shape == (1, 64)  # the peaks of 5·cos(400·t − 0.93) until t = 1
    assert_close(diagram.points, 5, 1e-4)


def test_the_spectrum_of_a_relay_includes_its_jumps():
    np.testing.assert_allclose(jn.lyapunov(Relay(), y0=[1, 1], steps=10_000, discard=3000), [0, -0.25], atol=0.01)


def test_lyapunov_raises_for_a_sliding_mode():
    with pytest.raises(jn.InputError, match="slides along a discontinuity"):
        jn.lyapunov(Relay(-0.3), y0=[1, 1], steps=1000)


class Equation(jn.Flow):
    function: object

    def vector_field(self, t, state, data):
        return self.function(t, state)


def test_a_kink_and_a_large_variable_do_not_distort_the_spectrum():
    def compute_rates(t, y):
        relay = jnp.array([y[1], -0.5 * y[1] - y[0] + jnp.sign(y[1])])
        return jnp.concatenate([relay, jnp.array([2 * (1e7 - y[2]), jnp.where(y[3] > 0, -0.5, -1) * y[3]])])

    spectrum = jn.lyapunov(Equation(compute_rates), y0=[1, 1, 1e7, -1], steps=10_000, discard=3000)
    np.testing.assert_allclose(spectrum, [0, -0.25, -1, -2], atol=0.02)


def test_crossings_that_accumulate_are_not_chaos():
    flow = Equation(lambda t, y: jnp.array([y[1], -jnp.sign(y[0]) - 0.5 * y[1]]))
    assert jn.classify(flow, y0=[1, 0], steps=4000).kind != "chaos"


def test_a_pole_is_not_crossed():
    trajectory = jn.simulate(Equation(lambda t, y: -y / (1e-4 + y)), y0=[1], steps=150)
    assert abs(trajectory.ys[-1, 0]) < 1e-9


def test_a_forcing_whose_period_divides_the_step_is_resolved():
    trajectory = jn.simulate(Equation(lambda t, y: jnp.cos(400 * jnp.pi * t) + 0 * y), y0=[0], steps=20)
    assert abs(trajectory.ys).max() < 1e-6


def test_integer_leaves_of_y0_have_no_exponents():
    flow = Equation(lambda t, y: {"count": 0 * y["count"], "x": -y["count"] * y["x"], "z": -0.5 * y["z"]})
    y0 = {"count": np.int32(2), "x": np.ones(1), "z": np.array([1])}
    np.testing.assert_allclose(jn.lyapunov(flow, y0=y0, steps=100), [-0.5, -2], atol=1e-6)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda t, y: jnp.sign(y), True),
        (lambda t, y: jnp.floor(y), True),
        (lambda t, y: y % 1, True),
        (lambda t, y: y.astype(int) * 1.0, True),
        (lambda t, y: jnp.where(y > t, y, 1), True),
        (lambda t, y: jax.lax.cond(y[0] > 0, jnp.sin, jnp.cos, y), True),
        (lambda t, y: jax.grad(lambda x: x.max())(y), True),
        (lambda t, y: abs(y + 1) - jnp.clip(y, 0, 1) + jax.nn.relu(y) + jax.nn.elu(y) + jax.nn.softplus(y), False),
        (lambda t, y: jnp.where(t > 1, y, -y), False),
        (lambda t, y: jax.lax.fori_loop(0, 3, lambda i, x: i * x, y), False),
    ],
)
def test_discontinuities_in_the_state_are_detected(function, expected):
    assert Ensemble(Equation(function), None, y0=[1, 2]).is_switching_flow is expected


def test_a_close_encounter_conserves_energy():
    """At the pericenter of this Kepler orbit |dt·λ| is only 0.55, but the Jacobian changes within a step."""
    kepler = Equation(lambda t, y: jnp.concatenate([y[2:], -y[:2] / (y[0] ** 2 + y[1] ** 2) ** 1.5]))
    x, y, u, v = jn.simulate(kepler, y0=[1, 0, 0, 0.4], steps=500).ys.T
    assert_close((u**2 + v**2) / 2 - 1 / np.hypot(x, y), -0.92, 1e-5)


def test_default_dt_stays_unset_through_replace_pickle_and_save(tmp_path):
    def is_dt_given(flow, **options):
        return Ensemble(flow, None, **options).is_dt_given

    for name, flow in {"unset": jn.Lorenz(), "set": jn.Lorenz(dt=0.01)}.items():
        jn.save(path := tmp_path / f"{name}.json", flow)
        copies = [flow, flow.replace(rho=1), pickle.loads(pickle.dumps(flow)), jn.load(path)]
        assert [is_dt_given(copy) for copy in copies] == [name == "set"] * 4
    assert is_dt_given(jn.Lorenz(dt=jn.Lorenz().dt / 2)) and is_dt_given(jn.Lorenz(), grid={"dt": [0.01]})
    assert compute_value_digest(jn.Lorenz()) == compute_value_digest(jn.Lorenz(dt=0.01))

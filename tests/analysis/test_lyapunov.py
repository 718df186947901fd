import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnet as jn
from jaxnet.analysis.driver import EnsembleDriver
from jaxnet.analysis.ensemble import Ensemble
from jaxnet.analysis.tangents import BenettinObserver
from tests.helpers import CHAOTIC_CIRCUIT, ExponentialGrowth, Henon, assert_close, make_euclidean_tsp


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("flow", "expected", "tolerance", "trace"),
    [(jn.Cai(), [2.40, 0, -14.60], 0.1, -12.2), (jn.Lorenz(), [0.906, 0, -14.573], 0.04, -41 / 3)],
    ids=["Cai", "Lorenz"],
)
def test_flow_spectra_match_reference_values_and_sum_to_the_trace(flow, expected, tolerance, trace, dtype):
    spectra = jn.lyapunov(flow, restarts=8, steps=100_000, discard=4000, dt=0.005, dtype=dtype)
    np.testing.assert_allclose(spectra.mean(0), expected, atol=tolerance, rtol=0)
    np.testing.assert_allclose(spectra.sum(1), trace, atol=0.01, rtol=0)


def test_partial_spectrum_matches_the_full_spectrum():
    spectrum = jn.lyapunov(jn.Lorenz(), y0=[1, 1, 1], steps=100_000)
    assert jn.kaplan_yorke(spectrum) == pytest.approx(2.062, abs=0.003)
    assert_close(jn.lyapunov(jn.Lorenz(), y0=[1, 1, 1], steps=100_000, k=2), spectrum[:2], 0.02)


def test_chaotic_circuit_has_a_positive_exponent():
    assert 0.06 < jn.lyapunov(CHAOTIC_CIRCUIT, y0=[0.1, 0.1, 0.1], steps=100_000, k=1)[0] < 0.12


def test_logistic_exponents_match_closed_forms():
    assert jn.lyapunov(jn.Logistic(r=2), y0=0.5) == [-np.inf]
    assert jn.lyapunov(jn.Logistic(r=2.5), y0=0.3) == pytest.approx([-0.693147], abs=1e-6)
    assert jn.lyapunov(jn.Logistic(r=4), y0=0.3, steps=100_000) == pytest.approx([np.log(2)], abs=1e-3)
    # A zero derivative in the discarded transient has no effect. This orbit is 0.5, 1, 0, 0, ...
    assert jn.lyapunov(jn.Logistic(r=4), y0=0.5) == pytest.approx([np.log(4)])


def test_divergence_gives_nan_only_at_its_grid_point():
    result = jn.lyapunov(jn.Logistic(), y0=0.3, grid={"r": [4.5, 2.5, 0, 2 + 1e-12, 1e9, 3.2]})[:, 0]
    expected = [np.nan, np.log(0.5), -np.inf, np.log(1e-12), np.nan, np.log(0.16) / 2]
    np.testing.assert_allclose(result, expected, rtol=1e-4)


@pytest.mark.parametrize("steps", [1, 7, 1000, 200_000])
def test_linear_flow_exponent_equals_its_rate_for_any_step_count(steps):
    rates = np.linspace(-1, 1, 9)
    assert_close(jn.lyapunov(ExponentialGrowth(), y0=0, grid={"a": rates}, steps=steps)[:, 0], rates, 1e-9)


class LinearMap(jn.Map):
    matrix: np.ndarray

    def step(self, t, state, x, data):
        return self.matrix @ state


@pytest.mark.parametrize("multipliers", [[30, 1e-4, 0.5], np.geomspace(1e-5, 1e5, 9)], ids=["unrolled", "QR"])
def test_widely_separated_exponents_stay_accurate(multipliers):
    basis = np.linalg.qr(np.random.default_rng(1).normal(size=(len(multipliers),) * 2))[0]
    result = jn.lyapunov(LinearMap(basis * multipliers @ basis.T), y0=np.zeros(len(basis)), steps=500)
    assert_close(result, np.log(np.sort(multipliers)[::-1]), 1e-5)


def test_singular_map_retains_its_finite_exponent():
    assert jn.lyapunov(LinearMap(np.diag([0, 0.5, 0])), y0=[1, 1, 1], k=1) == pytest.approx([np.log(0.5)])
    first, *others = jn.lyapunov(LinearMap(np.diag([0, 0.5, 0])), y0=[1, 1, 1])
    assert first == pytest.approx(np.log(0.5)) and max(others) < -30


def test_henon_exponents_sum_to_log_b_on_a_parameter_grid():
    b = np.array([0.1, 0.2, 0.3])
    spectra = jn.lyapunov(Henon(), y0=[0, 0], grid={"a": [0.2, 1.4, 3], "b": b}, steps=50_000)
    assert spectra.shape == (3, 3, 2) and np.isnan(spectra[2]).all() and (spectra[0] < 0).all()
    assert_close(spectra[:2].sum(-1), np.log([b, b]), 1e-9)
    assert spectra[1, 2, 0] == pytest.approx(0.419, abs=0.01)


def test_windowed_exponents_match_derivatives_along_the_annealed_run():
    trajectory = jn.simulate("slf_neuron", steps=60)
    with jax.enable_x64(True):
        derivatives = np.asarray(jax.vmap(jax.grad(jn.SLF()))(trajectory.ys[:-1, 0]))
    expected = np.log(abs(1 - 0.98 * 0.999 ** trajectory.ts[:-1] * derivatives)).reshape(6, 10).mean(1)
    assert_close(jn.lyapunov("slf_neuron", steps=60, window=10)[:, 0], expected, 1e-3)


def test_tsp_network_is_chaotic_only_early_in_annealing(hopfield10):
    early, late = jn.lyapunov("slf_tsp", hopfield10, at=[0, 1500], k=1, steps=1000)[:, 0]
    assert early > 0.1 and late < 1e-3


def test_large_network_allocates_no_jacobian():
    problem = make_euclidean_tsp(100)
    ensemble = Ensemble("slf_tsp", problem, freeze=True)
    with ensemble.use_device():
        _, segment, _ = EnsembleDriver(ensemble, BenettinObserver(1), 10, state_copies=2).get_functions(ensemble.device)
        memory = segment.executable.compile().memory_analysis()
    assert memory.temp_size_in_bytes + memory.argument_size_in_bytes < 100 * 8 * 10_000
    assert np.isfinite(jn.lyapunov("slf_tsp", problem, k=1, steps=20)).all()
    with pytest.raises(jn.InputError, match="k=1"):
        jn.lyapunov("slf_tsp", problem)


def test_kaplan_yorke_matches_its_definition():
    spectra = [[1, 0, -4], [-1, -2, -3], [0, -1, -2], [2, 1, -1], [-4, 1, 0], [1, -np.inf, -np.inf], [np.nan] * 3]
    np.testing.assert_allclose(jn.kaplan_yorke(spectra), [2.25, 0, 1, 3, 2.25, 1, np.nan])


def test_kaplan_yorke_allows_for_the_error_of_a_zero_exponent():
    spectra = [[-1e-4, -1, -14], [-1e-4, -2e-4, -1], [-0.05, -1, -14], [-1, -1e4, -1e5], [-1e-4, -2e-4, -3e-4]]
    np.testing.assert_array_equal(jn.kaplan_yorke(spectra), [1, 2, 0, 0, 0])
    assert jn.kaplan_yorke(spectra[0], tolerance=0) == 0
    with pytest.raises(jn.InputError, match="tolerance"):
        jn.kaplan_yorke(spectra, tolerance=-1)


class CyclicShiftRegister(jn.Map):
    def init(self, key, data):
        return jnp.array([1, 0, 0], jnp.int8)

    def step(self, t, state, x, data):
        return jnp.roll(state, 1)


def test_discrete_state_has_no_exponents_but_can_be_classified():
    with pytest.raises(jn.InputError, match="discrete"):
        jn.lyapunov(CyclicShiftRegister())
    assert jn.classify(CyclicShiftRegister(), y0=[[1, 0, 0], [1, 1, 1]]).period.tolist() == pytest.approx(
        [3, np.nan], nan_ok=True
    )

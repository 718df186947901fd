import jax.numpy as jnp
import numpy as np
import pytest

import jaxnet as jn
from tests.analysis.systems import PulsedMap
from tests.helpers import (
    CHAOTIC_CIRCUIT,
    OSCILLATING_CIRCUIT,
    STABLE_CIRCUIT,
    ExponentialGrowth,
    assert_close,
    make_hopfield_circuit,
)


def test_classify_identifies_all_four_behaviors_of_hopfield_circuits():
    converged, periodic = (jn.classify(network, y0=[0.3, -0.1]) for network in (STABLE_CIRCUIT, OSCILLATING_CIRCUIT))
    assert (converged.kind, periodic.kind) == ("fixed point", "limit cycle")
    assert_close(converged.state, np.full(2, 0.957504), 1e-5)
    assert periodic.period == pytest.approx(6.8376, abs=1e-3)
    chaotic = jn.classify(CHAOTIC_CIRCUIT, y0=[0.1, 0.1, 0.1])
    assert chaotic.kind == "chaos" and 0.06 < chaotic.exponent < 0.12
    assert jn.classify(make_hopfield_circuit([[0, 2], [2, 0]], lambda u: u), y0=[1, 1]).kind == "divergence"


def test_classify_matches_known_logistic_regimes_and_periods():
    expected = {0.5: "fixed point", 2.99: "fixed point", 3: "undecided", 3.6: "chaos", 4: "chaos", 4.1: "divergence"}
    periods = {3.01: 2, 3.44: 2, 3.5: 4, 3.56: 8, 3.569: 32, 3.74: 5, 3.83: 3}
    result = jn.classify(jn.Logistic(), y0=0.3, grid={"r": [*expected, *periods]})
    assert result.kind.tolist() == [*expected.values(), *["limit cycle"] * len(periods)]
    assert result.period[len(expected) :].tolist() == list(periods.values())


def test_kind_agrees_with_the_sign_of_the_exponent():
    """From 0.75, r = 4 stays on its unstable fixed point, where the derivative is −2."""
    result = jn.classify(jn.Logistic(), y0=0.75, grid={"r": np.linspace(2.5, 4, 1000)})
    assert set(result.kind) == {"fixed point", "limit cycle", "chaos", "undecided"}
    assert (result.exponent[np.isin(result.kind, ["fixed point", "limit cycle"])] <= 0).all()
    assert (result.exponent[result.kind == "chaos"] > 0).all()
    assert (result.kind[-1], result.exponent[-1]) == ("undecided", pytest.approx(np.log(2)))
    saddle, cycle = jn.classify(STABLE_CIRCUIT, y0=[0, 0]), jn.classify(OSCILLATING_CIRCUIT, y0=[0.3, -0.1])
    assert (saddle.kind, saddle.exponent) == ("undecided", pytest.approx(1, abs=0.05))
    assert (cycle.kind, cycle.exponent) == ("limit cycle", 0)


def test_slow_convergence_does_not_double_the_period():
    r = np.concatenate([np.linspace(2.9, 2.9999, 500), np.linspace(3.4, 3.4494, 500)])
    result = jn.classify(jn.Logistic(), y0=0.3, grid={"r": r})
    is_decided = result.kind != "undecided"
    assert is_decided.mean() > 0.95
    np.testing.assert_array_equal(result.period[is_decided], np.where(r < 3, np.nan, 2)[is_decided])


def test_lorenz_converges_after_transient_chaos_and_has_periodic_windows():
    result = jn.classify(jn.Lorenz(), y0=[1, 1, 1], grid={"rho": [0.5, 21, 28, 160, 350]})
    assert result.kind.tolist() == ["fixed point", "fixed point", "chaos", "limit cycle", "limit cycle"]
    assert_close(result.period[3:], np.array([1.153, 0.3885]), 1e-3)


class TwoOscillators(jn.Flow):
    ratio: float = jn.parameter(1.0)

    def vector_field(self, t, state, data):
        return jnp.array([-state[1], state[0], -self.ratio * state[3], self.ratio * state[2]])


def test_neither_quasiperiodic_motion_nor_slow_growth_is_chaos():
    result = jn.classify(TwoOscillators(), y0=[1, 0, 1, 0], grid={"ratio": [1.5, 2**0.5]})
    assert result.kind.tolist() == ["limit cycle", "undecided"] and result.period[0] == pytest.approx(4 * np.pi)
    kinds = jn.classify(ExponentialGrowth(), y0=1, grid={"a": [-1, -1e-5, 0.012, 0.05]}).kind
    assert kinds.tolist() == ["fixed point", "undecided", "undecided", "divergence"]


def test_saturated_outputs_are_a_fixed_point_only_if_they_stay_saturated(hopfield10):
    assert jn.classify(OSCILLATING_CIRCUIT.replace(u0=0.002), y0=[300, 300], dt=0.002).kind != "fixed point"
    assert set(jn.classify("slf_tsp", hopfield10, restarts=8).kind) == {"fixed point"}


def test_convergence_between_pulses_is_not_a_fixed_point():
    result = jn.classify(PulsedMap(), y0=0, grid={"period": [20, 500]})
    assert result.period[0] == 20 and result.kind[1] != "fixed point"


def test_classify_ignores_roundoff_oscillation():
    assert jn.classify(jn.Logistic(r=2.99), y0=0.3, dtype="float32").kind != "limit cycle"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jn.classify(STABLE_CIRCUIT, grid={"weights[0, 1]": [1], "weights[0,-1]": [2]}), "overlaps"),
    ],
)
def test_invalid_arguments_raise_input_error(call, message):
    with pytest.raises(jn.InputError, match=message):
        call()

import jax.numpy as jnp
import numpy as np
import pytest

import jaxnet as jn
from tests.helpers import (
    STABLE_CIRCUIT,
    ExponentialGrowth,
    assert_close,
)


def test_logistic_diagram_shows_period_doubling_and_divergence():
    diagram = jn.bifurcation(jn.Logistic(), "r", [2.5, 3.2, 4.5, 3.5, 3.835, 3.9], y0=0.3)
    counts = [len(np.unique(row.round(6))) for row in diagram.points]
    assert counts[:5] == [1, 2, 1, 4, 3] and counts[5] > 190
    assert diagram.diverged.tolist() == [False, False, True, False, False, False]
    assert_close(np.unique(diagram.points[1].round(12)), (4.2 + np.array([-1, 1]) * 0.84**0.5) / 6.4, 1e-9)


class Hopf(jn.Flow):
    """A stable origin for mu < 0, and a circle of radius √mu for mu > 0."""

    mu: float = jn.parameter(1.0)

    def vector_field(self, t, state, data):
        x, y = state
        return (self.mu - x * x - y * y) * state + 7 * jnp.array([-y, x])


def test_flow_diagram_contains_interpolated_peaks():
    diagram = jn.bifurcation(Hopf(), "mu", [-1, 0.25, 4], y0=[[0.1, 0], [0, 3]], variable=lambda x: x[0] + x[1])
    for peaks, radius in zip(diagram.points, [0, 0.5, 2], strict=True):
        assert_close(peaks[~np.isnan(peaks)], radius * 2**0.5, 3e-6)
    assert jn.bifurcation(ExponentialGrowth(), "a", [0, 50], y0=2).points.tolist() == [
        [2],
        [pytest.approx(np.nan, nan_ok=True)],
    ]


def test_bifurcation_freezes_an_annealed_network():
    points = jn.bifurcation("slf_neuron", "z0", [0.3, 0.7, 0.98]).points
    assert [min(len(np.unique(row.round(6))), 99) for row in points] == [1, 2, 99]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jn.bifurcation(jn.Logistic(), {"r": [3]}, [3]), "`parameter` must be the name of one parameter"),
        (lambda: jn.bifurcation(jn.Lorenz(), "rho", [3], variable=3), "from 0 to 2"),
        (lambda: jn.bifurcation(STABLE_CIRCUIT, "weights", [3]), r"weights\[0, 1\]"),
    ],
)
def test_invalid_arguments_raise_input_error(call, message):
    with pytest.raises(jn.InputError, match=message):
        call()

import jax.numpy as jnp
import numpy as np
import pytest

import jaxnet as jn
from jaxnet.analysis.classify import classify_trajectories, find_fixed_points
from jaxnet.analysis.ensemble import Ensemble
from tests.analysis.systems import TwoScaleFlow
from tests.helpers import OSCILLATING_CIRCUIT, STABLE_CIRCUIT, Henon


def test_basins_of_the_circuit_meet_on_the_antidiagonal():
    across, up = np.linspace(-1, 1, 21), np.linspace(-0.55, 0.95, 16)
    result = jn.basins(STABLE_CIRCUIT, across, up)
    signs = np.array([np.sign(point.state[0]) for point in result.attractors])
    np.testing.assert_array_equal(signs[result.labels], np.sign(across + up[:, None]))
    assert len(result.attractors) == 2 and result.attractors[0].share == (result.labels == 0).mean() > 0.5


class ParabolicSeparatrix(jn.Flow):
    """A bistable flow whose basins meet exactly at x = −y², a curve that the truncation error of RK4 moves."""

    def vector_field(self, t, state, data):
        x, y = state
        u = x + y**2
        return jnp.stack([u - u**3 + 2 * y**2, -y])


@pytest.mark.parametrize("half_width", [0.3, 1e-7])
def test_coarse_step_changes_no_label(monkeypatch, half_width):
    monkeypatch.setattr("jaxnet.analysis.basins._MIN_COARSE_SIZE", 1)
    offsets = np.random.default_rng(0).permutation(np.linspace(-1, 1, 12))
    across, up = half_width * offsets - 1, 1 + half_width * np.linspace(0, 0.01, 12)
    result = jn.basins(ParabolicSeparatrix(), across, up)
    signs = np.array([point.state[0] for point in result.attractors])
    np.testing.assert_allclose(signs[result.labels], np.sign(across + up[:, None] ** 2), atol=1e-5)
    is_coarse = result.classes.steps % 1024 == 0  # the windows of the fixed step end at other steps
    assert is_coarse.sum() == (8 * 10 - 2 * 2 if half_width == 0.3 else 0)


def test_basin_that_the_coarse_step_misses_is_found(monkeypatch):
    """Two states converge to the other attractor only with `dt`, as if the coarse step skipped a narrow barrier."""
    is_trapped = np.zeros((12, 12), bool)
    is_trapped[4, 8] = is_trapped[10, 9] = True

    def classify_with_barrier(ensemble, steps, indices):
        return classify_trajectories(ensemble, steps, np.where(is_trapped.flat[indices], 0, indices))

    monkeypatch.setattr("jaxnet.analysis.basins._MIN_COARSE_SIZE", 1)
    monkeypatch.setattr("jaxnet.analysis.basins.classify_trajectories", classify_with_barrier)
    across = np.linspace(-1.3, -0.7, 12)
    labels = jn.basins(ParabolicSeparatrix(), across, np.linspace(1, 1.003, 12)).labels
    np.testing.assert_array_equal(labels == labels[0, 0], (across < -1) | is_trapped)


class NarrowWell(jn.Flow):
    """A gradient flow in a quadratic bowl, with a Gaussian well at (0, 0, 1) whose width is one step of `dt`."""

    def vector_field(self, t, state, data):
        offset = 100 * jnp.stack([state[0], state[1], state[2] - 1])
        return -state - 3 * offset * jnp.exp(-(offset**2).sum(0) / 2)


def test_coarse_result_is_invalid_if_any_step_crosses_a_narrow_well(disable_optimization):
    heights = np.geomspace(2.5, 5, 32)  # so that the well is crossed in different steps, and at different phases
    is_trapped = np.repeat([True, False], len(heights))
    y0 = np.column_stack([np.where(is_trapped, 0, 1), np.zeros(64), np.tile(heights, 2)])
    is_valid = find_fixed_points(Ensemble(NarrowWell(), None, y0=y0).scale_dt(8), 3000, np.arange(64))[1]
    np.testing.assert_array_equal(is_valid, ~is_trapped)


def test_basins_distinguishes_cycles_chaos_and_divergence():
    axis = np.linspace(-2, 2, 12)
    (cycle,) = jn.basins(OSCILLATING_CIRCUIT, axis, axis).attractors
    assert cycle.period == pytest.approx(6.8376, abs=1e-3) and cycle.share == 1
    result = jn.basins(Henon(), axis, axis, steps=4000)
    assert [point.kind for point in result.attractors] == ["chaos"] and set(result.labels.ravel()) == {-1, 0}


def test_basins_resolves_each_leaf_at_its_own_scale():
    y0 = {"large": 0.0, "small": 0.0}
    assert len(jn.basins(TwoScaleFlow(), [-1e4, 1e4], [-2e-5, -1e-6, 1e-6], y0=y0).attractors) == 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jn.basins(jn.Logistic(), [0], [1]), "at least 2 variables"),
        (lambda: jn.basins(jn.Lorenz(), [0], [1], variables=(1, 1)), "different"),
        (lambda: jn.basins(jn.Lorenz(), [0], [1], grid={"rho": [1, 2]}), "one network"),
    ],
)
def test_invalid_arguments_raise_input_error(call, message):
    with pytest.raises(jn.InputError, match=message):
        call()

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnet as jn
from benchmarks.problems import objectives
from jaxnet.solving.search.length_scales import AxisProfiles

pytestmark = pytest.mark.usefixtures("disable_optimization")

UNBOUNDED = (-np.inf, np.inf)
ROSENBROCK, RASTRIGIN, OVERFLOWING, LINEAR, LOGARITHMIC, DECAYING, PLATEAU = range(7)


class SelectedObjective(eqx.Module):
    """One of several functions of x − `shift`, selected by an array so that all tests share compiled code."""

    index: np.ndarray = eqx.field(converter=np.array)
    shift: np.ndarray = eqx.field(converter=lambda shift: np.zeros(2) + shift, default=0)

    def __call__(self, x):
        x = x - self.shift
        is_selected = self.index == np.arange(7)
        points = jnp.where(is_selected[:, None], x, 1)  # an overflow in another function must not reach the gradient
        values = [
            objectives.evaluate_rosenbrock(jnp, points[ROSENBROCK]),
            objectives.evaluate_rastrigin(jnp, points[RASTRIGIN]),
            (jnp.cosh(points[OVERFLOWING]) - 1).sum(),
            points[LINEAR, 0] + points[LINEAR, 1] ** 2,
            points[LOGARITHMIC, 1] ** 2 - jnp.log(points[LOGARITHMIC, 0]),
            jnp.exp(-points[DECAYING]).sum(),
            ((1 - (np.array([3e-10, 4]) / points[PLATEAU]) ** 6) ** 2).sum(),
        ]
        return jnp.where(is_selected, jnp.stack(values), 0).sum()


@pytest.mark.parametrize(
    ("index", "shift", "bounds"),
    [
        (ROSENBROCK, 0, [(-1e12, 1e12)] * 2),
        (ROSENBROCK, [1e6, -3e6], [(-1e20, 1e20)] * 2),
        (ROSENBROCK, [0, 1e6], [(0, None), (-1.7e308, 1.7e308)]),
        (RASTRIGIN, [1e6 + 0.3, 2.4], [(0, 1e15), (-1e9, 1e9)]),
        (RASTRIGIN, [-1e6, 2.4], [UNBOUNDED, (-5, 5)]),
        (OVERFLOWING, 1e9 - 3, [(0, 1e9)] * 2),
        (PLATEAU, 0, [(0, None)] * 2),
    ],
)
def test_default_search_finds_the_minimum_within_wide_bounds(index, shift, bounds):
    problem = jn.Function(SelectedObjective(index, shift), bounds)
    result = jn.solve(problem)
    assert result.value < 1e-12 and result.value == problem.evaluate(result.solution)
    np.testing.assert_allclose(result.outputs, problem.encode().to_outputs(result.solution), atol=1e-12)


def test_wide_bounds_do_not_loosen_the_target():
    result = jn.solve(jn.Function(SelectedObjective(ROSENBROCK), [(-1e15, 1e15)] * 2), target=0)
    assert result.stopped_by == "target" and result.value < 2e-9


@pytest.mark.parametrize("index", [LINEAR, LOGARITHMIC])
def test_function_that_is_unbounded_below_raises(index):
    with pytest.raises(jn.InputError, match="unbounded below"):
        jn.solve(jn.Function(SelectedObjective(index), [UNBOUNDED] * 2))


def test_minimum_at_a_huge_bound_and_infimum_at_infinity_do_not_raise():
    assert jn.solve(jn.Function(SelectedObjective(LINEAR), [(-1.7e308, None), (0, 0)])).value == -1.7e308
    assert jn.solve(jn.Function(SelectedObjective(DECAYING), [UNBOUNDED] * 2)).value == 0


def test_infinite_point_is_invalid():
    assert np.isnan(jn.Function(SelectedObjective(DECAYING), [UNBOUNDED] * 2).evaluate([np.inf, 1]))


def test_huge_coordinate_on_a_plateau_is_not_unbounded_below():
    problem = jn.Function(SelectedObjective(PLATEAU), [(0, None), (1e308, None)])
    np.testing.assert_allclose(jn.solve(problem).solution[0], 3e-10, rtol=1e-4)


def test_independent_restarts_converge_within_wide_finite_bounds():
    assert jn.solve(jn.Function(SelectedObjective(ROSENBROCK), [(-1e12, 1e12)] * 2), restarts=32).value < 1e-5


def test_independent_restarts_and_saving_accept_infinite_bounds(tmp_path):
    result = jn.solve(jn.Function(SelectedObjective(ROSENBROCK), [UNBOUNDED, (0, None)]), restarts=32)
    np.testing.assert_allclose(result.solution, 1, atol=1e-6)
    jn.save(tmp_path / "result.json", result)
    assert jn.load(tmp_path / "result.json").problem.bounds.tolist() == [[-np.inf, np.inf], [0, np.inf]]


def test_function_energy_rejects_infinite_bounds():
    with pytest.raises(jn.InputError, match=r"finite `bounds`.*variable 1"):
        jn.solve(jn.Function(SelectedObjective(ROSENBROCK), [(0, 1), (0, None)]), "slf_function")


def test_compressed_outputs_decode_to_their_points():
    box = jn.Function(SelectedObjective(ROSENBROCK), [UNBOUNDED, (-2, 6)]).encode()
    points = np.array([[0, -2], [-3.5, 0], [1e6, 1], [-1e30, 6]])
    outputs = box.to_outputs(points)
    np.testing.assert_allclose(outputs[:, 1], [0, 0.25, 0.375, 1])
    np.testing.assert_allclose(box.decode_on_host(outputs), points, rtol=1e-12)
    np.testing.assert_allclose(box.decode(jnp.float32(outputs.T)).T, points, rtol=1e-3)


def test_basin_radius_is_finite_only_for_a_multimodal_function():
    def measure_radii(index):
        problem = jn.Function(SelectedObjective(index), [(-500, 500)] * 2)
        return AxisProfiles.measure(problem, np.zeros(2), np.random.default_rng(0)).compute_basin_radii()

    np.testing.assert_allclose(measure_radii(RASTRIGIN), 0.5, atol=0.35)
    assert np.isinf(measure_radii(OVERFLOWING)).all()

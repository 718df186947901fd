import numpy as np
import pytest

from jaxnet.analysis.dogleg import approach_roots


@pytest.fixture(autouse=True)
def ignore_floating_point_errors():
    with np.errstate(all="ignore"):
        yield


def test_trust_region_converges_where_newtons_method_diverges():
    def linearize_arctangent(points):
        return np.arctan(points - [1, -2]), np.eye(2) / (1 + (points[:, None] - [1, -2]) ** 2)

    guesses = np.random.default_rng(0).uniform(-10, 10, (50, 2))
    np.testing.assert_allclose(approach_roots(linearize_arctangent, guesses), np.tile([1, -2], (50, 1)), rtol=1e-12)


def test_singular_and_undefined_jacobians_do_not_affect_other_guesses():
    def linearize_logarithm(points):
        jacobians = np.zeros((len(points), 2, 2))
        jacobians[:, 0, 0] = 1 / points[:, 0]
        return np.log(points[:, :1]) * [1, 0], jacobians

    points = approach_roots(linearize_logarithm, np.array([[50.0, 3], [-1, 4], [0, 5], [0.01, 6]]))
    np.testing.assert_allclose(points, [[1, 3], [-1, 4], [0, 5], [1, 6]], rtol=1e-12)

"""Tests that badly scaled and ill-conditioned convex programs get no false verdict."""

import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import threadpoolctl
from scipy.optimize import linprog

import jaxnet as jn
from benchmarks import convex_verdicts
from jaxnet import convex
from jaxnet.backend import devices
from jaxnet.backend.precision import use_float64
from jaxnet.networks.convex.base import Verdict
from jaxnet.solving.convex import certificates, verification
from jaxnet.solving.convex.certificates import Dual
from jaxnet.solving.convex.cutting_planes import CuttingPlaneChecker
from jaxnet.solving.convex.host_program import add_batch_axis, build_host_program
from jaxnet.solving.convex.oracle import Oracle, Samples
from jaxnet.solving.convex.structured import Polisher

pytestmark = pytest.mark.usefixtures("disable_optimization")

INF = np.inf
DAYS = np.arange(50.0)
MEASUREMENTS = 0.5 * DAYS + np.sin(DAYS)


def convert_to_host(program):
    return build_host_program(add_batch_axis(program), 1)


def require_cvxpy():
    if sys.version_info >= (3, 15):
        pytest.importorskip("cvxpy")


@pytest.mark.parametrize(("family", "count"), [("LP", 24), ("beamformer", 12)])
def test_generated_programs_agree_with_the_reference(family, count):
    require_cvxpy()
    row = convex_verdicts.measure_family(family, count, size=6, seed=1)
    assert row["false verdicts"] == 0
    assert row["solved"] == row["solvable"] >= count // 2
    assert row["certified"] == row["unsolvable"] > 0


@pytest.mark.parametrize("family", convex_verdicts.FAMILIES)
def test_polisher_agrees_with_the_reference(family):
    """This compiles nothing, so it covers every family."""
    require_cvxpy()
    for index in range(12):
        instance = convex_verdicts.generate_instance(family, 7, 2, index)
        host = convert_to_host(instance.program)
        with np.errstate(all="ignore"):
            polished = Polisher(host, 1e-8, lambda: False).solve()
        result = types.SimpleNamespace(verdict=polished.verdict.name.lower(), settings={"dtype": "float64"})
        if polished.verdict == Verdict.SOLVED:
            x = polished.x[None]
            values = [b.get_value(u).sum() for b, u in zip(host.blocks, host.split(host.get_residuals(x)), strict=True)]
            result.value = ((host.apply_quadratic(x) / 2 + host.linear) * x).sum() + sum(values)
            result.solution = host.space.unembed(polished.x)
        reference = convex_verdicts.solve_reference(instance.original)
        assert reference[0] == "unknown" or convex_verdicts.classify_result(instance, reference, result) == "correct"


@pytest.mark.parametrize("scale", [1e-12, 1.0, 1e12])
def test_certificates_reject_small_errors_at_any_scale(scale):
    """Minimize x₀ + x₁ over x ≥ (1, scale). The second variable must not mask an error in the first."""
    host = convert_to_host(jn.ConvexProgram(convex.Linear([1.0, 1.0]), 2, convex.Box([1, scale], INF), real=True))

    def is_optimal(first, multiplier):
        x = np.array([[first, scale]])
        return certificates.check_optimality(host, x, Dual(np.array([[multiplier, -1.0]]), x), 1e-8)[0]

    assert is_optimal(1.0, -1.0)
    assert not any([is_optimal(1.01, -1.0), is_optimal(1 - 1e-9, -1.0), is_optimal(1.0, -1 + 1e-9)])
    assert not certificates.check_infeasibility(host.drop_objective(), np.array([[-1.0, 0.0]]))[0]
    assert not certificates.check_descent_ray(host.homogenize(), np.array([[-1e-9, 0.0]]))[0]


@pytest.mark.parametrize(("mismatch", "expected"), [(0, Verdict.SOLVED), (0.1, Verdict.INCONSISTENT)])
def test_dependent_equalities_are_consistent_up_to_roundoff(mismatch, expected):
    rng = np.random.default_rng(0)
    for _ in range(5):
        A, b = convex_verdicts.draw_matrix(rng, 3, 5, 1e12), rng.normal(size=3)
        program = jn.ConvexProgram(convex.L2(), 5, A=[*A, A[0] / 3], b=[*b, b[0] / 3 + mismatch], real=True)
        with np.errstate(all="ignore"):
            assert Polisher(convert_to_host(program), 1e-8, lambda: False).find_feasible_point().verdict == expected


def test_ill_conditioned_least_squares_is_refined():
    matrices = [np.c_[times, np.ones(50)] for times in (DAYS, 1.7e9 + 86400 * DAYS, 2460000 + DAYS, 1.7e12 + DAYS)]
    expected = np.linalg.lstsq(matrices[0], MEASUREMENTS)[1][0]
    results = jn.solve([jn.ConvexProgram(convex.LeastSquares(K, MEASUREMENTS), 2, real=True) for K in matrices])
    assert [result.verdict for result in results] == ["solved"] * 4
    assert [result.value for result in results] == pytest.approx([expected] * 4, rel=1e-4)
    assert (results[0].refinement, results[0].unpolished_solution) == (None, None)
    assert results[3].refinement == "interior point" and "interior point" in repr(results[3])
    assert results[3].unpolished_value > 2 * expected


def test_large_constants_do_not_change_verdicts():
    def make_program(low=(-9, -9, -9), high=(9, 9, INF), b=(1, 1, 1), P=(1, 1, 1)):
        A, boxes = [[1, 1, 0], [1, 1, 0], [0, 0, 1]], [convex.Box(low, INF), convex.Box(-INF, high)]
        return jn.ConvexProgram(convex.Quadratic(np.diag(P)), 3, boxes, A, b, real=True)

    expected = {
        "solved": make_program(b=(1, 1, 1e10), P=(1e14, 1, 0)),
        "infeasible": make_program(low=(1, -9, 1e9), high=(0, 9, INF), b=(1, 1, 1e18)),
        "inconsistent": make_program(b=(1, 2, 1e18)),
        "not convex": make_program(P=(0.5, -1, 1e12)),
    }
    results = jn.solve(list(expected.values()), dtype="float32")
    assert [result.verdict for result in results] == list(expected)
    assert results[0].value == pytest.approx(1, rel=1e-6)


@pytest.mark.parametrize(("gap", "bound"), [(1e-5, 1e9), (1e-2, 1.7e12), (1e-3, 1e12), (1, 1e15)])
def test_contradictory_difference_of_large_variables_is_infeasible(gap, bound):
    def make_program(gap):
        difference = convex.Box([-INF, gap], [0, INF], K=[[1, -1], [1, -1]])
        return jn.ConvexProgram(convex.Linear([0, 1]), 2, [difference, convex.Box(bound, INF)], real=True)

    infeasible, feasible = jn.solve([make_program(gap), make_program(-gap)])
    assert infeasible.verdict == "infeasible" and feasible.verdict != "infeasible"


def test_curvature_below_roundoff_is_not_reported_as_unbounded():
    days = np.arange(40.0)
    K = np.c_[1.7e9 + days, np.ones(40)]
    program = jn.ConvexProgram(convex.Quadratic(K.T @ K) + convex.Linear(-K.T @ days), 2, real=True)
    assert Polisher(convert_to_host(program), 1e-8, lambda: False).solve().verdict != Verdict.UNBOUNDED


def test_degenerate_linear_programs_are_solved_as_plain_functions():
    rng, data = np.random.default_rng(0), []
    for _ in range(24):
        G = rng.integers(-5, 6, (4, 10)).astype(float)
        data.append((-rng.integers(1, 4, 4) @ G, G, G @ rng.integers(-3, 4, 10) + rng.integers(0, 4, 4)))
    f, g = (lambda z, d: d[0] @ z), (lambda z, d: d[1] @ z - d[2])
    results = jn.solve([jn.ConvexProgram(f, 10, g, real=True, data=arrays) for arrays in data])
    assert {result.verdict for result in results} == {"solved"}
    assert "rescaled run" in {result.refinement for result in results}
    expected = [linprog(*arrays, bounds=(None, None)).fun for arrays in data]
    assert [result.value for result in results] == pytest.approx(expected, rel=1e-7, abs=1e-7)


def test_unboundedness_check_rejects_point_feasible_only_by_roundoff():
    """Minimize −x₀ with x₀ − x₁ = b. At 1e30, every b is satisfied to rounding error."""

    def sample(points, row_indices, row_scales):
        zeros = 0 * points[:, 0]
        return Samples(
            points, -points[:, 0], 0 * points - [1, 0], points[:, :0], 0 * row_indices, zeros - INF, 0 * points
        )

    equalities = convert_to_host(jn.ConvexProgram(convex.L2(), 2, A=[1, -1], b=1, real=True)).drop_objective()
    checker = CuttingPlaneChecker(Oracle(sample, 0), equalities, 1e-8, lambda: False)
    assert checker.check_unboundedness(np.array([2.0, 1.0]), np.eye(2))
    assert not checker.check_unboundedness(np.array([1e30, 1e30]), np.eye(2))


def test_solution_solves_ill_conditioned_beamformer_in_float32():
    jammer, steering = np.exp(1j * np.arange(4)), np.ones(4)
    covariances = np.array(
        [np.eye(4) + power * np.outer(jammer, jammer.conj()) for power in (1, 3e4, 1e6)], "complex64"
    )
    find_weights = jax.vmap(lambda R: convex.solution(jn.ConvexProgram(convex.Quadratic(R), 4, A=steering, b=1)))
    expected = np.linalg.solve(covariances.astype(complex), steering)
    assert np.asarray(find_weights(covariances)) == pytest.approx(expected / expected.sum(1, keepdims=True), abs=1e-4)


def test_solution_and_gradient_use_float64_data_under_float32():
    """Rounding K to float32 would make its columns parallel."""
    K = np.c_[1e9 + DAYS[:6], np.ones(6)]

    @jax.jit
    @jax.value_and_grad
    def fit_slope(measurements):
        return convex.solution(jn.ConvexProgram(convex.LeastSquares(K, measurements), 2, real=True))[0]

    expected = (DAYS[:6] - 2.5) / 17.5
    slope, gradient = fit_slope(jnp.asarray(MEASUREMENTS[:6]))
    assert slope.dtype == np.float32 and float(slope) == pytest.approx(expected @ MEASUREMENTS[:6], rel=1e-4)
    assert np.asarray(gradient) == pytest.approx(expected, rel=1e-4)
    assert np.isnan(fit_slope(jnp.full(6, np.nan))[0])


def test_solution_of_a_badly_scaled_lasso_has_second_derivatives():
    def solve_lasso(scale):
        f = convex.LeastSquares(jnp.diag(jnp.array([scale, 1e3])), [2.0, 1.0]) + 0.2 * convex.L1()
        return convex.solution(jn.ConvexProgram(f, 2, real=True))[0]  # 2/scale − 0.1/scale²

    derivatives = jax.jit(lambda scale: jax.jvp(jax.value_and_grad(solve_lasso), (scale,), (1.0,)))(1.0)
    assert np.ravel(derivatives) == pytest.approx([1.9, -1.8, -1.8, 3.4], rel=1e-4)


def test_the_blas_thread_count_never_changes(monkeypatch):
    def get_thread_counts():
        return {library["num_threads"] for library in threadpoolctl.threadpool_info()}

    observed, verify = [], verification.Verifier.verify
    monkeypatch.setattr(
        verification.Verifier, "verify", lambda *arguments: observed.append(get_thread_counts()) or verify(*arguments)
    )
    program = jn.ConvexProgram(convex.LeastSquares(np.c_[DAYS, np.ones(50)], MEASUREMENTS), 2, real=True)
    with threadpoolctl.threadpool_limits(2):
        expected = get_thread_counts()
        jn.solve([program] * 70)
    assert len(observed) > 1 and all(counts == expected for counts in observed)


def test_float64_falls_back_to_host_if_device_lacks_it(monkeypatch):
    monkeypatch.setattr(devices, "get_default_device", lambda: types.SimpleNamespace(platform="tpu"))
    with use_float64() as device:
        assert device.platform == "cpu" and jnp.zeros(1).dtype == np.float64

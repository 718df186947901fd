"""`solve` on convex programs. Cases of one shape are batched, since compilation dominates the run time."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnet as jn
from benchmarks.problems.convex_programs import draw_complex_normal, make_convex_cases
from jaxnet import convex
from jaxnet.networks.convex.base import Verdict
from jaxnet.solving.convex import structured

SCALINGS = [{}, *({name: factor} for name in "fzg" for factor in (1e-4, 1e4))]
CASES = make_convex_cases(seed=2)
INF = np.inf


@pytest.mark.filterwarnings("ignore:Solution may be inaccurate")
@pytest.mark.parametrize(
    ("name", "form"), [*((name, "structured") for name in CASES), ("E1b", "plain"), ("robust", "plain")]
)
@pytest.mark.usefixtures("disable_optimization")
def test_agrees_with_cvxpy_at_any_scale(name, form):
    if sys.version_info >= (3, 15):
        pytest.importorskip("cvxpy")
    scalings = SCALINGS[:: 3 if name in ("FIR", "basis pursuit") else 1]
    results = jn.solve([CASES[name].apply_scaling(**scaling).build_program(form) for scaling in scalings])
    optimum = CASES[name].compute_reference_optimum()
    for result, scaling in zip(results, scalings, strict=True):
        assert isinstance(result.network, jn.DouglasRachford if form == "structured" else jn.LearnedMetric)
        assert result.solved and result.violation < 1e-8
        assert result.value == pytest.approx(optimum * scaling.get("f", 1), rel=1e-7, abs=0)
    assert not jax.config.jax_enable_x64


@pytest.mark.usefixtures("disable_optimization")
class TestPlainFunctions:
    def test_stalled_round_is_restarted(self):
        results = jn.solve([CASES["FIR"].apply_scaling(z=factor).build_program("plain") for factor in (1, 1e4)])
        assert results[1].solved and results[1].value == pytest.approx(results[0].value, rel=1e-10)

    def test_smooth_program_is_solved_from_any_start_and_scale(self):
        def f(z, scale):
            a, b, c = z / scale[1]
            return scale[0] * (abs(a - 1 - 1j) ** 4 + jnp.exp(b.real + c.imag) + abs(b + 2j) ** 2 + abs(c - 1) ** 2)

        def g(z, scale):
            z = z / scale[1]
            return scale[2] * jnp.array([jnp.linalg.norm(z) ** 2 - 2, abs(z[0] - z[1]) ** 2 - 1])

        scales = np.array([[scaling.get(name, 1.0) for name in "fzg"] for scaling in SCALINGS])
        programs = [jn.ConvexProgram(f, 3, g, [1, 1j, 1 - 1j], scale[1], data=scale) for scale in scales]
        expected = np.array([0.501272 + 0.401782j, 0.247214 - 0.565407j, 0.291158 - 0.357837j])
        for result, scale in zip(jn.solve(programs, restarts=2), scales, strict=True):
            assert result.valid.all() and result.violations.max() < 1e-8
            assert result.values / scale[0] == pytest.approx(4.0129083349, rel=1e-9)
            assert result.solution / scale[1] == pytest.approx(expected, abs=1e-6)
            assert result.value == pytest.approx(result.problem.evaluate(result.solution), rel=1e-14)

    def test_norms_are_differentiated_at_zero(self):
        def f(z, gradient):
            return jnp.linalg.norm(z) + jnp.linalg.norm(z) ** 2 - jnp.vdot(gradient, z).real

        def g(z, _):
            return jnp.linalg.norm(z) - 5

        programs = [jn.ConvexProgram(f, 2, g, data=np.array([gradient, 0])) for gradient in (0.5j, 3j)]
        at_zero, nonzero = jn.solve(programs, init=[0, 0])
        assert at_zero.solved and abs(at_zero.solution).max() < 1e-9
        assert nonzero.solved and nonzero.solution == pytest.approx([1j, 0], abs=1e-7)

    @pytest.mark.parametrize("dtype", [float, complex])
    def test_objective_may_have_complex_dtype(self, dtype):
        P, b = np.eye(2, dtype=dtype), np.array([1, 1j])
        result = jn.solve(jn.ConvexProgram(lambda z: z.conj() @ P @ z - 2 * jnp.vdot(b, z).real, 2))
        assert result.solution == pytest.approx(b, abs=1e-7) and result.value == pytest.approx(-2, abs=1e-12)

    def test_each_program_gets_expected_verdict_or_value(self):
        """f = shift + Re qᴴz + curvature·|z[0]|², within two disks around z[0], and with bounds on Re z[1]."""

        def f(z, d):
            return d["shift"] + jnp.vdot(d["q"], z).real + d["curvature"] * abs(z[0]) ** 2

        def g(z, d):
            return [abs(z[0] - d["centers"]) - d["radius"], d["bounds"][0] - z[1].real, z[1].real - d["bounds"][1]]

        def make_program(
            q=(1j, 1), centers=(0, 1), radius=1, bounds=(-1, 1), A=((0, 0), (0, 0)), b=(0, 0), **overrides
        ):
            data = {"q": np.array(q, complex), "centers": np.array(centers, float), "bounds": np.array(bounds, float)}
            data |= {"radius": float(radius), "curvature": 0.0, "shift": 0.0} | overrides
            return jn.ConvexProgram(f, 2, g, np.array(A, complex), np.array(b, complex), data=data)

        optimum, dependent = -1 - 0.75**0.5, [[1, 1], [2j, 2j]]
        expected = [
            (make_program(), optimum),
            (make_program(shift=1e9), 1e9 + optimum),
            (make_program(q=(0, 0)), 0),
            (make_program(bounds=(0.3, 0.3)), optimum + 1.3),
            (make_program(bounds=(0.3, 1), A=[[0, 3], [0, 0]], b=[0.9, 0]), optimum + 1.3),
            (make_program(A=dependent, b=[0, 0], q=(1j, 0)), optimum + 1),
            (make_program(A=[[1, 1], [1, -1]], b=[1, 0]), 0.5),
            (make_program(q=(1, 1), centers=(-1, 1)), -1),
            (make_program(A=dependent, b=[1, 1]), "inconsistent"),
            (make_program(b=[0, 1]), "inconsistent"),
            (make_program(centers=(0, 3)), "infeasible"),
            (make_program(centers=(0, 2.0001)), "infeasible"),
            (make_program(A=[[1, 0], [0, 1]], b=[5, 0]), "infeasible"),
            (make_program(q=(1, 1j)), "unbounded"),
            (make_program(curvature=np.nan), "not finite"),
        ]
        check_verdicts(expected)
        assert jn.solve([make_program(centers=(0, 3))] * 3)[0].violation == pytest.approx(0.5, abs=0.5)
        for result in jn.solve([make_program()] * 3, steps=30):
            assert (result.verdict, result.solved, result.valid_rate) == ("unconverged", False, 0)
            assert result.steps == [30] and "unconverged" in repr(result)


def check_verdicts(expected):
    """Solve pairs of a program and its expected optimal value, or its expected verdict if it has no solution."""
    for index, result in enumerate(jn.solve([program for program, _ in expected])):
        if isinstance(outcome := expected[index][1], str):
            assert (result.verdict, result.solution, result.valid.any()) == (outcome, None, False), index
            assert np.isnan(result.value) and outcome in repr(result)
            assert result.violation > 1e-5 or outcome not in ("infeasible", "inconsistent"), index
        else:
            assert result.solved and result.violation < 1e-8, (index, result)
            assert result.value == pytest.approx(outcome, rel=1e-15, abs=1e-7), index


@pytest.mark.usefixtures("disable_optimization")
class TestTerms:
    def test_each_program_gets_expected_verdict_or_value(self):
        def make_program(q=(1j, 1), centers=(0, 1), bounds=(-1, 1), A=((0, 0), (0, 0)), b=(0, 0), P=(0, 0)):
            f = convex.Linear(np.array(q, complex)) + convex.Quadratic(np.diag(P))
            constraints = [convex.Disc(1, [[1, 0], [1, 0]], centers), convex.Box(*bounds, [0, 1], part="real")]
            return jn.ConvexProgram(f, 2, constraints, np.array(A, complex), np.array(b, complex))

        optimum, dependent = -1 - 0.75**0.5, [[1, 1], [2j, 2j]]
        expected = [
            (make_program(), optimum),
            (make_program(q=(0, 0)), 0),
            (make_program(q=(0, 1j), P=(0, 1)), -0.25),
            (make_program(bounds=(0.3, 0.3)), optimum + 1.3),
            (make_program(bounds=(-1, INF)), optimum),
            (make_program(bounds=(0.3, 1), A=[[0, 3], [0, 0]], b=[0.9, 0]), optimum + 1.3),
            (make_program(A=dependent, q=(1j, 0)), optimum + 1),
            (make_program(A=[[1, 1], [1, -1]], b=[1, 0]), 0.5),
            (make_program(q=(0, 1e-3), bounds=(-1e3, 0)), -1),
            (make_program(A=dependent, b=[1, 1]), "inconsistent"),
            (make_program(centers=(0, 3)), "infeasible"),
            (make_program(A=[[1, 0], [0, 1]], b=[5, 0]), "infeasible"),
            (make_program(q=(1, 1j)), "unbounded"),
            (make_program(bounds=(-INF, 1)), "unbounded"),
            (make_program(P=(-1, 1)), "not convex"),
            (make_program(P=(1, -1)), "not convex"),
        ]
        check_verdicts(expected)

    def test_unconverged_program_is_polished_or_falls_back_to_learned_metric(self, monkeypatch):
        program = jn.ConvexProgram(convex.Linear([1j]), 1, convex.Disc(1, [[1], [1]], [-1, 1]))
        polished = jn.solve(program)
        monkeypatch.setattr(structured.Polisher, "solve", lambda self: structured.PolishResult(Verdict.UNCONVERGED))
        retried = jn.solve(program)
        for result in (polished, retried):
            assert result.value == pytest.approx(0, abs=1e-4) and result.violation < 1e-8
        assert polished.solved and polished.refinement == "interior point"
        assert isinstance(retried.network, jn.LearnedMetric)

    def test_real_variables_and_real_equalities_are_enforced(self):
        linear = jn.ConvexProgram(convex.Linear([1, 2, -1]), 3, convex.Box(0), A=[1, 1, 1], b=1, real=True)
        mixed = jn.ConvexProgram(convex.LeastSquares(c=[1 + 1j, 2 + 2j]), 2, real_A=[-1j, 0], real_b=3, real=[1])
        on_simplex, constrained = jn.solve([linear, mixed])
        assert on_simplex.solution.dtype == float and on_simplex.solution == pytest.approx([0, 0, 1], abs=1e-8)
        assert constrained.solution == pytest.approx([1 + 3j, 2], abs=1e-8)

    def test_batch_solves_each_program_without_recompiling(self, record_compilations):
        rng = np.random.default_rng(0)
        points = draw_complex_normal(rng, 70, 3)
        programs = [jn.ConvexProgram(convex.LeastSquares(c=point) + convex.L2(), 3) for point in points]
        original_points, points[:] = points.copy(), 0
        jn.solve(programs[:5])
        with record_compilations() as events:
            results = jn.solve(programs, tolerance=1e-9)
        shrunk = original_points * np.maximum(1 - 0.5 / np.linalg.norm(original_points, axis=1, keepdims=True), 0)
        assert np.array([result.solution for result in results]) == pytest.approx(shrunk, abs=1e-7)
        assert not events and results[69].problem is programs[69]
        assert {result.verdict for result in jn.solve(programs, time_limit=1e-9)} == {"not run"}
        float32_result = jn.solve(programs[:3], dtype="float32")[2]
        assert float32_result.solved and "float32" in repr(float32_result)
        assert float32_result.solution == pytest.approx(shrunk[2], abs=1e-4)


@pytest.mark.usefixtures("x64")
def test_solution_gradient_matches_finite_differences():
    rng = np.random.default_rng(0)
    data, direction = ([draw_complex_normal(rng, *shape) for shape in [(5, 4), (5,), (4,), (3, 4)]] for _ in range(2))

    @jax.jit
    @jax.value_and_grad
    def compute_loss(step):
        C, e, a, K = (array + step * change for array, change in zip(data, direction, strict=True))
        f = convex.LeastSquares(C, e) + (0.7 + step) * convex.L1() + convex.MaxNorm(K)
        program = jn.ConvexProgram(f, 4, convex.Disc(0.3 + step), jnp.stack([a, 2 * a]), np.array([0.4, 0.8]))
        return jnp.sin(convex.embed(convex.solution(program)) * np.arange(8)).sum()

    assert abs(compute_loss(0.0)[1]) > 0.1
    assert float(compute_loss(0.0)[1]) == pytest.approx(
        float(compute_loss(1e-4)[0] - compute_loss(-1e-4)[0]) / 2e-4, rel=1e-4
    )

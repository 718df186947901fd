"""The real embedding, subgradients, term arithmetic and input validation of convex programs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnet as jn
from benchmarks.problems.convex_programs import draw_complex_normal
from jaxnet import convex
from jaxnet.convex import embed, embed_matrix, unembed, unembed_matrix
from tests.helpers import assert_close


@pytest.mark.parametrize("seed", range(10))
def test_embedding_is_invertible_and_preserves_matrix_algebra(seed):
    rng = np.random.default_rng(seed)
    m, n, k = rng.integers(1, 6, 3)
    A, B, z, w = (draw_complex_normal(rng, *shape) for shape in [(m, n), (n, k), (n,), (n,)])
    square_matrix, real_scalar = draw_complex_normal(rng, n, n), rng.normal()
    identities = [
        (unembed(embed(z)), z),
        (unembed_matrix(embed_matrix(A)), A),
        (embed(real_scalar * z + w), real_scalar * embed(z) + embed(w)),
        (embed(A @ z), embed_matrix(A) @ embed(z)),
        (embed_matrix(A @ B), embed_matrix(A) @ embed_matrix(B)),
        (embed_matrix(A.conj().T), embed_matrix(A).T),
        (embed_matrix(np.linalg.inv(square_matrix)), np.linalg.inv(embed_matrix(square_matrix))),
        (embed(z) @ embed(w), np.vdot(z, w).real),
        (np.linalg.matrix_rank(embed_matrix(A @ B)), 2 * min(m, n, k)),
    ]
    for actual, expected in identities:
        assert_close(actual, expected, 1e-10)


def test_subgradient_is_not_conjugated():
    P, z = np.array([[2, 1j], [-1j, 2]]), np.array([1, 1j])
    assert convex.Quadratic(P)(z) == 2
    assert_close(jax.jit(lambda z: convex.subgradient(lambda z: jnp.vdot(z, P @ z), z))(z), np.array([2, 2j]), 1e-6)


@pytest.mark.usefixtures("x64")
def test_subgradient_inequality_holds_at_a_nondifferentiable_point():
    def f(z):
        norm = jnp.linalg.norm
        norms = norm(z) + norm(z) ** 2 + jnp.sqrt(z.real**2 + z.imag**2).sum() + (abs(z) ** 3).sum() ** (1 / 3)
        return norms + norm(jnp.maximum(z.real - 1, 0)) + jnp.maximum(0, norm(z) - 1) + 9 * jax.nn.softplus(z.imag[0])

    points = draw_complex_normal(np.random.default_rng(0), 200, 2) * np.geomspace(1e-6, 3, 200)[:, None]
    zero = np.zeros(2, complex)
    subgradient, increases = jax.jit(lambda: (convex.subgradient(f, zero), jax.vmap(f)(points) - f(zero)))()
    assert (increases >= (points @ np.conj(subgradient)).real - 1e-12).all()


def test_terms_support_addition_and_scalar_multiplication():
    z, K = np.array([3 + 4j, -1]), np.array([[1, 2j], [0, 1], [1, 1]])
    f = np.float64(2) * convex.L1() + convex.MaxNorm(K, 1) / 2 - convex.Linear([1j, 2]) + 7 + convex.L2(K[0])
    assert float(jax.jit(lambda z: f(z))(z)) == pytest.approx(12 + abs(K @ z - 1).max() / 2 - 2 + 7 + 13**0.5)


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda: jn.ConvexProgram(lambda z: (z * z).sum(), 2), "`f` must return real"),
        (lambda: jn.ConvexProgram(convex.L1(), 2, lambda z: jnp.maximum(0, z)), "`inequalities` must return real"),
        (lambda: jn.ConvexProgram(convex.L1(), 2, lambda z: abs(z) <= 1), "booleans"),
        (lambda: jn.ConvexProgram(abs, 2), "one real number"),
        (lambda: jn.ConvexProgram(lambda z: abs(z[2]), 2), "vector z with 2 entries"),
        (lambda: jn.ConvexProgram(lambda z: np.linalg.norm(z), 2), "jax.numpy"),
        (lambda: jn.ConvexProgram(lambda z: abs(z[0]), 2, data=1.0), "and `data`"),
        (lambda: jn.ConvexProgram(convex.L1(), 2, A=[[1, 2]]), "passed together"),
        (lambda: jn.ConvexProgram(convex.L1(), 2, A=[[1, 2, 3]], b=[1]), "2 columns"),
        (lambda: jn.ConvexProgram(convex.L1(), 2, A=[[1, np.nan]], b=[1]), "finite"),
        (lambda: jn.ConvexProgram(convex.L1(np.eye(3)), 2), "2 columns"),
        (lambda: jn.ConvexProgram(convex.L1(), 2, convex.Disc([1, 2, 3])), "radius` must be a scalar or have 2"),
        (lambda: jn.ConvexProgram(convex.L1(), 2, convex.Box(1, 0)), "low ≤ high"),
        (lambda: jn.ConvexProgram(convex.Ball(1), 2), "inequalities"),
        (lambda: convex.Quadratic([[1, 1j], [1j, 1]]), "Hermitian"),
        (lambda: convex.L1() - convex.L2(), "not convex"),
        (lambda: jn.solve(jn.ConvexProgram(convex.L1(), 2), record="energy"), "simulate"),
        (lambda: jn.solve(jn.ConvexProgram(convex.L1(), 2), init=[1, 2, 3]), "2 entries"),
        (lambda: jn.solve(jn.ConvexProgram(jnp.linalg.norm, 2), jn.DouglasRachford()), "LearnedMetric"),
        (lambda: jn.solve(jn.ConvexProgram(convex.L1(), 2), "potts"), "must be a TSP"),
        (lambda: jn.solve(jn.ConvexProgram(convex.L1(), 10**6)), "memory"),
        (lambda: jn.solve(jn.load("cities8"), "complex_network"), "ConvexProgram"),
        (lambda: jn.solve(jn.load("cities8"), tolerance=1e-3), "tolerance"),
    ],
)
def test_invalid_input_raises_input_error(invalid_call, message):
    with pytest.raises(jn.InputError, match=message):
        invalid_call()

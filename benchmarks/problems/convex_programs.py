"""Generate convex programs in complex variables: beamforming, basis pursuit, filter design and lasso."""

import functools
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

import jaxnet as jn
from jaxnet import convex

SIDELOBE_LIMIT = 0.05  # on the modulus of a beamformer's response in each sidelobe direction

type TermKind = Literal["squares", "l1", "l2", "max"]
type ConstraintKind = Literal["disc", "ball", "cone"]
# The `data` of a plain program: a list of arrays for each term, and a list of arrays for each constraint.
type _PlainData = Sequence[Sequence[Sequence[jax.Array]]]

_TERM_CLASSES = {"squares": convex.LeastSquares, "l1": convex.L1, "l2": convex.L2, "max": convex.MaxNorm}
_CONSTRAINT_CLASSES = {"disc": convex.Disc, "ball": convex.Ball, "cone": convex.Cone}
# The function that each kind of term or constraint applies to its residual u = Kz − c.
_JAX_NORMS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "squares": lambda u: jnp.linalg.norm(u) ** 2,
    "l1": lambda u: abs(u).sum(),
    "max": lambda u: abs(u).max(),
    "disc": abs,
    **dict.fromkeys(("l2", "ball", "cone"), jnp.linalg.norm),
}


def draw_complex_normal(rng: np.random.Generator, *shape: int) -> np.ndarray:
    """Return samples of the standard complex normal distribution, which has variance 1."""
    return (rng.normal(size=shape) + 1j * rng.normal(size=shape)) / 2**0.5


def compute_steering_vectors(sensor_count: int, sines: ArrayLike) -> np.ndarray:
    """Return a row aᴴ for each sine of an arrival angle, for a uniform linear array with half-wavelength spacing."""
    return np.exp(-1j * np.pi * np.outer(sines, np.arange(sensor_count)))


class BeamformingData(NamedTuple):
    """The data of a minimum variance distortionless response (MVDR) beamformer with sidelobe constraints."""

    covariance: np.ndarray
    look_vector: np.ndarray  # one row: the steering vector of the direction with unit response
    sidelobe_vectors: np.ndarray  # a steering vector for each direction whose response is limited

    def build_program(self) -> jn.ConvexProgram:
        """Return the program that minimizes the output power, subject to the look and sidelobe constraints."""
        power, sidelobes = convex.Quadratic(self.covariance), convex.Disc(SIDELOBE_LIMIT, self.sidelobe_vectors)
        return jn.ConvexProgram(power, len(self.covariance), sidelobes, self.look_vector, 1)


def generate_beamforming_data(n: int, seed: int) -> BeamformingData:
    """Return the data for `n` sensors. The covariance is from 4n snapshots of two 20 dB interferers in noise."""
    rng = np.random.default_rng(seed)
    interferers = compute_steering_vectors(n, rng.uniform(4 / n, 1, 2) * [-1, 1]).conj().T
    snapshots = 10 * interferers @ draw_complex_normal(rng, 2, 4 * n) + draw_complex_normal(rng, n, 4 * n)
    sidelobe_vectors = compute_steering_vectors(n, np.outer([-1, 1], np.linspace(4 / n, 1, n)))
    return BeamformingData(snapshots @ snapshots.conj().T / (4 * n), compute_steering_vectors(n, [0]), sidelobe_vectors)


class SensingData(NamedTuple):
    """The sensing matrix `A` and the measurements `b` of a compressed sensing problem."""

    A: np.ndarray
    b: np.ndarray

    def build_program(self) -> jn.ConvexProgram:
        """Return the basis pursuit program: minimize ‖z‖₁ subject to Az = b."""
        return jn.ConvexProgram(convex.L1(), self.A.shape[1], A=self.A, b=self.b)


def generate_sensing_data(measurement_count: int, n: int, seed: int, noise_scale: float = 0.0) -> SensingData:
    """Return Gaussian measurements of a signal of length `n` that has six nonzero entries."""
    rng = np.random.default_rng(seed)
    A, signal = draw_complex_normal(rng, measurement_count, n) / measurement_count**0.5, np.zeros(n, complex)
    signal[rng.choice(n, 6, replace=False)] = draw_complex_normal(rng, 6)
    return SensingData(A, A @ signal + noise_scale * draw_complex_normal(rng, measurement_count))


class TermSpec(NamedTuple):
    """The objective term weight·norm(Kz − c), where `kind` selects the norm."""

    weight: float
    kind: TermKind
    K: np.ndarray
    c: np.ndarray | float


class ConstraintSpec(NamedTuple):
    """The constraint norm(Kz − c) ≤ bound, where `kind` selects the norm. A cone adds Re(aᴴz) to the bound."""

    kind: ConstraintKind
    K: np.ndarray
    c: np.ndarray | float
    bound: float
    a: np.ndarray | None = None

    @property
    def bound_arguments(self) -> tuple[np.ndarray | float, ...]:
        """The arguments that precede `K` and `c` in the constraint's class in `jn.convex`."""
        return (self.bound,) if self.a is None else (self.a, self.bound)


class ConvexCase(NamedTuple):
    """A solver-independent program in z ∈ ℂⁿ: minimize the sum of `terms`, subject to `constraints` and Az = b."""

    n: int
    terms: list[TermSpec]
    constraints: list[ConstraintSpec]
    A: np.ndarray | None = None
    b: np.ndarray | None = None

    def apply_scaling(self, f: float = 1, z: float = 1, g: float = 1) -> ConvexCase:
        """Return the equivalent case with its objective scaled by `f`, its minimizer by `z`, its constraints by `g`."""
        terms = [TermSpec(weight * f, kind, K / z, c) for weight, kind, K, c in self.terms]
        constraints = [
            ConstraintSpec(kind, K * g / z, c * g, bound * g, None if a is None else a * g / z)
            for kind, K, c, bound, a in self.constraints
        ]
        if self.A is None or self.b is None:
            return ConvexCase(self.n, terms, constraints)
        return ConvexCase(self.n, terms, constraints, self.A * g / z, self.b * g)

    def build_program(self, form: Literal["structured", "plain"]) -> jn.ConvexProgram:
        """Return the jaxnet program, built from `jn.convex` terms ("structured") or from JAX functions ("plain")."""
        return self._build_structured_program() if form == "structured" else self._build_plain_program()

    def compute_reference_optimum(self) -> float:
        """Return the optimal value from Clarabel, through cvxpy, at a tolerance of 1e-10."""
        import cvxpy as cp

        z = cp.Variable(self.n, complex=True)
        norms = {"l1": cp.norm1, "l2": cp.norm2, "max": cp.norm_inf, "disc": cp.abs, "ball": cp.norm2}
        norms |= {"squares": lambda u: cp.sum_squares(cp.hstack([cp.real(u), cp.imag(u)])), "cone": cp.norm2}
        constraints = [] if self.A is None else [self.A @ z == self.b]
        for kind, K, c, bound, a in self.constraints:
            constraints.append(norms[kind](K @ z - c) <= (bound if a is None else cp.real(a.conj() @ z) + bound))
        objective = sum(weight * norms[kind](K @ z - c) for weight, kind, K, c in self.terms)
        problem = cp.Problem(cp.Minimize(objective), constraints)
        return problem.solve("CLARABEL", tol_gap_abs=1e-11, tol_gap_rel=1e-10, tol_feas=1e-10)

    def _build_structured_program(self) -> jn.ConvexProgram:
        objective = sum(weight * _TERM_CLASSES[kind](K, c) for weight, kind, K, c in self.terms)
        constraints = [
            _CONSTRAINT_CLASSES[spec.kind](*spec.bound_arguments, spec.K, spec.c) for spec in self.constraints
        ]
        return jn.ConvexProgram(objective, self.n, constraints, self.A, self.b)

    def _build_plain_program(self) -> jn.ConvexProgram:
        data = [
            [_to_inexact_arrays(spec.weight, spec.K, spec.c) for spec in self.terms],
            [_to_inexact_arrays(spec.K, spec.c, *spec.bound_arguments) for spec in self.constraints],
        ]
        objective, constraints = _make_plain_functions(
            tuple(spec.kind for spec in self.terms), tuple(spec.kind for spec in self.constraints)
        )
        return jn.ConvexProgram(objective, self.n, constraints, self.A, self.b, data=data)


def _to_inexact_arrays(*values: ArrayLike) -> list[np.ndarray]:
    """Convert `values` to arrays, and promote integers to floats."""
    return [np.asarray(value) * 1.0 for value in values]


@functools.cache
def _make_plain_functions(
    term_kinds: tuple[TermKind, ...], constraint_kinds: tuple[ConstraintKind, ...]
) -> tuple[Callable[[jax.Array, _PlainData], jax.Array], Callable[[jax.Array, _PlainData], list[jax.Array]]]:
    """Return the objective f(z, data) and the constraints g(z, data) ≤ 0 of a plain program.

    The cache gives programs with the same kinds the same function objects, so that they can share a batch.
    """

    def evaluate_objective(z: jax.Array, data: _PlainData) -> jax.Array:
        terms = zip(term_kinds, data[0], strict=True)
        return sum(weight * _JAX_NORMS[kind](K @ z - c) for kind, (weight, K, c) in terms)

    def evaluate_constraints(z: jax.Array, data: _PlainData) -> list[jax.Array]:
        return [
            _JAX_NORMS[kind](K @ z - c) - (jnp.vdot(bound[0], z).real + bound[1] if kind == "cone" else bound[0])
            for kind, (K, c, *bound) in zip(constraint_kinds, data[1], strict=True)
        ]

    return evaluate_objective, evaluate_constraints


def make_convex_cases(seed: int = 0) -> dict[str, ConvexCase]:
    """Return the reference programs by name.

    "E1" is the small nonsmooth example of notebooks/complex_network.ipynb, and "E1b" adds a disc constraint.
    "robust" is the "MVDR" beamformer with a cone for the worst-case response in place of its equality. "FIR" is the
    minimax design of a filter with 21 complex taps.
    """
    l1_norm, ball = TermSpec(1, "l1", np.eye(2), 0), ConstraintSpec("ball", np.eye(2), 0, 0.6**0.5)
    e1 = ConvexCase(2, [l1_norm], [ball], np.array([[1, 2j]]), np.array([1 + 1j]))

    covariance, look_vector, sidelobe_vectors = generate_beamforming_data(16, seed)
    power = TermSpec(1, "squares", np.linalg.cholesky(covariance).conj().T, 0)
    sidelobes = ConstraintSpec("disc", sidelobe_vectors, 0, SIDELOBE_LIMIT)
    worst_case_response = ConstraintSpec("cone", np.eye(16), 0, -1, look_vector[0].conj())

    # The passband has 30 frequencies and a delay of 8 samples. The stopband has 130 frequencies.
    frequencies = np.pi * np.append(np.linspace(0, 0.3, 30), np.linspace(0.45, 1.85, 130))
    desired_response = np.exp(-8j * frequencies) * (np.arange(160) < 30)
    response_error = TermSpec(1, "max", np.exp(-1j * np.outer(frequencies, np.arange(21))), desired_response)

    squared_error = TermSpec(0.5, "squares", *generate_sensing_data(32, 64, seed, noise_scale=0.05))
    return {
        "E1": e1,
        "E1b": e1._replace(constraints=[ball, ConstraintSpec("disc", np.eye(2)[1:], 0, 0.5)]),
        "MVDR": ConvexCase(16, [power], [sidelobes], look_vector, np.ones(1)),
        "robust": ConvexCase(16, [power], [sidelobes, worst_case_response]),
        "basis pursuit": ConvexCase(
            128, [TermSpec(1, "l1", np.eye(128), 0)], [], *generate_sensing_data(32, 128, seed)
        ),
        "FIR": ConvexCase(21, [response_error], []),
        "lasso": ConvexCase(64, [squared_error, TermSpec(0.1, "l1", np.eye(64), 0)], []),
    }

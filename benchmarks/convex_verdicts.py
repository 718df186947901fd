"""Check the solver's verdicts on badly scaled, ill-conditioned convex programs against Clarabel and HiGHS.

A verdict is "solved", "infeasible" or "unbounded". Each program is a well-scaled original after a change of variables
and a scaling of its rows and its objective. The original has the same verdict and, up to that scaling, the same optimal
value. The reference solver solves the original, because it often fails on the transformed program.

    python -m benchmarks.convex_verdicts --count 2400 --seed 0 --size 8
"""

import argparse
import collections
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from numpy.random import Generator

import jaxnet as jn
from benchmarks.harness.config import Config, Row, SkipBenchmark
from benchmarks.harness.environment import is_installed
from benchmarks.harness.report import format_table
from benchmarks.problems.convex_programs import compute_steering_vectors, draw_complex_normal
from jaxnet import convex
from jaxnet.problems.convex.constraints import Constraint
from jaxnet.problems.convex.terms import Term, as_weighted_sum
from jaxnet.solving.result import ProgramResult

# The `data` of a program in plain functions: its objective and its inequality constraints.
type _PlainData = tuple[Term, Sequence[Constraint]]

# The verdicts that successive instances are generated to have. A family ignores those that it cannot have.
_VERDICT_CYCLE = ("solved", "solved", "infeasible", "solved", "solved", "unbounded")
_EPSILON = np.finfo(np.float64).eps


class ScaledInstance(NamedTuple):
    """A badly scaled `program`, and the well-scaled `original` that it was derived from.

    Attributes:
        objective_scale: The ratio of the optimal value of `program` to that of `original`.
        basis_condition: The condition number of the change of variables, whose rounding error perturbs the optimum.
    """

    program: jn.ConvexProgram
    original: jn.ConvexProgram
    objective_scale: float
    basis_condition: float


def draw_matrix(rng: Generator, row_count: int, column_count: int, condition: float = 1.0) -> np.ndarray:
    """Return a random matrix whose singular values decrease from 1 to 1/`condition`, geometrically or in one step."""
    rank = min(row_count, column_count)
    left, right = (np.linalg.qr(rng.normal(size=(count, rank)))[0] for count in (row_count, column_count))
    exponents = np.linspace(0, 1, rank) if rng.random() < 0.7 else np.arange(rank) >= rng.integers(1, rank)
    return (left * condition ** -(1.0 * exponents)) @ right.T


def _draw_polyhedron(rng: Generator, n: int, verdict: str) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return G and h of a random polyhedron Gx ≤ h, a point, and a ray.

    The point is feasible unless `verdict` is "infeasible", in which case the polyhedron is empty. The ray is a
    recession direction if `verdict` is "unbounded".
    """
    G, point, ray = rng.normal(size=(2 * n, n)), rng.normal(size=n), rng.normal(size=n)
    G *= -np.sign(G @ ray)[:, None] if verdict == "unbounded" else 1
    h = G @ point + rng.random(2 * n) * (rng.random(2 * n) < 0.9)
    if verdict == "infeasible":
        weights = rng.random(n + 1) + 0.1
        G[-1], h[-1] = -weights @ G[: n + 1], -weights @ h[: n + 1] - 10 ** rng.uniform(-2, 0)
    return G, h, point, ray


def _make_lp(rng: Generator, n: int, verdict: str, condition: float) -> jn.ConvexProgram:
    """Return a linear program with 2n inequalities and two equalities."""
    G, h, point, ray = _draw_polyhedron(rng, n, verdict)
    # With few nonzero multipliers, the minimizer is not unique.
    multipliers = rng.random(2 * n) * (rng.random(2 * n) < rng.uniform(0.2, 1))
    q = -ray if verdict == "unbounded" else -multipliers @ G
    A = rng.normal(size=(2, n))
    A -= np.outer(A @ ray, ray) / (ray @ ray)
    return jn.ConvexProgram(convex.Linear(q), n, convex.Box(-np.inf, h, G), A, A @ point, real=True)


def _make_standard_lp(rng: Generator, n: int, verdict: str, condition: float) -> jn.ConvexProgram:
    """Return a linear program in standard form, Ax = b and x ≥ 0. Its sparse integer data make it degenerate."""
    A = rng.integers(-3, 4, (n // 2, n)) * (rng.random((n // 2, n)) < 0.6) * 1.0
    point, q = rng.integers(0, 3, n), rng.integers(-2, 3, n // 2) @ A + rng.integers(0, 3, n)
    if verdict == "unbounded":
        A[:, 0], q[0] = -A[:, 1] - A[:, 2], -q[1] - q[2] - 1
    b = A @ point
    if verdict == "infeasible":
        A[0], b[0] = rng.integers(0, 3, n) - A[1], -b[1] - 1
    return jn.ConvexProgram(convex.Linear(q), n, convex.Box(0, np.inf), A, b, real=True)


def _make_qp(rng: Generator, n: int, verdict: str, condition: float) -> jn.ConvexProgram:
    """Return a quadratic program over a polyhedron, whose Hessian has the condition number `condition`."""
    G, h, _, ray = _draw_polyhedron(rng, n, verdict)
    factor, q = draw_matrix(rng, n, n, condition**0.5), -rng.random(2 * n) @ G
    if verdict == "unbounded":
        factor, q = factor - np.outer(factor @ ray, ray) / (ray @ ray), -ray
    objective = convex.Quadratic(factor.T @ factor) + convex.Linear(q)
    return jn.ConvexProgram(objective, n, convex.Box(-np.inf, h, G), real=True)


def _make_least_squares(rng: Generator, n: int, verdict: str, condition: float) -> jn.ConvexProgram:
    """Return an unconstrained weighted least-squares problem with 3n rows, which is always solvable."""
    weights = 10 ** rng.uniform(-1, 1, 3 * n)
    K = weights[:, None] * rng.normal(size=(3 * n, n))
    c = K @ rng.normal(size=n) + rng.choice([0, 0.1, 1]) * rng.normal(size=3 * n)
    return jn.ConvexProgram(convex.LeastSquares(K, c), n, real=True)


def _make_lasso(rng: Generator, n: int, verdict: str, condition: float) -> jn.ConvexProgram:
    """Return an underdetermined lasso, whose matrix has the condition number `condition`. It is always solvable."""
    K, c = draw_matrix(rng, n - 2, n, condition), rng.normal(size=n - 2)
    weight = abs(2 * c @ K).max() * 10 ** rng.uniform(-3, 0.2)
    return jn.ConvexProgram(convex.LeastSquares(K, c) + weight * convex.L1(np.eye(n)), n, real=True)


def _make_socp(rng: Generator, n: int, verdict: str, condition: float) -> jn.ConvexProgram:
    """Return a second-order cone program with a ball constraint and a cone constraint."""
    point, K, ball_K = rng.normal(size=n), rng.normal(size=(n - 1, n)), draw_matrix(rng, n, n, min(condition, 10))
    a, q, c, radius = rng.normal(size=n), rng.normal(size=n), rng.normal(size=n - 1), rng.uniform(0.3, 2)
    if verdict == "unbounded":
        ray = -q / np.linalg.norm(q)
        ball_K, a = ball_K - np.outer(ball_K @ ray, ray), a + (2 * np.linalg.norm(K @ ray) - a @ ray) * ray
    offset = np.linalg.norm(K @ point - c) - a @ point + rng.random()
    if verdict == "infeasible":
        offset = -a @ point - 1.01 * radius * np.linalg.norm(np.linalg.solve(ball_K.T, a))
    objective = convex.Linear(q) + 0.05 * convex.MaxNorm(rng.normal(size=(3, n)), rng.normal(size=3))
    constraints = [convex.Ball(radius, ball_K, ball_K @ point), convex.Cone(a, offset, K, c)]
    return jn.ConvexProgram(objective, n, constraints, real=True)


def _make_beamformer(rng: Generator, n: int, verdict: str, condition: float) -> jn.ConvexProgram:
    """Return a complex MVDR beamformer with sidelobe and norm constraints. It is never unbounded.

    The interference-to-noise ratio is `condition`, up to 70 dB.
    """
    interferers = compute_steering_vectors(n, rng.uniform(0.3, 1, 2) * [-1, 1]).conj().T * min(condition, 1e7) ** 0.5
    snapshots = interferers @ draw_complex_normal(rng, 2, 4 * n) + draw_complex_normal(rng, n, 4 * n)
    sidelobes = convex.Disc(
        rng.uniform(0.15, 0.4), compute_steering_vectors(n, np.outer([-1, 1], np.linspace(4 / n, 1, n // 2)))
    )
    ball = convex.Ball((0.9 if verdict == "infeasible" else rng.uniform(1.2, 3)) / n**0.5, np.eye(n) + 0j)
    power = convex.Quadratic(snapshots @ snapshots.conj().T / (4 * n))
    return jn.ConvexProgram(power, n, [sidelobes, ball], compute_steering_vectors(n, [0]), [1 + 0j])


def _make_basis_pursuit(rng: Generator, n: int, verdict: str, condition: float) -> jn.ConvexProgram:
    """Return a complex basis pursuit. It may have a duplicate row, which is inconsistent for "infeasible"."""
    A, signal = draw_complex_normal(rng, n // 2, n), draw_complex_normal(rng, n) * (np.arange(n) < 2)
    A[-1] = A[0] if verdict == "infeasible" or rng.random() < 0.3 else A[-1]
    b = A @ signal + (verdict == "infeasible") * 0.01 * np.eye(n // 2)[0]
    return jn.ConvexProgram(convex.L1(np.eye(n) + 0j), n, A=A, b=b)


# Each function takes a generator, the number of variables, the intended verdict and the condition number of the data.
FAMILIES: dict[str, Callable[[Generator, int, str, float], jn.ConvexProgram]] = {
    "LP": _make_lp,
    "sparse LP": _make_standard_lp,
    "QP": _make_qp,
    "least squares": _make_least_squares,
    "lasso": _make_lasso,
    "SOCP": _make_socp,
    "beamformer": _make_beamformer,
    "basis pursuit": _make_basis_pursuit,
}


def generate_instance(family: str, size: int, seed: int, index: int) -> ScaledInstance:
    """Generate instance `index` of `family` with `size` variables.

    Its condition number is up to 1e12, in either its data or its change of variables. Its rows, columns and objective
    are scaled by up to 1e±8.
    """
    rng = np.random.default_rng([seed, index, list(FAMILIES).index(family)])
    condition, max_log_scale = 10.0 ** rng.choice([0, 2, 4, 6, 8, 10, 12]), rng.choice([0, 2, 4, 8, 8])
    has_ill_conditioned_data = family in ("QP", "lasso", "beamformer") and rng.random() < 0.5
    basis_condition = 1.0 if has_ill_conditioned_data or family == "sparse LP" else condition
    verdict = _VERDICT_CYCLE[index % len(_VERDICT_CYCLE)]
    original = FAMILIES[family](rng, size, verdict, condition if has_ill_conditioned_data else 1.0)

    def draw_scales(*shape: int) -> np.ndarray:
        """Return log-uniform factors between 10^−max_log_scale and 10^max_log_scale."""
        return 10 ** rng.uniform(-max_log_scale, max_log_scale, shape)

    # A quadratic term has the square of the basis's condition number.
    has_quadratic = any(isinstance(term, convex.Quadratic) for term in original.terms)
    mixing_matrix = draw_matrix(rng, size, size, basis_condition ** (0.5 if has_quadratic else 1))
    column_scales, objective_scale = draw_scales(size), float(draw_scales())
    basis = (mixing_matrix if basis_condition > 1 else np.eye(size)) * column_scales

    def transform_term(term: Term) -> Term:
        """Return `term` as a function of y, where the original variable is `basis @ y`."""
        if isinstance(term, convex.Linear):
            return convex.Linear(term.q @ basis)
        if isinstance(term, convex.Quadratic):
            P = basis.T @ term.P @ basis
            return convex.Quadratic((P + P.conj().T) / 2)
        return type(term)(term.K @ basis, term.c)

    def transform_constraint(constraint: Constraint) -> Constraint:
        """Return `constraint` as a function of y, where the original variable is `basis @ y`, with its rows scaled."""
        if constraint.K is None:
            return convex.Box(constraint.low / column_scales, constraint.high / column_scales)
        scale = draw_scales(len(constraint.K)) if constraint.is_separable else draw_scales()
        K = np.reshape(scale, (-1, 1)) * constraint.K @ basis
        if isinstance(constraint, convex.Box):
            return convex.Box(scale * constraint.low, scale * constraint.high, K)
        if isinstance(constraint, convex.Cone):
            return convex.Cone(scale * constraint.a @ basis, scale * constraint.offset, K, scale * constraint.c)
        return type(constraint)(scale * constraint.radius, K, scale * constraint.c)

    weighted_sum = as_weighted_sum(original.f)
    summands = [
        objective_scale * weight * transform_term(term)
        for term, weight in zip(weighted_sum.terms, weighted_sum.weights, strict=True)
    ]
    constraints, equalities = list(map(transform_constraint, original.inequalities)), ()
    if original.A is not None:
        scales = draw_scales(len(original.A))
        equalities = scales[:, None] * (original.A @ basis), scales * original.b
    objective = sum(summands[1:], summands[0])
    program = jn.ConvexProgram(objective, size, constraints, *equalities, real=original.space.is_real)
    return ScaledInstance(program, original, objective_scale, basis_condition)


def solve_reference(program: jn.ConvexProgram) -> tuple[str, float]:
    """Return the verdict and the optimal value from HiGHS for a linear program, and from Clarabel for any other.

    The verdict is "unknown" if the reference solver fails.
    """
    import cvxpy as cp

    z = cp.Variable(program.n, complex=not program.space.is_real)
    embedded = z if program.space.is_real else cp.hstack([cp.real(z), cp.imag(z)])

    def to_cvxpy(component: Term | Constraint) -> cp.Expression | cp.Constraint:
        """Translate a term or a constraint to its cvxpy equivalent in the variable `z`."""
        if isinstance(component, convex.Linear):
            return component.q @ z
        if isinstance(component, convex.Quadratic):
            eigenvalues, eigenvectors = np.linalg.eigh(
                component.P if program.space.is_real else convex.embed_matrix(component.P)
            )
            return cp.sum_squares((eigenvectors * np.sqrt(eigenvalues * (eigenvalues > 1e-14))).T @ embedded)
        residual = (z if component.K is None else component.K @ z) - component.c
        if isinstance(component, convex.Box):
            return residual <= component.high if np.isfinite(component.high).all() else residual >= component.low
        if isinstance(component, convex.Cone):
            return cp.norm2(residual) <= component.a @ z + component.offset
        if isinstance(component, convex.Ball | convex.Disc):
            return (cp.abs(residual) if component.is_separable else cp.norm2(residual)) <= component.radius
        norms = {convex.LeastSquares: cp.sum_squares, convex.L1: cp.norm1, convex.MaxNorm: cp.norm_inf}
        return norms[type(component)](residual)

    weighted_sum = as_weighted_sum(program.f)
    objective = sum(
        float(weight) * to_cvxpy(term) for term, weight in zip(weighted_sum.terms, weighted_sum.weights, strict=True)
    )
    constraints = [*map(to_cvxpy, program.inequalities), *([] if program.A is None else [program.A @ z == program.b])]
    problem = cp.Problem(cp.Minimize(objective), constraints)
    is_linear = all(
        isinstance(component, convex.Linear | convex.Box) for component in (*weighted_sum.terms, *program.inequalities)
    )
    with warnings.catch_warnings(action="ignore"):
        try:
            if is_linear:
                problem.solve("HIGHS", presolve="off")
            else:
                problem.solve("CLARABEL")
        except cp.SolverError:
            return "unknown", np.nan
    verdicts = {"optimal": "solved", "infeasible": "infeasible", "unbounded": "unbounded"}
    if problem.status == "optimal" and abs(problem.value) > 1e10:  # Clarabel can report an unbounded QP as solved
        return "unknown", np.nan
    return verdicts.get(problem.status, "unknown"), problem.value


def _evaluate_objective(z: jax.Array, data: _PlainData) -> jax.Array:
    objective, _ = data
    return objective(z)


def _evaluate_constraints(z: jax.Array, data: _PlainData) -> list[jax.Array]:
    _, constraints = data
    return [constraint(z) for constraint in constraints]


def convert_to_functions(program: jn.ConvexProgram) -> jn.ConvexProgram:
    """Return `program` with its terms and constraints wrapped in plain functions, which are opaque to the solver."""
    inequalities = _evaluate_constraints if program.inequalities else None
    data, real = (program.f, program.inequalities), program.space.is_real
    return jn.ConvexProgram(_evaluate_objective, program.n, inequalities, program.A, program.b, real=real, data=data)


def classify_result(instance: ScaledInstance, reference: tuple[str, float], result: ProgramResult) -> str:
    """Return "correct", "false" or "undecided", by comparing `result` with the `reference` verdict and optimal value.

    A "solved" verdict is correct only if the value matches, and the solution satisfies the constraints of
    `instance.program`.
    """
    expected, optimum = reference
    verdict = result.verdict.replace("inconsistent", "infeasible")
    if verdict == "unconverged":
        return "undecided"
    if verdict != expected or verdict != "solved":
        return "correct" if verdict == expected else "false"
    # The transformed program has rounded data, and its evaluation loses digits to cancellation.
    tolerance = (1e-6 if result.settings["dtype"] == "float64" else 2e-4) + 100 * _EPSILON * instance.basis_condition
    error = abs(result.value / instance.objective_scale - optimum) / max(abs(optimum), 1)
    violation = _compute_relative_violation(instance.program, result.solution)
    return "correct" if max(error, violation) <= tolerance else "false"


def _compute_relative_violation(program: jn.ConvexProgram, z: np.ndarray) -> float:
    """Return the largest constraint violation at `z`, relative to the magnitude of the summands in its row."""
    violations = [0.0]
    if program.A is not None:
        violations += list(abs(program.A @ z - program.b) / (abs(program.A) @ abs(z) + abs(program.b) + 1e-300))
    for component in program.inequalities:
        K = np.eye(program.n) if component.K is None else component.K
        residual, scale = K @ z - component.c, abs(K) @ abs(z) + abs(component.c) + 1e-300
        if isinstance(component, convex.Box):
            violations += list(np.maximum(component.low - residual, residual - component.high) / scale)
        elif isinstance(component, convex.Disc):
            violations += list((abs(residual) - component.radius) / scale)
        else:
            bound = component.radius if isinstance(component, convex.Ball) else component.a @ z + component.offset
            violations.append((np.linalg.norm(residual) - bound) / np.linalg.norm(scale))
    return max(violations)


def measure_family(
    family: str, instance_count: int, size: int, seed: int, is_plain: bool = False, dtype: str = "float64"
) -> Row:
    """Solve `instance_count` programs of `family` with `size` variables, and count the outcomes.

    With `is_plain`, the solver receives them as plain functions. "solved" and "certified" count the correct verdicts on
    the solvable and the unsolvable programs, and "polished" the solved ones that needed more than a projection.
    """
    instances = [generate_instance(family, size, seed, index) for index in range(instance_count)]
    programs = [convert_to_functions(instance.program) if is_plain else instance.program for instance in instances]
    counts: collections.Counter[str] = collections.Counter()
    for instance, result in zip(instances, jn.solve(programs, dtype=dtype), strict=True):
        if (reference := solve_reference(instance.original))[0] == "unknown":
            counts["no reference"] += 1
            continue
        outcome, is_solvable = classify_result(instance, reference, result), reference[0] == "solved"
        counts["solvable" if is_solvable else "unsolvable"] += 1
        counts["solved" if is_solvable else "certified"] += outcome == "correct"
        counts["polished"] += is_solvable and outcome == "correct" and result.refinement not in (None, "projection")
        counts["false verdicts"] += outcome == "false"
    columns = ("solvable", "solved", "polished", "unsolvable", "certified", "false verdicts", "no reference")
    return {"family": family, **{column: counts[column] for column in columns}}


def measure_all_families(config: Config) -> Iterator[Row]:
    """Check 300 programs of each family in 8 variables, with condition numbers up to 1e12 and scales up to 1e±8."""
    if config.is_quick or not is_installed("cvxpy"):
        raise SkipBenchmark("requires cvxpy, and is not supported with --quick")
    for family in FAMILIES:
        yield measure_family(family, 300, 8, seed=0)


def main(arguments: Sequence[str] | None = None) -> int:
    """Print the counts for each family and their total. Return the exit status, which is 1 if a verdict is false."""
    parser = argparse.ArgumentParser("python -m benchmarks.convex_verdicts", description=__doc__.partition("\n")[0])
    parser.add_argument("--count", type=int, default=2400, help="the number of programs, over all families")
    parser.add_argument("--size", type=int, default=8, help="the number of variables, at least 6")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dtype", default="float64", choices=["float32", "float64"])
    parser.add_argument("--plain", action="store_true", help="pass the programs as plain functions")
    options = parser.parse_args(arguments)
    instance_count = options.count // len(FAMILIES)
    rows = [
        measure_family(family, instance_count, options.size, options.seed, options.plain, options.dtype)
        for family in FAMILIES
    ]
    total = {column: "all" if column == "family" else sum(row[column] for row in rows) for column in rows[0]}
    print(format_table([*rows, total]))
    return int(total["false verdicts"] > 0)


if __name__ == "__main__":
    sys.exit(main())

"""`ConvexProgram`, a convex problem over complex variables, and its encoding on neurons."""

import functools
from collections.abc import Hashable, Sequence
from typing import ClassVar, NoReturn

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Inexact, PyTree, Scalar
from numpy.typing import ArrayLike

from jaxnet.backend.precision import use_float64
from jaxnet.backend.tracing import filter_jit
from jaxnet.core.arrays import AnyArray, as_finite_array, cast_floats, is_traced
from jaxnet.core.labels import check_no_labels_or_mask
from jaxnet.core.problem import Encoding, Problem, ProblemLabel
from jaxnet.core.user_functions import infer_result_shape
from jaxnet.problems.convex.affine_subspace import AffineSubspace
from jaxnet.problems.convex.constraints import Constraint
from jaxnet.problems.convex.embedding import VariableSpace
from jaxnet.problems.convex.linalg import Vector
from jaxnet.problems.convex.subgradients import evaluate_with_subgradient
from jaxnet.problems.convex.terms import AffineComposition, Point, ProgramFunction, SmoothTerm, Term, WeightedSum
from jaxnet.validation import InputError, as_count

_STRUCTURED_TYPES = (AffineComposition, SmoothTerm)
_DOUBLE_DTYPE, _SINGLE_DTYPES = np.dtype(np.float64), (np.dtype(np.float32), np.dtype(np.complex64))
_validated_signatures: set[Hashable] = set()  # plain functions with their argument shapes, so a batch is checked once


class ConvexProgram(Problem):
    """The problem of minimizing f(z) over z in ℂⁿ, subject to g(z) ≤ 0 and Az = b.

    Args:
        f: A convex JAX function of z with a real value, or a sum of terms from `jn.convex`.
        n: The number of variables.
        inequalities: A convex JAX function g with real values, a constraint from `jn.convex`, or a list of these.
        A: The matrix of the complex equalities, of shape `(m, n)`. Its rows may be dependent.
        b: Their right-hand side: a scalar, or a vector of shape `(m,)`.
        real_A: The matrix of the equalities Re(real_A·z) = real_b. For an imaginary part, multiply the row by −i.
        real_b: Their real right-hand side.
        real: True if all variables are real, or the indices of those that are.
        data: Arrays that plain functions receive as a second argument, so that one compilation serves many programs.
        name: The name that results and plots show.
    """

    dtype: ClassVar[type[np.floating]] = np.float64
    is_convex_program: ClassVar[bool] = True

    f: ProgramFunction
    inequalities: tuple[ProgramFunction, ...]
    A: AnyArray | None
    b: AnyArray | None
    real_A: AnyArray | None
    real_b: AnyArray | None
    data: PyTree
    space: VariableSpace = eqx.field(static=True)
    equality_epsilon: float = eqx.field(static=True)  # the machine epsilon of the dtype in which A and b were passed
    _label: ProblemLabel = eqx.field(static=True)

    def __init__(
        self,
        f: ProgramFunction,
        n: int,
        inequalities: ProgramFunction | list[ProgramFunction] | tuple[ProgramFunction, ...] | None = None,
        A: ArrayLike | None = None,
        b: ArrayLike | None = None,
        *,
        real_A: ArrayLike | None = None,
        real_b: ArrayLike | None = None,
        real: bool | Sequence[int] = False,
        data: PyTree = None,
        name: str = "ConvexProgram",
    ) -> None:
        n = as_count("n", n)
        self.f, self.space, self._label = f, _build_space(n, real), ProblemLabel(name)
        entries = inequalities if isinstance(inequalities, list | tuple) else [inequalities]
        self.inequalities = tuple(g for g in entries if g is not None)
        self.A, self.b = _validate_equalities("", A, b, n)
        self.real_A, self.real_b = _validate_equalities("real_", real_A, real_b, n)
        is_float32 = any(getattr(x, "dtype", _DOUBLE_DTYPE) in _SINGLE_DTYPES for x in (A, b, real_A, real_b))
        self.equality_epsilon = float(np.finfo(np.float32 if is_float32 else np.float64).eps)
        self.data = None if data is None else jax.tree.map(_copy_data_leaf, data)
        if isinstance(f, Constraint):
            raise InputError(f"`f` must be a function or a term, but is a {type(f).__name__}. Use `inequalities`.")
        for argument, functions in (("f", self.terms), ("inequalities", self.inequalities)):
            for function in functions:
                if isinstance(function, _STRUCTURED_TYPES):
                    function.check_compatible(n)
                elif not is_traced(function, self.data):
                    self._check_plain_function(argument, function)

    def __repr__(self) -> str:
        kind = "real" if self.space.is_real else "mixed" if self.space.real_indices else "complex"
        return f"ConvexProgram({self.name!r}, {self.n} {kind} variable{'s' * (self.n > 1)})"

    @property
    def n(self) -> int:
        return self.space.n

    @property
    def neuron_count(self) -> int:
        return self.space.size

    @property
    def terms(self) -> tuple[ProgramFunction, ...]:
        return self.f.terms if isinstance(self.f, WeightedSum) else (self.f,)

    @property
    def is_structured(self) -> bool:
        """Whether the program consists only of terms and constraints from `jn.convex`, with no plain function."""
        has_structured_objective = all(isinstance(term, _STRUCTURED_TYPES) for term in self.terms)
        return has_structured_objective and all(isinstance(g, Constraint) for g in self.inequalities)

    def compute_objective(self, z: Point) -> Scalar:
        weights = self.f.weights if isinstance(self.f, WeightedSum) else (1,)
        values = [weight * self._call_function(term, z) for term, weight in zip(self.terms, weights, strict=True)]
        return jnp.reshape(sum(values[1:], values[0]), ())

    def constraints(self, z: Point) -> Float[Array, " count"]:
        """Return g(z), with the values of all inequalities concatenated into one vector."""
        return jnp.concatenate([jnp.zeros(0, z.real.dtype), *(self._call_function(g, z) for g in self.inequalities)])

    def equalities(self) -> tuple[Float[Array, "m size"], Float[Array, " m"]]:
        """Return all equalities as one real matrix that acts on x = φ(z), and its right-hand side."""
        matrices, offsets = [jnp.zeros((0, self.space.size))], [jnp.zeros(0)]
        for A, b, part_count in ((self.A, self.b, 2), (self.real_A, self.real_b, 1)):
            if A is not None and b is not None:
                matrix, offset = self.space.embed_affine_map(A, b)
                matrices.append(jnp.asarray(matrix[:part_count].reshape(-1, self.space.size)))
                offsets.append(jnp.asarray(offset[:part_count].ravel()))
        return jnp.concatenate(matrices), jnp.concatenate(offsets)

    def measure(self, z: Point) -> tuple[Scalar, Scalar]:
        """Return f(z) and the largest constraint violation at the single point `z`. JAX can trace this method."""
        violations = [jnp.zeros(1, z.real.dtype), self.constraints(z)]
        violations += [] if self.A is None or self.b is None else [abs(self.A @ z - self.b)]
        violations += [] if self.real_A is None or self.real_b is None else [abs((self.real_A @ z).real - self.real_b)]
        return self.compute_objective(z), jnp.concatenate(violations).max()

    def evaluate(self, solutions: ArrayLike) -> Float[np.ndarray, "..."]:
        """Return f in float64 at each point of `solutions`, of shape `(..., n)`, whether or not it is feasible."""
        return self._measure_in_float64(solutions)[0]

    def violation(self, solutions: ArrayLike) -> Float[np.ndarray, "..."]:
        """Return max(0, g(z), |Az − b|) in float64 at each point of `solutions`, of shape `(..., n)`."""
        return self._measure_in_float64(solutions)[1]

    def as_points(self, name: str, points: object) -> Inexact[AnyArray, "... n"]:
        """Validate the argument `name` as one point z or a batch of them, and convert it to double precision."""
        z = as_finite_array(name, points, 2)
        if z.shape[-1:] != (self.n,) or not z.size:
            raise InputError(f"`{name}` must be a point with {self.n} entries or a batch, but has shape {z.shape}.")
        if z.imag[..., list(self.space.real_indices)].any():
            raise InputError(f"`{name}` must be real at the indices of the real variables, but is {z}.")
        return z.real if self.space.is_real else z.astype(complex)

    def get_convergence_tolerance(self, cost: float) -> float:
        """Return how far a solved value may exceed the minimum `cost`, since solvers stop at a relative accuracy."""
        return max(1e-5 * abs(cost), 1e-9)

    def get_max_tolerance(self, cost: float) -> float:
        return 1e-5 * abs(cost) or self.get_convergence_tolerance(cost)

    def encode(self) -> ProgramEncoding:
        return ProgramEncoding(self, AffineSubspace.from_equalities(*self.equalities(), self.equality_epsilon))

    def repair(self, outputs: np.ndarray) -> NoReturn:
        raise InputError("`repair` is not defined for a ConvexProgram.")

    def _measure_in_float64(self, solutions: ArrayLike) -> list[np.ndarray]:
        """Return the objective values and the violations of `solutions`, as host arrays."""
        shape = np.shape(solutions)
        points = self.as_points("solutions", np.reshape(solutions, (-1, *shape[-1:])))
        with use_float64():
            results = _measure_batch(cast_floats(self, np.float64), points)
        return [np.asarray(result).reshape(shape[:-1])[()] for result in results]

    def _bind_data(self, function: ProgramFunction) -> ProgramFunction:
        """Return `function` as a function of z alone. Only plain functions take `data`."""
        if self.data is None or isinstance(function, Term | Constraint):
            return function
        return lambda z: function(z, self.data)

    def _call_function(self, function: ProgramFunction, z: Point) -> Float[Array, " count"]:
        """Return the values of a term, a constraint or a plain function at `z`, as a real vector."""
        return _call_and_flatten(self._bind_data(function), z).real.astype(z.real.dtype)

    def _check_plain_function(self, name: str, function: object) -> None:
        """Raise an `InputError` unless `function`, from the argument `name`, is traceable and returns real numbers."""
        if not callable(function):
            raise InputError(f"`{name}` must be a function of z or come from `jn.convex`, but is {function!r:.60}.")
        leaves, structure = jax.tree.flatten((function, self.data))
        shapes = tuple((leaf.shape, leaf.dtype) if eqx.is_array(leaf) else id(leaf) for leaf in leaves)
        signature = (name, self.space, structure, shapes, getattr(function, "__code__", None))
        if signature in _validated_signatures:
            return
        points = self.space.unembed(np.random.default_rng(0).normal(size=(3, self.space.size)))
        expected_arguments = f"a vector z with {self.n} entries" + ("" if self.data is None else ", and `data`")
        flat_function = functools.partial(_call_and_flatten, self._bind_data(function))
        value = infer_result_shape(name, flat_function, np.asarray(points[0]), expected_arguments)
        if name == "f" and value.size != 1:
            raise InputError(f"`f` must return one real number, but returns {value.size}. Take their sum or maximum.")
        if value.dtype.kind == "b":
            raise InputError(f"`{name}` must return numbers, but returns booleans. Write g(z) ≤ h as `g(z) - h`.")
        if value.dtype.kind == "c":
            with use_float64():
                values = np.asarray(filter_jit(jax.vmap(flat_function))(points))
            imaginary, real = abs(values.imag), abs(values.real)
            if (imaginary.max(0) > 1e-5 * real.max(0)).any():
                example, hint = values.flat[imaginary.argmax()], "Use `abs`, `.real`, or `jnp.vdot`, which conjugates."
                raise InputError(f"`{name}` must return real values, but returned {example:.3g}. {hint}")
        if len(_validated_signatures) > 1000:
            _validated_signatures.clear()
        _validated_signatures.add(signature)


class ProgramEncoding(Encoding):
    """A network's `data` for a convex program: one neuron per entry of x = φ(z), and the `subspace` Az = b."""

    program: ConvexProgram
    subspace: AffineSubspace

    @property
    def neurons(self) -> tuple[int, ...]:
        return (self.program.space.size,)

    def decode(self, x: Vector) -> Point:
        return jnp.asarray(self.program.space.unembed(x))

    def compute_cost(self, solution: Point) -> Scalar:
        return self.program.compute_objective(solution)

    def is_unambiguous(self, rounded: Vector) -> Bool[Array, ""]:
        return jnp.asarray(False)

    def linearize_objective(self, x: Vector) -> tuple[Scalar, Vector]:
        """Return f at `x`, and a subgradient γ of f."""
        return evaluate_with_subgradient(lambda x: self.program.compute_objective(self.decode(x)), x)

    def linearize_violation(self, x: Vector) -> tuple[Float[Array, " count"], Vector]:
        """Return g at `x`, or [−1] if there are no inequalities, and a subgradient ξ of D = Σ max(0, g)."""
        if not self.program.inequalities:
            return -jnp.ones(1, x.dtype), jnp.zeros_like(x)
        return evaluate_with_subgradient(lambda x: self.program.constraints(self.decode(x)), x, lambda g: g > 0)


@filter_jit
def _measure_batch(program: ConvexProgram, points: Inexact[AnyArray, "count n"]) -> tuple[Array, Array]:
    return jax.vmap(program.measure)(jnp.asarray(points))


def _call_and_flatten(function: ProgramFunction, z: AnyArray) -> Inexact[Array, " count"]:
    """Return `function(z)` as one vector, whether it is a scalar, an array or a list of those."""
    values = [jnp.ravel(value) for value in jax.tree.leaves(function(z))]
    return jnp.concatenate(values) if values else jnp.zeros(0)


def _copy_data_leaf(leaf: object) -> object:
    """Copy a leaf of `data`, so that later writes cannot change the program. Floats become double precision."""
    check_no_labels_or_mask("data", leaf)
    if isinstance(leaf, float | complex) or (eqx.is_inexact_array(leaf) and not is_traced(leaf)):
        return np.array(leaf, np.result_type(np.asarray(leaf).dtype, np.float64))
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf


def _build_space(n: int, real: bool | Sequence[int]) -> VariableSpace:
    """Validate the argument `real` and return the space of `n` variables. Negative indices count from the end."""
    if isinstance(real, bool | np.bool_):
        return VariableSpace(n, tuple(range(n)) if real else ())
    indices = np.ravel(real)
    if indices.size and (indices.dtype.kind not in "iu" or (abs(indices + 0.5) > n).any()):
        raise InputError(f"`real` must be True, False, or indices from 0 to {n - 1}, but is {real!r:.60}.")
    return VariableSpace(n, tuple(np.unique(indices % n).astype(int).tolist()))


def _validate_equalities(prefix: str, A: object, b: object, n: int) -> tuple[AnyArray | None, AnyArray | None]:
    """Return the arguments `{prefix}A` and `{prefix}b` with shapes `(m, n)` and `(m,)`, or None twice if m is 0."""
    if A is None and b is None:
        return None, None
    if A is None or b is None:
        raise InputError(f"`{prefix}A` and `{prefix}b` must be passed together, but one of them is None.")
    matrix, rhs = as_finite_array(f"{prefix}A", A, 2), as_finite_array(f"{prefix}b", b, 1, real=bool(prefix))
    if matrix.shape[-1:] != (n,):
        raise InputError(f"`{prefix}A` must have {n} columns, one for each variable, but has shape {matrix.shape}.")
    matrix = matrix.reshape(-1, n)
    if rhs.shape not in ((), (m := len(matrix),)):
        raise InputError(f"`{prefix}b` must have {m} entries, one per row of `{prefix}A`, but has shape {rhs.shape}.")
    zeros: np.ndarray = np.zeros(m)
    return (matrix, rhs + zeros) if m else (None, None)

"""Objective terms whose structure a solver can exploit. They are callable, and support `+` and scalar `*`."""

import abc
from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Inexact, PyTree, Scalar, ScalarLike
from numpy.typing import ArrayLike

from jaxnet.backend.precision import get_matmul_precision
from jaxnet.core.arrays import AnyArray, as_finite_array, get_namespace, is_traced, prepend_axes
from jaxnet.problems.convex.embedding import VariableSpace, embed_matrix
from jaxnet.problems.convex.linalg import compute_norm, compute_safe_sqrt
from jaxnet.validation import InputError

Point = Inexact[Array, " n"]
RowParts = Float[Array, "parts m"]  # the real part of Kz − c, and its imaginary part if it has one
QuadraticForm = tuple[AnyArray | None, AnyArray]  # Q and q of ½xᵀQx + qᵀx, where None stands for Q = 0
type ProgramFunction = Callable[..., PyTree]  # a term, a constraint, or a plain function that returns arrays


class ProgramPart(eqx.Module):
    """The base of terms and constraints. It omits Equinox's attribute hook, which slows building and solving."""

    if not TYPE_CHECKING:
        __getattribute__ = object.__getattribute__


class AffineComposition(ProgramPart):
    """A function of Kz − c. A `K` of None is the identity."""

    is_separable: ClassVar[bool] = False  # whether it acts on each row independently, so rows may be scaled separately

    K: AnyArray | None
    c: AnyArray

    def __init__(self, K: ArrayLike | None = None, c: ArrayLike = 0.0) -> None:
        matrix = None if K is None else as_finite_array("K", K, max_ndim=2)
        self.K = matrix if matrix is None or matrix.ndim == 2 else matrix.reshape(1, -1)
        self.c = as_finite_array("c", c, max_ndim=1)

    def __init_subclass__(cls, init: bool = True) -> None:
        """Accept the class keyword `init=False`, which tells type checkers that a subclass inherits `__init__`."""
        super().__init_subclass__()

    def check_compatible(self, n: int) -> None:
        """Raise an `InputError` unless the fields are valid for a program with `n` variables."""
        name = type(self).__name__
        if self.K is not None and (self.K.shape[1] != n or not len(self.K)):
            raise InputError(f"`{name}.K` must have {n} columns and at least one row, but has shape {self.K.shape}.")
        m = n if self.K is None else len(self.K)
        for field, value in vars(self).items():
            if field in ("c", "radius", "low", "high") and value.shape not in ((), (m,)):
                raise InputError(f"`{name}.{field}` must be a scalar or have {m} entries, but has shape {value.shape}.")

    def apply_affine_map(self, z: Point) -> Inexact[Array, " m"]:
        """Return Kz − c."""
        z = jnp.asarray(z)
        return (z if self.K is None else jnp.matmul(self.K, z, precision=get_matmul_precision())) - self.c

    def compute_squared_norm(self, z: Point) -> Scalar:
        """Return ‖Kz − c‖²."""
        u = self.apply_affine_map(z)
        return (u.real**2 + u.imag**2).sum()

    def embed_affine_map(self, space: VariableSpace) -> tuple[AnyArray, AnyArray]:
        """Return the real matrix `(parts, m, size)` and offset `(parts, m)` that map x to this function's rows."""
        return space.embed_affine_map(jnp.eye(space.n) if self.K is None else self.K, self.c)


class Term(ProgramPart):
    """A summand of an objective. Arithmetic with terms, plain functions and scalars returns a `WeightedSum`."""

    __array_ufunc__: ClassVar[None] = None  # makes NumPy scalars defer to `__rmul__` and `__radd__`

    @abc.abstractmethod
    def __call__(self, z: Point) -> Scalar: ...

    def __add__(self, other: ProgramFunction | ScalarLike) -> WeightedSum:
        left, right = as_weighted_sum(self), as_weighted_sum(other)
        return WeightedSum(left.terms + right.terms, left.weights + right.weights)

    def __mul__(self, factor: ScalarLike) -> WeightedSum:
        total, scale = as_weighted_sum(self), as_finite_array("A term's weight", factor, max_ndim=0, real=True)
        if not is_traced(scale) and scale < 0 and any(isinstance(term, AffineComposition) for term in total.terms):
            raise InputError(f"The weight of a norm must be nonnegative, but is {scale}, so the sum is not convex.")
        return WeightedSum(total.terms, tuple(get_namespace(w, scale).asarray(w * scale) for w in total.weights))

    def __truediv__(self, divisor: ScalarLike) -> WeightedSum:
        return self * (1 / divisor)

    def __neg__(self) -> WeightedSum:
        return self * -1

    def __sub__(self, other: ProgramFunction | ScalarLike) -> WeightedSum:
        return self + -as_weighted_sum(other)

    __radd__, __rmul__ = __add__, __mul__


class WeightedSum(Term):
    """The sum Σ weights[i]·terms[i](z)."""

    terms: tuple[ProgramFunction, ...]
    weights: tuple[AnyArray, ...]

    def __call__(self, z: Point) -> Scalar:
        return jnp.asarray(sum(weight * term(z) for term, weight in zip(self.terms, self.weights, strict=True)))


def as_weighted_sum(value: ProgramFunction | ScalarLike) -> WeightedSum:
    """Convert a term, a plain function or a real scalar to a `WeightedSum`."""
    if isinstance(value, WeightedSum):
        return value
    if callable(value):
        return WeightedSum((value,), (np.ones(()),))
    return WeightedSum((Constant(),), (as_finite_array("A constant added to a term", value, max_ndim=0, real=True),))


class SmoothTerm(Term):
    """A term that is a polynomial of degree at most 2."""

    @abc.abstractmethod
    def to_quadratic_form(self, space: VariableSpace) -> QuadraticForm:
        """Return the Q and q for which this term is ½xᵀQx + qᵀx plus a constant."""

    def check_compatible(self, n: int) -> None:
        """Raise an `InputError` unless every axis of every field has length `n`, the number of variables."""
        for field, value in vars(self).items():
            if set(value.shape) != {n}:
                name = f"{type(self).__name__}.{field}"
                raise InputError(f"`{name}` must have axes of length n = {n}, but has shape {value.shape}.")


class Constant(SmoothTerm):
    """The constant 1. Its weight in a `WeightedSum` is the constant's value."""

    def __call__(self, z: Point) -> Scalar:
        return jnp.ones((), jnp.asarray(z).real.dtype)

    def to_quadratic_form(self, space: VariableSpace) -> QuadraticForm:
        return None, jnp.zeros(space.size)


class Linear(SmoothTerm):
    """The linear term Re(qᴴz), for real or complex coefficients `q` of shape `(n,)`."""

    q: AnyArray

    def __init__(self, q: ArrayLike) -> None:
        self.q = as_finite_array("q", q, max_ndim=1)

    def __call__(self, z: Point) -> Scalar:
        return (self.q.conj() * jnp.asarray(z)).real.sum()

    def to_quadratic_form(self, space: VariableSpace) -> QuadraticForm:
        return None, jnp.asarray(space.embed(self.q))


class Quadratic(SmoothTerm):
    """The quadratic term zᴴPz, for a Hermitian positive semidefinite matrix `P` of shape `(n, n)`."""

    P: AnyArray

    def __init__(self, P: ArrayLike) -> None:
        self.P = matrix = as_finite_array("P", P, max_ndim=2)
        if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
            raise InputError(f"`P` must be a square matrix, but has shape {matrix.shape}.")
        if matrix.dtype.kind != "c" or is_traced(matrix):
            return
        difference = matrix - matrix.conj().T
        # A test of the Frobenius norms is sufficient, and avoids computing the moduli.
        if np.vdot(difference, difference).real < 1e-10 * np.vdot(matrix, matrix).real / max(matrix.size, 1):
            return
        if matrix.imag.any() and (asymmetry := abs(difference).max()) > 1e-5 * abs(matrix).max():
            hint = "Use `X @ X.conj().T` instead of `X @ X.T`."
            raise InputError(f"`P` must be Hermitian for zᴴPz to be real, but max|P − Pᴴ| is {asymmetry:.3g}. {hint}")

    def __call__(self, z: Point) -> Scalar:
        z = jnp.asarray(z)
        return (z.conj() * jnp.matmul(self.P, z, precision=get_matmul_precision())).real.sum()

    def to_quadratic_form(self, space: VariableSpace) -> QuadraticForm:
        real_matrix = space.select_columns(space.select_columns(embed_matrix(self.P)).T)
        return jnp.asarray(real_matrix + real_matrix.T), jnp.zeros(space.size)


class LeastSquares(AffineComposition, SmoothTerm, init=False):
    """The squared Euclidean norm ‖Kz − c‖².

    `K` is a matrix of shape `(m, n)`, or None for the identity. `c` is a scalar, or a vector of shape `(m,)`.
    """

    def __call__(self, z: Point) -> Scalar:
        return self.compute_squared_norm(z)

    def to_quadratic_form(self, space: VariableSpace) -> QuadraticForm:
        matrix, offset = self.embed_affine_map(space)
        matrix = matrix.reshape(-1, space.size)
        return 2 * matrix.T @ matrix, -2 * offset.ravel() @ matrix


class Norm(AffineComposition, Term, init=False):
    """A nonsmooth norm of Kz − c, with a proximal operator."""

    @abc.abstractmethod
    def apply_prox(self, u: RowParts, step_size: Array) -> RowParts:
        """Apply the proximal operator: return the y that minimizes step_size·norm(y) + ½‖y − u‖²."""


class L1(Norm, init=False):
    """The ℓ1 norm Σ|Kz − c|, the sum of the complex moduli of the rows. `K` and `c` are as in `LeastSquares`."""

    is_separable: ClassVar[bool] = True

    def __call__(self, z: Point) -> Scalar:
        return abs(self.apply_affine_map(z)).sum()

    def apply_prox(self, u: RowParts, step_size: Array) -> RowParts:
        return u - clip_norms(u, compute_moduli(u), step_size)


class L2(Norm, init=False):
    """The Euclidean norm ‖Kz − c‖. `K` and `c` are as in `LeastSquares`."""

    def __call__(self, z: Point) -> Scalar:
        return compute_safe_sqrt(self.compute_squared_norm(z))

    def apply_prox(self, u: RowParts, step_size: Array) -> RowParts:
        return u - clip_norms(u, compute_norm(u), step_size)


class MaxNorm(Norm, init=False):
    """The ℓ∞ norm max|Kz − c|, the largest complex modulus of the rows. `K` and `c` are as in `LeastSquares`."""

    def __call__(self, z: Point) -> Scalar:
        return abs(self.apply_affine_map(z)).max()

    def apply_prox(self, u: RowParts, step_size: Array) -> RowParts:
        """Clip the moduli of `u` at the threshold that removes `step_size` from their sum."""

        def update_threshold(moduli: Array, step_size: Array, threshold: Array) -> Scalar:
            """Take one step of Michelot's algorithm, which converges to that threshold without sorting."""
            total = jnp.where(moduli >= threshold, moduli, 0).sum()
            return (total - step_size) / (moduli >= threshold).sum(dtype=moduli.dtype)

        moduli = compute_moduli(u)
        fixed_moduli, fixed_step_size = lax.stop_gradient((moduli, step_size))

        def body_fn(carry: tuple[Scalar, Scalar]) -> tuple[Scalar, Scalar]:  # the previous and the current threshold
            return carry[1], jnp.minimum(update_threshold(fixed_moduli, fixed_step_size, carry[1]), fixed_moduli.max())

        lower_bound = fixed_moduli.max() - fixed_step_size
        threshold, _ = lax.while_loop(lambda carry: carry[1] > carry[0], body_fn, body_fn((lower_bound, lower_bound)))
        return clip_norms(u, moduli, jnp.maximum(update_threshold(moduli, step_size, threshold), 0))


def compute_moduli(u: RowParts) -> Float[Array, " m"]:
    """Return the complex modulus of each row, from the real and imaginary parts in `u`."""
    return compute_safe_sqrt(jnp.asarray(sum(part * part for part in u)))


def clip_norms(u: RowParts, norms: Array, max_norms: Array) -> RowParts:
    """Scale `u` down to `max_norms` where its `norms` exceed them. Each is a scalar or has one entry per row."""
    is_clipped = norms > max_norms
    factors = jnp.where(is_clipped, jnp.where(is_clipped, max_norms, 1) / jnp.where(is_clipped, norms, 1), 1)
    return u * prepend_axes(factors, u)

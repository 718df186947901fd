"""Convex constraints whose structure a solver can exploit."""

import abc
from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Scalar
from numpy.typing import ArrayLike

from jaxnet.core.arrays import AnyArray, as_finite_array, is_traced
from jaxnet.problems.convex.embedding import VariableSpace
from jaxnet.problems.convex.linalg import compute_norm, compute_safe_sqrt
from jaxnet.problems.convex.terms import AffineComposition, Point, RowParts, clip_norms, compute_moduli
from jaxnet.validation import InputError, check_choice


class Constraint(AffineComposition, init=False):
    """A convex set that must contain Kz − c. Calling it returns values g(z), which are at most 0 where it holds."""

    @abc.abstractmethod
    def __call__(self, z: Point) -> Float[Array, "..."]: ...

    @abc.abstractmethod
    def project(self, u: RowParts, scale: Array, margin: Scalar) -> RowParts:
        """Project `u` onto the set times `scale`, tightened so that moving each entry by `margin` stays feasible."""

    def compute_bound_magnitudes(self, scale: Array) -> AnyArray:
        """Return the absolute values of the set's finite bounds times `scale`, or 0 if it has none."""
        return jnp.zeros(1)


class _RadiusConstraint(Constraint):
    """An upper bound `radius` on a norm of Kz − c."""

    radius: AnyArray

    def __init__(self, radius: ArrayLike, K: ArrayLike | None = None, c: ArrayLike = 0.0) -> None:
        AffineComposition.__init__(self, K, c)
        self.radius = as_finite_array("radius", radius, max_ndim=int(self.is_separable), real=True)
        if not is_traced(self.radius) and (self.radius < 0).any():
            raise InputError(f"`radius` must be nonnegative, but contains {self.radius.min()}.")

    def compute_bound_magnitudes(self, scale: Array) -> AnyArray:
        return self.radius * scale


class Disc(_RadiusConstraint, init=False):
    """The constraint |Kz − c| ≤ radius on the complex modulus of each row.

    `radius` is a nonnegative scalar, or a vector of shape `(m,)`. `K` and `c` are as in `LeastSquares`.
    """

    is_separable: ClassVar[bool] = True

    def __call__(self, z: Point) -> Float[Array, " m"]:
        return abs(self.apply_affine_map(z)) - self.radius

    def project(self, u: RowParts, scale: Array, margin: Scalar) -> RowParts:
        return clip_norms(u, compute_moduli(u), jnp.maximum(self.radius * scale - 1.5 * margin, 0))


class Ball(_RadiusConstraint, init=False):
    """The constraint ‖Kz − c‖ ≤ radius, for a nonnegative scalar `radius`. `K` and `c` are as in `LeastSquares`."""

    def __call__(self, z: Point) -> Scalar:
        return compute_safe_sqrt(self.compute_squared_norm(z)) - self.radius

    def project(self, u: RowParts, scale: Array, margin: Scalar) -> RowParts:
        return clip_norms(u, compute_norm(u), jnp.maximum(self.radius * scale - u.size**0.5 * margin, 0))


class Box(Constraint):
    """The elementwise constraint low ≤ Kz ≤ high, on the `part` of Kz: `"real"`, `"imaginary"` or `"both"`.

    `low` and `high` are scalars or vectors of shape `(m,)`, and may be −∞ and +∞. `K` is as in `LeastSquares`.
    """

    is_separable: ClassVar[bool] = True

    low: AnyArray
    high: AnyArray
    part: str = eqx.field(static=True)

    def __init__(
        self, low: ArrayLike = -np.inf, high: ArrayLike = np.inf, K: ArrayLike | None = None, *, part: str = "both"
    ) -> None:
        AffineComposition.__init__(self, K)
        check_choice("part", part, ("both", "real", "imaginary"))
        self.part = part
        self.low = as_finite_array("low", low, max_ndim=1, real=True, allow_infinite=True)
        self.high = as_finite_array("high", high, max_ndim=1, real=True, allow_infinite=True)

    def check_compatible(self, n: int) -> None:
        super().check_compatible(n)
        low, high = self.low, self.high
        if not is_traced(low, high) and ((low > high) | (low == np.inf) | (high == -np.inf)).any():
            raise InputError(f"`Box` needs low ≤ high, low < ∞ and high > −∞, but `low` is {low} and `high` is {high}.")

    def __call__(self, z: Point) -> Float[Array, "..."]:
        u = self.apply_affine_map(z)
        parts = jnp.stack([u.real, u.imag])[self._get_part_slice(1 + jnp.iscomplexobj(u))]
        return jnp.maximum(jnp.maximum(self.low - parts, parts - self.high), -jnp.finfo(parts.dtype).max)

    def embed_affine_map(self, space: VariableSpace) -> tuple[AnyArray, AnyArray]:
        matrix, offset = super().embed_affine_map(space)
        if self.part == "imaginary" and len(matrix) == 1:
            return 0 * matrix, offset
        return matrix[self._get_part_slice(len(matrix))], offset[self._get_part_slice(len(matrix))]

    def project(self, u: RowParts, scale: Array, margin: Scalar) -> RowParts:
        bounds = self.low, self.high
        low, high = (jnp.where(jnp.isinf(b), b, jnp.where(jnp.isinf(b), 0, b) * scale) for b in bounds)
        margin = jnp.minimum(margin, (high - low) / 2)
        return jnp.where(u < low + margin, low + margin, jnp.where(u > high - margin, high - margin, u))

    def compute_bound_magnitudes(self, scale: Array) -> AnyArray:
        low, high = (jnp.where(jnp.isinf(bound), 0, jnp.abs(bound)) for bound in (self.low, self.high))
        return jnp.maximum(low, high) * scale

    def _get_part_slice(self, part_count: int) -> slice:
        """Return the slice that selects `part` from an axis of the real and, if `part_count` is 2, imaginary parts."""
        return {"both": slice(part_count), "real": slice(1), "imaginary": slice(1, 2)}[self.part]


class Cone(Constraint):
    """The second-order cone constraint ‖Kz − c‖ ≤ Re(aᴴz) + offset.

    `a` is a vector of shape `(n,)`, and `offset` is a real scalar. `K` and `c` are as in `LeastSquares`.
    """

    a: AnyArray
    offset: AnyArray

    def __init__(self, a: ArrayLike, offset: ArrayLike = 0.0, K: ArrayLike | None = None, c: ArrayLike = 0.0) -> None:
        AffineComposition.__init__(self, K, c)
        self.a = as_finite_array("a", a, max_ndim=1)
        self.offset = as_finite_array("offset", offset, max_ndim=0, real=True)

    def check_compatible(self, n: int) -> None:
        super().check_compatible(n)
        if self.a.shape != (n,):
            raise InputError(f"`Cone.a` must have {n} entries, one for each variable, but has shape {self.a.shape}.")

    def __call__(self, z: Point) -> Scalar:
        norm = compute_safe_sqrt(self.compute_squared_norm(z))
        return norm - (self.a.conj() * jnp.asarray(z)).real.sum() - self.offset

    def embed_affine_map(self, space: VariableSpace) -> tuple[AnyArray, AnyArray]:
        """Return the rows (t, v) of the cone ‖v‖ ≤ t as one part: t = Re(aᴴz) + offset, and then v = φ(Kz − c)."""
        matrix, offset = super().embed_affine_map(space)
        stacked = jnp.concatenate([space.embed(self.a)[None], matrix.reshape(-1, space.size)])
        return stacked[None], jnp.append(-self.offset, offset)[None]

    def project(self, u: RowParts, scale: Array, margin: Scalar) -> RowParts:
        apex_shift, v = (1 + u.size**0.5) * margin, u[:, 1:]
        t, v_norm = u[0, 0] - apex_shift, compute_norm(v)
        projected_t = jnp.maximum(jnp.maximum(t, (t + v_norm) / 2), 0)
        return jnp.concatenate([(projected_t + apex_shift).reshape(1, 1), clip_norms(v, v_norm, projected_t)], 1)


class Unconstrained(Constraint, init=False):
    """A constraint that always holds. It gives `DouglasRachford` a state if a program has only smooth terms."""

    is_separable: ClassVar[bool] = True

    def __call__(self, z: Point) -> Float[Array, " 0"]:
        return jnp.zeros(0)

    def project(self, u: RowParts, scale: Array, margin: Scalar) -> RowParts:
        return u

"""The real embedding φ of complex vectors and matrices."""

import dataclasses
import functools

import numpy as np
from jaxtyping import Complex, Float, Inexact
from numpy.typing import ArrayLike

from jaxnet.core.arrays import AnyArray, get_namespace
from jaxnet.validation import InputError


def embed(z: ArrayLike) -> Float[AnyArray, "... 2n"]:
    """Return the real vector φ(z) = [Re z; Im z], of shape `(..., 2n)`, for `z` of shape `(..., n)`."""
    xp = get_namespace(z)
    return xp.concatenate([xp.real(xp.asarray(z)), xp.imag(xp.asarray(z))], -1)


def unembed(x: ArrayLike) -> Complex[AnyArray, "... n"]:
    """Invert `embed`: return the complex z, of shape `(..., n)`, for `x` = φ(z) of shape `(..., 2n)`."""
    xp = get_namespace(x)
    if not (array := xp.asarray(x)).ndim or array.shape[-1] % 2:
        raise InputError(f"`x` must hold n real parts and then n imaginary parts, but has shape {array.shape}.")
    real, imaginary = xp.split(array, 2, -1)
    return real + 1j * imaginary


def embed_matrix(A: ArrayLike) -> Float[AnyArray, "... 2m 2n"]:
    """Return φ(A) = [[Re A, −Im A], [Im A, Re A]], of shape `(..., 2m, 2n)`, so that φ(Az) = φ(A)·φ(z)."""
    xp = get_namespace(A)
    real, imaginary = xp.real(xp.asarray(A)), xp.imag(xp.asarray(A))
    return xp.concatenate([xp.concatenate([real, -imaginary], -1), xp.concatenate([imaginary, real], -1)], -2)


def unembed_matrix(M: ArrayLike) -> Complex[AnyArray, "... m n"]:
    """Invert `embed_matrix`: return the complex A, of shape `(..., m, n)`, for `M` = φ(A)."""
    xp = get_namespace(M)
    return unembed(xp.split(xp.asarray(M), 2, -2)[0]).conj()


@dataclasses.dataclass(frozen=True)
class VariableSpace:
    """The domain of a point z with `n` entries, which are complex except at `real_indices`.

    Networks work on the real vector x of length `size`: φ(z) without the imaginary parts of the real variables.
    """

    n: int
    real_indices: tuple[int, ...] = ()

    @property
    def size(self) -> int:
        return 2 * self.n - len(self.real_indices)

    @property
    def is_real(self) -> bool:
        return self.size == self.n

    @property
    def embedded_indices(self) -> np.ndarray:
        """The index in φ(z) of each entry of x."""
        return _compute_embedded_indices(self)

    @property
    def inverse_indices(self) -> np.ndarray:
        """The index in x of each entry of φ(z), or `size` for the imaginary part of a real variable."""
        indices = np.full(2 * self.n, self.size)
        indices[self.embedded_indices] = np.arange(self.size)
        return indices

    def embed(self, z: Inexact[AnyArray, "... n"]) -> Float[AnyArray, "... size"]:
        """Convert the point `z` to the real vector x."""
        return self.select_columns(embed(z))

    def unembed(self, x: Float[AnyArray, "... size"]) -> Inexact[AnyArray, "... n"]:
        """Convert the real vector `x` to the point z, which has a real dtype if all variables are real."""
        if not self.real_indices or self.is_real:
            return x if self.real_indices else unembed(x)
        xp = get_namespace(x)
        return unembed(xp.concatenate([x, xp.zeros_like(x[..., :1])], -1)[..., self.inverse_indices])

    def select_columns(self, rows: Float[AnyArray, "... 2n"]) -> Float[AnyArray, "... size"]:
        """Drop the columns of `rows` that multiply the imaginary parts of real variables."""
        return rows[..., : self.n] if self.is_real else rows[..., self.embedded_indices] if self.real_indices else rows

    def embed_affine_map(self, K: AnyArray, c: AnyArray) -> tuple[AnyArray, AnyArray]:
        """Return Kz − c as a real matrix `(parts, m, size)` that acts on x, and an offset `(parts, m)`."""
        part_count = self.count_parts(K, c)
        matrix, offset = self.select_columns(embed_matrix(K)), embed(get_namespace(K, c).broadcast_to(c, K.shape[:1]))
        return matrix.reshape(2, len(K), self.size)[:part_count], offset.reshape(2, len(K))[:part_count]

    def count_parts(self, K: AnyArray | None, c: AnyArray) -> int:
        """Return 1 if Kz − c is real, or 2 if it has a real and an imaginary part. A `K` of None is the identity."""
        return 1 if self.is_real and not ((K is not None and np.iscomplexobj(K)) or np.iscomplexobj(c)) else 2


@functools.lru_cache(maxsize=64)
def _compute_embedded_indices(space: VariableSpace) -> np.ndarray:
    return np.delete(np.arange(2 * space.n), space.n + np.array(space.real_indices, int))

"""The encoding of spin problems: two-state neurons whose outputs a have the energy −½·aᵀWa + θᵀa."""

import math
import typing

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Num, Scalar, ScalarLike
from scipy import sparse

from jaxnet.backend.host_threads import map_array_blocks
from jaxnet.core.arrays import AnyArray, append_axes, get_namespace, is_traced
from jaxnet.core.linalg import sum_leading_axes
from jaxnet.core.problem import Encoding
from jaxnet.problems.matrices import DenseOrSparse, count_nonzeros, get_stored_entries, to_csr
from jaxnet.problems.spin.couplings import DenseCouplings, LowRankCouplings, SparseCouplings, SpinOutputs

_MAX_SPARSE_DENSITY = 0.1  # above this fraction of nonzeros, a dense product is faster
_SAMPLE_SIZE = 10_000


class SpinEncoding(Encoding):
    """The weights W and thresholds θ of a network on spins, normalized to integers where possible."""

    weights: DenseCouplings | LowRankCouplings | SparseCouplings
    thresholds: Num[AnyArray, " n"]
    unit: Float[AnyArray, ""]  # converts the weights, the thresholds and `field_scale` to the problem's units
    offset: Float[AnyArray, ""]  # the constant term of the cost, in the problem's units
    field_scale: Float[AnyArray, ""]  # σ = √(Σ w²/n), the root mean square of a local field under random spins
    weak_weight_ratio: Float[AnyArray, ""]  # the 10% quantile of the nonzero |w| and |θ|, divided by σ
    solution_is_binary: bool = eqx.field(static=True)  # whether spins decode to 0 and 1, instead of −1 and 1
    maximize: bool = eqx.field(static=True)

    def __init__(
        self,
        weights: DenseOrSparse | LowRankCouplings,
        thresholds: Num[AnyArray, " n"],
        offset: ScalarLike = 0.0,
        prefer_sparse: bool = False,
        solution_is_binary: bool = False,
        maximize: bool = False,
        *,
        overwrite_weights: bool = False,
    ) -> None:
        """Normalize the weights and select their storage. Serial sweeps set `prefer_sparse`, to read single rows."""
        self.solution_is_binary, self.maximize, n = solution_is_binary, maximize, len(thresholds)
        self.offset = typing.cast(Array, offset) if is_traced(offset) else np.array(offset, np.float64)
        if isinstance(weights, LowRankCouplings):
            self.weights, self.thresholds, xp = weights, thresholds, get_namespace(weights)
            self.unit = self.weak_weight_ratio = np.ones(())
            sum_of_squares = ((weights.left.T @ weights.left) * (weights.right.T @ weights.right)).sum()
            self.field_scale = xp.asarray(xp.sqrt(sum_of_squares / n))
            return
        if is_traced(weights, thresholds):
            is_sparse = sparse.issparse(weights)
            self.weights = SparseCouplings(sparse.csr_array(weights), float) if is_sparse else DenseCouplings(weights)
            self.thresholds, self.unit = thresholds, jnp.ones(())
            self.field_scale, self.weak_weight_ratio = _compute_traced_scales(get_stored_entries(weights), thresholds)
            return
        W = weights if overwrite_weights else weights.astype(np.float64)
        nonzero_count = count_nonzeros(W)
        is_dense = not prefer_sparse and (nonzero_count > _MAX_SPARSE_DENSITY * n * n or n <= 32)
        if isinstance(W, np.ndarray):
            W = W if is_dense else to_csr(W)
        elif is_dense:
            W = W.toarray()
        else:
            W.eliminate_zeros()
        sample = _sample_magnitudes(get_stored_entries(W), nonzero_count, thresholds)
        unit, is_integer, max_weight, sum_of_squares = _normalize_entries(get_stored_entries(W), thresholds, sample)
        thresholds = (thresholds / unit).round() if is_integer else thresholds / unit
        if isinstance(W, np.ndarray):
            self.weights = DenseCouplings(W, is_integer and max_weight <= 256)
            self.thresholds = thresholds.astype(np.float64)
        else:
            max_field = (abs(W).sum(1) + abs(thresholds)).max() if is_integer else np.inf
            dtype = next((t for t in (np.int8, np.int16, np.int32) if max_field <= np.iinfo(t).max), np.float64)
            self.weights, self.thresholds = SparseCouplings(W, dtype), thresholds.astype(dtype)
        sigma = np.sqrt((sum_of_squares if nonzero_count else (thresholds**2).sum()) / n) or 1.0
        ratio = np.quantile(sample, 0.1) / unit / sigma if len(sample) else 1.0
        self.unit, self.field_scale, self.weak_weight_ratio = (np.array(float(value)) for value in (unit, sigma, ratio))

    @property
    def neurons(self) -> tuple[int, ...]:
        return self.thresholds.shape

    @property
    def sign(self) -> int:
        return -1 if self.maximize else 1

    def compute_local_fields(self, a: SpinOutputs) -> Num[Array, "n ..."]:
        """Return Wa − θ."""
        return self.weights.compute_product(a) - append_axes(self.thresholds, a)

    def compute_normalized_energy(self, a: SpinOutputs) -> Float[Array, "..."]:
        """Return −½·aᵀWa + θᵀa, in multiples of `unit` and without `offset`."""
        dtype = jnp.result_type(self.unit, a)
        linear_term = sum_leading_axes(append_axes(self.thresholds, a) * a.astype(dtype), 1)
        return linear_term - self.weights.compute_quadratic_form(jnp.asarray(a), dtype) / 2

    def compute_energy(self, a: SpinOutputs) -> Float[Array, "..."]:
        """Return the energy of `a` in the problem's units, including `offset`."""
        return self.unit * self.compute_normalized_energy(a) + self.offset

    def copy_fields_to(self, target: SpinEncoding) -> None:
        """Copy all fields to `target`, an instance of a subclass whose `__init__` is running."""
        for name, value in vars(self).items():
            object.__setattr__(target, name, value)

    def decode(self, x: SpinOutputs) -> Int[Array, "n ..."]:
        return jnp.where(x > 0, jnp.int8(1), jnp.int8(0 if self.solution_is_binary else -1))

    def compute_cost(self, solution: Int[Array, "n ..."]) -> Float[Array, "..."]:
        return self.unit * self.compute_ranking_cost(solution) + self.offset

    def compute_ranking_cost(self, solution: Int[Array, "n ..."]) -> Float[Array, "..."]:
        return self.compute_normalized_energy(2 * solution - 1 if self.solution_is_binary else solution)

    def get_ranking_scale(self) -> tuple[float, float]:
        return float(self.unit), float(self.offset)

    def is_unambiguous(self, rounded: Float[Array, "n ..."]) -> Bool[Array, "..."]:
        return jnp.ones(rounded.shape[1:], bool)


def _compute_traced_scales(weights: AnyArray, thresholds: AnyArray) -> tuple[Scalar, Scalar]:
    """Return `field_scale` and `weak_weight_ratio` as the host computes them, but with static shapes."""
    max_magnitude = jax.lax.stop_gradient(jnp.maximum(jnp.abs(weights).max(initial=0), jnp.abs(thresholds).max()))
    scale = jnp.where(max_magnitude > 0, max_magnitude, 1)  # keeps the squares within the range of float32
    weights, thresholds = jnp.ravel(weights) / scale, thresholds / scale
    mean_square = jnp.where(weights.any(), (weights**2).sum(), (thresholds**2).sum()) / len(thresholds)
    sigma = jnp.sqrt(jnp.where(mean_square > 0, mean_square, 1))
    magnitudes = jax.lax.stop_gradient(jnp.abs(jnp.concatenate([weights, thresholds])))
    ratio = jnp.nan_to_num(jnp.nanquantile(jnp.where(magnitudes > 0, magnitudes, jnp.nan), 0.1), nan=1.0) / sigma
    return scale * sigma, ratio


def _sample_magnitudes(entries: np.ndarray, nonzero_count: int, thresholds: AnyArray) -> Float[np.ndarray, " count"]:
    """Return the magnitudes of about `_SAMPLE_SIZE` evenly spaced nonzero `entries` and `thresholds`."""
    stride = (nonzero_count + np.count_nonzero(thresholds)) // _SAMPLE_SIZE + 1
    while math.gcd(stride, entries[:1].size or 1) > 1:  # a common factor would skip columns
        stride += 1
    sample = np.append(entries.ravel()[::stride], thresholds[::stride])
    return abs(sample[sample != 0])


def _normalize_entries(
    entries: np.ndarray, thresholds: AnyArray, sample: np.ndarray
) -> tuple[float, bool, float, float]:
    """Divide `entries` in place by their common divisor with `thresholds`, or else by the largest magnitude of both.

    Return that unit, whether the quotients are integers, their largest magnitude, and the sum of their squares.
    """

    def find_counterexamples(block: np.ndarray) -> np.ndarray:
        """Return a few magnitudes in `block` that are not nonzero multiples of `divisor`."""
        magnitudes = abs(block).ravel()
        too_small = magnitudes[(magnitudes < divisor / 2) & (magnitudes > 0)]
        return np.append(too_small[:1], _find_remainders(magnitudes, divisor, maximum)[0][:1])

    def normalize_block(block: np.ndarray) -> float:
        block /= unit
        if divisor:
            np.rint(block, out=block)
        return float(np.einsum("i,i", block.ravel(), block.ravel()))

    max_weight = float(max(map_array_blocks(lambda block: max(block.max(), -block.min()), entries), default=0))
    magnitudes = np.concatenate([sample, abs(np.asarray(thresholds)), [max_weight]])
    magnitudes, maximum = magnitudes[magnitudes > 0], magnitudes.max()
    # A divisor of the sample is checked against all entries, and any counterexamples join the sample.
    while (divisor := _find_common_divisor(magnitudes) or 0.0) and len(entries):
        if not len(counterexamples := np.concatenate(map_array_blocks(find_counterexamples, entries))):
            break
        magnitudes = np.append(magnitudes, counterexamples)
    unit = divisor or float(maximum)
    return unit, bool(divisor), round(max_weight / unit, 3), sum(map_array_blocks(normalize_block, entries))


def _find_remainders(magnitudes: np.ndarray, divisor: float, maximum: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the `magnitudes` that are not multiples of `divisor` up to roundoff, and their remainders."""
    remainders = np.rint(magnitudes / divisor)
    remainders *= divisor
    remainders -= magnitudes
    # The absolute tolerance distinguishes 4e12 from 4e12 + 1.
    has_remainder = np.abs(remainders, out=remainders) > min(1e-12 * maximum, 1e-6)
    return magnitudes[has_remainder], remainders[has_remainder]


def _find_common_divisor(magnitudes: Float[np.ndarray, " count"]) -> float | None:
    """Return the greatest common divisor of `magnitudes` up to roundoff, or None if a quotient would reach 1e6."""
    divisor, maximum = magnitudes.min(initial=np.inf), magnitudes.max(initial=0)
    while maximum < 1e6 * divisor < np.inf:
        if not len(remainders := _find_remainders(magnitudes, divisor, maximum)[1]):
            return float(divisor)
        # One step of Euclid's algorithm, followed by a correction for the roundoff that it accumulates.
        divisor = remainders.min()
        quotient = maximum / divisor
        divisor = maximum / round(quotient) if abs(quotient - round(quotient)) < 1e-3 else divisor
    return None if len(magnitudes) else 1.0

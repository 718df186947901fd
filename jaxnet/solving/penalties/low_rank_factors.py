"""The factorization of couplings as VVᵀ plus sparse outliers, such as those within one-hot groups."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import sparse

from jaxnet.problems import matrices
from jaxnet.problems.matrices import DenseOrSparse
from jaxnet.solving.penalties.model import ROUNDOFF

type Factor = Float[np.ndarray, "n rank"]

FACTOR_ROUNDOFF = 100 * ROUNDOFF  # the relative error of an entry of VVᵀ
_SUBSPACE_SIZE = 25  # one more than the maximum rank
_MIN_ITERATION_COUNT, _MAX_ITERATION_COUNT = 3, 200
_MIN_EIGENVALUE_RATIO = 3  # to the eigenvalues of the objective, the outliers and the fit's error
_MAX_REFIT_COUNT = 4
_MIN_OUTLIER_RATIO = 8  # to the median residual
_MIN_OUTLIER_FRACTION = 0.3  # of the largest residual, so that one fit removes one level of outliers
_MAX_OUTLIER_DENSITY = 0.3
_MEDIAN_ROW_COUNT = 64


class LowRankFit(NamedTuple):
    """W is close to VVᵀ, except on the diagonal and at the entries `outliers`. The columns of V are orthogonal."""

    V: Factor
    outliers: sparse.csr_array


def fit_low_rank(W: DenseOrSparse, should_stop: Callable[[], bool]) -> LowRankFit | None:
    """Return the dominant positive part of W, or None if there is none. A sparse W gets no outliers."""
    missing = sparse.eye_array(W.shape[0], dtype=bool, format="csr")
    V, outliers = _factor_entries(W, missing, should_stop), sparse.csr_array(W.shape, dtype=bool)
    for _ in range(_MAX_REFIT_COUNT if isinstance(W, np.ndarray) else 0):
        if should_stop():
            break
        residuals = matrices.clear_diagonal(abs(W - V @ V.T))
        noise = max(
            _MIN_OUTLIER_RATIO * np.median(residuals[:_MEDIAN_ROW_COUNT]), FACTOR_ROUNDOFF * (V**2).max(initial=0)
        )
        outliers = missing * residuals > noise
        residuals[missing.nonzero()] = 0
        is_added = residuals > max(noise, _MIN_OUTLIER_FRACTION * residuals.max())
        if not 0 < is_added.sum() <= _MAX_OUTLIER_DENSITY * W.size - missing.nnz:
            break
        missing += sparse.csr_array(is_added)
        V = _factor_entries(W, missing, should_stop)
    return LowRankFit(V, sparse.csr_array(outliers)) if V.size and not should_stop() else None


def _factor_entries(W: DenseOrSparse, missing: sparse.csr_array, should_stop: Callable[[], bool]) -> Factor:
    """Return V, for which VVᵀ is the dominant positive part of W outside the entries `missing`. It may be empty.

    This is subspace iteration on W, in which the previous iteration's VVᵀ supplies the missing entries.
    """
    n, (rows, columns) = W.shape[0], missing.nonzero()
    given, imputed, change = W[rows, columns], np.zeros(len(rows)), 0.0
    tolerance = ROUNDOFF * np.diff(missing.indptr).max()
    images = W @ np.random.default_rng(0).normal(size=(n, min(_SUBSPACE_SIZE, n)))
    for iteration in range(_MAX_ITERATION_COUNT):
        basis = np.linalg.qr(images).Q
        images = W @ basis + sparse.coo_array((imputed - given, (rows, columns)), W.shape) @ basis
        values, vectors = np.linalg.eigh(basis.T @ images)
        noise = max(-values[0], abs(values).min(), change)  # an error in `imputed` would otherwise sustain itself
        is_dominant = values > max(_MIN_EIGENVALUE_RATIO * noise, n * ROUNDOFF * values[-1])
        V = basis @ vectors[:, is_dominant] * np.sqrt(values[is_dominant])
        previous, imputed = imputed, np.vecdot(V[rows], V[columns])
        change = np.bincount(rows, abs(imputed - previous)).max()
        if (iteration >= _MIN_ITERATION_COUNT and change <= tolerance * imputed.max()) or should_stop():
            break
    return V

"""A test for penalty terms that reads only a fixed number of rows of the couplings."""

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse

from jaxnet.problems.matrices import DenseOrSparse
from jaxnet.problems.spin.problem import MaxCut, SpinProblem

_SAMPLE_SIZE = 24  # rows
_NEIGHBOR_COUNT = 3  # of each sampled row
_MIN_CORRELATION = 0.1  # a one-hot group of three among many conflicts; it must also exceed the sampling noise
_MIN_BALANCE_CORRELATION, _MIN_BALANCE_DENSITY = 0.85, 0.5
_MAX_BALANCE_NOISE = 50  # the squared norm of the objective's row, in units of a coupling of the penalty
_MAX_BALANCE_FIELD = 0.5  # relative to the sum of a row; this is about the magnitude of the mean spin
_MIN_DOMINANT_SHARE = 0.9  # of a row's squared norm, in its largest coupling
_MIN_DOMINATED_FRACTION = 0.7  # of the sampled rows


def has_penalties(problem: SpinProblem) -> bool:
    """Return whether terms such as P·(aᵀx − b)² appear to dominate the couplings W of `problem`.

    Such a term makes the rows of any two of its variables i and j correlated, with the sign of W[i, j]. The rows of a
    spin glass are uncorrelated. A term on only two variables has no third to correlate on, but dominates its rows.
    """
    return problem.memoize("has penalties", lambda: _test_sampled_rows(problem))


def _test_sampled_rows(problem: SpinProblem) -> bool:
    if isinstance(problem, MaxCut) and problem.density < _MIN_BALANCE_DENSITY:
        return False
    rng = np.random.default_rng(0)
    indices = rng.choice(problem.n, min(_SAMPLE_SIZE, problem.n), replace=False)
    rows, fields = _read_rows(problem, indices)
    columns = np.unique(rows.indices) if isinstance(rows, sparse.csr_array) else np.arange(problem.n)
    if len(columns) <= _NEIGHBOR_COUNT or not (scale := abs(rows).max()):
        return False
    own = _select_columns(rows, columns) / scale  # so that the products cannot overflow
    squares, degrees = own**2, np.count_nonzero(own, axis=1)
    is_dominated = (degrees > 2) & (squares.max(1) > _MIN_DOMINANT_SHARE * squares.sum(1))
    if is_dominated.sum() > max(_MIN_DOMINATED_FRACTION * len(indices), 4):
        return True
    ranks = -squares * rng.uniform(1, 1.001, len(columns))  # the jitter selects at random among equal couplings
    neighbors = np.argpartition(ranks, _NEIGHBOR_COUNT, axis=1)[:, :_NEIGHBOR_COUNT]
    weights = np.take_along_axis(own, neighbors, 1)
    other = _read_rows(problem, columns[neighbors.ravel()])[0] / scale
    own_squares, other_squares = squares.sum(1)[:, None], (other**2).sum(1).reshape(weights.shape)
    norms = abs(weights) * np.sqrt(abs((own_squares - weights**2) * (other_squares - weights**2)))
    products = np.einsum("ij,ikj->ik", own, _select_columns(other, columns).reshape(*weights.shape, -1))
    correlation = (weights * products).sum() / (norms.sum() or 1)
    is_noisy = (1 - correlation) * degrees.mean() >= _MAX_BALANCE_NOISE
    if abs(fields).max() <= 1e-9 * scale:
        # The triangles of a graph correlate its rows too. Without fields, a penalty can only balance the spins.
        return bool(correlation > _MIN_BALANCE_CORRELATION and not is_noisy)
    # A common mean of the couplings also balances the spins, unless the fields are strong.
    own_sums, other_sums = own.sum(1)[:, None], other.sum(1).reshape(weights.shape)
    mean_correlation = (weights * own_sums * other_sums).sum() / problem.n / (norms.sum() or 1)
    has_weak_fields = abs(fields).sum() / scale < _MAX_BALANCE_FIELD * own_sums.sum()
    if has_weak_fields and is_noisy and correlation - mean_correlation < _MIN_CORRELATION * (1 - mean_correlation):
        return False
    return bool(correlation > max(_MIN_CORRELATION, 3 / problem.n))


def _read_rows(problem: SpinProblem, indices: Int[np.ndarray, " k"]) -> tuple[DenseOrSparse, Float[np.ndarray, " k"]]:
    """Return the rows `indices` of the symmetric couplings of the cost, and the fields on those spins, in one unit."""
    if isinstance(problem, MaxCut):
        return problem.weights[indices], np.zeros(len(indices))
    matrix, vector, _ = problem.get_coefficients()
    rows = problem.sign * (matrix[indices] + matrix[:, indices].T)
    fields = rows.sum(1) if problem.off_value == 0 else vector[indices]
    if isinstance(rows, sparse.csr_array):
        rows.data[rows.indices == np.repeat(indices, np.diff(rows.indptr))] = 0
    else:
        rows[np.arange(len(indices)), indices] = 0
    return rows, fields


def _select_columns(rows: DenseOrSparse, columns: np.ndarray) -> np.ndarray:
    """Return the `columns` of sparse `rows` as a dense matrix. Dense rows keep all their columns."""
    return rows[:, columns].toarray() if isinstance(rows, sparse.csr_array) else rows

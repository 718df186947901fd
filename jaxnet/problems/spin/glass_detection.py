"""The test of whether a problem's couplings resemble those of a spin glass."""

import numpy as np

from jaxnet.problems.matrices import sum_row_squares
from jaxnet.problems.spin.encoding import SpinEncoding

_POWER_ITERATIONS = 10  # enough to detect an eigenvalue that is twice as large as the others


def has_random_couplings(encoding: SpinEncoding) -> bool:
    """Return whether the couplings resemble a random matrix and dominate the fields, unlike those of penalty terms.

    A moderate mean is allowed, as in a graph with unit weights.
    """
    couplings, h, n = encoding.weights.to_host_matrix(), np.asarray(encoding.thresholds, float), *encoding.neurons
    row_squares = sum_row_squares(couplings)
    mean = (couplings @ np.ones(n)).sum() / n**2
    centered_squares = row_squares.sum() - (n * mean) ** 2
    has_uneven_rows = row_squares.max() >= 4 * np.median(row_squares)
    if has_uneven_rows or h @ h > 2 * centered_squares or centered_squares < row_squares.sum() / 4:
        return False
    # The eigenvalues of a centered random matrix lie within ±2σ. Power iteration finds the outlier of a penalty.
    vector = np.cos(np.arange(n) ** 2.0)
    for _ in range(_POWER_ITERATIONS):
        vector /= np.linalg.norm(vector)
        vector = np.asarray(couplings @ vector) - mean * vector.sum()
    return bool(vector @ vector < 2.5**2 * centered_squares / n)

"""Learning rules, which compute the weights W from p bipolar patterns of length n, the rows of X."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float

from jaxnet.problems.spin.couplings import LowRankCouplings

type Patterns = Float[np.ndarray, "patterns n"]


def compute_hebb_weights(patterns: Patterns) -> LowRankCouplings:
    """Return W = XᵀX − pI."""
    return LowRankCouplings(patterns.T, patterns.T, np.full(patterns.shape[1], -float(len(patterns))))


def compute_projection_weights(patterns: Patterns) -> LowRankCouplings:
    """Return the pseudoinverse rule's W = X⁺X, which makes every pattern a fixed point despite correlations."""
    _, singular_values, right_vectors = np.linalg.svd(patterns, full_matrices=False)
    basis = right_vectors[singular_values > 1e-10 * singular_values[0]].T
    return LowRankCouplings(basis, basis, np.zeros(len(basis)))


def compute_storkey_weights(patterns: Patterns) -> Float[np.ndarray, "n n"]:
    """Apply w_ij += (x_i·x_j − x_i·h_ji − h_ij·x_j)/n for each pattern x, where h_ij = Σ w_ik·x_k over k ≠ i, j.

    Storkey, "Increasing the capacity of a Hopfield network without sacrificing functionality" (1997).
    """
    n = patterns.shape[1]
    weights = np.zeros((n, n))
    for x in patterns:
        half_update = np.outer(x, x / 2 - weights @ x)
        weights += (half_update + half_update.T + 2 * weights) / n
        np.fill_diagonal(weights, 0)
    return weights


def compute_thermal_weights(rule: str, weights: LowRankCouplings | np.ndarray) -> LowRankCouplings | np.ndarray:
    """Return the `weights` of `rule` in the unit of temperature, in which one pattern x has w_ij = x_i·x_j/n.

    The diagonal is set to 0. It adds only a constant to the energy, so it must not affect the probability of a flip.
    """
    if not isinstance(weights, LowRankCouplings):
        return weights  # Storkey's rule includes the factor 1/n, and has a zero diagonal
    left = weights.left / len(weights.left) if rule == "hebb" else weights.left
    return LowRankCouplings(left, weights.right, -(left * weights.right).sum(1))


def compute_local_fields(weights: LowRankCouplings | np.ndarray, states: Patterns) -> Patterns:
    """Return `states @ W` for the symmetric `weights` of a learning rule, without forming a low-rank W."""
    if isinstance(weights, LowRankCouplings):
        return np.asarray(np.linalg.multi_dot([states, weights.right, weights.left.T]) + states * weights.diagonal)
    return states @ weights


def to_weight_matrix(weights: LowRankCouplings | np.ndarray) -> Float[np.ndarray, "n n"]:
    """Return `weights` as a new dense array."""
    return np.asarray(weights.to_host_matrix()) if isinstance(weights, LowRankCouplings) else weights.copy()


LEARNING_RULES: dict[str, Callable[[Patterns], LowRankCouplings | np.ndarray]] = {
    "hebb": compute_hebb_weights,
    "storkey": compute_storkey_weights,
    "projection": compute_projection_weights,
}

"""Powell's dogleg method for systems of equations, vectorized over the initial guesses."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float

type Vectors = Float[np.ndarray, "*count variables"]
type Matrices = Float[np.ndarray, "*count variables variables"]
type Scalars = Float[np.ndarray, " count"]
type Linearizer = Callable[[Vectors], tuple[Vectors, Matrices]]  # returns the residuals and their Jacobians

_MAX_ITERATIONS = 200
_MAX_STALLED_ITERATIONS = 30
_MIN_REDUCTION = 1e-3  # of the smallest residual so far, below which an iteration counts as stalled
_REFERENCE_DECAY = 0.95  # per iteration
_INITIAL_RADIUS = 100.0  # relative to the scaled guess


def approach_roots(linearize: Linearizer, guesses: Vectors) -> Vectors:
    """Return the point with the smallest residual in the iteration from each guess. It need not be a root.

    The trust region is scaled by the largest norm so far of each column of the Jacobian, as in MINPACK. Steps are
    compared with a slowly decaying reference instead of the current residual, so they can leave a local minimum of it.
    """
    results, indices = np.array(guesses), np.arange(len(guesses))
    points, (residuals, jacobians) = results.copy(), linearize(results)
    scales = _compute_norms(jacobians.mT)
    scales[scales == 0] = 1
    radii = _INITIAL_RADIUS * _compute_norms(scales * points)
    radii[radii == 0] = _INITIAL_RADIUS
    references = min_norms = _compute_norms(residuals)
    stalled_counts = np.zeros(len(guesses), int)
    for iteration in range(_MAX_ITERATIONS):
        scales = np.fmax(scales, _compute_norms(jacobians.mT))
        steps = _compute_steps(residuals, jacobians / scales[:, None], radii)
        lengths, steps = _compute_norms(steps), steps / scales
        new_residuals, new_jacobians = linearize(points + steps)
        norms, new_norms = _compute_norms(residuals), _compute_norms(new_residuals)
        references = np.maximum(_REFERENCE_DECAY * references, norms)
        actual = (references / norms) ** 2 - (new_norms / norms) ** 2
        predicted = 1 - (_compute_norms(residuals + np.matvec(jacobians, steps)) / norms) ** 2
        ratios = np.where(predicted > 0, actual / predicted, 0)
        radii = radii if iteration else np.minimum(radii, lengths)
        grown = np.where(ratios >= 0.5, np.maximum(radii, 2 * lengths), radii)
        radii = np.where(ratios >= 0.1, grown, np.minimum(radii, lengths) / 2)
        is_accepted = ratios >= 1e-4
        points[is_accepted] += steps[is_accepted]
        residuals[is_accepted], jacobians[is_accepted] = new_residuals[is_accepted], new_jacobians[is_accepted]
        stalled_counts = np.where(new_norms < (1 - _MIN_REDUCTION) * min_norms, 0, stalled_counts + 1)
        min_norms = np.fmin(min_norms, new_norms)
        results[indices[stalled_counts == 0]], magnitudes = points[stalled_counts == 0], abs(points)
        tolerances = 1e-12 * magnitudes + 1e-15 * magnitudes.max(1, keepdims=True) + 1e-20
        is_active = (abs(steps) > tolerances).any(1) & (stalled_counts < _MAX_STALLED_ITERATIONS)
        if not is_active.any():
            break
        indices, points, residuals, jacobians = (array[is_active] for array in (indices, points, residuals, jacobians))
        scales, radii, references, min_norms, stalled_counts = (
            array[is_active] for array in (scales, radii, references, min_norms, stalled_counts)
        )
    return results


def _compute_steps(residuals: Vectors, jacobians: Matrices, radii: Scalars) -> Vectors:
    """Return the point of each dogleg path, through the Cauchy point to the Newton step, that is within `radii`."""
    newton = _compute_newton_steps(residuals, jacobians)
    gradients = np.vecmat(residuals, jacobians)
    slopes = _compute_norms(gradients)
    descent = -gradients / slopes[:, None]
    cauchy_lengths = np.minimum(slopes / _compute_norms(np.matvec(jacobians, descent)) ** 2, radii)
    cauchy = np.nan_to_num(cauchy_lengths[:, None] * descent)
    directions = newton - cauchy
    directions /= _compute_norms(directions)[:, None]
    projections = np.vecdot(cauchy, directions) / radii
    clearances = 1 - (_compute_norms(cauchy) / radii) ** 2
    distances = radii * (np.sqrt(projections**2 + clearances) - projections)
    dogleg = cauchy + np.nan_to_num(distances[:, None] * directions)
    return np.where((_compute_norms(newton) <= radii)[:, None], newton, dogleg)


def _compute_newton_steps(residuals: Vectors, jacobians: Matrices) -> Vectors:
    """Solve J·step = −residual. The diagonal of a singular J, whose columns have norms up to 1, is perturbed."""
    try:
        return np.linalg.solve(jacobians, -residuals[..., None])[..., 0]
    except np.linalg.LinAlgError:
        identity, steps = np.eye(residuals.shape[1]), np.full_like(residuals, np.nan)
        is_singular = ~np.isfinite(np.linalg.slogdet(jacobians).logabsdet)
        jacobians = jacobians + 1e-14 * is_singular[:, None, None] * identity
        is_regular = np.isfinite(np.linalg.slogdet(jacobians).logabsdet)
        jacobians, residuals = jacobians[is_regular], residuals[is_regular, :, None]
        steps[is_regular] = np.linalg.solve(jacobians, -residuals)[..., 0]
        return steps


def _compute_norms(vectors: np.ndarray) -> np.ndarray:
    return np.sqrt(np.vecdot(vectors, vectors))

"""The gradient of the Gaussian-smoothed loss, estimated by antithetic evolution strategies."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxnet.tuning.evaluation import Minibatch, TuningTrial
from jaxnet.tuning.losses import TrialResult
from jaxnet.tuning.objectives import replace_nonfinite
from jaxnet.tuning.parameter_transform import ParameterTransform, Point, Points

_FINAL_SIGMA_RATIO = 0.15  # noise biases the optimum away from discontinuities, so it decays to this fraction
_MAX_ADAPTED_SIZE = 128  # coordinates, beyond which the updates are too few to estimate a covariance
_MIN_AXIS_LENGTH, _MAX_AXIS_LENGTH = 0.05, 3.0  # limits on the singular values of the covariance factor


class Cycle(NamedTuple):
    """The settings of one sequence of updates, over which the learning rate and the noise decay."""

    scale: float = 1.0  # of the optimizer's steps and of the noise
    adaptation_rate: float = 1.0  # the factor on the learning rate of the covariance
    elite_fraction: float = 0.0  # see `ScoredRestarts`
    holds_steps: bool = False  # whether a tuned run length stays constant; only the first cycles may set it
    run_fraction: float = 1.0  # see `TrialRunner.run`


class Perturbations(NamedTuple):
    """The trials of one update. The two halves of each have the parameter noise `sigma`·L·`noise` and its negative."""

    trials: list[TuningTrial]
    noise: Points  # for each pair of restarts
    sigma: float
    direction_count: int  # the distinct rows of `noise`
    cycle: Cycle


class EvolutionStrategy:
    """The estimator for `gradient="smoothed"`: antithetic evolution strategies with covariance adaptation as in CMA-ES.

    It estimates the gradient of the loss averaged over Gaussian noise, which exists even for chaotic or discrete runs.
    The two restarts of a pair have the same initial state and the points `point ± sigma·Lε`, where ε is standard normal
    and LLᵀ is the covariance. The difference of their losses estimates the gradient, and the sum the curvature. Minima
    lie in narrow valleys, where D balances A and B, so L is adapted to the curvature and preconditions the optimizer.
    See Wierstra et al., "Natural evolution strategies" (2014).
    """

    def __init__(self, transform: ParameterTransform, sigma: float, rng: np.random.Generator) -> None:
        self._transform, self._initial_sigma, self._rng = transform, sigma, rng
        self._plateau_multiplier = 1.0
        # Of the default optimizer, whose steps have a norm of up to √size times this rate.
        self.learning_rate = float(np.clip(0.8 / np.sqrt(transform.size), 0.15, 0.4))
        self._covariance_factor = np.eye(transform.size) if transform.size <= _MAX_ADAPTED_SIZE else None

    def sample_perturbations(self, point: Point, cases: Minibatch, progress: float, cycle: Cycle) -> Perturbations:
        """Return trials around `point`. Sigma decays as `progress` through `cycle` goes from 0 to 1."""
        sigma = cycle.scale * self._initial_sigma * self._plateau_multiplier * _FINAL_SIGMA_RATIO**progress
        noises, trials, direction_count = [], [], 0
        for case, indices in cases:
            noise = self._sample_noise(-(-len(indices) // (2 * case.group_size)), cycle.holds_steps)
            direction_count += len(noise)
            noises.append(noise := noise.repeat(case.group_size, 0))
            offsets = self.precondition_step(np.concatenate([noise, -noise]))
            values = self._transform.compute_values(point + sigma * offsets)
            trials.append(TuningTrial(case, values, np.tile(np.resize(indices, len(noise)), 2)))
        return Perturbations(trials, np.concatenate(noises), sigma, direction_count, cycle)

    def evaluate_perturbations(
        self, perturbations: Perturbations, results: Sequence[TrialResult]
    ) -> tuple[float, Point]:
        """Return the mean loss of `results`, and its gradient in the whitened coordinates of ε. Also adapt L."""
        trials, noise, sigma, direction_count, cycle = perturbations
        raw_losses, restart_pairs = [], []
        for (case, _, _), result in zip(trials, results, strict=True):
            (restarts,), objective = case.scorer.score_restarts(result), case.scorer.objective
            raw_losses.append(objective.compute_pseudo_values(restarts._replace(elite_fraction=cycle.elite_fraction)))
            # The restarts' own losses show the curvature with less noise than the few that decide a best-of objective.
            restart_pairs.append(replace_nonfinite(restarts.losses).reshape(2, -1))
        losses = np.concatenate([replace_nonfinite(row).reshape(2, -1) for row in raw_losses], 1)
        differences = losses[0] - losses[1]
        # Sigma grows while the losses of nearly all pairs are equal.
        is_flat, multiplier = np.mean(abs(differences) > 1e-6 * abs(losses).mean()) < 0.02, self._plateau_multiplier
        self._plateau_multiplier = min(multiplier * 1.3, 10) if is_flat else max(multiplier / 1.3, 1)
        centered = np.concatenate([pair.mean(0) - pair.mean() for pair in restart_pairs])
        self._adapt_covariance(centered, noise, cycle.adaptation_rate * direction_count)
        loss = float(losses.mean()) if any(np.isfinite(row).any() for row in raw_losses) else np.nan
        return loss, np.einsum("i,ij->j", differences, noise) / (2 * sigma * len(noise))

    def precondition_step(self, step: Point | Points) -> np.ndarray:
        """Return L·`step`, which converts it from whitened coordinates to those of `ParameterTransform`."""
        return step if self._covariance_factor is None else np.einsum("ij,...j->...i", self._covariance_factor, step)

    def _sample_noise(self, count: int, holds_steps: bool) -> Points:
        """Return `count` rows ε. If `steps` is tuned, they all change it equally, since a batch has one step count."""
        noise = self._rng.standard_normal((count, self._transform.size))
        if (indices := self._transform.slices.get("steps")) is None:
            return noise
        if holds_steps:  # the gradient along `steps` is then 0, and L does not couple it to the other coordinates
            noise[:, indices] = 0
            return noise
        axis = np.eye(1, self._transform.size, indices.start)[0]
        direction = axis if self._covariance_factor is None else self._covariance_factor[indices.start]
        return noise + np.outer(1 - noise @ direction, direction / (direction @ direction))

    def _adapt_covariance(self, losses: Float[np.ndarray, " pairs"], noise: Points, direction_count: float) -> None:
        """Shrink L where the curvature is above its median, and expand it elsewhere. `losses` are centered means."""
        if self._covariance_factor is None or not losses.std():
            return
        curvature = np.einsum("p,pi,pj->ij", losses / losses.std(), noise, noise) / len(noise)
        eigenvalues, eigenvectors = np.linalg.eigh(curvature)
        # The matrix has size² entries. At a higher rate, their sampling errors would accumulate in L.
        size = self._transform.size
        rate = min(np.sqrt(direction_count / size) / 4, 0.8 * direction_count / size**2, 1)
        excess: np.ndarray = np.clip(eigenvalues - np.median(eigenvalues), -1, 1)
        factor = self._covariance_factor @ (eigenvectors * np.exp(-rate / 2 * excess)) @ eigenvectors.T
        left, lengths, right = np.linalg.svd(factor)
        self._covariance_factor = (left * np.clip(lengths, _MIN_AXIS_LENGTH, _MAX_AXIS_LENGTH)) @ right

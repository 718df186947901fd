"""The storage capacity of a learning rule, measured on random patterns."""

from typing import NamedTuple, cast

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike
from scipy.special import expit

from jaxnet.core.parameter_grid import as_grid_axis
from jaxnet.memory.learning_rules import LEARNING_RULES, compute_local_fields, compute_thermal_weights
from jaxnet.memory.memory import Memory
from jaxnet.memory.sampling import as_temperature
from jaxnet.problems.spin.couplings import LowRankCouplings
from jaxnet.validation import InputError, as_count, check_choice

_MAX_RECALLED_PATTERNS = 20  # per memory


class Capacity(NamedTuple):
    """The result of `capacity`: recall errors as a function of the load, averaged over the memories.

    Attributes:
        loads: The loads p/n in ascending order, with p rounded to a positive integer and duplicates removed.
        bit_error: The fraction of a stored pattern's bits that one update would flip, on average over the noise.
        overlap: The overlap, from −1 to 1, between a stored pattern and the state that recall reaches from it. At a
            positive temperature, it is averaged over the second half of the sweeps.
        rule: The name of the learning rule.
        n: The number of neurons.
        temperature: The temperature of recall.
        mean_state_error: At a positive temperature, the fraction of bits whose time average has the wrong sign. Unlike
            `overlap`, it excludes the thermal fluctuations around a retrieved pattern. Otherwise None.
    """

    loads: Float[np.ndarray, " loads"]
    bit_error: Float[np.ndarray, " loads"]
    overlap: Float[np.ndarray, " loads"]
    rule: str
    n: int
    temperature: float = 0.0
    mean_state_error: Float[np.ndarray, " loads"] | None = None

    def at(self, error: float) -> float:
        """Return the highest load up to which the fraction of wrong bits after recall is at most `error`, or 0.

        At a positive temperature, that fraction is `mean_state_error`.
        """
        errors = (1 - self.overlap) / 2 if self.mean_state_error is None else self.mean_state_error
        is_within_error = np.cumsum(errors > error) == 0
        return float(self.loads[is_within_error].max(initial=0))


def capacity(
    n: int,
    loads: ArrayLike,
    rule: str = "hebb",
    *,
    memories: int = 10,
    seed: int = 0,
    temperature: float | None = None,
    steps: int = 200,
) -> Capacity:
    """Measure the recall error at each load: store random patterns, and run serial recall from up to 20 of them.

    Args:
        n: The number of neurons, which is the number of bits in a pattern.
        loads: The numbers of patterns per neuron, p/n, each greater than 0 and at most 4.
        rule: The learning rule: `"hebb"`, `"storkey"` or `"projection"`.
        memories: The number of independent memories to average over at each load.
        seed: The seed of the noise, and of the random patterns, which are the same at every temperature.
        temperature: The temperature of recall, as in `Memory.recall`. Retrieval at a low load ends at 1.
        steps: The maximum number of sweeps. At a positive temperature, all of them run.
    """
    check_choice("rule", rule, LEARNING_RULES)
    n, ratios, memories = as_count("n", n, minimum=2), as_grid_axis("loads", loads), as_count("memories", memories)
    if not (ratios.min() > 0 and ratios.max() <= 4):
        raise InputError(f"`loads` must be ratios p/n in (0, 4], but is {ratios}. Try `np.linspace(0.05, 0.25, 9)`.")
    rng = np.random.default_rng(as_count("seed", seed, minimum=0))
    noise_rng, T = rng.spawn(1)[0], as_temperature(temperature)
    pattern_counts = np.unique((ratios * n).round().astype(int).clip(min=1))

    def measure_recall(pattern_count: int) -> tuple[float, ...]:
        """Return the bit error, the overlap and, if T > 0, the mean state's error, for one random memory."""
        memory = Memory(patterns := rng.choice([-1.0, 1.0], (pattern_count, n)), rule)
        cues = patterns[:_MAX_RECALLED_PATTERNS]
        result = memory.examine(cues, steps=steps, temperature=T, seed=int(noise_rng.integers(2**63)))
        weights = cast("LowRankCouplings | np.ndarray", memory._weights)
        if result.mean_states is None:
            return (patterns * compute_local_fields(weights, patterns) < 0).mean(), (result.states * cues).mean()
        fields = compute_local_fields(compute_thermal_weights(rule, weights), patterns)
        flip_probabilities, overlaps = expit(-2 * patterns * fields / T), result.mean_states * cues
        return flip_probabilities.mean(), overlaps.mean(), (1 - np.sign(overlaps).mean()) / 2

    measurements = np.array([[measure_recall(count) for _ in range(memories)] for count in pattern_counts]).mean(1).T
    return Capacity(pattern_counts / n, measurements[0], measurements[1], rule, n, T, measurements[2] if T else None)

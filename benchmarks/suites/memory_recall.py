"""The speed and accuracy of associative recall, compared with the `hopfieldnetwork` package."""

from collections.abc import Iterator

import numpy as np

import jaxnet as jn
from benchmarks.harness.config import Config, Row
from benchmarks.harness.environment import is_installed
from benchmarks.harness.timing import time_with_cooldown

_PEER_CUE_COUNT = 100


def measure_recall(config: Config) -> Iterator[Row]:
    """Recall 1000 cues of 1024 bits, 10% of them flipped, from 50 patterns stored by Hebb's rule.

    The peer's time is extrapolated from 100 cues.
    """
    pattern_count, neuron_count = (3, 32) if config.is_quick else (50, 1024)
    rng = np.random.default_rng(0)
    patterns = rng.choice(np.array([-1, 1], np.int8), (pattern_count, neuron_count))
    expected = np.tile(patterns, (20, 1))
    cues = np.where(rng.random(expected.shape) < 0.1, -expected, expected)
    memory = jn.Memory(patterns)
    calls = {"jaxnet": lambda: memory.recall(cues)}
    if not config.is_quick and is_installed("hopfieldnetwork"):
        import hopfieldnetwork

        peer_network = hopfieldnetwork.HopfieldNetwork(N=neuron_count)
        for pattern in patterns:
            peer_network.train_pattern(pattern)

        def recall_with_peer() -> np.ndarray:
            states = []
            for cue in cues[:_PEER_CUE_COUNT]:
                peer_network.set_initial_neurons_state(cue.copy())
                peer_network.update_neurons(0, "async", run_max=True)
                states.append(peer_network.S)
            return np.array(states)

        calls["hopfieldnetwork"] = recall_with_peer
    seconds = time_with_cooldown(calls, config.repeat_count)
    for library, call in calls.items():
        recalled = call()
        total_seconds = seconds[library] * len(cues) / len(recalled)
        is_exact = (recalled == expected[: len(recalled)]).all(1)
        yield {
            "library": library,
            "seconds": total_seconds,
            "× jaxnet": total_seconds / seconds["jaxnet"],
            "% recalled exactly": 100 * is_exact.mean(),
        }

"""Fit the preset `tuned_slf_tsp` with `jn.tune`, on generated problems whose optima it never uses.

Run `python -m benchmarks.fit_slf`. It learns the schedules of the self-feedback and of D, how both scale with the
number of cities, and eight constants. The result is printed as the table in `jaxnet/presets.py`.
"""

import argparse

import jax
import numpy as np
import optax

import jaxnet as jn
from benchmarks.problems.generators import make_random_tsp
from jaxnet.presets import build_tuned_slf_tsp

_CITY_COUNTS = (20, 30, 30, 30, 50, 50, 50, 100)
_SEEDS = range(10_000, 10_256)  # the benchmarks evaluate on lower seeds

# The constants are rounded from a search on 30 cities. The self-feedback starts higher in a larger problem.
_INITIAL_VALUES: dict[str, float | list[float]] = {
    "z0": np.geomspace(40, 2, 7).tolist(),
    "z0.power": [1.2, 0.6, 0],
    "D": [0.85, 0.85, 0.85],
    "D.power": [-0.2, -0.2],
    "A": 2.3,
    "B": 2.9,
    "k": 0.83,
    "I0": 0.6,
    "bias_rate": 0.06,
    "diagonal": 0.3,
    "local_diagonal": 1.5,
    "local_hardening": 1.0,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=60)
    updates = parser.parse_args().updates
    tuned = jn.tune(
        build_tuned_slf_tsp(_INITIAL_VALUES),
        [make_random_tsp(_CITY_COUNTS[seed % len(_CITY_COUNTS)], seed) for seed in _SEEDS],
        [name for name in _INITIAL_VALUES if not name.endswith(".power")],
        starts=1,
        updates=updates,
        restarts=256,
        spread=0.25,
        optimizer=optax.adam(optax.cosine_decay_schedule(0.06, updates), b1=0.6),
        bounds={"k": (0, 1)},
    )
    print(tuned)
    for name, value in tuned.parameters.items():
        for key, leaf in zip((name, f"{name}.power"), jax.tree.leaves(value), strict=False):
            print(f'"{key}": {np.vectorize(lambda item: float(f"{item:.3g}"))(leaf).tolist()},')


if __name__ == "__main__":
    main()

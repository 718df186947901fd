"""Fit the defaults of `PottsNetwork` by CMA-ES, on problems that are generated anew in every generation.

Run `python -m benchmarks.fit_potts`; it takes about ten minutes on two cores. The loss needs no optimum: it is the mean
log length of the best eighth of the restarts, plus a penalty on the fraction that end in an invalid tour.
"""

import argparse

import cma
import numpy as np

import jaxnet as jn
from benchmarks.problems.generators import generate_training_tsps

# {name: (initial value, scale of its search coordinate)}. Positive parameters are searched on a logarithmic scale.
_POSITIVE_PARAMETERS = {
    "T0": (1, 0.15),
    "T1": (0.15, 0.25),
    "hardening": (3, 0.3),
    "sigma": (0.25, 0.25),
    "A": (3.3, 0.15),
    "disorder": (0.15, 0.4),
    "k": (0.5, 0.1),
}
_SIGNED_PARAMETERS = {
    "z0": (0.6, 0.3),
    "z1": (-0.2, 0.3),
    "gain": (0.9, 0.2),
    "c0": (-0.2, 0.3),
    "c1": (1, 0.3),
    "locality": (1.3, 0.15),
}
_PARAMETER_NAMES = [*_POSITIVE_PARAMETERS, *_SIGNED_PARAMETERS]
_CITY_COUNTS = (48, 80)
_INVALID_PENALTY = 0.02


def decode_parameters(point: np.ndarray) -> dict[str, float]:
    """Convert a `point` in the search space to the network's parameters, with k clipped to at most 1."""
    coordinates = dict(zip(_PARAMETER_NAMES, point, strict=True))
    parameters = {}
    for name, (initial_value, scale) in _POSITIVE_PARAMETERS.items():
        parameters[name] = float(initial_value * np.exp(scale * coordinates[name]))
    for name, (initial_value, scale) in _SIGNED_PARAMETERS.items():
        parameters[name] = float(initial_value + scale * coordinates[name])
    return parameters | {"k": min(parameters["k"], 1)}


def compute_loss(network: jn.Network, problem: jn.TSP, seed: int) -> float:
    """Return the mean log length of the best 8 of 64 repaired final tours, plus the penalty for invalid tours."""
    steps = 50 * (problem.n // 4)
    result = jn.solve(problem, network, restarts=64, steps=steps, seed=seed, record="outputs", record_every=steps)
    final_outputs = np.nan_to_num(result.history["outputs"][:, -1])
    best_lengths = np.sort(problem.evaluate(problem.repair(final_outputs)))[:8]
    return float(np.log(best_lengths).mean() + _INVALID_PENALTY * (1 - result.valid_rate))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--generations", type=int, default=30)
    generation_count = parser.parse_args().generations
    rng = np.random.default_rng(0)
    strategy = cma.CMAEvolutionStrategy(np.zeros(len(_PARAMETER_NAMES)), 1, {"seed": 1, "popsize": 14, "verbose": -9})
    for generation in range(generation_count):
        problems = [problem for city_count in _CITY_COUNTS for problem in generate_training_tsps(rng, city_count)]
        points = strategy.ask()
        networks = [jn.presets.potts(**decode_parameters(point)) for point in points]
        losses = [np.mean([compute_loss(network, problem, generation) for problem in problems]) for network in networks]
        strategy.tell(points, losses)
        mean_parameters = decode_parameters(strategy.mean)
        print(generation, {name: round(value, 2) for name, value in mean_parameters.items()}, flush=True)


if __name__ == "__main__":
    main()

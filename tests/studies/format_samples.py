"""The calls that wrote tests/data/format-v1-additional with jaxnet 0.1.0."""

import numpy as np

import jaxnet as jn


def run_spin_study(out):
    """Two problems of opposite signs, without a reference."""
    weights = np.triu(np.random.default_rng(0).integers(-3, 4, (8, 8)), 1)
    problems = {"cut": jn.MaxCut(weights + weights.T), "energy": jn.Ising(weights / 7)}
    return jn.study(jn.SimulatedBifurcation(steps=4), problems, restarts=9, repeats=4, out=out)


def run_grid_study(out):
    """`prepare` reads `scale`, so no shard spans two grid points."""
    network = jn.presets.slf_tsp(steps=10)
    return jn.study(network, jn.load("cities8"), grid={"scale": [1, 2]}, restarts=20, out=out)

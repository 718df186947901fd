"""Plots of results. Each function draws on the Matplotlib axes `ax`, or on a new figure, and returns the axes."""

from jaxnet.plot.binary_constraints import constraints
from jaxnet.plot.graphs import graph
from jaxnet.plot.memories import basin_sizes, capacity, recall
from jaxnet.plot.restarts import energy, neurons, spread, values
from jaxnet.plot.state_space import basins, landscape, phase_portrait
from jaxnet.plot.studies import curves, heat_map, scaling, tuning
from jaxnet.plot.sweeps import bifurcation, exponent_map, exponents
from jaxnet.plot.tours import settling, tour
from jaxnet.plot.trajectories import attractor, phases, reverse_bifurcation, separation

__all__ = [
    "attractor",
    "basin_sizes",
    "basins",
    "bifurcation",
    "capacity",
    "constraints",
    "curves",
    "energy",
    "exponent_map",
    "exponents",
    "graph",
    "heat_map",
    "landscape",
    "neurons",
    "phase_portrait",
    "phases",
    "recall",
    "reverse_bifurcation",
    "scaling",
    "separation",
    "settling",
    "spread",
    "tour",
    "tuning",
    "values",
]

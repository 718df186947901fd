"""Terms and constraints for structured convex programs, their differentiable solution, and the real embedding φ."""

from jaxnet.problems.convex.constraints import Ball, Box, Cone, Disc
from jaxnet.problems.convex.embedding import embed, embed_matrix, unembed, unembed_matrix
from jaxnet.problems.convex.subgradients import subgradient
from jaxnet.problems.convex.terms import L1, L2, LeastSquares, Linear, MaxNorm, Quadratic
from jaxnet.solving.convex.implicit import solution

__all__ = [
    "L1",
    "L2",
    "Ball",
    "Box",
    "Cone",
    "Disc",
    "LeastSquares",
    "Linear",
    "MaxNorm",
    "Quadratic",
    "embed",
    "embed_matrix",
    "solution",
    "subgradient",
    "unembed",
    "unembed_matrix",
]

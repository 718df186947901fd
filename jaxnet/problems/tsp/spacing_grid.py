"""A tour grid that also has each city's spacing, for energy terms that depend on the local density of the cities."""

from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array, Float, Scalar

from jaxnet.core.arrays import AnyArray, append_axes
from jaxnet.problems.permutation import GridOutputs
from jaxnet.problems.tsp.encoding import LocalInputs, TourGrid, TourNeuronView
from jaxnet.problems.tsp.spacing import compute_city_spacings


class SpacingTourGrid(TourGrid):
    """A `TourGrid` with each city's spacing, which is its mean distance d to its three nearest neighbors."""

    broadcasts_over_problems: ClassVar[bool] = True

    mean_spacing: Scalar
    spacing_deviations: Float[AnyArray, " n"]

    def __init__(self, grid: TourGrid) -> None:
        super().__init__(grid.costs, grid.symmetric, grid.distances, grid.scale)
        spacings = compute_city_spacings(self.distances)
        self.mean_spacing, self.spacing_deviations = spacings.mean(), spacings - spacings.mean()

    def compute_local_inputs(self, x: GridOutputs) -> LocalInputs:
        adjacent_outputs = self._shift_positions(x, 1) + self._shift_positions(x, -1)
        return LocalInputs(self.mean_spacing, append_axes(self.spacing_deviations[:, None], x), adjacent_outputs)

    def around(self, x: GridOutputs, index: tuple[Array, ...]) -> TourNeuronView:
        city, position = index
        adjacent_outputs = x[city, (position + 1) % self.n] + x[city, (position + self.n - 1) % self.n]
        inputs = LocalInputs(self.mean_spacing, jnp.asarray(self.spacing_deviations)[city], adjacent_outputs)
        return super().around(x, index)._replace(local_inputs=inputs)

"""The biases of a chaotic network on a tour grid: Lagrange multipliers, and a constant random field."""

import math
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxnet.core.parameters import Parameter
from jaxnet.energies.tours import TourEnergy
from jaxnet.problems.permutation import GridOutputs
from jaxnet.problems.tsp.encoding import CouplingSums, TourGrid

_LOG_SIZE_RANGE = math.log(4)  # a restart's field is up to four times as large or as small as the median
# The root mean square of a log-uniform size, times that of a uniform number on [−1, 1], which is √(1/3).
_UNSCALED_DEVIATION = math.sqrt(math.sinh(2 * _LOG_SIZE_RANGE) / (2 * _LOG_SIZE_RANGE) / 3)


class TourBiases(NamedTuple):
    """The bias b[i, j] = row[i] + column[j] + D·amplitude·field[i, j] on city i at position j, of a `TourEnergy`.

    Attributes:
        row: The Lagrange multiplier of each city's constraint.
        column: The Lagrange multiplier of each position's constraint.
        field: u[i]·cos θ + v[i]·sin θ at θ = 2πj/n, whose standard deviation is the mean distance. It attracts each
            city to its own random part of the tour, which changes the tour's global shape but few local choices.
            Its size is log-uniform over the restarts, so that most are barely disturbed and a few explore widely.
    """

    row: Float[Array, "cities 1 ..."]
    column: Float[Array, "1 positions ..."]
    field: GridOutputs

    @classmethod
    def from_noise(cls, noise: Float[Array, "cities positions"], data: TourGrid) -> Self:
        """Return zero multipliers. The field comes from `noise` on [−1, 1], so no second generator is compiled."""
        angles, zeros = 2 * np.pi * np.arange(data.n) / data.n, jnp.zeros_like(noise)
        field = noise[:, :1] * np.cos(angles)[None] + noise[:, -1:] * np.sin(angles)[None]
        size = jnp.mean(data.distances) * jnp.exp(_LOG_SIZE_RANGE * noise[0, data.n // 2]) / _UNSCALED_DEVIATION
        return cls(zeros[:, :1], zeros[:1], (size * field).astype(noise.dtype))

    def update_multipliers(self, energy: TourEnergy, rate: Parameter, sums: CouplingSums) -> Self:
        """Add `rate` times each constraint's weight and residual, which is 1 minus its entry of `sums`."""
        row = self.row + rate * energy.A * (1 - sums.row)
        return self._replace(row=row, column=self.column + rate * energy.B * (1 - sums.column))

    def compute_force(self, energy: TourEnergy, amplitude: Parameter | None) -> GridOutputs:
        """Return b. An `amplitude` of None omits the field."""
        multipliers = self.row + self.column
        return multipliers if amplitude is None else multipliers + energy.D * amplitude * self.field

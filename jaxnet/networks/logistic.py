"""The logistic map."""

from typing import ClassVar

from jaxtyping import Array, Float, PRNGKeyArray, ScalarLike

from jaxnet.core.network import Data, Map, sample_uniform
from jaxnet.core.parameters import Parameter, parameter


class Logistic(Map):
    """The logistic map x ← r·x·(1 − x), with the growth rate `r` and a state of shape (1,).

    May, "Simple mathematical models with very complicated dynamics" (1976).
    """

    broadcasts: ClassVar[bool] = True

    r: Parameter = parameter(4.0)

    def init(self, key: PRNGKeyArray, data: Data) -> Float[Array, "1 ..."]:
        return 0.5 + 0.45 * sample_uniform(key, (1,))

    def step(self, t: ScalarLike, state: Float[Array, "1 ..."], x: Array, data: Data) -> Float[Array, "1 ..."]:
        return self.r * state * (1 - state)

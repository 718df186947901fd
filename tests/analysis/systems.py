"""Networks that the tests of several analyses share."""

import jaxnet as jn


class TwoScaleFlow(jn.Flow):
    """Its two leaves differ in scale by a factor of 10⁸."""

    def vector_field(self, t, state, data):
        return {"large": 300 - state["large"], "small": state["small"] - 1e10 * state["small"] ** 3}


class PulsedMap(jn.Map):
    period: float = 500.0

    def step(self, t, state, x, data):
        return 0.8 * state + (t % self.period == 0)

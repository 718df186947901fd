"""A network that compiles quickly, and whose integer results identify its initial state, parameters and times."""

import numpy as np

import jaxnet as jn

PROBLEM = jn.Ising(None, 2.0 ** np.arange(12))


class ShiftedSpins(jn.Map):
    anneals = True

    shift: float = jn.parameter(0.01)
    gain: float = jn.parameter(1.0)

    def step(self, t, state, x, data):
        return self.gain * state + self.shift * (1 + t)

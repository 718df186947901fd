import numpy as np

import jaxnet as jn
from tests.helpers import ExponentialGrowth


def test_settling_time_of_a_flow_is_independent_of_dt():
    steps = jn.settling_step(ExponentialGrowth(), y0=1, grid={"a": [-1, 0.01], "dt": [0.01, 0.001]}, steps=20_000)
    assert np.isnan(steps[1]).all() and abs(steps[0] * [0.01, 0.001] - 7.6).max() < 0.8

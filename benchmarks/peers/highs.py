"""Reference solutions of linear binary programs, from SciPy's interface to HiGHS."""

import math

import numpy as np
from scipy import optimize

import jaxnet as jn


def run_highs(program: jn.BinaryProgram, seconds: float = math.inf) -> tuple[np.ndarray, bool]:
    """Return the best solution that HiGHS finds within `seconds`, and whether it is proved optimal."""
    rows = [optimize.LinearConstraint(program.A_ub, ub=program.b_ub)]
    rows.append(optimize.LinearConstraint(program.A_eq, program.b_eq, program.b_eq))
    options = {"time_limit": seconds, "mip_rel_gap": 0}
    result = optimize.milp(program.sign * program.c, integrality=1, bounds=(0, 1), constraints=rows, options=options)
    return result.x.round().astype(int), result.success

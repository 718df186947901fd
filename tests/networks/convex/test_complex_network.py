"""The four theorems of the complex-variable network paper, and two counterexamples to its literal equation."""

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest

import jaxnet as jn
from benchmarks.problems.convex_programs import draw_complex_normal
from jaxnet.plot import phases

pytestmark = pytest.mark.usefixtures("disable_optimization")


def compute_l1_distance(z, data):
    return abs(z - data["target"]).sum()


def compute_ball_constraints(z, data):
    return jnp.linalg.norm(z - data["centers"], axis=1) - data["radii"]


@pytest.mark.parametrize("seed", range(4))
def test_trajectories_stay_bounded_and_reach_equalities_then_feasibility_then_optimum(seed):
    rng = np.random.default_rng(seed)
    A, interior_point, offsets = (
        draw_complex_normal(rng, 2, 4),
        draw_complex_normal(rng, 4),
        draw_complex_normal(rng, 2, 4),
    )
    b, radii, slater_margin, dt = A @ interior_point, np.linalg.norm(offsets, axis=1), 0.3, 0.004
    data = {
        "target": 3 * draw_complex_normal(rng, 4),
        "centers": interior_point + offsets,
        "radii": radii + slater_margin,
    }
    program = jn.ConvexProgram(compute_l1_distance, 4, compute_ball_constraints, A, b, data=data)
    starts = 4 * draw_complex_normal(rng, 3, 4)
    trajectories = jn.simulate(jn.ComplexNetwork(dt=dt), program, y0=starts, steps=15_000, record_every=10)
    optimum = jn.solve(program).solution
    for x, switch_time in zip(trajectories.xs, trajectories.ys.switch_time[:, 0], strict=True):
        z = jn.convex.unembed(x)
        z_after_switch = z[trajectories.ts >= switch_time]
        assert abs(z[0] @ A.T - b).max() > 0.1
        assert abs(z_after_switch @ A.T - b).max() < 1e-12
        optimum_distances = np.linalg.norm(z_after_switch - optimum, axis=1)
        interior_distance = np.linalg.norm(z_after_switch[0] - interior_point)
        assert optimum_distances.max() <= optimum_distances[0] + 10 * dt
        first_feasible_index = np.argmax(program.violation(z_after_switch) < 1e-12)
        assert 0 < first_feasible_index * 10 * dt <= interior_distance**2 / (2 * slater_margin)
        assert program.violation(z_after_switch[first_feasible_index:]).max() < 2 * dt
        assert optimum_distances[-1] < 10 * dt


def test_normalizing_the_projected_subgradient_reaches_the_optimum():
    """With ‖ξ‖ instead of ‖Πξ‖ as the denominator, the flow converges to the infeasible point z[0] = 3.7786."""
    program = jn.ConvexProgram(
        lambda z: -z[0].real, 2, lambda z: 0.1 * (abs(z[0]) ** 2 - 1) + 3 * z[1].real, A=[0, 1], b=0
    )
    for gated in (True, False):
        result = jn.solve(program, jn.presets.complex_network(gated=gated), init=[0, 0])
        assert result.solution == pytest.approx([1, 0], abs=1e-6)
        assert (result.verdict, result.solved) == ("finished", False)


def test_only_the_gated_network_stays_feasible_where_two_constraints_intersect():
    program = jn.ConvexProgram(lambda z: -z.imag, 1, lambda z: [z.real + 0.1 * z.imag, -2 * z.real, abs(z) ** 2 - 100])
    gated, ungated = (
        jn.solve(program, jn.ComplexNetwork(gated=is_gated, dt=1e-3), init=[0.02 - 1j], steps=60_000)
        for is_gated in (True, False)
    )
    assert abs(gated.solution[0]) < 0.05 and gated.violation < 0.01
    assert ungated.solution[0] == pytest.approx(10j, abs=0.05) and ungated.violation > 0.9


def test_phases_plots_state_objective_violation_and_switch_time():
    program = jn.ConvexProgram(jn.convex.L1(), 2, jn.convex.Ball(0.6**0.5), [1, 2j], 1 + 1j)
    trajectory = jn.simulate(jn.ComplexNetwork(), program, y0=[1.2 + 0.1j, 0.4 - 0.9j], steps=400)
    state_axes, objective_axes, violation_axes = phases(trajectory)
    assert [line.get_ydata()[0] for line in state_axes.lines[:4]] == pytest.approx([1.2, 0.1, 0.4, -0.9])
    assert objective_axes.lines[0].get_ydata()[-1] == pytest.approx(0.5**0.5, abs=0.02)
    assert violation_axes.lines[0].get_ydata()[0] == pytest.approx(abs(2 - 0.1j))
    assert violation_axes.lines[1].get_xdata()[0] == pytest.approx(2.1 / 5**0.5)
    plt.close("all")

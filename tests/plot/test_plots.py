import dataclasses

import matplotlib.pyplot as plt
import numpy as np
import pytest

import jaxnet as jn
from tests.helpers import STABLE_CIRCUIT, assert_close, evaluate_slf_objective

pytestmark = pytest.mark.usefixtures("disable_optimization")


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def result(hopfield10):
    return jn.solve(hopfield10, "slf_tsp", restarts=20, record="energy", record_every=10)


def test_tour_is_closed_and_in_order(result, hopfield10):
    ax = plt.subplots()[1]
    assert jn.plot.tour(result, ax=ax) is ax
    assert_close(ax.lines[0].get_xydata(), hopfield10.coordinates[[*result.solution, result.solution[0]]], 0)


def test_inferred_city_positions_preserve_distances(hopfield10):
    path = jn.plot.tour(jn.TSP(hopfield10.distances), np.arange(10)).lines[0].get_xydata()
    assert_close(jn.TSP.from_coordinates(path[:-1]).distances, hopfield10.distances, 1e-9)


def test_top_city_label_is_inside_the_axes(hopfield10):
    ax = render_axes(jn.plot.tour(hopfield10, np.arange(10), ax=plt.subplots(figsize=(5, 3.5))[1]))
    assert max(text.get_window_extent().y1 for text in ax.texts) < ax.get_window_extent().y1


def test_problem_name_is_drawn_literally():
    ax = jn.plot.tour(jn.TSP([[0, 1], [2, 0]], name="$\\oops{$ \x1b[2J"), [0, 1])
    ax.figure.canvas.draw()
    assert ax.get_title() == "$\\oops{$ \\x1b[2J: length 3"


def test_energy_neurons_and_spread_show_the_result(result):
    assert_close(jn.plot.energy(result).lines[-1].get_ydata(), result.history["energy"][result.restart], 0)
    np.testing.assert_array_equal(jn.plot.neurons(result).images[0].get_array().argmax(0), result.solution)
    assert sum(bar.get_height() for bar in jn.plot.spread(result).patches) == result.valid.sum()


def test_replaced_labels_still_parse_mathtext():
    ax = jn.plot.exponents({"r": [1, 2]}, [[0.1], [0.2]])
    assert ax.set_xlabel("$r_1$").get_parse_math() and ax.set_title("$r_1$").get_parse_math()


@pytest.mark.parametrize("step", [1, 7])
def test_integer_values_are_binned_evenly(result, step):
    values = 700.0 + step * np.arange(20)
    bars = jn.plot.spread(dataclasses.replace(result, values=values)).patches
    assert sum(bar.get_height() for bar in bars) == 20
    assert all(bar.get_width() % 1 == 0 and bar.get_x() % 1 == 0.5 for bar in bars)


def test_neuron_vector_fills_the_axes(result):
    ax = render_axes(jn.plot.neurons(dataclasses.replace(result, outputs=np.linspace(0, 1, 5000))))
    assert ax.get_position().height > 0.5


@pytest.mark.parametrize(
    ("values", "scale"), [([0.001, 0.01, 0.1], "log"), ([0.1, 1, 2, 3], "linear"), ([0, 0.1, 10], "linear")]
)
def test_curves_axis_scale_matches_grid_spacing(values, scale):
    n = len(values)
    columns = {"network": ["a"] * n, "problem": ["b"] * n, "beta": values, "restarts": [9] * n, "valid_rate": [0.5] * n}
    table = jn.Table({name: np.array(column) for name, column in columns.items()}, {}, {}, None, {})
    ax = render_axes(jn.plot.curves(table, "valid_rate"))
    assert ax.get_xscale() == scale and ax.get_yticklabels()[0].get_text().endswith("%")


def test_missing_data_raises_with_a_hint(hopfield10):
    with pytest.raises(jn.InputError, match="record='energy'"):
        jn.plot.energy(jn.solve(hopfield10, "slf_tsp", restarts=20))
    with pytest.raises(jn.InputError, match="no valid tour"):
        jn.plot.tour(hopfield10, [0] * 10)


def render_axes(ax):
    ax.figure.canvas.draw()
    return ax


def test_attractor_and_separation_draw_the_trajectories():
    path = jn.simulate(jn.Lorenz(), y0=[[1, 1, 1], [1.001, 1, 1]], steps=300)
    assert_close(np.transpose(render_axes(jn.plot.attractor(path)).lines[1].get_data_3d()), path.ys[1], 0)
    ax = render_axes(jn.plot.separation(path, variable=2))
    assert_close(ax.lines[0].get_ydata(), path.ys[0, :, 2], 0)
    assert_close(ax.figure.axes[1].lines[0].get_ydata(), np.linalg.norm(path.ys[0] - path.ys[1], axis=1), 1e-12)
    with pytest.raises(jn.InputError, match="projection='3d'"):
        jn.plot.attractor(path, ax=ax)


def test_diagrams_show_divergence_and_clip_negative_infinity():
    r = [2, 3.2, 4.5]
    points, marks = render_axes(jn.plot.bifurcation(jn.bifurcation(jn.Logistic(), "r", r, y0=0.3))).lines
    assert points.get_ydata()[:200] == pytest.approx(0.5) and marks.get_xdata().tolist() == [4.5]
    ax = render_axes(jn.plot.exponents({"$r^$": r}, [[-np.inf], [-0.9], [np.nan]]))
    assert -np.inf < ax.lines[1].get_ydata()[0] < -0.9 and ax.lines[2].get_xdata().tolist() == [4.5]
    values = np.array([[1, -1, -np.inf], [np.nan, 2, 0]])
    mesh = (
        render_axes(jn.plot.exponent_map({"a": [0, 1], "b": [0, 1, 2]}, values[..., None])).collections[0].get_array()
    )
    assert mesh[0, 0] == 1 and mesh[1, 1] == 2 and mesh.mask[0, 1] and -np.inf < mesh[2, 0] < -1
    path = jn.simulate("slf_neuron")
    assert_close(render_axes(jn.plot.reverse_bifurcation(path)).lines[0].get_ydata(), path.xs[:, 0], 0)


def test_state_space_plots_draw_the_circuit():
    path, equilibria = jn.simulate(STABLE_CIRCUIT, y0=[0.3, -0.1]), jn.equilibria(STABLE_CIRCUIT, restarts=40)
    ax = render_axes(jn.plot.phase_portrait(STABLE_CIRCUIT, (-2, 2), (-1, 1), path=path, equilibria=equilibria))
    assert [text.get_text() for text in ax.get_legend().texts] == ["stable", "saddle"]
    assert_close(ax.lines[0].get_xydata(), path.ys, 0)
    ax = render_axes(jn.plot.landscape(path))
    assert_close(ax.lines[0].get_xydata(), path.xs, 0)
    assert ax.collections[0].levels[0] == pytest.approx(-0.326524, abs=1e-3)
    ax = render_axes(jn.plot.basins(jn.basins(STABLE_CIRCUIT, np.linspace(-1, 1, 21), np.linspace(-0.55, 0.95, 16))))
    assert ax.get_xlim() == pytest.approx((-1.05, 1.05))
    assert len(np.unique(ax.collections[0].get_array().reshape(-1, 3), axis=0)) == 2


def test_landscape_of_a_function_uses_the_problem_coordinates():
    path = jn.simulate("slf_function", jn.Function(evaluate_slf_objective, [(0, 1), (0.2, 0.6)]))
    ax = render_axes(jn.plot.landscape(path))
    assert_close(ax.lines[-1].get_xydata()[0], np.array([0.7, 0.5]), 5e-3)


def test_last_animation_frame_shows_the_tour(hopfield10, tmp_path):
    path = jn.simulate("slf_tsp", hopfield10)
    figure = plt.figure(figsize=(4, 2))
    jn.plot.settling(path, frames=3, figure=figure).save(tmp_path / "tour.gif", writer="pillow", dpi=40)
    tour, edges = path.xs[-1].argmax(0), figure.axes[0].collections[1]
    opaque_segments = {
        segment.tobytes() for segment, alpha in zip(edges.get_segments(), edges.get_alpha(), strict=True) if alpha > 0.5
    }
    assert opaque_segments == {
        hopfield10.coordinates[[a, b]].tobytes() for a, b in zip(tour, np.roll(tour, -1), strict=True)
    }
    assert (tmp_path / "tour.gif").stat().st_size

"""The plots of a study's table, on synthetic tables."""

import numpy as np
import pytest
from matplotlib.figure import Figure

import jaxnet as jn
from tests.studies.synthetic import make_scaling_table, make_table

NAN = np.nan


def draw_plot(plot, *arguments):
    ax = plot(*arguments, ax=Figure().subplots())
    ax.figure.draw_without_rendering()
    return ax


def get_legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_scaling_draws_the_medians_with_edges_and_infinities_marked():
    counts = [[[0, 20, 20]] * 2 + [[0, 0, 9], [0, 0, 20]] + [[0, 0, 0]] * 2]
    table = make_scaling_table(counts, [4, 4, 8, 8, 16, 16], names=["_$x^$"])
    ax, medians = draw_plot(jn.plot.scaling, table), table.scaling()["median"]
    line, hollow, infinite = ax.lines
    np.testing.assert_array_equal(line.get_xydata(), [[4, medians[0]], [8, medians[1]], [16, NAN]])
    assert (hollow.get_xdata().tolist(), infinite.get_xdata().tolist(), ax.get_yscale()) == ([8], [16], "log")
    assert ax.get_xlim()[1] > 16 and ax.collections[0].get_paths()[0].vertices[:, 1].max() == ax.get_ylim()[1]
    assert get_legend(ax)[::2] == ["_$x^$", "infinite"]


def test_scaling_draws_a_study_without_any_success():
    assert "infinite" in get_legend(draw_plot(jn.plot.scaling, make_scaling_table(np.zeros((1, 2, 3)), 8)))


def test_mean_that_omits_a_problem_is_marked():
    table = make_table([[[1, 1, 1, 1], [1, 3, NAN, NAN]]], grid={"D": [1.0, 2.0], "A": [1.0]}, repeats=2)
    ax = draw_plot(jn.plot.curves, table, "mean_gap")
    np.testing.assert_array_equal(ax.lines[0].get_ydata(), [0.5, NAN])
    assert (ax.lines[1].get_xydata().tolist(), "only the problems" in get_legend(ax)[0]) == ([[2, 0]], True)
    assert draw_plot(jn.plot.heat_map, table, "mean_gap").lines[0].get_xydata().tolist() == [[1, 0]]


@pytest.mark.parametrize("value", ["valid_rate", "mean_gap", "seen_time_to_solution"])
def test_curves_draws_the_interval_of_the_pooled_repeats(value):
    costs = np.random.default_rng(0).choice([1, 2, NAN], (1, 1, 60))
    table, pooled = (make_table(costs, grid={"D": [1.0, 2.0]}, repeats=repeats) for repeats in (3, 1))
    band = draw_plot(jn.plot.curves, table, value).collections[0].get_paths()[0].vertices
    expected = [pooled[value.removesuffix("_rate") + suffix][0] for suffix in ("_low", "_high")]
    assert np.unique(band[band[:, 0] == 1, 1]) == pytest.approx(expected)


def test_scaling_draws_the_interval_of_a_single_size_as_a_line():
    table = make_scaling_table([[[2, 9, 10], [4, 12, 13], [1, 6, 7]]], sizes=8)
    (row,), ax = table.scaling(), jn.plot.scaling(table)
    np.testing.assert_allclose(ax.collections[-1].get_segments(), [[[8, row["median_low"]], [8, row["median_high"]]]])

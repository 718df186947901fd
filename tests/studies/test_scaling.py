"""`Table.scaling`: medians at the best run length, and their bootstrap intervals."""

import numpy as np
import pytest
from scipy import stats

import jaxnet as jn
from tests.studies.synthetic import make_scaling_table


def test_median_and_interval_match_scipy():
    counts = np.random.default_rng(0).binomial(20, [0.2, 0.4, 0.6], (1, 41, 3))
    table = make_scaling_table(counts, 8)
    costs, scaling = table["time_to_solution"].reshape(41, 3), table.scaling()
    medians = np.median(costs, 0)
    assert (scaling["median"], scaling["best_steps"]) == (medians.min(), [10, 20, 40][medians.argmin()])

    def compute_best_median(indices, axis):
        return np.median(costs[indices], -2).min(-1)

    expected = stats.bootstrap([np.arange(41)], compute_best_median, method="percentile", rng=0).confidence_interval
    assert (scaling["median_low"][0], scaling["median_high"][0]) == pytest.approx(expected, 0.02)
    assert table.scaling().to_csv() == scaling.to_csv()
    assert make_scaling_table(counts, 8, repeats=4).scaling()["median"] == pytest.approx(scaling["median"])


def test_each_resample_chooses_its_own_run_length():
    # Either length fails on almost half of the instances, but the other length then succeeds.
    scaling = make_scaling_table([[[20, 0]] * 5 + [[0, 20]] * 4], 8, lengths=(10, 20)).scaling("steps_to_solution")
    assert (scaling["median_low"], scaling["median"], scaling["median_high"]) == (10, 10, 20)


def test_edges_and_infinite_medians_are_reported():
    counts = [[[0, 20, 20], [20, 20, 20], [0, 0, 20], [0, 0, 0], [0, 0, 0], [20, 20, 20]]]
    scaling = make_scaling_table(counts, [4, 8, 16, 32, 32, 32]).scaling("seen_steps_to_solution")
    assert (scaling["median"].tolist(), scaling["at_edge"].tolist()) == ([20, 10, 40, np.inf], [0, 1, 1, 0])
    np.testing.assert_array_equal(scaling["best_steps"], [20, 10, 40, np.nan])
    np.testing.assert_array_equal(scaling["median_high"], [np.nan] * 3 + [np.inf])
    assert "only an upper bound" in str(scaling) and r"\infty" in scaling.to_latex()


def test_instance_that_lacks_a_run_length_is_omitted():
    table = make_scaling_table([[[20] * 3] * 3], 8)
    table["time_to_solution"][2] = np.nan
    assert table.scaling()["instances"] == 2
    with pytest.raises(jn.InputError, match="steps_to_solution"):
        table.scaling("mean")

"""`Table.compare`: agreement with SciPy, calibration, selections, and the limit on records."""

import dataclasses

import numpy as np
import pytest
from scipy import stats

import jaxnet as jn
from jaxnet.studies import paired_tests, records
from tests.helpers import assert_same_table
from tests.studies.shifted_spins import PROBLEM, ShiftedSpins
from tests.studies.synthetic import make_table

NAN = np.nan


def sample_costs(*shape):
    return np.random.default_rng(0).choice([1, 2, 3, NAN], shape)


@pytest.mark.parametrize("sign", [1, -1])
def test_one_problem_matches_scipy(sign):
    a, b = sample_costs(2, 200)
    a[:30] = 1
    result = make_table([[a], [b]], sign=sign, repeats=4, shard=33).compare("a", "b")
    ranks = np.nan_to_num([a, b], nan=np.inf)
    for test, (x, y) in ((result.values, ranks), (result.success, ranks > 1), (result.validity, ranks > 3)):
        wins, losses = int((x < y).sum()), int((x > y).sum())
        assert test[:4] == pytest.approx((wins, losses, 200 - wins - losses, (wins - losses) / 200))
        assert test.p_value == pytest.approx(stats.binomtest(wins, wins + losses).pvalue)
    expected = stats.ttest_rel(sign * a, sign * b, nan_policy="omit").confidence_interval()
    assert result.value_difference[1:] == pytest.approx(expected)
    assert result.gap_difference.value == pytest.approx(np.nanmean(a - b))
    assert (result.p_value, result.pair_count, result.unit) == (result.values.p_value, 200, "start")


def test_rounding_error_is_a_tie_and_successes_match_the_table():
    costs = 0.8 + np.random.default_rng(0).integers(0, 12, (2, 1, 300)) * np.spacing(0.8)
    table = make_table(costs, shard=3)
    assert 0 < table["success_rate"][0] < 1
    assert table.compare("a", "b").success.difference == pytest.approx(-np.diff(table["success_rate"])[0])
    assert make_table([[[0.1 + 0.2] * 30], [[0.3] * 30]]).compare("a", "b").values[:3] == (0, 0, 30)


def test_seen_compares_the_best_states():
    table = make_table(np.full((2, 1, 8), NAN), best_costs=[[[1] * 8], [[2] * 8]])
    assert (table.compare("a", "b").p_value, table.compare("a", "b", seen=True).p_value) == (1, pytest.approx(2**-7))
    assert "nan" not in str(table.compare("a", "b"))


def test_equal_distributions_are_rejected_at_the_nominal_rate():
    results = make_table(sample_costs(2, 400, 300)).compare("a", "b").by_problem.values()
    for name in ("values", "success", "validity"):
        tests = [getattr(result, name) for result in results]
        assert 0.02 < np.mean([test.p_value < 0.05 for test in tests]) < 0.07
        assert 0.92 < np.mean([test.low < 0 < test.high for test in tests]) < 0.98


def test_overall_test_is_calibrated_when_problems_differ_in_both_directions():
    rng = np.random.default_rng(0)
    tests = [
        paired_tests.run_problem_test(
            [jn.PairedTest(0, 0, 0, x, x - 0.01, x + 0.01, 0) for x in rng.normal(0, 0.2, 20)]
        )
        for _ in range(400)
    ]
    assert 0.02 < np.mean([test.p_value < 0.05 for test in tests]) < 0.08
    assert 0.92 < np.mean([test.low < 0 < test.high for test in tests]) < 0.98


def test_restarts_of_one_problem_are_no_evidence_about_other_problems(tmp_path):
    table = make_table([[[1] * 99] * 3, [[2] * 99] * 3], names=["a\x1b", "b"])
    jn.save(tmp_path / "result.json", table.compare("a\x1b", "b"))
    result = jn.load(tmp_path / "result.json")
    assert (result.unit, result.values.wins, result.p_value) == ("problem", 3, pytest.approx(0.25))
    assert result.values.low < 1
    assert result.by_problem["p1"].values == table.where(problem="p1").compare("a\x1b", "b").values
    assert result.by_problem["p1"].p_value == pytest.approx(2**-98)
    assert "at least 6 problems" in str(result) and "\x1b" not in str(result)


def test_settings_that_share_a_start_count_once():
    costs = sample_costs(2, 1, 50)
    expected = make_table(costs).compare("a", "b")
    result = make_table(np.tile(costs, 4), grid={"D": [1.0, 2.0, 3.0, 3.0]}).compare("a", "b")
    assert (result.values, result.success, result.pair_count) == (expected.values, expected.success, 150)


def test_labels_that_a_selection_omits_are_matched():
    costs = sample_costs(2, 1, 2, 40)
    table = make_table(costs.reshape(2, 1, 80), grid={"D": [0.1 + 0.2, 2.0]})
    for a, b, expected in [
        ({"network": "a", "D": 0.3}, {"network": "b", "D": 2}, [costs[0, :, 0], costs[1, :, 1]]),
        ({"network": "a", "D": 2}, "b", costs[:, :, 1]),
        ({"D": 0.3}, {"D": 2, "network": "b"}, [costs[1, :, 0], costs[1, :, 1]]),
    ]:
        assert table.compare(a, b).values == make_table(expected).compare("a", "b").values


def test_networks_and_results_of_where_select_rows():
    networks = {"a": ShiftedSpins(gain=1), "b": ShiftedSpins(gain=2)}
    table = make_table(sample_costs(2, 3, 40), grid={"D": [1.0, 2.0]}, sizes=[2, 2, 5])
    table = dataclasses.replace(table, networks=networks)
    assert str(table.compare(*networks.values())) == str(table.compare("a", "b"))
    result = table.compare(table.where(network="a", problem_size=2), table.where(network="b", D=2))
    expected = table.where(problem_size=2, D=2).compare("a", "b")
    assert (result.values, result.pair_count, result.b) == (expected.values, 40, "network=b, D=2.0")
    with pytest.raises(jn.InputError, match="another study"):
        table.compare("a", dataclasses.replace(table, settings={"seed": 1}))
    with pytest.raises(jn.InputError, match="none of its rows"):
        table.where(network="a").compare("a", table.where(network="b"))


@pytest.mark.parametrize(
    ("a", "b", "message"),
    [
        ("a", "z", "`network` must be one of"),
        ("a", 1, "`b` must be a network's name"),
        ("a", ShiftedSpins(), "`b` must be one of the networks"),
        ({"D": "x"}, {"D": 1}, "`D` must be one of"),
        ({"mean": 1}, "a", "label"),
        ("a", {"D": 1}, "a label in common"),
        ({"problem": "p0"}, {"problem": "p1"}, "share none"),
        ({"repeat": 0}, {"repeat": 1}, "share none"),
    ],
)
def test_invalid_selection_raises_input_error(a, b, message):
    with pytest.raises(jn.InputError, match=message):
        make_table(np.ones((2, 2, 4)), grid={"D": [1.0]}, repeats=2).compare(a, b)


def test_records_are_bounded_and_survive_extension_and_loading(tmp_path, monkeypatch, disable_optimization):
    def run_study(out, gains, restarts):
        return jn.study(ShiftedSpins(steps=1), PROBLEM, grid={"gain": gains}, restarts=restarts, out=out)

    monkeypatch.setattr(records, "_MAX_STUDY_RECORDS", 16)
    monkeypatch.setattr(records, "_MIN_POINT_RECORDS", 1)
    assert run_study(tmp_path, [1, -1], 5).records.counts.tolist() == [5, 5]
    table = run_study(tmp_path, [2, -1, 0, 1], 9)
    assert table.records.counts.tolist() == [4] * 4
    assert_same_table(table, run_study(None, [2, -1, 0, 1], 9))
    assert_same_table(jn.load(tmp_path), table)
    expected = jn.solve(PROBLEM, ShiftedSpins(steps=1), restarts=9).values[:4]
    np.testing.assert_array_equal(table.where(gain=1).records.costs[:, 0], expected)
    assert "4 of 9 pairs" in str(jn.load(tmp_path).compare({"gain": 1}, {"gain": -1}))

"""The intervals, the convergence columns and the notes of a study's table."""

import shutil

import numpy as np
import pytest
from scipy import optimize, stats

import jaxnet as jn
from jaxnet.core.tolerances import compute_restarts_to_solution
from jaxnet.studies.columns import complete_columns
from jaxnet.studies.grouping import pool_repeats
from tests.helpers import assert_same_table
from tests.studies.shifted_spins import PROBLEM, ShiftedSpins
from tests.studies.synthetic import make_table
from tests.studies.test_checkpoint import SAMPLES

NAN = np.nan


def get_interval(table, name):
    return table[f"{name}_low"][0], table[f"{name}_high"][0]


def solve_mean_interval(values):
    """Return the means at which Hall's transformation of Student's statistic equals Student's quantiles."""
    bias, quantile = stats.skew(values, bias=False) / (6 * len(values) ** 0.5), stats.t.ppf(0.975, len(values) - 1)

    def compute_residual(t, target):
        return t + 2 * bias * t**2 + 4 / 3 * bias**2 * t**3 + bias - target

    roots = [optimize.brentq(compute_residual, -99, 99, (target,), 1e-15) for target in (quantile, -quantile)]
    return values.mean() - np.array(roots) * stats.sem(values)


@pytest.mark.parametrize(("sign", "offset"), [(1, 5), (-1, -50), (1, 1e12), (-1, -1e12)])
def test_intervals_of_merged_shards_match_scipy(sign, offset):
    rng = np.random.default_rng(0)
    excess = np.where(rng.random(90) < 0.2, NAN, rng.integers(0, 40, 90) / 8)
    best_excess = np.fmin(excess, rng.integers(0, 40, 90) / 8)
    table = make_table([[offset + excess]], best_costs=[[offset + best_excess]], sign=sign, reference=offset, shard=7)
    for prefix, values in (("", excess[~np.isnan(excess)]), ("seen_", best_excess)):
        for name, count in (("valid", len(values)), ("success", int((values == 0).sum()))):
            expected = stats.binomtest(count, 90).proportion_ci(method="wilson")
            assert get_interval(table, prefix + name) == pytest.approx(expected, abs=1e-7)
        assert table[f"{prefix}value_std"][0] == pytest.approx(values.std(ddof=1), 1e-14)
        assert table[f"{prefix}value_skewness"][0] == pytest.approx(stats.skew(sign * values, bias=False), 1e-10)
        expected = solve_mean_interval(values)
        np.testing.assert_allclose(get_interval(table, f"{prefix}mean"), np.sort(sign * (offset + expected)), 1e-14)
        np.testing.assert_allclose(get_interval(table, f"{prefix}mean_gap"), expected / abs(offset), 1e-4)
        restart_count = compute_restarts_to_solution((values == 0).sum() / 90)
        assert table[f"{prefix}steps_to_solution"][0] == pytest.approx(10 * restart_count)
        rates = stats.binomtest(int((values == 0).sum()), 90).proportion_ci(method="wilson")
        expected = [0.01 * compute_restarts_to_solution(rate) for rate in rates[::-1]]
        assert get_interval(table, f"{prefix}time_to_solution") == pytest.approx(expected)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("is_skewed", [False, True])
def test_mean_gap_interval_covers_with_ten_valid_restarts(sign, is_skewed):
    rng, shape = np.random.default_rng(0), (1, 1, 20_000)
    gaps = rng.exponential(size=shape) * (rng.random(shape) < 0.5) if is_skewed else rng.normal(0.5, 0.1, shape)
    table = make_table(1 + gaps, repeats=2000, sign=sign, reference=1)
    assert 0.93 < np.mean((table["mean_gap_low"] < 0.5) & (table["mean_gap_high"] > 0.5)) < 0.97


def test_rows_of_one_shard_equal_rows_of_separate_shards():
    rng = np.random.default_rng(0)
    costs, steps = rng.choice([1, 2, 4, NAN, NAN], (1, 1, 90)), rng.integers(1, 4, 90)
    assert_same_table(*(make_table(costs, steps=steps, repeats=30, shard=size) for size in (90, 2)))


def test_degenerate_rows_have_no_false_precision():
    invalid, single, solved = (make_table([[costs]], reference=1) for costs in ([NAN] * 9, [2] + [NAN] * 8, [1] * 9))
    assert (invalid["valid_low"], solved["valid_high"], solved["success_high"]) == (0, 1, 1)
    assert 0 < invalid["time_to_solution_low"] < invalid["time_to_solution_high"] == np.inf
    assert np.isnan([*get_interval(invalid, "mean_gap"), *get_interval(single, "mean_gap")]).all()
    assert solved["steps_to_solution_low"] == solved["steps_to_solution"] == 10 < solved["steps_to_solution_high"]
    zero = make_table([[[0, 1, 2]]], reference=0)
    assert np.isnan(get_interval(zero, "mean_gap")).all() and zero["mean_low"] < 1 < zero["mean_high"]


@pytest.mark.parametrize("rate", [0.02, 0.3, 0.9, 1])
def test_steps_to_solution_interval_covers_when_successes_stop_early(rate):
    rng = np.random.default_rng(0)
    successes = rng.random((2000, 100)) < rate
    steps = np.where(successes, 100 * rng.integers(1, 8, successes.shape), 2000)
    measured = {"restarts": np.full(2000, 100), "success_rate": successes.mean(1), "mean_steps": steps.mean(1)}
    columns = complete_columns(measured | {"steps_std": steps.std(1, ddof=1)})
    expected = (400 * rate + 2000 * (1 - rate)) * compute_restarts_to_solution(rate)
    coverage = np.mean((columns["steps_to_solution_low"] <= expected) & (expected <= columns["steps_to_solution_high"]))
    assert 0.93 < coverage < 0.99


@pytest.mark.parametrize("sign", [1, -1])
def test_pooled_repeats_equal_one_row(sign):
    rng = np.random.default_rng(0)
    costs, steps = np.where(rng.random(40) < 0.6, NAN, rng.integers(1, 5, 40)), rng.integers(1, 4, 40)
    costs[:10] = [NAN] * 9 + [3]  # a repeat without a valid restart, and a repeat with one
    table, expected = (make_table([[costs]], steps=steps, repeats=repeats, sign=sign) for repeats in (8, 1))
    pooled = pool_repeats(table.columns, table.labels)
    assert list(pooled) == list(expected.columns)
    for name in pooled.keys() - {"network", "problem", "best", "best_gap", "seen_best", "seen_best_gap"}:
        np.testing.assert_allclose(pooled[name], expected[name], 1e-12, err_msg=name)


def test_convergence_columns_match_solve(hopfield10):
    table, runs = jn.study("slf_tsp", hopfield10, restarts=150), jn.solve(hopfield10, "slf_tsp", restarts=150)
    is_settled = runs.status == "settled"
    assert 0 < table["converged_rate"][0] == is_settled.mean() < 1
    assert table["convergence_step"][0] == runs.steps[is_settled].mean()
    assert table["steps_std"][0] == pytest.approx(runs.steps.std(ddof=1))


class UnconvergedSpins(ShiftedSpins):
    def done(self, t, state, data):
        return t < 0


@pytest.mark.parametrize(
    ("network", "options", "expected"),
    [
        (UnconvergedSpins(), {"grid": {"steps": [99, 100]}}, [NAN, 0]),
        (UnconvergedSpins(), {"early_stop": False}, [NAN]),
        (UnconvergedSpins(shift=jn.Linear(0, 1)), {}, [NAN]),
        (ShiftedSpins(), {}, [NAN]),
        (jn.DiscreteHopfield(temperature=0.5), {"steps": 100}, [NAN]),
    ],
)
def test_converged_rate_is_nan_unless_convergence_was_tested(network, options, expected, disable_optimization):
    table = jn.study(network, PROBLEM, restarts=5, **options)
    np.testing.assert_array_equal(table["converged_rate"], expected)
    assert np.isnan(table["convergence_step"]).all()


def test_printed_table_names_the_problems_without_a_reference(tmp_path):
    jn.save(tmp_path / "table.json", make_table(np.ones((1, 3, 2)), reference=[None, 1, None]))
    table = jn.load(tmp_path / "table.json")
    for text in (str(table), table.to_latex()):
        assert "The reference for p0, p2 is only the best value seen" in text
    assert "The reference is only the best value seen" in str(table.where(problem="p2"))
    assert "best value seen" not in str(table.where(problem="p1"))


@pytest.mark.parametrize("name", ["format-v1/study", "format-v1-additional/spin-study", "format-v2/spin-study"])
def test_stored_table_without_records_gets_the_columns_that_follow_from_it(name):
    table, current = jn.load(SAMPLES.parent / name), make_table([[[1]]])
    assert list(table.columns)[len(table.labels) :] == list(current.columns)[2:]
    assert (table["valid_low"] < table["valid_rate"]).all()
    assert (table["seen_time_to_solution"] <= table["time_to_solution"]).all()
    assert np.isnan([table[column] for column in ("mean_gap_low", "time_to_solution_high", "converged_rate")]).all()
    assert set(table["problem_size"]) == set(table.scaling()["problem_size"]) == {8 if "spin" in name else 10}
    assert ("only the best value seen" in str(table)) == ("spin" in name)
    with pytest.raises(jn.InputError, match="records of individual restarts"):
        table.compare(*[table["network"][0]] * 2)


def test_stored_journal_without_records_gives_the_stored_table(tmp_path):
    directory = shutil.copytree(SAMPLES.parent / "format-v2" / "spin-study", tmp_path / "study")
    expected = jn.load(directory).to_csv()
    (directory / "table.json").unlink()
    assert jn.load(directory).to_csv() == expected

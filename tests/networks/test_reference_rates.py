"""The published networks match the rates of an independent float64 implementation, within sampling error."""

import numpy as np
import pytest

import jaxnet as jn
from benchmarks.peers import tour_networks
from tests.helpers import HOPFIELD10_OPTIMUM, assert_close, make_euclidean_tsp


@pytest.mark.parametrize(
    ("name", "update", "min_valid_rate", "min_success_rate"),
    [
        ("chen_aihara_tsp", "synchronous", 0.99, 0.92),
        ("chen_aihara_tsp", "block", 0.99, 0.98),
        ("chen_aihara_tsp", "serial", 0.99, 0.98),
        ("slf_tsp", "synchronous", 0.91, 0.68),
        ("slf_tsp", "block", 0.89, 0.32),
        ("slf_tsp", "serial", 0.91, 0.62),
    ],
)
def test_chaotic_networks_match_reference_rates_on_ten_cities(
    hopfield10, name, update, min_valid_rate, min_success_rate
):
    result = jn.solve(hopfield10, name, restarts=512, update=update, reference=HOPFIELD10_OPTIMUM)
    assert result.valid_rate >= min_valid_rate
    assert result.success_rate >= min_success_rate


def test_rates_hold_in_float64(hopfield10):
    result = jn.solve(hopfield10, "slf_tsp", restarts=512, dtype="float64", reference=HOPFIELD10_OPTIMUM)
    assert result.outputs.dtype == np.float64
    assert result.valid_rate >= 0.91
    assert result.success_rate >= 0.68


@pytest.mark.parametrize(
    ("name", "instance", "min_valid_rate", "max_mean_length"),
    [
        ("slf_tsp", "cities20", 0.60, 3.75),
        ("chen_aihara_tsp", "cities20", 0.93, 3.30),
        ("chen_aihara_tsp", "hopfield30", 0.70, 4.7),
    ],
)
def test_chaotic_networks_match_reference_rates_on_larger_instances(name, instance, min_valid_rate, max_mean_length):
    result = jn.solve(jn.load(instance), name, restarts=500)
    assert result.scale == 1
    assert result.valid_rate >= min_valid_rate
    assert np.nanmean(result.values) <= max_mean_length


def test_success_rate_depends_on_chaos_and_slow_annealing(hopfield10):
    def measure_rates(**overrides):
        result = jn.solve(
            hopfield10, jn.presets.chen_aihara_tsp(**overrides), restarts=512, reference=HOPFIELD10_OPTIMUM
        )
        return result.valid_rate, result.success_rate

    valid_rate, success_rate = measure_rates(z0=0)
    assert 0.45 < valid_rate < 0.68
    assert success_rate < 0.02
    assert 0.8 < measure_rates(beta=0.015)[1] < measure_rates()[1]


def test_doubling_the_distance_weight_gives_no_valid_tour(hopfield10):
    assert jn.solve(hopfield10, jn.presets.slf_tsp(D=4), restarts=512).valid_rate == 0


def test_hopfield_tank_matches_reference_valid_rates(hopfield10):
    assert 0.12 <= jn.solve(hopfield10, "hopfield_tank_tsp", restarts=512).valid_rate <= 0.35
    assert jn.solve(hopfield10, jn.presets.hopfield_tank_tsp(bias=1), restarts=512).valid_rate < 0.06


def test_improved_network_matches_reference_rates_at_the_tutorial_settings():
    result = jn.solve(jn.load("cities8"), "improved_hopfield_tsp", restarts=1024, scale=1)
    assert np.isfinite(result.best_values).mean() >= 0.99
    assert (result.best_values < 14.714777 + 1e-4).mean() >= 0.64


def test_improved_network_matches_reference_rates_at_the_textbook_settings(hopfield10):
    network = jn.presets.improved_hopfield_tsp(A=200, D=100, u0=0.1, start_shift=1)
    result = jn.solve(hopfield10, network, restarts=512, reference=HOPFIELD10_OPTIMUM)
    assert result.valid_rate >= 0.79
    assert result.success_rate >= 0.42


@pytest.mark.parametrize("name", ["potts", *(name for name in jn.presets.PRESETS if name.endswith("_tsp"))])
@pytest.mark.parametrize("factor", [1000, 0.001])
def test_presets_give_tours_at_any_scale(hopfield10, name, factor):
    result = jn.solve(jn.TSP.from_coordinates(hopfield10.coordinates * factor), name, restarts=512)
    assert result.valid_rate > 0.05
    assert result.value == pytest.approx(HOPFIELD10_OPTIMUM * factor, rel=0.1)
    if name == "tuned_slf_tsp":
        assert result.scale * factor * np.sort(hopfield10.distances)[:, 1:4].mean() == pytest.approx(1)
    elif name != "potts":
        assert result.scale * factor * hopfield10.distances.max() == pytest.approx(0.85)


@pytest.mark.parametrize("name", tour_networks.STEP_FUNCTIONS)
def test_early_stop_changes_no_result(hopfield10, name):
    early, full = (jn.solve(hopfield10, name, restarts=512, early_stop=stop) for stop in (True, False))
    np.testing.assert_array_equal(early.solutions, full.solutions)
    np.testing.assert_array_equal(early.best_values, full.best_values)
    assert (full.status == "finished").all()
    if name in ("slf_tsp", "chen_aihara_tsp"):
        assert (early.status == "settled").mean() > 0.5
        assert np.median(early.steps) < 0.75 * full.steps[0]


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("name", tour_networks.STEP_FUNCTIONS)
def test_presets_match_the_numpy_implementation(hopfield10, name):
    network = jn.presets.get(name)
    start = np.asarray(jn.starts(network, hopfield10, 1)[0])
    assert_close(
        jn.rollout(network, hopfield10, start, 10),
        tour_networks.run_batched_numpy(tour_networks.STEP_FUNCTIONS[name], start, hopfield10.distances, 10),
        1e-8,
    )


def test_numba_baseline_matches_the_numpy_implementation(hopfield10):
    pytest.importorskip("numba")
    from benchmarks.peers.numba_slf import run_numba_slf

    states, d = np.asarray(jn.starts(jn.presets.slf_tsp(), hopfield10, 40)), hopfield10.distances.astype(np.float32)
    assert_close(
        run_numba_slf(states, d, 3),
        tour_networks.run_batched_numpy(tour_networks.STEP_FUNCTIONS["slf_tsp"], states, d, 3),
        2e-3,
    )


def test_tuned_preset_finds_short_tours_through_50_random_cities():
    problems = [make_euclidean_tsp(50, seed) for seed in range(4)]
    references = np.array([result.value for result in jn.solve(problems, "moves", restarts=4)])
    values = np.array([jn.solve(problem, "tuned_slf_tsp", restarts=16).values for problem in problems])
    assert np.isfinite(values).mean() >= 0.9
    assert np.nanmean(values / references[:, None]) <= 1.05

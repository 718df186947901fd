"""Tests of fixed restarts in `solve`: seeding, recording, scoring, stopping and argument validation."""

import _thread
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnet as jn
from jaxnet.backend import compilation, devices
from jaxnet.engine import executor, loop, plan, restart_settings
from jaxnet.engine.segments import SegmentedRun
from jaxnet.solving.search import base
from tests.helpers import HOPFIELD10_OPTIMUM, assert_close, compute_tour_length, make_asymmetric_tsp, make_euclidean_tsp

SLF = jn.presets.slf_tsp()


def test_initial_state_depends_on_restart_index_and_not_on_batch_size(hopfield10):
    def get_initial_states(restarts):
        return jn.solve(hopfield10, SLF, restarts=restarts, steps=1, seed=7, record="state").history["state"][:, 0]

    states = get_initial_states(300)
    np.testing.assert_array_equal(get_initial_states(1), states[:1])
    key = jax.random.fold_in(jax.random.key(7), 299)
    assert_close(states[299], 0.1 * jax.random.uniform(key, (10, 10), minval=-1, maxval=1), 1e-7)


def test_networks_use_common_random_numbers(hopfield10):
    assert_close(
        10 * jn.starts(SLF, hopfield10, 3, seed=5), jn.starts(jn.presets.chen_aihara_tsp(), hopfield10, 3, seed=5), 1e-6
    )


def test_results_depend_on_the_seed_and_not_on_segments_or_recording(hopfield10, monkeypatch):
    def run_restarts(seed=0, **options):
        return jn.solve(hopfield10, SLF, restarts=20, steps=430, seed=seed, early_stop=False, **options)

    expected = run_restarts()
    assert not np.array_equal(run_restarts(seed=1).solutions, expected.solutions)
    monkeypatch.setattr(executor, "SEGMENT_SECONDS", 0)
    for actual in (run_restarts(), run_restarts(record="value", record_every=7)):
        np.testing.assert_array_equal(actual.solutions, expected.solutions)
        np.testing.assert_array_equal(actual.best_solutions, expected.best_solutions)
    assert (expected.steps == 430).all()


@pytest.mark.parametrize(("problem_count", "data_axis"), [(1, None), (8, "trajectories")])
def test_tiles_preserve_results(problem_count, data_axis, monkeypatch):
    """Each restart has its own noise, and with several problems also its own distance matrix."""
    problems = [make_euclidean_tsp(9, seed) for seed in range(problem_count)]
    network, tiled_axes, run_tiles = jn.presets.chen_aihara_tsp(noise=0.01, beta=0.02), set(), loop._run_tiles

    def record_data_axis(batch, *arguments):
        tiled_axes.add(batch.data_axis)
        return run_tiles(batch, *arguments)

    def run_restarts(tile_size):
        monkeypatch.setattr(restart_settings, "_TILE_SIZE", tile_size)
        results = jn.solve(problems, network, restarts=64 // problem_count, steps=330)
        return [(result.solutions, result.best_values, result.steps, result.outputs) for result in results]

    monkeypatch.setattr(plan, "choose_batch_size", lambda *_, **__: 64)
    monkeypatch.setattr(loop, "_run_tiles", record_data_axis)
    expected = run_restarts(64)
    assert not tiled_axes
    np.testing.assert_equal(run_restarts(32), expected)
    assert tiled_axes == {data_axis}


def test_recording_preserves_the_rounding_of_a_tiled_batch(hopfield10):
    def get_final_states(record_every):  # blocks of five steps are too short for tiles
        result = jn.solve(hopfield10, SLF, restarts=150, steps=130, record="state", record_every=record_every)
        return result.history["state"][:, -1]

    np.testing.assert_array_equal(get_final_states(130), get_final_states(5))


@pytest.mark.parametrize("interval", [1, 7, 50, 120, 1000])
def test_history_is_recorded_at_multiples_of_record_every(hopfield10, interval):
    record = {"t": lambda t, state, x, data: t, "total": lambda t, state, x, data: x.sum(), "x": "outputs"}
    result = jn.solve(hopfield10, SLF, restarts=3, steps=333, record=record, record_every=interval)
    np.testing.assert_array_equal(result.recorded_steps, np.arange(0, 334, interval))
    np.testing.assert_array_equal(result.history["t"], np.tile(result.recorded_steps, (3, 1)))
    assert_close(result.history["total"], result.history["x"].sum((2, 3)), 1e-5)


def test_compaction_preserves_results(hopfield10, monkeypatch):
    monkeypatch.setattr(devices, "get_core_count", lambda device: 2)
    expected, sizes, run_segments = jn.solve(hopfield10, SLF, restarts=150), [], SegmentedRun._run_segments

    def record_size(self, segment, carry, *arguments):
        sizes.append(len(carry[1].steps))
        return run_segments(self, segment, carry, *arguments)

    monkeypatch.setattr("jaxnet.engine.restarts._MIN_COMPACTION_WORK", 0)
    monkeypatch.setattr(SegmentedRun, "_run_segments", record_size)
    result = jn.solve(hopfield10, SLF, restarts=150)
    assert sizes.count(16) > 1
    for name in ("solutions", "values", "best_solutions", "status", "steps"):
        np.testing.assert_array_equal(getattr(result, name), getattr(expected, name))


def test_best_value_is_minimum_over_inspections(hopfield10):
    result = jn.solve(hopfield10, "improved_hopfield_tsp", restarts=20, steps=2000, record="value")
    assert (result.best_values < np.nan_to_num(result.values, nan=np.inf) - 1e-3).any()
    assert_close(result.best_values, np.fmin.reduce(result.history["value"][:, 1:], axis=1), 1e-6)


def test_values_match_their_solutions():
    problem = make_asymmetric_tsp(9)
    result = jn.solve(problem, jn.presets.slf_tsp(D=3), restarts=60)
    assert 0 < result.valid.sum() < 60
    for tours, values in ((result.solutions, result.values), (result.best_solutions, result.best_values)):
        for tour, value in zip(tours, values, strict=True):
            if sorted(tour) == list(range(9)):
                assert value == pytest.approx(compute_tour_length(problem.distances, tour), rel=1e-14)
            else:
                assert np.isnan(value)
    assert result.value == pytest.approx(compute_tour_length(problem.distances, result.solution), rel=1e-14)
    assert result.value == pytest.approx(np.nanmin(result.best_values), rel=1e-12)


def test_repaired_solution_is_flagged_and_excluded_from_rates(hopfield10):
    result = jn.solve(hopfield10, jn.presets.slf_tsp(D=50), restarts=20, check_every=2000)
    assert (result.valid_rate, result.repaired) == (0, True)
    assert sorted(result.solution) == list(range(10))
    assert "repaired" in repr(result)


@pytest.mark.parametrize("nonfinite_value", [np.nan, np.inf])
def test_diverged_restart_does_not_affect_other_restarts(hopfield10, nonfinite_value):
    states = np.array(jn.starts(SLF, hopfield10, 20))
    expected = jn.solve(hopfield10, SLF, init=states)
    states[4, 2, 3] = nonfinite_value
    result, is_unaffected = jn.solve(hopfield10, SLF, init=states), np.arange(20) != 4
    assert (result.status[4], result.valid[4]) == (jn.Status.DIVERGED, False)
    np.testing.assert_array_equal(result.solutions[is_unaffected], expected.solutions[is_unaffected])
    np.testing.assert_array_equal(result.status[is_unaffected], expected.status[is_unaffected])


def test_slf_network_diverges_without_clipping(hopfield10):
    def unclipped_activation(y):
        return jax.nn.sigmoid(y / 0.02) / 3 + 2 / 3 * (0.5 - 0.5 * y + 1.5 * y**2 + 2.5 * y**3)

    result = jn.solve(hopfield10, SLF.replace(activation=unclipped_activation), restarts=20)
    assert (result.status == "diverged").all()
    assert result.solution is None
    assert "every restart diverged" in repr(result)


def test_init_accepts_state_or_sampler(hopfield10):
    tour = np.array([3, 4, 5, 6, 7, 8, 9, 0, 2, 1])
    state = np.where(np.eye(10)[:, tour], 5, -5)
    assert (jn.solve(hopfield10, SLF, init=state, restarts=20, steps=3).solutions == tour).all()
    sampled = jn.solve(
        hopfield10, SLF, init=lambda key: jax.random.permutation(key, 10 * jnp.eye(10) - 5), restarts=20, steps=1
    )
    assert sampled.valid.all()
    assert len(np.unique(sampled.solutions, axis=0)) == 20


def test_target_stops_run_and_excludes_unfinished_restarts_from_rates(hopfield10):
    result = jn.solve(hopfield10, SLF, restarts=100_000, steps=100_000, early_stop=False, target=HOPFIELD10_OPTIMUM)
    assert (result.stopped_by, result.value) == ("target", pytest.approx(HOPFIELD10_OPTIMUM))
    assert set(result.status) == {"cut short", "not run"}
    assert result.steps.max() < 100_000
    assert np.isnan(result.valid_rate)


def test_success_rate_is_nan_when_target_would_bias_it():
    result = jn.solve(jn.load("cities20"), SLF, restarts=3000, target=3.157476, reference=3.157476, seed=1)
    assert result.stopped_by == "target"
    assert np.isnan(result.success_rate)
    assert "success" not in repr(result)


def test_final_step_is_inspected_when_check_every_exceeds_steps(hopfield10):
    result = jn.solve(hopfield10, SLF, restarts=20, check_every=10**9)
    np.testing.assert_array_equal(result.solutions, jn.solve(hopfield10, SLF, restarts=20).solutions)
    np.testing.assert_array_equal(result.best_values, result.values)


def test_target_missed_by_one_unit_does_not_stop_run():
    problem = jn.TSP(np.round(make_euclidean_tsp(10).distances * 1e7))
    best_value = jn.solve(problem, SLF, restarts=20).value
    result = jn.solve(problem, SLF, restarts=20, target=best_value - 1, reference=best_value - 1)
    assert (result.stopped_by, result.success_rate) == (None, 0)


def test_reference_affects_success_rate_but_not_solutions(hopfield10):
    unscored, scored = (jn.solve(hopfield10, SLF, restarts=20, reference=value) for value in (None, HOPFIELD10_OPTIMUM))
    np.testing.assert_array_equal(unscored.solutions, scored.solutions)
    assert unscored.success_rate is None
    assert scored.success_rate == np.mean(scored.values < HOPFIELD10_OPTIMUM + 1e-4)


@pytest.mark.parametrize("options", [{}, {"network": SLF}, {"network": SLF, "restarts": 20, "steps": 2e9}])
@pytest.mark.parametrize("time_limit", [1e-9, 0.2])
def test_time_limit_stops_long_run_with_valid_tour(hopfield10, options, time_limit):
    result = jn.solve(hopfield10, time_limit=time_limit, early_stop=False, **options)
    assert result.stopped_by == "time limit"
    assert sorted(result.solution) == list(range(10))


def test_keyboard_interrupt_returns_partial_result(hopfield10, monkeypatch, capsys):
    choose_block_count, semaphore = SegmentedRun._choose_block_count, threading.Semaphore()

    def interrupt_once(self, *arguments):
        if np.isfinite(self.control.best_cost) and semaphore.acquire(blocking=False):
            _thread.interrupt_main()
        return choose_block_count(self, *arguments)

    monkeypatch.setattr(devices, "get_core_count", lambda device: 2)
    monkeypatch.setattr(SegmentedRun, "_choose_block_count", interrupt_once)
    first, second = jn.solve([hopfield10, hopfield10], SLF, restarts=20, steps=2e9, early_stop=False)
    assert (first.stopped_by, second.stopped_by) == ("interrupt", "interrupt")
    assert first.value < 3
    assert (second.status == "not run").all()
    assert "interrupted" in capsys.readouterr().err


def test_progress_bar_is_written_to_stderr_when_requested(hopfield10, capsys):
    jn.solve(hopfield10, SLF, restarts=20)
    assert capsys.readouterr() == ("", "")
    jn.solve(hopfield10, SLF, restarts=20, progress=True)
    out, err = capsys.readouterr()
    assert not out
    assert "%|" in err


def test_list_of_problems_matches_separate_calls():
    problems = [make_euclidean_tsp(10, seed) for seed in range(3)]
    for problem, result in zip(problems, jn.solve(problems, SLF, restarts=20, reference=[1, 2, 9]), strict=True):
        np.testing.assert_array_equal(result.values, jn.solve(problem, SLF, restarts=20).values)
    assert result.success_rate == result.valid_rate > 0


def test_float64_is_scoped_to_the_call(hopfield10):
    result = jn.solve(hopfield10, SLF, restarts=300, steps=1, dtype="float64", record="outputs")
    outputs = result.history["outputs"]
    assert (outputs.astype(np.float32) != outputs).any((1, 2, 3)).all()
    assert jnp.zeros(1).dtype == np.float32


def test_long_search_bounds_retained_results(hopfield10, monkeypatch):
    monkeypatch.setattr(base, "_MAX_RETAINED_BYTES", 1)
    result = jn.solve(hopfield10)
    assert len(result.values) < result.restarts_run
    assert "of the first" in repr(result)


def test_unknown_compiler_option_is_dropped(monkeypatch):
    monkeypatch.setitem(compilation._CPU_OPTIONS, "xla_cpu_no_such_option", True)
    assert jn.solve(make_euclidean_tsp(4, seed=9), SLF, restarts=1, check_every=13).solution is not None


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("optimization_level", ["full", "quick"])
def test_compiler_options_preserve_elementary_function_accuracy(x64, optimization_level, dtype):
    x = np.random.default_rng(0).uniform(0.05, 0.95, (7, 1000)).astype(dtype)
    other_names = "tanh exp expm1 log log1p sin cos tan sinh cosh arcsin arccos arcsinh sqrt"
    for names in (["arctan"], other_names.split()):  # a program with an arctangent has different compiler options
        lowered = jax.jit(lambda x, names=names: [getattr(jnp, name)(x) for name in names]).lower(x)
        actual = compilation.compile_lowered(devices.get_default_device(), lowered, optimization_level)(x)
        assert_close(actual, [getattr(np, name)(x) for name in names], 1e-5)


def test_accelerator_batch_size_bounds_padding_and_memory():
    memory_stats = {"bytes_limit": 8 * 10**9, "bytes_in_use": 0}
    device = type("Accelerator", (), {"platform": "gpu", "memory_stats": lambda _: memory_stats})()
    for count in (1, 100, 10_000, 1_234_567):
        batch_size = plan.choose_batch_size((device,), plan.Workload(count, 10_000, np.dtype(np.float32)))
        assert count <= -(-count // batch_size) * batch_size <= 1.25 * count
        assert batch_size * 40_000 * plan.WORKING_COPIES < 8e9


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"restarts": 0}, "`restarts` must be a positive integer, but is 0"),
        ({"restarts": 2.5}, "`restarts` must be a positive integer"),
        ({"restarts": 2e9, "record": "outputs"}, "needs about .* GB.*fewer restarts"),
        ({"steps": -1}, "`steps` must be"),
        ({"seed": -1}, "`seed` must be"),
        ({"time_limit": 0}, "`time_limit` must be a finite positive"),
        ({"target": np.nan}, "`target` must be a finite"),
        ({"reference": [1, 2]}, "one for each"),
        ({"update": "sequential"}, "Unknown update.*serial"),
        ({"dtype": "int8"}, "float32 or float64"),
        ({"record": "energies"}, "Did you mean 'energy'"),
        ({"init": np.zeros((3, 3))}, r"`init` must be a state of shape \(10, 10\)"),
        ({"init": np.zeros((3, 10, 10)), "restarts": 4}, "one for each of the 4"),
        ({"network": "slf"}, "Unknown preset 'slf'.*slf_tsp"),
        ({"network": jn.presets.slf_tsp}, r"Call it: slf_tsp\(\)"),
        ({"network": None, "scale": 1}, "`scale` does not apply to MoveNetwork"),
        ({"network": jn.presets.hopfield_tank_tsp(method="rk4"), "update": "serial"}, "method='euler'"),
        ({"problem": np.zeros((4, 4))}, "jn.TSP"),
        ({"problem": make_euclidean_tsp(300_000)}, "90,000,000,000 neurons.*needs about"),
    ],
)
def test_invalid_arguments_raise_before_compilation(hopfield10, record_compilations, options, message):
    with record_compilations() as events, pytest.raises(jn.InputError, match=message):
        jn.solve(**{"problem": hopfield10, "network": SLF} | options)
    assert not events

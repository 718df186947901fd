import _thread
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnet as jn
from jaxnet.analysis.driver import BatchRun
from tests.helpers import STABLE_CIRCUIT, ExponentialGrowth, Henon, assert_close, make_euclidean_tsp

pytestmark = pytest.mark.usefixtures("disable_optimization")


@pytest.mark.parametrize(
    ("flow", "start", "end", "tolerance"),
    [
        (jn.Cai(), [4, -3, 4], [-1.543527, -1.603094, 18.606532], 2e-3),
        (jn.Lorenz(), [1, 1, 1], [-9.378570, -8.357034, 29.362325], 1e-4),
    ],
    ids=["Cai", "Lorenz"],
)
def test_flows_reach_the_reference_state(flow, start, end, tolerance):
    trajectory = jn.simulate(flow, y0=start, steps=200, dt=0.005)
    assert_close(trajectory.ts, np.linspace(0, 1, 201), 1e-14)
    np.testing.assert_array_equal(trajectory.ys[0], start)
    np.testing.assert_allclose(trajectory.ys[-1], end, atol=tolerance, rtol=0)
    assert trajectory.ys.dtype == np.float64 and not jax.config.jax_enable_x64


def test_cai_attractor_is_bounded():
    ys = jn.simulate(jn.Cai(), y0=[4, -3, 4], steps=20_000, discard=4000, dt=0.005).ys
    assert (ys.min(0) > [-31, -39, 4]).all() and (ys.max(0) < [31, 39, 69]).all()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_nearby_lorenz_trajectories_separate(dtype):
    trajectory = jn.simulate(jn.Lorenz(), y0=[[0.506127, 1, 1], [0.506, 1, 1]], steps=8000, dt=0.005, dtype=dtype)
    distance = np.linalg.norm(trajectory.ys[0] - trajectory.ys[1], axis=1)
    assert trajectory.ys.dtype == dtype
    assert distance[trajectory.ts <= 10].max() < 0.004 and distance.max() > 10
    assert dtype == "float32" or trajectory.ts[np.argmax(distance > 1)] == pytest.approx(17.9, abs=0.05)


def test_axis_order_is_grid_then_initial_states_then_time():
    a, b, starts = [1.0, 1.2, 1.4], [0.1, 0.3], np.random.default_rng(0).random((7, 2)) / 4
    trajectory = jn.simulate(Henon(), y0=starts, grid={"b": b, "a": a}, steps=7, discard=3, record_every=3)
    assert trajectory.shape == (2, 3, 7) and trajectory.ts.tolist() == [3, 6, 9]
    x, y = starts.T
    for step in range(1, 10):
        x, y = np.broadcast_arrays(1 - np.reshape(a, (3, 1)) * x**2 + y, np.reshape(b, (2, 1, 1)) * x)
        if step % 3 == 0:
            assert_close(trajectory.ys[..., step // 3 - 1, :], np.stack([x, y], -1), 1e-12)


def test_swept_dt_gives_per_trajectory_times():
    trajectory = jn.simulate(ExponentialGrowth(), y0=1, grid={"dt": [0.01, 0.02]}, steps=50)
    assert_close(trajectory.ts[:, -1], np.array([0.5, 1]), 1e-14)
    assert_close(trajectory.ys, np.exp(trajectory.ts), 1e-8)


def test_simulate_matches_solve_for_the_same_seed_and_schedules():
    problem, network = make_euclidean_tsp(5), jn.presets.slf_tsp(D=jn.Linear(1, 3), steps=12)
    record = {"energy": "energy", "first": lambda t, state, x, data: x[0].sum(-1) + t}
    runs = jn.solve(problem, network, restarts=3, seed=4, dtype="float64", record={**record, "x": "outputs"})
    trajectory = jn.simulate(network, problem, restarts=3, seed=4, record=record)
    assert_close(trajectory.history | {"x": trajectory.xs}, runs.history, 1e-8)


@pytest.mark.parametrize(
    ("network", "name", "values"),
    [
        (jn.presets.slf_tsp(), "D", [1, 2, 3]),
        (jn.presets.slf_tsp(), "scale", [0.5, 1, 2]),  # read by prepare
        (jn.presets.slf_tsp(), "start_noise", [0.1, 0.2, 0.3]),  # read by init
        (jn.presets.potts(), "c0", [-1, 0, 1]),  # does not broadcast
    ],
    ids=["D", "scale", "start_noise", "c0"],
)
def test_sweep_matches_separate_runs(network, name, values):
    def simulate_potentials(network, **options):
        return jax.tree.leaves(jn.simulate(network, make_euclidean_tsp(8), steps=3, **options).ys)[0]

    swept = simulate_potentials(network, grid={name: values})
    assert_close(swept, np.stack([simulate_potentials(network.replace(**{name: value})) for value in values]), 1e-9)
    assert abs(swept[0] - swept[2]).max() > 1e-4


def test_one_weight_can_be_swept():
    trajectory = jn.simulate(
        STABLE_CIRCUIT, y0=[0.3, -0.1], grid={"weights[0, 1]": [0, 1], "weights[1,0]": [0, 1]}, steps=100
    )
    assert_close(trajectory.ys[0, 0, -1], np.array([0.3, -0.1]) / np.e, 1e-9)
    assert_close(trajectory.ys[1, 1, -1], np.array([0.253842, 0.229181]), 1e-6)
    assert trajectory.ys[0, 1, -1, 0] == pytest.approx(0.3 / np.e)


class NoisyMap(jn.Map):
    def init(self, key, data):
        return {"key": key, "count": jnp.int32(0), "y": jnp.zeros(2)}

    def step(self, t, state, x, data):
        key, subkey = jax.random.split(state["key"])
        return {"key": key, "count": state["count"] + 1, "y": 0.5 * state["y"] + jax.random.normal(subkey, (2,))}


def test_state_may_contain_prng_keys_and_counters():
    trajectory = jn.simulate(NoisyMap(), restarts=3, steps=5)
    assert trajectory.ys["count"].tolist() == [list(range(6))] * 3 and len(np.unique(trajectory.ys["y"][:, -1])) == 6
    assert_close(jn.lyapunov(NoisyMap(), steps=40), np.log([0.5, 0.5]), 1e-12)


class MatrixShift(jn.Map):
    def step(self, t, state, x, data):
        return jnp.roll(state, 1, axis=1)


def test_y0_rows_are_initial_states_unless_the_network_needs_a_matrix():
    assert jn.simulate(Henon(), y0=[[0, 0], [0.1, 0]], steps=1).shape == (2,)
    assert jn.simulate(jn.Logistic(), y0=[0.1, 0.2, 0.3], steps=1).ys[:, 1, 0] == pytest.approx([0.36, 0.64, 0.84])
    assert jn.simulate(MatrixShift(), y0=[[1, 2], [3, 4]], steps=1).ys[1].tolist() == [[2, 1], [4, 3]]


def test_new_argument_values_do_not_recompile(record_compilations):
    jn.simulate(jn.Lorenz(), y0=[1, 1, 1], steps=10)
    with record_compilations() as events:
        jn.simulate(jn.Lorenz(rho=14), y0=[2.0, 0, 1], steps=5000, discard=3, record_every=7, dt=0.002)
    assert not events


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"y0": [1, 1]}, r"shape \(3,\).*shape \(2,\)"),
        ({"y0": [1, np.nan, 1]}, "finite"),
        ({"y0": np.ones(3) * 1j}, "real and imaginary"),
        ({"y0": np.ones((4, 3)), "restarts": 5}, "each of the 5 restarts"),
        ({"problem": [1, 1, 1]}, "y0="),
        ({"dt": -1}, "`dt` must be positive"),
        ({"stepz": 5}, "Unknown argument 'stepz'"),
        ({"grid": {"rh": [1]}}, "Did you mean 'rho'"),
        ({"grid": {"rho": 1}}, "list of numbers"),
        ({"grid": {"method": [1]}}, "numeric parameter"),
        ({"grid": {"dt": [0.1, 0]}}, "`dt` must be positive"),
        ({"grid": {"rho[1]": [1]}}, "an entry of `rho`"),
        ({"at": [0.5]}, "integer steps"),
        ({"steps": 2e9, "restarts": 1e4}, "GB of memory"),
        ({"network": Henon()}, "has no initial state"),
        ({"network": Henon(), "y0": [0, 0], "dt": 0.1}, "a map"),
        ({"network": Henon(), "y0": [0, 0, 0]}, r"shape \(3,\) into \(2,\)"),
    ],
)
def test_invalid_arguments_raise_input_error(arguments, message):
    with pytest.raises(jn.InputError, match=message):
        jn.simulate(**{"network": jn.Lorenz()} | arguments)


def test_traced_arguments_raise_input_error():
    with pytest.raises(jn.InputError, match=r"jn\.rollout"):
        jax.grad(lambda rho: jn.simulate(jn.Lorenz(rho=rho)))(28.0)


def test_ctrl_c_stops_every_worker():
    jn.settling_step(jn.Logistic(), restarts=5000, steps=1)
    threading.Timer(0.3, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        jn.settling_step(jn.Logistic(), restarts=5000, steps=2e9)
    cpu_time = time.process_time()
    time.sleep(0.2)
    assert time.process_time() - cpu_time < 0.1


def test_ctrl_c_stops_an_analysis(monkeypatch):
    run_segment, first_call = BatchRun._run_segment, threading.Semaphore()

    def interrupt_then_run(self, *arguments):
        if first_call.acquire(blocking=False):
            _thread.interrupt_main()
        return run_segment(self, *arguments)

    monkeypatch.setattr(BatchRun, "_run_segment", interrupt_then_run)
    with pytest.raises(KeyboardInterrupt):
        jn.simulate(jn.Lorenz(), steps=2 * 10**9, record_every=10**9)

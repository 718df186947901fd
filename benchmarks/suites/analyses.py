"""The speed of the dynamical analyses, in float64."""

from collections.abc import Callable, Iterator, Mapping

import jax
import numpy as np

import jaxnet as jn
from benchmarks.harness.config import Config, Row
from benchmarks.harness.timing import time_with_cooldown
from benchmarks.peers.lyapunov_solvers import LYAPYNOV_STEP_DIVISOR, make_logistic_calls, make_lorenz_calls
from benchmarks.problems.generators import make_random_tsp, make_two_neuron_circuit

_LORENZ_DT = 0.005


def measure_lyapunov(config: Config) -> Iterator[Row]:
    """Compare `jn.lyapunov` with lyapax and lyapynov. A ratio is a peer's time divided by jaxnet's.

    lyapynov's time is extrapolated from a tenth of the Lorenz steps, and from one value of the logistic map's r.
    """
    logistic_steps = 50 if config.is_quick else 10_000
    lorenz_steps, r_values = 10 * logistic_steps, np.linspace(2.5, 4, logistic_steps // 10)
    with jax.enable_x64(True):
        yield _compare_with_peers(
            "Lorenz, 100,000 RK4 steps",
            lambda: jn.lyapunov(jn.Lorenz(), y0=[1, 1, 1], steps=lorenz_steps, discard=0, dt=_LORENZ_DT),
            make_lorenz_calls(lorenz_steps, _LORENZ_DT),
            LYAPYNOV_STEP_DIVISOR,
            config,
        )
        yield _compare_with_peers(
            "logistic, 1000 values × 10,000 steps",
            lambda: jn.lyapunov(jn.Logistic(), y0=0.3, grid={"r": r_values}, steps=logistic_steps, discard=0),
            make_logistic_calls(logistic_steps, r_values),
            len(r_values),
            config,
        )


def measure_analyses(config: Config) -> Iterator[Row]:
    """Time a warm call of each analysis with its default settings."""
    grid_200, grid_1000 = np.linspace(0, 1, 200), np.linspace(0, 1, 1000)
    circuit, tsp = make_two_neuron_circuit(), make_random_tsp(100)
    calls: dict[str, Callable[[], object]] = {
        "simulate: Lorenz, 10,000 steps": lambda: jn.simulate(jn.Lorenz()),
        "simulate: the same, 1000 starts": lambda: jn.simulate(jn.Lorenz(), restarts=1000),
        "lyapunov: the neuron, 200 × 200 of z0 and λ": lambda: jn.lyapunov(
            "slf_neuron", grid={"z0": grid_200, "lam": grid_200}
        ),
        "lyapunov: the neuron at 3000 steps": lambda: jn.lyapunov("slf_neuron", at=range(3000)),
        "lyapunov: k = 1 of 10,000 neurons": lambda: jn.lyapunov("slf_tsp", tsp, k=1),
        "bifurcation: logistic, 1000 values": lambda: jn.bifurcation(jn.Logistic(), "r", 3 + grid_1000),
        "bifurcation: Lorenz, 1000 values": lambda: jn.bifurcation(jn.Lorenz(), "rho", 200 * grid_1000),
        "classify: logistic, 1000 values": lambda: jn.classify(jn.Logistic(), grid={"r": 3 + grid_1000}),
        "equilibria: Cai": lambda: jn.equilibria(jn.Cai()),
        "basins: two-neuron circuit, 200 × 200": lambda: jn.basins(circuit, 2 * grid_200 - 1, 2 * grid_200 - 1),
    }
    for name, call in list(calls.items())[: 1 if config.is_quick else None]:
        yield {"call": name, "seconds": time_with_cooldown({name: call}, config.repeat_count)[name]}


def _compare_with_peers(
    task: str,
    jaxnet_call: Callable[[], object],
    peer_calls: Mapping[str, Callable[[], object]],
    lyapynov_factor: float,
    config: Config,
) -> Row:
    """Return the time of `jaxnet_call`, and each peer's ratio to it. `config.is_quick` omits the peers.

    lyapynov does only part of the task, so its time is multiplied by `lyapynov_factor`.
    """
    calls = {"jaxnet": jaxnet_call, **({} if config.is_quick else peer_calls)}
    seconds = time_with_cooldown(calls, config.repeat_count)
    jaxnet_seconds = seconds.pop("jaxnet")
    ratios = {
        f"× {peer}": peer_seconds / jaxnet_seconds * (lyapynov_factor if peer == "lyapynov" else 1)
        for peer, peer_seconds in seconds.items()
    }
    return {"task": task, "seconds": jaxnet_seconds, **ratios}

"""The dimod sampler's initial states, temperatures and sweep counts."""

import dimod
import numpy as np
import pandas as pd
import pytest

import jaxnet as jn
from jaxnet.interop.ocean import HopfieldSampler

pytestmark = pytest.mark.usefixtures("disable_optimization")

# A ferromagnetic chain in a weak field. Both uniform states are local minima.
CHAIN = dimod.BQM(dict.fromkeys("dbac", 0.25), {("d", "b"): -1, ("b", "a"): -1, ("a", "c"): -1}, 0, "SPIN")
STATES = [{"a": 1, "b": -1, "c": -1, "d": -1}, {"a": -1, "b": 1, "c": 1, "d": -1}]


def list_samples(samples):
    return [dict(sample) for sample in samples.samples(sorted_by=None)]


def test_zero_sweeps_return_initial_states():
    sample = HopfieldSampler().sample
    for states in (STATES, pd.DataFrame(STATES), ((pd.DataFrame(STATES) > 0).to_numpy(), list("abcd"))):
        assert list_samples(sample(CHAIN, num_sweeps=0, initial_states=states)) == STATES
    binary = CHAIN.change_vartype("BINARY", inplace=False)
    tiled = sample(binary, num_sweeps=0, num_reads=4, initial_states=STATES, initial_states_generator="tile")
    assert list_samples(tiled.change_vartype("SPIN")) == STATES * 2
    assert len(sample(CHAIN, num_sweeps=0, num_reads=200, seed=2**40).aggregate()) == 16


def test_low_temperature_sweeps_stay_in_local_minimum():
    states = [dict.fromkeys("abcd", spin) for spin in (1, -1)] * 100
    for sweep_count in (1, 20):
        samples = HopfieldSampler().sample(CHAIN, initial_states=states, beta_range=(50, 50), num_sweeps=sweep_count)
        assert list_samples(samples) == states


def test_last_sweep_uses_final_beta():
    # From its ground state, one Metropolis sweep excites a free spin with probability exp(−2β·h).
    model = dimod.BQM(dict.fromkeys(range(4), 3), {}, 0, "SPIN")
    options = {"initial_states": dict.fromkeys(range(4), -1), "initial_states_generator": "tile", "num_reads": 2000}
    for sweep_count in (1, 2):
        samples = HopfieldSampler().sample(model, beta_range=(50, 0.2), num_sweeps=sweep_count, seed=0, **options)
        assert (samples.record.sample > 0).mean() == pytest.approx(np.exp(-1.2), abs=0.02)


@pytest.mark.parametrize("network", [jn.SimulatedBifurcation(progress=1), "slf_spins"])
def test_other_networks_start_from_initial_states(network):
    states = [dict.fromkeys("abcd", spin) for spin in (1, -1)]
    assert list_samples(HopfieldSampler(network).sample(CHAIN, initial_states=states, num_sweeps=1, seed=0)) == states


@pytest.mark.parametrize(
    ("network", "options", "message"),
    [
        (None, {"beta_range": (0, 1)}, "`beta_range` must be"),
        (None, {"num_sweeps": -1}, "`num_sweeps` must be"),
        (None, {"initial_states": {"a": 1}}, "mismatch"),
        (None, {"initial_states": dict.fromkeys("abcd", 2)}, "`initial_states` must"),
        ("simulated_bifurcation", {"beta_range": (1, 2)}, "no temperature"),
    ],
)
def test_invalid_options_raise(network, options, message):
    with pytest.raises(jn.InputError, match=message):
        HopfieldSampler(network).sample(CHAIN, **options)

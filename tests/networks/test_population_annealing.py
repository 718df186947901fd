import itertools
from unittest.mock import Mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import sparse

import jaxnet as jn
from jaxnet.engine.jobs import Job, RunOptions
from jaxnet.networks.population_annealing import Population
from jaxnet.networks.replica_sweeps import REPLICA_COUNT
from jaxnet.solving.search.spin_phases import get_phases
from jaxnet.solving.search.spin_search import SpinSearch
from jaxnet.solving.tasks import Task

pytestmark = pytest.mark.usefixtures("disable_optimization")

NETWORK = jn.presets.population_annealing()


def make_ising(field_type):
    """Return a model of 10 spins whose fields are bytes, bytes except for two spins, or floats."""
    rng = np.random.default_rng(0)
    J, h = np.triu(rng.integers(-3, 4, (10, 10)), 1).astype(float), rng.integers(-2, 3, 10)
    if field_type == "mixed":
        h[[4, 7]] = 150, -150
    return jn.Ising(J * (rng.uniform(0.5, 1, J.shape) if field_type == "float" else 1), h)


def make_planted_graph(vertex_count, mean_degree, draw_magnitudes=np.ones):
    """Return Max-Cut on a random graph in which one partition cuts exactly the positive edges, and its optimum."""
    rng = np.random.default_rng(0)
    rows, columns = np.triu(rng.random((vertex_count, vertex_count)) < mean_degree / vertex_count, 1).nonzero()
    sides = rng.choice([-1, 1], vertex_count)
    weights = -sides[rows] * sides[columns] * draw_magnitudes(len(rows))
    return jn.MaxCut(sparse.coo_array((weights, (rows, columns)), (vertex_count,) * 2)), weights.clip(0).sum()


@pytest.mark.parametrize("field_type", ["byte", "mixed", "float"])
def test_sweeps_match_exact_descent_and_the_boltzmann_mean_energy(field_type):
    problem = make_ising(field_type)
    data = NETWORK.prepare(problem)
    assert data.wide_count == {"byte": 0, "mixed": 2, "float": 10}[field_type]
    initial = -np.random.default_rng(0).integers(0, 2, (10, REPLICA_COUNT), np.int8)

    @jax.jit
    def run_sweeps(log_temperature):
        def run_sweep(replicas, seed):
            replicas = data.run_sweep(replicas, jnp.full(10, log_temperature), seed)
            return replicas, (replicas | 1, data.compute_relative_energies(replicas))

        return jax.lax.scan(run_sweep, initial, np.arange(600, dtype=np.uint32))[1]

    spins, energies = map(np.asarray, run_sweeps(-np.inf))
    expected, couplings = initial | 1, problem.J + problem.J.T
    for i in data.spin_order:
        expected[i] *= np.where(expected[i] * (couplings[i] @ expected + problem.h[i]) > 0, -1, 1).astype(np.int8)
    np.testing.assert_array_equal(spins[0], expected)
    expected_energies = problem.evaluate(expected.T) - problem.evaluate(np.ones(10))
    np.testing.assert_allclose(data.unit * energies[0], expected_energies, atol=1e-3)

    temperature = 6.0
    all_energies = problem.evaluate(list(itertools.product([-1, 1], repeat=10)))
    weights = np.exp((all_energies.min() - all_energies) / temperature)
    samples = np.asarray(run_sweeps(float(np.log(temperature / data.unit)))[0])[50:].swapaxes(1, 2)
    assert problem.evaluate(samples).mean() == pytest.approx(np.average(all_energies, weights=weights), abs=0.5)


def test_resampling_copies_replicas_in_proportion_to_their_boltzmann_factors():
    problem, network = make_ising("byte"), NETWORK.replace(temperature=2.0)
    data = network.prepare(problem)
    masks = -np.random.default_rng(0).integers(0, 2, (10, REPLICA_COUNT), np.int8)
    state = Population(masks.ravel(), np.uint32(0), np.float32(4))
    parents = np.asarray(jax.jit(lambda state: network._select_parents(state, data))(state))
    energies = problem.evaluate(masks.T | 1)
    weights = np.exp(-energies * (1 / 2 - 1 / 4) / (data.unit * data.field_scale))
    assert energies[parents[0]] == energies.min()
    counts, expected_counts = np.bincount(parents[1:], minlength=REPLICA_COUNT), weights / weights.mean()
    assert (abs(counts - expected_counts) < 1).sum() >= REPLICA_COUNT - 1  # one copy is replaced by the best
    assert counts.max() >= 2


def test_default_search_runs_a_population_to_the_planted_optimum():
    problem, optimum = make_planted_graph(520, 12)
    result = jn.solve(problem, target=optimum)
    assert isinstance(result.network, jn.PopulationAnnealing)
    assert (result.value, problem.evaluate(result.solution), result.stopped_by) == (optimum, optimum, "target")


def test_long_round_of_populations_is_split_into_short_runs_and_one_long_run():
    driver = Mock(**{"runner.tracker_config.block_length": 50})
    search = SpinSearch(Mock(**{"problem.n": 1020}), driver)

    def split_round(network, steps):
        return [(job.restarts, job.steps) for job in search.split_round(Job(None, network, 2, steps))]

    assert split_round(NETWORK, 5000) == [(8, 550), (2, 2800)]
    assert split_round(NETWORK, 3200) == [(2, 3200)]
    assert split_round(jn.presets.annealed_hopfield(), 5000) == [(2, 5000)]


def test_single_restart_stops_within_a_block():
    problem, optimum = make_planted_graph(520, 12)
    first_sweep, annealed = (jn.solve(problem, NETWORK, restarts=1, steps=steps) for steps in (1, 70))
    assert (first_sweep.steps[0], annealed.steps[0]) == (1, 70)
    assert first_sweep.value < 0.8 * optimum and annealed.value == optimum


def test_default_search_keeps_independent_restarts_where_a_population_gains_nothing():
    def get_network_type(problem, kernel=None, network=None):
        options = RunOptions.from_arguments(None, 0, "synchronous", True, kernel)
        network = network or jn.presets.annealed_hopfield()
        task = Task(problem, network, options, (jax.devices("cpu")[0],), None, None, None, None, None, True)
        return type(get_phases(task)[-1].network)

    problem, rng = make_planted_graph(520, 12)[0], np.random.default_rng(0)
    assert get_network_type(problem) is get_network_type(problem.to_qubo()) is jn.PopulationAnnealing
    assert get_network_type(problem, kernel="pallas") is jn.DiscreteHopfield
    assert get_network_type(problem, network=jn.presets.annealed_hopfield(relative=False)) is jn.DiscreteHopfield
    for arguments in [(400, 12), (520, 4), (520, 12, rng.random), (520, 12, lambda count: rng.integers(20, 40, count))]:
        assert get_network_type(make_planted_graph(*arguments)[0]) is jn.DiscreteHopfield


def test_traced_weights_raise_an_input_error():
    with pytest.raises(jn.InputError, match="traced"):
        jax.eval_shape(lambda J: NETWORK.prepare(jn.Ising(J)).thresholds, np.ones((4, 4)))

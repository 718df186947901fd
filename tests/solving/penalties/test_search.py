"""The default search on QUBOs with penalty terms."""

import dataclasses

import dimod
import jax
import numpy as np
import pytest
from scipy import optimize

import jaxnet as jn
from benchmarks.problems import penalty_qubos as qubos
from jaxnet.engine.jobs import RunOptions
from jaxnet.interop.ocean import HopfieldSampler
from jaxnet.solving.penalties import search
from jaxnet.solving.tasks import Task

pytestmark = pytest.mark.usefixtures("disable_optimization")

KNAPSACK_QUBO, KNAPSACK_SOURCE = qubos.generate_knapsack(16, 1, 10**5, 1)
KNAPSACK = KNAPSACK_QUBO.to_ising()  # the sampler's form, so that all tests share their compiled code
OPTIMUM = np.nanmin(KNAPSACK_SOURCE.compute_costs(np.arange(2**16)[:, None] >> np.arange(16) & 1))


def test_knapsack_with_slack_bits_is_solved_through_its_constraint():
    result = jn.solve(KNAPSACK)
    assert result.value == OPTIMUM == KNAPSACK.evaluate(result.solution)
    assert (result.origin, result.settings["constraints"]) == ("reformulated", 1)
    assert jn.solve(KNAPSACK, start=result.solution, time_limit=1e-3).value == OPTIMUM


def test_target_ends_the_search():
    result = jn.solve(KNAPSACK, target=OPTIMUM, time_limit=60)
    assert (result.value, result.stopped_by) == (OPTIMUM, "target")


def test_possibly_infeasible_program_runs_in_full_after_a_short_trial_that_is_the_best(monkeypatch):
    step_limits, run_phase, reformulate = [], search.PenaltySearch._run_phase, search.reformulate

    def record_phase(self, task, seconds):
        if is_program := isinstance(task.problem, jn.BinaryProgram):
            step_limits.append(task.sufficient_steps)
        # These runs are short, and keep the batch size of the other tests.
        return run_phase(self, task._replace(steps=100 if is_program else 1, sufficient_steps=np.inf), seconds)

    monkeypatch.setattr(search.PenaltySearch, "_run_phase", record_phase)
    monkeypatch.setattr(search, "reformulate", lambda *args: reformulate(*args)._replace(may_be_infeasible=True))
    assert jn.solve(KNAPSACK).origin == "reformulated"
    assert np.isfinite(step_limits).tolist() == [True, False]


def test_run_without_a_feasible_solution_is_repeated_for_longer(monkeypatch):
    durations, run_phase, reformulate = [], search.PenaltySearch._run_phase, search.reformulate

    def fail_first_run(self, task, seconds):
        result = run_phase(self, task, 0.01)
        durations.extend([seconds] * isinstance(task.problem, jn.BinaryProgram))
        return dataclasses.replace(result, solution=None) if not task.network.serial and len(durations) == 1 else result

    monkeypatch.setattr(search.PenaltySearch, "_run_phase", fail_first_run)
    monkeypatch.setattr(search, "reformulate", lambda *args: reformulate(*args)._replace(may_be_infeasible=False))
    jn.solve(KNAPSACK, time_limit=60)
    assert durations[1] == 2 * durations[0]


def test_search_without_a_time_limit_ends_soon_if_all_methods_tie(monkeypatch):
    tasks, run_phase = [], search.PenaltySearch._run_phase

    def record_phase(self, task, seconds):
        tasks.append(task)
        return run_phase(self, task._replace(steps=1 if task.network.serial else 100, sufficient_steps=np.inf), seconds)

    monkeypatch.setattr(search.PenaltySearch, "_run_phase", record_phase)
    qubo, source = qubos.generate_selection(KNAPSACK.n, 5, 0)
    assert jn.solve(qubo.to_ising()).value == pytest.approx(np.sort(source.c)[:5].sum())
    assert [task.network.serial for task in tasks] == [True, True, False, True]
    assert np.isfinite(tasks[2].sufficient_steps)


def test_search_on_dense_couplings_runs_smaller_batches():
    def get_batch_size(problem):
        options = RunOptions.from_arguments(None, 0, "synchronous", True, None)
        task = Task(problem, jn.presets.multipliers(), options, (jax.devices("cpu")[0],), *[None] * 5, True)
        return task.make_plan().batch_size

    dense, linear = (generate(200, 10, 0).source for generate in (qubos.generate_portfolio, qubos.generate_selection))
    assert get_batch_size(dense) == 16 < get_batch_size(linear)


def test_sampler_returns_the_result_of_the_search_and_every_read():
    samples = HopfieldSampler().sample(dimod.BQM(KNAPSACK_QUBO.Q, "BINARY"), num_reads=17, seed=0)
    assert len(samples) == 17 and samples.first.energy + KNAPSACK_QUBO.offset == OPTIMUM


def test_weak_penalty_gives_the_infeasible_optimum():
    costs = np.random.default_rng(0).uniform(4, 5, KNAPSACK.n)
    qubo = qubos.build_cardinality(costs, None, 10, 1).qubo
    values = np.sort(costs).cumsum() + (np.arange(1, qubo.n + 1) - 10) ** 2
    result = jn.solve(qubo.to_ising(), target=values.min())
    assert (result.solution > 0).sum() == 8 and result.value == pytest.approx(values.min())


def test_tabu_network_crosses_the_barriers_of_a_sparse_assignment():
    costs = np.random.default_rng(0).integers(1, 100, (4, 4))
    Q = np.pad(qubos.build_permutation(costs, None, 10**6).qubo.Q, (0, 32))
    result = jn.solve(jn.QUBO(Q + np.diag(np.arange(48) >= 16) * 1e7, offset=8e6), "tabu", restarts=2, dtype="float64")
    assert result.value == costs[optimize.linear_sum_assignment(costs)].sum()


def test_tabu_network_rejects_other_problems():
    with pytest.raises(jn.InputError, match="must be an Ising model, a QUBO or a MaxCut for TabuNetwork"):
        jn.solve(jn.load("cities8"), "tabu")
    with pytest.raises(jn.InputError, match="TabuNetwork does not apply to BinaryProgram"):
        jn.solve(KNAPSACK_SOURCE, "tabu")

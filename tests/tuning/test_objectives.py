"""The objectives of `tune`: their statistics, and the parameters that each one selects."""

import itertools
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnet as jn
from jaxnet.tuning import evaluation, warm_up
from jaxnet.tuning.comparison import compare_restarts, is_improvement
from jaxnet.tuning.evolution_strategies import EvolutionStrategy
from jaxnet.tuning.objectives import ScoredRestarts, SuccessRate, TimeToSolution
from jaxnet.tuning.parameter_transform import ParameterTransform
from tests.helpers import make_euclidean_tsp

pytestmark = pytest.mark.usefixtures("disable_optimization")

SEGMENT = jn.Function(lambda x: x[0], [(0, 1)], name="segment")


def make_restarts(losses, steps=100):
    """Return valid restarts, of which those with a loss of 0 succeed."""
    losses = np.asarray(losses, float)
    return ScoredRestarts(losses, 0 * losses, losses >= 0, losses, losses == 0, np.full(len(losses), steps), 1000)


@pytest.mark.parametrize("count", [1, 2, 5])
def test_best_of_is_the_mean_minimum_of_all_subsets(count):
    losses = np.random.default_rng(0).integers(6, size=10)
    expected = np.mean([min(subset) for subset in itertools.combinations(losses, count)])
    objective, restarts = jn.BestOf(count), make_restarts(losses)
    assert objective.summarize([restarts]) == pytest.approx(expected)
    assert objective.compute_pseudo_values(restarts).mean() == pytest.approx(0.97 * expected + 0.03 * losses.mean())


def test_pseudo_values_give_the_standard_error_of_best_of():
    samples = np.random.default_rng(0).standard_normal((400, 256))
    values = np.array([jn.BestOf(8).compute_pseudo_values(make_restarts(losses)) for losses in samples])
    assert values.std(1).mean() / np.sqrt(256) == pytest.approx(values.mean(1).std(), rel=0.15)


def test_time_to_solution_has_the_influence_of_one_more_success():
    fewer, more = (make_restarts(np.arange(1000) >= count) for count in (300, 301))
    values = TimeToSolution().compute_pseudo_values(fewer)
    assert np.exp(values.mean()) == pytest.approx(100 * np.log(0.01) / np.log(0.7))
    difference = TimeToSolution().compute_pseudo_values(more).mean() - values.mean()
    assert (values[0] - values[-1]) / 1000 == pytest.approx(difference, rel=0.01)


def test_run_without_success_is_not_improved_by_shortening():
    failures, one_success = np.arange(1, 65), np.arange(64)
    short, long, successful = (
        TimeToSolution().compute_pseudo_values(make_restarts(*arguments)).mean()
        for arguments in ((failures, 1), (failures, 1000), (one_success, 1000))
    )
    assert short == pytest.approx(long) and successful < short
    mixed = make_restarts(np.ones(64))._replace(steps=np.repeat([100, 200], 32))
    assert np.diff(TimeToSolution().compute_pseudo_values(mixed)[[0, -1]]) > 0  # the gradient still counts the steps


def test_best_restarts_give_a_gradient_while_none_succeeds():
    values = SuccessRate().compute_pseudo_values(make_restarts(np.arange(1, 65)))
    assert values.mean() == pytest.approx(0) and values[0] < values[-1]


@pytest.mark.parametrize(("success_count", "expected"), [(1, False), (2, False), (10, True)])
def test_few_first_successes_are_not_a_significant_time_to_solution(success_count, expected):
    losses = np.random.default_rng(1).random((2, 1024))
    losses[1, :success_count] = 0
    comparison = compare_restarts(TimeToSolution(), [make_restarts(losses[0])], [make_restarts(losses[1])])
    assert is_improvement(comparison, is_default_loss=True) == expected


def test_comparison_has_the_standard_error_of_best_of_with_few_restarts():
    objective, samples = jn.BestOf(32), np.random.default_rng(1).random((200, 64))
    problems = list(map(make_restarts, samples))
    expected = np.std([objective.compute_pseudo_values(restarts).mean() for restarts in problems]) * np.sqrt(2 / 8)
    assert compare_restarts(objective, problems[:8], problems[8:16]).error == pytest.approx(expected, rel=0.2)


class Gamble(jn.Map):
    """The output is 0.4 + risk·(0.2 + u) with u uniform in ±1, so that `risk` worsens the mean and improves the best.

    It stays at 1 for 20 steps.
    """

    broadcasts: ClassVar[bool] = True

    risk: float = jn.parameter(0.3)

    def init(self, key, data):
        return jax.random.uniform(key, (1,), minval=-1)

    def step(self, t, state, x, data):
        return state

    def outputs(self, t, state, data):
        return jnp.where(t < 20, 1, jnp.clip(0.4 + self.risk * (0.2 + state), 0, 1))


def tune_gamble(objective, params="risk", risk=0.3, **options):
    defaults = {"steps": 20, "updates": 16, "restarts": 128, "bounds": {"risk": (0, 0.9)}}
    return jn.tune(Gamble(risk), SEGMENT, params, objective=objective, **defaults | options)


def test_mean_avoids_the_risk_that_best_of_takes():
    assert tune_gamble("mean", updates=40).network.risk < 0.1
    tuned = tune_gamble(jn.BestOf(8))
    assert tuned.network.risk > 0.5
    assert tuned.settings["objective"] == "BestOf(8)" and "BestOf(8) gap" in str(tuned)


@pytest.mark.parametrize("reference", [None, 0, [0], {"segment": 0}])
def test_success_rate_rises_from_zero(reference):
    tuned = tune_gamble("success_rate", reference=reference)
    assert tuned.network.risk > 0.75
    assert (tuned.before.objective, tuned.after.objective) == (0, pytest.approx(0.17, abs=0.05))


def test_reference_defines_success():
    tuned = tune_gamble("success_rate", risk=0.7, reference=0.55)
    assert tuned.network.risk < 0.15 and tuned.after.objective > 0.9


def test_time_to_solution_tunes_steps_with_all_parameters():
    network = Gamble(0.6, steps=200)
    tuned = jn.tune(network, SEGMENT, "all", objective="time_to_solution", updates=19, restarts=128)
    assert list(tuned.parameters) == ["risk", "steps"] and 20 <= tuned.network.steps < 40
    assert tuned.after.objective < tuned.before.objective / 10
    assert (tuned.history["steps"][0], type(tuned.network.steps)) == (200, int)


@pytest.mark.parametrize(("steps", "short_steps"), [(600, 25), (40, 2)])
def test_warm_up_holds_a_short_run_and_is_discarded_if_that_never_succeeds(steps, short_steps, monkeypatch):
    monkeypatch.setattr("jaxnet.tuning.budget._CYCLE_UPDATES", 20)
    plan = warm_up._TIMED_WARM_UP
    monkeypatch.setattr(warm_up, "_TIMED_WARM_UP", plan._replace(cycles=plan.cycles[-2:]))
    bounds = {"risk": (0, 0.9)}
    tuned = jn.tune(Gamble(0.6, steps=steps), SEGMENT, "all", objective="time_to_solution", restarts=128, bounds=bounds)
    assert (tuned.history["steps"][:40] == short_steps).all()
    assert tuned.history["steps"][40] == (short_steps if short_steps >= 20 else steps)
    assert tuned.improved and 20 <= tuned.network.steps < 40 and tuned.network.risk > 0.75


class AnnealedGamble(Gamble):
    """A `Gamble` whose output stays at 1 until t = 990, so that only a stretched anneal ends within a short run."""

    anneals: ClassVar[bool] = True

    def outputs(self, t, state, data):
        return super().outputs(t - 970, state, data)


def test_warm_up_for_best_of_stretches_the_anneal_over_short_runs(monkeypatch):
    monkeypatch.setattr("jaxnet.tuning.budget._CYCLE_UPDATES", 20)
    step_counts, create_job = [], evaluation._create_job

    def record_step_count(trial, part, network):
        step_counts.append(part.steps)
        return create_job(trial, part, network)

    monkeypatch.setattr(evaluation, "_create_job", record_step_count)
    network, bounds = AnnealedGamble(0.1, steps=1000), {"risk": (0, 0.9)}
    tuned = jn.tune(network, SEGMENT, "risk", objective=jn.BestOf(8), restarts=128, bounds=bounds)
    assert [count for count, _ in itertools.groupby(step_counts)] == [50, 150, 1000]
    assert tuned.history["risk"][39] > 0.5 and tuned.history["loss"][39] < tuned.history["loss"][0]
    assert tuned.improved and (tuned.network.steps, tuned.network.anneal_span) == (1000, None)


@pytest.mark.parametrize(("objective", "is_converged"), [(jn.BestOf(8), True), ("mean", False)])
def test_convergence_test_discounts_a_sampling_error_of_the_best_restarts(objective, is_converged, monkeypatch):
    compare_points = evaluation.TrialRunner.compare_points

    def raise_baseline_costs(*arguments):
        """Give all points the first point's results, and raise the costs of only that point."""
        return [
            (case, [first._replace(best_costs=first.best_costs + 0.1), *[first] * len(others)])
            for case, (first, *others) in compare_points(*arguments)
        ]

    monkeypatch.setattr(evaluation.TrialRunner, "compare_points", raise_baseline_costs)
    tuned = jn.tune(Gamble(0.6, steps=40), SEGMENT, "risk", objective=objective, updates=2, restarts=128)
    assert tuned.converged is is_converged


def test_elite_fraction_relaxes_best_of():
    restarts = make_restarts(np.random.default_rng(0).random(64))
    relaxed = jn.BestOf(32).compute_pseudo_values(restarts._replace(elite_fraction=1 / 4))
    assert (relaxed == jn.BestOf(4).compute_pseudo_values(restarts)).all()


def test_elite_fraction_counts_the_best_restarts_as_successes():
    values = SuccessRate().compute_pseudo_values(make_restarts(np.arange(1, 65) / 1e3)._replace(elite_fraction=1 / 4))
    assert (values < values.mean()).tolist() == [True] * 16 + [False] * 48


def test_steps_stay_within_their_bounds():
    tuned = tune_gamble("time_to_solution", "steps", 0.8, steps=200, bounds={"steps": (100, 300)})
    assert 100 <= tuned.history["steps"].min() <= tuned.network.steps + 1 < 120


def test_function_receives_groups_of_decoded_results():
    def compute_spread_error(group):
        assert group.problem is SEGMENT and group.solutions.shape == (8, 1) and group.valid.all()
        np.testing.assert_array_equal(group.values, SEGMENT.evaluate(group.solutions))
        return (np.ptp(group.values) - 0.15) ** 2

    tuned = tune_gamble(compute_spread_error, group_size=8)
    assert tuned.network.risk == pytest.approx(0.15 / (2 * 7 / 9), rel=0.25)


def test_groups_of_the_screening_have_distinct_restarts():
    distinct_counts = []

    def success_rate(group):
        distinct_counts.append(len(np.unique(group.values)))
        return np.median(group.values)

    tuned = tune_gamble(success_rate, group_size=8, starts=2, updates=1, risk=0.1, bounds={"risk": (0.05, 0.2)})
    assert min(distinct_counts) == 8
    assert "success" not in str(tuned)  # the function's name does not select the built-in objective's row


def test_covariance_is_unchanged_by_a_constant_rounding_error():
    strategy = EvolutionStrategy(ParameterTransform(Gamble(), ["risk"], {}), 0.5, np.random.default_rng(0))
    strategy._adapt_covariance(np.full(4, 2.0**-54), np.ones((4, 1)), 1)
    assert strategy.precondition_step(np.ones(1)) == 1


def test_large_groups_give_no_significance_to_noise():
    rng = np.random.default_rng(0)
    tuned = tune_gamble(lambda group: rng.random(), group_size=128, restarts=256, updates=1)
    assert tuned.unconverged == {}
    assert tuned.comparisons["training"].error == pytest.approx(np.sqrt(2 / 12 / 32), rel=0.3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"objective": "median"}, "time_to_solution"),
        ({"objective": jn.BestOf}, r"jn.BestOf\(count\)"),
        ({"objective": jn.BestOf(100)}, "`restarts` must be at least 200 for BestOf"),
        ({"objective": "success_rate", "gradient": "exact"}, "must be 'mean'"),
        ({"objective": "success_rate", "loss": lambda t, state, x, data: 0.0}, "`loss` must be None"),
        ({"objective": lambda group: group.values}, r"real scalar, but returns float64 of shape \(16,\)"),
        ({"objective": "mean", "reference": {"segmnt": 0}}, "Did you mean 'segment'"),
        ({"objective": "mean", "reference": [0, 1]}, "one for each"),
        ({"objective": "mean", "params": ["risk", "steps"], "gradient": "exact"}, "no derivative"),
        ({"objective": "mean", "starts": 0}, "`starts`"),
    ],
)
def test_invalid_objective_raises_input_error(options, message):
    with pytest.raises(jn.InputError, match=message):
        tune_gamble(**options)


def test_tuned_steps_stretch_the_anneal():
    tuned = jn.tune(jn.presets.slf_tsp(), make_euclidean_tsp(4), "steps", steps=20, updates=1, restarts=2)
    assert tuned.candidate.anneal_span == 20 != tuned.candidate.steps
    assert str(tuned).splitlines()[2].split() == ["steps", "20", str(tuned.candidate.steps)]

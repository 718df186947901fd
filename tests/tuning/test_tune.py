"""`tune`: both gradient estimators, bounds, the final comparison, Ctrl-C and argument validation."""

import _thread
import itertools
import time

import equinox as eqx
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
import pytest

import jaxnet as jn
from jaxnet.io.serialization import saved_files
from jaxnet.tuning.evolution_strategies import EvolutionStrategy
from jaxnet.tuning.parameter_names import get_tunable_names
from jaxnet.tuning.parameter_transform import ParameterTransform
from tests.helpers import make_euclidean_tsp, sample_initial_state

SLF = jn.presets.slf_tsp()
TWO_SPINS = jn.Ising(None, [1.0, -1.0])


class Gain(eqx.Module):
    factor: float = 1.0
    shape: object = jnp.tanh


class Accumulator(jn.Map):
    """Neuron 0 accumulates `rate`, and neuron 1 equals `part.factor`."""

    rate: float = jn.parameter(jn.Piecewise([1.0, 1.0, 1.0]))
    part: Gain = Gain()

    def init(self, key, data):
        return jnp.zeros(2)

    def step(self, t, state, x, data):
        return jnp.stack([state[0] + self.rate, self.part.factor])


def compute_squared_error(t, state, x, data):
    return (state[0] - 8) ** 2 + (state[1] - 0.5) ** 2


def tune_accumulator(**options):
    defaults = {"steps": 4, "restarts": 64, "loss": compute_squared_error}
    return jn.tune(Accumulator(), TWO_SPINS, ["rate", "part"], **defaults | options)


def test_network_without_valid_tours_is_tuned_to_short_tours(tmp_path):
    start = SLF.replace(D=6, lam=0.73, beta=0.005)
    validation = [make_euclidean_tsp(10, 100 + seed) for seed in range(4)]
    problems = [make_euclidean_tsp(10, seed) for seed in range(8)]
    tuned = jn.tune(start, problems, ["A", "B", "D", "lam"], steps=700, updates=20, restarts=256, validation=validation)
    assert (tuned.before.valid_rate, tuned.improved, tuned.network.steps) == (0, True, 700)
    results = jn.solve(validation, tuned.network.replace(steps=2000), steps=700, restarts=100)
    assert np.mean([result.valid_rate for result in results]) == pytest.approx(tuned.after.valid_rate, abs=0.05)
    assert tuned.after.valid_rate > 0.9
    assert tuned.after.mean_gap < 0.05
    assert (tuned.history["D"][0], len(tuned.history["loss"])) == (pytest.approx(6), 20)
    assert len(jn.plot.tuning(tuned).lines) == 4
    plt.close("all")
    jn.save(tmp_path / "tuned.json", tuned)
    assert str(saved_files.load_value(tmp_path / "tuned.json")) == str(tuned)


@pytest.mark.parametrize(
    "options",
    [{}, {"gradient": "exact"}, {"optimizer": optax.sgd(optax.linear_schedule(0.3, 0, 40))}],
    ids="".join,
)
def test_schedule_and_custom_submodule_minimize_a_custom_loss(options):
    tuned = tune_accumulator(**{"updates": 40} | options)
    assert tuned.before.loss == 16.25
    assert tuned.after.loss < 0.3
    assert (tuned.network.part.shape, tuned.history["rate"].shape) == (jnp.tanh, (40, 3))


def test_tuning_respects_bounds_and_is_reproducible():
    tuned, repeated = (tune_accumulator(updates=15, bounds={"rate": (0, 1.5)}) for _ in range(2))
    assert 1.3 < tuned.history["rate"].max() <= 1.5
    np.testing.assert_array_equal(tuned.history["rate"], repeated.history["rate"])


def test_worse_network_is_not_returned():
    tuned = tune_accumulator(updates=3, optimizer=optax.scale(0.3))  # gradient ascent
    assert tuned.comparisons["training"].after.loss > tuned.before.loss == tuned.after.loss
    assert (tuned.improved, tuned.network is tuned.given) == (False, True)
    assert tuned.candidate.rate.values.mean() < 1
    assert "rejected" in str(tuned) and f"{tuned.comparisons['training'].after.loss:.4g}" in str(tuned)


def test_all_names_every_finite_float_parameter():
    network = SLF.replace(D=jn.Linear(1, 2), I0=lambda s: s)
    expected = "A B D diagonal local_diagonal local_hardening lam eps k alpha z0 beta start_noise start_shift"
    assert get_tunable_names(network) == [*expected.split(), "bias_rate", "bias_noise"]
    assert get_tunable_names(network, counts_steps=True) == [*get_tunable_names(network), "step_momentum"]
    assert get_tunable_names(Accumulator()) == ["rate", "factor"]
    assert "resistance" not in get_tunable_names(jn.presets.improved_hopfield_tsp())


def test_all_omits_couplings_and_a_disabled_decay():
    assert get_tunable_names(jn.presets.annealed_hopfield()) == ["temperature"]
    assert not {"weights", "biases"} & set(get_tunable_names(jn.presets.slf_neuron()))
    assert "beta" not in get_tunable_names(SLF.replace(beta=0, z0=jn.Linear(1, 0.1)))


class PrefixFlip(jn.Map):
    """A map with integer states, which sets spin i to −1 if i < `count`."""

    count: float = jn.parameter(1.5)

    def init(self, key, data):
        return jnp.ones(data.neurons, "int8")

    def step(self, t, state, x, data):
        return jnp.where(np.arange(len(state)) < self.count, -1, 1).astype("int8")


def test_discrete_network_is_tuned_on_maximized_problems_of_mixed_sizes():
    cuts, options = [jn.MaxCut(np.ones((n, n))) for n in (11, 12)], {"steps": 1, "updates": 20, "restarts": 128}
    tuned = jn.tune(PrefixFlip(), cuts, "count", **options)
    assert 5 < tuned.network.count <= 6
    assert tuned.after.mean_gap == 0 < tuned.before.mean_gap
    # The optimum for `cuts` is worse on a problem whose optimum has equal spins.
    assert not jn.tune(PrefixFlip(), cuts, "count", validation=jn.MaxCut(-np.ones((12, 12))), **options).improved


def test_ctrl_c_keeps_and_evaluates_the_completed_updates(monkeypatch):
    sample_perturbations, calls = EvolutionStrategy.sample_perturbations, itertools.count()

    def interrupt_third_call(*arguments):
        if next(calls) == 2:
            _thread.interrupt_main()
            time.sleep(0.3)
        return sample_perturbations(*arguments)

    monkeypatch.setattr(EvolutionStrategy, "sample_perturbations", interrupt_third_call)
    tuned = tune_accumulator(updates=10**6, optimizer=optax.sgd(0.1))
    assert (tuned.stopped_by, len(tuned.history["loss"]), tuned.improved) == ("interrupt", 2, True)


def test_parameters_stay_in_range_at_extreme_coordinates():
    network = SLF.replace(lam=1, alpha=0, D=-2, z0=jn.Geometric(1, 0.1))
    names = ["activation", "alpha", "D", "I0", "z0", "start_shift", "A"]
    transform = ParameterTransform(network, names, {"A": (-1, np.inf)})
    for coordinate in (-1e6, 1e6):
        extreme = transform.build_network(np.full(transform.size, coordinate))
        assert 0 < extreme.activation.lam <= 1
        assert min(extreme.activation.eps, extreme.alpha, -extreme.energy.D, extreme.z0.end) > 0
        assert extreme.start_shift * coordinate > 0 and extreme.I0 * coordinate > 0
        assert -1 < extreme.energy.A < 1e30


def test_scalars_that_start_on_a_bound_are_centered_and_moved_off_it():
    transform = ParameterTransform(SLF.replace(lam=1), ["beta", "bias_rate", "lam", "step_momentum"], {})

    def get_values(point):
        return np.concatenate(list(transform.compute_values(point[None]).values()))

    assert get_values(transform.get_center()) == pytest.approx([0.002, 0.02, 0.5, 0.5])
    outward, inward = np.array([[-9, -9, 9, -9], [1, 1, -5, 5]], float)
    assert get_values(transform.move_off_bounds(outward)) == pytest.approx([get_values(outward)[0], 0.02, 7 / 8, 1 / 8])
    assert (transform.move_off_bounds(inward) == inward).all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"params": ["lambda"]}, "Did you mean 'lam'"),
        ({"params": []}, "list of parameter names"),
        (
            {"network": SLF.replace(check_every=5), "params": "check_every"},
            r"`check_every` is 5, which is not a float and cannot be listed in `params`\.$",
        ),
        ({"params": ["energy", "D"]}, "overlaps"),
        ({"network": SLF.replace(D=lambda s: s)}, "jn.Piecewise"),
        ({"network": "improved_hopfield_tsp", "params": "resistance"}, "finite"),
        ({"bounds": {"D": (3, 4)}}, "within its bounds"),
        ({"bounds": {"A": (0, 4)}}, "in `params`"),
        ({"problems": jn.ConvexProgram(lambda x: abs(x).sum(), 2)}, "`loss` is required to tune on a ConvexProgram"),
        ({"problems": []}, "at least one"),
        ({"validation": TWO_SPINS}, "a TSP"),
        ({"optimizer": optax.adam}, "Optax optimizer"),
        ({"loss": lambda x: x}, r"f\(t, state, x, data\)"),
        ({"loss": lambda t, state, x, data: x}, "a real scalar"),
        (
            {"network": Accumulator(), "problems": TWO_SPINS, "params": "rate", "gradient": "exact"},
            "`loss` is required",
        ),
    ],
)
def test_invalid_argument_raises_input_error(hopfield10, changes, message):
    with pytest.raises(jn.InputError, match=message):
        jn.tune(**{"network": SLF, "problems": hopfield10, "params": "D"} | changes)


def test_parameter_named_loss_raises_input_error_unless_passed_by_path():
    class Cable(eqx.Module):
        loss: float = 0.5

    class Attenuator(jn.Map):
        cable: Cable = Cable()

        def step(self, t, state, x, data):
            return jnp.full(2, 1 - self.cable.loss)

    options = {"steps": 2, "updates": 1, "restarts": 8, "loss": compute_squared_error}
    with pytest.raises(jn.InputError, match="must not contain 'loss'"):
        jn.tune(Attenuator(), TWO_SPINS, "loss", **options)
    history = jn.tune(Attenuator(), TWO_SPINS, "cable.loss", **options).history
    assert history["cable.loss"][0] == pytest.approx(0.5)
    assert history["loss"][0] > 40


@pytest.mark.usefixtures("x64")
def test_rollout_gradient_matches_finite_differences():
    xy = make_euclidean_tsp(4).coordinates
    start = sample_initial_state(SLF, make_euclidean_tsp(4))

    def compute_loss(point):
        network = SLF.replace(**dict(zip(("A", "B", "D", "lam"), point[:4], strict=True)), z0=0.1, eps=0.2, alpha=0.05)
        return jnp.sin(jn.rollout(network, jn.TSP.from_coordinates(point[4:].reshape(4, 2)), start, 15)).sum()

    point, differentiate = np.append([1, 1.2, 2, 0.4], xy), jax.jit(jax.value_and_grad(compute_loss))
    differences = [
        (differentiate(point + step)[0] - differentiate(point - step)[0]) / 2e-6 for step in 1e-6 * np.eye(12)
    ]
    assert min(np.abs(differences)) > 1e-3
    np.testing.assert_allclose(differentiate(point)[1], differences, rtol=1e-6)

"""`tune` reaches distant optima under default settings, and reports parameters that have not converged."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxnet as jn

TWO_SPINS = jn.Ising(None, [1.0, -1.0])


class Constant(jn.Map):
    a: float = jn.parameter(1.0)
    b: float = jn.parameter(1.0)

    def step(self, t, state, x, data):
        return jnp.stack([self.a, self.b])


def compute_quadratic_loss(t, state, x, data):
    return (state[0] - 3) ** 2


def tune_constant(loss=compute_quadratic_loss, params="a", start=1.0, **options):
    return jn.tune(Constant(a=start), TWO_SPINS, params, steps=1, restarts=16, loss=loss, **options)


@pytest.mark.parametrize(("start", "gradient"), [(1e-3, "exact"), (1e9, "exact"), (1e-12, "smoothed")])
def test_distant_optimum_is_reached(start, gradient):
    result = tune_constant(start=start, gradient=gradient)
    assert result.network.a == pytest.approx(3, rel=0.025)
    assert (result.converged, result.unconverged, str(result).splitlines()[0]) == (True, {}, "Constant, tuned")


def test_several_starts_escape_a_local_minimum():
    def compute_double_well(t, state, x, data):
        return jnp.minimum(jnp.log(state[0]) ** 2, (jnp.log(state[0]) - 4) ** 2 - 1)

    single, several = (tune_constant(compute_double_well, start=1.5, updates=30, starts=count) for count in (1, 4))
    assert (single.network.a, several.network.a) == pytest.approx((1, np.exp(4)), rel=0.1)
    assert several.history["a"][0] == pytest.approx(1.5) and len(several.history["a"]) == 30


def test_nearby_optimum_takes_one_cycle():
    assert len(tune_constant(start=0.0, gradient="exact").history["loss"]) == 80


def test_optimum_of_ill_conditioned_loss_is_reached():
    def compute_ill_conditioned_loss(t, state, x, data):
        return 100 * (state[0] * state[1] - 3) ** 2 + 0.01 * (state[0] - 20) ** 2

    assert set(tune_constant(compute_ill_conditioned_loss, ["a", "b"], gradient="exact", updates=80).unconverged) == {
        "a",
        "b",
    }
    result = tune_constant(compute_ill_conditioned_loss, ["a", "b"], gradient="exact")
    assert result.converged and result.network.a == pytest.approx(20, rel=0.1)


class Weighted(jn.Map):
    weights: np.ndarray

    def step(self, t, state, x, data):
        return jnp.full(2, ((self.weights - np.append(np.ones(19), 2)) ** 2).sum())


def test_one_unconverged_array_element_is_reported():
    network, options = Weighted(np.append(np.ones(19), 1e-3)), {"steps": 1, "restarts": 16, "updates": 1}
    result = jn.tune(
        network, TWO_SPINS, "weights", loss=lambda t, state, x, data: state[0], optimizer=optax.sgd(1e-3), **options
    )
    assert list(result.unconverged) == ["weights"]


def test_optimum_on_a_bound_counts_as_converged():
    result = tune_constant(bounds={"a": (0, 2)}, updates=80)
    assert result.converged and result.network.a == pytest.approx(2, rel=0.01)


def test_too_few_updates_are_reported_and_saved(tmp_path):
    result = tune_constant(start=1e-3, updates=5)
    assert (result.improved, result.converged, list(result.unconverged)) == (True, False, ["a"])
    assert len(result.history["loss"]) == 5
    assert "tuned" not in str(result) and "a has not converged" in str(result)
    jn.save(path := tmp_path / "tuned.json", result)
    assert str(jn.load(path, using=[Constant])) == str(result)


def test_optimum_of_the_other_sign_is_reported():
    with pytest.warns(RuntimeWarning, match="keeps its sign"):
        assert tune_constant(start=-1.0).converged is False
    assert tune_constant(start=-1.0, bounds={"a": (-np.inf, np.inf)}).network.a == pytest.approx(3, rel=0.025)


def test_unbounded_parameter_is_reported():
    with pytest.warns(RuntimeWarning, match="without limit"):
        assert tune_constant(lambda t, state, x, data: -state[0]).converged is False


def compute_log_loss(t, state, x, data):
    return jnp.log(state[0] - 100) ** 2


@pytest.mark.parametrize("gradient", ["exact", "smoothed"])
def test_losses_that_are_all_nan_are_reported(gradient):
    with pytest.warns(RuntimeWarning, match="every loss was NaN"):
        result = tune_constant(compute_log_loss, start=-1.0, gradient=gradient, updates=3)
    assert (result.improved, result.converged, result.has_finite_loss) == (False, False, False)
    assert np.isnan(result.history["loss"]).all() and "NaN" in str(result)


def test_optimum_is_reached_from_an_initial_value_with_nan_loss():
    assert tune_constant(compute_log_loss, gradient="exact").network.a == pytest.approx(101, rel=0.025)

"""`smoothed_value_and_grad` against closed forms, and its handling of arguments."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxnet as jn
from jaxnet.backend.jaxprs import iterate_equations

KEY = jax.random.key(0)


def test_quadratic_matches_closed_form_despite_noise():
    """The smoothed gradient of Σθ² is 2θ. The large noise is common to a pair, so it cancels."""

    def compute_loss(theta, key):
        return (theta**2).sum() + 2000 * (jax.random.uniform(key) > 0.5) - 1000, theta

    theta, spread = np.array([10.0, -2.0, 3.0]), np.array([0.2, 2.0, 0.0])

    @jax.jit
    def estimate(spread):
        return jn.smoothed_value_and_grad(compute_loss, spread, 20_000, has_aux=True)(theta, KEY)

    (_, aux), gradient = estimate(spread)
    np.testing.assert_array_equal(aux, theta)
    np.testing.assert_allclose(gradient, [20, -4, 0], rtol=0.05)


def test_step_function_matches_closed_form_under_vmap():
    estimate = jn.smoothed_value_and_grad(lambda x: x > 0, spread=0.5, pairs=20_000)
    points = np.array([-0.5, 0.0, 0.25])
    values, gradients = jax.jit(jax.vmap(estimate, (0, None)))(points, jax.random.PRNGKey(0))
    np.testing.assert_allclose(values, stats.norm.cdf(points, scale=0.5), atol=0.01)
    np.testing.assert_allclose(gradients, stats.norm.pdf(points, scale=0.5), atol=0.02)


def test_nonfinite_losses_are_worse_than_finite_losses():
    """With the finite loss −3, the others count as 0, so the loss is a step of height 3."""
    estimate = jn.smoothed_value_and_grad(lambda x, failure: jnp.where(x > 0, failure, -3.0), 1.0, 5000)
    points, failures = np.array([0.0, 0.0, 0.0, 100.0]), np.array([np.nan, np.inf, -np.inf, np.nan])
    values, gradients = jax.jit(jax.vmap(estimate, (0, None, 0)))(points, KEY, failures)
    np.testing.assert_allclose(values, [-1.5, -1.5, -1.5, np.inf])
    np.testing.assert_allclose(gradients, [*[3 * stats.norm.pdf(0)] * 3, 0], rtol=0.05)


def test_pytree_gradient_does_not_depend_on_batch_size():
    params = {"network": jn.Logistic(), "x": 2.0, "z": np.array(1 + 2j), "count": 3, "function": abs}
    spread = dict.fromkeys(params, 0.1) | {"x": None}

    def compute_loss(params):
        return params["count"] * jax.tree.leaves(params["network"])[0] + params["x"] + abs(params["z"]) ** 2

    def estimate(batch_size):
        function = jn.smoothed_value_and_grad(compute_loss, spread, 5000, batch_size=batch_size)
        return jax.jit(lambda key: function(params, key)[1])(KEY)

    grads, batched_grads = estimate(None), estimate(2000)
    assert (grads["count"], grads["function"], grads["x"], type(grads["network"])) == (None, None, 0, jn.Logistic)
    np.testing.assert_allclose(jax.tree.leaves(grads), [3, 0, 2 - 4j], rtol=0.1)
    np.testing.assert_allclose(jax.tree.leaves(batched_grads), jax.tree.leaves(grads), rtol=1e-4)


def test_batch_size_bounds_array_sizes():
    estimate = jn.smoothed_value_and_grad(lambda x: (x**2).sum(), pairs=64, batch_size=4)
    equations = iterate_equations(jax.make_jaxpr(estimate)(np.ones(1000), KEY))
    assert max(variable.aval.size for equation in equations for variable in equation.outvars) == 4000


def check_arguments(x, key, data):
    assert jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    return check_data(x, data)


def check_data(x, data, scale=1):
    assert (data, scale) == ("data", 1)
    return x


@pytest.mark.parametrize(
    ("loss", "args", "kwargs"),
    [
        (check_arguments, (KEY, "data"), {}),
        (check_arguments, (), {"key": KEY, "data": "data"}),
        (eqx.filter_jit(check_arguments), (KEY, "data"), {}),
        (lambda *args: check_arguments(*args), (KEY, "data"), {}),
        (lambda x, data, key: check_arguments(x, key, data), ("data", KEY), {}),
        (lambda x, rng=None: check_arguments(x, rng, "data"), (KEY,), {}),
        (check_data, (KEY, "data"), {}),
        (check_data, ("data",), {"key": KEY}),
    ],
)
def test_loss_receives_key_if_it_has_a_parameter_for_it(loss, args, kwargs):
    value, gradient = jax.eval_shape(lambda: jn.smoothed_value_and_grad(loss)(1.0, *args, **kwargs))
    assert value.shape == gradient.shape == ()


@pytest.mark.parametrize(
    ("loss", "options", "args", "message"),
    [
        (jnp.sum, {"pairs": 0}, (1.0, KEY), "`pairs` must be a positive integer"),
        (jnp.sum, {"spread": -1}, (1.0, KEY), "`spread` must be finite and at least 0"),
        (jnp.sum, {"spread": 0}, (1.0, KEY), "`spread` must be positive"),
        (jnp.sum, {"spread": {"a": 1}}, (1.0, KEY), "prefix pytree"),
        (jnp.sum, {"spread": np.ones(3)}, (np.ones(2), KEY), "`spread` must broadcast"),
        (jnp.sum, {}, (1, KEY), "`params` must have a float leaf"),
        (jnp.sum, {}, (1.0, 0), "must be one key"),
        (jnp.sum, {"has_aux": True}, (1.0, KEY), r"must return \(value, aux\)"),
        (lambda x: x, {}, (np.ones(2), KEY), "must return a real scalar"),
    ],
)
def test_invalid_argument_raises(loss, options, args, message):
    with pytest.raises(jn.InputError, match=message):
        jax.eval_shape(lambda: jn.smoothed_value_and_grad(loss, **options)(*args))

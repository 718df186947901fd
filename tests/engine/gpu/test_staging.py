"""Every primitive that staging accepts gives XLA's result in a kernel."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxnet as jn
from jaxnet.backend.gpu_threads import InterpretedThreads
from jaxnet.engine.gpu import staging
from jaxnet.engine.gpu.evaluation import compute_tanh

WEIGHTS = np.arange(12.0).reshape(3, 4) / 10


def apply_math(x):
    small, large = x / 2, 1 + x
    names = "acos asin asinh atan atanh cbrt ceil cos cosh erf erfc exp exp2 expm1 floor log log1p rsqrt sin sinh sqrt"
    results = [getattr(lax, name)(small) for name in f"{names} tan tanh logistic square round abs neg sign".split()]
    results.append(jnp.arctan2(np.array([0.0, -0.0, 0.0, -0.0]) * x, -1.0))
    return [*results, lax.acosh(large), jnp.log2(x), large**small, x**-3, jnp.arctan2(x, large), x % 0.3, -x % 0.3]


def apply_integers(x):
    integer, byte = (x * 1000 - 500).astype(np.int32), (x * 100).astype(np.int8)
    bits = lax.bitcast_convert_type(integer, np.uint32)
    shifted = [integer << 2, integer >> 3, bits >> 5, (integer ^ 77) & ~integer | 5]
    booleans = [jnp.floor(2 * x).astype(bool), (integer & 2).astype(bool)]
    return [
        *shifted,
        integer // 7,
        integer % 7,
        jnp.maximum(integer, 3),
        byte * byte,
        jnp.minimum(byte, 9),
        abs(integer),
        *booleans,
    ]


def move_elements(x):
    index = (x[0] * 4).astype(np.int32)
    gathered = [
        x[np.array([2, 0, 0, 3])],
        x[index],
        x[jnp.stack([index, 3 - index])],
        x.at[index + 2].get(mode="fill", fill_value=7),
    ]
    updated = [
        x.at[1].set(5.0),
        x.at[np.array([0, 0, 2])].add(x[1:]),
        jax.grad(lambda x: x[np.array([1, 1])].prod())(x),
    ]
    shaped = [x[::-1], jnp.roll(x, 1), jnp.pad(x, 1), jnp.tile(x, 2), jnp.outer(x, x[:2]).T, *jnp.split(x, 2)]
    return [*gathered, *updated, *shaped, jnp.interp(x[0], jnp.linspace(0, 1, 5), jnp.arange(5.0) ** 2)]


def reduce_and_branch(x):
    reduced = [x.sum(), x.max(), x.min(), x.prod(), (x > 0.5).any(), (x > 0.1).all(), (x > 0.5).sum(), x.mean()]
    products = [WEIGHTS @ x, jnp.einsum("ij,j,i->i", WEIGHTS, x, x[:3]), jnp.linalg.norm(x), jax.nn.softmax(x)]
    branch = lax.switch((x[1] * 3).astype(np.int32), [jnp.sin, jnp.cos, jax.nn.relu], x)
    scanned = lax.scan(lambda total, value: (total * 0.5 + value, total), x[0], x, reverse=True)
    return [*reduced, *products, branch, *scanned, jnp.isfinite(1 / (x - x[0])), lax.clamp(0.2, x, 0.6)]


def apply_all(t, state, x, data):
    parts = [part for apply in (apply_math, apply_integers, move_elements, reduce_and_branch) for part in apply(state)]
    return jnp.concatenate([jnp.ravel(part).astype(state.dtype) for part in parts])


class Rotation(jn.Map):
    def step(self, t, state, x, data):
        return jnp.roll(state, 1)


def record_all(dtype, **options):
    initial_states = np.random.default_rng(0).uniform(0.05, 0.95, (9, 4))
    return jn.simulate(Rotation(), y0=initial_states, steps=1, record={"all": apply_all}, dtype=dtype, **options)


@pytest.mark.usefixtures("disable_optimization")
def test_supported_primitives_match_xla():
    actual, expected = (record_all("float64", kernel=kernel) for kernel in ("pallas", "xla"))
    assert actual.settings["kernel"] == "pallas"
    np.testing.assert_allclose(actual.history["all"], expected.history["all"], rtol=1e-12)


def test_every_elementwise_primitive_is_exercised():
    def run(_, x):
        return apply_all(0, x, x, None), (x > 0) != (x >= 1), x <= 0

    program, _ = staging.stage_function(run, None, jax.ShapeDtypeStruct((4,), np.float32))
    assert staging.ELEMENTWISE - {instruction.name for instruction in program.instructions} <= {"log2"}


def test_invariants_with_unsupported_primitives_are_hoisted():
    def run(weights, x):
        return jnp.sort(weights, 0) * x

    program, _ = staging.stage_function(run, jnp.ones((3, 5)), jax.ShapeDtypeStruct((3, 1), np.float32))
    (instruction,) = program.instructions
    assert (instruction.name, instruction.operands[0].is_batched) == ("mul", True)


def test_fast_tanh_satisfies_its_error_bounds():
    x = np.concatenate([np.geomspace(1e-20, 200, 20_000), [0, np.inf]]).astype(np.float32)
    x = np.concatenate([x, -x])
    actual, expected = compute_tanh(InterpretedThreads(len(x)), jnp.asarray(x)), np.tanh(np.float64(x))
    assert (abs(np.asarray(actual) - expected) <= np.minimum(3e-7, 4e-6 * abs(expected))).all()

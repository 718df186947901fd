"""Every call uses the current values of the state that user code reads, and unchanged code is not recompiled."""

import dataclasses
import functools
import types

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnet as jn
from jaxnet.backend import devices
from jaxnet.backend.compilation import CompiledFunction
from jaxnet.backend.snapshots import take_snapshot

pytestmark = pytest.mark.usefixtures("disable_optimization")

GLOBAL_VALUE = 0.0


def call_compiled(function, *arguments):
    return CompiledFunction(function, devices.get_default_device(), *arguments)(*arguments)


def set_global(value):
    global GLOBAL_VALUE
    GLOBAL_VALUE = value


def add_global(x):
    return x + GLOBAL_VALUE


def create_closure_case(_):
    offset = 0.0

    def set_offset(value):
        nonlocal offset
        offset = value

    return lambda x: x + offset, set_offset


def create_array_case(_):
    array = np.zeros(1000)
    return lambda x: x + jnp.asarray(array)[700], functools.partial(array.__setitem__, 700)


def create_partial_case(_):
    array = np.zeros(1)
    return functools.partial(jnp.add, array), array.fill


def create_dictionary_case(_):
    table = {"nested": [0.0]}
    return lambda x: x + table["nested"][0], functools.partial(table["nested"].__setitem__, 0)


def create_class_attribute_case(_):
    class Base(eqx.Module):
        offset = 0.0

        @property
        def shift(self):
            return self.offset

    class Derived(Base):
        def __call__(self, x):
            return x + self.shift

    return Derived(), lambda value: type.__setattr__(Base, "offset", value)


class GlobalShift(eqx.Module):
    def __call__(self, x):
        return add_global(x)


class GlobalOffset:
    def __init__(self):
        self.value = GLOBAL_VALUE


def create_custom_pickling_case(_):
    class Settings:
        def __reduce__(self):
            return Settings, ()

    settings = Settings()
    return lambda x: x + settings.offset, functools.partial(setattr, settings, "offset")


def create_instance_case(_):
    class Shift:
        __slots__ = ("offset",)

        def apply(self, x):
            return x + self.offset

    shift = Shift()
    return shift.apply, functools.partial(setattr, shift, "offset")


def create_module_case(_, read=lambda module: module.offset):
    module = types.ModuleType("settings")
    return lambda x: x + read(module), functools.partial(setattr, module, "offset")


def create_import_case(_):
    def add_offset(x):
        from tests.backend.test_tracing import GLOBAL_VALUE

        return x + GLOBAL_VALUE

    return add_offset, set_global


def create_file_case(path):
    filename = str(path)
    read = np.loadtxt
    return lambda x: x + read(filename), lambda value: path.write_text(str(value))


def create_jit_case(_):
    function, set_value = create_array_case(_)
    return jax.jit(function), set_value


def create_custom_jvp_case(_):
    function = jax.custom_jvp(add_global)
    function.defjvps(lambda tangent, *_: tangent)
    return function, set_global


def create_callback_case(_):
    def add_offset(x):
        offset = GLOBAL_VALUE
        return jax.pure_callback(lambda x: x + np.float32(offset), x, x)

    return add_offset, set_global


# Each factory takes a temporary path, and returns a function that adds a value and a setter for that value.
CASES = {
    "global": lambda _: (add_global, set_global),
    "closure": create_closure_case,
    "array": create_array_case,
    "partial": create_partial_case,
    "dictionary": create_dictionary_case,
    "class attribute": create_class_attribute_case,
    "special method": lambda _: (GlobalShift(), set_global),
    "constructor": lambda _: (lambda x: x + GlobalOffset().value, set_global),
    "custom pickling": create_custom_pickling_case,
    "dynamic class": lambda _: (type("Shift", (eqx.Module,), {"__call__": lambda _, x: add_global(x)})(), set_global),
    "scatter": lambda _: (lambda x: x.at[0].apply(add_global), set_global),
    "instance": create_instance_case,
    "module": create_module_case,
    "computed name": functools.partial(create_module_case, read=lambda module: getattr(module, "offset", None)),
    "import": create_import_case,
    "file": create_file_case,
    "path": lambda path: (lambda x: x + float(path.read_text()), lambda value: path.write_text(str(value))),
    "jit": create_jit_case,
    "filter_jit": lambda _: (eqx.filter_jit(add_global), set_global),
    "cond": lambda _: (lambda x: jax.lax.cond(x[0] == 0, add_global, add_global, x), set_global),
    "checkpoint": lambda _: (jax.checkpoint(add_global), set_global),
    "vmap": lambda _: (jax.vmap(add_global), set_global),
    "custom_jvp": create_custom_jvp_case,
    "callback": create_callback_case,
}


def call_function(function, x):
    return function(x)


@pytest.mark.parametrize("name", CASES)
def test_compiled_function_reads_current_values(name, tmp_path, record_compilations):
    function, set_value = CASES[name](tmp_path / "value.txt")
    x = np.zeros(1, np.float32)
    for value in (1.0, 2.0, 1.0):
        set_value(value)
        assert call_compiled(call_function, function, x) == value
    with record_compilations() as events:
        call_compiled(call_function, function, x)
    assert not events or name == "callback"  # every trace creates a new callback function


@pytest.mark.parametrize("draw", [lambda: np.random.rand(), lambda: np.random.default_rng().random()])
def test_random_constants_are_drawn_in_every_call(draw):
    def add_offset(x):
        return x + np.full(1, draw())

    assert len({call_compiled(add_offset, np.zeros(1, np.float32)).item() for _ in range(4)}) == 4


def test_equal_callables_with_different_data_are_distinguished():
    @dataclasses.dataclass(frozen=True)
    class Shift:
        offset: float = dataclasses.field(compare=False)

        def __call__(self, x):
            return x + self.offset

    assert [call_compiled(call_function, Shift(offset), np.zeros(1, np.float32)) for offset in (1.0, 2.0)] == [1, 2]


def test_shape_checks_do_not_populate_the_cache_of_a_user_jit(x64):
    function = jax.jit(lambda x: add_global(x).sum())
    set_global(1.0)
    jn.Function(function, [(0, 1)])
    set_global(2.0)
    assert function(np.zeros(1)) == 2


def test_an_array_that_changes_during_a_trace_is_read_at_each_use():
    def accumulate(x):
        buffer = np.zeros(1, np.float32)
        for buffer[0] in (1, 2, 4):
            x = x + buffer
        return x

    assert call_compiled(accumulate, np.zeros(1, np.float32)) == 7


class Decay(jn.Flow):
    rate: float = 1.0

    def vector_field(self, t, y, data):
        return -self.rate * jax.nn.relu(jnp.tanh(y)) * np.pi


@pytest.mark.parametrize("root", [Decay(), add_global, create_instance_case(None)[0], jax.jit(add_global)])
def test_ordinary_code_has_a_stable_snapshot(root):
    """An unstable digest would cause a new trace in every call."""
    first, second = take_snapshot(root), take_snapshot(root)
    assert first.digest is not None and first.digest == second.digest and not first.is_constant


def test_library_code_is_constant(hopfield10):
    network = jn.presets.slf_tsp(activation=jax.nn.sigmoid)
    leaves, structure = jax.tree.flatten((network, network.prepare(hopfield10)))
    assert take_snapshot((structure, [leaf for leaf in leaves if callable(leaf)])).is_constant


def test_changed_arrays_and_equal_functions_do_not_recompile(record_compilations):
    center = np.zeros(2)

    def solve_quadratic():
        return jn.solve(jn.Function(lambda x: jnp.sum((x - center) ** 2), [(-5, 5)] * 2), polish=True)

    solve_quadratic()
    center[:] = 1, 2
    with record_compilations() as events:
        result = solve_quadratic()
    assert not events
    assert result.solution == pytest.approx([1, 2], abs=1e-6) and result.problem.evaluate([0, 0]) == 5


def test_solve_measures_the_current_spread_of_a_function():
    """The success tolerance is proportional to `spread`."""
    scale = np.ones(1)
    problem = jn.Function(lambda x: jnp.sum(scale * x**2), [(-5, 5)] * 2)
    scale[:] = 1e-12
    result = jn.solve(problem, restarts=2, steps=1, reference=0)
    assert result.problem.spread == pytest.approx(1e-12 * problem.spread, rel=1e-9, abs=0)
    assert result.success_rate == 0


def test_activation_sampler_and_loss_read_current_values(hopfield10):
    weights = np.zeros(3)
    network = jn.presets.slf_tsp(activation=lambda y: jax.nn.sigmoid(y * weights[:1].sum()))
    options = {"restarts": 2, "steps": 1}

    def sample_state(key):
        return jnp.zeros((10, 10)) + jnp.asarray(weights)[1]

    def compute_loss(t, state, x, data):
        return 0 * x.sum() + jnp.asarray(weights)[2]

    for weights[:] in ([1, 0.5, 3], [1, 0.25, 7]):
        history = jn.solve(hopfield10, network, init=sample_state, record="outputs", **options).history
        assert history["outputs"][0, 0, 0, 0] == pytest.approx(jax.nn.sigmoid(weights[1]))
        assert (
            jn.tune(network, hopfield10, params=["D"], updates=1, loss=compute_loss, **options).before.loss
            == weights[2]
        )


def test_convex_program_reads_current_values():
    radius = np.ones(1)
    program = jn.ConvexProgram(lambda z: -z.sum(), 2, lambda z: jnp.linalg.norm(z) - radius, real=True)
    for radius[0] in (2, 1):
        result = jn.solve(program)
        assert result.solved and np.linalg.norm(result.solution) == pytest.approx(radius[0], abs=1e-6)
        assert program.violation([3, 0]) == pytest.approx(3 - radius[0])


class Drift(jn.Map):
    def vector_field(self, t, y, data):
        return add_global(0 * y)

    def init(self, key, data):
        return add_global(jnp.zeros(1))


def test_custom_network_reads_current_values():
    for value in (1.0, 2.0):
        set_global(value)
        assert jn.starts(Drift(), None, 1) == value
        assert jn.rollout(Drift(), None, jnp.zeros(1), 3) == 3 * value
        assert jn.simulate(Drift(), steps=3).ys.max() == 4 * value


@jax.custom_jvp
def identity_with_global_derivative(y):
    return y


identity_with_global_derivative.defjvps(lambda tangent, *_: GLOBAL_VALUE * tangent)


class IteratedFunction(jn.Map):
    function: object

    def step(self, t, y, x, data):
        return self.function(y)


def test_rollout_uses_the_current_derivative_rule(record_compilations):
    def compute_gradient():
        rollout = functools.partial(jn.rollout, IteratedFunction(identity_with_global_derivative), None, steps=2)
        return jax.vmap(jax.grad(rollout))(jnp.ones(2))[0]

    for value in (2.0, 3.0):
        set_global(value)
        assert compute_gradient() == value**2
    with record_compilations() as events:
        compute_gradient()
    assert not events


def test_backward_rule_reads_current_arrays_and_caches_no_conversion():
    derivative = np.ones(1)
    function = jax.custom_vjp(lambda y: y)
    function.defvjp(lambda y: (y, None), lambda _, cotangent: (cotangent * derivative,))
    for derivative[0] in (2, 3):
        assert jax.grad(lambda y: jn.rollout(IteratedFunction(function), None, y, 1)[0])(jnp.ones(1)) == derivative
    derivative[0] = 4
    assert jax.grad(lambda y: function(y)[0])(jnp.ones(1)) == 4


def test_rollout_of_uninspectable_code_does_not_recompile(record_compilations):
    get_gain = functools.cache(lambda: 2.0)
    network = IteratedFunction(lambda y: jax.nn.relu(get_gain() * y))
    initial_state = jnp.ones(())
    jn.rollout(network, None, initial_state, 1)
    with record_compilations() as events:
        assert jn.rollout(network, None, initial_state, 1).item() == 2
    assert not events


def test_nested_rollouts_read_current_values():
    def compute_difference(x):
        final_states = []
        for value in (1.0, 3.0):
            set_global(value)
            final_states.append(jn.rollout(Drift(), None, x, 1))
        return (final_states[1] - final_states[0]).sum()

    assert jn.solve(jn.Function(compute_difference, [(0, 1)]), restarts=1, steps=1).value == pytest.approx(2)


def test_rollout_differentiates_through_a_closure():
    def run_rollout(factor):
        return jn.rollout(IteratedFunction(lambda y: factor * y), None, jnp.ones(()), 2)

    assert [jax.grad(run_rollout)(factor) for factor in (2.0, 3.0)] == [4, 6]
    assert jax.jit(run_rollout)(3.0) == 9


class GlobalScaleNetwork(jn.ChaoticNetwork):
    def prepare(self, problem):
        data = super().prepare(problem)
        return eqx.tree_at(lambda data: data.distances, data, data.distances * GLOBAL_VALUE)


@pytest.mark.parametrize("kind", ["jit", "prepare", "callback"])
def test_study_rejects_a_checkpoint_after_user_state_changes(kind, hopfield10, tmp_path):
    gains = np.ones(1000)
    network = jn.presets.slf_tsp(activation=jax.jit(lambda y: jax.nn.sigmoid(y * jnp.asarray(gains)[0])))
    if kind == "prepare":
        network = GlobalScaleNetwork(energy=network.energy)
    if kind == "callback":
        network = network.replace(
            activation=lambda y: jax.pure_callback(
                lambda y: y * np.float32(GLOBAL_VALUE), y, y, vmap_method="expand_dims"
            )
        )
    set_global(1.0)
    jn.study(network, hopfield10, restarts=2, steps=1, out=tmp_path)
    set_global(2.0)
    gains[0] = 2
    with pytest.raises(jn.InputError, match="code"):
        jn.study(network, hopfield10, restarts=2, steps=1, out=tmp_path)

"""The base classes of networks."""

import abc
from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree, Scalar, ScalarLike, Shaped

from jaxnet.core.arrays import is_complex
from jaxnet.core.capabilities import HasNeuronShape
from jaxnet.core.custom_data import is_builtin_class, unwrap_data_in_hooks
from jaxnet.core.energy import get_energy
from jaxnet.core.fast_paths.marked_calls import call_marked
from jaxnet.core.integrators import INTEGRATORS, StageFunction
from jaxnet.core.parameters import POSITIVE, Parameter, Parameterized, as_parameter
from jaxnet.core.problem import Problem
from jaxnet.core.schedules import Schedule, evaluate_schedules
from jaxnet.core.state_partition import partition_state, select_variables, zero_auxiliary_rates
from jaxnet.validation import InputError, as_count, check_choice

# The three pytrees whose structure a network defines.
type State = PyTree
type Outputs = PyTree
type Data = PyTree  # the result of `prepare`


class StateWithOutputs(NamedTuple):
    """A state and its outputs. Carrying `x` stops XLA from recomputing the activation in every consumer."""

    state: State
    x: Outputs


class Network(Parameterized):
    """The base class of `Flow` and `Map`: an Equinox module of parameters, which holds no problem data.

    Attributes:
        steps: The default number of steps in a run.
        check_every: The number of steps between checks for a new best solution and for early stopping.
        broadcasts: A class flag: the methods accept states with trailing restart axes, so the engine needs no `vmap`.
            Subclasses do not inherit it. If a class does not set it, the engine derives that form from a trace.
        neuronwise: A class flag: neurons interact only through `energy.force`, so a serial sweep can update a single
            neuron. Subclasses do not inherit it. If a class does not set it, a trace decides.
        anneals: A class flag: the dependence on t is an annealing schedule, not periodic forcing.
        sweeps: A class flag: one step is a loop over one-byte neurons, in an order that the network defines.
        serial: A class flag: that loop processes one restart at a time, which is efficient only on a CPU.
        is_continuous_time: A class flag that is true for a `Flow`.
        auxiliary_leaves: A class attribute that names the leaves of the state that are not dynamical variables, such
            as constants, counters, caches and running statistics: `("seed", "best.value")`. A name is a dotted path
            of fields, dict keys and tuple indices, and covers every leaf below it. These leaves, and all non-float
            leaves, have a zero `vector_field` and no Lyapunov exponent. A map's `step` still updates them, and a flow
            holds them constant.
        noise_distribution: The distribution of the random numbers ξ that `noise_amplitude` multiplies: "normal" for
            the standard normal distribution, or "uniform" for that on [−1, 1]. A subclass may set it as a class
            attribute or as a static field.
    """

    broadcasts: ClassVar[bool] = False
    neuronwise: ClassVar[bool] = False
    anneals: ClassVar[bool] = False
    sweeps: ClassVar[bool] = False
    serial: ClassVar[bool] = False
    is_continuous_time: ClassVar[bool] = False
    auxiliary_leaves: ClassVar[tuple[str, ...]] = ()
    noise_distribution = "normal"  # not annotated, or a subclass's field of this name would be the first argument

    steps: int | None = eqx.field(default=None, static=True, kw_only=True)
    check_every: int | None = eqx.field(default=None, static=True, kw_only=True)

    def __init_subclass__(cls, **options: bool) -> None:
        super().__init_subclass__(**options)
        unwrap_data_in_hooks(cls)

    def __check_init__(self) -> None:
        for name in ("steps", "check_every"):
            if getattr(self, name) is not None:
                as_count(name, getattr(self, name))
        if "noise_amplitude" in self.__dataclass_fields__:
            hint = "Rename the field, and return it from `noise_amplitude(self, t, state, x, data)`."
            raise TypeError(f"{type(self).__name__}.noise_amplitude must be a method, but is a field. {hint}")

    @abc.abstractmethod
    def vector_field(self, t: ScalarLike, state: State, data: Data) -> State:
        """Return a flow's time derivative, or a map's next state minus `state`. The signature is that of Diffrax."""

    @abc.abstractmethod
    def next_state(self, t: ScalarLike, state: State, x: Outputs, data: Data) -> State:
        """Return the state one step later. `x` is `outputs(t, state, data)`."""

    def prepare(self, problem: Problem | None) -> Data:
        """Return the `data` that the other methods receive, once for each problem. The default uses `energy`."""
        if (energy := get_energy(self)) is not None:
            return energy.prepare(problem)
        return None if problem is None else problem.encode()

    def neuron_count(self, problem: Problem) -> int:
        """Return the number of neurons in one restart, for estimating memory before anything is allocated."""
        return problem.neuron_count

    def init(self, key: PRNGKeyArray, data: Data) -> State:
        """Sample the initial state of one restart. The default is uniform between −0.1 and 0.1."""
        return 0.1 * sample_neuron_noise(key, data)

    def read_start(self, start: PyTree, data: Data) -> State:
        """Convert a user's initial value `start` to a state or a batch of states. The default returns it unchanged."""
        return start

    def check_states(self, states: State) -> None:
        """Raise an `InputError` if a batch of initial states, given as NumPy arrays, is invalid for this network."""

    def outputs(self, t: ScalarLike, state: State, data: Data) -> Outputs:
        """Return the neuron outputs x, which the engine caches between steps. The default is `state` itself."""
        return state

    def noise_amplitude(self, t: ScalarLike, state: State, x: Outputs, data: Data) -> PyTree:
        """Return the amplitude σ of the noise at the start of a step. The default is None, for no noise.

        A map adds σ·ξ to the result of its step, and a flow is the Itô equation dy = f·dt + σ·dW. The engine supplies
        an independent ξ for each dynamical variable. σ is a scalar, an array that broadcasts to the state, or a pytree
        like the state, with None for a leaf without noise. The method receives one restart, even with `broadcasts`.
        """
        return None

    def decode(self, state: State, x: Outputs, data: Data) -> Shaped[Array, "n ..."]:
        """Return the solution that the state represents. The default decodes `x` with the problem's encoding."""
        if getattr(x, "shape", ())[: len(data.neurons)] != data.neurons:
            requirement = f"The outputs of {type(self).__name__} must be an array of shape {data.neurons}"
            shape = jax.tree.map(jnp.shape, x)
            raise InputError(f"{requirement}, but have shape {shape}. Override `outputs` or `decode`.")
        if is_complex(x):
            hint = "Override `outputs` to return real values, or `decode`."
            raise InputError(
                f"The outputs of {type(self).__name__} must be real to be decoded, but are complex. {hint}"
            )
        return call_marked(lambda x, data: data.decode(x), x, data, broadcasts=is_builtin_class(type(data)))

    def done(self, t: ScalarLike, state: State, data: Data) -> Bool[Array, "..."]:
        """Return whether the restart may stop, because more steps cannot change its solution. The default is false.

        It is ignored if the network has noise, unless the network's attribute `is_done_noise_aware` is true.
        """
        return jnp.asarray(False)

    def total_energy(self, t: ScalarLike, state: State, x: Outputs, data: Data) -> Float[Array, "..."]:
        """Return the value that `record="energy"` records. The default is `energy.value(x, data)`."""
        if (energy := get_energy(self)) is None:
            raise InputError(f"{type(self).__name__} has no energy. Add an `energy` field, or override `total_energy`.")
        return energy.value(x, data)

    def default_steps(self, data: Data) -> int:
        """Return the number of steps for a call that specifies none. The default is `steps`, or else 1000."""
        return int(self.steps or 1000)

    def at(self, s: ScalarLike, data: Data = None) -> Self:
        """Return a copy with each schedule evaluated at the fraction `s` of the run, and each `PowerOfN` on `data`."""
        return evaluate_schedules(self, s, data)

    def time(self, step: ScalarLike, steps: ScalarLike) -> Scalar:
        """Return the time t at the index `step` of a run of `steps` steps."""
        return jnp.asarray(step)

    def get_anneal_span(self) -> int | None:
        """Return the t at the end of a run of any length, or None if the anneal is not stretched over the run."""
        return None


class DefaultDt(np.ndarray):
    """Marks a flow's `dt` as unset by the user. Unlike a field, the type changes neither the pytree nor a digest."""

    def __array_wrap__(  # type: ignore[override]
        self, array: np.ndarray, context: object = None, return_scalar: bool = False
    ) -> np.ndarray | np.generic:
        """Drop the marker from the result of arithmetic, which counts as set by the user."""
        return array.view(np.ndarray)[()]

    def __repr__(self) -> str:
        return repr(self.view(np.ndarray))


_DEFAULT_DT = float("0.01")  # compared by identity; a literal could be the same object as a user's 0.01


def _as_dt(value: object) -> Parameter:
    is_default = value is _DEFAULT_DT or isinstance(value, DefaultDt)
    return np.array(value).view(DefaultDt) if is_default else as_parameter(value)


class Flow(Network):
    """An ordinary differential equation dy/dt = f(t, y), integrated with a fixed step.

    Subclasses implement `vector_field`, or `outputs` and `field`. The integrator `method` is "euler" or "rk4". If the
    step size `dt` is not set, the analyses subdivide the default step wherever it would be inaccurate.

    With a `noise_amplitude` σ, "euler" is the Euler–Maruyama method, y + dt·f + σ·√dt·ξ. "rk4" adds half of the same
    increment σ·√dt·ξ before an RK4 step of f, and half after it.
    """

    is_continuous_time: ClassVar[bool] = True

    _: KW_ONLY
    dt: Parameter = eqx.field(default=_DEFAULT_DT, converter=_as_dt, metadata={"within": POSITIVE, "array": False})
    method: str = eqx.field(default="rk4", static=True)

    def __check_init__(self) -> None:
        check_choice("method", self.method, INTEGRATORS)
        if type(self).field is Flow.field and type(self).vector_field is Flow.vector_field:
            raise TypeError(f"{type(self).__name__} has no equation. Implement `vector_field` or `field`.")

    def field(self, t: ScalarLike, state: State, x: Outputs, data: Data) -> State:
        """Return the time derivative of `state`, given its precomputed outputs `x`."""
        return self.vector_field(t, state, data)

    def vector_field(self, t: ScalarLike, state: State, data: Data) -> State:
        steps = self.default_steps(data)
        network = self.at(jnp.minimum(t / self.time(steps, steps), 1), data)
        return zero_auxiliary_rates(self, state, network.field(t, state, network.outputs(t, state, data), data))

    def next_state(self, t: ScalarLike, state: State, x: Outputs, data: Data) -> State:
        return self.integrate(t, state, x, data, lambda fraction: self)

    def integrate(self, t: ScalarLike, state: State, x: Outputs, data: Data, within: Callable[[float], Self]) -> State:
        """Take one step of `method`. `within(fraction)` returns this network at that fraction of the step."""
        variables = INTEGRATORS[self.method](*prepare_stages(self, t, state, x, data, within), self.dt)
        return eqx.combine(variables, partition_state(self, state)[1])

    def time(self, step: ScalarLike, steps: ScalarLike) -> Scalar:
        if not isinstance(self.dt, Schedule):
            return jnp.asarray(step * self.dt)
        return self.dt.mean_until(step / steps) * step


class Map(Network):
    """A discrete-time recurrence over t = 0, 1, 2, ... Its `vector_field` is the next state minus the current one.

    Subclasses implement `vector_field`, or `outputs` and `step`.

    Attributes:
        anneal_span: If set, t runs from 0 to this value in a run of any length, so the anneal is stretched or
            compressed instead of truncated. t is then not an integer. It requires the class flag `anneals`.
    """

    anneal_span: int | None = eqx.field(default=None, static=True, kw_only=True)

    def __check_init__(self) -> None:
        if type(self).step is Map.step and type(self).vector_field is Map.vector_field:
            raise TypeError(f"{type(self).__name__} has no equation. Implement `vector_field` or `step`.")
        if (anneal_span := self.anneal_span) is not None:
            as_count("anneal_span", anneal_span)
            if not self.anneals:
                requirement = f"`anneal_span` must be None for {type(self).__name__}, which does not set `anneals`"
                raise InputError(f"{requirement}, but is {anneal_span}. A schedule always spans the whole run.")

    def get_anneal_span(self) -> int | None:
        return self.anneal_span

    def time(self, step: ScalarLike, steps: ScalarLike) -> Scalar:
        anneal_span = self.get_anneal_span()
        return jnp.asarray(step if anneal_span is None else step * (int(anneal_span) / steps))

    def step(self, t: ScalarLike, state: State, x: Outputs, data: Data) -> State:
        """Return the next state, given the precomputed outputs `x` of `state`."""
        return jax.tree.map(jnp.add, state, self.vector_field(t, state, data))

    def next_state(self, t: ScalarLike, state: State, x: Outputs, data: Data) -> State:
        return self.step(t, state, x, data) if _is_defined_by(self, "step") else Map.step(self, t, state, x, data)

    def vector_field(self, t: ScalarLike, state: State, data: Data) -> State:
        network = self.at(jnp.minimum(t / (self.get_anneal_span() or self.default_steps(data)), 1), data)
        next_state = network.step(t, state, network.outputs(t, state, data), data)
        variables = partition_state(self, next_state)[0]
        increments = jax.tree.map(jnp.subtract, variables, select_variables(variables, state))
        return zero_auxiliary_rates(self, next_state, increments)


def prepare_stages(
    flow: Flow, t: ScalarLike, state: State, x: Outputs, data: Data, within: Callable[[float], Flow]
) -> tuple[StageFunction, State, State]:
    """Return the arguments `f`, `y` and `k1` of an integrator, restricted to the dynamical variables of `state`."""
    variables, constants = partition_state(flow, state)

    def compute_stage(fraction: float, variables: State) -> State:
        rates = within(fraction).vector_field(t + fraction * flow.dt, eqx.combine(variables, constants), data)
        return select_variables(variables, rates)

    k1 = flow.field(t, state, x, data) if _is_defined_by(flow, "field") else flow.vector_field(t, state, data)
    return compute_stage, variables, select_variables(variables, k1)


def _is_defined_by(network: Network, method: str) -> bool:
    """Return whether `method` defines the equation, that is, no more derived class overrides `vector_field`."""
    return method in next(vars(cls) for cls in type(network).__mro__ if {method, "vector_field"} & vars(cls).keys())


def sample_neuron_noise(key: PRNGKeyArray, data: Data) -> Float[Array, "..."]:
    """Sample U(−1, 1) for each neuron. Networks initialize from this, so that one seed gives them the same noise."""
    if not isinstance(data, HasNeuronShape):
        raise InputError("The number of neurons is unknown without a problem. Pass an initial state.")
    return sample_uniform(key, data.neurons)


def sample_uniform(key: PRNGKeyArray, shape: tuple[int, ...]) -> Float[Array, "..."]:
    """Sample U(−1, 1) in float32 and convert to the default float type, so both precisions get the same values."""
    return jax.random.uniform(key, shape, jnp.float32, -1, 1).astype(float)

"""The discrete Hopfield network, with Metropolis sweeps at a positive temperature."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY
from typing import ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, ScalarLike, UInt32
from scipy import sparse

from jaxnet.backend import devices
from jaxnet.backend.cpu_fusion import read_row
from jaxnet.core.arrays import AnyArray, append_axes, as_real_array, create_key, is_traced, prepend_axes
from jaxnet.core.linalg import sum_leading_axes
from jaxnet.core.network import Map, sample_neuron_noise
from jaxnet.core.noise import TIE_COST, advance_seed, hash_word, sample_exponential
from jaxnet.core.parameters import NON_NEGATIVE, Parameter, parameter
from jaxnet.core.problem import Problem
from jaxnet.energies.spins import require_spin_problem
from jaxnet.networks.coloring import ColorClasses, build_color_classes, color_graph
from jaxnet.problems.matrices import as_square_matrix
from jaxnet.problems.spin.couplings import LowRankCouplings, UpdateOrder, UpdateRule
from jaxnet.problems.spin.encoding import SpinEncoding
from jaxnet.validation import InputError, check_choice

Activities = Int[Array, "n ..."]
type DiscreteState = Activities | NoisyState
type Order = str | tuple[tuple[int, ...], ...]  # a name, or groups of neuron indices

_SERIAL_ORDERS = ("serial", "random")
_ORDERS = (*_SERIAL_ORDERS, "parallel", "colours")


class NoisyState(NamedTuple):
    """The state of a `DiscreteHopfield` network that has a `temperature`.

    Attributes:
        a: The activities of the neurons, of shape (n,).
        seed: The uint32 state of this restart's noise generator.
        depth: A constant from 0 to 1: the fraction of the additional cooling of a `relative` network that applies.
    """

    a: Int[AnyArray, "n ..."]
    seed: UInt32[AnyArray, "..."]
    depth: Float[AnyArray, "..."] | None = None


class GroupedSpinEncoding(SpinEncoding):
    """The `data` of `DiscreteHopfield`: an encoding with a partition into groups of neurons that update in sequence."""

    group_indices: Int[np.ndarray, " n"] | None  # None for a serial order
    color_classes: ColorClasses | None  # the groups as neighbor tables, if they are colors and the tables are small

    def __init__(self, encoding: SpinEncoding, order: Order) -> None:
        encoding.copy_fields_to(self)
        self.group_indices = self.color_classes = None
        (n,) = encoding.neurons
        if order == "colours":
            matrix = sparse.csr_array(encoding.weights.to_host_matrix())
            matrix.eliminate_zeros()
            self.group_indices = color_graph(abs(matrix))
            self.color_classes = build_color_classes(matrix, np.asarray(encoding.thresholds), self.group_indices)
        elif order == "parallel":
            self.group_indices = np.zeros(n, np.int32)
        elif not isinstance(order, str):
            members = [neuron for group in order for neuron in group]
            if sorted(members) != list(range(n)):
                raise InputError(f"`order` must list each neuron from 0 to {n - 1} once, but is {order!r:.60}.")
            listed_groups = np.repeat(np.arange(len(order), dtype=np.int32), list(map(len, order)))
            self.group_indices = listed_groups[np.argsort(members)]


def _as_order(order: str | Iterable[int | Sequence[int]] | None) -> Order | None:
    if order is None or isinstance(order, str):
        return order
    try:
        return tuple(tuple(map(int, np.ravel(group))) for group in order)
    except TypeError, ValueError:
        expected = f"one of {', '.join(_ORDERS)}, or a list of neurons or of groups"
        raise InputError(f"`order` must be {expected}, but is {order!r:.60}.") from None


def _as_weights(weights: object) -> np.ndarray | LowRankCouplings | None:
    if isinstance(weights, LowRankCouplings | None):
        return weights
    matrix = as_square_matrix("weights", weights, "Entry [i, j] is the weight from neuron j to i.")
    return matrix.toarray() if isinstance(matrix, sparse.csr_array) else matrix


class DiscreteHopfield(Map):
    """Two-state neurons that turn on if their local field h is positive and off if it is negative. At 0, none flips.

        h = W·a − θ,    E = −½·aᵀWa + θᵀa

    The state is the activities a, of shape (n,), and a step is one sweep over the neurons.

    Hopfield, "Neural networks and physical systems with emergent collective computational abilities" (1982).

    Args:
        weights: W, of shape (n, n). Omit it to take W and θ from a problem.
        thresholds: θ, a scalar or an array of shape (n,).
        states: `"bipolar"` for the activities −1 and 1, or `"binary"` for 0 and 1.
        order: `"serial"`; `"random"`, a new serial order in each sweep; `"parallel"`; `"colours"`, which updates
            uncoupled neurons together and is equivalent to a serial order; or a list of neurons or of groups. The
            default is `"serial"` on a CPU and `"colours"` elsewhere. Traced weights turn `"colours"` into `"serial"`.
        order_seed: The seed of the `"random"` order.
        temperature: If set, a flip that raises E by ΔE has probability exp(−ΔE/T), and the state is a `NoisyState`.
        relative: Whether T is in units of σ = √(Σ w²/n). If some weights w are far smaller than σ, half of the
            restarts then cool further, by a factor of up to σ/(30·w), as T falls from 0.75 to 0.13.
    """

    broadcasts: ClassVar[bool] = True
    sweeps: ClassVar[bool] = True
    auxiliary_leaves: ClassVar[tuple[str, ...]] = ("seed", "depth")

    weights: Parameter = eqx.field(default=None, converter=_as_weights)
    thresholds: Parameter = eqx.field(default=0.0, converter=lambda value: as_real_array("thresholds", value))
    _: KW_ONLY
    states: str = eqx.field(default="bipolar", static=True)
    order: Order | None = eqx.field(default=None, static=True, converter=_as_order)
    order_seed: int = eqx.field(default=0, static=True)
    temperature: Parameter = parameter(None, NON_NEGATIVE)
    relative: bool = eqx.field(default=False, static=True)

    def __check_init__(self) -> None:
        check_choice("states", self.states, ("bipolar", "binary"))
        if isinstance(self.order, str):
            check_choice("order", self.order, _ORDERS)
        if self.weights is not None and self.thresholds.shape not in ((), (n := self.weights.shape[0],)):
            raise InputError(f"`thresholds` must be a scalar or have shape ({n},), but has {self.thresholds.shape}.")

    def prepare(self, problem: Problem | None) -> GroupedSpinEncoding:
        order = self.order or ("serial" if devices.is_cpu(devices.get_default_device()) else "colours")
        if order == "colours" and is_traced(self.weights, problem, self.thresholds if problem is None else None):
            order = "serial"  # any two neurons may be coupled, so each is a separate color class
        is_serial = order in _SERIAL_ORDERS
        if problem is None:
            if self.weights is None:
                raise InputError("DiscreteHopfield needs `weights`, or a problem: an Ising model, a QUBO or a MaxCut.")
            thresholds = self.thresholds + np.zeros(self.weights.shape[0])
            return GroupedSpinEncoding(SpinEncoding(self.weights, thresholds, prefer_sparse=is_serial), order)
        has_thresholds = not is_traced(self.thresholds) and self.thresholds.any()
        if self.weights is not None or has_thresholds or self.states == "binary":
            raise InputError("The problem defines `weights`, `thresholds` and `states`. Omit them in DiscreteHopfield.")
        spins = require_spin_problem(self, problem)
        return GroupedSpinEncoding(spins.encode(is_serial and not spins.is_large_and_dense), order)

    def default_steps(self, data: SpinEncoding) -> int:
        return int(self.steps or (100 if self.temperature is None else 1000))

    def init(self, key: PRNGKeyArray, data: SpinEncoding) -> DiscreteState:
        a = jnp.where(sample_neuron_noise(key, data) > 0, jnp.int8(1), self._off_value)
        if self.temperature is None:
            return a
        random_bits, seed = jax.random.key_data(key)
        return NoisyState(a, seed, jnp.maximum(random_bits.astype(float) / 2.0**31 - 1, 0) if self.relative else None)

    def check_states(self, states: DiscreteState) -> None:
        a = np.asarray(states.a if isinstance(states, NoisyState) else states)
        if (is_invalid := (a != 1) & (a != self._off_value)).any():
            actual, hint = a[is_invalid][0], "`states` selects between ±1 and 0/1."
            raise InputError(f"Each initial activity must be {self._off_value} or 1, but one is {actual}. {hint}")

    def outputs(self, t: ScalarLike, state: DiscreteState, data: SpinEncoding) -> Int[AnyArray, "n ..."]:
        return state.a if isinstance(state, NoisyState) else jnp.asarray(state, jnp.int8)

    def step(self, t: ScalarLike, state: DiscreteState, x: Activities, data: GroupedSpinEncoding) -> DiscreteState:
        update = self._build_update_rule(state, data)
        if data.color_classes is not None:
            a = data.color_classes.run_sweep(x, update)
        elif (groups := data.group_indices) is not None:
            neurons = append_axes(jnp.arange(len(x), dtype=jnp.uint32), x)

            def update_group(group: Array, a: Activities) -> Activities:
                return jnp.where(append_axes(groups == group, a), update(neurons, a, data.compute_local_fields(a)), a)

            a = lax.fori_loop(0, groups.max() + 1, update_group, x)
        else:
            order = self._build_serial_order(t, len(x))
            a = data.weights.run_sweep(x, order, lambda i, a, Wa: update(i, a, Wa - read_row(data.thresholds, i)))
        if isinstance(state, NoisyState):
            return state._replace(a=a, seed=advance_seed(state.seed))
        return a.astype(state.dtype)

    def total_energy(self, t: ScalarLike, state: DiscreteState, x: Activities, data: SpinEncoding) -> Array:
        return data.compute_energy(x)

    def done(self, t: ScalarLike, state: DiscreteState, data: SpinEncoding) -> Bool[Array, "..."]:
        if isinstance(state, NoisyState):
            return jnp.zeros(state.seed.shape, bool)
        return sum_leading_axes((_compute_flip_cost(state, data.compute_local_fields(state)) < 0).astype(float), 1) == 0

    def has_convergence_test(self, data: SpinEncoding) -> bool:
        """Return whether there is no `temperature`, at which no state is final."""
        return self.temperature is None

    @property
    def _off_value(self) -> np.int8:
        return np.int8(-1 if self.states == "bipolar" else 0)

    def _build_serial_order(self, t: ScalarLike, n: int) -> UpdateOrder:
        """Return the order of sweep `t`. All restarts use it, so one operation updates a neuron in all of them."""
        if self.order != "random":
            return lambda iteration: iteration
        key = jax.random.fold_in(create_key(self.order_seed), jnp.asarray(t).astype(jnp.uint32))
        return functools.partial(read_row, jax.random.permutation(key, n).astype(jnp.uint32))

    def _build_update_rule(self, state: DiscreteState, data: SpinEncoding) -> UpdateRule:
        """Return the function that maps neuron indices, activities and local fields to the next activities."""
        off = self._off_value
        if not isinstance(state, NoisyState):
            if self.temperature is not None:
                raise InputError("With a `temperature`, the state must be a jn.NoisyState(a, seed), but is an array.")
            return lambda i, a, fields: jnp.where(_compute_flip_cost(a, fields) < 0, 1 + off - a, a)
        hashed_seed, T = hash_word(state.seed), self._compute_temperature(state, data) / (1 - int(off))

        def apply_metropolis_rule(i: Array, a: Activities, fields: Array) -> Activities:
            cost = _compute_flip_cost(a, fields).astype(T.dtype)
            cost = jnp.where(cost == 0, TIE_COST * T, cost)
            noise = jnp.maximum(sample_exponential(hashed_seed, i), 0)
            return jnp.where(cost < prepend_axes(T, noise) * noise, 1 + off - a, a)

        return apply_metropolis_rule

    def _compute_temperature(self, state: NoisyState, data: SpinEncoding) -> Float[Array, "..."]:
        """Return each restart's temperature in multiples of `data.unit`."""
        if not self.relative:
            return jnp.asarray(self.temperature / data.unit)
        power = jnp.clip((0.75 - self.temperature) / (0.75 - 0.13), 0, 1) * (0 if state.depth is None else state.depth)
        return self.temperature * data.field_scale * jnp.clip(30 * data.weak_weight_ratio, 1e-6, 1) ** power


def _compute_flip_cost(a: Activities, fields: Array) -> Array:
    """Return ΔE/|Δa| for a flip of each neuron, given the local `fields`."""
    return jnp.where(a > 0, fields, -fields)

"""Multiplier neurons around any network of graded neurons."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree, Scalar, ScalarLike, Shaped

from jaxnet.core.arrays import append_axes
from jaxnet.core.capabilities import HasImpliedSettings
from jaxnet.core.custom_data import attach_encoding
from jaxnet.core.network import Data, Flow, Map, Network, Outputs, State
from jaxnet.core.network_flags import declares_capability, declares_noise
from jaxnet.core.parameters import NON_NEGATIVE, Parameter, parameter
from jaxnet.core.problem import Problem
from jaxnet.core.schedules import Schedule
from jaxnet.energies.penalty import PenaltyEnergy, compute_scaled_residuals
from jaxnet.networks.activations import Tanh
from jaxnet.problems.binary.encoding import BinaryEncoding
from jaxnet.problems.binary.problem import require_binary_problem
from jaxnet.validation import InputError


class LagrangianState(NamedTuple):
    neurons: State  # the state of the inner network
    multipliers: Float[Array, "m ..."]


class AugmentedLagrangian(Map):
    """A network whose energy is a `PenaltyEnergy`, with a multiplier neuron λ added for each constraint.

        L = f(x)/s + Σ z²/(2ρ) + (hardening/2)·Σ x(1 − x),    z = λ + ρ·r,    after each step:  λ ← λ + η·ρ·r

    r holds the scaled residuals of the outputs x. For an inequality, z and λ are clipped at 0, and a clause of a
    `MaxSAT` has λ ≤ 1. L equals the penalty energy with r shifted by λ/ρ, so `network` runs unchanged, on `data` whose
    bounds b are shifted. A flow takes one step of its integrator in each step.

    The state has the fields `neurons`, which is the state of `network`, and `multipliers`. The settings of `network`
    and of its energy, such as `rho`, are available by name in `replace`, `tune` and `study`.

    Args:
        network: A network with outputs between 0 and 1, whose `energy` is a `PenaltyEnergy`.
        eta: The step size η of the multipliers, relative to ρ. With 0, the penalty is a plain one.
    """

    network: Network
    eta: Parameter = parameter(0.05, NON_NEGATIVE)

    def __check_init__(self) -> None:
        if not (isinstance(self.network, Network) and isinstance(getattr(self.network, "energy", None), PenaltyEnergy)):
            requirement = "`network` must be a network whose `energy` is a PenaltyEnergy"
            raise InputError(f"{requirement}, but is {self.network!r:.60}. Try jn.presets.chaotic_binary().")
        if isinstance(getattr(self.network, "activation", None), Tanh):
            raise InputError("`activation` must have outputs from 0 to 1, but is Tanh. Use jn.ShiftedTanh.")
        if isinstance(self.network, Flow) and isinstance(self.network.dt, Schedule):
            raise InputError(f"`dt` must be a number inside AugmentedLagrangian, but is {self.network.dt!r}.")

    @property
    def broadcasts(self) -> bool:  # type: ignore[override]
        return declares_capability(self.network, "broadcasts")

    @property
    def anneals(self) -> bool:  # type: ignore[override]
        return self.network.anneals

    @property
    def auxiliary_leaves(self) -> tuple[str, ...]:  # type: ignore[override]
        names = self.network.auxiliary_leaves
        return tuple(f"neurons.{name}" for name in ((names,) if isinstance(names, str) else names))

    @property
    def noise_distribution(self) -> str:  # type: ignore[override]
        return self.network.noise_distribution

    @property
    def is_noise_disabled(self) -> bool:
        return not declares_noise(self.network)

    @property
    def energy(self) -> PenaltyEnergy:
        return self.network.energy  # type: ignore[attr-defined]

    def get_implied_settings(self) -> dict[str, Parameter]:
        return self.network.get_implied_settings() if isinstance(self.network, HasImpliedSettings) else {}

    def prepare(self, problem: Problem | None) -> Data:
        return attach_encoding(self.network.prepare(require_binary_problem(self, problem)), problem)

    def init(self, key: PRNGKeyArray, data: Data) -> LagrangianState:
        return LagrangianState(self.network.init(key, data), jnp.zeros_like(_get_encoding(data).b, float))

    def outputs(self, t: ScalarLike, state: LagrangianState, data: Data) -> Outputs:
        return self.network.outputs(self._get_inner_time(t), state.neurons, data)

    def step(self, t: ScalarLike, state: LagrangianState, x: Outputs, data: Data) -> LagrangianState:
        neurons = self.network.next_state(self._get_inner_time(t), state.neurons, x, self._shift_bounds(state, data))
        encoding = _get_encoding(data)
        multipliers = state.multipliers + self.eta * self.energy.rho * compute_scaled_residuals(x, encoding)
        upper_bound = 1 if encoding.is_soft else None  # or the multipliers of conflicting clauses would diverge
        return LagrangianState(neurons, jnp.clip(multipliers, append_axes(encoding.lower_bounds, x), upper_bound))

    def noise_amplitude(self, t: ScalarLike, state: LagrangianState, x: Outputs, data: Data) -> PyTree:
        sigma = self.network.noise_amplitude(self._get_inner_time(t), state.neurons, x, self._shift_bounds(state, data))
        root_dt = jnp.sqrt(self._get_inner_time(1.0))
        return LagrangianState(jax.tree.map(lambda leaf: leaf * root_dt, sigma), None)  # type: ignore[arg-type]

    def decode(self, state: LagrangianState, x: Outputs, data: Data) -> Shaped[Array, "n ..."]:
        return self.network.decode(state.neurons, x, data)

    def total_energy(self, t: ScalarLike, state: LagrangianState, x: Outputs, data: Data) -> Float[Array, "..."]:
        return self.network.total_energy(self._get_inner_time(t), state.neurons, x, self._shift_bounds(state, data))

    def done(self, t: ScalarLike, state: LagrangianState, data: Data) -> Bool[Array, "..."]:
        """Return whether a problem without an objective is solved."""
        if not self.has_convergence_test(data):
            return jnp.asarray(False)
        return data.compute_ranking_cost(self.decode(state, self.outputs(t, state, data), data)) == 0

    def has_convergence_test(self, data: Data) -> bool:
        """Return whether the problem has no objective. In any other, the multipliers may keep changing."""
        return not _get_encoding(data).has_objective

    def default_steps(self, data: Data) -> int:
        return int(self.steps or self.network.default_steps(data))

    def get_anneal_span(self) -> int | None:
        return self.anneal_span or self.network.get_anneal_span()

    def _get_inner_time(self, t: ScalarLike) -> Scalar:
        # `t` is already stretched, so the run's length is given as the one that `network` does not stretch.
        return self.network.time(t, self.network.get_anneal_span() or 1)

    def _shift_bounds(self, state: LagrangianState, data: Data) -> Data:
        """Return `data` with each bound b lowered so that its scaled residual rises by λ/ρ."""
        encoding = _get_encoding(data)
        b, scales = (append_axes(rows, state.multipliers) for rows in (encoding.b, encoding.row_scales))
        shifted = b - state.multipliers * (1 / self.energy.rho) * (1 / scales)

        def shift_node(node: PyTree) -> PyTree:
            return eqx.tree_at(lambda encoding: encoding.b, node, shifted) if _is_binary_encoding(node) else node

        return jax.tree.map(shift_node, data, is_leaf=_is_binary_encoding)


def _is_binary_encoding(node: object) -> bool:
    return isinstance(node, BinaryEncoding)


def _get_encoding(data: Data) -> BinaryEncoding:
    """Return the energy's encoding. A user's `prepare` may have returned it inside another pytree."""
    return next(filter(_is_binary_encoding, jax.tree.leaves(data, _is_binary_encoding)))

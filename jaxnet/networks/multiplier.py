"""Binary neurons that anneal on an augmented Lagrangian, with one multiplier neuron for each constraint."""

from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, ScalarLike, UInt32

from jaxnet.backend.cpu_fusion import outline_in_fused_loop, read_element, read_row, replace_row, run_index_loop
from jaxnet.core.arrays import AnyArray, append_axes, prepend_axes
from jaxnet.core.network import Map, sample_neuron_noise
from jaxnet.core.noise import TIE_COST, advance_seed, hash_word, sample_exponential
from jaxnet.core.parameters import FRACTION, NON_NEGATIVE, POSITIVE, Parameter, parameter
from jaxnet.core.problem import Problem
from jaxnet.core.schedules import Geometric, Linear
from jaxnet.problems.binary.encoding import BinaryEncoding, clip_below, is_violated
from jaxnet.problems.binary.problem import require_binary_problem

type Bits = Int[Array, "n ..."]
type PerRestart = Float[Array, "..."]

_INFEASIBLE_COST = 1e30  # finite, since the engine treats an infinite state as diverged
_MIN_VIOLATION = 0.5  # in the update of a multiplier, or a slight violation would persist for hundreds of sweeps
_MAX_PENALTY = 1e3  # in units of the coarse scale
_INITIAL_GROWTH, _RELAXATION = 0.05, 0.7  # of the penalty: before any state was feasible, and after a feasible sweep


class Assignment(NamedTuple):
    """Bits, and the quantities that each flip updates incrementally."""

    bits: Bits
    residuals: Float[Array, "m ..."]
    gradient: Float[Array, "n ..."] | None  # None for a linear objective
    objective: PerRestart
    violation_count: PerRestart


class MultiplierState(NamedTuple):
    assignment: Assignment
    multipliers: Float[Array, "m ..."]
    penalty: PerRestart
    best_bits: Bits  # the current bits, until some are feasible
    best_cost: PerRestart
    seed: UInt32[Array, "..."]


class MultiplierNetwork(Map):
    """Binary neurons that flip one at a time under thermal noise, and a multiplier neuron λ for each constraint.

        L = f(x) + Σ z²/(2p),    z = λ + p·r,    after each sweep:  λ ← λ + η·p·r

    r holds the normalized residuals Ax − b. For an inequality, z and λ are clipped at 0. In the update of λ, a
    violation counts as at least ½. A flip that raises L by ΔL has probability exp(−ΔL/T), and a step is one sweep.

    The penalty weight p is at least ρ·T. It rises while a restart finds no feasible state, and falls when it finds one.
    The state keeps the best feasible bits after any flip, and decodes to those.

    Args:
        temperature: T, relative to the typical cost of a flip. That scale follows `progress`.
        rho: The minimum ρ of the penalty weight, relative to T.
        eta: The step size η of the multipliers, relative to the penalty weight. For `MaxSAT` it is divided by the
            minimum number of unsatisfied clauses so far, or the multipliers of such clauses would grow without bound.
            For any other problem without an objective, it is doubled.
        growth: The fraction by which the penalty weight rises after a sweep without a feasible state.
        progress: The elapsed fraction of the run. At 0 the scale of T includes every cost, and at 1 it ignores
            outliers and a common offset.
    """

    broadcasts: ClassVar[bool] = True
    sweeps: ClassVar[bool] = True
    has_float_sweeps: ClassVar[bool] = True
    allows_variable_length: ClassVar[bool] = True
    auxiliary_leaves: ClassVar[tuple[str, ...]] = ("assignment", "best_cost")

    # Chosen on generated problems of the families in `benchmarks.problems.binary_programs`.
    temperature: Parameter = parameter(Geometric(0.3, 0.005), POSITIVE)
    rho: Parameter = parameter(4.0, POSITIVE)
    eta: Parameter = parameter(0.15, NON_NEGATIVE)
    growth: Parameter = parameter(0.004, NON_NEGATIVE)
    progress: Parameter = parameter(Linear(0, 1), FRACTION)

    def prepare(self, problem: Problem | None) -> BinaryEncoding:
        return require_binary_problem(self, problem).encode()

    def neuron_count(self, problem: Problem) -> int:
        return problem.neuron_count + len(require_binary_problem(self, problem).model.b)

    def init(self, key: PRNGKeyArray, data: BinaryEncoding) -> MultiplierState:
        return self.init_from_potentials(key, sample_neuron_noise(key, data), data)

    def init_from_potentials(
        self, key: PRNGKeyArray, potentials: Float[AnyArray, " n"], data: BinaryEncoding
    ) -> MultiplierState:
        """Return the state whose bits are 1 where `potentials` are positive, with zero multipliers."""
        bits, seed = jnp.asarray(potentials > 0, np.int8), jax.random.key_data(key)[1]
        x = bits.astype(float)
        residuals, gradient = data.compute_residuals(x), None if data.couplings is None else data.compute_gradient(x)
        objective, violation_count = data.compute_objective(x), data.count_violations(residuals)
        assignment = Assignment(bits, residuals, gradient, objective, violation_count)
        cost = data.rank(objective, violation_count, _INFEASIBLE_COST)
        return MultiplierState(assignment, jnp.zeros_like(residuals), jnp.zeros_like(cost), bits, cost, seed)

    def outputs(self, t: ScalarLike, state: MultiplierState, data: BinaryEncoding) -> Bits:
        return state.assignment.bits

    def decode(self, state: MultiplierState, x: Bits, data: BinaryEncoding) -> Int[Array, "n ..."]:
        return data.decode(state.best_bits)

    def total_energy(self, t: ScalarLike, state: MultiplierState, x: Bits, data: BinaryEncoding) -> PerRestart:
        """Return the objective of the current bits, or their number of violated constraints if there is none."""
        assignment = state.assignment
        return assignment.objective * data.unit if data.has_objective else assignment.violation_count

    def step(self, t: ScalarLike, state: MultiplierState, x: Bits, data: BinaryEncoding) -> MultiplierState:
        T, penalty, eta = self._compute_weights(state, data)
        assignment, sweep_cost, sweep_bits = _run_sweep(state, T, penalty, data)
        multipliers = _update_multipliers(state.multipliers, assignment.residuals, eta * penalty, data)
        best_bits = jnp.where(jnp.expand_dims(sweep_cost <= state.best_cost, 0), sweep_bits, state.best_bits)
        best_cost = jnp.minimum(sweep_cost, state.best_cost)
        growth = jnp.where(best_cost < _INFEASIBLE_COST, self.growth, _INITIAL_GROWTH)
        penalty *= jnp.where(sweep_cost < _INFEASIBLE_COST, _RELAXATION, 1 + growth)
        return MultiplierState(assignment, multipliers, penalty, best_bits, best_cost, advance_seed(state.seed))

    def _compute_weights(self, state: MultiplierState, data: BinaryEncoding) -> tuple[Array, PerRestart, Array]:
        """Return T, p and η for the next sweep."""
        T = self.temperature * data.coarse_scale * (data.fine_scale / data.coarse_scale) ** self.progress
        if data.is_soft:  # a nearly satisfied formula needs multipliers, and any other needs annealing
            unsatisfied_count = jnp.maximum(state.best_cost, 1)
            stiffness = jnp.maximum(3**self.progress, 5 / unsatisfied_count)
            return jnp.ones_like(T), self.rho * stiffness, self.eta / unsatisfied_count
        if not data.has_objective:  # only the ratio p/T matters, and every state is infeasible until the last
            return jnp.ones_like(T), jnp.clip(state.penalty, self.rho, 5 * self.rho), 2 * self.eta
        return T, jnp.maximum(jnp.minimum(state.penalty, _MAX_PENALTY), self.rho * T), self.eta


def _update_multipliers(multipliers: Array, residuals: Array, step_size: PerRestart, data: BinaryEncoding) -> Array:
    rows = data.row_scales, data.lower_bounds, data.get_tolerances()
    scales, lower_bounds, tolerances = (append_axes(vector, residuals) for vector in rows)
    r = scales * residuals
    is_slight = is_violated(residuals, lower_bounds, tolerances) & (abs(r) < _MIN_VIOLATION)
    r = jnp.where(is_slight, jnp.where(r > 0, _MIN_VIOLATION, -_MIN_VIOLATION), r)
    return clip_below(multipliers + jnp.expand_dims(step_size, 0) * r, lower_bounds)


def _run_sweep(
    state: MultiplierState, T: Array, penalty: PerRestart, data: BinaryEncoding
) -> tuple[Assignment, PerRestart, Bits]:
    """Offer a flip to each bit in order. Return the result, and the lowest cost on the way with its bits."""
    old_bits, tolerances = state.assignment.bits, data.get_tolerances()
    indices = append_axes(jnp.arange(len(old_bits), dtype=np.uint32), old_bits)
    thresholds = (sample_exponential(hash_word(state.seed), indices) - TIE_COST) * prepend_axes(T, old_bits)
    shifts = state.multipliers * jnp.expand_dims(1 / penalty, 0)

    def update_bit(i: Array, carry: tuple[Assignment, Array, Array]) -> tuple[Assignment, Array, Array]:
        (bits, residuals, gradient, objective, violation_count), best_cost, best_index = carry
        old = read_row(old_bits, i)
        direction = (1 - 2 * old).astype(objective.dtype)
        cost_change = direction * (read_element(data.c, i) if gradient is None else read_row(gradient, i))

        @outline_in_fused_loop
        def add_penalty_change(total: Array, row: Array, coefficient: Array) -> Array:
            scale, lower_bound = read_element(data.row_scales, row), read_element(data.lower_bounds, row)
            z = read_row(shifts, row) + scale * read_row(residuals, row)
            before, after = clip_below(z, lower_bound), clip_below(z + scale * coefficient * direction, lower_bound)
            return total + (after - before) * (after + before)

        penalty_change = penalty / 2 * data.columns.fold_row(i, add_penalty_change, jnp.zeros_like(objective))
        is_flipped = cost_change + penalty_change < read_row(thresholds, i)
        change, has_flip = jnp.where(is_flipped, direction, 0), is_flipped.any()

        @outline_in_fused_loop
        def add_to_row(array: Array, row: Array, coefficient: Array) -> Array:
            return replace_row(array, row, read_row(array, row) + coefficient * change)

        residuals = data.columns.fold_row(i, add_to_row, residuals, has_flip)
        if data.couplings is not None and gradient is not None:
            gradient = data.couplings.fold_row(i, add_to_row, gradient, has_flip)

        @outline_in_fused_loop
        def add_violation_change(count: Array, row: Array, coefficient: Array) -> Array:
            after = read_row(residuals, row)  # reading the old residuals here would make XLA copy them for each bit
            limits = read_element(data.lower_bounds, row), read_element(tolerances, row)
            return count + is_violated(after, *limits) - is_violated(after - coefficient * change, *limits)

        violation_count = data.columns.fold_row(i, add_violation_change, violation_count, has_flip)
        objective += jnp.where(is_flipped, cost_change, 0)
        cost = data.rank(objective, violation_count, _INFEASIBLE_COST)
        assignment = Assignment(replace_row(bits, i, old ^ is_flipped), residuals, gradient, objective, violation_count)
        return assignment, jnp.minimum(cost, best_cost), jnp.where(cost <= best_cost, i, best_index)

    initial = state.assignment, jnp.full_like(penalty, _INFEASIBLE_COST), jnp.zeros_like(state.seed)
    assignment, best_cost, best_index = run_index_loop(len(old_bits), update_bit, initial)
    # After the update of bit i, the bits up to i are new and the others are old, so an index identifies each state.
    return assignment, best_cost, jnp.where(indices <= jnp.expand_dims(best_index, 0), assignment.bits, old_bits)

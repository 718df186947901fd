"""Tabu search on the spins of an Ising model or a QUBO."""

from typing import ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray, Scalar, ScalarLike, UInt32

from jaxnet.backend.cpu_fusion import fuse_loop, read_element, read_row, replace_row
from jaxnet.core.arrays import AnyArray, get_namespace, map_last_axis
from jaxnet.core.network import Map, sample_neuron_noise
from jaxnet.core.noise import advance_seed, hash_word
from jaxnet.core.parameters import POSITIVE, Parameter, parameter
from jaxnet.core.problem import Problem
from jaxnet.energies.spins import require_spin_problem
from jaxnet.problems.spin.couplings import DenseCouplings, SparseCouplings
from jaxnet.problems.spin.encoding import SpinEncoding

_FLIPS_PER_SPIN = 4  # in one step
_MAX_STEP_WORK = 2**24  # flips times spins, so that a step takes some tens of milliseconds at most
_DEFAULT_WORK = 5e7  # flips times spins of a restart
_MAX_DEFAULT_STEPS = 100
_MAX_PERTURBED_SPINS = 30  # the mean number that `reheat` flips, at most
_INITIAL_ENERGY = 1e30  # finite, since the engine treats an infinite state as diverged
_ROUNDING_MARGIN = 16  # in units in the last place of the energy


class TabuState(NamedTuple):
    spins: Int[Array, "n ..."]
    expiry: Int[Array, "n ..."]  # the number of flips for which each spin remains tabu
    best_spins: Int[Array, "n ..."]
    best_energy: Float[Array, "..."]
    tenure_fraction: Float[Array, "..."]  # this restart's constant position in the range of tenures, from 0 to 1
    seed: UInt32[Array, "..."]


class _Walk(NamedTuple):
    """The variables that change with each flip of a step."""

    spins: Float[Array, " n"]
    fields: Float[Array, " n"]
    expiry: Int[Array, " n"]
    energy: Scalar
    best_spins: Float[Array, " n"]
    best_energy: Scalar


class TabuNetwork(Map):
    """Two-state neurons that compete to flip. The winner is then refractory, so the state leaves any local minimum.

        i = argmin of ΔE_i = 2·s_i·(Ws − θ)_i over the neurons that are not tabu,    s_i ← −s_i

    A neuron is tabu for a random number of flips after its own, unless its flip would give the lowest energy so far.
    Only the order of the ΔE matters, so the height of a penalty's barrier does not. A step is 4n flips, or fewer for
    over 2048 neurons. The state keeps the best spins after any flip, and decodes to those.

    This is Glover's tabu search with single flips.

    Args:
        tenure: The maximum number of flips for which a neuron is tabu. It is at most n/2. Each restart draws its own
            maximum between 4 and this value.
    """

    broadcasts: ClassVar[bool] = True
    sweeps: ClassVar[bool] = True
    serial: ClassVar[bool] = True
    auxiliary_leaves: ClassVar[tuple[str, ...]] = ("best_energy", "tenure_fraction")

    tenure: Parameter = parameter(40.0, POSITIVE)
    check_every: int | None = eqx.field(default=1, static=True, kw_only=True)

    def prepare(self, problem: Problem | None) -> SpinEncoding:
        return require_spin_problem(self, problem).encode()

    def default_steps(self, data: SpinEncoding) -> int:
        (n,) = data.neurons
        return int(self.steps or min(_DEFAULT_WORK / (n * _get_flip_count(n)), _MAX_DEFAULT_STEPS))

    def init(self, key: PRNGKeyArray, data: SpinEncoding) -> TabuState:
        return self.init_from_potentials(key, sample_neuron_noise(key, data), data)

    def init_from_potentials(
        self, key: PRNGKeyArray, potentials: Float[AnyArray, " n"], data: SpinEncoding
    ) -> TabuState:
        """Return the state whose spins are 1 where `potentials` are positive, with no neuron tabu."""
        return _build_state(jnp.asarray(potentials > 0), jax.random.key_data(key)[1])

    def reheat(self, random: np.random.Generator, solutions: np.ndarray, data: SpinEncoding) -> tuple[Self, TabuState]:
        """Return this network, and a state near each of `solutions`. Every second one has some spins flipped."""
        count, n = solutions.shape
        rates = min(_MAX_PERTURBED_SPINS / n, 0.25) * random.random(count) * (np.arange(count) % 2)
        is_on = (solutions > 0) ^ (random.random((count, n)) < rates[:, None])
        return self, _build_state(is_on, random.integers(2**32, size=(count,)).astype(np.uint32))

    def outputs(self, t: ScalarLike, state: TabuState, data: SpinEncoding) -> Int[Array, "n ..."]:
        return state.spins

    def decode(self, state: TabuState, x: Array, data: SpinEncoding) -> Int[Array, "n ..."]:
        return data.decode(state.best_spins)

    def total_energy(self, t: ScalarLike, state: TabuState, x: Array, data: SpinEncoding) -> Float[Array, "..."]:
        return data.compute_energy(x)

    def step(self, t: ScalarLike, state: TabuState, x: Array, data: SpinEncoding) -> TabuState:
        if state.spins.ndim == 1:
            return self._run_flips(state, data)
        return map_last_axis(lambda restart: self._run_flips(restart, data), state)

    def _run_flips(self, state: TabuState, data: SpinEncoding) -> TabuState:
        """Return the state of a single restart after one step. The fields are recomputed, so they do not drift."""
        n, dtype = len(state.spins), state.best_energy.dtype
        spins, indices, flip_count = state.spins.astype(dtype), jnp.arange(n, dtype=np.int32), _get_flip_count(n)
        fields = data.compute_local_fields(spins).astype(dtype)
        energy = (spins * (data.thresholds - fields)).sum() / 2
        margin = _ROUNDING_MARGIN * jnp.finfo(dtype).eps * abs(energy)
        tenure = jnp.minimum(4 * (jnp.minimum(self.tenure, n / 2) / 4) ** state.tenure_fraction, self.tenure)
        max_tenure, seed = jnp.clip(tenure, 1, max(n - 1, 1)).astype(np.uint32), hash_word(state.seed)

        def flip_best_spin(iteration: Array, walk: _Walk) -> _Walk:
            word = hash_word(seed + iteration.astype(np.uint32))
            half_changes = walk.spins * walk.fields
            is_aspirated = half_changes < (walk.best_energy - margin - walk.energy) / 2
            scores = jnp.where((walk.expiry <= iteration) | is_aspirated, half_changes, jnp.inf)
            i = _select_minimum(scores, indices, jnp.asarray(word % np.uint32(n), np.int32))
            new_spin = -read_element(walk.spins, i)
            energy = walk.energy - 2 * new_spin * read_element(walk.fields, i)
            spins, fields = replace_row(walk.spins, i, new_spin), _add_row(data, walk.fields, i, 2 * new_spin)
            expiry = replace_row(walk.expiry, i, iteration + 2 + (hash_word(word) % max_tenure).astype(np.int32))
            is_best = energy < walk.best_energy - margin
            best_spins = lax.fori_loop(0, is_best.astype(np.int32), lambda _, old: old * 0 + spins, walk.best_spins)
            return _Walk(spins, fields, expiry, energy, best_spins, jnp.where(is_best, energy, walk.best_energy))

        best_spins = jnp.where(energy < state.best_energy, state.spins, state.best_spins).astype(dtype)
        initial = _Walk(spins, fields, state.expiry, energy, best_spins, jnp.minimum(energy, state.best_energy))
        walk = fuse_loop(lambda: lax.fori_loop(np.int32(0), np.int32(flip_count), flip_best_spin, initial))
        return state._replace(
            spins=walk.spins.astype(np.int8),
            expiry=jnp.maximum(walk.expiry - flip_count, 0),
            best_spins=walk.best_spins.astype(np.int8),
            best_energy=walk.best_energy,
            seed=advance_seed(state.seed),
        )


def _get_flip_count(n: int) -> int:
    return max(min(_FLIPS_PER_SPIN * n, _MAX_STEP_WORK // n), 1)


def _build_state(is_on: AnyArray, seed: AnyArray) -> TabuState:
    """Return the state at the spins `is_on`. Both arguments may have a leading batch axis."""
    xp = get_namespace(is_on, seed)
    spins, fraction = xp.where(is_on, 1, -1).astype(np.int8), seed.astype(float) / 2.0**32
    return TabuState(
        spins, xp.zeros(spins.shape, np.int32), spins, 0 * fraction + _INITIAL_ENERGY, fraction, xp.asarray(seed)
    )


def _select_minimum(scores: Float[Array, " n"], indices: Int[Array, " n"], first: Int[Array, ""]) -> UInt32[Array, ""]:
    """Return the index of the minimum of `scores`. Of equal minima, return the next one from `first` on, cyclically."""
    n = len(scores)
    rank = jnp.where(scores == scores.min(), jnp.where(indices < first, indices + n, indices), 2 * n - 1).min()
    return jnp.where(rank < n, rank, rank - n).astype(np.uint32)


def _add_row(data: SpinEncoding, fields: Float[Array, " n"], i: Array, factor: Scalar) -> Float[Array, " n"]:
    """Return `fields` plus `factor` times row `i` of the weights."""
    weights = data.weights
    if isinstance(weights, DenseCouplings):
        return fields + factor * read_row(weights.matrix, i)
    assert isinstance(weights, SparseCouplings)

    def add_entry(entry: Array, fields: Array) -> Array:
        column = read_element(columns, entry)
        return replace_row(fields, column, read_element(fields, column) + factor * read_element(values, entry))

    columns, values, width = weights.column_indices.ravel(), weights.weights.ravel(), weights.weights.shape[1]
    start, stop = (np.uint32(width) * read_element(weights.row_offsets, row) for row in (i, i + np.uint32(1)))
    return lax.fori_loop(start, stop, add_entry, fields)

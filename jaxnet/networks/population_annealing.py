"""Population annealing: Metropolis sweeps of many replicas, which are resampled by their energies."""

from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int8, PRNGKeyArray, Scalar, ScalarLike, UInt32

from jaxnet.core.arrays import AnyArray, is_traced
from jaxnet.core.network import Map
from jaxnet.core.noise import advance_seed, convert_to_uniform, hash_word
from jaxnet.core.parameters import NON_NEGATIVE, Parameter, parameter
from jaxnet.core.problem import Problem
from jaxnet.core.schedules import Linear, Quenched
from jaxnet.energies.spins import require_spin_problem
from jaxnet.networks.replica_sweeps import REPLICA_COUNT, ReplicaEncoding, copy_replicas
from jaxnet.problems.spin.encoding import SpinEncoding
from jaxnet.validation import InputError

_RESAMPLING_INTERVAL = 50  # in sweeps; resampling costs about four
_REPLICA_INDICES = np.arange(REPLICA_COUNT, dtype=np.uint32)


class Population(NamedTuple):
    """The state of `PopulationAnnealing`.

    Attributes:
        masks: The spins, as 0 for +1 and −1 for −1. Entry 64·i + r is spin i of replica r.
        seed: The uint32 state of the noise generator.
        resampled_temperature: T at the latest resampling, or 0 before the first.
    """

    masks: Int8[AnyArray, " n*64"]  # flat, because XLA would copy a matrix with a batch axis twice in every step
    seed: UInt32[AnyArray, ""]
    resampled_temperature: Float[AnyArray, ""]

    @property
    def replicas(self) -> Int8[Array, "n 64"]:
        return jnp.reshape(self.masks, (-1, REPLICA_COUNT))


class PopulationAnnealing(Map):
    """Simulated annealing of 64 replicas, in which those of low energy E replace the others as T falls.

        P(flip of spin i) = exp(−ΔE/Tᵢ),    Tᵢ = T·σ·(σᵢ²/σ²)^degree_exponent

    σᵢ² is the sum of the squared weights of spin i, and σ² is its mean. A step is one sweep of every replica. After
    every 50 sweeps, and after each at T = 0, the replicas are resampled with the weights exp(−E·Δ(1/T)/σ). The outputs
    are the spins of replica 0, which is a copy of the best one at each resampling. One restart is one population.

    Hukushima and Iba, "Population annealing and its application to a spin glass" (2003).

    Args:
        temperature: T, in units of σ.
        degree_exponent: If positive, spins of high degree are hotter, so that they do not freeze before the others.
    """

    sweeps: ClassVar[bool] = True
    serial: ClassVar[bool] = True
    auxiliary_leaves: ClassVar[tuple[str, ...]] = ("seed", "resampled_temperature")

    temperature: Parameter = parameter(Quenched(0.55, 0.13), NON_NEGATIVE)
    degree_exponent: Parameter = parameter(Linear(1.0, 0.5), NON_NEGATIVE)

    def prepare(self, problem: Problem | None) -> ReplicaEncoding:
        spins = require_spin_problem(self, problem)
        if is_traced(spins):
            raise InputError("PopulationAnnealing needs concrete weights, but they are traced. Use annealed_hopfield.")
        return spins.memoize("replica_encoding", lambda: ReplicaEncoding(spins.encode(prefer_sparse=True)))

    def init(self, key: PRNGKeyArray, data: SpinEncoding) -> Population:
        seed = jax.random.bits(key, dtype=np.uint32)
        counters = lax.iota(np.uint32, data.neurons[0] * REPLICA_COUNT)
        return Population(-(hash_word(counters ^ hash_word(~seed)) >> 31).astype(np.int8), seed, jnp.zeros(()))

    def init_from_potentials(self, key: PRNGKeyArray, potentials: Float[Array, " n"], data: SpinEncoding) -> Population:
        masks = -(potentials <= 0).astype(np.int8)
        return self.init(key, data)._replace(masks=jnp.repeat(masks, REPLICA_COUNT))

    def outputs(self, t: ScalarLike, state: Population, data: SpinEncoding) -> Int8[AnyArray, " n"]:
        return state.replicas[:, 0] | 1

    def step(self, t: ScalarLike, state: Population, x: Array, data: ReplicaEncoding) -> Population:
        log_temperatures = jnp.log(self.temperature * data.field_scale) + self.degree_exponent * data.log_degrees
        replicas = data.run_sweep(state.replicas, log_temperatures, state.seed)
        state = state._replace(masks=replicas.ravel(), seed=advance_seed(state.seed))
        is_due = ((jnp.asarray(t) + 1) % _RESAMPLING_INTERVAL == 0) | (self.temperature == 0)
        parents = lax.cond(is_due, lambda: self._select_parents(state, data), lambda: jnp.asarray(_REPLICA_INDICES))
        resampled_temperature = jnp.where(is_due, self.temperature, state.resampled_temperature)
        return Population(copy_replicas(replicas, parents, is_due).ravel(), state.seed, resampled_temperature)

    def total_energy(self, t: ScalarLike, state: Population, x: Array, data: SpinEncoding) -> Scalar:
        return data.compute_energy(x)

    def _select_parents(self, state: Population, data: ReplicaEncoding) -> UInt32[Array, " replicas"]:
        """Return the indices of a systematic resampling, in which the best replica replaces the first."""
        energies = data.compute_relative_energies(state.replicas) / data.field_scale
        T, previous, indices = self.temperature, state.resampled_temperature, _REPLICA_INDICES
        beta_increase = jnp.maximum(previous - T, 0) / jnp.maximum(previous * T, 1e-9)
        weights = jnp.exp(beta_increase * (energies.min() - energies))
        cumulative = jnp.where(indices <= indices[:, None], weights[None], 0).sum(1)  # `cumsum` is not fusible
        offset = (1 + convert_to_uniform(hash_word(~state.seed), weights.dtype)) / 2
        parents = (cumulative[None, :-1] < (indices[:, None] + offset) * weights.mean()).sum(1, dtype=np.uint32)
        return jnp.where(indices == 0, jnp.where(energies == energies.min(), indices, 0).max(), parents)

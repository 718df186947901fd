"""The dense associative memory, also called the modern Hopfield network."""

from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, ScalarLike

from jaxnet.core.arrays import AnyArray, append_axes
from jaxnet.core.linalg import apply_matrix
from jaxnet.core.network import Data, Map, sample_uniform
from jaxnet.core.parameters import POSITIVE, Parameter, parameter

Query = Float[Array, "n ..."]


class SoftmaxMemory(Map):
    """An associative memory that replaces its state ξ, of shape (n,), by a softmax-weighted mean of the patterns x.

        ξ ← Xᵀ·softmax(β·(Xξ − ½|x|²)),    E = ½|ξ|² − (1/β)·ln Σ exp(β·(x·ξ − ½|x|²))

    X is `patterns`, with one pattern x in each row, and β is the inverse temperature `beta`.

    jaxnet adds the term ½|x|² to the update of Ramsauer and others, "Hopfield networks is all you need" (2020). It has
    no effect on patterns of equal norm, and otherwise keeps a pattern of large norm from attracting the others' cues.
    """

    broadcasts: ClassVar[bool] = True

    patterns: Float[AnyArray, "patterns n"] = parameter()
    beta: Parameter = parameter(1.0, POSITIVE)

    def init(self, key: PRNGKeyArray, data: Data) -> Query:
        return sample_uniform(key, self.patterns.shape[1:])

    def step(self, t: ScalarLike, state: Query, x: Query, data: Data) -> Query:
        return apply_matrix(self.patterns.T, jax.nn.softmax(self._compute_logits(state), axis=0))

    def total_energy(self, t: ScalarLike, state: Query, x: Query, data: Data) -> Float[Array, "..."]:
        return (state**2).sum(0) / 2 - jax.nn.logsumexp(self._compute_logits(state), axis=0) / self.beta

    def _compute_logits(self, state: Query) -> Float[Array, "patterns ..."]:
        return self.beta * (apply_matrix(self.patterns, state) - append_axes(jnp.sum(self.patterns**2, 1), state) / 2)

"""The base class of the networks for convex programs, and their termination status."""

import abc
import enum
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray, Scalar, ScalarLike

from jaxnet.backend.precision import get_matmul_precision
from jaxnet.backend.tracing import filter_jit
from jaxnet.core.arrays import AnyArray, cast_floats
from jaxnet.core.network import Data, Network, State, sample_neuron_noise
from jaxnet.core.problem import Problem
from jaxnet.problems.convex.linalg import Vector
from jaxnet.problems.convex.program import ConvexProgram, ProgramEncoding
from jaxnet.validation import InputError


class Verdict(enum.IntEnum):
    """The termination status of a convex program. A network stores it in its state as a float."""

    UNCONVERGED = 0
    SOLVED = 1
    INFEASIBLE = 2
    UNBOUNDED = 3
    INCONSISTENT = 4  # the equalities have no solution
    NOT_CONVEX = 5
    NOT_FINITE = 6
    FINISHED = 7  # the network has no optimality test


def select_verdict(cases: list[tuple[Bool[Array, ""], Verdict]], dtype: jnp.dtype) -> Scalar:
    """Return the verdict of the first of `cases` whose condition holds, or `UNCONVERGED`, as a float of `dtype`."""
    selected = jnp.zeros((), dtype)
    for condition, verdict in reversed(cases):
        selected = jnp.where(condition, float(verdict), selected)
    return selected


class ProgramNetwork(Network):
    """A network for a `ConvexProgram`. Its initial state may be specified as a point z."""

    def prepare(self, problem: Problem | None) -> ProgramEncoding:
        if not isinstance(problem, ConvexProgram):
            hint = "Create one with `jn.ConvexProgram(f, n)`, or omit `network`."
            raise InputError(f"{type(self).__name__} needs a ConvexProgram, not {type(problem).__name__}. {hint}")
        return _encode_jitted(type(self).encode_program, cast_floats(problem, jnp.result_type(float)))

    @staticmethod
    def encode_program(program: ConvexProgram) -> ProgramEncoding:
        """Compute the network's `data`. It is static, so that its compilation is independent of the parameters."""
        return program.encode()

    @abc.abstractmethod
    def init_from_point(self, x: Vector, data: Data) -> State:
        """Return the initial state for the starting point `x` = φ(z)."""

    def init(self, key: PRNGKeyArray, data: Data) -> State:
        return self.init_from_point(sample_neuron_noise(key, data), data)

    def read_start(self, start: object, data: ProgramEncoding) -> State:
        """Convert a point z or a batch of points to initial states. A named tuple is already a state."""
        if hasattr(start, "_fields"):
            return start
        x = data.program.space.embed(data.program.as_points("y0", start))
        return _init_from_points(self.at(0.0), cast_floats(x, jnp.result_type(float)), data)

    def get_verdict(self, state: State) -> Scalar:
        """Return the `Verdict` of the network's own termination test, as a float. `solve` verifies it afterward."""
        return state.verdict

    def done(self, t: ScalarLike, state: State, data: ProgramEncoding) -> Bool[Array, ""]:
        verdict = self.get_verdict(state)
        return (verdict != Verdict.UNCONVERGED) & (verdict != Verdict.FINISHED)

    def total_energy(self, t: ScalarLike, state: State, x: Array, data: ProgramEncoding) -> Scalar:
        return data.compute_cost(self.decode(state, x, data))


@filter_jit
def _encode_jitted(encode: Callable[[ConvexProgram], ProgramEncoding], program: ConvexProgram) -> ProgramEncoding:
    with jax.default_matmul_precision(get_matmul_precision()):
        return encode(program)


@filter_jit
def _init_from_points(network: ProgramNetwork, x: Float[AnyArray, "... size"], data: ProgramEncoding) -> State:
    init = functools.partial(network.init_from_point, data=data)
    return (jax.vmap(init) if x.ndim > 1 else init)(jnp.asarray(x))

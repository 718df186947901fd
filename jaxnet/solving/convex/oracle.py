"""Float64 samples of the values and subgradients of a program's plain functions, and the cuts that they give."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxnet.problems.convex.program import ConvexProgram
from jaxnet.problems.convex.subgradients import evaluate_with_subgradient
from jaxnet.solving.convex.linalg import EPSILON, Matrix, Vector

POINTS_PER_CALL = 32


class Samples(NamedTuple):
    """At each point: f and its subgradient, all of g, and the value and subgradient of one entry of g."""

    points: Matrix
    f: Vector
    f_gradients: Matrix
    g: Matrix
    row_indices: Int[np.ndarray, " count"]
    selected_g: Vector
    g_gradients: Matrix


class Cuts(NamedTuple):
    """Linear lower bounds values + gradients·(x − points), each of f or of one entry of g."""

    points: Matrix
    values: Vector
    gradients: Matrix
    row_indices: np.ndarray  # in g, or −1 for f

    @property
    def is_objective(self) -> np.ndarray:
        return self.row_indices < 0

    @classmethod
    def from_samples(cls, samples: Samples) -> Cuts:
        """Return the cuts of f and of g, without those that are not finite or could overflow."""
        values = np.concatenate([samples.f, samples.selected_g])
        gradients = np.concatenate([samples.f_gradients, samples.g_gradients])
        row_indices = np.append(np.full(len(samples.f), -1), samples.row_indices)
        cuts = cls(np.tile(samples.points, (2, 1)), values, gradients, row_indices)
        return cuts.select(np.isfinite(values) & (abs(values) < 1e300) & (abs(gradients) < 1e150).all(1))

    def select(self, mask: np.ndarray) -> Cuts:
        return Cuts(*(field[mask] for field in self))

    def extend(self, other: Cuts) -> Cuts:
        return Cuts(*map(np.concatenate, zip(self, other, strict=True)))

    def evaluate(self, x: Vector) -> Vector:
        """Return each lower bound at x, lowered by the rounding error of extending it to x."""
        terms = self.gradients * (x - self.points)
        return self.values + terms.sum(1) - 8 * EPSILON * abs(terms).sum(1)


def sample_functions(
    program: ConvexProgram, points: Float[Array, "count size"], row_indices: Int[Array, " count"], row_scales: Array
) -> Samples:
    """Evaluate `Samples` on the device. A row index of −1 selects the largest entry of g·`row_scales`."""

    def compute_objective(x: Array) -> Array:
        return program.compute_objective(jnp.asarray(program.space.unembed(x)))

    def compute_constraints(x: Array) -> Array:
        return jnp.append(program.constraints(jnp.asarray(program.space.unembed(x))), -jnp.inf)

    def sample_point(x: Array, row_index: Array) -> Samples:
        def get_row_mask(g: Array) -> Array:
            return jnp.arange(len(g)) == jnp.where(row_index < 0, jnp.argmax(g * row_scales), row_index)

        f, f_gradient = evaluate_with_subgradient(compute_objective, x)
        g, g_gradient = evaluate_with_subgradient(compute_constraints, x, get_row_mask)
        row_index = jnp.argmax(get_row_mask(g))
        return Samples(x, f, f_gradient, g[:-1], row_index, g[row_index], g_gradient)  # type: ignore[arg-type]

    return jax.lax.map(lambda arguments: sample_point(*arguments), (points, row_indices))


class Oracle:
    """A first-order oracle. `function` is `sample_functions`, compiled for `POINTS_PER_CALL` points of one program."""

    def __init__(self, function: Callable[[Matrix, np.ndarray, Vector], Samples], constraint_count: int) -> None:
        self._function, self.constraint_count = function, constraint_count
        self.row_scales = np.ones(constraint_count)

    def sample(self, points: Matrix, row_indices: np.ndarray | int = -1) -> Samples:
        """Evaluate any number of `points`, in padded chunks. `row_indices` is as in `sample_functions`."""
        count, row_scales = len(points), np.append(self.row_scales, 1.0)
        row_indices = np.broadcast_to(row_indices, count).astype(np.int32)
        chunks = np.arange(-(-count // POINTS_PER_CALL) * POINTS_PER_CALL).reshape(-1, POINTS_PER_CALL) % count
        parts = [self._function(points[chunk], row_indices[chunk], row_scales) for chunk in chunks]
        return Samples(*(np.concatenate(field)[:count] for field in zip(*parts, strict=True)))

    def linearize(self, x: Vector) -> Samples:
        """Sample at x once for each entry of g, or once if there is none."""
        count = max(self.constraint_count, 1)
        return self.sample(np.tile(x, (count, 1)), np.arange(count))

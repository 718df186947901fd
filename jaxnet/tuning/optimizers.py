"""Optax optimizers, applied to unit gradients in the coordinates of `ParameterTransform`."""

import copy
import functools
import math
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
import optax  # type: ignore[import-untyped]
from jaxtyping import Array

from jaxnet.backend.compilation import CompiledFunction
from jaxnet.tuning.parameter_transform import Point
from jaxnet.validation import InputError

_TRUST_RADIUS = 0.1  # the distance to the minimum of the quadratic model that a line search evaluates


@functools.cache
def create_default_optimizer(learning_rate: float, update_count: int) -> optax.GradientTransformation:
    return optax.adam(optax.cosine_decay_schedule(learning_rate, update_count), b1=0.6)


class NormalizedOptimizer:
    """An Optax optimizer on unit gradients, since their norm is uninformative at a discontinuity or in chaos.

    The coordinates start at 0, where an optimizer that scales its steps by the norm of the parameters, such as LAMB,
    would not move. Its vector therefore has one more element, a constant that makes the root mean square 1.
    """

    def __init__(self, optimizer: object, size: int, device: jax.Device, dtype: np.dtype) -> None:
        optimizer = optimizer.gradient_transformation() if isinstance(optimizer, optax.MultiSteps) else optimizer
        if not isinstance(optimizer, optax.GradientTransformation):
            raise InputError(f"`optimizer` must be an Optax optimizer, but is {optimizer!r:.60}. Try optax.adam(0.1).")
        self._optimizer, self._point = optimizer, np.append(np.zeros(size), math.sqrt(size + 1)).astype(dtype)
        try:
            self._state = CompiledFunction(optimizer.init, device, self._point)(self._point)
            arguments = optimizer, self._point, self._state, np.zeros((), dtype), self._point
            self._update = CompiledFunction(_apply_update, device, *arguments)
        except (AttributeError, TypeError, ValueError) as error:
            expected = "work on one vector of parameters, given only its gradient, `value`, `grad` and `value_fn`"
            raise InputError(f"`optimizer` must {expected}, but raises {error!r:.200}.") from error

    def copy(self) -> Self:
        """Return an independent optimizer in the same state."""
        return copy.copy(self)

    def check_steps(self, update_count: int) -> None:
        """Raise an `InputError` if `update_count` updates with a constant gradient would take no step."""
        optimizer, gradient = self.copy(), np.ones(len(self._point) - 1)
        if not any(optimizer.compute_step(1.0, gradient).any() for _ in range(update_count)):
            raise InputError(
                f"`optimizer` must change the parameters, but takes no finite step in {update_count} updates. Its "
                "learning rate is 0, it accumulates more gradients than `updates`, or it multiplies each step by that "
                "coordinate, which starts at 0. The coordinates are logarithmic, so their steps are already relative."
            )

    def compute_step(self, loss: float, gradient: Point) -> Point:
        """Apply one update, and return its step. A zero `gradient` or a non-finite result gives a zero step."""
        previous = self._point
        if norm := np.linalg.norm(gradient):
            value, direction = (np.asarray(part, previous.dtype) for part in (loss, np.append(gradient / norm, 0)))
            point, state = self._update(self._optimizer, previous, self._state, value, direction)
            if np.isfinite(host_point := np.asarray(point)).all():
                self._point, self._state = host_point, state
        return (self._point - previous)[:-1]


def _apply_update(
    optimizer: optax.GradientTransformation, point: Array, state: optax.OptState, loss: Array, gradient: Array
) -> tuple[Array, optax.OptState]:
    def evaluate_model(other: Array) -> Array:
        return loss + gradient @ (other - point) + jnp.sum((other - point) ** 2) / (2 * _TRUST_RADIUS)

    extras = {"value": loss, "grad": gradient, "value_fn": evaluate_model}
    step, state = optax.with_extra_args_support(optimizer).update(gradient, state, point, **extras)
    return optax.apply_updates(point, step.at[-1].set(0)), state

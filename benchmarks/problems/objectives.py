"""Standard test functions for global minimization. Each has the minimum 0.

The parameter `xp` is the array namespace of the point `x`: `numpy` or `jax.numpy`.
"""

from collections.abc import Callable
from types import ModuleType

import equinox as eqx
import numpy as np

from jaxnet.core.arrays import AnyArray

type Objective = Callable[[ModuleType, AnyArray], AnyArray]


def evaluate_published_example(xp: ModuleType, x: AnyArray) -> AnyArray:
    """Return the two-variable polynomial of the SLF presentation, whose minimizer is (0.7, 0.5)."""
    return (x[0] - 0.7) ** 2 * ((x[1] + 0.6) ** 2 + 0.1) + (x[1] - 0.5) ** 2 * ((x[0] + 0.4) ** 2 + 0.15)


def evaluate_camel(xp: ModuleType, x: AnyArray) -> AnyArray:
    """Return the six-hump camel function of two variables, less its minimum."""
    a, b = x
    return (4 - 2.1 * a**2 + a**4 / 3) * a**2 + a * b + (4 * b**2 - 4) * b**2 + 1.0316284534898774


def evaluate_rastrigin(xp: ModuleType, x: AnyArray) -> AnyArray:
    return (x**2 + 10 - 10 * xp.cos(2 * np.pi * x)).sum()


def evaluate_ackley(xp: ModuleType, x: AnyArray) -> AnyArray:
    return 20 + np.e - 20 * xp.exp(-0.2 * xp.sqrt((x**2).mean())) - xp.exp(xp.cos(2 * np.pi * x).mean())


def evaluate_rosenbrock(xp: ModuleType, x: AnyArray) -> AnyArray:
    return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()


def evaluate_griewank(xp: ModuleType, x: AnyArray) -> AnyArray:
    return 1 + (x**2).sum() / 4000 - xp.cos(x / np.sqrt(np.arange(1, len(x) + 1))).prod()


# The half-width of each function's standard domain, which is a box centered on the origin.
_DOMAIN_HALF_WIDTHS: dict[Objective, float] = {
    evaluate_published_example: 1,
    evaluate_camel: 2,
    evaluate_rastrigin: 5.12,
    evaluate_ackley: 32.768,
    evaluate_rosenbrock: 3,
    evaluate_griewank: 600,
}


class ShiftedObjective(eqx.Module):
    """The test function x ↦ f(x − shift)."""

    f: Objective
    shift: np.ndarray

    def __call__(self, x: AnyArray) -> AnyArray:
        return self.f(x.__array_namespace__(), x - self.shift)


class TransformedObjective(eqx.Module):
    """The test function `f` with its input and its output randomly shifted and scaled.

        x ↦ output_scale·f((x − input_shift)/input_scale) + output_shift

    `bounds` is the standard domain in the coordinates of x, moved off center by up to a fifth of its half-width.
    """

    f: Objective
    bounds: np.ndarray
    input_shift: np.ndarray
    input_scale: np.ndarray
    output_scale: np.ndarray
    output_shift: np.ndarray

    def __call__(self, x: AnyArray) -> AnyArray:
        value = self.f(x.__array_namespace__(), (x - self.input_shift) / self.input_scale)
        return self.output_scale * value + self.output_shift

    def compute_optimality_gap(self, value: float) -> float:
        """Return the difference between `value` and the minimum, in the units of the untransformed `f`."""
        return float((value - self.output_shift) / self.output_scale)


def generate_transformed_objective(f: Objective, dimension: int, seed: int) -> TransformedObjective:
    """Draw the shifts and scales. A class whose code reads `np.random` would be traced again in every call."""
    rng = np.random.default_rng(seed)
    input_scale, output_scale = 10 ** rng.uniform(-3, 3, dimension), np.array(10 ** rng.uniform(-6, 6))
    input_shift = input_scale * rng.uniform(-100, 100, dimension)
    output_shift = output_scale * rng.uniform(-100, 100)
    domain = _DOMAIN_HALF_WIDTHS[f] * (rng.uniform(-0.2, 0.2, (dimension, 1)) + np.array([-1, 1]))
    bounds = input_shift[:, None] + input_scale[:, None] * domain
    return TransformedObjective(f, bounds, input_shift, input_scale, output_scale, output_shift)

"""Activation functions, which map a neuron's potential to its output."""

import abc
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from jaxnet.backend.cpu_math import clip_values, compute_tanh
from jaxnet.core.capabilities import SupportsInverseIntegral
from jaxnet.core.parameters import FRACTION, POSITIVE, Parameter, Parameterized, parameter
from jaxnet.validation import InputError

NeuronArray = Float[Array, "..."]  # one value for each neuron, with optional trailing restart axes
ActivationLike = Callable[[NeuronArray], NeuronArray]


class Activation(Parameterized):
    """An activation that is elementwise on arrays, so that it needs no `jnp.vectorize`."""

    @abc.abstractmethod
    def __call__(self, y: NeuronArray) -> NeuronArray: ...


class SLF(Activation):
    """A sigmoid blended with the Legendre polynomials P0 to P3. The formula is inferred: the original was not found.

        g(y) = clip(λ·s + (1 − λ)·P(y), 0, 1),    s = 1/(1 + exp(−y/ε)),    P = ½ − ½y + 1.5y² + 2.5y³

    The sigmoid has the weight λ = `lam` and the width ε = `eps`. At λ = 1, g is Chen and Aihara's sigmoid. Below 1,
    g is not monotone.
    """

    lam: Parameter = parameter(1 / 3, FRACTION)
    eps: Parameter = parameter(0.02, POSITIVE)

    def __call__(self, y: NeuronArray) -> NeuronArray:
        half = (1 - self.lam) / 2
        # s = ½ + ½·tanh(y/2ε). Its constant term is combined with that of P.
        polynomial = 0.5 + y * (-half + y * (3 * half + y * (5 * half)))
        return clip_values(self.lam / 2 * compute_tanh(y * (0.5 / self.eps)) + polynomial, 0, 1)


class ShiftedTanh(Activation):
    """The sigmoid f(u) = ½·(1 + tanh(u/u0)) of Hopfield and Tank, with width `u0` and outputs between 0 and 1."""

    u0: Parameter = parameter(0.02, POSITIVE)

    def __call__(self, y: NeuronArray) -> NeuronArray:
        return 0.5 + 0.5 * compute_tanh(y * (1 / self.u0))

    def inverse_integral(self, x: NeuronArray) -> NeuronArray:
        return self.u0 / 2 * (_compute_x_log_x(x) + _compute_x_log_x(1 - x))


class Sigmoid(Activation):
    """The logistic function g(y) = 1/(1 + exp(−y/ε)) with width ε = `eps`. It equals `ShiftedTanh` with u0 = 2ε."""

    eps: Parameter = parameter(0.02, POSITIVE)

    @property
    def u0(self) -> Parameter:
        return 2 * self.eps

    def __call__(self, y: NeuronArray) -> NeuronArray:
        return ShiftedTanh(self.u0)(y)

    def inverse_integral(self, x: NeuronArray) -> NeuronArray:
        return ShiftedTanh(self.u0).inverse_integral(x)


class Tanh(Activation):
    """The activation f(u) = tanh(u/u0), with width `u0` and outputs between −1 and 1."""

    u0: Parameter = parameter(1.0, POSITIVE)

    def __call__(self, y: NeuronArray) -> NeuronArray:
        return compute_tanh(y * (1 / self.u0))

    def inverse_integral(self, x: NeuronArray) -> NeuronArray:
        return self.u0 / 2 * (_compute_x_log_x(1 + x) + _compute_x_log_x(1 - x))


def _compute_x_log_x(x: NeuronArray) -> NeuronArray:
    return x * jnp.log(jnp.where(x > 0, x, 1))


def apply_activation(activation: ActivationLike, y: NeuronArray) -> NeuronArray:
    """Apply `activation` elementwise. A user's function is vectorized, so that it cannot mix neurons or restarts."""
    if isinstance(activation, Activation):
        return activation(y)
    x = jnp.vectorize(activation)(y)
    if jnp.iscomplexobj(x) and not jnp.iscomplexobj(y):
        raise InputError(f"{activation!r:.60} must return real values for a real argument, but returns {x.dtype}.")
    return x.astype(jnp.result_type(y))


def integrate_inverse(activation: ActivationLike, state: PyTree, x: NeuronArray) -> NeuronArray:
    """Return ∫ f⁻¹(v) dv up to x = f(u): from 0 if `activation` has a closed form, else from f(0) by quadrature.

    The quadrature needs the potentials u, which must be the only leaf of `state` that has the shape of `x`.
    """
    if isinstance(activation, SupportsInverseIntegral):
        return activation.inverse_integral(x)
    leaves = [leaf for leaf in jax.tree.leaves(state) if jnp.shape(leaf) == x.shape]
    if len(leaves) != 1:
        requirement = f"The total energy needs one leaf of the state with the outputs' shape {x.shape}"
        raise InputError(f"{requirement}, but there are {len(leaves)}. Override `total_energy`.")
    [u] = leaves
    # By parts, it is ∫₀ᵘ (x − f(w)) dw. Gauss-Legendre panels that halve toward 0 resolve a step of any width there.
    nodes, weights = np.polynomial.legendre.leggauss(8)
    panels = 0.5 ** np.arange(1, 41)[:, None]
    rule = np.stack([panels * (nodes + 3) / 2, panels * weights / 2], -1).reshape(-1, 2)

    def add_term(total: NeuronArray, node_and_weight: Float[Array, " 2"]) -> tuple[NeuronArray, None]:
        return total + node_and_weight[1] * (x - apply_activation(activation, node_and_weight[0] * u)), None

    return u * jax.lax.scan(add_term, jnp.zeros_like(x), jnp.asarray(rule, x.dtype))[0]

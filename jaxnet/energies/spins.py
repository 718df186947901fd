"""The energy of a spin problem on continuous neurons."""

from typing import ClassVar

from jaxtyping import Array, Float, Int

from jaxnet.core.energy import Energy
from jaxnet.core.linalg import sum_leading_axes
from jaxnet.core.parameters import Parameter, parameter
from jaxnet.core.problem import Problem
from jaxnet.problems.binary.problem import reject_binary_problem
from jaxnet.problems.spin.encoding import SpinEncoding
from jaxnet.problems.spin.problem import SpinProblem
from jaxnet.validation import InputError


def require_spin_problem(caller: object, problem: Problem | None) -> SpinProblem:
    """Return `problem` if it is a `SpinProblem`. Otherwise raise an `InputError` that names the class of `caller`."""
    reject_binary_problem(caller, problem)
    if not isinstance(problem, SpinProblem):
        raise InputError(
            f"`problem` must be an Ising model, a QUBO or a MaxCut for {type(caller).__name__}, but has type "
            f"{type(problem).__name__}. Omit `network` to use the default for this problem."
        )
    return problem


class _UnitIntervalSpinEncoding(SpinEncoding):
    """A spin encoding for outputs between 0 and 1, which it thresholds at 0.5."""

    def __init__(self, encoding: SpinEncoding) -> None:
        encoding.copy_fields_to(self)

    def decode(self, x: Float[Array, "n ..."]) -> Int[Array, "n ..."]:
        return super().decode(x - 0.5)


class SpinEnergy(Energy):
    """The continuous relaxation of an Ising, QUBO or MaxCut problem, for outputs x between 0 and 1.

        E = (−½·sᵀWs + θᵀs)/(2σ) − (hardening/4)·Σs²,    s = 2x − 1

    The scale σ = √(Σw²/n) keeps the force on a neuron near 1, regardless of the magnitude of the couplings W.
    `hardening` is the weight of the concave term that drives the outputs to 0 or 1.
    """

    broadcasts: ClassVar[bool] = True

    hardening: Parameter = parameter(0.0)

    def prepare(self, problem: Problem | None) -> SpinEncoding:
        return _UnitIntervalSpinEncoding(require_spin_problem(self, problem).encode())

    def value(self, x: Float[Array, "n ..."], data: SpinEncoding) -> Float[Array, "..."]:
        s = 2 * x - 1
        spin_energy = data.compute_normalized_energy(s) / (2 * data.field_scale)
        return spin_energy - self.hardening / 4 * sum_leading_axes(s * s, 1)

    def force(self, x: Float[Array, "n ..."], data: SpinEncoding) -> Float[Array, "n ..."]:
        s = 2 * x - 1
        return data.compute_local_fields(s) * (1 / data.field_scale) + self.hardening * s

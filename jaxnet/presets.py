"""Networks with published or fitted settings. Each takes overrides by name: `slf_tsp(D=6, lam=0.7)`."""

import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import numpy as np

from jaxnet.backend import devices
from jaxnet.core.network import Network
from jaxnet.core.problem import Problem
from jaxnet.core.schedules import Geometric, Piecewise, PowerOfN, Quenched
from jaxnet.energies.functions import FunctionEnergy
from jaxnet.energies.penalty import PenaltyEnergy
from jaxnet.energies.quadratic import QuadraticEnergy
from jaxnet.energies.spins import SpinEnergy
from jaxnet.energies.tours import FourTermEnergy, ImprovedEnergy, TourEnergy
from jaxnet.networks.activations import SLF, ShiftedTanh, Sigmoid
from jaxnet.networks.augmented_lagrangian import AugmentedLagrangian
from jaxnet.networks.chaotic import ChaoticNetwork
from jaxnet.networks.chaotic_descent import ChaoticDescent
from jaxnet.networks.coherent_ising_machine import CoherentIsingMachine
from jaxnet.networks.continuous_hopfield import ContinuousHopfield
from jaxnet.networks.discrete_hopfield import DiscreteHopfield
from jaxnet.networks.metropolis import MetropolisNetwork
from jaxnet.networks.multiplier import MultiplierNetwork
from jaxnet.networks.permutation.move import MoveNetwork
from jaxnet.networks.permutation.potts import PottsNetwork
from jaxnet.networks.permutation.swap import SwapNetwork
from jaxnet.networks.population_annealing import PopulationAnnealing
from jaxnet.networks.simulated_bifurcation import SimulatedBifurcation
from jaxnet.networks.tabu import TabuNetwork
from jaxnet.problems.binary.problem import BinaryProblem
from jaxnet.problems.function import Function
from jaxnet.problems.permutation import PermutationProblem
from jaxnet.problems.qap import QAP
from jaxnet.problems.spin.problem import SpinProblem
from jaxnet.validation import InputError, check_choice

if TYPE_CHECKING:  # convex programs are slow to import
    from jaxnet.networks.convex.complex_network import ComplexNetwork

# The output of `python -m benchmarks.fit_slf`. A list has the knots of a schedule at 50 cities, or of its exponent.
_TUNED_SLF_VALUES: dict[str, float | list[float]] = {
    "z0": [51.0, 25.6, 13.1, 5.8, 3.5, 2.56, 1.64],
    "z0.power": [0.959, 0.356, -0.32],
    "D": [0.872, 0.755, 0.711],
    "D.power": [-0.106, -0.00852],
    "A": 1.55,
    "B": 2.55,
    "k": 0.837,
    "I0": 0.581,
    "bias_rate": 0.119,
    "diagonal": 0.222,
    "local_diagonal": 1.49,
    "local_hardening": 1.4,
}


def slf_tsp(**overrides: object) -> ChaoticNetwork:
    """Return the SLF chaotic network for tours. The formula of its activation is inferred."""
    energy, activation = TourEnergy(A=1, B=1, D=2), SLF(lam=1 / 3, eps=0.02)
    network = ChaoticNetwork(energy, activation, k=1, alpha=0.4, z0=0.8, beta=0.002, I0=0.5, start_noise=0.1)
    return network.replace(steps=2000).replace(**overrides)


def tuned_slf_tsp(**overrides: object) -> ChaoticNetwork:
    """Return the SLF network for tours with learned settings, which were fitted on 20 to 100 random cities.

    Its λ is 1, where the activation is a sigmoid. Its biases enforce the constraints, and its schedules of the
    self-feedback and of D follow the number of cities.
    """
    return build_tuned_slf_tsp(_TUNED_SLF_VALUES).replace(**overrides)


def build_tuned_slf_tsp(values: Mapping[str, float | list[float]]) -> ChaoticNetwork:
    """Return `tuned_slf_tsp` with the fitted settings `values`. α and ε are 1, since they only scale the others."""
    settings: dict[str, object] = {
        name: Piecewise(value) if isinstance(value, list) else value for name, value in values.items()
    }
    for name in values:
        if (power := settings.pop(f"{name}.power", None)) is not None:
            settings[name] = PowerOfN(settings[name], power, reference_size=50, min_size=20)
    return slf_tsp(scale="spacing", lam=1, eps=1, alpha=1, beta=0, start_noise=3, start_shift=-4, **settings)


def chen_aihara_tsp(**overrides: object) -> ChaoticNetwork:
    """Return Chen and Aihara's chaotic simulated annealing network for tours."""
    energy, activation = TourEnergy(A=1, B=1, D=2), Sigmoid(eps=0.004)
    network = ChaoticNetwork(energy, activation, k=0.9, alpha=0.015, z0=0.08, beta=0.003, I0=0.65, start_noise=1)
    return network.replace(steps=1500).replace(**overrides)


def wang_tsp(**overrides: object) -> ChaoticNetwork:
    """Return the noisy chaotic network of Wang, Li, Tian and Fu (2004) for tours: stochastic chaotic annealing.

    Only the paper's abstract was opened. The settings are from a public third-party program that cites it, so their
    agreement with the paper is inferred, and so is the uniform distribution of the noise. `beta` is 0.003, because the
    program's 0.01 gives longer tours.
    """
    energy, activation = TourEnergy(A=1, B=1, D=2), Sigmoid(eps=0.002)
    network = ChaoticNetwork(energy, activation, k=0.9, alpha=0.015, z0=0.1, beta=0.003, I0=0.65, start_noise=1)
    return network.replace(noise=0.002, noise_decay=0.003, steps=2000).replace(**overrides)


def hopfield_tank_tsp(**overrides: object) -> ContinuousHopfield:
    """Return Hopfield and Tank's network for tours. On ten cities, about 20% of restarts end in a valid tour."""
    energy = FourTermEnergy(A=500, B=500, C=200, D=500, bias=1.5)
    network = ContinuousHopfield(energy, ShiftedTanh(u0=0.02), start_shift=-0.5, start_noise=0.002)
    return network.replace(dt=1e-5, method="euler", steps=5000).replace(**overrides)


def improved_hopfield_tsp(**overrides: object) -> ContinuousHopfield:
    """Return the tour network with A = n² and D = n/2. It does not converge, so every step is decoded."""
    energy = ImprovedEnergy(A=PowerOfN(1.0, 2.0), D=PowerOfN(0.5, 1.0))
    network = ContinuousHopfield(energy, ShiftedTanh(u0=0.0009), resistance=math.inf, start_shift=0.5, start_noise=1)
    return network.replace(dt=1e-4, method="euler", steps=10_000, check_every=1).replace(**overrides)


def slf_neuron(**overrides: object) -> ChaoticNetwork:
    """Return a single SLF neuron without input, which runs without a problem."""
    energy = QuadraticEnergy(np.zeros((1, 1)))
    network = ChaoticNetwork(energy, SLF(lam=1 / 3, eps=0.02), k=1, z0=0.98, beta=0.001, I0=0.56)
    return network.replace(start_shift=0.1, start_noise=0, steps=3000).replace(**overrides)


def slf_function(**overrides: object) -> ChaoticNetwork:
    """Return the SLF chaotic network for a function on the unit box.

    α = 0.05 is inferred. It is half the published value, but only it reproduces the published settling times. At
    α = 0.1, the sigmoid network (λ = 1) never converges.
    """
    network = ChaoticNetwork(FunctionEnergy(), SLF(lam=0.5, eps=0.02), k=1, alpha=0.05, z0=0.98, beta=0.002, I0=0.56)
    return network.replace(steps=5000).replace(**overrides)


def chaotic_descent(**overrides: object) -> ChaoticDescent:
    """Return the chaotic network for function minimization that is invariant to the scales of f and its bounds."""
    return ChaoticDescent().replace(**overrides)


def annealed_hopfield(**overrides: object) -> DiscreteHopfield:
    """Return the discrete Hopfield network with scale-invariant annealing, for Ising models, QUBOs and Max-Cut."""
    return DiscreteHopfield(temperature=Quenched(0.75, 0.13), relative=True).replace(**overrides)


def population_annealing(**overrides: object) -> PopulationAnnealing:
    """Return population annealing for Ising models, QUBOs and Max-Cut. It is fastest with small integer weights."""
    return PopulationAnnealing().replace(**overrides)


def simulated_bifurcation(**overrides: object) -> SimulatedBifurcation:
    """Return Goto's oscillator network for Ising models, QUBOs and Max-Cut. It is suited to dense couplings."""
    return SimulatedBifurcation().replace(**overrides)


def coherent_ising_machine(**overrides: object) -> CoherentIsingMachine:
    """Return the coherent Ising machine with chaotic amplitude control, for Ising models, QUBOs and Max-Cut.

    The settings are those of the class `CAC` of MindQuantum, except for `pump`.
    """
    return CoherentIsingMachine(check_every=5).replace(**overrides)


def slf_spins(**overrides: object) -> ChaoticNetwork:
    """Return the SLF chaotic network for spin problems, with jaxnet's settings. I0 = ½ favors neither sign."""
    network = ChaoticNetwork(SpinEnergy(), SLF(lam=1 / 3, eps=0.02), k=1, alpha=0.2, z0=0.8, beta=0.004, I0=0.5)
    return network.replace(steps=1000).replace(**overrides)


def hopfield_spins(**overrides: object) -> ContinuousHopfield:
    """Return the continuous Hopfield network with an increasing gain for spin problems, with jaxnet's settings."""
    network = ContinuousHopfield(SpinEnergy(), ShiftedTanh(u0=Geometric(2, 0.1)), dt=0.1, method="euler")
    return network.replace(**overrides)


def tabu(**overrides: object) -> TabuNetwork:
    """Return tabu search for spin problems, which crosses the barriers of penalty terms."""
    return TabuNetwork().replace(**overrides)


def potts(**overrides: object) -> PottsNetwork:
    """Return the Potts network for tours and quadratic assignment, which normalizes the problem's costs."""
    return PottsNetwork().replace(**overrides)


def complex_network(**overrides: object) -> "ComplexNetwork":
    """Return the gated one-layer network for convex programs, with a decreasing step size so that it converges."""
    from jaxnet.networks.convex.complex_network import ComplexNetwork

    return ComplexNetwork(dt=Geometric(0.1, 1e-9), steps=20_000).replace(**overrides)


def moves(**overrides: object) -> MoveNetwork:
    """Return the chaotic move network for tours, which normalizes the problem's distances."""
    return MoveNetwork().replace(**overrides)


def swaps(**overrides: object) -> SwapNetwork:
    """Return the chaotic swap network for quadratic assignment, which normalizes the problem's costs."""
    return SwapNetwork().replace(**overrides)


def multipliers(**overrides: object) -> MultiplierNetwork:
    """Return the network with a multiplier neuron for each constraint, for binary programs, formulas and graphs."""
    return MultiplierNetwork().replace(**overrides)


def chaotic_binary(**overrides: object) -> AugmentedLagrangian:
    """Return Chen and Aihara's chaotic network with multiplier neurons for binary problems, with jaxnet's settings."""
    energy = PenaltyEnergy(rho=Geometric(0.55, 4.8), hardening=Geometric(0.31, 15))
    network = ChaoticNetwork(energy, Sigmoid(eps=0.004), k=0.9, alpha=0.22, z0=0.16, beta=0.005, I0=0.65)
    return AugmentedLagrangian(network, Geometric(0.27, 0.17), steps=2000, check_every=5).replace(**overrides)


def hopfield_binary(**overrides: object) -> AugmentedLagrangian:
    """Return the continuous Hopfield network with multiplier neurons for binary problems, with jaxnet's settings."""
    energy = PenaltyEnergy(rho=Geometric(0.22, 9.5), hardening=Geometric(0.34, 26))
    network = ContinuousHopfield(energy, ShiftedTanh(u0=Geometric(0.39, 0.18)), resistance=6, dt=1, method="euler")
    return AugmentedLagrangian(network, Geometric(0.8, 0.12), steps=1000, check_every=5).replace(**overrides)


def metropolis(**overrides: object) -> MetropolisNetwork:
    """Return simulated annealing for a user's `Problem`, which normalizes its values and needs no energy."""
    return MetropolisNetwork().replace(**overrides)


PRESETS: dict[str, Callable[..., Network]] = {
    preset.__name__: preset
    for preset in (
        *(moves, swaps, potts, slf_tsp, tuned_slf_tsp, chen_aihara_tsp, wang_tsp),
        *(hopfield_tank_tsp, improved_hopfield_tsp),
        *(annealed_hopfield, population_annealing, simulated_bifurcation, coherent_ising_machine),
        *(slf_spins, hopfield_spins, tabu),
        *(multipliers, chaotic_binary, hopfield_binary),
        *(chaotic_descent, slf_function, slf_neuron, complex_network, metropolis),
    )
}


def get_default_name(problem: Problem, needs_grid: bool = False) -> str:
    """Return the name of the default preset for `problem`. `needs_grid` requires n × n outputs for a permutation."""
    if problem.is_custom:
        return "metropolis"
    if needs_grid and isinstance(problem, PermutationProblem):
        return "potts"
    if isinstance(problem, BinaryProblem):
        return "multipliers"
    if isinstance(problem, SpinProblem):
        # An accelerator needs parallel updates, but dense couplings force a Hopfield sweep to be serial.
        is_parallel = not devices.is_cpu(devices.get_default_device()) and problem.is_dense_glass
        return "simulated_bifurcation" if is_parallel else "annealed_hopfield"
    return "chaotic_descent" if isinstance(problem, Function) else "swaps" if isinstance(problem, QAP) else "moves"


def get(name: str, /, **overrides: object) -> Network:
    """Return the preset `name`, with the settings in `overrides` replaced."""
    check_choice("preset", name, PRESETS)
    return PRESETS[name](**overrides)


def as_network(network: object) -> Network:
    """Return a network itself, or the preset with that name."""
    if isinstance(network, str):
        return get(network)
    if not isinstance(network, Network):
        hint = f"Call it: {name}()." if (name := getattr(network, "__name__", None)) else "Try jn.presets.slf_tsp()."
        raise InputError(f"`network` must be a network or a preset's name, but is {repr(network)[:60]}. {hint}")
    return network

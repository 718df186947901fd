"""The Max-Cut solvers of `dwave-samplers`, `openjij` and `simulated-bifurcation`, each using all CPU cores."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

import jax
import numpy as np
from scipy import sparse

import jaxnet as jn
from benchmarks.harness.environment import get_core_count, is_installed

if TYPE_CHECKING:
    import dimod

# A function (sweeps, restarts, seed) that returns the cut value of each restart.
type Annealer = Callable[[int, int, int], np.ndarray]


def make_peer_annealers(problem: jn.MaxCut, module_names: Sequence[str]) -> dict[str, Annealer]:
    """Return an annealer for each of `module_names` that is installed. Models are built here, outside the timing."""
    factories = {
        "dwave": _make_dwave_annealer,
        "openjij": _make_openjij_annealer,
        "simulated_bifurcation": _make_bifurcation_annealer,
    }
    return {name: factories[name](problem) for name in module_names if is_installed(name)}


def _build_ising_model(problem: jn.MaxCut) -> tuple[dimod.BQM, tuple[float, float], float]:
    """Return a dimod model with the energy Σ wᵢⱼ·sᵢ·sⱼ, a tuned range of inverse temperatures β, and Σ wᵢⱼ.

    The range is 0.9/σ to 10/σ, where σ is the root mean square of the local fields. A cut is (Σ wᵢⱼ − energy)/2.
    """
    import dimod

    edges = sparse.triu(sparse.coo_array(problem.weights))
    model = dimod.BQM.from_numpy_vectors(np.zeros(problem.n), (edges.row, edges.col, edges.data), 0, "SPIN")
    sigma = np.sqrt(2 * (edges.data**2).sum() / problem.n)
    return model, (0.9 / sigma, 10 / sigma), edges.data.sum()


def _make_dwave_annealer(problem: jn.MaxCut) -> Annealer:
    """Return D-Wave's simulated annealing, with the restarts divided among one thread per core."""
    from dwave.samplers import SimulatedAnnealingSampler

    model, beta_range, total_weight = _build_ising_model(problem)

    def run_annealer(sweeps: int, restarts: int, seed: int) -> np.ndarray:
        core_count = get_core_count()
        options = {"num_reads": -(-restarts // core_count), "num_sweeps": sweeps, "beta_range": beta_range}

        def sample_energies(thread_index: int) -> np.ndarray:
            samples = SimulatedAnnealingSampler().sample(model, seed=seed * core_count + thread_index + 1, **options)
            return samples.record.energy

        with ThreadPoolExecutor(core_count) as pool:  # the sampler's loop releases the GIL
            energies = np.concatenate(list(pool.map(sample_energies, range(core_count))))
        return (total_weight - energies) / 2

    return run_annealer


def _make_openjij_annealer(problem: jn.MaxCut) -> Annealer:
    """Return OpenJij's multithreaded simulated annealing."""
    import openjij

    model, (beta_min, beta_max), total_weight = _build_ising_model(problem)
    couplings = {tuple(map(int, pair)): bias for pair, bias in model.quadratic.items()}

    def run_annealer(sweeps: int, restarts: int, seed: int) -> np.ndarray:
        options = {"num_reads": restarts, "num_sweeps": sweeps, "beta_min": beta_min, "beta_max": beta_max}
        samples = openjij.SASampler().sample_hubo(couplings, "SPIN", num_threads=get_core_count(), seed=seed, **options)
        return (total_weight - np.asarray(samples.energies)) / 2

    return run_annealer


def _make_bifurcation_annealer(problem: jn.MaxCut) -> Annealer:
    """Return the `simulated-bifurcation` solver with its default dynamics and no early stopping."""
    import simulated_bifurcation
    import torch

    weights = torch.tensor(sparse.csr_array(problem.weights).toarray(), dtype=torch.float32)
    weights = weights.cuda() if jax.default_backend() == "gpu" else weights

    def run_annealer(sweeps: int, restarts: int, seed: int) -> np.ndarray:
        torch.manual_seed(seed)
        options = {"agents": restarts, "max_steps": sweeps, "early_stopping": False, "verbose": False}
        spins, _ = simulated_bifurcation.minimize(
            weights, domain="spin", best_only=False, device=weights.device, **options
        )
        return problem.evaluate(spins.cpu().numpy())

    return run_annealer

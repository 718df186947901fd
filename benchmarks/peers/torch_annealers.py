"""The Max-Cut solvers of the `simulated-bifurcation` and `qqa` packages, tuned, on JAX's default platform.

Both perform much worse at their defaults than at these settings, which were chosen on G1, G22 and a dense ±1 graph.
They multiply by the dense weight matrix on the tensor cores, and evaluate their cuts on the device.
"""

import functools
from typing import TYPE_CHECKING

import jax
import numpy as np
from scipy import sparse

import jaxnet as jn
from benchmarks.harness.environment import is_installed
from benchmarks.peers.spin_annealers import Annealer

if TYPE_CHECKING:
    import torch

_TIME_STEPS = {"discrete": 0.75, "ballistic": 0.5}  # at 1, both modes are unstable on G1
_INITIAL_PENALTY = -0.6  # qqa's `min_bg`, in units of σ = √(Σ w²/n)


def make_torch_annealers(problem: jn.MaxCut) -> dict[str, Annealer]:
    """Return each variant of the installed packages by name. The weights are transferred here, outside the timing."""
    has_bifurcation, has_qqa = is_installed("simulated_bifurcation"), is_installed("qqa")
    if not (has_bifurcation or has_qqa):
        return {}
    import torch

    torch.set_float32_matmul_precision("high")  # exact for the ±1 spins and small integer weights that are evaluated
    device = "cpu" if jax.default_backend() == "cpu" else "cuda"
    weights = torch.tensor(sparse.csr_array(problem.weights).toarray(), dtype=torch.float32, device=device)
    annealers: dict[str, Annealer] = {}
    if has_bifurcation:
        annealers |= {f"SB {mode}": functools.partial(_run_bifurcation, weights, mode) for mode in _TIME_STEPS}
    if has_qqa:
        annealers["qqa"] = functools.partial(_run_qqa, weights, False)
    if has_qqa and device == "cuda":
        annealers["qqa with CUDA graphs"] = functools.partial(_run_qqa, weights, True)
    return annealers


def _compute_cuts(weights: torch.Tensor, spins: torch.Tensor) -> np.ndarray:
    """Return the cut value of each row of `spins`, for the symmetric matrix `weights`."""
    return ((weights.sum() - ((spins @ weights) * spins).sum(1)) / 4).cpu().numpy()


def _run_bifurcation(weights: torch.Tensor, mode: str, steps: int, batch_size: int, seed: int) -> np.ndarray:
    """Return the cut values of `batch_size` runs of simulated bifurcation in `mode`, "discrete" or "ballistic"."""
    import simulated_bifurcation
    import torch

    torch.manual_seed(seed)
    # With this `pressure_slope`, the annealing schedule ends in the last step.
    simulated_bifurcation.set_env(time_step=_TIME_STEPS[mode], pressure_slope=1 / (_TIME_STEPS[mode] * steps))
    try:
        model = simulated_bifurcation.Ising(-weights, dtype=weights.dtype, device=weights.device)
        spins = model.minimize(agents=batch_size, max_steps=steps, mode=mode, verbose=False, early_stopping=False)
    finally:
        simulated_bifurcation.reset_env()
    return _compute_cuts(weights, spins.T)


def _run_qqa(weights: torch.Tensor, cuda_graphs: bool, steps: int, batch_size: int, seed: int) -> np.ndarray:
    """Return the cut values of `batch_size` runs of quasi-quantum annealing (`qqa`), with no local search."""
    import qqa
    import torch

    torch.manual_seed(seed)
    degrees, sigma = weights.sum(1), float((weights**2).sum() / len(weights)) ** 0.5
    problem = qqa.UserProblem(len(weights), lambda x: ((x @ weights - degrees) * x).sum(1), device=weights.device)
    result = qqa.anneal(
        problem,
        sol_size=batch_size,
        num_epochs=steps,
        min_bg=_INITIAL_PENALTY * sigma,
        normalize_loss=False,
        device=weights.device,
        cuda_graphs=cuda_graphs,
        archive_size=0,
        polish=False,
        record_history=False,
        verbose=False,
        return_population=True,
    )
    cuts = _compute_cuts(weights, 2 * result.final_population.to(weights) - 1)
    cuts[cuts.argmax()] = max(cuts.max(), -result.best_obj)  # the best cut of any epoch
    return cuts

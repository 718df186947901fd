"""The argument `params` of `tune`, and the settings that "all" stands for."""

import equinox as eqx
import jax
import numpy as np

from jaxnet.core.arrays import is_inexact
from jaxnet.core.capabilities import HasImpliedSettings
from jaxnet.core.energy import get_energy
from jaxnet.core.network import Network
from jaxnet.core.parameters import (
    FieldPath,
    fill_implied_settings,
    get_setting_owner,
    get_setting_path,
    is_static_setting,
)
from jaxnet.core.schedules import PowerOfN, Schedule
from jaxnet.energies.quadratic import QuadraticEnergy
from jaxnet.networks.chaotic import ChaoticNetwork
from jaxnet.networks.discrete_hopfield import DiscreteHopfield
from jaxnet.validation import InputError


def as_parameter_names(network: Network, params: object, counts_steps: bool, has_fixed_steps: bool) -> list[str]:
    """Validate `params`, and expand "all". `counts_steps` is that of the objective."""
    names = [params] if isinstance(params, str) else params
    if not isinstance(names, list | tuple) or not names or not all(isinstance(name, str) for name in names):
        raise InputError(f"`params` must be a list of parameter names from network.settings(), but is {params!r:.60}.")
    if "all" in names:
        implied = get_tunable_names(network, counts_steps) + ["steps"] * (counts_steps and not has_fixed_steps)
        names = implied + [name for name in names if name != "all"]
        if not (names := list(dict.fromkeys(names))):
            raise InputError(f"`params` is 'all', but {type(network).__name__} has no finite float parameter.")
    if "loss" in names:
        hint = "Rename the parameter, or pass its dotted path if it belongs to a submodule."
        raise InputError(f"`params` must not contain 'loss', because `history['loss']` is the training loss. {hint}")
    return list(names)


def get_tunable_names(network: Network, counts_steps: bool = False) -> list[str]:
    """Return the settings of `network` that are finite floats, arrays of them, or schedules with such values.

    That includes a setting for which None stands for a number, and omits those of `_is_excluded`. Momentum is turned
    on only if the objective `counts_steps`, since it improves short runs, and makes long ones less diverse.
    """
    if isinstance(energy := get_energy(network), HasImpliedSettings):
        network = network.replace(energy=energy.replace(**energy.get_implied_settings()))
    if isinstance(network, ChaoticNetwork):  # noise is left off, because it slows every step
        network = fill_implied_settings(network, ["bias_rate", "bias_noise"] + ["step_momentum"] * counts_steps)
    names: list[str] = []
    parameter_paths: set[FieldPath] = set()
    for name, value in network.settings().items():
        path, leaves = get_setting_path(network, name), jax.tree.leaves(eqx.filter(value, is_inexact))
        is_submodule = isinstance(value, eqx.Module) and not isinstance(value, Schedule | PowerOfN)
        if is_submodule or is_static_setting(network, name) or path[:-1] in parameter_paths:
            continue
        parameter_paths.add(path)
        is_finite = bool(leaves) and all(np.isfinite(leaf).all() for leaf in leaves)
        if is_finite and not _is_excluded(get_setting_owner(network, name), path[-1], leaves):
            names.append(name)
    return names


def _is_excluded(owner: eqx.Module, field: str, leaves: list[np.ndarray]) -> bool:
    """Return whether `field` of `owner` defines the problem, or is a decay rate that is disabled."""
    if isinstance(owner, DiscreteHopfield | QuadraticEnergy):
        return field in ("weights", "thresholds", "biases")
    # A tuned rate of 0 would start at 2% per step, which removes a scheduled self-feedback within a few hundred steps.
    return isinstance(owner, ChaoticNetwork) and field in ("beta", "noise_decay") and not any(map(np.any, leaves))

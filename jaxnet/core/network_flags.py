"""Queries of what a network's class declares, and the vectorization over restarts that follows from them."""

from collections.abc import Callable

import equinox as eqx
import jax
from jaxtyping import PyTree

from jaxnet.core.capabilities import HasOptionalNoise
from jaxnet.core.custom_data import is_builtin_class
from jaxnet.core.energy import Energy, get_energy
from jaxnet.core.fast_paths.batching import map_last_axis
from jaxnet.core.network import Map, Network
from jaxnet.core.parameters import declares_flag
from jaxnet.core.schedules import has_schedules


def declares_noise(network: Network) -> bool:
    """Return whether `network` overrides `noise_amplitude` and has not disabled it. It may still return None."""
    is_overridden = type(network).noise_amplitude is not Network.noise_amplitude
    return is_overridden and not (isinstance(network, HasOptionalNoise) and network.is_noise_disabled)


def is_annealed(network: Network) -> bool:
    """Return whether `network` declares `anneals` or has a schedule."""
    return network.anneals or has_schedules(network)


def is_builtin(*objects: object) -> bool:
    """Return whether jaxnet defines the class of each object, and of each network's `energy`."""
    energies = [getattr(item, "energy", item) for item in objects if isinstance(item, Network)]
    return all(is_builtin_class(type(item)) for item in (*objects, *energies))


def declares_capability(network: Network, flag: str) -> bool:
    """Return whether the classes of `network` and of its energy both set `flag` themselves, not by inheritance."""
    modules = [network] if (energy := get_energy(network)) is None else [network, energy]
    return all(declares_flag(module, flag) for module in modules)


def can_infer_capability(network: Network, flag: str) -> bool:
    """Return whether a trace may supply `flag`: an energy in `network` declares it, and its class does not deny it."""

    def contains_declaring_energy(module: eqx.Module) -> bool:
        children = jax.tree.leaves(module, is_leaf=lambda node: node is not module and isinstance(node, Energy))
        energies = [child for child in children if isinstance(child, Energy)]
        return any(declares_flag(energy, flag) or contains_declaring_energy(energy) for energy in energies)

    return vars(type(network)).get(flag) is not False and contains_declaring_energy(network)


def map_restarts(network: Network, function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    """Apply `function`, which calls the methods of `network` for one restart, along the last axis of `arguments`."""
    if not declares_capability(network, "broadcasts") and can_infer_capability(network, "broadcasts"):
        return map_last_axis(function, *arguments)
    return jax.vmap(function, -1, -1)(*arguments)


def stretch_anneal(network: Network, steps: int) -> Network:
    """Return `network` with its anneal of `steps` steps stretched over any run, if it has one that is not already."""
    can_stretch = isinstance(network, Map) and network.anneals and network.get_anneal_span() is None
    return network.replace(anneal_span=steps) if can_stretch else network

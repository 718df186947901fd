"""The base class of networks, energies, problems and encodings."""

import types
from typing import TYPE_CHECKING

import equinox as eqx

# The library calls these directly, and never passes one as a pytree argument.
_HOST_METHODS = frozenset(
    {"prepare", "neuron_count", "default_steps", "get_ranking_scale"}
    | {"compute_costs", "memoize", "evaluate", "repair", "unflatten_solutions", "refresh_cache"}
    | {"estimate_rounding_error", "get_convergence_tolerance", "get_max_tolerance"}
)


class Module(eqx.Module):
    """An Equinox module whose `_HOST_METHODS`, and the library's private methods, are plain bound methods.

    Equinox wraps a method in a pytree at each access, which takes longer than evaluating a small batch of solutions.
    """

    if not TYPE_CHECKING:

        def __getattribute__(self, name: str) -> object:
            value = object.__getattribute__(self, name)
            if type(value) is not types.MethodType or name in _HOST_METHODS:
                return value
            is_private = name[0] == "_" and str(value.__module__).startswith("jaxnet.")
            return value if is_private else super().__getattribute__(name)

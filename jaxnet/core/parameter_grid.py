"""The Cartesian product of the values of named network parameters, for sweeps."""

import math
import re
from collections.abc import Mapping

import equinox as eqx
import numpy as np
from jaxtyping import Float, Int

from jaxnet.core.arrays import as_inexact_array, as_real_array
from jaxnet.core.labels import split_labels
from jaxnet.core.network import Network
from jaxnet.core.parameters import get_setting, is_numeric_setting
from jaxnet.validation import InputError

_INDEXED_NAME = re.compile(r"(.+)\[(\s*-?\d+\s*(?:,\s*-?\d+\s*)*)\]")
_ROUNDING_ULPS = 4  # the error of a grid value that `linspace` or `geomspace` has computed


class ParameterGrid:
    """A validated `grid=` argument, with one axis for each key. Points are numbered in row-major order.

    A key names a parameter, or one entry of an array parameter, as in "weights[2, 0]". `min_network` is the network
    with every axis at its minimum.
    """

    def __init__(self, network: Network, values: Mapping[str, object] | None, allow_complex: bool = False) -> None:
        self.values = as_grid_axes(values, allow_complex)
        self.shape = tuple(map(len, self.values.values()))
        self.size = math.prod(self.shape)
        self._network = network
        self._targets = [_parse_key(network, key) for key in self.values]
        for count, (name, index) in enumerate(self._targets):
            for other_name, other_index in self._targets[:count]:
                if name == other_name and (index == other_index or not (index and other_index)):
                    raise InputError(f"One axis of `grid` overlaps another: both set the same entries of `{name}`.")
        extremes = self.get_extreme_parameters()
        self.min_network = self._build_network(extremes, 0)
        self._build_network(extremes, 1)  # so that the network validates the maxima too

    def get_parameters(self, points: Int[np.ndarray, " count"]) -> dict[str, Float[np.ndarray, "... count"]]:
        """Return the swept parameters at the grid indices `points`, which form the last axis."""
        indices = np.unravel_index(points, self.shape) if self.shape else ()
        return self._build_parameters([axis[index] for axis, index in zip(self.values.values(), indices, strict=True)])

    def get_network(self, point: int) -> Network:
        """Return the network at the grid index `point`."""
        return self._build_network(self.get_parameters(np.array([point])), 0)

    def get_extreme_parameters(self) -> dict[str, Float[np.ndarray, "... 2"]]:
        """Return the swept parameters at two points: with every axis at its minimum, and at its maximum."""
        limits: list[list[float]] = [[axis.min(), axis.max()] for axis in self.values.values()]
        return self._build_parameters(list(map(np.array, limits)))

    def _build_network(self, parameters: dict[str, np.ndarray], index: int) -> Network:
        """Return the network with the values at `index` on the last axis of `parameters`."""
        return self._network.replace(**{name: value[..., index][()] for name, value in parameters.items()})

    def _build_parameters(self, columns: list[np.ndarray]) -> dict[str, np.ndarray]:
        """Assemble parameters from one column of values for each axis. Unswept array entries keep their values."""
        parameters: dict[str, np.ndarray] = {}
        for (name, index), column in zip(self._targets, columns, strict=True):
            if not index:
                parameters[name] = column
                continue
            if name not in parameters:
                original = np.asarray(get_setting(self._network, name))
                original = original.astype(np.result_type(original, *columns))
                parameters[name] = np.repeat(original[..., None], len(column), -1)
            parameters[name][index] = column
        return parameters


def as_grid_axes(values: Mapping[str, object] | None, allow_complex: bool = False) -> dict[str, np.ndarray]:
    """Convert each axis of a `grid=` argument with `as_grid_axis`."""
    if not isinstance(values, Mapping | None) or not all(isinstance(key, str) for key in values or ()):
        hint = "Try grid={'rho': [14, 28]}."
        raise InputError(f"`grid` must be a dict from parameter names to values, but is {values!r:.60}. {hint}")
    return {key: as_grid_axis(key, axis, allow_complex) for key, axis in (values or {}).items()}


def as_grid_axis(name: str, values: object, allow_complex: bool = False) -> Float[np.ndarray, " count"]:
    """Convert the values of the axis `name` to a non-empty vector without NaN. The index of a series is ignored."""
    axis = (as_inexact_array if allow_complex else as_real_array)(f"The axis `{name}`", split_labels(values).values)
    if axis.ndim != 1 or not axis.size or np.isnan(axis).any():
        defect = "contains NaN" if axis.ndim == 1 and axis.size else f"has shape {axis.shape}"
        raise InputError(f"The axis `{name}` must be a list of numbers, but {defect}. Try np.linspace(low, high, 200).")
    return axis


def find_grid_value(values: np.ndarray, target: float) -> float | None:
    """Return the element of `values` that is nearest to `target` if they differ only by rounding, or else None.

    Integers must be equal. Floats may differ by the relative error of float32, or by the absolute error with which
    `linspace` computes a value near 0, if that is negligible beside the distance to the next value.
    """
    if (values == target).any():
        return target
    finite = np.unique(values[np.isfinite(values)])
    if values.dtype.kind != "f" or not finite.size or not math.isfinite(target):
        return None
    nearest = float(finite[abs(finite - target).argmin()])
    spacing = abs(finite[finite != nearest] - nearest).min(initial=math.inf)
    axis_dtype = np.float32 if _is_promoted_float32(nearest) or _is_promoted_float32(target) else np.float64
    absolute_error = min(_ROUNDING_ULPS * float(np.finfo(axis_dtype).eps) * abs(finite).max(), 1e-3 * spacing)
    relative_error = _ROUNDING_ULPS * float(np.finfo(np.float32).eps)
    return nearest if math.isclose(nearest, target, rel_tol=relative_error, abs_tol=absolute_error) else None


def _is_promoted_float32(value: float) -> bool:
    """Return whether `value` is a float32 number that needs more digits in float64, as 0.30000001192092896 does."""
    with np.errstate(over="ignore"):
        single = np.float32(value)
    return float(single) == value != float(str(single))


def _parse_key(network: Network, key: str) -> tuple[str, tuple[int, ...]]:
    """Split a key of `grid` into a parameter name and a non-negative index, which is empty for a whole parameter."""
    match = _INDEXED_NAME.fullmatch(key)
    name, index = (match[1], tuple(map(int, match[2].split(",")))) if match else (key, ())
    value = get_setting(network, name)
    if not is_numeric_setting(network, name):
        raise InputError(f"`{name}` is not a numeric parameter, so it cannot be swept. Make one call for each value.")
    shape = value.shape if eqx.is_array(value) else ()
    if index and not (len(index) == len(shape) and all(-n <= i < n for i, n in zip(index, shape, strict=True))):
        raise InputError(f"{key!r} is not an entry of `{name}`, which has shape {shape}.")
    if len(shape) > 1 and not index:
        raise InputError(f"`{key}` is a matrix, but a swept value must be a scalar. Name an entry: '{key}[0, 1]'.")
    return name, tuple(i % n for i, n in zip(index, shape, strict=False))

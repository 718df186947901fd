"""The map from an unconstrained vector to the tuned parameters: 0 is the initial value, and 0.1 changes it by 10%."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Bool, Float
from scipy.special import expit, logit

from jaxnet.core import parameters
from jaxnet.core.arrays import as_real_array, is_complex, is_inexact
from jaxnet.core.complex_states import embed_complex, restore_complex
from jaxnet.core.network import Network
from jaxnet.core.parameters import EITHER_SIGN, FINITE, Parameter, ValueRange, get_setting, get_setting_path
from jaxnet.core.schedules import Piecewise, PowerOfN, Schedule
from jaxnet.engine.batch import SweptValues, take_trajectories
from jaxnet.validation import InputError

type Point = Float[np.ndarray, " size"]
type Points = Float[np.ndarray, "count size"]

_BOUND_MARGIN = 0.02  # a value on a bound starts this far inside, since the bound maps to infinity
_MAX_OFFSET = 20.0  # beyond both the initial coordinate and 0; e^20 times the initial value is finite in float32
_EXPONENT = FINITE._replace(description="a finite exponent")  # the `bounds` of its `PowerOfN` do not apply to it
_MAX_STEPS_RATIO = 8  # of the default upper bound of `steps` to its initial value
_NEAR_BOUND_LOGIT = 7.0  # about 0.1% of the range from a bound
_NEAR_ZERO_RATIO = 0.01  # below this fraction of its initial size, a sign-constrained scalar is tested across 0


class ParameterTransform:
    """Maps a point, which has a coordinate for each scalar of the parameters `names`, to the values of those scalars.

    A coordinate is the offset of a transformed scalar from its initial value. The transform is the logit between two
    bounds, the logarithm of the distance to a single bound, and otherwise asinh. A nonzero scalar with no declared
    range and no entry in `bounds` is sign-constrained: it gets a bound at 0. `slices` has each parameter's coordinates.
    `steps` is a float like the others, with an upper bound `max_steps`, and is rounded when a network runs.
    """

    def __init__(self, network: Network, names: Sequence[str], bounds: Mapping[str, object]) -> None:
        network = parameters.fill_implied_settings(network, names)
        # Other leaves of a submodule, such as functions, stay in the network.
        values = {name: eqx.filter(get_setting(network, name), is_inexact) for name in names}
        self.network, self.initial_values, self.max_steps = network, values, None
        if "steps" in names:
            values["steps"] = np.array(network.steps, float)
            pair = _get_step_bounds(values["steps"], bounds.get("steps", (0, math.inf)))
            bounds, self.max_steps = {**bounds, "steps": pair}, math.ceil(pair[1])
        _check_names(network, names, values, bounds)
        leaves = [
            _describe_leaf(name, leaf, within, None if within is _EXPONENT else bounds.get(name))
            for name in sorted(names)
            for leaf, within in _iterate_leaves(values[name], _get_range(network, name))
        ]
        initial, self._low, self._high, self._scale, self._keeps_sign = map(np.concatenate, zip(*leaves, strict=True))
        self._initial, self._origin, self.size = initial, self._unconstrain_scalars(initial), len(initial)
        self._limits = np.minimum(self._origin, 0) - _MAX_OFFSET, np.maximum(self._origin, 0) + _MAX_OFFSET
        self._real_values = embed_complex(values)
        sizes = {name: sum(map(np.size, jax.tree.leaves(self._real_values[name]))) for name in sorted(names)}
        stops = itertools.accumulate(sizes.values())
        self.slices = {name: slice(stop - sizes[name], stop) for name, stop in zip(sizes, stops, strict=True)}
        self._bases = list(self._iterate_schedule_bases())

    def compute_values(self, points: Points) -> SweptValues:
        """Return the parameters at `points`, which form the last axis of each leaf."""
        return self._unflatten_scalars(self._compute_scalars(points).T)

    def clip_point(self, point: Point) -> Point:
        """Return the point with the same values as `point` that lies within the coordinates' limits."""
        unconstrained = self._origin + self._apply_bases(point)
        excess = unconstrained - np.clip(unconstrained, *self._limits)
        for knots, basis in self._bases:
            excess[knots] = np.linalg.solve(basis, excess[knots])
        return point - excess

    def compute_relative_changes(self, point: Point, other: Point) -> Point:
        """Return each scalar's change to `other`, over min(its range, max(its size at `point`, its initial size))."""
        before, after = self._compute_scalars(np.stack([point, other]))
        initial_sizes: np.ndarray = np.where(self._initial == 0, self._scale, abs(self._initial))
        sizes, widths = np.maximum(abs(before), initial_sizes), self._high - self._low
        return abs(after - before) / np.minimum(sizes, widths)

    def find_unbounded(self, point: Point) -> Bool[np.ndarray, " size"]:
        """Return a mask of the scalars that are at a coordinate limit which represents an infinite value."""
        unconstrained, (lower, upper) = self._origin + self._apply_bases(point), self._limits
        has_low, has_high = np.isfinite(self._low), np.isfinite(self._high)
        is_at_lower, is_at_upper = unconstrained < lower + 1, unconstrained > upper - 1
        return (is_at_upper & ~(has_low & has_high)) | (is_at_lower & ~(has_low | has_high))

    def get_bound_coordinates(self) -> list[tuple[int, float]]:
        """Return the index and the coordinate of each bound, for the scalars that start well between two bounds."""
        is_interior = np.isfinite(self._high - self._low) & (abs(self._origin) < _NEAR_BOUND_LOGIT / 2)
        is_interior[self.slices.get("steps", slice(0))] = False
        for knots, _ in self._bases:
            is_interior[knots][1:] = False  # the first coefficient moves all knots
        indices = np.flatnonzero(is_interior).tolist()
        return [(i, sign * _NEAR_BOUND_LOGIT - self._origin[i]) for i in indices for sign in (1, -1)]

    def get_center(self) -> Point:
        """Return the center of random points: 0, or mid-range for a scalar that starts on one of two bounds."""
        return np.where(self._find_bound_starts() & np.isfinite(self._high - self._low), -self._origin, 0)

    def move_off_bounds(self, point: Point) -> Point:
        """Return `point` with each scalar that started on a bound at a distance from it where its effect is measurable.

        The gradient vanishes toward a bound, so a term that is nearly off would stay off.
        """
        limit = self.get_center() / 2
        return np.where(self._find_bound_starts(), np.where(limit < 0, *np.sort([point, limit], 0)), point)

    def get_names(self, mask: Bool[np.ndarray, " size"]) -> list[str]:
        """Return the parameters that have a coordinate in `mask`."""
        return [name for name, indices in self.slices.items() if mask[indices].any()]

    def compute_values_across_zero(self, point: Point) -> dict[str, SweptValues]:
        """For each parameter with sign-constrained scalars near 0, return three sets of values with those negated."""
        scalars, candidates = self._compute_scalars(point), {}
        is_near_zero = self._keeps_sign & (abs(scalars) < _NEAR_ZERO_RATIO * abs(self._initial))
        negated = np.outer(self._initial, [-0.01, -1, -100])
        for name in self.get_names(is_near_zero):
            is_negated: np.ndarray = np.zeros((self.size, 1), bool)
            is_negated[self.slices[name], 0] = is_near_zero[self.slices[name]]
            candidates[name] = self._unflatten_scalars(np.where(is_negated, negated, scalars.reshape(-1, 1)))
        return candidates

    def build_network(self, point: Point) -> Network:
        values, steps = split_steps(take_trajectories(self.compute_values(point[None]), 0))
        network = parameters.replace_leaves(self.network, jax.tree.map(np.array, values))
        return network.replace(steps=int(steps)) if self.max_steps else network

    def compute_vjp(self, point: Point, gradients: SweptValues) -> Point:
        """Convert `gradients` with respect to the parameters to a gradient with respect to `point`."""
        center = self._origin + self._apply_bases(point[None])[0]
        derivatives = (self._constrain_scalars(center + 1e-6) - self._constrain_scalars(center - 1e-6)) / 2e-6
        # JAX's gradient with respect to x + iy is ∂/∂x − i·∂/∂y.
        flat_gradient = np.concatenate([np.ravel(embed_complex(np.conj(leaf))) for leaf in jax.tree.leaves(gradients)])
        return self._apply_bases(derivatives * flat_gradient, transpose=True)

    def _find_bound_starts(self) -> Bool[np.ndarray, " size"]:
        """Return a mask of the scalars that start on a bound, except for the knots of schedules."""
        is_on_bound: np.ndarray = (self._initial == self._low) | (self._initial == self._high)
        for knots, _ in self._bases:
            is_on_bound[knots] = False
        return is_on_bound

    def _compute_scalars(self, points: Point | Points) -> np.ndarray:
        return self._constrain_scalars(self._origin + self._apply_bases(points))

    def _iterate_schedule_bases(self) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield the coordinates and the cosine basis of each `Piecewise`, with frequency k scaled by 1/(1 + k)."""
        offset = 0
        for node in jax.tree.leaves(self._real_values, is_leaf=lambda node: isinstance(node, Piecewise)):
            size = np.size(node.values if isinstance(node, Piecewise) else node)
            if isinstance(node, Piecewise):  # the effect of a single knot is too small to measure
                k = np.arange(size)
                yield slice(offset, offset + size), np.cos(np.pi * np.outer(k + 0.5, k) / size) / (1 + k)
            offset += size

    def _apply_bases(self, vectors: np.ndarray, transpose: bool = False) -> np.ndarray:
        """Return a copy of `vectors` in which each schedule's cosine coefficients are converted to its knots."""
        vectors, subscripts = np.array(vectors, float), "...i,ij->...j" if transpose else "...j,ij->...i"
        for knots, basis in self._bases:
            coefficients: np.ndarray = vectors[..., knots]
            vectors[..., knots] = np.einsum(subscripts, coefficients, basis)
        return vectors

    def _unflatten_scalars(self, rows: Float[np.ndarray, "size count"]) -> SweptValues:
        leaves, structure = jax.tree.flatten(self._real_values)
        parts = np.split(rows, np.cumsum([np.size(leaf) for leaf in leaves])[:-1])
        values = jax.tree.unflatten(structure, [parts[i].reshape(*np.shape(leaf), -1) for i, leaf in enumerate(leaves)])
        return restore_complex(values, self.initial_values)

    def _constrain_scalars(self, unconstrained: np.ndarray) -> np.ndarray:
        """Map `unconstrained` values into the scalars' ranges. `_unconstrain_scalars` is the inverse."""
        u, low, high = np.clip(unconstrained, *self._limits), self._low, self._high
        with np.errstate(all="ignore"):
            between = np.clip(low + (high - low) * expit(u), low, high)
            return self._select_by_bounds([between, low + np.exp(u), high - np.exp(u)], self._scale * np.sinh(u))

    def _unconstrain_scalars(self, scalars: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            above, below, margin = scalars - self._low, self._high - scalars, _BOUND_MARGIN * self._scale
            width, scaled = self._high - self._low, scalars / self._scale
            fraction = np.select([above <= 0, below <= 0], [_BOUND_MARGIN, 1 - _BOUND_MARGIN], above / width)
            above, below = np.where(above > 0, above, margin), np.where(below > 0, below, margin)
            return self._select_by_bounds([logit(fraction), np.log(above), np.log(below)], np.arcsinh(scaled))

    def _select_by_bounds(self, choices: list[np.ndarray], unbounded: np.ndarray) -> np.ndarray:
        """Select from `choices` for the scalars with both bounds, only a lower one and only an upper one, in order."""
        has_low, has_high = np.isfinite(self._low), np.isfinite(self._high)
        return np.select([has_low & has_high, has_low, has_high], choices, unbounded)


def split_steps(values: SweptValues, default: int = 0) -> tuple[SweptValues, np.ndarray]:
    """Return `values` without "steps", and that entry rounded to positive integers, or else `default`."""
    steps = np.maximum(np.rint(values["steps"]), 1) if "steps" in values else default
    return {name: value for name, value in values.items() if name != "steps"}, np.asarray(steps, int)


def _get_step_bounds(initial: np.ndarray, bounds: object) -> tuple[float, float]:
    """Return the user's `bounds` of `steps`, made finite. A longer run is nearly always better, and costs more."""
    low, high = _as_bounds("steps", bounds, parameters.POSITIVE)
    return low, _MAX_STEPS_RATIO * float(initial) if high == math.inf else high


def _as_bounds(name: str, bounds: object, within: ValueRange) -> tuple[float, float]:
    """Return the intersection of the range `within` with the user's `bounds`, which may be None."""
    low, high = (math.copysign(math.inf, side) if abs(side) == FINITE.high else side for side in within[:2])
    if bounds is None:
        return low, high
    pair = as_real_array(label := f"`bounds[{name!r}]`", bounds)
    if pair.shape != (2,) or not max(low, pair[0]) < min(high, pair[1]) or np.isnan(pair).any():
        expected = f"a (low, high) pair that includes values that are {within.description}"
        raise InputError(f"{label} must be {expected}, but is {bounds}.")
    return max(low, float(pair[0])), min(high, float(pair[1]))


def _get_range(network: Network, name: str) -> ValueRange:
    """Return the range of the setting `name`. The exponent of a `PowerOfN` may change its sign."""
    is_exponent = isinstance(parameters.get_setting_owner(network, name), PowerOfN) and name.endswith("power")
    return EITHER_SIGN if is_exponent else parameters.get_setting_range(network, name)


def _iterate_leaves(value: Parameter, within: ValueRange) -> Iterator[tuple[np.ndarray, ValueRange]]:
    """Yield each flattened leaf of `value` with its range, which is `within` unless a submodule declares it."""
    if isinstance(value, PowerOfN):
        yield from itertools.chain(_iterate_leaves(value.factor, within), _iterate_leaves(value.power, _EXPONENT))
    elif isinstance(value, eqx.Module) and not isinstance(value, Schedule):
        for field in dataclasses.fields(value):
            if not field.metadata.get("static"):
                yield from _iterate_leaves(getattr(value, field.name), field.metadata.get("within", FINITE))
    else:
        # The leaves of a user-defined schedule need not be values of the parameter.
        within = within if not isinstance(value, Schedule) or value.extremes() else FINITE
        for leaf in jax.tree.leaves(value):
            is_unbounded_complex = is_complex(leaf) and within == FINITE
            yield np.ravel(embed_complex(leaf)).astype(float), EITHER_SIGN if is_unbounded_complex else within


def _describe_leaf(name: str, initial: np.ndarray, within: ValueRange, bounds: object) -> tuple[np.ndarray, ...]:
    """Validate a leaf, and return its scalars' initial values, lower and upper bounds, scales and sign constraints."""
    if (nonfinite := initial[~np.isfinite(initial)]).size:
        raise InputError(f"`{name}` must be finite to be tuned, but is {nonfinite[0]}. Try network.replace({name}=1).")
    low, high = _as_bounds(name, bounds, within)
    if bounds is not None and (outside := initial[(initial < low) | (initial > high)]).size:
        raise InputError(f"`{name}` must start within its bounds {bounds}, but is {outside[0]}. Change one of them.")
    lows, highs = np.full(initial.shape, low, float), np.full(initial.shape, high, float)
    keeps_sign = (initial != 0) & (bounds is None and within == FINITE)
    lows[keeps_sign & (initial > 0)], highs[keeps_sign & (initial < 0)] = 0, 0
    return initial, lows, highs, np.full(initial.shape, np.sqrt(np.mean(initial**2)) or 1), keeps_sign


def _check_names(network: Network, names: Sequence[str], values: SweptValues, bounds: Mapping[str, object]) -> None:
    """Raise an `InputError` unless `names` are disjoint real-valued settings that include every key of `bounds`."""
    for name in names:
        if not jax.tree.leaves(values[name]):
            value = get_setting(network, name)
            hint = "" if isinstance(value, int | str) else " Set it to a float, or a schedule such as jn.Piecewise."
            raise InputError(f"`{name}` is {value!r:.60}, which is not a float and cannot be listed in `params`.{hint}")
    for inner, outer in itertools.permutations(names, 2):
        if get_setting_path(network, inner)[: len(path := get_setting_path(network, outer))] == path:
            raise InputError(f"`params` must be disjoint, but {inner!r} overlaps {outer!r}.")
    if unknown := [name for name in bounds if name not in names]:
        raise InputError(f"Each key of `bounds` must be in `params`, but {unknown[0]!r} is not.")

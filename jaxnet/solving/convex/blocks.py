"""The convex analysis of each kind of term and constraint h(u), u = Kx − c, in NumPy over a batch of programs.

A block's rows form groups, such as the two parts of a complex row or all rows of a ball. Its multiplier y is a
subgradient of h at the optimal u.
"""

import dataclasses
from typing import ClassVar, NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxnet.solving.convex.linalg import Indices, RowMap

type Grouped = Float[np.ndarray, "batch dimension groups"]
type PerGroup = Float[np.ndarray, "batch 1 groups"]
type GroupMask = Bool[np.ndarray, "batch 1 groups"]

_BOUNDARY_TOLERANCE = 1e-6  # relative distance within which a multiplier is on the boundary of its domain


class Cones(NamedTuple):
    """Second-order cones of one program: head_sign·u[head_row] + head_offset + t[epigraph] ≥ ‖u[tail_rows]‖.

    An `epigraph` index of −1 stands for no variable t. Each variable t has the objective coefficient `cost`.
    """

    tail_rows: Int[np.ndarray, "count tail"]
    head_row: np.ndarray | int = 0
    head_sign: np.ndarray | float = 0.0
    head_offset: np.ndarray | float = 0.0
    epigraph: np.ndarray | int = -1
    cost: float = 0.0


class ActiveSet(NamedTuple):
    """Equations for u: u = target in the `is_fixed` groups, and normal·u = right_side where `normal` is nonzero."""

    is_fixed: GroupMask | bool
    target: Grouped | float = 0.0
    normal: Grouped | None = None
    right_side: PerGroup | float = 0.0


@dataclasses.dataclass(frozen=True)
class HostBlock:
    """One term or constraint h(u), with u = map·x − offset. The default methods describe the equality u = 0."""

    is_constraint: ClassVar[bool] = True

    map: RowMap
    offset: Grouped

    def select(self, batch_indices: Indices) -> Self:
        arrays = {name: value[batch_indices] for name, value in vars(self).items() if isinstance(value, np.ndarray)}
        return dataclasses.replace(self, map=self.map.select(batch_indices), **arrays)

    def homogenize(self) -> HostBlock:
        """Return the block of the recession function of h, which is its asymptotic slope along a ray."""
        return Equality(self.map, 0 * self.offset)

    def get_value(self, u: Grouped) -> PerGroup:
        """Return the contribution h(u) of each group to the objective, which is 0 for a constraint."""
        return np.zeros_like(u[:, :1])

    def get_violation(self, u: Grouped) -> PerGroup:
        return get_group_norms(u) if self.is_constraint else np.zeros_like(u[:, :1])

    def get_bound(self, u: Grouped) -> PerGroup | float:
        """Return the magnitude of the bound that is nearest to u."""
        return 0.0

    def get_gap(self, u: Grouped, y: Grouped) -> PerGroup:
        """Return h(u) + h*(y) − y·u, in which a constraint counts as satisfied. It is 0 if y is a subgradient."""
        return self.get_value(u) - get_group_dots(u, y)

    def project_multiplier(self, y: Grouped, weight_tolerance: np.ndarray) -> Grouped:
        """Project y into the domain of h*. A norm's weight may be exceeded by the fraction `weight_tolerance`."""
        return y

    def get_multiplier_range(self, y: Grouped) -> PerGroup | float:
        """Return the order of the largest change of y that keeps it in the domain of h* and keeps the active set."""
        return np.inf

    def get_multiplier_normal(self, y: Grouped) -> Grouped:
        """Return the normal of the domain of h* where y is on a curved part of its boundary, and 0 elsewhere."""
        return np.zeros_like(y)

    def get_active_set(self, u: Grouped, y: Grouped, is_violated: GroupMask) -> ActiveSet:
        """Return the equations of the constraints that are violated, and of those that y shows to be active."""
        return ActiveSet(True)

    def get_equality_mask(self) -> GroupMask | bool:
        """Return which groups have a single feasible u."""
        return False

    def get_cones(self) -> Cones | None:
        """Return the conic form of the first program, without the groups of `get_equality_mask`."""
        return None

    def _get_group_row_indices(self) -> Int[np.ndarray, "groups dimension"]:
        return np.arange(self.offset[0].size).reshape(self.offset.shape[1:]).T


class Equality(HostBlock):
    def get_equality_mask(self) -> GroupMask | bool:
        return True


@dataclasses.dataclass(frozen=True)
class Penalty(HostBlock):
    """A term of the objective."""

    is_constraint: ClassVar[bool] = False

    weight: Float[np.ndarray, "batch 1 1"]


class Squares(Penalty):
    """weight·‖u‖², with a group for each row."""

    def homogenize(self) -> HostBlock:
        is_weighted = self.weight > 0
        limit = np.where(is_weighted, 0, np.inf) + 0 * self.offset
        return Interval(self.map, 0 * self.offset, -limit, limit)

    def get_value(self, u: Grouped) -> PerGroup:
        return self.weight * u**2

    def get_gap(self, u: Grouped, y: Grouped) -> PerGroup:
        return divide_or_zero((y - 2 * self.weight * u) ** 2, 4 * self.weight)

    def project_multiplier(self, y: Grouped, weight_tolerance: np.ndarray) -> Grouped:
        return y * (self.weight > 0)

    def get_multiplier_range(self, y: Grouped) -> PerGroup | float:
        return np.where(self.weight > 0, np.inf, 0)

    def get_active_set(self, u: Grouped, y: Grouped, is_violated: GroupMask) -> ActiveSet:
        is_exact_fit = abs(u).max(2, keepdims=True) <= 1e-4 * abs(self.offset).max(2, keepdims=True)
        return ActiveSet((self.weight > 0) & ((y == 0) | is_exact_fit))


class NormSum(Penalty):
    """weight·Σ‖u‖ over the groups."""

    def homogenize(self) -> HostBlock:
        return dataclasses.replace(self, offset=0 * self.offset)

    def get_value(self, u: Grouped) -> PerGroup:
        return self.weight * get_group_norms(u)

    def project_multiplier(self, y: Grouped, weight_tolerance: np.ndarray) -> Grouped:
        ratios = divide_or_zero(self.weight * (1 + weight_tolerance), self._get_dual_norms(y))
        return y * ratios.clip(max=1)

    def get_multiplier_range(self, y: Grouped) -> PerGroup | float:
        return self.weight

    def get_multiplier_normal(self, y: Grouped) -> Grouped:
        return y * self._is_on_boundary(y)

    def get_active_set(self, u: Grouped, y: Grouped, is_violated: GroupMask) -> ActiveSet:
        return ActiveSet(~self._is_on_boundary(y))

    def get_cones(self) -> Cones | None:
        rows, weight = self._get_group_row_indices(), self.weight.item(0)
        return Cones(rows, epigraph=np.arange(len(rows)), cost=weight) if weight else None

    def _get_dual_norms(self, y: Grouped) -> PerGroup:
        return get_group_norms(y)

    def _is_on_boundary(self, y: Grouped) -> GroupMask:
        return self._get_dual_norms(y) >= (1 - _BOUNDARY_TOLERANCE) * self.weight


@dataclasses.dataclass(frozen=True)
class NormMax(NormSum):
    """weight·max‖u‖ over `modulus_count` complex or real rows, which form one group."""

    modulus_count: int

    def get_value(self, u: Grouped) -> PerGroup:
        return self.weight * self._get_moduli(u).max(2, keepdims=True)

    def get_multiplier_range(self, y: Grouped) -> PerGroup | float:
        return self._broadcast_to_parts(self._get_moduli(y))

    def get_multiplier_normal(self, y: Grouped) -> Grouped:
        return divide_or_zero(y, self._broadcast_to_parts(self._get_moduli(y))) * self._is_on_boundary(y)

    def get_cones(self) -> Cones | None:
        rows, weight = self._get_group_row_indices().reshape(-1, self.modulus_count).T, self.weight.item(0)
        return Cones(rows, epigraph=0, cost=weight) if weight else None

    def _get_dual_norms(self, y: Grouped) -> PerGroup:
        return self._get_moduli(y).sum(2, keepdims=True)

    def _get_moduli(self, u: Grouped) -> PerGroup:
        return get_group_norms(u.reshape(len(u), -1, self.modulus_count))

    def _broadcast_to_parts(self, moduli: PerGroup) -> Grouped:
        return np.tile(moduli, self.offset.shape[1] // self.modulus_count).swapaxes(1, 2)


@dataclasses.dataclass(frozen=True)
class NormBound(HostBlock):
    """‖u‖ ≤ radius in each group."""

    radius: PerGroup

    def get_violation(self, u: Grouped) -> PerGroup:
        return _get_positive_part(get_group_norms(u) - self.radius)

    def get_bound(self, u: Grouped) -> PerGroup | float:
        return self.radius

    def get_gap(self, u: Grouped, y: Grouped) -> PerGroup:
        return self.radius * get_group_norms(y) - get_group_dots(u, y)

    def get_multiplier_range(self, y: Grouped) -> PerGroup | float:
        return np.where(self.radius == 0, np.inf, get_group_norms(y))

    def get_active_set(self, u: Grouped, y: Grouped, is_violated: GroupMask) -> ActiveSet:
        is_active = (is_violated | (get_group_norms(y) > 0)) & (self.radius > 0)
        normal = divide_or_zero(u, get_group_norms(u)) * is_active
        return ActiveSet(self.radius == 0, normal=normal, right_side=self.radius * is_active)

    def get_equality_mask(self) -> GroupMask | bool:
        return self.radius == 0

    def get_cones(self) -> Cones | None:
        radius = self.radius[0, 0]
        return Cones(self._get_group_row_indices()[radius > 0], head_offset=radius[radius > 0])


@dataclasses.dataclass(frozen=True)
class Interval(HostBlock):
    """low ≤ u ≤ high, with a group for each row."""

    low: PerGroup
    high: PerGroup

    def homogenize(self) -> HostBlock:
        low, high = (np.where(np.isinf(bound), bound, 0) for bound in (self.low, self.high))
        return Interval(self.map, 0 * self.offset, low, high)

    def get_violation(self, u: Grouped) -> PerGroup:
        below, above = self.low - u, u - self.high
        return _get_positive_part(np.maximum(below, above))

    def get_bound(self, u: Grouped) -> PerGroup | float:
        return abs(self._get_nearest_bound(u))

    def get_gap(self, u: Grouped, y: Grouped) -> PerGroup:
        return y * (self._get_active_bound(y, 0) - u)

    def project_multiplier(self, y: Grouped, weight_tolerance: np.ndarray) -> Grouped:
        bound = np.where(y > 0, self.high, self.low)
        return np.where(np.isinf(bound), 0, y)

    def get_multiplier_range(self, y: Grouped) -> PerGroup | float:
        return np.where(self.low == self.high, np.inf, 0)

    def get_active_set(self, u: Grouped, y: Grouped, is_violated: GroupMask) -> ActiveSet:
        target = self._get_active_bound(y, self._get_nearest_bound(u))
        return ActiveSet(is_violated | (y != 0) | (self.low == self.high), target)

    def get_equality_mask(self) -> GroupMask | bool:
        return self.low == self.high

    def get_cones(self) -> Cones | None:
        low, high = self.low[0, 0], self.high[0, 0]
        bounds = np.stack([low, high])
        sides, rows = np.nonzero(np.isfinite(bounds) & (low < high))
        signs = 1.0 - 2 * sides
        return Cones(np.zeros((len(rows), 0), int), rows, signs, -signs * bounds[sides, rows])

    def _get_active_bound(self, y: Grouped, default: PerGroup | float) -> PerGroup:
        """Return `high` where y > 0, `low` where y < 0, and `default` elsewhere."""
        otherwise = np.where(y < 0, self.low, default)
        return np.where(y > 0, self.high, otherwise)

    def _get_nearest_bound(self, u: Grouped) -> PerGroup:
        nearest = np.where(u - self.low <= self.high - u, self.low, self.high)
        return np.where(np.isinf(nearest), 0, nearest)


class SecondOrderCone(HostBlock):
    """‖u[1:]‖ ≤ u[0], in one group."""

    def homogenize(self) -> HostBlock:
        return SecondOrderCone(self.map, 0 * self.offset)

    def get_violation(self, u: Grouped) -> PerGroup:
        head, tail = u[:, :1], u[:, 1:]
        return _get_positive_part(get_group_norms(tail) - head)

    def project_multiplier(self, y: Grouped, weight_tolerance: np.ndarray) -> Grouped:
        head, tail = y[:, :1], y[:, 1:]
        head = np.minimum(head, -get_group_norms(tail))
        return np.concatenate([head, tail], 1)

    def get_multiplier_range(self, y: Grouped) -> PerGroup | float:
        return get_group_norms(y)

    def get_multiplier_normal(self, y: Grouped) -> Grouped:
        head, tail = y[:, :1], y[:, 1:]
        return np.concatenate([-head, tail], 1) * ~self._is_in_polar_interior(y)

    def get_active_set(self, u: Grouped, y: Grouped, is_violated: GroupMask) -> ActiveSet:
        head, tail, is_apex, has_multiplier = u[:, :1], u[:, 1:], self._is_in_polar_interior(y), y[:, :1] < 0
        is_on_surface = ~is_apex & (is_violated | has_multiplier)
        normal = np.concatenate([-np.ones_like(head), divide_or_zero(tail, get_group_norms(tail))], 1)
        return ActiveSet(is_apex, normal=normal * is_on_surface)

    def get_cones(self) -> Cones | None:
        return Cones(self._get_group_row_indices()[:, 1:], head_sign=1.0)

    def _is_in_polar_interior(self, y: Grouped) -> GroupMask:
        head, tail = y[:, :1], y[:, 1:]
        return get_group_norms(tail) < (_BOUNDARY_TOLERANCE - 1) * head


def get_group_dots(first: Grouped, second: Grouped) -> PerGroup:
    return np.einsum("bdg,bdg->bg", first, second)[:, None]


def get_group_norms(u: Grouped) -> PerGroup:
    return abs(u) if u.shape[1] == 1 else np.sqrt(get_group_dots(u, u))


def divide_or_zero(numerator: np.ndarray | float, denominator: np.ndarray) -> np.ndarray:
    """Return the quotient, or 0 where the denominator is 0."""
    denominator = np.where(denominator == 0, np.inf, denominator)
    return numerator / denominator


def _get_positive_part(values: PerGroup) -> PerGroup:
    return np.maximum(values, 0)

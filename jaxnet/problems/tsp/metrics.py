"""Distance functions, including those of TSPLIB."""

from collections.abc import Callable
from types import ModuleType

import numpy as np
from jaxtyping import Bool, Float

from jaxnet.core.arrays import AnyArray
from jaxnet.core.linalg import compute_masked_sqrt
from jaxnet.validation import check_choice

Metric = Callable[[ModuleType, AnyArray, AnyArray], AnyArray]

EARTH_RADIUS_KM = 6371.0


def _sum_squares(xp: ModuleType, offsets: AnyArray) -> AnyArray:
    """Sum the squares along the last axis. NumPy's `sum` is ten times slower than an addition if there are two."""
    squares = offsets**2
    return squares[..., 0] + squares[..., 1] if xp is np and squares.shape[-1] == 2 else squares.sum(-1)


def _compute_euclidean(xp: ModuleType, a: AnyArray, b: AnyArray) -> AnyArray:
    square = _sum_squares(xp, a - b)
    return compute_masked_sqrt(square, square > 0, xp)


def _compute_att(xp: ModuleType, a: AnyArray, b: AnyArray) -> AnyArray:
    """Return TSPLIB's pseudo-Euclidean ATT distance."""
    square = _sum_squares(xp, a - b) / 10
    return xp.ceil(compute_masked_sqrt(square, square > 0, xp))


def _compute_geo(xp: ModuleType, a: AnyArray, b: AnyArray) -> AnyArray:
    """Return TSPLIB's GEO distance in kilometers. Published optima depend on its truncated π and its radius."""
    a, b = (3.141592 * convert_geo_to_degrees(xp, point) / 180 for point in (a, b))
    q1, q2, q3 = xp.cos(a[..., 1] - b[..., 1]), xp.cos(a[..., 0] - b[..., 0]), xp.cos(a[..., 0] + b[..., 0])
    return xp.floor(6378.388 * xp.arccos(xp.clip(((1 + q1) * q2 - (1 - q1) * q3) / 2, -1, 1)) + 1)


def _compute_great_circle(xp: ModuleType, a: AnyArray, b: AnyArray) -> AnyArray:
    """Return kilometers between (latitude, longitude) in degrees. The haversine formula is accurate at short range."""
    terms = xp.sin(xp.radians(a - b) / 2) ** 2
    haversine = terms[..., 0] + xp.cos(xp.radians(a[..., 0])) * xp.cos(xp.radians(b[..., 0])) * terms[..., 1]
    return 2 * EARTH_RADIUS_KM * xp.arcsin(xp.minimum(compute_masked_sqrt(haversine, haversine > 0, xp), 1))


def _build_rounded_metric(name: str) -> Metric:
    """Return the exact metric `name`, rounded to an integer. TSPLIB rounds halves up, not to even."""
    return lambda xp, a, b: xp.floor(EXACT_METRICS[name](xp, a, b) + 0.5)


EXACT_METRICS: dict[str, Metric] = {
    "euclidean": _compute_euclidean,
    "manhattan": lambda xp, a, b: xp.abs(a - b).sum(-1),
    "maximum": lambda xp, a, b: xp.abs(a - b).max(-1),
    "great_circle": _compute_great_circle,
}

TSPLIB_METRICS: dict[str, Metric] = {
    **dict.fromkeys(("EUC_2D", "EUC_3D"), _build_rounded_metric("euclidean")),
    **dict.fromkeys(("MAN_2D", "MAN_3D"), _build_rounded_metric("manhattan")),
    **dict.fromkeys(("MAX_2D", "MAX_3D"), _build_rounded_metric("maximum")),
    "CEIL_2D": lambda xp, a, b: xp.ceil(_compute_euclidean(xp, a, b)),
    "ATT": _compute_att,
    "GEO": _compute_geo,
}

METRICS = EXACT_METRICS | TSPLIB_METRICS
SPHERICAL_METRICS = ("great_circle", "GEO")  # their points are (latitude, longitude)


def check_metric(metric: object) -> None:
    """Raise an `InputError` if `metric` is not a key of `METRICS`."""
    # TSPLIB metrics are never suggested for a misspelled name, since they round, and GEO reads decimals as minutes.
    check_choice("metric", metric, METRICS, suggestions=EXACT_METRICS)


def get_dimension_count(metric: str) -> int:
    """Return the number of coordinates per city that a TSPLIB or spherical `metric` requires."""
    return 3 if metric.endswith("3D") else 2


def convert_geo_to_degrees[Points: AnyArray](xp: ModuleType, points: Points) -> Points:
    """Convert `points` from TSPLIB's DDD.MM format, whose decimals are minutes, to decimal degrees."""
    integer_degrees = xp.trunc(points)
    return integer_degrees + 5 * (points - integer_degrees) / 3


def is_outside_geographic_range(points: Float[np.ndarray, "n 2"]) -> Bool[np.ndarray, " n"]:
    """Return for each (latitude, longitude) row whether it exceeds ±90° or ±360°, respectively."""
    return (abs(points) > (90, 360)).any(-1)

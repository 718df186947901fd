"""Validation of a TSP's distances, coordinates and names. Data frames are interpreted by the rules for CSV files."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxnet.core import labels
from jaxnet.core.arrays import AnyArray, as_real_array, is_traced
from jaxnet.core.column_roles import get_column_roles
from jaxnet.core.labels import LabeledArray, Labels, as_labels, is_default_index, is_text_column, split_labels
from jaxnet.problems.graphs import Graph, build_distance_matrix
from jaxnet.problems.tsp import metrics
from jaxnet.problems.tsp.metrics import SPHERICAL_METRICS, TSPLIB_METRICS
from jaxnet.validation import InputError

GEOGRAPHIC_AXES, CARTESIAN_AXES = ("latitude", "longitude"), ("x", "y", "z")
_MAX_COORDINATE = 1e150  # so that its square is finite in float64


class CityCoordinates(NamedTuple):
    """Coordinates with their row labels, their metric, and the city names from a text column."""

    points: LabeledArray
    metric: str
    names: Labels | None = None

    def align_with(self, targets: Labels | None) -> CityCoordinates:
        """Return the cities in the order of a matrix, whose labels `targets` are their names or row labels."""
        if self.points.row_labels is None:
            return self
        keys = self.names if self.names and not set(targets or ()).isdisjoint(self.names) else self.points.row_labels
        order = labels.align_rows("coordinates", LabeledArray(np.arange(len(keys)), (keys,)), "distances", targets)
        points = LabeledArray(self.points.values[order], (tuple(self.points.row_labels[i] for i in order),))
        return CityCoordinates(points, self.metric, self.names and tuple(self.names[i] for i in order))


def read_distances(distances: object) -> LabeledArray:
    """Return `distances` with its labels. An empty triangle is mirrored, and other missing entries become infinite."""
    if isinstance(distances, Graph):
        return LabeledArray(build_distance_matrix("distances", distances), (as_labels(distances),) * 2)
    values, axes = labels.split_square_frame("distances", distances)
    if len(axes) == 2 and is_default_index(split_labels(distances).axes[0]) and _has_record_headings(axes[1], values):
        raise InputError(
            f"`distances` must be a matrix, but its columns {', '.join(axes[1][:4])} describe one city or edge in each "
            "row. For cities, use TSP.from_coordinates. For edges, pivot the data frame into a matrix."
        )
    filled = labels.fill_masked(values, np.nan)
    if not axes and filled is values:
        return LabeledArray(values)
    matrix = as_real_array("distances", filled)
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
        return LabeledArray(matrix, axes)
    is_missing = np.isnan(matrix)
    if not axes:
        is_missing &= ~np.isnan(as_real_array("distances", labels.fill_masked(values, 0)))  # an unmasked NaN is invalid
    if axes and not is_default_index(axes[1]) and (order := find_displaced_diagonal(matrix)) is not None:
        raise InputError(
            f"The zero in row {np.argmax(order != np.arange(len(order)))} of `distances` is not on the diagonal, so "
            "the columns seem to be in another order than the rows. Label both the rows and the columns."
        )
    is_upper = ~np.tri(len(matrix), dtype=bool)
    if is_missing[is_upper].all() or is_missing[is_upper.T].all():
        return LabeledArray(np.where(is_missing, np.where(is_missing.T, np.inf, matrix.T), matrix), axes)
    if axes and (is_one_way := is_missing & np.isfinite(matrix.T)).any():
        origin, destination = (axes[0][index] for index in np.argwhere(is_one_way)[0])
        raise InputError(
            f"`distances` has no value from {origin!r} to {destination!r}, but has one for the reverse direction. "
            "Specify the distance, or inf for a missing edge."
        )
    return LabeledArray(np.where(is_missing, np.inf, matrix), axes)


def find_displaced_diagonal(matrix: Float[np.ndarray, "n n"]) -> Int[np.ndarray, " n"] | None:
    """Return the column of each row's only zero or NaN if the columns of `matrix` appear permuted, or else None."""
    is_zero, diagonal = (matrix == 0) | np.isnan(matrix), matrix.diagonal()
    if len(matrix) < 3 or (diagonal == diagonal[0]).all() or is_zero.diagonal().all():
        return None
    return is_zero.argmax(1) if (is_zero.sum(0) == 1).all() and (is_zero.sum(1) == 1).all() else None


def read_coordinates(coordinates: object, metric: str | None) -> CityCoordinates:
    """Return `coordinates` with its metric and names. A data frame's columns are selected by their headings."""
    if metric is not None:
        metrics.check_metric(metric)
    values, axes = split_labels(coordinates)
    if len(axes) != 2:
        return CityCoordinates(LabeledArray(values, axes), metric or "euclidean")
    rows, header = axes
    roles = get_column_roles(header)
    text_columns = [column for column in range(len(header)) if is_text_column(values[:, column])]
    # Identifiers are not values. `read_csv` calls a saved index "Unnamed: 0".
    numeric_columns = [column for column in range(len(header)) if column not in text_columns]
    value_columns = [i for i in numeric_columns if roles[i] not in ("id", "name") and header[i] != "Unnamed: 0"]
    axis_columns = _find_named_axes(header, roles, text_columns, value_columns)
    is_geographic = axis_columns.keys() >= set(GEOGRAPHIC_AXES)
    is_cartesian = axis_columns.keys() >= {"x", "y"}
    if is_geographic and (metric in (None, *SPHERICAL_METRICS) or not is_cartesian):
        metric = metric or "great_circle"
        columns = [axis_columns[axis] for axis in GEOGRAPHIC_AXES][:: 1 if metric in SPHERICAL_METRICS else -1]
    else:
        if not is_cartesian:
            _check_unnamed_axes(header, roles, len(value_columns))
        named_columns = [axis_columns[axis] for axis in CARTESIAN_AXES if axis in axis_columns]
        columns = named_columns if is_cartesian else value_columns
        if metric in SPHERICAL_METRICS and not is_default_index(header):
            columns = _order_latitude_first(header, values, columns[:2] if is_cartesian else columns)
    # The text column with the most distinct values has the names, rather than a column such as the country.
    name_column = max(text_columns, key=lambda i: (len(set(as_labels(values[:, i]))), roles[i] == "name"), default=None)
    names = None if name_column is None else as_labels(values[:, name_column])
    if names and is_text_column(np.array(rows)) and len(set(rows)) >= len(set(names)):
        names = None  # the row labels are the names
    return CityCoordinates(LabeledArray(values[:, columns], (rows,)), metric or "euclidean", names)


def read_names(
    names: Iterable[object] | None, n: int, matrix: LabeledArray | None, cities: CityCoordinates | None
) -> Labels | None:
    """Return the validated `names` of `n` cities. If it is None, return the labels of `matrix` or of `cities`."""
    row_labels = (matrix and matrix.row_labels) or (cities and cities.points.row_labels) or None
    sources = [matrix and matrix.row_labels, cities and cities.names, cities and cities.points.row_labels]
    default_names = next((source for source in sources if source and not is_default_index(source)), None)
    if names is None:
        return default_names
    if isinstance(names, str) or not np.iterable(names):
        raise InputError(f"`names` must be a list with one name for each city, but is {names!r:.60}.")
    labeled = split_labels(names)
    labeled = labeled if row_labels else LabeledArray(labeled.values)
    labels.check_no_labels_or_mask("names", labeled.values)
    aligned = tuple(map(str, labels.align_rows("names", labeled, "the cities", row_labels)))
    if len(aligned) != n:
        raise InputError(f"`names` must have one name for each of the {n} cities, but has {len(aligned)}.")
    if default_names and aligned != default_names and sorted(aligned) == sorted(default_names):
        raise InputError("`names` lists the row labels in another order, which would swap cities. Omit `names`.")
    return aligned


def as_distance_matrix(distances: object) -> Float[AnyArray, "n n"]:
    """Return `distances` as a validated dense matrix, in which the absent entries of a sparse matrix are infinite."""
    matrix = as_real_array("distances", distances)
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or not matrix.size:
        raise InputError(
            f"`distances` must be a square matrix, but has shape {matrix.shape}. Entry [i, j] is the cost from city i "
            "to city j. For rows of coordinates, use TSP.from_coordinates."
        )
    if hasattr(distances, "tocoo"):
        is_stored = np.zeros(matrix.shape, bool)
        is_stored[distances.tocoo().coords] = True
        matrix[~is_stored] = np.inf
    if not is_traced(matrix) and not matrix.min() > -np.inf:
        entry = _describe_first_entry(matrix, np.isnan(matrix) | np.isneginf(matrix))
        raise InputError(f"`distances` must be finite or +inf, but has {entry}. Mark a missing edge with +inf.")
    return matrix


def as_coordinates(coordinates: object, metric: str) -> Float[AnyArray, "n axes"]:
    """Return `coordinates` as a matrix whose shape and range are valid for `metric`."""
    points = as_real_array("coordinates", coordinates)
    if points.ndim != 2 or not points.size:
        hint = "Pass [[x, y], [x, y], ...]."
        raise InputError(f"`coordinates` must have one row for each city, but has shape {points.shape}. {hint}")
    count = metrics.get_dimension_count(metric)
    if metric in (*TSPLIB_METRICS, *SPHERICAL_METRICS) and points.shape[1] != count:
        raise InputError(f"`coordinates` must have {count} columns for metric {metric}, but has shape {points.shape}.")
    if is_traced(points):
        return points
    if (is_invalid := ~np.isfinite(points)).any():
        entry = _describe_first_entry(points, is_invalid)
        raise InputError(f"`coordinates` must be finite, but has {entry}. Correct or remove that city.")
    if (magnitude := abs(points).max()) and not 1 / _MAX_COORDINATE <= magnitude <= _MAX_COORDINATE:
        raise InputError(
            f"The largest coordinate is {magnitude:.3g}, but must be between {1 / _MAX_COORDINATE:.0e} and "
            f"{_MAX_COORDINATE:.0e}. Rescale `coordinates`."
        )
    if metric == "great_circle" and (is_invalid := metrics.is_outside_geographic_range(points)).any():
        raise InputError(
            "`coordinates` must be degrees of latitude (within ±90) and longitude (within ±360) for metric "
            f"great_circle, but has {points[is_invalid.argmax()].tolist()} at row {is_invalid.argmax()}."
        )
    return points


def _describe_first_entry(array: AnyArray, mask: np.ndarray) -> str:
    """Return the value and the indices of the first entry of `array` at which `mask` is true, for an error message."""
    row, column = np.argwhere(mask)[0]
    value = float(array[row, column])
    return f"{'NaN' if np.isnan(value) else value} at row {row}, column {column}"


def _has_record_headings(header: Labels, values: np.ndarray) -> bool:
    """Return whether `header` names coordinates or edge endpoints. With a zero diagonal, it names cities instead."""
    roles = set(get_column_roles(header[:200]))
    is_matrix = values.shape[0] == values.shape[1] and all(entry == 0 for entry in values.diagonal())
    return not is_matrix and any(roles >= pair for pair in ({"x", "y"}, set(GEOGRAPHIC_AXES), {"from", "to"}))


def _find_named_axes(
    header: Labels, roles: list[str | None], text_columns: list[int], value_columns: list[int]
) -> dict[str, int]:
    """Return the column index of each coordinate axis that `header` names."""
    columns: dict[str, int] = {}
    for column, role in enumerate(roles):
        if role in GEOGRAPHIC_AXES + CARTESIAN_AXES and column not in text_columns:
            if role in columns:
                raise InputError(
                    f"Both {header[columns[role]]!r} and {header[column]!r} of `coordinates` could be the {role}. "
                    "Rename or drop one of those columns."
                )
            columns[role] = column
    geographic_axes = [axis for axis in GEOGRAPHIC_AXES if axis in columns]
    unassigned = [column for column in value_columns if column not in columns.values()]
    if len(geographic_axes) == len(unassigned) == 1:  # the other heading is misspelled, or in an unknown language
        columns["longitude" if "latitude" in columns else "latitude"] = unassigned[0]
    return columns


def _check_unnamed_axes(header: Labels, roles: list[str | None], value_column_count: int) -> None:
    """Raise an `InputError` unless the value columns must be coordinates: two, the only column, or unlabeled ones."""
    is_unambiguous = value_column_count == 2 or len(header) == 1 or (value_column_count and is_default_index(header))
    if not is_unambiguous or ("from" in roles and "to" in roles):
        raise InputError(
            f"The headings of `coordinates` ({', '.join(header[:6])}) do not say which columns are the coordinates. "
            "Name them x and y, and z if there is one, or lat and lon; or select them and pass .to_numpy()."
        )


def _order_latitude_first(header: Labels, values: np.ndarray, columns: list[int]) -> list[int]:
    """Return two `columns` as (latitude, longitude), where the longitude is the one that exceeds ±90°."""
    exceeds_90 = (abs(as_real_array("coordinates", values[:, columns])) > 90).any(0)
    if not exceeds_90.any():
        raise InputError(
            f"Each of the columns {', '.join(header[column] for column in columns)} of `coordinates` could be the "
            "latitude, since they stay within ±90. Name them lat and lon."
        )
    return columns[::-1] if exceeds_90[0] else columns

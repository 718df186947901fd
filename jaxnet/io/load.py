"""`load`: select the reader for a path or a built-in name."""

import contextlib
import gzip
import os
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, overload

import numpy as np
from jaxtyping import PyTree

from jaxnet.core.problem import Problem
from jaxnet.io.formats import numpy_files, qaplib, tsplib
from jaxnet.io.formats.graphs import gset
from jaxnet.io.formats.graphs.reader import parse_marked_file, parse_unmarked_file
from jaxnet.io.formats.options import PROBLEM_TYPES, LoadOptions
from jaxnet.io.limits import MAX_FILE_BYTES, check_file_size
from jaxnet.io.serialization import saved_files
from jaxnet.io.tables import reader
from jaxnet.io.tables.city_rows import GEOGRAPHIC_LAYOUTS, find_latitude_longitude_order
from jaxnet.io.tables.sources import check_no_sheet, extract_text
from jaxnet.problems.binary.graph_coloring import GraphColoring
from jaxnet.problems.binary.independent_set import IndependentSet
from jaxnet.problems.binary.maxsat import MaxSAT
from jaxnet.problems.qap import QAP, UncheckedAssignment, orient_solution
from jaxnet.problems.spin.problem import QUBO, Ising, MaxCut, SpinProblem
from jaxnet.problems.tsp.city_sets import CITY_SETS, build_city_set
from jaxnet.problems.tsp.metrics import SPHERICAL_METRICS, convert_geo_to_degrees
from jaxnet.problems.tsp.problem import TSP
from jaxnet.validation import InputError, raise_unknown_name

type _Source = str | os.PathLike[str]
type _Content = Problem | np.ndarray  # a data file holds a problem or a solution

_METRIC_LABELS = {"euclidean": "Euclidean", "manhattan": "Manhattan", "great_circle": "great-circle km"}


# `PyTree` stands for a solution or a saved value.
@overload
def load(source: Literal["cities8", "hopfield10", "cities20", "hopfield30"], *, metric: str | None = ...) -> TSP: ...
@overload
def load(
    source: _Source,
    *,
    kind: Literal["tsp"],
    metric: str | None = ...,
    layout: str | None = ...,
    sheet: str | None = ...,
) -> TSP | PyTree: ...
@overload
def load(source: _Source, *, kind: Literal["maxcut"], layout: str | None = ..., sheet: str | None = ...) -> MaxCut: ...
@overload
def load(
    source: _Source, *, kind: Literal["independent_set"], layout: str | None = ..., sheet: str | None = ...
) -> IndependentSet: ...
@overload
def load(
    source: _Source,
    *,
    kind: Literal["coloring"],
    color_count: int = ...,
    layout: str | None = ...,
    sheet: str | None = ...,
) -> GraphColoring: ...
@overload
def load(
    source: _Source,
    *,
    kind: Literal["qubo"],
    maximize: bool | None = ...,
    instance: int | None = ...,
    layout: str | None = ...,
    sheet: str | None = ...,
) -> QUBO: ...
@overload
def load(
    source: _Source,
    *,
    kind: Literal["ising"],
    maximize: bool | None = ...,
    layout: str | None = ...,
    sheet: str | None = ...,
) -> Ising: ...
@overload
def load(source: _Source, *, kind: Literal["maxsat"]) -> MaxSAT: ...
@overload
def load(source: _Source, *, kind: Literal["qap"], sheet: str | None = ...) -> QAP | PyTree: ...
@overload
def load(
    source: _Source,
    *,
    kind: str | None = ...,
    maximize: bool | None = ...,
    metric: str | None = ...,
    layout: str | None = ...,
    sheet: str | None = ...,
    color_count: int | None = ...,
    instance: int | None = ...,
    using: Sequence[object] = ...,
) -> PyTree: ...
def load(
    source: str | os.PathLike[str],
    *,
    kind: str | None = None,
    maximize: bool | None = None,
    metric: str | None = None,
    layout: str | None = None,
    sheet: str | None = None,
    color_count: int | None = None,
    instance: int | None = None,
    using: Sequence[object] = (),
) -> PyTree:
    """Read a problem, a solution, a study directory or a file written by `save`, or create a built-in city set.

    The format is detected from the content, which may be compressed with gzip: a table of coordinates, a matrix or
    edges; a NumPy array; or a TSPLIB, QAPLIB, Gset, Beasley, OR-Library, DIMACS, Matrix Market, NetworkX, qbsolv or
    dimod COO file. Ambiguous content raises an `InputError`.

    Args:
        source: A path, or one of the city sets `"cities8"`, `"hopfield10"`, `"cities20"` and `"hopfield30"`. A file
            of the same name takes precedence over a city set.
        kind: The problem type, if the file does not determine it: `"tsp"`, `"qap"`, `"maxcut"`, `"independent_set"`,
            `"coloring"`, `"qubo"`, `"ising"` or `"maxsat"`. A saved file must hold a problem of this type.
        maximize: Whether a QUBO or an Ising model is maximized. By default, only an OR-Library problem is.
        metric: The distance between coordinates: `"euclidean"`, `"manhattan"`, `"maximum"`, `"great_circle"` (in
            kilometers) or a TSPLIB type.
        layout: The structure of a table, if its content does not determine it: `"coordinates"`, `"lat-lon"`,
            `"lon-lat"`, `"matrix"`, `"edges"`, `"one-way"` (directed edges) or `"gset"` (edges below their counts).
        sheet: The name of the sheet to read from an xlsx workbook in which several sheets have data.
        color_count: The number of colors, which implies `kind="coloring"`.
        instance: The number, from 1, of the problem to read from an OR-Library file that has several.
        using: User-defined classes and functions that a saved file names, and that are not in an imported module.

    Returns:
        A problem, whose `reading` describes in one line how the file was parsed; a 0-based array for a solution
            file; the saved value for a file written by `save`; or, for a study directory, the `Table` of the rows
            computed so far, even if the study is unfinished.
    """
    options = LoadOptions(kind, maximize, metric, layout, sheet, color_count, instance).validate()
    if not isinstance(source, str | os.PathLike):
        actual = type(source).__name__
        raise InputError(f"`source` must be a path or a name, but has type {actual}. For an array, use jn.TSP(array).")
    path = Path(source).expanduser()
    # A script may name its output directory after the built-in city set that it studies.
    is_study = False
    if source not in CITY_SETS and path.is_dir():
        from jaxnet.studies import checkpoint  # slow to import

        is_study = checkpoint.is_study_directory(path)
    if not (is_study or saved_files.is_saved_file(path)):
        return _read_source(source, options)
    check_no_sheet(sheet)
    options.check_no_instance()
    if maximize or metric or layout:
        raise InputError(f"`maximize`, `metric` and `layout` must be omitted for {path}, which jaxnet saved.")
    value = checkpoint.load_table(path) if is_study else saved_files.load_value(path, using)
    _check_saved_value(value, path, options)
    return value


def _check_saved_value(value: object, path: Path, options: LoadOptions) -> None:
    """Raise an `InputError` if the `value` that was saved at `path` contradicts `options`."""
    if options.kind and not isinstance(value, PROBLEM_TYPES[options.kind]):
        raise InputError(f"{path} holds a saved {type(value).__name__}, but `kind` is {options.kind!r}. Omit `kind`.")
    if isinstance(value, GraphColoring) and options.color_count not in (None, value.color_count):
        raise InputError(f"{path} has {value.color_count} colors, but `color_count` is {options.color_count}. Omit it.")


def _read_source(source: _Source, options: LoadOptions) -> _Content:
    """Return the built-in city set named `source`, or else the problem or solution in the data file at `source`."""
    path, kind, metric, layout = Path(source).expanduser(), options.kind, options.metric, options.layout
    if str(source) in CITY_SETS and not path.is_file() and kind in (None, "tsp"):
        check_no_sheet(options.sheet)
        options.check_no_instance()
        content, encoding = _override_metric(build_city_set(str(source)).with_reading("built in"), metric, layout), None
    elif str(source) in CITY_SETS and not path.exists():
        raise InputError(f"The built-in city set '{source}' is a TSP, but `kind` is {kind!r}. Omit `kind`.")
    elif not path.exists() and not path.suffix and len(path.parts) == 1:
        raise_unknown_name("file or city set", str(source), CITY_SETS)
    else:
        try:
            content, encoding = _parse_file(path, options)
            if isinstance(content, UncheckedAssignment) and isinstance(problem := _load_sibling_qap(path), QAP):
                content = orient_solution(problem, content)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
    if options.maximize and not (isinstance(content, Problem) and content.sign < 0):
        raise InputError(f"`maximize` must be omitted except for a QUBO or an Ising model, but is {options.maximize}.")
    if metric and not (isinstance(content, TSP) and content.metric == metric):
        raise InputError(f"`metric` must be omitted, since {path} has no coordinates to measure, but is {metric!r}.")
    return content.with_reading(_format_reading(content, encoding)) if isinstance(content, Problem) else content


def _parse_file(path: Path, options: LoadOptions) -> tuple[_Content, str]:
    """Detect the format of the data file at `path`, and return its parsed content and the name of its encoding."""
    data = _read_bytes(path)
    path = path.with_suffix("") if path.suffix.lower() == ".gz" else path
    name, suffix = path.stem, path.suffix.lower()
    if numpy_files.is_numpy_file(data):
        check_no_sheet(options.sheet)
        options.check_no_instance()
        return numpy_files.parse_file(data, name, options), "NumPy"
    text, encoding = extract_text(data, options.sheet)
    return _parse_text(text, name, suffix, options), encoding


def _parse_text(text: str, name: str, suffix: str, options: LoadOptions) -> _Content:
    """Detect the format of `text`, and return the problem or the solution in it."""
    kind, metric, layout = options.kind, options.metric, options.layout
    is_kind_unknown = not (kind or metric or layout)
    if kind in (None, "tsp") and tsplib.is_tsplib_file(text, suffix):
        options.check_no_instance()
        return _override_metric(tsplib.parse_file(text, name), metric, layout)
    if (problem := parse_marked_file(text, name, options)) is not None:
        return problem
    if kind == "qap" or (is_kind_unknown and qaplib.is_qaplib_file(text, suffix)):
        return qaplib.parse_file(text, name, suffix)
    if kind not in (None, "tsp"):
        return parse_unmarked_file(text, name, suffix, options)
    if is_kind_unknown and gset.is_gset_file(text):
        return gset.parse_file(text, name, options)
    return reader.parse_file(text, name, suffix, metric, layout)


def _load_sibling_qap(solution_path: Path) -> _Content | None:
    """Return the QAP in the .dat file that has the same stem as `solution_path`, or None if there is none."""
    for path in qaplib.list_problem_paths(solution_path):
        with contextlib.suppress(InputError, OSError):  # a .dat file may have any format
            return _parse_file(path, LoadOptions(kind="qap"))[0]
    return None


def _read_bytes(path: Path) -> bytes:
    """Return the content of `path`, decompressed if it is a gzip file, and check it against `MAX_FILE_BYTES`."""
    check_file_size(path.stat().st_size)
    with path.open("rb") as file:
        try:
            stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
            data = stream.read(MAX_FILE_BYTES + 1)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise InputError(f"The gzip file is corrupt or truncated ({error}).") from None
    check_file_size(len(data))  # `st_size` is not the content size of a pipe or a compressed file
    return data


def _override_metric(content: _Content, metric: str | None, layout: str | None) -> _Content:
    """Replace the metric of a TSP by `metric`, or by the one that `layout` implies. Return other content unchanged."""
    metric = metric or ("great_circle" if layout in GEOGRAPHIC_LAYOUTS else None)
    if not isinstance(content, TSP) or content.metric is None or metric in (None, content.metric):
        return content
    points = np.asarray(content.coordinates)
    if content.metric == "GEO" and metric == "great_circle":
        points = convert_geo_to_degrees(np, points)
    elif metric in SPHERICAL_METRICS:
        points = points[:, find_latitude_longitude_order(points, layout)]
    return TSP.from_coordinates(points, metric, content.name).with_reading(str(content.reading))


def _format_reading(problem: Problem, encoding: str | None) -> str:
    """Return the final `reading`: the size, `encoding`, the parser's notes, and the metric, symmetry or sense.

    Every part of a `reading` enters the digest of a study's problems, so rewording one invalidates checkpoints.
    """
    size, details = f"size {problem.n:,}", None
    if isinstance(problem, SpinProblem):
        size, details = f"{problem.n:,} variables", "maximised" if problem.maximize else "minimised"
    if isinstance(problem, MaxSAT | IndependentSet | GraphColoring):
        size = f"{problem.n:,} {'variables' if isinstance(problem, MaxSAT) else 'vertices'}"
    if isinstance(problem, TSP):
        size = f"{problem.n:,} {'city' if problem.n == 1 else 'cities'}"
        details = _METRIC_LABELS.get(problem.metric or "", problem.metric)
        if problem.matrix is not None:
            details = "symmetric" if problem.symmetric else "asymmetric"
            if missing_count := np.isinf(np.asarray(problem.matrix)).sum():
                details += f", with no road for {missing_count:,} of {problem.n * (problem.n - 1):,} legs"
    return "; ".join(filter(None, [size, encoding, problem.reading, details]))

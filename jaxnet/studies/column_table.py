"""The base class of tables: access to columns and rows, printing, and export."""

import abc
import csv
import io
import itertools
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from jaxnet.formatting import escape_control_characters
from jaxnet.io import atomic
from jaxnet.studies.columns import describe_column, get_interval_names, is_fraction
from jaxnet.studies.latex import format_latex_cell, format_tabular
from jaxnet.studies.text import align_columns, as_csv_cells, format_cell
from jaxnet.validation import InputError, check_choice

if TYPE_CHECKING:
    from pandas import DataFrame
else:
    DataFrame = object  # pandas is an optional dependency

_MAX_REPR_ROWS = 60


class ColumnTable(abc.ABC):
    """A table whose `columns` are the labels that identify a row, followed by statistics."""

    _FIRST_STATISTIC: ClassVar[str]
    _PRINTED_STATISTICS: ClassVar[tuple[str, ...]]
    _LATEX_STATISTICS: ClassVar[tuple[str, ...]]

    columns: dict[str, np.ndarray]

    @property
    @abc.abstractmethod
    def notes(self) -> list[str]:
        """The sentences that qualify the numbers. They follow the printed table and its LaTeX."""

    def __len__(self) -> int:
        return len(self.columns["network"])

    def __getitem__(self, column: str) -> np.ndarray:
        check_choice("column", column, self.columns)
        return self.columns[column]

    def __iter__(self) -> Iterator[dict[str, str | float]]:
        for values in zip(*(column.tolist() for column in self.columns.values()), strict=True):
            yield dict(zip(self.columns, values, strict=True))

    @property
    def labels(self) -> list[str]:
        """The names of the columns that identify a row, such as network, problem, grid parameters and repeat."""
        return list(itertools.takewhile(lambda name: name != self._FIRST_STATISTIC, self.columns))

    def to_csv(self, path: str | os.PathLike[str] | None = None, *, overwrite: bool = False) -> str:
        """Return CSV text with empty cells for NaN. Also write it to `path`, replacing a file only if `overwrite`."""
        text = io.StringIO()
        rows = zip(*map(as_csv_cells, self.columns.values()), strict=True)
        csv.writer(text).writerows([as_csv_cells(np.array(list(self.columns))), *rows])
        return _write_text(path, text.getvalue(), overwrite)

    def to_latex(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        columns: Sequence[str] | Mapping[str, str] | None = None,
        formats: Mapping[str, str] | None = None,
        intervals: bool = True,
        overwrite: bool = False,
    ) -> str:
        """Return a LaTeX `tabular` that needs the package booktabs. All text is escaped, and `notes` follow the rows.

        Args:
            path: A file to which the text is also written.
            columns: The names of the columns, or a dict from each name to its header. The default is the labels and
                the main statistics.
            formats: Python format specifications by column name, such as `{"mean_gap": ".1%"}`.
            intervals: Whether a value is followed by its 95% interval, if it has one.
            overwrite: Whether to replace an existing file whose contents differ.
        """
        headers, specs = self._as_headers(columns), self._as_formats(formats or {})
        cells, has_intervals = [], False
        for name in headers:
            has_bounds = intervals and name not in self.labels and set(get_interval_names(name)) <= self.columns.keys()
            bounds = [self[bound].tolist() for bound in get_interval_names(name) if has_bounds]
            rows = zip(self[name].tolist(), *bounds, strict=True)
            cells.append([format_latex_cell(value, specs[name], interval) for value, *interval in rows])
            has_intervals |= has_bounds
        notes = ["Brackets hold 95% confidence intervals."] * has_intervals + self.notes
        alignments = "".join("l" if self[name].dtype.kind == "U" else "r" for name in headers)
        text = format_tabular(list(headers.values()), alignments, list(zip(*cells, strict=True)), notes)
        return _write_text(path, text, overwrite)

    def to_pandas(self) -> DataFrame:
        """Return the columns as a `pandas.DataFrame`. This requires pandas."""
        try:
            import pandas
        except ImportError:
            raise ImportError("`to_pandas` needs pandas: pip install pandas. `to_csv` and `columns` do not.") from None
        return pandas.DataFrame(self.columns)

    def __repr__(self) -> str:
        names = self._list_columns(self._PRINTED_STATISTICS)
        cells = [
            [format_cell(x, self._get_format(name)) for x in self[name][:_MAX_REPR_ROWS].tolist()] for name in names
        ]
        lines = align_columns([names, *zip(*cells, strict=True)])
        lines += [f"... and {len(self) - _MAX_REPR_ROWS:,} more rows"] * (len(self) > _MAX_REPR_ROWS)
        return "\n".join([*lines, *map(escape_control_characters, self.notes)])

    def _list_columns(self, statistics: Sequence[str]) -> list[str]:
        return [*self.labels, *(name for name in statistics if name in self.columns)]

    def _get_format(self, name: str) -> str:
        """Return the default format specification of the column `name`."""
        kind = self[name].dtype.kind
        if name in self.labels or kind not in "iuf":
            return "g" if kind == "f" else ""
        if kind != "f":
            return ","
        if is_fraction(name):
            return "z.2%" if "_gap" in name else ".1%"
        if name.endswith(("best", "reference")):
            return ".9g"
        return ".6g" if "mean" in name or name.endswith(("_step", "_steps")) else ".3g"

    def _as_headers(self, columns: Sequence[str] | Mapping[str, str] | None) -> dict[str, str]:
        """Validate the argument `columns`, and return the header of each column."""
        if columns is None:
            columns = self._list_columns(self._LATEX_STATISTICS)
        if isinstance(columns, str) or not isinstance(columns, Collection) or not len(columns):
            raise InputError(f"`columns` must be a nonempty list or dict of column names, but is {columns!r:.80}.")
        for name in columns:
            check_choice("column", name, self.columns)
        if isinstance(columns, Mapping):
            return {name: str(header) for name, header in columns.items()}
        parameters = set(self.labels) - {"problem_size"}
        return {name: name if name in parameters else describe_column(name) for name in columns}

    def _as_formats(self, formats: Mapping[str, str]) -> dict[str, str]:
        """Validate the argument `formats`, and return the format specification of every column."""
        if not isinstance(formats, Mapping):
            raise InputError(f"`formats` must be a dict by column name, but is {formats!r:.80}.")
        for name, spec in formats.items():
            values = self[name][:1].tolist()
            try:
                format(values[0], spec)
            except TypeError, ValueError:
                expected = "a format specification for its values, such as '.3g'"
                raise InputError(f"`formats[{name!r}]` must be {expected}, but is {spec!r}.") from None
        return {name: formats.get(name, self._get_format(name)) for name in self.columns}


def _write_text(path: str | os.PathLike[str] | None, text: str, overwrite: bool) -> str:
    """Write `text` to `path` unless that is None, and return `text`."""
    if path is not None:
        atomic.write_bytes(path, text.encode(), overwrite)
    return text

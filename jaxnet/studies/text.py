"""The text of tables, for a terminal and for a CSV file."""

import math
from collections.abc import Sequence

import numpy as np

from jaxnet.formatting import escape_control_characters


def align_columns(rows: Sequence[Sequence[str]]) -> list[str]:
    """Return a line for each of `rows`, with its cells escaped and padded to the width of their column."""
    cells = [list(map(escape_control_characters, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in cells]


def format_cell(value: str | float, spec: str) -> str:
    return "-" if isinstance(value, float) and math.isnan(value) else format(value, spec)


def as_csv_cells(column: np.ndarray) -> list[str | float]:
    """Convert NaN to "", and prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    cells = column.tolist()
    if column.dtype.kind == "U":
        return [
            "'" * text.lstrip().startswith(("=", "+", "-", "@")) + escape_control_characters(text) for text in cells
        ]
    return ["" if math.isnan(number) else number for number in cells]

"""Detect the separator of delimited text, and split its lines into cells."""

import contextlib
import csv
import itertools
import re

import numpy as np

from jaxnet.io.limits import check_cell_count
from jaxnet.io.tables.point_cells import parse_point
from jaxnet.io.tables.records import raise_unclosed_quote
from jaxnet.io.text import StringMatrix, is_number
from jaxnet.validation import InputError

SEPARATOR_NAMES = {"\t": "tabs", ";": "semicolons", "|": "bars", ",": "commas", " ": "spaces"}


def detect_separator(lines: list[str]) -> str:
    """Return the separator that maximizes the number of digits in numbers and points, for a sample of `lines`."""
    sample = [line[:300] for line in lines[:: len(lines) // 40 + 1]]
    if 2 * sum(line.startswith("| ") for line in sample) > len(sample):  # a Markdown table, whose cells are padded
        return "|"

    def count_parsed_digits(separator: str) -> tuple[int, bool, int]:
        sample_lines = map(_remove_tab_separated_names, sample) if separator == " " else sample
        rows = [list(filter(None, try_split_line(line, separator))) for line in sample_lines]
        cells = [cell for row in rows if len(row) > 1 for cell in row]
        numbers = [cell for cell in cells if is_complete_number(cell) and not (separator == "," and " " in cell)]
        pairs = [pair for row in rows if len(row) > 1 for pair in itertools.pairwise(["", *row])]
        points = [cell for previous, cell in pairs if _is_complete_point(cell, previous, separator)]
        points += [row[0] for row in rows if len(row) == 1 and (point := parse_point(row[0])) and point.layout]
        number_digits, point_digits = (sum(map(str.isdigit, "".join(group))) for group in (numbers, points))
        # A tie favors separate numbers, unless the points have one heading or hemisphere letters.
        has_header = bool(points) and len(rows[0]) == len(rows[-1]) > 1 and not re.search(r"\d", sample[0])
        prefers_points = has_header or any(re.search("[NS]", point) for point in points)
        return number_digits + point_digits, prefers_points, number_digits

    return max(SEPARATOR_NAMES, key=count_parsed_digits)


def _remove_tab_separated_names(line: str) -> str:
    """Remove tab-separated names such as "Gate 7" from a data row, so that their digits do not count as values."""
    cells = line.split("\t")
    names = {cell for cell in cells if re.search(r"[^\W\d_]", cell) and not re.search(r"\d[.,]\d|\d\s+\d", cell)}
    other_cells = [cell for cell in cells if cell not in names or is_complete_number(cell)]
    is_data_row = sum(map(is_complete_number, other_cells)) >= 2 or len(cells) > 2
    return "\t".join(other_cells) if is_data_row else line


def is_complete_number(cell: str) -> bool:
    """Return whether `cell` is a number without a trailing comma, which would indicate a wrong separator."""
    return not cell.endswith(",") and is_number(cell)


def _is_complete_point(cell: str, previous_cell: str, separator: str) -> bool:
    """Return whether `cell` is a point, and not the result of splitting "1,5;2,5" at its decimal commas."""
    is_fragment = separator == "," and previous_cell[-1:].isdigit() and re.fullmatch(r"\d+[;\s]+-?\d+", cell)
    return not is_fragment and not is_number(cell) and parse_point(cell) is not None


def try_split_line(line: str, separator: str) -> list[str]:
    """Return the cells of `line`. An unclosed quote ends with the line, which may be the start of a record."""
    for closing_quote in ("", '"'):
        with contextlib.suppress(InputError):
            return split_lines([line + closing_quote], separator, np.ones(1))[0].tolist()
    return []


def split_lines(lines: list[str], separator: str, line_numbers: np.ndarray) -> StringMatrix:
    """Return the stripped cells of `lines`, padded with "". They are split as one flat list, which is faster."""
    if separator == " ":
        lines = [" ".join(line.rstrip(",; \t").split()) for line in lines]
    text = separator.join(lines)
    check_cell_count(text.count(separator))
    if '"' in text:
        flat_cells, row_lengths = _split_quoted_lines(lines, separator, line_numbers)
    else:
        flat_cells, row_lengths = text.split(separator), [line.count(separator) + 1 for line in lines]
    check_cell_count(len(lines) * max(row_lengths))
    cells = np.full((len(lines), max(*row_lengths, 1)), "", object)
    is_in_row = np.arange(cells.shape[1]) < np.array(row_lengths)[:, None]
    cells[is_in_row] = np.fromiter(map(str.strip, flat_cells), object, len(flat_cells))
    is_ragged = separator == "\t" and len(set(row_lengths[1:] if len(lines) > 2 else row_lengths)) > 1
    return _remove_alignment_tabs(cells) if is_ragged else cells


def _split_quoted_lines(lines: list[str], separator: str, line_numbers: np.ndarray) -> tuple[list[str], list[int]]:
    """Split `lines` with the `csv` module, and return a flat list of all cells and the length of each row."""
    # An unclosed quote consumes the next line. The extra line makes that detectable in the last row too.
    reader = csv.reader([*lines, ""], delimiter=separator, skipinitialspace=True)
    flat_cells: list[str] = []
    row_lengths: list[int] = []
    with contextlib.suppress(csv.Error):
        for row in itertools.islice(reader, len(lines)):
            if reader.line_num > len(row_lengths) + 1:
                break
            flat_cells += row
            row_lengths.append(len(row))
    if len(row_lengths) < len(lines):
        raise_unclosed_quote(line_numbers[len(row_lengths)])
    if any("\r" in line for line in lines):  # a workbook's line breaks are CR, so that line numbers remain row numbers
        flat_cells = [cell.replace("\r", "\n") for cell in flat_cells]
    return flat_cells, row_lengths


def _remove_alignment_tabs(cells: StringMatrix) -> StringMatrix:
    """Move blank cells to the end of each row if all rows have equally many values, since the tabs only align them."""
    is_blank = cells == ""
    value_counts = (~is_blank[int(len(cells) > 2) :]).sum(1)  # without the first row, which may be a header
    # The rows of a matrix with an empty diagonal also have equally many values.
    is_matrix = cells.shape[1] >= len(cells) - 1 and any(is_blank[1:].diagonal(offset).all() for offset in (0, 1, 2))
    if is_matrix or np.ptp(value_counts):
        return cells
    return np.take_along_axis(cells, np.argsort(is_blank, 1, kind="stable"), 1)

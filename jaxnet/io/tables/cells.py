"""A table of cells, and its construction from delimited text."""

import contextlib
import dataclasses
import functools
import re

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from jaxnet.io.tables.comments import NUMBERED_NAME, find_comments
from jaxnet.io.tables.records import join_multiline_records
from jaxnet.io.tables.separators import SEPARATOR_NAMES, detect_separator, split_lines, try_split_line
from jaxnet.io.text import COMMENT_PREFIXES, SHEET_TERMINATOR, infer_thousands_separator, parse_number
from jaxnet.validation import InputError

type _Selection = slice | list[int]

BLANK, NUMBER, MISSING, TEXT = range(4)  # the kinds of cell; a MISSING cell holds one of `_MISSING_MARKERS`

_MISSING_MARKERS = {"-", "--", "–", "—", "∞", "x", "*", "?", "/", "\\", "na", "n/a", "#n/a", "nan", "none", "null"}
# An empty row, a horizontal rule or an end marker.
_IGNORED_LINE = re.compile(r'[\s,;|"]*+|[\s|:+]*+[-=_]{3}[-=_\s|:+]*+|(?:EOF|END)[\s,;]*+')
# The line below the header of a Markdown table. A cell can be one dash, which is otherwise a missing value.
_MARKDOWN_RULE = re.compile(r"\A((?:(?!\|).*+\n)*+\|.*+\n)(?:\|[ :]*+-++[ :]*+)++\| *+$", re.MULTILINE)
_EXCEL_SEPARATOR_LINE = re.compile(r'"?sep=([^"])"?[\s,;]*', re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class CellTable:
    """Rows of cells, padded to equal length. Indexing selects rows, or rows and columns."""

    cells: Shaped[np.ndarray, "rows columns"]
    numbers: Float[np.ndarray, "rows columns"]  # NaN where the cell is not a number
    kinds: Int[np.ndarray, "rows columns"]  # BLANK, NUMBER, MISSING or TEXT
    line_numbers: Int[np.ndarray, " rows"]
    separator: str = ""  # empty if the table comes from an array
    header: tuple[str, ...] = ()  # its length may differ from `column_count`

    @classmethod
    def from_array(cls, numbers: Float[np.ndarray, "rows columns"]) -> CellTable:
        return cls(numbers, numbers, np.where(np.isnan(numbers), BLANK, NUMBER), np.arange(len(numbers)) + 1)

    def __len__(self) -> int:
        return len(self.line_numbers)

    def __getitem__(self, index: _Selection | tuple[_Selection, _Selection]) -> CellTable:
        rows, columns = index if isinstance(index, tuple) else (index, slice(None))
        cells, numbers, kinds = (array[rows][:, columns] for array in (self.cells, self.numbers, self.kinds))
        return CellTable(cells, numbers, kinds, self.line_numbers[rows], self.separator, self.header)

    @property
    def column_count(self) -> int:
        return self.kinds.shape[1]

    @functools.cached_property
    def numeric_columns(self) -> list[int]:
        """The columns with a majority of numbers, so that a typo is an error but a town named "1770" is a name."""
        number_counts, text_counts = ((self.kinds == kind).sum(0) for kind in (NUMBER, TEXT))
        return np.flatnonzero((number_counts > 0) & (number_counts >= text_counts)).tolist()

    @functools.cached_property
    def text_columns(self) -> list[int]:
        """The columns that contain text and are not among `numeric_columns`."""
        return sorted(set(np.flatnonzero((self.kinds == TEXT).any(0)).tolist()) - set(self.numeric_columns))

    def get_strings(self, column: int) -> list[str]:
        cells = self.cells[:, column].tolist()
        return cells if self.separator else list(map(str, cells))

    def get_finite_numbers(self, columns: list[int]) -> Float[np.ndarray, "rows selected_columns"]:
        """Return the numbers in `columns`. Raise an `InputError` for the first cell that is not a finite number."""
        numbers = self.numbers[:, columns]
        if cell := self[:, columns].describe_first_cell(~np.isfinite(numbers)):
            raise InputError(f"Expected a finite number instead of {cell}.")
        return numbers

    def describe_cell(self, row: int, column: int) -> str:
        """Return the content and the line number of a cell for an error message, as in "'8O' on line 4"."""
        content = (
            "the empty cell"
            if self.kinds[row, column] == BLANK or self.cells[row, column] == ""
            else repr(str(self.cells[row, column])[:40])
        )
        return f"{content} on line {self.line_numbers[row]}"

    def describe_first_cell(self, mask: Bool[np.ndarray, "rows columns"]) -> str | None:
        """Return `describe_cell` of the first cell where `mask` is true, or None if there is none."""
        return self.describe_cell(*np.argwhere(mask)[0]) if mask.any() else None


def split_text(text: str, separator: str | None = None) -> tuple[CellTable, list[str], int, int]:
    """Split `text` into cells and parse their numbers, skipping comments and lines without data.

    Return the table, including any titles and header; notes on the separator and the number format, for `reading`;
    the number of comment lines; and the number of those that have the shape of a data row.
    """
    if re.search(r"^ *[(\[{]+ *[-+.\d]+[, ]", text[:4096], re.MULTILINE):  # list or tuple literals from source code
        text = re.sub(r"[][(){}]", "", text)
    text = _MARKDOWN_RULE.sub(r"\1", text) if "|" in text else text
    lines = text.replace("，", ",").split("\n")
    indices = [i for i, line in enumerate(lines) if line[-1:].isdigit() or not _IGNORED_LINE.fullmatch(line)]
    declaration = _EXCEL_SEPARATOR_LINE.fullmatch(lines[indices[0]]) if indices else None
    indices = indices[1:] if declaration else indices
    is_sheet = text.endswith(SHEET_TERMINATOR)
    indentation = " " if is_sheet else None  # in a sheet, a leading tab is an empty cell
    has_prefixes = any(prefix in text for prefix in COMMENT_PREFIXES)
    prefixed = (
        {i for i in indices if lines[i].lstrip(indentation).startswith(COMMENT_PREFIXES)} if has_prefixes else set()
    )
    candidates = [i for i in indices if i not in prefixed or NUMBERED_NAME.match(lines[i])]
    if is_sheet:
        separator = "\t"
    elif declaration or not separator:
        separator = declaration[1] if declaration else detect_separator([lines[i] for i in candidates])
    if '"' in text:
        # A record can start with a line of separators and a quote, if its quoted cell starts with a line break.
        blank_starts = [i for i, line in enumerate(lines) if line.endswith('"') and _IGNORED_LINE.fullmatch(line)]
        lines = join_multiline_records(lines, sorted(candidates + blank_starts), separator)
        indices = sorted([i for i in indices if lines[i]] + [i for i in blank_starts if "\n" in lines[i]])
        prefixed.intersection_update(indices)
    comments, commented_row_count = find_comments(lines, indices, prefixed, separator) if prefixed else (set(), 0)
    if not (indices := [i for i in indices if i not in comments] if comments else indices):
        raise InputError("The file contains no data.")
    line_numbers = np.array(indices) + 1
    cells = split_lines([lines[i] for i in indices], separator, line_numbers)
    thousands_separator = infer_thousands_separator(cells, separator, line_numbers)
    # The last comment above the table may be its header: NumPy writes it so, and "#" often heads an index column.
    lines_above = map(str.strip, reversed(lines[: indices[0]]))
    last_comment = next((line for line in lines_above if line.startswith(COMMENT_PREFIXES)), "")
    header = tuple(try_split_line(last_comment.lstrip("#%/ "), separator))
    table = CellTable(cells, *_parse_cells(cells, thousands_separator), line_numbers, separator, header)
    separator_name = SEPARATOR_NAMES.get(separator, repr(separator))
    notes = [] if is_sheet else [f"separated by {separator_name}"]
    sample = table[:: len(table) // 40 + 1, :40]
    if any("," in cell for cell in sample.cells[sample.kinds == NUMBER]):
        notes.append("commas between thousands" if thousands_separator == "," else "decimal commas")
    return table, notes, len(comments), commented_row_count


def _parse_cells(cells: np.ndarray, thousands_separator: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the `numbers` and the `kinds` of a `CellTable` for the strings in `cells`."""
    numbers, kinds = np.full(cells.shape, np.nan), np.full(cells.shape, BLANK, np.int8)
    is_filled = cells.astype(bool)
    kinds[is_filled] = NUMBER
    # Parse column by column, or row by row in a wide table, so that one text cell sends few cells to the slow path.
    arrays = (cells, is_filled, numbers) if cells.shape[1] > 50 else (cells.T, is_filled.T, numbers.T)
    for strings, mask, output in zip(*arrays, strict=True):
        output[mask] = _parse_numbers(strings[mask].tolist(), thousands_separator)
    is_text = is_filled & np.isnan(numbers)
    texts = cells[is_text].tolist()
    markers = {text for text in set(texts) if text.lower() in _MISSING_MARKERS}
    kinds[is_text] = np.where(np.fromiter(map(markers.__contains__, texts), bool), MISSING, TEXT) if markers else TEXT
    return numbers, kinds


def _parse_numbers(cells: list[str], thousands_separator: str) -> list[float]:
    """Apply `parse_number` to `cells`. The inner cells, which are rarely labels, take a fast path through `float`."""
    if len(cells) > 8:
        inner_text = "".join(inner_cells := cells[4:-4])
        if "_" not in inner_text and not (thousands_separator and thousands_separator in inner_text):
            with contextlib.suppress(ValueError):
                inner = list(
                    map(float, [cell.replace(",", ".") for cell in inner_cells] if "," in inner_text else inner_cells)
                )
                outer = _parse_numbers(cells[:4] + cells[-4:], thousands_separator)
                return outer[:4] + inner + outer[4:]
    numbers_by_cell = {cell: parse_number(cell, thousands_separator) for cell in set(cells)}
    return list(map(numbers_by_cell.__getitem__, cells))

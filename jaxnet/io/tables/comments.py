"""Classify the lines of a table that start with a comment prefix as comments or as data."""

import re
from collections.abc import Sequence

from jaxnet.io.tables.separators import is_complete_number, try_split_line
from jaxnet.io.text import is_number

# "#" and a digit that does not start a date, or a spreadsheet's error value such as #N/A or #REF!.
NUMBERED_NAME = re.compile(r"\s*#(?:(?!\d+[-/.]\d+[-/.]\d)\d|N/A\b|DIV/0!|NAME\?|(?:REF|VALUE|NUM|NULL|SPILL|CALC)!)")


def describe_commented_rows(count: int) -> str:
    """Return the part of a `reading` for `count` comments that have the shape of a data row."""
    return "1 row skipped as a comment" if count == 1 else f"{count:,} rows skipped as comments"


def find_comments(lines: list[str], indices: list[int], prefixed: set[int], separator: str) -> tuple[set[int], int]:
    """Return the indices in `prefixed` whose lines are comments, and how many of those have the shape of a data row."""
    rows = [lines[i] for i in indices if i not in prefixed]
    sample = rows if len(rows) <= 40 else [*rows[:5], *rows[:: len(rows) // 30], rows[-1]]
    label_pattern = re.compile(rf'{re.escape(separator)}[ "]*+((?:[#%]|//)[^{re.escape(separator)}"\n]++)')
    labels = {label.strip() for label in label_pattern.findall("\n".join(rows))}
    classifier = _CommentClassifier([try_split_line(line, separator) for line in sample], labels, separator)
    first_cells = try_split_line(rows[0], separator) if len(rows) > 1 else []
    has_header = len(first_cells) > 1 and not any(map(is_complete_number, first_cells))
    header_index = next(i for i in indices if i not in prefixed) if has_header else 0
    comments = {i for i in prefixed if not classifier.is_data(try_split_line(lines[i], separator), i < header_index)}
    uncommented_rows = (try_split_line(lines[i].lstrip("#%/ \t"), separator) for i in comments)
    return comments, sum(map(classifier.has_row_shape, uncommented_rows))


class _CommentClassifier:
    """Classify lines that start with a comment prefix as comments or data (`#1 Depot,0,0`), given the other rows.

    `rows` is a sample of the other rows, split at `separator`. `labels` are the cells in all of them that start with a
    comment prefix, such as the column labels of a matrix.
    """

    def __init__(self, rows: Sequence[Sequence[str]], labels: set[str], separator: str) -> None:
        numeric_rows = [row for row in rows if _count_numbers(row)]
        data_rows = [row for row in numeric_rows if len(row) > 1]
        self._labels = labels
        self._is_space_separated = separator == " "
        # With spaces as separators, the cell count varies with the number of words in a name.
        self._cell_counts = set() if self._is_space_separated else {len(row) for row in rows if len(row) > 1}
        self._number_counts = set(map(_count_numbers, data_rows))
        self._has_names = any(_count_numbers(row) < len(row) for row in data_rows) or not data_rows
        self._rows_start_with_number = 2 * sum(is_number(row[0]) for row in data_rows) > len(data_rows)
        self._rows_end_with_number = all(is_number(row[-1]) for row in numeric_rows)

    def is_data(self, cells: Sequence[str], is_above_header: bool) -> bool:
        """Return whether `cells` is a matrix header, starts with a label, or is a data row with a numbered name."""
        if len(cells) < 2:
            return False
        if cells[0] in self._labels or self._is_matrix_header(cells):
            return True
        if is_above_header or not NUMBERED_NAME.match(cells[0]):
            return False
        has_trailing_word = self._rows_end_with_number and not is_number(cells[-1])
        has_extra_words = not self._has_names and _count_numbers(cells) < len(cells) - 2
        is_sentence = self._is_space_separated and (has_trailing_word or has_extra_words)
        is_commented_out = self._rows_start_with_number and is_number(cells[0][1:])
        return not is_sentence and not is_commented_out and self.has_row_shape(cells)

    def has_row_shape(self, cells: Sequence[str]) -> bool:
        """Return whether `cells` has numbers, and its number count or its cell count matches the other rows."""
        number_count, expected_counts = _count_numbers(cells), self._number_counts
        if not number_count or not expected_counts:
            return bool(number_count)
        if len(expected_counts) > 2:  # each row of a triangular matrix has a different length
            return min(expected_counts) - 1 <= number_count <= max(expected_counts) + 1
        return number_count in expected_counts or len(cells) in self._cell_counts

    def _is_matrix_header(self, cells: Sequence[str]) -> bool:
        """Return whether `cells` are column labels that start with a numbered name. The corner may be empty or last."""
        labels = list(filter(None, cells))
        if len(labels) < 2 or not NUMBERED_NAME.match(labels[0]) or any(map(is_number, labels)):
            return False
        matches_column_count = bool(self._cell_counts) and bool({len(labels), len(labels) - 1} & self._number_counts)
        return all(map(NUMBERED_NAME.match, labels)) or (len(labels) > 2 and matches_column_count)


def _count_numbers(cells: Sequence[str]) -> int:
    return sum(map(is_number, cells))

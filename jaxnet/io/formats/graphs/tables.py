"""Infer whether a table for a graph or a quadratic model is a matrix or a list of edges, and read it."""

import re

import numpy as np

from jaxnet.core.problem import Problem
from jaxnet.io.formats.graphs import edge_tables, gset, matrix_tables
from jaxnet.io.formats.options import GRAPH_KINDS, LoadOptions
from jaxnet.io.tables.cells import BLANK, NUMBER, TEXT, CellTable, split_text
from jaxnet.io.tables.comments import describe_commented_rows
from jaxnet.io.tables.distances import trim_blank_margins
from jaxnet.io.tables.graph_markers import find_graph_marker
from jaxnet.io.text import COMMENT_PREFIXES, format_option, is_index_sequence
from jaxnet.problems.graphs import is_nonnegative_integer, is_simple_edge_list, is_undirected
from jaxnet.validation import InputError

_SAMPLE_LENGTH = 2**14
# NetworkX writes a vertex of a grid without quotes, as in "(0, 0) (0, 1)".
_TUPLE_EDGE = re.compile(r"^(\([^()\n]++\))[ \t,;](\([^()\n]++\))(?:[ \t,;]([-+.\deE]++))? *+$", re.MULTILINE)
# The group matches what resembles a comment but is not: quoted text, and the number in a name such as "Room # 2".
_TRAILING_COMMENT = re.compile(r'("[^"\n]*+"|(?<=[^\W\d]) # \d\w*+(?= *+(?:[,;|\t]|$)))|(?<=\S) ++# .*', re.MULTILINE)


def parse_file(text: str, name: str, suffix: str, options: LoadOptions) -> Problem:
    """Parse the delimited table in `text` as the problem `options.kind`."""
    text = _TRAILING_COMMENT.sub(r"\1", text) if " # " in text else text
    text, tuple_edge_count = _TUPLE_EDGE.subn(r'"\1"\t"\2"\t\3', text) if "(" in text else (text, 0)
    separator = "\t" if tuple_edge_count else _detect_name_separator(text)
    table, notes, comment_count, commented_row_count = split_text(text, separator)
    counts = edge_tables.find_snap_counts(text)
    is_graph, is_marked = options.kind in GRAPH_KINDS, suffix == ".coo" or bool(find_graph_marker(text, suffix))
    layout = options.layout or ("edges" if counts else _infer_layout(table, is_graph, is_marked))
    if layout == "gset":
        return gset.parse_file(text, name, options, has_values=None if is_graph else True)
    if layout == "matrix":
        problem = matrix_tables.read_table(table, name, options)
    else:
        if comment_count:
            _check_hash_names(table, text)
        problem = edge_tables.read_table(table, name, options, counts)
    if commented_row_count and not counts:
        notes.append(describe_commented_rows(commented_row_count))
    return problem.with_reading("; ".join([*notes, str(problem.reading)]))


def _check_hash_names(table: CellTable, text: str) -> None:
    """Raise an `InputError` if names in `table` start with "#", and so does a line of `text` that was skipped."""
    if not any(re.match(r"#\w", cell) for cell in set(table.cells[table.kinds == TEXT])):
        return
    row_line_numbers = set(table.line_numbers.tolist())
    for number, line in enumerate(text.split("\n"), 1):
        if number not in row_line_numbers and re.match(r"\s*#\w", line) and table.separator in line:
            hint = "Quote its first name if it is an edge, or write a space after the # if it is a comment."
            raise InputError(f"Line {number} could be a comment or an edge, since other names start with #. {hint}")


def _detect_name_separator(text: str) -> str | None:
    """Return the separator if most rows have names, or None. `split_text` relies on numbers, which they may lack."""
    lines = [
        line
        for line in map(str.strip, text[:_SAMPLE_LENGTH].split("\n"))
        if line and not line.startswith(COMMENT_PREFIXES)
    ]
    named = [line for line in lines if re.search(r"(?<![\d.])[^\W\d_]", line)]
    if 2 * len(named) <= len(lines) or lines[0].lower().lstrip('"').startswith("sep="):
        return None
    # A comma between digits may be a decimal mark, and a separator within quotes is part of a name.
    unquoted = [re.sub(r'"[^"]*+"|(?<=\d),(?=\d++$)', "_", line) if " " in line else line for line in named]
    return next((mark for mark in "\t;|, " if 2 * sum(mark in line for line in unquoted) > len(named)), None)


def _infer_layout(table: CellTable, is_graph: bool, is_marked: bool) -> str:
    """Return "matrix", "edges" or "gset". `is_marked` is whether a comment or the suffix indicates an edge list."""
    if matrix_tables.has_axis_labels(table):
        return "matrix"
    first_row = int((table.kinds == NUMBER).any(1).argmax())  # below the titles and the header
    rows = trim_blank_margins(table[first_row:], axis=1)
    if rows.text_columns[:2] in ([0, 1], [1, 2]) or not rows.numeric_columns:
        return "edges"
    for headings in (table.header, *table.cells[:first_row][-3:].tolist()):
        if edge_tables.find_vertex_columns(headings) and not set(rows.get_strings(0)) <= set(headings):
            return "edges"
    has_index = table.kinds[first_row, 0] == BLANK and is_index_sequence(table.numbers[first_row + 1 :, 0])
    if (width := rows.column_count) > 3:
        return "edges" if len(rows) > width + (0 if has_index else 3) else "matrix"
    if width == 2 < len(rows) and not first_row and _has_count_line(rows):
        return "gset"
    return "matrix" if not is_marked and _is_small_matrix(rows, is_graph) else "edges"


def _has_count_line(rows: CellTable) -> bool:
    """Return whether the first of the pairs in `rows` is the vertex and edge counts. Raise if it could be either."""
    (n, edge_count), pairs = rows.numbers[0], rows.numbers[1:]
    if not is_nonnegative_integer(rows.numbers) or pairs.max() > n:
        return False
    is_complete = len(pairs) in (edge_count, 2 * edge_count)
    if is_complete and edge_count >= n:
        return True
    if edge_count != len(pairs) and edge_count < max(n, len(pairs)):
        return False
    raise InputError(
        f"Line {rows.line_numbers[0]} could be an edge, or the counts of vertices and edges of a graph, of which "
        f"{len(pairs):,} edges follow. Pass {format_option('layout', 'edges', 'gset')}."
    )


def _is_small_matrix(rows: CellTable, is_graph: bool) -> bool:
    """Return whether at most three columns are a matrix and not edges. Raise an `InputError` if they could be both."""
    size = rows.column_count
    has_first_line = (rows.kinds[0] != BLANK).sum() == 1 or is_index_sequence(rows.numbers[0])  # a count or a header
    if len(rows) - size not in (0, has_first_line) or (rows.kinds == TEXT).any():
        return False
    numbers, matrix = rows.numbers, np.nan_to_num(rows.numbers[-size:])
    if size < 2 + (not is_graph) or np.isnan(numbers).any() or not is_nonnegative_integer(numbers[:, :2]):
        return True
    if not is_graph:
        could_be_edges, could_be_matrix = len(np.unique(numbers[:, :2], axis=0)) == len(rows), True
    else:
        could_be_edges = is_simple_edge_list(numbers[:, :2])
        could_be_matrix = is_undirected(matrix) and not matrix.diagonal().any()
    if could_be_edges != could_be_matrix or (len(rows) > size and not could_be_matrix):
        return could_be_matrix
    cells = f"The {len(rows)} × {size} numbers starting at line {rows.line_numbers[0]}"
    raise InputError(
        f"{cells} could be a matrix or a list of pairs. Pass {format_option('layout', 'matrix', 'edges')}."
    )

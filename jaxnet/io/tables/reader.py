"""Infer whether a table lists coordinates, a distance matrix or edges, and dispatch to the matching reader."""

from jaxnet.core.column_roles import get_column_roles
from jaxnet.io.tables import city_rows, distances, point_columns
from jaxnet.io.tables.cells import BLANK, TEXT, CellTable, split_text
from jaxnet.io.tables.comments import describe_commented_rows
from jaxnet.io.tables.graph_markers import QUBO_HINT, find_graph_marker
from jaxnet.io.tables.header import classify_heading, extract_body
from jaxnet.io.tables.remarks import remove_remarks
from jaxnet.io.text import format_count, format_option, is_index_sequence
from jaxnet.problems.tsp.problem import TSP
from jaxnet.validation import InputError

LAYOUTS = ("coordinates", *city_rows.GEOGRAPHIC_LAYOUTS, "matrix", "edges", "one-way")


def parse_file(text: str, name: str, suffix: str, metric: str | None, layout: str | None) -> TSP:
    """Parse the delimited table in `text` as a TSP, whose `reading` lists the detected format and the skipped lines."""
    table, notes, comment_count, commented_row_count = split_text(text)
    remarks_note = None
    if (point_column := point_columns.find_point_column(table, layout)) is not None:
        body, skipped_line_count, declared_count = extract_body(point_columns.expand_points(table, point_column))
        problem = point_columns.read_cities(body, point_column, name, metric, layout)
    else:
        body, skipped_line_count, declared_count = extract_body(table)
        rest, remarks_note = remove_remarks(body, layout == "matrix") if layout in (None, "matrix") else (body, None)
        problem = read_table(rest, name, metric, layout, find_graph_marker(text, suffix))
    if declared_count and declared_count[0] not in (problem.n, len(body)):
        city_count, line = declared_count
        hint = "Check that the file is complete, and delete that line if it is not a count."
        raise InputError(f"Line {line} appears to declare {city_count:,.0f} cities, but {problem.n:,} follow. {hint}")
    if body.header:
        notes.append("a header")
    is_header_comment = bool(table.header) and body.header == table.header
    if (count := skipped_line_count + comment_count - commented_row_count - is_header_comment) > 0:
        notes.append(f"{format_count(count, 'line')} of text skipped")
    if commented_row_count:
        notes.append(describe_commented_rows(commented_row_count))
    return problem.with_reading("; ".join(filter(None, [*notes, remarks_note, problem.reading])))


def read_table(table: CellTable, name: str, metric: str | None, layout: str | None, graph_marker: str | None) -> TSP:
    """Build a TSP from `table`, inferring `layout` if None. `graph_marker` is from `find_graph_marker`."""
    match layout or _infer_layout(table, metric):
        case "matrix":
            return distances.read_matrix(table, name, layout)
        case "edges" | "one-way":
            return distances.read_edges(table, name, layout)
    return city_rows.read_cities(table, name, metric, layout, graph_marker)


def _infer_layout(table: CellTable, metric: str | None) -> str:
    """Return "coordinates", "matrix" or "edges". Raise an `InputError` if `table` is ambiguous or resembles a QUBO."""
    entries, labels = distances.split_row_labels(table)
    is_square = len(entries) == entries.column_count > 0 and 2 * (entries.kinds == TEXT).sum() < len(entries)
    is_labeled = distances.has_matching_labels(table, labels)
    roles, row_count = set(get_column_roles(table.header[:200], classify_heading)), len(table)
    has_axes = not roles >= {"from", "to"} and (roles >= {"x", "y"} or roles >= {"latitude", "longitude"})
    if is_square and (is_labeled or (row_count > 3 and not has_axes)) and distances.has_linear_terms(entries.numbers):
        raise InputError(
            f"The matrix starting at line {table.line_numbers[0]} has negative numbers on its diagonal, which "
            f"indicates a QUBO and not distances. {QUBO_HINT} For a TSP, set the diagonal to zero."
        )
    if is_labeled or (is_square and row_count > 3 and distances.is_distance_matrix(entries)):
        return "matrix"
    if has_axes:
        return "coordinates"
    if distances.is_edge_table(table):
        return "edges"
    if not is_square:  # a wide table is an incomplete matrix, for which `read_matrix` raises the specific error
        return "matrix" if table.column_count > max(row_count - 3, 8) and not table.header else "coordinates"
    if distances.is_distance_matrix(entries) and (row_count != 2 or (table.kinds == BLANK).any()):
        return "matrix"
    if metric or (row_count == 3 and is_index_sequence(table.numbers[:, 0]) and table.numbers.diagonal().any()):
        return "coordinates"
    cells = f"The {row_count:,} × {row_count:,} numbers starting at line {table.line_numbers[0]}"
    option = format_option("layout", "matrix", "coordinates")
    raise InputError(f"{cells} could be distances or coordinates. Pass {option}.")

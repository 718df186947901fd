"""Build the columns that several benchmarks share, and write rows as text, Markdown and JSON."""

import json
from collections.abc import Sequence
from pathlib import Path

from benchmarks.harness.config import Cell, Row


class Report:
    """Collects rows by benchmark name. It prints each row, and then rewrites the file `json_path`, if there is one."""

    def __init__(self, json_path: Path | None) -> None:
        self._json_path = json_path
        self._machine: Row | None = None
        self.tables: dict[str, list[Row]] = {}
        self.error_count = 0

    def set_machine_description(self, description: Row) -> None:
        self._machine = description
        self._print_and_save(description)

    def add_row(self, benchmark_name: str, row: Row) -> None:
        """Append `row` to the table of `benchmark_name`. A row with an "error" column counts as a failure."""
        self.tables.setdefault(benchmark_name, []).append(row)
        self.error_count += "error" in row
        self._print_and_save(row)

    def _print_and_save(self, row: Row) -> None:
        """Print `row`, and atomically replace the JSON file with all results so far."""
        print(_format_row(row), flush=True)
        if self._json_path:
            document = self.tables if self._machine is None else {"machine": self._machine, **self.tables}
            temporary_path = self._json_path.with_name(f"{self._json_path.name}.tmp")
            temporary_path.write_text(json.dumps(document, indent=2, default=lambda scalar: scalar.item()) + "\n")
            temporary_path.replace(self._json_path)


def compare_with_minimum(column: str, value: float | None, target: float) -> Row:
    """Return the columns that show whether `value` is at least `target`. `value` is None if it was not measured."""
    return {column: value, "target": f">= {target:g}", "met": None if value is None else bool(value >= target)}


def compare_with_maximum(column: str, value: float, target: float) -> Row:
    """Return the columns that show whether `value` is at most `target`."""
    return {column: value, "target": f"<= {target:g}", "met": bool(value <= target)}


def get_result_setting(result: object, name: str) -> str | None:
    """Return `result.settings[name]`, or None if there is no such setting. For a list, use its first result."""
    settings = getattr(result[0] if isinstance(result, list) else result, "settings", {})
    return settings.get(name)


def format_table(rows: Sequence[Row]) -> str:
    """Return `rows` as a Markdown table, with the columns padded to equal width for reading in a terminal."""
    columns = list(dict.fromkeys(column for row in rows for column in row))
    cells = [columns, *([_format_cell(row.get(column)) for column in columns] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    lines = ([cell.ljust(width) for cell, width in zip(line, widths, strict=True)] for line in cells)
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _format_row(row: Row) -> str:
    """Return `row` as one line of "column: value" pairs, without the values that are None."""
    return ", ".join(f"{column}: {_format_cell(value)}" for column, value in row.items() if value is not None)


def _format_cell(value: Cell) -> str:
    """Format a float with three significant digits, or with no decimals from 100 upward. None is an empty cell."""
    if isinstance(value, float):
        return f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return "" if value is None else str(value)

"""Matrix Market files, which SciPy parses."""

import io
import re

import scipy  # it imports `scipy.io` on first use
from scipy import sparse

from jaxnet.core.problem import Problem
from jaxnet.io.formats.graphs.entries import raise_count_mismatch
from jaxnet.io.formats.graphs.lines import NumberedLines
from jaxnet.io.formats.graphs.problems import build_problem
from jaxnet.io.formats.options import GRAPH_KINDS, QUADRATIC_KINDS, LoadOptions
from jaxnet.io.limits import check_matrix_size, check_variable_count
from jaxnet.problems.tsp.problem import TSP
from jaxnet.validation import InputError

BANNER = re.compile(r"\s*+%%?MatrixMarket\b(.*)", re.IGNORECASE)
_REAL = r"\s++[-+]?(?:[0-9]++\.?[0-9]*+|\.[0-9]++)(?:[eE][-+]?[0-9]++)?"
_VALUE_PATTERNS = {"real": _REAL, "double": _REAL, "integer": r"\s++[-+]?[0-9]++", "pattern": ""}


def parse_file(text: str, name: str, options: LoadOptions) -> Problem:
    """Parse a real, square matrix. A symmetric file gives both triangles, as in `scipy.io.mmread`."""
    qualifiers = " ".join(next(BANNER.finditer(text))[1].lower().split())
    kinds = (*GRAPH_KINDS, *QUADRATIC_KINDS, *(() if "pattern" in qualifiers else ("tsp",)))
    options.check_format("a Matrix Market matrix", kinds, is_kind_required=True)
    lines = NumberedLines.from_text(text, ("%",))
    content = "\n".join(
        [
            f"%%MatrixMarket {qualifiers}",
            *(re.sub(r"(?<!\S)\+", "", line) if "+" in line else line for _, line in lines),
            "",
        ]
    ).encode()
    try:
        row_count, column_count, entry_count, layout, field, symmetry = scipy.io.mminfo(io.BytesIO(content))
        if row_count != column_count or field not in _VALUE_PATTERNS:
            raise InputError(f"The matrix must be real and square, but is {field} and {row_count} × {column_count}.")
        check_variable_count(f"The number of rows on line {lines.numbers[0]}", row_count)
        if layout == "array" and symmetry != "general":
            entry_count = row_count * (row_count + (-1 if symmetry == "skew-symmetric" else 1)) // 2
        elif layout == "array":
            entry_count = row_count**2
        if entry_count != len(lines) - 1:
            raise_count_mismatch(lines.numbers[0], entry_count, len(lines) - 1, "entries")
        _check_syntax(lines[1:], layout, field)
        matrix = scipy.io.mmread(io.BytesIO(content), spmatrix=False)
    except InputError:
        raise
    except (ValueError, OverflowError) as error:
        # SciPy counts the banner and the data lines, but has not seen the comments.
        numbers = {str(index): str(number) for index, (number, _) in enumerate(lines, 2)}
        message = re.sub(r"(?<=^Line )\d+", lambda match: numbers.get(match[0], match[0]), str(error))
        raise InputError(f"The Matrix Market file is invalid. {message:.200}") from None
    if sparse.issparse(matrix):
        stored_count, matrix = matrix.nnz, sparse.csr_array(matrix)  # the conversion adds up repeated entries
        if field == "pattern":
            matrix = matrix.sign()
        elif matrix.nnz < stored_count and (symmetry != "general" or options.kind == "tsp"):
            raise InputError(
                f"The {symmetry} matrix lists a pair twice, which SciPy would add up. List each pair once."
            )
    reading = f"Matrix Market, {field} and {symmetry}, with {entry_count:,} entries"
    if options.kind != "tsp":
        return build_problem(matrix, name, options, reading)
    check_matrix_size(row_count)
    return TSP(matrix, name=name).with_reading(reading)


def _check_syntax(lines: NumberedLines, layout: str, field: str) -> None:
    """Raise an `InputError` for a malformed entry. SciPy would read "1,5" as 1, and can crash on a truncated number."""
    indices = r"(?:\s++[0-9]++){2}" if layout == "coordinate" else ""
    pattern = re.compile(indices + _VALUE_PATTERNS[field])
    for number, line in lines:
        if not pattern.fullmatch(f" {line}"):
            raise InputError(f"Line {number} must be an entry of the {field} {layout} matrix, but is {line[:40]!r}.")

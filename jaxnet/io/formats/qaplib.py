"""QAPLIB files: a problem is n and two matrices, and a solution is n, the cost and a permutation.

The format is that of R. E. Burkard, S. E. Karisch and F. Rendl, "QAPLIB" (1997). Line breaks are not significant.
"""

import math
import re
from pathlib import Path

import numpy as np

from jaxnet.io.text import COMMENT_PREFIXES, normalize_separators, to_zero_based_permutation
from jaxnet.problems.qap import QAP, UncheckedAssignment
from jaxnet.validation import InputError

# The first integer after any comments. Group 2 matches if it ends its line.
_SIZE = re.compile(r"(?:\s*+(?:[#%]|//).*+)*+\s*+(\d{1,9})(?!\S)([ \t]*\n)?")


def is_qaplib_file(text: str, suffix: str) -> bool:
    """Return whether `suffix` is .sln, or `text` consists of n and 2n² more numbers.

    A table can have that many numbers by chance, so n must be alone on its line unless `suffix` is .dat.
    """
    if suffix == ".sln":
        return True
    if not (match := _SIZE.match(text)) or not (match[2] or suffix == ".dat"):
        return False
    n, body = int(match[1]), text[match.end() :]
    if n < 2 or len(body) < 2 * n**2 or re.search(r"[^-+.\deE\s]", body) or len(body.split()) != 2 * n**2:
        return False
    is_edge_list = n > 3 and all(len(line.split()) in (0, 3) for line in body.split("\n"))
    return suffix == ".dat" or not is_edge_list


def parse_file(text: str, name: str, suffix: str) -> QAP | UncheckedAssignment:
    """Parse a QAPLIB problem, or a solution as a 0-based permutation with its stated cost."""
    numbers = _parse_numbers(text)
    if not numbers or numbers[0] < 1 or numbers[0] % 1:
        actual = f"{numbers[0]:g}" if numbers else "missing"
        raise InputError(f"The first number must be the size n, a positive integer, but is {actual}.")
    n, values = int(numbers[0]), np.array(numbers[1:])
    if suffix != ".sln" and len(values) == 2 * n**2:
        flow, distance = values.reshape(2, n, n)
        return QAP(flow, distance, name=name).with_reading("QAPLIB")
    if suffix != ".dat" and len(values) == 1 + n:
        permutation = to_zero_based_permutation(values[1:], "The permutation", "location")
        return UncheckedAssignment.create(permutation, float(values[0]))
    expected = f"{1 + n:,} for a cost and a permutation" if suffix == ".sln" else f"{2 * n**2:,} for two matrices"
    last_line = text.rstrip().count("\n") + 1
    actual = f"After n = {n:,}, there are {len(values):,} numbers up to line {last_line}"
    raise InputError(f"{actual}, not {expected}. Check that the file is complete.")


def list_problem_paths(solution_path: Path) -> list[Path]:
    """Return the existing .dat files that have the same directory and stem as `solution_path`."""
    path = solution_path.with_suffix("") if solution_path.suffix.lower() == ".gz" else solution_path
    candidates = (path.with_suffix(suffix) for suffix in (".dat", ".DAT", ".dat.gz"))
    return [candidate for candidate in candidates if candidate.is_file()]


def _parse_numbers(text: str) -> list[float]:
    """Return all numbers in `text`. Raise an `InputError` for a line that is neither a comment nor finite numbers."""
    numbers: list[float] = []
    for line_number, line in enumerate(map(str.strip, text.split("\n")), 1):
        try:
            row = [] if line.startswith(COMMENT_PREFIXES) else list(map(float, normalize_separators(line).split()))
        except ValueError:
            row = [math.nan]
        if not all(map(math.isfinite, row)):
            raise InputError(f"Line {line_number} must be finite numbers separated by spaces, but is {line[:40]!r}.")
        numbers += row
    return numbers

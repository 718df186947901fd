"""TSPLIB problems and tours, as defined in G. Reinelt, "TSPLIB - A Traveling Salesman Problem Library" (1991)."""

import contextlib
import re
from collections.abc import Iterator

import numpy as np
from jaxtyping import Float, Int

from jaxnet.io.text import COMMENT_PREFIXES, normalize_separators, to_zero_based_permutation
from jaxnet.problems.tsp.metrics import TSPLIB_METRICS, get_dimension_count
from jaxnet.problems.tsp.problem import TSP
from jaxnet.validation import InputError, check_choice

# For a symmetric matrix, one triangle in column-major order equals the other in row-major order.
_UPPER_ROW_FORMATS = ("UPPER_ROW", "LOWER_COL", "UPPER_DIAG_ROW", "LOWER_DIAG_COL")
_LOWER_ROW_FORMATS = ("LOWER_ROW", "UPPER_COL", "LOWER_DIAG_ROW", "UPPER_DIAG_COL")
_SUPPORTED_KEYWORDS = {
    *("NAME", "COMMENT", "TYPE", "DIMENSION", "DISPLAY_DATA_TYPE", "NODE_COORD_TYPE", "DISPLAY_DATA_SECTION"),
    *("EDGE_WEIGHT_TYPE", "EDGE_WEIGHT_FORMAT", "EDGE_WEIGHT_SECTION", "NODE_COORD_SECTION", "TOUR_SECTION"),
}
_KEYWORD_LINE = re.compile(r"([A-Za-z][A-Za-z0-9_]*+)[\s,;]*+([:=])?[\s,;]*+(.*)")  # keyword, delimiter, value
_SPECIFIC_KEYWORD = re.compile(r"(?im)^[ \t]*+(?:(?:NODE_COORD|TOUR)_SECTION|EDGE_WEIGHT_[A-Z]+)\b")
_GENERIC_KEYWORD = re.compile(r"(?im)^[ \t]*+(?:NAME|TYPE|DIMENSION)[ \t]*:")


def is_tsplib_file(text: str, suffix: str) -> bool:
    """Return whether `text` has a keyword that only TSPLIB uses, or both a generic keyword and a TSPLIB `suffix`."""
    # Plain tables are also saved as .tsp, or have a title such as "Name: capitals".
    head, has_suffix = text[: 2**16], suffix in (".tsp", ".atsp", ".tour")
    return bool(_SPECIFIC_KEYWORD.search(head) or (has_suffix and _GENERIC_KEYWORD.search(head)))


def parse_file(text: str, default_name: str) -> TSP | Int[np.ndarray, " n"]:
    """Parse a TSPLIB problem, or a tour as a 0-based permutation."""
    file = _TsplibFile(text)
    header, sections = file.header, file.sections
    file_type = (header.get("TYPE") or ("TOUR" if "TOUR_SECTION" in sections else "TSP")).split()[0].upper()
    with file.locate_errors("TYPE"):
        check_choice("TYPE", file_type, ("TSP", "ATSP", "TOUR"), suggestions=())
    for keyword, line in file.keyword_lines.items():
        if keyword not in _SUPPORTED_KEYWORDS and sections.get(keyword) not in ([], [-1]):  # an empty section is safe
            hint = "Delete it from the file to solve the plain TSP."
            raise InputError(f"Line {line}: {keyword} is not supported, and may affect the solution. {hint}")
    if file_type == "TOUR":
        city_count = file.get_dimension() if "DIMENSION" in header else None
        with file.locate_errors("TOUR_SECTION"):
            return _build_tour(file.get_section("TOUR_SECTION"), city_count)
    n, name = file.get_dimension(), header.get("NAME") or default_name
    metric = file.get_choice("EDGE_WEIGHT_TYPE", ["EXPLICIT", *TSPLIB_METRICS])
    if metric != "EXPLICIT":
        if "EDGE_WEIGHT_SECTION" in sections:
            with file.locate_errors("EDGE_WEIGHT_TYPE"):
                raise InputError(f"EDGE_WEIGHT_TYPE is {metric}. Make it EXPLICIT, or delete the EDGE_WEIGHT_SECTION.")
        points = file.get_coordinates("NODE_COORD_SECTION", n, get_dimension_count(metric))
        with file.locate_errors("NODE_COORD_SECTION"):
            return TSP.from_coordinates(points, metric, name).with_reading("TSPLIB coordinates")
    weights = file.get_section("EDGE_WEIGHT_SECTION")
    weight_format = file.get_choice("EDGE_WEIGHT_FORMAT", ["FULL_MATRIX", *_UPPER_ROW_FORMATS, *_LOWER_ROW_FORMATS])
    display_section = next((key for key in ("DISPLAY_DATA_SECTION", "NODE_COORD_SECTION") if key in sections), None)
    is_3d = display_section == "NODE_COORD_SECTION" and header.get("NODE_COORD_TYPE") == "THREED_COORDS"
    coordinates = file.get_coordinates(display_section, n, 3 if is_3d else 2) if display_section else None
    with file.locate_errors("EDGE_WEIGHT_SECTION"):
        matrix = _build_matrix(weights, weight_format, n)
        return TSP(matrix, coordinates=coordinates, name=name).with_reading(f"TSPLIB {weight_format}")


class _TsplibFile:
    """The `KEYWORD: value` lines of a file, and the numbers of each section, where line breaks are not significant."""

    def __init__(self, text: str) -> None:
        self.header: dict[str, str] = {}
        self.sections: dict[str, list[float]] = {}
        self.keyword_lines: dict[str, int] = {}  # keyword → line number
        self._number_counts: dict[int, int] = {}  # line number → count of numbers on that line
        section: list[float] | None = None
        lines = text.split("\n")
        for line_number, line in enumerate(map(str.strip, lines), 1):
            match = _KEYWORD_LINE.fullmatch(line)
            is_title = not (self.keyword_lines or (match and _is_keyword(match[1], has_delimiter=bool(match[2]))))
            if is_title or line.startswith(COMMENT_PREFIXES):
                continue
            if match:
                keyword, delimiter, value = match[1].upper(), match[2], match[3].rstrip(",; \t")
                if keyword == "EOF":
                    if any("_SECTION" in later_line.upper() for later_line in lines[line_number:]):
                        raise InputError(f"There is data after EOF on line {line_number}. Keep one problem per file.")
                    break
                if keyword != "COMMENT" and keyword in self.keyword_lines:
                    raise InputError(f"Line {line_number} repeats {keyword}. Keep one problem per file.")
                if keyword.endswith("_SECTION"):
                    self.keyword_lines[keyword] = line_number
                    section, line = self.sections.setdefault(keyword, []), value
                elif delimiter or keyword in _SUPPORTED_KEYWORDS:
                    self.header[keyword], self.keyword_lines[keyword], section = value, line_number, None
                    continue
            if not line.strip(",; \t"):
                continue
            if section is None:
                raise InputError(f"Line {line_number} must be a TSPLIB keyword like 'TYPE: TSP', not {line[:40]!r}.")
            try:
                section.extend(map(float, cells := normalize_separators(line).split()))
            except ValueError:
                message = (
                    f"Line {line_number} must be numbers that are separated by spaces, with '.' as the decimal mark"
                )
                raise InputError(f"{message}, but is {line[:40]!r}.") from None
            self._number_counts[line_number] = len(cells)

    @contextlib.contextmanager
    def locate_errors(self, keyword: str) -> Iterator[None]:
        """Prefix any `InputError` from the block with the line number of `keyword`, if the file has that keyword."""
        try:
            yield
        except InputError as error:
            if keyword not in self.keyword_lines:
                raise
            prefix = "In the section from line" if keyword in self.sections else "Line"
            raise InputError(f"{prefix} {self.keyword_lines[keyword]}: {error}") from None

    def get_header_value(self, keyword: str) -> str:
        if not self.header.get(keyword):
            raise InputError(f"The {keyword} line is missing. A TSPLIB problem requires it.")
        return self.header[keyword]

    def get_choice(self, keyword: str, choices: list[str]) -> str:
        """Return the value of `keyword` in upper case, which must be one of `choices`."""
        with self.locate_errors(keyword):
            check_choice(keyword, value := self.get_header_value(keyword).upper(), choices, suggestions=())
        return value

    def get_dimension(self) -> int:
        """Return the value of DIMENSION, which is the number of cities."""
        with self.locate_errors("DIMENSION"):
            if not re.fullmatch(r"0*[1-9][0-9]{0,17}", value := self.get_header_value("DIMENSION")):
                raise InputError(f"DIMENSION must be a positive integer, but is {value[:40]!r}.")
        return int(value)

    def get_section(self, keyword: str) -> Float[np.ndarray, " numbers"]:
        if keyword not in self.sections:
            raise InputError(f"The {keyword} is missing. The file may be truncated.")
        return np.array(self.sections[keyword])

    def get_coordinates(self, keyword: str, n: int, axis_count: int) -> Float[np.ndarray, "n axis_count"]:
        """Return the coordinates in the section `keyword`, sorted by the city number that precedes each point."""
        numbers, row_length = self.get_section(keyword), 1 + axis_count
        row_format = f"a city number and {axis_count} coordinates"
        if len(numbers) != n * row_length:
            start = self.keyword_lines[keyword]
            end = min((line for line in self.keyword_lines.values() if line > start), default=np.inf)
            for line, number_count in self._number_counts.items():
                if start <= line < end and number_count % row_length:
                    raise InputError(f"Line {line} must be {row_format}, but has {number_count} numbers.")
        with self.locate_errors(keyword):
            _check_section_length(keyword, numbers, n * row_length, f"{row_format} for each of {n:,} cities")
            rows = numbers.reshape(n, row_length)
            order = np.argsort(to_zero_based_permutation(rows[:, 0], keyword, "city"))
            return rows[order, 1:]


def _is_keyword(word: str, has_delimiter: bool) -> bool:
    """Return whether `word` starts the header, and is not part of a title. An unknown `KEYWORD:` in capitals does."""
    is_known = word.upper() in _SUPPORTED_KEYWORDS or word.upper().endswith(("_SECTION", "_FORMAT", "CAPACITY"))
    return is_known or (has_delimiter and word.isupper())


def _check_section_length(keyword: str, numbers: np.ndarray, expected_count: int, description: str) -> None:
    if len(numbers) != expected_count:
        mismatch = f"{keyword} must have {expected_count:,} numbers ({description}), but has {len(numbers):,}."
        raise InputError(f"{mismatch} Check DIMENSION, and that the file is complete.")


def _build_matrix(weights: Float[np.ndarray, " numbers"], weight_format: str, n: int) -> Float[np.ndarray, "n n"]:
    """Return the distance matrix that `weights` lists in `weight_format`, with a triangle mirrored."""
    offset = 0 if "DIAG" in weight_format else 1  # of the triangle from the diagonal
    expected_count = n * n if weight_format == "FULL_MATRIX" else n * (n + 1) // 2 - n * offset
    _check_section_length("EDGE_WEIGHT_SECTION", weights, expected_count, f"{weight_format} for {n:,} cities")
    if weight_format == "FULL_MATRIX":
        return weights.reshape(n, n)
    rows, columns = np.triu_indices(n, offset) if weight_format in _UPPER_ROW_FORMATS else np.tril_indices(n, -offset)
    matrix = np.zeros((n, n))
    matrix[rows, columns] = matrix[columns, rows] = weights
    return matrix


def _build_tour(numbers: Float[np.ndarray, " numbers"], n: int | None) -> Int[np.ndarray, " n"]:
    """Return the 0-based tour that `numbers` lists before the terminator −1. Its length must be `n`, unless None."""
    end = next(iter(np.flatnonzero(numbers == -1)), len(numbers))
    if (numbers[end:] != -1).any():
        raise InputError("TOUR_SECTION must have one tour, but has several. Keep one tour per file.")
    if n is not None:
        _check_section_length("TOUR_SECTION", numbers[:end], n, "each city once")
    return to_zero_based_permutation(numbers[:end], "TOUR_SECTION", "city")

"""Decoding of text files, and parsing of their separators, numbers and indices."""

import math
import re

import numpy as np
from jaxtyping import Float, Int, Shaped

from jaxnet.problems.permutation import is_permutation
from jaxnet.validation import InputError

type StringMatrix = Shaped[np.ndarray, "rows columns"]

COMMENT_PREFIXES = ("#", "%", "//")
MAX_SCAN_LENGTH = 2**16  # the number of leading characters that are searched for the marker of a format
# Ends the tab-separated text of a workbook's sheet, whose separator needs no detection. It parses as an empty line.
SHEET_TERMINATOR = "\x1f"

# The encodings that editors and spreadsheets write. Rarer ones are excluded, since they can score highest by chance
# on a file with few names, and some decode a separator as part of a multibyte character.
LEGACY_ENCODINGS = ("gb18030", "big5", "cp932", "cp949", "cp1250", "cp1251", "cp1252", "cp1253", "cp1254")
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", *LEGACY_ENCODINGS)

_OTHER_MARK = {".": ",", ",": "."}
# Patterns of numbers by thousands separator. The key " " covers whitespace and apostrophes, which are unambiguous.
_GROUPED_NUMBER = {
    ".": re.compile(r"[-+]?[1-9]\d{0,2}(?:\.\d{3})+(?:,\d*)?"),
    ",": re.compile(r"[-+]?[1-9]\d{0,2}(?:,\d{3})+(?:\.\d*)?"),
    " ": re.compile(r"[-+]?[1-9]\d{0,2}(?:[\s'’]\d{3})+(?:[.,]\d*)?"),
}


def decode_text(data: bytes) -> tuple[str, str]:
    """Return `data` as text with LF line endings, and the name of its detected encoding."""
    import chardet  # slow to import

    encoding = chardet.detect(
        data, max_bytes=len(data) + 1, include_encodings=_ENCODINGS, compat_names=False, no_match_encoding=None
    )["encoding"]
    if encoding is None:
        raise InputError("The file is neither text nor a NumPy file. Decompress it, or save it as CSV in UTF-8.")
    text = data.decode(encoding, "replace")
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    # DOS programs end a file with Ctrl-Z, and word processors write the minus sign as U+2212.
    return text.rstrip("\x1a").replace("−", "-"), encoding.upper().removesuffix("-SIG")


def normalize_separators(line: str) -> str:
    """Replace the semicolons in `line` by spaces, or its commas if no other separator is present."""
    if ";" in line:
        return line.replace(";", " ")
    if "," not in line or re.search(r"[^\s,]\s++[^\s,]", line):
        return line
    return line.replace(",", " ")


def find_line_number(text: str, offset: int) -> int:
    """Return the 1-based number of the line that contains `text[offset]`."""
    return text.count("\n", 0, offset) + 1


def format_count(count: int, noun: str) -> str:
    """Format `count` with the singular or the regular plural of `noun`, as in "1 line" and "1,200 lines"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def format_option(name: str, *values: str) -> str:
    """Format the option `name` with alternative `values` for an error message, as in "kind='tsp' (--kind tsp)"."""
    keywords = " or ".join(f"{name}={value!r}" for value in values)
    return f"{keywords} ({' or '.join(f'--{name} {value}' for value in values)})"


def to_zero_based_permutation(numbers: Float[np.ndarray, " n"], name: str, item_name: str) -> Int[np.ndarray, " n"]:
    """Convert a 1-based or 0-based permutation to 0-based indices. `name` and `item_name` appear in the error."""
    base = int(0 not in numbers)
    indices = numbers - base
    if not len(numbers) or not is_permutation(indices):
        missing = np.setdiff1d(np.arange(max(len(numbers), 1)), indices)[0] + base
        raise InputError(f"{name} must list each of 1 to {len(numbers)} once, but omits {item_name} {missing}.")
    return indices.astype(np.int64)


def parse_number(cell: str, thousands_separator: str = "") -> float:
    """Return the number in `cell`, or NaN. A comma or point that does not group thousands is the decimal mark."""
    if thousands_separator and thousands_separator in cell and _GROUPED_NUMBER[thousands_separator].fullmatch(cell):
        cell = cell.replace(thousands_separator, "")
    try:
        return math.nan if "_" in cell else float(cell.replace(",", ".").removesuffix("°"))
    except ValueError:
        return parse_number(re.sub(r"[\s'’]", "", cell)) if _GROUPED_NUMBER[" "].fullmatch(cell) else math.nan


def is_number(cell: str) -> bool:
    """Return whether `cell` parses as a number with either thousands separator."""
    return any(not math.isnan(parse_number(cell, mark)) for mark in ".,")


def is_index_sequence(numbers: Float[np.ndarray, " n"]) -> bool:
    """Return whether `numbers` is 0, 1, 2, ... or 1, 2, 3, ..."""
    return len(numbers) > 0 and numbers[0] in (0, 1) and np.array_equal(numbers, numbers[0] + np.arange(len(numbers)))


def infer_thousands_separator(cells: StringMatrix, separator: str, line_numbers: np.ndarray) -> str:
    """Return the thousands separator of `cells`: ".", "," or "" for none. Raise an `InputError` if it is ambiguous."""
    strings = cells.ravel().tolist()
    text = "\n" + "\n".join(strings) + "\n"
    marks = [mark for mark in ".," if mark in text]
    if "," not in marks and separator != ";":
        return ""
    if text.count("\n") > len(strings) + 1:  # the patterns below require one line per cell
        text = "\n" + "\n".join("" if "\n" in cell else cell for cell in strings) + "\n"

    def find_cell(pattern: str) -> re.Match[str] | None:
        return re.search(rf"\n[-+]?{pattern}°?(?=\n)", text)

    if "," in marks and not find_cell(r"[\d. '’\xa0\u202f]*+,[\d,]++(?:\.\d*+)?(?:[eE][-+]?\d+)?"):
        marks.remove(",")  # commas occur only in text
        if separator != ";":
            return ""

    def is_decimal_mark(mark: str) -> bool:
        """Return whether `mark` follows the other mark in some cell, or separates digits that cannot be thousands."""
        prefix = rf"(?![1-9]\d{{0,2}}[{mark}]\d{{3}}°?\n)[\d{_OTHER_MARK[mark]} '’\xa0\u202f]*+"
        return bool(find_cell(rf"{prefix}[{mark}]\d+(?:[eE][-+]?\d+)?"))

    if decimal_marks := list(filter(is_decimal_mark, marks)):
        return "" if len(decimal_marks) == 2 else _OTHER_MARK[decimal_marks[0]]
    for mark in marks:
        if find_cell(rf"[1-9]\d{{0,2}}(?:[{mark}]\d{{3}}){{2,}}"):  # a decimal mark cannot occur twice
            return mark
    for mark in reversed(marks):
        if ambiguous := find_cell(rf"[1-9]\d{{0,2}}[{mark}]\d{{3}}"):
            row, column = divmod(text.count("\n", 0, ambiguous.start()), cells.shape[1])
            # Between semicolons the mark is decimal, unless the column also has three-digit integers.
            if separator != ";" or len(marks) == 2 or any(re.fullmatch(r"-?\d{3}", cell) for cell in cells[:, column]):
                cell, line = ambiguous[0].strip(), line_numbers[row]
                digits = cell.replace(mark, "")
                hint = "Save the numbers without thousands separators, or write one of them with four decimals."
                raise InputError(f"{cell!r} on line {line} could be a decimal fraction or {digits}. {hint}")
    return ""

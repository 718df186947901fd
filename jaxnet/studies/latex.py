"""The LaTeX of tables. It needs the package booktabs and no other, in any font encoding."""

import math
import re
import textwrap
from collections.abc import Sequence

from jaxnet.formatting import escape_control_characters

_REPLACEMENTS = str.maketrans(
    {char: rf"\{char}" for char in "&%$#_{}"}
    | {char: f"{{{char}}}" for char in "[]*"}  # after \\ or a rule, [ and * would start its argument
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
    | {"`": r"\textasciigrave{}", "'": r"\textquotesingle{}", '"': r"\texttt{\char34}"}
)
_LIGATURE = re.compile(r"([-,])(?=\1)")  # the others consist of characters that are replaced
_NOTE_WIDTH = 80  # in characters


def escape_latex(text: str) -> str:
    """Return LaTeX that typesets `text` literally. Printable non-ASCII characters are unchanged."""
    # An italic correction breaks a ligature in every engine, whereas LuaTeX ignores an empty group.
    return _LIGATURE.sub(r"\1\\/", escape_control_characters(text).translate(_REPLACEMENTS))


def format_latex_cell(value: str | float, spec: str, interval: Sequence[float] = ()) -> str:
    """Typeset `value` in the format `spec`, followed by the two bounds in `interval` unless one is NaN."""
    if isinstance(value, str):
        return escape_latex(format(value, spec))
    if math.isnan(value):
        return r"\textendash{}"
    cell = f"${_format_number(value, spec)}$"
    if not interval or any(map(math.isnan, interval)):
        return cell
    low, high = (_format_number(bound, spec).removesuffix(r"\%") for bound in interval)
    return rf"{cell} {{\scriptsize$[{low}, {high}]$}}"


def _format_number(value: float, spec: str) -> str:
    """Return `value` for math mode."""
    if math.isinf(value):
        return "-" * (value < 0) + r"\infty"
    text = format(value, spec).translate(_REPLACEMENTS).replace(",", "{,}")
    return re.sub(r"[eE]([-+]\d+)", lambda match: rf"\times10^{{{int(match[1])}}}", text)


def format_tabular(headers: Sequence[str], alignments: str, rows: Sequence[Sequence[str]], notes: Sequence[str]) -> str:
    """Return a `tabular` environment. The cells of `rows` are LaTeX, and `headers` and `notes` are plain text."""
    header, *body = (" & ".join(cells) + r" \\" for cells in [list(map(escape_latex, headers)), *rows])
    note_lines = [line for note in notes for line in textwrap.wrap(escape_control_characters(note), _NOTE_WIDTH)]
    footer = [rf"\multicolumn{{{len(headers)}}}{{l}}{{\footnotesize {escape_latex(line)}}} \\" for line in note_lines]
    lines = [rf"\begin{{tabular}}{{{alignments}}}", r"\toprule", header, r"\midrule", *body, r"\bottomrule", *footer]
    return "\n".join([*lines, r"\end{tabular}", ""])

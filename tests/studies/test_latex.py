"""`Table.to_latex`: escaping, numbers and arguments."""

import numpy as np
import pytest

import jaxnet as jn
from jaxnet.studies.latex import escape_latex, format_latex_cell
from tests.studies.synthetic import make_table


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("&%$#_{}", r"\&\%\$\#\_\{\}"),
        (r"\input~^^5c", r"\textbackslash{}input\textasciitilde{}\textasciicircum{}\textasciicircum{}5c"),
        ("<|>", r"\textless{}\textbar{}\textgreater{}"),
        (" [1]*", " {[}1{]}{*}"),
        ("a\n\x1b", r"a\textbackslash{}n\textbackslash{}x1b"),
        ("a-b---,,", r"a-b-\/-\/-,\/,"),
        ("!`'\"é", r"!\textasciigrave{}\textquotesingle{}\texttt{\char34}é"),
    ],
)
def test_text_is_escaped(text, expected):
    assert escape_latex(text) == expected


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ((np.nan, ".1%", (0, 1)), r"\textendash{}"),
        ((-np.inf, ".1%"), r"$-\infty$"),
        ((12345, ","), "$12{,}345$"),
        ((0.5, ".0%", (np.nan, np.nan)), r"$50\%$"),
        ((2e-5, ".3g", (1e3, np.inf)), r"$2\times10^{-5}$ {\scriptsize$[1\times10^{3}, \infty]$}"),
    ],
)
def test_numbers_are_typeset(arguments, expected):
    assert format_latex_cell(*arguments) == expected


def test_tabular_has_the_requested_columns_and_protects_its_file(tmp_path):
    table = make_table([[[1, 2, 3, np.nan]]], names=["a_&"], grid={"u_0": [0.5]}, reference=1)
    columns = {"network": "100%", "u_0": "u_0", "valid_rate": "valid"}
    text = table.to_latex(path := tmp_path / "table.tex", columns=columns, formats={"valid_rate": ".0%"})
    assert text == path.read_text()
    assert text.splitlines() == [
        r"\begin{tabular}{lrr}",
        r"\toprule",
        r"100\% & u\_0 & valid \\",
        r"\midrule",
        r"a\_\& & $0.5$ & $75\%$ {\scriptsize$[30, 95]$} \\",
        r"\bottomrule",
        r"\multicolumn{3}{l}{\footnotesize Brackets hold 95\% confidence intervals.} \\",
        r"\end{tabular}",
    ]
    with pytest.raises(jn.InputError, match="overwrite"):
        table.to_latex(path)
    assert "[" not in table.to_latex(path, intervals=False, overwrite=True) == path.read_text()


@pytest.mark.parametrize(
    "options",
    [{"columns": "mean"}, {"columns": []}, {"columns": ["means"]}, {"formats": {"mean": "s"}}, {"formats": ".1f"}],
)
def test_invalid_argument_raises_input_error(options):
    with pytest.raises(jn.InputError, match=r"column|formats"):
        make_table([[[1]]]).to_latex(**options)

"""Escape users' text for spreadsheets, Markdown and LaTeX, and format tables in each."""

import csv
import io
import operator
import re
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from itertools import chain

Rows = Iterable[Sequence[object]]

FORMULA = re.compile(r"[\t\r]|\s*[=+\-@]")
# Class names must not be able to send commands to the terminal.
CONTROL_CHARACTERS = {code: f"\\x{code:02x}" for code in (*range(10), *range(11, 32), *range(127, 160))}
LATEX_ESCAPES = str.maketrans(
    {
        **{character: f"\\{character}" for character in "&%$#_{}"},
        # After a row's `\\`, a bracket or a star would be read as its argument.
        **{character: f"{{{character}}}" for character in "[]*"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "`": r"\textasciigrave{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        '"': r'\texttt{"}',
        # pdfLaTeX has no text glyphs for these, which nerp's messages use.
        "τ": r"$\tau$",
        "δ": r"$\delta$",
        "β": r"$\beta$",
        "Δ": r"$\Delta$",
        "±": r"$\pm$",
        "−": "$-$",
        "≥": r"$\geq$",
        "≤": r"$\leq$",
    }
)


class FormattedNumber(str):
    """A number that is already formatted, such as "71.20 ± 1.05". It is aligned as numbers are."""


def format_cell(value: object) -> str:
    if value is None:
        return ""
    return f"{value:.2f}" if isinstance(value, float) else str(value)


def find_numeric_columns(columns: Sequence[str], rows: Sequence[Sequence[object]]) -> list[bool]:
    return [
        any(isinstance(row[index], int | float | Decimal | FormattedNumber) for row in rows)
        for index in range(len(columns))
    ]


def escape_spreadsheet_cell(value: object) -> object:
    return f"'{value}" if isinstance(value, str) and FORMULA.match(value) else value


def escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|~#&!@$]|:(?=//)|(?<=www)\.", r"\\\g<0>", _collapse_whitespace(text))


def escape_latex(text: str) -> str:
    return re.sub("-(?=-)", "-{}", _collapse_whitespace(text).translate(LATEX_ESCAPES))


def format_csv(columns: Sequence[str], rows: Rows) -> Iterator[str]:
    """Yield CSV lines at full precision. `columns` are escaped too, since a PIVOT turns class names into columns."""
    for row in chain([columns], rows):
        line = io.StringIO()
        # With its default line terminator, the writer quotes both CR and LF.
        csv.writer(line).writerow(map(escape_spreadsheet_cell, row))
        yield line.getvalue().removesuffix("\r\n")


def format_markdown(columns: Sequence[str], rows: Rows) -> Iterator[str]:
    row_list = list(rows)
    header, *body = ([escape_markdown(format_cell(value)) for value in row] for row in (columns, *row_list))
    rule = ["---:" if numeric else "---" for numeric in find_numeric_columns(columns, row_list)]
    return (f"| {' | '.join(line)} |" for line in (header, rule, *body))


def format_latex(columns: Sequence[str], rows: Rows) -> Iterator[str]:
    """Yield the lines of a booktabs `tabular` of `columns` and `rows`."""
    row_list = list(rows)
    header, *body = (" & ".join(map(_format_latex_cell, row)) + r" \\" for row in (columns, *row_list))
    alignment = "".join("r" if numeric else "l" for numeric in find_numeric_columns(columns, row_list))
    yield from (rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", header, r"\midrule")
    yield from (*body, r"\bottomrule", r"\end{tabular}")


def format_plain_text(columns: Sequence[str], rows: Rows) -> Iterator[str]:
    """Return the lines of `columns` and `rows`, padded with spaces and never wrapped."""
    row_list = list(rows)
    cells = [
        [format_cell(value).translate(CONTROL_CHARACTERS).replace("\n", " ") for value in row]
        for row in (columns, *row_list)
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    pads = [str.rjust if numeric else str.ljust for numeric in find_numeric_columns(columns, row_list)]
    return ("  ".join(map(operator.call, pads, row, widths)).rstrip() for row in cells)


TABLE_FORMATTERS = {"markdown": format_markdown, "latex": format_latex, "csv": format_csv}


def _format_latex_cell(value: object) -> str:
    text = escape_latex(format_cell(value))
    return text.replace("-", "$-$") if isinstance(value, int | float | FormattedNumber) else text


def _collapse_whitespace(text: str) -> str:
    return " ".join(re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text).split())

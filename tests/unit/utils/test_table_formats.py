import csv
import io
import re

from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from nerp.utils.formatting import format_csv, format_latex, format_markdown
from support.synthetic_runs import UNSAFE_NAMES

special_text = st.text("ab1 =+-@\t\r\n,;\"'\\{}[]$&%#_^~<>|`*!", max_size=8)


@given(special_text)
def test_csv_escapes_formulas(name):
    rows = list(csv.reader(io.StringIO("\n".join(format_csv([name, "n"], [[name, -1.5]])), newline="")))
    assert [row[1] for row in rows] == ["n", "-1.5"]
    for text, _ in rows:
        assert text in (name, f"'{name}")
        assert not text.lstrip().startswith(("=", "+", "-", "@"))


@given(special_text | st.sampled_from(UNSAFE_NAMES))
def test_markdown_escapes_markup(name):
    tokens = MarkdownIt().enable("table").parse("\n".join(format_markdown(["name", "n"], [[name, 1.0]])))
    cells = [token.children for token in tokens if token.type == "inline"]
    assert {part.type for cell in cells for part in cell} == {"text"}
    assert ["".join(part.content for part in cell) for cell in cells] == ["name", "n", " ".join(name.split()), "1.00"]


@given(special_text)
def test_latex_escapes_special_characters(name):
    row = list(format_latex(["name"], [[name]]))[4].removesuffix(r" \\")
    unescaped = re.sub(
        r'\\[&%$#_{}]|\\text(backslash|ascii\w+|less|greater|bar)\{\}|\\texttt\{"\}|\{[\[\]*]?\}', "", row
    )
    assert not set(unescaped) & set('\\{}[]$&%#_^~<>|`*"\n')


def test_latex_table_layout():
    assert list(format_latex(["class_name", "gain"], [["<script>", -1.234], ["a'b", None], ["=1+1 & δ", 2]])) == [
        r"\begin{tabular}{lr}",
        r"\toprule",
        r"class\_name & gain \\",
        r"\midrule",
        r"\textless{}script\textgreater{} & $-$1.23 \\",
        r"a'b &  \\",
        r"=1+1 \& $\delta$ & 2 \\",
        r"\bottomrule",
        r"\end{tabular}",
    ]

"""Read user-supplied text, JSON and CSV files: class lists, manifests and pair files."""

import ast
import csv
import json
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from io import StringIO
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from nerp.errors import NerpError
from nerp.utils.formatting import FORMULA

DELIMITERS = ",;\t|"
HEADER_SEARCH_ROWS = 20  # a title and remarks may precede the header
DELIMITER_SAMPLE_CHARACTERS = 1 << 16
DELIMITER_SAMPLE_ROWS = 100
TABLE_SUFFIXES = (".csv", ".tsv")
SPREADSHEET_SUFFIXES = (".numbers", ".ods", ".xls", ".xlsx")
CODE_FENCE = re.compile(r"^```\w*$", re.MULTILINE)  # present in lists copied from a chat or a README
DIRECTIVE = re.compile(r"sep=.?|```\w*")  # Excel's delimiter declaration, or a code fence
HORIZONTAL_RULE = re.compile(r":?[-=_*~]{3,}:?")  # under a title, or under the header of a Markdown table
COMMENT = re.compile(r"(?:#+|//)\s")


class Row(NamedTuple):
    line_number: int
    cells: list[str]


@contextmanager
def _open_text(path: Path) -> Iterator[TextIO]:
    if path.suffix.lower() in SPREADSHEET_SUFFIXES:
        raise NerpError(f"{path} is a spreadsheet; save it as CSV in UTF-8.")
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield file
    except UnicodeError:
        raise NerpError(f"{path} is not UTF-8 text; save it as UTF-8.") from None


def read_text(path: Path, max_characters: int = -1) -> str:
    """Read up to `max_characters` of `path`, and remove Markdown code fences."""
    with _open_text(path) as file:
        text = file.read(max_characters)
        if "\0" in text:  # UTF-16 without a byte-order mark decodes as UTF-8 with NUL characters
            raise UnicodeError
    return CODE_FENCE.sub("", text) if "```" in text else text


def read_lines(path: Path) -> list[str]:
    """Return the non-blank lines of `path`, stripped."""
    return list(filter(None, map(str.strip, read_text(path).split("\n"))))


def read_json_lines(path: Path) -> Iterator[Any]:
    with _open_text(path) as file:
        for line_number, line in enumerate(file, start=1):
            if not line.strip():
                continue
            try:
                yield json.loads(line)
            except (ValueError, RecursionError):
                raise NerpError(
                    f"{path}, line {line_number} is not valid JSON; each line must be one object."
                ) from None


def read_json(path: Path) -> Any:
    """Parse `path` as JSON, and reject duplicate keys."""

    def build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        content = dict(pairs)
        if len(content) < len(pairs):
            [(duplicate_key, _)] = Counter(key for key, _ in pairs).most_common(1)
            raise NerpError(f"{path} has the key {duplicate_key!r} more than once.")
        return content

    try:
        return json.loads(read_text(path), object_pairs_hook=build_object)
    except (ValueError, RecursionError) as error:
        raise NerpError(f"{path} is not valid JSON: {error}.") from None


def parse_literal(text: str) -> Any:
    """Parse `text` as a list or mapping in JSON, Python or NumPy notation. Return None if it is neither."""
    with suppress(ValueError, RecursionError):
        content = json.loads(text)
        return content if isinstance(content, list | dict) else None
    # NumPy prints strings without commas between them, and Python would concatenate those.
    text = re.sub(r"""(?<=[^\s,:\[({]['"])\s+(?=['"])""", ",", text)
    with (
        suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError),
        warnings.catch_warnings(action="ignore"),
    ):
        content = json.loads(json.dumps(ast.literal_eval(text), default=sorted))
        return content if isinstance(content, list | dict) else None
    return None


def read_table(
    path: Path, count_recognized: Callable[[Row], int], split_on_spaces: Callable[[str], list[str]] | None = None
) -> tuple[str, Iterator[Row]]:
    """Detect the delimiter of `path`. Return it and an iterator over the rows, excluding comments.

    `count_recognized` counts the cells of a row that the caller recognizes, such as column names. The delimiter that
    maximizes this count in the first rows is selected, or else the one that splits the most rows. If no delimiter
    produces a recognized cell, `split_on_spaces` is tried on each line.
    """
    prefix = read_text(path, DELIMITER_SAMPLE_CHARACTERS)

    def parse_rows(file: TextIO, delimiter: str) -> Iterator[Row]:
        if split_on_spaces and delimiter == " ":
            raw_rows: Iterable[tuple[int, list[str]]] = enumerate(map(split_on_spaces, file), start=1)
        else:
            raw_rows = _parse_csv(file, delimiter, path)
        for row in _clean_rows(raw_rows):
            # NumPy writes its header as a comment.
            if not COMMENT.match(row.cells[0]) or (len(row.cells) > 1 and count_recognized(row)):
                yield row

    def score_delimiter(delimiter: str) -> tuple[int, int, int]:
        sample = list(islice(parse_rows(StringIO(prefix), delimiter), DELIMITER_SAMPLE_ROWS))
        header = max(sample[:HEADER_SEARCH_ROWS], key=count_recognized, default=None)
        if header and count_recognized(header):
            overlong_count = sum(len(row.cells) > len(header.cells) for row in sample)
            return count_recognized(header), len(header.cells), -overlong_count
        split_count = sum(len(row.cells) > 1 for row in sample)
        widths = {len(row.cells) for row in sample}
        return 0, split_count, -len(widths)

    def stream_rows(delimiter: str) -> Iterator[Row]:
        with _open_text(path) as file:
            yield from parse_rows(file, delimiter)

    delimiter = max(DELIMITERS, key=score_delimiter)
    recognized_count, width, _ = score_delimiter(delimiter)
    may_use_spaces = not recognized_count or (width == 1 and path.suffix.lower() not in TABLE_SUFFIXES)
    if split_on_spaces and may_use_spaces and score_delimiter(" ")[0]:
        delimiter = " "
    return delimiter, stream_rows(delimiter)


def _parse_csv(file: TextIO, delimiter: str, path: Path) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            yield reader.line_num, cells
    except csv.Error as error:
        raise NerpError(f"{path}, line {reader.line_num} is not CSV ({error}); check its quotes.") from None


def _clean_rows(raw_rows: Iterable[tuple[int, list[str]]]) -> Iterator[Row]:
    """Strip the cells of `raw_rows`, and drop trailing empty cells, blank rows, horizontal rules and directives."""
    for line_number, raw_cells in raw_rows:
        cells = list(map(str.strip, raw_cells))
        while cells and not cells[-1]:
            cells.pop()
        if not cells:
            continue
        if HORIZONTAL_RULE.fullmatch(cells[-1]) and all(map(HORIZONTAL_RULE.fullmatch, filter(None, cells))):
            continue
        if "'" in "".join(cells):  # a leading apostrophe escapes a spreadsheet formula
            cells = [cell[1:] if cell[:1] == "'" and FORMULA.match(cell, 1) else cell for cell in cells]
        if len(cells) > 1 or not DIRECTIVE.fullmatch(cells[0]):
            yield Row(line_number, cells)


def normalize_column_name(cell: str) -> str:
    """Remove case, spaces and punctuation from `cell`: `Class Name` and `class_name` both become `classname`."""
    return re.sub(r"[\W_]+", "", cell.casefold())

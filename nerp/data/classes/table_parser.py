"""Parse a class list in CSV, TSV or Markdown, with or without a header."""

import logging
import re
from collections.abc import Sequence
from itertools import islice, zip_longest
from pathlib import Path

from nerp.data.classes.columns import (
    CLASS_ID,
    FALLBACK_COLUMNS,
    IDENTIFYING_COLUMNS,
    LIST_COLUMNS,
    Columns,
    infer_column_names,
)
from nerp.data.classes.names import MAX_CLASSES, check_class_count, is_all_numeric
from nerp.data.classes.plain_text_parser import parse_plain_text
from nerp.data.text_files import HEADER_SEARCH_ROWS, Row, normalize_column_name, read_table
from nerp.errors import NerpError, format_truncated_list

logger = logging.getLogger(__name__)

LIST_SEPARATOR = re.compile("[;|]")  # between the texts in a cell of one of LIST_COLUMNS


def read_class_table(path: Path) -> Columns:
    delimiter, row_iterator = read_table(path, count_header_cells)
    max_row_count = HEADER_SEARCH_ROWS + MAX_CLASSES
    rows = list(islice(row_iterator, max_row_count + 1))
    if len(rows) > max_row_count:
        raise NerpError(f"{path} has more than {MAX_CLASSES:,} classes.")
    header_index = _find_header_index(rows, path)
    if header_index is None:
        return _parse_headerless_rows(rows, path)

    header = rows[header_index]
    # Concatenated files repeat the header.
    body = [row for row in rows[header_index + 1 :] if row.cells != header.cells or len(header.cells) == 1]
    column_names = [normalize_column_name(cell) for cell in header.cells]
    _check_table(column_names, body, delimiter, path)
    return {
        name: [LIST_SEPARATOR.sub("\n", cell) for cell in cells[1:]] if name in LIST_COLUMNS else cells[1:]
        for name, cells in zip(column_names, _to_columns([header, *body]), strict=True)
    }


def count_header_cells(row: Row) -> int:
    """Count the cells of `row` that are recognized column names. A row that starts with a class id has none."""
    if CLASS_ID.fullmatch(row.cells[0]):
        return 0
    recognized_names = IDENTIFYING_COLUMNS + FALLBACK_COLUMNS + LIST_COLUMNS
    return sum(normalize_column_name(cell) in recognized_names for cell in row.cells)


def _check_table(column_names: list[str], body: Sequence[Row], delimiter: str, path: Path) -> None:
    for row in body:
        if len(row.cells) > len(column_names):
            raise NerpError(
                f"{path}, line {row.line_number}: more cells than the header has; "
                f"quote names that contain {delimiter!r}."
            )
    for row in body:
        for name, cell in zip(column_names, row.cells, strict=False):
            if name in IDENTIFYING_COLUMNS and "\n" in cell:
                raise NerpError(f"{path}, line {row.line_number}: a name spans several lines; close its quotes.")
    for name in IDENTIFYING_COLUMNS + LIST_COLUMNS:
        if column_names.count(name) > 1:
            raise NerpError(f"{path} has two columns called {name!r}.")


def _find_header_index(rows: Sequence[Row], path: Path) -> int | None:
    """Return the index of the header in `rows`, or None.

    A class may also be named `label`, so a header below the first row must be wider than the preceding rows, have
    several recognized cells, or follow a blank line.
    """
    for index, row in enumerate(rows[:HEADER_SEARCH_ROWS]):
        recognized_count = count_header_cells(row)
        if not recognized_count:
            continue
        is_widest = all(len(previous.cells) < len(row.cells) for previous in rows[:index])
        if is_widest or recognized_count > 1 or rows[index - 1].line_number < row.line_number - 1:
            has_later_header = any(count_header_cells(later) > 1 for later in rows[index:HEADER_SEARCH_ROWS])
            if len(row.cells) > 1 or not has_later_header:
                return index
        elif len(row.cells) == 1:
            raise NerpError(
                f"{path}, line {row.line_number}: {row.cells[0]!r} may be a header; put the header on the first line."
            )
    return None


def _parse_headerless_rows(rows: Sequence[Row], path: Path) -> Columns:
    if len(rows) == 1 and len(rows[0].cells) > 2:
        return {"name": rows[0].cells}
    check_class_count(len(rows), path)
    for row in rows:
        if len(row.cells) != len(rows[-1].cells):
            raise NerpError(f"{path}, line {row.line_number}: the rows differ in length; add a header such as id,name.")
    first_cells = rows[0].cells
    columns = _to_columns(rows)
    if any(is_all_numeric(cells[1:]) and not is_all_numeric(cells[:1]) for cells in columns):
        raise NerpError(
            f"{path} has the header {format_truncated_list(first_cells)}; rename its columns to id and name."
        )
    named_columns = parse_plain_text(columns[0], path) if len(columns) == 1 else infer_column_names(columns, path)
    if not CLASS_ID.fullmatch(first_cells[0]) and named_columns["name"][0] in first_cells:
        logger.warning(
            "%s has no header such as id,name, so %s is its first class.", path, format_truncated_list(first_cells)
        )
    return named_columns


def _to_columns(rows: Sequence[Row]) -> list[Sequence[str]]:
    return list(zip_longest(*(row.cells for row in rows), fillvalue=""))

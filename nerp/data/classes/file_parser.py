"""Detect the format of a class list file, and parse it into columns of strings."""

import re
from pathlib import Path

from nerp.data.classes.columns import CLASS_ID, Columns
from nerp.data.classes.json_parser import parse_json_classes
from nerp.data.classes.names import MAX_CLASSES
from nerp.data.classes.plain_text_parser import BULLET, parse_plain_text
from nerp.data.classes.table_parser import count_header_cells, read_class_table
from nerp.data.text_files import (
    COMMENT,
    HEADER_SEARCH_ROWS,
    TABLE_SUFFIXES,
    Row,
    parse_literal,
    read_json,
    read_lines,
    read_text,
)
from nerp.errors import NerpError

MAX_FILE_BYTES = 32 << 20
ASSIGNMENT = re.compile(r"\A(?:\s*#.*\n)*\s*(?:[\w.]+(?::[^=\n]+)?\s*=\s*)?")  # precedes a list copied from code
TABLE_ROW = re.compile(rf"\|.+\||(?:{CLASS_ID.pattern})[,;|]\s*\D")  # a Markdown row, or an id and a name


def read_columns(path: Path) -> Columns:
    suffix = path.suffix.lower()
    if suffix in (".jsonl", ".parquet", ".yaml", ".yml"):
        raise NerpError(f"{path} cannot be read as a class list; save it as text, CSV or JSON.")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise NerpError(f"{path} is over {MAX_FILE_BYTES >> 20} MB, too large for at most {MAX_CLASSES:,} classes.")
    if suffix == ".json":
        return parse_json_classes(read_json(path), path)
    return read_class_table(path) if suffix in TABLE_SUFFIXES else _read_text_columns(path)


def _read_text_columns(path: Path) -> Columns:
    """Parse `path` as a JSON or Python literal, as a table, or else as plain text."""
    content = parse_literal(ASSIGNMENT.sub("", read_text(path)).strip().removesuffix(";"))
    if content is not None:
        return parse_json_classes(content, path)
    lines = read_lines(path)
    return read_class_table(path) if _is_table(lines) else parse_plain_text(lines, path)


def _is_table(lines: list[str]) -> bool:
    sample = [line for line in lines if not COMMENT.match(line)][:HEADER_SEARCH_ROWS]
    if len(sample) < 2 or BULLET.match(sample[-1]):
        return False
    has_header = count_header_cells(Row(0, re.split("[,;|]", sample[0]))) > 1
    table_row_count = sum("\t" in line or bool(TABLE_ROW.match(line)) for line in sample)
    return has_header or 2 * table_row_count > len(sample)

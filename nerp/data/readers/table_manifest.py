"""Read a manifest in CSV, TSV or space-separated text, or the rows that `json_manifest` produces."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path

from nerp.data.file_listing import IMAGE_SUFFIXES
from nerp.data.readers.json_manifest import JSON_SUFFIXES, iter_json_rows
from nerp.data.readers.manifest_columns import (
    COLUMN_NAMES_BY_ROLE,
    Manifest,
    ManifestEntry,
    MissingColumnError,
    assign_column_roles,
    find_columns,
)
from nerp.data.readers.path_resolver import resolve_entry_paths
from nerp.data.text_files import COMMENT, HEADER_SEARCH_ROWS, Row, read_table
from nerp.errors import NerpError

IMAGE_SUFFIX_PATTERN = "|".join(map(re.escape, IMAGE_SUFFIXES))
PATH_AND_LABEL = re.compile(rf"""["']?(.+?(?:{IMAGE_SUFFIX_PATTERN}))["']?(?:\s+"?(.*?)"?)?""", re.IGNORECASE)
ONE_HOT_VALUES = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False, "": False}
ROBOFLOW_MANIFEST = "_classes.csv"


def open_table_manifest(path: Path, cache: Path | None, *, with_labels: bool) -> Manifest:
    return Manifest(resolve_entry_paths(_iter_entries(path, with_labels), path, cache))


def _iter_entries(path: Path, with_labels: bool) -> Iterator[ManifestEntry]:
    if path.suffix.lower() in JSON_SUFFIXES:
        delimiter = ","
        rows = iter_json_rows(path)
    else:
        delimiter, rows = read_table(path, lambda row: _count_roles(row) or _is_image_row(row), _split_on_spaces)
    column_names, first_rows = _split_header(list(islice(rows, HEADER_SEARCH_ROWS)), path)
    one_hot_columns = _find_one_hot_columns(column_names, first_rows, path) if with_labels else {}
    role_candidates = ["" if index in one_hot_columns else name for index, name in enumerate(column_names)]
    index_by_role = assign_column_roles(
        role_candidates, path, with_labels=with_labels, is_one_hot=bool(one_hot_columns)
    )
    column_count = len(column_names)
    for _, cells in chain(first_rows, rows):
        cells += [""] * (column_count - len(cells))
        entry = {role: cells[index] for role, index in index_by_role.items()}
        if len(cells) > column_count:
            raise NerpError(
                f"{path} has too many cells in the row of {entry['path']!r}; quote values that contain {delimiter!r}."
            )
        if "\n" in "".join(entry.values()):
            raise NerpError(
                f"{path} has a value that spans several lines, at {entry['path'][:40]!r}; close its quotes."
            )
        if entry["path"].lstrip("\ufeff") == column_names[index_by_role["path"]]:
            continue  # concatenated files repeat the header
        if one_hot_columns:
            entry["label"] = _decode_one_hot(cells, one_hot_columns, entry["path"], path)
        yield entry


def _split_header(rows: list[Row], path: Path) -> tuple[list[str], list[Row]]:
    """Return the column names and the `rows` after the header. A table without a header is path, label, split."""
    if rows and _is_image_row(rows[0]):
        column_count = max(len(row.cells) for row in rows)
        return ["path", "label", "split"][:column_count], rows
    if not any(map(_count_roles, rows)):
        raise MissingColumnError(f"{path} needs a header that names a column of image paths, as in path,label.")
    header = max(rows, key=_count_roles)
    return header.cells, rows[rows.index(header) + 1 :]


def _is_image_row(row: Row) -> bool:
    return row.cells[0].lower().endswith(IMAGE_SUFFIXES)


def _count_roles(row: Row) -> int:
    """Count the roles that have a column if `row` is the header. Return 0 if it has no path column."""
    if not find_columns(row.cells, "path"):
        return 0
    return sum(bool(find_columns(row.cells, role)) for role in COLUMN_NAMES_BY_ROLE)


def _split_on_spaces(line: str) -> list[str]:
    """Split `line` as `PATH LABEL`, where both may contain spaces."""
    if COMMENT.match(line) or find_columns([line], "path"):
        return [line]
    unquoted_line = line.strip().strip("\"'")
    if unquoted_line.lower().endswith(IMAGE_SUFFIXES):
        return [unquoted_line]
    match = PATH_AND_LABEL.fullmatch(line.strip())
    return list(match.groups("")) if match else line.split()


def _find_one_hot_columns(column_names: Sequence[str], rows: Sequence[Row], path: Path) -> dict[int, str]:
    """Return the class name by column index if `rows` have a 0/1 column per class instead of a label column."""
    if path.name == ROBOFLOW_MANIFEST:  # its class names may equal role names
        return dict(enumerate(column_names[1:], start=1))
    if find_columns(column_names, "label") or find_columns(column_names, "name"):
        return {}
    role_indices = {*find_columns(column_names, "path"), *find_columns(column_names, "split")}
    candidates = {index: name for index, name in enumerate(column_names) if name and index not in role_indices}
    values = {row.cells[index].lower() for row in rows for index in candidates if index < len(row.cells)}
    return candidates if len(candidates) > 1 and any(values) and values <= ONE_HOT_VALUES.keys() else {}


def _decode_one_hot(cells: Sequence[str], one_hot_columns: Mapping[int, str], image_path: str, path: Path) -> str:
    """Return the classes of `one_hot_columns` that are set in `cells`, as a JSON list."""
    labels = []
    for index, class_name in one_hot_columns.items():
        is_set = ONE_HOT_VALUES.get(cells[index].lower())
        if is_set is None:
            raise NerpError(
                f"{path} must mark each class with 0 or 1, but has {cells[index]!r} in the row of {image_path!r}."
            )
        if is_set:
            labels.append(class_name)
    return json.dumps(labels)

"""Parse a class list from decoded JSON: a list of names, rows or objects, or a mapping."""

import logging
from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from nerp.data.classes.columns import CLASS_ID, IS_BASE_BY_VALUE, LIST_COLUMNS, Columns, infer_column_names
from nerp.data.classes.names import check_class_count
from nerp.data.readers.split_names import parse_split_name
from nerp.data.text_files import normalize_column_name
from nerp.errors import NerpError

logger = logging.getLogger(__name__)

# Top-level keys whose value is the class list, in decreasing priority.
WRAPPER_KEYS = ("id2label", "classes", "classnames", "names", "labels", "categories", "label2id", "classtoidx")
MAX_COLUMNS = 100


def parse_json_classes(content: Any, path: Path) -> Columns:
    entries = _extract_entries(content, path)
    check_class_count(len(entries), path)
    if all(isinstance(entry, dict) for entry in entries):
        keys = dict.fromkeys(key for entry in entries for key in entry)
        return {normalize_column_name(key): _extract_column(entries, key, path) for key in islice(keys, MAX_COLUMNS)}
    rows = [entry if isinstance(entry, list) else [entry] for entry in entries]
    if len(set(map(len, rows))) > 1 or not all(row and all(type(cell) in (str, int) for cell in row) for row in rows):
        raise NerpError(
            f'{path} must contain a list of class names, {{"id": "name", ...}} or a list of objects, '
            'as in [{"name": "ant", "descriptions": ["a small insect"]}, ...].'
        )
    return infer_column_names([list(map(_format_cell, cells)) for cells in zip(*rows, strict=True)], path)


def _extract_entries(content: Any, path: Path) -> list[Any]:
    """Return one entry per class in `content`: a name, a list of values or an object."""
    if not isinstance(content, dict):
        return content if isinstance(content, list) else [content]
    check_class_count(len(content), path, min_count=0)
    containers = {normalize_column_name(key): value for key, value in content.items() if isinstance(value, list | dict)}
    for key in WRAPPER_KEYS:
        if key in containers:
            return _extract_entries(containers[key], path)
    has_base_novel_keys = bool(containers.keys() & {"base", "novel", "unseen"})
    has_split_keys = len(containers) > 1 and all(map(parse_split_name, containers))
    if (has_base_novel_keys or has_split_keys) and all(isinstance(value, list) for value in containers.values()):
        raise NerpError(f'{path} must list its classes together, as in [{{"name": "ant", "split": "base"}}, ...].')
    if len(content) == len(containers) == 1:
        return _extract_entries(next(iter(containers.values())), path)
    if content and all(_is_description_list(key, value) for key, value in content.items()):
        logger.warning(
            "The keys of %s, such as %r, are read as classes, and their lists as descriptions.", path, min(content)
        )
        return [{"name": name, "descriptions": texts} for name, texts in content.items()]
    return [_add_key_to_entry(key, value) for key, value in content.items()]


def _is_description_list(key: str, value: Any) -> bool:
    """Return whether `key` and `value` are a class and its descriptions, rather than an id and [name, split]."""
    if CLASS_ID.fullmatch(key) or not isinstance(value, list):
        return False
    return all(isinstance(text, str) and text.lower() not in IS_BASE_BY_VALUE for text in value)


def _add_key_to_entry(key: str, entry: Any) -> Any:
    if isinstance(entry, dict):
        return {"index" if "id" in entry else "id": key} | entry
    return [key, *entry] if isinstance(entry, list) else [key, entry]


def _extract_column(entries: Sequence[Mapping[str, Any]], key: str, path: Path) -> list[str]:
    values = [entry.get(key) for entry in entries]
    if normalize_column_name(key) not in LIST_COLUMNS:
        return list(map(_format_cell, values))
    cells = []
    for class_number, value in enumerate(values, start=1):
        texts: list[Any] = value if isinstance(value, list) else [value]
        if value is None:
            texts = []
        if not all(isinstance(text, str) for text in texts):
            raise NerpError(f"The {key} of class {class_number} in {path} must be a list of strings.")
        cells.append("\n".join(" ".join(text.split()) for text in texts))
    return cells


def _format_cell(value: Any) -> str:
    return "" if value is None or isinstance(value, list | dict) else str(value).strip()

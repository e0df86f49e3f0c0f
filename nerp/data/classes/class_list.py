"""The class list: each class's id, display name, base or novel flag, synonyms and descriptions."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from nerp.data.classes.columns import (
    FALLBACK_COLUMNS,
    IDENTIFYING_COLUMNS,
    IS_BASE_BY_VALUE,
    LIST_COLUMNS,
    NAME_COLUMNS,
    Columns,
    is_split_column,
)
from nerp.data.classes.file_parser import read_columns
from nerp.data.classes.name_validation import check_names
from nerp.data.classes.names import check_class_count, is_all_numeric, normalize_unicode, validate_class_names
from nerp.errors import NerpError, format_truncated_list

logger = logging.getLogger(__name__)

MAX_TEXT_LENGTH = 1000
TRUE_VALUES = ("1", "true", "yes", "y", "x")
FALSE_VALUES = ("0", "false", "no", "n", "")


@dataclass(frozen=True)
class ClassList:
    ids: tuple[str, ...]  # as in directory names or manifest labels
    names: tuple[str, ...]  # display names for tables and graphs
    is_base: tuple[bool, ...] | None = None
    numeric_ids: tuple[str, ...] | None = field(default=None, compare=False)
    """A numeric column that the list has in addition to `ids`."""
    verbatim_indices: frozenset[int] = field(default=frozenset(), compare=False)
    """The classes that have both an id and a name. Prompts use these names unchanged."""
    synonyms: Mapping[int, tuple[str, ...]] = field(default_factory=dict)  # by class index
    descriptions: Mapping[int, tuple[str, ...]] = field(default_factory=dict)  # by class index


def read_class_names(path: Path) -> tuple[str, ...]:
    """Read the display names of the class list in `path`."""
    return read_class_list(path).names


def read_class_list(path: Path) -> ClassList:
    columns = read_columns(path.expanduser())
    split_column = next((name for name, cells in columns.items() if is_split_column(name, cells)), None)
    name_columns = _select_name_columns(columns, split_column, path)
    for cells in name_columns:
        check_names(cells, path)

    name_columns.sort(key=is_all_numeric, reverse=True)
    numeric_ids = tuple(name_columns.pop(0)) if len(name_columns) > 2 and is_all_numeric(name_columns[0]) else None
    ids = validate_class_names(name_columns[0], path)
    names = name_columns[-1]
    verbatim_indices = frozenset(index for index, name in enumerate(names) if name and len(name_columns) > 1)
    if not is_all_numeric(ids):  # a blank name defaults to the id
        names = [name or class_id for class_id, name in zip(ids, names, strict=True)]
    is_base = None if split_column is None else _parse_base_flags(split_column, columns[split_column], ids, path)
    synonyms = _parse_text_lists(columns, "synonyms", ids, path)
    descriptions = _parse_text_lists(columns, "descriptions", ids, path)
    display_names = validate_class_names(names, path)
    return ClassList(ids, display_names, is_base, numeric_ids, verbatim_indices, synonyms, descriptions)


def _select_name_columns(columns: Columns, split_column: str | None, path: Path) -> list[Sequence[str]]:
    """Return the id and name columns among `columns`, ids first, and warn of ignored columns."""
    candidates = {
        name: cells for name, cells in columns.items() if name not in (split_column, *LIST_COLUMNS) and any(cells)
    }
    name_columns = [candidates[name] for name in IDENTIFYING_COLUMNS if name in candidates]
    if all(is_all_numeric(candidates[name]) for name in NAME_COLUMNS if name in candidates):
        name_columns += [candidates[name] for name in FALLBACK_COLUMNS if name in candidates][:1]
    ignored_columns = [name for name in candidates if name and name not in (*IDENTIFYING_COLUMNS, *FALLBACK_COLUMNS)]
    check_class_count(max(map(len, columns.values()), default=0), path)
    if not name_columns or (ignored_columns and all(map(is_all_numeric, name_columns))):
        raise NerpError(f"{path} needs a column called name, but has {format_truncated_list(list(columns), 8)}.")
    if ignored_columns and len(name_columns) == 1:
        ignored_names = format_truncated_list(ignored_columns)
        logger.warning("%s: ignored %s; the column for prompts must be named display_name.", path, ignored_names)
    for name in ("synonym", "description"):
        if name in columns and columns[name] not in name_columns:
            logger.warning("%s: ignored %r; to add it to the prompts, rename it to %ss.", path, name, name)
    return name_columns


def _parse_text_lists(columns: Columns, column_name: str, ids: Sequence[str], path: Path) -> dict[int, tuple[str, ...]]:
    """Split each cell of `column_name` into lines, and return the non-empty results by class index."""
    texts_by_index = {}
    for index, cell in enumerate(columns.get(column_name, ())):
        texts = tuple(filter(None, map(normalize_unicode, cell.split("\n"))))
        if any(len(text) > MAX_TEXT_LENGTH for text in texts):
            raise NerpError(
                f"One of the {column_name} of {ids[index]!r} in {path} is over {MAX_TEXT_LENGTH:,} characters."
            )
        if texts:
            texts_by_index[index] = texts
    return texts_by_index


def _parse_base_flags(column_name: str, cells: Sequence[str], ids: Sequence[str], path: Path) -> tuple[bool, ...]:
    """Parse `cells` as base or novel. Booleans are accepted if `column_name` is one such as `base` or `isnovel`."""
    is_base_by_value = dict(IS_BASE_BY_VALUE)
    true_means_base = IS_BASE_BY_VALUE.get(column_name.removeprefix("is"))
    if true_means_base is not None:
        is_base_by_value |= dict.fromkeys(TRUE_VALUES, true_means_base)
        is_base_by_value |= dict.fromkeys(FALSE_VALUES, not true_means_base)
    for class_id, cell in zip(ids, cells, strict=True):
        if cell.lower() not in is_base_by_value:
            raise NerpError(f"{path} marks {class_id!r} as {cell!r}, which is neither base nor novel.")
    return tuple(is_base_by_value[cell.lower()] for cell in cells)

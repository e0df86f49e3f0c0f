"""Resolve `--class-balance` to the expected fraction of each class in the pool."""

import re
from collections.abc import Callable, Iterator
from itertools import dropwhile
from pathlib import Path

import numpy as np

from nerp.correctors.pool.balance import validate_class_balance
from nerp.data.classes.names import NameIndex
from nerp.data.dataset import Dataset
from nerp.data.text_files import Row, read_json, read_table
from nerp.errors import NerpError, format_truncated_list
from nerp.utils.arrays import Floats

# A comma before exactly three digits may be a thousands separator, so it is accepted only after a zero.
NUMBER = re.compile(r"\+?(\d+\.?\d*|\.\d+|0,\d+|\d+,(?!\d{3}\b)\d+)([eE][-+]?\d+)?")


def resolve_class_balance(class_balance: str, dataset: Dataset) -> Floats | None:
    """Return fractions [C] for the classes of `dataset`, or None if `class_balance` is "unknown"."""
    if class_balance in ("unknown", "even"):
        return validate_class_balance(class_balance, len(dataset.ids))
    path = Path(class_balance).expanduser()
    if not path.is_file():
        raise NerpError(f"--class-balance must be unknown, even or an existing file, got {class_balance!r}.")
    return validate_class_balance(_read_class_weights(path, dataset), len(dataset.ids))


def _read_class_weights(path: Path, dataset: Dataset) -> Floats:
    """Read a JSON object or a two-column table that maps each class to a fraction, a percentage or a count."""
    id_index = NameIndex(dataset.ids)
    name_index = NameIndex(dataset.classes)

    def find_classes(name: str) -> list[int]:
        return id_index.find_indices(name) or name_index.find_indices(name)

    def count_class_cells(row: Row) -> int:
        return int(len(row.cells) == 2 and bool(find_classes(row.cells[0])))

    if path.suffix.lower() == ".json":
        entries = _iter_json_entries(path)
    else:
        entries = _iter_table_entries(path, list(read_table(path, count_class_cells)[1]), count_class_cells)

    weights = np.full(len(dataset.ids), np.nan)
    for location, name, text in entries:
        indices = find_classes(name)
        if len(indices) != 1:
            raise NerpError(f"{location}: {name!r} must match one class, but matches {len(indices)}.")
        if not np.isnan(weights[indices[0]]):
            raise NerpError(f"{location}: the class {name!r} is listed more than once.")
        weights[indices[0]] = _parse_weight(text, location)
    missing = [dataset.ids[index] for index in np.flatnonzero(np.isnan(weights))]
    if missing:
        raise NerpError(
            f"{path} has no fraction for {format_truncated_list(missing)}; "
            "it needs two columns, class then fraction, as in `cat,0.25`, with 0 for an absent class."
        )
    if not weights.any():
        raise NerpError(f"{path} must contain a positive fraction, but all are 0.")
    return weights


def _iter_json_entries(path: Path) -> Iterator[tuple[str, str, str]]:
    content = read_json(path)
    if not isinstance(content, dict):
        raise NerpError(f'{path} must be a JSON object such as {{"cat": 0.25, "dog": 0.75}}.')
    for name, value in content.items():
        yield f"{path}, key {name!r}", name, str(value)


def _iter_table_entries(
    path: Path, rows: list[Row], count_class_cells: Callable[[Row], int]
) -> Iterator[tuple[str, str, str]]:
    """Skip any title and header: the leading rows that are neither a class nor a name with a number."""
    for row in dropwhile(lambda row: not count_class_cells(row) and not NUMBER.fullmatch(row.cells[-1]), rows):
        location = f"{path}, line {row.line_number}"
        if len(row.cells) != 2:
            raise NerpError(f"{location} must have two cells, a class and its fraction, got {len(row.cells)}.")
        yield location, row.cells[0], row.cells[1]


def _parse_weight(text: str, location: str) -> float:
    number = text.removesuffix("%").strip()
    weight = float(number.replace(",", ".")) if NUMBER.fullmatch(number) else np.nan
    if not np.isfinite(weight):
        raise NerpError(f"{location}: the fraction must be a non-negative number such as 0.25 or 25%, got {text!r}.")
    return weight / 100 if text.endswith("%") else weight

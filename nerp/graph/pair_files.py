"""Read user-defined class pairs from JSON or CSV."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from nerp.data.classes.names import NameIndex
from nerp.data.text_files import Row, normalize_column_name, read_json, read_table
from nerp.errors import NerpError, format_truncated_list
from nerp.graph.graph import Answer, resolve_class_names

logger = logging.getLogger(__name__)

JsonPairs = list[tuple[str, str]] | dict[str, list[str]]
LocatedRows = Iterator[tuple[str, Sequence[str]]]  # each row's location, for error messages, and its cells

JSON_ADAPTER: TypeAdapter[JsonPairs] = TypeAdapter(JsonPairs)
PAIR_COLUMNS = ("classa", "classb")
MAX_REPORTED_NAMES = 20


def read_pairs(
    path: Path, classes: Sequence[str], graph_name: str, *, skip_unknown: bool = False
) -> tuple[Answer, ...]:
    """Read the pairs of `classes` in `path`, grouped by their first class.

    With `skip_unknown`, pairs that contain an unknown class are logged and excluded, and a JSON file may be empty.
    """
    index = NameIndex(classes)
    is_json = path.suffix.lower() == ".json"
    rows = _read_json_rows(path) if is_json else _read_csv_rows(path, index)
    neighbours = defaultdict(list)
    unknown_names: list[str] = []
    for location, cells in rows:
        if len(cells) != 2:
            raise NerpError(f"{path}, {location}: a pair must have two class names, got {len(cells)}.")
        unmatched = [name for name in cells if index.find_name(name) is None]
        if skip_unknown and unmatched:
            unknown_names += unmatched
            continue
        try:
            first, second = resolve_class_names(index, cells, graph_name)
        except NerpError as error:
            raise NerpError(f"{path}, {location}: {error}") from None
        if first == second:
            raise NerpError(f"{path}, {location}: {first!r} is paired with itself.")
        neighbours[first].append(second)

    if unknown_names:
        unique_names = list(dict.fromkeys(unknown_names))
        if not neighbours:
            names = format_truncated_list(unique_names)
            raise NerpError(f"No pair in {path} joins two classes of {graph_name}, which has no {names}.")
        names = format_truncated_list(unique_names, MAX_REPORTED_NAMES)
        logger.warning("Skipping the pairs in %s with classes that are not in %s: %s.", path, graph_name, names)
    if not neighbours and not (skip_unknown and is_json):
        raise NerpError(f"{path} contains no pairs.")
    return tuple(Answer(class_name=name, named=tuple(dict.fromkeys(neighbours[name]))) for name in sorted(neighbours))


def _read_json_rows(path: Path) -> LocatedRows:
    try:
        pairs = JSON_ADAPTER.validate_python(read_json(path))
    except ValidationError:
        raise NerpError(f'{path} must contain [["a", "b"], ...] or {{"a": ["b", ...], ...}}.') from None
    if isinstance(pairs, dict):
        pairs = [(first, second) for first, neighbours in pairs.items() for second in neighbours]
    return ((f"pair {number}", pair) for number, pair in enumerate(pairs, start=1))


def _read_csv_rows(path: Path, index: NameIndex) -> LocatedRows:
    def count_classes(row: Row) -> int:
        return sum(index.find_name(cell) is not None for cell in row.cells)

    rows = list(read_table(path, count_classes)[1])
    first_data_row = next((row_index for row_index, row in enumerate(rows) if count_classes(row)), 0)
    header = [normalize_column_name(cell) for cell in rows[first_data_row - 1].cells] if first_data_row else []
    if set(PAIR_COLUMNS) <= set(header):
        columns = [header.index(name) for name in PAIR_COLUMNS]
        rows = [
            Row(line_number, [cells[column] for column in columns if column < len(cells)])
            for line_number, cells in rows[first_data_row:]
        ]
    elif first_data_row:
        logger.info("Using line %d of %s as the header, since it contains no class name", rows[0].line_number, path)
        rows = rows[1:]
    return ((f"line {line_number}", [cell for cell in cells if cell]) for line_number, cells in rows)

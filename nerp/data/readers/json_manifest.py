"""Convert a JSON manifest to table rows. It is a list of objects, or has the layout of CoOp or FiftyOne."""

import json
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from nerp.data.file_listing import IMAGE_SUFFIXES
from nerp.data.readers.split_names import parse_split_name
from nerp.data.text_files import Row, read_json, read_json_lines
from nerp.errors import NerpError

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
HEADER_SAMPLE_SIZE = 1000  # the header is the union of the keys of this many objects


def iter_json_rows(path: Path) -> Iterator[Row]:
    """Yield a header, then one row per object in `path`. Values other than strings are serialized as JSON."""
    raw_records = _extract_records(read_json(path), path) if path.suffix.lower() == ".json" else read_json_lines(path)
    records = (_validate_record(record, path) for record in raw_records)
    first_records = list(islice(records, HEADER_SAMPLE_SIZE))
    column_names = list(dict.fromkeys(key for record in first_records for key in record))
    if not column_names:
        return
    yield Row(0, column_names)
    for line_number, record in enumerate(chain(first_records, records), start=1):
        yield Row(line_number, [_format_cell(record.get(name)) for name in column_names])


def _extract_records(content: Any, path: Path) -> list[Any]:
    match content:
        case list():
            return content
        case {"images": list(), "annotations": list()}:
            raise NerpError(f"{path} contains COCO annotations, which are not supported; export a CSV of path,label.")
        case {"labels": dict(labels)}:  # FiftyOne
            names = dict(enumerate(content["classes"])) if isinstance(content.get("classes"), list) else {}
            return [
                {"path": image, "label": label, "label_name": names.get(label) if isinstance(label, int) else None}
                for image, label in labels.items()
            ]
        case dict() if all(parse_split_name(key) and isinstance(rows, list) for key, rows in content.items()):
            return [_build_split_record(row, split, path) for split, rows in content.items() for row in rows]
        case dict() if all(key.lower().endswith(IMAGE_SUFFIXES) for key in content):
            return [{"path": image, "label": label} for image, label in content.items()]
    raise _build_format_error(path)


def _build_split_record(row: Any, split: str, path: Path) -> dict[str, Any]:
    """Add `split` to `row`, which is an object or CoOp's [path, label, class name]."""
    record = dict(zip(("path", "label", "label_name"), row, strict=False)) if isinstance(row, list) else row
    return _validate_record(record, path) | {"split": split}


def _validate_record(record: Any, path: Path) -> dict[str, Any]:
    if not isinstance(record, dict):
        raise _build_format_error(path)
    return record


def _build_format_error(path: Path) -> NerpError:
    return NerpError(f'{path} must list an object for each image, as in {{"path": "a.jpg", "label": "ant"}}.')


def _format_cell(value: Any) -> str:
    if value is None:
        return ""
    return value.strip() if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

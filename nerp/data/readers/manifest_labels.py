"""Convert manifest entries to classes and splits."""

import logging
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from nerp.data.classes.names import (
    SPREADSHEET_ERROR,
    UNLABELLED_NAME,
    check_class_count,
    is_all_numeric,
    make_match_key,
    normalize_unicode,
)
from nerp.data.dataset import LabelledImages, Split
from nerp.data.readers.manifest_columns import ManifestEntry
from nerp.data.readers.parquet_images import get_display_path
from nerp.data.readers.split_names import SPLIT_ALIASES, parse_split_name
from nerp.data.text_files import parse_literal
from nerp.errors import NerpError, format_truncated_list

logger = logging.getLogger(__name__)

NULL_LABELS = {"", "-1", "-1.0", "<NA>", "N/A", "n/a", "NA", "NaN", "nan", "NULL", "null", "\\N"}
SCIENTIFIC_NOTATION = re.compile(r"-?[0-9](?:\.[0-9]+)?[eE]\+0[0-9]")  # the default format of `numpy.savetxt`


def build_labelled_images(
    entries: Sequence[ManifestEntry],
    source: Path,
    requested_splits: Sequence[str],
    known_classes: Collection[str],
    declared_classes: Sequence[str] = (),
) -> LabelledImages:
    """Group `entries` by class and split. `declared_classes` names the labels 0, 1, ..., if `source` declares them."""
    # An entry with an invalid split is kept, so that it is reported below.
    entries = [e for e in entries if (parse_split_name(e["split"]) or requested_splits[0]) in requested_splits]
    path_by_cell = {entry["label"]: entry["path"] for entry in reversed(entries)}
    label_by_cell = {
        cell: cell if cell in known_classes else _parse_label(cell, path, source) for cell, path in path_by_cell.items()
    }
    path_by_label = {label: path_by_cell[cell] for cell, label in label_by_cell.items() if label}
    _check_single_labels(path_by_label, source, known_classes)

    labelled_entries = []
    unlabelled_paths = []
    for entry in entries:
        label = label_by_cell[entry["label"]]
        if label:
            labelled_entries.append(entry if label == entry["label"] else entry | {"label": label})
        else:
            unlabelled_paths.append(entry["path"])
    if not labelled_entries:
        return LabelledImages((), {}, unlabelled_paths=unlabelled_paths)
    if unlabelled_paths:
        null_cells = sorted(cell for cell, label in label_by_cell.items() if not label and cell.strip("[]"))
        detail = f" ({format_truncated_list(null_cells)} is read as no label)" if null_cells else ""
        count = f"{len(unlabelled_paths):,}"
        logger.warning("%s of the images in %s have no label%s, and are excluded.", count, source, detail)

    classes, index_by_label = _index_classes(labelled_entries, declared_classes, source)
    splits = _group_by_split(labelled_entries, index_by_label, source)
    return LabelledImages(classes, splits, bool(declared_classes), unlabelled_paths)


def _group_by_split(
    entries: Sequence[ManifestEntry], index_by_label: Mapping[str, int], source: Path
) -> dict[str, Split]:
    """Build the splits of `entries`, sorted by class and path like class directories, so row order has no effect."""
    index_by_path: dict[str, int] = {}
    paths_by_split = defaultdict(set)
    for entry in entries:
        path = entry["path"]
        class_index = index_by_label[entry["label"]]
        split = parse_split_name(entry["split"])
        if split is None:
            raise NerpError(
                f"{source} gives {get_display_path(path)} the split {entry['split']!r}, not train, val or test; "
                "correct it, or rename the column if it is not a split column."
            )
        if index_by_path.setdefault(path, class_index) != class_index:
            raise NerpError(f"{source} gives {get_display_path(path)} two labels; an image must have one class.")
        paths_by_split[split].add(path)
    splits = {}
    for split, paths in paths_by_split.items():
        sorted_paths = sorted(sorted(paths), key=index_by_path.__getitem__)
        splits[split] = Split.from_items((path, index_by_path[path]) for path in sorted_paths)
    return splits


def _index_classes(
    entries: Sequence[ManifestEntry], declared_classes: Sequence[str], source: Path
) -> tuple[Sequence[str], dict[str, int]]:
    """Return the ordered class names of `entries`, and the class index of each label.

    A numeric label is named by `declared_classes` or by the name column.
    """
    key_by_label = {label: normalize_unicode(label) for label in {entry["label"] for entry in entries}}
    check_class_count(len(key_by_label), source, min_count=1)
    is_numeric = is_all_numeric(key_by_label)
    if is_numeric and declared_classes:
        key_by_label = {label: make_match_key(label) for label in key_by_label}
        keys = list(map(str, range(len(declared_classes))))
        out_of_range = sorted(set(key_by_label.values()) - set(keys))
        if out_of_range:
            raise NerpError(f"{source} has the label {out_of_range[0]}, but declares only {len(keys)} classes.")
        classes = declared_classes
    elif is_numeric:
        key_by_label = {label: label.partition(".")[0] for label in key_by_label}
        keys = sorted(set(key_by_label.values()), key=lambda key: (int(key), key))
        name_by_key: dict[str, str] = {}
        for label, name in dict.fromkeys((entry["label"], entry["name"]) for entry in entries if entry.get("name")):
            first_name = name_by_key.setdefault(key_by_label[label], normalize_unicode(name))
            if first_name != normalize_unicode(name):
                raise NerpError(f"{source} names the label {key_by_label[label]} both {first_name!r} and {name!r}.")
        classes = [name_by_key.get(key, key) for key in keys]
    else:
        keys = sorted(set(key_by_label.values()))
        classes = keys
    index_by_key = {key: index for index, key in enumerate(keys)}
    return classes, {label: index_by_key[key] for label, key in key_by_label.items()}


def _parse_label(cell: str, image_path: str, source: Path) -> str:
    """Return the label in `cell`, or "" for a null value. Labelling tools wrap the label in a list or an object."""
    content = parse_literal(cell) if cell.startswith(("[", "(", "{")) else None
    if content is not None:
        if isinstance(content, dict):
            content = content.get("choices", content.get("label", content))
        values = content if isinstance(content, list) else [content]
        if any(isinstance(value, list | dict) for value in values):
            raise NerpError(
                f"{source} has JSON for the label of {get_display_path(image_path)}; replace it by the class name."
            )
        labels = list(dict.fromkeys(str(value) for value in values if value is not None))
        if len(labels) > 1:
            raise _build_multi_label_error(labels, image_path, source)
        cell = labels[0].strip() if labels else ""
    if SCIENTIFIC_NOTATION.fullmatch(cell) and float(cell).is_integer():
        cell = str(int(float(cell)))
    is_null = cell in NULL_LABELS or SPREADSHEET_ERROR.fullmatch(cell) or UNLABELLED_NAME.fullmatch(cell)
    return "" if is_null else cell


def _check_single_labels(path_by_label: dict[str, str], source: Path, known_classes: Collection[str]) -> None:
    """Reject labels in `path_by_label` that concatenate several labels, or a class and a split."""
    for label, image_path in path_by_label.items():
        parts = re.split(r"\s*[,;|]\s*", label)
        is_label_list = len(parts) > 1 and all(part in path_by_label or part in known_classes for part in parts)
        is_number_list = re.fullmatch(r"[0-9]+(?:[ ,;|]+[0-9]+)+", label)
        if label not in known_classes and (is_label_list or is_number_list):
            raise _build_multi_label_error(parts if len(parts) > 1 else label.split(), image_path, source)
    trailing_splits = {SPLIT_ALIASES.get(label.partition(" ")[2].rpartition(" ")[2]) for label in path_by_label}
    if len(trailing_splits) > 1 and None not in trailing_splits:
        raise NerpError(
            f"The labels of {source} end in a split, as {min(path_by_label)!r} does; separate the columns with commas."
        )


def _build_multi_label_error(labels: Sequence[str], image_path: str, source: Path) -> NerpError:
    return NerpError(
        f"{source} gives {get_display_path(image_path)} the labels {format_truncated_list(labels)}; "
        "an image must have one class, so keep one label or delete the row."
    )

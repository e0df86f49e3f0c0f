"""Readers for the layouts of the standard datasets. Each returns the class names and the train, val and test splits."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from pydantic import NonNegativeInt, TypeAdapter, ValidationError

from nerp.data.dataset import SPLITS, Split
from nerp.data.file_listing import list_subdirectories
from nerp.data.readers.class_directories import list_class_images
from nerp.data.text_files import read_json, read_lines
from nerp.errors import NerpError, format_truncated_list

ClassesAndSplits = tuple[Sequence[str], Split, Split, Split]

SPLIT_ROWS = TypeAdapter(list[tuple[str, NonNegativeInt, str]])


def read_split_file(image_directory: Path, index_file: Path) -> ClassesAndSplits:
    """Read a `split_zhou` file: `index_file` maps each split to rows of [path, label, class name]."""
    content = read_json(index_file)
    try:
        split_rows = [SPLIT_ROWS.validate_python(content[name]) for name in SPLITS]
    except (KeyError, TypeError, ValidationError):
        raise NerpError(f"{index_file} must map train, val and test to lists of [path, label, name].") from None
    label_name_pairs = sorted({(label, name) for rows in split_rows for _, label, name in rows})
    for expected_label, (label, name) in enumerate(label_name_pairs):
        if label > expected_label:
            raise NerpError(f"{index_file} has no image of label {expected_label} (see {name!r}).")
        if label < expected_label:
            raise NerpError(f"{index_file} gives label {label} two names (see {name!r}).")
    train, val, test = (
        Split.from_items((f"{image_directory}{os.sep}{path}", label) for path, label, _ in rows) for rows in split_rows
    )
    return [name for _, name in label_name_pairs], train, val, test


def read_aircraft(image_directory: Path, index_file: Path) -> ClassesAndSplits:
    """Read FGVC-Aircraft: `index_file` lists the variants in label order, and each split has lines of `ID VARIANT`."""
    classes = read_lines(index_file)
    label_by_name = {name: label for label, name in enumerate(classes)}
    splits = []
    for split in SPLITS:
        split_file = index_file.with_name(f"images_variant_{split}.txt")
        name_by_id = _read_names_by_id(split_file)
        unknown_names = sorted(set(name_by_id.values()) - label_by_name.keys())
        if unknown_names:
            raise NerpError(
                f"{split_file} lists {format_truncated_list(unknown_names)}, which is not in {index_file.name}."
            )
        items = ((str(image_directory / f"{id_}.jpg"), label_by_name[name]) for id_, name in name_by_id.items())
        splits.append(Split.from_items(items))
    train, val, test = splits
    return classes, train, val, test


def read_wordnet_directories(image_directory: Path, index_file: Path) -> ClassesAndSplits:
    """Read a test-only dataset whose classes are the WordNet ids that have a directory in `image_directory`."""
    ids = list_subdirectories(image_directory)
    classes = _read_wordnet_names(ids, index_file)
    return classes, Split.from_items(), Split.from_items(), list_class_images(image_directory, ids)


def read_imagenet(image_directory: Path, index_file: Path) -> ClassesAndSplits:
    """Read ImageNet. `val` in `image_directory` is the test split, so the validation split is empty."""
    train_directory = image_directory / "train"
    test_directory = image_directory / "val"
    test_ids = list_subdirectories(test_directory)
    train_ids = list_subdirectories(train_directory) if train_directory.is_dir() else []
    ids = sorted({*test_ids, *train_ids})
    classes = _read_wordnet_names(ids, index_file)
    return classes, list_class_images(train_directory, ids), Split.from_items(), list_class_images(test_directory, ids)


def read_numbered_directories(image_directory: Path, index_file: Path) -> ClassesAndSplits:
    """Read a test-only dataset whose directories in `image_directory` are named by ImageNet label."""
    classes = [name for _, name in sorted(_read_names_by_id(index_file).items())]
    test = list_class_images(image_directory, [str(label) for label in range(len(classes))])
    return classes, Split.from_items(), Split.from_items(), test


# By the `reader` value in catalog.toml.
READERS: Mapping[str, Callable[[Path, Path], ClassesAndSplits]] = {
    "split_file": read_split_file,
    "aircraft": read_aircraft,
    "wordnet": read_wordnet_directories,
    "wordnet_splits": read_imagenet,
    "numbered": read_numbered_directories,
}


def _read_names_by_id(path: Path) -> dict[str, str]:
    """Parse the `ID NAME` lines of `path`."""
    rows = [line.split(maxsplit=1) for line in read_lines(path)]
    for row in rows:
        if len(row) < 2:
            raise NerpError(f"Each line of {path} must be an id and a name, got {row[0]!r}.")
    return {row[0]: row[1] for row in rows}


def _read_wordnet_names(ids: Sequence[str], index_file: Path) -> list[str]:
    name_by_id = _read_names_by_id(index_file)
    unknown_ids = [wordnet_id for wordnet_id in ids if wordnet_id not in name_by_id]
    if unknown_ids:
        raise NerpError(f"{index_file} has no name for the directory {format_truncated_list(unknown_ids)}.")
    return [name_by_id[wordnet_id] for wordnet_id in ids]

"""Read a directory tree in which each split has class directories or a manifest with a conventional name."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

from nerp.data.classes.matching import find_class_indices
from nerp.data.classes.names import is_all_numeric
from nerp.data.dataset import LabelledImages
from nerp.data.file_listing import escape_path, iter_files
from nerp.data.readers.class_directories import (
    Directory,
    SplitDirectory,
    find_nested_root,
    find_split_directories,
    read_class_directories,
)
from nerp.data.readers.layout_errors import build_layout_error
from nerp.data.readers.manifest import open_manifest
from nerp.data.readers.manifest_columns import ManifestEntry, MissingColumnError
from nerp.data.readers.manifest_labels import build_labelled_images
from nerp.data.readers.split_names import parse_split_name
from nerp.data.readers.table_manifest import ROBOFLOW_MANIFEST
from nerp.data.text_files import TABLE_SUFFIXES
from nerp.errors import NerpError, format_truncated_list

logger = logging.getLogger(__name__)

# The manifests that Hugging Face, Roboflow and CoOp store in an image directory.
METADATA_FILES = ("metadata.csv", "metadata.jsonl", "metadata.parquet", ROBOFLOW_MANIFEST)
COOP_SPLIT_FILES = "split_zhou_*.json"
CONFLICT_CHECK_ROWS = 1000


def read_directory_tree(root: Directory, cache: Path | None, requested_splits: Sequence[str]) -> LabelledImages:
    entries: list[ManifestEntry] = []
    split_directories: list[SplitDirectory] = []
    unlabelled_directories: list[Directory] = []
    manifest_errors: list[NerpError] = []

    def visit_directory(directory: Directory, split: str, *, may_contain_splits: bool) -> None:
        try:
            metadata_entries = _read_metadata_file(directory, split, cache)
        except MissingColumnError as error:  # such as a table of captions
            manifest_errors.append(error)
            metadata_entries = []
        if metadata_entries:
            entries.extend(metadata_entries)
        elif nested_root := find_nested_root(directory):
            visit_directory(nested_root, split, may_contain_splits=may_contain_splits)
        elif may_contain_splits and (children := find_split_directories(directory)):
            for child_split, child in children:
                if child_split in requested_splits:
                    visit_directory(child, child_split, may_contain_splits=False)
        elif not directory.classes:
            unlabelled_directories.append(directory)
        elif split != "train" and _has_placeholder_class(directory, split_directories):
            logger.warning(
                "%s contains only %r, which is not a class of train, so it is excluded.",
                directory.path,
                directory.classes[0],
            )
        else:
            split_directories.append((split, directory))

    visit_directory(root, "train", may_contain_splits=True)
    if not entries and not split_directories:
        raise manifest_errors[0] if manifest_errors else build_layout_error(root.path)
    for error in manifest_errors:
        logger.warning("A manifest is ignored: %s", error)
    for directory in unlabelled_directories:
        logger.warning(
            "%s has no labels (no class directories and no metadata.csv), so it is excluded.", directory.path
        )

    images = read_class_directories(split_directories, requested_splits)
    if entries:
        entries.extend(_to_entries(images))
        return build_labelled_images(entries, root.path, requested_splits, root.known_classes)
    if not set(images.classes) <= set(root.known_classes):
        search_paths = [root.path] + [directory.path for _, directory in split_directories]
        _check_no_conflicting_manifest(images, dict.fromkeys(search_paths))
    return images


def _has_placeholder_class(directory: Directory, previous_splits: Sequence[SplitDirectory]) -> bool:
    """Return whether the only class of `directory` is absent from `previous_splits`, as in `test/unknown`.

    Unlabelled images are often stored like this, because many data loaders require a class directory.
    """
    previous_classes = {name for _, previous in previous_splits for name in previous.classes}
    if not previous_classes or len(directory.classes) != 1:
        return False
    name = directory.classes[0]
    is_new = name not in previous_classes and name not in directory.known_classes
    return is_new and not is_all_numeric([*previous_classes, name])


def _check_no_conflicting_manifest(images: LabelledImages, directories: Iterable[Path]) -> None:
    """Reject class directories such as `batch1` if a manifest in `directories` labels their `images` differently."""
    patterns = [f"*{suffix}" for suffix in (*TABLE_SUFFIXES, ".jsonl")] + [f"*/{name}" for name in METADATA_FILES]
    manifests = [path for directory in directories for pattern in patterns for path in sorted(directory.glob(pattern))]
    if not manifests:
        return
    class_by_path = {entry["path"]: entry["label"] for entry in _to_entries(images)}
    for manifest in manifests:
        try:
            entries = list(islice(open_manifest(manifest, None, with_labels=True).entries, CONFLICT_CHECK_ROWS))
        except (NerpError, OSError):
            continue
        class_label_pairs = {
            (class_by_path[entry["path"]], entry["label"])
            for entry in entries
            if entry["path"] in class_by_path and entry["label"]
        }
        labels = [label for _, label in class_label_pairs]
        has_mixed_directory = len(class_label_pairs) > len(dict(class_label_pairs))
        if has_mixed_directory and not any(find_class_indices(labels, images.classes)):
            raise NerpError(
                f"{manifest} labels the images differently from their directories, such as "
                f"{min(class_label_pairs)[0]!r}; pass that file, or list the directories as classes with --classes."
            )


def _find_metadata_file(directory: Directory) -> Path | None:
    files = [file for pattern in (*METADATA_FILES, COOP_SPLIT_FILES) for file in sorted(directory.path.glob(pattern))]
    fiftyone_labels = directory.path / "labels.json"
    if fiftyone_labels.is_file() and list(directory.children) == ["data"]:
        files.append(fiftyone_labels)
    if len(files) > 1:
        names = format_truncated_list([file.name for file in files])
        raise NerpError(f"{directory.path} has the manifests {names}; pass the one to read.")
    return files[0] if files else None


def _read_metadata_file(directory: Directory, default_split: str, cache: Path | None) -> list[ManifestEntry]:
    """Read the conventionally named manifest in `directory`, if there is one."""
    manifest = _find_metadata_file(directory)
    if manifest is None:
        return []
    entries = list(open_manifest(manifest, cache, with_labels=True).entries)
    root = directory.path.resolve()
    prefix_length = len(str(root)) + 1
    parent_names = [entry["path"][prefix_length:].rpartition("/")[0].split("/") for entry in entries]
    if all(parse_split_name(names[0]) for names in parent_names):  # one manifest for all split directories
        entries = [{"split": names[0]} | entry for entry, names in zip(entries, parent_names, strict=True)]

    # Numeric labels that correspond one-to-one to directories take their names from those directories.
    label_name_pairs = {(entry["label"], names[-1]) for entry, names in zip(entries, parent_names, strict=True)}
    labels = {label for label, _ in label_name_pairs}
    directory_names = {name for _, name in label_name_pairs}
    if is_all_numeric(labels) and 1 < len(label_name_pairs) == len(labels) == len(directory_names):
        entries = [{"name": escape_path(names[-1])} | entry for entry, names in zip(entries, parent_names, strict=True)]

    manifest_paths = {entry["path"] for entry in entries}
    excluded_count = sum(path not in manifest_paths for path in iter_files(root))
    if excluded_count:
        logger.warning(
            "%s of the images in %s are not in %s, and are excluded.",
            f"{excluded_count:,}",
            directory.path,
            manifest.name,
        )
    return [{"split": default_split} | entry for entry in entries]


def _to_entries(images: LabelledImages) -> Iterator[ManifestEntry]:
    for split_name, split in images.splits.items():
        for path, label in zip(split.paths, split.labels, strict=True):
            yield {"path": path, "label": images.classes[label], "split": split_name}

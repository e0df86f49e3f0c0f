"""Select the reader for a custom dataset: a manifest, Parquet shards, or a directory tree."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from nerp.data.dataset import SPLITS, LabelledImages
from nerp.data.readers.class_directories import Directory
from nerp.data.readers.directory_tree import read_directory_tree
from nerp.data.readers.layout_errors import build_file_type_error
from nerp.data.readers.manifest import AMBIGUOUS_SUFFIXES, MANIFEST_SUFFIXES, open_manifest
from nerp.data.readers.manifest_labels import build_labelled_images
from nerp.data.readers.parquet_manifest import find_shards
from nerp.errors import NerpError


def read_labelled_images(
    source: Path, cache: Path | None, requested_splits: Sequence[str] = SPLITS, known_classes: Collection[str] = ()
) -> LabelledImages:
    """Read the `requested_splits` of `source`. Images without a split are assigned to `train`.

    A name in `known_classes` is read as a class even if it resembles a null value or a split, as `NA` and `train` do.
    Embedded images are unpacked to `cache`.
    """
    if not source.is_dir():
        if source.suffix.lower() not in (*MANIFEST_SUFFIXES, *AMBIGUOUS_SUFFIXES):
            raise build_file_type_error(source)
        return _read_manifests({source: "train"}, source, cache, requested_splits, known_classes)
    root = Directory(source, known_classes)
    shards = {} if root.children_with_images else find_shards(source)
    if shards:
        requested_shards = {path: split for path, split in shards.items() if split in requested_splits}
        return _read_manifests(requested_shards, source, cache, requested_splits, known_classes)
    return read_directory_tree(root, cache, requested_splits)


def _read_manifests(
    default_splits: Mapping[Path, str],
    source: Path,
    cache: Path | None,
    requested_splits: Sequence[str],
    known_classes: Collection[str],
) -> LabelledImages:
    """Read each manifest in `default_splits`. A split column takes precedence over the manifest's default split."""
    manifests = {path: open_manifest(path, cache, with_labels=True) for path in default_splits}
    declarations = {tuple(manifest.class_names) for manifest in manifests.values() if manifest.class_names}
    if len(declarations) > 1:
        raise NerpError(f"The Parquet files in {source} declare different classes.")
    entries = [
        {"split": default_splits[path]} | entry for path, manifest in manifests.items() for entry in manifest.entries
    ]
    declared_classes = next(iter(declarations), ())
    return build_labelled_images(entries, source, requested_splits, known_classes, declared_classes)

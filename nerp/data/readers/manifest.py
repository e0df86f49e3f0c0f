"""Open a manifest of any format. A manifest is a table with one row per image, which it references or embeds."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from nerp.data.readers.manifest_columns import Manifest
from nerp.data.readers.parquet_images import get_display_path
from nerp.data.readers.parquet_manifest import open_parquet_manifest
from nerp.data.readers.table_manifest import IMAGE_SUFFIX_PATTERN, open_table_manifest
from nerp.data.text_files import TABLE_SUFFIXES
from nerp.errors import NerpError

MANIFEST_SUFFIXES = (*TABLE_SUFFIXES, ".parquet", ".jsonl", ".ndjson")
LIST_SUFFIXES = (".txt", ".list", ".lst")
AMBIGUOUS_SUFFIXES = (*LIST_SUFFIXES, ".json")  # also common for files that are not manifests
DETECTION_BYTES = 1 << 12
EXISTENCE_SAMPLE_SIZE = 200


def is_manifest(path: Path) -> bool:
    """Return whether `path` is a manifest. A text or JSON file is one only if its first bytes mention an image."""
    suffix = path.suffix.lower()
    if suffix in AMBIGUOUS_SUFFIXES and path.is_file():
        with path.open("rb") as file:
            prefix = file.read(DETECTION_BYTES)
        return bool(re.search(rf"(?:{IMAGE_SUFFIX_PATTERN})\b".encode(), prefix, re.IGNORECASE))
    return suffix in MANIFEST_SUFFIXES and not path.is_dir()


def open_manifest(path: Path, cache: Path | None, *, with_labels: bool) -> Manifest:
    """Open `path` with the reader for its suffix. Embedded images are unpacked to `cache`."""
    open_reader = open_parquet_manifest if path.suffix.lower() == ".parquet" else open_table_manifest
    return open_reader(path, cache, with_labels=with_labels)


def check_images_exist(paths: Sequence[str], source: Path) -> None:
    """Reject `source` if most of a sample of `paths` is missing, which indicates a wrong base directory.

    A smaller number of missing images is skipped later.
    """
    sample = paths[:: len(paths) // EXISTENCE_SAMPLE_SIZE + 1]
    missing = [path for path in sample if not os.access(path, os.F_OK)]
    if 2 * len(missing) <= len(sample):
        return
    example = get_display_path(missing[0])
    if not source.is_file():
        hint = ""
    elif "://" in example:
        hint = "; download them first"
    elif example.startswith(f"{source.parent}/") or not source.is_absolute():
        hint = "; paths are relative to the manifest's directory"
    else:
        hint = "; make paths from another machine or a labelling tool relative to the manifest's directory"
    raise NerpError(f"Most images of {source} do not exist, such as {example}{hint}.")

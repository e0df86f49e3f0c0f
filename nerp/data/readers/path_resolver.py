"""Resolve the path column of a manifest to absolute file paths."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path

from nerp.data.file_listing import IMAGE_SUFFIXES, SYSTEM_FILE
from nerp.data.readers.manifest_columns import ManifestEntry
from nerp.data.readers.parquet_images import find_image_column, read_schema, unpack_images
from nerp.data.readers.split_names import extract_split_name
from nerp.errors import NerpError, format_truncated_list

ABSOLUTE_PATH = re.compile(r"/|[A-Za-z][A-Za-z0-9]*:/")
PARQUET_ROW = re.compile(r"(.+\.parquet)#([0-9]{1,18})", re.IGNORECASE)  # the format of `get_display_path`
ESCAPED_BYTE = re.compile(rb"\\x([89a-f][0-9a-f])")  # the format of `escape_path`
PATH_SAMPLE_SIZE = 200  # paths that determine the base directory


def resolve_entry_paths(
    entries: Iterator[ManifestEntry], manifest: Path, cache: Path | None
) -> Iterator[ManifestEntry]:
    """Yield the `entries` of `manifest` with absolute paths, excluding blank rows and system files."""
    first_entries = list(islice(entries, PATH_SAMPLE_SIZE))
    resolver = PathResolver(manifest, [entry["path"] for entry in first_entries], cache)
    for entry in chain(first_entries, entries):
        if not entry["path"]:
            if entry.get("label"):
                raise NerpError(f"{manifest} has a row with the label {entry['label']!r} but no path.")
            continue
        path = resolver.resolve_path(entry["path"])
        if path:
            entry["path"] = path
            yield entry


class PathResolver:
    """Resolves paths relative to the directory of `manifest`, or to its subdirectory that contains `sample_paths`."""

    def __init__(self, manifest: Path, sample_paths: Sequence[str], cache: Path | None) -> None:
        self._manifest = manifest
        self._cache = cache
        self._unpacked_paths: dict[str, list[str]] = {}  # by Parquet file
        self._names_by_stem: dict[str, dict[str, list[str]]] = {}  # by directory
        self._base_directory = str(self._find_base_directory(manifest.parent.resolve(), sample_paths))

    def resolve_path(self, raw_path: str) -> str | None:
        """Return the absolute path of `raw_path`, or None for a system file."""
        return self._resolve_in_directory(self._base_directory, raw_path)

    def _find_base_directory(self, root: Path, sample_paths: Sequence[str]) -> Path:
        relative_paths = [path for path in sample_paths if path and not ABSOLUTE_PATH.match(path.replace("\\", "/"))]

        def count_existing(directory: Path) -> int:
            paths = (self._resolve_in_directory(str(directory), path) for path in relative_paths)
            return sum(os.path.lexists(path) for path in paths if path)

        if not relative_paths or count_existing(root):
            return root
        children = sorted(child for child in root.iterdir() if child.is_dir() and not child.name.startswith("."))
        candidates = [child for child in children if 2 * count_existing(child) > len(relative_paths)]
        split, _ = extract_split_name(self._manifest.stem)
        if split:  # train.csv refers to train/, even if test/ has the same file names
            candidates = [child for child in candidates if extract_split_name(child.name)[0] == split] or candidates
        if len(candidates) > 1:
            names = format_truncated_list([candidate.name for candidate in candidates])
            raise NerpError(
                f"The images of {self._manifest} could be those in {names}; include the directory in its paths."
            )
        return candidates[0] if candidates else root

    def _resolve_in_directory(self, directory: str, raw_path: str) -> str | None:
        path = _normalize_backslashes(raw_path, directory)
        while path.startswith("./"):
            path = path[2:]
        if SYSTEM_FILE.search(path):
            return None
        if not ABSOLUTE_PATH.match(path):
            path = f"{directory}/{path}"
        if not path.isascii():  # macOS decomposes the accents in file names, and a spreadsheet may compose them
            variants = (path, unicodedata.normalize("NFC", path), unicodedata.normalize("NFD", path))
            path = next(filter(os.path.lexists, variants), path)
        if path.lower().endswith(IMAGE_SUFFIXES):
            return path
        match = PARQUET_ROW.fullmatch(path)
        if match and Path(match[1]).is_file():
            return self._resolve_parquet_row(match[1], int(match[2]))
        return path if os.path.isfile(path) else self._add_image_suffix(path)  # noqa: PTH113 - Path raises on a long name

    def _add_image_suffix(self, path: str) -> str:
        """Complete `path`, which ends in an image id, with the suffix of the matching file."""
        directory, _, stem = path.rpartition("/")
        if directory not in self._names_by_stem:
            self._names_by_stem[directory] = defaultdict(list)
            with suppress(OSError, ValueError):  # the image is later reported as missing
                for file in Path(directory).iterdir():
                    if file.suffix.lower() in IMAGE_SUFFIXES:
                        self._names_by_stem[directory][file.stem].append(file.name)
        names = sorted(self._names_by_stem[directory].get(stem, [stem]))
        if len(names) > 1:
            raise NerpError(
                f"{self._manifest} lists {stem!r}, which could be {format_truncated_list(names)}; add its extension."
            )
        return f"{directory}/{names[0]}"

    def _resolve_parquet_row(self, file: str, row: int) -> str:
        if file not in self._unpacked_paths:
            column = find_image_column(read_schema(Path(file)), Path(file))
            self._unpacked_paths[file] = list(unpack_images(Path(file), column, self._cache)) if column else []
        image_paths = self._unpacked_paths[file]
        if row >= len(image_paths):
            raise NerpError(f"{self._manifest} lists {file}#{row}, but that file embeds {len(image_paths):,} images.")
        return image_paths[row]


def _normalize_backslashes(raw_path: str, directory: str) -> str:
    """Treat backslashes in `raw_path` as Windows separators, unless the unescaped path exists in `directory`."""
    if "\\" not in raw_path:
        return raw_path
    unescaped_path = os.fsdecode(
        ESCAPED_BYTE.sub(lambda match: bytes.fromhex(match[1].decode()), os.fsencode(raw_path))
    )
    return unescaped_path if os.path.lexists(Path(directory, unescaped_path)) else raw_path.replace("\\", "/")

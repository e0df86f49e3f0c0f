"""List files in a deterministic order, skipping system files and symlink cycles."""

import logging
import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from nerp.images.formats import is_image

logger = logging.getLogger(__name__)

# A file with one of these suffixes counts as an image even if it is corrupt, so that it is reported.
IMAGE_SUFFIXES = (
    *(".apng", ".avif", ".bmp", ".dds", ".gif", ".heic", ".heif", ".hif", ".ico", ".j2k", ".jfif", ".jp2", ".jpe"),
    *(".jpeg", ".jpg", ".mpo", ".pbm", ".pcx", ".pfm", ".pgm", ".png", ".pnm", ".ppm", ".psd", ".qoi", ".tga", ".tif"),
    *(".tiff", ".webp"),
)
# Never opened: annotations, and the raw files, backups and previews that duplicate another image.
SIDECAR_SUFFIXES = (
    *(".csv", ".json", ".jsonl", ".parquet", ".txt", ".xml"),
    *(".arw", ".cr2", ".dng", ".nef", ".pef", ".srw", ".bak", "~", ".msk", ".ovr", ".thm"),
)
# An image unpacked from Parquet into a workspace. The groups are its directory and its row index.
UNPACKED_IMAGE = re.compile(r"(.*/unpacked/[0-9a-f]{32})/[0-9a-f]{8}-([0-9]+)", re.DOTALL)
# A path component created by a file manager, an editor or an archiver.
SYSTEM_FILE = re.compile(r"(?:^|/)(?:\._[^/]*|\.DS_Store|\.ipynb_checkpoints|__MACOSX|@eaDir|Thumbs\.db)(?:/|$)")


def iter_files(
    directory: str | Path, suffixes: tuple[str, ...] | None = None, skipped_suffixes: Counter[str] | None = None
) -> Iterator[str]:
    """Yield the files under `directory` that end in one of `suffixes`, or by default the images.

    The suffixes of all other files are counted in `skipped_suffixes`.
    """
    for path in iter_all_files(directory):
        is_match = path.lower().endswith(suffixes) if suffixes else is_image_file(path)
        if is_match:
            yield path
        elif skipped_suffixes is not None:
            skipped_suffixes[get_suffix(path)] += 1


def iter_all_files(directory: str | Path) -> Iterator[str]:
    """Yield the files under `directory`, sorted by path. Dangling symlinks are included, so that they are reported."""
    with os.scandir(directory) as entries:
        # With a separator after each directory name, the names sort in the order of the full paths.
        names = sorted(
            entry.name + os.sep if _is_traversable(entry) else entry.name
            for entry in entries
            if (entry.is_symlink() or entry.is_file() or entry.is_dir()) and entry.name[0] != "."
        )
    for name in names:
        if name[-1] == os.sep:
            yield from iter_all_files(f"{directory}{os.sep}{name[:-1]}")
        elif not SYSTEM_FILE.search(name):
            yield f"{directory}{os.sep}{name}"


def list_subdirectories(directory: Path) -> list[str]:
    with os.scandir(directory) as listing:
        entries = [entry for entry in listing if entry.name[0] != "."]
    for link in (Path(entry) for entry in entries if entry.is_symlink()):
        if not link.suffix and not link.exists():
            logger.warning("%s is a dangling symlink, so it is not read as a class.", link)
    return sorted(entry.name for entry in entries if _is_traversable(entry))


def is_image_file(path: str) -> bool:
    lowercase_path = path.lower()
    if lowercase_path.endswith(IMAGE_SUFFIXES):
        return True
    return not lowercase_path.endswith(SIDECAR_SUFFIXES) and not UNPACKED_IMAGE.fullmatch(path) and is_image(path)


def get_suffix(path: str) -> str:
    return escape_path(os.path.splitext(path)[1].lower())  # noqa: PTH122 - constructing a Path is slow


def escape_path(path: str) -> str:
    """Escape the non-UTF-8 bytes of `path`, because Parquet requires valid Unicode."""
    return os.fsencode(path).decode(errors="backslashreplace")


def format_suffix_counts(suffix_counts: Counter[str]) -> str:
    """Format `suffix_counts` as in "3 .txt, 1 without an extension"."""
    parts = [f"{count:,} {suffix or 'without an extension'}" for suffix, count in suffix_counts.most_common(3)]
    if len(suffix_counts) > len(parts):
        parts.append(f"{suffix_counts.total():,} in total")
    return ", ".join(parts)


def warn_of_skipped_files(directory: Path, suffix_counts: Counter[str]) -> None:
    if suffix_counts:
        logger.warning("Skipped non-image files in %s: %s.", directory, format_suffix_counts(suffix_counts))


def _is_traversable(entry: os.DirEntry[str]) -> bool:
    """Return whether `entry` is a directory, other than a system directory or a symlink to an ancestor.

    Following a symlink to an ancestor would add the images of every other class.
    """
    if not entry.is_symlink():
        return entry.is_dir() and not SYSTEM_FILE.search(entry.name)
    if not os.path.isdir(entry):  # noqa: PTH112 - called once per file, and constructing a Path is slow
        return False
    target = Path(entry).resolve()
    link = Path(os.path.abspath(entry))  # noqa: PTH100 - resolve() would discard the symlinks that were followed
    if SYSTEM_FILE.search(entry.name):
        return False
    return not any(ancestor.resolve().is_relative_to(target) for ancestor in link.parents)

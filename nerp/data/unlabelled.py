"""List the images in files, directories, manifests and Parquet files, ignoring labels."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

from nerp.data.file_listing import (
    IMAGE_SUFFIXES,
    SYSTEM_FILE,
    format_suffix_counts,
    get_suffix,
    is_image_file,
    iter_all_files,
    warn_of_skipped_files,
)
from nerp.data.readers import parquet_images
from nerp.data.readers.manifest import check_images_exist, is_manifest, open_manifest
from nerp.errors import NerpError

EXISTENCE_CHECK_ROWS = 1 << 16


def iter_images(sources: Iterable[Path], cache: Path | None) -> Iterator[str]:
    """Validate `sources` eagerly, and return a lazy iterator over their image paths in a deterministic order.

    Embedded images are unpacked to `cache`; see `parquet_images.get_display_path`.
    """
    unique_sources = list(dict.fromkeys(sources))
    # A shell glob also matches system files.
    inputs = [source for source in unique_sources if not SYSTEM_FILE.search(source.name)] or unique_sources
    for source in inputs:
        is_image_link = source.is_symlink() and source.suffix.lower() in IMAGE_SUFFIXES
        if not is_image_link and not source.exists():
            raise NerpError(f"{source} does not exist.")
    for source in inputs:
        skipped_suffixes = Counter[str]()
        if next(_iter_source_images(source, cache, skipped_suffixes), None) is None:
            detail = f", only {format_suffix_counts(skipped_suffixes)}" if skipped_suffixes else ""
            raise NerpError(f"{source} contains no images{detail}.")
    return chain.from_iterable(_iter_images_with_warning(source, cache) for source in inputs)


def check_output_is_not_input(output_path: Path, sources: Iterable[Path]) -> None:
    """Reject an `output_path` that is one of `sources`, or a Parquet file with embedded images."""
    is_parquet_file = output_path.suffix.lower() == ".parquet" and output_path.is_file()
    contains_images = is_parquet_file and parquet_images.has_embedded_images(output_path)
    if contains_images or output_path.resolve() in map(Path.resolve, sources):
        raise NerpError(f"--out would overwrite {output_path}, which contains or lists images; choose another file.")


def _iter_images_with_warning(source: Path, cache: Path | None) -> Iterator[str]:
    skipped_suffixes = Counter[str]()
    yield from _iter_source_images(source, cache, skipped_suffixes)
    warn_of_skipped_files(source, skipped_suffixes)


def _iter_source_images(source: Path, cache: Path | None, skipped_suffixes: Counter[str]) -> Iterator[str]:
    if is_manifest(source):
        yield from _iter_manifest_images(source, cache)
    elif source.is_dir():
        yield from _iter_directory_images(source, cache, skipped_suffixes)
    else:
        yield str(source)


def _iter_directory_images(directory: Path, cache: Path | None, skipped_suffixes: Counter[str]) -> Iterator[str]:
    for path in iter_all_files(directory):
        if is_image_file(path):
            yield path
            continue
        file = Path(path)
        if cache is not None and file.parent.resolve().is_relative_to(cache.resolve()):
            continue  # the workspace may be inside `directory`
        suffix = get_suffix(path)
        if suffix == ".parquet" and not parquet_images.is_valid_parquet(file):
            skipped_suffixes["corrupt .parquet"] += 1
        elif suffix == ".parquet" and parquet_images.has_embedded_images(file):
            yield from _iter_manifest_images(file, cache)
        else:
            skipped_suffixes[suffix] += 1


def _iter_manifest_images(manifest_path: Path, cache: Path | None) -> Iterator[str]:
    paths = (entry["path"] for entry in open_manifest(manifest_path, cache, with_labels=False).entries)
    first_paths = list(islice(paths, EXISTENCE_CHECK_ROWS))
    check_images_exist(first_paths, manifest_path)
    return chain(first_paths, paths)

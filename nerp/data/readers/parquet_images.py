"""Unpack the images embedded in a Parquet file to the cache, so that all other code handles only file paths."""

import os
import shutil
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock

from nerp.data.file_listing import UNPACKED_IMAGE, escape_path
from nerp.data.text_files import normalize_column_name
from nerp.errors import NerpError, format_error, format_truncated_list
from nerp.utils.files import get_stat_signature, load_json, save_json
from nerp.utils.hashing import fingerprint, hash_file

IMAGE_COLUMNS = ("image", "img", "imagebytes", "bytes", "jpg", "jpeg", "png", "webp")  # in decreasing priority
ROWS_PER_BATCH = 64
SOURCE_FILE = "source"  # in an unpacked directory; contains the path of the Parquet file


def read_schema(path: Path) -> pa.Schema:
    with path.open("rb") as file:
        try:
            return pq.read_schema(file)
        except (pa.ArrowException, OSError):
            raise NerpError(f"{path} is not a valid Parquet file; it may be truncated.") from None


def is_valid_parquet(path: Path) -> bool:
    try:
        read_schema(path)
    except (NerpError, FileNotFoundError):
        return False
    return True


def find_image_column(schema: pa.Schema, path: Path) -> str | None:
    """Return the column of `schema` that embeds images, as Hugging Face's struct of bytes and path or as binary."""
    struct_columns = [field.name for field in schema if pa.types.is_struct(field.type) and "bytes" in field.type.names]
    binary_columns = [
        field.name for field in schema if field.type in (pa.binary(), pa.large_binary(), pa.binary_view())
    ]
    for accepted_name in IMAGE_COLUMNS:
        for column in struct_columns + binary_columns:
            if normalize_column_name(column) == accepted_name:
                return column
    if len(struct_columns) > 1:
        raise NerpError(
            f"{path} has several image columns, {format_truncated_list(struct_columns)}; name one of them image."
        )
    return struct_columns[0] if struct_columns else None


def has_embedded_images(path: Path) -> bool:
    """Return whether `path` has an image column. An empty file is accepted: it may be an output being written."""
    return path.stat().st_size > 0 and find_image_column(read_schema(path), path) is not None


def unpack_images(path: Path, column: str, cache: Path | None) -> Iterator[str]:
    """Unpack `column` of `path` to `cache`, once and atomically. Return one file path per row.

    The file names do not depend on the labels.
    """
    if cache is None:
        raise NerpError(f"{path} embeds its images, so a workspace is required to unpack them.")
    path = path.parent.resolve() / path.name
    # The record references the directory of the file's current content. Pruning deletes unreferenced directories.
    record_path = cache.resolve() / "unpacked" / f"{fingerprint(str(path), column)}.json"
    # Shots are sampled by file name, so names must differ between shards and must not depend on a shard's location.
    prefix = f"{fingerprint(path.name)[:8]}-"
    record_path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(record_path.with_suffix(".lock")), path.open("rb") as file:
        record = load_json(record_path) or {}
        signature = get_stat_signature(path.stat())
        if record.get("stamp") == signature:
            directory = record_path.with_name(record["folder"])
        else:
            directory = record_path.with_name(fingerprint(record_path.stem, hash_file(path)))
        parquet_file = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        row_count = parquet_file.metadata.num_rows
        count_and_size = _measure_directory(directory)
        if count_and_size != record.get("extent") or directory.name != record["folder"]:
            _write_images(parquet_file, column, path, directory, prefix)
            count_and_size = _measure_directory(directory)
        new_record = {"stamp": signature, "folder": directory.name, "extent": count_and_size}
        if new_record != record:
            save_json(record_path, new_record)
    return (f"{directory}/{prefix}{row}" for row in range(row_count))


def get_display_path(path: str) -> str:
    """Return `path` for messages and outputs: escaped, or as `FILE.parquet#ROW` (0-based) for an unpacked image."""
    match = UNPACKED_IMAGE.fullmatch(path) if "/unpacked/" in path else None
    source = _read_source_path(match[1]) if match else None
    return f"{source}#{match[2]}" if match and source else escape_path(path)


@lru_cache(maxsize=1024)
def _read_source_path(directory: str) -> str | None:
    source_file = Path(directory, SOURCE_FILE)
    return source_file.read_text(encoding="utf-8") if source_file.is_file() else None


def _measure_directory(directory: Path) -> list[int]:
    """Return the file count and total size of `directory`, which reveal a missing or truncated file."""
    sizes = [entry.stat(follow_symlinks=False).st_size for entry in os.scandir(directory)] if directory.is_dir() else []
    return [len(sizes), sum(sizes)]


def _write_images(parquet_file: pq.ParquetFile, column: str, path: Path, directory: Path, prefix: str) -> None:
    temporary_directory = directory.with_suffix(".draft")  # a fixed name, so that a killed run's output is removed
    for stale_directory in (temporary_directory, directory):
        shutil.rmtree(stale_directory, ignore_errors=True)
    temporary_directory.mkdir()
    try:
        batches = parquet_file.iter_batches(ROWS_PER_BATCH, columns=[column], use_threads=False)
        for row, cell in enumerate(cell for batch in batches for cell in batch[0].to_pylist()):
            image = cell if isinstance(cell, dict) else {"bytes": cell}
            image_path = temporary_directory / f"{prefix}{row}"
            if image["bytes"] is None and image.get("path"):
                image_path.symlink_to(path.parent / image["path"])
            else:
                image_path.write_bytes(image["bytes"] or b"")
        (temporary_directory / SOURCE_FILE).write_text(escape_path(str(path)), encoding="utf-8")
        temporary_directory.rename(directory)
    except (pa.ArrowException, OSError) as error:
        raise NerpError(f"{path} could not be unpacked: {format_error(error).rstrip('.')}.") from None
    finally:
        shutil.rmtree(temporary_directory, ignore_errors=True)

"""Read a manifest in Parquet, and find the shards of a Hugging Face dataset."""

import json
import logging
import re
from collections.abc import Iterator, Mapping
from itertools import repeat
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from nerp.data.file_listing import iter_files
from nerp.data.readers.manifest_columns import Manifest, ManifestEntry, assign_column_roles, find_columns
from nerp.data.readers.parquet_images import find_image_column, read_schema, unpack_images
from nerp.data.readers.path_resolver import resolve_entry_paths
from nerp.data.readers.split_names import SPLIT_ALIASES
from nerp.errors import NerpError, format_error, format_truncated_list

logger = logging.getLogger(__name__)


def open_parquet_manifest(path: Path, cache: Path | None, *, with_labels: bool) -> Manifest:
    schema = read_schema(path)
    image_column = find_image_column(schema, path)
    class_names_by_column = _read_class_label_names(schema)
    role_candidates = list(schema.names)
    if image_column:  # embedded images take precedence over a column of paths
        role_candidates = ["" if find_columns([name], "path") else name for name in schema.names]
        role_candidates[schema.names.index(image_column)] = "path"
    if len(class_names_by_column) == 1 and not find_columns(role_candidates, "label"):
        role_candidates = ["label" if name in class_names_by_column else name for name in role_candidates]
    index_by_role = assign_column_roles(role_candidates, path, with_labels=with_labels)
    if image_column:
        del index_by_role["path"]
    for index in index_by_role.values():
        if pa.types.is_nested(schema.types[index]):
            raise NerpError(f"The column {schema.names[index]!r} of {path} must contain one value for each image.")

    column_by_role = {role: schema.names[index] for role, index in index_by_role.items()}
    class_names = class_names_by_column.get(column_by_role["label"], []) if with_labels else []
    entries = _iter_entries(path, column_by_role) if column_by_role else repeat(ManifestEntry())
    if not image_column:
        return Manifest(resolve_entry_paths(entries, path, cache), class_names)
    paths_and_entries = zip(unpack_images(path, image_column, cache), entries, strict=False)
    return Manifest((entry | {"path": image_path} for image_path, entry in paths_and_entries), class_names)


def find_shards(directory: Path) -> dict[Path, str]:
    """Map each Parquet file under `directory` to its split, which is a word in its name or in a parent's name."""
    split_by_path = {}
    for path in map(Path, iter_files(directory, (".parquet",))):
        words = re.findall(r"[a-z]+", str(path.relative_to(directory)).lower())
        split_by_path[path] = next((SPLIT_ALIASES[word] for word in reversed(words) if word in SPLIT_ALIASES), "")
    if not any(split_by_path.values()):
        return dict.fromkeys(split_by_path, "train")
    excluded_names = [path.name for path, split in split_by_path.items() if not split]
    if excluded_names:
        logger.warning(
            "These Parquet files in %s are not named train, validation or test, and are excluded: %s",
            directory,
            format_truncated_list(excluded_names),
        )
    shards = {path: split for path, split in split_by_path.items() if split}
    roots = {path.parent.parent if path.parent.name.lower() in SPLIT_ALIASES else path.parent for path in shards}
    if len(roots) > 1:
        choices = format_truncated_list(sorted(map(str, roots)))
        raise NerpError(f"{directory} contains several datasets; pass one of {choices}.")
    return shards


def _read_class_label_names(schema: pa.Schema) -> dict[str, list[str]]:
    """Return the class names of each Hugging Face `ClassLabel` column in `schema`."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {column: list(map(str, feature["names"])) for column, feature in features.items() if "names" in feature}
    except (AttributeError, KeyError, TypeError, ValueError):
        return {}


def _iter_entries(path: Path, column_by_role: Mapping[str, str]) -> Iterator[ManifestEntry]:
    column_names = list(column_by_role.values())
    try:
        with path.open("rb") as file:
            for batch in pq.ParquetFile(file).iter_batches(columns=column_names):
                columns = [batch[name].cast(pa.string()).fill_null("").to_pylist() for name in column_names]
                for cells in zip(*columns, strict=True):
                    yield dict(zip(column_by_role, map(str.strip, cells), strict=True))
    except (OSError, pa.ArrowException) as error:
        raise NerpError(f"{path} cannot be read: {format_error(error).rstrip('.')}.") from None

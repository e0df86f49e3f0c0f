"""A workspace's results and graphs, as immutable Parquet files.

records/runs/RUN_ID/TABLE.parquet
records/graphs/HASH_OF_NAME/VERSION.parquet
"""

import logging
import os
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import pyarrow as pa

from nerp.store.parquet import read_parquet, write_parquet
from nerp.store.workspace import Workspace
from nerp.utils.files import write_atomically
from nerp.utils.hashing import fingerprint

logger = logging.getLogger(__name__)

RecordListing = dict[str, dict[str, list[int]]]  # table name -> file path, sorted -> [size, mtime in nanoseconds]

_STRING_LIST = pa.list_(pa.string())
_ANSWER_TYPE = pa.struct(
    {
        "class_name": pa.string(),
        "named": _STRING_LIST,
        "raw": pa.string(),
        "dropped_unknown": pa.int32(),
        "dropped_repeated": pa.int32(),
        "dropped_self": pa.int32(),
    }
)
GRAPH_SCHEMA = pa.schema(
    {
        **dict.fromkeys(("name", "digest", "source", "model", "prompt_hash"), pa.string()),
        **dict.fromkeys(("classes_file", "pairs_file", "settings"), pa.string()),
        **dict.fromkeys(("edges", "pinned", "banned"), pa.list_(_STRING_LIST)),
        "version": pa.int32(),
        "created_at": pa.timestamp("us"),
        "classes": _STRING_LIST,
        "answers": pa.list_(_ANSWER_TYPE),
    }
)


def get_utc_now() -> datetime:
    """Return the UTC time as a naive datetime, since DuckDB's Python client needs pytz for aware ones."""
    return datetime.now(UTC).replace(tzinfo=None)


def write_run(workspace: Workspace, run_id: str, tables: Mapping[str, Sequence[pa.Table]]) -> None:
    """Write all `tables` of the run `run_id` atomically. `tables` maps each table name to its chunks."""
    with write_atomically(workspace.records / "runs" / run_id) as directory:
        for name, chunks in tables.items():
            table = concatenate_tables(chunks)
            write_parquet(directory / f"{name}.parquet", table.add_column(0, "run_id", pa.repeat(run_id, len(table))))


def append_graph(workspace: Workspace, row: Mapping[str, Any]) -> int:
    """Write `row` as its graph's next version, and return the version number. The caller must own the graph lock."""
    directory = _get_graph_directory(workspace, row["name"])
    version = max((int(path.stem) for path in _list_version_files(directory)), default=0) + 1
    table = pa.Table.from_pylist([{**row, "version": version, "created_at": get_utc_now()}], GRAPH_SCHEMA)
    write_parquet(directory / f"{version}.parquet", table)
    return version


def read_latest_graph(workspace: Workspace, name: str) -> dict[str, Any] | None:
    return _read_latest_row(_get_graph_directory(workspace, name))


def list_graph_names(workspace: Workspace) -> list[str]:
    rows = (_read_latest_row(directory, ["name"]) for directory in workspace.records.glob("graphs/*"))
    return sorted(row["name"] for row in rows if row)


def list_files(workspace: Workspace) -> RecordListing:
    listing: RecordListing = {}
    for directory in sorted(workspace.records.glob("*/[!.]*/"), key=str):
        is_graph = directory.parent.name == "graphs"
        for entry in sorted(os.scandir(directory), key=lambda entry: entry.name):
            if entry.name.endswith(".parquet") and not entry.name.startswith("."):
                table_name = "graph_history" if is_graph else entry.name.removesuffix(".parquet")
                file_stat = entry.stat()
                listing.setdefault(table_name, {})[entry.path] = [file_stat.st_size, file_stat.st_mtime_ns]
    return listing


def read_record(path: Path, columns: list[str] | None = None) -> pa.Table | None:
    """Read `columns` of `path`. If the file is damaged, log a warning and return None."""
    table = read_parquet(path, columns)
    if table is None:
        logger.warning("%s is damaged, and is excluded. Restore or delete it.", path)
    return table


def concatenate_tables(tables: Sequence[pa.Table]) -> pa.Table:
    return pa.concat_tables(tables, promote_options="permissive")


def _get_graph_directory(workspace: Workspace, name: str) -> Path:
    return workspace.records / "graphs" / fingerprint(name)


def _list_version_files(directory: Path) -> list[Path]:
    return sorted(directory.glob("[0-9]*.parquet"), key=lambda path: int(path.stem))


def _read_latest_row(directory: Path, columns: list[str] | None = None) -> dict[str, Any] | None:
    """Return `columns` of the latest readable graph version in `directory`, or None."""
    for path in reversed(_list_version_files(directory)):
        table = read_record(path, columns)
        if table:
            return table.to_pylist()[0]
    return None

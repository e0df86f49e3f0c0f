"""`nerp.duckdb`: a symlink to a read-only snapshot of the records.

Any process that has a DuckDB file open blocks its writers. Snapshots are therefore immutable: a refresh builds a new
one and swaps the symlink.
"""

import logging
import shutil
import uuid
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import duckdb
import pyarrow as pa

from nerp.errors import NerpError
from nerp.store import records, snapshot
from nerp.store.workspace import Workspace
from nerp.utils.files import write_atomically

logger = logging.getLogger(__name__)

SNAPSHOT_PREFIX = "nerp-"  # the workspace's `snapshots` directory may also contain the user's files


def refresh_snapshot(workspace: Workspace) -> None:
    """Rebuild the snapshot if the records changed, `workspace` moved, or the snapshot cannot be opened."""
    if workspace.is_read_only:
        return
    with workspace.lock("database", interruptible=False):  # an interrupted run still publishes its results
        listing = records.list_files(workspace)
        if _is_current(workspace.database, listing):
            return
        directory = _generate_snapshot_path(workspace)
        with write_atomically(directory) as temporary_directory:
            temporary_directory.mkdir()
            try:
                snapshot.build_snapshot(temporary_directory / workspace.database.name, listing)
            except duckdb.Error as error:
                reason = _format_duckdb_error(error)
                raise NerpError(f"The records are intact, but {workspace.database} is stale: {reason}") from error
        if workspace.database.is_file() and not workspace.database.is_symlink():  # a copy dereferenced the symlink
            with write_atomically(_generate_snapshot_path(workspace)) as temporary_directory:
                temporary_directory.mkdir()
                shutil.copy(workspace.database, temporary_directory)
        with write_atomically(workspace.database) as link:
            link.symlink_to((directory / workspace.database.name).relative_to(workspace.root))
        for path in workspace.snapshots.glob(f"{SNAPSHOT_PREFIX}*/{workspace.database.name}"):
            if path.parent != directory:
                _delete_old_snapshot(path)


def run_query(workspace: Workspace, sql: str, parameters: Sequence[Any] = ()) -> pa.Table:
    try:
        with _connect_read_only(workspace) as connection:
            result = connection.sql(sql, params=parameters or None)
            return pa.table({}) if result is None else result.to_arrow_table()
    except duckdb.Error as error:
        raise NerpError(_format_duckdb_error(error)) from None


def _connect_read_only(workspace: Workspace) -> duckdb.DuckDBPyConnection:
    if not workspace.is_read_only:
        refresh_snapshot(workspace)
        with workspace.lock("database", interruptible=False):  # another refresh could delete it before it is open
            return duckdb.connect(workspace.database.resolve(), read_only=True)
    listing = records.list_files(workspace)
    path = workspace.database.resolve()
    if not _is_current(path, listing):
        path = Path(_get_fallback_directory(workspace.root).name, workspace.database.name)
        if not _is_current(path, listing):
            snapshot.build_snapshot(path, listing)
    return duckdb.connect(path, read_only=True)


@cache
def _get_fallback_directory(root: Path) -> TemporaryDirectory[str]:
    """Return this process's directory for a snapshot of the read-only workspace `root`, whose snapshot is stale."""
    return TemporaryDirectory(prefix="nerp-")


def _is_current(path: Path, listing: records.RecordListing) -> bool:
    return _query_scalar(path, "SELECT state FROM nerp_snapshot") == snapshot.compute_state_hash(listing)


def _format_duckdb_error(error: duckdb.Error) -> str:
    first_paragraph = str(error).split("\n\n")[0]
    return " ".join(first_paragraph.split())


def _generate_snapshot_path(workspace: Workspace) -> Path:
    return workspace.snapshots / f"{SNAPSHOT_PREFIX}{uuid.uuid4().hex}"


def _delete_old_snapshot(path: Path) -> None:
    """Delete the snapshot `path`, unless a user who can bypass its permissions, such as root, added a table."""
    retention_marker = path.with_name("kept")
    if retention_marker.exists():
        return
    user_table_count = _query_scalar(path, f"SELECT {snapshot.OBJECT_COUNT_SQL} - others FROM nerp_snapshot")
    if user_table_count == 0:
        shutil.rmtree(path.parent, ignore_errors=True)
    elif user_table_count is not None:
        retention_marker.touch()
        logger.warning("The previous snapshot contains user-created tables, so it was kept as %s", path)


def _query_scalar(path: Path, sql: str) -> Any:
    """Return the first value of `sql`, or None if the database `path` is missing, damaged or locked by a writer."""
    try:
        with duckdb.connect(path.resolve(), read_only=True) as connection:
            return connection.execute(sql).fetchall()[0][0]
    except duckdb.Error:
        return None

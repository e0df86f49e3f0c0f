"""Open the workspace of a command."""

from nerp.config.options import Options
from nerp.errors import NerpError
from nerp.store.workspace import Workspace


def open_workspace(options: Options) -> Workspace:
    refresh_database_paths(options)
    return Workspace(options.workspace)


def open_existing_workspace(options: Options) -> Workspace:
    if not _has_records(options):
        raise NerpError(f"There are no results in {options.workspace}; run `nerp demo`, or pass --workspace.")
    return Workspace(options.workspace)


def refresh_database_paths(options: Options) -> None:
    """Rebuild the database if the workspace has moved, since it refers to Parquet files by absolute path."""
    if _has_records(options):
        from nerp.store import database

        database.refresh_snapshot(Workspace(options.workspace))


def _has_records(options: Options) -> bool:
    return (options.workspace / "records").is_dir()

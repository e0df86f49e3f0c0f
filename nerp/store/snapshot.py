"""Build one DuckDB file from the Parquet records."""

import glob
import shutil
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory

import duckdb
from duckdb import DuckDBPyConnection

from nerp.store import records
from nerp.store.records import RecordListing
from nerp.utils.hashing import fingerprint

TABLES_SQL = files("nerp.store").joinpath("tables.sql").read_text()
VIEWS_SQL = files("nerp.store").joinpath("views.sql").read_text()
STORAGE_COMPATIBILITY_VERSION = "v1.0.0"

# Summary tables are always copied into the snapshot, and per-image tables are always views of their Parquet files.
# Any other table becomes a view once it exceeds MAX_COPIED_BYTES.
SUMMARY_TABLES = ("runs", "scores", "changes", "calibrations", "graphs_used", "graph_history")
PER_IMAGE_TABLES = ("predictions", "flips")
MAX_COPIED_BYTES = 32 << 20

# The snapshot stores the result, to detect tables that a user adds later.
OBJECT_COUNT_SQL = "(SELECT count(*) FROM information_schema.tables WHERE table_name <> 'nerp_snapshot')"

ColumnTypes = dict[str, str]


def compute_state_hash(listing: RecordListing) -> str:
    return fingerprint(TABLES_SQL, VIEWS_SQL, listing)


def build_snapshot(path: Path, listing: RecordListing) -> None:
    # DuckDB can read a path that contains `?`, but cannot write to it.
    with TemporaryDirectory(prefix="nerp-", dir=None if "?" in str(path) else path.parent) as directory:
        temporary_path = Path(directory, path.name)
        _write_database(temporary_path, listing)
        shutil.move(temporary_path, path)
    path.chmod(0o444)


def _write_database(path: Path, listing: RecordListing) -> None:
    with duckdb.connect(path, config={"storage_compatibility_version": STORAGE_COMPATIBILITY_VERSION}) as connection:
        connection.execute("BEGIN;" + TABLES_SQL)
        for table_name, columns in _describe_tables(connection).items():
            record_paths = list(listing.get(table_name, {}))
            if _should_use_view(table_name, listing):
                _replace_with_view(connection, table_name, columns, record_paths)
            else:
                _insert_records(connection, table_name, columns, record_paths)
        connection.execute(VIEWS_SQL)
        connection.execute(
            f"CREATE TABLE nerp_snapshot AS SELECT ? AS state, {OBJECT_COUNT_SQL} AS others",
            [compute_state_hash(listing)],
        )
        connection.execute("COMMIT")
        connection.execute("CHECKPOINT")  # closing also checkpoints, but does not report a full disk


def _describe_tables(connection: DuckDBPyConnection) -> dict[str, ColumnTypes]:
    rows = connection.execute("SELECT name, column_names, column_types FROM (SHOW ALL TABLES)").fetchall()
    return {table_name: dict(zip(columns, types, strict=True)) for table_name, columns, types in rows}


def _should_use_view(table_name: str, listing: RecordListing) -> bool:
    total_bytes = sum(size for size, _ in listing.get(table_name, {}).values())
    max_bytes = 0 if table_name in PER_IMAGE_TABLES else MAX_COPIED_BYTES
    return table_name not in SUMMARY_TABLES and total_bytes > max_bytes


def _insert_records(
    connection: DuckDBPyConnection, table_name: str, columns: ColumnTypes, paths: Sequence[str]
) -> None:
    """Insert the declared `columns` of the intact files among `paths` into `table_name`."""
    tables = [records.read_record(Path(path)) for path in paths]
    intact_tables = [table for table in tables if table is not None]
    if not intact_tables:
        return
    rows = records.concatenate_tables(intact_tables)
    connection.register("record", rows.select([column for column in columns if column in rows.column_names]))
    connection.execute(f"INSERT INTO {table_name} BY NAME SELECT * FROM record")
    connection.unregister("record")


def _replace_with_view(
    connection: DuckDBPyConnection, table_name: str, columns: ColumnTypes, paths: Sequence[str]
) -> None:
    """Replace `table_name` with a view of the intact files among `paths`, which has exactly the declared `columns`."""
    source = "SELECT " + ", ".join(f'NULL AS "{column}"' for column in columns) + " WHERE false"
    intact_paths = [path for path in paths if records.read_record(Path(path), []) is not None]
    if intact_paths:
        # A view definition cannot have bound parameters.
        literals = ", ".join("'" + glob.escape(path).replace("'", "''") + "'" for path in intact_paths)
        source += f" UNION ALL BY NAME FROM read_parquet([{literals}], union_by_name = true, hive_partitioning = false)"
    casts = ", ".join(f'"{column}"::{column_type} AS "{column}"' for column, column_type in columns.items())
    connection.execute(f"DROP TABLE {table_name}; CREATE VIEW {table_name} AS SELECT {casts} FROM ({source})")

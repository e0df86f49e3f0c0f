"""Write Parquet files atomically, and verify their checksums on reading."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from nerp.utils.files import write_atomically


def write_parquet(path: Path, table: pa.Table) -> None:
    write_parquet_chunks(path, iter([table]))


def write_parquet_chunks(path: Path, tables: Iterator[pa.Table]) -> None:
    """Stream one or more `tables` with the same schema to `path`."""
    first_table = next(tables)
    codec = "none" if "embedding" in first_table.column_names else "zstd"  # features hardly compress
    settings = {"use_dictionary": False, "compression": codec, "write_page_checksum": True}
    with (
        write_atomically(path) as temporary_path,
        pa.OSFile(bytes(temporary_path), "wb") as file,  # Arrow accepts a `str` path only if it is valid UTF-8
        pq.ParquetWriter(file, first_table.schema, **settings) as writer,
    ):
        for table in chain([first_table], tables):
            writer.write_table(table)


def read_parquet(path: Path, columns: list[str] | None = None) -> pa.Table | None:
    """Return `columns` of `path`, or None if the file is missing or damaged."""
    try:
        with pq.ParquetFile(path, page_checksum_verification=True) as file:
            return file.read(columns)
    except (FileNotFoundError, pa.ArrowException):
        return None
    except OSError as error:
        if error.errno:  # an I/O error, not a damaged file
            raise
        return None

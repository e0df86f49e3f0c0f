"""Shards: Parquet files with one row for each key, which contains either a vector or an error."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

from nerp.store.parquet import read_parquet
from nerp.utils.arrays import Floats, Ints
from nerp.utils.unreadable import Row, Unreadable, UnreadableByIndex

Hashes = NDArray[np.bytes_]

NOT_FOUND = -1


@dataclass(frozen=True)
class Shard:
    path: Path
    key_hashes: Hashes
    errors: UnreadableByIndex

    @classmethod
    def open(cls, path: Path, *, index_errors: bool = True) -> Self | None:
        """Read the keys of the shard at `path`. Without `index_errors`, the keys of its errors count as missing."""
        table = _read_or_delete(path, ["key", "error"])
        if table is None:
            return None
        errors = {row: Unreadable(reason) for row, reason in enumerate(table["error"].to_pylist()) if reason}
        key_hashes = _hash_keys(table["key"].to_pylist())
        if not index_errors:
            key_hashes[list(errors)] = b""
        return cls(path, key_hashes, errors)

    def read_vectors(self, rows: Ints) -> Floats | None:
        """Return the vectors [len(rows), D] of `rows`, or None if the file is missing or corrupt.

        `rows` must contain no error row.
        """
        table = _read_or_delete(self.path, ["embedding"])
        if table is None:
            return None
        values = table["embedding"].combine_chunks().flatten().to_numpy()
        vectors = values.reshape(len(table) - len(self.errors), -1)
        return vectors[rows - np.searchsorted(list(self.errors), rows)]


class ShardIndex:
    """Maps each key to its shard and row. It consists of arrays, so a million keys take tens of megabytes."""

    def __init__(self, shards: Sequence[Shard] = ()) -> None:
        self.shards = shards
        self._offsets = np.cumsum([0, *(len(shard.key_hashes) for shard in shards)])
        hashes = np.concatenate([_hash_keys([]), *(shard.key_hashes for shard in shards)])
        self._order = hashes.argsort(kind="stable")
        self._sorted_hashes = hashes[self._order]

    def locate_keys(self, keys: Iterable[str]) -> tuple[Ints, Ints]:
        """Return, for each of `keys`, the index of its shard or `NOT_FOUND`, and its row in that shard."""
        hashes = _hash_keys(keys)
        if not len(self._sorted_hashes):
            return np.full(len(hashes), NOT_FOUND), np.full(len(hashes), NOT_FOUND)
        nearest = self._sorted_hashes.searchsorted(hashes).clip(max=len(self._sorted_hashes) - 1)
        global_rows = self._order[nearest]
        shard_indices = self._offsets.searchsorted(global_rows, side="right") - 1
        is_present = self._sorted_hashes[nearest] == hashes
        return np.where(is_present, shard_indices, NOT_FOUND), global_rows - self._offsets[shard_indices]


def build_shard_table(rows: Mapping[str, Row]) -> pa.Table:
    vectors = [None if isinstance(row, Unreadable) else row for row in rows.values()]
    errors = [row.reason if isinstance(row, Unreadable) else None for row in rows.values()]
    columns = {
        "key": list(rows),
        "embedding": pa.array(vectors, pa.list_(pa.float32())),
        "error": pa.array(errors, pa.string()),
    }
    return pa.table(columns)


def _hash_keys(keys: Iterable[str]) -> Hashes:
    return np.fromiter((xxhash.xxh3_128_digest(key.encode()) for key in keys), "S16")


def _read_or_delete(path: Path, columns: list[str]) -> pa.Table | None:
    table = read_parquet(path, columns)
    if table is None:
        path.unlink(missing_ok=True)  # so that a corrupt shard cannot shadow the rows that replace it
    return table

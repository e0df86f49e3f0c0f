"""A key-value store of vectors in Parquet. It has one row for each item, so overlapping requests share their rows."""

import threading
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from nerp.store.parquet import write_parquet
from nerp.store.shards import NOT_FOUND, Shard, ShardIndex, build_shard_table
from nerp.store.workspace import Workspace
from nerp.utils.arrays import Floats
from nerp.utils.hashing import fingerprint
from nerp.utils.unreadable import Row, UnreadableByIndex

SHARD_ROWS = 8192
SHARD_SECONDS = 30  # the maximum work that a killed run loses


class VectorStore:
    """The vectors of one computation, whose hash is `namespace`. Several writers may add to it concurrently."""

    def __init__(self, workspace: Workspace, namespace: str, writer_id: str = "", reader_id: str = "") -> None:
        """Open the store. Errors that were stored under another image `reader_id` count as missing."""
        self.directory = workspace.cache / "features" / namespace
        self._workspace = workspace
        self._namespace = namespace
        self._writer_id = writer_id
        self._filename_prefix = f"{reader_id}_" if reader_id else ""
        self._index = ShardIndex()
        self._index_lock = threading.Lock()

    def find_missing(self, keys: Sequence[str]) -> list[str]:
        """Return the `keys` that have no row, without duplicates."""
        shard_indices, _ = self._refresh_index().locate_keys(keys)
        missing_indices = np.flatnonzero(shard_indices == NOT_FOUND).tolist()
        return list(dict.fromkeys(keys[index] for index in missing_indices))

    @contextmanager
    def lock_missing(self, keys: Sequence[str]) -> Iterator[list[str]]:
        """Yield the `keys` that have no row, and block other writers of the same request. Do not nest this."""
        if not self.find_missing(keys):
            yield []
            return
        # Requests are hashed to 4,096 lock files, which bounds their number.
        request_lock = f"request-{fingerprint(self._namespace, list(keys))[:3]}"
        writer_lock = fingerprint(self._namespace, self._writer_id)
        with self._workspace.lock(request_lock), self._workspace.lock(writer_lock):
            yield self.find_missing(keys)

    def write(self, rows: Iterable[tuple[str, Row]]) -> None:
        """Store the (key, row) pairs of `rows` as they arrive. If `rows` raises, the earlier ones are still stored."""
        buffer: dict[str, Row] = {}
        flushed_at = time.monotonic()
        try:
            for key, row in rows:
                buffer[key] = row
                if len(buffer) >= SHARD_ROWS or time.monotonic() - flushed_at > SHARD_SECONDS:
                    self._write_shard(buffer)
                    buffer = {}
                    flushed_at = time.monotonic()
        finally:
            if buffer:
                self._write_shard(buffer)

    def read(self, keys: Sequence[str]) -> tuple[Floats, UnreadableByIndex] | None:
        """Return the vectors of `keys` in order, and the errors by index; or None if a row is missing or corrupt."""
        index = self._refresh_index()
        shard_indices, rows = index.locate_keys(keys)
        if (shard_indices == NOT_FOUND).any():
            return None

        errors: UnreadableByIndex = {}
        requests = []
        for shard_index in np.unique(shard_indices).tolist():
            shard = index.shards[shard_index]
            self._workspace.used_cache_files.add(shard.path)
            key_indices = np.flatnonzero(shard_indices == shard_index)
            is_error = np.isin(rows[key_indices], list(shard.errors))
            errors |= {key_index: shard.errors[rows[key_index]] for key_index in key_indices[is_error].tolist()}
            if not is_error.all():
                requests.append((shard, key_indices[~is_error]))

        error_indices = sorted(errors)
        vectors = np.empty((0, 0), np.float32)
        is_complete = True
        for shard, key_indices in requests:
            shard_vectors = shard.read_vectors(rows[key_indices])
            if shard_vectors is None:
                is_complete = False  # continue, so that one pass deletes every corrupt shard
                continue
            if not len(vectors):
                vectors = np.empty((len(keys) - len(errors), shard_vectors.shape[1]), np.float32)
            vectors[key_indices - np.searchsorted(error_indices, key_indices)] = shard_vectors
        if not is_complete:
            return None
        return vectors, {key_index: errors[key_index] for key_index in error_indices}

    def _refresh_index(self) -> ShardIndex:
        with self._index_lock:
            paths = sorted(self.directory.glob("*.parquet"))
            indexed = {shard.path: shard for shard in self._index.shards}
            if paths != list(indexed):
                shards = [indexed.get(path) or self._open_shard(path) for path in paths]
                self._index = ShardIndex([shard for shard in shards if shard])
            return self._index

    def _open_shard(self, path: Path) -> Shard | None:
        return Shard.open(path, index_errors=path.name.startswith(self._filename_prefix))

    def _write_shard(self, rows: dict[str, Row]) -> None:
        path = self.directory / f"{self._filename_prefix}{uuid.uuid4().hex}.parquet"
        write_parquet(path, build_shard_table(rows))

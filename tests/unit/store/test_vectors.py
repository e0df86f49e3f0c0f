import tracemalloc

import numpy as np
import pytest

from nerp.store import vectors
from nerp.store.vectors import VectorStore
from nerp.utils.unreadable import Unreadable


def generate_rows(keys, width):
    """Yield an error for each of `keys` that is a multiple of 7, and otherwise a vector that is filled with the key."""
    for key in keys:
        yield key, np.full(width, int(key), np.float32) if int(key) % 7 else Unreadable(f"error {key}")


def write_missing_and_read(store, keys, width):
    with store.lock_missing(keys) as missing_keys:
        store.write(generate_rows(missing_keys, width))
    return store.read(keys)


def test_rows_are_read_in_request_order_across_shards(workspace, monkeypatch):
    monkeypatch.setattr(vectors, "SHARD_ROWS", 5)
    for seed in range(4):
        values = np.random.default_rng(seed).integers(0, 60, 40).tolist()
        actual, errors = write_missing_and_read(VectorStore(workspace, "test"), list(map(str, values)), width=3)
        assert actual.tolist() == [[value] * 3 for value in values if value % 7]
        assert errors == {index: Unreadable(f"error {value}") for index, value in enumerate(values) if not value % 7}


def test_write_and_read_keep_one_copy_in_memory(workspace, monkeypatch):
    monkeypatch.setattr(vectors, "SHARD_ROWS", 500)
    keys = list(map(str, range(10_000)))
    tracemalloc.start()
    actual, _ = write_missing_and_read(VectorStore(workspace, "test"), keys, width=512)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert actual.nbytes < peak_bytes < 1.3 * actual.nbytes


def test_interrupted_write_keeps_earlier_rows(workspace):
    def generate_and_interrupt():
        yield from generate_rows(["1", "2"], width=3)
        raise KeyboardInterrupt

    store = VectorStore(workspace, "test")
    with pytest.raises(KeyboardInterrupt):
        store.write(generate_and_interrupt())
    assert store.find_missing(["1", "3", "2", "3"]) == ["3"]
    assert store.read(["1", "3"]) is None

import io
import os
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from nerp.data.unlabelled import iter_images
from nerp.store import pruning
from support.datasets import (
    RED_IMAGE,
)


def write_image_shard(path, count=2):
    content = io.BytesIO()
    RED_IMAGE.save(content, "PNG")
    pq.write_table(pa.table({"image": [content.getvalue()] * count}), path)
    return Path(path)


def test_unpacked_images_inside_source_are_listed_once(workspace):
    write_image_shard("a.parquet")
    assert [len(list(iter_images([Path()], workspace.cache))) for _ in range(2)] == [2, 2]


def test_truncated_image_is_unpacked_again(workspace):
    file = write_image_shard("a.parquet")
    first = Path(next(iter_images([file], workspace.cache)))
    original_bytes = first.read_bytes()
    os.truncate(first, 10)
    assert Path(next(iter_images([file], workspace.cache))).read_bytes() == original_bytes


def test_unpacked_cache_is_keyed_by_content(workspace):
    def get_modification_times():
        return {path: Path(path).stat().st_mtime_ns for path in iter_images([file], workspace.cache)}

    file = write_image_shard("a.parquet")
    first = get_modification_times()
    file.chmod(0o600)
    os.utime(file, (0, 0))
    assert get_modification_times() == first
    assert pruning.prune_cache(workspace, keep=None) == 0

    write_image_shard(file, 3)
    second = get_modification_times()
    assert pruning.prune_cache(workspace, keep=None) > 0
    assert list(workspace.cache.glob("unpacked/*/")) == [Path(next(iter(second))).parent]
    assert get_modification_times() == second

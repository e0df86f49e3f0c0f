import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from nerp.config.options import RunOptions
from nerp.data import protocols, sampling
from nerp.data.catalog import open_fit_dataset
from nerp.data.dataset import find_images
from nerp.data.readers.parquet_images import get_display_path
from nerp.data.unlabelled import iter_images
from nerp.errors import NerpError
from support.datasets import (
    CACHE,
    get_contents,
    open_for_evaluation,
)


def write_shard(path, labels, names=("fox", "ant"), column="label"):
    """Write a Hugging Face shard to `path`. The bytes of each image are its file name, row index and label."""
    images = [{"bytes": f"{path.name} {row} {n}".encode(), "path": f"{n}/x.jpg"} for row, n in enumerate(labels)]
    features = {"img": {"_type": "Image"}, column: {"names": list(names), "_type": "ClassLabel"}}
    table = pa.table({"img": images, column: labels})
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})}), path)
    return path


def test_shards_provide_splits_and_class_names():
    write_shard(Path("hub/data/train-00000-of-00002.parquet"), [0, 1, 1])
    write_shard(Path("hub/data/train-00001-of-00002.parquet"), [0, -1])
    write_shard(Path("hub/data/validation-00000-of-00001.parquet"), [1, 0])
    write_shard(Path("hub/data/test-00000-of-00001.parquet"), [-1, -1])
    before = sorted(Path("hub").rglob("*"))
    dataset = open_for_evaluation("hub")
    assert (dataset.classes, len(dataset.train), len(dataset.val), len(dataset.test)) == (("fox", "ant"), 4, 0, 2)
    images = dataset.train.concatenate(dataset.test)
    for path, label in zip(images.paths, images.labels, strict=True):
        file, row, stored_label = Path(path).read_text().split()
        assert (get_display_path(path), int(stored_label)) == (f"{Path.cwd()}/hub/data/{file}#{row}", label)
    modification_times = [Path(path).stat().st_mtime_ns for path in images.paths]
    assert get_contents(open_for_evaluation("hub")) == get_contents(dataset)
    assert len(find_images([Path("hub")], CACHE)) == 9
    assert [Path(path).stat().st_mtime_ns for path in images.paths] == modification_times
    assert sorted(Path("hub").rglob("*")) == before


def test_class_labels_match_class_list_by_name():
    file = write_shard(Path("test-0.parquet"), [0, 2, 0], ("fox", "bee", "ant"), column="animal")
    without_class_list = open_fit_dataset([file], None, CACHE)
    assert (without_class_list.classes, without_class_list.base_count, without_class_list.train.labels.tolist()) == (
        ("fox", "ant", "bee"),
        2,
        [0, 0, 1],
    )
    Path("classes.json").write_text('{"0": "ant", "1": "yak", "2": "fox"}')
    with_class_list = open_fit_dataset([file], Path("classes.json"), CACHE)
    assert (with_class_list.classes, get_contents(with_class_list)[1]) == (
        ("fox", "ant", "yak"),
        get_contents(without_class_list)[1],
    )


def test_shots_are_independent_of_shard_location():
    def sample_from_shards(source, labels):
        for index in range(8):
            write_shard(Path(f"{source}/train-{index}.parquet"), labels)
        dataset = open_fit_dataset([Path(source)], None, CACHE)
        shots = sampling.sample_shots(dataset, class_count=2, shot_count=5, seed=1)[0]
        return [Path(path).read_text() for path in shots.paths], {Path(path).name for path in dataset.train.paths}

    expected = sample_from_shards("here", [0, 1, 0, 1])
    assert sample_from_shards("there", [0, 1, 0, 1]) == expected
    assert sample_from_shards("relabelled", [1, 1, 0, 0])[1] == expected[1]


def test_stale_or_incomplete_cache_is_unpacked_again():
    file = write_shard(Path("d.parquet"), [0, 1])
    first = list(iter_images([file], CACHE))
    Path(first[0]).unlink()
    Path(first[0]).parent.with_suffix(".draft").mkdir()  # remains after a killed run
    assert [Path(path).read_text() for path in iter_images([file], CACHE)] == ["d.parquet 0 0", "d.parquet 1 1"]
    write_shard(file, [1, 0])
    assert [Path(path).read_text() for path in iter_images([file], CACHE)] == ["d.parquet 0 1", "d.parquet 1 0"]
    assert not list(CACHE.glob("unpacked/*.draft"))


def test_image_column_accepts_bytes_nulls_and_paths():
    Path("beside.jpg").write_bytes(b"beside")
    cells = [{"bytes": b"inside", "path": "a.jpg"}, {"bytes": None, "path": "beside.jpg"}, None]
    pq.write_table(pa.table({"photo": cells}), "a.parquet")
    pq.write_table(pa.table({"hash": [b"1", b"2"], "image": [b"plain", None], "path": ["a", "b"]}), "b.parquet")
    paths = iter_images([Path("a.parquet"), Path("b.parquet")], CACHE)
    assert [Path(path).read_bytes() for path in paths] == [b"inside", b"beside", b"", b"plain", b""]


def test_symlinked_shard_uses_link_name():
    blob = write_shard(Path("blobs/1f3a"), [0, 1])
    Path("train-0.parquet").symlink_to(blob)
    dataset = open_fit_dataset([Path("train-0.parquet")], None, CACHE)
    assert (dataset.name, get_display_path(dataset.train.paths[1])) == ("train-0", f"{Path.cwd()}/train-0.parquet#1")


def test_invalid_shards_leave_no_partial_cache():
    truncated = write_shard(Path("truncated/train.parquet"), [0, 1])
    truncated.write_bytes(truncated.read_bytes()[:-20])
    corrupt = write_shard(Path("corrupt/train.parquet"), [0, 1])
    corrupt.write_bytes(b"PAR1" + b"\xff" * 40 + corrupt.read_bytes()[44:])
    write_shard(Path("out_of_range/train.parquet"), [0, 2])
    write_shard(Path("renamed/train.parquet"), [0, 1])
    write_shard(Path("renamed/test.parquet"), [0, 1], ("ant", "fox"))
    write_shard(Path("configs/small/train.parquet"), [0, 1])
    write_shard(Path("configs/large/train.parquet"), [0, 1])
    write_shard(Path("multi/train.parquet"), [[0], [0, 1]])
    for source, message in {
        "truncated": "may be truncated",
        "corrupt": "could not be unpacked",
        "out_of_range": "label 2, but declares only 2",
        "renamed": "declare different classes",
        "configs": "several datasets",
        "multi": "one value for each image",
    }.items():
        with pytest.raises(NerpError, match=message):
            open_for_evaluation(source)
    assert all((directory / "source").is_file() for directory in CACHE.glob("unpacked/*/"))


def test_workspace_inside_data_is_rejected_before_unpacking():
    file = write_shard(Path("hub/train.parquet"), [0, 1, 0, 1])
    with pytest.raises(NerpError, match="workspace must not be inside the dataset directory"):
        protocols.open_run_dataset("hub", RunOptions(workspace=Path("hub/work")))
    assert list(Path("hub").iterdir()) == [file]

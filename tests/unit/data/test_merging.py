import os
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from nerp.config.options import FitOptions
from nerp.data import sampling
from nerp.data.catalog import open_fit_dataset
from nerp.data.readers.parquet_images import get_display_path
from nerp.errors import NerpError
from nerp.utils.formatting import format_csv
from support import fakes
from support.datasets import (
    CACHE,
    touch_files,
    write_class_file,
)


def write_review_manifest(*rows, columns=("path", "label")):
    Path("review.csv").write_text("\n".join(format_csv(columns, rows)))
    return "review.csv"


def open_for_fit(*sources, classes=None):
    return open_fit_dataset(list(map(Path, sources)), classes and write_class_file(classes), CACHE)


def get_labels(dataset, split="train"):
    images = getattr(dataset, split)
    return sorted(
        (Path(get_display_path(path)).name, dataset.ids[n]) for path, n in zip(images.paths, images.labels, strict=True)
    )


def test_train_option_accepts_one_or_several_paths(monkeypatch):
    name_with_comma = "my birds, 2024"
    assert FitOptions.load().train == []
    assert (
        FitOptions.load(train=name_with_comma).train
        == FitOptions.load(train=Path(name_with_comma)).train
        == [Path(name_with_comma)]
    )
    Path("conf").mkdir()
    for toml_value, expected in {f'"{name_with_comma}"': [name_with_comma], '["a", "b.csv"]': ["a", "b.csv"]}.items():
        Path("conf/n.toml").write_text(f"train = {toml_value}\n[datasets.a]\nepochs = 3\n[datasets.b]\nepochs = 4")
        options = FitOptions.load(config="conf/n.toml")
        assert options.train == [Path("conf", name) for name in expected]
    assert options.resolve_for_training_data().epochs == 3
    monkeypatch.setenv("NERP_TRAIN", name_with_comma)
    assert FitOptions.load().train == [Path(name_with_comma)]


def test_later_input_overrides_adds_and_removes_labels():
    touch_files("d/ant/1.jpg", "d/ant/2.jpg", "d/ant/3.jpg", "d/bee/4.jpg", "pool/5.jpg", "pool/6.jpg")
    Path("link").symlink_to("d")
    rows = [("link/bee/../ant/2.jpg", "Bee"), (str(Path("d/ant/3.jpg").absolute()), ""), ("pool/5.jpg", "aphid")]
    dataset = open_for_fit("d", write_review_manifest(*rows, ("pool/6.jpg", "")))
    assert (dataset.name, dataset.ids) == ("d", ("ant", "bee", "aphid"))
    assert get_labels(dataset) == [("1.jpg", "ant"), ("2.jpg", "bee"), ("4.jpg", "bee"), ("5.jpg", "aphid")]
    emptied = open_for_fit("d", write_review_manifest(("d/bee/4.jpg", "")))
    assert (emptied.ids, emptied.base_count, len(emptied.train)) == (("ant", "bee"), 1, 3)
    assert (
        get_labels(open_for_fit("d", write_review_manifest()))
        == get_labels(open_for_fit("d", "d"))
        == get_labels(open_for_fit("d"))
    )


def test_inputs_are_matched_to_class_list_independently():
    touch_files("d/train/0/1.jpg", "d/train/1/2.jpg", "d/test/2/4.jpg", "3.jpg")
    dataset = open_for_fit(
        "d", write_review_manifest(("3.jpg", "yak"), ("d/train/1/2.jpg", "ant")), classes="name\nant\nbee\ncat\nyak"
    )
    assert (dataset.ids, dataset.base_count) == (("ant", "yak", "bee", "cat"), 2)
    assert get_labels(dataset) == [("1.jpg", "ant"), ("2.jpg", "ant"), ("3.jpg", "yak")]
    assert get_labels(dataset, "test") == [("4.jpg", "cat")]


def test_written_paths_and_labels_round_trip():
    names = ["=sum", "+ve", "-1", "@home", "NA", "'tis"]
    files = [os.fsdecode(b"caf\xe9.jpg"), "back\\slash.jpg", "-dash.jpg", "a#1.jpg"]
    touch_files(*(f"d/{name}/0.jpg" for name in names), *files)
    pq.write_table(pa.table({"image": [b"0", b"1", b"2"], "label": ["ant", "ant", "bee"]}), "hub.parquet")
    rows = list(
        zip([*map(get_display_path, files), f"{Path.cwd()}/hub.parquet#1", "hub.parquet#2"], names, strict=True)
    )
    dataset = open_for_fit("d", "hub.parquet", write_review_manifest(*rows))
    expected = [(Path(path).name, name) for path, name in rows] + [("0.jpg", name) for name in names]
    assert get_labels(dataset) == sorted([*expected, ("hub.parquet#0", "ant")])
    assert all(Path(path).exists() for path in dataset.train.paths)
    with pytest.raises(NerpError, match="#3, but that file embeds 3 images"):
        open_for_fit("d", write_review_manifest(("hub.parquet#3", "ant")))


def test_suggestion_column_is_ignored():
    touch_files("1.jpg", "2.jpg", "3.jpg")
    columns = ("path", "label", "suggestion", "reason")
    rows = [("1.jpg", "ant", "bee", "unsure, by far"), ("2.jpg", "", "cat", "x"), ("3.jpg", "bee", "bee", "x")]
    assert get_labels(open_for_fit(write_review_manifest(*rows, columns=columns))) == [
        ("1.jpg", "ant"),
        ("3.jpg", "bee"),
    ]
    with pytest.raises(NerpError, match=r"None of the images in .*review.csv has a label"):
        open_for_fit(write_review_manifest(rows[1], columns=columns), classes="name\nant\nbee")


def test_test_split_has_known_classes_and_is_never_sampled(caplog):
    touch_files("d/train/ant/1.jpg", "d/train/bee/2.jpg", "d/test/bee/3.jpg", "d/test/cat/4.jpg", "d/test/ant/5.jpg")
    dataset = open_for_fit("d")
    assert (dataset.ids, get_labels(dataset, "test")) == (("ant", "bee"), [("3.jpg", "bee"), ("5.jpg", "ant")])
    assert "test images of 'cat'" in caplog.text
    sampled = (
        *sampling.sample_shots(dataset, class_count=2, shot_count=16, seed=1, validation_count=100),
        sampling.sample_pool(dataset),
    )
    assert {path for split in sampled for path in split.paths} == set(dataset.train.paths)
    assert ("4.jpg", "cat") in get_labels(open_for_fit("d", classes="name\ncat\nbee\nant"), "test")
    assert get_labels(open_for_fit("d", write_review_manifest(("d/test/ant/5.jpg", "ant"))), "test") == [
        ("3.jpg", "bee")
    ]


@pytest.mark.parametrize(
    "rows", [[("3.jpg", "")], [("missing.jpg", "ant")], [("3.jpg", "ant"), ("3.jpg", "bee")], [("1.jpg", "ant")]]
)
def test_invalid_test_split_does_not_block_fit(rows):
    touch_files("1.jpg", "2.jpg", "3.jpg")
    rows = [("1.jpg", "ant", "train"), ("2.jpg", "bee", "train"), *((*row, "test") for row in rows)]
    dataset = open_for_fit(write_review_manifest(*rows, columns=("path", "label", "split")))
    assert (get_labels(dataset), len(dataset.test)) == ([("1.jpg", "ant"), ("2.jpg", "bee")], 0)


def test_later_input_is_exempt_from_class_limit(tmp_path):
    fakes.create_class_directories(tmp_path / "first", ["ant", "bee"], 30)
    fakes.create_class_directories(tmp_path / "later", ["ant", "bee"], 5)
    dataset = open_fit_dataset([tmp_path / "first", tmp_path / "later"], None, tmp_path / "cache")
    shots, validation = sampling.sample_shots(dataset, class_count=2, shot_count=2, seed=1, validation_count=2)
    assert sum("/later/" in path for path in [*shots.paths, *validation.paths]) == 10
    assert len(shots) == 4

import json
import shutil
from pathlib import Path

import pytest

from nerp.config.options import FitOptions, RunOptions
from nerp.data import protocols, sampling
from nerp.data.catalog import open_dataset, open_fit_dataset
from nerp.data.unlabelled import iter_images
from nerp.errors import NerpError
from support.datasets import (
    CACHE,
    write_class_file,
)

CSV_MANIFEST = "file_name,label\n1.jpg,ant\n2.jpg,bee\n"
JSONL_MANIFEST = '{"file_name": "1.jpg", "label": "ant", "box": [1]}\n\n{"label": "bee", "file_name": "2.jpg"}\n'
ONE_HOT_MANIFEST = "filename, ant, bee, Unlabeled\n1.jpg, 1, 0, 0\n2.jpg, 0, 1, 0\n"
FIFTYONE_MANIFEST = '{"classes": ["ant", "bee"], "labels": {"1": 0, "2": 1}}'


def create_tree(images, files=None):
    """Create the comma-separated `images` and the `files` (content by name) under `d`.

    `train/*` expands to `train/ant/1.jpg` and `train/bee/2.jpg`, and `train/+` to `train/1.jpg` and `train/2.jpg`.
    """
    endings = {"*": ["ant/1.jpg", "bee/2.jpg"], "+": ["1.jpg", "2.jpg"], "g": ["g"], "": []}
    names = [image[:-1] + ending for image in images.split(",") for ending in endings[image[-1:]]]
    for name, content in (dict.fromkeys(names, "") | (files or {})).items():
        Path("d", name).parent.mkdir(parents=True, exist_ok=True)
        Path("d", name).write_text(content)


def open_for_fit(source="d", classes=None):
    return open_fit_dataset([Path(source)], classes and write_class_file(classes, "classes.txt"), CACHE)


def assert_dataset(dataset, sizes):
    splits = (dataset.train, dataset.val, dataset.test)
    assert (dataset.classes, tuple(map(len, splits))) == (("ant", "bee"), sizes)
    for split in splits:
        assert [int(Path(path).stem) - 1 for path in split.paths] == split.labels.tolist()
        assert all(Path(path).is_file() for path in split.paths)


@pytest.mark.parametrize(
    ("images", "files", "sizes"),
    [
        ("train/+,test/+", {"train/metadata.csv": CSV_MANIFEST, "test/metadata.csv": CSV_MANIFEST}, (2, 0, 2)),
        (
            "data/train/+,data/dev/+",
            {"data/train/metadata.jsonl": JSONL_MANIFEST, "data/dev/metadata.jsonl": JSONL_MANIFEST},
            (2, 2, 0),
        ),
        ("+", {"metadata.jsonl": JSONL_MANIFEST}, (2, 0, 0)),
        ("x/1.jpg,y/2.jpg", {"metadata.csv": "file_name,label\nx/1.jpg,ant\ny/2.jpg,bee"}, (2, 0, 0)),
        ("*", {"metadata.csv": "file_name,label\nant/1.jpg,0\nbee/2.jpg,1"}, (2, 0, 0)),
        (
            "train/+,test/1.jpg",
            {"metadata.csv": "file_name,label\ntrain/1.jpg,ant\ntrain/2.jpg,bee\ntest/1.jpg,ant"},
            (2, 0, 1),
        ),
        ("train/*,test/+", {"test/metadata.csv": CSV_MANIFEST}, (2, 0, 2)),
        (
            "train/+,valid/+",
            {"train/_classes.csv": ONE_HOT_MANIFEST, "valid/_classes.csv": ONE_HOT_MANIFEST},
            (2, 2, 0),
        ),
        (
            "train/data/+,test/data/+",
            {"train/labels.json": FIFTYONE_MANIFEST, "test/labels.json": FIFTYONE_MANIFEST},
            (2, 0, 2),
        ),
        ("train/*,val/*,valid/*", {}, (2, 4, 0)),
        ("Training Set/*,val2017/*,TestImages/*", {}, (2, 2, 2)),
        ("train_data/*,eval/*,holdout/*", {}, (2, 2, 2)),
        ("seg_train/seg_train/*,seg_test/seg_test/*", {}, (2, 0, 2)),
        ("train/*,test_a/*,test_b/*", {}, (2, 0, 4)),
        ("unzipped/train/*,unzipped/test/*", {}, (2, 0, 2)),
        ("train/images/*", {}, (2, 0, 0)),
        ("ant/train/1.jpg,ant/test/1.jpg,bee/train/2.jpg", {}, (2, 0, 1)),
        ("ant/images/1.jpg,bee/images/2.jpg", {}, (2, 0, 0)),
        ("*", {"predictions.csv": "path,label\nant/1.jpg,bee\nant/1.jpg,ant"}, (2, 0, 0)),
    ],
)
def test_supported_layout_is_read_without_warning(images, files, sizes, caplog):
    create_tree(images, files)
    assert_dataset(open_for_fit(), sizes)
    assert not caplog.text


@pytest.mark.parametrize(
    ("images", "files", "sizes", "warning"),
    [
        ("train/*,val/images/+", {}, (2, 0, 0), "val/images has no labels"),
        ("train/*,test/+", {}, (2, 0, 0), "test has no labels"),
        ("train/*,val/unknown/+", {}, (2, 0, 0), "contains only 'unknown'"),
        ("train/*,test/*,extra/*", {}, (2, 0, 2), "excluded: 'extra'"),
        ("train/*,unlabeled/+", {}, (2, 0, 0), "excluded: 'unlabeled'"),
        ("*,Unlabelled images/+", {}, (2, 0, 0), "excluded: 'Unlabelled images'"),
        ("images/*", {"meta/train.txt": ""}, (2, 0, 0), "excluded: 'meta'"),
        ("*,9.jpg", {}, (2, 0, 0), "1 of the images"),
        ("+,9.jpg", {"metadata.csv": CSV_MANIFEST}, (2, 0, 0), "not in metadata.csv"),
        ("*", {"metadata.csv": "file_name,text\nant/1.jpg,an ant"}, (2, 0, 0), "needs a column called label"),
        ("ant/x/1.jpg,bee/y/2.jpg", {}, (2, 0, 0), "'ant', 'bee' contain only subdirectories"),
    ],
)
def test_excluded_content_is_reported(images, files, sizes, warning, caplog):
    create_tree(images, files)
    assert_dataset(open_for_fit(), sizes)
    assert warning in caplog.text


@pytest.mark.parametrize(
    "images",
    [
        "bus/+,car/+,train/day/+,train/night/+",
        "bus/+,train/day/+",
        "bus/day/+,car/day/+,train/day/+",
        "bullet_train/x/+,test_tube/y/+",
        "bus/+,car/+,test/+,train/+",
        "drawings/+,photos/+",
    ],
)
def test_class_may_have_split_name(images):
    create_tree(images)
    assert open_for_fit().classes == tuple(sorted({image.partition("/")[0] for image in images.split(",")}))


def test_class_list_disambiguates_directories():
    create_tree("bus/*,train/*")
    with pytest.raises(NerpError, match="may be a split, or a class like 'bus'"):
        open_for_fit()
    assert (open_for_fit(classes="bus\ntrain").base_count, len(open_for_fit(classes="bus\ntrain").train)) == (2, 4)
    assert_dataset(open_for_fit(classes="ant\nbee"), (2, 0, 0))


@pytest.mark.parametrize(
    ("images", "files", "source", "message"),
    [
        ("train/+,test/+", {}, "d", "no directory for each class; .*--pool"),
        ("train/+,test/+", {"test.csv": "", "train.csv": ""}, "d", "train.csv in it is a table"),
        ("images/+,masks/+", {}, "d", "no directory for each class"),
        ("train/images/+,valid/images/+", {"data.yaml": ""}, "d", "data.yaml in it is in an unsupported format"),
        ("train/+", {"train/_annotations.coco.json": ""}, "d", "coco.json in it is in an unsupported"),
        ("+", {"metadata.csv": "file_name,text\n1.jpg,an ant"}, "d", "needs a column called label"),
        ("flowers/*", {}, "d", "only the class 'flowers'; pass that directory"),
        ("fold1/train/*,fold2/train/*", {}, "d", "several datasets"),
        ("b1/+,b2/3.jpg", {"m.csv": "path,label\nb1/1.jpg,ant\nb1/2.jpg,bee"}, "d", "m.csv labels the images"),
        ("x/+,y/+", {"x/metadata.csv": CSV_MANIFEST}, "d", "metadata.csv labels the images"),
        ("", {"train/0.tar": "", "classnames.txt": "ant"}, "d", "train/0.tar in it is an archive"),
        ("", {"x.tar.gz": ""}, "d/x.tar.gz", "is an archive.*unpack it"),
        ("", {"x.xlsx": ""}, "d/x.xlsx", "save it as CSV"),
        ("", {"x.json": '{"images": [], "annotations": []}'}, "d/x.json", "COCO"),
        ("", {"x.jsonl": JSONL_MANIFEST + "{"}, "d/x.jsonl", "line 4 is not valid JSON"),
        ("", {"x.csv": "id,image,choice\n0,/data/upload/1/0.png,ant"}, "d/x.csv", "labelling tool"),
        ("a/+,b/+", {"m.csv": CSV_MANIFEST}, "d/m.csv", "could be those in 'a', 'b'"),
        ("+", {"m.csv": "id,label\n1,ant", "1.png": ""}, "d/m.csv", "could be '1.jpg', '1.png'"),
        ("+", {"_classes.csv": ONE_HOT_MANIFEST + "1.jpg,1,1,0"}, "d", "1.jpg the labels 'ant', 'bee'"),
        ("+", {"_classes.csv": ONE_HOT_MANIFEST + "1.jpg,2,0,0"}, "d", "0 or 1, but has '2'"),
        ("+", {"m.csv": CSV_MANIFEST + "3.jpg,['ant' 'bee']"}, "d/m.csv", "3.jpg the labels 'ant', 'bee'"),
        ("+", {"m.csv": CSV_MANIFEST + "3.jpg,ant|bee"}, "d/m.csv", "3.jpg the labels 'ant', 'bee'"),
        ("+", {"m.csv": CSV_MANIFEST + "3.jpg,[{'x': 1}]"}, "d/m.csv", "JSON for the label of .*3.jpg"),
        ("+", {"m.txt": "1.jpg 0 4\n2.jpg 1"}, "d/m.txt", "1.jpg the labels '0', '4'"),
        ("+", {"m.txt": "1.jpg ant train\n2.jpg bee test"}, "d/m.txt", "end in a split"),
    ],
)
def test_unsupported_layout_error_names_cause(images, files, source, message):
    create_tree(images, files)
    with pytest.raises(NerpError, match=message):
        open_for_fit(source)


@pytest.mark.parametrize(
    ("images", "name", "content"),
    [
        ("a b/+", "m.txt", "# made by ls\na b/1.jpg 0\na b/2.jpg   1\n"),
        ("+", "m.txt", "path label\n1.jpg ant\n2.jpg bee"),
        ("+", "m.txt", "1.jpg\tant\n2.jpg\tbee"),
        ("+", "m.txt", "id class\n1 ant\n2 bee"),
        ("+", "m.csv", "# path,label\n1.jpg,ant\n# checked, twice\n2.jpg,bee"),
        ("images/+", "m.csv", "ImageId,Class\n1,ant\n2,bee"),
        ("train/+,test/+", "train.csv", "id,label\n1,ant\n2,bee"),
        ("+", "m.csv", "image,ant,bee\n1,1.0,0.0\n2,0.0,1.0\n3,0.0,0.0"),
        ("+", "m.csv", 'image,classes\n1.jpg,"[""ant""]"\n2.jpg,[\'bee\']\n3.jpg,[]'),
        ("+", "m.csv", 'image,choice\n1.jpg,"{""choices"": [""ant""]}"\n2.jpg,bee'),
        ("+", "m.csv", CSV_MANIFEST + "3.jpg,#REF!\n4.jpg,#DIV/0!\n5.jpg,#WERT!\n6.jpg,Err:502\n7.jpg,unlabeled"),
        ("+", "m.jsonl", JSONL_MANIFEST),
        ("+", "m.txt", "1.jpg 0.000000000000000000e+00\n2.jpg 1.000000000000000000e+00"),
        ("cafe\u0301/+", "m.csv", "café/1.jpg,ant\ncafé/2.jpg,bee"),
        ("+", "m.json", '[{"image": "1.jpg", "label": ["ant"]}, {"image": "2.jpg", "label": ["bee"]}]'),
        ("+", "m.json", '{"1.jpg": "ant", "2.jpg": "bee"}'),
    ],
)
def test_third_party_manifest_is_read(images, name, content):
    create_tree(images, {name: content})
    dataset = open_for_fit(f"d/{name}", "ant\nbee")
    assert_dataset(dataset, (2, 0, 0))
    assert not any("/test/" in path for path in dataset.train.paths)


def test_text_file_is_manifest_only_with_image_paths():
    create_tree("a b/+", {"paths.txt": "a b/2.jpg\na b/1.jpg 0\n", "notes.txt": "taken in May"})
    results = iter_images([Path("d/paths.txt"), Path("d/notes.txt")], CACHE)
    assert [path.rpartition("d/")[2] for path in results] == ["a b/2.jpg", "a b/1.jpg", "notes.txt"]


def test_custom_split_file_sets_class_order_and_splits():
    rows = {split: [[f"{split}/1.jpg", 1, "ant"], [f"{split}/2.jpg", 0, "bee"]] for split in ("train", "val", "test")}
    create_tree("jpg/train/+,jpg/val/+,jpg/test/+", {"split_zhou_Mine.json": json.dumps(rows)})
    for source in ("d", "d/split_zhou_Mine.json"):
        dataset = open_dataset(source, Path())
        assert (dataset.classes, dataset.base_count, len(dataset.val)) == (("bee", "ant"), 1, 2)
        assert dataset.test.paths.tolist() == [str(Path(f"d/jpg/test/{n}.jpg").resolve()) for n in (2, 1)]


def test_train_is_halved_when_test_is_unlabelled():
    create_tree("train/ant/+,train/bee/+,test/+")
    dataset = open_dataset("d", Path())
    assert (len(dataset.train), len(dataset.test)) == (2, 2)
    assert all("/train/" in path for path in dataset.test.paths)


def test_duplicate_file_names_are_sampled_by_relative_path(monkeypatch):
    create_tree(",".join(f"{name}/case{n}/image.jpg" for name in "abcde" for n in range(20)))
    shutil.copytree("d", "deeper/moved")
    monkeypatch.setattr(sampling, "POOL_PER_CLASS", 4)

    def sample_paths(source, seed):
        shots = sampling.sample_shots(open_for_fit(source), class_count=5, shot_count=2, seed=seed)[0]
        return [Path(path).parts[-3:] for path in shots.paths]

    assert sample_paths("d", 1) == sample_paths("deeper/moved", 1) != sample_paths("d", 2)
    assert {Path(path).parts[-3] for path in sampling.sample_pool(open_for_fit()).paths} == set("abcde")
    assert (before := open_for_fit().digest) == open_for_fit("deeper/moved").digest
    Path("d/a/case0").rename("d/a/case00")
    assert open_for_fit().digest != before


def test_file_names_are_unique_within_class_only():
    create_tree("ant/+,bee/x/+,bee/y/2.jpg")
    assert open_for_fit().train.get_unique_names() == ["1.jpg", "2.jpg", "1.jpg", "x/2.jpg", "y/2.jpg"]


@pytest.mark.parametrize(
    ("table", "source", "applies"), [("link", "link", True), ("d", "link", True), ("d", "d.old", False)]
)
def test_dataset_table_applies_consistently(table, source, applies):
    create_tree("ant/+,bee/+")
    shutil.copytree("d", "d.old")
    Path("link").symlink_to("d")
    Path("c.csv").write_text("id,name\nant,emmet\nbee,bee")
    Path("nerp.toml").write_text(f'[datasets.{table}]\nclasses = "c.csv"\ntemplate = "own {{}}"')
    options, fit_options = RunOptions.load(), FitOptions.load(train=source).resolve_for_training_data()
    dataset = protocols.open_run_dataset(source, options)
    results = [
        "emmet" in dataset.classes,
        options.resolve_for_dataset(dataset.name).template,
        fit_options.classes,
        fit_options.template,
    ]
    assert list(map(bool, results)) == [applies] * 4

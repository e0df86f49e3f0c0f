import json
import shutil
from pathlib import Path

import pytest

from nerp.data import sampling
from nerp.data.catalog import CATALOG, inspect_data_root, open_dataset, open_fit_dataset
from nerp.errors import NerpError
from nerp.images.formats import RawImagePath
from support import fakes
from support.datasets import CACHE, RED_IMAGE, write_class_file


def test_raw_image_paths_apply_only_to_evaluation():
    Path("data/dtd/images").mkdir(parents=True)
    rows = [["a.png", 0, "banded"], ["b.png", 1, "dotted"]]
    for name, *_ in rows:
        RED_IMAGE.save(f"data/dtd/images/{name}")
    Path("data/dtd", CATALOG["dtd"].index).write_text(json.dumps(dict.fromkeys(("train", "val", "test"), rows)))
    shots, _ = sampling.sample_shots(open_dataset("dtd", Path("data")), class_count=2, shot_count=1, seed=1)
    assert set(map(type, shots.paths)) == {RawImagePath}
    assert set(map(type, open_fit_dataset([Path("data/dtd")], None, Path("cache")).train.paths)) == {str}


def test_standard_dataset_is_detected_by_path(tmp_path):
    directory = fakes.create_standard_dataset(tmp_path, "dtd").rename(tmp_path / "textures")
    assert open_dataset(str(directory), Path()).standard_name == "dtd"


def test_data_root_inspection_reports_status_and_hint(tmp_path):
    fakes.create_standard_dataset(tmp_path, "dtd")
    shutil.rmtree(fakes.create_standard_dataset(tmp_path, "eurosat") / "2750")
    status_by_name = {name: (status, details) for name, status, details in inspect_data_root(tmp_path)}
    assert status_by_name["dtd"] == ("ready", "6 classes; 24 train, 12 val, 18 test")
    assert (status_by_name["eurosat"][0], status_by_name["food101"][0]) == ("incomplete", "missing")
    assert CATALOG["food101"].download_url in status_by_name["food101"][1]
    assert str(tmp_path / "food-101/images") in status_by_name["food101"][1]


def test_standard_dataset_allows_fit_but_not_renaming(tmp_path):
    directory = fakes.create_standard_dataset(tmp_path, "dtd")
    dataset = open_fit_dataset([directory], None, CACHE)
    assert (dataset.classes, dataset.base_count, len(dataset.train)) == (fakes.CLASSES, 6, 24)
    assert set(dataset.test.labels) == set(range(6))
    with pytest.raises(NerpError, match="published classes"):
        open_dataset("dtd", tmp_path, classes_file=write_class_file("name\nant\nbee"))

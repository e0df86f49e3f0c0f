import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from nerp.data.catalog import CATALOG, inspect_data_root, open_dataset
from nerp.errors import NerpError
from support import fakes


@pytest.mark.parametrize("name", CATALOG)
def test_standard_layout_is_read(name, tmp_path):
    fakes.create_standard_dataset(tmp_path, name)
    dataset = open_dataset(name, tmp_path)
    classes = fakes.CLASSES[::2] if name in ("imagenet_a", "imagenet_r") else fakes.CLASSES
    expected_counts = (0, 0, 3) if CATALOG[name].variant else (6, 0, 3) if name == "imagenet" else (4, 2, 3)
    assert (dataset.name, dataset.is_standard, dataset.classes) == (name, True, classes)
    for split, count in zip((dataset.train, dataset.val, dataset.test), expected_counts, strict=True):
        assert split.labels.tolist() == np.repeat(range(len(classes)), count).tolist()
        assert all(Path(path).is_file() for path in split.paths)


def test_imagenetv2_directories_are_numeric_labels(tmp_path):
    fakes.create_standard_dataset(tmp_path, "imagenetv2", [f"class {number}" for number in range(12)])
    test = open_dataset("imagenetv2", tmp_path).test
    assert [int(Path(path).parent.name) for path in test.paths] == test.labels.tolist()


def test_invalid_split_file_error_names_cause(tmp_path):
    directory = fakes.create_standard_dataset(tmp_path, "dtd")
    index = directory / CATALOG["dtd"].index
    valid = json.loads(index.read_text())
    for content, message in [
        (json.dumps(valid)[:50], "not valid JSON"),
        (json.dumps({"train": []}), "must map train, val and test"),
        (json.dumps(valid | {"val": [["x.jpg", 0, "zebra"]]}), "label 0 two names"),
        (json.dumps(valid | {"test": valid["test"][3:]}), "no test images of the class 'ant'"),
        (
            json.dumps(valid | {"test": [["missing.jpg", *row[1:]] for row in valid["test"]]}),
            "Most images.*missing.jpg",
        ),
    ]:
        index.write_text(content)
        with pytest.raises(NerpError, match=message):
            open_dataset("dtd", tmp_path)


def test_flat_imagenet_val_error_has_hint(tmp_path):
    assert "valprep.sh" in inspect_data_root(tmp_path)[list(CATALOG).index("imagenet")][2]
    val = fakes.create_standard_dataset(tmp_path, "imagenet") / "images/val"
    shutil.rmtree(val)
    fakes.draw_image(val / "ILSVRC2012_val_00000001.JPEG")
    with pytest.raises(NerpError, match=r"needs a directory for each class.*valprep.sh"):
        open_dataset("imagenet", tmp_path)

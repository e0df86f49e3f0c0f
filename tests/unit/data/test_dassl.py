import os
import pickle
import sys
from pathlib import Path
from types import ModuleType

import pytest

from nerp.data import sampling
from nerp.data.catalog import open_dataset
from nerp.errors import NerpError
from support import fakes


@pytest.fixture
def save_split(tmp_path, monkeypatch):
    """Return a function that saves a Dassl split for dtd (2 shots, seed 1) with paths from another machine."""
    name = "dassl.data.datasets.base_dataset"
    for depth in range(1, 5):
        module = ".".join(name.split(".")[:depth])
        monkeypatch.setitem(sys.modules, module, ModuleType(module))
    datum_class = sys.modules[name].Datum = type("Datum", (), {"__module__": name})
    directory = fakes.create_standard_dataset(tmp_path, "dtd", counts=(6, 3, 1)) / "split_fewshot"
    directory.mkdir()

    def make_datum(split, label, index):
        instance = datum_class()
        vars(instance).update(_impath=f"/elsewhere/dtd/images/dtd_{split}_{label}_{index}.jpg", _label=label, _domain=0)
        return instance

    def write_split_file(**indices_by_split):
        content = {
            split: [make_datum(split, label, index) for label in range(6) for index in indices]
            for split, indices in indices_by_split.items()
        }
        (directory / "shot_2-seed_1.pkl").write_bytes(pickle.dumps(content, pickle.HIGHEST_PROTOCOL))
        return directory / "shot_2-seed_1.pkl"

    return write_split_file


def sample_image_indices(root, seed=1):
    sampled = sampling.sample_shots(
        open_dataset("dtd", root), class_count=3, shot_count=2, seed=seed, validation_count=1
    )
    return [{path[-5] for path in split.paths} for split in sampled]


def test_saved_split_applies_only_to_its_seed(save_split, tmp_path):
    other_seed_sample = sample_image_indices(tmp_path, seed=2)
    save_split(train=[5, 0], val=[2])
    assert sample_image_indices(tmp_path) == [{"0", "5"}, {"2"}]
    assert sample_image_indices(tmp_path, seed=2) == other_seed_sample
    save_split(train=[3, 4])  # no val split, as for ImageNet
    assert sample_image_indices(tmp_path)[0] == {"3", "4"}


def test_invalid_saved_split_is_rejected(save_split, tmp_path):
    class Command:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    path = save_split(train=[5, 9])
    with pytest.raises(NerpError, match=r"lists dtd_train_0_9\.jpg with label 0"):
        sample_image_indices(tmp_path)
    path.write_bytes(path.read_bytes()[:99])
    with pytest.raises(NerpError, match="is corrupt"):
        sample_image_indices(tmp_path)
    path.write_bytes(pickle.dumps({"train": [Command()]}))
    with pytest.raises(NerpError, match="mkdir, which is not safe"):
        sample_image_indices(tmp_path)
    assert not Path("ran").exists()

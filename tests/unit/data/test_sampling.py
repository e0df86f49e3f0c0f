import os
import random
from contextlib import nullcontext
from pathlib import Path

from nerp.data import sampling
from nerp.data.catalog import open_dataset
from support import fakes
from support.datasets import touch_class_directories


def test_imagenet_validation_is_disjoint_from_shots(tmp_path):
    fakes.create_standard_dataset(tmp_path, "imagenet")
    shots, validation = sampling.sample_shots(open_dataset("imagenet", tmp_path), class_count=3, shot_count=4, seed=1)
    assert (len(shots), len(validation)) == (12, 18)
    assert len({*shots.paths, *validation.paths}) == 30
    assert all("/train/" in path for path in shots.concatenate(validation).paths)


def test_added_image_changes_at_most_one_shot(animals):
    def sample_paths(seed):
        shots, _ = sampling.sample_shots(open_dataset(str(animals), Path()), class_count=3, shot_count=3, seed=seed)
        return set(shots.paths)

    before = sample_paths(1)
    assert before != sample_paths(2)
    fakes.draw_image(animals / "train/ant/added.png")
    assert len(before - sample_paths(1)) <= 1


def test_flat_directory_with_train_class_is_halved(tmp_path):
    fakes.create_class_directories(tmp_path / "flat", ["bus", "train"], 5)
    dataset = open_dataset("flat", Path())
    assert (dataset.classes, len(dataset.train), len(dataset.test)) == (("bus", "train"), 4, 6)
    assert not set(dataset.train.paths) & set(dataset.test.paths)


def test_samples_are_independent_of_listing_order(monkeypatch):
    touch_class_directories(*(f"{name}/{site}" for name in ("ant", "bee", "cat") for site in "xyz"))

    def sample_paths():
        dataset = open_dataset("data", Path())
        assert len({*dataset.train.paths, *dataset.test.paths}) == 36
        sampled = (
            *sampling.sample_shots(dataset, class_count=2, shot_count=2, seed=1),
            sampling.sample_pool(dataset),
            dataset.test,
        )
        return [split.paths.tolist() for split in sampled]

    def list_shuffled(directory):
        entries = list(scandir(directory))
        return nullcontext(generator.sample(entries, len(entries)))

    before = sample_paths()
    scandir = os.scandir
    generator = random.Random(0)
    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", list_shuffled)
        assert [sample_paths() for _ in range(3)] == [before] * 3

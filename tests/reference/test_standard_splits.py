import hashlib
from pathlib import Path

import numpy as np
import pytest

from nerp.data import protocols, sampling
from nerp.data.catalog import CATALOG, open_dataset
from nerp.data.classes.class_list import read_class_names
from nerp.data.classes.prompt_text import split_into_words
from nerp.data.dataset import Dataset
from nerp.data.readers import standard
from support import fakes
from support.datasets import touch_files

# For seeds 1 to 3, a hash of the base shots and the validation images that Dassl's `generate_fewshot_dataset` sampled.
DASSL_SAMPLE_HASHES = {
    "caltech101": ["7a853335", "2416e35e", "3e369b9a"],
    "dtd": ["aaedf810", "ab68c4f0", "987b79ec"],
    "oxford_pets": ["308358de", "ed83a0b0", "dd696738"],
    "stanford_cars": ["fcb98d02", "1c8e0445", "a1856b3d"],
    "ucf101": ["cdbdd4b2", "1e7e09fb", "6e04fd99"],
}


@pytest.mark.parametrize(
    ("name", "classes", "base", "test_images"),
    [
        ("caltech101", 100, 50, 2465),
        ("dtd", 47, 24, 1692),
        ("oxford_pets", 37, 19, 3669),
        ("stanford_cars", 196, 98, 8041),
        ("ucf101", 101, 51, 3783),
    ],
)
def test_split_files_match_published_counts(shared_directory, name, classes, base, test_images):
    names, train, val, test = standard.read_split_file(
        Path("images"), shared_directory / "data/splits" / CATALOG[name].index
    )
    dataset = Dataset(name, Path(), True, tuple(names), train, val, test)
    scopes = protocols.get_evaluation_scopes("base-to-novel", dataset, dataset)
    assert [(scope.start, scope.stop) for scope in scopes] == [(0, base), (base, classes), (0, classes)]
    assert len(test) == test_images
    shots, validation = sampling.sample_shots(dataset, class_count=base, shot_count=16, seed=1)
    assert np.bincount(shots.labels).tolist() == [16] * base
    assert np.bincount(validation.labels).max() == 4


@pytest.mark.parametrize(
    ("name", "file", "count", "base"),
    [
        ("fgvc_aircraft", "fgvc_aircraft_variants.txt", 100, 50),
        ("food101", "food101_classes.txt", 101, 51),
        ("sun397", "sun397_classes.txt", 397, 199),
        ("imagenet", "imagenet_classnames.txt", 1000, 500),
    ],
)
def test_class_lists_round_trip_through_readers(shared_directory, tmp_path, monkeypatch, name, file, count, base):
    classes = read_class_names(shared_directory / "data/splits" / file)
    monkeypatch.setattr(fakes, "draw_image", lambda path, _: touch_files(path))
    fakes.create_standard_dataset(tmp_path, name, classes)
    dataset = open_dataset(name, tmp_path)
    assert dataset.classes == classes
    assert len(set(dataset.unique_class_names)) == count
    assert protocols.get_training_scope("base-to-novel", dataset).stop == base


@pytest.mark.parametrize("name", DASSL_SAMPLE_HASHES)
def test_shots_match_dassl(shared_directory, name):
    classes, *splits = standard.read_split_file(Path("images"), shared_directory / "data/splits" / CATALOG[name].index)
    dataset = Dataset(name, Path(), True, tuple(classes), *splits)
    for seed, expected in enumerate(DASSL_SAMPLE_HASHES[name], start=1):
        shots, validation = sampling.sample_shots(dataset, class_count=dataset.base_count, shot_count=16, seed=seed)
        listing = "\n".join([*sorted(shots.paths), *sorted(validation.paths)])
        assert hashlib.sha1(listing.encode()).hexdigest()[:8] == expected


def test_published_class_names_are_almost_unchanged(shared_directory):
    files = ("fgvc_aircraft_variants.txt", "food101_classes.txt", "sun397_classes.txt", "imagenet_classnames.txt")
    lists = [read_class_names(shared_directory / "data/splits" / file) for file in files]
    changed = {words for names in lists for words in set(split_into_words(names)) - set(names)}
    assert changed == {"Band Aid", "go kart", "half track"}

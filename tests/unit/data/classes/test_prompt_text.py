from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nerp.data.catalog import open_dataset, open_fit_dataset
from nerp.data.classes.names import make_match_key
from nerp.data.classes.prompt_text import split_into_words
from nerp.prompts import fill_template
from support import fakes
from support.datasets import (
    CACHE,
    write_class_file,
)

REWRITTEN = {
    "AnnualCrop": "Annual Crop",
    "BirdOfParadise": "Bird Of Paradise",
    "USBCable": "USB Cable",
    "ÉcureuilRoux": "Écureuil Roux",
    "001.Blue_Tit": "Blue Tit",
    "002.Black-footed_Albatross": "Black-footed Albatross",
    "3. wren": "wren",
    "01_cat": "cat",
    "02_猫": "猫",
    "great-tit": "great tit",
    "red-t-shirt": "red t-shirt",
    "n02086240-Shih-Tzu": "Shih Tzu",
}
UNCHANGED = (
    *(
        "747-400",
        "F-16",
        "T-shirt",
        "iPhone",
        "McDonald's",
        "McLaren",
        "BMW X5",
        "1.5 litre bottle",
        "7-Eleven",
        "DVDs",
    ),
    *("20 kph speed limit sign", "100_kph_sign", "3D printer", "COVID-19", "0", "07", "n01440764", "00 flour"),
    *("black-eyed susan", "Apple MacBook", "jack-o'-lantern", "01-02-2020", "Санкт-Петербург", "柴犬"),
)


def test_names_split_identically_alone_and_in_list():
    names, expected = (
        (*REWRITTEN, *UNCHANGED),
        (*REWRITTEN.values(), *(fill_template("{}", name) for name in UNCHANGED)),
    )
    assert tuple(fill_template("{}", words) for words in split_into_words(names)) == expected
    assert tuple(fill_template("{}", *split_into_words([name])) for name in names) == expected


def test_unpadded_prefix_is_id_only_with_padded_sibling():
    assert split_into_words(["09_cat", "10_dog"]) == ("cat", "dog")
    assert split_into_words(["5_kph_limit", "10_ton_limit"]) == ("5_kph_limit", "10_ton_limit")


def test_colliding_names_are_unchanged():
    colliding = ("01_star", "02_star", "BlueTit", "blue_tit")
    assert split_into_words([*colliding, "SeaLake", "SeaLake"]) == (*colliding, "Sea Lake", "Sea Lake")


@given(st.lists(st.lists(st.sampled_from(["01", "1.", "_", "-", " ", "sea", "Sea"]), min_size=1).map("".join)))
def test_distinct_names_stay_distinct(names):
    words = list(map(make_match_key, split_into_words(names)))
    assert len(set(words)) == len(set(zip(words, map(make_match_key, names), strict=True)))


def test_splitting_affects_only_prompts_of_raw_names():
    names = ("SeaLake", "YouTube")
    data = fakes.create_directory_dataset(Path("data"), names, train=1, test=1)
    for content, texts in [
        (None, ("Sea Lake", "You Tube")),
        ("name\nYouTube\nSeaLake", ("Sea Lake", "You Tube")),
        ("id,name\n1,YouTube\n2,SeaLake", ("Sea Lake", "You Tube")),
        ("id,name\nYouTube,YouTube\nSeaLake,", ("Sea Lake", "YouTube")),
    ]:
        file = content and write_class_file(content)
        for dataset in (open_dataset("data", Path(), classes_file=file), open_fit_dataset([data], file, CACHE)):
            assert (dataset.ids, dataset.unique_class_names, dataset.texts) == (names, names, texts)


@pytest.mark.parametrize("name", ["dtd", "imagenet"])
def test_standard_dataset_names_are_unchanged(tmp_path, name):
    names = ("polka-dotted", "go-kart")
    directory = fakes.create_standard_dataset(tmp_path, name, names)
    assert open_dataset(name, tmp_path).texts == open_fit_dataset([directory], None, CACHE).texts == names


def test_synonyms_and_descriptions_follow_class(caplog):
    data = fakes.create_directory_dataset(Path("data"), ["BlueTit"], train=1, test=1)
    rows = "name,synonyms,descriptions\ncrane,,a bird\ncrane,,a machine\nBlueTit,blue_tit; tom-tit,A small bird.\nant"
    dataset = open_fit_dataset([data], write_class_file(rows), CACHE)
    blue_tit_texts = ("Blue Tit", "tom-tit", "Blue Tit, A small bird")
    assert dataset.texts == (blue_tit_texts, ("crane", "crane, a bird"), ("crane", "crane, a machine"), "ant")
    assert "same prompt" not in caplog.text
    assert open_fit_dataset([data], write_class_file(rows.replace("small", "blue")), CACHE).digest != dataset.digest

import pytest

from nerp.data.catalog import open_fit_dataset
from nerp.data.classes.name_validation import warn_if_not_english
from support.datasets import CACHE, touch_class_directories, write_class_file


def open_class_directories(*names, classes=None):
    classes_file = classes and write_class_file(classes, "classes.txt")
    return open_fit_dataset([touch_class_directories(*names)], classes_file, CACHE)


def test_labels_matched_by_words_are_kept_as_ids():
    dataset = open_class_directories("AnnualCrop", "01_sea-lake", classes="river\nsea lake\nannual crop")
    assert (dataset.ids, dataset.texts) == (
        ("01_sea-lake", "AnnualCrop", "river"),
        ("sea lake", "annual crop", "river"),
    )


@pytest.mark.parametrize(
    ("names", "warning"),
    [
        (("cat", "cat.", "dog"), "cat / cat."),
        (("cafe", "cafés"), "cafe / cafés"),
        (("hot dog", "hotdog"), "hot dog / hotdog"),
        (("n01440764", "n02084071"), "'n01440764' carry no meaning"),
        (("cat", "images", "None"), "meant as classes: 'None', 'images'"),
        (("0", "1", "2", "inf"), "meant as classes: 'inf'"),
        (("cat", "**dog**"), "meant as classes: '**dog**'"),
        (("A+", "A-", "C", "C++", "1.5 l", "15 l", "train"), None),
    ],
)
def test_suspicious_names_are_kept_with_warning(names, warning, caplog):
    assert set(open_class_directories(*names).ids) == set(names)
    assert warning in caplog.text if warning else not caplog.text


@pytest.mark.parametrize(
    ("names", "text_config", "expects_warning"),
    [
        (["cat", "dog", "fox", "猫"], {"vocab_size": 49408}, True),
        (["Bär", "Möwe", "Hund"], {}, True),
        (["café", "bar", "pub", "7"], {}, False),
        (["猫", "狗"], {"vocab_size": 256000}, False),
    ],
)
def test_non_english_warning_depends_on_tokenizer(names, text_config, expects_warning, caplog):
    warn_if_not_english(names, {"text_cfg": text_config})
    assert ("trained on English text" in caplog.text) == expects_warning

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nerp.data.catalog import open_dataset, open_fit_dataset
from nerp.errors import NerpError
from support.datasets import CACHE, touch_class_directories, write_class_file


def open_evaluation_with_classes(content, name="classes.csv"):
    return open_dataset("data", Path(), classes_file=write_class_file(content, name))


def open_fit_with_classes(content, name="classes.csv"):
    return open_fit_dataset([Path("data")], write_class_file(content, name), CACHE)


def get_class_by_directory(dataset):
    images = dataset.train.concatenate(dataset.val).concatenate(dataset.test)
    pairs = {(Path(path).parent.name, dataset.classes[n]) for path, n in zip(images.paths, images.labels, strict=True)}
    assert len(dict(pairs)) == len(pairs)
    return dict(pairs)


def test_val_replaces_missing_test_split(animals):
    (animals / "test").rename(animals / "Val")
    dataset = open_dataset(str(animals), Path())
    assert (len(dataset.val), len(dataset.test)) == (0, 24)


@pytest.mark.parametrize("open_with_classes", [open_evaluation_with_classes, open_fit_with_classes])
@pytest.mark.parametrize("rows", ["1,one\n2,two\n10,ten", "10,ten\n2,two\n1,one", "02,two\n10.0,ten\n01,one"])
def test_numeric_directories_match_by_id(open_with_classes, rows):
    touch_class_directories("1", "2", "10")
    dataset = open_with_classes(f"id,name\n{rows}")
    assert (dataset.classes, get_class_by_directory(dataset)) == (
        ("one", "ten", "two"),
        {"1": "one", "2": "two", "10": "ten"},
    )


def test_numeric_labels_as_indices_require_zero():
    touch_class_directories("1", "2", "10")
    letters = "\n".join("abcdefghijk")
    with pytest.raises(NerpError, match=r"range from 1 to 10.*columns id and name"):
        open_fit_with_classes(letters, "classes.txt")
    touch_class_directories("0")
    assert get_class_by_directory(open_fit_with_classes(letters, "classes.txt")) == {
        "0": "a",
        "1": "b",
        "2": "c",
        "10": "k",
    }
    with pytest.raises(NerpError, match="range from 0 to 10"):
        open_fit_with_classes(letters[:-2], "classes.txt")


def test_numeric_ids_take_precedence_over_list_order():
    touch_class_directories("0", "1")
    dataset = open_evaluation_with_classes('{"1": ["n02", "bee"], "0": ["n01", "ant"]}', "index.json")
    assert (dataset.ids, get_class_by_directory(dataset)) == (("n01", "n02"), {"0": "ant", "1": "bee"})


def test_directories_match_names_of_numbered_list():
    touch_class_directories("Wild_bee", "ant")
    dataset = open_fit_with_classes('{"0": "ant", "1": "cat", "2": "wild bee"}', "id2label.json")
    assert dataset.ids == dataset.classes == ("wild bee", "ant", "cat")


def test_similar_names_are_never_merged(caplog):
    touch_class_directories("Cat", "cat", "dog")
    assert (
        open_dataset("data", Path()).classes
        == open_evaluation_with_classes("name\ndog\ncat\nCat").classes
        == ("Cat", "cat", "dog")
    )
    assert "Cat / cat" in caplog.text
    for content, message in [
        ("name\ncat\ndog", "'Cat' and 'cat' .* both match 'cat'"),
        ("name\nCat\ncat\ndog\ndog", "'dog' .* any of 'dog', 'dog'"),
        ("name\nCat\ncat\nDog\nDOG", "'dog' .* any of 'Dog', 'DOG'"),
        ("name\nCat\ncat\ndogs", "does not contain 'dog'.*did you mean 'dogs'"),
    ]:
        with pytest.raises(NerpError, match=message):
            open_fit_with_classes(content)
    with_duplicate_names = open_evaluation_with_classes("id,name\nCat,pet\ncat,pet\ndog,dog")
    assert (with_duplicate_names.ids, with_duplicate_names.unique_class_names) == (
        ("Cat", "cat", "dog"),
        ("pet", "pet (2)", "dog"),
    )


def test_base_column_orders_base_classes_first():
    touch_class_directories("ant", "bee", "cat", "dog")
    dataset = open_evaluation_with_classes("name,split\ndog,base\nyak,base\ncat,novel\nbee,novel\nant,novel")
    assert (dataset.classes, dataset.base_count) == (("dog", "ant", "bee", "cat"), 1)
    assert all(directory == name for directory, name in get_class_by_directory(dataset).items())


def test_fit_excludes_images_of_novel_classes(caplog):
    touch_class_directories("ant", "bee", "cat")
    dataset = open_fit_with_classes("name,split\nyak,base\ncat,base\nbee,novel\nant,base")
    assert (dataset.classes, dataset.base_count) == (("ant", "cat", "yak", "bee"), 2)
    assert (len(dataset.train), len(dataset.test), get_class_by_directory(dataset)) == (
        8,
        0,
        {"ant": "ant", "cat": "cat"},
    )
    assert "so they are novel: 'yak'" in caplog.text


def test_fit_uses_train_and_val_only():
    touch_class_directories("train/ant", "val/ant", "val/bee", "test/ant", "test/cat")
    dataset = open_fit_dataset([Path("data")], None, CACHE)
    assert (dataset.classes, dataset.base_count) == (("ant", "bee"), 2)
    assert (dataset.train.labels.tolist(), len(dataset.val), len(dataset.test)) == ([0] * 4 + [1] * 4, 4, 4)
    with pytest.raises(NerpError, match="test split are never used"):
        open_fit_dataset([touch_class_directories("test/ant", "test/bee", parent="only")], None, CACHE)


def test_fit_requires_images_or_class_list():
    dataset = open_fit_dataset([], write_class_file("name\nbee\nant"), CACHE)
    assert (dataset.classes, dataset.base_count, len(dataset.train)) == (("bee", "ant"), 0, 0)
    with pytest.raises(NerpError, match=r"--train.*--classes"):
        open_fit_dataset([], None, CACHE)


def test_training_set_ignores_list_order_and_novel_classes():
    baseline = open_fit_dataset([touch_class_directories("bee", "cat", "dog")], None, CACHE)

    @given(
        st.sets(st.sampled_from(["ant", "Bee", "cow", "yak"])).flatmap(
            lambda extra_names: st.permutations([*baseline.ids, *sorted(extra_names)])
        )
    )
    def check_training_set(names):
        dataset = open_fit_with_classes("\n".join(names), "classes.txt")
        assert (dataset.classes[: dataset.base_count], sorted(dataset.classes)) == (baseline.classes, sorted(names))
        assert (dataset.train.paths == baseline.train.paths).all()
        assert (dataset.train.labels == baseline.train.labels).all()

    check_training_set()

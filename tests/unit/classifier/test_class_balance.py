from types import SimpleNamespace

import pytest

from nerp.classifier.class_balance import resolve_class_balance
from nerp.errors import NerpError

DATASET = SimpleNamespace(ids=("n01", "n02", "n03"), classes=("cat", "sea lion", "dog"))


def resolve_file(directory, name, content):
    (directory / name).write_text(content)
    return resolve_class_balance(str(directory / name), DATASET)


def test_keywords_resolve_without_file():
    assert resolve_class_balance("unknown", DATASET) is None
    assert resolve_class_balance("even", DATASET) == pytest.approx([1 / 3] * 3)
    with pytest.raises(NerpError, match="must be unknown, even or an existing file, got 'uniform'"):
        resolve_class_balance("uniform", DATASET)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("balance.csv", "class,fraction\ndog,0.75\ncat,0.25\nsea lion,0\n"),
        ("balance.csv", "Expected balance\n\nclass;fraction\nCat;0,25\nsea_lion;0\ndog;75 %\n"),
        ("balance.tsv", "n01\t10\nn02\t0\nn03\t30\n"),
        ("balance.json", '{"cat": 0.25, "sea lion": 0, "dog": "75%"}'),
    ],
)
def test_file_gives_normalized_fractions_in_class_order(tmp_path, name, content):
    assert resolve_file(tmp_path, name, content) == pytest.approx([0.25, 0, 0.75])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("cat,1\ndog,1\n", "no fraction for .*n02"),
        ("cow,1\ncat,1\n", "line 1: 'cow' must match one class"),
        ("cat,1\nn01,2\n", "line 2: the class 'n01' is listed more than once"),
        ("cat,-1\n", "line 1: the fraction must be a non-negative number"),
        ("cat;1,200\ndog;900\nsea lion;1\n", "got '1,200'"),
        ("cat,1\ndog,0,5\n", "line 2 must have two cells"),
        ("cat,0\ndog,0\nsea lion,0\n", "all are 0"),
    ],
)
def test_invalid_file_is_rejected(tmp_path, content, message):
    with pytest.raises(NerpError, match=message):
        resolve_file(tmp_path, "balance.csv", content)

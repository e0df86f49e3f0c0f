import pytest

from nerp.data.classes.class_list import read_class_list
from nerp.errors import NerpError
from support.datasets import (
    write_class_file,
)


def parse_class_file(content, name="classes.txt"):
    return read_class_list(write_class_file(content, name))


@pytest.mark.parametrize(
    "content",
    [
        "#\n# my classes\ncat\nred fox  # wild\n// gone\n#zebra\ndog",
        "class_name\ncat\nred fox\ndog",
        "Label\ncat\nred fox\ndog",
        "My classes\n\ncat\nred fox\ndog",
        "Animals\n=======\ncat\nred fox\ndog",
        "Animals\n- cat\n- red fox\n- dog",
        "names:\n  - 'cat'\n  - 'red fox'\n  - 'dog'",
        "names:\n  0: cat\n  1: red fox\n  2: dog",
        "•\tcat\n•\tred fox\n•\tdog",
        "* **cat**\n* **red fox**\n* **dog**",
        "1. cat\n1. red fox\n1. dog",
        "1) cat\n2) red fox\n5) dog",
        "cat: 0\nred fox: 1\ndog: 2",
        "cat 0\nred fox 1\ndog 2",
        "0,cat\n1,red fox\n2,dog",
        "id,name\na,cat\nb,red fox\nc,dog",
        "| id | name |\n|---|:---|\n| 0 | cat |\n| 1 | red fox |\n| 2 | dog |",
        '[\n"cat",\n"red fox",\n"dog"\n]',
        "# animals\nCLASSES = ('cat',  # tame\n  'red fox', 'dog',)",
        "['cat' 'red fox'\n 'dog']",
        "{0: 'cat',\n 1: 'red fox',\n 2: 'dog'}",
        '"cat",\n"red fox",\n"dog",',
        "cat,\nred fox,\ndog",
        "cat, red fox, dog",
        "Classes: cat; red fox; dog",
        "'cat', 'red fox', 'dog'",
        "cat\u200b\n\ufeffred fox\ndog",
    ],
)
def test_text_list_accepts_common_formats(content):
    assert parse_class_file(content).names == ("cat", "red fox", "dog")


@pytest.mark.parametrize(
    "content",
    ["# classes\nname\ncat\n# gone\n'=x\ndog", "cat,'=x,dog", "- cat\n- =x\n- dog", "My classes\ncat\n=x\ndog"],
)
def test_single_column_csv_accepts_text_formats(content):
    assert parse_class_file(content, "classes.csv").names == ("cat", "=x", "dog")


@pytest.mark.parametrize(
    "names",
    [
        ("#2 pencil", "C#", "#ff0000", "pen"),
        ("#food", "#travel"),
        ("(", ")", "[", "]", "-", "#"),
        ("stage 1", "stage 2", "stage 3"),
        ("1.5 litre bottle", "2.5 litre can"),
        ("business class", "first class"),
        ("tench, Tinca tinca", "goldfish"),
        ("16:9", "4:3"),
        ("1:24 scale", "2:1 gear"),
    ],
)
def test_names_resembling_markup_are_preserved(names):
    assert parse_class_file("\n".join(names)).names == names


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("c.txt", '[\n"cat",\n"dog"', "looks like source code"),
        ("c.txt", "nc: 2\nnames: ['cat', 'dog']", "looks like source code"),
        ("c.txt", "item {\n id: 1\n}", "looks like source code"),
        ("c.txt", "- cat\n- dog\nwild\n- fox", "'wild' has no bullet"),
        ("c.txt", "Pets:\ncat\nWild:\nfox", "headings such as 'Pets:'"),
        ("c.txt", "cat\n#N/A\ndog", "spreadsheet error '#N/A'"),
        ("c.csv", "id,name\n0,cat\n1,#REF!", "spreadsheet error '#REF!'"),
        ("c.csv", "id,name\n0,['cat']\n1,['dog']", "has the list"),
        ("c.csv", 'name\ncat\n"dog\nfox', "spans several lines"),
        ("c.txt", "a.jpg\nb.jpg", "file names"),
        ("c.json", '{"train": ["cat"], "test": ["dog"]}', "together"),
    ],
)
def test_invalid_names_are_rejected(name, content, message):
    with pytest.raises(NerpError, match=message):
        parse_class_file(content, name)


def test_list_values_are_read_as_descriptions():
    class_list = parse_class_file('{"cat": ["whiskers", "pointed ears"], "dog": ["a wet nose"]}', "c.json")
    assert (class_list.names, class_list.descriptions) == (
        ("cat", "dog"),
        {0: ("whiskers", "pointed ears"), 1: ("a wet nose",)},
    )

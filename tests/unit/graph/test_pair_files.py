import json
from pathlib import Path

import pytest

from nerp.errors import NerpError
from nerp.graph.pair_files import read_pairs

PAIR_CLASSES = ("ant", "bee, wild", "cat")
PAIRS = 'class_a,class_b\nant,"bee, wild"\ncafé,ant\n'


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.csv", f"```csv\n{PAIRS}```"),
        ("p.csv", "sep=;\nant;bee, wild\ncafe\u0301;ant"),
        ("p.csv", "Exported on|1 May\nClass-B|Class-A|note\nbee, wild|ant\nant|café|x"),
        ("p.csv", PAIRS.replace("\n", "\r\n", 1)),
        ("p.json", '```json\n{"ant": ["bee, wild"], "caf\\u00e9": ["ant"]}\n```'),
    ],
)
def test_read_pairs_accepts_pasted_and_exported_files(name, content):
    Path(name).write_bytes(content.encode())
    answers = read_pairs(Path(name), ("ant", "bee, wild", "café"), "g")
    assert [(answer.class_name, answer.named) for answer in answers] == [("ant", ("bee, wild",)), ("café", ("ant",))]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.csv", 'ant,"bee, wild"\ncat,ant'),
        ("p.csv", "\ufefffrom;to\r\nAnt;bee, wild\r\n;\r\ncat ; ant;\r\n"),
        ("p.csv", 'My pairs\n\nClass A,Class B\nant,"bee,\xa0wild"\ncat,ant\n'),
        ("p.tsv", "ant\tbee, wild\ncat\tant\n"),
        ("p.csv", 'name,class_a,class_b,source\ng,ant,"bee, wild",llm\ng,cat,ant,llm\n'),
        ("p.json", json.dumps([["ant", "bee, wild"], ["cat", "ant"]])),
        ("p.json", json.dumps({"ant": ["bee, wild"], "cat": ["ant"]})),
    ],
)
def test_read_pairs_accepts_common_layouts(name, content):
    Path(name).write_bytes(content.encode())
    answers = read_pairs(Path(name), PAIR_CLASSES, "g")
    assert [(answer.class_name, answer.named) for answer in answers] == [("ant", ("bee, wild",)), ("cat", ("ant",))]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.csv", "ant,cta\ncat,ant", "line 1: .* no class 'cta'"),
        ("p.csv", "ant,cat\ncat", "line 2: a pair must have two"),
        ("p.csv", "", "contains no pairs"),
        ("p.csv", "ant,ant", "paired with itself"),
        ("p.json", "[[0, 1]]", "must contain"),
    ],
)
def test_invalid_pair_error_includes_location(name, content, message):
    Path(name).write_text(content)
    with pytest.raises(NerpError, match=message):
        read_pairs(Path(name), PAIR_CLASSES, "g")


@pytest.mark.parametrize(
    ("content", "message"), [("", "contains no pairs"), ("ant,yak\n", "No pair in .* has no 'yak'")]
)
def test_skip_unknown_requires_one_valid_pair(content, message):
    Path("p.csv").write_text(content)
    with pytest.raises(NerpError, match=message):
        read_pairs(Path("p.csv"), PAIR_CLASSES, "g", skip_unknown=True)

from pathlib import Path

import pytest

from nerp.data.classes.class_list import ClassList, read_class_list, read_class_names
from nerp.errors import NerpError
from support.datasets import write_class_file

IDS, NAMES = ("Crop", "SeaLake", "Cafe"), ("crop land", "sea, or lake", "café")
BASE = (True, True, False)
TABLE = 'id,name,split\nCrop,crop land,base\nSeaLake,"sea, or lake",base\nCafe,café,novel\n'


def parse_class_file(name, content):
    return read_class_list(write_class_file(content, name))


@pytest.mark.parametrize(
    "content", [b"ant\nbee", b"\xef\xbb\xbfant\r\n\r\n bee \r\n", b"ant\rbee\r", b"n01440764 ant\nn01443537 bee\n"]
)
def test_text_file_accepts_bom_and_any_line_ending(content):
    Path("classes.txt").write_bytes(content)
    assert read_class_names(Path("classes.txt")) == ("ant", "bee")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("ant\nbee".encode("utf-16"), "not UTF-8"),
        (b"", "has 0"),
        (b"a\n" * 50_001, "50,001"),
        (b"a\n" + b"b" * 201, "Class 2"),
    ],
    ids=["utf-16", "empty", "too many", "too long"],
)
def test_invalid_text_file_is_rejected(content, message):
    Path("classes.txt").write_bytes(content)
    with pytest.raises(NerpError, match=message):
        read_class_names(Path("classes.txt"))


@pytest.mark.parametrize(
    "content",
    [
        TABLE,
        "\ufeff" + TABLE.replace("\n", "\r\n"),
        TABLE.replace("\n", "\r"),
        TABLE.replace("\n", ",\n,,,\n"),
        TABLE.replace("é", "e\u0301").replace("crop land", "crop\xa0land"),
        f"```csv\n{TABLE}```\n",
        f"Classes\n\n{TABLE}",
        f"Exported on,1 May\nBy,me\n{TABLE}",
        TABLE.replace("Cafe,", "id,name,split\nCafe,"),
        "sep=;\n Folder ;Display Name;Base/Novel\nCrop ; crop land;BASE\nSeaLake;sea, or lake;Base\nCafe;café;Novel",
        "is_novel\tnotes\tprompt\tclass\n\tx\tcrop land\tCrop\nFALSE\t\tsea, or lake\tSeaLake\nTRUE\t\tcafé\tCafe",
        ',name,display_name,group\n0,Crop,crop land,seen\n1,SeaLake,"sea, or lake",seen\n2,Cafe,café,unseen',
        TABLE.partition("\n")[2],
    ],
)
def test_table_accepts_csv_variants(content):
    assert parse_class_file("classes.CSV", content) == ClassList(IDS, NAMES, BASE)


@pytest.mark.parametrize(
    ("name", "content", "ids"),
    [
        ("c.json", NAMES, NAMES),
        ("c.json", {"classes": NAMES, "version": 2}, NAMES),
        ("c.json", dict(zip(IDS, NAMES, strict=True)), IDS),
        ("c.json", {"model_type": "vit", "id2label": dict(enumerate(NAMES))}, ("0", "1", "2")),
        ("c.json", dict(zip(NAMES, (4, 5, 3), strict=True)), ("4", "5", "3")),
        ("c.json", dict(enumerate(zip(IDS, NAMES, strict=True))), IDS),
        ("c.json", {id_: {"name": name} for id_, name in zip(IDS, NAMES, strict=True)}, IDS),
        (
            "c.json",
            {"categories": [{"id": n + 1, "name": name, "supercategory": "x"} for n, name in enumerate(NAMES)]},
            ("1", "2", "3"),
        ),
        ("c.txt", "```\n" + "\n".join(NAMES) + "\n```", NAMES),
        (
            "c.txt",
            "n00000003 crop land\nn00000001 sea, or lake\nn00000002 café",
            ("n00000003", "n00000001", "n00000002"),
        ),
        ("c.txt", "1 crop land\n2 sea, or lake\n3 café", ("1", "2", "3")),
        ("c.txt", "Crop\tcrop land\nSeaLake\tsea, or lake\nCafe\tcafé", IDS),
        ("c.csv", "Class\ncrop land\nsea, or lake\ncafé", NAMES),
        ("c.csv", "name;category\ncrop land;x\nsea, or lake;x\ncafé;y", NAMES),
        ("c.csv", "wnid;description\nCrop;crop land\nSeaLake;sea, or lake\nCafe;café", IDS),
        ("c.csv", "class;label\ncrop land;7\nsea, or lake;8\ncafé;9", ("7", "8", "9")),
        ("c.csv", "id;name\nCrop;crop land\nSeaLake;sea, or lake\ncafé;", ("Crop", "SeaLake", "café")),
    ],
)
def test_formats_give_same_names(name, content, ids):
    assert parse_class_file(name, content) == ClassList(ids, NAMES)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("c.csv", 'name,synonyms,descriptions\nsofa,couch; settee,\nwren,,"small, brown"'),
        ("c.csv", 'Made on,1 May,by me\nName,Synonyms,Descriptions\nsofa,"couch\r\nsettee;"\nwren,,"small, brown"'),
        ("c.csv", "descriptions;name;synonyms\n;sofa;couch|settee\nsmall, brown;wren"),
        ("c.txt", "name\tsynonyms\tdescriptions\nsofa\tcouch;settee\nwren\t\tsmall, brown"),
        (
            "c.json",
            [{"name": "sofa", "synonyms": ["couch", "settee"]}, {"name": "wren", "descriptions": "small, brown"}],
        ),
        ("c.json", {"sofa": {"synonyms": ["couch", " ", "settee"]}, "wren": {"descriptions": ["small,\nbrown"]}}),
    ],
)
def test_synonyms_and_descriptions_parse_in_all_formats(name, content, caplog):
    names, texts = ("sofa", "wren"), {"synonyms": {0: ("couch", "settee")}, "descriptions": {1: ("small, brown",)}}
    assert parse_class_file(name, content) == ClassList(names, names, **texts)
    assert not caplog.text


def test_singular_description_column_is_ignored_with_warning(caplog):
    assert parse_class_file("c.csv", "name,description\nant,small\nbee,striped") == ClassList(
        ("ant", "bee"), ("ant", "bee")
    )
    assert "rename it to descriptions" in caplog.text


def test_json_objects_accept_base_flag():
    objects = [
        {"id": id_, "display_name": name, "base": is_base} for id_, name, is_base in zip(IDS, NAMES, BASE, strict=True)
    ]
    assert parse_class_file("c.json", objects) == ClassList(IDS, NAMES, BASE)


@pytest.mark.parametrize(
    "names",
    [("1 euro", "2 euro", "3 euro"), ("1 star", "2 stars", "3 stars"), ("name", "label", "a, b"), ("a", "a", "A")],
)
def test_names_resembling_ids_or_headers_are_preserved(names):
    assert parse_class_file("c.txt", "\n".join(names)).names == names
    assert parse_class_file("c.csv", "\n".join(["name", *names])).names == names


def test_row_with_id_is_not_header():
    assert parse_class_file("c.csv", "0,label\n1,folder").names == ("label", "folder")


def test_headerless_table_logs_warning(caplog):
    assert parse_class_file("c.csv", "bird\nwren\ntit").names == ("bird", "wren", "tit")
    assert "'bird' is its first class" in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("c.csv", TABLE.replace("novel", "nvel"), "marks 'Cafe' as 'nvel'"),
        ("c.csv", TABLE.replace('"', ""), "line 3: more cells"),
        ("c.csv", TABLE.encode("cp1252"), "not UTF-8"),
        ("c.csv", "My classes\nname\nant\nbee", "line 2: 'name' may be a header"),
        ("c.csv", "ant\nbee, wild\ncat", "line 2: the rows differ"),
        ("c.csv", "Nummer;Tier\n1;ant\n2;bee", "rename its columns to id and name"),
        ("c.csv", "id,animal\n1,ant\n2,bee", "needs a column called name"),
        ("c.csv", "id,name\n1,ant\n2,", "Class 2 .* needs a name"),
        ("c.csv", "name,Name\na,b\nc,d", "two columns"),
        ("c.csv", "id,name\n", "has 0"),
        ("c.json", '{"a": "ant", "b": "bee", "a": "ape"}', "key 'a' more than once"),
        ("c.json", ["ant", None], "must contain a list"),
        ("c.json", {"base": ["ant"], "novel": ["bee"]}, "together"),
        ("c.json", {"ant": ["small", "black"], "bee": "striped"}, '"descriptions"'),
        ("c.json", [{"name": "ant"}, {"name": "bee", "synonyms": [["a"]]}], "synonyms of class 2 in c.json"),
        ("c.csv", "name,synonyms,synonyms\nant,a,b\nbee,c,d", "two columns called 'synonyms'"),
        ("c.csv", "name,descriptions\nant,\nbee," + "b" * 1001, "descriptions of 'bee' in c.csv is over 1,000"),
        ("c.xlsx", b"PK", "save it as CSV"),
    ],
)
def test_ambiguous_list_error_names_cause(name, content, message):
    with pytest.raises(NerpError, match=message):
        parse_class_file(name, content)


@pytest.mark.parametrize("name", ["c.txt", "c.csv", "c.json"])
def test_class_limit_is_exact(name):
    def make_content(count):
        names = [f"class {index}" for index in range(count)]
        return {"c.txt": "\n".join(names), "c.csv": "\n".join(["name", *names]), "c.json": names}[name]

    assert len(parse_class_file(name, make_content(50_000)).names) == 50_000
    with pytest.raises(NerpError, match="50,000 classes"):
        parse_class_file(name, make_content(50_001))


def test_oversized_file_is_rejected_before_reading():
    with Path("c.txt").open("wb") as file:
        file.truncate(1 << 34)
    with pytest.raises(NerpError, match="too large for at most 50,000 classes"):
        read_class_list(Path("c.txt"))

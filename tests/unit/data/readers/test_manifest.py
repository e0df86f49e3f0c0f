import random
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from nerp.data.catalog import open_fit_dataset
from nerp.data.unlabelled import iter_images
from nerp.errors import NerpError
from support import fakes
from support.datasets import (
    CACHE,
    get_contents,
    list_manifest_rows,
    open_for_evaluation,
    write_manifest,
)

VALID_CSV = 'path,label,split\na 1.jpg,ant,train\nx/b.jpg,"bee, wild",train\n猫.jpg,ant,test\nd.jpg,"bee, wild",test\n'


def save_manifest_with_images(content, name="m.csv"):
    for image in ("a 1.jpg", "x/b.jpg", "猫.jpg", "d.jpg"):
        Path(image).parent.mkdir(exist_ok=True)
        Path(image).touch()
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return Path(name)


def test_manifest_matches_directories_in_any_row_order(animals):
    rows = list_manifest_rows(animals)
    random.Random(0).shuffle(rows)
    table = pa.table(dict(zip(("path", "label", "split"), zip(*rows, strict=True), strict=True)))
    pq.write_table(table, animals / "list [1].parquet")
    for manifest in (
        write_manifest(animals / "it's *.csv", "path,label,split", rows + rows[:3]),
        animals / "list [1].parquet",
    ):
        dataset = open_for_evaluation(manifest)
        assert (dataset.name, get_contents(dataset)) == (manifest.stem, get_contents(open_for_evaluation(animals)))
        assert list(iter_images([manifest], CACHE))[: len(rows)] == [str(animals / row[0]) for row in rows]


def test_fit_preserves_manifest_test_split(animals):
    manifest = write_manifest(animals / "m.csv", "path,label,split", list_manifest_rows(animals))
    Path("classes.txt").write_text("\n".join(["yak", *fakes.CLASSES[::-1]]))
    dataset = open_fit_dataset([manifest], Path("classes.txt"), CACHE)
    assert (dataset.classes, dataset.base_count) == ((*fakes.CLASSES, "yak"), 6)
    assert get_contents(dataset)[1] == get_contents(open_for_evaluation(animals))[1]


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + VALID_CSV.replace("\n", "\r\n"),
        VALID_CSV.replace("\n", "\r"),
        VALID_CSV.replace("\n", "\r\n", 2),
        VALID_CSV.replace("\n", ",\n\n  \n,,,\n"),
        VALID_CSV.replace(",ant,", " , ant\xa0, ").replace(',"', ', "').replace("test", "Testing"),
        "sep=;\n" + VALID_CSV.replace(",", ";").replace('"bee; wild"', "bee, wild"),
        VALID_CSV.replace(",", "\t").replace('"bee\t wild"', "bee, wild"),
        f"Images\n\n{VALID_CSV}",
        f'"My\nown"\n12" prints\n{VALID_CSV}',
        "\ufeff" + VALID_CSV.replace("path,label,split", '"path","label","split"'),
        f"Exported on,1 May,by,me,at,noon\n{VALID_CSV}",
        VALID_CSV.replace("path,label,split", " File Name ,CLASS,Subset"),
        VALID_CSV.replace("\n", ',"a\nnote"\n'),
        VALID_CSV.replace("x/b", ".\\x\\b"),
        VALID_CSV + VALID_CSV,
        VALID_CSV + "x/._b.jpg,ant,train\n__MACOSX/d.jpg,ant,test\nx/.DS_Store,x,train\nThumbs.db,ant,train\n",
        VALID_CSV + "e.jpg,,train\nf.jpg,-1,\ng.jpg,#N/A,test\nh.jpg\n",
        VALID_CSV.partition("\n")[2],
    ],
)
def test_manifest_accepts_csv_variants(content):
    train, test = (
        [(str(Path.cwd() / name), n) for n, name in enumerate(names)]
        for names in (("a 1.jpg", "x/b.jpg"), ("猫.jpg", "d.jpg"))
    )
    assert get_contents(open_for_evaluation(save_manifest_with_images(content, "m.CSV"))) == (
        ("ant", "bee, wild"),
        [train, [], test],
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (VALID_CSV.replace('"', ""), "too many cells in the row of 'x/b.jpg'"),
        (VALID_CSV.replace("a 1.jpg,ant", 'a 1.jpg,"ant'), "'a 1.jpg'; quote"),
        (VALID_CSV + 'e.jpg,"ant,train\nf.jpg,ant,train\n', "quotes"),
        (VALID_CSV.replace("ant,test", "ant,tset"), "猫.jpg the split 'tset'"),
        (VALID_CSV + "d.jpg,ant,train\n", "d.jpg two labels"),
        (VALID_CSV + "Total,4,test\n", "No image of the class '4' .*Total is one"),
        (VALID_CSV + ",ant,train\n", "label 'ant' but no path"),
        (VALID_CSV.replace("label,split", "class,category"), "columns 'class', 'category'"),
        (VALID_CSV.replace("label", "animal"), "needs a column called label, but has 'path', 'animal'"),
        (VALID_CSV.replace("path", "Datei"), "needs a header"),
        (
            VALID_CSV.replace(".jpg", ".png"),
            "Most images .* do not exist, such as .*a 1.png; paths are relative to the manifest's",
        ),
        ("path,label\n" + "".join(f"https://example.invalid/{n}.jpg,{n % 2}\n" for n in range(4)), "download them"),
        (VALID_CSV.encode("utf-16"), "not UTF-8"),
        (VALID_CSV.encode() + b"d.jpg,ant,test\n" * 9000 + b"\xe9.jpg,ant,test\n", "(?i)utf-8"),
        ("path,label\n", "lists no images"),
        ("path,label\nd.jpg,\n", "None of the images"),
        ("path,label\n" + "".join(f"{n}.jpg,c{n}\n" for n in range(50_001)), "but has 50,001"),
        ("path,label,label_name\nd.jpg,0,ant\nx/b.jpg,0,bee\n", "label 0 both 'ant' and 'bee'"),
    ],
    ids=lambda value: ascii(value[-24:]),
)
def test_invalid_manifest_error_names_cause(content, message):
    with pytest.raises(NerpError, match=message):
        open_for_evaluation(save_manifest_with_images(content))


def test_missing_images_stay_listed_unless_majority():
    manifest = save_manifest_with_images(VALID_CSV + "missing.jpg,ant,test\n")
    assert str(Path.cwd() / "missing.jpg") in open_for_evaluation(manifest).test.paths
    assert len(list(iter_images([manifest], CACHE))) == 5
    with pytest.raises(NerpError, match="Most images"):
        iter_images([manifest.rename("x/m.csv")], CACHE)


def test_unlabelled_listing_ignores_label_columns():
    manifest = save_manifest_with_images("class,category,image,split\n1,2,d.jpg,other\n")
    assert list(iter_images([manifest], CACHE)) == [str(Path.cwd() / "d.jpg")]


def test_numeric_labels_take_names_from_column_or_list():
    rows = [("a 1.jpg", 10, "crane"), ("d.jpg", "2.0", "crane"), ("猫.jpg", 0, "photo"), ("x/b.jpg", 2, "")]
    with_name_column = open_fit_dataset(
        [write_manifest(save_manifest_with_images(""), "path,label,class_name", rows)], None, CACHE
    )
    assert (with_name_column.ids, with_name_column.train.labels.tolist()) == (
        ("photo", "crane", "crane (2)"),
        [0, 1, 1, 2],
    )
    Path("classes.txt").write_text("\n".join("abcdefghijk"))
    with_class_list = open_fit_dataset(
        [write_manifest(save_manifest_with_images(""), "", [row[:2] for row in rows])], Path("classes.txt"), CACHE
    )
    assert (with_class_list.ids[: with_class_list.base_count], with_class_list.train.labels.tolist()) == (
        ("a", "c", "k"),
        [0, 1, 1, 2],
    )


def test_path_resembling_sep_directive_is_kept():
    Path("sep=1.jpg").touch()
    assert list(iter_images([save_manifest_with_images("sep=,\npath\nsep=1.jpg\n")], CACHE)) == [
        str(Path.cwd() / "sep=1.jpg")
    ]

import os
from collections import Counter
from pathlib import Path

from nerp.data.catalog import open_dataset, open_fit_dataset
from nerp.data.dataset import find_images
from nerp.data.file_listing import iter_files
from nerp.data.unlabelled import iter_images
from support.datasets import CACHE, RED_IMAGE, touch_class_directories, touch_files


def test_listing_includes_all_pillow_formats(caplog):
    Path("d").mkdir()
    formats = {
        "a.jp2": None,
        "b.pgm": None,
        "c.jpe": None,
        "d": "JPEG",
        "e.jpg_large": "JPEG",
        "f.sgi": None,
        "g.1": "TIFF",
    }
    for name, image_format in (formats | {"c.jpe.bak": "JPEG", "c.nef": "TIFF", "Thumbs.db": "JPEG"}).items():
        RED_IMAGE.save(f"d/{name}", image_format)
    for name in ("LICENSE", "README", "a.txt", "b.txt", "c.TXT"):
        Path("d", name).write_text("no image")
    os.mkfifo("pipe")
    Path("d/link").symlink_to("../pipe")
    skipped_suffixes = Counter()
    expected = [f"d/{name}" for name in formats]
    assert list(iter_files("d", skipped_suffixes=skipped_suffixes)) == expected
    assert list(iter_images([Path("d")], None)) == expected
    assert skipped_suffixes == {".txt": 3, "": 3, ".bak": 1, ".nef": 1}
    assert caplog.messages == ["Skipped non-image files in d: 3 without an extension, 3 .txt, 1 .bak, 8 in total."]


def test_system_files_are_ignored(animals):
    clean = open_dataset(str(animals), Path())
    for system_file in (
        ".DS_Store",
        "test/ant/._x.png",
        "test/ant/Thumbs.db",
        "test/.ipynb_checkpoints/a.png",
        "test/__MACOSX/a.png",
    ):
        (animals / system_file).parent.mkdir(exist_ok=True)
        (animals / system_file).write_text("x")
    with_system_files = open_dataset(str(animals), Path())
    assert with_system_files.classes == clean.classes
    assert with_system_files.test.paths.tolist() == clean.test.paths.tolist()


def test_listing_is_sorted_and_skips_system_files():
    expected = [
        "d/a b/x.JPG",
        "d/a-b.png",
        "d/a.png",
        "d/a/x.JPG",
        "d/dangling.jpg",
        "d/self.jpg",
        "d/via/y.png",
        "d/猫/é.webp",
    ]
    touch_files(
        *expected[:4], expected[-1], "elsewhere/y.png", "d/a/._x.jpg", "d/a/Thumbs.db", "d/.DS_Store", "d/notes.csv"
    )
    touch_files("d/__MACOSX/a/x.jpg", "d/a/.ipynb_checkpoints/x.jpg", "d/output.parquet")
    for link, target in {
        "dangling.jpg": "nothing",
        "self.jpg": "self.jpg",
        "via": "../elsewhere",
        "a/up": "..",
    }.items():
        Path("d", link).symlink_to(target)
    Path("elsewhere/back").symlink_to("../d")
    os.mkfifo("d/pipe.jpg")
    assert list(iter_images([Path("d")], CACHE)) == expected == sorted(expected)
    globbed = [Path("d/__MACOSX"), Path("d/a/Thumbs.db"), Path("d/dangling.jpg"), Path("d/a"), Path("d/a/x.JPG")]
    assert find_images(globbed).paths.tolist() == ["d/dangling.jpg", "d/a/x.JPG"]


def test_symlink_to_ancestor_is_not_followed(caplog):
    data = touch_class_directories("ant", "bee")
    (data / "ant/all").symlink_to("..")
    (data / "again").symlink_to(".")
    (data / "cat").symlink_to("unmounted")
    dataset = open_fit_dataset([data], None, CACHE)
    assert (dataset.classes, dataset.train.labels.tolist()) == (("ant", "bee"), [0] * 4 + [1] * 4)
    assert "cat is a dangling symlink" in caplog.text

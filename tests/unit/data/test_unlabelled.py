import os
from pathlib import Path

import pytest

from nerp.data.readers.parquet_images import get_display_path
from nerp.data.unlabelled import iter_images
from nerp.errors import NerpError
from support.datasets import CACHE, RED_IMAGE, touch_files


def test_corrupt_parquet_is_skipped(caplog):
    Path("d").mkdir()
    Path("d/a.parquet").write_text("not Parquet")
    with pytest.raises(NerpError, match=r"d contains no images, only 1 corrupt \.parquet"):
        iter_images([Path("d")], None)
    RED_IMAGE.save("d/b.png")
    assert list(iter_images([Path("d")], None)) == ["d/b.png"]
    assert "Skipped non-image files in d: 1 corrupt .parquet." in caplog.text


def test_sources_are_validated_eagerly_and_listed_lazily():
    touch_files("d/a/1.jpg", "d/b/1.jpg", "empty/notes.txt")
    for source, message in [("missing", "missing does not exist"), ("empty", "empty contains no images")]:
        with pytest.raises(NerpError, match=message):
            iter_images([Path("d"), Path(source)], CACHE)
    images = iter_images([Path("d")], CACHE)
    assert next(images) == "d/a/1.jpg"
    touch_files("d/b/2.jpg")
    assert list(images) == ["d/b/1.jpg", "d/b/2.jpg"]


def test_non_utf8_name_is_escaped_for_display():
    touch_files(os.fsdecode(b"d/caf\xe9.jpg"))
    assert [get_display_path(path) for path in iter_images([Path("d")], CACHE)] == ["d/caf\\xe9.jpg"]

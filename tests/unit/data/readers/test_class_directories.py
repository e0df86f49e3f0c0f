from pathlib import Path

import pytest

from nerp.data.catalog import open_dataset, open_fit_dataset
from nerp.errors import NerpError


def test_skipped_files_are_reported_once(animals, caplog):
    for name in ("ant", "bee"):
        (animals / "train" / name / "notes.txt").touch()
    open_fit_dataset([animals], None, Path("cache"))
    assert caplog.messages == [f"Skipped non-image files in {animals / 'train'}: 2 .txt."]


def test_class_limit_is_checked_before_reading(monkeypatch):
    monkeypatch.setattr("nerp.data.classes.names.MAX_CLASSES", 3)
    for name in "abcd":
        Path("data/train", name).mkdir(parents=True)  # empty, so reading them would raise another error
    with pytest.raises(NerpError, match="from 2 to 3 classes, but has 4"):
        open_dataset("data", Path())

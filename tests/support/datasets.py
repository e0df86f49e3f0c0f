"""Create and open the inputs of the tests of `nerp.data`. Relative paths are in the test's working directory."""

import json
from pathlib import Path

from PIL import Image

from nerp.data.catalog import open_dataset

CACHE = Path("nerp-work/cache")
RED_IMAGE = Image.new("RGB", (16, 16), "red")


def touch_files(*paths):
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()


def touch_class_directories(*names, parent="data"):
    """Create four empty image files in each of the directories `names` under `parent`."""
    touch_files(*(f"{parent}/{name}/{index}.jpg" for name in names for index in range(4)))
    return Path(parent)


def write_class_file(content, name="classes.csv"):
    """Write `content` to `name`: bytes and strings unchanged, and any other value as JSON."""
    if not isinstance(content, str | bytes):
        content = json.dumps(content)
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return Path(name)


def write_manifest(path, header, rows):
    lines = [header] if header else []
    lines += [",".join(map(str, row)) for row in rows]
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")
    return path


def list_manifest_rows(directory):
    """Return (relative path, label, split) for each `SPLIT/CLASS/FILE` in `directory`."""
    paths = sorted(directory.glob("*/*/*"))
    return [(str(path.relative_to(directory)), path.parent.name, path.parts[-3]) for path in paths]


def open_for_evaluation(source):
    return open_dataset(str(source), Path(), cache=CACHE)


def get_contents(dataset):
    """Return the classes of `dataset`, and the (path, label) pairs of each split."""
    splits = (dataset.train, dataset.val, dataset.test)
    return dataset.classes, [list(zip(split.paths, split.labels.tolist(), strict=True)) for split in splits]

"""Reproduce Dassl's few-shot sampling, so that a seed selects the same shots as in the papers of the CoOp family."""

import os
import pickle
import random
from collections import defaultdict
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from nerp.data.dataset import Dataset, Split
from nerp.errors import NerpError
from nerp.utils.arrays import Ints


def sample_few_shot_rows(dataset: Dataset, shot_count: int, validation_count: int, seed: int) -> tuple[Ints, Ints]:
    """Return the sampled row indices of `dataset.train` and `dataset.val`.

    A split file that Dassl saved for `shot_count` and `seed` takes precedence over sampling.
    """
    split_file = dataset.path / "split_fewshot" / f"shot_{shot_count}-seed_{seed}.pkl"
    if split_file.exists():
        train_items, val_items = _read_split_file(split_file)
        return _find_rows(train_items, dataset.train, split_file), _find_rows(val_items, dataset.val, split_file)
    generator = random.Random(seed)  # one stream for both splits and all classes
    train_rows = _sample_rows(dataset.train, shot_count, generator)
    val_rows = _sample_rows(dataset.val, validation_count, generator)
    return train_rows, val_rows


def _sample_rows(split: Split, count_per_class: int, generator: random.Random) -> Ints:
    rows_by_label = defaultdict(list)
    for row, label in enumerate(split.labels.tolist()):
        rows_by_label[label].append(row)
    sampled_rows = []
    for rows in rows_by_label.values():
        sampled_rows += generator.sample(rows, count_per_class) if len(rows) >= count_per_class else rows
    return np.array(sampled_rows, dtype=np.int64)


class _Datum:
    """A substitute for Dassl's record of one image, for unpickling."""

    _impath: str
    _label: int


class _DatumUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) != ("dassl.data.datasets.base_dataset", "Datum"):
            raise NerpError(f"contains a pickled {module}.{name}, which is not safe to load")
        return _Datum


def _read_split_file(path: Path) -> list[list[tuple[str, int]]]:
    """Read the (file name, label) pairs of the train and val splits in `path`. Its directories are machine-specific."""
    try:
        with path.open("rb") as file:
            content = _DatumUnpickler(file).load()
        splits = content["train"], content.get("val", [])
        return [[(PureWindowsPath(item._impath).name, int(item._label)) for item in split] for split in splits]
    except NerpError as error:
        raise NerpError(f"{path} {error}.") from None
    except (pickle.UnpicklingError, EOFError, AttributeError, LookupError, TypeError, ValueError):
        raise NerpError(f"{path} is corrupt or is not a Dassl few-shot split; delete it to resample.") from None


def _find_rows(items: list[tuple[str, int]], split: Split, split_file: Path) -> Ints:
    names = (path.rpartition(os.sep)[2] for path in split.paths)
    row_by_item = {item: row for row, item in enumerate(zip(names, split.labels.tolist(), strict=True))}
    for name, label in items:
        if (name, label) not in row_by_item:
            raise NerpError(f"{split_file} lists {name} with label {label}, which is not in that split of the dataset.")
    return np.array([row_by_item[item] for item in dict.fromkeys(items)], dtype=np.int64)

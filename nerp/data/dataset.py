"""Datasets and splits as indexes of file paths and labels."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil
from pathlib import Path
from typing import Self

import numpy as np

from nerp.data.classes.names import disambiguate_names
from nerp.data.classes.prompt_text import ClassText
from nerp.data.unlabelled import iter_images
from nerp.utils.arrays import UNLABELLED, Ints, Mask, Strings
from nerp.utils.hashing import fingerprint

SPLITS = ("train", "val", "test")
FIT_SPLITS = ("train", "val")


@dataclass(frozen=True)
class Split:
    paths: Strings
    labels: Ints

    @staticmethod
    def from_items(items: Iterable[tuple[str, int]] = ()) -> "Split":
        """Build a split from `items`, which are (path, label) pairs."""
        pairs = list(items)
        paths = np.array([path for path, _ in pairs], dtype=object)
        labels = np.array([label for _, label in pairs], dtype=np.int64)
        return Split(paths, labels)

    def __len__(self) -> int:
        return len(self.paths)

    def get_unique_names(self) -> list[str]:
        """Return each file name, prefixed with as many parent directories as make it unique within its class."""
        names = [path.rpartition("/")[2] for path in self.paths]
        labels = self.labels.tolist()
        ambiguous_rows = list(range(len(names))) if len(set(names)) < len(names) else []
        depth = 1
        while ambiguous_rows:
            groups = defaultdict(list)
            for row in ambiguous_rows:
                groups[labels[row], names[row]].append(row)
            collisions = [rows for rows in groups.values() if len(rows) > 1 and len(set(self.paths[rows])) > 1]
            ambiguous_rows = [row for rows in collisions for row in rows]
            depth += 1
            for row in ambiguous_rows:
                names[row] = "/".join(self.paths[row].split("/")[-depth:])
        return names

    def take(self, rows: Ints | Mask | slice) -> Self:
        return replace(self, **{name: column[rows] for name, column in vars(self).items()})

    def exclude_paths(self, paths: Collection[str]) -> Self:
        return self.take(np.array([path not in paths for path in self.paths], dtype=bool)) if paths else self

    def concatenate(self, other: Self) -> Self:
        columns = {name: np.concatenate([column, vars(other)[name]]) for name, column in vars(self).items()}
        return replace(self, **columns)

    def map_labels(self, new_labels: Ints) -> Self:
        """Replace each label by `new_labels[label]`, and drop the images whose new label is negative."""
        labels = new_labels[self.labels]
        return replace(self, labels=labels).take(labels >= 0)


@dataclass(frozen=True)
class HashedImages(Split):
    """A split with the content digest of each file. Caches identify an image by its digest, not by its path."""

    digests: Strings

    @property
    def key(self) -> tuple[Strings, Ints]:
        return self.digests, self.labels

    def sample_by_digest(self, count: int) -> Self:
        """Select the `count` images with the lowest digests, so that labels, paths and file order have no effect."""
        return self.take(self.digests.argsort(kind="stable")[:count])


@dataclass(frozen=True)
class Dataset:
    name: str
    path: Path  # its directory or manifest
    is_standard: bool
    classes: tuple[str, ...]  # display names for tables and graphs, base classes first
    train: Split
    val: Split
    test: Split
    ids: tuple[str, ...] = ()  # unique class identifiers from the data or its class list; defaults to `classes`
    base_count: int = -1  # number of base classes; defaults to half of the classes, rounded up
    texts: tuple[ClassText, ...] = ()  # prompt text of each class; defaults to `classes`
    added_paths: frozenset[str] = frozenset()  # from a fit's later inputs; exempt from the per-class limit
    unlabelled_paths: frozenset[str] = frozenset()  # listed without a label in a fit's manifests

    def __post_init__(self) -> None:
        object.__setattr__(self, "ids", disambiguate_names(self.ids or self.classes))
        object.__setattr__(self, "texts", self.texts or self.classes)
        if self.base_count < 0:
            object.__setattr__(self, "base_count", ceil(len(self.classes) / 2))

    @property
    def standard_name(self) -> str | None:
        """The key of its published prompts and recipes, or None for a custom dataset."""
        return self.name if self.is_standard else None

    @property
    def unique_class_names(self) -> tuple[str, ...]:
        return disambiguate_names(self.classes)

    @cached_property
    def digest(self) -> str:
        """A hash of the class texts, and of the file names and labels from which shots are sampled."""
        listings = [("\n".join(split.get_unique_names()), split.labels) for split in (self.train, self.val)]
        return fingerprint(self.texts, self.base_count, self.standard_name, listings)


@dataclass(frozen=True)
class LabelledImages:
    """The output of a reader: labelled images that are not yet matched to a class list."""

    classes: Sequence[str]  # raw names, in the order of the source
    splits: dict[str, Split]  # any subset of `train`, `val` and `test`
    has_declared_classes: bool = False  # the source lists its classes, so a class may have no images
    unlabelled_paths: Sequence[str] = ()  # listed without a label in a manifest

    def get_split(self, name: str) -> Split:
        """Return the split `name`, or an empty split if it is absent."""
        return self.splits.get(name, Split.from_items())


def find_images(sources: Iterable[Path], cache: Path | None = None) -> Split:
    """Return the images in `sources`, deduplicated and unlabelled. Embedded images are unpacked to `cache`."""
    return Split.from_items((path, UNLABELLED) for path in dict.fromkeys(iter_images(sources, cache)))

"""Read one directory per class, and distinguish class directories from split directories and generic ones."""

import logging
import os
import re
from collections import Counter
from collections.abc import Collection, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from nerp.data.classes.names import UNLABELLED_NAME, check_class_count
from nerp.data.dataset import SPLITS, LabelledImages, Split
from nerp.data.file_listing import IMAGE_SUFFIXES, escape_path, iter_files, list_subdirectories, warn_of_skipped_files
from nerp.data.readers.split_names import extract_split_name, parse_split_name
from nerp.errors import NerpError, format_truncated_list

logger = logging.getLogger(__name__)

# Directory names that describe a file type rather than a class.
GENERIC_NAME = re.compile(
    r"(?:all|jpe?g|png|raw)?[-_ ]?(?:images?|imgs?|pictures|photos|frames)|data|dataset|files|jpe?g|png|raw|uploads?"
    r"|annotations?|imagesets|labels|masks|meta|metadata|segmentations?|thumbnails|pred|predict|predictions?|inference",
    re.IGNORECASE,
)


class Directory:
    """A directory with a cached listing. A name in `known_classes` is always eligible as a class."""

    def __init__(self, path: Path, known_classes: Collection[str]) -> None:
        self.path = path
        self.name = path.name
        self.known_classes = known_classes

    @cached_property
    def children(self) -> dict[str, "Directory"]:
        return {name: Directory(self.path / name, self.known_classes) for name in list_subdirectories(self.path)}

    @cached_property
    def children_with_images(self) -> list["Directory"]:
        """The subdirectories that contain an image at any depth."""
        check_class_count(len(self.children), self.path, min_count=0)
        return [child for child in self.children.values() if next(iter_files(child.path), None)]

    @cached_property
    def direct_image_count(self) -> int:
        """The number of images that are not in a subdirectory."""
        with os.scandir(self.path) as entries:
            return sum(
                entry.name.lower().endswith(IMAGE_SUFFIXES) and entry.name[0] != "." and entry.is_file()
                for entry in entries
            )

    @property
    def is_known_class(self) -> bool:
        return self.name in self.known_classes

    @property
    def may_be_class(self) -> bool:
        return self.is_known_class or not (GENERIC_NAME.fullmatch(self.name) or UNLABELLED_NAME.fullmatch(self.name))

    @cached_property
    def classes(self) -> list[str]:
        """The class subdirectories, if any. A generic name such as `photos` counts if a sibling is a class."""
        if not any(child.may_be_class for child in self.children_with_images):
            return []
        labelled_names = {
            child.name for child in self.children_with_images if not UNLABELLED_NAME.fullmatch(child.name)
        }
        return [name for name, child in self.children.items() if child.may_be_class or name in labelled_names]

    def warn_of_excluded_content(self, included_names: Collection[str], reason: str) -> None:
        excluded_names = sorted(self.children.keys() - set(included_names))
        if excluded_names:
            names = format_truncated_list(excluded_names)
            logger.warning("These directories in %s %s, and are excluded: %s", self.path, reason, names)
        if self.direct_image_count:
            count = f"{self.direct_image_count:,}"
            logger.warning("%s of the images in %s are not in a class directory, and are excluded.", count, self.path)


SplitDirectory = tuple[str, Directory]  # a split name, and a directory with images of that split


def find_nested_root(directory: Directory) -> Directory | None:
    """Return the non-class child of `directory` that contains all images. Unpacking an archive often adds one."""
    if len(directory.children_with_images) != 1:
        return None
    child = directory.children_with_images[0]
    if child.is_known_class or directory.direct_image_count:
        return None
    has_splits = any(parse_split_name(name) and grandchild.children for name, grandchild in child.children.items())
    if not (GENERIC_NAME.fullmatch(child.name) or child.name == directory.name or has_splits):
        return None
    directory.warn_of_excluded_content([child.name], "contain no images")
    return child


def find_split_directories(directory: Directory) -> list[SplitDirectory]:
    """Return the children of `directory` that are splits. A class may also be named `train` or `test tube`."""
    split_by_name = _find_split_candidates(directory)
    contents = {name: directory.children[name].children for name in split_by_name}
    known_classes = directory.known_classes
    siblings = [child for child in directory.children_with_images if child.name not in contents and child.may_be_class]
    has_several_splits = len(set(split_by_name.values())) > 1 and (len(siblings) < 2 or any(contents.values()))
    contains_known_class = any(name in known_classes for children in contents.values() for name in children)
    if not contains_known_class and all(name in known_classes for name in split_by_name):
        return []
    if siblings and not has_several_splits and not contains_known_class:
        candidate = directory.children[min(split_by_name)]
        if len(siblings) == 1 and len(candidate.children) > 1:
            raise NerpError(
                f"{candidate.path} may be a split, or a class like {siblings[0].name!r}; "
                "pass that directory instead, or list the classes with --classes."
            )
        if candidate.children:
            logger.warning(
                "%s is read as a class, like its siblings %s; if it is a split, pass it instead.",
                candidate.path,
                format_truncated_list([sibling.name for sibling in siblings]),
            )
        return []
    directory.warn_of_excluded_content(split_by_name, "are not named train, val or test")
    names = sorted(split_by_name, key=lambda name: SPLITS.index(split_by_name[name]))
    return [(split_by_name[name], directory.children[name]) for name in names]


def _find_split_candidates(directory: Directory) -> dict[str, str]:
    """Map the children of `directory` that are named like a split to that split.

    A name with a qualifier, such as `seg_train`, counts only if a child of another split has the same qualifier or a
    subdirectory of the same name.
    """
    split_by_name = {}
    qualifiers = {}
    subdirectories = {}
    for name, child in directory.children.items():
        split, qualifier = extract_split_name(name)
        if split:
            split_by_name[name] = split
            qualifiers[name] = qualifier
            subdirectories[name] = set(child.children)

    def has_counterpart(name: str) -> bool:
        return any(
            qualifiers[other] == qualifiers[name] or subdirectories[other] & subdirectories[name]
            for other in split_by_name
            if split_by_name[other] != split_by_name[name]
        )

    return {name: split for name, split in split_by_name.items() if not qualifiers[name] or has_counterpart(name)}


def read_class_directories(
    split_directories: Sequence[SplitDirectory], requested_splits: Sequence[str]
) -> LabelledImages:
    """Read the class directories of `split_directories`, concatenating directories of the same split."""
    classes = sorted({name for _, directory in split_directories for name in directory.classes})
    label_by_name = {name: label for label, name in enumerate(classes)}
    splits: dict[str, Split] = {}
    nested_classes: set[str] = set()
    for split, directory in split_directories:
        if split not in requested_splits:
            continue
        directory.warn_of_excluded_content(directory.classes, "contain no labelled images")
        labels = np.array([label_by_name[name] for name in directory.classes])
        images = list_class_images(directory.path, directory.classes).map_labels(labels)
        nested_splits = _group_by_nested_split(images, directory) if len(split_directories) == 1 else {}
        for name, split_images in (nested_splits or {split: images}).items():
            if name in requested_splits:
                splits[name] = splits.get(name, Split.from_items()).concatenate(split_images)
        nested_classes.update(name for name in directory.classes if _may_contain_classes(directory.children[name]))
    if nested_classes:
        logger.warning(
            "The class directories %s contain only subdirectories; "
            "if those are the classes, move them up or write a manifest.",
            format_truncated_list(sorted(nested_classes)),
        )
    return LabelledImages(list(map(escape_path, classes)), splits)


def list_class_images(parent: Path, class_names: Sequence[str]) -> Split:
    """List the images in the directories `class_names` of `parent`, labelled by their index in `class_names`.

    A directory may be absent, as those of novel classes are in `train`, but an empty one is rejected.
    """
    skipped_suffixes = Counter[str]()
    paths_by_label = {
        label: list(iter_files(parent / name, skipped_suffixes=skipped_suffixes))
        for label, name in enumerate(class_names)
        if (parent / name).is_dir()
    }
    warn_of_skipped_files(parent, skipped_suffixes)
    empty_classes = [class_names[label] for label, paths in paths_by_label.items() if not paths]
    if empty_classes:
        raise NerpError(f"{parent} has no images in the class directory {format_truncated_list(empty_classes)}.")
    return Split.from_items((path, label) for label, paths in paths_by_label.items() for path in paths)


def _group_by_nested_split(images: Split, directory: Directory) -> dict[str, Split]:
    """Group `images` by split if all are in subdirectories of `directory` such as `CLASS/train`; else return {}."""
    prefix_length = len(str(directory.path)) + 1
    image_splits = []
    for path in images.paths:
        parts = path[prefix_length:].split("/")
        class_name = parts[0]
        subdirectories = parts[1:-1]
        split = parse_split_name(subdirectories[0]) if subdirectories else None
        if not split:
            return {}
        if len(subdirectories) > 1 and class_name not in directory.known_classes:
            raise NerpError(
                f"{directory.path} may contain several datasets, such as {escape_path(class_name)}; "
                "pass one of them, or list these directories as classes with --classes."
            )
        image_splits.append(split)
    return {split: images.take(np.array(image_splits) == split) for split in dict.fromkeys(image_splits)}


def _may_contain_classes(directory: Directory) -> bool:
    has_candidate = any(child.may_be_class and not parse_split_name(name) for name, child in directory.children.items())
    return has_candidate and not directory.is_known_class and not directory.direct_image_count

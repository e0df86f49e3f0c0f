"""Merge the inputs of a fit: take the union of their classes, and each image's label and split from its last input."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from nerp.data.classes.class_list import ClassList
from nerp.data.classes.matching import find_class_indices, match_labels_to_classes
from nerp.data.classes.names import NameIndex, disambiguate_names, is_all_numeric, make_match_key, normalize_unicode
from nerp.data.dataset import FIT_SPLITS, SPLITS, LabelledImages, Split
from nerp.errors import format_truncated_list

logger = logging.getLogger(__name__)


def merge_inputs(
    inputs: Sequence[tuple[Path, LabelledImages]], user_classes: ClassList | None
) -> tuple[ClassList, list[int], list[Split]]:
    """Merge `inputs`, matching their labels to `user_classes` if there is such a list.

    Return the class list, the class indices that the labels use in input order, and the train, val and test splits
    labelled by class index.
    """
    class_list, label_maps = _merge_classes(inputs, user_classes)
    splits = [Split.from_items()] * len(SPLITS)
    for (source, images), index_by_label in zip(inputs, label_maps, strict=True):
        train, val, test = map(images.get_split, SPLITS)
        if len(test):
            test = test.exclude_paths({*train.paths, *val.paths})
        test_indices = _match_test_labels(source, images, test, index_by_label, user_classes or class_list)
        index_by_label = index_by_label | test_indices
        if any(map(len, splits)):
            splits = _exclude_files(splits, [*train.paths, *val.paths, *test.paths, *images.unlabelled_paths])
        class_indices = np.array([index_by_label.get(label, -1) for label in range(len(images.classes))], np.int64)
        splits = [
            merged.concatenate(split.map_labels(class_indices))
            for merged, split in zip(splits, (train, val, test), strict=True)
        ]
    class_order = list(dict.fromkeys(index for label_map in label_maps for index in label_map.values()))
    return class_list, class_order, splits


def _merge_classes(
    inputs: Sequence[tuple[Path, LabelledImages]], user_classes: ClassList | None
) -> tuple[ClassList, list[dict[int, int]]]:
    """Return the class list of `inputs` and, for each input, the class index of its train and val labels."""
    class_list = None
    label_maps: list[dict[int, int]] = []
    for source, images in inputs:
        reference = user_classes
        if user_classes and any(label_maps):
            # A later input may contain a fitted model's labels, in which duplicate names are numbered.
            reference = replace(user_classes, ids=disambiguate_names(user_classes.ids))
        fit_splits = map(images.get_split, FIT_SPLITS)
        input_classes, index_by_label = match_labels_to_classes(source, images, reference, *fit_splits)
        if class_list is None or not any(label_maps):
            class_list = input_classes
        elif not user_classes:
            class_list, union_indices = _build_union(class_list, input_classes)
            index_by_label = {label: union_indices[index] for label, index in index_by_label.items()}
        label_maps.append(index_by_label)
    assert class_list is not None
    return class_list, label_maps


def _exclude_files(splits: Sequence[Split], paths: Sequence[str]) -> list[Split]:
    """Remove from `splits` the images that resolve to the same file as one of `paths`."""
    real_paths = set(map(os.path.realpath, paths))
    return [
        split.exclude_paths({path for path in split.paths if os.path.realpath(path) in real_paths}) for split in splits
    ]


def _build_union(first: ClassList, second: ClassList) -> tuple[ClassList, list[int]]:
    """Return the union of `first` and `second`, and the index in it of each class of `second`.

    Two classes of `second` never map to the same index.
    """
    first_index = NameIndex(disambiguate_names(first.ids))
    names = list(first.ids)
    union_indices = []
    unique_names = disambiguate_names(second.ids)
    reserved_names = set(unique_names)
    for name, unique_name in zip(second.ids, unique_names, strict=True):
        match = first_index.find_name(unique_name)
        if match is not None and (match == unique_name or match not in reserved_names):
            reserved_names.add(match)
            union_indices.append(first_index.find_indices(match)[0])
        else:
            union_indices.append(len(names))
            names.append(name)
    return ClassList(tuple(names), tuple(names)), union_indices


def _match_test_labels(
    source: Path, images: LabelledImages, test: Split, fit_indices: dict[int, int], class_list: ClassList
) -> dict[int, int]:
    """Return the index in `class_list` of each label of `test` that is not in `fit_indices`; warn of unmatched ones."""
    columns = [class_list.ids, class_list.names, class_list.numeric_ids or ()]
    labels_are_indices = all(make_match_key(images.classes[label]) == str(i) for label, i in fit_indices.items())
    if fit_indices and labels_are_indices and not is_all_numeric(class_list.ids):
        columns.append(tuple(map(str, range(len(class_list.ids)))))
    labels = sorted(set(test.labels.tolist()) - fit_indices.keys())
    names = [normalize_unicode(images.classes[label]) for label in labels]
    column_matches = [find_class_indices(names, column) for column in columns]

    index_by_label = {}
    unmatched_names = []
    for row, (label, name) in enumerate(zip(labels, names, strict=True)):
        indices = next((matches[row] for matches in column_matches if matches[row]), [])
        if len(indices) == 1:
            index_by_label[label] = indices[0]
        elif images.has_declared_classes and tuple(images.classes) == class_list.ids:
            index_by_label[label] = label
        else:
            unmatched_names.append(name)
    if unmatched_names:
        logger.warning(
            "The test images of %s in %s are excluded, because the model has no such class.",
            format_truncated_list(unmatched_names),
            source,
        )
    return index_by_label

"""Build a `Dataset` from labelled images and a class list, which sets names and base classes but not their order."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from nerp.data.classes.class_list import ClassList
from nerp.data.classes.matching import match_labels_to_classes
from nerp.data.classes.name_validation import check_names, warn_of_suspicious_names
from nerp.data.classes.names import check_class_count
from nerp.data.classes.prompt_text import build_class_text, split_into_words
from nerp.data.dataset import SPLITS, Dataset, LabelledImages, Split
from nerp.data.file_listing import escape_path
from nerp.data.merging import merge_inputs
from nerp.data.sampling import split_train_test
from nerp.errors import format_truncated_list

logger = logging.getLogger(__name__)


def build_evaluation_dataset(source: Path, images: LabelledImages, class_list: ClassList | None) -> Dataset:
    """Build a dataset of the classes that have `images`.

    Without a test split, `val` is used for testing; without either, each class of `train` is divided in half.
    """
    train, val, test = map(images.get_split, SPLITS)
    if "test" not in images.splits and "val" in images.splits:
        val, test = test, val
    elif "test" not in images.splits:
        train, test = split_train_test(train)
    class_list, index_by_label = match_labels_to_classes(source, images, class_list, train, val, test)
    class_order = list(index_by_label.values())
    empty_indices = sorted(set(range(len(class_list.ids))) - set(class_order))
    if empty_indices:
        empty_classes = format_truncated_list([class_list.ids[index] for index in empty_indices])
        logger.warning("These classes have no images in %s, and are excluded: %s", source, empty_classes)
    base_count = -1
    is_base = class_list.is_base
    if is_base:
        class_order.sort(key=lambda index: not is_base[index])
        base_count = sum(is_base[index] for index in class_order)
    splits = _relabel_splits([train, val, test], index_by_label, class_order)
    return _build_dataset(source, class_list, class_order, base_count, splits)


def build_fit_dataset(inputs: Sequence[tuple[Path, LabelledImages]], class_list: ClassList | None) -> Dataset:
    """Merge `inputs` into one dataset.

    Base classes keep the order of `inputs`, so adding a novel class to `class_list` does not invalidate a tuned model.
    """
    class_list, input_order, (train, val, test) = merge_inputs(inputs, class_list)
    is_only_in_val = ~np.isin(val.labels, train.labels)
    train = train.concatenate(val.take(is_only_in_val))
    val = val.take(~is_only_in_val)

    is_base = class_list.is_base
    train_indices = set(train.labels.tolist())
    base_indices = [index for index in input_order if index in train_indices and (not is_base or is_base[index])]
    novel_indices = sorted(set(range(len(class_list.ids))) - set(base_indices))
    empty_base_classes = [class_list.ids[index] for index in novel_indices if is_base and is_base[index]]
    if empty_base_classes:
        logger.warning(
            "These classes are marked as base but have no labelled images, so they are novel: %s",
            format_truncated_list(empty_base_classes),
        )

    class_order = base_indices + novel_indices
    identity = {index: index for index in class_order}
    splits = _relabel_splits([train, val], identity, base_indices) + _relabel_splits([test], identity, class_order)
    first_source, _ = inputs[0]
    dataset = _build_dataset(first_source, class_list, class_order, len(base_indices), splits)
    added_paths = (path for _, images in inputs[1:] for split in images.splits.values() for path in split.paths)
    unlabelled_paths = (path for _, images in inputs for path in images.unlabelled_paths)
    return replace(dataset, added_paths=frozenset(added_paths), unlabelled_paths=frozenset(unlabelled_paths))


def _relabel_splits(splits: Sequence[Split], index_by_label: dict[int, int], class_order: Sequence[int]) -> list[Split]:
    """Label the images of `splits` by the rank of their class index in `class_order`; drop the other images."""
    rank_by_index = {index: rank for rank, index in enumerate(class_order)}
    new_labels = np.full(max(index_by_label, default=0) + 1, -1)
    new_labels[list(index_by_label)] = [rank_by_index.get(index, -1) for index in index_by_label.values()]
    return [split.map_labels(new_labels) for split in splits]


def _build_dataset(
    source: Path, class_list: ClassList, class_order: Sequence[int], base_count: int, splits: Sequence[Split]
) -> Dataset:
    check_class_count(len(class_order), source)
    ids = tuple(class_list.ids[index] for index in class_order)
    names = tuple(class_list.names[index] for index in class_order)
    check_names(names, source)

    verbatim_labels = {label for label, index in enumerate(class_order) if index in class_list.verbatim_indices}
    prompt_names = split_into_words(names, verbatim_labels)
    changes = [f"{old} as {new}" for old, new in zip(names, prompt_names, strict=True) if old != new]
    if changes:
        logger.info("Prompts use %s", format_truncated_list(changes))
    texts = tuple(
        build_class_text(name, class_list.synonyms.get(index, ()), class_list.descriptions.get(index, ()))
        for name, index in zip(prompt_names, class_order, strict=True)
    )
    warn_of_suspicious_names(names, texts, source)

    train, val, test = splits
    dataset_name = escape_path(source.name if source.is_dir() else source.stem)
    return Dataset(dataset_name, source, False, names, train, val, test, ids, base_count, texts)

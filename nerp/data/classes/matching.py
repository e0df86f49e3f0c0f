"""Match a dataset's labels to the classes of a class list. Two labels never match the same class."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from nerp.data.classes.class_list import ClassList
from nerp.data.classes.names import NameIndex, is_all_numeric, make_match_key, validate_class_names
from nerp.data.classes.prompt_text import split_into_words
from nerp.data.dataset import LabelledImages, Split
from nerp.errors import NerpError, format_suggestion, format_truncated_list

logger = logging.getLogger(__name__)


def match_labels_to_classes(
    source: Path, images: LabelledImages, class_list: ClassList | None, *splits: Split
) -> tuple[ClassList, dict[int, int]]:
    """Return the class list, and the index in it of each label that occurs in `splits`.

    If `class_list` is None, the list is derived from `images`.
    """
    all_names = validate_class_names(images.classes, source, min_count=0)
    labels = np.unique(np.concatenate([split.labels for split in splits])).tolist()
    label_names = tuple(all_names[label] for label in labels)
    if class_list:
        indices, class_list = _match_label_names(label_names, class_list, source)
        return class_list, dict(zip(labels, indices, strict=True))
    if images.has_declared_classes:
        return ClassList(all_names, all_names), {label: label for label in labels}
    return ClassList(label_names, label_names), {label: index for index, label in enumerate(labels)}


def find_class_indices(labels: Sequence[str], class_names: Sequence[str]) -> list[list[int]]:
    """Return the matching indices in `class_names` for each of `labels`.

    A label without a direct match is compared word by word, so `AnnualCrop` matches `annual crop`.
    """
    matches = list(map(NameIndex(class_names).find_indices, labels))
    if all(matches):
        return matches
    phrase_index = NameIndex(split_into_words(class_names))
    phrases = split_into_words(labels)
    return [indices or phrase_index.find_indices(phrase) for indices, phrase in zip(matches, phrases, strict=True)]


def _match_label_names(labels: Sequence[str], class_list: ClassList, source: Path) -> tuple[list[int], ClassList]:
    """Return the index of each of `labels` in `class_list`, and a copy of the list whose ids follow `labels`."""
    columns = [class_list.ids, class_list.names]
    if class_list.numeric_ids:
        columns.append(class_list.numeric_ids)
    candidates = ((column, find_class_indices(labels, column)) for column in columns)
    column, matches = max(candidates, key=lambda candidate: sum(map(bool, candidate[1])))
    if labels and not any(matches):
        has_numeric_ids = class_list.numeric_ids or is_all_numeric(class_list.ids)
        if is_all_numeric(labels) and not has_numeric_ids:
            return _parse_labels_as_indices(labels, class_list, source), class_list

    label_by_index = _validate_matches(labels, matches, column, source)
    inexact_matches = [f"{label} as {column[i]}" for i, label in label_by_index.items() if label != column[i]]
    if inexact_matches:
        logger.info("Ignoring case and word separators, matched %s", format_truncated_list(inexact_matches))
    if column is class_list.numeric_ids:
        return list(label_by_index), class_list

    ids = []
    for index, name in enumerate(column):
        label = label_by_index.get(index, name)
        ids.append(name if make_match_key(label) == make_match_key(name) else label)
    # Display names that the dataset uses as labels are raw names, so prompts do not use them verbatim.
    verbatim_indices = class_list.verbatim_indices if column is class_list.ids else frozenset()
    return list(label_by_index), replace(class_list, ids=tuple(ids), verbatim_indices=verbatim_indices)


def _validate_matches(
    labels: Sequence[str], matches: Sequence[list[int]], class_names: Sequence[str], source: Path
) -> dict[int, str]:
    """Check that `matches` maps `labels` one-to-one into `class_names`, and return the label of each class index."""
    unmatched_labels = [label for label, indices in zip(labels, matches, strict=True) if not indices]
    if unmatched_labels:
        hint = format_suggestion(unmatched_labels[0], class_names)
        raise NerpError(
            f"The class list does not contain {format_truncated_list(unmatched_labels)}, "
            f"of which {source} has images{hint}."
        )
    label_by_index: dict[int, str] = {}
    for label, indices in zip(labels, matches, strict=True):
        if len(indices) > 1:
            candidates = format_truncated_list([class_names[index] for index in indices])
            raise NerpError(f"The class {label!r} of {source} could be any of {candidates} in the class list.")
        index = indices[0]
        if index in label_by_index:
            raise NerpError(
                f"{label_by_index[index]!r} and {label!r} in {source} both match {class_names[index]!r} "
                "in the class list; make the labels identical, or list both."
            )
        label_by_index[index] = label
    return label_by_index


def _parse_labels_as_indices(labels: Sequence[str], class_list: ClassList, source: Path) -> list[int]:
    """Parse `labels` as indices into `class_list`. A label 0 is required, to rule out 1-based numbering."""
    indices = [int(make_match_key(label)) for label in labels]
    if min(indices) > 0 or max(indices) >= len(class_list.ids) or len(set(indices)) < len(indices):
        raise NerpError(
            f"The labels of {source} range from {min(indices)} to {max(indices)}, which is ambiguous for "
            f"{len(class_list.ids)} listed classes; give the class list the columns id and name."
        )
    logger.info("The labels of %s are read as indices into the class list, so 0 is %r", source, class_list.ids[0])
    return indices

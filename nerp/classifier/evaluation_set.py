"""Read the labelled images for an evaluation, and match their labels to the model's classes."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nerp.data import catalog
from nerp.data.classes.class_list import ClassList, read_class_list
from nerp.data.classes.matching import match_labels_to_classes
from nerp.data.classes.names import NameIndex, disambiguate_names, is_all_numeric, validate_class_names
from nerp.data.classes.prompt_text import ClassText
from nerp.data.dataset import FIT_SPLITS, HashedImages, LabelledImages, Split
from nerp.errors import NerpError, format_suggestion, format_truncated_list
from nerp.pipeline.feature_cache import compute_image_digests
from nerp.store.workspace import Workspace
from nerp.utils.arrays import UNLABELLED, Ints


@dataclass(frozen=True)
class EvaluationSet:
    path: Path
    split: str  # `test`, or `all` if the data has no test split
    images: HashedImages  # their labels are indices into `classes`
    classes: Sequence[str]  # the data's class names
    model_labels: Ints  # for each of `classes`, the model's label, or UNLABELLED if the model has no such class


def open_evaluation_set(
    workspace: Workspace, path: Path, labels: Sequence[str], texts: Sequence[ClassText], classes_file: Path | None
) -> EvaluationSet:
    """Read the images at `path`, and match their classes to a model's `labels` or to its prompt `texts`.

    `classes_file` is a class list that maps the data's labels to names.
    """
    path, labelled = catalog.read_labelled_input(path, workspace.cache, labels)
    split, images = _select_split(labelled)
    if not len(images):
        raise NerpError(f"{path} has no labelled images.")

    used_labels, class_indices = np.unique(images.labels, return_inverse=True)
    all_names = disambiguate_names(validate_class_names(labelled.classes, path, min_count=0))
    classes = [all_names[label] for label in used_labels]
    model_classes = ClassList(tuple(labels), tuple(text if isinstance(text, str) else text[0] for text in texts))
    if classes_file:
        classes = _translate_classes(classes, read_class_list(classes_file), model_classes, path)
    model_labels = _map_to_model_labels(classes, model_classes, path)
    digests = compute_image_digests(workspace, images.paths)
    return EvaluationSet(path, split, HashedImages(images.paths, class_indices, digests), classes, model_labels)


def _select_split(labelled: LabelledImages) -> tuple[str, Split]:
    empty = Split.from_items()
    test = labelled.splits.get("test", empty)
    if len(test):
        return "test", test
    train, val = (labelled.splits.get(name, empty) for name in FIT_SPLITS)
    return "all", train.concatenate(val)


def _translate_classes(
    classes: Sequence[str], class_list: ClassList, model_classes: ClassList, path: Path
) -> list[str]:
    """Replace `classes` by their names or their ids in `class_list`, whichever match more of `model_classes`."""
    indices = _find_class_indices(classes, class_list, path)
    columns = [disambiguate_names(class_list.names), disambiguate_names(class_list.ids)]
    candidates = [[column[index] for index in indices] for column in columns]
    return max(candidates, key=lambda names: len(_filter_matching_classes(names, model_classes)))


def _map_to_model_labels(classes: Sequence[str], model_classes: ClassList, path: Path) -> Ints:
    """Match `classes` by name. A number is never used as an index, since a model reorders its class list."""
    matching = _filter_matching_classes(classes, model_classes)
    if not matching:
        if is_all_numeric(classes):
            hint = "; map the numbers to names with --classes"
        else:
            hint = format_suggestion(classes[0], model_classes.ids)
        raise NerpError(
            f"The model has the classes {format_truncated_list(model_classes.ids)}, "
            f"and none of {format_truncated_list(classes)} in {path}{hint}."
        )
    label_by_name = dict(zip(matching, _find_class_indices(matching, model_classes, path), strict=True))
    return np.array([label_by_name.get(name, UNLABELLED) for name in classes])


def _filter_matching_classes(classes: Sequence[str], model_classes: ClassList) -> list[str]:
    """Return the `classes` that match the ids of `model_classes`, or their names if more match those."""
    name_indexes = [NameIndex(model_classes.ids), NameIndex(model_classes.names)]
    candidates = [[name for name in classes if index.find_indices(name)] for index in name_indexes]
    return max(candidates, key=len)


def _find_class_indices(classes: Sequence[str], class_list: ClassList, path: Path) -> list[int]:
    one_image_per_class = Split.from_items(("", label) for label in range(len(classes)))
    _, index_by_label = match_labels_to_classes(path, LabelledImages(classes, {}), class_list, one_image_per_class)
    return list(index_by_label.values())

"""Read the labelled and the pool images of `nerp review`, and select the items to review."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from nerp.classifier.classifier import Classifier
from nerp.classifier.inputs import EncodedImage, get_input_path, substitute_encoded_images
from nerp.classifier.review.candidates import ScoredImages, iter_items_to_label, iter_label_errors
from nerp.classifier.review.item import ReviewItem
from nerp.classifier.review.selection import MAX_CANDIDATES
from nerp.data.catalog import open_fit_dataset
from nerp.data.classes.matching import find_class_indices
from nerp.data.dataset import Split
from nerp.data.readers.parquet_images import get_display_path
from nerp.errors import NerpError, format_truncated_list
from nerp.pipeline.feature_cache import compute_image_digests
from nerp.utils.arrays import Ints
from nerp.utils.hashing import fingerprint


def select_review_items(
    classifier: Classifier,
    pool: Path | None,
    train: Sequence[Path],
    count: int,
    *,
    classes_file: Path | None = None,
    features_file: Path | None = None,
) -> list[ReviewItem]:
    """Return up to `count` probable label errors in `train`, followed by up to `count` images of `pool` to label."""

    def score_images(images: Sequence[str | EncodedImage], labels: Ints | None = None) -> ScoredImages:
        inputs = substitute_encoded_images(images, features_file, classifier.extractor.untuned_backbone)
        return ScoredImages.from_inputs(classifier, inputs, labels)

    train_images, empty_label_keys = _read_labelled_images(classifier, train, classes_file)
    pool_images = _read_pool_images(classifier, pool)
    digests, unique_rows = np.unique(compute_image_digests(classifier.workspace, train_images.paths), return_index=True)
    labelled = score_images(train_images.paths[unique_rows].tolist(), train_images.labels[unique_rows])

    train_keys = {*digests, *map(_make_path_key, train_images.paths)}
    remaining_keys = sorted(pool_images.keys() - train_keys)
    # An image that the model was fitted on is labelled, even if it is not in `train`.
    fitted_digests = classifier.saved.labelled_digests
    fitted_on = score_images([pool_images[key] for key in remaining_keys if key in fitted_digests])
    unlabelled = [pool_images[key] for key in remaining_keys if key not in fitted_digests]
    candidates = score_images(unlabelled[:MAX_CANDIDATES])
    if not labelled.inputs and not candidates.inputs:
        raise NerpError("There is nothing to review: every image has been fitted on, or cannot be read.")

    candidate_keys = [_make_path_key(str(get_input_path(image))) for image in candidates.inputs]
    declined = np.array([key in empty_label_keys for key in candidate_keys], bool)
    if 2 * declined.sum() > len(declined):  # the manifest lists the unlabelled pool, and not declined images
        declined[:] = False
    return [
        *iter_label_errors(classifier, labelled, count),
        *iter_items_to_label(classifier, candidates, [labelled, fitted_on], declined, count),
    ]


def _read_labelled_images(
    classifier: Classifier, train: Sequence[Path], classes_file: Path | None
) -> tuple[Split, set[str]]:
    """Return the images of `train` with the labels of `classifier`, and the keys of the paths whose label is empty."""
    if not train:
        return Split.from_items(), set()
    dataset = open_fit_dataset(train, classes_file, classifier.workspace.cache)
    images = dataset.train.concatenate(dataset.val)
    names = dataset.ids[: dataset.base_count]
    matches = find_class_indices(names, classifier.labels)
    unmatched = [name for name, indices in zip(names, matches, strict=True) if len(indices) != 1]
    if unmatched:
        raise NerpError(
            f"The model has no class {format_truncated_list(unmatched)}; run `nerp fit` on these labels first."
        )
    return Split(images.paths, np.ravel(matches)[images.labels]), set(map(_make_path_key, dataset.unlabelled_paths))


def _read_pool_images(classifier: Classifier, pool: Path | None) -> dict[str, str | EncodedImage]:
    """Return the unique images of `pool`, keyed by content digest, or by path if only their features are available."""
    images = list(classifier.iter_inputs([pool] if pool else []))
    files = np.array([image for image in images if isinstance(image, str)], object)
    by_digest = dict(zip(compute_image_digests(classifier.workspace, files), files, strict=True))
    by_path = {_make_path_key(image.path): image for image in images if isinstance(image, EncodedImage)}
    return {**by_digest, **by_path}


def _make_path_key(path: str) -> str:
    return fingerprint(os.path.realpath(get_display_path(path)))

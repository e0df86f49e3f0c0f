"""Score images with a classifier, and convert the selected ones to review items."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import compress

import numpy as np

from nerp.classifier.classifier import Classifier
from nerp.classifier.inputs import EncodedImage, get_input_path
from nerp.classifier.review import selection
from nerp.classifier.review.item import ReviewItem
from nerp.correctors.pool.filtering import find_outliers_and_duplicates
from nerp.correctors.pool.samples import Samples
from nerp.correctors.pool.settings import load_settings
from nerp.utils.arrays import UNLABELLED, Floats, Ints, Mask, subsample_evenly

logger = logging.getLogger(__name__)

ALTERNATIVE_COUNT = 4


@dataclass(frozen=True)
class ScoredImages:
    """Readable images, with their embeddings and predicted probabilities."""

    inputs: list[str | EncodedImage]
    labels: Ints
    features: Floats
    probabilities: Floats

    @staticmethod
    def from_inputs(classifier: Classifier, inputs: list[str | EncodedImage], labels: Ints | None) -> "ScoredImages":
        """Score `inputs`, dropping the unreadable ones. If `labels` is None, use the predicted labels."""
        saved = classifier.saved
        is_readable: list[bool] = []
        feature_chunks = [saved.head.prototypes[:0]]
        probability_chunks = [np.empty((0, len(saved.head)), np.float32)]
        for chunk in classifier.extractor.iter_chunks(inputs):
            is_readable.extend(row not in chunk.errors for row in range(len(chunk.inputs)))
            if len(chunk.features):
                feature_chunks.append(saved.head.compute_embeddings(chunk.features))
                probability_chunks.append(saved.predict_proba(chunk.features))
        if error_count := is_readable.count(False):
            logger.warning("%d of %d images cannot be read; `nerp predict` lists the errors.", error_count, len(inputs))
        probabilities = np.concatenate(probability_chunks)
        labels = probabilities.argmax(axis=1) if labels is None else labels[np.array(is_readable, bool)]
        return ScoredImages(list(compress(inputs, is_readable)), labels, np.concatenate(feature_chunks), probabilities)


def iter_items_to_label(
    classifier: Classifier, pool: ScoredImages, labelled: list[ScoredImages], declined: Mask, count: int
) -> Iterator[ReviewItem]:
    """Yield the `count` most informative images of `pool`, excluding outliers and near-duplicates.

    The pool images that the user `declined` to label count as covered, like the `labelled` ones.
    """
    labelled_features = np.concatenate([group.features for group in labelled])
    labelled_labels = np.concatenate([group.labels for group in labelled])
    sample = subsample_evenly(np.arange(len(labelled_labels)), selection.MAX_CANDIDATES // 2)
    features = np.concatenate([labelled_features[sample], pool.features])
    labels = np.append(labelled_labels[sample], np.full_like(pool.labels, UNLABELLED))
    confidence = np.append(np.ones(len(sample)), pool.probabilities.max(axis=1))

    samples = Samples.from_arrays(features, labels, classifier.saved.head.prototypes)
    rows = np.flatnonzero(~np.logical_or(*find_outliers_and_duplicates(samples, load_settings())))

    is_decided = np.append(np.ones(len(sample), bool), declined)[rows]
    if is_decided.all():
        return
    selected, cluster_sizes = selection.select_samples_to_label(features[rows], confidence[rows], is_decided, count)
    for row, cluster_size in zip(rows[selected] - len(sample), cluster_sizes, strict=True):
        reason = f"Unlabelled: the model's confidence is {pool.probabilities[row].max():.0%}"
        reason += f", and the image represents {cluster_size - 1} similar images." if cluster_size > 2 else "."
        yield _build_item(classifier, pool.inputs[row], None, pool.probabilities[row], reason)


def iter_label_errors(classifier: Classifier, labelled: ScoredImages, count: int) -> Iterator[ReviewItem]:
    """Yield up to `count` images of `labelled` for which another class is more probable, least probable label first."""
    labels = labelled.labels
    prototypes = classifier.saved.head.prototypes
    probabilities = selection.predict_out_of_fold(labelled.features, labels, prototypes, load_settings())
    for row in selection.find_label_errors(probabilities, labels)[:count]:
        reason = (
            "Probable label error: fitted without this image, the model gives its label "
            f"{probabilities[row, labels[row]]:.0%} and the suggestion {probabilities[row].max():.0%}."
        )
        yield _build_item(classifier, labelled.inputs[row], classifier.labels[labels[row]], probabilities[row], reason)


def _build_item(
    classifier: Classifier, image: str | EncodedImage, label: str | None, probabilities: Floats, reason: str
) -> ReviewItem:
    ranking = [classifier.labels[index] for index in (-probabilities).argsort()[: ALTERNATIVE_COUNT + 1]]
    return ReviewItem(
        path=str(get_input_path(image)),
        file=image.path if isinstance(image, EncodedImage) else image,
        label=label,
        suggestion=ranking[0],
        probability=float(probabilities.max()),
        reason=reason,
        alternatives=tuple(ranking[1:]),
    )

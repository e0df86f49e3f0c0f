"""Convert a classifier's predictions on labelled images to rows of the DuckDB tables."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from nerp.classifier.classifier import Prediction
from nerp.classifier.evaluation_set import EvaluationSet
from nerp.data.dataset import HashedImages
from nerp.data.file_listing import escape_path
from nerp.data.readers.parquet_images import get_display_path
from nerp.errors import NerpError
from nerp.evaluation.metrics import compute_classification_metrics, score
from nerp.evaluation.result_tables import prepend_columns
from nerp.utils.arrays import UNLABELLED, Ints
from nerp.utils.hashing import fingerprint

FITTED_ON_REASON = "the model was fitted on it with its label"


def exclude_training_images(data: EvaluationSet, training_digests: Collection[str]) -> HashedImages:
    """Return the images of `data` whose digest is not in `training_digests`."""
    images = data.images.take(np.array([digest not in training_digests for digest in data.images.digests]))
    if not len(images):
        raise NerpError(
            f"The model was fitted on all {len(data.images):,} images of {data.path} with their labels; "
            "evaluate it on other images."
        )
    return images


def build_evaluation_tables(
    data: EvaluationSet,
    images: HashedImages,
    predictions: Iterable[Prediction],
    labels: Sequence[str],
    metadata: Mapping[str, Any],
) -> dict[str, pa.Table]:
    """Score `predictions`, one for each of `images`, which are those of `data` without the training images.

    `labels` are the model's classes, and `metadata` are additional columns of the table `evaluations`.
    """
    training_paths = data.images.exclude_paths(set(images.paths)).paths
    skipped: dict[str, str] = {}
    unlisted = Counter[str]()  # image counts of the classes that the model does not have
    unlisted_unknown_count = 0
    scored: dict[int, Prediction] = {}
    for row, (path, label, prediction) in enumerate(zip(images.paths, images.labels, predictions, strict=True)):
        if prediction.error is not None:
            skipped[path] = prediction.error
        elif data.model_labels[label] == UNLABELLED:
            skipped[path] = f"the model has no class {data.classes[label]!r}"
            unlisted[data.classes[label]] += 1
            unlisted_unknown_count += prediction.unknown
        else:
            scored[row] = prediction
    if not scored:
        path, reason = next(iter(skipped.items()))
        raise NerpError(f"No image of {data.path} can be scored; {get_display_path(path)} is excluded: {reason}.")

    scored_images = images.take(np.array(list(scored)))
    true_labels = data.model_labels[scored_images.labels]
    metrics, tables = _score_predictions(scored_images, true_labels, list(scored.values()), labels)
    class_names = [data.classes[label] for label in scored_images.labels]
    evaluation = {
        "data": escape_path(str(data.path)),
        "split": data.split,
        **metrics,
        "fitted_on": len(set(training_paths)),
        "unreadable": len(images) - len(scored) - unlisted.total(),
        "unlisted": unlisted.total(),
        "unlisted_classes": list(unlisted),
        "unlisted_unknown": 100 * unlisted_unknown_count / unlisted.total() if unlisted else None,
        "test_set": fingerprint(sorted(zip(scored_images.digests, class_names, strict=True)))[:12],
        **metadata,
    }
    excluded = dict.fromkeys(training_paths, FITTED_ON_REASON) | skipped
    if excluded:
        paths = [get_display_path(path) for path in excluded]
        tables["skipped_images"] = pa.table({"path": paths, "reason": list(excluded.values())})
    tables["evaluations"] = pa.Table.from_pylist([evaluation])
    dataset = escape_path(data.path.name if data.path.is_dir() else data.path.stem)
    return {name: prepend_columns(table, dataset=dataset) for name, table in tables.items()}


def _score_predictions(
    images: HashedImages, true_labels: Ints, predictions: Sequence[Prediction], labels: Sequence[str]
) -> tuple[dict[str, Any], dict[str, pa.Table]]:
    """Return the overall metrics of `predictions` against `true_labels`, and the tables by class, pair and image."""
    index_by_label: dict[str | None, int] = {label: index for index, label in enumerate(labels)}
    rankings = [[prediction.label, *(label for label, _ in prediction.alternatives)] for prediction in predictions]
    ranked = np.array([[index_by_label[label] for label in ranking] for ranking in rankings])
    original = np.array([index_by_label[prediction.original_label] for prediction in predictions])
    confidence = [prediction.score for prediction in predictions]
    is_unknown = [prediction.unknown for prediction in predictions]
    metrics = compute_classification_metrics(true_labels, ranked, confidence, class_count=len(labels))
    overall = {
        "images": len(images),
        **metrics.overall,
        "original_accuracy": score(original, original, true_labels).accuracy,
        "top_k": ranked.shape[1],
        "unknown": 100 * sum(is_unknown) / len(is_unknown),
    }

    names = pa.array(labels)
    by_class = {
        "class_name": names,
        "images": metrics.image_counts,
        "predicted": metrics.prediction_counts,
        "precision": pa.array(metrics.precision, from_pandas=True),  # NaN becomes null
        "recall": pa.array(metrics.recall, from_pandas=True),
    }
    true_indices, predicted_indices, counts = metrics.confusions.T
    by_pair = {"true_label": names.take(true_indices), "label": names.take(predicted_indices), "images": counts}
    by_image = {
        "scope": ["all"] * len(images),
        "path": [get_display_path(path) for path in images.paths],
        "true_label": names.take(true_labels),
        "original_label": names.take(original),
        "label": names.take(ranked[:, 0]),
        "score": confidence,
        "unknown": is_unknown,
    }
    return overall, {
        "evaluation_classes": pa.table(by_class).filter(metrics.image_counts + metrics.prediction_counts > 0),
        "confusions": pa.table(by_pair),
        "predictions": pa.table(by_image),
    }

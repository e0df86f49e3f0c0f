"""Classification metrics, and the effect of a correction, as functions on arrays."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from nerp.utils import validation
from nerp.utils.arrays import Floats, Ints

CALIBRATION_BIN_COUNT = 15
Z_95 = 1.959964


@dataclass(frozen=True)
class Score:
    image_count: int
    correct_count: int
    flips: int  # labels that the correction changed
    fixed: int  # from incorrect to correct
    broken: int  # from correct to incorrect

    @property
    def accuracy(self) -> float | None:
        """The accuracy after the correction, in percent."""
        return 100 * self.correct_count / self.image_count if self.image_count else None

    @property
    def gain(self) -> float | None:
        """The change in accuracy, in percentage points."""
        return 100 * (self.fixed - self.broken) / self.image_count if self.image_count else None


def score(labels: Any, original: Any, truth: Any) -> Score:
    """Compare the corrected `labels` and the `original` labels with the ground `truth`; each is [N]."""
    true_labels = validation.validate_class_indices(truth, "truth", None, class_count=None)
    corrected_labels = validation.validate_class_indices(labels, "labels", len(true_labels), class_count=None)
    original_labels = validation.validate_class_indices(original, "original", len(true_labels), class_count=None)
    is_correct = corrected_labels == true_labels
    was_correct = original_labels == true_labels
    return Score(
        image_count=len(true_labels),
        correct_count=int(is_correct.sum()),
        flips=int((corrected_labels != original_labels).sum()),
        fixed=int((is_correct & ~was_correct).sum()),
        broken=int((was_correct & ~is_correct).sum()),
    )


def compute_wilson_interval(correct_count: float, total_count: float) -> tuple[float, float]:
    """Return the 95% Wilson interval of the accuracy `correct_count / total_count`, in percent."""
    if not 0 <= correct_count <= total_count or not total_count:
        raise ValueError(
            f"total_count must be positive and correct_count in [0, total_count], got {total_count} and {correct_count}"
        )
    centre = correct_count + Z_95**2 / 2
    half_width = Z_95 * math.sqrt(correct_count * (total_count - correct_count) / total_count + Z_95**2 / 4)
    scale = 100 / (total_count + Z_95**2)
    lower = scale * (centre - half_width) if correct_count else 0.0
    upper = scale * (centre + half_width) if correct_count < total_count else 100.0
    return lower, upper


def compute_calibration_error(confidence: Any, is_correct: Any) -> float:
    """Return the expected calibration error over 15 bins of equal width, in percent.

    Args:
        confidence: the probability of each predicted label, [N].
        is_correct: whether each predicted label is correct, [N].
    """
    probabilities = validation.validate_float_array(confidence, "confidence", None).astype(float)
    outcomes = validation.validate_float_array(is_correct, "is_correct", len(probabilities))
    if not len(probabilities):
        raise ValueError("confidence must not be empty")
    bins = np.ceil(probabilities * CALIBRATION_BIN_COUNT).clip(1, CALIBRATION_BIN_COUNT).astype(int)
    return float(100 * np.abs(np.bincount(bins, outcomes - probabilities)).sum() / len(probabilities))


@dataclass(frozen=True)
class Metrics:
    overall: dict[str, float]  # in percent
    image_counts: Ints  # by true class, [C]
    prediction_counts: Ints  # by predicted class, [C]
    precision: Floats  # in percent, and NaN for a class that is never predicted, [C]
    recall: Floats  # in percent, and NaN for a class without images, [C]
    confusions: Ints  # rows of (true class, predicted class, count), by descending count, [M, 3]


def compute_classification_metrics(
    true_labels: Any, ranked_labels: Any, confidence: Any, *, class_count: int
) -> Metrics:
    """Compute overall and per-class metrics.

    Args:
        true_labels: the ground-truth classes, [N].
        ranked_labels: each image's top K classes, by descending score, [N, K].
        confidence: the probability of each predicted class, [N].
        class_count: the number of classes, C.
    """
    true_labels = validation.validate_class_indices(true_labels, "true_labels", None, class_count=class_count)
    image_count = len(true_labels)
    ranked_labels = validation.validate_class_indices(
        ranked_labels, "ranked_labels", image_count, None, class_count=class_count
    )
    labels = ranked_labels[:, 0]
    is_correct = labels == true_labels
    is_in_top_k = (ranked_labels == true_labels[:, None]).any(axis=1)
    image_counts = np.bincount(true_labels, minlength=class_count)
    prediction_counts = np.bincount(labels, minlength=class_count)
    correct_counts = np.bincount(labels[is_correct], minlength=class_count)
    with np.errstate(invalid="ignore"):
        precision = 100 * correct_counts / prediction_counts
        recall = 100 * correct_counts / image_counts
    lower, upper = compute_wilson_interval(int(is_correct.sum()), image_count)
    overall = {
        "accuracy": float(100 * is_correct.sum() / image_count),
        "accuracy_low": lower,
        "accuracy_high": upper,
        "balanced_accuracy": float(np.nanmean(recall)),
        "top_k_accuracy": float(100 * is_in_top_k.sum() / image_count),
        "calibration_error": compute_calibration_error(confidence, is_correct),
    }
    pairs, counts = np.unique(np.column_stack([true_labels, labels])[~is_correct], axis=0, return_counts=True)
    confusions = np.column_stack([pairs, counts])[np.argsort(-counts, kind="stable")]
    return Metrics(overall, image_counts, prediction_counts, precision, recall, confusions)

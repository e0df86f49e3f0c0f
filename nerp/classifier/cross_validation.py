"""Estimate a fitted model's accuracy, from test images or by cross-validation."""

from copy import copy
from dataclasses import dataclass, replace

import numpy as np

from nerp.correctors.base import Corrector, FitData
from nerp.correctors.nerp.priors import compute_intercepts
from nerp.correctors.pool.corrector import build_samples
from nerp.correctors.pool.filtering import find_outliers_and_duplicates
from nerp.correctors.pool.settings import load_settings
from nerp.evaluation.metrics import compute_wilson_interval
from nerp.features import Features
from nerp.logit_head import LogitHead
from nerp.utils.arrays import UNLABELLED, Floats, Ints, Mask

FOLD_COUNT = 10
MAX_SCORED_IMAGES = 1000  # more would barely narrow the interval
MAX_POOL_SIZE = 4000  # per fold
# Folds overlap in most of their training labels, so their errors are correlated and the effective sample is smaller.
EFFECTIVE_SAMPLE_FRACTION = 1 / 3
STRATUM_COUNT = 4


@dataclass(frozen=True)
class AccuracyEstimate:
    """An accuracy and its 95% interval, in percent."""

    percent: float
    low: float
    high: float

    @staticmethod
    def from_outcomes(
        is_correct: Mask, weights: Floats | None = None, sample_fraction: float = 1
    ) -> "AccuracyEstimate":
        """Average `is_correct`, with an interval for `sample_fraction` of Kish's effective sample size of `weights`."""
        weights = np.ones(len(is_correct)) if weights is None else weights
        mean = min(float(np.average(is_correct, weights=weights)), 1)  # rounding error can exceed 1
        sample_size = sample_fraction * float(weights.sum() ** 2 / (weights @ weights))
        low, high = compute_wilson_interval(mean * sample_size, sample_size)
        return AccuracyEstimate(100 * mean, low, high)


@dataclass(frozen=True)
class HeldOutAccuracy:
    """The accuracy on labelled images that the model was neither tuned nor fitted on."""

    true_labels: Ints
    original: AccuracyEstimate  # without the correction
    corrected: AccuracyEstimate
    cross_validated: bool = False
    weighted: bool = False  # whether the images were reweighted to represent the pool too


def cross_validate(corrector: Corrector, data: FitData, may_hold_out: Mask) -> HeldOutAccuracy | None:
    """Refit `corrector` on `data` without each fold, and score that fold. Return None if no image can be held out.

    `may_hold_out` marks the labelled images of `data.base` that neither tuning nor the priors depend on.
    """
    labelled = data.base.features
    folds = _split_into_folds(labelled, may_hold_out)
    if not folds:
        return None
    pool = data.features.take(data.features.labels == UNLABELLED).take(slice(MAX_POOL_SIZE))
    inliers = _remove_outliers(data, pool)

    results = []
    for fold_index, rows in enumerate(folds):
        held_out = labelled.take(rows)
        fitted = _fit_without(corrector, data, pool, held_out)
        predicted, confidence = _predict_with_confidence(data.head, fitted, held_out)
        pool_sample = inliers.take(slice(fold_index, None, len(folds)))
        _, pool_confidence = _predict_with_confidence(data.head, fitted, pool_sample)
        results.append((held_out.labels, predicted, confidence, pool_confidence))
        if sum(map(len, folds[: fold_index + 1])) >= MAX_SCORED_IMAGES:
            break
    true_labels, predicted, confidence, pool_confidence = map(np.concatenate, zip(*results, strict=True))

    def estimate_accuracy(column: int) -> AccuracyEstimate:
        weights = compute_stratum_weights(confidence[:, column], pool_confidence[:, column])
        return AccuracyEstimate.from_outcomes(predicted[:, column] == true_labels, weights, EFFECTIVE_SAMPLE_FRACTION)

    return HeldOutAccuracy(
        true_labels,
        original=estimate_accuracy(0),
        corrected=estimate_accuracy(1),
        cross_validated=True,
        weighted=len(pool_confidence) > 0,
    )


def compute_stratum_weights(labelled_confidence: Floats, pool_confidence: Floats) -> Floats:
    """Return post-stratification weights for the labelled images, which `nerp review` biases toward low confidence.

    The strata are quantiles of `labelled_confidence`. Each also represents the `pool_confidence` values in its range.
    """
    edges = np.quantile(labelled_confidence, np.arange(1, STRATUM_COUNT) / STRATUM_COUNT, method="lower")
    edges = edges[edges < labelled_confidence.max()]  # so that every stratum with pool images has labelled ones
    strata = edges.searchsorted(labelled_confidence)
    pool_counts = np.bincount(edges.searchsorted(pool_confidence), minlength=STRATUM_COUNT)
    return 1 + pool_counts[strata] / np.bincount(strata)[strata]


def _split_into_folds(labelled: Features, may_hold_out: Mask) -> list[Ints]:
    """Return stratified folds of the unique rows of `labelled`. The only image of a class is never held out."""
    rows = labelled.find_unique_rows()
    labels = labelled.labels[rows]
    rows = rows[may_hold_out[rows] & (np.bincount(labels)[labels] > 1)]
    rows = rows[labelled.labels[rows].argsort(kind="stable")]
    return [rows[fold::FOLD_COUNT] for fold in range(min(FOLD_COUNT, len(rows)))]


def _fit_without(corrector: Corrector, data: FitData, pool: Features, held_out: Features) -> Corrector:
    """Fit a copy of `corrector` on `pool` and on the labelled images of `data` that are not in `held_out`."""
    base_features = data.base.features.take(~data.base.features.isin(held_out))
    intercepts = compute_intercepts(data.base.head.mean_logits(base_features), data.base.priors)
    base = replace(data.base, features=base_features, intercepts=intercepts)
    labelled = data.features.take(data.features.labels != UNLABELLED)
    features = Features.concatenate([labelled.take(~labelled.isin(held_out)), pool])
    fold_data = replace(data, features=features, base=base)
    if teacher := corrector.create_teacher(fold_data):
        fold_data = replace(fold_data, teacher=teacher.fit(fold_data))
    return copy(corrector).fit(fold_data)


def _remove_outliers(data: FitData, pool: Features) -> Features:
    """Remove out-of-distribution samples from `pool`; they would inflate the low-confidence stratum."""
    if not len(pool):
        return pool
    both = Features.concatenate([data.base.features.take(slice(MAX_POOL_SIZE)), pool])
    unrelated, _ = find_outliers_and_duplicates(build_samples(data.head, both), load_settings())
    return pool.take(~unrelated[-len(pool) :])


def _predict_with_confidence(head: LogitHead, corrector: Corrector, features: Features) -> tuple[Ints, Floats]:
    """Return the original and corrected labels of `features` [N, 2], and their probabilities under `corrector`."""
    labels = np.empty((len(features), 2), int)
    confidence = np.empty((len(features), 2), np.float32)
    for rows, output in head.iter_batches(features):
        decision = corrector.predict(output)
        labels[rows] = np.column_stack([output.logits.argmax(axis=1), decision.labels])
        confidence[rows] = np.take_along_axis(decision.compute_probabilities(), labels[rows], axis=1)
    return labels, confidence

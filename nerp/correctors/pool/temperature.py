"""Temperature scaling of a pool head: by cross-validation on the labels, or relative to the uncorrected model."""

import numpy as np
import scipy

from nerp.correctors.pool.fitting import FitResult, fit_correction
from nerp.correctors.pool.samples import MIN_POOL_SIZE, Samples, can_fit_head
from nerp.correctors.pool.settings import PoolSettings
from nerp.utils.arrays import Floats, Ints, Mask, softmax, subsample_evenly

FOLD_COUNT = 4
MAX_FOLD_SIZE = 2048  # of the labelled samples, and of the pool
LOG_BOUNDS = (-2.0, 2.0)
LOG_PRIOR_STD = 0.5


def fit_temperature(samples: Samples, result: FitResult, settings: PoolSettings, fractions: Floats | None) -> float:
    log_temperature = _match_confidence(samples, result) if samples.pool_size > MIN_POOL_SIZE else 0.0
    ranks = np.where(samples.labelled, samples.labelled.cumsum(), (~samples.labelled).cumsum())
    subset = samples.select_rows(ranks <= MAX_FOLD_SIZE)
    # Without its only sample, a class would lose its label.
    held_out = subset.labelled & ~subset.trained_on & (subset.label_counts[subset.labels] > 1)
    if held_out.any():
        logits = compute_out_of_fold_logits(subset, held_out, settings, fractions)
        label_estimate = fit_log_temperature(logits, subset.labels[held_out], log_temperature)
        # The labels are no evidence about unlabelled classes.
        log_temperature += samples.labelled_class_fraction * (label_estimate - log_temperature)
    return float(np.exp(log_temperature))


def compute_out_of_fold_logits(
    samples: Samples, held_out: Mask, settings: PoolSettings, fractions: Floats | None = None
) -> Floats:
    """Return logits for the `held_out` rows of `samples`, each from a correction fitted without its stratified fold."""
    rows = np.flatnonzero(held_out)
    folds = np.full(len(samples), -1)
    folds[rows[samples.labels[rows].argsort(kind="stable")]] = np.arange(len(rows)) % FOLD_COUNT
    logits = samples.features[rows] @ samples.prototypes.T
    for fold in np.unique(folds[rows]):
        training = samples.select_rows(folds != fold)
        if can_fit_head(int(training.labelled.sum()), training.pool_size, training.class_count):
            correction = fit_correction(training, settings, fractions).correction
            in_fold = folds[rows] == fold
            logits[in_fold] = correction(logits[in_fold], samples.features[rows[in_fold]])
    return logits


def _match_confidence(samples: Samples, result: FitResult) -> float:
    """Return the log temperature at which the pool's mean confidence is the uncorrected one plus the expected gain."""
    features = samples.features[subsample_evenly(np.flatnonzero(~samples.labelled))]
    logits = features @ samples.prototypes.T
    corrected = result.correction(logits, features)
    # A changed label is a gain more often where neighbours agree.
    expected_gain = np.mean(corrected.argmax(axis=1) != logits.argmax(axis=1)) * result.agreement**2
    target = softmax(logits).max(axis=1).mean() + expected_gain

    def compute_error(log_temperature: float) -> float:
        return abs(float(softmax(corrected / np.exp(log_temperature)).max(axis=1).mean() - target))

    return float(scipy.optimize.minimize_scalar(compute_error, bounds=LOG_BOUNDS, options={"xatol": 0.01}).x)


def fit_log_temperature(logits: Floats, labels: Ints, prior_mean: float = 0.0) -> float:
    """Return the MAP log temperature of held-out `logits`, under a normal prior around `prior_mean`."""

    def compute_loss(log_temperature: float) -> float:
        log_probabilities = scipy.special.log_softmax(logits / np.exp(log_temperature), axis=1)
        penalty = ((log_temperature - prior_mean) / LOG_PRIOR_STD) ** 2 / 2
        return float(penalty - log_probabilities[np.arange(len(labels)), labels].sum())

    return float(scipy.optimize.minimize_scalar(compute_loss, bounds=LOG_BOUNDS, options={"xatol": 0.01}).x)

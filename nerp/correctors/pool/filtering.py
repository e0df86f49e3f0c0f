"""Find the samples of a pool to exclude: near-duplicates, and outliers that are unrelated to the classes."""

import numpy as np
import scipy

from nerp.correctors.pool.samples import MIN_POOL_SIZE, Samples
from nerp.correctors.pool.settings import PoolSettings
from nerp.utils.arrays import Floats, Mask, subsample_evenly

# Near-duplicates are within these fractions of the mean distance between two samples.
DUPLICATE_RADIUS = 0.08
BURST_RADIUS = 0.14  # for a sample with most of its neighbours that close, such as a video frame
# The statistics are clipped to the range that the logistic models were fitted on.
MAX_NOISE = 2.5  # of the top logit between neighbours
MAX_VARIANCE = 0.45  # of the features
MAX_POOL_VARIANCE = 0.4  # lower, since diverse images of the classes reach it too


def filter_samples(samples: Samples, settings: PoolSettings, *, is_related: bool = False) -> tuple[Samples, int, int]:
    """Return the remaining `samples`, the number of outliers and the number of near-duplicates.

    The pool is never excluded as a whole if it `is_related` to the classes.
    """
    outliers, duplicates = find_outliers_and_duplicates(samples, settings)
    remaining = samples.select_rows(~outliers & ~duplicates)
    if not is_related and estimate_unrelated_probability(remaining, settings) > 0.5:
        remaining = remaining.select_rows(remaining.labelled)
    duplicate_count = int(duplicates.sum())
    return remaining, len(samples) - len(remaining) - duplicate_count, duplicate_count


def find_outliers_and_duplicates(samples: Samples, settings: PoolSettings) -> tuple[Mask, Mask]:
    duplicates = np.zeros(len(samples), bool)
    if samples.pool_size <= MIN_POOL_SIZE:
        return duplicates, duplicates
    outliers = _find_outliers(samples, duplicates, settings)
    duplicates = _find_duplicates(samples, outliers)
    if duplicates.any():  # they may have dominated the reference set
        outliers = _find_outliers(samples, duplicates, settings)
    return outliers, duplicates & ~outliers


def estimate_unrelated_probability(samples: Samples, settings: PoolSettings) -> float:
    """Return the probability that the pool as a whole is unrelated to the classes."""
    if not samples.pool_size:
        return 0.0
    return float(scipy.special.expit(compute_pool_statistics(samples) @ settings.unrelated_pool_model))


def compute_sample_statistics(samples: Samples, duplicates: Mask) -> Floats:
    """Compare each sample's neighbourhood with those of the samples that match a prompt best. Return [N, 5].

    An outlier has a lower top logit and a smaller margin, is far from them, and increases the pool's variance.
    The absolute levels differ by backbone and dataset, so all statistics are relative to the pool.
    """
    # Labelled samples are the best reference, unless a tuned model favours them or their classes.
    reference = samples.labelled & ~samples.trained_on
    if not samples.label_counts.all() or reference.sum() <= MIN_POOL_SIZE:
        distinct_pool = ~samples.labelled & ~duplicates
        reference = distinct_pool if distinct_pool.any() else samples.labelled

    geometry = samples.geometry
    top_logits, second_logits = samples.top_logits
    noise = float((top_logits - geometry.graph @ top_logits).std()) + 1e-3
    levels = geometry.smooth_values(top_logits) * min(1, MAX_NOISE / noise)
    inliers = reference & (levels >= np.quantile(levels[reference], 0.7))
    centre = inliers.astype(np.float32) @ samples.features / inliers.sum()
    squared_distances = 1 - 2 * samples.features @ centre + centre @ centre
    logs = np.log(geometry.smooth_values(np.column_stack([top_logits - second_logits, squared_distances])).clip(1e-4))
    variance = np.clip(1 - geometry.mean @ geometry.mean, 1e-4, MAX_VARIANCE)
    constants = np.broadcast_to([np.log(variance), 1], (len(samples), 2))
    return np.column_stack([np.median(levels[inliers]) - levels, logs - np.median(logs[inliers], axis=0), constants])


def compute_pool_statistics(samples: Samples) -> Floats:
    """Return the logs of the standardized mean top logit, the class count and the features' variance, and a 1."""
    rows = subsample_evenly(np.flatnonzero(~samples.labelled))
    mean = samples.features[rows].mean(axis=0)
    variance = (1 - mean @ mean).clip(1e-6)
    margin = samples.top_logits[0, rows].mean() - (samples.prototypes @ mean).mean()
    z_score = margin / (np.sqrt(variance * samples.prototypes.var(axis=0).sum()) + 1e-6)
    statistics = np.array([z_score.clip(1e-3), min(samples.class_count, 100), min(variance, MAX_POOL_VARIANCE)])
    return np.append(np.log(statistics), 1)


def _find_outliers(samples: Samples, duplicates: Mask, settings: PoolSettings) -> Mask:
    """An outlier must also score higher than nearly all labelled samples."""
    probabilities = scipy.special.expit(compute_sample_statistics(samples, duplicates) @ settings.outlier_model)
    threshold = np.quantile(probabilities[samples.labelled], 0.98) if samples.labelled.any() else 0
    return ~samples.labelled & (probabilities > max(0.5, threshold))


def _find_duplicates(samples: Samples, outliers: Mask) -> Mask:
    """Find unlabelled samples that nearly equal a labelled or an earlier one; they would reinforce each other."""
    features = samples.features
    neighbours = samples.geometry.neighbours
    mean = (~outliers).astype(np.float32) @ features / (~outliers).sum()
    mean_distance = 1 - mean @ mean
    distances = np.column_stack([1 - np.einsum("nd,nd->n", features, features[rows]) for rows in neighbours.T])
    radii = np.where(np.median(distances, axis=1) <= BURST_RADIUS * mean_distance, BURST_RADIUS, DUPLICATE_RADIUS)
    has_precedence = samples.labelled[neighbours] | (neighbours < np.arange(len(samples))[:, None])
    return (has_precedence & (distances <= radii[:, None] * mean_distance + 1e-6)).any(axis=1) & ~samples.labelled

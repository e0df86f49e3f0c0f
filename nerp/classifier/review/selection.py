"""Sample selection for active learning and label error detection, on arrays."""

import numpy as np

from nerp.correctors.pool import temperature
from nerp.correctors.pool.geometry import Geometry
from nerp.correctors.pool.samples import Samples
from nerp.correctors.pool.settings import PoolSettings
from nerp.utils.arrays import Floats, Ints, Mask, normalize_rows, softmax

MAX_CANDIDATES = 4000  # the selection takes quadratic time and memory
WHITENING_REGULARIZATION = 0.03
KERNEL_WIDTH = 0.4
MIN_WEIGHT = 0.1  # of a confidently classified image, since a confident prediction can be incorrect


def select_samples_to_label(features: Floats, confidence: Floats, labelled: Mask, count: int) -> tuple[Ints, Ints]:
    """Select `count` rows of `features` by greedy coverage (MaxHerding), weighting each row by 1 - `confidence`.

    Return the rows, best first, and their cluster sizes: the number of unlabelled rows for which each is the nearest
    selected or `labelled` row.
    """
    points = features
    if len(features) > 1:
        geometry = Geometry.from_features(features)
        points = normalize_rows(geometry.coordinates * geometry.compute_whitening_scales(WHITENING_REGULARIZATION))
    kernel = np.exp((points @ points.T - 1) / KERNEL_WIDTH)
    weights = np.where(labelled, 0, MIN_WEIGHT + 1 - confidence).astype(np.float32)
    coverage = kernel[labelled].max(axis=0, initial=0)
    gains = np.where(labelled, -np.inf, weights @ (kernel - coverage[:, None]).clip(0))
    rows = []
    for _ in range(min(count, int((~labelled).sum()))):
        best = int(gains.argmax())
        rows.append(best)
        improved = np.flatnonzero(kernel[best] > coverage)
        old_gains = (kernel[improved] - coverage[improved, None]).clip(0)
        coverage[improved] = kernel[best, improved]
        new_gains = (kernel[improved] - coverage[improved, None]).clip(0)
        gains -= weights[improved] @ (old_gains - new_gains)
        gains[best] = -np.inf
    nearest = kernel[[*rows, *np.flatnonzero(labelled)]].argmax(axis=0)[~labelled]
    return np.array(rows, int), np.bincount(nearest, minlength=len(rows))[: len(rows)]


def predict_out_of_fold(features: Floats, labels: Ints, prototypes: Floats, settings: PoolSettings) -> Floats:
    """Return calibrated probabilities [N, C] for each row of `features`, from a pool head fitted without its fold."""
    samples = Samples.from_arrays(features, labels, prototypes)
    logits = temperature.compute_out_of_fold_logits(samples, samples.labelled, settings)
    return softmax(logits / np.exp(temperature.fit_log_temperature(logits, labels)))


def find_label_errors(probabilities: Floats, labels: Ints) -> Ints:
    """Return the rows whose most probable class differs from `labels`, sorted by the label's probability."""
    # The only image of a class is skipped: with it held out, every class that has images is more probable.
    rows = np.flatnonzero((probabilities.argmax(axis=1) != labels) & (np.bincount(labels)[labels] > 1))
    return rows[probabilities[rows, labels[rows]].argsort(kind="stable")]

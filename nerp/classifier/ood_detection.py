"""Out-of-distribution detection: score how far an image is from the training images, to flag unknown classes."""

from dataclasses import dataclass, replace

import numpy as np

from nerp.correctors.pool.filtering import filter_samples
from nerp.correctors.pool.samples import MIN_POOL_SIZE, Samples
from nerp.correctors.pool.settings import PoolSettings
from nerp.utils.arrays import Floats, Ints, Mask, make_row_slices, subsample_evenly

NEIGHBOUR_COUNT = 5
SAME_IMAGE_COSINE = 0.999  # an exemplar above this similarity is the image itself, and is ignored
MIN_CLASS_FRACTION = 0.2  # of the mean class size; a smaller class is not represented
MAX_REFERENCE_IMAGES = 2048
TOP_LOGIT_COLUMN = 2  # in the result of `compute_statistics`


@dataclass(frozen=True)
class UnknownDetector:
    exemplars: Floats  # [M, D]: the features of a subset of the training images
    spacings: Floats  # [M]: each exemplar's mean distance to its nearest neighbours
    prototypes: Floats  # [C, D]
    represented: Mask  # [C]: whether the class has enough training images
    mean: Floats  # [4]: of each statistic, over the reference sample of the training images
    std: Floats  # [4]
    weights: Floats  # [4]: of the statistics' z-scores
    reference_scores: Floats  # the scores of the reference sample

    @staticmethod
    def fit(samples: Samples, settings: PoolSettings) -> "UnknownDetector | None":
        """Fit on `samples` without the outliers and duplicates among them. Return None if too few remain."""
        if len(samples) >= MIN_POOL_SIZE:
            samples, _, _ = filter_samples(samples, settings)
        if len(samples) < MIN_POOL_SIZE:
            return None
        classes = np.where(samples.labelled, samples.labels, (samples.features @ samples.prototypes.T).argmax(axis=1))
        exemplars = samples.features[samples.select_exemplars(classes)]
        distances, _ = _find_nearest_exemplars(exemplars, exemplars)
        spacings = distances.mean(axis=1)
        class_sizes = np.bincount(classes, minlength=samples.class_count)
        represented = class_sizes >= MIN_CLASS_FRACTION * class_sizes.mean()

        reference = samples.features[subsample_evenly(np.arange(len(classes)), MAX_REFERENCE_IMAGES)]
        statistics, _ = compute_statistics(reference, exemplars, spacings, samples.prototypes)
        mean = statistics.mean(axis=0)
        std = statistics.std(axis=0) + 1e-3
        weights = np.array(settings.unknown_model[:-1])
        weights /= ((statistics - mean) / std @ weights).std() + 1e-3
        detector = UnknownDetector(
            exemplars, spacings, samples.prototypes, represented, mean, std, weights, np.empty(0)
        )
        return replace(detector, reference_scores=detector.compute_scores(reference))

    def compute_scores(self, features: Floats) -> Floats:
        """Return a z-score for each row of `features`. A higher score is more likely out of distribution."""
        statistics, top_classes = compute_statistics(features, self.exemplars, self.spacings, self.prototypes)
        z_scores = (statistics - self.mean) / self.std
        # An image of an unrepresented class is far from all exemplars, so only its top logit is informative.
        return np.where(self.represented[top_classes], z_scores @ self.weights, -z_scores[:, TOP_LOGIT_COLUMN])

    def compute_threshold(self, rate: float) -> float:
        """Return the score that the fraction `rate` of new in-distribution images exceeds."""
        return float(np.quantile(self.reference_scores, 1 - rate, method="weibull")) if rate else np.inf


def compute_statistics(
    features: Floats, exemplars: Floats, spacings: Floats, prototypes: Floats
) -> tuple[Floats, Ints]:
    """Return the statistics [N, 4] and the top class [N] of each row of `features`.

    The columns are the log distance to the nearest of `exemplars`, the log of the mean of `spacings` over the nearest
    exemplars, the top logit, and the top logit minus the mean logit.
    """
    distances, neighbours = _find_nearest_exemplars(features, exemplars)
    log_distance = np.log(distances.min(axis=1))
    log_spacing = np.log(spacings[neighbours].mean(axis=1))
    logits = features @ prototypes.T
    top_logit = logits.max(axis=1)
    statistics = np.column_stack([log_distance, log_spacing, top_logit, top_logit - logits.mean(axis=1)])
    return statistics, logits.argmax(axis=1)


def _find_nearest_exemplars(features: Floats, exemplars: Floats) -> tuple[Floats, Ints]:
    """Return the cosine distances from `features` to the nearest `exemplars`, and their indices; both [N, K]."""
    shape = (len(features), NEIGHBOUR_COUNT)
    distances = np.empty_like(features, np.float32, shape=shape)  # `empty_like` can be traced for export
    indices = np.empty_like(features, int, shape=shape)
    for rows in make_row_slices(len(features), len(exemplars)):
        cosines = features[rows] @ exemplars.T
        cosines[cosines > SAME_IMAGE_COSINE] = 0
        indices[rows] = cosines.argpartition(-NEIGHBOUR_COUNT, axis=1)[:, -NEIGHBOUR_COUNT:]
        distances[rows] = 1 - np.take_along_axis(cosines, indices[rows], axis=1)
    return distances, indices

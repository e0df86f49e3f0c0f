"""A fitted pool head: the out-of-sample extension of EM, applied to each image independently."""

from dataclasses import dataclass

import numpy as np

from nerp.correctors.pool.geometry import NEIGHBOUR_COUNT, find_neighbours
from nerp.utils.arrays import Floats, make_row_slices, normalize_rows, softmax

SAME_IMAGE_DISTANCE = 0.2  # relative to `median_distance`
MAX_Z_SCORE = 3.5  # of an image's top logit, at which the pool's terms are halved


@dataclass(frozen=True)
class Correction:
    """Model directories of format 3 store these fields by name."""

    logit_factor: float  # converts the model's logits to `LOGIT_SCALE`, times the prompts' weight
    # From the labels: a linear classifier.
    coefficients: Floats  # [C, D]; [0, D] without labels
    intercepts: Floats  # [C]
    # From the pool: the class means and the exemplars.
    centre: Floats  # [D]
    components: Floats  # [D, R]
    whitening_scales: Floats  # [R]
    graph_scales: Floats  # [R]
    directions: Floats  # [C, R]
    offsets: Floats  # [C]
    exemplars: Floats  # [M, D]
    exemplar_points: Floats  # [M, R], in the space of the neighbour graph
    exemplar_probabilities: Floats  # [M, C]
    neighbour_weight: float
    median_distance: float  # between an exemplar and its nearest neighbour
    max_distance: float  # the relative distance at which the pool's terms are halved
    top_logit_mean: float
    top_logit_std: float

    weight: float  # of the corrected probabilities in their mixture with the uncorrected ones
    temperature: float = 1.0

    def __call__(self, logits: Floats, features: Floats) -> Floats:
        """Return corrected logits for a model's `logits` [N, C] and `features` [N, D]."""
        corrected = self.logit_factor * logits
        for rows in make_row_slices(len(logits), max(len(self.exemplars), NEIGHBOUR_COUNT * len(self.offsets))):
            probabilities = self._compute_probabilities(corrected[rows], features[rows])
            # In a mixture of probabilities, a confident uncorrected prediction is hard to overturn.
            mixture = self.weight * probabilities + (1 - self.weight) * softmax(corrected[rows])
            corrected[rows] = np.log(mixture + 1e-30)
        return corrected / np.float32(self.temperature)

    def _compute_probabilities(self, logits: Floats, features: Floats) -> Floats:
        z_scores = (logits.max(axis=1, keepdims=True) - self.top_logit_mean) / self.top_logit_std
        if len(self.coefficients):
            logits = logits + features @ self.coefficients.T + self.intercepts
        cosines = features @ self.exemplars.T
        distances = (1 - cosines.max(axis=1, keepdims=True)).clip(0) / self.median_distance
        # The pool is no evidence about an image outside its distribution, such as one of a class that it omits.
        pool_weights = _compute_falloff(distances / self.max_distance) * _compute_falloff(z_scores / MAX_Z_SCORE)
        inductive = softmax(logits + pool_weights * self._compute_pool_terms(features))
        # An image of the pool keeps its estimate from EM, which excludes its own contribution to the class means.
        is_exemplar = _compute_falloff(distances / SAME_IMAGE_DISTANCE)
        return inductive + is_exemplar * (self.exemplar_probabilities[cosines.argmax(axis=1)] - inductive)

    def _compute_pool_terms(self, features: Floats) -> Floats:
        coordinates = (features - self.centre) @ self.components
        mean_scores = normalize_rows(coordinates * self.whitening_scales) @ self.directions.T
        similarities = normalize_rows(coordinates * self.graph_scales) @ self.exemplar_points.T
        neighbours, weights = find_neighbours(similarities, min(NEIGHBOUR_COUNT, len(self.exemplars)))
        votes = (weights[:, :, None] * self.exemplar_probabilities[neighbours]).sum(axis=1)
        return mean_scores + self.neighbour_weight * votes - self.offsets


def _compute_falloff(ratios: Floats) -> Floats:
    """Return a weight that is 1 at a ratio of 0, a half at ±1, and nearly 0 from ±2."""
    return 1 / (1 + ratios.clip(-100, 100) ** 8)

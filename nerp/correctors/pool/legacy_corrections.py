"""Apply the pool heads of model directories of formats 1 and 2. The field names are the stored names."""

from dataclasses import dataclass

import numpy as np

from nerp.utils.arrays import Floats, Ints, make_row_slices, normalize_rows, rerank_columns


@dataclass(frozen=True)
class Format1Correction:
    prior: Floats
    centre: Floats
    whitening: Floats
    directions: Floats
    strangeness: Floats  # near 1 for a class that was absent from the pool
    emphasis: Floats  # the additional weight of the similarity among the labelled classes

    def __call__(self, logits: Floats, features: Floats) -> Floats:
        similarity = normalize_rows(features @ self.whitening - self.centre @ self.whitening) @ self.directions.T
        similarity += self.strangeness * similarity.max(axis=1, keepdims=True)
        logits = logits + similarity - self.prior
        labelled = np.flatnonzero(self.emphasis)
        rerank_columns(logits, labelled, logits[:, labelled] + self.emphasis[labelled] * similarity[:, labelled])
        return logits


@dataclass(frozen=True)
class Format2Correction:
    logit_factor: float
    prompt_weight: float
    offsets: Floats  # [C]
    centre: Floats  # [D]
    whitening: Floats  # [D, R]
    directions: Floats  # [C, R]
    labelled_centre: Floats  # [D]
    coefficients: Floats  # [C, D]; [0, D] without labels
    absent_weight: Floats  # [C]: the fraction of the top similarity added to a class that was absent from the pool
    exemplars: Floats  # [M, D]
    exemplar_classes: Ints
    exemplar_votes: Floats
    usual_distance: float  # the median distance between an exemplar and its nearest neighbour
    usual_top: float  # the mean top logit
    # The correction's weight decreases from `most` to `least` for an out-of-distribution image.
    max_distance: float
    max_top_difference: float
    most: float
    least: float
    temperature: float

    def __call__(self, logits: Floats, features: Floats) -> Floats:
        corrected = self.logit_factor * logits
        for rows in make_row_slices(len(logits), len(self.exemplars)):
            corrected[rows] = self._correct_logits(corrected[rows], features[rows])
        return corrected / np.float32(self.temperature)

    def _correct_logits(self, logits: Floats, features: Floats) -> Floats:
        similarity = normalize_rows((features - self.centre) @ self.whitening) @ self.directions.T
        if len(self.coefficients):
            similarity += (features - self.labelled_centre) @ self.coefficients.T
        corrected = self.prompt_weight * logits + similarity - self.offsets
        corrected += self.absent_weight * similarity.max(axis=1, keepdims=True)

        cosines = features @ self.exemplars.T
        rows = np.arange(len(features))
        nearest = cosines.argmax(axis=1)
        distance = (1 - cosines[rows, nearest]).clip(0) / self.usual_distance
        corrected[rows, self.exemplar_classes[nearest]] += self.exemplar_votes[nearest] * np.exp(-distance)

        top_difference = (logits.max(axis=1) - self.usual_top) / self.max_top_difference
        falloff = 1 / (1 + (distance / self.max_distance) ** 4 + top_difference**4)
        return logits + (self.least + (self.most - self.least) * falloff)[:, None] * (corrected - logits)

"""The labelled and unlabelled samples that a pool head is fitted on, with the values derived from them once."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nerp.correctors.pool.candidates import AllClasses, select_candidates
from nerp.correctors.pool.geometry import Geometry
from nerp.utils.arrays import UNLABELLED, Floats, Ints, Mask, make_row_slices, rank_in_group

LOGIT_SCALE = 100.0  # CLIP's. The head's weights are relative to it, whatever the model's own scale
MIN_POOL_SIZE = 10
MAX_EXEMPLARS = 2048


@dataclass(frozen=True)
class Samples:
    features: Floats  # [N, D]
    labels: Ints  # `UNLABELLED` for the pool
    trained_on: Mask  # whether the prompts were tuned on the sample
    prototypes: Floats  # [C, D], times `LOGIT_SCALE`

    @staticmethod
    def from_arrays(features: Floats, labels: Ints, prototypes: Floats, trained_on: Mask | None = None) -> "Samples":
        return Samples(
            features.astype(np.float32, copy=False),
            labels,
            np.zeros(len(labels), bool) if trained_on is None else trained_on,
            LOGIT_SCALE * prototypes.astype(np.float32),
        )

    def __len__(self) -> int:
        return len(self.labels)

    def select_rows(self, mask: Mask) -> "Samples":
        if mask.all():  # keeps the cached properties
            return self
        return Samples(self.features[mask], self.labels[mask], self.trained_on[mask], self.prototypes)

    def select_exemplars(self, classes: Ints) -> Ints:
        """Return at most `MAX_EXEMPLARS` rows, stratified by the samples' `classes`."""
        order = classes.argsort(kind="stable")
        return np.sort(order[np.lexsort((order, rank_in_group(classes[order])))[:MAX_EXEMPLARS]])

    @property
    def class_count(self) -> int:
        return len(self.prototypes)

    @cached_property
    def labelled(self) -> Mask:
        return self.labels != UNLABELLED

    @cached_property
    def pool_size(self) -> int:
        return int((~self.labelled).sum())

    @cached_property
    def label_counts(self) -> Ints:
        return np.bincount(self.labels[self.labelled], minlength=self.class_count)

    @property
    def labelled_class_fraction(self) -> float:
        return float((self.label_counts > 0).mean())

    @cached_property
    def geometry(self) -> Geometry:
        return Geometry.from_features(self.features)

    @cached_property
    def candidates(self) -> AllClasses:
        return select_candidates(self.features, self.prototypes / LOGIT_SCALE, self.labels)

    @cached_property
    def logits(self) -> Floats:
        """The uncorrected logits of each sample's candidates, [N, K]."""
        return self.candidates.compute_products(self.features, self.prototypes)

    @cached_property
    def top_logits(self) -> Floats:
        """Each sample's highest and second highest logit, [2, N]."""
        chunks = (self.features[rows] @ self.prototypes.T for rows in make_row_slices(len(self), self.class_count))
        return np.concatenate([np.partition(logits, -2)[:, :-3:-1] for logits in chunks]).T

    def find_top_classes(self, scores: Floats) -> Ints:
        """Return the class of the highest of each sample's `scores` [N, K]."""
        return np.broadcast_to(self.candidates.classes, scores.shape)[np.arange(len(self)), scores.argmax(axis=1)]


def compute_shrinkage(pool_size: int, class_count: int) -> float:
    """Return the weight of a pool: 0 up to 10 samples or half a sample per class, and 1 from 70 and two per class."""
    return float(np.clip(min((pool_size - MIN_POOL_SIZE) / 60, (pool_size / class_count - 0.5) / 1.5), 0, 1))


def can_fit_head(label_count: int, pool_size: int, class_count: int) -> bool:
    return class_count > 1 and (label_count > 1 or compute_shrinkage(pool_size, class_count) > 0)

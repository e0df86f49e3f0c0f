"""From features to logits, in batches whose memory is bounded for any number of images and classes."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from nerp.features import Features
from nerp.utils.arrays import Floats, Ints, make_row_slices


@dataclass(frozen=True)
class ModelOutput:
    """The output of the uncorrected model for a batch of images."""

    logits: Floats  # [N, C]
    blended: Floats  # [N, C]: the mean of those logits and zero-shot CLIP's
    embeddings: Floats  # [N, D]: see `LogitHead.compute_embeddings`

    def compute_margins(self, original: Ints, labels: Ints) -> Floats:
        """Return the logit of each `original` label minus that of the corrected one in `labels`."""
        rows = np.arange(len(labels))
        return self.logits[rows, original] - self.logits[rows, labels]


@dataclass(frozen=True)
class LogitHead:
    """A model's classification head over the C classes of one scope."""

    scale: float
    tuned: Floats  # the class features, [C, D]
    shares: Floats  # the weight of each image feature, for a model that has several for each image
    zero_shot: Floats | None = None  # zero-shot CLIP's class features, or None if there is nothing to blend with
    start: int = 0  # the dataset's label of the first class
    seen: bool = False  # whether the model was tuned on all these classes
    changes_images: bool = False  # whether tuning changed the image tower

    def __len__(self) -> int:
        return len(self.tuned)

    def __call__(self, features: Features) -> ModelOutput:
        embeddings = self.compute_embeddings(features)
        if features.logits is None:
            logits = self.scale * self.mix_features(features.gather(features.tuned)) @ self.tuned.T
        else:
            logits = features.logits[features.rows, self.columns]
        if self.zero_shot is None:
            return ModelOutput(logits, logits, embeddings)
        zero_shot = self.scale * features.gather(features.frozen) @ self.zero_shot.T
        return ModelOutput(logits, (logits + zero_shot) / 2, embeddings)

    def iter_batches(self, features: Features) -> Iterator[tuple[slice, ModelOutput]]:
        for rows in make_row_slices(len(features), max(self.tuned.shape)):
            yield rows, self(features.take(rows))

    def mean_logits(self, features: Features, *, blended: bool = False) -> Floats:
        """Return each class's mean logit [C] over `features`."""
        total = np.zeros(len(self))
        for _, output in self.iter_batches(features):
            total += (output.blended if blended else output.logits).sum(axis=0, dtype=float)
        return (total / max(1, len(features))).astype(np.float32)

    def mix_features(self, features: Floats) -> Floats:
        """Average each image's `features` with the weights `shares`, which averages their logits likewise."""
        if len(self.shares) == 1:
            return features
        return self.shares @ features.reshape(len(features), len(self.shares), self.tuned.shape[1])

    @property
    def columns(self) -> slice:
        return slice(self.start, self.start + len(self))

    @property
    def is_blended(self) -> bool:
        """Whether embeddings include zero-shot CLIP. On its training classes, the tuned model is better alone."""
        return self.zero_shot is not None and not self.seen

    def compute_embeddings(self, features: Features) -> Floats:
        """Return vectors for `features` such that `scale * vectors @ prototypes.T` are logits; see `is_blended`."""
        tuned = self.mix_features(features.gather(features.tuned))
        if self.is_blended and self.changes_images:
            return _stack_features(tuned, features.gather(features.frozen))
        return tuned

    @property
    def prototypes(self) -> Floats:
        if self.zero_shot is None or self.seen:
            return self.tuned
        if self.changes_images:
            return _stack_features(self.tuned, self.zero_shot)
        return (self.tuned + self.zero_shot) / 2


def _stack_features(tuned: Floats, frozen: Floats) -> Floats:
    """Concatenate `tuned` and `frozen`, scaled so that a dot product of two results is the mean of their two."""
    return np.hstack([tuned, frozen]) * np.float32(0.5**0.5)

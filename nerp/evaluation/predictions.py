"""The labels that a model and its correctors predict for a set of images."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nerp.correctors.base import Corrector
from nerp.features import Features
from nerp.logit_head import LogitHead
from nerp.utils.arrays import Floats, Ints


@dataclass(frozen=True)
class Predictions:
    """The predictions of R correctors for N images. Labels are indices into the head's classes."""

    original: Ints  # the uncorrected model's labels, [N]
    labels: Ints  # each corrector's labels, [R, N]
    margins: Floats  # the uncorrected logit of the original label minus that of each corrector's label, [R, N]
    logit_sums: Floats  # each class's sum of logits, of squared logits, and of zero-shot logits, [3, C]

    @staticmethod
    def from_features(head: LogitHead, features: Features, correctors: Sequence[Corrector]) -> "Predictions":
        original = np.empty(len(features), np.int32)
        labels = np.empty((len(correctors), len(features)), np.int32)
        margins = np.empty(labels.shape, np.float32)
        logit_sums = np.zeros((3, len(head)))
        for rows, output in head.iter_batches(features):
            original[rows] = output.logits.argmax(axis=1)
            batch_sums = output.logits.sum(axis=0)
            logit_sums[0] += batch_sums
            logit_sums[1] += np.einsum("nc,nc->c", output.logits, output.logits)
            logit_sums[2] += 2 * output.blended.sum(axis=0) - batch_sums  # blended = (tuned + zero-shot) / 2
            for index, corrector in enumerate(correctors):
                labels[index, rows] = corrector.predict(output).labels
                margins[index, rows] = output.compute_margins(original[rows], labels[index, rows])
        return Predictions(original, labels, margins, logit_sums)

    @staticmethod
    def concatenate(chunks: Sequence["Predictions"]) -> "Predictions":
        return Predictions(
            original=np.concatenate([chunk.original for chunk in chunks]),
            labels=np.concatenate([chunk.labels for chunk in chunks], axis=1),
            margins=np.concatenate([chunk.margins for chunk in chunks], axis=1),
            logit_sums=np.sum([chunk.logit_sums for chunk in chunks], axis=0),
        )

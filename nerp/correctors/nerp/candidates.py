"""Every flip that is possible on the calibration images under some thresholds, with its win and its loss."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import scipy

from nerp.correctors.nerp.edges import NeighbourTable
from nerp.utils import validation
from nerp.utils.arrays import Floats, Ints, Mask, rank_in_group, softmax

DELTAS = np.array([0.25, 0.5, 0.75, 1.0, 1.5, 2.0, 2.5, 3.0, 4.0, 5.0, 6.0, 8.0])
CONFUSIONS_PER_CLASS = 5
SHARPENING_EXPONENT = 3
STUDENT_WEIGHT = 0.2  # the weight of the uncorrected model's probabilities in a pseudo-label


@dataclass(frozen=True)
class CalibrationBatch:
    logits: Floats
    targets: Ints | Floats  # hard labels [N], or soft labels [N, C]
    weights: Floats

    def get_weighted_probabilities(self, rows: Ints, classes: Ints) -> Floats:
        """Return the weighted probability that image `rows[k]` belongs to class `classes[k]`."""
        probabilities = self.targets[rows] == classes if self.targets.ndim == 1 else self.targets[rows, classes]
        return self.weights[rows] * probabilities


def make_pseudo_labels(probabilities: Floats, logits: Floats) -> Floats:
    """Sharpen a teacher's `probabilities`, and mix them with the softmax of the uncorrected model's `logits`.

    Where both are inaccurate, the teacher alone would lose the classes that the model predicts correctly.
    """
    sharpened = probabilities**SHARPENING_EXPONENT
    return (1 - STUDENT_WEIGHT) * sharpened / sharpened.sum(axis=1, keepdims=True) + STUDENT_WEIGHT * softmax(logits)


def find_missing_pairs(batches: Iterable[CalibrationBatch], class_count: int, pairs: Ints) -> Ints:
    """Return each predicted class's most frequent confusions in `batches` that are not in `pairs`, as pairs [P, 2].

    An error with a smaller margin has a higher weight, since a smaller δ corrects it.
    """
    confusions = scipy.sparse.csr_array((class_count, class_count))
    for batch in batches:
        top_classes, top_logits = validation.find_top_classes(batch.logits)
        labels = batch.targets.astype(int) if batch.targets.ndim == 1 else batch.targets.argmax(axis=1)
        slack = (DELTAS[-1] - top_logits + batch.logits[np.arange(len(labels)), labels]).clip(0)
        weights = slack * (top_classes != labels)
        confusions += scipy.sparse.csr_array((weights, (top_classes, labels)), shape=confusions.shape)
    cells = confusions.tocoo()
    edges = np.column_stack(cells.coords)[np.lexsort((-cells.data, cells.row))]
    frequent_edges = edges[rank_in_group(edges[:, 0]) < CONFUSIONS_PER_CLASS]
    missing_ids = np.setdiff1d(_encode_pairs(frequent_edges, class_count), _encode_pairs(pairs, class_count))
    return np.column_stack(np.divmod(missing_ids, class_count))


def _encode_pairs(pairs: Ints, class_count: int) -> Ints:
    """Return one integer for each of `pairs` that is independent of the pair's direction."""
    return pairs.min(axis=1) * class_count + pairs.max(axis=1)


@dataclass(frozen=True)
class CandidateFlips:
    """One entry for each image and each edge from its top class, sorted by image and then by margin."""

    image_count: int
    has_soft_labels: bool  # whether more than half of the images have soft labels
    image: Ints
    edge: Ints
    margin: Floats
    delta_index: Ints  # the index of the smallest of `DELTAS` that allows the flip
    win: Floats
    loss: Floats

    @staticmethod
    def from_batches(batches: Iterable[CalibrationBatch], class_count: int, pairs: Ints) -> "CandidateFlips":
        max_deltas = np.full(pairs.size, DELTAS[-1])
        table = NeighbourTable.from_pairs(class_count, pairs, max_deltas, np.ones(pairs.size, dtype=bool))
        image_count = 0
        labelled_count = 0
        empty_ints = np.empty(0, np.int64)
        empty_floats = np.empty(0)
        chunks: list[tuple[Ints, Ints, Floats, Floats, Floats]] = [
            (empty_ints, empty_ints, empty_floats, empty_floats, empty_floats)
        ]
        for batch in batches:
            top_classes, top_logits = validation.find_top_classes(batch.logits)
            margins = table.compute_margins(batch.logits, top_classes, top_logits)
            rows, columns = np.nonzero(margins <= table.deltas[top_classes])
            sources = top_classes[rows]
            win = batch.get_weighted_probabilities(rows, table.classes[sources, columns])
            loss = batch.get_weighted_probabilities(rows, sources)
            chunks.append((image_count + rows, table.edges[sources, columns], margins[rows, columns], win, loss))
            image_count += len(top_classes)
            if batch.targets.ndim == 1:
                labelled_count += len(top_classes)

        image, edge, margin, win, loss = map(np.concatenate, zip(*chunks, strict=True))
        order = np.argsort(image * 2 * DELTAS[-1] + margin, kind="stable")
        margin = margin[order]
        return CandidateFlips(
            image_count=image_count,
            has_soft_labels=labelled_count < image_count / 2,
            image=image[order],
            edge=edge[order],
            margin=margin,
            delta_index=DELTAS.searchsorted(margin),
            win=win[order],
            loss=loss[order],
        )

    def select_flips(self, allowed: Mask) -> Ints:
        """Return the index of each image's `allowed` flip with the smallest margin."""
        indices = np.flatnonzero(allowed)
        return indices[np.diff(self.image[indices], prepend=-1) > 0]

    def count_outcomes(self, applied: Ints, edge_count: int) -> tuple[Floats, Floats]:
        """Return the wins and the losses of the `applied` flips, each of shape [edge_count]."""
        edges = self.edge[applied]
        wins = np.bincount(edges, self.win[applied], edge_count)
        losses = np.bincount(edges, self.loss[applied], edge_count)
        return wins.astype(float), losses.astype(float)

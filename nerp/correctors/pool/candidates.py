"""Each sample's candidate classes: all of them, or its top few if [samples, classes] is too large (truncated EM)."""

from dataclasses import dataclass

import numpy as np
import scipy

from nerp.utils.arrays import UNLABELLED, Floats, Ints, make_row_slices, normalize_rows

MAX_DENSE_SIZE = 1 << 22
TOP_CLASS_COUNT = 16


@dataclass(frozen=True)
class AllClasses:
    """`values` are [N, K], with one column for each of a sample's K candidates."""

    class_count: int
    classes: Ints  # broadcasts to [N, K]

    def to_matrix(self, values: Floats) -> "Floats | scipy.sparse.csr_array":
        """Return `values` as [N, C]."""
        return values

    def sum_by_class(self, values: Floats) -> Floats:
        return values.sum(axis=0)

    def compute_products(self, points: Floats, vectors: Floats) -> Floats:
        """Return the dot products of each of `points` [N, R] with the `vectors` [C, R] of its candidates."""
        return points @ vectors.T

    def propagate_values(self, graph: "scipy.sparse.csr_array", values: Floats) -> Floats:
        """Return the neighbours' weighted mean of `values` for each candidate."""
        return graph @ values


class TopClasses(AllClasses):
    def to_matrix(self, values: Floats) -> "scipy.sparse.csr_array":
        row_starts = np.arange(len(values) + 1) * values.shape[1]
        shape = len(values), self.class_count
        return scipy.sparse.csr_array((values.ravel(), self.classes.ravel(), row_starts), shape=shape)

    def sum_by_class(self, values: Floats) -> Floats:
        return np.bincount(self.classes.ravel(), values.ravel(), self.class_count).astype(np.float32)

    def compute_products(self, points: Floats, vectors: Floats) -> Floats:
        chunks = make_row_slices(len(points), 16 * TOP_CLASS_COUNT * points.shape[1])  # each fits in the CPU cache
        return np.concatenate([(vectors[self.classes[rows]] @ points[rows, :, None])[..., 0] for rows in chunks])

    def propagate_values(self, graph: "scipy.sparse.csr_array", values: Floats) -> Floats:
        matrix = self.to_matrix(values)
        propagated = np.empty_like(values)
        for rows in make_row_slices(len(values), 1024):
            means = graph[rows] @ matrix
            propagated[rows] = means[np.arange(means.shape[0])[:, None], self.classes[rows]].toarray()
        return propagated


def select_candidates(features: Floats, prototypes: Floats, labels: Ints) -> AllClasses:
    """Rank classes by their centred logit, so that a bias excludes none. A sample's label is always a candidate."""
    class_count = len(prototypes)
    if len(features) * class_count <= MAX_DENSE_SIZE or class_count <= 2 * TOP_CLASS_COUNT:
        return AllClasses(class_count, np.arange(class_count))
    mean = features.mean(axis=0)
    labelled = labels != UNLABELLED
    class_sums = np.zeros_like(prototypes)
    np.add.at(class_sums, labels[labelled], features[labelled] - mean)
    # If the prompts are uninformative, only the labelled class means can rank the classes.
    vectors = prototypes + 0.2 * normalize_rows(class_sums)
    top_classes = np.empty((len(features), TOP_CLASS_COUNT), np.int32)
    for rows in make_row_slices(len(features), class_count):
        logits = (features[rows] - mean) @ vectors.T
        logits[labelled[rows], labels[rows][labelled[rows]]] = np.inf
        top_classes[rows] = logits.argpartition(-TOP_CLASS_COUNT, axis=1)[:, -TOP_CLASS_COUNT:]
    return TopClasses(class_count, top_classes)

"""PCA whitening and the k-nearest-neighbour graph of a set of features. Neither uses labels or prompts."""

import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy
from threadpoolctl import threadpool_limits

from nerp.utils.arrays import Floats, Ints, make_row_slices, normalize_rows, softmax

COMPONENT_COUNT = 192
NEIGHBOUR_COUNT = 8
BLOCK_SIZE = 2048  # neighbours are searched within blocks of this size, so that the time is linear

_thread_limit_lock = threading.Lock()  # the BLAS thread limit is process-wide


@dataclass(frozen=True)
class Geometry:
    mean: Floats  # [D]
    components: Floats  # [D, R]
    variance_ratios: Floats  # [R]
    coordinates: Floats  # [N, R]
    neighbours: Ints  # [N, NEIGHBOUR_COUNT]
    graph: "scipy.sparse.csr_array"  # [N, N]: symmetrized, then row-normalized

    @staticmethod
    def from_features(features: Floats) -> "Geometry":
        """`features` must have at least two rows."""
        mean = features.mean(axis=0, dtype=float).astype(np.float32)
        variance_ratios, components = _fit_pca(features, mean)
        coordinates = features @ components - mean @ components
        points = normalize_rows(coordinates * compute_graph_scales(variance_ratios))
        return Geometry(mean, components, variance_ratios, coordinates, *_build_graph(points))

    def compute_whitening_scales(self, regularization: float = 0.004) -> Floats:
        """Return a factor for each component. Those with a variance ratio below `regularization` are whitened less."""
        return (self.variance_ratios + regularization) ** -0.55

    def smooth_values(self, values: Floats) -> Floats:
        """Propagate the samples' `values` over the graph (label spreading)."""
        smoothed = values
        for _ in range(3):
            smoothed = 0.25 * values + 0.75 * (self.graph @ smoothed)
        return smoothed


def compute_graph_scales(variance_ratios: Floats) -> Floats:
    """Whiten only partly: full whitening would select neighbours that share only noise."""
    return (variance_ratios + 0.02) ** -0.35


def find_neighbours(similarities: Floats, count: int) -> tuple[Ints, Floats]:
    """Return the columns of the `count` highest `similarities` in each row, and their weights, which sum to 1."""
    columns = similarities.argpartition(-count, axis=1)[:, -count:]
    return columns, softmax(3 * np.take_along_axis(similarities, columns, axis=1))


def _fit_pca(features: Floats, mean: Floats) -> tuple[Floats, Floats]:
    """Return the explained variance ratios [R] and the components [D, R]."""
    components: Floats
    if len(features) < features.shape[1]:  # the Gram matrix is the smaller one
        centred = features - mean
        variances, vectors = _decompose_symmetric(centred @ centred.T)
        components = centred.T @ vectors / np.sqrt(variances.clip(1e-4))
    else:
        chunks = (features[rows] - mean for rows in make_row_slices(*features.shape))
        variances, components = _decompose_symmetric(sum(chunk.T @ chunk for chunk in chunks))
    ratios = variances.clip(0) / max(variances.sum(), 1e-12)
    largest = slice(-min(COMPONENT_COUNT, len(features) - 1), None)
    return ratios[largest], np.ascontiguousarray(components[:, largest])


def _decompose_symmetric(matrix: Any) -> tuple[Floats, Floats]:
    """NumPy's `eigh` would compute in fp64. More threads gain nothing, and are many times slower on a busy core."""
    eigh = scipy.linalg.eigh  # loads SciPy's BLAS, so that the limit applies to it
    with _thread_limit_lock, threadpool_limits(1, "blas"):
        return eigh(matrix, driver="evd")


def _build_graph(points: Floats) -> tuple[Ints, "scipy.sparse.csr_array"]:
    count = min(NEIGHBOUR_COUNT, len(points) - 1)
    neighbours = np.empty((len(points), count), np.int32)
    weights = np.empty((len(points), count), np.float32)
    for block in _iter_blocks(points, np.arange(len(points))):
        similarities = points[block] @ points[block].T
        np.fill_diagonal(similarities, -2)
        columns, weights[block] = find_neighbours(similarities, count)
        neighbours[block] = block[columns]
    row_starts = np.arange(len(points) + 1) * count
    directed = scipy.sparse.csr_array((weights.ravel(), neighbours.ravel(), row_starts), (len(points), len(points)))
    symmetric = directed + directed.T
    return neighbours, scipy.sparse.csr_array(symmetric / symmetric.sum(axis=1)[:, None], dtype=np.float32)


def _iter_blocks(points: Floats, rows: Ints) -> Iterator[Ints]:
    """Yield the leaves of a k-d tree over `rows`, so that most neighbours share a block."""
    if len(rows) <= BLOCK_SIZE:
        yield rows
        return
    axis = points[rows[:: len(rows) // BLOCK_SIZE]].var(axis=0).argmax()
    for child_rows in np.array_split(rows[points[rows, axis].argsort(kind="stable")], 2):
        yield from _iter_blocks(points, child_rows)

"""A graph's directed edges, as a padded adjacency table for vectorized lookup by class.

Pair p = (i, j) defines two edges: edge 2p goes from i to j, and edge 2p + 1 from j to i.
"""

from dataclasses import dataclass

import numpy as np

from nerp.utils.arrays import Floats, Ints, Mask, rank_in_group


@dataclass(frozen=True)
class NeighbourTable:
    """The target classes, edge indices and maximum margins of each class's flips; each is [C, K]."""

    classes: Ints
    edges: Ints
    deltas: Floats  # padded with NaN for a class that has fewer than K neighbours

    @staticmethod
    def from_pairs(class_count: int, pairs: Ints, deltas: Floats, allowed: Mask) -> "NeighbourTable":
        """Build the table from the `allowed` edges of `pairs`. `deltas` and `allowed` have one value per edge."""
        sources, targets = get_endpoints(pairs)
        edges = np.flatnonzero(allowed & (sources != targets))
        edges = edges[np.argsort(sources[edges] * class_count + targets[edges], kind="stable")]
        rows = sources[edges]
        columns = rank_in_group(rows)
        shape = (class_count, columns.max(initial=0) + 1)
        table = NeighbourTable(np.zeros(shape, np.int64), np.zeros(shape, np.int64), np.full(shape, np.nan))
        table.classes[rows, columns] = targets[edges]
        table.edges[rows, columns] = edges
        table.deltas[rows, columns] = deltas[edges]
        return table

    def compute_margins(self, logits: Floats, top_classes: Ints, top_logits: Floats) -> Floats:
        """Return `top_logits` minus the `logits` of the neighbours of `top_classes`, [N, K]."""
        flat_indices = self.classes.take(top_classes, axis=0)
        flat_indices += np.arange(0, logits.size, logits.shape[1])[:, None]
        return top_logits[:, None] - logits.ravel().take(flat_indices)


def get_endpoints(pairs: Ints) -> tuple[Ints, Ints]:
    """Return the source class and the target class of each directed edge of `pairs`."""
    return pairs.ravel(), pairs[:, ::-1].ravel()


def compute_prior_gaps(prior: Floats, pairs: Ints) -> Floats:
    """Return Σ(i,j) = `prior[i]` − `prior[j]` for each directed edge of `pairs`."""
    sources, targets = get_endpoints(pairs)
    return prior[sources] - prior[targets]

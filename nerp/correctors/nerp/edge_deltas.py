"""Select a δ for each edge by coordinate ascent, and cross-validate the selection."""

from collections.abc import Callable
from math import inf, prod

import numpy as np

from nerp.correctors.nerp.candidates import DELTAS, CandidateFlips
from nerp.utils.arrays import Floats, Ints, rank_in_group

DELTA_CHOICES = np.append(-inf, DELTAS)
SWEEP_COUNT = 2


class EdgeSearch:
    """Block coordinate ascent over the per-edge deltas.

    An edge keeps its default δ unless another δ, or disabling it, gains more than `compute_min_gain(variance)`.
    The edges from one class compete for its images, so each is updated with the others fixed. A block contains one
    edge from every class and is updated in one step, since an image has at most one candidate in it.
    """

    def __init__(
        self,
        flips: CandidateFlips,
        default_deltas: Floats,
        sources: Ints,
        compute_min_gain: Callable[[Floats], Floats | float],
    ) -> None:
        self.flips = flips
        self.default_deltas = default_deltas
        self.compute_min_gain = compute_min_gain
        block_indices = _assign_blocks(flips, sources)[flips.edge]
        order = block_indices.astype(np.uint16).argsort(kind="stable")
        boundaries = np.flatnonzero(np.diff(block_indices[order])) + 1
        self.blocks = [_Block(flips, rows) for rows in np.split(order, boundaries)]

    def optimize_deltas(self, weights: Floats | None = None) -> Floats:
        """Return the δ of each edge. `weights` has one value for each image, and 0 excludes the image."""
        deltas = self.default_deltas.copy()
        weights = np.ones(self.flips.image_count) if weights is None else weights
        for _ in range(SWEEP_COUNT):
            best_flips = _BestFlips(self.flips.image_count)
            best_in_later_blocks = [best_flips.update(block, deltas) for block in reversed(self.blocks)][::-1]
            best_flips = _BestFlips(self.flips.image_count)
            for block, (later_margin, later_gain) in zip(self.blocks, best_in_later_blocks, strict=True):
                earlier_margin, earlier_gain = best_flips.get_margins_and_gains(block)
                competing_gain = np.where(later_margin < earlier_margin, later_gain, earlier_gain)
                is_nearest = block.margin < np.minimum(earlier_margin, later_margin)
                marginal_gains = (block.gain - competing_gain) * is_nearest * weights[block.image]
                deltas[block.edges] = self._select_block_deltas(block, marginal_gains)
                best_flips.update(block, deltas)
        return deltas

    def compute_held_out_gains(self, fold_count: int) -> Floats:
        """Return the gain of each flip under deltas optimized on the other `fold_count` − 1 folds.

        In-sample gains are biased upwards, because the deltas are selected over many edges.
        """
        flips = self.flips
        nearest = flips.select_flips(np.ones(len(flips.edge), dtype=bool))
        # Folds are assigned by margin, so that the result is independent of the image order.
        images_by_margin = flips.image[nearest[flips.margin[nearest].argsort()]]
        image_folds = np.zeros(flips.image_count, dtype=np.int64)
        image_folds[images_by_margin] = np.arange(len(nearest)) % fold_count
        gains = []
        for fold in range(fold_count):
            deltas = self.optimize_deltas((image_folds != fold).astype(float))
            applied = flips.select_flips((image_folds == fold)[flips.image] & (flips.margin <= deltas[flips.edge]))
            gains.append(flips.win[applied] - flips.loss[applied])
        return np.concatenate(gains)

    def _select_block_deltas(self, block: "_Block", marginal_gains: Floats) -> Floats:
        """Return the δ of each edge in `block` that maximizes its gain over the default minus the minimum gain."""
        default_deltas = self.default_deltas[block.edges]
        default_indices = np.searchsorted(DELTA_CHOICES, default_deltas)[:, None]
        shape = (len(block.edges), len(DELTA_CHOICES))

        def sum_relative_to_default(values: Floats) -> Floats:
            totals = np.bincount(block.cells, values, prod(shape)).reshape(shape).cumsum(axis=1)
            return totals - np.take_along_axis(totals, default_indices, axis=1)

        variance = abs(sum_relative_to_default(marginal_gains**2))
        lower_bound = sum_relative_to_default(marginal_gains) - self.compute_min_gain(variance)
        return np.where(lower_bound.max(axis=1) > 0, DELTA_CHOICES[lower_bound.argmax(axis=1)], default_deltas)


class _Block:
    """The candidate flips of one edge from each class."""

    def __init__(self, flips: CandidateFlips, rows: Ints) -> None:
        self.image = flips.image[rows]
        self.edge = flips.edge[rows]
        self.margin = flips.margin[rows]
        self.gain = flips.win[rows] - flips.loss[rows]
        self.edges, edge_indices = np.unique(self.edge, return_inverse=True)
        self.cells = edge_indices * len(DELTA_CHOICES) + 1 + flips.delta_index[rows]


class _BestFlips:
    """Each image's allowed flip with the smallest margin, over the blocks processed so far."""

    def __init__(self, image_count: int) -> None:
        self._margin = np.full(image_count, inf)
        self._gain = np.zeros(image_count)

    def get_margins_and_gains(self, block: _Block) -> tuple[Floats, Floats]:
        return self._margin[block.image], self._gain[block.image]

    def update(self, block: _Block, deltas: Floats) -> tuple[Floats, Floats]:
        """Include the flips of `block` that `deltas` allow. Return its images' previous margins and gains."""
        margin, gain = self.get_margins_and_gains(block)
        improved = np.flatnonzero((block.margin <= deltas[block.edge]) & (block.margin < margin))
        images = block.image[improved]
        self._margin[images] = block.margin[improved]
        self._gain[images] = block.gain[improved]
        return margin, gain


def _assign_blocks(flips: CandidateFlips, sources: Ints) -> Ints:
    """Rank the edges from each of `sources` by minimum margin, which is independent of the class order."""
    min_margins = np.full(len(sources), inf)
    np.minimum.at(min_margins, flips.edge, flips.margin)
    order = np.lexsort((min_margins, sources))
    ranks = np.empty_like(order)
    ranks[order] = rank_in_group(sources[order])
    return ranks

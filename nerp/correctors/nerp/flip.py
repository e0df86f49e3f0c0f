"""The flip: reassign a low-margin prediction to a confusable class with a lower prior."""

from collections.abc import Mapping
from functools import reduce
from math import inf
from typing import Any, Literal

import numpy as np

from nerp.correctors.nerp.edges import NeighbourTable, compute_prior_gaps
from nerp.utils import validation
from nerp.utils.arrays import Floats, Ints, Mask, convert_to_input_type, make_row_slices, softmax

ENTROPY_CLASS_COUNT = 5


def flip(
    logits: Any,
    prior: Any,
    pairs: Any,
    *,
    tau: float,
    delta: Any,
    intercept: float = 0.0,
    min_entropy: float | None = None,
    max_confidence: float | None = None,
    rule: Literal["or", "and"] = "or",
) -> Any:
    """Predict a class for each row of `logits`, flipping its top class i to a graph neighbour j where

        prior[i] − prior[j] ≥ tau − intercept    and    logit[i] − logit[j] ≤ delta.

    If several j qualify, the one with the highest logit is selected. A row flips at most once.

    Args:
        logits: [N, C], as a NumPy array, a torch tensor or lists.
        prior: [C], the text prior plus the image prior, in logit units.
        pairs: [P, 2], undirected pairs of class indices.
        tau: the minimum prior gap for a flip.
        delta: the maximum margin for a flip. A scalar; or [P, 2], for each
            pair's flips from first to second and from second to first; or `{(i, j): delta}`,
            where an edge that is omitted, or is −inf, never flips.
        intercept: β, which shifts `tau`.
        min_entropy: an optional gate: the minimum entropy of a row's top five classes, in nats.
        max_confidence: an optional gate: a row's top probability must be below this value.
        rule: "or" also flips rows that pass the optional gates; "and" flips only those.
            With both gates set, "or" requires both and "and" uses only the entropy, as in the authors' code.

    Returns:
        Labels [N]: a tensor on the device of `logits` if that is a tensor, otherwise a NumPy array.
    """
    prior = validation.validate_class_vector(prior, "prior")
    logit_array = validation.validate_float_array(logits, "logits", None, len(prior), finite=False)
    pairs = validation.validate_class_indices(pairs, "pairs", None, 2, class_count=len(prior))
    if rule not in ("or", "and"):
        raise ValueError(f"rule must be 'or' or 'and', got {rule!r}")
    scalars = {"tau": tau, "intercept": intercept, "min_entropy": min_entropy, "max_confidence": max_confidence}
    for name, value in scalars.items():
        if value is not None and np.isnan(validation.validate_float_array(value, name, finite=name == "intercept")):
            raise ValueError(f"{name} must be a number, got NaN")
    deltas = _broadcast_deltas(delta, pairs, len(prior)).ravel()
    allowed = (compute_prior_gaps(prior, pairs) >= float(tau - intercept)) & (deltas > -inf)
    neighbours = NeighbourTable.from_pairs(len(prior), pairs, deltas, allowed)

    labels, top_logits = validation.find_top_classes(logit_array)
    for rows in make_row_slices(len(logit_array), neighbours.classes.shape[1]):
        chunk_labels = labels[rows]  # a view, so the assignment below updates `labels`
        margins = neighbours.compute_margins(logit_array[rows], chunk_labels, top_logits[rows])
        max_margins = neighbours.deltas.take(chunk_labels, axis=0)
        can_flip = margins <= max_margins
        gate_mask = passes_gates(logit_array[rows], min_entropy, max_confidence, rule)
        if gate_mask is not None and rule == "or":
            can_flip |= gate_mask[:, None] & ~np.isnan(max_margins)
        elif gate_mask is not None:
            can_flip &= gate_mask[:, None]
        flipped = np.flatnonzero(can_flip.any(axis=1))
        nearest = np.where(can_flip[flipped], np.nan_to_num(margins[flipped]), inf).argmin(axis=1)
        chunk_labels[flipped] = neighbours.classes[chunk_labels[flipped], nearest]
    return convert_to_input_type(logits, labels)


def passes_gates(logits: Floats, min_entropy: float | None, max_confidence: float | None, rule: str) -> Mask | None:
    """Return a mask of the rows of `logits` that pass the optional gates, or None if no gate is set."""
    masks = []
    if min_entropy is not None:
        probabilities = softmax(np.sort(logits, axis=1)[:, -ENTROPY_CLASS_COUNT:])
        entropy = -(probabilities * np.log(probabilities.clip(1e-30))).sum(axis=1)
        masks.append(entropy >= min_entropy)
    if max_confidence is not None and not (masks and rule == "and"):
        masks.append(softmax(logits).max(axis=1) < max_confidence)
    return reduce(np.bitwise_and, masks) if masks else None


def _broadcast_deltas(delta: Any, pairs: Ints, class_count: int) -> Floats:
    """Validate `delta`, and expand it to one value for each direction of each of `pairs`, [P, 2]."""
    if isinstance(delta, Mapping):
        validation.validate_class_indices(list(delta), "delta", None, 2, class_count=class_count)
        pair_deltas = [(delta.get((i, j), -inf), delta.get((j, i), -inf)) for i, j in pairs.tolist()]
        delta = np.array(pair_deltas, dtype=float).reshape(-1, 2)
    shape = pairs.shape if validation.count_dimensions(delta, "delta") else ()
    deltas = validation.validate_float_array(delta, "delta", *shape, finite=False)
    if np.isnan(deltas).any():
        raise ValueError("delta must not contain NaN")
    return np.broadcast_to(deltas, pairs.shape)

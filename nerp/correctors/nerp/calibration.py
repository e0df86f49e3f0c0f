"""Select NeRP's thresholds on calibration images, or decline to flip.

A grid search first selects one τ and δ for all edges. If the images belong to the classes that will be corrected,
each edge may then get a separate δ, and their confusions add edges that are missing from the graph.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from math import inf, prod
from typing import Any

import numpy as np

from nerp.correctors.nerp.candidates import (
    DELTAS,
    CalibrationBatch,
    CandidateFlips,
    find_missing_pairs,
    make_pseudo_labels,
)
from nerp.correctors.nerp.edge_deltas import EdgeSearch
from nerp.correctors.nerp.edges import compute_prior_gaps, get_endpoints
from nerp.correctors.nerp.priors import PriorType, PriorTypes
from nerp.utils import validation
from nerp.utils.arrays import Floats, Ints, Mask

# In descending order, so that a tie resolves to the setting with the fewest flips.
TAUS = np.array([4.0, 3.0, 2.0, 1.5, 1.0, 0.5, 0.0, -0.5, -1.0, -2.0])
PLAIN_PRIORS: PriorTypes = ("plain", "plain")


@dataclass(frozen=True)
class CalibrationLimits:
    """The significance thresholds for accepting a gain. Model directories store these field names."""

    max_shared_delta: float = 3.0
    min_z_score: float = 3.0
    """A one-sided 0.1% level, since hundreds of settings are tested."""
    min_held_out_z_score: float = 1.5
    """The minimum z-score of the per-edge deltas under cross-validation."""
    folds: int = 5
    min_edge_z_score: float = 1.0
    """The minimum z-score for an edge to deviate from the shared δ."""
    edge_variance: float = 1.0
    """Added to an edge's variance, so that a single image cannot enable it."""
    min_expected_gain: float = 0.25
    """In images. With soft labels it replaces the per-edge z-scores, which model the noise of hard labels."""


@dataclass(frozen=True)
class Calibration:
    """NeRP's settings, and their effect on the calibration images. The defaults flip nothing."""

    tau: float = inf
    delta: float | Floats = 0.0
    """A scalar, or [P, 2] for each direction of each pair, where −inf disables an edge."""
    intercept: float = 0.0
    text_prior_type: PriorType = "plain"
    image_prior_type: PriorType = "plain"
    reason: str = "There were no images to calibrate on."
    image_count: int = 0
    z_score: float = 0.0
    """The gain divided by its standard error."""
    wins: Floats | None = None
    """The count for each edge. With soft labels, the expected count."""
    losses: Floats | None = None
    surface: Floats | None = None
    """Wins and losses at each grid point, [2, len(TAUS), len(DELTAS)]."""
    shared_tau: float | None = None
    """The τ of the shared rule, before `tau` was lowered to admit the edges that have a per-edge δ."""
    added: Ints = field(default_factory=lambda: np.empty((0, 2), np.int64))
    """The pairs that calibration added. In `delta`, `wins` and `losses` they follow the graph's pairs."""

    @property
    def rule(self) -> dict[str, Any]:
        """The keyword arguments for `flip`."""
        return {"tau": self.tau, "delta": self.delta, "intercept": self.intercept}


def calibrate(
    logits: Any, labels: Any, prior: Any, pairs: Any, *, transfer: bool = False, add_edges: bool = False
) -> Calibration:
    """Select τ, and a δ for each edge on which flips improve accuracy. Use it as `flip(..., **calibration.rule)`.

    Args:
        logits: [N, C], for images that are in neither the training set nor the test set.
        labels: class indices [N], or class probabilities [N, C] such as those of a `PoolHead`.
        prior: [C], in logit units.
        pairs: [P, 2], undirected pairs of class indices.
        transfer: whether the result will be applied to other classes. It then has one δ for all edges.
        add_edges: whether to try confusions that are not in `pairs`. Then pass `[*pairs, *result.added]` to `flip`.
    """
    prior = validation.validate_class_vector(prior, "prior")
    logits = validation.validate_float_array(logits, "logits", None, len(prior), finite=False)
    pairs = validation.validate_class_indices(pairs, "pairs", None, 2, class_count=len(prior))
    batch = CalibrationBatch(logits, _make_targets(labels, logits), np.ones(len(logits)))
    priors = {PLAIN_PRIORS: (prior, 0.0)}
    return select_calibration(
        lambda: [batch], priors, pairs, CalibrationLimits(), transfer=transfer, add_edges=add_edges
    )


def _make_targets(labels: Any, logits: Floats) -> Ints | Floats:
    """Validate `labels` against the shape of `logits`, and convert probabilities to pseudo-labels."""
    image_count, class_count = logits.shape
    if validation.count_dimensions(labels, "labels") != 2:
        return validation.validate_class_indices(labels, "labels", image_count, class_count=class_count)
    probabilities = validation.validate_float_array(labels, "labels", image_count, class_count)
    if probabilities.min(initial=0) < 0 or not np.allclose(probabilities.sum(axis=1), 1, atol=0.02):
        raise ValueError("labels must be class indices, or probabilities that sum to 1 in each row")
    return make_pseudo_labels(probabilities, logits)


def select_calibration(
    iter_batches: Callable[[], Iterable[CalibrationBatch]],
    priors: Mapping[PriorTypes, tuple[Floats, float]],
    graph_pairs: Ints,
    limits: CalibrationLimits,
    *,
    transfer: bool,
    add_edges: bool = True,
) -> Calibration:
    """Return the best calibration over `priors`, which maps each pair of prior types to its π and its intercept β."""
    first_prior, _ = next(iter(priors.values()))
    class_count = len(first_prior)
    pairs = graph_pairs
    if add_edges and not transfer:
        pairs = np.vstack([graph_pairs, find_missing_pairs(iter_batches(), class_count, graph_pairs)])
    flips = CandidateFlips.from_batches(iter_batches(), class_count, pairs)
    in_graph = np.arange(pairs.size) < graph_pairs.size

    rules = []
    for prior_types, (prior, intercept) in priors.items():
        gaps = np.where(in_graph, compute_prior_gaps(prior, pairs), -inf)
        rules.append(_select_shared_rule(flips, gaps, intercept, prior_types, limits))
    shared_rule = max(rules, key=lambda rule: (_compute_gain(rule), rule.z_score))
    if transfer or not flips.image_count:
        return shared_rule
    selected_prior, _ = priors[shared_rule.text_prior_type, shared_rule.image_prior_type]
    return _select_edge_deltas(flips, shared_rule, selected_prior, pairs, in_graph, limits)


def _select_shared_rule(
    flips: CandidateFlips, gaps: Floats, intercept: float, prior_types: PriorTypes, limits: CalibrationLimits
) -> Calibration:
    """Return the (τ, δ) with the highest gain among those whose z-score reaches `limits.min_z_score`.

    Wins on one edge are no evidence about other edges, so the z-score counts each edge as one observation.
    """
    declined = Calibration(inf, 0.0, intercept, *prior_types, image_count=flips.image_count)
    if not flips.image_count:
        return declined
    outcomes = count_grid_outcomes(flips, gaps, intercept)
    wins, losses = outcomes
    edge_gains = wins - losses
    gains = edge_gains.sum(axis=1)
    z_scores = np.where(limits.max_shared_delta >= DELTAS, gains / np.linalg.norm(edge_gains, axis=1).clip(1e-9), 0)
    declined = replace(declined, z_score=float(z_scores.max()), surface=outcomes.sum(axis=2))
    if declined.z_score < limits.min_z_score:
        reason = (
            f"No rule gains on enough edges: the best z-score is {declined.z_score:.1f}, below {limits.min_z_score}."
        )
        return replace(declined, reason=reason)

    significant_gains = np.where(z_scores >= limits.min_z_score, gains, 0).T  # transposed: ties prefer a small δ
    delta_index, tau_index = np.unravel_index(significant_gains.argmax(), significant_gains.shape)
    return replace(
        declined,
        tau=float(TAUS[tau_index]),
        delta=float(DELTAS[delta_index]),
        reason="One rule gains across many edges.",
        z_score=float(z_scores[tau_index, delta_index]),
        wins=wins[tau_index, :, delta_index],
        losses=losses[tau_index, :, delta_index],
    )


def count_grid_outcomes(flips: CandidateFlips, gaps: Floats, intercept: float) -> Floats:
    """Count the wins and losses of `flips` at every grid point in one pass, [2, len(TAUS), edges, len(DELTAS)]."""
    # An image flips to the allowed neighbour with the smallest margin. So a candidate is selected from the
    # first τ that allows its edge, until the first τ that allows one of the image's smaller margins.
    start_taus = np.searchsorted(-(TAUS - intercept), -gaps)[flips.edge]
    shifted = start_taus - (len(TAUS) + 1) * flips.image  # so that one running minimum restarts at each image
    running_minimum = np.minimum.accumulate(np.append(len(TAUS), shifted))[:-1]
    stop_taus = (running_minimum - shifted + start_taus).clip(max=len(TAUS))
    active = np.flatnonzero(start_taus < stop_taus)

    shape = (len(TAUS) + 1, len(gaps), len(DELTAS))
    edges = flips.edge[active]
    delta_indices = flips.delta_index[active]
    start_cells = np.ravel_multi_index((start_taus[active], edges, delta_indices), shape)
    stop_cells = np.ravel_multi_index((stop_taus[active], edges, delta_indices), shape)
    differences = [
        np.bincount(start_cells, weights, prod(shape)) - np.bincount(stop_cells, weights, prod(shape))
        for weights in (flips.win[active], flips.loss[active])
    ]
    return np.reshape(differences, (2, *shape))[:, :-1].cumsum(axis=1).cumsum(axis=3)


def _select_edge_deltas(
    flips: CandidateFlips,
    shared_rule: Calibration,
    prior: Floats,
    pairs: Ints,
    in_graph: Mask,
    limits: CalibrationLimits,
) -> Calibration:
    """Refine `shared_rule` with a δ for each edge of `pairs`, or decline if the gain is not significant."""

    def compute_min_gain(variance: Floats) -> Floats | float:
        if flips.has_soft_labels:
            return limits.min_expected_gain
        return limits.min_edge_z_score * np.sqrt(variance + limits.edge_variance)

    gaps = compute_prior_gaps(prior, pairs)
    default_deltas = np.where(in_graph & (gaps >= shared_rule.tau - shared_rule.intercept), shared_rule.delta, -inf)
    sources, _ = get_endpoints(pairs)
    search = EdgeSearch(flips, default_deltas, sources, compute_min_gain)
    deltas = search.optimize_deltas()
    applied = flips.select_flips(flips.margin <= deltas[flips.edge])
    z_score, decline_reason = _check_significance(search, applied, limits)
    if decline_reason:
        return replace(shared_rule, tau=inf, delta=0.0, reason=decline_reason, z_score=z_score, wins=None, losses=None)

    is_enabled = deltas > -inf
    # An enabled edge must also pass the prior gate, so τ is lowered to the smallest enabled gap.
    max_tau = float(np.floor(100 * (gaps[is_enabled].min() + shared_rule.intercept) - 1e-3) / 100)
    is_added_pair = (is_enabled & ~in_graph).reshape(-1, 2).any(axis=1)
    in_result = in_graph | is_added_pair.repeat(2)
    wins, losses = flips.count_outcomes(applied, len(gaps))
    reason = f"Flips help on {is_enabled[in_graph].sum()} of the graph's {in_graph.sum()} edges"
    reason += f", and on {is_enabled[~in_graph].sum()} added edges." if is_added_pair.any() else "."
    return replace(
        shared_rule,
        tau=min(shared_rule.tau, max_tau),
        shared_tau=shared_rule.tau,
        delta=deltas[in_result].reshape(-1, 2),
        added=pairs[is_added_pair],
        reason=reason,
        z_score=z_score,
        wins=wins[in_result],
        losses=losses[in_result],
    )


def _check_significance(search: EdgeSearch, applied: Ints, limits: CalibrationLimits) -> tuple[float, str | None]:
    """Return the z-score of the `applied` flips, and the reason to decline them, or None to accept them."""
    gains = (search.flips.win - search.flips.loss)[applied]
    z_score = compute_z_score(gains)
    if search.flips.has_soft_labels:
        return z_score, None if gains.sum() >= limits.min_expected_gain else "No edge is expected to gain."

    min_z_score = limits.min_z_score
    subject = "any edge"
    if z_score >= min_z_score:
        z_score = compute_z_score(search.compute_held_out_gains(limits.folds))
        min_z_score = limits.min_held_out_z_score
        subject = "held-out images"
    if z_score >= min_z_score:
        return z_score, None
    return z_score, f"Flips do not clearly help on {subject}: the z-score is {z_score:.1f}, below {min_z_score}."


def compute_z_score(gains: Floats) -> float:
    """Return the sum of `gains` divided by its standard error."""
    return float(gains.sum() / np.linalg.norm(gains).clip(1e-9))


def _compute_gain(calibration: Calibration) -> float:
    if calibration.wins is None or calibration.losses is None:
        return 0.0
    return float(calibration.wins.sum() - calibration.losses.sum())

"""Estimate the class probabilities of a pool by EM, with label propagation and optional Sinkhorn scaling."""

from dataclasses import dataclass

import numpy as np

from nerp.correctors.pool.samples import Samples
from nerp.correctors.pool.settings import PoolSettings
from nerp.utils.arrays import Floats, normalize_rows, softmax

STEP_COUNT = 6
STEP_SIZE = 0.6
SINKHORN_STEP_COUNT = 2
NORM_EPSILON = 0.3  # added to a squared norm, so that an empty class is similar to no sample
MIN_AGREEMENT = 0.025


@dataclass(frozen=True)
class TermWeights:
    """The weights of the terms that the E-step adds to the initial logits."""

    mean: float
    neighbours: float
    prior: float
    bias: float
    sinkhorn: float


@dataclass(frozen=True)
class EmResult:
    probabilities: Floats  # [N, K]
    counts: Floats  # [C]: the expected number of samples, labelled ones included
    directions: Floats  # [C, R]: the whitened class means' directions, times their weight
    bias: Floats  # [C]: the prompts' bias, including the Sinkhorn offsets
    penalties: Floats  # [C]: for compactness


def compute_agreement(samples: Samples, logits: Floats) -> float:
    """Return Cohen's kappa between each sample's top class by `logits` and those of its neighbours.

    It is low if neighbours share a nuisance attribute, such as one face with two expressions, and not a class.
    """
    classes = samples.find_top_classes(logits)
    edges = samples.geometry.graph.tocoo()
    observed = edges.data[classes[edges.row] == classes[edges.col]].sum() / len(samples)
    expected = ((np.bincount(classes) / len(samples)) ** 2).sum()
    return max(float((observed - expected) / (1.01 - expected)), MIN_AGREEMENT)


def run_em(
    samples: Samples, initial_logits: Floats, weights: TermWeights, fractions: Floats, settings: PoolSettings
) -> EmResult:
    """Refine `initial_logits` [N, K]. Sinkhorn scaling moves the pool's class sizes towards `fractions` [C]."""
    candidates = samples.candidates
    classes = candidates.classes
    labelled = samples.labelled
    points = normalize_rows(samples.geometry.coordinates * samples.geometry.compute_whitening_scales())
    one_hot = np.broadcast_to(classes, initial_logits.shape)[labelled] == samples.labels[labelled, None]
    sample_weights = np.where(labelled, settings.label_weight, 1).astype(np.float32)[:, None]

    def compute_probabilities(logits: Floats) -> Floats:
        probabilities = softmax(logits)
        probabilities[labelled] = one_hot
        return probabilities

    def count_pool_samples(probabilities: Floats) -> Floats:
        return (candidates.sum_by_class(probabilities) - samples.label_counts).clip(0).astype(np.float32)

    logits = initial_logits.copy()
    offsets = np.zeros(samples.class_count, np.float32)
    step_count = STEP_COUNT if samples.pool_size else 0
    for step in range(step_count + 1):
        # M-step. Confident samples count more in the class means.
        probabilities = compute_probabilities(logits)
        memberships = probabilities * probabilities.max(axis=1, keepdims=True) * sample_weights
        class_sums = candidates.to_matrix(memberships).T @ points
        squared_norms = (class_sums**2).sum(axis=1)
        norms = np.sqrt(squared_norms + NORM_EPSILON)
        # A diffuse class, such as a broad one, would otherwise lose its members to compact classes.
        pair_products = squared_norms - candidates.sum_by_class(memberships**2)
        mean_cosines = pair_products / (candidates.sum_by_class(memberships) + 1) / norms
        penalties = settings.compactness_penalty * weights.mean * mean_cosines
        # Dirichlet smoothing by the mean class size: a frequent class gains, but a rare one is not suppressed.
        log_prior = weights.prior * np.log1p(count_pool_samples(probabilities) + len(samples) / samples.class_count)
        bias = weights.bias * _compute_balanced_mean_logits(samples, probabilities)
        if step == step_count:
            break

        # E-step. Each sample is excluded from its own class mean, or it would confirm its current class.
        products = candidates.compute_products(points, class_sums)
        held_out_norms = (squared_norms[classes] - memberships * (2 * products - memberships)).clip(0)
        target = initial_logits + (log_prior - bias - penalties)[classes]
        target += weights.mean * (products - memberships) / np.sqrt(held_out_norms + NORM_EPSILON)
        target += weights.neighbours * candidates.propagate_values(samples.geometry.graph, probabilities)
        for _ in range(SINKHORN_STEP_COUNT if weights.sinkhorn else 0):
            sizes = count_pool_samples(compute_probabilities(target - offsets[classes]))
            offsets[:] = weights.sinkhorn * (offsets + _compute_log_excess(sizes, fractions))
        logits += STEP_SIZE * (target - offsets[classes] - logits)

    directions = weights.mean * class_sums / norms[:, None]
    counts = candidates.sum_by_class(probabilities)
    return EmResult(probabilities, counts, directions, bias + offsets, penalties)


def _compute_balanced_mean_logits(samples: Samples, probabilities: Floats) -> Floats:
    """Weight all classes equally, or a frequent class would be mistaken for a favoured one."""
    counts = samples.candidates.sum_by_class(probabilities)
    sample_weights = samples.candidates.to_matrix(probabilities) @ (1 / (counts + 1))
    return samples.prototypes @ (sample_weights @ samples.features / sample_weights.sum())


def _compute_log_excess(sizes: Floats, fractions: Floats) -> Floats:
    """A class with a fraction of 0 is absent from the pool. It is unconstrained, so that it remains predictable."""
    present = fractions > 0
    return np.where(present, np.log((sizes + 1) / (fractions * sizes[present].sum() + 1)), 0)

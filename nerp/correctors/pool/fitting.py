"""Fit a `Correction` on filtered samples: ridge regression on the labels, then EM on the pool."""

from dataclasses import dataclass

import numpy as np
import scipy

from nerp.correctors.pool.balance import compute_balanced_label_mean, estimate_evenness
from nerp.correctors.pool.correction import Correction
from nerp.correctors.pool.em import TermWeights, compute_agreement, run_em
from nerp.correctors.pool.geometry import compute_graph_scales
from nerp.correctors.pool.ridge import Ridge
from nerp.correctors.pool.samples import Samples, compute_shrinkage
from nerp.correctors.pool.settings import PoolSettings
from nerp.utils.arrays import Floats, normalize_rows

DEFAULT_AGREEMENT = 0.5  # without a pool to measure it on
MIN_PROMPT_WEIGHT = 0.1


@dataclass(frozen=True)
class FitResult:
    correction: Correction  # for logits at `LOGIT_SCALE`, with a temperature of 1
    agreement: float
    balance_confidence: float  # 1 if the class balance was specified; otherwise the labels' evidence that it is even
    bias: Floats  # [C]: the centred offsets that are subtracted from the prompts' logits


def fit_correction(
    samples: Samples, settings: PoolSettings, fractions: Floats | None = None, *, same_mix: bool = False
) -> FitResult:
    """`fractions` [C] are the pool's expected class fractions, if they are known."""
    geometry = samples.geometry
    classes = samples.candidates.classes
    has_labels = samples.labelled.sum() > 1
    shrinkage = compute_shrinkage(samples.pool_size, samples.class_count)

    # Where neighbours disagree, the features mislead a regression on few labels too.
    centred_logits = samples.logits - (samples.prototypes @ geometry.mean)[classes]
    prompt_agreement = compute_agreement(samples, centred_logits)
    ridge_prior = settings.ridge_weight * _interpolate(DEFAULT_AGREEMENT, prompt_agreement, shrinkage)
    ridge = Ridge.fit(samples, settings.ridge_penalty, ridge_prior)
    # Without a pool, the regression must replace uninformative prompts. With one, the class means use the labels too.
    ridge_factor = _interpolate(1 / float(np.clip(ridge.prompt_weight, MIN_PROMPT_WEIGHT, 1)), 0.5, shrinkage)

    if fractions is None:
        balance_confidence = shrinkage * estimate_evenness(samples, ridge, settings.max_imbalance)
        fractions = np.full(samples.class_count, 1 / samples.class_count)
    else:
        balance_confidence = float(shrinkage > 0)

    # Without a pool, the labelled samples give the prompts' bias. They are few, so only half as much is removed.
    label_bias: Floats = np.zeros(samples.class_count, np.float32)
    if has_labels:
        label_bias = samples.prototypes @ compute_balanced_label_mean(samples)
        label_bias *= ridge.prompt_weight * settings.bias_fraction * (1 - shrinkage) / 2
    initial_logits = ridge.prompt_weight * samples.logits - label_bias[classes]
    if has_labels:
        initial_logits += ridge_factor * ridge.compute_logits(samples)

    # A small pool has smaller terms if there are labels, and otherwise a smaller weight in the output.
    pool_weight = shrinkage if has_labels else 1.0
    bias_weight = pool_weight * balance_confidence * settings.bias_fraction * ridge.prompt_weight
    agreement = compute_agreement(samples, initial_logits - bias_weight * (samples.logits - centred_logits))
    graph_weight = pool_weight * agreement
    weights = TermWeights(
        mean=graph_weight * _interpolate(settings.mean_weight, settings.balanced_mean_weight, balance_confidence),
        neighbours=graph_weight * settings.neighbour_weight,
        prior=graph_weight * settings.prior_weight * (1 - balance_confidence),
        bias=bias_weight,
        sinkhorn=pool_weight * balance_confidence * settings.sinkhorn_strength,
    )
    result = run_em(samples, initial_logits, weights, fractions, settings)

    rows = samples.select_exemplars(samples.find_top_classes(result.probabilities))
    graph_scales = compute_graph_scales(geometry.variance_ratios)
    exemplar_probabilities = scipy.sparse.csr_array(samples.candidates.to_matrix(result.probabilities)[rows]).toarray()
    coefficients = ridge_factor * ridge.coefficients
    # The fewer classes the pool covers, the more likely a distant image is of another class.
    coverage = np.exp(scipy.special.entr(result.counts / result.counts.sum()).sum()) / samples.class_count
    log_prior = same_mix * weights.prior * np.log1p((result.counts - samples.label_counts).clip(0), dtype=np.float32)
    zero_shot_weight = settings.zero_shot_weight * (1 - balance_confidence if shrinkage else 0.5)
    correction = Correction(
        logit_factor=ridge.prompt_weight,
        coefficients=coefficients if has_labels else coefficients[:0],
        intercepts=-(coefficients @ ridge.centre) - label_bias,
        centre=geometry.mean,
        components=geometry.components,
        whitening_scales=geometry.compute_whitening_scales(),
        graph_scales=graph_scales,
        directions=result.directions,
        offsets=result.bias + result.penalties - log_prior,
        exemplars=samples.features[rows],
        exemplar_points=normalize_rows(geometry.coordinates[rows] * graph_scales),
        exemplar_probabilities=exemplar_probabilities,
        neighbour_weight=weights.neighbours,
        median_distance=_compute_median_distance(samples.features[rows]),
        max_distance=np.inf if same_mix else settings.max_distance * float(coverage),
        top_logit_mean=ridge.prompt_weight * float(samples.top_logits[0].mean()),
        top_logit_std=ridge.prompt_weight * float(samples.top_logits[0].std()) + 1e-3,
        weight=(1 - zero_shot_weight) * (1.0 if has_labels else shrinkage),
    )
    bias = result.bias + label_bias
    return FitResult(correction, agreement, balance_confidence, bias - bias.mean())


def _interpolate(start: float, end: float, fraction: float) -> float:
    return start + fraction * (end - start)


def _compute_median_distance(features: Floats) -> float:
    """Return the median cosine distance between a row of `features` and its nearest neighbour."""
    cosines = features @ features.T
    np.fill_diagonal(cosines, -1)
    return max(float(np.median(1 - cosines.max(axis=1))), 1e-4)

"""Test NeRP's assumption that the classes with a high prior are over-predicted."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nerp.utils.arrays import Floats

# The columns of the table `priors` that each prior type sums.
PRIOR_TERMS = {
    "text + image": ("text", "image"),
    "text + residual image": ("text", "image_residual"),
    "residual text + image": ("text_residual", "image"),
    "residual text + residual image": ("text_residual", "image_residual"),
    "text": ("text",),
    "image": ("image",),
    "residual text": ("text_residual",),
    "residual image": ("image_residual",),
}


def fit_prior_regressions(
    priors: Mapping[str, Sequence[float | None]], image_counts: Sequence[float], prediction_counts: Sequence[float]
) -> list[dict[str, Any]]:
    """Regress over-prediction, in percent of `image_counts`, on each prior type that is defined in `priors`."""
    has_images = np.asarray(image_counts) > 0
    over_prediction = 100 * (np.asarray(prediction_counts)[has_images] / np.asarray(image_counts)[has_images] - 1)
    regressions = []
    for prior_type, terms in PRIOR_TERMS.items():
        prior = np.array([priors[term] for term in terms], dtype=float).sum(axis=0)[has_images]
        if not np.isnan(prior).any():
            regressions.append({"prior_type": prior_type, "terms": terms, **_fit_line(prior, over_prediction)})
    return regressions


def _fit_line(prior: Floats, over_prediction: Floats) -> dict[str, Any]:
    if len(prior) < 3 or not np.ptp(prior) or not np.ptp(over_prediction):
        return {"verdict": "undefined"}
    correlation = float(np.corrcoef(prior, over_prediction)[0, 1])
    slope, intercept = np.polyfit(prior, over_prediction, 1).tolist()
    # The smallest correlation whose 95% interval, by Fisher's transformation, excludes zero.
    critical_value = math.tanh(1.96 / math.sqrt(len(prior) - 3)) if len(prior) > 3 else math.inf
    sign = "positive" if correlation > 0 else "negative"
    verdict = sign if abs(correlation) > critical_value else "not_significant"
    return {"r": correlation, "slope": slope, "intercept": intercept, "verdict": verdict}

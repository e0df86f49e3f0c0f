"""The class balance of a pool: specified by the user, or tested with labels.

Without either, a frequent class cannot be distinguished from one that the prompts favour, so no bias is removed.
"""

from typing import Any

import numpy as np
import scipy

from nerp.correctors.pool.ridge import Ridge
from nerp.correctors.pool.samples import Samples
from nerp.utils.arrays import Floats, softmax
from nerp.utils.validation import validate_float_array


def validate_class_balance(class_balance: Any, class_count: int) -> Floats | None:
    """Convert `class_balance` to class fractions [C] that sum to 1, or to None if it is "unknown"."""
    if isinstance(class_balance, str):
        if class_balance not in ("unknown", "even"):
            raise ValueError(
                f'class_balance must be "unknown", "even" or a fraction for each class, got {class_balance!r}.'
            )
        return np.full(class_count, 1 / class_count) if class_balance == "even" else None
    fractions = validate_float_array(class_balance, "class_balance", class_count).astype(float)
    if fractions.min() < 0 or not fractions.any():
        raise ValueError(f"class_balance must be non-negative with a positive sum, got a minimum of {fractions.min()}.")
    fractions /= fractions.max()  # the sum cannot overflow
    return fractions / fractions.sum()


def estimate_evenness(samples: Samples, ridge: Ridge, max_imbalance: float) -> float:
    """Return the evidence from the labels that the pool is even, in [0, 1].

    The labelled samples give the prompts' bias independently of the pool's balance. With that bias removed, the
    pool's mean probabilities estimate its class fractions.
    """
    if not samples.label_counts.all() or not samples.pool_size:
        return 0.0
    bias = samples.prototypes @ compute_balanced_label_mean(samples)
    logits = ridge.prompt_weight * (samples.logits - bias[samples.candidates.classes]) + ridge.compute_logits(samples)
    sizes = samples.candidates.sum_by_class(softmax(logits) * ~samples.labelled[:, None])
    imbalance = 1 - scipy.special.entr(sizes / sizes.sum()).sum() / np.log(samples.class_count)
    return float(np.exp(-((imbalance / max_imbalance) ** 2)))


def compute_balanced_label_mean(samples: Samples) -> Floats:
    """Return the mean of the labelled classes' mean features, [D]."""
    weights = 1 / samples.label_counts[samples.labels[samples.labelled]].astype(np.float32)
    return weights @ samples.features[samples.labelled] / weights.sum()

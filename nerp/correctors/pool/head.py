"""The pool head: fitted once on a pool and any labelled images, then applied to each image independently."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xxhash

from nerp.correctors import MAX_POOL_IMAGES
from nerp.correctors.pool.balance import validate_class_balance
from nerp.correctors.pool.correction import Correction
from nerp.correctors.pool.filtering import filter_samples
from nerp.correctors.pool.fitting import fit_correction
from nerp.correctors.pool.samples import LOGIT_SCALE, Samples, can_fit_head, compute_shrinkage
from nerp.correctors.pool.settings import PoolSettings, load_settings
from nerp.correctors.pool.temperature import fit_temperature
from nerp.utils.arrays import UNLABELLED, Floats, Ints, convert_to_input_type, make_row_slices, normalize_rows, softmax
from nerp.utils.validation import validate_class_indices, validate_float_array


@dataclass(frozen=True)
class PoolHead:
    """Corrects a CLIP classifier with class means that are estimated on a pool of its images.

    >>> head = PoolHead.fit(pool_features, prototypes)
    >>> labels = head.predict(features)
    """

    prototypes: Floats
    """[C, D], times the logit scale."""
    prior: Floats
    """[C]: the bias that is removed from each class's logit. It is 0 without labels or a known class balance."""
    shrinkage: float = 0.0
    """0 if there are too few images to fit on, up to 1."""
    unrelated: int = 0
    """The number of images excluded as unrelated to the classes."""
    duplicates: int = 0
    """The number of images excluded as near-duplicates."""
    correction: Correction | None = None
    balance_confidence: float = 0.0
    """1 if `class_balance` was specified; otherwise the evidence from the labels that the pool is even."""

    @staticmethod
    def fit(
        features: Any,
        prototypes: Any,
        *,
        logit_scale: float = 100.0,
        labels: Any = None,
        same_mix: bool = False,
        class_balance: Any = "unknown",
    ) -> "PoolHead":
        """Fit a head. The pool's classes need not be balanced or all present, and its order has no effect.

        Args:
            features: [N, D], the pool's image features. Of more than 100,000, a sample is used.
            prototypes: [C, D], the features of the classes' prompts.
            logit_scale: the factor of the model's cosines. The corrected labels do not depend on it.
            labels: [N], the class index of each labelled image, and −1 for the others.
            same_mix: whether later images have the pool's class distribution. If so, it is their prior.
            class_balance: "unknown", "even", or the expected fraction of each class in the pool, [C]. A known
                balance lets the head remove the prompts' bias; a wrong one reduces accuracy.
        """
        prototypes = normalize_rows(validate_float_array(prototypes, "prototypes", None, None))
        if not prototypes.size:
            raise ValueError("prototypes must have a row for each class, but is empty")
        features = validate_float_array(features, "features", None, prototypes.shape[1])
        labels = np.full(len(features), UNLABELLED) if labels is None else labels
        labels = validate_class_indices(
            labels, "labels", len(features), class_count=len(prototypes), min_index=UNLABELLED
        )
        logit_scale = float(validate_float_array(logit_scale, "logit_scale"))
        if logit_scale <= 0:
            raise ValueError(f"logit_scale must be positive, got {logit_scale}")
        fractions = validate_class_balance(class_balance, len(prototypes))
        rows = select_canonical_rows(features, labels)
        samples = Samples.from_arrays(normalize_rows(features[rows]), labels[rows], prototypes)
        return fit_head(samples, logit_scale, load_settings(), fractions, same_mix=same_mix)

    def predict(self, features: Any) -> Any:
        """Return labels [N] for `features` [N, D]: a tensor if they are one, otherwise a NumPy array."""
        array = validate_float_array(features, "features", None, self.prototypes.shape[1])
        labels = np.empty(len(array), dtype=np.int64)
        for rows in make_row_slices(len(array), max(self.prototypes.shape)):
            labels[rows] = self.logits(array[rows]).argmax(axis=1)
        return convert_to_input_type(features, labels)

    def predict_proba(self, features: Any) -> Any:
        """Return calibrated probabilities [N, C] for `features` [N, D], of the same type as in `predict`."""
        return convert_to_input_type(features, softmax(self.logits(features)))

    def logits(self, features: Any) -> Floats:
        """Return the corrected logits [N, C] for `features` [N, D]."""
        array = validate_float_array(features, "features", None, self.prototypes.shape[1])
        array = normalize_rows(array).astype(np.float32)
        logits = array @ self.prototypes.T
        return self.correction(logits, array) if self.correction else logits


def fit_head(
    samples: Samples,
    logit_scale: float,
    settings: PoolSettings,
    fractions: Floats | None = None,
    *,
    same_mix: bool = False,
) -> PoolHead:
    """Filter `samples`, fit a correction on the remainder, and calibrate it."""
    relative_scale = logit_scale / LOGIT_SCALE
    head = PoolHead(samples.prototypes * relative_scale, np.zeros(samples.class_count, np.float32))
    label_count = int(samples.labelled.sum())
    if not can_fit_head(label_count, samples.pool_size, samples.class_count):
        return head
    is_related = same_mix or fractions is not None  # either states that the pool is of these classes
    samples, outlier_count, duplicate_count = filter_samples(samples, settings, is_related=is_related)
    head = replace(head, unrelated=outlier_count, duplicates=duplicate_count)
    if not can_fit_head(label_count, samples.pool_size, samples.class_count):
        return head

    result = fit_correction(samples, settings, fractions, same_mix=same_mix)
    prompt_weight = result.correction.logit_factor
    temperature = fit_temperature(samples, result, settings, fractions)
    return replace(
        head,
        prior=result.bias * relative_scale / max(prompt_weight, 0.5),
        shrinkage=1.0 if label_count > 1 else compute_shrinkage(samples.pool_size, samples.class_count),
        correction=replace(result.correction, logit_factor=prompt_weight / relative_scale, temperature=temperature),
        balance_confidence=result.balance_confidence,
    )


def select_canonical_rows(features: Floats, labels: Ints) -> Ints:
    """Return the rows to fit on: labelled ones first, then sorted by hash, so that the input order has no effect."""
    hashes = np.fromiter((xxhash.xxh3_64_intdigest(row.tobytes()) for row in features), np.uint64, len(features))
    return np.lexsort((labels, hashes, labels == UNLABELLED))[:MAX_POOL_IMAGES]

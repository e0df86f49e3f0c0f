"""The pool head as a scikit-learn estimator."""

from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils.validation import check_is_fitted, validate_data

from nerp.correctors.pool.balance import validate_class_balance
from nerp.correctors.pool.head import PoolHead
from nerp.utils.arrays import UNLABELLED, Floats, Ints, as_array


class PoolHeadClassifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """A semi-supervised classifier on image features. As elsewhere in scikit-learn, the label −1 means no label.

    Args:
        prototypes: [C, D], the features of the classes' prompts.
        classes: the label of each prototype; by default 0 to C − 1.
        logit_scale, same_mix, class_balance: as for `PoolHead.fit`. Fractions are in the order of `prototypes`.
    """

    def __init__(
        self,
        prototypes: Any,
        classes: Any = None,
        *,
        logit_scale: float = 100.0,
        same_mix: bool = False,
        class_balance: Any = "unknown",
    ):
        self.prototypes = prototypes
        self.classes = classes
        self.logit_scale = logit_scale
        self.same_mix = same_mix
        self.class_balance = class_balance

    def fit(self, X: Any, y: Any = None) -> Self:
        features = validate_data(self, as_array(X))
        prototypes = as_array(self.prototypes)
        classes = np.arange(len(prototypes)) if self.classes is None else np.asarray(self.classes)
        # scikit-learn's scorers expect sorted classes.
        self.classes_, order = np.unique(classes, return_index=True)
        if not len(order) == len(classes) == len(prototypes):
            raise ValueError(
                f"classes must contain one distinct label for each of the {len(prototypes)} prototypes, "
                f"got {len(classes)} labels, {len(order)} of them distinct."
            )
        fractions = validate_class_balance(self.class_balance, len(prototypes))
        self.head_ = PoolHead.fit(
            features,
            prototypes[order],
            labels=None if y is None else self._encode_labels(y),
            logit_scale=self.logit_scale,
            same_mix=self.same_mix,
            class_balance="unknown" if fractions is None else fractions[order],
        )
        return self

    def predict(self, X: Any) -> Any:
        features = self._validate_features(X)
        return self.classes_[self.head_.predict(features)]

    def predict_proba(self, X: Any) -> Floats:
        features = self._validate_features(X)
        return self.head_.predict_proba(features)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy on the rows of `X` whose label in `y` is not −1."""
        features = self._validate_features(X)
        labels = self._encode_labels(y)
        weights = (labels != UNLABELLED) * (1.0 if sample_weight is None else np.asarray(sample_weight))
        if not weights.any():
            raise ValueError("y must contain a label other than −1 with a nonzero sample_weight.")
        return float(accuracy_score(labels, self.head_.predict(features), sample_weight=weights))

    def _validate_features(self, X: Any) -> Floats:
        check_is_fitted(self)
        return validate_data(self, as_array(X), reset=False)

    def _encode_labels(self, y: Any) -> Ints:
        # In an array of strings, NumPy converts −1 to "-1".
        class_indices: dict[Any, int] = {UNLABELLED: UNLABELLED, str(UNLABELLED): UNLABELLED}
        class_indices |= {label: index for index, label in enumerate(self.classes_.tolist())}
        try:
            return np.array([class_indices[label] for label in as_array(y).tolist()], dtype=np.int64)
        except KeyError as error:
            raise ValueError(f"y contains {error}, which is neither one of the classes nor −1.") from None

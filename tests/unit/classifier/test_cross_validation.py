"""Cross-validation on synthetic features."""

from dataclasses import dataclass, replace

import numpy as np
import pytest

from nerp.classifier.cross_validation import AccuracyEstimate, compute_stratum_weights, cross_validate
from nerp.correctors.base import BaseData, Corrector, Decision, FitData, get_corrector_class
from nerp.correctors.nerp.priors import NO_INTERCEPT, Priors
from nerp.features import Features
from nerp.logit_head import LogitHead
from nerp.utils.arrays import softmax
from support.clusters import Clusters


@dataclass
class LeakDetectingCorrector(Corrector):
    """Fails on any image that it was fitted on, with or without a label, and otherwise predicts class 1."""

    def fit(self, data):
        self.training_embeddings = np.concatenate(
            [data.head.compute_embeddings(features) for features in (data.features, data.base.features)]
        )
        return self

    def predict(self, output):
        assert (output.embeddings @ self.training_embeddings.T).max() < 0.9999
        return Decision(np.ones(len(output.logits), int), output.logits)


def build_fit_data(clusters, vectors, labels, names):
    features = replace(Features.from_arrays(vectors, vectors, None, list(map(str, names)), ""), labels=labels)
    head, no_pairs = LogitHead(100, clusters.prototypes, np.ones(1)), np.empty((0, 2), int)
    priors = Priors(*np.zeros((4, len(head))))
    base = BaseData(head, features.take(labels >= 0), priors, no_pairs, NO_INTERCEPT)
    return FitData("base", features, head, len(head), priors, no_pairs, base)


def test_held_out_images_and_copies_are_not_fitted_on():
    clusters = Clusters(4)
    (vectors, labels), rows = clusters.sample_images([12, 12, 12, 1]), np.r_[:37, :5]
    data = build_fit_data(clusters, vectors[rows], labels[rows], rows)

    accuracy = cross_validate(LeakDetectingCorrector(), data, may_hold_out=labels[rows] != 2)
    assert np.bincount(accuracy.true_labels).tolist() == [12, 12]
    on_test = AccuracyEstimate.from_outcomes(accuracy.true_labels == 1)
    assert (
        accuracy.corrected.low < on_test.low < accuracy.corrected.percent == 50 < on_test.high < accuracy.corrected.high
    )
    assert cross_validate(LeakDetectingCorrector(), data, may_hold_out=labels[rows] == 3) is None


def test_reweighting_corrects_low_confidence_sample():
    clusters = Clusters(8)
    vectors, true_labels = clusters.sample_images([150] * 8)
    logits = 100 * vectors @ clusters.prototypes.T
    is_correct, by_confidence = logits.argmax(axis=1) == true_labels, softmax(logits).max(axis=1).argsort()
    labelled = np.isin(np.arange(len(true_labels)), np.r_[by_confidence[:120], by_confidence[120::12]])
    data = build_fit_data(clusters, vectors, np.where(labelled, true_labels, -1), range(len(true_labels)))

    accuracy = cross_validate(get_corrector_class("none")(), data, np.ones(labelled.sum(), bool))
    assert accuracy.original == accuracy.corrected
    assert 100 * is_correct[labelled].mean() + 10 < accuracy.corrected.percent
    assert accuracy.corrected.low < 100 * is_correct.mean() < accuracy.corrected.high


def test_stratum_weights_cover_pool_with_tied_confidences():
    for labelled in ([1.0] * 5, [0.5, 1, 1, 1, 1], [0.2, 0.3, 0.4, 0.5, 0.6], [0.4]):
        weights = compute_stratum_weights(np.array(labelled), np.array([0.1, 0.45, 0.7, 1]))
        assert weights.sum() == pytest.approx(len(labelled) + 4)

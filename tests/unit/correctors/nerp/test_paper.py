"""The paper's calibration, the ablations and the prior gate of a fitted NeRP."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest

import nerp
from nerp.correctors.base import BaseData, FitData
from nerp.correctors.nerp.calibration import TAUS
from nerp.correctors.nerp.candidates import DELTAS
from nerp.correctors.nerp.corrector import Nerp
from nerp.correctors.nerp.priors import NO_INTERCEPT, Priors
from nerp.features import Features
from nerp.logit_head import LogitHead
from nerp.utils.arrays import normalize_rows

PAIRS = np.array([[0, 1], [2, 3], [4, 5]])
BIAS = np.array([2.5, 0, 2.5, 0, 0, 0])  # the model misclassifies class 1 as 0, and 3 as 2


def make_biased_data(prior, seed=0, image_count=600):
    """Return labelled images of six novel classes, whose features equal their logits, with the text `prior`."""
    rng = np.random.default_rng(seed)
    labels = np.arange(image_count) % 6
    logits = (
        2 * np.eye(6)[labels]
        + 6 * np.eye(3).repeat(2, axis=1)[labels // 2]
        + BIAS
        + rng.normal(0, 0.6, (image_count, 6))
    )
    vectors = logits.astype(np.float32)
    features = Features(vectors, vectors, None, np.arange(image_count), labels, np.zeros(image_count, bool))
    head = LogitHead(1.0, normalize_rows(np.eye(6, dtype=np.float32)), np.ones(1, np.float32))
    priors = Priors(np.array(prior, float), *np.zeros((3, 6)))
    base = BaseData(head, features.take(slice(0)), priors, PAIRS[:0], NO_INTERCEPT)
    return FitData("novel-val", features, head, 0, priors, PAIRS, base)


def compute_accuracy(corrector, data):
    return np.mean(corrector.predict(data.head(data.features)).labels == data.features.labels)


def test_paper_calibration_finds_most_accurate_rule():
    data = make_biased_data([2, 0, 1, 0, 3, 0])
    fitted = Nerp(as_published=True).fit(data)
    assert fitted.find_enabled_edges().tolist() == [True, False, True, False, False, False]
    assert len(np.unique(fitted.delta[:2])) == 1

    logits, subsets = data.features.tuned, [PAIRS[list(mask)] for mask in product([False, True], repeat=3)]
    best_accuracy = max(
        np.mean(nerp.flip(logits, fitted.prior, pairs, tau=tau, delta=delta) == data.features.labels)
        for tau, delta, pairs in product(TAUS[TAUS >= 0], DELTAS, subsets)
    )
    assert compute_accuracy(fitted, data) == best_accuracy


def test_only_paper_calibration_enforces_prior_gate():
    data = make_biased_data([0, 1, 0, 1, 0, 0])  # the prior favours the wrong classes
    published, default = Nerp(as_published=True).fit(data), Nerp().fit(data)
    assert not published.find_enabled_edges().any()
    assert default.find_enabled_edges()[[0, 2]].all()
    assert not default.find_blocked_edges().any()
    assert Nerp(thresholds=(0.5, 1)).fit(data).find_blocked_edges().tolist() == [True, False, True, False, True, True]


@pytest.mark.parametrize("as_published", [False, True])
def test_ablations_share_full_method_calibration(as_published):
    data, test_data, method = (
        make_biased_data([2, 0, 1, 0, 0, 0]),
        make_biased_data([0] * 6, seed=1),
        Nerp(as_published=as_published),
    )
    full_accuracy = compute_accuracy(replace(method).fit(data), test_data)
    ablated = {
        variant.ablation: compute_accuracy(variant.fit(data), test_data)
        for variant in method.create_ablations(tuned=False)
    }
    assert full_accuracy > 0.95 > 0.8 > compute_accuracy(Nerp(thresholds=(9, 0)).fit(data), test_data)
    assert ablated["text-prior"] == ablated["both-priors"] == full_accuracy
    assert ablated["no-evidence-gate"] < 0.7
    assert ablated["no-graph"] != ablated["no-evidence-gate"]

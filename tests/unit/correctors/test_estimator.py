import pickle

import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import cross_val_score

import nerp
from support.clusters import Clusters

NAMES = np.array(["fox", "ant", "dog", "bee"])


@pytest.fixture
def sample_data():
    clusters = Clusters(4)
    features, true_labels = clusters.sample_images([40] * 4)
    return clusters.prototypes, features, true_labels, np.where(np.arange(160) % 4, -1, true_labels)


def test_estimator_matches_pool_head(sample_data):
    prototypes, features, _, labels = sample_data
    estimator = pickle.loads(pickle.dumps(clone(nerp.PoolHeadClassifier(prototypes)).fit(features, labels)))
    head = nerp.PoolHead.fit(features, prototypes, labels=labels)
    assert (estimator.predict(features) == head.predict(features)).all()
    assert estimator.predict_proba(features) == pytest.approx(head.predict_proba(torch.tensor(features)).numpy())
    assert head.predict_proba(features).sum(axis=1) == pytest.approx(1, abs=1e-5)


def test_cross_val_score_scores_only_labelled_images(sample_data):
    prototypes, features, true_labels, labels = sample_data
    estimator = nerp.PoolHeadClassifier(prototypes)
    assert cross_val_score(estimator, features, labels, error_score="raise").mean() > 0.9
    assert cross_val_score(estimator, features, true_labels, scoring="neg_log_loss", error_score="raise").mean() > -0.5


def test_estimator_accepts_string_labels(sample_data):
    prototypes, features, true_labels, labels = sample_data
    names = [NAMES[label] if label >= 0 else -1 for label in labels]
    estimator = nerp.PoolHeadClassifier(prototypes, NAMES)
    with pytest.raises(NotFittedError):
        estimator.predict(features)
    predictions = estimator.fit(features, names).predict(features)
    assert np.mean(predictions == NAMES[true_labels]) > 0.9
    assert (estimator.classes_[estimator.predict_proba(features).argmax(axis=1)] == predictions).all()
    with pytest.raises(ValueError, match="'cat', which is neither"):
        estimator.fit(features, ["cat"] * 160)


def test_class_balance_follows_prototype_order(sample_data):
    prototypes, features, _, _ = sample_data
    fractions = [0.7, 0.1, 0.1, 0.1]
    estimator = nerp.PoolHeadClassifier(prototypes, NAMES, class_balance=fractions).fit(features)
    expected = nerp.PoolHead.fit(features, prototypes, class_balance=fractions).predict_proba(features)
    assert estimator.predict_proba(features) == pytest.approx(expected[:, NAMES.argsort()], abs=1e-3)

import numpy as np

from nerp.classifier.review import selection
from nerp.correctors.pool.settings import load_settings
from support.clusters import Clusters


def test_selection_covers_unlabelled_classes():
    features, true_labels = Clusters(6).sample_images([40] * 6)
    labelled = (true_labels < 2) & (np.arange(240) % 10 == 0)
    rows, sizes = selection.select_samples_to_label(features, np.full(240, 0.5), labelled, 4)
    assert sorted(true_labels[rows]) == [2, 3, 4, 5]
    assert sizes.min() > 20
    all_rows, _ = selection.select_samples_to_label(features, np.ones(240), labelled, 1000)
    assert sorted(all_rows) == np.flatnonzero(~labelled).tolist()


def test_selection_prefers_low_confidence():
    features, true_labels = Clusters(4).sample_images([40] * 4)
    rows, _ = selection.select_samples_to_label(features, np.where(true_labels == 2, 0.3, 1), np.zeros(160, bool), 1)
    assert true_labels[rows] == [2]


def test_label_errors_rank_first_except_singleton_class():
    clusters = Clusters(6)
    features, labels = clusters.sample_images([20] * 5 + [1])
    corrupted_rows = np.arange(0, 100, 10)
    labels[corrupted_rows] = (labels[corrupted_rows] + 1) % 5
    probabilities = selection.predict_out_of_fold(features, labels, clusters.prototypes, load_settings())
    error_rows = selection.find_label_errors(probabilities, labels)
    assert np.isin(error_rows[:10], corrupted_rows).sum() >= 9
    assert 100 not in error_rows

"""Out-of-distribution detection on synthetic features."""

import numpy as np
import pytest

from nerp.classifier.ood_detection import UnknownDetector
from nerp.correctors.pool.samples import Samples
from nerp.correctors.pool.settings import load_settings
from support.clusters import Clusters, normalize_vectors


def fit_detector(clusters, features):
    samples = Samples.from_arrays(features, np.full(len(features), -1), clusters.prototypes)
    return UnknownDetector.fit(samples, load_settings())


def compute_flag_rate(detector, features):
    return np.mean(detector.compute_scores(features) > detector.compute_threshold(0.05))


def test_detector_flags_outliers_at_calibrated_rate():
    clusters = Clusters(8)
    (pool, _), (held_out, _) = clusters.sample_images([60] * 8), clusters.sample_images([200] * 8)
    outliers = normalize_vectors(clusters.random.normal(size=(240, 64)))
    for detector in (fit_detector(clusters, pool), fit_detector(clusters, np.concatenate([pool, outliers[:40]]))):
        assert [compute_flag_rate(detector, pool), compute_flag_rate(detector, held_out)] == pytest.approx(
            [0.05, 0.05], abs=0.025
        )
        assert compute_flag_rate(detector, outliers[40:]) > 0.95


def test_detector_accepts_unrepresented_class():
    clusters = Clusters(8, bias=0)
    detector = fit_detector(clusters, clusters.sample_images([60] * 4)[0])
    assert compute_flag_rate(detector, clusters.sample_images([0] * 4 + [100] * 4)[0]) < 0.3


def test_detector_handles_degenerate_inputs():
    clusters = Clusters(3)
    features, labels = clusters.sample_images([3] * 3)
    assert fit_detector(clusters, features) is None
    identical = Samples.from_arrays(features[:1].repeat(18, axis=0), labels.repeat(2), clusters.prototypes)
    assert np.isfinite(UnknownDetector.fit(identical, load_settings()).compute_scores(features)).all()

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

from nerp.evaluation.metrics import compute_calibration_error, compute_classification_metrics, compute_wilson_interval


@given(st.integers(0, 500), st.integers(0, 500))
def test_wilson_interval_matches_scipy(correct_count, error_count):
    if not correct_count + error_count:
        with pytest.raises(ValueError, match="total_count must be positive"):
            compute_wilson_interval(0, 0)
        return
    expected = binomtest(correct_count, correct_count + error_count).proportion_ci(method="wilson")
    assert compute_wilson_interval(correct_count, correct_count + error_count) == pytest.approx(
        [100 * bound for bound in expected], abs=1e-5
    )


def test_calibration_error_weights_bins_by_image_count():
    assert compute_calibration_error([0.75] * 4, [True, True, True, False]) == 0
    # The last bin is overconfident by 0.98 in total, and the bin of 0.5 underconfident by 0.5. They must not cancel.
    assert compute_calibration_error([1.0, 0.98, 0.5, 0.0], [True, False, True, False]) == pytest.approx(100 * 1.48 / 4)


def test_metrics_match_manual_calculation():
    true_labels, ranked = [0, 0, 0, 0, 1, 2], [[0, 1], [0, 2], [3, 0], [3, 1], [1, 0], [1, 2]]
    metrics = compute_classification_metrics(true_labels, ranked, [0.9] * 6, class_count=4)
    expected = {"accuracy": 50, "balanced_accuracy": 50, "top_k_accuracy": 500 / 6, "calibration_error": 40}
    assert {name: metrics.overall[name] for name in expected} == pytest.approx(expected)
    np.testing.assert_array_equal(metrics.precision, [100, 50, np.nan, 0])
    np.testing.assert_array_equal(metrics.recall, [50, 100, 0, np.nan])
    assert metrics.confusions.tolist() == [[0, 3, 2], [2, 1, 1]]

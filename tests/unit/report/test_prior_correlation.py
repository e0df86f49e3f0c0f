"""The regression of over-prediction on the prior."""

import pytest

from nerp.report import prior_correlation


@pytest.mark.parametrize(
    ("predicted", "verdict"),
    [
        ([5, 8, 9, 11, 12, 15], "positive"),
        ([15, 12, 11, 9, 8, 5], "negative"),
        ([9, 12, 8, 10, 9, 12], "not_significant"),
        ([10] * 6, "undefined"),
    ],
)
def test_verdict_follows_correlation(predicted, verdict):
    nulls = [None] * 7
    priors = {"text": list(range(7)), "image": [0] * 7, "text_residual": nulls, "image_residual": nulls}
    regressions = prior_correlation.fit_prior_regressions(
        priors, image_counts=[10] * 6 + [0], prediction_counts=[*predicted, 3]
    )
    assert {row["prior_type"]: row["verdict"] for row in regressions} == {
        "text + image": verdict,
        "text": verdict,
        "image": "undefined",
    }

"""Fit the logistic models of the pool's filters and of the unknown score."""

from dataclasses import replace

import numpy as np
from sklearn.linear_model import LogisticRegression

from benchmarks.head.scenarios import sample_episodes, sample_open_set_episode
from nerp.classifier import ood_detection
from nerp.correctors.pool import filtering
from nerp.utils.arrays import UNLABELLED

CLEAN_SCENARIOS = ("natural/new", "long-tail", "dominant", "partial")
# Excluding a relevant image costs more than keeping an unrelated one.
OUTLIER_WEIGHTS = {True: 0.03, False: 0.05}
UNRELATED_POOL_WEIGHTS = {True: 1, False: 2}


def fit_logistic_models(problems, settings_by_left_out):
    """Return `settings_by_left_out` with the three models, each fitted without the dataset that is its key."""
    for field, iter_rows in (
        ("outlier_model", _iter_outlier_rows),
        ("unrelated_pool_model", _iter_pool_rows),
        ("unknown_model", _iter_unknown_rows),
    ):
        rows = [
            (problem.dataset_name, *row)
            for problem in problems
            for row in iter_rows(problem, settings_by_left_out[problem.dataset_name])
        ]
        dataset_names, statistics, targets, weights = map(np.array, zip(*rows, strict=True))
        settings_by_left_out = {
            dataset_name: replace(
                settings, **{field: _fit_coefficients(statistics, targets, weights * (dataset_names != dataset_name))}
            )
            for dataset_name, settings in settings_by_left_out.items()
        }
    return settings_by_left_out


def _fit_coefficients(statistics, targets, weights):
    """The last column of `statistics` is 1, and its coefficient is the intercept."""
    inputs = statistics[weights > 0, :-1]
    mean = inputs.mean(axis=0)
    std = inputs.std(axis=0)
    model = LogisticRegression(alpha=0.1, max_iter=1000)
    model.fit((inputs - mean) / std, targets[weights > 0], weights[weights > 0])
    slopes = model.coef_[0] / std
    return np.append(slopes, model.intercept_ - slopes @ mean).round(2).tolist()


def _iter_outlier_rows(problem, _settings):
    for scenario in ("half-unrelated", *CLEAN_SCENARIOS):
        for episode in sample_episodes(problem, scenario, 2):
            is_outlier = episode.true_labels[episode.canonical_rows] == UNLABELLED
            statistics = filtering.compute_sample_statistics(episode.to_samples(), np.zeros_like(is_outlier))
            for row, target in zip(statistics[::8], is_outlier[::8], strict=True):
                yield row, target, OUTLIER_WEIGHTS[target]


def _iter_pool_rows(problem, settings):
    for scenario in ("only-unrelated", "half-unrelated", *CLEAN_SCENARIOS):
        for episode in sample_episodes(problem, scenario, 2):
            samples = episode.to_samples()
            kept = ~np.logical_or(*filtering.find_outliers_and_duplicates(samples, settings))
            statistics = filtering.compute_pool_statistics(samples.select_rows(kept))
            # A pool that is still half unrelated after filtering counts as wholly unrelated.
            probability = min(1, 2 * np.mean(episode.true_labels[episode.canonical_rows][kept] == UNLABELLED))
            yield statistics, True, UNRELATED_POOL_WEIGHTS[True] * probability
            yield statistics, False, UNRELATED_POOL_WEIGHTS[False] * (1 - probability)


def _iter_unknown_rows(problem, settings):
    for shots in (0, 4):
        episode = sample_open_set_episode(problem, shots, 0)
        detector = ood_detection.UnknownDetector.fit(episode.to_samples(), settings)
        if detector is None:
            continue
        unlisted = episode.test_labels >= len(episode.prototypes)
        # Images of unlisted classes are the hardest to detect.
        groups = [(episode.test_features[~unlisted], False, 1), (episode.test_features[unlisted], True, 3)]
        if problem.unrelated:
            groups.append((problem.unrelated.features, True, 0.5))
        for features, target, weight in groups:
            values, _ = ood_detection.compute_statistics(
                features, detector.exemplars, detector.spacings, detector.prototypes
            )
            for z_scores in ((values - detector.mean) / detector.std).clip(-6, 6):
                yield [*z_scores, 1], target, weight

"""Measure the labelling loop: probabilities, the unknown flag, sample selection, label errors and `fit`'s intervals.

Each dataset uses the settings that were selected without it. The cleanlab row needs `pip install cleanlab`.
"""

from collections import defaultdict
from dataclasses import replace
from importlib.util import find_spec
from unittest.mock import patch

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import cross_val_predict

from benchmarks.accuracy.data import print_table
from benchmarks.head.scenarios import Scenario, sample_episode, sample_episodes, sample_open_set_episode
from benchmarks.head.tune import load_left_out_settings
from nerp.classifier.cross_validation import cross_validate
from nerp.classifier.ood_detection import UnknownDetector
from nerp.classifier.review import selection
from nerp.config.options import DEFAULT_UNKNOWN_RATE
from nerp.correctors.base import BaseData, FitData
from nerp.correctors.nerp.priors import NO_INTERCEPT, Priors
from nerp.correctors.pool.corrector import Pool
from nerp.correctors.pool.filtering import find_outliers_and_duplicates
from nerp.correctors.pool.head import fit_head
from nerp.correctors.pool.samples import LOGIT_SCALE
from nerp.evaluation.metrics import compute_calibration_error
from nerp.features import Features
from nerp.logit_head import LogitHead
from nerp.utils.arrays import UNLABELLED, rank_in_group, softmax


def print_measurements(data, problems, part_names):
    for part_name in part_names:
        heading, iter_values = PARTS[part_name]
        values = defaultdict(lambda: defaultdict(list))
        for problem in problems:
            for key, value in iter_values(problem, load_left_out_settings(data, problem.dataset_name)):
                values[key][problem.dataset_name].append(value)
        rows = []
        for key, values_by_dataset in values.items():
            means = [np.mean(draws) for draws in values_by_dataset.values()]
            rows.append((*key, f"{np.mean(means):.1f}", f"{min(means):.1f}", f"{max(means):.1f}"))
        print_table(f"{problems[0].backbone}: {heading}", ("evidence", "method", "mean", "minimum", "maximum"), rows)


def iter_calibration_errors(problem, settings):
    random = np.random.default_rng(0)
    for scenario in ("long-tail", "dominant", "natural", "natural/new", "1-shot+pool", "4-shot", "4-shot+pool"):
        for episode in sample_episodes(problem, scenario, 2):
            corrected = _fit_episode(episode, settings).predict_proba(episode.test_features)
            zero_shot = softmax(LOGIT_SCALE * episode.test_features @ episode.prototypes.T)
            for method, probabilities in (("zero-shot", zero_shot), ("pool", corrected)):
                is_correct = probabilities.argmax(axis=1) == episode.test_labels
                yield (scenario, method), compute_calibration_error(probabilities.max(axis=1), is_correct)
            # The error of a perfectly calibrated model on a test set of this size.
            confidence = corrected.max(axis=1)
            is_correct = random.random(len(confidence)) < confidence
            yield (scenario, "sampling noise"), compute_calibration_error(confidence, is_correct)


def iter_unknown_scores(problem, settings):
    for evidence, shots in (("pool", 0), ("4-shot", 4)):
        episode = sample_open_set_episode(problem, shots, 1)
        head = _fit_episode(episode, settings)
        detector = UnknownDetector.fit(episode.to_samples(), settings)
        listed = episode.test_labels < len(episode.prototypes)
        unknown_features = {"unlisted": episode.test_features[~listed]}
        if problem.unrelated:
            unknown_features["unrelated"] = problem.unrelated.features
        for kind, other_features in unknown_features.items():
            features = np.concatenate([episode.test_features[listed], other_features])
            is_unknown = np.arange(len(features)) >= listed.sum()
            scores = {
                "unknown_score": detector.compute_scores(features) if detector else np.zeros(len(features)),
                "top score": -head.predict_proba(features).max(axis=1),
                "nearest cosine": -(features @ episode.features.T).max(axis=1),
            }
            for method, values in scores.items():
                yield (evidence, f"{kind}: {method}"), 100 * roc_auc_score(is_unknown, values)
    for scenario in ("natural/new", "partial"):
        (episode,) = sample_episodes(problem, scenario, 1)
        detector = UnknownDetector.fit(episode.to_samples(), settings)
        if detector:
            passes = detector.compute_scores(episode.test_features) <= detector.compute_threshold(DEFAULT_UNKNOWN_RATE)
            yield (scenario, "test images that pass"), 100 * passes.mean()


def iter_selection_accuracies(problem, settings):
    episode = sample_episode(problem, Scenario(test="new"), 0)
    count = 2 * len(episode.prototypes)
    random_rows = problem.create_generator().permutation(len(episode.labels))
    confidence = _fit_episode(episode, settings).predict_proba(episode.features).max(axis=1)
    selections = {
        "no labels": [],
        "review": _select_as_review(episode, settings, count),
        "random": random_rows[:count],
        "lowest score": confidence.argsort()[:count],
        "twice as many, random": random_rows[: 2 * count],
    }
    for method, rows in selections.items():
        labels = np.where(np.isin(np.arange(len(episode.labels)), rows), episode.true_labels, UNLABELLED)
        head = _fit_episode(replace(episode, labels=labels), settings)
        yield ("two per class", method), episode.compute_accuracy(head.predict(episode.test_features))


def iter_label_error_precisions(problem, settings):
    dataset = problem.dataset
    random = problem.create_generator()
    class_count = len(dataset.prototypes)
    error_count = len(dataset.labels) // 10
    means = np.array([dataset.features[dataset.labels == label].mean(axis=0) for label in range(class_count)])
    nearest_classes = ((means[:, None] - means) ** 2).sum(axis=2).argsort(axis=1)[:, 1]
    error_rows = random.permutation(len(dataset.labels))[:error_count]
    wrong_labels = {
        "any other class": (dataset.labels[error_rows] + random.integers(1, class_count, error_count)) % class_count,
        "the nearest class": nearest_classes[dataset.labels[error_rows]],
    }
    for kind, replacements in wrong_labels.items():
        labels = dataset.labels.copy()
        labels[error_rows] = replacements
        probabilities = selection.predict_out_of_fold(dataset.features, labels, dataset.prototypes, settings)
        rankings = {"review": selection.find_label_errors(probabilities, labels)}
        if find_spec("cleanlab"):
            rankings["cleanlab"] = _rank_with_cleanlab(dataset.features, labels)
        for method, rows in rankings.items():
            yield (kind, method), 100 * np.isin(rows[:error_count], error_rows).sum() / error_count


def iter_interval_coverage(problem, settings):
    for draw, (shots, has_pool) in enumerate([(2, False), (4, False), (4, True)]):
        episode = sample_episode(problem, Scenario(test="new"), draw)
        labelled = rank_in_group(episode.true_labels) < shots
        rows = labelled | has_pool
        labels = np.where(labelled, episode.true_labels, UNLABELLED)
        episode = replace(episode, features=episode.features[rows], labels=labels[rows])
        with (
            patch("nerp.correctors.pool.corrector.load_settings", return_value=settings),
            patch("nerp.classifier.cross_validation.load_settings", return_value=settings),
        ):
            accuracy = cross_validate(Pool(), _build_fit_data(episode), np.ones(labelled.sum(), bool))
        actual = episode.compute_accuracy(_fit_episode(episode, settings).predict(episode.test_features))
        evidence = f"{shots} per class" + " and a pool" * has_pool
        yield (evidence, "coverage"), 100 * (accuracy.corrected.low <= actual <= accuracy.corrected.high)
        yield (evidence, "estimate minus actual"), accuracy.corrected.percent - actual
        yield (evidence, "width"), accuracy.corrected.high - accuracy.corrected.low


PARTS = {
    "calibration": ("expected calibration error", iter_calibration_errors),
    "unknown": ("AUROC of the unknown score, and the percentage of images that pass", iter_unknown_scores),
    "selection": ("accuracy on new images after labelling images of a pool", iter_selection_accuracies),
    "label-errors": ("precision at the number of label errors, a tenth of all labels", iter_label_error_precisions),
    "intervals": ("the 95% interval from cross-validation, against the accuracy on new images", iter_interval_coverage),
}


def _fit_episode(episode, settings):
    return fit_head(episode.to_samples(), LOGIT_SCALE, settings)


def _select_as_review(episode, settings, count):
    """Return the rows of the pool that `nerp review` lists."""
    rows = episode.canonical_rows[~np.logical_or(*find_outliers_and_duplicates(episode.to_samples(), settings))]
    confidence = _fit_episode(episode, settings).predict_proba(episode.features[rows]).max(axis=1)
    selected, _ = selection.select_samples_to_label(
        episode.features[rows], confidence, np.zeros(len(rows), bool), count
    )
    return rows[selected]


def _build_fit_data(episode):
    """Build what `nerp fit` passes to a corrector of a zero-shot model."""
    class_count = len(episode.prototypes)
    no_pairs = np.empty((0, 2), int)
    digests = [f"{row * 7919 % 10007:05}" for row in range(len(episode.labels))]
    features = Features.from_arrays(episode.features, episode.features, None, digests, "")
    features = replace(features, labels=episode.labels)
    head = LogitHead(LOGIT_SCALE, episode.prototypes, np.ones(1))
    priors = Priors(*np.zeros((4, class_count)))
    base = BaseData(head, features.take(episode.labels != UNLABELLED), priors, no_pairs, NO_INTERCEPT)
    return FitData("pool", features, head, class_count, priors, no_pairs, base)


def _rank_with_cleanlab(features, labels):
    """Use its default ranking, from cross-validated logistic regression on standardized features."""
    from cleanlab.rank import get_label_quality_scores

    inputs = (features - features.mean(axis=0)) / np.sqrt(features.var(axis=0).sum())
    model = LogisticRegression(alpha=1 / 30, max_iter=200)
    probabilities = cross_val_predict(model, inputs, labels, method="predict_proba")
    return get_label_quality_scores(labels, probabilities).argsort()

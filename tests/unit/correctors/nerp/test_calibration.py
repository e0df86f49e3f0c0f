from dataclasses import replace
from itertools import combinations
from math import inf

import numpy as np
import pytest

import nerp
from nerp.correctors.base import BaseData, FitData
from nerp.correctors.blend import Blend
from nerp.correctors.nerp import corrector
from nerp.correctors.nerp.calibration import Calibration, CalibrationLimits, select_calibration
from nerp.correctors.nerp.candidates import CalibrationBatch
from nerp.correctors.nerp.priors import NO_INTERCEPT, Priors, compute_class_priors, compute_intercept
from nerp.features import Features
from nerp.logit_head import LogitHead, ModelOutput


def test_priors_match_formulas():
    t, t0 = np.array([[1.0, 0], [0, 1]]), np.array([[0.6, 0.8], [0.8, 0.6]])
    priors = compute_class_priors(t, t0, u=np.array([0.0, 1]), u0=np.array([1.0, 0]), v=np.array([0.0, 1]), s=10)
    np.testing.assert_allclose(list(vars(priors).values()), [[10, 0], [8, 6], [10, -10], [8, -4]])


def test_intercept_counts_each_pair_once():
    rng = np.random.default_rng(0)
    logits, prior = rng.normal(size=(30, 6)), rng.normal(size=6)
    ordered = [(i, j) if prior[i] >= prior[j] else (j, i) for i, j in combinations(range(6), 2)]
    expected = np.mean([(logits[:, i] - logits[:, j]).mean() - (prior[i] - prior[j]) for i, j in ordered])
    assert compute_intercept(logits.mean(axis=0), prior) == pytest.approx(expected)
    assert abs(expected) > 0.1


def make_biased_problem(pair_count, images_per_class):
    """Return logits, labels, a prior and pairs where each odd class is misclassified as the preceding even class."""
    labels = np.repeat(np.arange(2 * pair_count), images_per_class)
    logits = np.zeros((len(labels), 2 * pair_count))
    logits[np.arange(len(labels)), labels] = 5
    logits[np.arange(len(labels)), labels // 2 * 2] = np.where(labels % 2, 5.4, 9)
    return logits, labels, np.tile([1.2, 0], pair_count), np.arange(2 * pair_count).reshape(-1, 2)


def test_shared_rule_uses_most_conservative_thresholds():
    calibration = nerp.calibrate(*make_biased_problem(pair_count=10, images_per_class=2), transfer=True)
    assert (calibration.tau, calibration.delta, calibration.wins.sum(), calibration.losses.sum()) == (1.0, 0.5, 20, 0)


def test_calibration_selects_prior_type_and_applies_intercept():
    logits, labels, prior, pairs = make_biased_problem(pair_count=10, images_per_class=2)
    calibration = select_calibration(
        lambda: [CalibrationBatch(logits, labels, np.ones(len(labels)))],
        {("plain", "plain"): (-9 * prior, 0), ("residual", "plain"): (prior, 1)},
        pairs,
        CalibrationLimits(),
        transfer=True,
    )
    assert (calibration.text_prior_type, calibration.image_prior_type, calibration.tau, calibration.intercept) == (
        "residual",
        "plain",
        2.0,
        1,
    )


@pytest.mark.parametrize(("pair_count", "images_per_class"), [(2, 100), (5, 1), (10, 0)])
def test_transfer_declines_on_insufficient_evidence(pair_count, images_per_class):
    calibration = nerp.calibrate(*make_biased_problem(pair_count, images_per_class), transfer=True)
    assert (calibration.tau, "No rule" in calibration.reason or "no images" in calibration.reason) == (inf, True)


@pytest.mark.parametrize("as_probabilities", [False, True])
def test_per_edge_deltas_can_oppose_prior(as_probabilities):
    logits, labels, prior, pairs = make_biased_problem(pair_count=3, images_per_class=20)
    logits[labels == 3, 2] = 7.8  # this edge requires a larger δ
    logits[labels == 5, 4] = 1  # this edge requires no flip
    calibration = nerp.calibrate(logits, np.eye(6)[labels] if as_probabilities else labels, -prior, pairs)
    assert calibration.delta.tolist() == [[0.5, -inf], [3.0, -inf], [-inf, -inf]]
    assert (nerp.flip(logits, -prior, pairs, **calibration.rule) == labels).all()


@pytest.mark.parametrize("as_probabilities", [False, True])
def test_add_edges_adds_only_missing_confusions(as_probabilities):
    logits, labels, prior, pairs = make_biased_problem(pair_count=3, images_per_class=20)
    logits[0, 5] = 18  # an outlier whose margin exceeds every δ
    targets = 0.9 * np.eye(6)[labels] + 0.1 / 6 if as_probabilities else labels
    assert not len(nerp.calibrate(logits, targets, prior, pairs[:1]).added)
    calibration = nerp.calibrate(logits, targets, prior, pairs[:1], add_edges=True)
    assert calibration.added.tolist() == [[2, 3], [4, 5]]
    assert (nerp.flip(logits, prior, [*pairs[:1], *calibration.added], **calibration.rule) == labels)[1:].all()
    assert calibration.wins.shape == (6,)


def test_soft_labels_need_fewer_images_than_hard_labels():
    logits, labels, prior, pairs = make_biased_problem(pair_count=2, images_per_class=2)
    assert nerp.calibrate(logits, labels, prior, pairs).tau == inf
    calibration = nerp.calibrate(logits, 0.9 * np.eye(4)[labels] + 0.025, prior, pairs)
    assert (nerp.flip(logits, prior, pairs, **calibration.rule) == labels).all()
    assert nerp.calibrate(logits, np.full((8, 4), 0.25), prior, pairs).tau == inf


def make_noisy_problem(seed, image_count=300, class_count=8):
    rng = np.random.default_rng(seed)
    labels = rng.integers(class_count, size=image_count)
    logits = (
        2 * np.eye(class_count)[labels]
        + rng.normal(size=(image_count, class_count))
        + 1.5 * rng.normal(size=class_count)
    )
    return logits, labels, rng.normal(size=class_count), np.array(list(combinations(range(class_count), 2)))


@pytest.mark.parametrize("seed", range(10))
def test_outcome_counts_match_flip_and_ignore_order(seed):
    logits, labels, prior, pairs = make_noisy_problem(seed)
    calibration = nerp.calibrate(logits, labels, prior, pairs)
    flipped = nerp.flip(logits, prior, pairs, **calibration.rule)
    result = nerp.score(flipped, logits.argmax(axis=1), labels)
    assert (result.fixed, result.broken) == (calibration.wins.sum(), calibration.losses.sum())
    assert result.gain > 5

    rows, order = (np.random.default_rng(seed).permutation(length) for length in logits.shape)
    inverse_order = order.argsort()
    shuffled = logits[rows][:, order], prior[order], inverse_order[pairs]
    permuted_calibration = nerp.calibrate(shuffled[0], inverse_order[labels[rows]], *shuffled[1:])
    assert (order[nerp.flip(*shuffled, **permuted_calibration.rule)] == flipped[rows]).all()


@pytest.mark.parametrize("transfer", [False, True])
def test_calibration_declines_for_unbiased_model(transfer):
    declined_count = 0
    for seed in range(100):
        rng = np.random.default_rng(seed)
        labels = rng.integers(20, size=200)
        logits = 2 * np.eye(20)[labels] + 2**0.5 * rng.normal(size=(200, 20))
        pairs = rng.integers(20, size=(60, 2))
        declined_count += nerp.calibrate(logits, labels, rng.normal(size=20), pairs, transfer=transfer).tau == inf
    assert declined_count >= 98


def make_base_fit_data(logits, base_count, class_priors=None):
    """Return `FitData` with one labelled image that has `logits`."""
    class_count, pairs = len(logits), np.array([[0, 1]])
    head, image = LogitHead(1.0, np.eye(class_count), np.ones(1), np.eye(class_count)), np.array([logits])
    features = Features(image, image, None, np.arange(1), np.zeros(1, int), np.zeros(1, bool))
    base = BaseData(head, features, class_priors, pairs, NO_INTERCEPT)
    return FitData("base", features, head, base_count, class_priors, pairs, base)


def test_blend_ranks_base_classes_by_tuned_logits():
    tuned = np.array([[9.0, 8, 5, 4], [9.0, 8, 5, 4]])
    output = ModelOutput(tuned, np.array([[5.0, 7, 6, 3], [5.0, 6, 7, 6.5]]), tuned)
    data = make_base_fit_data([0.0, 0, 4, 0], base_count=2)
    blend = Blend().fit(data)
    assert blend.prior.tolist() == [0, 0, 0.5, -0.5]
    assert blend.predict(output).labels.tolist() == [0, 3]
    assert Blend().fit(replace(data, evidence="none")).predict(output).labels.tolist() == [1, 2]
    assert not Blend().fit(replace(data, head=replace(data.head, zero_shot=None))).prior.any()


def test_each_ablation_disables_one_component(monkeypatch):
    def select_fixed_calibration(iter_batches, priors, *args, **kwargs):
        return Calibration(1.75, 1, 1.0, *min(priors))

    monkeypatch.setattr(corrector, "select_calibration", select_fixed_calibration)
    data = make_base_fit_data([1.0, 0, 0], 3, Priors(*np.array([[1.0, 0, 0], [0.5, 0, 0], [0, 0, 0], [0, 0, 0]])))
    logits = np.array([[3.0, 2.5, 0], [9.0, 2.5, 0], [3.0, 0, 2.5]])
    corrected = {
        variant.ablation: variant.fit(data).predict(ModelOutput(logits, logits, logits)).labels.tolist()
        for variant in corrector.Nerp().create_ablations(tuned=True)
    }
    assert corrected == {
        "text-prior": [1, 0, 0],
        "image-prior": [0, 0, 0],
        "both-priors": [1, 0, 0],
        "residual-priors": [0, 0, 0],
        "no-intercept": [0, 0, 0],
        "no-evidence-gate": [1, 1, 1],
        "no-graph": [1, 0, 2],
    }

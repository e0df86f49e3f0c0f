"""The pool head, on synthetic clusters whose prompts are noisy and biased, as CLIP's are."""

import numpy as np
import pytest
import torch

import nerp
from nerp.correctors.pool import candidates, geometry
from nerp.correctors.pool import head as head_module
from support.clusters import Clusters, normalize_vectors

CLASS_SIZES = {
    "even": [60] * 10,
    "long-tail": [150, 100, 70, 50, 35, 25, 18, 12, 9, 7],
    "dominant": [270] + [30] * 9,
    "two-classes": [150, 150] + [0] * 8,
}


def compute_accuracies(clusters, head, sizes):
    """Return the accuracy of `head` and the zero-shot accuracy on new images, in percent."""
    features, labels = clusters.sample_images(sizes)
    zero_shot_labels = (features @ clusters.prototypes.T).argmax(axis=1)
    return 100 * np.mean(head.predict(features) == labels), 100 * np.mean(zero_shot_labels == labels)


def compute_gain(clusters, sizes, test_sizes=None, extra_features=(), **options):
    features = np.vstack([clusters.sample_images(sizes)[0], *extra_features])
    head = nerp.PoolHead.fit(features, clusters.prototypes, **options)
    corrected, zero_shot = compute_accuracies(clusters, head, test_sizes or sizes)
    return corrected - zero_shot


def fit_with_shots(clusters, shots, pool_sizes):
    labelled_features, labels = clusters.sample_images([shots] * len(pool_sizes))
    pool, _ = clusters.sample_images(pool_sizes)
    labels = np.append(labels, np.full(len(pool), -1))
    return nerp.PoolHead.fit(np.vstack([labelled_features, pool]), clusters.prototypes, labels=labels)


def sample_unrelated_features(count):
    """Imitate photographs of other subjects: more diverse, along other directions, and further from every prompt."""
    random = np.random.default_rng(1)
    topics = normalize_vectors(random.normal(size=(8, 64)) * (np.arange(64) > 1))
    domain, neutral = np.eye(2, 64)
    return normalize_vectors(domain - 0.25 * neutral + 0.4 * random.normal(size=(count, 8)) @ topics)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("mix", CLASS_SIZES)
def test_head_gains_on_new_images_of_any_mix(seed, mix):
    # With two classes, the prompts' errors look like further classes, which a conservative head preserves.
    min_gain = 0 if mix == "two-classes" else 1
    assert compute_gain(Clusters(10, seed), CLASS_SIZES[mix]) > min_gain
    assert compute_gain(Clusters(10, seed), CLASS_SIZES[mix], same_mix=True) > min_gain


@pytest.mark.parametrize("mix", CLASS_SIZES)
def test_default_head_gains_on_pool_and_removes_no_bias(mix):
    clusters = Clusters(10)
    features, labels = clusters.sample_images(CLASS_SIZES[mix])
    head = nerp.PoolHead.fit(features, clusters.prototypes)
    zero_shot_labels = (features @ clusters.prototypes.T).argmax(axis=1)
    assert np.mean(head.predict(features) == labels) > np.mean(zero_shot_labels == labels) + 0.01
    assert not head.prior.any()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("mix", "class_balance"), [("even", "even"), ("long-tail", CLASS_SIZES["long-tail"])])
def test_known_class_balance_removes_strong_bias(seed, mix, class_balance):
    known = compute_gain(Clusters(10, seed, bias=3), CLASS_SIZES[mix], class_balance=class_balance)
    assert known > compute_gain(Clusters(10, seed, bias=3), CLASS_SIZES[mix]) + 5


def test_class_with_zero_fraction_remains_predictable():
    clusters = Clusters(6, bias=0.3)
    assert compute_gain(clusters, [60] * 4 + [0] * 2, [0] * 4 + [200] * 2, class_balance=[1] * 4 + [0] * 2) > -10


@pytest.mark.parametrize("class_balance", ["uniform", [0.5, 0.5], [1, -1, 1], [0, 0, 0], [1, np.nan, 1]])
def test_invalid_class_balance_is_rejected(class_balance):
    with pytest.raises(ValueError, match="class_balance"):
        nerp.PoolHead.fit(np.eye(3), np.eye(3), class_balance=class_balance)


@pytest.mark.parametrize("seed", range(3))
def test_labels_distinguish_even_pool_from_dominant_class(seed):
    clusters = Clusters(10, seed, bias=3)
    assert fit_with_shots(clusters, 4, CLASS_SIZES["even"]).balance_confidence > 0.8
    assert fit_with_shots(clusters, 4, CLASS_SIZES["dominant"]).balance_confidence < 0.2


@pytest.mark.parametrize("shots", [0, 1])
def test_neighbours_sharing_nuisance_cause_no_loss(shots):
    clusters = Clusters(3, bias=0)
    features, labels = clusters.sample_images([60] * 3)
    prompt_basis = np.linalg.qr(clusters.prototypes.T)[0]
    identities = clusters.random.normal(size=(30, 64))
    identities = normalize_vectors(identities - identities @ prompt_basis @ prompt_basis.T)
    features = normalize_vectors(features + identities[np.arange(180) % 30])
    head = nerp.PoolHead.fit(features, clusters.prototypes, labels=np.where(np.arange(180) % 61 < shots, labels, -1))
    zero_shot_labels = (features @ clusters.prototypes.T).argmax(axis=1)
    assert np.mean(head.predict(features) == labels) > np.mean(zero_shot_labels == labels) - 0.01


@pytest.mark.parametrize("seed", range(3))
def test_pool_of_two_classes_causes_no_loss_on_all_classes(seed):
    assert compute_gain(Clusters(10, seed), [100, 100] + [0] * 8, [100] * 10) > -0.5


@pytest.mark.parametrize("seed", range(3))
def test_outliers_and_near_duplicates_are_excluded(seed):
    clusters = Clusters(10, seed)
    features, _ = clusters.sample_images([40] * 10)
    copies = normalize_vectors(features[:5].repeat(30, axis=0) + 0.003 * clusters.random.normal(size=(150, 64)))
    clean = nerp.PoolHead.fit(features, clusters.prototypes)
    mixed = nerp.PoolHead.fit(np.vstack([features, sample_unrelated_features(400), copies]), clusters.prototypes)
    assert (clean.unrelated, clean.duplicates) == (0, 0)
    assert 300 <= mixed.unrelated <= 410  # a higher recall would also exclude images of a broad class
    assert 130 <= mixed.duplicates <= 150
    assert compute_accuracies(clusters, mixed, [200] * 10)[0] > compute_accuracies(clusters, clean, [200] * 10)[0] - 3


@pytest.mark.parametrize("seed", range(3))
def test_wholly_unrelated_pool_causes_no_loss(seed):
    assert compute_gain(Clusters(10, seed), [0] * 10, [200] * 10, [sample_unrelated_features(400)]) > -0.5


@pytest.mark.parametrize("scale", [1, 35, 1000])
def test_logit_scale_changes_no_label(scale):
    clusters = Clusters(8)
    features, _ = clusters.sample_images([30] * 8)
    default = nerp.PoolHead.fit(features, clusters.prototypes, class_balance="even")
    scaled = nerp.PoolHead.fit(features, clusters.prototypes, class_balance="even", logit_scale=scale)
    assert (default.predict(features) == scaled.predict(features)).all()
    np.testing.assert_allclose(scaled.prior, default.prior * scale / 100, rtol=1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_labels_replace_uninformative_prompts(seed):
    clusters = Clusters(6, seed)
    clusters.prototypes = np.roll(clusters.prototypes, 1, axis=0)
    one_shot, four_shots, with_pool = (
        compute_accuracies(clusters, fit_with_shots(clusters, shots, [pool_size] * 6), [200] * 6)[0]
        for shots, pool_size in ((1, 0), (4, 0), (4, 50))
    )
    assert 60 < one_shot < four_shots <= with_pool


@pytest.mark.parametrize("shots", [0, 2])
def test_truncated_em_matches_dense_em(shots, monkeypatch):
    clusters = Clusters(40)
    features, true_labels = clusters.sample_images([20] * 40)
    labels = np.where(np.arange(len(true_labels)) % 20 < shots, true_labels, -1)
    dense = nerp.PoolHead.fit(features, clusters.prototypes, labels=labels)
    monkeypatch.setattr(candidates, "MAX_DENSE_SIZE", 0)
    truncated = nerp.PoolHead.fit(features, clusters.prototypes, labels=labels)
    assert (dense.predict(features) == truncated.predict(features)).mean() > 0.95
    assert not np.array_equal(dense.logits(features), truncated.logits(features))


@pytest.mark.parametrize("image_count", [0, 1, 10])
def test_tiny_pool_leaves_model_uncorrected(image_count):
    clusters = Clusters(10)
    features, _ = clusters.sample_images([20] * 10)
    head = nerp.PoolHead.fit(features[:image_count], clusters.prototypes)
    assert (head.predict(features) == (features @ clusters.prototypes.T).argmax(axis=1)).all()


def test_absent_class_remains_predictable_unless_same_mix():
    clusters = Clusters(10, bias=0.3)
    pool_sizes = [100] * 3 + [0] * 7
    test_sizes = [0] * 7 + [50] * 3
    same_mix_gain = compute_gain(clusters, pool_sizes, test_sizes, same_mix=True)
    assert compute_gain(clusters, pool_sizes, test_sizes) > same_mix_gain + 10


def test_labels_override_swapped_prompts():
    clusters = Clusters(6)
    features, true_labels = clusters.sample_images([40] * 6)
    swapped = clusters.prototypes[[1, 0, 2, 3, 4, 5]]
    labels = np.where(np.arange(len(true_labels)) % 4 == 0, true_labels, -1)
    with_labels = nerp.PoolHead.fit(features, swapped, labels=labels).predict(features)
    without_labels = nerp.PoolHead.fit(features, swapped).predict(features)
    assert np.mean(with_labels == true_labels) > np.mean(without_labels == true_labels) + 0.1


@pytest.mark.parametrize("seed", range(5))
def test_predictions_are_independent_of_order_and_batch(seed, monkeypatch):
    monkeypatch.setattr(head_module, "MAX_POOL_IMAGES", 400)
    monkeypatch.setattr(geometry, "BLOCK_SIZE", 128)
    clusters = Clusters(24, seed)
    random = np.random.default_rng(seed)
    features, _ = clusters.sample_images(random.integers(5, 40, 24))
    rows = random.permutation(len(features))
    classes = random.permutation(24)
    head = nerp.PoolHead.fit(features, clusters.prototypes)
    labels = head.predict(features)
    assert (nerp.PoolHead.fit(features[rows], clusters.prototypes).logits(features) == head.logits(features)).all()
    assert (classes[nerp.PoolHead.fit(features, clusters.prototypes[classes]).predict(features)] == labels).all()
    assert [head.predict(row[None])[0] for row in features[:20]] == labels[:20].tolist()


def test_unnormalized_tensor_input_returns_tensor():
    clusters = Clusters(5)
    features, _ = clusters.sample_images([30] * 5)
    head = nerp.PoolHead.fit(torch.tensor(features * 7), torch.tensor(clusters.prototypes * 3))
    labels = head.predict(torch.tensor(features / 2))
    assert labels.dtype == torch.int64
    assert labels.tolist() == nerp.PoolHead.fit(features, clusters.prototypes).predict(features).tolist()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("class_count", [1, 2, 40])
@pytest.mark.parametrize("labels", [[], [0], [0, 0], [0, -1, 0], [0] * 100, [0, 1, 1]])
@pytest.mark.parametrize("options", [{}, {"same_mix": True, "class_balance": "even"}])
def test_identical_images_give_finite_logits(class_count, labels, options):
    clusters = Clusters(class_count)
    features, _ = clusters.sample_images([2] * class_count)
    labels = np.minimum(np.append(labels, np.full(100 - len(labels), -1)), class_count - 1).astype(int)
    head = nerp.PoolHead.fit(features[[0] * 100], clusters.prototypes, labels=labels, **options)
    assert np.isfinite(head.logits(features)).all()


def test_burst_of_frames_has_larger_duplicate_radius_than_pair():
    clusters = Clusters(10)
    features, _ = clusters.sample_images([40] * 10)

    def count_duplicates(copy_count):
        frames = normalize_vectors(features[0] + 0.02 * clusters.random.normal(size=(copy_count + 1, 64)))
        return nerp.PoolHead.fit(np.vstack([features[1:], frames]), clusters.prototypes).duplicates

    assert count_duplicates(1) == 0
    assert count_duplicates(30) >= 25


def test_confidence_without_labels_stays_near_zero_shot():
    clusters = Clusters(10)
    features, _ = clusters.sample_images([40] * 10)
    probabilities = nerp.PoolHead.fit(features, clusters.prototypes).predict_proba(features)
    zero_shot = nerp.PoolHead.fit(features[:0], clusters.prototypes).predict_proba(features)
    changed_fraction = np.mean(probabilities.argmax(axis=1) != zero_shot.argmax(axis=1))
    assert 0 < probabilities.max(axis=1).mean() - zero_shot.max(axis=1).mean() < changed_fraction


def test_confidence_with_labels_matches_accuracy():
    clusters = Clusters(10)
    clusters.prototypes = Clusters(10, seed=1).prototypes  # uninformative
    features, labels = clusters.sample_images([200] * 10)
    probabilities = fit_with_shots(clusters, 4, [36] * 10).predict_proba(features)
    assert probabilities.max(axis=1).mean() == pytest.approx(np.mean(probabilities.argmax(axis=1) == labels), abs=0.1)

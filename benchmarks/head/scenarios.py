"""What a head is fitted on and scored on in each scenario. All listed classes always compete."""

from dataclasses import dataclass, replace
from math import ceil

import numpy as np

from nerp.correctors.pool.filtering import filter_samples
from nerp.correctors.pool.head import select_canonical_rows
from nerp.correctors.pool.samples import Samples
from nerp.utils.arrays import UNLABELLED, normalize_rows, rank_in_group

DRAW_COUNT = 5


@dataclass(frozen=True)
class Scenario:
    mix: str | None = "natural"  # the pool's class distribution; None for no pool
    test: str = "pool"  # "pool" itself, "new" images of the same mix, or new images of "all" classes equally
    shots: int = 0
    contaminant: str | None = None  # what else the pool contains
    class_balance: str = "unknown"
    same_mix: bool = False
    base_only: bool = False  # whether only the first half of the classes has labels


MIXES = ("long-tail", "dominant", "few-classes", "uneven", "natural")
SCENARIOS = {
    **{mix: Scenario(mix) for mix in MIXES},
    **{f"{mix}/new": Scenario(mix, "new") for mix in MIXES if mix != "uneven"},
    **{f"{mix}/same-mix": Scenario(mix, "new", same_mix=True) for mix in ("long-tail", "few-classes")},
    "even": Scenario(class_balance="even"),
    "even/new": Scenario(test="new", class_balance="even"),
    "partial": Scenario("few-classes", "all"),
    "half-unrelated": Scenario(test="new", contaminant="unrelated"),
    "only-unrelated": Scenario(None, "all", contaminant="unrelated"),
    "other-dataset": Scenario(None, "all", contaminant="other-dataset"),
    "duplicates": Scenario(test="new", contaminant="duplicates"),
    "1-shot": Scenario(None, "all", shots=1),
    "4-shot": Scenario(None, "all", shots=4),
    "1-shot+pool": Scenario(shots=1),
    "4-shot+pool": Scenario(shots=4),
    "2-shot+long-tail": Scenario("long-tail", shots=2),
    "4-shot+dominant": Scenario("dominant", shots=4),
    "4-shot+partial": Scenario("few-classes", "all", shots=4),
    "4-shot+unrelated": Scenario(None, "all", shots=4, contaminant="unrelated"),
    "base-shots": Scenario(None, "all", shots=4, base_only=True),
    "base-shots+pool": Scenario(shots=4, base_only=True),
}


@dataclass(frozen=True)
class Episode:
    features: np.ndarray
    labels: np.ndarray  # −1 for the pool
    true_labels: np.ndarray  # −1 for contaminants
    prototypes: np.ndarray
    names: np.ndarray
    class_balance: str
    same_mix: bool
    test_features: np.ndarray
    test_labels: np.ndarray
    test_weights: np.ndarray  # they give new images the scenario's mix

    def compute_accuracy(self, predictions):
        return 100 * float(np.average(predictions == self.test_labels, weights=self.test_weights))

    def compute_gain(self, predictions):
        return self.compute_accuracy(predictions) - self.zero_shot_accuracy

    @property
    def zero_shot_accuracy(self):
        return self.compute_accuracy((self.test_features @ self.prototypes.T).argmax(axis=1))

    @property
    def canonical_rows(self):
        return select_canonical_rows(self.features, self.labels)

    def filter_samples(self, settings):
        is_related = self.same_mix or self.class_balance != "unknown"
        return filter_samples(self.to_samples(), settings, is_related=is_related)[0]

    def to_samples(self):
        """Order the rows as `PoolHead.fit` does."""
        rows = self.canonical_rows
        return Samples.from_arrays(self.features[rows], self.labels[rows], self.prototypes)


def sample_episodes(problem, scenario_name, draw_count=DRAW_COUNT):
    scenario = SCENARIOS[scenario_name]
    if scenario.mix == "few-classes" and len(problem.dataset.prototypes) < 3:
        return []
    is_deterministic = scenario_name in ("natural", "even")
    return [sample_episode(problem, scenario, draw) for draw in range(1 if is_deterministic else draw_count)]


def sample_episode(problem, scenario, draw):
    dataset = problem.dataset
    random = problem.create_generator(draw)
    class_count = len(dataset.prototypes)
    # The class order rotates, so that each class is among the frequent ones in one of five draws.
    classes = np.roll(problem.create_generator().permutation(class_count), draw * max(1, class_count // DRAW_COUNT))
    labels = classes.argsort()[dataset.labels]
    prototypes = dataset.prototypes[classes]
    names = dataset.names[classes]
    if scenario.mix == "dominant" and class_count > 2:
        labels, prototypes, names = _merge_nearest_classes(labels, prototypes, names)
    order = np.lexsort((random.random(len(labels)), labels))
    features = dataset.features[order]
    labels = labels[order]

    ranks = rank_in_group(labels) - scenario.shots
    available_sizes = np.bincount(labels) - scenario.shots
    class_sizes = _compute_class_sizes(scenario.mix, available_sizes)
    is_shot = (ranks < 0) & (labels < (len(prototypes) // 2 if scenario.base_only else len(prototypes)))
    in_pool = (ranks >= 0) & (ranks < np.ceil(class_sizes / (1 if scenario.test == "pool" else 2))[labels])
    if scenario.test == "pool":
        in_test = in_pool
        test_weights = np.ones(in_pool.sum())
    else:
        test_sizes = class_sizes if scenario.test == "new" else available_sizes
        in_test = (ranks >= 0) & ~in_pool & (test_sizes[labels] > 0)
        test_weights = test_sizes[labels[in_test]] / np.bincount(labels[in_test])[labels[in_test]]

    contaminants = _sample_contaminants(problem, scenario.contaminant, features[in_pool], random, draw)
    fit_labels = np.append(labels[is_shot], np.full(in_pool.sum() + len(contaminants), UNLABELLED))
    return Episode(
        features=np.concatenate([features[is_shot], features[in_pool], contaminants]),
        labels=fit_labels,
        true_labels=np.concatenate([labels[is_shot], labels[in_pool], np.full(len(contaminants), UNLABELLED)]),
        prototypes=prototypes,
        names=names,
        class_balance=scenario.class_balance,
        same_mix=scenario.same_mix,
        test_features=features[in_test],
        test_labels=labels[in_test],
        test_weights=test_weights,
    )


def sample_open_set_episode(problem, shots, draw):
    """List only two thirds of the classes. Fit on their `shots`, or on a pool if that is 0, and test on all classes."""
    episode = sample_episode(problem, Scenario(None, "all", shots) if shots else Scenario(test="new"), draw)
    listed_count = ceil(2 * len(episode.prototypes) / 3)
    listed = episode.true_labels < listed_count
    return replace(
        episode,
        features=episode.features[listed],
        labels=episode.labels[listed],
        true_labels=episode.true_labels[listed],
        prototypes=episode.prototypes[:listed_count],
    )


def _merge_nearest_classes(labels, prototypes, names):
    """Merge the quarter of the classes nearest to class 0 into one broad class 0."""
    merged = np.argsort(-prototypes @ prototypes[0])[: max(2, len(prototypes) // 4)]
    others = np.setdiff1d(np.arange(len(prototypes)), merged)
    new_labels = np.zeros(len(prototypes), int)
    new_labels[others] = 1 + np.arange(len(others))
    broad_prototype = normalize_rows(prototypes[merged].mean(axis=0, keepdims=True))
    return new_labels[labels], np.vstack([broad_prototype, prototypes[others]]), names[[0, *others]]


def _compute_class_sizes(mix, available_sizes):
    class_count = len(available_sizes)
    match mix:
        case None:
            return np.zeros(class_count)
        case "natural":
            return available_sizes
        case "uneven" | "long-tail":
            return available_sizes * (0.3 if mix == "uneven" else 0.05) ** np.linspace(0, 1, class_count)
        case "few-classes":
            return available_sizes * (np.arange(class_count) < max(2, class_count // 5))
        case "dominant":  # half of the pool, or 80% if only two classes remain
            other_size = available_sizes[0] / (class_count - 1 if class_count > 2 else 4)
            other_sizes = np.minimum(available_sizes[1:], other_size)
            return np.append(available_sizes[0], other_sizes)
    raise ValueError(f"Unknown mix {mix!r}.")


def _sample_contaminants(problem, contaminant, pool, random, draw):
    count = len(problem.dataset.labels) // 2
    match contaminant:
        case None:
            return pool[:0]
        case "unrelated" if draw % 2 and problem.unrelated:
            return random.permutation(problem.unrelated.features)[:count]
        case "unrelated":
            return random.choice(np.concatenate(problem.other_features), count, replace=False)
        case "other-dataset":
            return random.permutation(problem.other_features[random.integers(len(problem.other_features))])[:count]
        case "duplicates":  # 20 copies of each of 10 images, with a cosine of about 0.995
            copies = random.choice(pool, 10, replace=False).repeat(20, axis=0)
            return normalize_rows(copies + 0.1 * normalize_rows(random.standard_normal(copies.shape, np.float32)))
    raise ValueError(f"Unknown contaminant {contaminant!r}.")

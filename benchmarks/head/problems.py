"""Classification problems derived from a dataset: all its classes, small subsets, and a synthetic attribute task."""

from dataclasses import dataclass, replace
from zlib import crc32

import numpy as np

from benchmarks.head.data import EncodedDataset, load_datasets
from nerp.utils.arrays import normalize_rows, rank_in_group

SUBSET_SIZES = (2, 3, 4, 5)
MIN_SUBSET_CLASS_SIZE = 15


@dataclass(frozen=True)
class Problem:
    backbone: str
    dataset_name: str
    group: str  # "full", "subset", "attribute" or "coop"
    dataset: EncodedDataset
    other_features: list[np.ndarray]  # of each other dataset
    unrelated: EncodedDataset | None

    def create_generator(self, *keys):
        return np.random.default_rng([crc32(self.dataset_name.encode()), len(self.dataset.prototypes), *keys])


def load_problems(data, backbone, *, cached_only=False):
    datasets, unrelated = load_datasets(data, backbone, cached_only=cached_only)
    problems = []
    for dataset_name, dataset in datasets.items():
        other_features = [other.features for other in datasets.values() if other is not dataset]
        problems.append(Problem(backbone, dataset_name, "full", dataset, other_features, unrelated))
    return problems


def iter_small_problems(problem):
    if np.bincount(problem.dataset.labels).min() < MIN_SUBSET_CLASS_SIZE:
        return
    for size in SUBSET_SIZES:
        subset = _select_classes(problem, size)
        yield replace(problem, group="subset", dataset=subset)
        if size == 3:
            yield replace(problem, group="attribute", dataset=_add_nuisance(problem, subset))


def _select_classes(problem, size):
    """Select random classes for an even `size`, and the nearest to a random class for an odd one."""
    dataset = problem.dataset
    classes = problem.create_generator(size).permutation(len(dataset.prototypes))
    if size % 2:
        classes = np.argsort(-dataset.prototypes @ dataset.prototypes[classes[0]])
    classes = classes[:size]
    rows = np.concatenate([np.flatnonzero(dataset.labels == label) for label in classes])
    labels = (dataset.labels[rows, None] == classes).argmax(axis=1)
    return EncodedDataset(dataset.features[rows], labels, dataset.prototypes[classes], dataset.names[classes])


def _add_nuisance(problem, dataset):
    """Add identities that appear twice in every class, so that neighbours share an identity and not a class.

    An identity is a centred feature of another dataset. It has half of its effect on the prompts' logits.
    """
    random = problem.create_generator()
    class_count = len(dataset.prototypes)
    prompt_basis = np.linalg.svd(dataset.prototypes - dataset.prototypes.mean(axis=0), full_matrices=False)[2][:-1]
    projection = prompt_basis.T @ prompt_basis
    source = problem.other_features[random.integers(len(problem.other_features))]
    identities = random.permutation(source - source.mean(axis=0))[: len(dataset.labels) // (2 * class_count)]
    identities = normalize_rows(identities - 0.5 * identities @ projection)

    mean = dataset.features.mean(axis=0)
    deviations = dataset.features - mean
    nuisance = np.sqrt(deviations.var(axis=0).sum()) * identities[rank_in_group(dataset.labels) % len(identities)]
    features = mean + 0.55 * deviations + 0.45 * deviations @ projection + 0.85 * nuisance
    return replace(dataset, features=normalize_rows(features))

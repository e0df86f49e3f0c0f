"""Sample shots, pools and test images.

Files are ranked by a hash of their name, so adding files changes few samples. Standard datasets use Dassl's shots.
"""

import os

import numpy as np
import xxhash

from nerp.correctors import MAX_POOL_IMAGES
from nerp.data import dassl
from nerp.data.dataset import Dataset, Split
from nerp.utils.arrays import UNLABELLED, Ints, rank_in_group

POOL_PER_CLASS = 100
TRAIN_TEST_SEED = 2**63  # differs from every seed that samples shots


def sample_shots(
    dataset: Dataset, *, class_count: int, shot_count: int, seed: int, validation_count: int = 4
) -> tuple[Split, Split]:
    """Sample `shot_count` training images for each of the first `class_count` classes of `dataset`.

    Also return `validation_count` validation images for every class. If the val split has too few, training images
    that are not shots supply the remainder. Test images are never sampled.
    """
    train_rows, val_rows = None, None
    if dataset.is_standard:
        train_rows, val_rows = dassl.sample_few_shot_rows(dataset, shot_count, validation_count, seed)
    train = _shuffle_within_classes(dataset.train, seed, train_rows)
    val = _shuffle_within_classes(dataset.val, seed, val_rows)
    is_shot = (rank_in_group(train.labels) < shot_count) & (train.labels < class_count)

    candidates = val.concatenate(train.take(~is_shot))
    candidates = candidates.take(candidates.labels.argsort(kind="stable"))
    is_validation = rank_in_group(candidates.labels) < validation_count
    if dataset.added_paths:
        is_validation |= np.array([path in dataset.added_paths for path in candidates.paths], dtype=bool)
    return train.take(is_shot), candidates.take(is_validation)


def sample_pool(dataset: Dataset, first_label: int = 0) -> Split:
    """Sample training images of `dataset` with a label of at least `first_label`, unstratified and unlabelled."""
    train = dataset.train.take(dataset.train.labels >= first_label)
    pool_size = min(MAX_POOL_IMAGES, POOL_PER_CLASS * (len(dataset.classes) - first_label))
    rows = np.argsort(_compute_sort_keys(train, seed=0), kind="stable")[:pool_size]
    return Split(train.paths[rows], np.full(len(rows), UNLABELLED))


def limit_per_class(split: Split, max_per_class: int | None) -> Split:
    """Keep at most `max_per_class` images of each class of `split`, independently of the run's seed."""
    if max_per_class is None:
        return split
    shuffled = _shuffle_within_classes(split, seed=0)
    return shuffled.take(rank_in_group(shuffled.labels) < max_per_class)


def split_train_test(split: Split) -> tuple[Split, Split]:
    """Divide each class of `split` equally into training and test images, rounding the test count up."""
    shuffled = _shuffle_within_classes(split, TRAIN_TEST_SEED)
    is_train = rank_in_group(shuffled.labels) < np.bincount(shuffled.labels)[shuffled.labels] // 2
    return shuffled.take(is_train), shuffled.take(~is_train)


def _compute_sort_keys(split: Split, seed: int) -> Ints:
    names = map(os.fsencode, split.get_unique_names())
    return np.fromiter((xxhash.xxh3_64_intdigest(name, seed) for name in names), dtype=np.uint64)


def _shuffle_within_classes(split: Split, seed: int, priority_rows: Ints | None = None) -> Split:
    """Sort `split` by label, then `priority_rows` before the other rows, then by the sort keys for `seed`."""
    is_deferred = np.ones(len(split), dtype=bool)
    if priority_rows is not None:
        is_deferred[priority_rows] = False
    return split.take(np.lexsort((_compute_sort_keys(split, seed), is_deferred, split.labels)))

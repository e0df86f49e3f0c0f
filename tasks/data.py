"""Index datasets and sample their images."""

from nerp.config.options import RunOptions, TuningOptions
from nerp.data import protocols, sampling
from nerp.data.dataset import Dataset, HashedImages, Split
from nerp.data.leaks import find_leaked_images
from nerp.pipeline.context import RunContext
from nerp.pipeline.feature_cache import hash_images
from nerp.tasks.caching import task


@task
def index_dataset(name: str, options: RunOptions) -> Dataset:
    return protocols.open_run_dataset(name, options)


@task
def sample_shots(
    context: RunContext, options: TuningOptions, dataset: Dataset, base_count: int, seed: int
) -> list[HashedImages]:
    """Sample the training images of the first `base_count` classes, and the validation images of all classes."""
    splits = sampling.sample_shots(
        dataset, class_count=base_count, shot_count=options.shots, seed=seed, validation_count=options.validation
    )
    return [hash_images(context, split) for split in splits]


@task
def sample_training_pool(context: RunContext, dataset: Dataset, first_label: int = 0) -> HashedImages:
    return hash_images(context, sampling.sample_pool(dataset, first_label))


@task
def sample_unlabelled_pool(context: RunContext, unlabelled: Split, count: int) -> HashedImages:
    return hash_images(context, unlabelled).sample_by_digest(count)


@task
def sample_test_images(context: RunContext, dataset: Dataset, limit: int | None) -> HashedImages:
    return hash_images(context, sampling.limit_per_class(dataset.test, limit))


@task
def find_leaks(context: RunContext, dataset: Dataset, limit: int | None) -> dict[str, str]:
    test = sampling.limit_per_class(dataset.test, limit)
    return find_leaked_images(context.workspace, test, dataset.train.concatenate(dataset.val))

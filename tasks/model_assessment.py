"""Stages of `nerp fit` that estimate the model's accuracy and fit its out-of-distribution detector."""

from dataclasses import replace

from nerp.classifier import cross_validation
from nerp.classifier.cross_validation import MAX_SCORED_IMAGES, AccuracyEstimate, HeldOutAccuracy
from nerp.classifier.ood_detection import UnknownDetector
from nerp.correctors.base import Corrector, FitData
from nerp.correctors.pool.corrector import Pool, build_samples
from nerp.correctors.pool.settings import load_settings
from nerp.data.dataset import Dataset
from nerp.evaluation.predictions import Predictions
from nerp.features import Features
from nerp.logit_head import LogitHead
from nerp.models.tuned_model import TunedModel
from nerp.pipeline.context import RunContext
from nerp.tasks.caching import cached_task, task
from nerp.tasks.data import sample_unlabelled_pool
from nerp.tasks.encoding import encode_images
from nerp.utils.arrays import Mask

MAX_DETECTOR_POOL_SIZE = 8192


def compute_test_accuracy(
    context: RunContext, model: TunedModel, dataset: Dataset, data: FitData, corrector: Corrector
) -> HeldOutAccuracy | None:
    """Score `corrector` on a sample of the test split of `dataset`, excluding the labelled images of `data`."""
    if not len(dataset.test):
        return None
    images = sample_unlabelled_pool(context, dataset.test, MAX_SCORED_IMAGES)
    test = encode_images(context, model, dataset, images)
    test = replace(test, labels=images.exclude_paths(test.skipped).labels)
    test = test.take(~test.isin(data.base.features)).deduplicate()
    if not len(test):
        return None
    predictions = Predictions.from_features(data.head, test, [corrector])
    original = AccuracyEstimate.from_outcomes(predictions.original == test.labels)
    corrected = AccuracyEstimate.from_outcomes(predictions.labels[0] == test.labels)
    return HeldOutAccuracy(test.labels, original, corrected)


def _make_cache_key(context: RunContext, corrector: Corrector, data: FitData, may_hold_out: Mask) -> object:
    # The pool head filters the pool for every corrector, and may be the teacher.
    return corrector, data, may_hold_out, Pool(), load_settings()


@cached_task(3, key=_make_cache_key)
def cross_validate(
    context: RunContext, corrector: Corrector, data: FitData, may_hold_out: Mask
) -> HeldOutAccuracy | None:
    return cross_validation.cross_validate(corrector, data, may_hold_out)


@task
def fit_detector(head: LogitHead, labelled: Features, pool: Features) -> UnknownDetector | None:
    features = Features.concatenate([labelled.deduplicate(), pool.take(slice(MAX_DETECTOR_POOL_SIZE))])
    if not len(features):
        return None
    return UnknownDetector.fit(build_samples(head, features), load_settings())

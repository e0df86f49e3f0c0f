"""Select the images that a corrector is fitted on, for each kind of evidence."""

from dataclasses import replace

import numpy as np

from nerp.config.options import RunOptions
from nerp.correctors import MAX_POOL_IMAGES
from nerp.correctors.base import BaseData, Evidence, FitData
from nerp.correctors.nerp.priors import Priors
from nerp.data import protocols
from nerp.data.dataset import Dataset, HashedImages
from nerp.data.protocols import Scope
from nerp.features import Features
from nerp.logit_head import LogitHead
from nerp.models.tuned_model import TunedModel
from nerp.pipeline.context import RunContext
from nerp.pipeline.job import Job
from nerp.pipeline.mean_image import MeanImage
from nerp.tasks.data import sample_shots, sample_training_pool
from nerp.tasks.encoding import encode_images, encode_split
from nerp.utils.arrays import UNLABELLED, Floats, Ints, rank_in_group

MIN_EVEN_CLASS_SIZE = 10

FeaturesByEvidence = dict[Evidence, Features]


def build_labelled_evidence(labelled: Features) -> FeaturesByEvidence:
    return {"none": labelled.take(slice(0)), "base": labelled} if len(labelled) else {"none": labelled}


def encode_evidence(
    context: RunContext, options: RunOptions, model: TunedModel, job: Job, target: Dataset, labelled: Features
) -> tuple[FeaturesByEvidence, Floats | None]:
    """Encode each kind in `options.evidence` that `target` can supply, except `test-pool`.

    Also return the pool's class fractions, if it is even.
    """
    base_count = protocols.count_base_classes(options.protocol, job.source, target)
    base = labelled if base_count else labelled.take(slice(0))
    evidence = build_labelled_evidence(base)
    validation = base.take(slice(0))
    if "novel-val" in options.evidence or options.calibration == "paper":
        validation_images = job.validation if base_count else sample_shots(context, options, target, 0, job.seed)[1]
        validation = encode_split(context, model, target, validation_images, "validation")
    if options.calibration == "paper":
        evidence["validation"] = validation
    if base_count == len(target.classes) or not options.needs_pool:
        return evidence, None

    available = replace(target, train=model.filter_available(target.train))
    pool_images, class_fractions = sample_even_pool(context, available, base_count)
    pool = encode_split(context, model, target, pool_images, "training").deduplicate()
    validation = validation.take((validation.labels >= base_count) & ("novel-val" in options.evidence))
    combined = Features.concatenate([base, validation, pool])  # `pool` and `novel-val` share one copy of the pool
    in_pool = combined.labels == UNLABELLED
    if "pool" in options.evidence and len(pool):
        evidence["pool"] = replace(combined.take(in_pool | (combined.labels < base_count)), skipped=pool.skipped)
    if len(validation):
        evidence["novel-val"] = combined.take(~(in_pool & combined.isin(validation)))
    return evidence, class_fractions


def sample_even_pool(context: RunContext, dataset: Dataset, first_label: int) -> tuple[HashedImages, Floats | None]:
    """Reduce the training pool to equally many images of each class from `first_label`, and return its class fractions.

    If a rare class would make that pool too small, return the whole pool and None.
    """
    pool = sample_training_pool(context, dataset, first_label)
    labels_by_path = dict(zip(dataset.train.paths, dataset.train.labels, strict=True))
    labels = np.array([labels_by_path[path] for path in pool.paths], int)
    sizes = np.bincount(labels, minlength=len(dataset.classes))[first_label:]
    if not sizes.min() or sizes.min() < min(MIN_EVEN_CLASS_SIZE, sizes.mean() / 2):
        return pool, None
    order = labels.argsort(kind="stable")
    rows = np.sort(order[rank_in_group(labels[order]) < sizes.min()])
    return pool.take(rows), (np.arange(len(dataset.classes)) >= first_label) / len(sizes)


def add_test_pool(
    context: RunContext,
    options: RunOptions,
    model: TunedModel,
    target: Dataset,
    images: HashedImages,
    evidence: FeaturesByEvidence,
) -> FeaturesByEvidence:
    """Add the test `images` to `evidence` without their labels, if `options.evidence` contains `test-pool`."""
    if "test-pool" not in options.evidence:
        return evidence
    pool = encode_images(context, model, target, images.sample_by_digest(MAX_POOL_IMAGES)).deduplicate()
    return evidence | {"test-pool": Features.concatenate([evidence.get("base", evidence["none"]), pool])}


def build_fit_data(
    evidence: FeaturesByEvidence,
    scope: Scope,
    head: LogitHead,
    priors: Priors,
    pairs: Ints,
    base: BaseData,
    mean: MeanImage,
    class_fractions: Floats | None,
) -> dict[Evidence, FitData]:
    """Restrict each kind of `evidence` to the classes of `scope`, and return it as a corrector's input.

    `class_fractions` describe the pool over all classes of the dataset, if its balance is known.
    """
    fit_data = {}
    for kind, features in evidence.items():
        is_unlabelled = features.labels == UNLABELLED
        pool_in_scope = kind == "test-pool" or scope.name != "base"  # a run's pool contains no base class
        shifted = replace(features, labels=np.where(is_unlabelled, UNLABELLED, features.labels - scope.start))
        in_scope = shifted.take(np.where(is_unlabelled, pool_in_scope, scope.contains_labels(features.labels)))
        fractions = None
        if class_fractions is not None and pool_in_scope and kind in ("pool", "novel-val"):
            fractions = class_fractions[scope.columns]
        fit_data[kind] = FitData(kind, in_scope, head, scope.base_count, priors, pairs, base, mean.from_pool, fractions)
    return fit_data

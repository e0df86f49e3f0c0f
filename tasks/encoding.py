"""Encode a dataset's images and class names, through the feature cache."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from nerp import prompts
from nerp.config.options import TuningOptions
from nerp.data import protocols
from nerp.data.dataset import Dataset, HashedImages
from nerp.features import Features
from nerp.models.precomputed import PrecomputedModel
from nerp.models.tuned_model import ClassFeatures, TunedModel
from nerp.pipeline import cache_keys, class_features, feature_cache
from nerp.pipeline.context import RunContext
from nerp.pipeline.job import Job
from nerp.pipeline.mean_image import MeanImage, encode_pixels
from nerp.tasks.caching import cached_task, task
from nerp.utils.arrays import Floats


@task
def encode_images(context: RunContext, model: TunedModel, dataset: Dataset, images: HashedImages) -> Features:
    """Encode `images` with `model`. Return `Features` whose labels are all `UNLABELLED`."""
    return feature_cache.extract_dataset_features(context, model, dataset, images)


def encode_split(context: RunContext, model: TunedModel, dataset: Dataset, images: HashedImages, kind: str) -> Features:
    """Encode `images` and keep their labels. Raise an error that names their `kind` if too many are unreadable."""
    features = encode_images(context, model, dataset, images)
    protocols.check_unreadable_fraction(dataset, kind, images, features.skipped)
    return replace(features, labels=images.exclude_paths(features.skipped).labels)


def encode_labelled(context: RunContext, model: TunedModel, job: Job, unreadable: Mapping[str, str]) -> Features:
    """Encode the shots and validation images of the base classes of `job`, excluding the paths in `unreadable`."""
    shots = job.shots.exclude_paths(unreadable)
    validation = job.validation.take(job.base.contains_labels(job.validation.labels)).exclude_paths(unreadable)
    features = encode_split(context, model, job.source, shots.concatenate(validation), "labelled")
    trained_count = len(shots.exclude_paths(features.skipped)) if model.is_tuned else 0
    trained_on = np.arange(len(features)) < trained_count
    return replace(features, trained_on=trained_on, skipped={**unreadable, **features.skipped})


def apply_target_template(options: TuningOptions, model: TunedModel, source: Dataset, target: Dataset) -> TunedModel:
    template = options.resolve_for_dataset(target.name).template
    return model if template == options.resolve_for_dataset(source.name).template else model.with_template(template)


@task
def encode_classes(
    context: RunContext, options: TuningOptions, model: TunedModel, dataset: Dataset, mean_image: MeanImage
) -> ClassFeatures:
    """Encode the class names of `dataset`, the neutral prompt and `mean_image`."""
    if isinstance(model, PrecomputedModel):
        return model.classes
    dataset_options = options.resolve_for_dataset(dataset.name)
    mean_image_feature, scale = encode_mean_image(context, model, mean_image.pixels)
    neutral_prompt = dataset_options.neutral_prompt or prompts.get_phrase("neutral", dataset.standard_name)
    return class_features.extract_class_features(
        context,
        model,
        dataset.texts,
        dataset.standard_name,
        neutral_prompt,
        dataset_options.neutral_context,
        mean_image_feature,
        scale,
    )


def _make_mean_image_key(context: RunContext, model: TunedModel, pixels: Floats | None) -> cache_keys.CacheKey:
    return cache_keys.make_vision_key(context.precision, model.backbone, model.tuner), pixels


@cached_task(1, key=_make_mean_image_key)
def encode_mean_image(context: RunContext, model: TunedModel, pixels: Floats | None) -> tuple[Floats | None, float]:
    """Return the feature of `pixels` and the logit scale, cached together so that a repeated run loads no model."""
    return encode_pixels(context, model, pixels)

"""NeRP's measurements of bias: the mean image, the class priors and the intercept."""

from dataclasses import replace

from nerp.correctors.nerp.priors import NO_INTERCEPT, Intercepts, Priors, compute_class_priors, compute_intercepts
from nerp.data import protocols
from nerp.data.dataset import Dataset, HashedImages
from nerp.features import Features
from nerp.images.decode import READER_ID, Preprocess
from nerp.logit_head import LogitHead
from nerp.models.precomputed import PrecomputedModel
from nerp.models.tuned_model import ClassFeatures
from nerp.pipeline import cache_keys, mean_image
from nerp.pipeline.context import RunContext
from nerp.pipeline.job import Job
from nerp.pipeline.mean_image import MeanImage
from nerp.tasks.caching import cached_task
from nerp.tasks.data import sample_training_pool
from nerp.utils.arrays import Floats


def compute_mean_image(context: RunContext, job: Job, dataset: Dataset, pool: HashedImages | None = None) -> MeanImage:
    """Return `--mean-image`, or else the mean of the shots, or else that of `pool` or of the training images."""
    if isinstance(job.model, PrecomputedModel):  # its file contains the mean image's feature
        return MeanImage(None)
    mean = MeanImage(None)
    if dataset.path == job.source.path:
        # The shots are averaged even with `--mean-image`, which finds the unreadable ones before training starts.
        mean = _average_training_images(context, job, dataset, job.shots)
    if dataset.name in job.mean_images:
        return replace(mean, pixels=job.mean_images[dataset.name])
    if mean.pixels is None:
        mean = _average_training_images(context, job, dataset, pool or sample_training_pool(context, dataset))
        return replace(mean, from_pool=mean.pixels is not None)
    return mean


def _average_training_images(context: RunContext, job: Job, dataset: Dataset, images: HashedImages) -> MeanImage:
    pixels, reasons = average_images(context, images, job.model.backbone.preprocess)
    skipped = {images.paths[index]: reason for index, reason in reasons.items()}
    protocols.check_unreadable_fraction(dataset, "training", images, skipped)
    return MeanImage(pixels, skipped=skipped)


def _make_average_key(context: RunContext, images: HashedImages, preprocess: Preprocess) -> cache_keys.CacheKey:
    return cache_keys.FEATURE_VERSION, READER_ID, images.digests, preprocess


@cached_task(1, key=_make_average_key)
def average_images(
    context: RunContext, images: HashedImages, preprocess: Preprocess
) -> tuple[Floats | None, dict[int, str]]:
    return mean_image.compute_mean_pixels(context, images, preprocess)


@cached_task(1)
def compute_priors(context: RunContext, head: LogitHead, classes: ClassFeatures) -> Priors:
    v = None if classes.v is None else head.mix_features(classes.v[None])[0]
    return compute_class_priors(head.tuned, classes.t0[head.columns], classes.u, classes.u0, v, head.scale)


@cached_task(1)
def fit_intercept(context: RunContext, head: LogitHead, labelled: Features, base_priors: Priors) -> Intercepts:
    """Fit β for each type of text prior and image prior. It is 0 if `labelled` is empty."""
    return compute_intercepts(head.mean_logits(labelled), base_priors) if len(labelled) else NO_INTERCEPT

"""Predict the test images with every fitted corrector, and score the predictions."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import chain

import pyarrow as pa

from nerp.correctors.base import Corrector
from nerp.data import protocols
from nerp.data.dataset import Dataset, HashedImages
from nerp.evaluation import diagnostics
from nerp.evaluation.predictions import Predictions
from nerp.evaluation.result_tables import ScopeResult, build_result_tables, group_by_table
from nerp.features import Features
from nerp.logit_head import LogitHead
from nerp.models.tuned_model import ClassFeatures, TunedModel
from nerp.pipeline import feature_cache
from nerp.pipeline.context import RunContext
from nerp.tasks.caching import cached_task, task
from nerp.tasks.encoding import encode_images

TEST_CHUNK_SIZE = 100_000


@cached_task(2)
def predict(context: RunContext, head: LogitHead, features: Features, correctors: Sequence[Corrector]) -> Predictions:
    return Predictions.from_features(head, features, correctors)


def predict_test_images(
    context: RunContext, model: TunedModel, target: Dataset, images: HashedImages, results: Sequence[ScopeResult]
) -> tuple[list[ScopeResult], dict[str, str]]:
    """Return `results` with the predictions of `images`, and the reason for each skipped path.

    Only one chunk's features are in memory at a time.
    """
    skipped: dict[str, str] = {}
    chunks_by_result: list[list[tuple[HashedImages, Predictions]]] = [[] for _ in results]
    for start in range(0, len(images), TEST_CHUNK_SIZE):
        chunk = images.take(slice(start, start + TEST_CHUNK_SIZE))
        features = encode_images(context, model, target, chunk)
        skipped |= features.skipped
        protocols.check_unreadable_fraction(target, "test", images, skipped)
        readable = chunk.exclude_paths(features.skipped)
        for result, chunks in zip(results, chunks_by_result, strict=True):
            in_scope = result.scope.contains_labels(readable.labels)
            correctors = [fitted.corrector for fitted in result.fitted]
            predictions = predict(context, result.head, features.take(in_scope), correctors)
            chunks.append((readable.take(in_scope), predictions))
        del features

    completed_results = []
    for result, chunks in zip(results, chunks_by_result, strict=True):
        image_chunks, prediction_chunks = zip(*chunks, strict=True)
        test_images = reduce(HashedImages.concatenate, image_chunks)
        predictions = Predictions.concatenate(prediction_chunks)
        completed_results.append(replace(result, images=test_images, predictions=predictions))
    return completed_results, skipped


score_predictions = task(build_result_tables)


@task
def compute_diagnostics(
    context: RunContext,
    model: TunedModel,
    target: Dataset,
    seed: int,
    classes: ClassFeatures,
    results: Sequence[ScopeResult],
    *,
    with_maps: bool,
) -> dict[str, pa.Table]:
    """Compute the paper's diagnostics. `with_maps` reads features again, so callers set it for one seed only."""
    extract_features = partial(feature_cache.extract_dataset_features, context, model, target)
    rows = diagnostics.build_class_diagnostics(target, classes, results, has_residual=model.has_residual)
    maps = diagnostics.build_pair_maps(target, results, extract_features) if with_maps else ()
    return group_by_table(chain(rows, maps), dataset=target.name, tuner=model.method, seed=seed)

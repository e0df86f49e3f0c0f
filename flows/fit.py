"""The `nerp/fit` deployment: the stages of an evaluation up to one corrector, which is saved with its model."""

import logging
from collections.abc import Collection
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from nerp.backbones.loading.resolve import resolve_backbone
from nerp.classifier import fit_summary
from nerp.classifier.class_balance import resolve_class_balance
from nerp.classifier.corrector_selection import FitResult, requires_graph, select_corrector
from nerp.classifier.cross_validation import HeldOutAccuracy
from nerp.classifier.serialization import SavedModel, build_saved_model, check_writable
from nerp.config.options import FitOptions
from nerp.correctors.base import BaseData
from nerp.data.catalog import open_fit_dataset
from nerp.data.classes.name_validation import warn_if_not_english
from nerp.data.dataset import Dataset, Split, find_images
from nerp.data.protocols import Scope
from nerp.errors import NerpError
from nerp.evaluation.recorder import RunRecorder, record_run
from nerp.evaluation.result_tables import ScopeResult, build_result_tables
from nerp.evaluation.summary import describe_work
from nerp.features import Features
from nerp.flows.execution.launch import define_flow
from nerp.flows.execution.subflow import log_result
from nerp.flows.graphs import build_job_graphs
from nerp.flows.planning import plan_job
from nerp.pipeline.context import RunContext
from nerp.pipeline.job import Job
from nerp.pipeline.mean_image import MeanImage
from nerp.store.workspace import Workspace
from nerp.tasks.calibration import calibrate_corrector, create_corrector
from nerp.tasks.data import sample_unlabelled_pool
from nerp.tasks.encoding import encode_classes, encode_labelled, encode_split
from nerp.tasks.evaluation import predict
from nerp.tasks.evidence import build_fit_data, build_labelled_evidence
from nerp.tasks.model_assessment import compute_test_accuracy, cross_validate, fit_detector
from nerp.tasks.priors import compute_mean_image, compute_priors, fit_intercept
from nerp.tasks.publishing import publish_model
from nerp.tasks.tuning import tune_model
from nerp.utils.arrays import Mask

logger = logging.getLogger(__name__)

MEAN_IMAGE_SAMPLE_SIZE = 1000


@define_flow("fit", FitOptions)
def fit_classifier(
    out: Annotated[Path, Field(description="The model directory to write.")], **overrides: Any
) -> FitResult:
    """Fit a classifier on any combination of labelled images, class names and unlabelled images."""
    with record_run(FitOptions, overrides) as (options, recorder):
        options = options.resolve_for_training_data()
        recorder.run_metadata["options"] = options.model_dump_json()
        dataset = open_fit_dataset(options.train, options.classes, options.workspace / "cache")
        unlabelled = find_images([options.pool], options.workspace / "cache") if options.pool else Split.from_items()
        Workspace(options.workspace)  # so that any later failure is recorded
        model_directory = out.expanduser()
        check_writable(model_directory)
        if not dataset.base_count and options.tuner not in (None, "zeroshot") and not options.checkpoint:
            raise NerpError(f"{options.tuner} is tuned on labelled images; pass them with --train.")
        with closing(RunContext(options)) as context:
            result = _fit(context, options, dataset, unlabelled, model_directory, recorder)
    log_result(result.notes)
    return result


__getattr__ = fit_classifier.get_entry_point  # `fit`, the Prefect flow that prefect.yaml names


def _fit(
    context: RunContext,
    options: FitOptions,
    dataset: Dataset,
    unlabelled: Split,
    model_directory: Path,
    recorder: RunRecorder,
) -> FitResult:
    base_scope = Scope("base", 0, dataset.base_count, dataset.base_count)
    scope = Scope("all", 0, len(dataset.classes), dataset.base_count)
    class_fractions = resolve_class_balance(options.class_balance, dataset)
    if class_fractions is not None and not options.pool:
        logger.warning("--class-balance describes the pool, so it is ignored without --pool.")
    backbone = resolve_backbone(context.workspace, options.backbone, options.pretrained)
    warn_if_not_english(dataset.texts, backbone.config)
    job = plan_job(context, options, backbone, dataset, base_scope, [dataset], options.seed)
    pool_images = sample_unlabelled_pool(context, unlabelled, options.pool_size)
    job = _attach_graphs(context, options, job, scope, recorder)

    # Tune and encode. A zero-shot model needs a mean image only for NeRP; without one, cached features suffice.
    uses_nerp = requires_graph(options)
    needs_mean_image = uses_nerp or job.model.is_tuned
    pool_sample = pool_images.take(slice(MEAN_IMAGE_SAMPLE_SIZE if uses_nerp else 0))
    mean_image = compute_mean_image(context, job, dataset, pool_sample) if needs_mean_image else MeanImage(None)
    model = tune_model(context, job, mean_image.skipped)
    classes = encode_classes(context, options, model, dataset, mean_image)
    labelled = encode_labelled(context, model, job, mean_image.skipped)
    pool = encode_split(context, model, dataset, pool_images, "pool")
    pool = pool.take(~pool.isin(labelled)).deduplicate()

    # Fit the intercept on the base classes.
    base_head = model.build_head(classes, base_scope)
    base_priors = compute_priors(context, base_head, classes)
    intercepts = fit_intercept(context, base_head, labelled, base_priors)
    base = BaseData(base_head, labelled, base_priors, job.get_pairs(dataset, base_scope), intercepts)

    # Calibrate one corrector on all classes, with the most evidence that it can use.
    head = model.build_head(classes, scope)
    priors = compute_priors(context, head, classes)
    evidence = build_labelled_evidence(labelled)
    if len(pool):
        evidence["pool"] = Features.concatenate([labelled, pool])
    pairs = job.get_pairs(dataset, scope)
    available = build_fit_data(evidence, scope, head, priors, pairs, base, mean_image, class_fractions)
    name, reason = select_corrector(options, dataset, model.is_tuned, len(labelled), len(pool))
    corrector = create_corrector(name, options, model)
    fit_data = list(corrector.select_fit_data(available) or available.values())[-1]
    fitted = calibrate_corrector(context, name, corrector, fit_data)

    # Estimate its accuracy, but not on the shots if they tuned the model or formed the mean image.
    can_hold_out = _mask_unused(labelled, job.shots.digests if needs_mean_image else ())
    accuracy = compute_test_accuracy(context, model, dataset, fit_data, fitted.corrector)
    if accuracy is None and can_hold_out.any():
        accuracy = cross_validate(context, corrector, fit_data, can_hold_out)

    # Save the model and record the run.
    saved = build_saved_model(options, model, dataset, head, fitted, reason)
    detector = fit_detector(saved.head, labelled, pool)
    saved = replace(saved, detector=detector, labelled_digests=frozenset(labelled.hashes))
    skipped = {**labelled.skipped, **pool.skipped}
    pool_predictions = predict(context, head, pool, [fitted.corrector])
    notes = fit_summary.summarize_model(saved, labelled.labels, pool_predictions, len(skipped), options.class_balance)
    notes.append(_format_accuracy(options, accuracy, len(head), can_hold_out))
    results = [ScopeResult(scope, head, priors, [fitted])]
    inputs = {"graph_source": job.graph_sources[dataset.name][0]} if uses_nerp else {}
    recorder.add_tables(build_result_tables(dataset, job.seed, model, results, skipped, inputs))
    result = FitResult(model_directory, recorder.run_id, [*notes, describe_work(context.work_counts)], accuracy)
    publish_model(context, recorder, backbone, _attach_summary(saved, notes), result)
    return result


def _attach_graphs(context: RunContext, options: FitOptions, job: Job, scope: Scope, recorder: RunRecorder) -> Job:
    if requires_graph(options):
        return build_job_graphs(context, options, [job], lambda source, target: [scope], recorder)[0]
    if options.graph or options.pairs:
        logger.warning("Only --corrector nerp uses a graph, so %s is ignored.", options.graph or options.pairs)
    return job


def _mask_unused(labelled: Features, used_digests: Collection[str]) -> Mask:
    """Return which images of `labelled` are not among `used_digests`."""
    used = set(used_digests)
    return np.array([digest not in used for digest in labelled.hashes], bool)


def _format_accuracy(
    options: FitOptions, accuracy: HeldOutAccuracy | None, class_count: int, can_hold_out: Mask
) -> str:
    if accuracy:
        return fit_summary.format_accuracy(accuracy, class_count, from_checkpoint=bool(options.checkpoint))
    return fit_summary.format_missing_accuracy(len(can_hold_out), bool(can_hold_out.any()))


def _attach_summary(saved: SavedModel, notes: list[str]) -> SavedModel:
    return replace(saved, card=saved.card.model_copy(update={"summary": tuple(notes)}))

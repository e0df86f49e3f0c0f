"""The `nerp/evaluate` deployment: graphs, tuning, encoding, priors, intercept, calibration and evaluation."""

import logging
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any

from pydantic import Field

from nerp.backbones.loading.resolve import resolve_backbone
from nerp.config.options import RunOptions
from nerp.correctors.base import BaseData
from nerp.correctors.nerp.priors import NO_INTERCEPT
from nerp.data import protocols
from nerp.data.dataset import Dataset
from nerp.evaluation.provenance import describe_inputs, describe_run
from nerp.evaluation.recorder import RunRecorder, record_run
from nerp.evaluation.result_tables import ScopeResult
from nerp.evaluation.summary import Report, RunFailedError
from nerp.evaluation.table_format import format_report
from nerp.features import Features
from nerp.flows.execution.launch import define_flow
from nerp.flows.execution.runner import Runner
from nerp.flows.execution.subflow import is_in_deployment, log_result
from nerp.flows.execution.thread_runner import start_threads
from nerp.flows.graphs import build_job_graphs
from nerp.flows.planning import index_datasets, plan_jobs
from nerp.models.tuned_model import ClassFeatures, TunedModel
from nerp.pipeline.context import RunContext
from nerp.pipeline.job import Job
from nerp.pipeline.mean_image import MeanImage
from nerp.store.workspace import Workspace
from nerp.tasks.calibration import calibrate_corrector, iter_candidates
from nerp.tasks.data import sample_test_images
from nerp.tasks.encoding import apply_target_template, encode_classes, encode_labelled
from nerp.tasks.evaluation import compute_diagnostics, predict_test_images, score_predictions
from nerp.tasks.evidence import add_test_pool, build_fit_data, encode_evidence
from nerp.tasks.priors import compute_mean_image, compute_priors, fit_intercept
from nerp.tasks.publishing import publish_run
from nerp.tasks.tuning import tune_model

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TunedState:
    """What tuning on the source dataset produces, and each target dataset is evaluated with."""

    model: TunedModel
    classes: ClassFeatures
    mean_image: MeanImage
    labelled: Features
    base: BaseData


@define_flow("evaluate", RunOptions)
def evaluate_datasets(
    datasets: Annotated[str | list[str], Field(description="all, or comma-separated standard names and directories.")],
    **overrides: Any,
) -> Report:
    """Tune a model, fit each corrector, and record their accuracies in the workspace's DuckDB."""
    names = protocols.parse_dataset_names(datasets)
    # Invalid input creates a workspace only in a deployment, which has no terminal to report it to.
    with record_run(RunOptions, overrides, names if is_in_deployment() else None) as (options, recorder):
        sources = index_datasets(options, names, recorder)
        Workspace(options.workspace)  # so that any later failure is recorded
        with _open_runner(options) as runner:
            context = runner.context
            backbone = resolve_backbone(context.workspace, options.backbone, options.pretrained)
            jobs = plan_jobs(context, options, backbone, sources, recorder)
            get_scopes = partial(protocols.get_evaluation_scopes, options.protocol)
            jobs = build_job_graphs(context, options, jobs, get_scopes, recorder)
            recorder.run_metadata |= describe_run(context, options, jobs)
            try:
                runner.run_jobs(evaluate_seed, options, jobs, recorder)
            finally:
                report = publish_run(context, recorder, backbone)
    log_result(format_report(report))
    if recorder.failures:
        raise RunFailedError(recorder.failures, report)
    return report


__getattr__ = evaluate_datasets.get_entry_point  # `evaluate`, the Prefect flow that prefect.yaml names


def evaluate_seed(context: RunContext, options: RunOptions, job: Job, recorder: RunRecorder) -> None:
    """Run the method for the seed of `job`: tune on the base classes, then correct and test on each target."""
    mean_image = compute_mean_image(context, job, job.source)
    model = tune_model(context, job, mean_image.skipped)
    classes = encode_classes(context, options, model, job.source, mean_image)
    labelled = encode_labelled(context, model, job, mean_image.skipped)

    head = model.build_head(classes, job.base)
    priors = compute_priors(context, head, classes)
    is_cross_dataset = options.protocol == "cross-dataset"  # its targets have no base classes to fit β on
    intercepts = NO_INTERCEPT if is_cross_dataset else fit_intercept(context, head, labelled, priors)
    base = BaseData(head, labelled, priors, job.get_pairs(job.source, job.base), intercepts)
    tuned = TunedState(model, classes, mean_image, labelled, base)

    for target in job.targets:
        with recorder.capture_failure(target.name, job.seed):
            transferred = transfer_to_target(context, options, job, target, tuned)
            evaluate_target(context, options, job, target, transferred, recorder)


def transfer_to_target(
    context: RunContext, options: RunOptions, job: Job, target: Dataset, tuned: TunedState
) -> TunedState:
    """Return `tuned` with the template, the mean image and the class features of `target`."""
    if target.path == job.source.path:
        return tuned
    model = apply_target_template(options, tuned.model, job.source, target)
    mean_image = tuned.mean_image
    if options.protocol == "cross-dataset" or target.name in job.mean_images:
        mean_image = compute_mean_image(context, job, target)
    classes = encode_classes(context, options, model, target, mean_image)
    return replace(tuned, model=model, classes=classes, mean_image=mean_image)


def evaluate_target(
    context: RunContext, options: RunOptions, job: Job, target: Dataset, tuned: TunedState, recorder: RunRecorder
) -> None:
    """Calibrate each corrector on each scope of `target`, test it, and add the results to `recorder`."""
    model = tuned.model
    dataset_options = options.resolve_for_dataset(target.name)
    images = sample_test_images(context, target, options.limit)
    evidence, class_fractions = encode_evidence(context, options, model, job, target, tuned.labelled)

    results = []
    for scope in protocols.get_evaluation_scopes(options.protocol, job.source, target):  # base, novel, all classes
        head = model.build_head(tuned.classes, scope)
        priors = compute_priors(context, head, tuned.classes)
        pairs = job.get_pairs(target, scope)
        scope_images = images.take(scope.contains_labels(images.labels))
        scope_evidence = add_test_pool(context, options, model, target, scope_images, evidence)
        fit_data = build_fit_data(
            scope_evidence, scope, head, priors, pairs, tuned.base, tuned.mean_image, class_fractions
        )
        correctors = [
            calibrate_corrector(context, name, corrector, data)
            for name, corrector, data in iter_candidates(dataset_options, model, fit_data)
        ]
        results.append(ScopeResult(scope, head, priors, correctors))
        del scope_evidence, fit_data  # a test pool's features are large

    results, skipped_test_images = predict_test_images(context, model, target, images, results)
    skipped = {**tuned.labelled.skipped, **tuned.mean_image.skipped, **skipped_test_images}
    inputs = describe_inputs(context, options, job, target, images)
    recorder.add_tables(score_predictions(target, job.seed, model, results, skipped, inputs))
    is_first_seed = job.seed == options.seeds[0]
    diagnostics = compute_diagnostics(context, model, target, job.seed, tuned.classes, results, with_maps=is_first_seed)
    recorder.add_tables(diagnostics)
    logger.info("Evaluated %s, seed %d", target.name, job.seed)


def _open_runner(options: RunOptions) -> AbstractContextManager[Runner]:
    if not options.scheduler:
        return start_threads(options)
    from nerp.flows.execution.dask_runner import connect_to_cluster  # Dask is optional

    return connect_to_cluster(options)

"""Turn a run's options into its jobs, before any model loads. A dataset that fails here is recorded and excluded."""

import logging
from collections.abc import Sequence

from nerp.backbones.spec import Backbone
from nerp.config.options import RunOptions, TuningOptions
from nerp.data import protocols
from nerp.data.dataset import Dataset
from nerp.data.protocols import Scope
from nerp.errors import NerpError
from nerp.evaluation.recorder import RunRecorder
from nerp.models.factory import compute_checkpoint_digest, create_model
from nerp.models.precomputed import PrecomputedModel
from nerp.pipeline.context import RunContext
from nerp.pipeline.feature_cache import hash_images
from nerp.pipeline.job import Job
from nerp.pipeline.mean_image import read_mean_image
from nerp.tasks.data import find_leaks, index_dataset, sample_shots

logger = logging.getLogger(__name__)

type SourcesWithTargets = list[tuple[Dataset, list[Dataset]]]


def index_datasets(options: RunOptions, names: Sequence[str], recorder: RunRecorder) -> SourcesWithTargets:
    """Open `names`, and return each dataset to tune on with the datasets to test on."""
    names = protocols.expand_dataset_names(names, options)
    indexed: dict[str, Dataset] = {}
    source = None if options.protocol == "base-to-novel" else _index_unique(options.source, options, indexed)
    targets_by_name = {}
    for name in names:
        with recorder.capture_failure(name):
            target = source if source and name == options.source else _index_unique(name, options, indexed)
            targets_by_name[target.name] = target
    targets = recorder.require_nonempty(list(targets_by_name.values()))
    source_name = source.name if source else None
    recorder.run_metadata["source"] = source_name
    recorder.run_metadata["suite"] = protocols.get_suite_names(options.protocol, source_name or "")
    return [(source, targets)] if source else [(target, [target]) for target in targets]


def plan_jobs(
    context: RunContext, options: RunOptions, backbone: Backbone, sources: SourcesWithTargets, recorder: RunRecorder
) -> list[Job]:
    """Return a job for each of `sources` and each seed, and record the targets' leaked test images."""
    jobs = []
    for source, targets in sources:
        base = protocols.get_training_scope(options.protocol, source)
        for seed in options.seeds:
            with recorder.capture_failure(source.name, seed):
                jobs.append(plan_job(context, options, backbone, source, base, targets, seed))
    recorder.require_nonempty(jobs)
    targets_by_name = {target.name: target for job in jobs for target in job.targets}
    for name, target in targets_by_name.items():
        with recorder.capture_failure(name):
            recorder.add_leaks(name, find_leaks(context, target, options.limit))
    for failure in recorder.failures:
        logger.warning("Continuing after a failure: %s", failure)
    return jobs


def plan_job(
    context: RunContext,
    options: TuningOptions,
    backbone: Backbone,
    source: Dataset,
    base: Scope,
    targets: list[Dataset],
    seed: int,
) -> Job:
    model = create_model(context.workspace, options.resolve_for_dataset(source.name), backbone, source, seed)
    shots, validation = sample_shots(context, options, source, base.stop, seed)
    shots = model.filter_available(shots)
    validation = model.filter_available(validation)
    if isinstance(model, PrecomputedModel) and model.trained_on is not None:
        shots = hash_images(context, model.trained_on)
        validation = validation.exclude_paths(set(model.trained_on.paths))
    if model.needs_training:
        protocols.check_base_classes_have_shots(source, base, shots.labels)
    paths = {dataset.name: options.resolve_for_dataset(dataset.name).mean_image for dataset in (source, *targets)}
    mean_images = {name: read_mean_image(path, backbone.preprocess) for name, path in paths.items() if path}
    checkpoint_digest = compute_checkpoint_digest(context.workspace, options, model, source)
    return Job(source, base, targets, seed, model, shots, validation, mean_images, checkpoint_digest)


def _index_unique(name: str, options: RunOptions, indexed: dict[str, Dataset]) -> Dataset:
    """Open the dataset `name` and add it to `indexed`, where no other dataset may have the same name."""
    dataset = index_dataset(name, options)
    existing = indexed.setdefault(dataset.name, dataset)
    if existing.path != dataset.path:
        raise NerpError(f"{existing.path} and {dataset.path} are both called {dataset.name}; rename one.")
    return existing

"""Provenance hashes, so that the summaries average only results that differ in nothing but their seed."""

from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from nerp.config.options import MethodOptions, RunOptions
from nerp.data import protocols
from nerp.data.dataset import Dataset, HashedImages
from nerp.pipeline.context import RunContext
from nerp.pipeline.job import Job
from nerp.utils.hashing import fingerprint

# The options that can change a result.
RESULT_SETTINGS = {
    *("protocol", "backbone", "pretrained", "precision", "checkpoint", "arrays", "config"),
    *("shots", "validation", "limit", "calibration", "neighbours", "domain", *MethodOptions.model_fields),
}
# These only identify an input, whose content is hashed instead.
LOCATION_SETTINGS = {
    *("backbone", "pretrained", "precision", "checkpoint", "arrays", "config"),
    *("classes", "mean_image", "graph", "pairs", "neighbours", "domain"),
}


def describe_run(context: RunContext, options: RunOptions, jobs: Sequence[Job]) -> dict[str, str]:
    """Return the columns `settings` and `setup` of the table `runs`. Per-dataset `options` are excluded."""
    job = jobs[0]
    settings = _get_non_default_settings(options)
    if options.protocol != "base-to-novel":
        settings["source"] = job.source.name
    llm_model = next((model for source, model in job.graph_sources.values() if source == "llm"), None)
    if llm_model:
        settings["llm_model"] = llm_model
    description = ", ".join(f"{name}={value}" for name, value in settings.items())

    for name in ("backbone", "pretrained", "precision"):
        settings.pop(name, None)
    if options.checkpoint and (options.protocol != "base-to-novel" or "{dataset}" not in options.checkpoint):
        settings["checkpoint"] = job.checkpoint_digest  # all datasets use the same checkpoint
    setup_hash = fingerprint(settings, job.model.frozen_backbone, context.precision)
    return {"settings": description, "setup": setup_hash[:12]}


def describe_inputs(
    context: RunContext, options: RunOptions, job: Job, target: Dataset, test_images: HashedImages
) -> dict[str, str]:
    """Return the columns `inputs` and `graph_source` of the table `results`, for `job` evaluated on `target`."""
    inputs: list[object] = [version("nerp-vlm"), job.model.frozen_backbone, context.precision, job.checkpoint_digest]
    for dataset in (job.source, target):
        settings = _get_non_default_settings(options.resolve_for_dataset(dataset.name))
        inputs += [dataset.digest, job.mean_images.get(dataset.name)]
        inputs.append({name: value for name, value in settings.items() if name not in LOCATION_SETTINGS})
    for scope in protocols.get_evaluation_scopes(options.protocol, job.source, target):
        inputs.append(job.get_pairs(target, scope))
    if not options.resolve_for_dataset(target.name).thresholds:  # calibration also uses the base classes
        inputs.append(job.get_pairs(job.source, job.base))
    inputs += [job.graph_sources[target.name], test_images]
    return {"inputs": fingerprint(*inputs)[:12], "graph_source": job.graph_sources[target.name][0]}


def _get_non_default_settings(options: RunOptions) -> dict[str, Any]:
    """Return the `options` that differ from their defaults, with one entry for each recipe override."""
    settings = options.model_dump(mode="json", include=RESULT_SETTINGS - {"set"}, exclude_defaults=True)
    settings |= {name: str(value) for name, value in options.recipe_overrides.items()}
    return dict(sorted(settings.items()))

"""Tune the model on its shots."""

from collections.abc import Collection

from nerp.data import protocols
from nerp.models.tuned_model import TunedModel
from nerp.pipeline.context import RunContext
from nerp.pipeline.job import Job
from nerp.tasks.caching import task


@task
def tune_model(context: RunContext, job: Job, unreadable: Collection[str]) -> TunedModel:
    """Train the model of `job` on its shots, excluding `unreadable`. One that needs no training is returned as is."""
    if not job.model.needs_training:
        return job.model
    from nerp.pipeline import tuner_cache  # it imports torch

    shots = job.shots.exclude_paths(unreadable)
    protocols.check_base_classes_have_shots(job.source, job.base, shots.labels)
    class_texts = job.source.texts[job.base.columns]
    return tuner_cache.load_or_train_tuner(context, job.model, job.source, class_texts, shots, job.seed)

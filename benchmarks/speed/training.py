"""Training: a full CoOp run, and one step of each tuner that modifies the image tower."""

from itertools import islice
from math import ceil

import numpy as np
import torch

from benchmarks.speed.harness import Check, Result, check_cosine, time_call, time_interleaved
from benchmarks.speed.models import build_baseline_clip, load_dataset, load_persistent_pipeline, load_pipeline
from nerp.data import sampling
from nerp.models.tuned_model import TunedModel
from nerp.models.tuners.registry import create_tuner, get_recipe_type
from nerp.models.tuners.training import Trainer
from nerp.pipeline import feature_cache, tuner_cache
from nerp.pipeline.crops import CropLoader

SEED = 1
SAMPLED_STEP_COUNT = 6


class TrainingTask:
    """A method's published recipe on 16 shots of a dataset's base classes."""

    def __init__(self, config, method, dataset_name):
        self.config = config
        self.pipeline = load_pipeline(config)
        self.source = load_dataset(config, dataset_name)
        self.names = self.source.classes[: ceil(len(self.source.classes) / 2)]
        recipe = get_recipe_type(method).from_published(method, dataset_name, {})
        self.model = TunedModel(method, recipe, self.pipeline.backbone, self.pipeline.backbone)
        shots, _ = sampling.sample_shots(self.source, class_count=len(self.names), shot_count=16, seed=SEED)
        self.shots = feature_cache.hash_images(self.pipeline.context, shots)
        self.load_crops = CropLoader(self.model, self.shots, SEED, self.pipeline.clip.device, decoded_images={})
        templates = recipe.resolve_templates(dataset_name)
        self.prompts = self.create_tuner().build_prompts(self.pipeline.clip, self.names, templates, training=True)

    def create_tuner(self):
        tuner = create_tuner(self.model.method, self.model.recipe, self.model.backbone, SEED)
        return tuner.to(self.pipeline.clip.device)

    def create_trainer(self, clip):
        checkpoint_path = self.config.scratch_directory / "checkpoint.pt"
        checkpoint_path.unlink(missing_ok=True)
        return Trainer(self.create_tuner(), clip, self.prompts, self.shots.labels, SEED, checkpoint_path)

    def train_tuner(self):
        context = self.pipeline.context
        return tuner_cache.load_or_train_tuner(context, self.model, self.source, self.names, self.shots, SEED).tuner

    def compute_first_gradient(self, clip):
        tuner = self.create_tuner()
        tuner.initialize_from_backbone(clip, self.prompts)
        batch_size = self.model.recipe.batch
        indices = np.arange(batch_size) * len(self.shots) // batch_size
        pixels = next(self.load_crops(0, indices[None, None]))
        labels = torch.from_numpy(self.shots.labels[indices]).to(clip.device)
        tuner.compute_loss(clip, pixels if tuner.tunes_vision else clip.vision(pixels), labels, self.prompts).backward()
        return torch.cat([parameter.grad.flatten() for parameter in tuner.parameters()])

    def check_first_gradient(self, reference_clip):
        actual = self.compute_first_gradient(self.pipeline.clip.to_mixed_precision())
        expected = self.compute_first_gradient(reference_clip)
        return check_cosine(actual, expected, 0.99, "cosine of the first gradient to fp32")

    def measure_base_accuracy(self, tuner):
        pipeline = load_persistent_pipeline(self.config)
        test = self.source.test
        images = feature_cache.hash_images(pipeline.context, test.take(test.labels < len(self.names)))
        features, skipped = feature_cache.extract_backbone_features(pipeline.context, pipeline.backbone, images)
        with torch.no_grad():
            class_features = tuner.to(pipeline.clip.device).encode_text(pipeline.clip, self.prompts).cpu().numpy()
        return 100 * np.mean(np.argmax(features @ class_features.T, axis=1) == images.exclude_paths(skipped).labels)


def benchmark_coop(config):
    task = TrainingTask(config, "coop", "eurosat")
    task.pipeline.clear_cache()
    timing = time_call(task.train_tuner)

    clip = build_baseline_clip(config, task.pipeline.clip.dtype, training=True)

    def encode_crops(first_epoch, schedule):
        return (clip.vision(pixels) for pixels in task.load_crops(first_epoch, schedule))

    trainer = task.create_trainer(clip)
    steps = trainer.run_steps(encode_crops)
    step_count = task.model.recipe.epochs * trainer.steps_per_epoch
    next(steps)
    baseline = time_call(lambda: sum(1 for _ in islice(steps, None if config.full else SAMPLED_STEP_COUNT)))

    description = f"every batch encoded under autocast; extrapolated from {baseline.output} of {step_count} steps"
    if config.full:
        accuracy = task.measure_base_accuracy(timing.output)
        baseline_accuracy = task.measure_base_accuracy(trainer.tuner)
        check = Check(
            f"base accuracy {accuracy:.2f}, at most 1 below the baseline's {baseline_accuracy:.2f}",
            accuracy >= baseline_accuracy - 1,
        )
    else:
        check = task.check_first_gradient(build_baseline_clip(config, torch.float32, training=True))
        description += " (--full compares accuracies)"
    baseline_seconds = baseline.seconds * step_count / baseline.output
    yield Result("CoOp on EuroSAT, from an empty cache", description, baseline_seconds, timing.seconds, 10, check)


def benchmark_steps(config):
    for dataset_name in ("eurosat", "oxford_flowers"):
        for method in ("mmrl", "promptsrc", "maple"):
            task = TrainingTask(config, method, dataset_name)
            yield _benchmark_step(task, build_baseline_clip(config, torch.float32, training=True))


def _benchmark_step(task, baseline_clip):
    check = task.check_first_gradient(baseline_clip)  # also the warm-up of both
    baseline_steps = task.create_trainer(baseline_clip).run_steps(task.load_crops)
    steps = task.create_trainer(task.pipeline.clip).run_steps(task.load_crops)
    baseline, timing = time_interleaved(baseline_steps.__next__, steps.__next__, repeats=7 if task.config.full else 3)
    workload = f"a step of {task.model.method} on {len(task.names)} classes of {task.source.name}"
    description = "the same step in fp32 on 77 tokens, caching only the frozen class features, as in the original code"
    return Result(workload, description, baseline.seconds, timing.seconds, 4, check)

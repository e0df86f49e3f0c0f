"""Train a tuner on its shots, or load it from the workspace's cache."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from nerp.backbones.model import Clip
from nerp.data.classes.prompt_text import ClassText, flatten_class_texts
from nerp.data.dataset import Dataset, HashedImages
from nerp.models.tuned_model import TunedModel
from nerp.models.tuners.base import Tuner
from nerp.models.tuners.registry import create_tuner
from nerp.models.tuners.serialization import read_tuner_file, save_tuner
from nerp.models.tuners.training import BatchLoader, Trainer
from nerp.pipeline import cache_keys, crops, feature_cache
from nerp.pipeline.context import RunContext
from nerp.prompts import fill_template
from nerp.utils.hashing import fingerprint

VERSION = 1  # increment it when a change to a tuner or to the training loop changes the trained weights


def load_or_train_tuner(
    context: RunContext, model: TunedModel, source: Dataset, names: Sequence[ClassText], shots: HashedImages, seed: int
) -> TunedModel:
    """Return `model` with a tuner trained on `shots`. `names` are the training classes."""
    templates = model.recipe.resolve_templates(source.standard_name)
    vision_key = cache_keys.make_vision_key(context.precision, model.backbone)
    key = fingerprint(VERSION, vision_key, model.method, model.recipe, templates, names, shots, seed)
    path = context.workspace.models / f"{model.method}-{key}.safetensors"
    checkpoint_path = context.workspace.cache / "training" / f"{key}.pt"

    tuner = create_tuner(model.method, model.recipe, model.backbone, seed)
    with context.workspace.lock(key):
        if tuner_file := read_tuner_file(path):
            tuner.load_state_dict(tuner_file.tensors)
        else:
            with context.acquire_model(model.backbone) as clip:
                _validate_prompts(clip, model, tuner, source)
            load_batches = create_batch_loader(context, model, tuner, shots, seed)  # another job may use the device
            with context.acquire_model(model.backbone) as clip:
                prompts = tuner.build_prompts(clip, names, templates, training=True)
                trainer = Trainer(tuner, clip, prompts, shots.labels, seed, checkpoint_path)
                steps = trainer.run_steps(load_batches)
                step_count = model.recipe.epochs * trainer.steps_per_epoch
                first_step = trainer.epoch * trainer.steps_per_epoch
                label = f"Tuning {model.method} on {source.name}, seed {seed}"
                for _ in context.track_progress(steps, label, step_count, "training steps", start=first_step):
                    pass
            save_tuner(path, tuner.cpu(), model.backbone, source.name, seed)
            checkpoint_path.unlink(missing_ok=True)
    return replace(model, tuner=tuner.requires_grad_(False), file=str(path))


def _validate_prompts(clip: Clip, model: TunedModel, tuner: Tuner, source: Dataset) -> None:
    """Reject over-long prompts of `source` before training, which tokenizes only the base classes."""
    texts, _ = flatten_class_texts(source.texts)
    dataset = source.standard_name
    templates = model.recipe.resolve_templates(dataset)
    tuner.tokenize_prompts(clip, texts, templates.tuned[0])
    frozen_templates = {*model.recipe.resolve_frozen_templates(dataset), *model.get_zero_shot_templates(dataset)}
    if tuner.teacher_use == "always":
        frozen_templates.update(templates.teacher)
    for template in frozen_templates:
        clip.tokenize([fill_template(template, text) for text in texts])


def create_batch_loader(
    context: RunContext, model: TunedModel, tuner: Tuner, shots: HashedImages, seed: int
) -> BatchLoader:
    """Decode `shots`, or if `tuner` leaves the image tower frozen, encode a fixed number of crops of each."""
    recipe = model.recipe
    device = torch.device(context.device)
    if tuner.tunes_vision:
        decoded_images = crops.decode_shots(shots.paths.tolist()) if recipe.epochs > 1 else {}
        return crops.CropLoader(model, shots, seed, device, decoded_images)
    view_count = max(1, min(recipe.views, recipe.epochs))
    features = feature_cache.extract_crop_features(context, model.backbone, shots, view_count, recipe.crop_area)
    return crops.FeatureLoader(features, device)

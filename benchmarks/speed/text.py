"""The text tower at inference."""

from functools import partial

import torch

from benchmarks.speed import baselines
from benchmarks.speed.harness import Check, Result, time_interleaved
from benchmarks.speed.models import (
    build_baseline_clip,
    load_dataset,
    load_open_clip_model,
    load_pipeline,
    sample_evenly,
)
from nerp.data.classes.class_list import read_class_names
from nerp.models.forward import PROMPTS_PER_BATCH
from nerp.models.tuners.registry import create_tuner, get_recipe_type
from nerp.pipeline import class_features, feature_cache
from nerp.prompts import fill_template

TEMPLATE = "a photo of a {}."


def benchmark_class_features(config):
    pipeline = load_pipeline(config)
    clip = pipeline.clip
    model = load_open_clip_model(config).requires_grad_(True)
    names = read_class_names(config.data_root / "splits/imagenet_classnames.txt")

    def run_baseline(names=names, dtype=clip.dtype):
        with torch.no_grad(), baselines.enable_autocast(clip.device, dtype):
            tokens = clip.tokenizer([fill_template(TEMPLATE, name) for name in names]).to(clip.device)
            return torch.cat([model.encode_text(batch, normalize=True) for batch in tokens.split(32)]).cpu()

    def run_nerp(names=names):
        pipeline.clear_cache()
        return class_features.encode_zero_shot_classes(pipeline.context, pipeline.backbone, names, [TEMPLATE])

    run_baseline(names[:32])
    run_nerp(names[:32])
    baseline, timing = time_interleaved(run_baseline, run_nerp, repeats=3 if config.full else 1)
    error = (torch.from_numpy(timing.output[::10]) - run_baseline(names[::10], torch.float32)).abs().max()
    check = Check(f"maximum difference from fp32 on every tenth class {error:.1e}, at most 1e-5", error <= 1e-5)
    description = "open_clip's encode_text under autocast, batch 32"
    yield Result(f"{len(names):,} ImageNet classes, in fp32", description, baseline.seconds, timing.seconds, 4, check)


def benchmark_cocoop_logits(config):
    pipeline = load_pipeline(config)
    clip = pipeline.clip
    dataset = load_dataset(config, "oxford_flowers")
    names = dataset.classes[:50]
    recipe = get_recipe_type("cocoop").from_published("cocoop", None, {})
    tuner = create_tuner("cocoop", recipe, pipeline.backbone).to(clip.device).requires_grad_(False)
    prompts = tuner.build_prompts(clip, names, recipe.resolve_templates(None), training=False)
    tuner.initialize_from_backbone(clip, prompts)
    images = feature_cache.hash_images(
        pipeline.context, dataset.train.take(sample_evenly(range(len(dataset.train)), 8))
    )
    vectors, _ = feature_cache.extract_backbone_features(pipeline.context, pipeline.backbone, images)
    features = torch.from_numpy(vectors).to(clip.device)

    def compute_logits(clip, batch_size, dtype=torch.float32):
        with torch.no_grad(), baselines.enable_autocast(clip.device, dtype):  # entered once, so its casts are cached
            return torch.cat([tuner.compute_logits(clip, batch, prompts) for batch in features.split(batch_size)])

    batch_size = max(1, PROMPTS_PER_BATCH[clip.device.type] // len(names))
    baseline, timing = time_interleaved(
        partial(compute_logits, build_baseline_clip(config, clip.dtype, training=False), 1, clip.dtype),
        partial(compute_logits, clip.to_mixed_precision(), batch_size),
    )
    expected = compute_logits(build_baseline_clip(config, torch.float32, training=False), 1)
    error = (timing.output - expected).abs().max()
    baseline_error = (baseline.output - expected).abs().max()
    check = Check(
        f"logits within {error:.3f} of fp32, and the baseline's within {baseline_error:.3f}",
        error <= baseline_error + 1e-3,
    )
    workload = f"{len(features)} image features scored on {len(names)} Flowers classes"
    description = "one padded text pass per image, under autocast"
    yield Result(workload, description, baseline.seconds, timing.seconds, 4, check, len(features))

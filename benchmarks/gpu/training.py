"""Three seeds of a tuner, against the original code's way: fp16, 77 tokens, a DataLoader and one seed at a time."""

import time
from contextlib import closing
from functools import partial
from itertools import islice, product
from pathlib import Path
from tempfile import mkdtemp

import numpy as np
import open_clip
import torch
from PIL import Image
from torch.nn.utils import parameters_to_vector
from torch.utils.data import DataLoader, RandomSampler
from torchvision.transforms import v2

from benchmarks.gpu.cuda_graphs import run_graphed_trainers
from benchmarks.speed import baselines, synthetic
from benchmarks.speed.harness import Check, Result, check_cosine, time_call
from benchmarks.speed.models import build_baseline_clip, load_pipeline
from nerp.backbones.devices import cpu
from nerp.data.dataset import Split
from nerp.models.tuned_model import TunedModel
from nerp.models.tuners.registry import TUNERS, create_tuner, get_recipe_type
from nerp.models.tuners.training import Trainer
from nerp.pipeline import feature_cache, tuner_cache

METHODS = ("coop", "maple", "promptsrc")
SEEDS = (1, 2, 3)
SHOT_COUNT = 16
IMAGE_SIZE = (500, 375)
CLASS_COUNTS = (50, 500)
# The published recipe would encode 384,000 crops. This one also encodes a crop for about every 12 that it trains on.
OVERRIDES = {("coop", 500): {"epochs": 12, "views": 1}}
WARMUP_SECONDS = 2  # in which the batches that were prefetched during the setup are consumed
TIMED_SECONDS = 5
BASELINE_WORKER_COUNT = 8  # as in the original configurations
BASELINE_WARMUP_STEP_COUNT = 10
BASELINE_TIMED_STEP_COUNT = 50
ADJECTIVES = "red blue green black white giant small spotted striped wild".split()  # noqa: SIM905
ORIGINS = ("", "northern", "desert", "sea", "mountain")
NOUNS = "fox owl crab beetle lizard tulip truck violin teapot bridge".split()  # noqa: SIM905


def benchmark_seeds(config):
    for class_count in (2,) if config.device == "cpu" else CLASS_COUNTS:
        names = tuple(
            " ".join(filter(None, words)) for words in islice(product(ORIGINS, ADJECTIVES, NOUNS), class_count)
        )
        shots_by_seed = _write_shots(config, class_count)
        for method in METHODS:
            yield from _benchmark_method(config, method, names, shots_by_seed)


def _write_shots(config, class_count):
    """Write different files for each seed, as a large dataset would give."""
    labels = np.arange(class_count).repeat(SHOT_COUNT)
    directory = config.scratch_directory / f"shots-{class_count}"
    paths_by_seed = {seed: [directory / f"{seed}-{index}.jpg" for index in range(len(labels))] for seed in SEEDS}
    synthetic.write_jpegs([path for paths in paths_by_seed.values() for path in paths], IMAGE_SIZE)
    context = load_pipeline(config).context
    return {
        seed: feature_cache.hash_images(context, Split.from_items(zip(map(str, paths), labels, strict=True)))
        for seed, paths in paths_by_seed.items()
    }


def _benchmark_method(config, method, names, shots_by_seed):
    pipeline = load_pipeline(config)
    recipe = get_recipe_type(method).from_published(method, None, OVERRIDES.get((method, len(names)), {}))
    model = TunedModel(method, recipe, pipeline.backbone, pipeline.backbone)
    shots = shots_by_seed[SEEDS[0]]
    tuner = create_tuner(method, recipe, pipeline.backbone).to(pipeline.clip.device)
    prompts = tuner.build_prompts(pipeline.clip, names, recipe.resolve_templates(None), training=True)
    tuner.initialize_from_backbone(pipeline.clip, prompts)
    batches = _load_baseline_batches(shots, recipe, pipeline.backbone.preprocess, pipeline.clip.device)

    batch = next(batches)
    check = check_cosine(  # also the warm-up of nerp's kernels
        _compute_gradient(tuner, pipeline.clip.to_mixed_precision(), prompts, *batch),
        _compute_gradient(tuner, build_baseline_clip(config, torch.float32, training=True), prompts, *batch),
        0.99,
        "cosine of the first gradient to fp32",
    )
    step_seconds = _time_baseline_step(config, tuner, prompts, batches)
    batches.close()

    step_count = len(SEEDS) * recipe.epochs * (len(shots) // recipe.batch)
    workload = f"{method}, {len(names)} classes, {len(SEEDS)} seeds, {step_count:,} steps"
    description = f"the original code's way, extrapolated from {BASELINE_TIMED_STEP_COUNT} steps"
    baseline_seconds = step_seconds * step_count
    pipeline.clear_cache()
    steps = _train_seeds(config, model, names, {SEEDS[0]: shots}, _run_trainers)
    seconds = len(SEEDS) * _time_training(steps, step_count // len(SEEDS))
    yield Result(workload, description, baseline_seconds, seconds, 5, check, step_count)
    if config.device != "cpu":
        pipeline.clear_cache()
        seconds = _time_training(_train_seeds(config, model, names, shots_by_seed, run_graphed_trainers), step_count)
        yield Result(f"{workload}, with CUDA graphs", description, baseline_seconds, seconds, 5, check, step_count)


def check_cuda_graphs(config):
    """Check for each tuner that seeds trained together in CUDA graphs end with the weights that they get alone."""
    if config.device == "cpu":
        yield "skipped: CUDA graphs need a GPU"
        return
    backbone = load_pipeline(config).backbone
    names = NOUNS[:3]
    shots_by_seed = _write_shots(config, len(names))
    for method in TUNERS:
        recipe = get_recipe_type(method).from_published(method, None, {"epochs": 2, "batch": 4})
        model = TunedModel(method, recipe, backbone, backbone)
        weights = []
        for run_trainers in (_run_trainers, run_graphed_trainers):
            trainers, loaders = _create_trainers(config, model, names, shots_by_seed)
            step_count = sum(1 for _ in run_trainers(trainers, loaders))
            weights.append(torch.cat([parameters_to_vector(trainer.tuner.parameters()) for trainer in trainers]))
        difference = (weights[0] - weights[1]).abs().max().item()
        yield Check(f"{method}: weights differ by {difference:g} after {step_count} steps, expected 0", difference == 0)


def _create_trainers(config, model, names, shots_by_seed):
    pipeline = load_pipeline(config)
    tuners = [create_tuner(model.method, model.recipe, model.backbone, seed) for seed in shots_by_seed]
    prompts = tuners[0].build_prompts(pipeline.clip, names, model.recipe.resolve_templates(None), training=True)
    trainers = []
    loaders = []
    for tuner, (seed, shots) in zip(tuners, shots_by_seed.items(), strict=True):
        checkpoint_path = Path(mkdtemp(dir=config.scratch_directory), "checkpoint.pt")
        trainers.append(Trainer(tuner, pipeline.clip, prompts, shots.labels, seed, checkpoint_path))
        loaders.append(tuner_cache.create_batch_loader(pipeline.context, model, tuner, shots, seed))
    return trainers, loaders


def _run_trainers(trainers, loaders):
    """Train one seed at a time, as nerp does."""
    for trainer, loader in zip(trainers, loaders, strict=True):
        yield from trainer.run_steps(loader)


def _train_seeds(config, model, names, shots_by_seed, run_trainers):
    """Yield after each step. The first also includes the setup: decoding shots, or encoding their crops."""
    trainers, loaders = _create_trainers(config, model, names, shots_by_seed)
    cpu.set_decoding_process_count(len(trainers))
    try:
        yield from run_trainers(trainers, loaders)
    finally:
        cpu.set_decoding_process_count(1)


def _time_training(steps, step_count):
    """Return the seconds that `step_count` of `steps` take, extrapolating from `TIMED_SECONDS` after a warm-up."""
    with closing(steps):
        setup, warmup, timed = [
            time_call(partial(_advance_steps, steps, seconds)) for seconds in (0, WARMUP_SECONDS, TIMED_SECONDS)
        ]
    remaining_count = step_count - setup.output - warmup.output - timed.output
    return setup.seconds + warmup.seconds + timed.seconds * (1 + remaining_count / max(timed.output, 1))


def _advance_steps(steps, seconds):
    """Run `steps` for `seconds`, and return the number of steps."""
    deadline = time.perf_counter() + seconds
    step_count = 0
    for _ in steps:
        step_count += 1
        if time.perf_counter() >= deadline:
            break
    return step_count


def _compute_loss(tuner, clip, prompts, pixels, labels):
    return tuner.compute_loss(clip, pixels if tuner.tunes_vision else clip.vision(pixels), labels, prompts)


def _compute_gradient(tuner, clip, prompts, pixels, labels):
    gradients = torch.autograd.grad(_compute_loss(tuner, clip, prompts, pixels, labels), list(tuner.parameters()))
    return torch.cat([gradient.flatten() for gradient in gradients])


def _time_baseline_step(config, tuner, prompts, batches):
    pipeline = load_pipeline(config)
    device = pipeline.clip.device
    model = open_clip.create_model(
        config.backbone, device=device, precision="fp16" if device.type == "cuda" else "fp32"
    )
    model.eval().requires_grad_(False)
    clip = baselines.replace_towers(pipeline.clip, model, pipeline.backbone.preprocess, torch.float32)  # no autocast
    recipe = tuner.recipe
    optimizer = torch.optim.SGD(
        tuner.parameters(), recipe.warmup_rate, recipe.momentum, weight_decay=recipe.weight_decay
    )

    def run_steps(step_count):
        for pixels, labels in islice(batches, step_count):
            loss = _compute_loss(tuner, clip, prompts, pixels, labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            loss.item()  # the original code logs every loss

    run_steps(BASELINE_WARMUP_STEP_COUNT)
    return time_call(lambda: run_steps(BASELINE_TIMED_STEP_COUNT)).seconds / BASELINE_TIMED_STEP_COUNT


def _load_baseline_batches(shots, recipe, preprocess, device):
    crop = v2.RandomResizedCrop(preprocess.size, (recipe.crop_area, 1), interpolation=Image.Resampling.BICUBIC)
    transform = v2.Compose([crop, v2.RandomHorizontalFlip(), np.array])
    dataset = torch.utils.data.StackDataset(baselines.ImageFiles(shots.paths, transform), shots.labels)
    sample_count = recipe.batch * (1 + BASELINE_WARMUP_STEP_COUNT + BASELINE_TIMED_STEP_COUNT)
    loader = DataLoader(
        dataset,
        recipe.batch,
        sampler=RandomSampler(dataset, num_samples=sample_count),
        num_workers=BASELINE_WORKER_COUNT,
        pin_memory=device.type == "cuda",
        multiprocessing_context="fork",
    )
    for pixels, labels in loader:
        yield pixels.to(device), labels.to(device)

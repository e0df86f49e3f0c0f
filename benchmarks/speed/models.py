"""The models and datasets that the benchmarks share, each loaded once."""

import shutil
from functools import cache

import open_clip

from benchmarks.speed.baselines import replace_towers
from nerp.backbones.loading.resolve import resolve_backbone
from nerp.config.options import EncoderOptions
from nerp.data.catalog import open_dataset
from nerp.pipeline.context import RunContext


class Pipeline:
    """A run context with its backbone loaded."""

    def __init__(self, config, precision, workspace):
        options = EncoderOptions(workspace=workspace, device=config.device, precision=precision)
        self.context = RunContext(options, lock_gpus=False)  # a benchmark may open several on one GPU
        self.backbone = resolve_backbone(self.context.workspace, config.backbone, config.pretrained)
        with self.context.acquire_model(self.backbone) as clip:
            self.clip = clip

    def clear_cache(self):
        """Delete the digests, features and tuned models, so that the next call computes everything."""
        workspace = self.context.workspace
        for directory in (workspace.cache / "features", workspace.cache / "digests", workspace.models):
            shutil.rmtree(directory, ignore_errors=True)


@cache
def load_pipeline(config, precision="auto"):
    """Return a pipeline in a scratch workspace, for timing."""
    return Pipeline(config, precision, config.scratch_directory / precision)


def load_persistent_pipeline(config):
    """Return a pipeline in `config.workspace`, if that is set, for accuracy checks."""
    return Pipeline(config, "auto", config.workspace) if config.workspace else load_pipeline(config)


@cache
def load_open_clip_model(config):
    """Return open_clip's model with the pipeline's weights."""
    pipeline = load_pipeline(config)
    model = open_clip.create_model(config.backbone, device=pipeline.clip.device)
    open_clip.load_checkpoint(model, pipeline.backbone.weights)
    return model.eval()


def build_baseline_clip(config, dtype, *, training):
    # Autocast caches only the casts of weights that require gradients, so they are frozen only for training.
    model = load_open_clip_model(config).requires_grad_(not training)
    pipeline = load_pipeline(config)
    return replace_towers(pipeline.clip, model, pipeline.backbone.preprocess, dtype)


@cache
def load_dataset(config, name):
    """Open the dataset `name`. CIFAR-100 is not in the catalog, so it is opened by its path."""
    return open_dataset(str(config.data_root / name) if name == "cifar100" else name, config.data_root)


def sample_evenly(items, count):
    stride = max(1, len(items) // count)
    return list(items[::stride][:count])

"""JPEGs to Parquet on a GPU, with synthetic images and random weights."""

from dataclasses import replace

import open_clip
import torch

from benchmarks.speed import synthetic
from benchmarks.speed.encoding import compare_with_open_clip

IMAGE_SIZE = (667, 500)
IMAGE_COUNT = 16_384


def benchmark_jpeg_encoding(config):
    if not torch.cuda.is_available():
        yield "skipped: no GPU is available"
        return
    backbone = synthetic.save_backbone(
        open_clip.get_model_config(config.backbone), config.scratch_directory / "backbone"
    )
    yield from encode_synthetic_jpegs(replace(config, backbone=backbone, pretrained="", device="cuda"))


def encode_synthetic_jpegs(config):
    """Run the `encode` benchmark on `config.images`, or else on synthetic JPEGs."""
    count = config.count or IMAGE_COUNT
    directory = config.images or config.scratch_directory / "jpegs"
    if not config.images:
        synthetic.write_jpegs([directory / f"{index}.jpg" for index in range(count)], IMAGE_SIZE)
    yield from compare_with_open_clip(replace(config, images=directory, count=count), target_speedup=2)

"""Synthetic images and random weights, for machines without datasets or network access."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from io import BytesIO

import numpy as np
import open_clip
import torch
from PIL import Image
from safetensors.torch import save_file

DISTINCT_IMAGE_COUNT = 256


def save_backbone(model_config, directory, weights_path=None):
    """Save a CLIP with the weights in `weights_path`, or else random ones. Return its name for `--backbone`."""
    directory.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    model = open_clip.CLIP(**model_config)
    if weights_path:
        open_clip.load_checkpoint(model, str(weights_path))
    save_file(model.state_dict(), directory / "open_clip_model.safetensors")
    (directory / "open_clip_config.json").write_text(json.dumps({"model_cfg": model_config}))
    return f"local-dir:{directory}"


def write_jpegs(paths, size):
    """Write a JPEG of `size` to each of `paths`. Pixels repeat, but digests differ, so no cache deduplicates them."""
    contents = _draw_jpegs(size, min(len(paths), DISTINCT_IMAGE_COUNT))
    for index, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(contents[index % len(contents)] + index.to_bytes(4))  # decoders ignore trailing bytes


@cache
def _draw_jpegs(size, count):
    with ThreadPoolExecutor() as pool:
        return list(pool.map(partial(_draw_jpeg, size), range(count)))


def _draw_jpeg(size, seed):
    """Encode noise at several scales, which compresses about as well as a photograph."""
    generator = np.random.default_rng(seed)
    layers = [generator.integers(256, size=(side, side, 3), dtype=np.uint8) for side in (4, 16, 64, 256)]
    resized = [np.asarray(Image.fromarray(layer).resize(size)) for layer in layers]
    pixels = np.average(resized, axis=0, weights=(4, 3, 2, 1)).astype(np.uint8)
    buffer = BytesIO()
    Image.fromarray(pixels).save(buffer, "JPEG", quality=90)
    return buffer.getvalue()

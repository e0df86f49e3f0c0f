"""The mean image, from which NeRP measures the image prior."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from nerp.data.dataset import HashedImages
from nerp.errors import NerpError
from nerp.images.decode import Preprocess, decode_image
from nerp.models.tuned_model import TunedModel
from nerp.pipeline.context import RunContext
from nerp.store.file_digests import get_open_error
from nerp.utils.arrays import Floats
from nerp.utils.unreadable import Unreadable


@dataclass(frozen=True)
class MeanImage:
    pixels: Floats | None  # [H, W, 3] in [0, 255]; None if there was no image to average
    from_pool: bool = False  # whether it averages unlabelled images, which then count as evidence
    skipped: Mapping[str, str] = field(default_factory=dict)  # the reason for each unreadable path


def compute_mean_pixels(
    context: RunContext, images: HashedImages, preprocess: Preprocess
) -> tuple[Floats | None, dict[int, str]]:
    """Return the mean of `images` after the test transform, and the reason for each unreadable index.

    Workspaces store this result, so it contains only built-in types and arrays.
    """
    from nerp.backbones.dataloader import decode_views  # it imports torch

    total = np.zeros((*preprocess.size[::-1], 3), dtype=np.uint32)
    reasons = {}
    decoded = decode_views([(path, None) for path in images.paths], preprocess)
    for index, pixels in enumerate(context.track_progress(decoded, "Averaging images", len(images), "images averaged")):
        if not isinstance(pixels, Unreadable):
            total += pixels
        elif pixels.is_transient and get_open_error(images.digests[index]) is None:
            # The result would be cached under a content digest that it does not reflect.
            raise NerpError(f"{images.paths[index]} can no longer be read: {pixels.reason}.")
        else:
            reasons[index] = pixels.reason
    readable_count = len(images) - len(reasons)
    if not readable_count:
        return None, reasons
    return (total / readable_count).astype(np.float32), reasons


def read_mean_image(path: Path, preprocess: Preprocess) -> Floats:
    pixels = decode_image(str(path.expanduser()), preprocess)
    if isinstance(pixels, Unreadable):
        raise NerpError(f"Cannot use {path} as the mean image: {pixels.reason}.")
    return pixels.astype(np.float32)


def encode_pixels(context: RunContext, model: TunedModel, pixels: Floats | None) -> tuple[Floats | None, float]:
    """Return the feature of `pixels` [H, W, 3], and the logit scale, which is available only from a loaded backbone."""
    from nerp.models import forward  # it imports torch

    with context.acquire_model(model.backbone) as clip:
        feature = None if pixels is None else forward.encode_pixels(clip, model.tuner, pixels)
        return feature, clip.logit_scale

"""The forward passes of a loaded backbone and its tuner. This imports torch, so import it only on a cache miss."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from nerp.backbones.dataloader import encode_batches
from nerp.backbones.model import Clip
from nerp.backbones.onnx.engine import check_finite
from nerp.config.options import NeutralContext
from nerp.data.classes.prompt_text import ClassText
from nerp.images.decode import ImageSource, Preprocess, View
from nerp.models.tuners.base import Tuner
from nerp.models.tuners.cocoop import CoCoOp
from nerp.models.tuners.recipe import Templates
from nerp.utils.arrays import Floats, split_into_batches
from nerp.utils.unreadable import Row

PROMPTS_PER_BATCH = {"cpu": 128, "cuda": 8192}  # for CoCoOp, which encodes every class for every image


@torch.no_grad()
def build_image_tower(clip: Clip, tuner: Tuner | None) -> Callable[[Tensor], Tensor]:
    """Return the function from pixels to features of `clip`, with the changes that `tuner` makes to it."""
    if tuner is None or not tuner.tunes_vision:
        if clip.onnx_towers is None:
            return torch.no_grad()(clip.vision)
        engine = clip.onnx_towers.load_engine()
    elif clip.onnx_towers is None or clip.onnx_towers.precision != "int8":
        # In fp32, a tuned tower would seldom amortize the time of its conversion.
        return torch.no_grad()(tuner.copy_to(clip.device).build_image_encoder(clip))
    else:
        engine = clip.onnx_towers.load_engine(tuner.build_vision_edits(), tuner.key)
    return lambda pixels: torch.from_numpy(engine(pixels.numpy()))


def encode_images(
    clip: Clip, tuner: Tuner | None, preprocess: Preprocess, images: Sequence[ImageSource | View]
) -> Iterator[Row]:
    """Yield the feature of each of `images`. An image without an augmentation gets the test transform."""
    views = [image if isinstance(image, tuple) else (image, None) for image in images]
    for features, errors in encode_batches(build_image_tower(clip, tuner), views, preprocess, clip.device):
        vectors = iter(_to_finite_array(features))
        for error in errors:
            yield next(vectors) if error is None else error


def encode_pixels(clip: Clip, tuner: Tuner | None, pixels: Floats) -> Floats:
    """Return the feature of one image, given its `pixels` [H, W, 3]."""
    tower = build_image_tower(clip, tuner)
    return tower(torch.from_numpy(pixels)[None].to(clip.device))[0].cpu().numpy()


@torch.no_grad()
def compute_cocoop_logits(
    clip: Clip, tuner: Tuner, names: Sequence[ClassText], templates: Templates, features: Sequence[Floats]
) -> Iterator[Floats]:
    """Yield the logits over the classes `names` for each of the image `features`."""
    device_tuner = tuner.copy_to(clip.device)
    assert isinstance(device_tuner, CoCoOp)
    prompts = device_tuner.build_prompts(clip, names, templates, training=False)
    batch_size = max(1, PROMPTS_PER_BATCH[clip.device.type] // len(prompts.tokens))
    for batch in split_into_batches(features, batch_size):
        device_batch = torch.tensor(np.array(batch)).to(clip.device)
        yield from _to_finite_array(device_tuner.compute_logits(clip.to_mixed_precision(), device_batch, prompts))


@torch.no_grad()
def encode_zero_shot_texts(clip: Clip, texts: Sequence[str], templates: Sequence[str]) -> Floats:
    return _to_finite_array(clip.encode_classes(texts, templates))


@torch.no_grad()
def encode_tuned_texts(
    clip: Clip,
    tuner: Tuner,
    texts: Sequence[str],
    templates: Templates,
    image_feature: Floats | None,
    context_position: NeutralContext,
) -> Floats:
    """Encode `texts` through `tuner`. CoCoOp's context is conditioned on `image_feature`."""
    device_tuner = tuner.copy_to(clip.device)
    prompts = device_tuner.build_prompts(clip, texts, templates, training=False)
    if context_position != "before" and prompts.context_positions is not None:
        # Tokenize the text alone, without placeholders for the context.
        positions = prompts.context_positions if context_position == "over" else None
        prompts = replace(prompts, tokens=clip.tokenize(texts), context_positions=positions)
    if isinstance(device_tuner, CoCoOp) and image_feature is not None:
        condition = torch.from_numpy(image_feature)[None].to(clip.device)
        return _to_finite_array(device_tuner.encode_conditioned_text(clip, condition, prompts)[0])
    return _to_finite_array(device_tuner.encode_text(clip, prompts))


def _to_finite_array(features: Tensor) -> Floats:
    return check_finite(features.cpu().numpy())

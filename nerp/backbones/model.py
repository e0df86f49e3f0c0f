"""A backbone loaded on a device."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from nerp.backbones.devices.selection import select_precision
from nerp.backbones.loading.open_clip_model import create_tokenizer, load_open_clip_model
from nerp.backbones.nn.linear import LinearFactory
from nerp.backbones.nn.siglip import SiglipTower, is_siglip
from nerp.backbones.nn.towers import NO_EDITS, Edits, PixelNormalizer, TextTower, VisionTower
from nerp.backbones.onnx.conversion import OnnxTowers
from nerp.backbones.spec import Backbone
from nerp.errors import NerpError, format_error
from nerp.images.decode import Preprocess
from nerp.prompts import fill_template

# For a smaller image tower, the conversion takes longer than ONNX Runtime saves.
MIN_PARAMETERS_FOR_ONNX = 10_000_000
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "int8": torch.int8}
PORTABLE_LINEAR_FACTORY = LinearFactory()


class Tower(Protocol):
    def __call__(self, inputs: Tensor, edits: Edits = NO_EDITS, /) -> Tensor: ...


@dataclass(frozen=True)
class Clip:
    vision: Tower
    text: Tower  # in fp32: class features are cheap, and every prior and graph depends on them
    mixed_text: Tower  # in `dtype`
    create_vision_tower: Callable[[], Tower]  # returns a new fp32 image tower that uses only torch's public operators
    tokenizer: Callable[..., Tensor]
    word_embedding: Callable[[Tensor], Tensor]
    logit_scale: float
    device: torch.device
    dtype: torch.dtype  # the compute precision: a floating-point type, even if `onnx_towers` runs in int8
    onnx_towers: OnnxTowers | None = None  # if set, it replaces `vision` for inference

    def to_mixed_precision(self) -> "Clip":
        """Return a copy whose text tower also runs in `dtype`, for training and for per-image text passes."""
        return replace(self, text=self.mixed_text)

    def tokenize(self, texts: Sequence[str]) -> Tensor:
        """Return the token ids [C, context length] of `texts`. Reject a text that the tokenizer would truncate."""
        tokens = self.tokenizer(list(texts))
        context_length = tokens.shape[1]
        padding = self.tokenizer([""])[0, -2:]
        may_be_truncated = (tokens[:, -2:] != padding).any(dim=1)
        for row in may_be_truncated.nonzero()[:, 0].tolist():
            extended_tokens = self.tokenizer([texts[row]], context_length=context_length + 1)[0]
            if not torch.equal(extended_tokens[:-1], tokens[row]):
                raise NerpError(
                    f"The prompt starting {texts[row][:60]!r} is longer than the {context_length} tokens of the "
                    "model's context; shorten the class name, its description or the template."
                )
        return tokens.to(self.device)

    def encode_classes(self, names: Sequence[str], templates: Sequence[str]) -> Tensor:
        """Return the zero-shot features [C, D] of `names`, averaged over `templates` and then normalized."""
        features = []
        for template in templates:
            prompts = [fill_template(template, name) for name in names]
            features.append(self.text(self.tokenize(prompts)))
        return F.normalize(torch.stack(features).mean(dim=0), dim=-1)


def load_clip(backbone: Backbone, device: torch.device, dtype: torch.dtype, *, text: bool = True) -> Clip:
    """Load `backbone` on `device` in `dtype`. If `text` is false, skip the text tower and the tokenizer."""
    try:
        tokenizer = create_tokenizer(backbone) if text else None
        model = load_open_clip_model(backbone, text=text)
    except NerpError:
        raise
    except Exception as error:  # open_clip propagates the exceptions of its many loaders
        detail = " ".join(str(error).split())[:300] or format_error(error)
        raise NerpError(f"Cannot load {backbone.weights} as {backbone.name}: {detail}") from error

    plain = backbone.shape is not None
    siglip = is_siglip(backbone.config)
    is_convertible = plain or siglip
    if dtype == torch.int8 and not is_convertible:
        raise NerpError(f"--precision int8 needs a plain CLIP ViT or a SigLIP, got {backbone.name}.")
    clip = build_clip(model.to(device), tokenizer, backbone.preprocess, dtype, plain=plain, siglip=siglip)

    is_large = sum(parameter.numel() for parameter in model.visual.parameters()) >= MIN_PARAMETERS_FOR_ONNX
    if dtype == torch.int8:
        precision = "int8"
    elif dtype == torch.float32 and device.type == "cpu" and is_large and is_convertible:
        precision = "fp32"
    else:
        return clip
    return replace(clip, onnx_towers=OnnxTowers(backbone.key, precision, backbone.preprocess, clip.create_vision_tower))


def build_clip(
    model: Any, tokenizer: Any, preprocess: Preprocess, dtype: torch.dtype, *, plain: bool, siglip: bool = False
) -> Clip:
    """Freeze the open_clip `model` and wrap it in a `Clip`, which has no text tower if `tokenizer` is None.

    `plain` means that `model` has the architecture of OpenAI's ViTs, and `siglip` that it has SigLIP's image tower.
    """
    model.eval().requires_grad_(False)
    device = model.logit_scale.device
    float_dtype = DTYPES[select_precision("auto", str(device))] if dtype == torch.int8 else dtype
    linear_factory = LinearFactory.select_fastest(float_dtype, device)

    def create_vision_tower(factory: LinearFactory = PORTABLE_LINEAR_FACTORY) -> Tower:
        if plain:
            return VisionTower(model.visual, preprocess, factory)
        if siglip:
            return SiglipTower(model.visual, preprocess, factory)
        return _wrap_image_encoder(model, PixelNormalizer(preprocess, device), factory.dtype)

    text_tower: Tower = _raise_missing_text_tower
    mixed_text_tower: Tower = _raise_missing_text_tower
    if tokenizer:
        text_tower, mixed_text_tower = _create_text_towers(model, linear_factory, plain=plain)
    return Clip(
        vision=create_vision_tower(linear_factory),
        text=text_tower,
        mixed_text=mixed_text_tower,
        create_vision_tower=create_vision_tower,
        tokenizer=tokenizer or _raise_missing_text_tower,
        word_embedding=getattr(model, "token_embedding", torch.nn.Identity()),
        logit_scale=float(model.logit_scale.exp()),
        device=device,
        dtype=float_dtype,
    )


def _wrap_image_encoder(model: Any, normalize_pixels: PixelNormalizer, dtype: torch.dtype) -> Tower:
    """Return a tower that runs open_clip's forward pass of `model` in `dtype`, and ignores edits."""

    def encode_pixels(pixels: Tensor, edits: Edits = NO_EDITS) -> Tensor:
        # By default, cuDNN runs fp32 convolutions in TF32.
        cudnn_flags = torch.backends.cudnn.flags(enabled=True, allow_tf32=False) if pixels.is_cuda else nullcontext()
        with cudnn_flags, torch.autocast(pixels.device.type, dtype, enabled=dtype != torch.float32):
            features = model.encode_image(normalize_pixels(pixels).permute(0, 3, 1, 2))
        return F.normalize(features.float(), dim=-1)

    return encode_pixels


def _create_text_towers(model: Any, linear_factory: LinearFactory, *, plain: bool) -> tuple[Tower, Tower]:
    """Return the text tower of `model` in fp32, and in the precision of `linear_factory`."""

    def encode_tokens(tokens: Tensor, edits: Edits = NO_EDITS) -> Tensor:
        return model.encode_text(tokens)

    if not plain:
        return encode_tokens, encode_tokens
    fp32_tower = TextTower(model, linear_factory.to_fp32())
    mixed_tower = fp32_tower if linear_factory.dtype == torch.float32 else TextTower(model, linear_factory)
    return fp32_tower, mixed_tower


def _raise_missing_text_tower(*args: Any, **kwargs: Any) -> Tensor:
    raise RuntimeError("the backbone was loaded without its text tower")

"""The towers with OpenAI's weights."""

import numpy as np
import torch

from nerp.backbones.loading.resolve import resolve_backbone
from nerp.backbones.model import load_clip
from nerp.images.decode import decode_image


def test_bf16_matches_fp32_on_sensitive_images(shared_directory, real_backbone):
    paths = [shared_directory / "data/cifar100/test/cockroach/cockroach_s_000124.png"]
    paths += [shared_directory / f"data/oxford_flowers/jpg/image_0{number}.jpg" for number in (5385, 4428, 5678)]
    pixels = torch.from_numpy(np.stack([decode_image(str(path), real_backbone.preprocess) for path in paths]))
    actual = load_clip(real_backbone, torch.device("cpu"), torch.bfloat16).vision(pixels)
    expected = load_clip(real_backbone, torch.device("cpu"), torch.float32).vision(pixels)
    assert (actual * expected).sum(dim=1).min() >= 0.999


def test_openai_tag_implies_quick_gelu(fp32_context, real_backbone):
    assert resolve_backbone(fp32_context.workspace, "ViT-B-16", "openai").key == real_backbone.key

"""Parity of nerp's forward pass with open_clip's."""

import numpy as np
import open_clip
import pytest
import torch
from PIL import Image

from nerp.backbones.devices import selection
from nerp.backbones.loading.resolve import resolve_backbone
from nerp.data.dataset import find_images
from nerp.errors import NerpError
from nerp.pipeline import class_features, feature_cache
from support import fakes

ARCHITECTURES = {
    "quick gelu": fakes.TINY_CONFIG,
    "gelu": fakes.TINY_CONFIG | {"quick_gelu": False},
    "resnet": fakes.TINY_CONFIG | {"vision_cfg": {"image_size": 32, "layers": [1, 1, 1, 1], "width": 8}},
    "mean pooled": fakes.TINY_CONFIG | {"vision_cfg": fakes.TINY_CONFIG["vision_cfg"] | {"pool_type": "avg"}},
}


def extract_image_features(context, backbone, paths):
    images = feature_cache.hash_images(context, find_images(paths))
    return feature_cache.extract_backbone_features(context, backbone, images)[0]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_features_match_open_clip(tmp_path, fp32_context, architecture):
    name = fakes.save_random_clip(tmp_path / "model", ARCHITECTURES[architecture])
    backbone = resolve_backbone(fp32_context.workspace, name, "")
    model, _, transform = open_clip.create_model_and_transforms(name)
    paths = [fakes.draw_image(tmp_path / f"{label}.png", label, (32, 32)) for label in range(5)]
    with torch.no_grad():
        pixels = torch.stack([transform(Image.open(path)) for path in paths])
        expected_images = model.eval().encode_image(pixels, normalize=True)
        expected_texts = model.encode_text(open_clip.tokenize(["a cat.", "a great white shark."]), normalize=True)

    assert (backbone.shape is not None) == ("gelu" in architecture)
    np.testing.assert_allclose(extract_image_features(fp32_context, backbone, paths), expected_images, atol=1e-5)
    text_features = class_features.encode_zero_shot_classes(
        fp32_context, backbone, ["cat", "great_white_shark"], ["a {}."]
    )
    np.testing.assert_allclose(text_features, expected_texts, atol=1e-5)


@pytest.mark.parametrize(("name", "tag", "message"), [("ViT-B16", "openai", "did you mean"), ("RN50", "x", "its tags")])
def test_unknown_backbone_is_rejected(workspace, name, tag, message):
    with pytest.raises(NerpError, match=message):
        resolve_backbone(workspace, name, tag)


@pytest.mark.parametrize(("flags", "precision"), [("avx2 avx512_bf16", "bf16"), ("avx2 avx512f", "fp32")])
def test_auto_precision_follows_cpu_flags(monkeypatch, tmp_path, flags, precision):
    monkeypatch.setattr(selection, "CPU_INFO", tmp_path / "cpuinfo")
    selection.CPU_INFO.write_text(f"processor : 0\nflags : {flags}\n")
    assert selection.select_precision("auto", "cpu") == precision

"""Tag identification, SigLIP 2 and int8, on real weights."""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import constants

from nerp.backbones.loading.resolve import resolve_backbone
from nerp.backbones.model import load_clip
from nerp.backbones.siglip_tokenizer import SiglipTokenizer
from nerp.config.options import SIGLIP_2_BACKBONE, SIGLIP_TAG
from nerp.images.decode import Preprocess, decode_image
from nerp.models.forward import build_image_tower
from support.backbones import CPU, TOKENIZER_EDGE_CASES, assert_siglip_matches_open_clip

INT8_IMAGES = (
    "data/cifar100/test/cockroach/cockroach_s_000124.png",
    "reference/mean_image.png",
    "data/oxford_flowers/jpg/image_05385.jpg",
    "data/oxford_flowers/jpg/image_04428.jpg",
)
TOKENIZE_SCRIPT = """
import pickle
import sys

from nerp.backbones.siglip_tokenizer import SiglipTokenizer

backbone, texts = pickle.load(sys.stdin.buffer)
print(SiglipTokenizer(backbone)(texts).tolist())
"""


def test_openai_weights_are_identified_without_hub_cache(workspace, real_backbone, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", "empty")
    Path("copy.safetensors").symlink_to(Path(real_backbone.weights).resolve())
    assert resolve_backbone(workspace, "ViT-B-16", "copy.safetensors").key == real_backbone.key
    incompatible_backbone = resolve_backbone(workspace, "ViT-B-32", "copy.safetensors")
    assert not incompatible_backbone.config.get("quick_gelu")
    assert incompatible_backbone.preprocess.mean == Preprocess.mean


def test_siglip_2_matches_open_clip(workspace):
    assert_siglip_matches_open_clip(resolve_backbone(workspace, SIGLIP_2_BACKBONE, SIGLIP_TAG), SIGLIP_TAG)


def test_latest_tokenizers_release_gives_same_tokens(workspace, tmp_path):
    """Users install the latest release, whereas transformers pins the test environment to an older one."""
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "-t", "site", "tokenizers"], check=True)
    backbone = resolve_backbone(workspace, SIGLIP_2_BACKBONE, SIGLIP_TAG)
    texts = [*TOKENIZER_EDGE_CASES, "a " * 100]
    output = subprocess.check_output(
        [sys.executable, "-c", TOKENIZE_SCRIPT],
        input=pickle.dumps((backbone, texts)),
        env=os.environ | {"PYTHONPATH": str(tmp_path / "site")},
    )
    assert json.loads(output) == SiglipTokenizer(backbone)(texts).tolist()


@pytest.mark.parametrize(("name", "tag"), [("ViT-B-16", "openai"), (SIGLIP_2_BACKBONE, SIGLIP_TAG)])
def test_int8_approximates_fp32_independently_of_batch(shared_directory, fp32_context, name, tag):
    backbone = resolve_backbone(fp32_context.workspace, name, tag)
    images = [decode_image(str(shared_directory / path), backbone.preprocess) for path in INT8_IMAGES]
    pixels = torch.from_numpy(np.stack(images))
    clip = load_clip(backbone, CPU, torch.int8, text=False)
    int8_tower = build_image_tower(clip, None)
    features = int8_tower(pixels)
    assert 0.99 <= torch.cosine_similarity(features, clip.create_vision_tower()(pixels)).min() < 0.99999
    torch.testing.assert_close(int8_tower(pixels[:1]), features[:1], rtol=0, atol=1e-5)

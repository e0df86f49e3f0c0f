"""Compare backbones with the reference implementations in open_clip and transformers."""

from pathlib import Path

import numpy as np
import open_clip
import pytest
import torch
import transformers
from open_clip.tokenizer import HFTokenizer
from PIL import Image

from nerp.backbones.loading.resolve import replace_weights, resolve_backbone
from nerp.backbones.model import load_clip
from nerp.images.decode import transform_image
from nerp.models.tuners.checkpoints import read_checkpoint
from support import fakes

CPU = torch.device("cpu")
TEXT_CONFIG = {"hidden_size": 32, "intermediate_size": 80, "num_attention_heads": 2, "num_hidden_layers": 2}
VISION_CONFIG = {
    "hidden_size": 44,
    "intermediate_size": 60,
    "num_attention_heads": 4,
    "num_hidden_layers": 3,
    "image_size": 32,
    "patch_size": 8,
}
PROCESSOR_SIZES = {"size": 32, "crop_size": 32}
PIXELS = torch.randint(256, (3, 32, 32, 3), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
PROMPTS = ["a cat.", "a photo of a great white shark."]
TOKENIZER_EDGE_CASES = [
    "A photo of a Dog.",
    "",
    " Crème brûlée_tart &amp; café",
    "一只猫",
    "صورة قطة",
    "Ёж 🦔",
    "<eos> a\tb",
    "a " * 99,
]


def create_transformers_clip(seed=0, **overrides):
    """Return a tiny random `CLIPModel`, with `overrides` applied to the configuration of both towers."""
    torch.manual_seed(seed)
    config = transformers.CLIPConfig(
        text_config=TEXT_CONFIG | overrides, vision_config=VISION_CONFIG | overrides, projection_dim=16
    )
    model = transformers.CLIPModel(config).eval().requires_grad_(False)
    for parameter in model.parameters():  # norms and biases are initialized identically, which would hide a swap
        parameter += 0.1 * torch.randn_like(parameter)
    return model


def resolve_finetuned(workspace, pattern, backbone_name="clip"):
    """Return the backbone `backbone_name` with the weights of `--checkpoint pattern`."""
    checkpoint = read_checkpoint(pattern, dataset="dtd", seed=2)
    assert checkpoint.method == "finetuned"
    return replace_weights(workspace, resolve_backbone(workspace, backbone_name, "openai"), checkpoint.path)


def assert_matches_transformers(backbone, model):
    processor = transformers.CLIPImageProcessor(**PROCESSOR_SIZES)
    inputs = processor([Image.fromarray(pixels.numpy()) for pixels in PIXELS], return_tensors="pt")
    expected = model(input_ids=open_clip.tokenize(PROMPTS), **inputs)

    clip = load_clip(backbone, CPU, torch.float32)
    np.testing.assert_allclose(clip.vision(PIXELS), expected.image_embeds, atol=1e-5)
    np.testing.assert_allclose(clip.encode_classes(PROMPTS, ["{}"]), expected.text_embeds, atol=1e-5)
    assert clip.logit_scale == pytest.approx(model.logit_scale.exp().item())
    vision_only_clip = load_clip(backbone, CPU, torch.float32, text=False)
    assert torch.equal(vision_only_clip.vision(PIXELS), clip.vision(PIXELS))


@torch.no_grad()
def assert_siglip_matches_open_clip(backbone, tag=None):
    clip = load_clip(backbone, CPU, torch.float32)
    image = Image.open(fakes.draw_image(Path("image.png"), size=(400, 300)))
    tokens = clip.tokenizer(TOKENIZER_EDGE_CASES)
    image_features = clip.vision(torch.tensor(transform_image(image, backbone.preprocess, None))[None])
    text_features = clip.text(tokens)
    del clip  # the real model is large

    model, _, preprocess = open_clip.create_model_and_transforms(backbone.name, tag)
    model.eval()
    tokenizer = HFTokenizer(Path(backbone.weights).parent, model.context_length, "canonicalize")
    assert torch.equal(tokens, tokenizer(TOKENIZER_EDGE_CASES))
    torch.testing.assert_close(image_features, model.encode_image(preprocess(image)[None], normalize=True))
    torch.testing.assert_close(text_features, model.encode_text(tokens))

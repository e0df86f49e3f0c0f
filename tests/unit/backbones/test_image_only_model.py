from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from nerp.backbones.loading.resolve import resolve_backbone
from nerp.backbones.model import load_clip
from nerp.errors import NerpError
from support import fakes

CPU = torch.device("cpu")
RESNET_CONFIG = fakes.TINY_CONFIG | {"vision_cfg": {"image_size": 32, "layers": [1, 1, 1, 1], "width": 8}}


@pytest.mark.parametrize(
    "save_model",
    [fakes.save_random_clip, fakes.save_random_siglip, partial(fakes.save_random_clip, config=RESNET_CONFIG)],
)
def test_image_only_model_requires_only_visual_weights(workspace, tmp_path, save_model):
    backbone = resolve_backbone(workspace, save_model(tmp_path / "model"), "")
    pixels = torch.randint(256, (2, 32, 32, 3), dtype=torch.uint8)
    full_clip = load_clip(backbone, CPU, torch.float32)

    tensors = {name: tensor.clone() for name, tensor in load_file(backbone.weights).items()}
    visual_tensors = {name: tensor for name, tensor in tensors.items() if name.startswith(("visual.", "logit_"))}
    save_file(visual_tensors, backbone.weights)
    clip = load_clip(backbone, CPU, torch.float32, text=False)
    assert torch.equal(clip.vision(pixels), full_clip.vision(pixels))
    assert clip.logit_scale == full_clip.logit_scale
    with pytest.raises(RuntimeError, match="without its text tower"):
        clip.tokenize(["cat"])

    del tensors[max(visual_tensors)]
    save_file(tensors, backbone.weights)
    with pytest.raises(NerpError, match="Missing key"):
        load_clip(backbone, CPU, torch.float32, text=False)

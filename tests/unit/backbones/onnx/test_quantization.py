import numpy as np
import pytest
import torch

from nerp.backbones.loading.resolve import resolve_backbone
from nerp.backbones.model import load_clip
from nerp.backbones.nn.linear import Linear
from nerp.backbones.onnx.conversion import trace_image_function
from nerp.backbones.onnx.engine import import_onnx_runtime
from nerp.backbones.onnx.quantization import Int8Linear
from nerp.errors import NerpError
from nerp.images.decode import Preprocess
from support import fakes


def test_extreme_inputs_and_weights_do_not_overflow():
    """With weights of ±127, half of these sums would saturate on a CPU without VNNI."""
    weight = torch.tensor([[1.0, 1.0], [-1.0, -1.0], [1.0, -1.0], [1.0, 0.0]]).repeat(1, 24)
    fp32_linear = Linear(weight, torch.zeros(4), torch.float32)
    int8_linear = Int8Linear(fp32_linear, torch.zeros(1, 48), follows_activation=True)
    preprocess = Preprocess((16, 8))
    program = trace_image_function(lambda pixels: int8_linear(pixels.flatten(2)), preprocess, torch.float32, ["y"])
    session = import_onnx_runtime().InferenceSession(program.model_proto.SerializeToString())
    rows = torch.logspace(-3, 3, 8)[None, :, None].expand(1, 8, 48)  # each row needs a different scale
    outputs = session.run(None, {"pixels": rows.reshape(1, 8, 16, 3).numpy()})[0]
    np.testing.assert_allclose(outputs, fp32_linear(rows), rtol=0.01)


def test_int8_rejects_resnet(tmp_path, workspace):
    config = fakes.TINY_CONFIG | {"vision_cfg": {"image_size": 32, "layers": [1, 1, 1, 1], "width": 8}}
    backbone = resolve_backbone(workspace, fakes.save_random_clip(tmp_path / "model", config), "")
    with pytest.raises(NerpError, match="plain CLIP ViT"):
        load_clip(backbone, torch.device("cpu"), torch.int8)

"""The training step is static, so that a GPU can capture it in a CUDA graph."""

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from nerp.backbones.loading.resolve import resolve_backbone
from nerp.backbones.model import load_clip
from nerp.backbones.nn import packing
from nerp.backbones.nn.linear import LinearFactory
from nerp.models.tuners.registry import TUNERS, create_tuner, get_recipe_type
from nerp.models.tuners.training import Trainer

CLASSES = ("ant", ("sofa", "couch, a long soft seat"), "great white shark")


class OperatorRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.operators.append(operator)
        return operator(*args, **(kwargs or {}))


@pytest.fixture(scope="module")
def backbone(fp32_context, tiny_clip):
    return resolve_backbone(fp32_context.workspace, tiny_clip, "")


@pytest.fixture(scope="module")
def clip(backbone):
    with pytest.MonkeyPatch.context() as patch:  # the linear layers of a GPU, instead of oneDNN's
        patch.setattr(LinearFactory, "select_fastest", lambda dtype, device: LinearFactory(dtype))
        return load_clip(backbone, torch.device("cpu"), torch.float32)


@pytest.mark.parametrize("method", TUNERS)
def test_step_has_static_shapes_and_no_synchronization(backbone, clip, tmp_path, monkeypatch, method):
    monkeypatch.setattr(packing, "SEQUENCE_TOKENS", 8)
    monkeypatch.setitem(packing.SEQUENCES_PER_PACK, "cpu", packing.SEQUENCES_PER_PACK["cuda"])
    recipe = get_recipe_type(method).from_published(method, None, {"teacher_template": "{}"})
    tuner = create_tuner(method, recipe, backbone)
    prompts = tuner.build_prompts(clip, CLASSES, recipe.resolve_templates(None), training=True)
    trainer = Trainer(tuner, clip, prompts, np.arange(3), 1, tmp_path / "checkpoint.pt")
    images = torch.rand(2, 32, 32, 3) if tuner.tunes_vision else torch.rand(2, 16)
    labels = torch.tensor([0, 2])
    trainer.run_step(images, labels)

    # Fake tensors have no data, so an operator that reads a value, or whose shape depends on one, raises.
    monkeypatch.delattr(packing, "_build_pack")
    with FakeTensorMode(allow_non_fake_inputs=True) as mode, OperatorRecorder() as recorder:
        trainer.run_step(mode.from_tensor(images), mode.from_tensor(labels))
    assert any("_fused_" in str(operator) for operator in recorder.operators)
    assert torch.ops.aten.lift_fresh.default not in recorder.operators  # a copy of Python data to the device

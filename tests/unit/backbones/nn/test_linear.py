import pytest
import torch
from timm.layers import GELUTanh
from torch import nn

from nerp.backbones.nn import linear
from nerp.backbones.nn.blocks import Mlp
from nerp.backbones.nn.linear import ACTIVATIONS, Linear, LinearFactory, PackedLinear


@pytest.mark.skipif("AVX" not in torch.backends.cpu.get_cpu_capability(), reason="oneDNN packing requires x86")
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_packed_linear_matches_outputs_and_gradients(activation):
    torch.manual_seed(0)
    weight = torch.randn(24, 16)
    bias = torch.randn(24)
    x = torch.randn(2, 5, 16, requires_grad=True)
    packed = PackedLinear(weight, bias, torch.float32, activation)
    reference = Linear(weight, bias, torch.float32, activation)
    torch.testing.assert_close(packed(x.detach()), reference(x.detach()), atol=1e-4, rtol=1e-4)
    gradient = torch.autograd.grad(packed(x).sum(), x)
    expected_gradient = torch.autograd.grad(reference(x).sum(), x)
    torch.testing.assert_close(gradient, expected_gradient, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("capability", "required_operators", "expected_class"),
    [("AVX2", (), Linear), ("AVX512", (), PackedLinear), ("AVX512", ("_removed",), Linear)],
)
def test_packing_requires_avx512_and_private_operators(monkeypatch, capability, required_operators, expected_class):
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    monkeypatch.setattr(linear, "PACKING_OPERATORS", required_operators)
    assert LinearFactory.select_fastest(torch.bfloat16, torch.device("cpu")).layer_class is expected_class


@torch.no_grad()
def test_mlp_supports_tanh_gelu():
    """The larger SigLIP models use this activation."""
    torch.manual_seed(0)
    layers = (nn.Linear(8, 16), GELUTanh(), nn.Linear(16, 8))
    x = 3 * torch.randn(5, 8)
    torch.testing.assert_close(Mlp(*layers, LinearFactory())(x), nn.Sequential(*layers)(x))

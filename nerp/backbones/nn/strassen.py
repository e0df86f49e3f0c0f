"""An MLP with one level of Strassen's algorithm: seven products of half-size matrices instead of eight.

ONNX Runtime's matrix products are close to the CPU's peak throughput, so only fewer multiplications make fp32 faster.
"""

import torch
from torch import Tensor

from nerp.backbones.nn.blocks import Mlp
from nerp.backbones.nn.linear import ACTIVATIONS, Linear


class StrassenMlp(Mlp):
    """An `Mlp` with even widths. The hidden layer stays in quadrants, since concatenation would cancel the speedup."""

    def __init__(self, mlp: Mlp) -> None:
        self.layers = [_StrassenLinear(mlp.up), _StrassenLinear(mlp.down)]

    def __call__(self, x: Tensor) -> Tensor:
        """Apply the MLP to `x` [B, L, W]. Each token is paired with an adjacent token of the same image."""
        _, length, width = x.shape
        padded = torch.cat([x, x[:, -1:]], dim=1) if length % 2 else x
        quadrants = split_last_dimension(padded.reshape(-1, 2 * width), 4)
        for layer in self.layers:
            quadrants = layer(*quadrants)
        y = torch.cat(quadrants, dim=1).reshape(-1, padded.shape[1], width)
        return y[:, :length] if length % 2 else y


def split_last_dimension(x: Tensor, count: int) -> list[Tensor]:
    """Slice `x` into `count` equal parts. `torch.split` exports to an ONNX sequence, which copies them twice."""
    size = x.shape[-1] // count
    return [x[..., start : start + size] for start in range(0, count * size, size)]


class _StrassenLinear:
    """A `Linear` from input quadrants to output quadrants. Variables follow the notation of Winograd's variant."""

    def __init__(self, linear: Linear) -> None:
        assert linear.bias is not None
        self.biases = [half.clone() for half in linear.bias.chunk(2)]
        self.activation = ACTIVATIONS[linear.activation]
        top, bottom = linear.weight.T.chunk(2)
        w11, w12 = top.chunk(2, dim=1)
        w21, w22 = bottom.chunk(2, dim=1)
        t2 = w22 - w12 + w11
        self.weights = [weight.contiguous() for weight in (w11, w21, w22, w21 - t2, w12 - w11, t2, w22 - w12)]

    def __call__(self, x11: Tensor, x12: Tensor, x21: Tensor, x22: Tensor) -> list[Tensor]:
        w1, w2, w3, w4, w5, w6, w7 = self.weights
        s1 = x21 + x22
        s2 = s1 - x11
        p1 = x11 @ w1
        p5 = s1 @ w5
        u2 = p1.addmm(s2, w6)
        u3 = u2.addmm(x11 - x21, w7)
        y11 = p1.addmm(x12, w2)
        y12 = (u2 + p5).addmm(x12 - s2, w3)
        y21 = u3.addmm(x22, w4)
        y22 = u3 + p5
        return [self.activation(y + bias) for y, bias in zip((y11, y12, y21, y22), 2 * self.biases, strict=True)]

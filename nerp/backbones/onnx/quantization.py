"""Quantize an image tower's linear layers to int8, for ONNX Runtime on any CPU.

Weights have one scale per output channel. Activations are quantized dynamically with one scale per token, so an
image's features do not depend on the other images in its batch.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from nerp.backbones.nn.blocks import Block
from nerp.backbones.nn.linear import ACTIVATIONS, Linear

CALIBRATION_IMAGE_COUNT = 4
CENTERED_ZERO_POINT = 128
POST_ACTIVATION_ZERO_POINT = 32  # the outputs of an activation function are at most slightly negative


class Int8Linear:
    """A quantized `Linear`. It can be exported to ONNX, but does not run in torch."""

    def __init__(self, linear: Linear, calibration_inputs: Tensor, *, follows_activation: bool) -> None:
        """Quantize `linear` for inputs that are distributed like `calibration_inputs` [N, input width].

        The inputs are centered and smoothed, unless `follows_activation` is true.
        """
        assert linear.bias is not None
        self.activation = linear.activation
        weight = linear.weight
        mean = calibration_inputs.mean(dim=0)
        self.input_affine: tuple[Tensor, Tensor] | None = None
        if follows_activation:
            self.zero_point = POST_ACTIVATION_ZERO_POINT
            smoothing = torch.ones(())
            center = torch.zeros(())
        else:
            self.zero_point = CENTERED_ZERO_POINT
            smoothing = _compute_smoothing_factors(calibration_inputs - mean, weight)
            center = mean
            self.input_affine = (1 / smoothing, -center / smoothing)

        smoothed_weight = weight * smoothing
        self.weight_scales = _compute_weight_scales(smoothed_weight)
        rounded_weight = smoothed_weight.div_(self.weight_scales[:, None]).round_()
        self.weight = rounded_weight.T.contiguous().to(torch.int8)
        self.unit_scale = torch.ones(())
        self.zero_point_tensor = torch.tensor(self.zero_point, dtype=torch.uint8)
        # Bias correction: the output for the mean input has no weight rounding error.
        self.bias = linear.bias + weight @ mean - rounded_weight @ ((mean - center) / smoothing) * self.weight_scales

    def __call__(self, x: Tensor) -> Tensor:
        if self.input_affine:
            multiplier, offset = self.input_affine
            x = x * multiplier + offset
        rows = x.flatten(0, -2)
        positive_scales = rows.amax(dim=1) / (255 - self.zero_point)
        negative_scales = rows.amin(dim=1) / -self.zero_point
        row_scales = torch.maximum(positive_scales, negative_scales).clamp(min=1e-12)
        quantized_rows = torch.onnx.ops.symbolic(
            "::QuantizeLinear",
            (rows, row_scales, self.zero_point_tensor.expand(rows.shape[0])),
            {"axis": 0},
            dtype=torch.uint8,
            shape=rows.shape,
        )
        y = torch.onnx.ops.symbolic(
            "com.microsoft::MatMulIntegerToFloat",
            (quantized_rows, self.weight, self.unit_scale, self.weight_scales, self.zero_point_tensor),
            dtype=torch.float32,
            shape=(rows.shape[0], len(self.weight_scales)),
            version=1,
        )
        return ACTIVATIONS[self.activation]((y * row_scales[:, None]).unflatten(0, x.shape[:-1]) + self.bias)


@torch.no_grad()
def quantize_blocks(blocks: Sequence[Block], tower: Callable[[Tensor], Tensor], image_size: tuple[int, int]) -> None:
    """Quantize `blocks` of the fp32 `tower` in place, calibrating on synthetic images of `image_size`."""

    def quantize_on_call(parent: object, name: str, linear: Linear, x: Tensor) -> Tensor:
        setattr(parent, name, Int8Linear(linear, x.flatten(0, -2), follows_activation=name == "down"))
        return linear(x)

    for block in blocks:
        layers = ((block.attention, "qkv"), (block, "output_projection"), (block.mlp, "up"), (block.mlp, "down"))
        for parent, name in layers:
            setattr(parent, name, partial(quantize_on_call, parent, name, getattr(parent, name)))
    tower(_generate_calibration_images(image_size))


def _compute_weight_scales(weight: Tensor) -> Tensor:
    """Return the smallest scale for each output channel of `weight` at which no product overflows.

    Without VNNI, x86 adds the products of two adjacent inputs in 16 bits. Inputs reach 255, so the sum of the two
    weights must stay within ±128. That costs about half a bit, whereas halving every weight costs one.
    """
    pair_sums = weight[:, :-1:2] + weight[:, 1::2]
    return torch.maximum(weight.abs().amax(dim=1), pair_sums.abs().amax(dim=1)).clamp(min=1e-12) / 127


def _compute_smoothing_factors(inputs: Tensor, weight: Tensor) -> Tensor:
    """Return a divisor for each input channel that balances the magnitudes of `inputs` and `weight`, as in SmoothQuant.

    After a layer norm, outlier channels would otherwise make the quantization of every token coarse.
    """

    def compute_magnitudes(values: Tensor) -> Tensor:
        return values.square().square().mean(dim=0) ** 0.25

    input_magnitudes = compute_magnitudes(inputs)
    weight_magnitudes = compute_magnitudes(weight / weight.abs().amax(dim=1, keepdim=True).clamp(min=1e-12))
    return ((input_magnitudes + input_magnitudes.mean() / 10) / (weight_magnitudes + 1e-5)).sqrt()


def _generate_calibration_images(image_size: tuple[int, int]) -> Tensor:
    """Return multi-scale noise [N, H, W, 3]. The outlier channels hardly depend on the image, so no data is needed."""
    generator = torch.Generator().manual_seed(0)
    octaves = []
    for resolution in (2, 4, 8, 16, 32, 64, 128):
        luminance = torch.randn(CALIBRATION_IMAGE_COUNT, 1, resolution, resolution, generator=generator)
        chrominance = torch.randn(CALIBRATION_IMAGE_COUNT, 3, resolution, resolution, generator=generator)
        noise = F.interpolate(luminance + 0.4 * chrominance, image_size[::-1], mode="bicubic")
        octaves.append(noise / resolution**0.35)
    return (128 + 60 * torch.stack(octaves).sum(dim=0)).clamp(0, 255).permute(0, 2, 3, 1)

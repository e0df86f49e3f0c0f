"""Linear layers with frozen weights, which account for nearly all of a tower's run time."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "swish": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
}
ROW_COUNT_HINT = 256  # oneDNN selects the weight layout by it
ONEDNN_ACTIVATIONS = {"gelu": ("gelu", "none"), "gelu_tanh": ("gelu", "tanh")}
PACKING_OPERATORS = ("_reorder_linear_weight", "_linear_pointwise")


class Linear:
    """Computes `activation(x @ weight.T + bias)` in `dtype`. Only `x` receives gradients."""

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, activation: str = "none") -> None:
        self.dtype = dtype
        self.activation = activation
        self.weight = weight.to(dtype)
        self.bias = None if bias is None else bias.to(dtype)

    def __call__(self, x: Tensor) -> Tensor:
        return ACTIVATIONS[self.activation](F.linear(x.to(self.dtype), self.weight, self.bias))


class PackedLinear(Linear):
    """A `Linear` with weights prepacked for oneDNN, which is twice as fast in fp32 on AMD CPUs with AVX-512."""

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, activation: str = "none") -> None:
        super().__init__(weight, bias, dtype, activation)
        self.weight = torch.ops.mkldnn._reorder_linear_weight(self.weight.contiguous(), ROW_COUNT_HINT)

    def __call__(self, x: Tensor) -> Tensor:
        if x.requires_grad:
            return ACTIVATIONS[self.activation](_PackedLinearFunction.apply(x.to(self.dtype), self))
        return self.run_kernel(x.to(self.dtype), self.activation)

    def run_kernel(self, x: Tensor, activation: str = "none") -> Tensor:
        name, approximation = ONEDNN_ACTIVATIONS.get(activation, (activation, ""))
        return torch.ops.mkldnn._linear_pointwise(x, self.weight, self.bias, name, [], approximation)

    @cached_property
    def transposed(self) -> "PackedLinear":
        return PackedLinear(self.weight.to_dense().T, None, self.dtype)


class _PackedLinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, linear: PackedLinear) -> Tensor:
        context.linear = linear
        return linear.run_kernel(x)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return context.linear.transposed.run_kernel(gradients[0]), None


@dataclass(frozen=True)
class LinearFactory:
    """Creates the linear layers of a tower, all with the same `dtype` and `layer_class`."""

    dtype: torch.dtype = torch.float32
    layer_class: type[Linear] = Linear

    @classmethod
    def select_fastest(cls, dtype: torch.dtype, device: torch.device) -> Self:
        """Return the factory of the fastest layers for `dtype` on `device`."""
        is_packing_faster = (
            device.type == "cpu" and torch.backends.cpu.get_cpu_capability() == "AVX512" and dtype != torch.float16
        )
        return cls(dtype, PackedLinear if is_packing_faster and _has_packing_operators() else Linear)

    def __call__(self, weight: Tensor, bias: Tensor | None, activation: str = "none") -> Linear:
        return self.layer_class(weight, bias, self.dtype, activation)

    def to_fp32(self) -> Self:
        return replace(self, dtype=torch.float32)


def _has_packing_operators() -> bool:
    """Check for oneDNN's operators, which are private, so any release of torch may remove them."""
    return torch.backends.mkldnn.is_available() and all(hasattr(torch.ops.mkldnn, name) for name in PACKING_OPERATORS)

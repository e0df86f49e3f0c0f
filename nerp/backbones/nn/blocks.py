"""The transformer block of every tower."""

from collections.abc import Callable
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nerp.backbones.nn.linear import LinearFactory

QUICK_GELU_SCALE = 1.702
# Maps the name of an open_clip or timm class to a scale k and an activation f, such that it computes f(kx) / k.
SCALED_ACTIVATIONS = {"GELU": (1.0, "gelu"), "GELUTanh": (1.0, "gelu_tanh"), "QuickGELU": (QUICK_GELU_SCALE, "swish")}
ALL_POSITIONS = slice(None)

Adapter = Callable[[Tensor], Tensor]


class Attention:
    """Self-attention without the output projection."""

    def __init__(self, head_count: int, weight: Tensor, bias: Tensor, linear_factory: LinearFactory) -> None:
        self.head_count = head_count
        self.qkv = linear_factory(weight, bias)

    def __call__(self, x: Tensor, positions: slice, mask: Tensor | None) -> Tensor:
        query, key, value = self.qkv(x).unflatten(-1, (3, self.head_count, -1)).permute(2, 0, 3, 1, 4)
        output = _compute_attention(query[:, :, positions], key, value, None if mask is None else mask[:, :, positions])
        return output.transpose(1, 2).flatten(2)


class PoolingAttention:
    """Attention for a small number of queries, in fp32 and without the output projection.

    The key projection is applied to the queries, and the value projection to the pooled tokens, so no token is
    projected.
    """

    def __init__(self, head_count: int, weight: Tensor, bias: Tensor) -> None:
        query_weight, key_weight, value_weight = weight.unflatten(0, (3, head_count, -1))  # [heads, head width, W]
        query_bias, _, value_bias = bias.view(3, head_count, 1, -1)  # the key bias shifts all scores equally
        scale = query_weight.shape[1] ** -0.5
        self.query_weight = scale * query_weight.mT
        self.query_bias = scale * query_bias
        self.key_weight = key_weight
        self.value_weight = value_weight.mT
        self.value_bias = value_bias

    def __call__(self, x: Tensor, positions: slice, mask: None) -> Tensor:
        return self.pool_tokens(x[:, positions], x)

    def pool_tokens(self, queries: Tensor, tokens: Tensor) -> Tensor:
        """Attend from `queries` [B, n, W] to `tokens` [B, L, W], and return [B, n, W]."""
        head_count = len(self.key_weight)
        query_count = queries.shape[1]
        projected = (queries.flatten(0, 1) @ self.query_weight + self.query_bias) @ self.key_weight  # [heads, B n, W]
        scores = projected.unflatten(1, (-1, query_count)).transpose(0, 1).flatten(1, 2) @ tokens.mT  # [B, heads n, L]
        pooled = (scores.softmax(-1) @ tokens).unflatten(1, (head_count, query_count)).transpose(0, 1).flatten(1, 2)
        values = pooled @ self.value_weight + self.value_bias  # [heads, B n, head width]
        return values.transpose(0, 1).flatten(1).unflatten(0, (-1, query_count))


class Mlp:
    def __init__(self, up: nn.Linear, activation: nn.Module, down: nn.Linear, linear_factory: LinearFactory) -> None:
        # Folding the scale into the weights reduces the activation from three kernels to one.
        scale, activation_name = SCALED_ACTIVATIONS[type(activation).__name__]
        up_weight = up.weight if scale == 1 else up.weight * scale  # a scale of 1 needs no copy
        down_weight = down.weight if scale == 1 else down.weight / scale
        self.up = linear_factory(up_weight, up.bias * scale, activation_name)
        self.down = linear_factory(down_weight, down.bias)

    def __call__(self, x: Tensor) -> Tensor:
        return self.down(self.up(x))


class Block:
    """A pre-norm transformer block whose matrices have one precision."""

    def __init__(
        self, norm_1: nn.Module, attention: Any, output_projection: Adapter, norm_2: nn.Module, mlp: Mlp
    ) -> None:
        self.norm_1 = norm_1
        self.attention = attention
        self.output_projection = output_projection
        self.norm_2 = norm_2
        self.mlp = mlp

    @classmethod
    def from_open_clip(cls, block: Any, linear_factory: LinearFactory, *, pooling: bool = False) -> Self:
        """Convert open_clip's `block`. Set `pooling` if only a small number of output positions will be requested."""
        attn = block.attn
        attention: Attention | PoolingAttention
        if pooling:
            attention = PoolingAttention(attn.num_heads, attn.in_proj_weight, attn.in_proj_bias)
        else:
            attention = Attention(attn.num_heads, attn.in_proj_weight, attn.in_proj_bias, linear_factory)
        output_projection = linear_factory(attn.out_proj.weight, attn.out_proj.bias)
        mlp = Mlp(block.mlp.c_fc, block.mlp.gelu, block.mlp.c_proj, linear_factory)
        return cls(block.ln_1, attention, output_projection, block.ln_2, mlp)

    @classmethod
    def from_timm(cls, block: Any, linear_factory: LinearFactory) -> Self:
        attn = block.attn
        attention = Attention(attn.num_heads, attn.qkv.weight, attn.qkv.bias, linear_factory)
        output_projection = linear_factory(attn.proj.weight, attn.proj.bias)
        mlp = Mlp(block.mlp.fc1, block.mlp.act, block.mlp.fc2, linear_factory)
        return cls(block.norm1, attention, output_projection, block.norm2, mlp)

    def __call__(
        self,
        x: Tensor,
        adapter: Adapter | None = None,
        positions: slice = ALL_POSITIONS,
        mask: Tensor | None = None,
    ) -> Tensor:
        """Return the outputs for `x` [B, L, W] at `positions`. `mask` [B, 1, L, L] is true for allowed attention."""
        normalized = self.norm_1(x)
        x = x[:, positions] + self.output_projection(self.attention(normalized, positions, mask))
        x = x + self.mlp(self.norm_2(x))
        return x + adapter(normalized[:, positions]) if adapter else x


def _compute_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    scale = query.shape[-1] ** -0.5
    if mask is not None and query.requires_grad:
        # On a GPU, the fused kernel's backward pass is nondeterministic for long packed sequences.
        scores = torch.where(mask, query.float() * scale @ key.float().mT, -torch.inf)
        return scores.softmax(-1).to(value) @ value
    if query.is_cpu and query.dtype == torch.bfloat16 and mask is None:
        # Twice as fast as torch's fused CPU kernel at the sequence length of an image.
        return (query * scale @ key.contiguous().mT).softmax(-1) @ value
    return F.scaled_dot_product_attention(query, key, value, mask)

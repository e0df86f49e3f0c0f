"""CLIP's forward pass, written once. Tuners modify it with `Edits`.

Matrix products run in the tower's precision. The patch embedding, the residual stream, the
norms and the final projection stay in fp32, which keeps features close to the exact ones.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nerp.backbones.nn.blocks import ALL_POSITIONS, Adapter, Block
from nerp.backbones.nn.linear import LinearFactory
from nerp.backbones.nn.packing import Pack, pack_prompts
from nerp.images.decode import Preprocess


@dataclass(frozen=True)
class Edits:
    """A tuner's changes to one tower. Tokens are [n, W]; blocks count from 0.

    Learned vision tokens directly follow the class token. The papers append them, but they carry no
    position and attention is unmasked, so the order makes no difference.
    """

    context: Tensor | None = None
    """Vision: joins the sequence before the pre-norm. Text: replaces the embeddings at `context_positions`;
    several contexts [N, n, W] give every prompt's feature under each, [N, prompts, D]."""
    context_positions: Tensor | None = None  # [prompts, n] text positions
    packs: Sequence[Pack] | None = None
    """Text: the prompts' layout, which must be given with a context. Reusing it makes the forward pass static."""
    insert: Mapping[int, Tensor] = field(default_factory=dict)
    """Inserted after position 0, at a block's input."""
    overwrite: Mapping[int, Tensor] = field(default_factory=dict)
    """Replaces positions 1..n at a block's input. In text it may be [prompts, n, W], if `packs` share no prefix."""
    adapters: Mapping[int, Adapter] = field(default_factory=dict)
    """Reads a block's first norm, and adds to the block's output."""
    inserted_projection: Tensor | None = None  # vision: projects the mean of the inserted tokens to a second feature

    @property
    def inserted_token_count(self) -> int:
        return sum(tokens.shape[-2] for tokens in self.insert.values())

    @property
    def unedited_block_count(self) -> int:
        """The number of blocks that precede the first edit."""
        return 0 if self.context is not None else min([*self.insert, *self.overwrite, *self.adapters], default=0)


NO_EDITS = Edits()


class TextTower:
    def __init__(self, model: Any, linear: LinearFactory) -> None:
        self.embedding = model.token_embedding
        self.positions = model.positional_embedding
        self.norm = model.ln_final
        self.projection = model.text_projection
        self._open_clip_blocks = model.transformer.resblocks
        self._linear = linear

    @cached_property
    def blocks(self) -> list[Block]:
        """Built on first use, since many commands encode no text."""
        with torch.inference_mode(False):  # training may use them later
            return [Block.from_open_clip(block, self._linear) for block in self._open_clip_blocks]

    def __call__(self, tokens: Tensor, edits: Edits = NO_EDITS) -> Tensor:
        """Encode `tokens` [C, 77] to unnormalized features [C, D]."""
        packs = edits.packs or pack_prompts(tokens)
        features = self.norm(torch.cat([self._encode_pack(pack, edits) for pack in packs], dim=1)) @ self.projection
        return features if edits.context is not None and edits.context.ndim == 3 else features[0]

    def _encode_pack(self, pack: Pack, edits: Edits) -> Tensor:
        """Return the hidden states of the end tokens of `pack` after the last block, [contexts, prompts, W]."""
        x = self.embedding(pack.token_ids.clamp(min=0))[None]  # [contexts, S, T, W]
        if edits.context is not None and edits.context_positions is not None:
            x = pack.select_context(edits.context.shape[-2]).overwrite_tokens(x, edits.context)
        x = x + self.positions[pack.positions]
        batch_shape = x.shape[:2]
        for index, block in enumerate(self.blocks):
            if index in edits.insert:
                x = _splice_tokens(x, edits.insert[index], replace=False)
                pack = pack.insert_tokens(len(edits.insert[index]))
            if index in edits.overwrite:
                x = _overwrite_packed_tokens(x, edits.overwrite[index], pack)
            outputs = slice(-pack.tail_length, None) if block is self.blocks[-1] else ALL_POSITIONS
            mask = pack.attention_mask.expand(*batch_shape, -1, -1, -1).flatten(0, 1)
            x = block(x.flatten(0, 1), edits.adapters.get(index), outputs, mask).unflatten(0, batch_shape)
        return x.flatten(1, 2).index_select(1, pack.end_indices)


class VisionTower:
    def __init__(self, visual: Any, preprocess: Preprocess, linear: LinearFactory) -> None:
        self.patch_embedding = PatchEmbedding(visual.conv1, preprocess, linear)
        self.class_token = visual.class_embedding
        self.positions = visual.positional_embedding
        blocks = visual.transformer.resblocks
        self.blocks = [Block.from_open_clip(block, linear, pooling=block is blocks[-1]) for block in blocks]
        self.pre_norm = visual.ln_pre
        self.post_norm = visual.ln_post
        self.projection = visual.proj

    def __call__(self, pixels: Tensor, edits: Edits = NO_EDITS) -> Tensor:
        """Encode `pixels` [B, H, W, 3] in [0, 255] to unit features [B, D], or [B, 2D] with a second feature."""
        return self._run_blocks(self._embed_pixels(pixels, edits), edits, start=0)

    def encode_tuned_and_frozen(self, pixels: Tensor, edits: Edits) -> tuple[Tensor, Tensor]:
        """Encode `pixels` with and without `edits`. The blocks before the first edit run once for both."""
        start = edits.unedited_block_count
        if not start:
            return self(pixels, edits), self(pixels)
        x = self._embed_pixels(pixels, NO_EDITS)
        for block in self.blocks[:start]:
            x = block(x)
        return self._run_blocks(x, edits, start), self._run_blocks(x, NO_EDITS, start)

    def _embed_pixels(self, pixels: Tensor, edits: Edits) -> Tensor:
        x = self.patch_embedding(pixels)
        x = torch.cat([self.class_token.expand(x.shape[0], 1, -1), x], dim=1) + self.positions
        return self.pre_norm(x if edits.context is None else _splice_tokens(x, edits.context, replace=False))

    def _run_blocks(self, x: Tensor, edits: Edits, start: int) -> Tensor:
        """Compute unit features from `x`, the input of block `start`. The last block computes only output tokens."""
        for index, block in enumerate(self.blocks[start:], start):
            if index in edits.insert:
                x = _splice_tokens(x, edits.insert[index], replace=False)
            if index in edits.overwrite:
                x = _splice_tokens(x, edits.overwrite[index], replace=True)
            outputs = slice(1 + edits.inserted_token_count) if block is self.blocks[-1] else ALL_POSITIONS
            x = block(x, edits.adapters.get(index), outputs)
        x = self.post_norm(x)
        features = [x[:, 0] @ self.projection]
        if edits.inserted_projection is not None:
            features.append(x[:, 1:].mean(dim=1) @ edits.inserted_projection)
        return torch.cat([F.normalize(feature, dim=-1) for feature in features], dim=-1)


class PatchEmbedding:
    """Always in fp32: in bf16 this product alone lowers some features' cosine similarity to 0.99."""

    def __init__(self, convolution: Any, preprocess: Preprocess, linear: LinearFactory) -> None:
        self.normalize = PixelNormalizer(preprocess, convolution.weight.device)
        self.patch_size = convolution.kernel_size[0]
        self.linear = linear.to_fp32()(convolution.weight.permute(0, 2, 3, 1).flatten(1), convolution.bias)

    def __call__(self, pixels: Tensor) -> Tensor:
        """Embed `pixels` [B, H, W, 3] as [B, patches, width]."""
        size = self.patch_size
        row_count = pixels.shape[1] // size
        column_count = pixels.shape[2] // size
        x = self.normalize(pixels[:, : row_count * size, : column_count * size])
        x = x.reshape(-1, row_count, size, column_count, size * 3)
        return self.linear(x.transpose(2, 3).flatten(3).flatten(1, 2))


class PixelNormalizer:
    def __init__(self, preprocess: Preprocess, device: torch.device) -> None:
        mean, std = torch.tensor([preprocess.mean, preprocess.std], device=device)
        self.scale = 1 / (255 * std)
        self.shift = -mean / std

    def __call__(self, pixels: Tensor) -> Tensor:
        return torch.addcmul(self.shift, pixels.float(), self.scale)


def _splice_tokens(x: Tensor, tokens: Tensor, *, replace: bool) -> Tensor:
    """Insert `tokens` after position 0 of `x`. With `replace`, they overwrite as many existing tokens."""
    resume_index = 1 + tokens.shape[-2] * replace
    tokens = tokens.expand(*x.shape[:-2], -1, -1)
    return torch.cat([x[..., :1, :], tokens, x[..., resume_index:, :]], dim=-2)


def _overwrite_packed_tokens(x: Tensor, vectors: Tensor, pack: Pack) -> Tensor:
    """Overwrite positions 1 to n of each prompt in `x` [..., S, T, W] with `vectors` [n, W] or [prompts, n, W]."""
    count = vectors.shape[-2]
    selector = pack.select_positions(count)
    if vectors.ndim == 2:
        return selector.overwrite_tokens(x, vectors)
    # Each vector has one nonzero gradient term, so the order of summation cannot matter.
    rows = (count * pack.prompt_indices + pack.positions - 1) * selector.mask[..., 0]
    selected = vectors.flatten(0, 1).index_select(0, rows.flatten()).unflatten(0, rows.shape)
    return torch.where(selector.mask, selected, x)

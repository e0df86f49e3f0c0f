"""SigLIP's image tower, built from the same blocks as CLIP's."""

import re
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nerp.backbones.nn.blocks import Block, Mlp, PoolingAttention
from nerp.backbones.nn.linear import LinearFactory
from nerp.backbones.nn.towers import NO_EDITS, Edits, PatchEmbedding
from nerp.images.decode import Preprocess

SIZE_KEYS = {"img_size", "embed_dim", "depth", "num_heads"}


def is_siglip(config: dict[str, Any]) -> bool:
    """Return whether open_clip's `config` has the fixed-resolution image tower of SigLIP or SigLIP 2."""
    vision_config = config.get("vision_cfg", {})
    name_match = re.fullmatch(r"vit_[a-z0-9]+_patch\d+_siglip_\d+", vision_config.get("timm_model_name") or "")
    has_default_head = vision_config.get("timm_pool") == "map" and vision_config.get("timm_proj") == "none"
    overrides = vision_config.get("timm_model_kwargs") or {}
    return bool(name_match) and has_default_head and overrides.keys() <= SIZE_KEYS


class SiglipTower:
    def __init__(self, visual: Any, preprocess: Preprocess, linear_factory: LinearFactory) -> None:
        trunk = visual.trunk
        self.patch_embedding = PatchEmbedding(trunk.patch_embed.proj, preprocess, linear_factory)
        self.position_embedding = trunk.pos_embed
        self.blocks = [Block.from_timm(block, linear_factory) for block in trunk.blocks]
        self.norm = trunk.norm

        pool = trunk.attn_pool
        qkv_weight = torch.cat([pool.q.weight, pool.kv.weight])
        qkv_bias = torch.cat([pool.q.bias, pool.kv.bias])
        self.query = pool.latent
        self.attention = PoolingAttention(pool.num_heads, qkv_weight, qkv_bias)
        self.output_projection = pool.proj
        self.head_norm = pool.norm
        self.head = Mlp(pool.mlp.fc1, pool.mlp.act, pool.mlp.fc2, linear_factory.to_fp32())

    def __call__(self, pixels: Tensor, edits: Edits = NO_EDITS) -> Tensor:
        """Encode `pixels` [B, H, W, 3] in [0, 255] to normalized features [B, D]. `edits` is ignored."""
        x = self.patch_embedding(pixels) + self.position_embedding
        for block in self.blocks:
            x = block(x)
        queries = self.query.expand(x.shape[0], -1, -1)
        x = self.output_projection(self.attention.pool_tokens(queries, self.norm(x)))[:, 0]
        return F.normalize(x + self.head(self.head_norm(x)), dim=-1)

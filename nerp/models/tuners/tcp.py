"""TCP (Yao et al. 2024): CoOp plus tokens computed from each class's frozen feature, injected at a late block."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor

from nerp.backbones.model import Clip
from nerp.backbones.nn.blocks import QUICK_GELU_SCALE
from nerp.backbones.nn.towers import Edits
from nerp.backbones.spec import BackboneShape
from nerp.errors import NerpError
from nerp.models.tuners.base import Initializer, Prompts, StateDict, compute_cosine_distance
from nerp.models.tuners.coop import CoOp, CoOpRecipe


class TcpRecipe(CoOpRecipe):
    hidden: PositiveInt
    class_tokens: PositiveInt
    block: NonNegativeInt
    text_weight: NonNegativeFloat


class Tcp(CoOp):
    name = "tcp"
    recipe_type = TcpRecipe
    has_class_tokens = True
    teacher_use = "always"
    original_names: ClassVar[Mapping[str, str]] = {
        "context": "ctx",
        "down": "meta_net.linear1",
        "up": "meta_net.linear2",
    }

    def __init__(self, recipe: TcpRecipe, shape: BackboneShape, initializer: Initializer) -> None:
        super().__init__(recipe, shape, initializer)
        if recipe.class_tokens > recipe.tokens:
            raise NerpError(f"class_tokens must be at most tokens={recipe.tokens}, got {recipe.class_tokens}.")
        self.down = initializer.create_linear(shape.embedding_dim, recipe.hidden)
        self.up = initializer.create_linear(recipe.hidden, recipe.class_tokens * shape.text_width)

    @classmethod
    def infer_recipe_values(cls, tensors: StateDict) -> dict[str, Any]:
        return super().infer_recipe_values(tensors) | {"hidden": len(tensors["meta_net.linear1.weight"])}

    def count_required_blocks(self) -> int:
        return self.recipe.block + 1

    def build_text_edits(self, prompts: Prompts) -> Edits:
        hidden = self.down(prompts.frozen_features)
        hidden = hidden * torch.sigmoid(QUICK_GELU_SCALE * hidden)
        tokens = self.up(hidden).unflatten(-1, (self.recipe.class_tokens, -1))
        return replace(super().build_text_edits(prompts), overwrite={self.recipe.block: tokens})

    def compute_loss(self, clip: Clip, images: Tensor, labels: Tensor, prompts: Prompts) -> Tensor:
        text_features = self.encode_text(clip, prompts)
        text_distance = compute_cosine_distance(text_features, prompts.teacher_features)
        logits = clip.logit_scale * images @ text_features.T
        return F.cross_entropy(logits, labels) + self.recipe.text_weight * text_distance

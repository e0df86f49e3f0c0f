"""MMRL (Guo and Gu 2025): tokens from one shared space, inserted into the upper blocks of both towers."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor, nn

from nerp.backbones.model import Clip
from nerp.backbones.nn.towers import Edits
from nerp.backbones.spec import BackboneShape
from nerp.models.tuners.base import Initializer, Prompts, StateDict, Tuner, compute_cosine_distance, find_key_indices
from nerp.models.tuners.recipe import Recipe

ORIGINAL_TOKENS_KEY = "representation_learner.compound_rep_tokens"


class MmrlRecipe(Recipe):
    tokens: PositiveInt
    space: PositiveInt
    first_block: NonNegativeInt
    blocks: PositiveInt
    class_share: float = Field(ge=0, le=1)
    anchor_weight: NonNegativeFloat


class Mmrl(Tuner):
    name = "mmrl"
    recipe_type = MmrlRecipe
    tunes_vision = True
    teacher_use = "training"
    original_names: ClassVar[Mapping[str, str]] = {
        "tokens": ORIGINAL_TOKENS_KEY,
        "to_text": f"{ORIGINAL_TOKENS_KEY}_r2tproj",
        "to_vision": f"{ORIGINAL_TOKENS_KEY}_r2vproj",
        "projection": "image_encoder.proj_rep",
    }

    def __init__(self, recipe: MmrlRecipe, shape: BackboneShape, initializer: Initializer) -> None:
        super().__init__(recipe, shape, initializer)
        self.tokens = initializer.sample_normal(recipe.tokens, recipe.space)
        self.to_text = initializer.create_identical_linears(recipe.blocks, recipe.space, shape.text_width)
        self.to_vision = initializer.create_identical_linears(recipe.blocks, recipe.space, shape.vision_width)
        self.projection = initializer.sample_normal(
            shape.vision_width, shape.embedding_dim, std=shape.vision_width**-0.5
        )

    @classmethod
    def infer_recipe_values(cls, tensors: StateDict) -> dict[str, Any]:
        tokens = tensors[ORIGINAL_TOKENS_KEY]
        blocks = max(find_key_indices(tensors, r"_r2[tv]proj\.(\d+)\."), default=0) + 1
        return {"tokens": len(tokens), "space": tokens.shape[-1], "blocks": blocks}

    def count_required_blocks(self) -> int:
        return self.recipe.first_block + self.recipe.blocks

    def build_text_edits(self, prompts: Prompts) -> Edits:
        return self._build_edits(self.to_text)

    def build_vision_edits(self) -> Edits:
        return replace(self._build_edits(self.to_vision), inserted_projection=self.projection)

    def _build_edits(self, projections: nn.ModuleList) -> Edits:
        first_block = self.recipe.first_block
        tokens = {block: project(self.tokens) for block, project in enumerate(projections, start=first_block)}
        return Edits(insert={first_block: tokens.pop(first_block)}, overwrite=tokens)

    def get_head_weights(self, *, seen: bool) -> tuple[float, ...]:
        """Use the representation feature only on `seen` classes: it is fitted to them, and has another logit scale."""
        return (self.recipe.class_share, 1 - self.recipe.class_share) if seen else (1.0, 0.0)

    def compute_loss(self, clip: Clip, images: Tensor, labels: Tensor, prompts: Prompts) -> Tensor:
        features, frozen_features = self.encode_tuned_and_frozen(clip, images)
        class_features, representations = features.chunk(2, dim=-1)
        text_features = self.encode_text(clip, prompts)
        image_distance = compute_cosine_distance(class_features, frozen_features)
        text_distance = compute_cosine_distance(text_features, prompts.teacher_features)
        class_weight = self.recipe.class_share
        return (
            class_weight * F.cross_entropy(clip.logit_scale * class_features @ text_features.T, labels)
            + (1 - class_weight) * F.cross_entropy(clip.logit_scale * representations @ text_features.T, labels)
            + self.recipe.anchor_weight * (image_distance + text_distance)
        )

"""MaPLe (Khattak et al. 2023): deep text prompts, and vision prompts projected from them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from pydantic import NonNegativeInt
from torch import nn

from nerp.backbones.nn.towers import Edits
from nerp.backbones.spec import BackboneShape
from nerp.models.tuners.base import Initializer, Prompts, StateDict, find_key_indices
from nerp.models.tuners.coop import CoOp, CoOpRecipe


class MapleRecipe(CoOpRecipe):
    deep_blocks: NonNegativeInt


class Maple(CoOp):
    name = "maple"
    recipe_type = MapleRecipe
    tunes_vision = True
    original_names: ClassVar[Mapping[str, str]] = {
        "context": "prompt_learner.ctx",
        "to_vision": "prompt_learner.proj",
        "deep_text": "prompt_learner.compound_prompts_text",
        "deep_to_vision": "prompt_learner.compound_prompt_projections",
    }

    def __init__(self, recipe: MapleRecipe, shape: BackboneShape, initializer: Initializer) -> None:
        super().__init__(recipe, shape, initializer)
        self.to_vision = initializer.create_linear(shape.text_width, shape.vision_width)
        self.deep_text = nn.ParameterList(
            initializer.sample_normal(*self.context.shape) for _ in range(recipe.deep_blocks)
        )
        self.deep_to_vision = initializer.create_identical_linears(
            recipe.deep_blocks, shape.text_width, shape.vision_width
        )

    @classmethod
    def infer_recipe_values(cls, tensors: StateDict) -> dict[str, Any]:
        indices = find_key_indices(tensors, r"compound_prompt\w+\.(\d+)")
        return super().infer_recipe_values(tensors) | {"deep_blocks": max(indices, default=-1) + 1}

    def count_required_blocks(self) -> int:
        return self.recipe.deep_blocks + 1

    def build_text_edits(self, prompts: Prompts) -> Edits:
        return replace(super().build_text_edits(prompts), overwrite=dict(enumerate(self.deep_text, start=1)))

    def build_vision_edits(self) -> Edits:
        deep_tokens = (project(tokens) for project, tokens in zip(self.deep_to_vision, self.deep_text, strict=True))
        return Edits(context=self.to_vision(self.context), overwrite=dict(enumerate(deep_tokens, start=1)))

"""PromptSRC (Khattak et al. 2023): independent deep prompts in both towers, regularized towards frozen CLIP."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

from nerp.backbones.model import Clip
from nerp.backbones.nn.towers import Edits
from nerp.backbones.spec import BackboneShape
from nerp.models.tuners.base import Initializer, Prompts, StateDict, find_key_indices
from nerp.models.tuners.coop import CoOp, CoOpRecipe


class PromptSrcRecipe(CoOpRecipe):
    vision_tokens: PositiveInt
    text_blocks: NonNegativeInt
    vision_blocks: NonNegativeInt
    text_weight: NonNegativeFloat
    image_weight: NonNegativeFloat
    logit_weight: NonNegativeFloat
    average_epoch: float
    average_spread: PositiveFloat


class PromptSrc(CoOp):
    name = "promptsrc"
    recipe_type = PromptSrcRecipe
    tunes_vision = True
    teacher_use = "training"
    original_names: ClassVar[Mapping[str, str]] = {
        "context": "prompt_learner.ctx",
        "vision_context": "image_encoder.VPT",
        r"deep_text\.(\d+)": r"text_encoder.transformer.resblocks.\1.VPT_shallow",
        r"deep_vision\.(\d+)": r"image_encoder.transformer.resblocks.\1.VPT_shallow",
    }

    def __init__(self, recipe: PromptSrcRecipe, shape: BackboneShape, initializer: Initializer) -> None:
        super().__init__(recipe, shape, initializer)

        def create_deep_prompts(block_count: int, context: Tensor) -> nn.ParameterDict:
            blocks = range(1, block_count + 1)
            return nn.ParameterDict({str(block): initializer.sample_normal(*context.shape) for block in blocks})

        self.vision_context = initializer.sample_normal(recipe.vision_tokens, shape.vision_width)
        self.deep_text = create_deep_prompts(recipe.text_blocks, self.context)
        self.deep_vision = create_deep_prompts(recipe.vision_blocks, self.vision_context)

    @classmethod
    def infer_recipe_values(cls, tensors: StateDict) -> dict[str, Any]:
        return super().infer_recipe_values(tensors) | {
            "vision_tokens": len(tensors["image_encoder.VPT"]),
            "text_blocks": max(find_key_indices(tensors, r"^text_encoder.*\.(\d+)\.VPT_shallow"), default=0),
            "vision_blocks": max(find_key_indices(tensors, r"^image_encoder.*\.(\d+)\.VPT_shallow"), default=0),
        }

    def count_required_blocks(self) -> int:
        return max(self.recipe.text_blocks, self.recipe.vision_blocks) + 1

    def build_text_edits(self, prompts: Prompts) -> Edits:
        return replace(super().build_text_edits(prompts), overwrite=_index_by_block(self.deep_text))

    def build_vision_edits(self) -> Edits:
        return Edits(context=self.vision_context, overwrite=_index_by_block(self.deep_vision))

    def compute_loss(self, clip: Clip, images: Tensor, labels: Tensor, prompts: Prompts) -> Tensor:
        features, frozen_features = self.encode_tuned_and_frozen(clip, images)
        text_features = self.encode_text(clip, prompts)
        logits = clip.logit_scale * features @ text_features.T
        teacher_logits = clip.logit_scale * frozen_features @ prompts.teacher_features.T
        divergence = F.kl_div(logits.log_softmax(1), teacher_logits.log_softmax(1), reduction="none", log_target=True)
        return (
            F.cross_entropy(logits, labels)
            + self.recipe.text_weight * F.l1_loss(text_features, prompts.teacher_features)
            + self.recipe.image_weight * F.l1_loss(features, frozen_features)
            + self.recipe.logit_weight * divergence.mean()
        )

    def compute_epoch_weights(self) -> Tensor:
        epochs = torch.arange(1, self.recipe.epochs + 1)
        z_scores = (epochs - self.recipe.average_epoch) / self.recipe.average_spread
        return (-(z_scores**2) / 2).softmax(0)


def _index_by_block(tokens: nn.ParameterDict) -> dict[int, Tensor]:
    return {int(block): value for block, value in tokens.items()}

"""CoCoOp (Zhou et al. 2022): CoOp with a context that each image shifts."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

from nerp.backbones.model import Clip
from nerp.backbones.nn.towers import Edits
from nerp.backbones.spec import BackboneShape
from nerp.models.tuners.base import Initializer, Prompts, StateDict
from nerp.models.tuners.coop import CoOp, CoOpRecipe


class CoCoOpRecipe(CoOpRecipe):
    hidden: PositiveInt


class CoCoOp(CoOp):
    name = "cocoop"
    recipe_type = CoCoOpRecipe
    original_names: ClassVar[Mapping[str, str]] = {
        "context": "ctx",
        "shift.0": "meta_net.linear1",
        "shift.2": "meta_net.linear2",
    }

    def __init__(self, recipe: CoCoOpRecipe, shape: BackboneShape, initializer: Initializer) -> None:
        super().__init__(recipe, shape, initializer)
        self.shift = nn.Sequential(
            initializer.create_linear(shape.embedding_dim, recipe.hidden),
            nn.ReLU(),
            initializer.create_linear(recipe.hidden, shape.text_width),
        )

    @classmethod
    def infer_recipe_values(cls, tensors: StateDict) -> dict[str, Any]:
        return super().infer_recipe_values(tensors) | {"hidden": len(tensors["meta_net.linear1.weight"])}

    def encode_conditioned_text(self, clip: Clip, features: Tensor, prompts: Prompts) -> Tensor:
        """Return the class features [N, C, D] conditioned on each of the unit image `features` [N, D]."""
        edits = Edits(context=self.context + self.shift(features)[:, None], context_positions=prompts.context_positions)
        return prompts.encode_classes(clip, edits)

    def compute_logits(self, clip: Clip, features: Tensor, prompts: Prompts) -> Tensor:
        text_features = self.encode_conditioned_text(clip, features, prompts)
        return clip.logit_scale * torch.einsum("nd,ncd->nc", features, text_features)

    def compute_loss(self, clip: Clip, images: Tensor, labels: Tensor, prompts: Prompts) -> Tensor:
        return F.cross_entropy(self.compute_logits(clip, images, prompts), labels)

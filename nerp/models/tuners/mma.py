"""MMA (Yang et al. 2024): an adapter beside each upper block, with a middle layer that the towers share."""

from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

from nerp.backbones.nn.towers import Edits
from nerp.backbones.spec import BackboneShape
from nerp.models.tuners.base import Initializer, Prompts, StateDict, Tuner, find_key_indices
from nerp.models.tuners.recipe import Recipe


class MmaRecipe(Recipe):
    first_block: NonNegativeInt
    blocks: PositiveInt
    hidden: PositiveInt
    scale: PositiveFloat


class Mma(Tuner):
    name = "mma"
    recipe_type = MmaRecipe
    tunes_vision = True
    original_names: ClassVar[Mapping[str, str]] = {
        r"(text|visual)\.(\d+)\.down": r"\1_adapter.\2.down.0",
        r"(text|visual)\.(\d+)\.up": r"\1_adapter.\2.up",
        r"shared\.(\d+)": r"shared_adapter.\1.0",
    }

    def __init__(self, recipe: MmaRecipe, shape: BackboneShape, initializer: Initializer) -> None:
        super().__init__(recipe, shape, initializer)
        # Keys count blocks from 1, as the original checkpoints do.
        keys = [str(recipe.first_block + 1 + offset) for offset in range(recipe.blocks)]

        def create_linear(in_features: int, out_features: int) -> nn.Linear:
            layer = nn.Linear(in_features, out_features)
            layer.weight = initializer.sample_normal(out_features, in_features, std=(2 / out_features) ** 0.5)
            nn.init.zeros_(layer.bias)
            return layer

        def create_adapter(width: int) -> nn.ModuleDict:
            return nn.ModuleDict(
                {"down": create_linear(width, recipe.hidden), "up": create_linear(recipe.hidden, width)}
            )

        self.text = nn.ModuleDict({key: create_adapter(shape.text_width) for key in keys})
        self.visual = nn.ModuleDict({key: create_adapter(shape.vision_width) for key in keys})
        self.shared = nn.ModuleDict({key: create_linear(recipe.hidden, recipe.hidden) for key in keys})

    @classmethod
    def infer_recipe_values(cls, tensors: StateDict) -> dict[str, Any]:
        keys = find_key_indices(tensors, r"_adapter\.(\d+)\.")
        hidden = len(tensors[f"shared_adapter.{keys[0]}.0.weight"])
        return {"first_block": keys[0] - 1, "blocks": keys[-1] - keys[0] + 1, "hidden": hidden}

    def count_required_blocks(self) -> int:
        return self.recipe.first_block + self.recipe.blocks

    def build_text_edits(self, prompts: Prompts) -> Edits:
        return self._build_edits(self.text)

    def build_vision_edits(self) -> Edits:
        return self._build_edits(self.visual)

    def _build_edits(self, adapters: nn.ModuleDict) -> Edits:
        by_block = {int(key) - 1: partial(self._apply_adapter, adapters[key], self.shared[key]) for key in adapters}
        return Edits(adapters=by_block)

    def _apply_adapter(self, adapter: Any, shared: nn.Module, x: Tensor) -> Tensor:
        """Apply `adapter` to `x`. Its parameters get the gradient of the unscaled output, and `x` its true gradient."""
        scale = self.recipe.scale
        hidden = shared(adapter.down(_scale_gradient(x, scale)).relu()).relu()
        return _scale_gradient(adapter.up(hidden) * scale, 1 / scale)


def _scale_gradient(x: Tensor, factor: float) -> Tensor:
    if x.requires_grad:
        x = x.view_as(x)  # so that the other consumers of x are not affected
        x.register_hook(lambda gradient: gradient * factor)
    return x

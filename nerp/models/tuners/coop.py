"""CoOp (Zhou et al. 2022): learned vectors that replace a template's first words."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor

from nerp.backbones.model import Clip
from nerp.backbones.nn.towers import Edits
from nerp.backbones.spec import BackboneShape
from nerp.errors import NerpError
from nerp.models.tuners.base import Initializer, Prompts, StateDict, Tuner
from nerp.models.tuners.recipe import PLACEHOLDER, Recipe
from nerp.prompts import fill_template


class CoOpRecipe(Recipe):
    tokens: int = Field(ge=1, le=64)
    random_context: bool


class CoOp(Tuner):
    name = "coop"
    recipe_type: ClassVar[type[Recipe]] = CoOpRecipe
    original_names: ClassVar[Mapping[str, str]] = {"context": "ctx"}

    def __init__(self, recipe: CoOpRecipe, shape: BackboneShape, initializer: Initializer) -> None:
        super().__init__(recipe, shape, initializer)
        self.context = initializer.sample_normal(recipe.tokens, shape.text_width)
        placeholder_count = recipe.template.replace("{}", " {} ").replace(".", " ").split().count(PLACEHOLDER)
        if placeholder_count not in (0, recipe.tokens):
            raise NerpError(
                f"template must contain 0 or tokens={recipe.tokens} X placeholders, got {placeholder_count}."
            )

    @classmethod
    def infer_recipe_values(cls, tensors: StateDict) -> dict[str, Any]:
        context = tensors[cls.original_names["context"]]
        if context.ndim == 3:
            raise NerpError("it has a context for each training class, so it cannot score novel classes")
        return {"tokens": len(context)}

    def tokenize_prompts(self, clip: Clip, names: Sequence[str], template: str) -> tuple[Tensor, Tensor]:
        """Return the token ids of `names` in `template`, and the context's positions in them.

        The context replaces the template's `X` placeholders, or else its first tokens. If too few tokens precede the
        class name, placeholders replace them.
        """
        count = self.recipe.tokens
        prefix, _, suffix = template.partition("{}")
        trailing_count = min(count, suffix.replace(".", " ").split().count(PLACEHOLDER))
        leading_count = count - trailing_count
        if int(_count_tokens(clip, [prefix])) < leading_count:
            prefix = f"{PLACEHOLDER} " * leading_count
        tokens = clip.tokenize([fill_template(prefix + "{}" + suffix, name) for name in names])

        positions = torch.arange(1, count + 1, device=clip.device).repeat(len(names), 1)
        if trailing_count:
            partial_template = prefix + "{}" + suffix.partition(f" {PLACEHOLDER}")[0]
            texts_before_context = [fill_template(partial_template, name) for name in names]
            positions[:, leading_count:] += _count_tokens(clip, texts_before_context)[:, None] - leading_count
        if bool((positions[:, -1] >= tokens.argmax(dim=1)).any()):
            raise NerpError(f"A class name and tokens={count} context tokens exceed the model's context length.")
        return tokens, positions

    def initialize_from_backbone(self, clip: Clip, prompts: Prompts) -> None:
        """Initialize the context with the embeddings of the words that it replaces, unless they are placeholders."""
        assert prompts.context_positions is not None
        token_ids = prompts.tokens[0, prompts.context_positions[0]]
        if not self.recipe.random_context and clip.tokenize([PLACEHOLDER])[0, 1] not in token_ids:
            self.context.data.copy_(clip.word_embedding(token_ids))

    def build_text_edits(self, prompts: Prompts) -> Edits:
        return Edits(context=self.context, context_positions=prompts.context_positions)


def _count_tokens(clip: Clip, texts: Sequence[str]) -> Tensor:
    """Count the tokens of each of `texts`, excluding the start and end tokens."""
    return clip.tokenize(texts).argmax(dim=1) - 1

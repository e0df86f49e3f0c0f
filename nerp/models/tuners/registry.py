"""The registry of tuners. Each is imported on first use, so that a zero-shot model does not import torch."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING

from nerp.backbones.spec import Backbone
from nerp.errors import NerpError
from nerp.models.tuners.recipe import Recipe

if TYPE_CHECKING:
    from nerp.models.tuners.base import Tuner

# Maps each method, which is also its module's name, to its class name.
TUNERS = {name.lower(): name for name in ("CoOp", "CoCoOp", "Maple", "PromptSrc", "Tcp", "Mma", "Mmrl")}


def get_tuner_class(method: str) -> type["Tuner"]:
    return resolve_name(f"nerp.models.tuners.{method}:{TUNERS[method]}")


def get_recipe_type(method: str) -> type[Recipe]:
    """Return the recipe class of `method`. Zero-shot and fine-tuned models use only the base class's templates."""
    return get_tuner_class(method).recipe_type if method in TUNERS else Recipe


def create_tuner(method: str, recipe: Recipe, backbone: Backbone, seed: int = 0) -> "Tuner":
    """Create an untrained tuner. Raise `NerpError` if `backbone` does not support `method`."""
    from nerp.models.tuners.base import Initializer

    shape = backbone.shape
    if shape is None:
        raise NerpError(f"{method} needs a plain CLIP ViT, which {backbone.name} is not; zeroshot works on it.")
    if recipe.template == "ensemble":
        raise NerpError(f"{method} requires a single template, got template='ensemble'.")
    tuner = get_tuner_class(method)(recipe, shape, Initializer(seed))
    block_count = tuner.count_required_blocks()
    if block_count > shape.block_count:
        raise NerpError(f"{method} needs {block_count} blocks per tower; {backbone.name} has {shape.block_count}.")
    return tuner

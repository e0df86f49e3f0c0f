"""A backbone with its tuner, and the class features from which its classification head is built."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from nerp import prompts
from nerp.backbones.spec import Backbone
from nerp.data.dataset import Split
from nerp.data.protocols import Scope
from nerp.logit_head import LogitHead
from nerp.models.tuners.recipe import PLACEHOLDER, Recipe
from nerp.models.tuners.registry import TUNERS
from nerp.utils.arrays import Floats

if TYPE_CHECKING:  # it imports torch, which cached features do not need
    from nerp.models.tuners.base import Tuner


@dataclass(frozen=True)
class ClassFeatures:
    """Unit-length features of a class list and of NeRP's two neutral references, named as in the paper."""

    t: Floats  # the classes through the tuned text tower, [C, D]
    t0: Floats  # the classes through the zero-shot text tower, [C, D]
    u: Floats  # the neutral prompt through the tuned text tower, [D]
    u0: Floats  # the neutral prompt through the zero-shot text tower, [D]
    v: Floats | None  # the mean image through the tuned image tower
    zero_shot: Floats  # the features that `blend` uses; they differ from t0 if a tuner has its own template for t0
    scale: float


@dataclass(frozen=True)
class TunedModel:
    method: str
    recipe: Recipe
    backbone: Backbone
    frozen_backbone: Backbone  # the pretrained one; it differs only if `backbone` was fully fine-tuned
    tuner: "Tuner | None" = None
    file: str | None = None

    @property
    def is_tuned(self) -> bool:
        return self.method != "zeroshot"

    @property
    def has_residual(self) -> bool:
        """Whether its zero-shot features differ from its tuned ones, as the residual priors and `blend` require."""
        return self.is_tuned

    @property
    def needs_training(self) -> bool:
        return self.method in TUNERS and self.tuner is None

    @property
    def changes_image_tower(self) -> bool:
        return self.backbone != self.frozen_backbone or bool(self.tuner and self.tuner.tunes_vision)

    def filter_available[S: Split](self, images: S) -> S:
        """Return the subset of `images` for which the model can provide features."""
        return images

    def with_template(self, template: str | None) -> "TunedModel":
        """Return a copy with the class `template`, or with the method's default if it is None."""
        validated = self.recipe.from_published(self.method, None, {"template": template} if template else {})
        return replace(self, recipe=self.recipe.model_copy(update={"template": validated.template}))

    def build_head(self, classes: ClassFeatures, scope: Scope) -> LogitHead:
        weights = self.tuner.get_head_weights(seen=scope.is_base_only) if self.tuner else (1.0,)
        return LogitHead(
            scale=classes.scale,
            tuned=classes.t[scope.columns],
            shares=np.array(weights, dtype=np.float32),
            zero_shot=classes.zero_shot[scope.columns] if self.has_residual else None,
            start=scope.start,
            seen=scope.is_base_only,
            changes_images=self.changes_image_tower,
        )

    def get_zero_shot_templates(self, dataset_name: str | None) -> tuple[str, ...]:
        """Return the user's template if it has no context placeholders, and otherwise those of `dataset_name`."""
        templates = self.recipe.resolve_templates(dataset_name).tuned
        is_custom = self.recipe.template != self.with_template(None).recipe.template
        has_placeholders = PLACEHOLDER in templates[0].replace(".", " ").split()
        if is_custom and not has_placeholders:
            return templates
        return prompts.get_templates("dataset", dataset_name)

"""The computations whose vectors the feature cache stores. Each pairs a forward pass with its cache key.

`nerp.models.forward` imports torch, so each `encode` imports it only when it is called, on a cache miss.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Self

from nerp.backbones.spec import Backbone
from nerp.config.options import NeutralContext, Precision
from nerp.data.classes.prompt_text import ClassText
from nerp.images.decode import ImageSource, View
from nerp.models.tuned_model import TunedModel
from nerp.models.tuners.recipe import Templates
from nerp.pipeline import cache_keys
from nerp.pipeline.cache_keys import CacheKey
from nerp.utils.arrays import Floats, split_into_batches
from nerp.utils.hashing import fingerprint
from nerp.utils.unreadable import Row

if TYPE_CHECKING:
    from nerp.backbones.model import Clip
    from nerp.models.tuners.base import Tuner

TEXT_BATCH_SIZE = 256


@dataclass(frozen=True)
class Encoder[T](ABC):
    """Maps items, such as images or class names, to vectors."""

    backbone: Backbone

    progress_label: ClassVar[str]
    work_kind: ClassVar[str]  # the name under which a run counts the encoded items

    @abstractmethod
    def make_key(self, precision: Precision) -> CacheKey:
        """Return everything that a vector depends on, besides its item."""

    @abstractmethod
    def encode(self, clip: Clip, items: Sequence[T]) -> Iterable[Row]:
        """Yield one row for each of `items`. `clip` is the loaded `backbone`."""


@dataclass(frozen=True)
class ImageEncoder(Encoder[ImageSource | View]):
    tuner: Tuner | None = None

    progress_label = "Encoding images"
    work_kind = "images encoded"

    def make_key(self, precision: Precision) -> CacheKey:
        return "images", *cache_keys.make_vision_key(precision, self.backbone, self.tuner)

    def encode(self, clip: Clip, items: Sequence[ImageSource | View]) -> Iterator[Row]:
        from nerp.models import forward

        return forward.encode_images(clip, self.tuner, self.backbone.preprocess, items)


class CropEncoder(ImageEncoder):
    progress_label = "Encoding crops"


@dataclass(frozen=True)
class CoCoOpLogitEncoder(Encoder[Floats]):
    """Maps an image's feature to its logits. Each needs a pass of the text tower, so they are cached like features."""

    tuner: Tuner
    names: Sequence[ClassText]
    templates: Templates

    progress_label = "Scoring images"
    work_kind = "images scored"

    def make_key(self, precision: Precision) -> CacheKey:
        return "logits", cache_keys.make_vision_key(precision, self.backbone), self.tuner, self.templates, self.names

    def encode(self, clip: Clip, items: Sequence[Floats]) -> Iterator[Floats]:
        from nerp.models import forward

        return forward.compute_cocoop_logits(clip, self.tuner, self.names, self.templates, items)


class TextEncoder(Encoder[str]):
    """The text tower always runs in fp32, so the keys of subclasses exclude the precision."""

    progress_label = "Encoding classes"
    work_kind = "texts encoded"


@dataclass(frozen=True)
class ZeroShotTextEncoder(TextEncoder):
    templates: Sequence[str]

    def make_key(self, precision: Precision) -> CacheKey:
        return "text", cache_keys.FEATURE_VERSION, self.backbone, self.templates

    def encode(self, clip: Clip, items: Sequence[str]) -> Iterator[Floats]:
        from nerp.models import forward

        for batch in split_into_batches(items, TEXT_BATCH_SIZE):
            yield from forward.encode_zero_shot_texts(clip, batch, self.templates)


@dataclass(frozen=True)
class TunedTextEncoder(TextEncoder):
    tuner: Tuner
    templates: Templates
    image_feature: Floats | None  # on which CoCoOp's context is conditioned
    context_position: NeutralContext

    def make_key(self, precision: Precision) -> CacheKey:
        settings: CacheKey = (self.tuner, self.templates, self.image_feature)
        if self.context_position != "before":  # stored keys omit the default
            settings += (self.context_position,)
        return "text", cache_keys.FEATURE_VERSION, self.backbone, settings

    def encode(self, clip: Clip, items: Sequence[str]) -> Iterator[Floats]:
        from nerp.models import forward

        for batch in split_into_batches(items, TEXT_BATCH_SIZE):
            yield from forward.encode_tuned_texts(
                clip, self.tuner, batch, self.templates, self.image_feature, self.context_position
            )


@dataclass(frozen=True)
class FeatureEncoders:
    """The encoders of the three arrays of `Features`."""

    tuned: ImageEncoder
    frozen: ImageEncoder
    logits: CoCoOpLogitEncoder | None = None
    runs_frozen_tower: bool = False  # if False, the frozen features are the tuned ones

    @classmethod
    def from_backbone(cls, backbone: Backbone) -> Self:
        encoder = ImageEncoder(backbone)
        return cls(encoder, encoder)

    @classmethod
    def from_model(
        cls, model: TunedModel, names: Sequence[ClassText], templates: Templates, *, zero_shot: bool = True
    ) -> Self:
        """Select the encoders of `model`.

        Args:
            names, templates: the classes, which only CoCoOp's logits depend on.
            zero_shot: False skips the pass through the pretrained tower, for a head that does not blend.
        """
        logits = None
        if model.tuner and model.method == "cocoop":
            logits = CoCoOpLogitEncoder(model.backbone, model.tuner, names, templates)
        return cls(
            tuned=ImageEncoder(model.backbone, model.tuner),
            frozen=ImageEncoder(model.frozen_backbone),
            logits=logits,
            runs_frozen_tower=model.changes_image_tower and zero_shot,
        )

    def compute_digest(self, precision: Precision) -> str:
        """Hash everything that the features depend on, besides the images."""
        encoders = (self.tuned, self.frozen, self.logits)
        return fingerprint([encoder.make_key(precision) for encoder in encoders if encoder])

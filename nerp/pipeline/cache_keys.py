"""The versions and settings that the cache keys of features, tuned models and the mean image share."""

from typing import TYPE_CHECKING

from nerp.backbones.spec import Backbone
from nerp.config.options import Precision

if TYPE_CHECKING:  # it imports torch, which cached features do not need
    from nerp.models.tuners.base import Tuner

FEATURE_VERSION = 1  # increment it when a change to decoding or to the towers changes features
INT8_VERSION = 2  # increment it when the quantization changes; features of other precisions stay valid

type CacheKey = tuple[object, ...]


def make_vision_key(precision: Precision, backbone: Backbone, tuner: "Tuner | None" = None) -> CacheKey:
    """Return everything that an image's feature depends on, besides the image."""
    precision_key = ("int8", INT8_VERSION) if precision == "int8" else precision
    vision_tuner = tuner if tuner and tuner.tunes_vision else None
    return FEATURE_VERSION, backbone, precision_key, vision_tuner

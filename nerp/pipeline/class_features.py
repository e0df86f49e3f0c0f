"""From class names to text features, through the feature cache."""

from collections.abc import Sequence

import numpy as np

from nerp.backbones.spec import Backbone
from nerp.config.options import NeutralContext
from nerp.data.classes.prompt_text import ClassText, flatten_class_texts
from nerp.models.tuned_model import ClassFeatures, TunedModel
from nerp.models.tuners.recipe import IDENTITY_TEMPLATES, Templates
from nerp.pipeline.context import RunContext
from nerp.pipeline.encoders import TextEncoder, TunedTextEncoder, ZeroShotTextEncoder
from nerp.pipeline.feature_cache import extract_vectors
from nerp.utils.arrays import Floats, normalize_rows


def extract_class_features(
    context: RunContext,
    model: TunedModel,
    names: Sequence[ClassText],
    dataset_name: str | None,
    neutral_prompt: str,
    neutral_context: NeutralContext,
    mean_image_feature: Floats | None,
    scale: float,
) -> ClassFeatures:
    """Encode the classes `names` and `neutral_prompt`. `dataset_name` is the standard name that selects templates."""
    t0_templates = model.recipe.resolve_frozen_templates(dataset_name)
    t0 = encode_zero_shot_classes(context, model.frozen_backbone, names, t0_templates)
    zero_shot = t0
    blend_templates = model.get_zero_shot_templates(dataset_name)
    if blend_templates != t0_templates:
        zero_shot = encode_zero_shot_classes(context, model.frozen_backbone, names, blend_templates)

    class_encoder = _create_text_encoder(model, model.recipe.resolve_templates(dataset_name), mean_image_feature)
    neutral_encoder = _create_text_encoder(model, IDENTITY_TEMPLATES, None, neutral_context)
    return ClassFeatures(
        t=extract_text_features(context, class_encoder, names),
        t0=t0,
        u=extract_text_features(context, neutral_encoder, [neutral_prompt])[0],
        u0=encode_zero_shot_classes(context, model.frozen_backbone, [neutral_prompt], IDENTITY_TEMPLATES.tuned)[0],
        v=mean_image_feature,
        zero_shot=zero_shot,
        scale=scale,
    )


def encode_zero_shot_classes(
    context: RunContext, backbone: Backbone, names: Sequence[ClassText], templates: Sequence[str]
) -> Floats:
    """Return the features [C, D] of the classes `names` in `templates`, without a tuner."""
    return extract_text_features(context, ZeroShotTextEncoder(backbone, templates), names)


def extract_text_features(context: RunContext, encoder: TextEncoder, names: Sequence[ClassText]) -> Floats:
    """Return the features [C, D] of the classes `names`. A class with several texts gets their normalized mean."""
    texts, text_counts = flatten_class_texts(names)
    order = np.argsort(list(map(len, texts)), kind="stable")  # similar lengths minimize the padding in a batch
    sorted_texts = [texts[index] for index in order]
    sorted_features, _ = extract_vectors(context, encoder, sorted_texts, keys=sorted_texts)
    features = sorted_features[order.argsort()]
    if len(features) == len(text_counts):
        return features
    class_offsets = np.cumsum([0, *text_counts[:-1]])
    return normalize_rows(np.add.reduceat(features, class_offsets))


def _create_text_encoder(
    model: TunedModel,
    templates: Templates,
    mean_image_feature: Floats | None,
    context_position: NeutralContext = "before",
) -> TextEncoder:
    if model.tuner is None:
        return ZeroShotTextEncoder(model.backbone, templates.tuned)
    # CoCoOp's class features depend on an image. Those in its priors are conditioned on the mean image.
    image_feature = mean_image_feature if model.method == "cocoop" else None
    return TunedTextEncoder(model.backbone, model.tuner, templates, image_feature, context_position)

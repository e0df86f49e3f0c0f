"""The feature of a class with synonyms or descriptions is the mean of their features."""

import numpy as np
import pytest
import torch

from nerp.backbones.loading.resolve import resolve_backbone
from nerp.errors import NerpError
from nerp.models.tuned_model import TunedModel
from nerp.models.tuners.cocoop import CoCoOp
from nerp.models.tuners.registry import TUNERS, create_tuner, get_recipe_type
from nerp.pipeline.class_features import encode_zero_shot_classes, extract_class_features
from nerp.utils.arrays import normalize_rows

CLASSES = (("sofa", "couch", "sofa, a long soft seat"), "ant", ("bee", "drone"))
TEXTS = (*CLASSES[0], "ant", *CLASSES[2])
IMAGE = normalize_rows(np.arange(16, dtype=np.float32))


def create_untrained_model(context, tiny_clip, method):
    backbone = resolve_backbone(context.workspace, tiny_clip, "")
    recipe = get_recipe_type(method).from_published(method, None, {})
    tuner = create_tuner(method, recipe, backbone, 1) if method in TUNERS else None
    return TunedModel(method, recipe, backbone, backbone, tuner)


def encode_classes(context, model, classes):
    return extract_class_features(context, model, classes, None, "a photo.", "before", IMAGE, 1.0)


@pytest.mark.parametrize("method", ["zeroshot", *TUNERS])
def test_tuned_and_zero_shot_features_are_means(fp32_context, tiny_clip, method):
    model = create_untrained_model(fp32_context, tiny_clip, method)
    class_features = encode_classes(fp32_context, model, CLASSES)
    text_features = encode_classes(fp32_context, model, TEXTS)
    for field in ("t", "t0", "zero_shot"):
        means = np.array([group.mean(axis=0) for group in np.split(getattr(text_features, field), [3, 4])])
        np.testing.assert_allclose(getattr(class_features, field), normalize_rows(means), atol=1e-6)


@pytest.mark.parametrize("method", TUNERS)
def test_training_features_match_inference_features(fp32_context, tiny_clip, method):
    model = create_untrained_model(fp32_context, tiny_clip, method)
    tuner = model.tuner
    templates = model.recipe.resolve_templates(None)
    image = torch.from_numpy(IMAGE)[None]
    expected = encode_classes(fp32_context, model, CLASSES).t
    with fp32_context.acquire_model(model.backbone) as clip:
        prompts = tuner.build_prompts(clip, CLASSES, templates, training=True)
        if isinstance(tuner, CoCoOp):
            text = tuner.encode_conditioned_text(clip, image, prompts)[0]
        else:
            text = tuner.encode_text(clip, prompts)
        images = torch.ones(1, 32, 32, 3) if tuner.tunes_vision else image
        tuner.compute_loss(clip, images, torch.tensor([2]), prompts).backward()
    np.testing.assert_allclose(text.detach(), expected, atol=1e-5)
    assert all(tensor.grad.isfinite().all() for tensor in tuner.parameters())
    if tuner.teacher_use != "never":
        teacher = encode_zero_shot_classes(fp32_context, model.frozen_backbone, CLASSES, templates.teacher)
        np.testing.assert_allclose(prompts.teacher_features, teacher, atol=1e-5)


def test_overlong_description_is_rejected(fp32_context, tiny_clip):
    with pytest.raises(NerpError, match=r"wren, very .* longer than the 77 tokens"):
        encode_classes(
            fp32_context,
            create_untrained_model(fp32_context, tiny_clip, "zeroshot"),
            ["ant", ("wren", "wren, " + "very " * 80)],
        )

"""Recipes, the registry, and the tuners' prompts."""

import numpy as np
import pytest

from nerp.backbones.loading.resolve import resolve_backbone
from nerp.errors import NerpError
from nerp.models.tuners.recipe import IDENTITY_TEMPLATES, Templates
from nerp.models.tuners.registry import create_tuner, get_recipe_type
from support import fakes


@pytest.fixture(scope="module")
def backbone(fp32_context, tiny_clip):
    return resolve_backbone(fp32_context.workspace, tiny_clip, "")


def create_default_tuner(method, backbone):
    return create_tuner(method, get_recipe_type(method).from_published(method, None, {}), backbone)


def test_promptsrc_epoch_weights_are_gaussian_around_epoch_15(backbone):
    weights = create_default_tuner("promptsrc", backbone).compute_epoch_weights()
    expected = np.exp(-((np.arange(1, 21) - 15) ** 2) / 2)
    np.testing.assert_allclose(weights, expected / expected.sum(), atol=1e-6)


@pytest.mark.parametrize(
    ("template", "name", "text", "positions"),
    [
        ("a photo of a {}.", "sea lion", "a photo of a sea lion.", [1, 2, 3, 4]),
        ("{} texture.", "dotted", "X X X X dotted texture.", [1, 2, 3, 4]),
        ("X X {} X X.", "sea lion", "X X sea lion X X.", [1, 2, 5, 6]),
        ("{} X X X X.", "cat", "cat X X X X.", [2, 3, 4, 5]),
        (IDENTITY_TEMPLATES.tuned[0], "a centered satellite photo", "X X X X a centered satellite photo", [1, 2, 3, 4]),
    ],
)
def test_context_never_overwrites_class_name(fp32_context, backbone, template, name, text, positions):
    tuner = create_default_tuner("coop", backbone)
    with fp32_context.acquire_model(backbone) as clip:
        prompts = tuner.build_prompts(clip, [name], Templates((template,), ()), training=False)
        assert prompts.tokens.tolist() == clip.tokenize([text]).tolist()
    assert prompts.context_positions.tolist() == [positions]


def test_recipe_applies_dataset_values_then_overrides():
    recipe_type = get_recipe_type("mmrl")
    assert recipe_type.from_published("mmrl", None, {}).space == 512
    assert recipe_type.from_published("mmrl", "eurosat", {}).space == 2048
    assert recipe_type.from_published("mmrl", "eurosat", {"space": "64"}).space == 64


@pytest.mark.parametrize(
    ("overrides", "message"),
    [({"spaec": 1}, "did you mean 'space'"), ({"batch": 0}, "batch"), ({"template": "a"}, "exactly one")],
)
def test_recipe_rejects_invalid_override(overrides, message):
    with pytest.raises(NerpError, match=message):
        get_recipe_type("mmrl").from_published("mmrl", None, overrides)


@pytest.mark.parametrize(("layers", "message"), [([1, 1, 1, 1], "needs a plain CLIP ViT"), (6, "needs 9 blocks")])
def test_tuner_rejects_unsupported_backbone(tmp_path, workspace, layers, message):
    config = fakes.TINY_CONFIG | {"vision_cfg": {"image_size": 32, "layers": layers, "width": 64}}
    backbone = resolve_backbone(workspace, fakes.save_random_clip(tmp_path / "model", config), "")
    with pytest.raises(NerpError, match=message):
        create_default_tuner("maple", backbone)

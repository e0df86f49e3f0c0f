"""Parity of packed prompts with individually encoded prompts."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from nerp.backbones.loading.resolve import resolve_backbone
from nerp.backbones.model import load_clip
from nerp.backbones.nn import packing
from nerp.errors import NerpError
from nerp.models.tuners.recipe import Templates
from nerp.models.tuners.registry import TUNERS, create_tuner, get_recipe_type

NAMES = st.lists(st.lists(st.sampled_from(["sea", "lion", "X", "!"]), min_size=1, max_size=4).map(" ".join), min_size=2)
TEMPLATES = st.sampled_from(["a photo of a {}.", "{}", "{} X X X X.", "X X {} X X."])


@pytest.fixture(scope="module")
def backbone(fp32_context, tiny_clip):
    return resolve_backbone(fp32_context.workspace, tiny_clip, "")


@pytest.fixture(scope="module")
def clip(backbone):
    return load_clip(backbone, torch.device("cpu"), torch.float32)


@pytest.mark.parametrize("method", TUNERS)
@settings(max_examples=6)
@given(
    names=NAMES, template=TEMPLATES, length=st.sampled_from([1, 9, 200]), sequence_count=st.sampled_from([1, 2, 256])
)
def test_class_feature_is_independent_of_other_classes(backbone, clip, method, names, template, length, sequence_count):
    recipe = get_recipe_type(method).from_published(method, None, {})
    tuner = create_tuner(method, recipe, backbone).requires_grad_(False)
    templates = Templates((template,), ("{}",))

    def encode_names(names):
        return tuner.encode_text(clip, tuner.build_prompts(clip, names, templates, training=False))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(packing, "SEQUENCE_TOKENS", length)
        patch.setitem(packing.SEQUENCES_PER_PACK, "cpu", sequence_count)
        packed = encode_names(names)
    torch.testing.assert_close(packed, torch.cat([encode_names([name]) for name in names]), rtol=0, atol=1e-5)


def test_maximum_length_prompt_is_not_truncated(clip):
    cat, dog = clip.encode_classes(["a " * 74 + "cat", "a " * 74 + "dog"], ["{}"])
    assert not torch.allclose(cat, dog, atol=1e-4)


def test_overlong_prompt_is_rejected(clip):
    with pytest.raises(NerpError, match=r"'b b b .* longer than the 77 tokens"):
        clip.encode_classes(["cat", "b " * 75 + "dog"], ["{}"])

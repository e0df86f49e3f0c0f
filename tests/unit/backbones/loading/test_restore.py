import json
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants

from nerp.backbones.loading.resolve import resolve_backbone
from nerp.backbones.loading.restore import infer_legacy_network, restore_backbone, restore_finetuned, serialize_network
from nerp.backbones.model import load_clip
from nerp.errors import NerpError
from support import fakes, tags


@pytest.fixture
def weight_files(tmp_path, monkeypatch):
    return tags.register_tags(tmp_path, monkeypatch)


def test_network_is_restored_for_moved_weights_file(workspace):
    original = resolve_backbone(workspace, fakes.save_random_siglip(Path("siglip")), "")
    network = json.loads(json.dumps(serialize_network(original)))
    pixels = torch.ones(1, 32, 32, 3)
    expected = load_clip(original, torch.device("cpu"), torch.float32, text=False).vision(pixels)
    shutil.move(original.weights, "moved.safetensors")
    shutil.rmtree("siglip")

    restored = restore_backbone(workspace, original.name, "moved.safetensors", original.digest, network)
    assert (restored.key, restored.preprocess) == (original.key, original.preprocess)
    assert torch.equal(load_clip(restored, torch.device("cpu"), torch.float32, text=False).vision(pixels), expected)

    with pytest.raises(NerpError, match=r"other weights than .*moved"):
        restore_backbone(workspace, original.name, "moved.safetensors", "another digest", network)
    for edited_network in (network | {"preprocess_cfg": {}}, {"model_cfg": 3}):
        with pytest.raises(NerpError, match="was edited"):
            restore_backbone(workspace, original.name, "moved.safetensors", original.digest, edited_network)


def test_finetuned_weights_use_stored_network_or_frozen_one(workspace, weight_files):
    frozen = resolve_backbone(workspace, "tiny", "plain")
    tuned = resolve_backbone(workspace, "tiny", "quick")
    assert restore_finetuned(workspace, frozen, tuned.weights, tuned.digest, serialize_network(tuned)).key == tuned.key
    restored = restore_finetuned(workspace, frozen, tuned.weights, tuned.digest, None)
    assert (restored.config, restored.preprocess) == (frozen.config, frozen.preprocess)


@pytest.mark.parametrize(("pretrained", "expected_tag"), [("quick", "quick"), ("/missing.safetensors", "plain")])
def test_legacy_network_matches_release_0_2_0(workspace, weight_files, pretrained, expected_tag):
    expected = resolve_backbone(workspace, "tiny", expected_tag)
    digest = resolve_backbone(workspace, "tiny", "quick").digest
    weights_path = shutil.copy(weight_files["quick"], "copy.safetensors")
    shutil.rmtree(constants.HF_HUB_CACHE)
    restored = restore_backbone(workspace, "tiny", weights_path, digest, infer_legacy_network("tiny", pretrained))
    assert (restored.config, restored.preprocess) == (expected.config, expected.preprocess)

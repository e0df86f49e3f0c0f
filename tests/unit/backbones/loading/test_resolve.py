"""Weights resolve to the activation and preprocessing that they were trained with, regardless of their path."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from nerp.backbones.loading.pretrained_tags import compute_checksum
from nerp.backbones.loading.resolve import replace_weights, resolve_backbone
from nerp.backbones.model import load_clip
from nerp.config.options import SIGLIP_2_BACKBONE
from nerp.images.decode import Preprocess
from support import fakes, tags

GRAY = (0.5, 0.5, 0.5)


@pytest.fixture
def weight_files(tmp_path, monkeypatch):
    return tags.register_tags(tmp_path, monkeypatch)


def encode_test_image(backbone):
    return load_clip(backbone, torch.device("cpu"), torch.float32, text=False).vision(torch.ones(1, 32, 32, 3))


@pytest.mark.parametrize("name", ["tiny", "tiny-quickgelu"])
@pytest.mark.parametrize(("tag", "is_quick"), [("quick", True), ("plain", False)])
def test_copied_weights_resolve_to_their_tag(workspace, weight_files, name, tag, is_quick):
    backbone = resolve_backbone(workspace, name, shutil.copy(weight_files[tag], "copy.safetensors"))
    assert backbone.config.get("quick_gelu", False) == is_quick
    assert backbone.preprocess.mean == (GRAY if is_quick else Preprocess.mean)
    assert backbone.key == resolve_backbone(workspace, "tiny", tag).key


def test_tag_is_identified_in_fp16_training_checkpoint(workspace, weight_files):
    state_dict = {f"module.{name}": tensor.half() for name, tensor in load_file(weight_files["quick"]).items()}
    torch.save({"epoch": 3, "state_dict": state_dict}, "checkpoint.pt")
    backbone = replace_weights(workspace, resolve_backbone(workspace, "tiny", "plain"), Path("checkpoint.pt"))
    assert backbone.config["quick_gelu"]
    assert backbone.preprocess.mean == GRAY


def test_unidentified_weights_use_named_config_and_log(workspace, weight_files, caplog):
    state_dict = load_file(weight_files["quick"])
    state_dict["visual.proj"][0, 0] += 0.01
    save_file(state_dict, "tuned.safetensors")
    caplog.set_level("INFO", "nerp")
    backbone = resolve_backbone(workspace, "tiny", "tuned.safetensors")
    assert not backbone.config.get("quick_gelu")
    assert backbone.preprocess.mean == Preprocess.mean
    assert "assuming the activation (gelu) and preprocessing of tiny" in caplog.text


def test_adjacent_open_clip_config_sets_preprocessing(workspace, tiny_clip):
    fakes.save_random_clip(Path("other"), seed=1)
    config = {"model_cfg": fakes.TINY_CONFIG, "preprocess_cfg": {"mean": GRAY}}
    Path("other/open_clip_config.json").write_text(json.dumps(config))
    assert resolve_backbone(workspace, tiny_clip, "other/open_clip_model.safetensors").preprocess.mean == GRAY


@pytest.mark.parametrize("name", ["ViT-B-16-SigLIP", SIGLIP_2_BACKBONE])
def test_weights_file_uses_preprocessing_common_to_all_tags(workspace, name):
    Path("custom.safetensors").write_bytes(b"weights")
    backbone = resolve_backbone(workspace, name, "custom.safetensors")
    assert backbone.preprocess == Preprocess((224, 224), GRAY, GRAY, resize_mode="squash")


@pytest.mark.parametrize("link_name", ["link.safetensors", "link", "link.ckpt"])
def test_symlink_into_hub_cache_loads(workspace, weight_files, link_name):
    Path(link_name).symlink_to(weight_files["quick"])
    expected = encode_test_image(resolve_backbone(workspace, "tiny", "quick"))
    for path in (link_name, str(weight_files["quick"])):
        assert torch.equal(encode_test_image(resolve_backbone(workspace, "tiny", path)), expected)


def test_checksum_reads_file_without_suffix(weight_files):
    assert compute_checksum(weight_files["quick"].resolve()) == compute_checksum(weight_files["quick"])

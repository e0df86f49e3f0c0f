"""Backbones and checkpoints from a mock of the Hugging Face Hub."""

import shutil
from pathlib import Path

import pytest
import transformers
from huggingface_hub import constants

import nerp
from nerp.backbones.loading.resolve import resolve_backbone
from nerp.errors import NerpError
from nerp.models.tuners.checkpoints import read_checkpoint
from nerp.store.workspace import Workspace
from support import fakes
from support.backbones import assert_matches_transformers, create_transformers_clip, resolve_finetuned
from support.mock_hub import serve_mock_hub


@pytest.fixture
def mock_hub(tmp_path, monkeypatch):
    with serve_mock_hub(tmp_path, monkeypatch) as hub:
        yield hub


def test_hub_model_downloads_once(workspace, mock_hub, tmp_path):
    model = create_transformers_clip()
    model.save_pretrained("hub/org/clip", max_shard_size="6MB")
    Path("hub/org/clip/pytorch_model.bin").write_text("duplicate weights")
    backbone = resolve_backbone(workspace, "org/clip", "openai")
    assert_matches_transformers(backbone, model)
    assert not any("pytorch_model.bin" in request for request in mock_hub.requests)

    mock_hub.requests.clear()
    cached_backbone = resolve_backbone(Workspace(tmp_path / "second-workspace"), "hf-hub:org/clip", "openai")
    assert (cached_backbone.name, cached_backbone.key) == (backbone.name, backbone.key)
    for name in ("org/clip", "hf-hub:org/clip"):
        assert resolve_finetuned(workspace, name, "org/clip").key == backbone.key
    assert mock_hub.requests == []


def test_cache_without_tree_listing_works_offline(workspace, mock_hub, monkeypatch):
    model = create_transformers_clip()
    model.save_pretrained("hub/org/clip")
    weights_path = read_checkpoint("org/clip", dataset="", seed=0).path  # a symlink to a file without a suffix
    shutil.rmtree(mock_hub.cache / "models--org--clip/trees")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert resolve_backbone(workspace, "org/clip", "").weights == str(weights_path)
    assert_matches_transformers(resolve_backbone(workspace, "org/clip", str(weights_path)), model)


def test_open_clip_format_takes_precedence(workspace, mock_hub):
    create_transformers_clip().save_pretrained("hub/org/both")
    fakes.save_random_clip(Path("hub/org/both"))
    expected_key = resolve_backbone(workspace, fakes.save_random_clip(Path("open")), "").key
    for name in ("org/both", "hub/org/both"):
        assert resolve_backbone(workspace, name, "").key == expected_key


def test_unsupported_model_is_rejected_before_weights_download(workspace, mock_hub):
    vision_config = create_transformers_clip().config.vision_config
    transformers.CLIPVisionModel(vision_config).save_pretrained("hub/org/vision")
    with pytest.raises(NerpError, match="org/vision: its model_type is 'clip_vision_model'"):
        resolve_backbone(workspace, "org/vision", "")
    assert not any("safetensors" in request for request in mock_hub.requests)


def test_missing_repository_is_rejected(workspace, mock_hub):
    with pytest.raises(NerpError, match="neither a local path nor an accessible model on the hub"):
        resolve_backbone(workspace, "org/missing", "")


def test_open_clip_names_and_mistyped_paths_send_no_request(workspace, mock_hub):
    create_transformers_clip().save_pretrained("clip")
    shutil.copytree("clip", "RN50")
    expected_errors = {
        "ViT-B/16": "nor a tag of ViT-B-16",
        "RN50": "nor a tag of RN50",
        "ViT-B/17": "did you mean",
        "./out/missing": "not a directory",
        "clip/missing": "not a directory",
        ".": "contains neither",
    }
    for name, message in expected_errors.items():
        with pytest.raises(NerpError, match=message):
            resolve_backbone(workspace, name, "x")
    for name in ("./out/missing", "clip/missing", "out/missing.pt", "local-dir:out/missing"):
        with pytest.raises(NerpError, match="does not exist"):
            read_checkpoint(name, dataset="", seed=0)
    assert mock_hub.requests == []


@pytest.mark.parametrize(
    "options",
    [
        {"backbone": "./clip", "tuner": "coop", "epochs": 1},
        {"backbone": "clip", "checkpoint": "hub/org/tuned"},
        {"backbone": "org/clip", "checkpoint": "org/tuned"},
    ],
)
def test_fitted_model_predicts_from_other_working_directory(fit, mock_hub, animals, monkeypatch, options):
    model = create_transformers_clip()
    model.save_pretrained("clip")
    model.save_pretrained("hub/org/clip")
    create_transformers_clip(seed=1).save_pretrained("hub/org/tuned", max_shard_size="6MB")
    fit(train=animals / "train", corrector="none", **options)
    expected = nerp.Classifier.load("model").predict(animals / "test")
    assert all(prediction.label for prediction in expected)

    shutil.rmtree(mock_hub.cache, ignore_errors=True)  # as on another machine
    monkeypatch.chdir(animals)
    assert nerp.Classifier.load("../model").predict(animals / "test") == expected

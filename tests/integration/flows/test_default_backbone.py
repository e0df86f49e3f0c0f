import json
from pathlib import Path

import numpy as np
import open_clip
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

import nerp
from nerp.config import options
from support import fakes


@pytest.fixture
def siglip(tmp_path, monkeypatch):
    """A tiny model that replaces the default backbone of `fit`."""
    monkeypatch.setattr(options, "SIGLIP_2_BACKBONE", fakes.save_random_siglip(tmp_path / "siglip"))
    return options.SIGLIP_2_BACKBONE


@torch.no_grad()
def predict_with_open_clip(backbone, paths, state_dict=None):
    """Return the class probabilities of `paths` with the template "a {}", [N, C]."""
    model, _, preprocess = open_clip.create_model_and_transforms(backbone)
    if state_dict:
        model.load_state_dict(state_dict)
    model.eval()
    images = torch.stack([preprocess(Image.open(path)) for path in paths])
    tokens = open_clip.get_tokenizer(backbone)([f"a {name}" for name in fakes.CLASSES])
    similarities = model.encode_image(images, normalize=True) @ model.encode_text(tokens, normalize=True).T
    return (model.logit_scale.exp() * similarities).softmax(dim=1).numpy()


def test_default_model_predicts_without_tokenizer(fit, siglip, animals):
    paths = sorted(animals.glob("test/*/*"))
    expected = predict_with_open_clip(siglip, paths)
    fit(backbone=None, train=animals / "train", template="a {}", corrector="none")
    assert json.loads(Path("model/model.json").read_text())["weights"]["backbone"] == siglip
    Path("siglip/tokenizer.json").unlink()
    classifier = nerp.Classifier.load("model", precision="fp32")
    np.testing.assert_allclose(classifier.predict_proba(paths), expected, atol=1e-4)


def test_refresh_uses_backbone_of_fit(fit, refresh, siglip):
    Path("classes.txt").write_text("ant\nbee\ncat")
    fit(backbone=None, classes="classes.txt", corrector="nerp")
    Path("classes.txt").write_text("ant\nbee\ncat\ndog")
    assert {change.graph.model for change in refresh() if "dog" in change.graph.classes} == {siglip}


def test_finetuned_siglip_matches_open_clip(fit, siglip, animals):
    paths = sorted(animals.glob("test/*/*"))
    state_dict = {name: tensor * 1.1 for name, tensor in load_file("siglip/open_clip_model.safetensors").items()}
    save_file(state_dict, "tuned.safetensors")
    expected = predict_with_open_clip(siglip, paths, state_dict)
    assert not np.allclose(expected, predict_with_open_clip(siglip, paths), atol=1e-3)

    for corrector in ("none", "blend"):
        fit(
            corrector,
            backbone=siglip,
            train=animals / "train",
            checkpoint="tuned.safetensors",
            template="a {}",
            corrector=corrector,
        )
    uncorrected = nerp.Classifier.load("none", precision="fp32")
    np.testing.assert_allclose(uncorrected.predict_proba(paths), expected, atol=1e-4)
    blended = nerp.Classifier.load("blend", precision="fp32")
    assert blended.saved.card.tuner == "finetuned"
    expected_labels = [fakes.CLASSES[index] for index in expected.argmax(axis=1)]
    assert [prediction.original_label for prediction in blended.predict(paths)] == expected_labels

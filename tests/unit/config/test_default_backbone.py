from pathlib import Path

import pytest

from nerp.config.options import ClusterOptions, FitOptions, RunOptions

SIGLIP_2 = ("ViT-B-16-SigLIP2", "webli")
CLIP = ("ViT-B-16-quickgelu", "openai")


def load_backbone(options_class, **overrides):
    options = options_class.load(**overrides)
    return options.backbone, options.pretrained


@pytest.mark.parametrize("source", ["flags", "environment", "file"])
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, SIGLIP_2),
        ({"tuner": "zeroshot", "corrector": "nerp", "template": "ensemble", "precision": "fp32"}, SIGLIP_2),
        ({"pretrained": "webli"}, SIGLIP_2),
        ({"backbone": "ViT-B-16-SigLIP2", "tau": 0, "delta": 1}, SIGLIP_2),
        ({"backbone": "ViT-B-16-SigLIP2", "pretrained": "own.pt"}, ("ViT-B-16-SigLIP2", "own.pt")),
        ({"backbone": "ViT-B-16-quickgelu"}, CLIP),
        ({"backbone": "ViT-B-32"}, ("ViT-B-32", "openai")),
        ({"pretrained": "openai"}, CLIP),
        ({"pretrained": "laion2b_s34b_b88k"}, ("ViT-B-16-quickgelu", "laion2b_s34b_b88k")),
        ({"tuner": "coop"}, CLIP),
        ({"checkpoint": "tuned.pt"}, CLIP),
        ({"tau": 0, "delta": 0}, CLIP),
        ({"precision": "int8"}, SIGLIP_2),
    ],
)
def test_fit_defaults_to_siglip_2_unless_clip_is_required(monkeypatch, source, settings, expected):
    if source == "file":
        Path("nerp.toml").write_text("".join(f"{name} = {value!r}\n" for name, value in settings.items()))
    if source == "environment":
        for name, value in settings.items():
            monkeypatch.setenv(f"NERP_{name.upper()}", str(value))
    assert load_backbone(FitOptions, **settings if source == "flags" else {}) == expected


def test_only_fitted_dataset_thresholds_require_clip():
    Path("nerp.toml").write_text("[datasets.birds]\ntau = 0\ndelta = 1")
    assert [load_backbone(FitOptions, train=name) for name in ("birds", "cars")] == [CLIP, SIGLIP_2]


@pytest.mark.parametrize("options_class", [RunOptions, ClusterOptions])
def test_other_commands_default_to_clip_and_infer_siglip_tag(options_class):
    assert [load_backbone(options_class), load_backbone(options_class, backbone="ViT-B-16-SigLIP2")] == [CLIP, SIGLIP_2]

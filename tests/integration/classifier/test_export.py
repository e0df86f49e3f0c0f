"""Compare exported models with `predict`. Tracing takes seconds per block, so the tests prefer shallow towers."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

import nerp
from nerp.backbones.onnx.engine import import_onnx_runtime
from nerp.classifier.export import model as export_module
from nerp.classifier.export.model import export_model
from nerp.cli.export import app
from nerp.config.options import EncoderOptions
from nerp.errors import NerpError
from nerp.images.decode import decode_image
from support import fakes
from support.docs import read_code_blocks
from support.system import PROJECT

SAMPLES = PROJECT / "tests/samples"
SHALLOW_CONFIG = fakes.TINY_CONFIG | {"vision_cfg": fakes.TINY_CONFIG["vision_cfg"] | {"layers": 2}}
RESNET_CONFIG = fakes.TINY_CONFIG | {"vision_cfg": {"image_size": 32, "layers": [1, 1, 1, 1], "width": 8}}


@pytest.fixture
def fit_inputs(animals):
    """Return the options of `fit` for six classes, three of them labelled, and a pool."""
    for name in fakes.CLASSES[:3]:
        shutil.copytree(animals / "train" / name, Path("labelled", name))
    fakes.create_class_directories(Path("pool"), fakes.CLASSES, 12)
    Path("classes.txt").write_text("\n".join(fakes.CLASSES))
    return {"train": "labelled", "classes": "classes.txt", "pool": "pool"}


def assert_export_matches_predict(directory, images, tolerance=1e-3, precision="fp32", **settings):
    export_model(Path(directory), Path("model.onnx"), EncoderOptions(precision=precision), **settings)
    classifier = nerp.Classifier.load(directory, precision=precision, **settings)
    expected, preprocess = classifier.predict(images), classifier.extractor.model.backbone.preprocess
    session = import_onnx_runtime().InferenceSession("model.onnx")
    labels = json.loads(session.get_modelmeta().custom_metadata_map["labels"])
    pixels = np.stack([decode_image(row.path, preprocess) for row in expected])
    label, probabilities, unknown = session.run(["label", "probabilities", "unknown"], {"pixels": pixels})
    assert [labels[index] for index in label] == [row.label for row in expected]
    assert unknown.tolist() == [row.unknown for row in expected]
    np.testing.assert_allclose(probabilities, classifier.predict_proba(images), atol=tolerance)
    return expected


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["clip", "siglip"])
def test_documented_example_matches_predict_without_nerp(fit, fit_inputs, animals, tmp_path, architecture):
    directory = tmp_path / "backbone"
    fit(
        **fit_inputs,
        backbone=fakes.save_random_clip(directory, SHALLOW_CONFIG)
        if architecture == "clip"
        else fakes.save_random_siglip(directory),
    )
    fakes.draw_image(animals / "test/outlier.png", 99)
    expected = assert_export_matches_predict("model", animals / "test", unknown_rate=0.3)
    assert {row.unknown for row in expected} == {False, True}
    assert len({row.label for row in expected}) > 2
    onnx.checker.check_model("model.onnx", full_check=True)
    assert not re.search(f"{re.escape(str(PROJECT))}|site-packages".encode(), Path("model.onnx").read_bytes())

    row = nerp.Classifier.load("model", precision="fp32", unknown_rate=0.3).predict(
        fakes.draw_image(Path("wren.jpg"), 2, (75, 50))
    )[0]
    example = read_code_blocks("guides/export-a-classifier.md", "python")[0]
    script = f"import sys; sys.modules.update(nerp=None, torch=None, onnx=None)\n{example}"
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    label, score, unknown = process.stdout.split()
    assert (label, float(score), unknown) == (row.label, pytest.approx(row.score, abs=0.02), str(row.unknown))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tuner", "corrector"), [("mmrl", "pool"), ("maple", "blend"), ("mma", "nerp"), ("finetuned", "blend")]
)
def test_tuned_image_tower_matches_predict(fit, fit_inputs, animals, tmp_path, tuner, corrector):
    fakes.save_random_clip(tmp_path / "tuned", seed=1)
    settings = {"checkpoint": "tuned/open_clip_model.safetensors"} if tuner == "finetuned" else {"epochs": 1}
    fit(**fit_inputs, tuner=tuner, corrector=corrector, **settings)
    assert_export_matches_predict("model", animals / "test")


@pytest.mark.slow
@pytest.mark.parametrize(("config", "precision"), [(RESNET_CONFIG, "fp32"), (SHALLOW_CONFIG, "int8")])
def test_resnet_and_int8_towers_match_predict(fit, fit_inputs, animals, tmp_path, monkeypatch, config, precision):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    fit(**fit_inputs, backbone=fakes.save_random_clip(tmp_path / "backbone", config))
    assert_export_matches_predict("model", animals / "test", tolerance=0.02, precision=precision)


@pytest.mark.slow
@pytest.mark.parametrize("sample", ["model-1", "models-0.2.0/nerp", "models-0.2.0/pool"])
def test_released_model_directory_matches_predict(animals, tmp_path, sample):
    assert_export_matches_predict(SAMPLES / sample, animals / "test", backbone=fakes.save_fixed_clip(tmp_path / "clip"))


def test_failed_export_preserves_existing_file(tmp_path, monkeypatch):
    backbone, out = fakes.save_fixed_clip(tmp_path / "clip"), Path("model.onnx")
    out.write_text("existing")
    with pytest.raises(NerpError, match="A cocoop model cannot be exported"):
        export_model(SAMPLES / "models-0.2.0/blend", out, EncoderOptions(), backbone=backbone)
    with pytest.raises(NerpError, match="must be fp32 or int8 for export, got bf16"):
        export_model(SAMPLES / "models-0.2.0/none", out, EncoderOptions(precision="bf16"), backbone=backbone)
    assert "must be a .onnx file" in str(CliRunner().invoke(app, ["model", "--out", "model.json"]).exception)

    def encode_mean_colour(pixels):
        return pixels.float().mean((1, 2)).repeat(1, 6)[:, :16]

    monkeypatch.setattr(export_module, "_load_tower", lambda *_: encode_mean_colour)
    monkeypatch.setattr("nerp.correctors.identity.Uncorrected.predict", lambda _, output: np.unique(output.logits))
    with pytest.raises(NerpError, match=r"with zeroshot and none cannot be exported: .*unique"):
        export_model(SAMPLES / "models-0.2.0/none", out, EncoderOptions(), backbone=backbone)
    assert out.read_text() == "existing"

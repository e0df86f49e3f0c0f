"""Commands that must run without importing torch, which takes longer than their work."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from nerp.classifier.classifier import Classifier
from support import fakes

REPORT_TORCH_SCRIPT = """
import sys
from nerp.cli import main
try:
    main()
finally:
    print("torch" in sys.modules, file=sys.stderr)
"""


def run_command(*arguments):
    """Run `nerp` with `arguments`, and return its standard output and whether it imported torch."""
    process = subprocess.run([sys.executable, "-c", REPORT_TORCH_SCRIPT, *arguments], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout, {"True": True, "False": False}[process.stderr.splitlines()[-1]]


def test_small_predict_uses_converted_tower(fit, animals, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    fit(train=animals / "train", backbone=fakes.save_random_siglip(tmp_path / "siglip"))
    Path("corrupt.jpg").write_text("no image")
    files = [Path("corrupt.jpg"), *sorted(animals.glob("test/*/test0.png"))]
    monkeypatch.setattr("nerp.backbones.model.MIN_PARAMETERS_FOR_ONNX", 0)
    expected = Classifier.load("model", precision="fp32").predict(files)  # which converts the tower
    assert expected[0].error
    assert len({prediction.label for prediction in expected[1:]}) > 2

    for arguments in ([animals / "test"], files * 2, [*files, "--precision", "bf16"]):
        _, imported_torch = run_command("predict", "model", *arguments)
        assert imported_torch, arguments

    shutil.rmtree(tmp_path / "siglip")  # the converted tower replaces the weights
    output, imported_torch = run_command("predict", "model", *files, "--format", "jsonl")
    assert not imported_torch
    for row, prediction in zip(map(json.loads, output.splitlines()), expected, strict=True):
        assert row == pytest.approx({name: getattr(prediction, name) for name in row}, abs=1e-2)


def test_commands_on_cached_features_need_no_torch_or_server(fit, animals, tiny_clip):
    first = fit(train=animals / "train", pool=animals / "test")
    (animals / "train/ant/train0.png").rename(animals / "train/bee/mislabelled.png")
    data = ["--train", animals / "train", "--pool", animals / "test"]
    for arguments in (
        ["review", "model", *data, "--out", "review.csv"],
        ["fit", *data, "--backbone", tiny_clip, "--shots", "4", "--out", "second"],
        ["evaluate", "second", animals / "test"],
        ["predict", "second", animals / "test"],
    ):
        _, imported_torch = run_command(*arguments, "--precision", "fp32")
        assert not imported_torch, arguments
    assert Classifier.load("second").saved.card.summary != tuple(first.notes[:-1])
    assert not Path("nerp-work/cache/prefect").exists()
    assert "everything was cached" in fit("third", train=animals / "train", pool=animals / "test").notes[-1]


@pytest.mark.parametrize("tuner", ["cocoop", "maple"])
def test_card_has_no_image_tower_if_frozen_features_are_insufficient(fit, animals, tuner):
    fit(train=animals / "train", tuner=tuner, epochs=1)
    assert json.loads(Path("model/model.json").read_text())["image_tower"] == ""

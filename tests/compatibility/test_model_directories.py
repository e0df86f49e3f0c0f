"""Model directories that earlier releases wrote."""

import json
from pathlib import Path

import pytest

import nerp
from nerp.classifier.serialization import read_model, write_model
from support import fakes
from support.system import PROJECT

SAMPLES = PROJECT / "tests/samples"


def test_format_1_sample_predictions(tmp_path):
    sample = SAMPLES / "model-1"
    backbone = fakes.save_fixed_clip(tmp_path / "clip")
    predictions = nerp.Classifier.load(sample, backbone=backbone, precision="fp32").predict(
        fakes.create_directory_dataset(tmp_path / "animals") / "test"
    )
    expected = json.loads(sample.with_suffix(".json").read_text())
    assert [[row.label, row.original_label] for row in predictions] == expected


@pytest.mark.parametrize("corrector", ["none", "nerp", "blend", "pool"])
def test_release_0_2_0_sample_predictions(tmp_path, corrector):
    samples, backbone = SAMPLES / "models-0.2.0", fakes.save_fixed_clip(tmp_path / "clip")
    predictions = nerp.Classifier.load(samples / corrector, backbone=backbone, precision="fp32").predict(
        fakes.create_directory_dataset(tmp_path / "animals") / "test"
    )
    expected = json.loads((samples / "predictions.json").read_text())[corrector]
    assert [[row.label, row.original_label] for row in predictions] == [row[:2] for row in expected]
    for row, (label, original, score) in zip(predictions, expected, strict=True):
        flipped = corrector == "nerp" and label != original  # a flip swaps the two classes' probabilities
        assert row.score > score if flipped else row.score == pytest.approx(score, abs=1e-3)
        assert (row.unknown, row.unknown_score) == (False, None)


@pytest.mark.parametrize("name", ["none", "nerp", "blend", "pool", "pool-maple"])
def test_format_2_round_trip_is_byte_identical(name):
    sample = SAMPLES / "models-0.3.0" / name
    write_model(Path("copy"), read_model(sample))
    expected = {path.name: path.read_bytes() for path in sample.iterdir()}
    assert {path.name: path.read_bytes() for path in Path("copy").iterdir()} == expected

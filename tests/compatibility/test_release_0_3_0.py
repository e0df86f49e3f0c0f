"""`samples/*-0.3.0` were written by commit 326c913 on the tiny CLIP. They are never regenerated."""

import json
import shutil
from pathlib import Path

import pytest

from nerp import Classifier
from nerp.store import database
from nerp.store.workspace import Workspace
from support import fakes
from support.system import PROJECT, query_rows

SAMPLES = PROJECT / "tests/samples"
EXPECTED_PREDICTIONS = json.loads((SAMPLES / "models-0.3.0/predictions.json").read_text())


@pytest.fixture(scope="module")
def sample_backbone(tmp_path_factory):
    return fakes.save_fixed_clip(tmp_path_factory.mktemp("clip"))


@pytest.fixture
def sample_workspace():
    workspace = Workspace(shutil.copytree(SAMPLES / "workspace-0.3.0", Path("nerp-work")))
    database.refresh_snapshot(workspace)
    return workspace


@pytest.mark.parametrize("name", EXPECTED_PREDICTIONS)
def test_model_directory_predicts_stored_labels(name, sample_backbone):
    classifier = Classifier.load(SAMPLES / "models-0.3.0" / name, backbone=sample_backbone, precision="fp32")
    predictions = classifier.predict(SAMPLES / "images-0.3.0/test")
    actual = [[row.label, row.original_label, row.score, row.unknown, row.unknown_score] for row in predictions]
    assert actual == [pytest.approx(row, abs=0.01) for row in EXPECTED_PREDICTIONS[name]]


def test_repeated_run_reuses_features_and_tuned_model(run, sample_workspace, sample_backbone):
    columns, uncorrected = "corrector, evidence, base, novel, accuracy", "corrector IN ('none', 'blend')"
    expected = query_rows(sample_workspace.root, f"SELECT {columns} FROM results WHERE {uncorrected} ORDER BY ALL")
    dataset = shutil.copytree(SAMPLES / "images-0.3.0", Path("animals"))
    result = run(dataset, backbone=sample_backbone, tuner="coop", epochs=2)
    assert result.model_work == {}
    assert len(expected) == 3
    assert result.rows(columns, "results", uncorrected) == expected


def test_stored_evaluation_is_readable(sample_workspace):
    assert query_rows(sample_workspace.root, "SELECT corrector, images FROM evaluations") == [("pool", 24)]

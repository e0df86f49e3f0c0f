"""`nerp fit`, `nerp predict` and `nerp evaluate` as subprocesses."""

import csv
import io
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq

from support.system import run_nerp


def test_predict_writes_csv_without_prefect(fit, animals, monkeypatch):
    Path("classes.txt").write_text("=1+1\n@cmd\n")
    fit(classes="classes.txt")
    Path("animals/test/ant/test1.png").write_text("no image")
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    result = run_nerp("predict", "model", "animals/test/ant")
    assert "prefect" not in result.stderr
    assert "1 of 4 images cannot be read" in result.stderr
    table = list(csv.DictReader(result.stdout.splitlines()))
    assert list(table[0])[:4] == ["path", "label", "score", "original_label"]
    assert [row["label"] in ("'=1+1", "'@cmd") for row in table] == [True, False, True, True]


def test_fit_then_predict_streams_parquet(animals, tiny_clip):
    result = run_nerp(
        "fit", "--out", "model", "--backbone", tiny_clip, "--train", animals / "train", "--pool", animals / "test"
    )
    assert "Fitted the pool head on 36 labelled and 24 unlabelled" in result.stdout, result.stderr
    predict = [sys.executable, "-m", "nerp.cli", "predict", "model", "animals/test", "--format", "parquet"]
    assert len(pq.read_table(io.BytesIO(subprocess.run(predict, capture_output=True, check=True).stdout))) == 24


def test_evaluate_prints_json_without_prefect(fit, animals):
    fit(train=[animals])
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    result = run_nerp("evaluate", "model", animals, "--format", "json", env=environment)
    assert json.loads(result.stdout)["images"] == 24
    imported = re.findall(r"\| +(\w+)", result.stderr)
    assert "typer" in imported
    assert "prefect" not in imported

import json
import re
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from nerp.classifier.classifier import Classifier
from nerp.cli.commands import app
from nerp.errors import NerpError
from support.system import query_rows


def invoke_cli(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def test_evaluation_is_printed_recorded_and_reported(fit, animals):
    fit(train=[animals])
    shutil.copy(min((animals / "train/ant").iterdir()), animals / "test/ant/seen.png")
    shutil.move(animals / "test/bee/test0.png", animals / "test/ant/a bee.png")
    (animals / "test/ant/empty.png").touch()
    files = [path for path in animals.glob("test/*/*") if path.stem not in ("seen", "empty")]
    predictions = Classifier.load("model", precision="fp32").predict(files)
    is_correct = [row.label == path.parent.name for row, path in zip(predictions, files, strict=True)]
    arguments = ("evaluate", "model", animals, "--precision", "fp32")

    output = invoke_cli(*arguments, "--format", "json")
    result = json.loads(output.stdout)
    assert result["accuracy"] == pytest.approx(100 * sum(is_correct) / len(is_correct))
    assert [result[name] for name in ("images", "fitted_on", "unreadable", "split")] == [24, 1, 1, "test"]
    assert sum(row["images"] for row in result["confusions"]) == is_correct.count(False) > 0
    assert "Unreadable images skipped: 1." in output.stderr

    text = invoke_cli(*arguments).stdout
    assert "Scored 24 images of the test split" in text
    assert re.search(rf"accuracy +{result['accuracy']:.2f} +95% interval", text)
    recorded = query_rows(
        "nerp-work", "SELECT accuracy, work FROM evaluations JOIN runs USING (run_id) ORDER BY finished_at"
    )
    assert [row[0] for row in recorded] == [result["accuracy"]] * 2
    assert recorded[1][1] == "{}"  # nothing was encoded twice
    assert Path(invoke_cli("report").stdout.strip()).read_text().count("<img") == is_correct.count(False)
    confusions = invoke_cli("report", "--run", result["run_id"], "--table", "confusions").stdout
    assert confusions.startswith("| true\\_label |")
    with pytest.raises(NerpError, match="has no table gains"):
        invoke_cli("report", "--table", "gains")


def test_rejected_evaluation_creates_no_workspace(animals):
    with pytest.raises(NerpError, match="missing does not exist"):
        invoke_cli("evaluate", "missing", animals)
    with pytest.raises(NerpError, match="inside the data"):
        invoke_cli("evaluate", animals, animals, "--workspace", animals / "work")
    assert not (animals / "work").exists()

"""Image selection and recorded tables of an evaluation, with mock predictions."""

import shutil
from pathlib import Path

import pytest

from nerp.classifier.evaluation_set import open_evaluation_set
from nerp.errors import NerpError
from nerp.evaluation.summary import load_run_report
from nerp.report.evaluation_summary import format_headline, list_notices
from nerp.report.recorded_run import RecordedRun
from nerp.store.file_digests import hash_files
from support import fakes
from support.synthetic_runs import SyntheticRun, record_evaluation

LABELS = ("sea lake", "ant", "bee")


def evaluate_mock_model(workspace, data_path, predict_label=lambda path: "ant", **options):
    return RecordedRun(workspace, record_evaluation(workspace, data_path, LABELS, predict_label, **options)).get_rows(
        "results"
    )[0]


def test_images_are_scored_or_excluded_with_reason(workspace):
    fakes.create_class_directories(Path("data"), ["Sea_Lake", "ant", "yak"], 4)
    shutil.copy("data/ant/data0.png", "copy.png")
    Path("data/ant/data1.png").rename("data/ant/broken.png")
    for name in ("yak", "Sea_Lake"):
        Path(f"data/{name}/data0.png").rename(f"data/{name}/outlier.png")
    fitted_on = hash_files(workspace, ["copy.png"])

    row = evaluate_mock_model(
        workspace,
        "data",
        lambda path: {"broken": None, "outlier": "sea lake"}.get(path.stem, "ant"),
        fitted_on=fitted_on,
    )
    counts = {"images": 6, "fitted_on": 1, "unreadable": 1, "unlisted": 4, "unlisted_unknown": 25, "top_k": 2}
    metrics = {"accuracy": 50, "balanced_accuracy": 62.5, "original_accuracy": 400 / 6, "top_k_accuracy": 100}
    expected = counts | metrics | {"unknown": 100 / 6, "calibration_error": 25}
    assert {name: row[name] for name in expected} == pytest.approx(expected)
    assert list(list_notices(row)) == [
        "Images excluded because the model was fitted on them with their labels: 1.",
        "Images excluded because the model does not have their class: 4, of 'yak'. It flags 25% of them as unknown.",
        "Unreadable images skipped: 1.",
    ]
    run = RecordedRun(workspace)
    assert [tuple(row.values()) for row in run.get_rows("classes")] == [
        ("sea lake", 4, 1, 100, 25),
        ("ant", 2, 5, 40, 100),
    ]
    assert run.get_rows("confusions") == [{"true_label": "sea lake", "label": "ant", "images": 3}]
    assert (len(run.get_rows("mistakes")), len(run.get_rows("skipped"))) == (3, 6)


def test_test_split_takes_precedence(workspace):
    for split, count in (("train", 3), ("val", 2), ("test", 1)):
        fakes.create_class_directories(Path("data", split), ["ant"], count)
    row = evaluate_mock_model(workspace, "data")
    assert (format_headline(row), row["accuracy"]) == (f"Scored 1 image of the test split of {Path.cwd()}/data.", 100)
    shutil.rmtree("data/test")
    assert format_headline(evaluate_mock_model(workspace, "data")) == f"Scored 5 images of {Path.cwd()}/data."


@pytest.mark.parametrize("class_list", ["name\nbee\nant\n", "id,name\n1,ant\n0,bee\n"])
def test_numeric_labels_require_class_list(workspace, class_list):
    fakes.create_class_directories(Path("data"), ["0", "1"], 2)
    with pytest.raises(NerpError, match=r"none of '0', '1' in .*; map the numbers to names with --classes"):
        evaluate_mock_model(workspace, "data")
    Path("classes.csv").write_text(class_list)
    row = evaluate_mock_model(
        workspace, "data", lambda path: ["bee", "ant"][int(path.parent.name)], classes=Path("classes.csv")
    )
    assert (row["images"], row["accuracy"]) == (4, 100)


def test_labels_match_prompt_texts(workspace):
    fakes.create_class_directories(Path("data"), ["ant", "bee", "yak"], 1)
    data = open_evaluation_set(workspace, Path("data"), ("n1", "n2"), (("bee", "honeybee"), "ant"), None)
    assert data.model_labels.tolist() == [1, 0, -1]


def test_evaluation_without_scorable_images_is_rejected(workspace):
    fakes.create_class_directories(Path("data"), ["ant"], 2)
    with pytest.raises(NerpError, match="was fitted on all 2 images"):
        evaluate_mock_model(
            workspace, "data", fitted_on=hash_files(workspace, list(map(str, Path("data").glob("*/*"))))
        )
    with pytest.raises(NerpError, match=r"No image of .* can be scored; .*data0.png .* not an image"):
        evaluate_mock_model(workspace, "data", lambda path: None)


def test_results_table_ignores_evaluation(workspace):
    SyntheticRun(workspace, "run").add_dataset("animals", ["a", "b", "c", "d"], seeds=[1]).write_records()
    fakes.create_class_directories(Path("data"), ["ant"], 1)
    evaluate_mock_model(workspace, "data")
    assert RecordedRun(workspace).is_evaluation
    assert load_run_report(workspace, []).run_id == "run"

import json
from pathlib import Path

import pytest

import nerp
from support import fakes

NAMES = ("001.Blue_Tit", "AnnualCrop", "SeaLake", "great-tit")
DISPLAY_NAMES = ("Blue Tit", "Annual Crop", "Sea Lake", "great tit")


def test_run_encodes_split_words_and_reports_raw_names(run):
    fakes.create_directory_dataset(Path("data"), NAMES)
    Path("pairs.csv").write_text("SeaLake,great-tit\n001.Blue_Tit,AnnualCrop\n")
    Path("words.json").write_text(json.dumps(dict(zip(NAMES, DISPLAY_NAMES, strict=True))))
    with_raw_names = run("data", pairs="pairs.csv")
    with_display_names = run("data", classes="words.json")
    display_names = dict(zip(NAMES, DISPLAY_NAMES, strict=True))
    columns = "scope, path, original_label"
    expected = with_display_names.rows(columns, "predictions")
    assert [(*row, display_names[label]) for *row, label in with_raw_names.rows(columns, "predictions")] == expected


@pytest.mark.parametrize("tuner", ["zeroshot", pytest.param("cocoop", marks=pytest.mark.slow)])
def test_fit_with_descriptions_matches_run(fit, run, tuner):
    data, options = (
        fakes.create_directory_dataset(Path("data"), NAMES),
        {"tuner": tuner, "epochs": 1, "classes": "classes.csv"},
    )

    def fit_and_predict(description):
        rows = f"{NAMES[0]},base,{description}\n{NAMES[1]},base\n{NAMES[2]},novel,open water\n{NAMES[3]},novel"
        Path("classes.csv").write_text(f"name,split,descriptions\n{rows}")
        fit(train=data, corrector="none", **options)
        return nerp.Classifier.load("model", precision="fp32").predict(data.resolve() / "test")

    before = fit_and_predict("a small bird")
    after = fit_and_predict("blue and yellow")
    assert [row.score for row in before] != pytest.approx([row.score for row in after], abs=1e-4)
    assert json.loads(Path("model/model.json").read_text())["names"][2:] == [
        ["Sea Lake", "Sea Lake, open water"],
        "great tit",
    ]
    expected = dict(run(data, **options).rows("path, original_label", "predictions", "scope = 'all'"))
    assert {row.path: row.label for row in after} == expected
    assert set(expected.values()) <= set(NAMES)

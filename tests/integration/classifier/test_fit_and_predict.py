import io
import itertools
import json
import re
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from PIL import Image

import nerp
from nerp.classifier import feature_extractor
from nerp.classifier.prediction_writer import write_predictions
from nerp.errors import NerpError
from support import fakes
from support.system import query_rows


@pytest.fixture
def fit_inputs(tmp_path):
    """Create a dataset, and return it as options of `fit`: six classes, three of them labelled, and a pool."""
    dataset = fakes.create_directory_dataset(tmp_path / "dataset", train=16, test=4)
    for index, name in enumerate(fakes.CLASSES):
        shutil.copytree(dataset / "train" / name, tmp_path / ("labelled" if index < 3 else "unlabelled") / name)
    Path("classes.txt").write_text("\n".join(fakes.CLASSES))
    return {"train": "labelled", "classes": "classes.txt", "pool": "unlabelled"}


def load_classifier(directory="model", **settings):
    return nerp.Classifier.load(directory, precision="fp32", **settings)


def read_card(directory="model"):
    return json.loads(Path(directory, "model.json").read_text())


def read_work_counts(result):
    return json.loads(query_rows("nerp-work", "SELECT work FROM runs WHERE run_id = ?", result.run_id)[0][0])


@pytest.mark.parametrize(
    ("tuner", "corrector", "evidence"),
    [
        ("zeroshot", "pool", "pool"),
        pytest.param("coop", "pool", "pool", marks=pytest.mark.slow),
        ("coop", "nerp", "pool"),
        pytest.param("cocoop", "pool", "pool", marks=pytest.mark.slow),
        pytest.param("mmrl", "pool", "pool", marks=pytest.mark.slow),
        pytest.param("maple", "blend", "base", marks=pytest.mark.slow),
        pytest.param("finetuned", "pool", "pool", marks=pytest.mark.slow),
    ],
)
def test_moved_model_matches_evaluation_flow(fit, run, fit_inputs, tmp_path, tuner, corrector, evidence):
    settings = {"tuner": tuner, "epochs": 2, "validation": 12}
    if tuner == "finetuned":
        fakes.save_random_clip(tmp_path / "tuned", seed=1)
        settings["checkpoint"] = "tuned/open_clip_model.safetensors"
    fit(**fit_inputs, **settings, corrector=corrector)
    result = run("dataset", **settings, workspace="other-workspace")
    shutil.rmtree("nerp-work")
    predictions = load_classifier(shutil.move("model", "moved")).predict(tmp_path / "dataset/test")

    original = dict(result.rows("path, original_label", "predictions", "scope = 'all'"))
    flips = result.rows(
        "path, label, margin, prior_gap",
        "flips",
        f"(scope, corrector, evidence) = ('all', '{corrector}', '{evidence}')",
    )
    assert {row.path: row.original_label for row in predictions} == original
    changed = [row for row in predictions if row.label != row.original_label]
    assert [(row.path, row.label) for row in changed] == [row[:2] for row in flips]
    assert [[row.margin, row.prior_gap] for row in changed] == [pytest.approx(row[2:], abs=1e-3) for row in flips]
    assert changed or corrector != "pool"
    assert all(row.margin is None for row in predictions if row not in changed)
    assert sorted(path.suffix for path in Path("moved").iterdir()) == [".json", ".safetensors"]
    assert not Path("nerp-work").exists()


@pytest.mark.parametrize(
    ("input_names", "settings", "expected", "summary"),
    [
        ("train classes pool", {}, ("pool", "pool"), "Fitted the pool head on 48 labelled and 48 unlabelled images."),
        ("classes pool", {}, ("pool", "pool"), "Fitted the pool head on 48 unlabelled images."),
        ("train pool", {}, ("pool", "pool"), "Fitted the pool head on 48 labelled and 48 unlabelled images."),
        ("train", {}, ("pool", "base"), "Fitted the pool head on 48 labelled images."),
        ("train classes", {}, ("pool", "base"), "Fitted the pool head on 48 labelled images."),
        (
            "train classes",
            {"tuner": "coop", "epochs": 1},
            ("blend", "base"),
            "Fitted the blend corrector on 48 labelled images.",
        ),
        ("classes", {}, ("none", "none"), "Fitted no corrector."),
        ("classes pool", {"pool_size": 5}, ("none", "none"), "Fitted no corrector."),
        ("classes pool", {"tau": 0.0, "delta": 1.0}, ("nerp", "fixed"), "Configured NeRP with fixed thresholds."),
        ("classes pool", {"corrector": "nerp"}, ("nerp", "pool"), "Fitted NeRP on 48 unlabelled images."),
        ("classes", {"corrector": "nerp"}, ("nerp", "none"), "Fitted NeRP on the class names only."),
    ],
)
def test_corrector_selection_and_summary(fit, fit_inputs, input_names, settings, expected, summary):
    result = fit(**{name: fit_inputs[name] for name in input_names.split()}, **settings)
    assert (read_card()["corrector"], read_card()["evidence"]) == expected
    assert result.notes[1] == f"{summary} {read_card()['reason']}"
    (prediction,) = load_classifier().predict("dataset/test/ant/test0.png")
    assert prediction.label in read_card()["labels"]
    assert 0 < prediction.score <= 1


def test_summary_counts_near_duplicates(fit, fit_inputs):
    def count_duplicates():
        return int(re.search(r"Excluded \d+ outliers and (\d+) near-duplicates", " ".join(fit(**fit_inputs).notes))[1])

    before, original = count_duplicates(), min(Path("unlabelled").glob("*/*"))
    for level in range(3):  # different bytes, so that the digests differ
        Image.open(original).save(f"unlabelled/copy{level}.png", compress_level=level)
    assert count_duplicates() == before + 3


def test_added_edges_are_recorded_and_saved(fit, fit_inputs):
    Path("pairs.json").write_text(json.dumps([fakes.CLASSES[:2]]))
    fit(train="dataset/train", corrector="nerp", pairs="pairs.json")
    edges = query_rows("nerp-work", "SELECT from_class, to_class, source FROM calibration_edges")
    added = {(first, second) for first, second, source in edges if source == "evidence"}
    assert added == {edge[:2] for edge in edges if set(edge[:2]) != set(fakes.CLASSES[:2])}
    assert {source for *_, source in edges} <= {"evidence", "imported"}
    assert added & {(row.original_label, row.label) for row in load_classifier().predict("dataset/test")}
    assert query_rows(
        "nerp-work", "SELECT DISTINCT least(class_a, class_b), greatest(class_a, class_b) FROM graph_edges"
    ) == [tuple(fakes.CLASSES[:2])]


@pytest.mark.parametrize("tuner", ["coop", pytest.param("mmrl", marks=pytest.mark.slow)])
def test_added_class_needs_no_training_or_image_encoding(fit, fit_inputs, tuner):
    fit(**fit_inputs, tuner=tuner, epochs=1)
    Path("model/notes.txt").write_text("mine")
    Path("classes.txt").write_text("\n".join(["aardvark", *fakes.CLASSES]))
    work_counts = read_work_counts(fit(**fit_inputs, tuner=tuner, epochs=1))
    assert {name: count for name, count in work_counts.items() if "stage" not in name} == {
        "models loaded": 1,
        "texts encoded": 2,
    }
    assert "aardvark" in load_classifier().labels
    assert len(list(Path("model").iterdir())) == 3


def test_prediction_is_independent_of_batch_and_input_type(fit, fit_inputs, monkeypatch):
    fit(**fit_inputs)
    model, paths = load_classifier(), sorted(Path("dataset/test").glob("*/*"))
    batched = model.predict(paths)
    monkeypatch.setitem(feature_extractor.FILES_PER_CHUNK, "cpu", 5)
    for predictions in ([model.predict(path)[0] for path in paths], model.predict(map(Image.open, paths[::-1]))[::-1]):
        assert [row.label for row in predictions] == [row.label for row in batched]
        assert [row.score for row in predictions] == pytest.approx([row.score for row in batched], abs=1e-4)

    assert next(model.stream(itertools.cycle(paths))).label == batched[0].label
    assert model.predict([]) == []
    assert [row.error for row in model.predict(["classes.txt", "missing.png"])] == [
        "not an image in a format that Pillow reads",
        "No such file or directory",
    ]


def test_predictions_round_trip_through_jsonl_and_parquet(fit, fit_inputs):
    fit(classes="classes.txt")
    Path("dataset/test/ant/test1.png").write_text("no image")
    predictions = load_classifier().predict("dataset/test/ant")
    buffers = {output_format: io.BytesIO() for output_format in ("jsonl", "parquet")}
    for output_format, file in buffers.items():
        write_predictions(iter(predictions), output_format, file)
    expected = [{name: value for name, value in vars(row).items() if name != "alternatives"} for row in predictions]
    assert list(map(json.loads, buffers["jsonl"].getvalue().splitlines())) == expected
    assert pq.read_table(buffers["parquet"]).to_pylist() == expected


def test_invalid_model_directory_is_rejected(fit, fit_inputs, tmp_path):
    fit(classes="classes.txt")
    with pytest.raises(NerpError, match="fitted on other weights"):
        load_classifier(backbone=fakes.save_random_clip(tmp_path / "other", seed=1))
    arrays = Path("model", read_card()["arrays"])
    arrays.write_bytes(arrays.read_bytes()[:-4])
    with pytest.raises(NerpError, match="is corrupt"):
        load_classifier()
    for content, message in (({"format": 4}, "newer nerp"), ({"layers": 3}, "not a valid model card")):
        Path("model/model.json").write_text(json.dumps(content))
        for operation in (load_classifier, lambda: fit(classes="classes.txt")):
            with pytest.raises(NerpError, match=message):
                operation()
        assert read_card() == content


@pytest.mark.slow
def test_siglip_model_matches_evaluation_flow(fit, run, fit_inputs, tmp_path):
    backbone = fakes.save_random_siglip(tmp_path / "siglip")
    fit(**fit_inputs, backbone=backbone, validation=12)
    result = run("dataset", backbone=backbone, validation=12)
    expected = dict(result.rows("path, original_label", "predictions", "scope = 'all'"))
    flips = result.rows("path, label", "flips", "(scope, corrector, evidence) = ('all', 'pool', 'pool')")
    assert flips
    assert {row.path: row.label for row in load_classifier().predict(tmp_path / "dataset/test")} == expected | dict(
        flips
    )


def test_class_balance_reaches_head_and_summary(fit, fit_inputs, monkeypatch):
    # The synthetic images of a class are near-duplicates, so the filter would leave too few.
    monkeypatch.setattr("nerp.correctors.pool.head.filter_samples", lambda samples, *_, **__: (samples, 0, 0))
    options = {"classes": "classes.txt", "pool": "dataset/train"}
    assert "the correction is conservative" in " ".join(fit(**options).notes)
    assert not load_classifier().saved.corrector.prior.any()
    assert "specified as even" in " ".join(fit(**options, class_balance="even").notes)
    even_bias = load_classifier().saved.corrector.prior

    Path("balance.csv").write_text("\n".join(f"{name},{1 + 9 * (name == fakes.CLASSES[0])}" for name in fakes.CLASSES))
    assert "specified as that of balance.csv" in " ".join(fit(**options, class_balance="balance.csv").notes)
    assert load_classifier().saved.corrector.prior[0] < even_bias[0]

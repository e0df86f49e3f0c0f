"""The summary of `fit`, and a classifier's inputs and outputs. Most of these tests share one model."""

import io
import json
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

import nerp
from nerp.classifier import feature_extractor, serialization
from nerp.classifier.prediction_writer import write_predictions
from nerp.data.dataset import find_images
from nerp.errors import NerpError
from nerp.flows.execution.launch import run_flow
from nerp.flows.fit import fit_classifier
from nerp.pipeline import feature_cache
from support import fakes


@pytest.fixture(scope="module")
def fitted(tiny_clip, tmp_path_factory):
    root = tmp_path_factory.mktemp("fitted")
    data = fakes.create_directory_dataset(root / "data", train=8, test=5)
    shutil.copy(data / "train/ant/train0.png", data / "test/ant/leaked.png")
    paths = {"out": root / "model", "train": data, "workspace": root / "work"}
    result = run_flow(fit_classifier, backbone=tiny_clip, precision="fp32", **paths)
    return SimpleNamespace(model_directory=root / "model", data=data, workspace=root / "work", notes=result.notes)


@pytest.fixture
def load_classifier(fitted):
    return lambda **overrides: nerp.Classifier.load(fitted.model_directory, precision="fp32", **overrides)


@pytest.fixture
def files(fitted):
    return sorted((fitted.data / "test").glob("*/test*"))


def get_labels(predictions):
    return [prediction.label for prediction in predictions]


def test_summary_reports_classes_and_test_accuracy(fitted, load_classifier, files):
    classifier = load_classifier()
    is_correct = [prediction.label == Path(prediction.path).parent.name for prediction in classifier.predict(files)]
    summary = "\n".join(fitted.notes)
    assert "labelled images: ant 8, bee 8, cat 8, dog 8, eel 8, fox 8." in summary
    assert f"Accuracy: {100 * np.mean(is_correct):.1f}% (95% interval" in summary
    assert "before correction, on 30 test images." in summary
    assert classifier.saved.card.summary == tuple(fitted.notes[:-1])


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({}, "by cross-validation on 36 labelled images."),
        ({"tuner": "coop", "epochs": 1}, "by cross-validation on 12 labelled images."),  # 24 are shots
        ({"tuner": "coop", "epochs": 1, "shots": 6}, "unknown, since every labelled image is a shot"),
        ({"train": None, "classes": "classes.txt"}, "unknown, since no image is labelled"),
    ],
)
def test_cross_validation_excludes_shots(fit, animals, overrides, expected):
    Path("classes.txt").write_text("ant\nbee")
    assert expected in " ".join(fit(**{"train": animals / "train"} | overrides).notes)


def test_probabilities_match_labels_scores_and_alternatives(load_classifier, files):
    classifier = load_classifier()
    probabilities = classifier.predict_proba(files)
    assert probabilities.sum(axis=1) == pytest.approx(1, abs=1e-5)
    for row, prediction in zip(probabilities, classifier.predict(files, top_k=3), strict=True):
        expected = [(classifier.labels[label], pytest.approx(row[label])) for label in np.argsort(-row)[:3]]
        assert [(prediction.label, prediction.score), *prediction.alternatives] == expected
    assert classifier.predict_proba([]).shape == (0, 6)
    with pytest.raises(NerpError, match="Image 1 cannot be read: not an image"):
        classifier.predict_proba([files[0].read_bytes(), b"no image"])


def test_csv_has_columns_for_alternatives(load_classifier, files):
    predictions = load_classifier().predict([files[0], b"no image"], top_k=3)
    output = io.BytesIO()
    write_predictions(iter(predictions), "csv", output, 3)
    header, readable_row, unreadable_row = output.getvalue().decode().splitlines()
    assert header.endswith("error,unknown,unknown_score,label_2,score_2,label_3,score_3")
    assert readable_row.split(",")[-4] == predictions[0].alternatives[0][0]
    assert unreadable_row.endswith(",false,,,,,")


def test_out_of_distribution_image_is_flagged_and_labelled(load_classifier, files):
    stripes = np.indices((36, 40))[1] % 8 < 4
    classifier = load_classifier()
    (outlier,) = classifier.predict(stripes)
    assert outlier.unknown
    assert outlier.label in fakes.CLASSES
    assert sum(prediction.unknown for prediction in classifier.predict(files)) <= 5
    assert not load_classifier(unknown_rate=0).predict(stripes)[0].unknown
    with pytest.raises(NerpError, match=r"unknown_rate must be in \[0, 1\), got 5\."):
        load_classifier(unknown_rate=5)


def test_all_input_types_give_same_probabilities(load_classifier, files):
    classifier = load_classifier()
    content = files[0].read_bytes()
    pixels = np.asarray(Image.open(files[0]))
    tensor = torch.tensor(pixels).permute(2, 0, 1) / 255
    inputs = [content, io.BytesIO(content), pixels, pixels / 255, pixels[None], tensor, np.array([str(files[0])])]
    expected = classifier.predict_proba(files[0]).repeat(len(inputs), axis=0)
    assert classifier.predict_proba(inputs) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("image", "message"),
    [(np.full((9, 9, 3), -0.5), r"must be in \[0, 1\]"), (np.zeros((5, 9, 9)), "shape"), (3, "got int")],
)
def test_invalid_input_is_rejected(load_classifier, image, message):
    with pytest.raises(ValueError, match=message):
        load_classifier().predict(image)


def test_stream_buffers_bounded_number_of_images(load_classifier, monkeypatch):
    monkeypatch.setitem(feature_extractor.FILES_PER_CHUNK, "cpu", feature_extractor.FILES_PER_CHUNK["cuda"])
    remaining = iter(range(1000))
    next(load_classifier().stream(Image.new("RGB", (8, 8)) for _ in remaining))
    consumed_count = next(remaining)
    assert consumed_count <= max(feature_extractor.IN_MEMORY_PER_CHUNK.values())


def test_saved_and_pickled_copy_predicts_same_and_loads_once(load_classifier, files):
    original = load_classifier()
    original.save("copy")
    copy = pickle.loads(pickle.dumps(nerp.Classifier.load("copy", precision="fp32")))
    shutil.rmtree("copy")
    for _ in range(2):
        assert original.predict(files[:2]) == copy.predict(files[:2])
    assert original.extractor.context.work_counts["models loaded"] == 1
    assert copy.extractor.context.work_counts["models loaded"] == 1


def test_workspace_features_are_reused(fitted, load_classifier, files):
    shutil.copytree(fitted.workspace / "cache/features", "nerp-work/cache/features")
    shutil.copy(fitted.workspace / "nerp-format.json", "nerp-work")
    fakes.create_class_directories(Path("new"), fakes.CLASSES, 3)
    expected = load_classifier(workspace="missing").predict(files)
    expected_new = load_classifier().predict("new")

    classifier = load_classifier()
    assert get_labels(classifier.predict(files)) == get_labels(expected)
    assert classifier.predict("new") == expected_new
    assert classifier.predict(files[0])[0].label == expected[0].label
    assert not classifier.extractor.context.work_counts
    assert not Path("missing").exists()


def test_feature_file_replaces_images(load_classifier, files, fp32_context, caplog):
    classifier = load_classifier()
    shutil.copytree(files[0].parents[1], "images")
    expected = classifier.predict("images")
    backbone = classifier.extractor.untuned_backbone
    feature_cache.write_features_to_parquet(fp32_context, backbone, find_images([Path("images")]), Path("same.parquet"))
    other_metadata = {b"nerp.backbone_key": b"other", b"nerp.backbone": b"ViT-L"}
    other_table = pq.read_table("same.parquet").take(np.arange(3)).replace_schema_metadata(other_metadata)
    pq.write_table(other_table, "other.parquet")

    assert get_labels(classifier.predict("other.parquet")) == get_labels(expected[:3])
    assert "has features of ViT-L" in caplog.text
    shutil.rmtree("images")
    actual = classifier.predict("same.parquet")
    assert [(row.path, row.label) for row in actual] == [(row.path, row.label) for row in expected]


def test_cocoop_computes_logits_from_feature_file(fit, animals, fp32_context):
    fit(train=animals / "train", tuner="cocoop", epochs=1)
    classifier = nerp.Classifier.load("model", precision="fp32")
    images = find_images([animals / "test/ant"])
    expected = classifier.predict_proba(images.paths)
    feature_cache.write_features_to_parquet(
        fp32_context, classifier.extractor.untuned_backbone, images, Path("a.parquet")
    )
    shutil.rmtree(animals)
    assert classifier.predict_proba("a.parquet") == pytest.approx(expected, abs=1e-4)


def test_concurrent_readers_and_writers_see_complete_model(load_classifier):
    saved = load_classifier().saved
    serialization.write_model(Path("model"), saved)

    def write_and_read(index):
        serialization.write_model(Path("model"), replace(saved, labelled_digests=frozenset([str(index)])))
        return serialization.read_model(Path("model")).card.labels

    with ThreadPoolExecutor(4) as executor:
        assert set(executor.map(write_and_read, range(200))) == {fakes.CLASSES}
    assert len(list(Path("model").iterdir())) == 2


@pytest.mark.parametrize("directory", ["file/model", "new/" + "x" * 300, "x" * 300], ids=["file", "nested", "long"])
def test_unwritable_directory_is_rejected(directory):
    Path("file").touch()
    with pytest.raises(NerpError, match=r"is a file|File name too long"):
        serialization.check_writable(Path(directory))
    assert [path.name for path in Path().iterdir()] == ["file"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tuner": "coop"}, "do not match its tuner 'coop'"),
        ({"tuner": "finetuned"}, "do not match its tuner 'finetuned'"),
        ({"recipe": {"epochs": "many"}}, "epochs: Input should be a valid integer"),
        ({"corrector": "nerp"}, "do not match the corrector 'nerp'"),
        ({"corrector": "blend"}, "do not match the corrector 'blend'"),
        ({"parameters": {"bias_share": "much"}, "corrector": "blend"}, "has an invalid corrector parameter"),
        ({"labels": ["ant"] * 6}, "does not match its arrays"),
        ({"arrays": "model-0000000000000000.safetensors"}, r"model-0{16}\.safetensors is missing"),
        ({"format": "two"}, r"is not a valid model card \(format"),
    ],
)
def test_edited_card_is_rejected(fitted, changes, message):
    card = Path(shutil.copytree(fitted.model_directory, "model"), "model.json")
    card.write_text(json.dumps(json.loads(card.read_text()) | changes))
    with pytest.raises(NerpError, match=message):
        nerp.Classifier.load("model")

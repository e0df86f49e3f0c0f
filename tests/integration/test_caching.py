"""Each test counts the work that a change of the inputs causes."""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from prefect.serializers import PickleSerializer

from nerp.correctors.nerp.corrector import Nerp
from nerp.correctors.pool.corrector import Pool
from nerp.correctors.pool.settings import load_settings
from nerp.data import sampling
from nerp.data.catalog import open_dataset
from nerp.evaluation.summary import RunFailedError
from nerp.pipeline import cache_keys
from nerp.tasks.serializer import ArraySerializer
from support import fakes

FIXED_THRESHOLDS = {"tau": -5.0, "delta": 5.0}


def test_first_run_computes_each_item_once(run, animals):
    assert run(animals).model_work == {
        "models loaded": 1,
        "texts encoded": 8,  # six classes, the graph's generic name and the neutral prompt
        "images averaged": 12,
        "images encoded": 36 + 24,
    }


@pytest.mark.parametrize(
    "tuner", ["coop", *(pytest.param(name, marks=pytest.mark.slow) for name in ("zeroshot", "cocoop", "maple"))]
)
def test_repeated_run_decodes_no_image_and_loads_no_model(run, animals, monkeypatch, on_decode, tuner):
    decoded = []
    on_decode(decoded.append)
    first = run(animals, tuner=tuner, epochs=2, seeds=[1, 2])
    assert set(decoded) == set(map(str, animals.glob("*/*/*.png")))
    decoded.clear()
    monkeypatch.setattr("nerp.backbones.model.load_clip", None)
    second = run(animals, tuner=tuner, epochs=2, seeds=[1, 2])
    assert (decoded, second.work, second.predictions) == ([], {}, first.predictions)


@pytest.mark.slow
def test_new_template_recomputes_only_texts(run, animals):
    run(animals)
    assert run(animals, template="a sketch of {}.").model_work == {
        "models loaded": 1,
        "texts encoded": 6,
    }


def test_modified_test_image_recomputes_only_itself(run, animals):
    run(animals, tuner="coop", epochs=2)
    fakes.draw_image(animals / "test/fox/test0.png", label=99)
    work = run(animals, tuner="coop", epochs=2).model_work
    assert work == {"models loaded": 1, "images encoded": 1}


@pytest.mark.slow
def test_modified_shot_retrains_and_reuses_other_features(run, animals):
    run(animals, tuner="coop", epochs=2)
    shot = sampling.sample_shots(open_dataset(str(animals), None), class_count=3, shot_count=4, seed=1)[0].paths[0]
    fakes.draw_image(animals / shot, label=99)
    work = run(animals, tuner="coop", epochs=2).work
    assert (work["training steps"], work["images encoded"]) == (2, 3)  # the image and its two crops


@pytest.mark.slow
def test_renamed_novel_class_recomputes_only_its_text(run, animals):
    run(animals, tuner="coop", epochs=2)
    for split in ("train", "test"):
        (animals / split / "fox").rename(animals / split / "frog")
    assert run(animals, tuner="coop", epochs=2).model_work == {
        "models loaded": 1,
        "texts encoded": 2,  # tuned and zero-shot
    }


@pytest.mark.slow
def test_only_added_images_are_encoded(run, animals):
    run(animals)
    for index in range(10):
        fakes.draw_image(animals / f"test/cat/added{index}.png")
    assert run(animals).work["images encoded"] == 10


@pytest.mark.slow
def test_seeds_and_moved_data_reuse_features(run, animals, tmp_path):
    assert run(animals, seeds=[1, 2, 3]).work["images encoded"] == 36 + 24
    assert run(shutil.move(animals, tmp_path / "moved"), seeds=[1, 2, 3]).work == {}


@pytest.mark.slow
def test_feature_key_includes_precision_weights_and_version(run, animals, tmp_path, monkeypatch):
    name = fakes.save_random_clip(tmp_path / "model", seed=1)
    run(animals, backbone=name)
    assert run(animals, backbone=name, precision="bf16").work["images encoded"] == 60
    assert run(animals, backbone=fakes.save_random_clip(tmp_path / "model", seed=2)).work["images encoded"] == 60
    monkeypatch.setattr(cache_keys, "FEATURE_VERSION", -1)
    assert run(animals, backbone=name).work["images encoded"] == 60


@pytest.mark.parametrize(
    "corruption",
    [pytest.param("delete", marks=pytest.mark.slow), pytest.param("truncate", marks=pytest.mark.slow), "overwrite"],
)
def test_corrupt_artifacts_are_recomputed(run, animals, workspace, corruption):
    first = run(animals, tuner="coop", epochs=2, **FIXED_THRESHOLDS)
    paths = [*workspace.cache.rglob("*"), *workspace.models.rglob("*")]
    for path in filter(Path.is_file, paths):
        content = path.read_bytes()
        if corruption == "delete":
            path.unlink()
        elif corruption == "truncate":
            path.write_bytes(content[: len(content) // 2])
        elif path.suffix == ".parquet" and len(content) > 3000:
            path.write_bytes(content[:1500] + bytes(64) + content[1564:])
    second = run(animals, tuner="coop", epochs=2, **FIXED_THRESHOLDS)
    assert second.predictions == first.predictions
    assert second.work["images encoded"] > 0
    assert run(animals, tuner="coop", epochs=2, **FIXED_THRESHOLDS).work == {}


@pytest.mark.slow
def test_stage_result_with_corrupt_character_is_recomputed(run, animals, workspace):
    first = run(animals)
    for path in workspace.stages.iterdir():
        if content := bytearray(path.read_bytes()):
            content[-60] = ord("A") if content[-60] != ord("A") else ord("B")  # it is still JSON, and still base64
            path.write_bytes(content)
    second = run(animals)
    assert second.work["array stages"] == first.work["array stages"]
    columns = "corrector, evidence, accuracy"
    assert second.rows(columns, "results") == first.rows(columns, "results")


@pytest.mark.slow
def test_failed_job_keeps_cached_work(run, animals, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(RunFailedError):
        patch.setattr("nerp.tasks.evaluation.group_by_table", None)  # the diagnostics come after every cached stage
        run(animals)
    assert run(animals).work == {}


def test_nerp_cache_key_includes_pool_head_settings(run, animals, monkeypatch):
    run(animals)
    changed_settings = replace(load_settings(), mean_weight=1.0)
    monkeypatch.setattr("nerp.correctors.pool.corrector.load_settings", lambda: changed_settings)
    taught_evidence = set()
    original_fit = Nerp.fit

    def record_fit(corrector, data):
        if data.teacher:
            taught_evidence.add(data.evidence)
        return original_fit(corrector, data)

    monkeypatch.setattr(Nerp, "fit", record_fit)
    run(animals)
    assert "pool" in taught_evidence


@pytest.mark.slow
def test_new_graph_reuses_pool_head(run, animals, monkeypatch):
    run(animals, neighbours=1)
    monkeypatch.setattr(Pool, "fit", None)
    assert run(animals, neighbours=2).work.keys() == {"array stages"}


@pytest.mark.slow
@pytest.mark.parametrize("serializer", [PickleSerializer(), ArraySerializer()], ids=["pickle", "array"])
def test_stage_result_cannot_execute_code(run, animals, workspace, tmp_path, serializer):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    first = run(animals)
    result = serializer.dumps(DirectoryCreator()).decode()
    payload = {"metadata": {"serializer": serializer.model_dump()}, "result": result}
    for path in workspace.stages.iterdir():
        path.write_text(json.dumps(payload))
    assert run(animals).work["array stages"] == first.work["array stages"]
    assert not (tmp_path / "ran").exists()

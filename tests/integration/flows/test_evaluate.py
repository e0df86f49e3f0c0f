import errno
import gc
import json
import shutil
import threading
import time
import weakref
from contextlib import contextmanager

import numpy as np
import pytest

from nerp.data.catalog import CATALOG
from nerp.errors import NerpError
from nerp.evaluation.summary import RunFailedError
from nerp.models.tuners.registry import TUNERS
from nerp.pipeline import feature_cache
from nerp.pipeline.context import RunContext
from nerp.store import vectors
from nerp.tasks import evaluation
from nerp.utils import arrays
from support import fakes
from support.system import query_rows

FIXED_THRESHOLDS = {"tau": -50.0, "delta": 50.0}
EXPECTED_ROWS = [
    *(("blend", evidence) for evidence in ("base", "none")),
    *(("nerp", evidence) for evidence in ("base", "novel-val", "pool")),
    ("none", "none"),
    *(("pool", evidence) for evidence in ("novel-val", "pool")),
]


def test_results_record_evidence_and_match_predictions(run, animals):
    result = run(animals, seeds=[1, 2])
    assert result.rows("seed, protocol, corrector, evidence, graph_source, partial", "results") == [
        (seed, "base-to-novel", corrector, evidence, "embedding", False)
        for seed in (1, 2)
        for corrector, evidence in EXPECTED_ROWS
    ]
    assert result.rows('device, "precision", status', "runs") == [("cpu", "fp32", "completed")]

    fixed = run(animals, **FIXED_THRESHOLDS)
    accuracies = dict(fixed.rows("scope, 100 * avg((label = true_label)::INT)", "predictions", "true GROUP BY scope"))
    ((evidence, *recorded, flips),) = fixed.rows(
        "evidence, base, novel, accuracy, flips", "results", "corrector = 'nerp'"
    )
    assert (evidence, flips) == ("fixed", 24)
    assert recorded == pytest.approx([accuracies["base"], accuracies["novel"], accuracies["all"]])
    assert fixed.rows("DISTINCT label >= 'dog'", "predictions", "scope = 'novel'") == [(True,)]


@pytest.mark.parametrize(
    "tuner", [name if name == "coop" else pytest.param(name, marks=pytest.mark.slow) for name in TUNERS]
)
def test_ablations_reuse_cached_features(run, animals, tuner):
    run(animals, tuner=tuner, epochs=1)
    result = run(animals, tuner=tuner, epochs=1, ablations=True)
    assert result.rows("tuner, corrector, evidence", "results") == [(tuner, *row) for row in EXPECTED_ROWS]
    assert result.rows("evidence, count(*)", "ablations", "true GROUP BY 1") == [
        ("base", 7),
        ("novel-val", 7),
        ("pool", 7),
    ]
    assert result.model_work == {}


def test_failed_dataset_does_not_affect_others(run, animals, tmp_path, workspace):
    unreadable = fakes.create_directory_dataset(tmp_path / "unreadable")
    for path in unreadable.glob("test/*/*"):
        path.write_text("no image")
    with pytest.raises(RunFailedError, match=r"(?s)'nowhere' is neither.*None of 24 images can be read") as error:
        run("nowhere", unreadable, animals)
    assert {row["dataset"] for row in error.value.report.rows} == {"animals"}
    assert query_rows(workspace.root, "SELECT dataset FROM failures ORDER BY 1") == [("nowhere",), ("unreadable",)]
    assert query_rows(workspace.root, "SELECT status, count(*) FROM runs JOIN results USING (run_id) GROUP BY 1") == [
        ("failed", 8)
    ]


def test_unreadable_images_are_skipped_and_not_retried(run, animals):
    corrupt_paths = [animals / "test/ant/test0.png", *sorted(animals.glob("train/bee/*"))[:3]]
    for path in corrupt_paths:
        path.write_text(path.name)
    result = run(animals, tuner="coop", epochs=1)
    assert [path for (path,) in result.rows("path", "skipped_images")] == sorted(map(str, corrupt_paths))
    assert result.rows("DISTINCT test_images", "results") == [(23,)]
    assert run(animals, tuner="coop", epochs=1).work == {}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tuner": "coop", "shots": 0}, "no usable training images"),
        ({"tuner": "coop", "set": ["nonsense=1"]}, "no field 'nonsense'"),
        ({"prior": "residual"}, "no residual prior"),
        ({"checkpoint": "missing/{seed}"}, "missing/1 does not exist"),
        ({"graph": "absent"}, "no graph 'absent'"),
        ({"device": "cuda:99"}, "no device 'cuda:99'"),
        ({"workspace": "animals/work"}, "inside the data"),
        ({"tau": 1.0}, "give both or neither"),
    ],
)
def test_invalid_options_fail_before_model_loads(run, animals, monkeypatch, options, message):
    monkeypatch.setattr("nerp.backbones.model.load_clip", None)
    with pytest.raises(NerpError, match=message):
        run(animals, **options)
    assert not (animals / "work").exists()


@pytest.mark.slow
def test_mean_image_falls_back_to_pool_then_none(run, animals):
    def get_evidence_and_zero_prior(result):
        evidence = result.rows("DISTINCT evidence", "calibrations")[0][0]
        is_image_prior_zero = result.rows("DISTINCT image = 0", "priors")[0][0]
        return evidence, is_image_prior_zero

    assert get_evidence_and_zero_prior(run(animals, shots=0, validation=0, evidence="base")) == ("pool", False)
    shutil.rmtree(animals / "train")
    assert get_evidence_and_zero_prior(run(animals)) == ("none", True)
    assert get_evidence_and_zero_prior(run(animals, mean_image="animals/test/ant/test0.png")) == ("none", False)


def test_full_disk_fails_jobs_without_deadlock(run, animals, monkeypatch):
    def raise_disk_full(path, table):
        raise OSError(errno.ENOSPC, "No space left on device", str(path))

    run(animals)
    monkeypatch.setattr(vectors, "SHARD_ROWS", 1)
    monkeypatch.setattr(vectors, "write_parquet", raise_disk_full)
    with pytest.raises(RunFailedError, match="No space left"):
        run(animals, tuner="maple", epochs=1, seeds=[1, 2, 3])


def test_unreadable_pool_image_is_listed_only_for_its_target(run, animals, tmp_path):
    first, second = (fakes.create_directory_dataset(tmp_path / name, ["yak", "zebra"]) for name in ("first", "second"))
    (first / "train/yak/train0.png").write_text("no image")
    result = run(first, second, protocol="cross-dataset", source=str(animals))
    assert result.rows("dataset, path", "skipped_images") == [("first", str(first / "train/yak/train0.png"))]


@pytest.mark.parametrize(("split", "kind"), [("test", "test"), ("train", "training")])
def test_run_fails_above_unreadable_image_limit(run, animals, split, kind):
    paths = sorted(animals.glob(f"{split}/[d-f]*/*[01].png"))
    for path in paths[:5]:
        path.write_text(path.parent.name + path.name)
    result = run(animals)
    expected = {"none": 5, "pool": 5} if split == "test" else {"none": 0, "pool": 5}
    assert dict(result.rows("corrector, skipped", "results", "corrector = evidence")) == expected
    assert result.report.rows[-1]["skipped"] == 5
    paths[5].write_bytes(b"")
    with pytest.raises(RunFailedError, match=f"6 of .. {kind} images of animals cannot be read, which is more than 1%"):
        run(animals)


def test_leaked_image_is_reported_even_if_not_sampled(run, animals):
    shutil.copy(animals / "test/fox/test1.png", animals / "train/fox/copy.png")
    result = run(animals, evidence="base")
    assert result.rows("test_path, training_path", "leaked_images") == [
        (str(animals / "test/fox/test1.png"), str(animals / "train/fox/copy.png"))
    ]
    assert "Test images that are also training images: 1; see the table leaked_images." in result.report.notes


@pytest.mark.slow
def test_dataset_table_overrides_prompts_and_classes(run, animals, tmp_path):
    other = fakes.create_directory_dataset(tmp_path / "other")
    default = run(animals, other)
    with_flags = run(animals, template="a sketch of {}.", neutral_prompt="a sketch.")
    (tmp_path / "nerp.toml").write_text(
        '[datasets.animals]\ntemplate = "a sketch of {}."\nneutral-prompt = "a sketch."'
    )
    with_table = run(animals, other)

    def get_priors(result, dataset):
        return result.rows("scope, label, text", "priors", f"dataset = '{dataset}'")

    assert get_priors(with_table, "animals") == get_priors(with_flags, "animals") != get_priors(default, "animals")
    assert get_priors(with_table, "other") == get_priors(default, "other")

    (tmp_path / "names.json").write_text(json.dumps({name: f"wild {name}" for name in fakes.CLASSES}))
    (tmp_path / "nerp.toml").write_text('[datasets.other]\nclasses = "names.json"')
    class_names = run(animals, other).rows("dataset, class_name", "priors", "label = 0 AND scope = 'all'")
    assert class_names == [("animals", "ant"), ("other", "wild ant")]


def test_chunk_size_does_not_change_results(run, animals, monkeypatch):
    (animals / "test/cat/test1.png").write_text("no image")
    single_chunk = run(animals, **FIXED_THRESHOLDS)
    monkeypatch.setattr(evaluation, "TEST_CHUNK_SIZE", 5)
    monkeypatch.setattr(arrays, "CELLS_PER_CHUNK", 40)
    chunked = run(animals, workspace="fresh", **FIXED_THRESHOLDS)
    for columns, table in (("corrector, evidence, accuracy, skipped", "results"), ("scope, path, label", "flips")):
        assert chunked.rows(columns, table) == single_chunk.rows(columns, table)


def test_run_accepts_two_classes(run, tmp_path):
    result = run(fakes.create_directory_dataset(tmp_path / "pair", ["cat", "dog"]), **FIXED_THRESHOLDS)
    assert result.rows("DISTINCT base, novel", "results") == [(100, 100)]


@pytest.mark.slow
def test_chunk_features_are_freed_before_next_chunk(run, animals, monkeypatch):
    extract_features = feature_cache.extract_dataset_features
    references = []

    def extract_and_track(*arguments):
        gc.collect()
        assert all(reference() is None for reference in references[1:])  # the first is of the labelled images
        features = extract_features(*arguments)
        references.append(weakref.ref(features.tuned))
        return features

    monkeypatch.setattr(feature_cache, "extract_dataset_features", extract_and_track)
    monkeypatch.setattr(evaluation, "TEST_CHUNK_SIZE", 3)
    result = run(animals, evidence="base")
    assert len(references) == 1 + 8 + len(result.rows("DISTINCT scope, rank", "pair_maps"))


def test_jobs_run_concurrently_with_exclusive_model_access(run, animals, monkeypatch):
    acquire_model = RunContext.acquire_model
    active_users = []
    user_counts = []
    thread_ids = set()

    @contextmanager
    def acquire_and_count(self, backbone):
        with acquire_model(self, backbone) as clip:
            active_users.append(None)
            thread_ids.add(threading.get_ident())
            time.sleep(0.02)
            user_counts.append(len(active_users))
            yield clip
            active_users.pop()

    monkeypatch.setattr(RunContext, "acquire_model", acquire_and_count)
    run(animals, tuner="maple", epochs=1, seeds=[1, 2, 3])
    assert max(user_counts) == 1
    assert len(thread_ids) > 2


class TestStandardDatasets:
    @pytest.fixture(scope="class")
    @staticmethod
    def root(tmp_path_factory):
        root = tmp_path_factory.mktemp("root")
        for name in CATALOG:
            fakes.create_standard_dataset(root, name)
        return root

    @pytest.mark.slow
    def test_all_protocols_run_and_hit_cache(self, run, root, workspace):
        before = {path: path.stat().st_mtime_ns for path in [root, *root.rglob("*")]}
        options = {"data_root": root, "tuner": "coop", "epochs": 1, "seeds": [1, 2]}
        for protocol, dataset_count in (("base-to-novel", 11), ("cross-dataset", 11), ("domain-generalization", 5)):
            assert len(run("all", protocol=protocol, **options).rows("DISTINCT dataset", "results")) == dataset_count
            assert run("all", protocol=protocol, **options).work == {}

        sql = "SELECT protocol, source, evidence, datasets, complete, seeds, hm IS NULL FROM average_summary"
        assert query_rows(workspace.root, f"{sql} WHERE corrector = 'nerp' ORDER BY 1, 3") == [
            *(("base-to-novel", None, kind, 11, True, 2, False) for kind in ("base", "novel-val", "pool")),
            *(("cross-dataset", "imagenet", kind, 10, True, 2, True) for kind in ("novel-val", "pool")),
            ("domain-generalization", "imagenet", "base", 4, True, 2, True),
        ]
        intercept_sql = (
            "SELECT DISTINCT intercept FROM calibrations JOIN runs USING (run_id) WHERE protocol = 'cross-dataset'"
        )
        assert query_rows(workspace.root, intercept_sql) == [(0,)]
        assert {path: path.stat().st_mtime_ns for path in [root, *root.rglob("*")]} == before

    @pytest.mark.parametrize("protocol", ["cross-dataset", "domain-generalization"])
    def test_transfer_does_not_read_source_test_images(self, run, root, on_decode, protocol):
        decoded_paths = []
        on_decode(decoded_paths.append)
        result = run("imagenet_a", data_root=root, protocol=protocol, tuner="coop", epochs=1)
        assert result.rows("images", "calibrations") == [(12,)]
        assert {path.split("/")[-3] for path in decoded_paths if "/imagenet/" in path} == {"train"}

    @pytest.mark.slow
    def test_source_option_selects_tuning_dataset(self, run, root):
        result = run("all", data_root=root, protocol="cross-dataset", source="dtd", tuner="mmrl", epochs=1)
        assert result.rows("DISTINCT source", "results") == [("dtd",)]
        assert result.rows("DISTINCT dataset", "results", "evidence = 'base'") == [("dtd",)]
        assert len(result.rows("DISTINCT file", "models")) == 1


def test_incomplete_suite_is_reported(run, tmp_path, workspace, caplog):
    for name in ("dtd", "eurosat"):
        fakes.create_standard_dataset(tmp_path / "data", name)
    assert run("all").report.rows[-1]["dataset"] == "Average of 2"
    assert ": imagenet, caltech101" in caplog.text
    assert query_rows(workspace.root, "SELECT DISTINCT datasets, suite_size, complete FROM average_summary") == [
        (2, 11, False)
    ]


@pytest.mark.slow
def test_summaries_group_runs_by_configuration(run, tmp_path, workspace):
    for name in ("dtd", "eurosat"):
        fakes.create_standard_dataset(tmp_path / "data", name)
    for seeds in ([1], [2], [2]):
        run("dtd", "eurosat", seeds=seeds, tuner="tcp", epochs=1)
    run("dtd", seeds=[3], tuner="tcp", epochs=1, limit=1)
    run("dtd", seeds=[3], tuner="tcp", epochs=2)
    run("dtd", seeds=[3], tuner="tcp", epochs=1, backbone=fakes.save_random_clip(tmp_path / "other", seed=1))

    sql = "SELECT seeds, partial FROM dataset_summary WHERE dataset = 'dtd' AND corrector = 'none' ORDER BY ALL"
    assert query_rows(workspace.root, sql) == [(1, False), (1, False), (1, True), (2, False)]
    sql = "SELECT avg(base), avg(novel) FROM results WHERE seed < 3 AND corrector = 'none' GROUP BY seed"
    by_seed = np.array(query_rows(workspace.root, sql))
    base, novel = by_seed.mean(axis=0)
    sql = "SELECT base, hm, novel_sd FROM average_summary WHERE seeds = 2 AND corrector = 'none'"
    assert query_rows(workspace.root, sql)[0] == pytest.approx(
        (base, 2 * base * novel / (base + novel), by_seed[:, 1].std(ddof=1))
    )


def test_run_accepts_zero_labelled_images(run, animals):
    result = run(animals, shots=0, validation=0)
    assert ("pool", "pool") in result.rows("corrector, evidence", "results")

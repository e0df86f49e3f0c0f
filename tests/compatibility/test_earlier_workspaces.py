"""Each of `samples/workspace-*` contains one run of that release: CoOp on the tiny CLIP. They are never regenerated."""

import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from nerp.errors import NerpError
from nerp.graph import versions
from nerp.models.tuners.serialization import read_tuner_file
from nerp.store import database, pruning
from nerp.store.vectors import VectorStore
from nerp.store.workspace import Workspace
from support import fakes
from support.system import PROJECT, query_rows, run_nerp


def copy_sample_workspace(release):
    return Workspace(shutil.copytree(PROJECT / f"tests/samples/workspace-{release}", Path("nerp-work")))


@pytest.fixture
def workspace_0_1_0(isolate_working_directory):
    return copy_sample_workspace("0.1.0")


def assert_records_readable(workspace):
    database.refresh_snapshot(workspace)
    for record in workspace.records.glob("runs/*/*.parquet"):
        if record.stem != pruning.USAGE_TABLE:
            written = pq.read_table(record).to_pydict()
            columns = ", ".join(f'"{name}"' for name in written)
            stored = query_rows(workspace.root, f"SELECT {columns} FROM {record.stem}")
            assert stored == list(zip(*written.values(), strict=True))


def test_0_2_0_run_repeats_from_cache(run, tmp_path, caplog):
    workspace = copy_sample_workspace("0.2.0")
    assert_records_readable(workspace)
    results = "SELECT corrector, evidence, base, novel, accuracy FROM results ORDER BY ALL"
    before = query_rows(workspace.root, results)
    assert (len(before), caplog.text) == (8, "")

    dataset, backbone = (
        fakes.create_directory_dataset(tmp_path / "animals", train=16),
        fakes.save_fixed_clip(tmp_path / "clip"),
    )
    # A drawn PNG's bytes can differ between processors. The tuned model is keyed on its shots', so those are stored.
    shutil.copytree(PROJECT / "tests/samples/shots-0.2.0", dataset, dirs_exist_ok=True)
    result = run(dataset, backbone=backbone, tuner="coop", epochs=2)
    assert result.model_work.keys() - {"images encoded"} == {"models loaded", "images averaged"}
    assert result.model_work.get("images encoded", 0) < 12  # of 120
    after = result.rows("corrector, evidence, base, novel, accuracy", "results")
    assert [row[:2] for row in after] == [row[:2] for row in before]
    unchanged = [[row for row in results if row[0] in ("none", "blend")] for results in (before, after)]
    assert unchanged[0] == unchanged[1]
    pruning.prune_cache(workspace, keep=1)
    assert not list(workspace.cache.rglob("*.npz"))


def test_0_1_0_records_are_readable(workspace_0_1_0, caplog):
    assert_records_readable(workspace_0_1_0)
    summary = "SELECT corrector, round(base, 1), novel, round(hm, 1) FROM dataset_summary ORDER BY ALL"
    assert query_rows(workspace_0_1_0.root, summary) == [("nerp", 42.9, 50, 46.2), ("none", 42.9, 50, 46.2)]
    for (name,) in query_rows(workspace_0_1_0.root, "SHOW TABLES"):
        query_rows(workspace_0_1_0.root, f"FROM {name}")
    assert versions.require_graph(workspace_0_1_0, "animals/all").classes == ("ant", "bee", "cat", "dog")
    assert read_tuner_file(next(workspace_0_1_0.models.iterdir())).metadata["tuner"] == "coop"
    assert not caplog.text


def test_0_1_0_features_are_readable(workspace_0_1_0):
    (namespace,) = workspace_0_1_0.cache.glob("features/*")
    written = pq.read_table(namespace).to_pydict()
    vectors, errors = VectorStore(workspace_0_1_0, namespace.name).read(written["key"])
    assert vectors.tolist() == list(filter(None, written["embedding"]))
    assert [error.reason for error in errors.values()] == ["not an image in a format that Pillow reads"]


def test_0_1_0_cache_is_pruned_only_with_keep(workspace_0_1_0, run, animals):
    run(animals)
    assert query_rows(
        workspace_0_1_0.root, "SELECT count(DISTINCT run_id) FROM results JOIN predictions USING (run_id)"
    ) == [(2,)]
    (old,) = workspace_0_1_0.records.glob("runs/20270102-112231-*")
    old.rename(old.with_name("20000101-000000-first"))  # the oldest run, regardless of the clock
    cached = set(workspace_0_1_0.cache.rglob("*"))
    with pytest.raises(NerpError, match=r"no record of what it used.*--keep 1"):
        pruning.prune_cache(workspace_0_1_0, keep=None)
    assert set(workspace_0_1_0.cache.rglob("*")) == cached
    assert pruning.prune_cache(workspace_0_1_0, keep=1) > 0


def test_newer_format_is_rejected_unmodified(workspace_0_1_0):
    workspace_0_1_0.marker.write_text('{"format": 2}')
    before = set(workspace_0_1_0.root.rglob("*"))
    for command in (["sql", "FROM runs"], ["cache", "--prune"]):
        result = run_nerp(*command)
        assert (result.returncode, result.stderr) == (
            1,
            "The workspace nerp-work was written by a newer nerp; upgrade to open it.\n",
        )
    assert set(workspace_0_1_0.root.rglob("*")) == before


def test_0_2_0_graph_refresh_locates_dataset(refresh, tmp_path):
    workspace, backbone = copy_sample_workspace("0.2.0"), fakes.save_fixed_clip(tmp_path / "clip")
    dataset = fakes.create_directory_dataset(tmp_path / "animals", [*fakes.CLASSES, "yak", "zebra"])
    (record,) = workspace.records.glob("runs/*/scores.parquet")
    scores = pq.read_table(record).to_pydict()
    pq.write_table(pa.table(scores | {"folder": [str(dataset)] * len(scores["folder"])}), record)
    refresh(backbone=backbone)
    assert versions.require_graph(workspace, "animals/novel").classes == ("eel", "fox", "yak", "zebra")
    assert query_rows(workspace.root, "SELECT DISTINCT corrector FROM results WHERE stale") == [("nerp",)]

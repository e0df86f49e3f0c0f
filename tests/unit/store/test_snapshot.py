import os
import shutil

import duckdb
import pyarrow as pa
import pytest

from nerp.errors import NerpError
from nerp.store import database, records, snapshot
from nerp.store.workspace import Workspace
from support.system import query_rows


def publish_run(workspace, run_id, **prior_columns):
    tables = {"runs": [pa.table({"status": ["completed"]})], "priors": [pa.table(prior_columns or {"text": [0.5]})]}
    records.write_run(workspace, run_id, tables)
    database.refresh_snapshot(workspace)


def list_run_ids(workspace):
    return [run_id for (run_id,) in query_rows(workspace.root, "SELECT run_id FROM runs ORDER BY ALL")]


def get_table_type(workspace, table_name):
    sql = "SELECT table_type FROM information_schema.tables WHERE table_name = ?"
    return query_rows(workspace.root, sql, table_name)[0][0]


def create_workspace_with_predictions(root):
    workspace = Workspace(root)
    records.write_run(workspace, "a", {"predictions": [pa.table({"seed": [1, 2]})]})
    database.refresh_snapshot(workspace)
    return workspace


def get_modification_times(root):
    return {path: path.lstat().st_mtime_ns for path in (root, *root.rglob("*"))}


def test_snapshot_is_rebuilt_from_records_only(workspace):
    publish_run(workspace, "a")
    publish_run(workspace, "b")
    shutil.rmtree(workspace.records / "runs/a")
    publish_run(workspace, "c")
    assert list_run_ids(workspace) == ["b", "c"]

    workspace.database.chmod(0o644)
    with duckdb.connect(workspace.database.resolve()) as connection:
        connection.execute("DELETE FROM runs")
    publish_run(workspace, "d")
    assert list_run_ids(workspace) == ["b", "c", "d"]


def test_large_table_becomes_view_with_same_schema(workspace, monkeypatch):
    schema_sql = "SELECT column_name, column_type FROM (DESCRIBE priors)"
    publish_run(workspace, "a")
    assert get_table_type(workspace, "priors") == "BASE TABLE"
    expected_schema = query_rows(workspace.root, schema_sql)

    monkeypatch.setattr(snapshot, "MAX_COPIED_BYTES", 0)
    publish_run(workspace, "b", image=[0.25], text=[None])
    publish_run(workspace, "c", undeclared_column=[1])
    assert get_table_type(workspace, "priors") == "VIEW"
    assert query_rows(workspace.root, schema_sql) == expected_schema
    rows = query_rows(workspace.root, "SELECT run_id, text, image FROM priors ORDER BY ALL")
    assert rows == [("a", 0.5, None), ("b", None, 0.25), ("c", None, None)]


def test_snapshot_supports_question_mark_in_path(tmp_path):
    workspace = create_workspace_with_predictions(tmp_path / "why? %41")
    assert query_rows(workspace.root, "SELECT sum(seed) FROM predictions") == [(3,)]
    assert list(tmp_path.iterdir()) == [workspace.root]


@pytest.mark.parametrize("final_name", ["original", "moved"])
def test_read_only_workspace_is_queried_without_writes(tmp_path, monkeypatch, final_name):
    root = create_workspace_with_predictions(tmp_path / "original").root.rename(tmp_path / final_name)
    shutil.rmtree(root / "locks")
    expected_times = get_modification_times(root)
    monkeypatch.setattr(os, "access", lambda path, mode: mode != os.W_OK)  # root bypasses real permissions
    database.refresh_snapshot(Workspace(root))
    for _ in range(2):
        assert database.run_query(Workspace(root), "SELECT seed FROM predictions").to_pydict() == {"seed": [1, 2]}
    assert get_modification_times(root) == expected_times


def test_refresh_preserves_user_files_in_snapshots_directory(workspace):
    user_path = workspace.snapshots / "epoch-1/weights.pt"
    user_path.parent.mkdir(parents=True)
    user_path.write_text("user data")
    publish_run(workspace, "a")
    assert user_path.read_text() == "user data"


def test_queries_are_read_only(workspace):
    publish_run(workspace, "a")
    with pytest.raises(NerpError, match="read-only"):
        database.run_query(workspace, "DELETE FROM runs")
